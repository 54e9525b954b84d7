//! gRPC's framing, and the envelopes that Talos puts around its replies.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tonic::Status;

use crate::endpoint::Body;
use crate::hardware::DiskId;
use crate::kubernetes::real::Upstream;
use kedge_sys::wire::{common, rpc};

const LARGEST_MESSAGE: usize = 32 << 20;

pub type Answer = Result<Reply, Status>;

pub struct Call<'a> {
    pub disk: DiskId,
    /// Nothing in maintenance mode, where every caller is a reader.
    pub roles: Option<&'a [String]>,
    pub messages: &'a [Bytes],
}

pub struct Reply {
    messages: Vec<Vec<u8>>,
    /// Otherwise they are the items of one response's `messages`.
    streamed: bool,
    delay: Duration,
    real_snapshot: Option<RealSnapshot>,
}

/// Stands in a response's extensions for the snapshot that only the real etcd can give.
#[derive(Clone)]
pub struct RealSnapshot(Arc<Upstream>);

impl RealSnapshot {
    pub async fn fetch(self) -> http::Response<Body> {
        let file = self.0.snapshot().await;
        respond(
            file.map(|file| Reply::chunked(&file, 32 << 10))
                .map_err(|error| Status::unknown(error.to_string())),
        )
    }
}

impl Call<'_> {
    pub fn request<M: Message + Default>(&self) -> Result<M, Status> {
        decode(
            self.messages
                .first()
                .ok_or_else(|| Status::internal("grpc: the request holds no message"))?,
        )
    }

    pub fn require(&self, one_of: &[&str]) -> Result<(), Status> {
        let held = |role: &&str| {
            self.roles.map_or(*role == "os:reader", |roles| {
                roles.iter().any(|own| own == role)
            })
        };
        if one_of.iter().any(held) {
            Ok(())
        } else {
            Err(Status::permission_denied("not authorized"))
        }
    }
}

impl Reply {
    pub fn unary(message: impl Message) -> Self {
        Self {
            messages: vec![message.encode_to_vec()],
            streamed: false,
            delay: Duration::ZERO,
            real_snapshot: None,
        }
    }

    pub fn stream<M: Message>(messages: impl IntoIterator<Item = M>) -> Self {
        let messages = messages
            .into_iter()
            .map(|message| message.encode_to_vec())
            .collect();
        Self {
            messages,
            streamed: true,
            delay: Duration::ZERO,
            real_snapshot: None,
        }
    }

    /// Small chunks, so that a client which reads only the first is found out.
    pub fn data(bytes: &[u8]) -> Self {
        Self::chunked(bytes, 1024)
    }

    pub fn real_snapshot(upstream: Arc<Upstream>) -> Self {
        Self {
            real_snapshot: Some(RealSnapshot(upstream)),
            ..Self::data(&[])
        }
    }

    fn chunked(bytes: &[u8], size: usize) -> Self {
        Self::stream(bytes.chunks(size).map(|chunk| common::Data {
            metadata: None,
            bytes: chunk.to_vec(),
        }))
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Joins several nodes' answers into one that is OK, whatever they were.
    pub fn gather<'a>(answers: impl Iterator<Item = (&'a str, Answer)>, streamed: bool) -> Self {
        let mut all = Self {
            messages: Vec::new(),
            streamed,
            delay: Duration::ZERO,
            real_snapshot: None,
        };
        for (node, answer) in answers {
            let mut metadata = common::Metadata {
                hostname: node.to_owned(),
                ..Default::default()
            };
            let reply = answer.unwrap_or_else(|failure| {
                metadata.error = format!(
                    "rpc error: code = {:?} desc = {}",
                    failure.code(),
                    failure.message()
                );
                metadata.status = Some(rpc::Status {
                    code: failure.code().into(),
                    message: failure.message().into(),
                });
                Self::unary(())
            });
            // Metadata is field 1 of every message, and protobuf takes fields in any order.
            let metadata = common::Empty {
                metadata: Some(metadata),
            }
            .encode_to_vec();
            all.messages.extend(
                reply
                    .messages
                    .iter()
                    .map(|message| [&message[..], &metadata].concat()),
            );
            all.delay = all.delay.max(reply.delay);
            all.real_snapshot = reply.real_snapshot;
        }
        all
    }
}

pub fn decode<M: Message + Default>(message: &Bytes) -> Result<M, Status> {
    M::decode(message.clone())
        .map_err(|error| Status::internal(format!("grpc: error unmarshalling request: {error}")))
}

pub fn messages(body: &Bytes) -> Result<Vec<Bytes>, Status> {
    let cut_short = || Status::internal("unexpected EOF");
    let mut body = body.clone();
    let mut messages = Vec::new();
    while let Ok(compressed) = body.try_get_u8() {
        let length = body.try_get_u32().map_err(|_| cut_short())? as usize;
        if compressed != 0 {
            return Err(Status::unimplemented("grpc: no decompressor is installed"));
        } else if length > LARGEST_MESSAGE {
            return Err(Status::resource_exhausted(
                "grpc: received message larger than max",
            ));
        } else if length > body.len() {
            return Err(cut_short());
        }
        messages.push(body.split_to(length));
    }
    Ok(messages)
}

pub fn respond(answer: Answer) -> http::Response<Body> {
    let Reply {
        mut messages,
        streamed,
        delay,
        real_snapshot,
    } = match answer {
        Ok(reply) => reply,
        Err(failure) => return failure.into_http(),
    };
    if !streamed {
        let mut envelope = Vec::new();
        prost::encoding::bytes::encode_repeated(1, &messages, &mut envelope);
        messages = vec![envelope];
    }
    let mut data = Vec::new();
    for message in messages {
        data.push(0);
        data.extend((message.len() as u32).to_be_bytes());
        data.extend_from_slice(&message);
    }
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    let mut response = http::Response::new(Body {
        data: data.into(),
        trailers: Some(trailers),
        delay,
    });
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    if let Some(snapshot) = real_snapshot {
        response.extensions_mut().insert(snapshot);
    }
    response
}
