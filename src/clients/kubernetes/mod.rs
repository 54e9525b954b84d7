//! The Kubernetes API, reached at a control plane's own address, since the VIP is gone whenever etcd is.

mod manifests;
mod nodes;
mod objects;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use http_body_util::Full;
use kube::client::Body;
pub use nodes::Eviction;

use super::credentials::Admin;
use super::{Connector, Fault, Protocol};
use crate::clock::Clock;
use crate::machineconfig::Bundle;
use crate::problem::Problem;

const PORT: u16 = 6443;
const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Kubernetes(Arc<Admin>);

/// One API server. It never retries: a refused eviction must come back at once.
pub struct Server(kube::Client);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Client(#[from] kube::Error),
    #[error("{0}")]
    Unexpected(String),
}

impl Error {
    fn status(&self) -> Option<&kube::core::Status> {
        match self {
            Self::Client(kube::Error::Api(status)) => Some(status),
            _ => None,
        }
    }

    fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// The object changed since it was read, or the write may have happened: only looking again can tell.
    pub fn is_uncertain(&self) -> bool {
        self.code() == Some(409) || matches!(self, Self::Client(kube::Error::Service(_)))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::new(match &error {
            Error::Client(kube::Error::Api(status)) => format!("Kubernetes: {} (HTTP {})", status.message, status.code),
            Error::Client(kube::Error::Service(fault)) => format!("Kubernetes: {fault}"),
            other => format!("Kubernetes: {other}"),
        })
    }
}

impl From<kube::core::request::Error> for Error {
    fn from(error: kube::core::request::Error) -> Self {
        kube::Error::BuildRequest(error).into()
    }
}

impl Kubernetes {
    pub fn new(connector: Arc<dyn Connector>, clock: Clock, bundle: Bundle) -> Self {
        Self(Arc::new(Admin::new(connector, clock, Protocol::Http, bundle, Bundle::kubernetes_admin)))
    }

    pub fn at(&self, address: Ipv4Addr) -> Server {
        let admin = self.0.clone();
        let service = tower::service_fn(move |request| send(admin.clone(), address, request));
        Server(kube::Client::new(service, "default"))
    }
}

async fn send(
    admin: Arc<Admin>,
    address: Ipv4Addr,
    request: Request<Body>,
) -> Result<Response<Full<bytes::Bytes>>, Fault> {
    let unsent = |error: &dyn std::error::Error| Fault::Unreachable(error.to_string());
    let (mut head, body) = request.into_parts();
    head.uri = format!("https://{address}:{PORT}{}", head.uri).parse().map_err(|error| unsent(&error))?;
    let body = body.collect_bytes().await.map_err(|error| unsent(&error))?;
    let response = admin.transport(address)?.0.exchange(Request::from_parts(head, body), TIMEOUT).await;
    Ok(response.inspect_err(|_| admin.forget(address))?.map(Full::new))
}

/// Deleting what is gone already is success.
fn unless_gone<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}
