//! When and how kedge may act on a cluster.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Schedule, Window};

#[derive(Debug, Clone)]
pub struct Policy {
    pub observe_only_layers: Vec<Layer>,
    pub window: Option<Window>,
    /// The clusters that must have run a shared change, for `soak`, before this one takes it.
    pub after: Vec<String>,
    pub soak: Duration,
    /// How long the daemon leaves a stopped or missing VM to whoever is working on it.
    pub grace: Duration,
    /// How long a node must stay healthy on a new config before the next one gets it.
    pub settle: Duration,
    pub drain_timeout: Duration,
    pub health_timeout: Duration,
    pub approve_disruptive: bool,
    /// Consent to the API outage that rebooting one of one or two control planes causes.
    pub allow_downtime: bool,
    pub external_upgrades: bool,
    pub checks: Vec<Check>,
    pub snapshots: SnapshotPolicy,
    pub repair: Option<RepairPolicy>,
    pub max_unavailable: MaxUnavailable,
}

/// How many workers a rollout may have out of service.
#[derive(Debug, Clone, Copy)]
pub enum MaxUnavailable {
    Count(usize),
    Percent(usize),
}

impl crate::Cluster {
    /// A percentage is rounded down, and is at least one.
    pub fn workers_at_once(&self) -> usize {
        match self.policy.max_unavailable {
            MaxUnavailable::Count(count) => count,
            MaxUnavailable::Percent(percent) => {
                let workers = self.nodes.len() - self.control_planes().count();
                (workers * percent / 100).max(1)
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct RepairPolicy {
    /// How long a worker must stay sick before each try.
    pub after: Duration,
    pub power_cycles: u32,
    pub rebuilds: bool,
}

impl Policy {
    pub fn enforces_any_layer(&self) -> bool {
        let layers = [Layer::Proxmox, Layer::Talos, Layer::Components];
        !layers
            .iter()
            .all(|it| self.observe_only_layers.contains(it))
    }

    /// How long something may be unhealthy or unreadable before that is news.
    pub fn alert_delay(&self) -> Duration {
        self.settle * 6
    }
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Observe,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    Proxmox,
    Talos,
    Components,
}

/// A condition on Kubernetes objects that must hold before another node is disrupted.
#[derive(Debug, Clone)]
pub struct Check {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    /// Without a name, every object of the kind that the filter lets through must pass.
    pub name: Option<String>,
    /// The value that an object must have at each of these paths, to count.
    pub filter: Vec<(String, String)>,
    /// A label selector.
    pub labels: Option<String>,
    /// It passes if no object counts.
    pub is_optional: bool,
    pub test: Test,
    pub timeout: Duration,
}

#[derive(Debug, Clone)]
pub enum Test {
    /// The entry of `status.conditions` with this type is `True`.
    Condition(String),
    Field {
        path: String,
        equals: String,
    },
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self
            .namespace
            .as_ref()
            .map(|namespace| format!("{namespace}/"))
            .unwrap_or_default();
        write!(
            f,
            "{} {place}{}",
            self.kind,
            self.name.as_deref().unwrap_or("*")
        )
    }
}

#[derive(Debug, Clone)]
pub struct SnapshotPolicy {
    pub schedule: Option<Schedule>,
    pub retention: Retention,
    pub s3: Option<S3>,
    /// Public age keys.
    pub recipients: Vec<String>,
}

/// A scheduled snapshot stays if any of these keeps it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retention {
    /// How many of the newest.
    pub keep: usize,
    /// For how many of the last hours that have a snapshot, the newest of each. Likewise the rest.
    pub hourly: usize,
    pub daily: usize,
    pub weekly: usize,
    pub monthly: usize,
}

/// Where snapshots are copied.
#[derive(Debug, Clone)]
pub struct S3 {
    pub endpoint: url::Url,
    pub bucket: String,
    pub region: String,
    /// Empty, or with a slash at its end.
    pub prefix: String,
    pub is_path_style: bool,
    pub trust: crate::Trust,
    pub access_key: secrecy::SecretString,
    pub secret_key: secrecy::SecretString,
}
