//! The real network: reqwest for HTTP, and bare HTTP/2 for gRPC.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use reqwest::ClientBuilder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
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
                Ok(Grpc::open(
                    Arc::new(config).into(),
                    tls.trust != Trust::Anyone,
                ))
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

type Sender = http2::SendRequest<tonic::body::Body>;

/// One connection, without tonic's channel, whose queue would take a quarter of each node's memory.
struct Grpc {
    tls: TlsConnector,
    /// Without a certificate to go by, a second connection may reach another machine.
    redials: bool,
    dials: AtomicU64,
    sender: Mutex<Option<Sender>>,
}

#[async_trait]
impl Transport for Grpc {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        self.send_stream(request.map(|body| tonic::body::Body::new(Full::new(body))))
            .await
    }

    async fn send_stream(
        &self,
        request: Request<tonic::body::Body>,
    ) -> Result<Response<Body>, Fault> {
        let response = self
            .sender(request.uri())
            .await?
            .send_request(request)
            .await;
        let response = response.map_err(|error| no_reply(&error))?;
        Ok(response.map(|body| body.map_err(|error| no_reply(&error)).boxed_unsync()))
    }

    fn connections(&self) -> Option<u64> {
        Some(self.dials.load(Ordering::SeqCst))
    }

    fn another(&self) -> Option<Arc<dyn Transport>> {
        Some(Self::open(self.tls.clone(), self.redials))
    }
}

impl Grpc {
    fn open(tls: TlsConnector, redials: bool) -> Arc<dyn Transport> {
        Arc::new(Self {
            tls,
            redials,
            dials: AtomicU64::new(0),
            sender: Mutex::default(),
        })
    }

    async fn sender(&self, uri: &Uri) -> Result<Sender, Fault> {
        let mut kept = self.sender.lock().await;
        match &*kept {
            Some(sender) if !sender.is_closed() => return Ok(sender.clone()),
            Some(_) if !self.redials => return Err(Fault::NoReply("connection reset".into())),
            _ => {}
        }
        self.dials.fetch_add(1, Ordering::SeqCst);
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, Box::pin(self.connect(uri))).await;
        let sender = connected
            .unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()))
            .map_err(|error| {
                invalid_certificate(&error).unwrap_or_else(|| not_connected(&error))
            })?;
        Ok(kept.insert(sender).clone())
    }

    async fn connect(&self, uri: &Uri) -> std::io::Result<Sender> {
        let host = uri.host().unwrap_or_default().to_owned();
        let stream = TcpStream::connect((host.as_str(), uri.port_u16().unwrap_or(443))).await?;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(host).map_err(std::io::Error::other)?;
        let stream = TokioIo::new(self.tls.connect(name, stream).await?);
        let handshake = http2::handshake(TokioExecutor::new(), stream).await;
        let (sender, connection) = handshake.map_err(std::io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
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
