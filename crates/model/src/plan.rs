//! The planner's output: the changes to make, and what else it has found.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use kedge_base::Time;
use kedge_base::problem::Problem;
use serde::{Deserialize, Serialize};

use crate::{CarriedState, Change, Layout, Next, Object, Role, Standing, Version, VmId, Wait};

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Proxmox could not be read, so nothing else is known.
    pub proxmox_unreachable: bool,
    pub changes: Vec<Change>,
    /// Images to fetch ahead. They only save time, and are not listed.
    pub pulls: Vec<Change>,
    pub rollout: Option<RolloutProgress>,
    pub findings: Vec<Finding>,
    /// A digest of what Git wants of each object.
    pub targets: BTreeMap<Object, String>,
    /// Objects whose live state could not be read, so that listing no change for them proves
    /// nothing.
    pub unread: BTreeSet<Object>,
    /// The VMs that a task of Proxmox's is at work on.
    pub busy: BTreeSet<Object>,
    /// The cluster has been bootstrapped, which the journal should remember.
    pub bootstrapped: bool,
    pub carried: CarriedState,
    /// The halts that stand, each known by the time that it records.
    pub halts: BTreeSet<Time>,
    /// A node, etcd or the API is unhealthy, and no rollout explains that. It may be only a blip.
    pub is_unhealthy: bool,
    /// The Nodes whose pods this plan would name, had they been read.
    pub unread_pods: BTreeSet<String>,
    /// By node.
    pub orders: BTreeMap<String, crate::OrderNews>,
    pub nodes: Vec<NodeSummary>,
    pub versions: Vec<VersionSummary>,
    /// How many clusters come before this one.
    pub stage: usize,
    pub standing: Standing,
    pub layout: Option<Layout>,
    /// When a grace time ends, a window opens or a snapshot falls due, however long the interval
    /// is.
    pub requeue_at: Option<Time>,
}

/// Something wrong that no change of kedge's will fix.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub object: Object,
    pub kind: FindingKind,
    pub problem: Problem,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FindingKind {
    Unreadable,
    Refused,
    Halted,
    /// `apply` has given up on a step.
    Failed,
    /// Something keeps undoing a correction.
    #[serde(rename = "fighting")]
    Flapping,
    /// A node, etcd or the API has been unhealthy for longer than a blip.
    Degraded,
    /// A scheduled snapshot has not been taken.
    Overdue,
    Notice,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSummary {
    pub name: String,
    pub role: Role,
    /// None for bare metal.
    pub vmid: Option<VmId>,
    pub host: Option<String>,
    #[serde(default)]
    pub address: Option<Ipv4Addr>,
    pub state: String,
    /// Where it is in a rollout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<String>,
    pub talos: Option<Version>,
    pub kubelet: Option<Version>,
}

/// How far the reboots of a cluster's nodes have got.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutProgress {
    pub done: usize,
    pub total: usize,
    /// None until a node has been timed, and while the rollout stands still.
    pub seconds_left: Option<u64>,
}

impl std::fmt::Display for RolloutProgress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let nodes = if self.total == 1 { "node" } else { "nodes" };
        write!(f, "{} of {} {nodes} done", self.done, self.total)?;
        let Some(seconds) = self.seconds_left else {
            return Ok(());
        };
        let left = std::time::Duration::from_mins(seconds.div_ceil(60).max(1));
        write!(f, ", about {} left", humantime::format_duration(left))
    }
}

/// Of Talos, Kubernetes or a chart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionSummary {
    pub name: String,
    pub wanted: String,
    /// Several during an upgrade, and none if it is not installed or cannot be read.
    pub running: Vec<String>,
}

impl NodeSummary {
    /// Such as `rolling (draining)`.
    pub fn state_and_phase(&self) -> String {
        match &self.phase {
            Some(phase) if *phase != self.state => format!("{} ({phase})", self.state),
            _ => self.state.clone(),
        }
    }
}

impl Plan {
    pub fn without_proxmox(proxmox: &str, problem: Problem) -> Self {
        let mut plan = Self {
            proxmox_unreachable: true,
            ..Self::default()
        };
        plan.find(
            FindingKind::Unreadable,
            Object::Proxmox(proxmox.to_owned()),
            problem,
        );
        plan
    }

    /// Adds what one planner has returned. Its changes queue behind those that are listed already.
    pub fn append(&mut self, part: Self) {
        self.changes.extend(part.changes);
        self.pulls.extend(part.pulls);
        self.findings.extend(part.findings);
        self.targets.extend(part.targets);
        self.unread.extend(part.unread);
        self.busy.extend(part.busy);
        self.halts.extend(part.halts);
        self.unread_pods.extend(part.unread_pods);
        self.orders.extend(part.orders);
        self.nodes.extend(part.nodes);
        self.is_unhealthy |= part.is_unhealthy;
    }

    pub fn find(&mut self, kind: FindingKind, object: Object, problem: Problem) {
        self.findings.push(Finding {
            object,
            kind,
            problem,
        });
    }

    /// Lists a finding if a change's next step is refused.
    pub fn note_refusal(&mut self, object: &Object, next: &Next) {
        if let Err(Wait::Refused(problem)) = next {
            self.find(FindingKind::Refused, object.clone(), problem.clone());
        }
    }

    /// Records a halt that a resume would lift. `at` is the time that is stored with it.
    pub fn halt(&mut self, object: Object, at: Time, problem: Problem) {
        self.halts.insert(at);
        self.find(FindingKind::Halted, object, problem);
    }

    pub fn has(&self, kind: FindingKind) -> bool {
        self.findings.iter().any(|finding| finding.kind == kind)
    }

    pub fn waits_on_clusters(&self) -> impl Iterator<Item = &crate::OtherCluster> {
        self.changes
            .iter()
            .filter_map(|change| change.wait()?.on_cluster())
    }

    pub fn has_errors(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.kind != FindingKind::Notice)
    }
}
