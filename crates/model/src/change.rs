//! The planner's output: what differs, what to do about it next, and what it waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CarriedState, Cluster, Desired, Layer, Layout, Policy, ProxmoxSpec, Step, VmId};
use kedge_base::Time;
use kedge_base::problem::Problem;

/// What one worker looks after.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Proxmox(String),
    Cluster(String),
}

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Proxmox could not be read, so nothing else is known.
    pub proxmox_unreachable: bool,
    pub changes: Vec<Change>,
    pub findings: Vec<Finding>,
    /// A digest of what Git wants of each object.
    pub targets: BTreeMap<Object, String>,
    /// Objects whose live state could not be read, so that listing no change for them proves nothing.
    pub unread: BTreeSet<Object>,
    /// The cluster has been bootstrapped, which the journal should remember.
    pub bootstrapped: bool,
    pub carried: CarriedState,
    /// The halts that stand, each known by the time that it records.
    pub halts: BTreeSet<Time>,
    /// A node, etcd or the API is unhealthy, and no rollout explains that. It may be only a blip.
    pub is_unhealthy: bool,
    /// The Nodes whose pods this plan would name, had they been read.
    pub unread_pods: BTreeSet<String>,
    pub nodes: Vec<NodeSummary>,
    pub layout: Option<Layout>,
    /// When a grace time ends, a window opens or a snapshot falls due, however long the interval is.
    pub requeue_at: Option<Time>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Proxmox(String),
    Cluster(String),
    Etcd,
    Kubernetes,
    Manifests,
    Vm { node: String, vmid: VmId },
    Node(String),
    HaResource { node: String, vmid: VmId },
    HaRule(String),
    Sdn,
    Pool(String),
    CephPool(String),
    Template { name: String, vmid: VmId },
    Iso { file: String, host: String },
    Component(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Create,
    Update,
    Start,
    Configure,
    Bootstrap,
    Restore,
    Upgrade,
    /// One drain and reboot for everything that is due on a node.
    Roll,
    Replace,
    Remove,
    Snapshot,
    /// Puts back a component's objects that were edited or deleted.
    Repair,
    /// Parts VMs that share a host against a rule.
    Separate,
    /// Marks what someone else built as kedge's, or takes the marks off.
    Adopt,
    Release,
}

/// Names a change from the pass that first lists it to the one that finds it done.
pub type ChangeKey = (Object, Action);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Impact {
    Safe,
    Disruptive,
    Destructive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Commit,
    Drift,
    Unknown,
}

#[derive(Debug, Clone)]
pub struct Change {
    pub object: Object,
    pub action: Action,
    pub fields: Vec<Field>,
    pub impact: Impact,
    pub cause: Cause,
    /// What a person must have agreed to before the first step. None once the change is under way.
    pub approval: Option<Approval>,
    /// The id of the gate that it has passed, or will come to. An approval of that id lasts while the change does.
    pub covered_by: Option<String>,
    /// Goes through the cluster's one queue, rather than beside other changes.
    pub queued: bool,
    pub next: Next,
}

/// Secret values are redacted before they get here.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Approval {
    /// Changes with any part of what is being agreed to.
    pub id: String,
    /// Why this needs `approve` whatever the policy says.
    pub required_because: Option<String>,
    /// Fixes a node that is down already, so it does not wait for the window.
    pub skips_window: bool,
}

#[derive(Debug, Clone)]
pub enum Next {
    Ready(Box<Step>),
    Waits(Wait),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub on: Blocker,
    pub reason: String,
    #[serde(skip)]
    pub countdown: Option<Countdown>,
}

/// A wait that kedge acts on once it has lasted. Time spent waiting for anything else does not count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Countdown {
    /// The node is down while the rest of its cluster is well.
    Repair,
    /// The check at this position of `policy.checks` fails.
    Check(usize),
    /// The node is healthy on its new config.
    Settle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Blocker {
    /// Something is under way that ends by itself: a boot, a task, evicted pods.
    Progress,
    /// Another change comes first.
    #[serde(rename = "turn")]
    Queued,
    /// A template, pool or network that the clusters share is made first.
    #[serde(rename = "supply")]
    Dependency,
    /// A safety gate is closed, and may open by itself.
    Health,
    Grace,
    /// Something keeps undoing it, so the next try is put off.
    #[serde(rename = "fight")]
    Flapping,
    Window,
    Approval,
    /// A person must act: lift a hold, fix Git, resume.
    #[serde(rename = "person")]
    Operator,
    Paused,
    Observing,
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
    pub role: super::Role,
    /// None for bare metal.
    pub vmid: Option<VmId>,
    pub host: Option<String>,
    #[serde(default)]
    pub address: Option<Ipv4Addr>,
    pub state: String,
    pub talos: Option<super::Version>,
    pub kubelet: Option<super::Version>,
}

impl Scope {
    pub fn cluster<'a>(&self, desired: &'a Desired) -> Option<&'a Cluster> {
        match self {
            Self::Cluster(name) => desired.clusters.get(name),
            Self::Proxmox(_) => None,
        }
    }

    pub fn proxmox<'a>(&self, desired: &'a Desired) -> Option<&'a Arc<ProxmoxSpec>> {
        match self {
            Self::Cluster(name) => desired.clusters.get(name)?.proxmox.as_ref(),
            Self::Proxmox(name) => desired.proxmox.get(name),
        }
    }

    pub fn policy<'a>(&self, desired: &'a Desired) -> Option<&'a Policy> {
        match self {
            Self::Cluster(name) => desired.clusters.get(name).map(|cluster| &cluster.policy),
            Self::Proxmox(name) => desired.proxmox.get(name).map(|proxmox| &proxmox.policy),
        }
    }
}

impl Plan {
    pub fn without_proxmox(proxmox: &str, problem: Problem) -> Self {
        let finding = Finding { object: Object::Proxmox(proxmox.to_owned()), kind: FindingKind::Unreadable, problem };
        Self { proxmox_unreachable: true, findings: vec![finding], ..Self::default() }
    }

    pub fn find(&mut self, kind: FindingKind, object: Object, problem: Problem) {
        self.findings.push(Finding { object, kind, problem });
    }

    /// Records a refusal, and gives the wait for the change that it stops.
    pub fn refuse(&mut self, object: Object, problem: Problem) -> Next {
        let next = Blocker::Operator.because(&problem.message);
        self.find(FindingKind::Refused, object, problem);
        next
    }

    /// Records a halt that a resume would lift. `at` is the time that is stored with it.
    pub fn halt(&mut self, object: Object, at: Time, problem: Problem) {
        self.halts.insert(at);
        self.find(FindingKind::Halted, object, problem);
    }

    pub fn has(&self, kind: FindingKind) -> bool {
        self.findings.iter().any(|finding| finding.kind == kind)
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(|finding| finding.kind != FindingKind::Notice)
    }
}

impl Change {
    pub fn safe(object: Object, action: Action, fields: Vec<Field>, next: Next) -> Self {
        Self {
            object,
            action,
            fields,
            impact: Impact::Safe,
            cause: Cause::Unknown,
            approval: None,
            covered_by: None,
            queued: false,
            next,
        }
    }

    /// It interrupts something that runs. Without a gate, consent has been given already.
    pub fn disruptive(
        object: Object,
        action: Action,
        fields: Vec<Field>,
        next: Next,
        approval: Option<Approval>,
    ) -> Self {
        Self {
            object,
            action,
            fields,
            impact: Impact::Disruptive,
            cause: Cause::Unknown,
            approval,
            covered_by: None,
            queued: true,
            next,
        }
    }

    /// It loses data or a member.
    pub fn destructive(
        object: Object,
        action: Action,
        fields: Vec<Field>,
        next: Next,
        approval: Option<Approval>,
    ) -> Self {
        Self { impact: Impact::Destructive, ..Self::disruptive(object, action, fields, next, approval) }
    }

    pub fn queued(self) -> Self {
        Self { queued: true, ..self }
    }

    pub fn risky(self, impact: Impact, approval: Option<Approval>) -> Self {
        Self { impact, approval, queued: true, ..self }
    }

    pub fn covered_by(self, approval: &Approval) -> Self {
        Self { covered_by: Some(approval.id.clone()), ..self }
    }

    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    pub fn key(&self) -> ChangeKey {
        (self.object.clone(), self.action)
    }

    pub fn wait(&self) -> Option<&Wait> {
        match &self.next {
            Next::Ready(_) => None,
            Next::Waits(wait) => Some(wait),
        }
    }
}

impl Approval {
    pub fn new<T: AsRef<[u8]>>(agreed: impl IntoIterator<Item = T>) -> Self {
        Self { id: super::digest(agreed), required_because: None, skips_window: false }
    }
}

impl Field {
    pub fn new(name: impl Into<String>, old: Option<impl ToString>, new: impl ToString) -> Self {
        Self { name: name.into(), old: old.map(|old| old.to_string()), new: Some(new.to_string()) }
    }

    pub fn added(name: impl Into<String>, new: impl ToString) -> Self {
        Self::new(name, None::<&str>, new)
    }

    pub fn removed(name: impl Into<String>, old: impl ToString) -> Self {
        Self { name: name.into(), old: Some(old.to_string()), new: None }
    }
}

impl Wait {
    pub fn new(on: Blocker, reason: impl Into<String>) -> Self {
        Self { on, reason: reason.into(), countdown: None }
    }
}

impl Blocker {
    pub fn because(self, reason: impl Into<String>) -> Next {
        Next::Waits(Wait::new(self, reason))
    }
}

impl Countdown {
    pub fn because(self, reason: String) -> Next {
        let on = if self == Self::Settle { Blocker::Progress } else { Blocker::Health };
        Next::Waits(Wait { on, reason, countdown: Some(self) })
    }
}

impl From<Step> for Next {
    fn from(step: Step) -> Self {
        Self::Ready(Box::new(step))
    }
}

impl Object {
    pub fn layer(&self) -> Layer {
        match self {
            Self::Cluster(_) | Self::Etcd | Self::Kubernetes | Self::Manifests | Self::Node(_) => Layer::Talos,
            Self::Component(_) => Layer::Components,
            _ => Layer::Proxmox,
        }
    }

    pub fn node(&self) -> Option<&str> {
        match self {
            Self::Vm { node, .. } | Self::Node(node) | Self::HaResource { node, .. } => Some(node),
            _ => None,
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxmox(name) => write!(f, "proxmox {name}"),
            Self::Cluster(name) => write!(f, "cluster {name}"),
            Self::Etcd => f.write_str("etcd"),
            Self::Kubernetes => f.write_str("kubernetes"),
            Self::Manifests => f.write_str("bootstrap manifests"),
            Self::Vm { node, vmid } => write!(f, "vm {node} ({vmid})"),
            Self::Node(name) => write!(f, "node {name}"),
            Self::HaResource { node, vmid } => write!(f, "ha-resource vm:{vmid} ({node})"),
            Self::HaRule(name) => write!(f, "ha-rule {name}"),
            Self::Sdn => f.write_str("sdn"),
            Self::Pool(name) => write!(f, "pool {name}"),
            Self::CephPool(name) => write!(f, "ceph-pool {name}"),
            Self::Template { name, vmid } => write!(f, "template {name} ({vmid})"),
            Self::Iso { file, host } => write!(f, "iso {file} on {host}"),
            Self::Component(name) => write!(f, "component {name}"),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxmox(name) => write!(f, "proxmox {name}"),
            Self::Cluster(name) => write!(f, "cluster {name}"),
        }
    }
}

/// Shows a choice as the word that JSON has for it.
macro_rules! shown_as_in_json {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
shown_as_in_json!(Action, Impact, Cause, Blocker, FindingKind, Layer);
