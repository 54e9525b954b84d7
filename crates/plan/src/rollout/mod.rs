//! The rollout of whatever reboots a node. All that is due on a node shares one drain and, where it
//! can, one reboot.
//!
//! Each pass derives a node's phase from its mark and its live state (`phase.rs`), and `next_step`
//! says what follows. No phase is stored, so a restart carries on. A config that needs no reboot is
//! rolled out by `config.rs`.

pub mod broken_node;
pub mod config;
pub mod drain;
mod halt;
mod phase;
mod start;
mod steps;

use drain::Drain;
use kedge_base::problem::Problem;
use kedge_machineconfig::compatibility;
use kedge_model::{
    Action, Approval, Cause, Change, ChangeKey, FindingKind, KubernetesStep, Next, NodeStep, Plan,
    Progress, ProxmoxStep, Step,
};
use phase::Phase;
use start::QueueHead;

use crate::diff::NodeDiff;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// The name of the phase in which a node waits for its turn.
pub const QUEUED: &str = "queued";

/// One node's part in the rollout.
struct NodeRollout<'a> {
    view: &'a ClusterView<'a>,
    diff: &'a NodeDiff<'a>,
    node: ManagedNode<'a>,
    key: ChangeKey,
    /// A digest of what Git wants of the node now.
    target: String,
}

impl NodeRollout<'_> {
    /// A node's whole rollout, in the order in which it usually goes.
    fn next_step(&self, phase: &Phase, queue: &QueueHead) -> Next {
        match phase {
            Phase::Queued => {
                self.check_may_start(queue)?;
                Ok(self.claim())
            }
            Phase::Draining(claim) => {
                self.check_may_go_down(claim)?;
                self.drain().cordon_or_evict()
            }
            Phase::Drained(claim, kind) => {
                self.check_may_go_down(claim)?;
                Ok(self.install_or_reboot(claim, *kind))
            }
            Phase::Rebooting(progress) => Err(progress.clone().into()),
            Phase::PoweredOff(vm_diff, record) => self.bring_up(*vm_diff, record),
            Phase::Verifying(unhealthy) => Err(Progress::Recovering(unhealthy.clone()).into()),
            Phase::Configuring(config) => {
                if !config.is_inert && !self.view.is_down(&self.node) {
                    self.view.check_no_config_is_unverified(Some(&self.node))?;
                }
                Ok(config::reconfigure(self.view, &self.node, config))
            }
            Phase::VerifyingConfig => {
                config::verify(self.view, &self.node, &self.key, &self.target)
            }
            Phase::Healthy => Ok(self.uncordon_or_unclaim()),

            Phase::Held(wait) => Err(wait.clone()),
            Phase::Failed(claim, reason) => Ok(self.halt(claim, reason.clone())),
            Phase::Halted => self.view.while_halted(&self.node),
            Phase::Superseded(claim) => Ok(self.retarget(claim)),
            Phase::Resuming => self.clear_halt_or_cordon(),
        }
    }

    fn change(&self, queue: &QueueHead, approval: &Approval) -> Change {
        let Self {
            view,
            node,
            key,
            target,
            ..
        } = self;
        let phase = self.phase();
        let mut next = self
            .next_step(&phase, queue)
            .or_else(|wait| view.halt_if_overdue(node, key, target, wait));
        // A node under way is finished without asking again, unless its claim may have come back
        // with a backup.
        let needs_approval = match phase {
            Phase::Queued => Some(approval.clone()),
            Phase::Superseded(_) => Some(Approval {
                skips_window: node.is_claim_current(),
                ..approval.clone()
            }),
            _ if next.as_ref().is_ok_and(is_disruptive) && !node.is_claim_current() => {
                next = view.check_downtime_is_allowed(node).and(next);
                Some(approval.clone())
            }
            _ => None,
        };
        let mut change = Change::disruptive(
            node.object(),
            Action::Roll,
            self.diff.roll_fields(),
            next,
            needs_approval,
        );
        // A disk's size is no part of the node's target, and only a commit makes kedge grow one.
        if self.diff.disk_growth.is_some() {
            change.cause = Cause::Commit;
        }
        change.covered_by(approval).in_phase(phase.name())
    }

    fn drain(&self) -> Drain<'_> {
        Drain {
            view: self.view,
            node: self.node,
            key: &self.key,
            target: &self.target,
        }
    }
}

pub fn plan(view: &ClusterView, diffs: &[NodeDiff]) -> Plan {
    let mut plan = Plan::default();
    let mut due: Vec<_> = diffs
        .iter()
        .filter(|diff| diff.needs_reboot() || is_under_way(&diff.node))
        .collect();
    // A node that is down fails the checks of all the others, so it goes first. One that has yet to
    // join goes last.
    due.sort_by_key(|diff| {
        (
            !is_under_way(&diff.node),
            !diff.node.mark.joined,
            !view.is_down(&diff.node),
        )
    });
    let Some(first) = due.first() else {
        return plan;
    };
    let queue = QueueHead {
        first: first.node,
        open: view.check_queue_is_open(None),
    };
    let approval = approval(view);
    for diff in due {
        let node = diff.node;
        if diff.needs_reboot() {
            warn_of_bare_pods(&node, &mut plan);
        }
        let key = (node.object(), Action::Roll);
        let change = NodeRollout {
            view,
            diff,
            node,
            key,
            target: view.target(diff.spec),
        }
        .change(&queue, &approval);
        plan.note_refusal(&change.object, &change.next);
        plan.changes.push(change);
    }
    plan
}

/// One approval covers the whole rollout, and no other.
pub fn approval(view: &ClusterView) -> Approval {
    let cluster = view.cluster;
    let targets = cluster.nodes.iter().map(|spec| view.target(spec));
    let approval = Approval::new(
        [cluster.name.clone(), "roll".into()]
            .into_iter()
            .chain(targets),
    );
    let wanted = cluster.talos.minor();
    let is_upgrade = view.managed_nodes().any(|node| {
        node.talos()
            .is_some_and(|talos| wanted > talos.image.version.minor())
    });
    if is_upgrade && wanted > compatibility::NEWEST_KNOWN && !cluster.policy.external_upgrades {
        return approval.required_because(format!("Talos {wanted} is newer than this kedge knows"));
    }
    approval
}

/// It has a claim, a cordon or a halt of this rollout. If it has an unverified config, its halt
/// belongs to the config rollout.
fn is_under_way(node: &ManagedNode) -> bool {
    let mark = node.mark;
    mark.claim.is_some()
        || (mark.halt.is_some() && mark.unverified.is_none())
        || node.cordon_annotation().is_some()
}

/// Any step but those known to be harmless.
fn is_disruptive(step: &Step) -> bool {
    !matches!(
        step,
        Step::Kubernetes(KubernetesStep::Uncordon { .. })
            | Step::Node(NodeStep::Claim { .. })
            | Step::Proxmox(ProxmoxStep::StartVm(_) | ProxmoxStep::SetHaState { .. })
            | Step::Mark(_)
    )
}

/// A drain leaves them where they are, since nothing would make them again.
fn warn_of_bare_pods(node: &ManagedNode, plan: &mut Plan) {
    let Some(kube) = node.kube else { return };
    let Some(pods) = drain::bare_pods(kube) else {
        plan.unread_pods.insert(kube.name.clone());
        return;
    };
    if !pods.is_empty() {
        let message = format!(
            "these pods have no controller, and go down with its reboot: {}",
            pods.join(", ")
        );
        let problem = Problem::new(message).hint("they are not evicted, and stay on the node");
        plan.find(FindingKind::Notice, node.object(), problem);
    }
}
