//! The first half of a restore, for a cluster that has lost etcd's quorum and not all its data.
//! etcd recovers only onto control planes that are empty, so the others are erased.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, Field, FindingKind, Machine, Next, Object, Operator, Plan,
    Role,
};

use crate::bootstrap::{self, EtcdState};
use crate::guest::{self, VmStatus};
use crate::node::ManagedNode;
use crate::view::ClusterView;
use crate::{chores, ha};

/// None unless a person is restoring, and there is something to erase. Nothing else is planned
/// meanwhile, since starting a stopped control plane would bring its data back into play.
pub fn plan(view: &ClusterView) -> Option<Plan> {
    let options = view.context.options;
    if !options.restore || view.etcd_state != EtcdState::Unavailable {
        return None;
    }
    let mut plan = Plan::default();
    for node in view.control_planes().filter(bootstrap::has_old_data) {
        // A fresh VM, or metal on a new boot, has another id, so no consent covers the restored etcd.
        let instance = match node.vm {
            Some(_) => node.vm_fingerprint(),
            None => chores::last_boot(&node).to_owned(),
        };
        let id = Approval::new([&view.cluster.name, "discard", node.name(), &instance]);
        if options
            .discards
            .as_ref()
            .is_some_and(|agreed| !agreed.contains(&id.id))
        {
            continue;
        }
        let next = erase(view, &node);
        plan.note_refusal(&node.object(), &next);
        let next = match options.discards {
            Some(_) => next,
            None => next.and(Err(Operator::DiscardsEtcd.into())),
        };
        let mut fields = node.vm.map(guest::removal_fields).unwrap_or_default();
        fields.push(Field::removed("etcd data", state(&node)));
        let change = Change::destructive(node.object(), Action::Replace, fields, next, None);
        plan.changes
            .push(change.covered_by(&id).caused_by(Cause::Commit));
    }
    if plan.changes.is_empty() {
        return None;
    }
    if let Err(problem) = check_quorum_is_lost(view) {
        plan.changes.clear();
        plan.find(FindingKind::Refused, Object::Etcd, problem);
    }
    Some(plan)
}

fn state(node: &ManagedNode) -> &'static str {
    match node.talos() {
        Some(_) => "without a quorum",
        None if node.is_powered() => "on a node that does not answer",
        None => "on a stopped VM",
    }
}

/// A cluster that is only out of this machine's reach looks just as dead.
fn check_quorum_is_lost(view: &ClusterView) -> Result<(), Problem> {
    for (spec, status) in view
        .nodes
        .iter()
        .filter(|(spec, _)| spec.role == Role::ControlPlane)
    {
        if matches!(status, VmStatus::Unreadable | VmStatus::Foreign(_)) {
            let problem = Problem::new(format!(
                "the VM of {} cannot be read, and may come back with its old data",
                spec.name
            ));
            return Err(problem.hint("bring its host back; if that is gone for good, delete the VM's config under /etc/pve/nodes"));
        }
    }
    if let Some(voter) = view.control_planes().find(ManagedNode::is_etcd_voter) {
        return Err(
            Problem::new(format!("etcd on {} has a leader", voter.name()))
                .hint("run `kedge plan` again in a minute"),
        );
    }
    let is_silent = |node: &ManagedNode| {
        node.is_powered() && node.talos().is_none() && bootstrap::has_old_data(node)
    };
    let silent: Vec<_> = view
        .control_planes()
        .filter(is_silent)
        .map(|node| node.name())
        .collect();
    let members = view
        .control_planes()
        .filter(ManagedNode::has_joined)
        .count();
    if silent.len() * 2 > members.max(view.cluster.control_planes().count()) {
        let problem = Problem::new(format!(
            "{} run and do not answer, so etcd may have a quorum that this machine cannot see",
            silent.join(", ")
        ));
        return Err(problem.hint("fix the route to them; or, if they are lost, stop their VMs"));
    }
    Ok(())
}

fn erase(view: &ClusterView, node: &ManagedNode) -> Next {
    node.check_not_held()?;
    let Some(vm) = node.vm else {
        return match node.machine {
            Some(Machine::Configured(talos)) => node.reset(talos),
            _ => Err(
                Problem::new("it does not answer, and may come back with its old data")
                    .hint("boot it from a Talos image, and wipe its disk")
                    .into(),
            ),
        };
    };
    guest::check_vm_is_destroyable(vm, &node.mark.disks)?;
    let declared = view.guests().find(|(spec, ..)| spec.name == node.name());
    if let Some(((_, guest, _), provisioner)) = declared.zip(view.provisioner) {
        provisioner.check_could_be_made(guest)?;
    }
    Ok(ha::teardown(&view.observed.proxmox_state, &node.mark.owner(), vm).into())
}
