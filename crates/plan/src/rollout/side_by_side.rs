//! Rolling several workers at once, under `policy.maxUnavailable`.
//!
//! Claims and reboots still take turns in the queue, and each is in its mark before the next is
//! planned, so the count is exact. Drains, installs and boots overlap.

use std::time::Duration;

use kedge_model::{
    Action, Approval, Blocker, CarriedState, Claim, MAINTENANCE_TARGET, NodeStep, Queued,
    RestartKind, Step, StepErrorKind, Wait, digest,
};

use super::LONGEST_BOOT;
use super::phase::Phase;
use super::{NodeRollout, is_under_way};
use crate::diff::NodeDiff;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// How long two drains may both be blocked before the later one gives way.
const LONGEST_STANDOFF: Duration = Duration::from_secs(60);

fn is_rolled_worker(node: &ManagedNode) -> bool {
    let is_rollout = |claim: &Claim| {
        claim.chore.is_none() && !claim.is_for_removal() && claim.target != MAINTENANCE_TARGET
    };
    !node.is_control_plane() && node.mark.claim.as_ref().is_some_and(is_rollout)
}

/// Whether a step must have the queue to itself.
pub fn takes_turns(step: &Step) -> bool {
    match step {
        Step::Node(NodeStep::Restart { kind, .. }) => *kind != RestartKind::Install,
        step => matches!(step, Step::Node(_)),
    }
}

impl<'a> ClusterView<'a> {
    /// Also after the limit has been lowered, for as long as others are under way.
    pub fn is_rolled_beside_others(&self, node: &ManagedNode) -> bool {
        is_rolled_worker(node)
            && (self.cluster.workers_at_once() > 1
                || self.peers_of(node).any(|it| is_rolled_worker(&it)))
    }

    /// In place of every peer being healthy. Without a `node`, it is asked for one more claim.
    pub fn check_room_for_worker(&self, node: Option<&ManagedNode>) -> Result<(), Wait> {
        self.check_vms_are_readable()?;
        self.check_no_config_is_unverified(node)?;
        for peer in self.control_planes().filter(ManagedNode::has_joined) {
            self.confirmed_health(&peer)?;
            self.check_etcd_is_healthy(&peer)?;
        }
        self.check_ha_is_stopping_no_node()?;
        let is_away = |peer: &ManagedNode| {
            let is_claimed = node.is_none() && peer.mark.claim.is_some();
            peer.has_joined()
                && node.is_none_or(|node| !node.is(peer))
                && (is_claimed || peer.is_going_down() || self.confirmed_health(peer).is_err())
        };
        let mut away = Vec::from_iter(self.managed_nodes().filter(is_away).map(|it| it.name()));
        for (spec, status) in &self.nodes {
            if !status.ours().is_some_and(|it| it.mark.joined) && self.is_being_replaced(spec) {
                away.push(&spec.name);
            }
        }
        // Such as one whose VM is gone.
        for kube in self
            .kubernetes()
            .iter()
            .flat_map(|it| &it.nodes)
            .filter(|it| !it.ready)
        {
            let is_its = |peer: ManagedNode| {
                peer.has_joined() && peer.kube.is_some_and(|own| own.name == kube.name)
            };
            if !self.managed_nodes().any(is_its) && !self.is_former_name(kube) {
                away.push(&kube.name);
            }
        }
        let limit = self.cluster.workers_at_once();
        if away.len() >= limit {
            let away = away.join(", ");
            return Err(Queued::AtTheLimit { limit, away }.into());
        }
        Ok(())
    }

    /// A change may break a worker only after its turn, and would then break the others too.
    pub(super) fn check_rolled_workers_stay_up(&self) -> Result<(), Wait> {
        let turns = &self.context.record.carried.turns;
        for (_, node) in self.declared() {
            if turns.contains_key(node.name()) && node.mark.claim.is_none() && self.is_down(&node) {
                self.confirmed_health(&node)?;
            }
        }
        Ok(())
    }

    /// Nothing is under way but other workers' rollouts, and those get on.
    pub(super) fn check_worker_may_join_others(&self) -> Result<(), Wait> {
        self.check_not_halted()?;
        let is_in_the_way = |node: &ManagedNode| {
            is_under_way(node)
                && (!is_rolled_worker(node)
                    || node.mark.halt.is_some()
                    || self.blocked_for(node).is_some()
                    || self.is_overdue(node))
        };
        let node = self
            .managed_nodes()
            .find(is_in_the_way)
            .map(|it| it.name().to_owned());
        match node.or_else(|| Some(self.upgrading_components().next()?.to_string())) {
            Some(first) => Err(Queued::Behind(first).into()),
            None => Ok(()),
        }
    }

    /// It should have been back by now, so the change may be bad for workers like it.
    fn is_overdue(&self, node: &ManagedNode) -> bool {
        let typical = self.context.record.carried.typical_turn();
        let limit = typical.map_or(LONGEST_BOOT, |turn| turn + self.cluster.policy.settle);
        let waited = self
            .context
            .waited(&(node.object(), Action::Roll), Blocker::Progress);
        waited > limit && self.is_down(node)
    }

    /// For how long its drain has run, if a disruption budget blocks that.
    fn blocked_for(&self, node: &ManagedNode) -> Option<Duration> {
        let progress = self.context.progress.get(&(node.object(), Action::Roll))?;
        progress
            .step_error
            .as_ref()
            .filter(|it| it.kind == StepErrorKind::Budget)?;
        Some(self.context.since(progress.draining_since?))
    }
}

impl NodeRollout<'_> {
    /// A healthy worker, in a cluster that lets several go.
    pub(super) fn shares_the_limit(&self) -> bool {
        let Self { view, node, .. } = self;
        self.chore.is_none()
            && !node.is_control_plane()
            && node.has_joined()
            && view.cluster.workers_at_once() > 1
            && view.confirmed_health(node).is_ok()
    }

    /// One that has not been touched yet goes back into service when no further one may start. So does
    /// the later of two blocked drains, since each cordon may be what the other's budget waits for.
    pub(super) fn gives_way(&self, claim: &Claim) -> bool {
        let Self { view, node, .. } = self;
        let is_untouched =
            claim.attempt.is_none() && claim.installed.is_none() && node.mark.unverified.is_none();
        if !is_untouched
            || !view.is_rolled_beside_others(node)
            || view.confirmed_health(node).is_err()
        {
            return false;
        }
        let mut earlier = view.managed_nodes().take_while(|peer| !peer.is(node));
        view.check_not_halted().is_err()
            || view.check_rolled_workers_stay_up().is_err()
            || (view.blocked_for(node) > Some(LONGEST_STANDOFF)
                && earlier.any(|it| view.blocked_for(&it).is_some()))
    }

    /// `policy.checks` may not show yet that another worker has gone down.
    pub(super) fn check_may_go_down_beside_others(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        if !view.is_rolled_beside_others(node) || view.is_down(node) {
            return Ok(());
        }
        view.check_not_halted()?;
        let is_out = |peer: &ManagedNode| {
            is_rolled_worker(peer) && (peer.is_going_down() || view.confirmed_health(peer).is_err())
        };
        for peer in view
            .peers_of(node)
            .filter(|_| !view.cluster.policy.checks.is_empty())
            .filter(is_out)
        {
            if peer.is_ready() || view.check_policy_checks_pass().is_err() {
                return Err(Queued::Behind(peer.name().to_owned()).into());
            }
        }
        Ok(())
    }

    /// Notes which change the first worker gets, and when it is healthy on that.
    pub(super) fn follow_first_worker(&self, approval: &Approval, carried: &mut CarriedState) {
        let Self {
            view, node, diff, ..
        } = self;
        let claim = node
            .mark
            .claim
            .as_ref()
            .filter(|claim| claim.target == self.target);
        if claim.is_none() || !is_rolled_worker(node) || view.cluster.workers_at_once() == 1 {
            return;
        }
        if !diff.rebooted && diff.needs_reboot() && node.talos().is_some() {
            let change = change_of(diff, approval);
            if !carried.proven.contains(&change) && !node.is_going_down() {
                carried.first_worker = Some((node.name().to_owned(), change));
            }
        } else if diff.rebooted && matches!(self.phase(), Phase::Healthy) {
            let own = carried
                .first_worker
                .take_if(|(name, _)| name == node.name());
            carried.proven.extend(own.map(|(_, change)| change));
        }
    }
}

/// The same for workers that get the very same change. The approval stands for all of Git, whose
/// secrets no field shows.
pub(super) fn change_of(diff: &NodeDiff, approval: &Approval) -> String {
    let mut fields = diff.roll_fields();
    fields.extend(diff.config.iter().flat_map(|config| config.fields.clone()));
    let texts = fields
        .into_iter()
        .map(|it| format!("{:?}", (it.name, it.old, it.new)));
    digest(std::collections::BTreeSet::from_iter(
        texts.chain([approval.id.clone()]),
    ))
}
