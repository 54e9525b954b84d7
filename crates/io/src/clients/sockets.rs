//! The real network: reqwest for HTTP, tonic for gRPC.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use reqwest::ClientBuilder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;
use url::Url;

use super::transport::causes;
use super::tunnel::Tunnel;
use super::{Body, Connector, Fault, Protocol, Tls, Transport, tls};
use kedge_model::Trust;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const OPEN_FILES: u64 = 65_536;

pub struct Sockets;

impl Connector for Sockets {
    fn open(&self, protocol: Protocol, tls: &Tls) -> Result<Arc<dyn Transport>, Fault> {
        let mut config = tls::client_config(tls).map_err(|error| not_connected(&*error))?;
        match protocol {
            Protocol::Http => Ok(Arc::new(Http::new(config, ClientBuilder::no_proxy)?)),
            Protocol::ProxiedHttp => Ok(Arc::new(Http::new(config, |builder| builder)?)),
            Protocol::Grpc => {
                config.alpn_protocols = vec![b"h2".to_vec()];
                // A connection lasts as long as the node's boot, so a cache of sessions would only
                // take memory.
                config.resumption = rustls::client::Resumption::disabled();
                allow_many_connections();
                let redials = tls.trust != Trust::Anyone;
                Ok(Arc::new(Grpc {
                    tls: Arc::new(config).into(),
                    redials,
                    dials: Arc::default(),
                    channel: OnceCell::new(),
                }))
            }
        }
    }

    fn open_tunnel(
        &self,
        hosts: &[Url],
        endpoints: &[Url],
        tls: &Tls,
    ) -> Result<Arc<dyn Transport>, Fault> {
        let config = tls::client_config(tls).map_err(|error| not_connected(&*error))?;
        Ok(Arc::new(Tunnel::new(hosts, endpoints, config)))
    }
}

/// Each node has one, and the usual soft limit of 1,024 open files is there only for programs that
/// call `select`.
fn allow_many_connections() {
    static RAISED: Once = Once::new();
    RAISED.call_once(|| {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let enough = maximum.unwrap_or(u64::MAX).min(OPEN_FILES);
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: current.map(|current| current.max(enough)),
                maximum,
            },
        );
    });
}

pub(super) struct Http(reqwest::Client);

impl Http {
    pub fn new(
        tls: ClientConfig,
        route: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Self, Fault> {
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .connect_timeout(CONNECT_TIMEOUT)
            // Proxmox closes a connection that has been idle for five seconds.
            .pool_idle_timeout(Duration::from_secs(3))
            .redirect(reqwest::redirect::Policy::none());
        route(builder)
            .build()
            .map(Self)
            .map_err(|error| not_connected(&error))
    }
}

#[async_trait]
impl Transport for Http {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let request = request.try_into().map_err(|error| not_connected(&error))?;
        match self.0.execute(request).await {
            Ok(response) => Ok(Response::from(response)
                .map(|body| body.map_err(|error| no_reply(&error)).boxed_unsync())),
            Err(error) if error.is_connect() => Err(not_connected(&error)),
            Err(error) => Err(no_reply(&error)),
        }
    }
}

struct Grpc {
    tls: TlsConnector,
    /// Without a certificate to go by, a second connection may reach another machine.
    redials: bool,
    dials: Arc<AtomicU64>,
    channel: OnceCell<Channel>,
}

#[async_trait]
impl Transport for Grpc {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let channel = self
            .channel
            .get_or_try_init(|| self.connect(request.uri().clone()))
            .await?
            .clone();
        let response = channel
            .oneshot(request.map(|body| tonic::body::Body::new(Full::new(body))))
            .await;
        let response = response.map_err(|error| no_reply(&error))?;
        Ok(response.map(|body| body.map_err(|error| no_reply(&error)).boxed_unsync()))
    }

    fn connections(&self) -> Option<u64> {
        Some(self.dials.load(Ordering::SeqCst))
    }
}

impl Grpc {
    async fn connect(&self, uri: Uri) -> Result<Channel, Fault> {
        let mut kept = Some(self.tls.clone());
        let redials = self.redials;
        let dials = self.dials.clone();
        let dial = tower::service_fn(move |uri: Uri| {
            dials.fetch_add(1, Ordering::SeqCst);
            let tls = if redials { kept.clone() } else { kept.take() };
            async move {
                let tls = tls.ok_or(std::io::ErrorKind::ConnectionReset)?;
                let host = uri.host().unwrap_or_default().to_owned();
                let stream =
                    TcpStream::connect((host.as_str(), uri.port_u16().unwrap_or(443))).await?;
                stream.set_nodelay(true)?;
                let name = ServerName::try_from(host).map_err(std::io::Error::other)?;
                tls.connect(name, stream).await.map(TokioIo::new)
            }
        });
        // The connector brings the TLS, so tonic must not add its own.
        let plain = format!(
            "http://{}",
            uri.authority().map_or("", |authority| authority.as_str())
        );
        let endpoint = Endpoint::from_shared(plain).map_err(|error| not_connected(&error))?;
        let endpoint = endpoint.origin(uri).connect_timeout(CONNECT_TIMEOUT);
        endpoint
            .connect_with_connector(dial)
            .await
            .map_err(|error| invalid_certificate(&error).unwrap_or_else(|| not_connected(&error)))
    }
}

fn not_connected(error: &(dyn std::error::Error + 'static)) -> Fault {
    match causes(error).find_map(|cause| cause.downcast_ref()) {
        Some(untrusted @ rustls::Error::InvalidCertificate(cause)) => {
            tls::fault_in(cause).unwrap_or_else(|| Fault::Untrusted(untrusted.to_string()))
        }
        _ => Fault::Unreachable(root_cause(error)),
    }
}

fn invalid_certificate(error: &(dyn std::error::Error + 'static)) -> Option<Fault> {
    let rustls::Error::InvalidCertificate(error) =
        causes(error).find_map(|cause| cause.downcast_ref())?
    else {
        return None;
    };
    let why = match error {
        CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
            "its certificate is not valid yet, so its clock is ahead of this machine's"
        }
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
            "its certificate has expired, so its clock is behind this machine's, or its CA has ended"
        }
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            "its certificate is of this cluster, and lacks this address; Talos leaves out one that is not the node's own, or lies in the pod or service subnet"
        }
        _ => return None,
    };
    Some(Fault::InvalidCertificate(why.into()))
}

fn no_reply(error: &(dyn std::error::Error + 'static)) -> Fault {
    Fault::NoReply(root_cause(error))
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
