//! A plan as it is printed with `--json`. Scripts read these fields, so they only get added to.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{counted, escape_control};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    Action, Blocker, BrokenRule, Cause, Change, Field, Finding, FindingKind, Impact, Layout,
    NodeSummary, Object, Operator, OrderNews, OtherCluster, Plan, RolloutProgress, Scope, Step,
    VersionSummary, Wait,
};

pub(super) const IN_SYNC: &str = "in sync";
const DEGRADED: &str = "degraded";
/// What a cluster can be.
pub(super) const STATES: [&str; 7] = [
    "halted",
    "blocked",
    "converging",
    "unreadable",
    DEGRADED,
    IN_SYNC,
    "waiting",
];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub in_sync: bool,
    pub changes: Vec<ChangeReport>,
    pub findings: Vec<FindingReport>,
    pub clusters: Vec<ScopeReport>,
    #[serde(default)]
    pub proxmox: Vec<Layout>,
    /// What a resume would lift.
    #[serde(skip)]
    pub halts: BTreeSet<Time>,
    /// The objects that were not compared with Git, so that a change to one may be missing here.
    #[serde(skip)]
    pub unread: BTreeSet<String>,
    #[serde(skip)]
    pub orders: BTreeMap<String, OrderNews>,
    /// Proxmox could not be read, so none was.
    #[serde(skip)]
    pub proxmox_unreachable: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangeReport {
    pub cluster: Option<String>,
    pub object: String,
    pub node: Option<String>,
    pub action: Action,
    pub impact: Impact,
    pub cause: Cause,
    pub fields: Vec<Field>,
    /// What `approve` takes.
    pub id: Option<String>,
    #[serde(skip)]
    pub covered_by: Option<String>,
    pub next_step: Option<String>,
    pub waits: Option<WaitReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WaitReport {
    pub on: Blocker,
    pub reason: String,
    /// The one that it waits for, and when a soak there ends if that stays healthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FindingReport {
    pub cluster: Option<String>,
    pub object: String,
    pub kind: FindingKind,
    #[serde(flatten)]
    pub problem: Problem,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScopeReport {
    pub name: String,
    pub state: String,
    /// Whatever its state.
    #[serde(default)]
    pub degraded: bool,
    pub nodes: Vec<NodeSummary>,
    /// How many clusters it comes after, directly or not.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub stage: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<VersionSummary>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutProgress>,
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

impl WaitReport {
    fn of(change: &Change) -> Option<Self> {
        let (on, reason) = match change.wait() {
            Some(wait) => (wait.blocker(), wait.to_string()),
            None => (Blocker::Progress, change.held_by_budget.clone()?),
        };
        let other = change.wait().and_then(Wait::on_cluster);
        Some(Self {
            on,
            reason,
            cluster: other.and_then(OtherCluster::cluster).map(String::from),
            until: other.and_then(OtherCluster::until),
        })
    }
}

impl ScopeReport {
    /// Its state, and its health where the state does not say it.
    pub fn condition(&self) -> String {
        if self.degraded && self.state != DEGRADED {
            format!("{}, {DEGRADED}", self.state)
        } else {
            self.state.clone()
        }
    }

    /// Only a person can get it going again.
    pub fn is_stuck(&self) -> bool {
        STATES[..2].contains(&self.state.as_str())
    }
}

impl Report {
    pub fn of(scope: &Scope, plan: &Plan) -> Self {
        let cluster = match scope {
            Scope::Cluster(name) => Some(name.clone()),
            Scope::Proxmox(_) => None,
        };
        let change = |change: &Change| ChangeReport {
            cluster: cluster.clone(),
            object: change.object.to_string(),
            node: change.object.node().map(String::from),
            action: change.action,
            impact: change.impact(),
            cause: change.cause,
            fields: change.fields.clone(),
            id: change.approval.as_ref().map(|approval| approval.id.clone()),
            covered_by: change.covered_by.clone(),
            next_step: (change.next.as_ref().ok())
                .filter(|_| change.held_by_budget.is_none())
                .map(Step::to_string),
            waits: WaitReport::of(change),
        };
        let finding = |Finding {
                           object,
                           kind,
                           problem,
                       }: &Finding| FindingReport {
            cluster: if plan.proxmox_unreachable && *kind == FindingKind::Unreadable {
                None
            } else {
                cluster.clone()
            },
            object: object.to_string(),
            kind: *kind,
            problem: problem.clone(),
        };
        Self {
            in_sync: differences(plan).next().is_none() && !plan.has_errors() && !plan.is_unhealthy,
            changes: plan.changes.iter().map(change).collect(),
            findings: plan.findings.iter().map(finding).collect(),
            clusters: Vec::from_iter(cluster.clone().map(|name| ScopeReport {
                name,
                state: state(plan).into(),
                degraded: plan.has(FindingKind::Degraded),
                nodes: plan.nodes.clone(),
                stage: plan.stage,
                versions: plan.versions.clone(),
                rollout: plan.rollout.clone(),
            })),
            proxmox: Vec::from_iter(plan.layout.clone()),
            halts: plan.halts.clone(),
            orders: plan.orders.clone(),
            unread: plan.unread.iter().map(Object::to_string).collect(),
            proxmox_unreachable: plan.proxmox_unreachable,
        }
    }

    pub fn of_all(plans: &[(Scope, Plan)]) -> Self {
        Self::joined(plans.iter().map(|(scope, plan)| Self::of(scope, plan)))
    }

    /// Without the changes that a `reboot` or `replace` leaves alone.
    pub fn of_ordered(plans: &[(Scope, Plan)]) -> Self {
        let mut report = Self::of_all(plans);
        let left_alone = Operator::NotOrdered.to_string();
        (report.changes).retain(|change| {
            change
                .waits
                .as_ref()
                .is_none_or(|it| it.reason != left_alone)
        });
        report
    }

    pub fn joined(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut whole = Self {
            in_sync: true,
            ..Self::default()
        };
        for part in parts {
            whole.in_sync &= part.in_sync;
            whole.changes.extend(part.changes);
            whole.clusters.extend(part.clusters);
            whole.proxmox.extend(part.proxmox);
            whole.halts.extend(part.halts);
            whole.orders.extend(part.orders);
            whole.unread.extend(part.unread);
            whole.proxmox_unreachable |= part.proxmox_unreachable;
            // Each cluster on a Proxmox that cannot be read finds the same, if with another
            // endpoint first.
            let is_told = |new: &FindingReport| {
                whole.findings.iter().any(|told| {
                    told == new
                        || (new.kind == FindingKind::Unreadable
                            && new.cluster.is_none()
                            && told.object == new.object)
                })
            };
            let untold: Vec<_> = part
                .findings
                .into_iter()
                .filter(|finding| !is_told(finding))
                .collect();
            whole.findings.extend(untold);
        }
        whole
    }

    pub fn has_errors(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.kind != FindingKind::Notice)
    }

    /// A few words on each part that is not in sync.
    pub fn unsettled(&self) -> Vec<String> {
        let clusters = self
            .clusters
            .iter()
            .filter(|cluster| cluster.state != IN_SYNC);
        let mut parts: Vec<_> = clusters
            .map(|cluster| format!("{} {}", cluster.name, cluster.condition()))
            .collect();
        let shared = self
            .changes
            .iter()
            .filter(|change| change.cluster.is_none())
            .count();
        parts.extend((shared > 0).then(|| format!("{} on Proxmox", counted(shared, "change"))));
        let mut errors = self
            .findings
            .iter()
            .filter(|finding| finding.kind != FindingKind::Notice);
        let error = errors.find(|finding| finding.cluster.is_none());
        parts.extend(
            error.map(|finding| format!("{} {}", escape_control(&finding.object), finding.kind)),
        );
        parts
    }

    /// Those that do not hold as they stand, and those of Git's that have drifted.
    pub fn broken_rules(&self) -> Vec<BrokenRule> {
        let mut rules: Vec<_> = self
            .proxmox
            .iter()
            .flat_map(|layout| &layout.broken_rules)
            .cloned()
            .collect();
        for change in self
            .changes
            .iter()
            .filter(|change| change.cause != Cause::Commit)
        {
            let name = change.object.strip_prefix("ha-rule ");
            let Some(name) = name.filter(|name| rules.iter().all(|rule| rule.name != *name)) else {
                continue;
            };
            let reason = match change.action {
                Action::Create => "it is missing",
                Action::Separate => "its VMs share a host",
                _ => "it differs from Git",
            };
            rules.push(BrokenRule {
                name: name.to_owned(),
                reason: reason.into(),
                vms: Default::default(),
            });
        }
        rules
    }

    pub fn exit_code(&self) -> u8 {
        // Its own changes may be what fixes a degraded cluster.
        let is_error = |finding: &FindingReport| match finding.kind {
            FindingKind::Notice => false,
            FindingKind::Degraded => self.changes.iter().all(|it| it.cluster != finding.cluster),
            _ => true,
        };
        match (self.findings.iter().any(is_error), self.in_sync) {
            (true, _) => 1,
            (_, true) => 0,
            (_, false) => 2,
        }
    }
}

/// A snapshot that is being taken is no difference from Git.
fn differences(plan: &Plan) -> impl Iterator<Item = &Change> {
    let is_snapshot = |change: &&Change| change.action == Action::Snapshot && change.next.is_ok();
    plan.changes
        .iter()
        .filter(move |change| !is_snapshot(change))
}

fn state(plan: &Plan) -> &'static str {
    let [
        halted,
        blocked,
        converging,
        unreadable,
        degraded,
        in_sync,
        waiting,
    ] = STATES;
    let is_equal = differences(plan).next().is_none();
    let moves =
        differences(plan).any(|change| matches!(change.blocker(), None | Some(Blocker::Progress)));
    if plan.has(FindingKind::Halted) {
        halted
    } else if plan.has(FindingKind::Refused) || plan.has(FindingKind::Failed) {
        blocked
    } else if moves && !plan.proxmox_unreachable {
        converging
    } else if plan.has(FindingKind::Unreadable) {
        unreadable
    } else if is_equal && plan.has(FindingKind::Degraded) {
        degraded
    } else if is_equal && !plan.is_unhealthy {
        in_sync
    } else {
        waiting
    }
}
