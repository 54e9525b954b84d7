//! The floor under a pass: its requests sent again by bare hyper, over connections that are open
//! already.
//!
//! No request waits for another's answer, and no reply is parsed. Only kedge's limits on
//! concurrency are kept.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kedge_io::observe::NODES_AT_ONCE;
use kedge_machineconfig::Credentials;
use kedge_sim::Arrival;
use kedge_sys::clock::Clock;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use secrecy::ExposeSecret;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Semaphore};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::passes::{is_proxmox, is_talos};
use crate::site::Site;

const RUNS: usize = 5;

type Sent = Request<Full<Bytes>>;

enum Connection {
    /// One of the connections that empty a queue between them.
    Queue {
        sender: Mutex<http1::SendRequest<Full<Bytes>>>,
        queue: Arc<Queue>,
    },
    /// All of one node's requests at once, as soon as its cluster has a slot.
    Node {
        sender: http2::SendRequest<Full<Bytes>>,
        requests: Vec<Sent>,
        slots: Arc<Semaphore>,
    },
}

struct Queue {
    requests: Vec<Sent>,
    next: AtomicUsize,
}

pub fn time(site: &Site, requests: &[Arrival]) -> Duration {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connections: Vec<_> = connections(site, requests)
            .await
            .into_iter()
            .map(Arc::new)
            .collect();
        let mut times = Vec::new();
        for _ in 0..=RUNS {
            for connection in connections.iter() {
                connection.rewind();
            }
            let start = Instant::now();
            let running = connections
                .iter()
                .cloned()
                .map(|connection| tokio::spawn(async move { connection.run().await }));
            let sent: usize = join_all(running)
                .await
                .into_iter()
                .map(Result::unwrap)
                .sum();
            times.push(start.elapsed());
            assert_eq!(sent, requests.len());
        }
        crate::table::median(times.into_iter().skip(1))
    })
}

async fn connections(site: &Site, requests: &[Arrival]) -> Vec<Connection> {
    let mut connections = Vec::new();
    let sent = |arrival: &Arrival| arrival.request.clone().map(Full::new);
    let now = Clock::System.now();
    let lifetime = Duration::from_secs(3600);
    for cluster in site.desired.clusters.values() {
        let is_its = |it: &&Arrival| {
            cluster
                .nodes
                .iter()
                .any(|node| node.ip == Some(*it.server.ip()))
        };
        let [talos, kubernetes] = [
            cluster.bundle.talos_admin(now, lifetime),
            cluster.bundle.kubernetes_admin(now, lifetime),
        ]
        .map(Result::unwrap);
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        let slots = Arc::new(Semaphore::new(NODES_AT_ONCE));
        for arrival in requests.iter().filter(is_its) {
            if is_talos(arrival) {
                nodes.entry(arrival.server).or_default().push(sent(arrival));
            } else {
                let stream = connect(
                    arrival.server,
                    &kubernetes.ca,
                    Some(&kubernetes),
                    "http/1.1",
                )
                .await;
                connections.push(Connection::of(stream, Queue::of(vec![sent(arrival)])).await);
            }
        }
        for (server, requests) in nodes {
            let stream = connect(server, &talos.ca, Some(&talos), "h2").await;
            let (sender, connection) = http2::handshake(TokioExecutor::new(), stream)
                .await
                .unwrap();
            tokio::spawn(connection);
            connections.push(Connection::Node {
                sender,
                requests,
                slots: slots.clone(),
            });
        }
    }
    // Last, since Proxmox closes idle connections, and then put first, since they take longest.
    let proxmox: Vec<_> = requests.iter().filter(|it| is_proxmox(it)).collect();
    let queue = Queue::of(proxmox.iter().map(|arrival| sent(arrival)).collect());
    for _ in 0..site.desired.proxmox["lab"].access.requests {
        let stream = connect(proxmox[0].server, &site.sim.proxmox_ca(), None, "http/1.1").await;
        connections.insert(0, Connection::of(stream, queue.clone()).await);
    }
    connections
}

impl Queue {
    fn of(requests: Vec<Sent>) -> Arc<Self> {
        Arc::new(Self {
            requests,
            next: AtomicUsize::new(0),
        })
    }
}

impl Connection {
    async fn of(stream: TokioIo<TlsStream<TcpStream>>, queue: Arc<Queue>) -> Self {
        let (sender, connection) = http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Self::Queue {
            sender: Mutex::new(sender),
            queue,
        }
    }

    fn rewind(&self) {
        if let Self::Queue { queue, .. } = self {
            queue.next.store(0, Ordering::Relaxed);
        }
    }

    /// Tells how many requests it sent.
    async fn run(&self) -> usize {
        match self {
            Self::Queue { sender, queue } => {
                let mut sender = sender.lock().await;
                let mut sent = 0;
                while let Some(request) = queue
                    .requests
                    .get(queue.next.fetch_add(1, Ordering::Relaxed))
                {
                    sender.ready().await.unwrap();
                    discard(sender.send_request(request.clone()).await.unwrap()).await;
                    sent += 1;
                }
                sent
            }
            Self::Node {
                sender,
                requests,
                slots,
            } => {
                let _slot = slots.acquire().await;
                let send = async |request: Sent| {
                    discard(sender.clone().send_request(request).await.unwrap()).await
                };
                join_all(requests.iter().cloned().map(send)).await.len()
            }
        }
    }
}

/// A refusal would be quicker to make than the real answer.
async fn discard(response: Response<Incoming>) {
    let (head, body) = response.into_parts();
    let body = body.collect().await.unwrap();
    let grpc = body.trailers().unwrap_or(&head.headers).get("grpc-status");
    assert!(
        head.status.is_success() && grpc.is_none_or(|status| status == "0"),
        "{head:?}"
    );
}

async fn connect(
    server: SocketAddrV4,
    authority: &str,
    identity: Option<&Credentials>,
    protocol: &str,
) -> TokioIo<TlsStream<TcpStream>> {
    let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate(authority)).unwrap();
    let builder = ClientConfig::builder_with_provider(kedge_sys::crypto::provider());
    let builder = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots);
    let mut config = match identity {
        Some(identity) => {
            let key =
                PrivateKeyDer::from_pem_slice(identity.key.expose_secret().as_bytes()).unwrap();
            builder
                .with_client_auth_cert(vec![certificate(&identity.certificate)], key)
                .unwrap()
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.into()];
    let stream = TcpStream::connect(server).await.unwrap();
    stream.set_nodelay(true).unwrap();
    TokioIo::new(
        TlsConnector::from(Arc::new(config))
            .connect((*server.ip()).into(), stream)
            .await
            .unwrap(),
    )
}
