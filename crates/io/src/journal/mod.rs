//! What the state directory keeps: history, approvals and pauses.

mod disk;
pub(crate) mod files;
mod memory;
mod store;
pub mod traces;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

pub use disk::DiskJournal;
pub use memory::MemoryJournal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    Cluster, ConfigRollout, Desired, Event, EventKind, Mark, Orders, Scope, SharedPauses,
    SyncRecord,
};

const OPERATOR_STATE: &str = "steering";

/// A write that fails stops nothing else.
pub trait Journal: Send + Sync {
    fn append(&self, event: &Event);
    /// The newest first.
    fn events(&self) -> Box<dyn Iterator<Item = Event> + '_>;
    fn get(&self, key: &str) -> Option<Vec<u8>>;
    fn put(&self, key: &str, value: Vec<u8>);
    /// Events otherwise reach the disk within seconds, and values at once.
    fn flush(&self) {}
    /// To be called often. Gives the alerts that have started or ended since the last call.
    fn maintain(&self, _now: Time) -> Vec<EventKind> {
        Vec::new()
    }
    /// Why nothing is being stored.
    fn write_error(&self) -> Option<Problem> {
        None
    }
    fn set_bounds(&self, _bounds: Bounds) {}
    /// Why the stored operator state may be out of date.
    fn operator_state_error(&self) -> Option<String> {
        None
    }
    /// Records apart from the values that etcd has run with a bundle, so that damage to them does
    /// not lose it.
    fn note_bootstrap(&self, _fingerprint: &str) {}
    fn has_bootstrap(&self, _fingerprint: &str) -> bool {
        false
    }
}

/// How much history is kept.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub age: Duration,
    /// Of the events as JSON.
    pub bytes: u64,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            age: Duration::from_secs(365 * 86_400),
            bytes: 32 << 20,
        }
    }
}

/// What operators have set: pauses, approvals, resumes and orders.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OperatorState {
    /// The whole site is.
    pub paused: bool,
    #[serde(skip_serializing_if = "SharedPauses::is_empty")]
    pub pauses: SharedPauses,
    /// Those that named no cluster.
    #[serde(flatten)]
    pub resumes: Resumes,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cluster_resumes: BTreeMap<String, Resumes>,
    /// By cluster, and by `proxmox NAME` for what a Proxmox shares.
    pub approved: BTreeMap<String, BTreeSet<String>>,
    /// The approvals that pass the window.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub urgent: BTreeSet<String>,
    #[serde(skip_serializing_if = "Orders::is_empty")]
    pub orders: Orders,
    pub last_good_commit: Option<String>,
    /// A commit that does not follow from the last good one, and that a person has agreed to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted_rewrite: Option<String>,
    /// An applied commit that a person has agreed to leave behind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overruled: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resumes {
    /// When the last one was.
    pub resumed: Option<Time>,
    /// The halts that they have lifted, the oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lifted: Vec<Time>,
}

/// What has come of reading a cluster's snapshots back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotChecks {
    /// When a copy was last found whole.
    pub here: Option<Time>,
    pub in_s3: Option<Time>,
    /// By name. They count for nothing, since the key may be unable to delete them.
    pub damaged_in_s3: BTreeSet<String>,
}

impl OperatorState {
    fn has_pause(&self) -> bool {
        self.paused || !self.pauses.own.is_empty()
    }
}

impl dyn Journal {
    pub fn record(&self, scope: &Scope) -> SyncRecord {
        self.load(&record_key(scope))
    }

    pub fn set_record(&self, scope: &Scope, record: &SyncRecord) {
        self.store(&record_key(scope), record);
    }

    /// The marks of a cluster's bare metal, by node.
    pub fn metal(&self, cluster: &Cluster) -> BTreeMap<String, Mark> {
        self.load(&format!("metal/{}", cluster.bundle_fingerprint))
    }

    pub fn amend_metal<R>(
        &self,
        cluster: &Cluster,
        amend: impl FnOnce(&mut BTreeMap<String, Mark>) -> R,
    ) -> R {
        self.amend(&format!("metal/{}", cluster.bundle_fingerprint), amend)
    }

    /// The config rollouts that could not go into a VM's mark, by node.
    pub fn config_rollouts(&self, cluster: &Cluster) -> BTreeMap<String, ConfigRollout> {
        self.load(&format!("config/{}", cluster.bundle_fingerprint))
    }

    pub fn set_config_rollout(&self, cluster: &Cluster, node: &str, rollout: ConfigRollout) {
        self.amend(
            &format!("config/{}", cluster.bundle_fingerprint),
            |rollouts: &mut BTreeMap<_, _>| {
                rollouts.insert(node.to_owned(), rollout);
                rollouts.retain(|_, rollout| *rollout != ConfigRollout::default());
            },
        );
    }

    /// Whether the cluster has a halt that is in no VM's mark, so that no other machine sees it.
    pub fn holds_halt(&self, cluster: &Cluster) -> bool {
        self.metal(cluster).values().any(|mark| mark.halt.is_some())
            || (self.config_rollouts(cluster).values()).any(|rollout| rollout.halt.is_some())
    }

    /// Proxmox's SDN lock never expires, and only its token or force opens it.
    pub fn sdn_token(&self, proxmox: &str) -> Option<String> {
        self.load(&format!("sdn-lock/{proxmox}"))
    }

    pub fn set_sdn_token(&self, proxmox: &str, token: Option<&str>) {
        self.store(&format!("sdn-lock/{proxmox}"), &token);
    }

    pub fn snapshot_checks(&self, cluster: &str) -> SnapshotChecks {
        self.load(&format!("snapshots/{cluster}"))
    }

    pub fn set_snapshot_checks(&self, cluster: &str, checks: &SnapshotChecks) {
        self.store(&format!("snapshots/{cluster}"), checks);
    }

    /// Those of a command that ran on its own and did not end, and when it began.
    pub fn unfinished_orders(&self) -> Option<(Time, Orders)> {
        self.load("orders")
    }

    pub fn set_unfinished_orders(&self, orders: Option<&(Time, Orders)>) {
        self.store("orders", &orders);
    }

    /// Copies what planning reads.
    pub fn copy_from(&self, other: &(dyn Journal + 'static), desired: &Desired) {
        self.set_unfinished_orders(other.unfinished_orders().as_ref());
        for scope in &desired.scopes() {
            self.set_record(scope, &other.record(scope));
        }
        for cluster in desired.clusters.values() {
            self.amend_metal(cluster, |marks| *marks = other.metal(cluster));
            for (node, rollout) in other.config_rollouts(cluster) {
                self.set_config_rollout(cluster, &node, rollout);
            }
        }
        for name in desired.proxmox.keys() {
            self.set_sdn_token(name, other.sdn_token(name).as_deref());
        }
    }

    pub fn operator_state(&self) -> OperatorState {
        self.load(OPERATOR_STATE)
    }

    pub fn set_operator_state(&self, operator_state: &OperatorState) {
        self.store(OPERATOR_STATE, operator_state);
    }

    fn amend<T: Serialize + DeserializeOwned + Default, R>(
        &self,
        key: &str,
        amend: impl FnOnce(&mut T) -> R,
    ) -> R {
        // Steps on different nodes run side by side.
        static LOCK: Mutex<()> = Mutex::new(());
        let _guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let mut value = self.load(key);
        let outcome = amend(&mut value);
        self.store(key, &value);
        outcome
    }

    fn load<T: DeserializeOwned + Default>(&self, key: &str) -> T {
        self.get(key)
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    fn store(&self, key: &str, value: &impl Serialize) {
        self.put(
            key,
            serde_json::to_vec(value).expect("the journal's values have a JSON form"),
        );
    }
}

fn record_key(scope: &Scope) -> String {
    match scope {
        Scope::Cluster(name) => format!("cluster/{name}"),
        Scope::Proxmox(name) => format!("proxmox/{name}"),
    }
}
