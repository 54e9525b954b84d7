//! What a benchmark needs of the way between a client and the simulator: a delay, and a record of
//! what passed.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// A request, as it reached its server.
pub struct Arrival {
    pub at: Instant,
    pub server: SocketAddrV4,
    /// Connections are numbered in the order in which they were made.
    pub connection: u64,
    pub request: http::Request<Bytes>,
}

#[derive(Default)]
pub(super) struct Traffic {
    pub latency: Duration,
    pub connections: u64,
    watcher: Option<UnboundedSender<Arrival>>,
}

impl Traffic {
    pub fn watch(&mut self) -> UnboundedReceiver<Arrival> {
        let (watcher, arrivals) = unbounded_channel();
        self.watcher = Some(watcher);
        arrivals
    }

    pub fn note(&self, server: SocketAddrV4, connection: u64, request: &http::Request<Bytes>) {
        if let Some(watcher) = self.watcher.as_ref().filter(|watcher| !watcher.is_closed()) {
            let _ = watcher.send(Arrival {
                at: Instant::now(),
                server,
                connection,
                request: request.clone(),
            });
        }
    }
}
