//! The Kubernetes API, reached at a control plane's own address, since the VIP is gone whenever
//! etcd is.

mod apply;
mod checks;
mod crds;
mod ignored_fields;
mod manifests;
mod marks;
mod nodes;
mod objects;
mod ownership;
mod readiness;
mod refusals;
mod releases;
mod rivals;
mod taints;
mod volumes;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

pub use apply::Manager;
pub use checks::CheckResult;
use http::{Request, Response};
use http_body_util::Full;
use kube::client::Body;
pub use manifests::Listed;
pub use nodes::{Eviction, pod_versions};
use objects::Collections;
pub use ownership::Heir;
pub use releases::{ReleaseSummary, Revision};

use super::credentials::Admin;
use super::{Connector, Fault, Protocol};
use kedge_base::problem::Problem;
use kedge_machineconfig::Bundle;
use kedge_sys::clock::Clock;

pub(super) const PORT: u16 = 6443;
const TIMEOUT: Duration = Duration::from_secs(20);

pub struct KubernetesClient {
    admin: Arc<Admin>,
    collections: Collections,
}

/// One API server. It never retries: a refused eviction must come back at once.
pub struct Server {
    client: kube::Client,
    collections: Collections,
}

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

    /// The object changed since it was read, or the write may have happened: only reading it again
    /// can tell.
    pub fn is_uncertain(&self) -> bool {
        self.code() == Some(409) || matches!(self, Self::Client(kube::Error::Service(_)))
    }

    /// The object is invalid, and will be so next time too. A field that the schema lacks is
    /// answered with 500.
    pub fn is_refusal(&self) -> bool {
        self.status().is_some_and(|status| {
            [400, 422].contains(&status.code) || status.message.contains("typed patch")
        })
    }

    /// What the object needs, such as its kind or a webhook, may be on its way.
    pub fn is_early(&self) -> bool {
        self.code()
            .is_none_or(|code| [404, 409].contains(&code) || code >= 500)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::new(match &error {
            Error::Client(kube::Error::Api(status)) => {
                format!("Kubernetes: {} (HTTP {})", status.message, status.code)
            }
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

impl KubernetesClient {
    pub fn new(connector: Arc<dyn Connector>, clock: Clock, bundle: Bundle) -> Self {
        let admin = Arc::new(Admin::new(
            connector,
            clock,
            Protocol::Http,
            Box::new(move |now, life| bundle.kubernetes_admin(now, life)),
        ));
        Self {
            admin,
            collections: Collections::default(),
        }
    }

    pub fn at(&self, address: Ipv4Addr) -> Server {
        let admin = self.admin.clone();
        let service = tower::service_fn(move |request| send(admin.clone(), address, request));
        Server {
            client: kube::Client::new(service, "default"),
            collections: self.collections.clone(),
        }
    }
}

async fn send(
    admin: Arc<Admin>,
    address: Ipv4Addr,
    request: Request<Body>,
) -> Result<Response<Full<bytes::Bytes>>, Fault> {
    let unsent = |error: &dyn std::error::Error| Fault::Unreachable(error.to_string());
    let (mut head, body) = request.into_parts();
    head.uri = format!("https://{address}:{PORT}{}", head.uri)
        .parse()
        .map_err(|error| unsent(&error))?;
    let body = body.collect_bytes().await.map_err(|error| unsent(&error))?;
    let response = admin
        .transport(address)?
        .0
        .exchange(Request::from_parts(head, body), TIMEOUT)
        .await;
    Ok(response
        .inspect_err(|_| admin.forget(address))?
        .map(Full::new))
}

/// Deleting what is gone already is success.
fn ignore_not_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}
