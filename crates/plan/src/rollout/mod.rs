//! The rollout of whatever reboots a node. All that is due on a node shares one drain and, where it
//! can, one reboot.
//!
//! Each pass derives a node's phase from its mark and its live state (`phase.rs`), and `next_step`
//! says what follows. No phase is stored, so a restart carries on. A config that needs no reboot is
//! rolled out by `config.rs`.

pub mod broken_node;
pub mod chores;
pub mod config;
pub mod drain;
mod halt;
mod phase;
pub mod progress;
mod side_by_side;
pub mod soft_taint;
mod start;
mod steps;

use drain::Drain;
use kedge_base::problem::Problem;
use kedge_machineconfig::compatibility;
use kedge_model::{
    Action, Approval, CarriedState, Cause, Change, ChangeKey, Chore, FindingKind, KubernetesStep,
    Next, NodeStep, Plan, Progress, ProxmoxStep, Queued, Step,
};
use phase::Phase;
pub use start::check_healthy_or_long_down;
use start::{ForWorkers, QueueHead};

use crate::diff::NodeDiff;
use crate::maintenance;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// The name of the phase in which a node waits for its turn.
pub const QUEUED: &str = "queued";

/// How long a node is given to come up, where nothing better is known.
pub const LONGEST_BOOT: std::time::Duration = std::time::Duration::from_secs(300);

/// One node's part in the rollout.
struct NodeRollout<'a> {
    view: &'a ClusterView<'a>,
    diff: &'a NodeDiff<'a>,
    node: ManagedNode<'a>,
    key: ChangeKey,
    /// A digest of what Git wants of the node now.
    target: String,
    /// None for what Git asks for.
    chore: Option<Chore>,
}

impl NodeRollout<'_> {
    /// A node's whole rollout, in the order in which it usually goes.
    fn next_step(&self, phase: &Phase, queue: &QueueHead) -> Next {
        match phase {
            Phase::Queued => {
                match self.chore {
                    Some(chore) => self.check_chore_may_start(chore, queue)?,
                    None => self.check_may_start(queue)?,
                }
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
            Phase::PoweredOff(vm_diff, record) => self
                .record_stop()
                .unwrap_or_else(|| self.bring_up(*vm_diff, record)),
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

            Phase::Held(wait) | Phase::Yielding(wait) => Err(wait.clone()),
            Phase::GivingWay => Ok(self
                .node
                .update_mark("go back into the queue", |mark| mark.claim = None)),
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
            .or_else(|wait| self.end_repair_if_overdue(&wait).ok_or(wait))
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
            key.1,
            self.diff.roll_fields(),
            next,
            needs_approval,
        );
        // A disk's size is no part of the node's target, and only a commit makes kedge grow one.
        if self.diff.disk_growth.is_some() {
            change.cause = Cause::Commit;
        }
        if view.is_rolled_beside_others(node) {
            change.uses_queue = change.next.as_ref().is_ok_and(side_by_side::takes_turns);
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

pub fn plan(view: &ClusterView, diffs: &[NodeDiff], carried: &mut CarriedState) -> Plan {
    let mut plan = Plan::default();
    let mut due: Vec<_> = diffs
        .iter()
        .filter(|diff| {
            diff.needs_reboot()
                || (is_under_way(&diff.node) && chores::under_way(view, diff).is_none())
        })
        .filter(|diff| !maintenance::has_claimed(&diff.node))
        .collect();
    // A node that is down fails the checks of all the others, so it goes first. One that has yet to
    // join, or that waits for another cluster, goes last.
    due.sort_by_key(|diff| {
        (
            !is_under_way(&diff.node),
            view.staging.holds(&diff.node, Action::Roll),
            !diff.node.mark.joined,
            !view.is_down(&diff.node),
        )
    });
    let Some(first) = due.first() else {
        carried.first_worker = None;
        carried.proven.clear();
        return plan;
    };
    let approval = approval(view);
    let for_workers = (view.cluster.workers_at_once() > 1).then(|| ForWorkers {
        approval: &approval,
        open: match due.iter().find(|diff| diff.node.is_control_plane()) {
            Some(diff) => Err(Queued::Behind(diff.node.name().to_owned()).into()),
            None => view.check_worker_may_join_others(),
        },
        room: (view.check_rolled_workers_stay_up()).and_then(|()| view.check_room_for_worker(None)),
    });
    let queue = QueueHead {
        first: first.node,
        open: view.check_queue_is_open(None),
        for_workers,
    };
    let has_begun = due.iter().any(|diff| diff.node.mark.claim.is_some());
    let mut pulls_left = if has_begun && view.check_not_halted().is_ok() {
        view.cluster.workers_at_once()
    } else {
        0
    };
    for diff in due {
        let node = diff.node;
        if diff.needs_reboot() {
            warn_of_bare_pods(&node, &mut plan);
        }
        let key = (node.object(), Action::Roll);
        let rollout = NodeRollout {
            view,
            diff,
            node,
            key,
            target: view.target(diff.spec),
            chore: None,
        };
        rollout.follow_first_worker(&approval, carried);
        let change = rollout.change(&queue, &approval);
        plan.note_refusal(&change.object, &change.next);
        if pulls_left > 0 && change.phase == Some(QUEUED) {
            pulls_left -= 1;
            plan.pulls.extend(rollout.pull_ahead(&approval));
        }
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
