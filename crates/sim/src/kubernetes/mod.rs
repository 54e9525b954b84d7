//! As much of Kubernetes as a rollout meets: an API server, the kubelets, and the controllers that
//! move pods.

mod api;
mod budget;
pub mod fields;
mod jobs;
mod kubelet;
pub mod mirror;
mod object;
pub mod real;
mod selector;
pub mod store;
pub mod types;
mod workloads;

pub use kubelet::Kubelet;

use self::store::Store;
use super::guests::timeline::Timeline;

/// One pass of everything that acts on a cluster's objects by itself.
pub fn run(store: &mut Store, kubelets: &[Kubelet], timeline: &mut Timeline) {
    store.note_cordons();
    let pods = store.pods_by_node();
    for kubelet in kubelets {
        kubelet.run(
            store,
            pods.get(kubelet.name()).map_or(&[], Vec::as_slice),
            timeline,
        );
    }
    kubelet::watch_nodes(store, kubelets, timeline);
    workloads::schedule(store, timeline);
    if store.is_mirror() {
        workloads::grow_tenant(store, timeline);
    } else {
        workloads::run(store, timeline);
        jobs::run(store, timeline);
        budget::publish(store);
    }
}
