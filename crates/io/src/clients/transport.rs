//! How requests leave the process. Tests put the simulator's handlers here in place of sockets.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use url::{Host, Url};

use kedge_machineconfig::Credentials;
use kedge_model::Trust;

pub type Body = UnsyncBoxBody<Bytes, Fault>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Nothing was sent.
    #[error("{0}")]
    Unreachable(String),
    /// Nothing was sent, because the server is not who it should be.
    #[error("{0}")]
    Untrusted(String),
    /// Nothing was sent, because a node's certificate is not for this time or address. That does
    /// not tell whose it is.
    #[error("{0}")]
    InvalidCertificate(String),
    /// Nothing was sent, because the server's certificate has this fingerprint.
    #[error("its certificate has the fingerprint {0}, which is not in `fingerprints`")]
    UnlistedCertificate(String),
    /// The request may have taken effect.
    #[error("no reply: {0}")]
    NoReply(String),
}

#[derive(Debug, Clone)]
pub struct Tls {
    pub trust: Trust,
    pub identity: Option<Credentials>,
}

#[derive(Debug, Clone, Copy)]
pub enum Protocol {
    /// Straight to the server, whatever proxy the environment names.
    Http,
    /// Obeys `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    ProxiedHttp,
    /// All requests of one transport go to the same server.
    Grpc,
}

impl Protocol {
    /// For a server that may be on the internet. No proxy can reach this machine's loopback.
    pub(super) fn for_public_url(url: &str) -> Self {
        let is_loopback = Url::parse(url).is_ok_and(|url| match url.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            None => false,
        });
        if is_loopback {
            Self::Http
        } else {
            Self::ProxiedHttp
        }
    }
}

pub trait Connector: Send + Sync {
    /// Connects on first use.
    fn open(&self, protocol: Protocol, tls: &Tls) -> Result<Arc<dyn Transport>, Fault>;

    /// HTTP to these endpoints alone, through the first of the SSH hosts that lets kedge in.
    fn open_tunnel(
        &self,
        hosts: &[Url],
        endpoints: &[Url],
        tls: &Tls,
    ) -> Result<Arc<dyn Transport>, Fault>;
}

#[async_trait]
pub trait Transport: Send + Sync {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault>;

    /// For a body that may be too large for memory. Only a socket has a need to stream it.
    async fn send_stream(
        &self,
        request: Request<tonic::body::Body>,
    ) -> Result<Response<Body>, Fault> {
        let (head, body) = request.into_parts();
        let body = body.collect().await;
        let body = body.map_err(|status| Fault::Unreachable(status.to_string()))?;
        self.send(Request::from_parts(head, body.to_bytes())).await
    }

    /// How often it has connected, if all its requests share one connection at a time.
    fn connections(&self) -> Option<u64> {
        None
    }

    /// One for another server with the same TLS settings, if that is cheaper than opening one.
    fn another(&self) -> Option<Arc<dyn Transport>> {
        None
    }
}

impl dyn Transport {
    /// Sends a request and reads its whole reply.
    pub(super) async fn exchange(
        &self,
        request: Request<Bytes>,
        limit: Duration,
    ) -> Result<Response<Bytes>, Fault> {
        let exchange = async {
            let (head, body) = self.send(request).await?.into_parts();
            Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
        };
        tokio::time::timeout(limit, exchange)
            .await
            .unwrap_or_else(|_| Err(Fault::timed_out(limit)))
    }
}

impl Fault {
    pub(super) fn timed_out(limit: Duration) -> Self {
        Self::NoReply(format!(
            "timed out after {}",
            humantime::format_duration(limit)
        ))
    }
}

/// An error and each of its causes, the deepest last.
pub(super) fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| {
        match error.downcast_ref::<std::io::Error>() {
            // An I/O error's `source` skips the error that it wraps.
            Some(io) => io.get_ref().map(|inner| inner as _),
            None => error.source(),
        }
    })
}
