//! Creating and starting the nodes' VMs, and the settings that change without a reboot.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, KubeNode, Mark, Next, NodeSpec, Notes, Operator, Plan, Progress, Queued, Role,
    VmId, VmSpec, Wait,
};

use crate::bootstrap::{self, EtcdState};
use crate::chores::repair;
use crate::guest::{Provisioner, VmDiff, VmStatus, duplicates, settings};
use crate::node::ManagedNode;
use crate::view::ClusterView;
use crate::{disk_growth, members, versions};

/// `misplaced` are the VMs that may not be made on the host that Git gives them.
pub fn plan(
    view: &ClusterView,
    provisioner: &Provisioner,
    misplaced: &BTreeMap<VmId, Problem>,
) -> Plan {
    let mut plan = Plan::default();
    for (spec, guest, status) in view.guests() {
        match status {
            VmStatus::Unreadable | VmStatus::Foreign(_) => {}
            VmStatus::Missing => {
                let next = match misplaced.get(&guest.vmid) {
                    Some(problem) => Err(problem.clone().into()),
                    None => create(view, provisioner, spec, guest),
                };
                plan.note_refusal(&guest.object(), &next);
                let cause = if was_lost(view, spec) {
                    Cause::Drift
                } else {
                    Cause::Commit
                };
                plan.changes
                    .push(provisioner.creation(guest, next).caused_by(cause));
            }
            VmStatus::Cloning => plan
                .changes
                .push(provisioner.creation(guest, Err(Progress::TaskRunning.into()))),
            VmStatus::BeingRemoved => plan
                .changes
                .push(provisioner.creation(guest, Err(Queued::OwnRemoval.into()))),
            VmStatus::Ours(node) => {
                if let Some(vm_diff) = view.vm_diff(spec, node) {
                    plan_existing(view, vm_diff, node, &mut plan);
                }
            }
        }
    }
    plan
}

/// Whether a missing VM was there once, as far as can be told.
pub fn was_lost(view: &ClusterView, spec: &NodeSpec) -> bool {
    if view.etcd_state == EtcdState::NotBootstrapped || view.is_being_replaced(spec) {
        return false;
    }
    let last_synced = &view.context.record.last_synced;
    let was_in_sync = spec
        .vm
        .as_ref()
        .is_some_and(|guest| last_synced.contains_key(&guest.object().to_string()));
    let is_its = |kube: &KubeNode| {
        members::is_host_name_of(spec, &kube.name)
            || spec.ip.is_some_and(|ip| kube.addresses.contains(&ip))
    };
    let may_be_registered = match view.kubernetes() {
        Some(kubernetes) => kubernetes.nodes.iter().any(is_its),
        None => view.managed_nodes().any(|node| node.mark.joined),
    };
    was_in_sync || may_be_registered || view.etcd_member_of(spec).is_some()
}

fn create(view: &ClusterView, provisioner: &Provisioner, spec: &NodeSpec, guest: &VmSpec) -> Next {
    let next = creation_step(view, provisioner, spec, guest);
    // A refusal is said at once, though the VM would have to wait anyway.
    if !matches!(next, Err(Wait::Refused(_))) {
        check_may_create(view, spec, guest)?;
    }
    next
}

fn creation_step(
    view: &ClusterView,
    provisioner: &Provisioner,
    spec: &NodeSpec,
    guest: &VmSpec,
) -> Next {
    duplicates::check_node(
        &provisioner.proxmox_state.marked_vms,
        view.cluster,
        spec,
        guest,
    )?;
    let mark = Mark {
        contract: view
            .managed_nodes()
            .next()
            .map_or(view.cluster.contract, |node| node.mark.contract),
        kubernetes: versions::last_reached(view),
        upgrading_to: view
            .managed_nodes()
            .find_map(|node| node.mark.upgrading_to.clone()),
        cloud_init: settings::cloud_init_text(guest),
        bootstrap: bootstrap::record_for_new(view, spec),
        repair: repair::record_for_new(view, spec),
        ..Mark::new(view.cluster, spec)
    };
    let step = provisioner.create(guest, Notes::default().with_mark(&mark))?;
    duplicates::check_other_vms_are_readable(provisioner.proxmox_state, view.cluster.guests())?;
    Ok(step)
}

fn check_may_create(view: &ClusterView, spec: &NodeSpec, guest: &VmSpec) -> Result<(), Wait> {
    view.check_versions_are_supported()?;
    match spec.role {
        Role::ControlPlane => bootstrap::check_control_plane_may_join(view, spec),
        Role::Worker if view.etcd_state == EtcdState::DataLost && !view.context.options.restore => {
            Err(Operator::EtcdDataLost.into())
        }
        Role::Worker if was_lost(view, spec) => view
            .context
            .check_grace_is_over(&(guest.object(), Action::Create), &view.cluster.policy),
        Role::Worker => Ok(()),
    }
}

fn plan_existing(view: &ClusterView, vm_diff: VmDiff, node: &ManagedNode, plan: &mut Plan) {
    vm_diff.report_refusals(plan);
    let mut mark = Mark {
        disks: vm_diff.slots(),
        ..node.mark.clone()
    };
    if !vm_diff.vm.running {
        mark.cloud_init = settings::cloud_init_text(vm_diff.guest);
    }
    let new_mark = (mark != *node.mark).then(|| mark.into());
    let change = if vm_diff.vm.running {
        vm_diff
            .update(new_mark)
            .or_else(|| vm_diff.record_change(&view.context, &view.cluster.policy))
            .map(|change| disk_growth::record_first(change, &vm_diff, node))
    } else if vm_diff.vm.power_cycle().is_some() && view.standing_halt(node).is_none() {
        // Its rollout starts it.
        None
    } else {
        Some(vm_diff.start(
            new_mark,
            node.mark.joined,
            &view.context,
            &view.cluster.policy,
        ))
    };
    if let Some(change) = change {
        vm_diff.push_unless_held(change, plan);
    }
}
