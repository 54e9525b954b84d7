//! What passes between the simulated guests and whatever carries their connections: sockets, or a
//! test in memory.

use std::convert::Infallible;
use std::net::SocketAddrV4;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Frame, SizeHint};

use super::talos::pki::Tls;

pub const TALOS_PORT: u16 = 50000;
pub const KUBERNETES_PORT: u16 = 6443;

/// A whole response body. gRPC's status travels in the trailers.
#[derive(Clone, Default)]
pub struct Body {
    pub data: Bytes,
    pub trailers: Option<HeaderMap>,
    /// How long the carrier must hold the response back.
    pub delay: Duration,
}

/// Why a connection was not made.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Nothing is at that address, so a real client would wait until its own timeout.
    #[error("no route to host")]
    NoRoute,
    #[error("connection refused")]
    Closed,
    /// A real client has checked the server's certificate by then, so one that does not trust
    /// `server_ca` fails first.
    #[error("tls: {reason}")]
    Certificate {
        reason: &'static str,
        server_ca: Arc<str>,
    },
}

/// The connection broke. The request may or may not have taken effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("connection reset by peer")]
pub struct Dropped;

/// An address that answers now.
#[derive(Clone)]
pub struct Listener {
    pub address: SocketAddrV4,
    /// Connections made under another epoch must break.
    pub epoch: u64,
    pub(super) tls: Tls,
}

/// An open connection.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: SocketAddrV4,
    pub epoch: u64,
    /// The PEM of the CA that the server's certificate chains to. Maintenance mode has none.
    pub server_ca: Option<Arc<str>>,
    /// The organisations of the verified client certificate: Talos's roles, or Kubernetes's groups.
    pub(super) roles: Option<Arc<[String]>>,
    /// Its common name, for Kubernetes.
    pub(super) user: Option<Arc<str>>,
}

impl Listener {
    /// Mints the server's certificate. After the handshake, `Guests::dial` makes the checks that
    /// rustls does not.
    pub fn server_config(
        &self,
    ) -> Result<Arc<rustls::ServerConfig>, Box<dyn std::error::Error + Send + Sync>> {
        self.tls.server_config(*self.address.ip()).map(Arc::new)
    }
}

impl From<Bytes> for Body {
    fn from(data: Bytes) -> Self {
        Self {
            data,
            ..Self::default()
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        // HTTP/2 resets a stream that is handed 2 GiB at once.
        let length = self.data.len().min(16 << 20);
        let data = self.data.split_to(length);
        let frame = if data.is_empty() {
            self.trailers.take().map(Frame::trailers)
        } else {
            Some(Frame::data(data))
        };
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.trailers.is_some() {
            SizeHint::default()
        } else {
            SizeHint::with_exact(self.data.len() as u64)
        }
    }
}
