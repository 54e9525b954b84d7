//! The reboots that Git does not ask for. Each takes a rollout's phases, with a difference that
//! holds nothing of Git's, since that may still lack its approval, its window or its soak.

use kedge_model::{
    Approval, Blocker, Cause, Change, Chore, Field, Next, Plan, Progress, Queued, RestartKind,
    Step, Wait,
};

use super::start::QueueHead;
use super::{NodeRollout, warn_of_bare_pods};
use crate::chores::repair::{self, Remedy};
use crate::chores::{is_ordered, last_boot};
use crate::diff::NodeDiff;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// The chore that has claimed a node. Once Git wants something else of it, the claim is outdated
/// like any other.
pub(super) fn under_way(view: &ClusterView, diff: &NodeDiff) -> Option<Chore> {
    let claim = diff.node.mark.claim.as_ref()?;
    claim
        .chore
        .filter(|_| claim.target == view.target(diff.spec))
}

pub fn plan(view: &ClusterView, diffs: &[NodeDiff]) -> Plan {
    let mut plan = Plan::default();
    let options = view.context.options;
    let chore_of = |diff: &NodeDiff| {
        let is_ordered = || is_ordered(options, &diff.node, Chore::Reboot);
        let is_to_repair = || view.repair_due(diff.spec, &diff.node) == Some(Remedy::PowerCycle);
        under_way(view, diff)
            .or_else(|| is_ordered().then_some(Chore::Reboot))
            .or_else(|| is_to_repair().then_some(Chore::Repair))
    };
    let mut due: Vec<_> = diffs
        .iter()
        .filter_map(|diff| Some((diff, chore_of(diff)?)))
        .collect();
    let is_urgent = |node: &ManagedNode| {
        options
            .orders
            .0
            .get(node.name())
            .is_some_and(|it| it.is_urgent)
    };
    // One that is down fails the checks of all the others. One that waits for a person goes last.
    due.sort_by_key(|(NodeDiff { node, .. }, chore)| {
        let needs_a_person = node.is_held() || view.check_downtime_is_allowed(node).is_err();
        (
            *chore != Chore::Reboot,
            needs_a_person,
            !is_urgent(node),
            !view.is_down(node),
        )
    });
    let Some((first, _)) = due.first() else {
        return plan;
    };
    let queue = QueueHead {
        first: first.node,
        open: view.check_queue_is_open(None),
        for_workers: None,
    };
    for (whole, chore) in due {
        let node = whole.node;
        if chore == Chore::Reboot {
            warn_of_bare_pods(&node, &mut plan);
        }
        let diff = whole.for_chore(restart_kind(view, whole, chore));
        let rollout = NodeRollout {
            view,
            diff: &diff,
            node,
            key: (node.object(), chore.action()),
            target: view.target(diff.spec),
            chore: Some(chore),
        };
        let ordered = options.orders.instance(node.name(), chore);
        let approval = chore.approval(node.name(), ordered.unwrap_or(last_boot(&node)), &[]);
        let change = rollout.chore_change(chore, &queue, &approval);
        plan.note_refusal(&change.object, &change.next);
        plan.changes.push(change);
    }
    plan
}

/// None once it is done, or no longer needed.
fn restart_kind(view: &ClusterView, diff: &NodeDiff, chore: Chore) -> Option<RestartKind> {
    let node = &diff.node;
    if diff.rebooted && under_way(view, diff).is_some() {
        return None;
    }
    match chore {
        Chore::Repair => view.is_down(node).then_some(RestartKind::PowerCycle),
        _ if node.talos().is_none() && node.vm.is_some() => Some(RestartKind::PowerCycle),
        _ => Some(RestartKind::Reboot),
    }
}

impl NodeRollout<'_> {
    fn chore_change(&self, chore: Chore, queue: &QueueHead, approval: &Approval) -> Change {
        let mut change = self.change(queue, approval);
        if chore == Chore::Reboot {
            change.fields = vec![Field::added("reason", "a person has asked for it")];
            return change.caused_by(Cause::Commit);
        }
        change.fields = vec![Field::new("status", Some("NotReady"), "Ready")];
        // The policy is the consent, and the node is down already.
        if self.node.mark.claim.is_none() {
            change.approval = None;
        }
        change.caused_by(Cause::Drift)
    }

    /// While a chore and the rollout both want a node, the one that has not claimed it waits.
    pub(super) fn wait_for_other_claim(&self) -> Option<Wait> {
        match (self.chore, under_way(self.view, self.diff)) {
            (None, Some(chore)) => Some(Queued::OwnChore(chore).into()),
            (Some(_), None) if super::is_under_way(&self.node) && !self.is_left_cordoned() => {
                Some(Queued::OwnRollout.into())
            }
            _ => None,
        }
    }

    /// All that is left of its last claim is a cordon, which stays until it is healthy.
    pub(super) fn is_left_cordoned(&self) -> bool {
        let mark = self.node.mark;
        mark.claim.is_none() && mark.halt.is_none() && self.view.is_down(&self.node)
    }

    pub(super) fn check_chore_may_start(
        &self,
        chore: Chore,
        queue: &QueueHead,
    ) -> Result<(), Wait> {
        let Self {
            view, node, key, ..
        } = self;
        if chore == Chore::Repair {
            return view.check_may_repair(node, key);
        }
        self.check_is_next(queue)?;
        if !node.is_powered() {
            return Err(Queued::VmStart.into());
        }
        if !node.mark.joined {
            return Err(Queued::JoinOf(node.name().to_owned()).into());
        }
        view.check_downtime_is_allowed(node)?;
        // Two hung workers must not keep each other from the reboot that each needs.
        if node.is_control_plane() || !repair::is_sick(node) {
            view.check_can_spare(node)?;
        }
        super::check_healthy_or_long_down(view, node, key)?;
        if !view.is_down(node) {
            view.check_policy_checks_pass()?;
        }
        view.check_last_config_has_settled()
    }

    /// A repair that has not helped halts nothing: the node is no worse off, and may get another.
    pub(super) fn end_repair_if_overdue(&self, wait: &Wait) -> Option<Step> {
        let Self {
            view, node, key, ..
        } = self;
        let policy = &view.cluster.policy;
        let is_overdue = matches!(wait, Wait::Progress(Progress::Recovering(_)))
            && view.context.waited(key, Blocker::Progress) > policy.health_timeout;
        (self.chore == Some(Chore::Repair) && is_overdue && node.is_powered())
            .then(|| node.update_mark("end this try", |mark| mark.claim = None))
    }

    /// The first step for a VM that a chore has stopped.
    pub(super) fn record_stop(&self) -> Option<Next> {
        let claim = self.node.mark.claim.as_ref()?;
        claim.is_stop_unseen().then(|| {
            Ok(self.node.update_mark("record that it has stopped", |mark| {
                let attempt = mark.claim.as_mut().and_then(|it| it.attempt.as_mut());
                attempt.expect("it has one").was_off = true;
            }))
        })
    }
}
