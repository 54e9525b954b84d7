//! What must hold before a node is claimed, and before each step that takes it down.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{Action, Approval, ChangeKey, Claim, Countdown, Health, Queued, Wait};

use super::{NodeRollout, config, side_by_side};
use crate::disk_growth;
use crate::node::ManagedNode;
use crate::versions::UpgradeOrder;
use crate::view::ClusterView;

/// How long an unclaimed node must have been down before it is rebooted without a drain.
const DOWN_BEFORE_REPAIR: Duration = Duration::from_secs(300);

/// What is the same for every node that is due, and so is worked out once.
pub struct QueueHead<'a> {
    pub first: ManagedNode<'a>,
    pub open: Result<(), Wait>,
    /// None unless several workers may go at once.
    pub for_workers: Option<ForWorkers<'a>>,
}

pub struct ForWorkers<'a> {
    pub approval: &'a Approval,
    /// To one whose change a worker has shown to be good.
    pub open: Result<(), Wait>,
    pub room: Result<(), Wait>,
}

impl NodeRollout<'_> {
    pub(super) fn check_may_start(&self, queue: &QueueHead) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        view.check_versions_are_supported()?;
        let for_workers = queue
            .for_workers
            .as_ref()
            .filter(|_| self.shares_the_limit());
        let proven = &view.context.record.carried.proven;
        match for_workers {
            Some(it) if proven.contains(&side_by_side::change_of(self.diff, it.approval)) => {
                it.open.clone()?
            }
            _ => self.check_is_next(queue)?,
        }
        self.check_config_is_accepted()?;
        self.check_prerequisites()?;
        view.check_downtime_is_allowed(node)?;
        if let Some(for_workers) = for_workers {
            for_workers.room.clone()?;
        } else if node.has_joined()
            && let Err(wait) = view.check_can_spare(node)
        {
            // The node's own trouble is the more useful thing to say.
            view.confirmed_health(node)?;
            return Err(wait);
        }
        check_healthy_or_long_down(view, node, &self.key)?;
        if !view.is_down(node) {
            view.check_policy_checks_pass()?;
        }
        view.check_last_config_has_settled()
    }

    pub(super) fn check_may_go_down(&self, claim: &Claim) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        self.check_vm_would_start()?;
        // A node that was healthy when claimed may only seem down, as when a peer has cost etcd its
        // quorum.
        if !claim.repairing && node.has_joined() && view.is_down(node) {
            view.check_can_spare(node)?;
            check_healthy_or_long_down(view, node, &self.key)?;
        }
        // No worker is Ready while the control planes are away, and no reboot would mend that.
        if !node.is_control_plane()
            && node.has_joined()
            && view.is_down(node)
            && view.kubernetes().is_none()
            && view.known_health(node, false).is_ok()
        {
            return Err(Health::KubernetesUnavailable.into());
        }
        self.check_may_go_down_beside_others()?;
        self.drain().check_peers_allow_it()
    }

    pub(super) fn check_is_next(&self, queue: &QueueHead) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        // A node that its new config has broken may need a reboot to be fixed.
        if node.mark.unverified.is_some() && view.is_down(node) {
            view.check_queue_is_open(Some(node))?;
        } else {
            queue.open.clone()?;
        }
        if !node.is(&queue.first) {
            return Err(Queued::Behind(queue.first.name().to_owned()).into());
        }
        Ok(())
    }

    /// With an upgrade, a config that the running Talos rejects is left to the new one.
    fn check_config_is_accepted(&self) -> Result<(), Wait> {
        match self.view.context.rejection(&self.key) {
            Some(reason) if self.diff.pending_image.is_none() => {
                Err(Problem::new(reason).hint("fix the patches").into())
            }
            _ => Ok(()),
        }
    }

    fn check_prerequisites(&self) -> Result<(), Wait> {
        let Self { view, diff, .. } = self;
        if diff.pending_image.is_some() && view.upgrade_order == Some(UpgradeOrder::KubernetesFirst)
        {
            return Err(Queued::KubernetesUpgrade.into());
        }
        self.check_vm_would_start()?;
        if diff.disk_growth.is_some()
            && diff
                .vm_diff
                .is_some_and(|vm_diff| disk_growth::is_pending(&vm_diff, &self.node))
        {
            return Err(Queued::DiskGrowth.into());
        }
        if diff.network_trial.is_some() && config::pending(view, diff).is_some() {
            return Err(Queued::NetworkTrial.into());
        }
        Ok(())
    }

    fn check_vm_would_start(&self) -> Result<(), Wait> {
        match self.diff.vm_diff {
            Some(vm_diff) if self.diff.needs_power_cycle() => vm_diff.check_would_start_again(),
            _ => Ok(()),
        }
    }
}

/// A node that stays down while the rest of its cluster is healthy passes in the end, since
/// what is due may be what would fix it.
pub fn check_healthy_or_long_down(
    view: &ClusterView,
    node: &ManagedNode,
    key: &ChangeKey,
) -> Result<(), Wait> {
    let Err(unhealthy) = view.confirmed_health(node) else {
        return Ok(());
    };
    // One that does not answer may only be out of the bastion's reach.
    let is_surely_down =
        view.is_down(node) && (node.talos().is_some() || node.kube.is_some_and(|kube| !kube.ready));
    if !is_surely_down {
        return Err(unhealthy.into());
    }
    let is_asked_for = view.context.options.interactive || key.1 == Action::Reboot;
    let limit = if is_asked_for && node.mark.joined {
        view.repair_delay()
    } else {
        DOWN_BEFORE_REPAIR
    };
    if view.context.countdown_elapsed(key, Countdown::Repair) < limit {
        return Err(Health::MayRecover(unhealthy).into());
    }
    Ok(())
}
