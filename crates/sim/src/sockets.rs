//! Carries the simulator over real sockets on loopback.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::endpoint::{Dropped, Listener};
use super::kubernetes::real::{self, Kube};
use super::{Session, Simulator};
use kedge_base::problem::Problem;

/// The shortest time between two scans of the listeners, so that a burst of requests costs one.
const PAUSE: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_secs(1);
/// For a reply that was made just before its listener closed.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(100);
const HANDSHAKE: Duration = Duration::from_secs(10);
const PROXMOX_IDLE: Duration = Duration::from_secs(5);
const LARGEST_REQUEST: usize = 256 << 20;

/// The sockets close when this is dropped.
pub struct Serving {
    _stop: DropGuard,
}

enum Server {
    Proxmox(Arc<ServerConfig>),
    Factory,
    Guest(Listener),
}

struct Open {
    epoch: u64,
    close: CancellationToken,
    accepting: JoinHandle<()>,
}

struct Sockets {
    simulator: Simulator,
    stop: CancellationToken,
    open: BTreeMap<SocketAddrV4, Open>,
}

#[derive(Clone)]
struct Acceptor {
    simulator: Simulator,
    address: SocketAddrV4,
    tls: Option<TlsAcceptor>,
    idle: Option<Duration>,
    close: CancellationToken,
}

pub async fn serve(simulator: Simulator) -> Result<Serving, Problem> {
    let stop = CancellationToken::new();
    let serving = Serving {
        _stop: stop.clone().drop_guard(),
    };
    if simulator.settings().kube == Kube::Real {
        real::start(simulator.clone(), stop.clone()).await?;
    }
    let mut sockets = Sockets {
        simulator,
        stop: stop.clone(),
        open: BTreeMap::new(),
    };
    sockets.sync_listeners().await?;
    tokio::spawn(stop.run_until_cancelled_owned(sockets.follow()));
    Ok(serving)
}

impl Sockets {
    async fn follow(mut self) {
        loop {
            let wait = self.sync_listeners().await.unwrap_or_else(|problem| {
                tracing::warn!("simulator: {problem}");
                RETRY
            });
            let _ = timeout(wait, self.simulator.world_changed()).await;
            sleep(PAUSE).await;
        }
    }

    /// Makes the open sockets equal the world's listeners, and says how long that holds at most.
    async fn sync_listeners(&mut self) -> Result<Duration, Problem> {
        let (mut wanted, wait) = self.wanted();
        let stale = |address: &SocketAddrV4, open: &mut Open| {
            wanted.get(address).map(|w| w.0) != Some(open.epoch)
        };
        for (_, open) in self.open.extract_if(.., stale).collect::<Vec<_>>() {
            open.close.cancel();
            // Its address may be bound again at once.
            let _ = open.accepting.await;
        }
        wanted.retain(|address, _| !self.open.contains_key(address));
        let mut outcome = Ok(wait);
        for (address, (epoch, server)) in wanted {
            if let Err(error) = self.listen(address, epoch, server).await {
                outcome = Err(Problem::new(format!("cannot listen on {address}: {error}"))
                    .hint("another program may hold that port on every address"));
            }
        }
        outcome
    }

    fn wanted(&self) -> (BTreeMap<SocketAddrV4, (u64, Server)>, Duration) {
        let hosts = self
            .simulator
            .settings()
            .host_addresses()
            .zip(&self.simulator.certificates().hosts);
        self.simulator.read_world(|world| {
            let guests = world
                .guests
                .listeners()
                .into_iter()
                .filter(|guest| guest.address.ip().is_loopback());
            let guests = guests.map(|guest| (guest.address, (guest.epoch, Server::Guest(guest))));
            let hosts = hosts.filter_map(|((name, address), certificate)| {
                Some((
                    address,
                    (
                        world.proxmox.api_epoch(&name).ok()?,
                        Server::Proxmox(certificate.config.clone()),
                    ),
                ))
            });
            let factory = world.factory.map(|address| (address, (0, Server::Factory)));
            let wait = world.next_due().map_or(Duration::MAX, |due| {
                (due - world.now).to_std().unwrap_or_default()
            });
            (guests.chain(hosts).chain(factory).collect(), wait)
        })
    }

    async fn listen(
        &mut self,
        address: SocketAddrV4,
        epoch: u64,
        server: Server,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (tls, idle) = match server {
            Server::Proxmox(config) => (Some(config), Some(PROXMOX_IDLE)),
            Server::Factory => (None, None),
            Server::Guest(listener) => (Some(listener.server_config()?), None),
        };
        let listener = TcpListener::bind(address).await?;
        let close = self.stop.child_token();
        let simulator = self.simulator.clone();
        let tls = tls.map(TlsAcceptor::from);
        let accepting = tokio::spawn(
            Acceptor {
                simulator,
                address,
                tls,
                idle,
                close: close.clone(),
            }
            .accept(listener),
        );
        self.open.insert(
            address,
            Open {
                epoch,
                close,
                accepting,
            },
        );
        Ok(())
    }
}

impl Acceptor {
    async fn accept(self, listener: TcpListener) {
        while let Some(accepted) = self.close.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().handshake(stream))),
                // Out of file descriptors, most likely.
                Err(_) => sleep(PAUSE).await,
            }
        }
    }

    async fn handshake(self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let Some(tls) = &self.tls else {
            return self.serve_connection(stream, None).await;
        };
        let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(stream)).await else {
            return;
        };
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        let certificate =
            certificate.map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec())));
        self.serve_connection(stream, certificate).await;
    }

    async fn serve_connection(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        client: Option<String>,
    ) {
        let Ok(session) = self.simulator.dial(self.address.into(), client.as_deref()) else {
            return;
        };
        let broken = CancellationToken::new();
        let mut builder = Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(self.idle);
        let service = service_fn(|request| answer(session.clone(), request, broken.clone()));
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            () = broken.cancelled() => {}
            _ = &mut connection => {}
            () = self.close.cancelled() => {
                connection.as_mut().graceful_shutdown();
                let _ = timeout(SHUTDOWN_GRACE, connection).await;
            }
        }
    }
}

async fn answer(
    session: Session,
    request: http::Request<Incoming>,
    broken: CancellationToken,
) -> Result<http::Response<super::endpoint::Body>, Dropped> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, LARGEST_REQUEST)
        .collect()
        .await
        .map_err(|_| Dropped)?
        .to_bytes();
    session
        .call(http::Request::from_parts(head, body))
        .await
        .inspect_err(|_| broken.cancel())
}
