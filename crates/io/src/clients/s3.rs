//! S3. `rusty_s3` signs the requests and reads the replies.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, RANGE};
use http::{HeaderName, Method, Request, Response};
use md5::{Digest, Md5};
use regex::Regex;
use rusty_s3::actions::{CreateMultipartUpload, ListObjectsV2};
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};
use secrecy::ExposeSecret;
use url::Url;

use super::{Connector, Fault, Protocol, Tls, Transport};
use kedge_base::Backoff;
use kedge_base::problem::Problem;
use kedge_model::S3;

/// So much of an object is in memory at a time. S3 wants at least 5 MiB, and at most 10,000 parts.
pub const PART: usize = 5 << 20;
/// The allocator keeps several times this for each thread that has read a reply.
const DOWNLOAD_RANGE: u64 = 1 << 20;
const SIGNED_FOR: Duration = Duration::from_secs(3600);
const TRIES: u32 = 3;
const BETWEEN_TRIES: Backoff =
    Backoff::doubling(Duration::from_millis(500), Duration::from_secs(5));
const QUICK: Duration = Duration::from_secs(15);
/// For a part, on a slow line.
const SLOW: Duration = Duration::from_secs(600);
const CONTENT_MD5: HeaderName = HeaderName::from_static("content-md5");

/// An error's message may quote the request, with its signature, so only its code is shown.
static ERROR_CODE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("<Code>([A-Za-z.]{1,64})</Code>").expect("it is valid"));

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Transport(#[from] Fault),
    #[error("it answers {status} {code}")]
    Refused { status: u16, code: String },
    #[error("its reply is not S3's")]
    Unexpected,
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let hint = match &error {
            Error::Refused { code, .. } if code == "NoSuchBucket" => {
                "create the bucket, or correct its name"
            }
            Error::Refused { code, .. } if code == "RequestTimeTooSkewed" => {
                "set this machine's clock"
            }
            Error::Refused {
                status: 301 | 307 | 400,
                ..
            } => "check the `region` and the `endpoint`",
            Error::Refused {
                status: 401 | 403, ..
            } => {
                "check the keys, the `region` and this machine's clock; the key must be allowed to list, read and write"
            }
            Error::Transport(Fault::Untrusted(_)) => "give the server's `ca`",
            _ => "check `policy.snapshots.s3`, and the server",
        };
        Problem::new(format!("S3: {error}")).hint(hint)
    }
}

pub struct S3Client {
    bucket: Bucket,
    credentials: Credentials,
    transport: Arc<dyn Transport>,
}

impl S3Client {
    pub fn new(connector: &dyn Connector, s3: &S3) -> Result<Self, Problem> {
        let style = if s3.is_path_style {
            UrlStyle::Path
        } else {
            UrlStyle::VirtualHost
        };
        let bucket = Bucket::new(
            s3.endpoint.clone(),
            style,
            s3.bucket.clone(),
            s3.region.clone(),
        );
        let tls = Tls {
            trust: s3.trust.clone(),
            identity: None,
        };
        let protocol = Protocol::for_public_url(s3.endpoint.as_str());
        Ok(Self {
            bucket: bucket.map_err(|error| Problem::new(format!("S3: {error}")))?,
            credentials: Credentials::new(
                s3.access_key.expose_secret(),
                s3.secret_key.expose_secret(),
            ),
            transport: connector.open(protocol, &tls).map_err(Error::from)?,
        })
    }

    pub fn bucket(&self) -> &str {
        self.bucket.name()
    }

    /// Each key and its size.
    pub async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>, Error> {
        let mut objects = Vec::new();
        let mut token: Option<String> = None;
        loop {
            let mut action = self.bucket.list_objects_v2(Some(&self.credentials));
            action.with_prefix(prefix);
            if let Some(token) = &token {
                action.with_continuation_token(token.clone());
            }
            let reply = self
                .send(
                    Method::GET,
                    action.sign(SIGNED_FOR),
                    None,
                    Bytes::new(),
                    QUICK,
                )
                .await?;
            let page =
                ListObjectsV2::parse_response(&text(&reply)).map_err(|_| Error::Unexpected)?;
            objects.extend(
                page.contents
                    .into_iter()
                    .map(|it| (it.key, it.size.unwrap_or_default())),
            );
            match page.next_continuation_token {
                None => return Ok(objects),
                next if next == token => return Err(Error::Unexpected),
                next => token = next,
            }
        }
    }

    pub async fn put(&self, key: &str, body: Bytes) -> Result<(), Error> {
        let action = self.bucket.put_object(Some(&self.credentials), key);
        self.put_checked(action, body).await.map(drop)
    }

    /// The server refuses a body that has changed on its way. Object Lock demands that too.
    async fn put_checked<'a>(
        &self,
        mut action: impl S3Action<'a>,
        body: Bytes,
    ) -> Result<Response<Bytes>, Error> {
        let digest = BASE64_STANDARD.encode(Md5::digest(&body));
        action.headers_mut().insert("content-md5", digest.clone());
        self.send(
            Method::PUT,
            action.sign(SIGNED_FOR),
            Some((CONTENT_MD5, digest)),
            body,
            SLOW,
        )
        .await
    }

    pub async fn begin_upload<'a>(&'a self, key: &'a str) -> Result<Upload<'a>, Error> {
        let action = self
            .bucket
            .create_multipart_upload(Some(&self.credentials), key);
        let reply = self
            .send(
                Method::POST,
                action.sign(SIGNED_FOR),
                None,
                Bytes::new(),
                QUICK,
            )
            .await?;
        let created =
            CreateMultipartUpload::parse_response(&text(&reply)).map_err(|_| Error::Unexpected)?;
        Ok(Upload {
            client: self,
            key,
            id: created.upload_id().to_owned(),
            etags: Vec::new(),
        })
    }

    /// A part from this byte on, and the size of the whole.
    pub async fn get_part(&self, key: &str, from: u64) -> Result<(Bytes, u64), Error> {
        let url = self
            .bucket
            .get_object(Some(&self.credentials), key)
            .sign(SIGNED_FOR);
        let range = format!("bytes={from}-{}", from + DOWNLOAD_RANGE - 1);
        let reply = match self
            .send(Method::GET, url, Some((RANGE, range)), Bytes::new(), SLOW)
            .await
        {
            // An empty object has no range.
            Err(Error::Refused { status: 416, .. }) => return Ok((Bytes::new(), from)),
            reply => reply?,
        };
        let size = match reply.headers().get(CONTENT_RANGE) {
            Some(range) => range
                .to_str()
                .ok()
                .and_then(|it| it.rsplit('/').next()?.parse().ok()),
            None => (from == 0).then_some(reply.body().len() as u64),
        };
        Ok((reply.into_body(), size.ok_or(Error::Unexpected)?))
    }

    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        let url = self
            .bucket
            .delete_object(Some(&self.credentials), key)
            .sign(SIGNED_FOR);
        self.send(Method::DELETE, url, None, Bytes::new(), QUICK)
            .await
            .map(drop)
    }

    /// Every request here may be sent twice without harm.
    async fn send(
        &self,
        method: Method,
        url: Url,
        header: Option<(HeaderName, String)>,
        body: Bytes,
        limit: Duration,
    ) -> Result<Response<Bytes>, Error> {
        let mut tries = 0;
        loop {
            let mut request = Request::builder().method(method.clone()).uri(url.as_str());
            if let Some((name, value)) = &header {
                request = request.header(name, value);
            }
            if [Method::PUT, Method::POST].contains(&method) {
                request = request.header(CONTENT_LENGTH, body.len());
            }
            let request = request.body(body.clone()).map_err(|_| Error::Unexpected)?;
            let outcome = self.transport.exchange(request, limit).await;
            let outcome = outcome
                .map_err(Error::from)
                .and_then(|reply| judge(&method, reply));
            tries += 1;
            match outcome {
                Err(
                    Error::Transport(Fault::Unreachable(_) | Fault::NoReply(_))
                    | Error::Refused {
                        status: 200 | 408 | 429 | 500..,
                        ..
                    },
                ) if tries < TRIES => {
                    tokio::time::sleep(BETWEEN_TRIES.delay(tries - 1, self.bucket())).await;
                }
                outcome => return outcome,
            }
        }
    }
}

/// Completing an upload may fail after its 200 has been sent.
fn judge(method: &Method, reply: Response<Bytes>) -> Result<Response<Bytes>, Error> {
    if reply.status().is_success() && !(method == Method::POST && text(&reply).contains("<Error>"))
    {
        return Ok(reply);
    }
    let body = text(&reply);
    let code = ERROR_CODE.captures(&body).map(|found| found[1].to_owned());
    let reason = reply.status().canonical_reason().unwrap_or_default();
    Err(Error::Refused {
        status: reply.status().as_u16(),
        code: code.unwrap_or(reason.into()),
    })
}

fn text(reply: &Response<Bytes>) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(reply.body())
}

pub struct Upload<'a> {
    client: &'a S3Client,
    key: &'a str,
    id: String,
    etags: Vec<String>,
}

impl Upload<'_> {
    pub async fn send(&mut self, part: Bytes) -> Result<(), Error> {
        let S3Client {
            bucket,
            credentials,
            ..
        } = self.client;
        let number = self.etags.len() as u16 + 1;
        let action = bucket.upload_part(Some(credentials), self.key, number, &self.id);
        let reply = self.client.put_checked(action, part).await?;
        let etag = reply.headers().get(ETAG).and_then(|it| it.to_str().ok());
        self.etags.push(etag.ok_or(Error::Unexpected)?.to_owned());
        Ok(())
    }

    pub async fn complete(&self) -> Result<(), Error> {
        let S3Client {
            bucket,
            credentials,
            ..
        } = self.client;
        let etags = self.etags.iter().map(String::as_str);
        let action = bucket.complete_multipart_upload(Some(credentials), self.key, &self.id, etags);
        let url = action.sign(SIGNED_FOR);
        self.client
            .send(Method::POST, url, None, action.body().into(), SLOW)
            .await
            .map(drop)
    }

    /// If that fails too, the parts are left to the bucket's lifecycle rules.
    pub async fn abort(&self) {
        let S3Client {
            bucket,
            credentials,
            ..
        } = self.client;
        let url = bucket
            .abort_multipart_upload(Some(credentials), self.key, &self.id)
            .sign(SIGNED_FOR);
        let _ = self
            .client
            .send(Method::DELETE, url, None, Bytes::new(), QUICK)
            .await;
    }
}
