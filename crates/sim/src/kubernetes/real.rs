//! Real etcd, kube-apiserver and kube-controller-manager in place of the embedded Kubernetes, one
//! set for each etcd.
//!
//! A node's port 6443 still ends TLS with the cluster's CA, counts each request and fails with its
//! node. It then passes the request on. The simulated kubelets and the referee work on a mirror of
//! the real objects.

mod programs;
mod upstream;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::programs::Programs;
pub use self::upstream::Upstream;
use super::store::Store;
use crate::Simulator;
use crate::endpoint::{Body, Dropped};
use crate::guests::Guests;
use kedge_base::problem::Problem;

const POLL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Kube {
    /// The little of Kubernetes that rollouts need
    #[default]
    Embedded,
    /// etcd, kube-apiserver and kube-controller-manager from PATH
    Real,
}

impl Kube {
    pub const REAL_PROGRAMS: [&str; 3] = ["etcd", "kube-apiserver", "kube-controller-manager"];
}

/// Stands in a response's extensions for the answer that only the real API server can give.
#[derive(Clone)]
pub struct Forward {
    pub(super) upstream: Arc<Upstream>,
    pub(super) request: http::Request<Bytes>,
    pub(super) user: Option<User>,
    pub(super) writes: bool,
    pub(super) loses_reply: bool,
}

/// As the client's certificate has it.
#[derive(Clone)]
pub struct User {
    pub name: Arc<str>,
    pub groups: Arc<[String]>,
}

impl Forward {
    pub async fn send(self, simulator: &Simulator) -> Result<http::Response<Body>, Dropped> {
        let response = self
            .upstream
            .forward(self.request, self.user.as_ref())
            .await
            .map_err(|_| Dropped)?;
        if self.writes {
            // The referee must know of a write before its caller can act on it.
            self.upstream
                .synchronise(simulator)
                .await
                .map_err(|_| Dropped)?;
        }
        if self.loses_reply {
            Err(Dropped)
        } else {
            Ok(response)
        }
    }
}

/// Runs the real programs for each cluster that is bootstrapped from now until `stop`.
pub async fn start(simulator: Simulator, stop: CancellationToken) -> Result<(), Problem> {
    programs::check().await?;
    tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
        let mut running = BTreeMap::new();
        loop {
            let clusters = |guests: &Guests| {
                Vec::from_iter(
                    guests
                        .clusters
                        .values()
                        .flat_map(|c| &c.etcd_clusters)
                        .map(|etcd_cluster| etcd_cluster.id),
                )
            };
            let etcd_clusters = simulator.read_world(|world| clusters(&world.guests));
            running.retain(|etcd_cluster, _| etcd_clusters.contains(etcd_cluster));
            for etcd_cluster in etcd_clusters {
                running.entry(etcd_cluster).or_insert_with(|| {
                    let stop = stop.child_token();
                    tokio::spawn(
                        stop.clone()
                            .run_until_cancelled_owned(back(simulator.clone(), etcd_cluster)),
                    );
                    stop.drop_guard()
                });
            }
            sleep(POLL).await;
        }
    }));
    Ok(())
}

async fn back(simulator: Simulator, etcd_cluster: u64) {
    let address = Ipv4Addr::new(127, simulator.settings().network, 0, 253);
    let snapshot = simulator.with_guests(|guests, _| {
        let mut clusters = guests.clusters.values_mut();
        clusters.find_map(|it| it.etcd_cluster_by_id(etcd_cluster)?.recovered_from.take())
    });
    let (_programs, upstream) = match Programs::start(address, etcd_cluster, snapshot).await {
        Ok((programs, upstream)) => (programs, Arc::new(upstream)),
        Err(error) => return tracing::error!("simulator: cannot start Kubernetes: {error}"),
    };
    let mut attached = false;
    loop {
        match upstream.synchronise(&simulator).await {
            Ok(()) if attached => {}
            Ok(()) => {
                attached = with_store(&simulator, etcd_cluster, |store| {
                    store.upstream = Some(upstream.clone())
                })
                .is_some()
            }
            Err(error) => tracing::warn!("simulator: the real Kubernetes does not answer: {error}"),
        }
        sleep(POLL).await;
    }
}

/// Nothing if that etcd is gone.
fn with_store<R>(
    simulator: &Simulator,
    etcd_cluster: u64,
    act: impl FnOnce(&mut Store) -> R,
) -> Option<R> {
    simulator.with_guests(|guests, _| {
        let (cluster, etcd_cluster) = guests
            .clusters
            .iter_mut()
            .find_map(|(id, cluster)| Some((*id, cluster.etcd_cluster_by_id(etcd_cluster)?)))?;
        let revision = etcd_cluster.store.revision;
        let result = act(&mut etcd_cluster.store);
        if etcd_cluster.store.revision != revision {
            guests.referee.judge_cordons(cluster, &etcd_cluster.store);
            guests.settle();
        }
        Some(result)
    })
}
