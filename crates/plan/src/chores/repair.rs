//! Whether a sick worker is power-cycled, rebuilt, or left to a person.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, ChangeKey, Chore, Countdown, Field, FindingKind, Health, NodeSpec, Plan,
    RepairRecord, Role, Unhealthy, Wait,
};

use crate::node::ManagedNode;
use crate::rollout::drain;
use crate::view::ClusterView;

/// A worker that is healthy this long after its last repair has all its attempts again.
const MENDED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remedy {
    PowerCycle,
    Rebuild,
    /// With why it is not rebuilt.
    None(String),
}

/// A node that only kedge cannot reach is not.
pub fn is_sick(node: &ManagedNode) -> bool {
    node.kube.is_some_and(|kube| !kube.ready)
}

/// The record with one more power cycle.
pub fn counted(view: &ClusterView, node: &ManagedNode) -> RepairRecord {
    let earlier = node.mark.repair.as_ref();
    RepairRecord {
        power_cycles: earlier.map_or(0, |it| it.power_cycles) + 1,
        rebuilt: earlier.is_some_and(|it| it.rebuilt),
        at: view.context.now,
    }
}

impl<'a> ClusterView<'a> {
    /// None unless the node is the daemon's to repair. Whether it may be now is for `check_may_repair`.
    pub fn repair_due(&self, spec: &NodeSpec, node: &ManagedNode<'a>) -> Option<Remedy> {
        let (policy, context) = (&self.cluster.policy, &self.context);
        let repair = policy.repair?;
        let mark = node.mark;
        let is_degraded = (context.unhealthy_since)
            .is_some_and(|since| context.since(since) >= policy.alert_delay());
        let is_in_other_hands = mark.claim.is_some()
            || mark.unverified.is_some()
            || mark.halt.is_some()
            || context.options.orders.0.contains_key(node.name())
            || node.is_held()
            || node
                .kube
                .is_some_and(|it| it.cordoned && it.cordon_annotation.is_none());
        let is_running_worker = !node.is_control_plane() && node.vm.is_some_and(|vm| vm.running);
        let is_sick = mark.joined && self.has_cni && is_sick(node) && is_degraded;
        if context.options.interactive || !is_running_worker || !is_sick || is_in_other_hands {
            return None;
        }
        let record = mark.repair.as_ref();
        let mut data_disks = spec.vm.iter().flat_map(|guest| &guest.disks);
        let bare_pods = node.kube.and_then(drain::bare_pods).unwrap_or_default();
        Some(if record.is_some_and(|it| it.rebuilt) {
            Remedy::None("it has been rebuilt too".into())
        } else if record.is_none_or(|it| it.power_cycles < repair.power_cycles) {
            Remedy::PowerCycle
        } else if !repair.rebuilds {
            Remedy::None("`policy.repair.rebuild` is off".into())
        } else if let Some((slot, _)) = data_disks.find(|(_, disk)| !disk.retain) {
            Remedy::None(format!("a rebuild would erase its data disk {slot}"))
        } else if let Some(slot) = mark.disks.iter().find(|slot| !is_declared(spec, slot)) {
            Remedy::None(format!("a rebuild would erase its data disk {slot}"))
        } else if let Some(pod) = bare_pods.first() {
            Remedy::None(format!(
                "a rebuild would lose the pod {pod}, which has no controller"
            ))
        } else {
            Remedy::Rebuild
        })
    }

    /// The time that it must stay sick counts only while all else allows the repair.
    pub fn check_may_repair(&self, node: &ManagedNode<'a>, key: &ChangeKey) -> Result<(), Wait> {
        self.check_queue_is_open(None)?;
        self.check_vms_are_readable()?;
        self.check_other_control_planes_are_voters(node)?;
        for peer in self.control_planes().filter(ManagedNode::has_joined) {
            self.confirmed_health(&peer)?;
        }
        let workers = self
            .nodes
            .iter()
            .filter(|(spec, _)| spec.role == Role::Worker);
        let is_well = |worker: &ManagedNode| worker.mark.joined && worker.is_ready();
        let all = workers.clone().count();
        let sick = workers
            .filter(|(_, status)| !status.ours().is_some_and(is_well))
            .count();
        if sick > (all / 3).max(1) {
            return Err(Health::ManyAreSick { sick, all }.into());
        }
        let proxmox_state = &self.observed.proxmox_state;
        for (spec, guest, _) in self.guests() {
            if proxmox_state.is_ha_at_work_on(guest.vmid) {
                return Err(Health::HaIsAtWork(spec.name.clone()).into());
            }
        }
        // A worker that is still joining may be the last repair's.
        if let Some((spec, _)) = self
            .nodes
            .iter()
            .find(|(spec, _)| self.is_being_replaced(spec))
        {
            return Err(kedge_model::Queued::JoinOf(spec.name.clone()).into());
        }
        let after = self
            .cluster
            .policy
            .repair
            .map_or(Duration::MAX, |it| it.after);
        if self.context.countdown_elapsed(key, Countdown::Repair) < after {
            return Err(Health::MayRecover(Unhealthy::NotReady(node.name().to_owned())).into());
        }
        Ok(())
    }
}

fn is_declared(spec: &NodeSpec, slot: &str) -> bool {
    spec.vm.iter().any(|guest| guest.disks.contains_key(slot))
}

/// Says which workers repair has given up on, and clears the records of those that are well again.
pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    for (spec, node) in view.declared() {
        let Some(record) = &node.mark.repair else {
            continue;
        };
        let age = view.context.elapsed(record.at);
        let is_overdue = view.cluster.policy.repair.is_some_and(|it| age > it.after);
        if let Some(Remedy::None(why)) = view.repair_due(spec, &node)
            && is_overdue
        {
            let problem = Problem::new(format!("power cycles have not repaired it, and {why}"));
            let hint = format!("look at its console, or run `kedge replace {}`", spec.name);
            plan.find(FindingKind::Failed, node.object(), problem.hint(hint));
        }
        let is_at_rest = node.mark.claim.is_none() && !node.is_held();
        if age > MENDED_AFTER && is_at_rest && view.confirmed_health(&node).is_ok() {
            let fields = vec![Field::removed("count of repairs", record.power_cycles)];
            let step = node.update_mark("forget its repairs", |mark| mark.repair = None);
            let change = Change::safe(node.object(), Action::Repair, fields, Ok(step));
            plan.changes.push(change.caused_by(Cause::Commit));
        }
    }
    plan
}

/// For the mark of a new VM, so that it is not rebuilt again and again.
pub fn record_for_new(view: &ClusterView, spec: &NodeSpec) -> Option<RepairRecord> {
    let is_rebuilt = view.context.record.carried.replacing.get(&spec.name) == Some(&Chore::Repair);
    is_rebuilt.then_some(RepairRecord {
        power_cycles: view.cluster.policy.repair?.power_cycles,
        rebuilt: true,
        at: view.context.now,
    })
}
