//! When and how kedge may act on a cluster.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Schedule, Window};

#[derive(Debug, Clone)]
pub struct Policy {
    pub observe_only_layers: Vec<Layer>,
    pub window: Option<Window>,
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
}

impl Policy {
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
    /// Without a name, every object of the kind must pass, and there must be one.
    pub name: Option<String>,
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
    pub keep: usize,
    /// Public age keys.
    pub recipients: Vec<String>,
}
