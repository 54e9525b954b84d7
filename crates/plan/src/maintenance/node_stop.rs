//! Draining and stopping a node that cannot leave its host, and putting it back into service. Its
//! claim lasts from the drain until it is healthy again, so it counts as the node that is down.

use kedge_model::{
    Action, Approval, Blocker, Cause, Change, ChangeKey, Claim, Field, MAINTENANCE_TARGET, Next,
    NodeStep, Operator, Plan, Progress, Queued, Role, Unhealthy, Wait,
};

use super::destination::{Obstacle, Planned, Reason};
use super::migration::Stuck;
use super::{Maintenance, power};
use crate::node::ManagedNode;
use crate::own_vms::OwnVm;
use crate::rollout::drain::{self, Drain};
use crate::view::ClusterView;
use crate::{rollout, snapshots};

/// A node that has halted is the rollout's, which puts it back into service or repairs it.
pub fn has_claimed(node: &ManagedNode) -> bool {
    node.mark
        .claim
        .as_ref()
        .is_some_and(Claim::is_for_maintenance)
        && node.mark.halt.is_none()
}

struct NodeStop<'a> {
    maintenance: &'a Maintenance<'a>,
    view: &'a ClusterView<'a>,
    own: OwnVm<'a>,
    node: ManagedNode<'a>,
    key: ChangeKey,
}

/// A node that is stopped, or is the first to be.
struct Ahead<'a> {
    name: &'a str,
    host: &'a str,
    is_control_plane: bool,
    /// What would let it move.
    help: Option<&'static str>,
}

impl<'a> Maintenance<'a> {
    pub(super) fn plan_node_stops(
        &'a self,
        view: &'a ClusterView<'a>,
        stuck: &[Stuck<'a>],
        plan: &mut Plan,
    ) {
        let stop = |own: &OwnVm<'a>| {
            let node = own.node.filter(|_| own.guest.is_some())?;
            let action = if self.is_on_listed_host(own) {
                Action::Stop
            } else {
                Action::Start
            };
            Some(NodeStop {
                maintenance: self,
                view,
                own: *own,
                node,
                key: (node.object(), action),
            })
        };
        let moving = plan.changes.iter().find(|change| {
            change.uses_queue && matches!(change.blocker(), None | Some(Blocker::Progress))
        });
        let moving = moving
            .and_then(|change| change.object.node())
            .map(String::from);

        let mut ahead = self.node_down_with_its_host(view);
        for claimed in self
            .vms
            .all
            .iter()
            .filter_map(stop)
            .filter(|it| has_claimed(&it.node))
        {
            if claimed.key.1 == Action::Start {
                plan.changes.push(claimed.back_into_service());
                continue;
            }
            ahead = Some(claimed.as_ahead());
            if claimed.own.vm.running {
                plan.changes.push(claimed.drain_and_stop());
            }
        }
        // One that is down fails the checks of all the others. Control planes go last, so that etcd
        // can lose a member for as long as the host cannot be emptied anyway.
        let mut queued: Vec<_> = stuck
            .iter()
            .filter_map(|(own, why)| Some((stop(own)?, why)))
            .collect();
        queued.sort_by_key(|(it, _)| (!view.is_down(&it.node), it.node.is_control_plane()));
        for (stop, reason) in queued {
            let next = stop.check_may_claim(reason, ahead.as_ref(), moving.as_deref());
            plan.changes.push(stop.queued(reason, next));
            ahead.get_or_insert_with(|| stop.as_ahead());
        }
    }

    fn node_down_with_its_host(&self, view: &'a ClusterView<'a>) -> Option<Ahead<'a>> {
        let guest = self.vms.down_with_host.first()?;
        let spec = view
            .cluster
            .nodes
            .iter()
            .find(|spec| spec.name == guest.name)?;
        Some(Ahead {
            name: &spec.name,
            host: &self.proxmox_state.listed.get(&guest.vmid)?.host,
            is_control_plane: spec.role == Role::ControlPlane,
            help: None,
        })
    }
}

impl<'a> NodeStop<'a> {
    fn as_ahead(&self) -> Ahead<'a> {
        let help = match self.maintenance.destination(&self.own, &Planned::new()) {
            Err(Obstacle::Lasting(reason)) => Some(reason.help),
            _ => None,
        };
        Ahead {
            name: self.own.name,
            host: &self.own.vm.host,
            is_control_plane: self.node.is_control_plane(),
            help,
        }
    }

    fn approval(&self) -> Approval {
        Approval::new([
            &self.view.cluster.name,
            "stop",
            self.own.name,
            &self.own.vm.host,
        ])
    }

    fn change(&self, fields: Vec<Field>, next: Next, needs_approval: bool) -> Change {
        let Self {
            view, node, key, ..
        } = self;
        let next = next.or_else(|wait| view.halt_if_overdue(node, key, MAINTENANCE_TARGET, wait));
        let approval = self.approval();
        let needed = needs_approval.then(|| approval.clone());
        Change::disruptive(node.object(), Action::Stop, fields, next, needed)
            .covered_by(&approval)
            .caused_by(Cause::Commit)
    }

    fn queued(&self, reason: &Reason, may_claim: Result<(), Wait>) -> Change {
        let Self { view, node, .. } = self;
        let claim = Claim {
            repairing: view.is_down(node),
            ..node.new_claim(MAINTENANCE_TARGET.into())
        };
        let step = NodeStep::Claim {
            edit: Box::new(node.edit(|mark| mark.claim = Some(claim))),
            node: node.address(),
            installer: None,
            config: None,
            snapshot_from: snapshots::source_before_claim(view, node),
        };
        self.change(
            power::stop_fields(Some(reason)),
            may_claim.and(Ok(step.into())),
            true,
        )
        .in_phase(rollout::QUEUED)
    }

    /// `moving` is a VM that is being migrated, which a node that is down could hold up.
    fn check_may_claim(
        &self,
        reason: &Reason,
        ahead: Option<&Ahead>,
        moving: Option<&str>,
    ) -> Result<(), Wait> {
        let Self {
            view, node, own, ..
        } = self;
        if let Some(ahead) = ahead {
            return Err(self.too_many(reason, ahead).into());
        }
        if !node.mark.joined {
            return Err(Queued::JoinOf(own.name.to_owned()).into());
        }
        view.check_queue_is_open(None)?;
        view.check_downtime_is_allowed(node)?;
        if let Some(name) = moving {
            return Err(Queued::Behind(name.to_owned()).into());
        }
        self.check_may_go_down()?;
        rollout::check_healthy_or_long_down(view, node, &self.key)?;
        if !view.is_down(node) {
            view.check_policy_checks_pass()?;
        }
        view.check_last_config_has_settled()
    }

    fn too_many(&self, reason: &Reason, ahead: &Ahead) -> Operator {
        let control_planes = self.view.cluster.control_planes().count();
        let cost = if ahead.is_control_plane && self.node.is_control_plane() && control_planes < 5 {
            "cost etcd its quorum"
        } else {
            "pass the limit on nodes down"
        };
        let help = if ahead.host == self.own.vm.host {
            let theirs = ahead.help.filter(|help| *help != reason.help);
            let theirs = theirs.map(|help| format!("; to let {} move, {help}", ahead.name));
            format!(
                "to let it move, {}{}",
                reason.help,
                theirs.unwrap_or_default()
            )
        } else {
            format!("finish with {} and take it off `maintenance`", ahead.host)
        };
        Operator::CannotAlsoStop {
            peer: ahead.name.to_owned(),
            cost,
            help,
        }
    }

    fn check_may_go_down(&self) -> Result<(), Wait> {
        let Self {
            maintenance,
            view,
            own,
            node,
            ..
        } = self;
        maintenance.vms.check_is_free(own)?;
        power::check_ha_is_armed(maintenance.provisioner, own.name, own.vm)?;
        view.check_can_spare(node)
    }

    /// It goes on even if the VM could move by now. The drain may have freed it of a pod's local
    /// volume, which ties it to this host all the same.
    fn drain_and_stop(&self) -> Change {
        let Self {
            maintenance,
            view,
            own,
            node,
            key,
        } = self;
        if maintenance.is_shutting_down(own) {
            let next = Err(Progress::ShuttingDown.into());
            return self
                .change(power::stop_fields(None), next, false)
                .in_phase("stopping");
        }
        let drain = Drain {
            view,
            node: *node,
            key,
            target: MAINTENANCE_TARGET,
        };
        let next = self.check_may_go_down().and_then(|()| {
            let was_down = node.mark.claim.as_ref().is_some_and(|it| it.repairing);
            if !was_down {
                rollout::check_healthy_or_long_down(view, node, key)?;
            }
            drain.check_peers_allow_it()?;
            if !drain.is_done() {
                return drain.cordon_or_evict();
            }
            view.check_downtime_is_allowed(node)?;
            let bypasses_ha = node.ha.is_some();
            Ok(NodeStep::ShutDown {
                edit: Box::new(maintenance.record_stop(own, bypasses_ha)),
                bypasses_ha,
                preconditions: view.preconditions(node),
            }
            .into())
        });
        let phase = if drain.is_done() {
            "drained"
        } else {
            "draining"
        };
        self.change(power::stop_fields(None), next, !node.is_claim_current())
            .in_phase(phase)
    }

    /// Its VM is started like any other. One that does not recover halts the rollouts.
    fn back_into_service(&self) -> Change {
        let Self {
            view, node, key, ..
        } = self;
        let spec = view.declared().find(|(_, declared)| declared.is(node));
        let target = spec.map(|(spec, _)| view.target(spec)).unwrap_or_default();
        let next = self.check_is_back().map(|()| {
            let unclaim = || node.update_mark("remove the claim", |mark| mark.claim = None);
            drain::uncordon(node).unwrap_or_else(unclaim)
        });
        let next = next.or_else(|wait| view.halt_if_overdue(node, key, &target, wait));
        let fields = vec![Field::new("in service", Some("no"), "yes")];
        Change::safe(node.object(), Action::Start, fields, next)
            .queued()
            .caused_by(Cause::Commit)
            .in_phase("verifying")
    }

    fn check_is_back(&self) -> Result<(), Wait> {
        let Self {
            maintenance,
            view,
            own,
            node,
            ..
        } = self;
        if maintenance.is_shutting_down(own) {
            return Err(Progress::ShuttingDown.into());
        }
        node.check_not_held()?;
        if !own.vm.running {
            power::check_may_run_there(maintenance.provisioner, own.name, own.vm)?;
            return Err(Progress::Recovering(Unhealthy::NotBack(own.name.to_owned())).into());
        }
        Ok(view.confirmed_health(node).map_err(Progress::Recovering)?)
    }
}
