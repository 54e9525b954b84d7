//! The Talos API. Every call goes straight to the node it is about, never through a proxy or the
//! VIP.

mod etcd;
mod machine;
mod resources;
mod services;
mod snapshots;

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::{FutureExt, TryStreamExt};
use http::uri::PathAndQuery;
pub use machine::{Apply, without_values};
use prost::Message;
pub use resources::StoredConfig;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use super::credentials::Admin;
use super::transport::causes;
use super::{Connector, Fault, Protocol, Tls, Transport};
use kedge_base::problem::Problem;
use kedge_machineconfig::{Bundle, Credentials};
use kedge_model::Trust;
use kedge_sys::clock::Clock;

pub const PORT: u16 = 50000;
const MAX_MESSAGE: usize = 32 << 20;

pub struct TalosClient(Admin);

/// One node, called as the cluster's admin or, in maintenance mode, as nobody.
pub struct NodeClient<'a> {
    admin: &'a Admin,
    address: Ipv4Addr,
    anonymous: Option<Arc<dyn Transport>>,
}

/// Tells one connection to a node from every other. None outlasts the node's boot.
pub struct Connection(Weak<dyn Transport>, u64);

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0) && self.1 == other.1
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Transport(#[from] Fault),
    #[error("{message} ({code:?})")]
    Refused { code: Code, message: String },
    #[error("{0}")]
    Unexpected(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    Write,
    /// Moves an image, or rewrites a database.
    Transfer,
}

impl Error {
    /// kedge's certificate is always fresh by its own clock. TLS has one alert for a certificate
    /// that is too old or too new.
    fn with_cause(self) -> Self {
        match self {
            Self::Transport(Fault::NoReply(why)) if why.to_lowercase().contains("expired") => {
                let cause = "it finds kedge's new certificate out of date, so its clock or this machine's is wrong";
                Fault::NoReply(format!("{cause} ({why})")).into()
            }
            other => other,
        }
    }

    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match causes(&status).find_map(|cause| cause.downcast_ref::<Fault>()) {
            Some(fault) => fault.clone().into(),
            None => Self::Refused {
                code: status.code(),
                message: status.message().to_owned(),
            },
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::new(format!("Talos: {error}"))
    }
}

impl TalosClient {
    pub fn new(connector: Arc<dyn Connector>, clock: Clock, bundle: Bundle) -> Self {
        Self(Admin::new(
            connector,
            clock,
            Protocol::Grpc,
            Box::new(move |now, life| bundle.talos_admin(now, life)),
        ))
    }

    /// With a person's own certificate.
    pub fn with_credentials(
        connector: Arc<dyn Connector>,
        clock: Clock,
        credentials: Credentials,
    ) -> Self {
        Self(Admin::new(
            connector,
            clock,
            Protocol::Grpc,
            Box::new(move |_, _| Ok(credentials.clone())),
        ))
    }

    pub fn node(&self, address: Ipv4Addr) -> NodeClient<'_> {
        NodeClient {
            admin: &self.0,
            address,
            anonymous: None,
        }
    }

    pub fn now(&self) -> kedge_base::Time {
        self.0.clock.now()
    }

    /// Makes the next call connect afresh, which an established connection does not prove possible.
    pub fn disconnect(&self, address: Ipv4Addr) {
        self.0.forget(address);
    }

    /// All its calls share one connection, so the node that is identified is the node that is
    /// configured.
    pub fn in_maintenance(&self, address: Ipv4Addr) -> Result<NodeClient<'_>, Error> {
        let transport = self.0.connector.open(
            Protocol::Grpc,
            &Tls {
                trust: Trust::Anyone,
                identity: None,
            },
        )?;
        Ok(NodeClient {
            anonymous: Some(transport),
            ..self.node(address)
        })
    }
}

impl NodeClient<'_> {
    /// The one that the next call will try.
    pub fn connection(&self) -> Option<Connection> {
        let transport = self
            .anonymous
            .clone()
            .or_else(|| self.admin.cached(self.address))?;
        Some(Connection(
            Arc::downgrade(&transport),
            transport.connections()?,
        ))
    }

    async fn unary<Q, R>(&self, kind: Kind, method: &'static str, request: Q) -> Result<R, Error>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        self.call(kind, method, vec![request])
            .await?
            .pop()
            .ok_or_else(|| empty_reply(method))
    }

    /// Sends a stream of messages and gathers the stream that answers it.
    async fn call<Q, R>(
        &self,
        kind: Kind,
        method: &'static str,
        requests: Vec<Q>,
    ) -> Result<Vec<R>, Error>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let limit = Duration::from_secs(match kind {
            Kind::Read => 10,
            Kind::Write => 60,
            Kind::Transfer => 1800,
        });
        loop {
            let (transport, reused) = match &self.anonymous {
                Some(transport) => (transport.clone(), false),
                None => self.admin.transport(self.address)?,
            };
            let replies = self.open(transport, method, futures::stream::iter(requests.clone()));
            let reply = async { Ok(replies.await?.try_collect().await?) };
            let reply = tokio::time::timeout(limit, reply).await;
            let reply = reply
                .unwrap_or_else(|_| Err(Fault::timed_out(limit).into()))
                .map_err(Error::with_cause);
            if let Err(Error::Transport(fault)) = &reply {
                self.admin.forget(self.address);
                // A kept connection is found dead only by using it.
                if reused && kind == Kind::Read && matches!(fault, Fault::NoReply(_)) {
                    continue;
                }
            }
            return reply;
        }
    }

    /// Gives the replies as they come.
    fn open<Q, R>(
        &self,
        transport: Arc<dyn Transport>,
        method: &'static str,
        requests: impl futures::Stream<Item = Q> + Send + 'static,
    ) -> futures::future::BoxFuture<'static, Result<tonic::Streaming<R>, Error>>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let service = tower::service_fn(move |request| {
            let transport = transport.clone();
            async move { transport.send_stream(request).await }.boxed()
        });
        let origin = format!("https://{}:{PORT}", self.address)
            .parse()
            .expect("an address and a port make a URL");
        let mut grpc = tonic::client::Grpc::with_origin(service, origin)
            .max_decoding_message_size(MAX_MESSAGE);
        async move {
            let request = tonic::Request::new(requests);
            let replies = grpc
                .streaming(
                    request,
                    PathAndQuery::from_static(method),
                    ProstCodec::<Q, R>::default(),
                )
                .await?;
            Ok(replies.into_inner())
        }
        .boxed()
    }
}

/// MachineService wraps each reply in a list, even for one node.
fn only<T>(mut messages: Vec<T>, what: &str) -> Result<T, Error> {
    messages.pop().ok_or_else(|| empty_reply(what))
}

fn empty_reply(what: &str) -> Error {
    Error::Unexpected(format!("the reply to {what} is empty"))
}
