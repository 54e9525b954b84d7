//! VMs of this site whose cluster has left Git. They are reported, and destroyed only on an explicit order.

use std::collections::BTreeMap;

use crate::{guest, ha};
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(desired: &Desired, proxmox: &str, proxmox_state: &ProxmoxState, context: &PlanContext, plan: &mut Plan) {
    let mut orphans: BTreeMap<&str, Vec<(&LiveVm, &Mark)>> = BTreeMap::new();
    for (vm, mark) in proxmox_state.undeclared_vms.iter().filter_map(|vm| Some((vm, vm.mark.as_ref()?))) {
        if !desired.clusters_on(proxmox).any(|cluster| cluster.name == mark.cluster) {
            orphans.entry(&mark.cluster).or_default().push((vm, mark));
        }
    }
    for (cluster, mut vms) in orphans {
        if context.options.destroy.as_deref() == Some(cluster) {
            vms.sort_by_key(|(_, mark)| std::cmp::Reverse(mark.role));
            destroy(proxmox_state, &vms, plan);
            continue;
        }
        let names: Vec<_> = vms.iter().map(|(vm, mark)| format!("{} ({})", mark.node, vm.vmid)).collect();
        let problem = Problem::new(format!("it is not in Git, and its VMs are left as they are: {}", names.join(", ")));
        let hint =
            format!("restore clusters/{cluster}.yaml, or run `kedge release {cluster}` or `kedge destroy {cluster}`");
        plan.find(FindingKind::Notice, Object::Cluster(cluster.to_owned()), problem.hint(hint));
    }
    for (vm, mark) in proxmox_state
        .undeclared_vms
        .iter()
        .filter_map(|vm| Some((vm, vm.plain_mark_of(&desired.site, PlainKind::DiskHolder)?)))
    {
        let problem = Problem::new(format!("it keeps the disks of {}, which is not in Git", mark.name));
        let hint = "a VM of that name gets them again; to erase them, turn this one's protection off and destroy it";
        plan.find(
            FindingKind::Notice,
            Object::Vm { node: format!("{}-disks", mark.name), vmid: vm.vmid },
            problem.hint(hint),
        );
    }
}

/// Nothing is destroyed unless all of it can be.
fn destroy(proxmox_state: &ProxmoxState, vms: &[(&LiveVm, &Mark)], plan: &mut Plan) {
    let object = |vm: &LiveVm, mark: &Mark| Object::Vm { node: mark.node.clone(), vmid: vm.vmid };
    let is_set_aside = |vm: &LiveVm| {
        proxmox_state
            .ha_resources
            .get(&vm.vmid)
            .is_some_and(|ha| matches!(ha.state, HaState::Disabled | HaState::Ignored))
    };
    let check = |vm: &LiveVm, mark: &Mark| match vm.lock().is_some() || vm.is_tagged_hold() || is_set_aside(vm) {
        true => Err(Problem::new(format!("VM {} is locked, tagged kedge-hold, or set aside in HA", vm.vmid))),
        false => guest::check_destroyable(vm, &mark.disks),
    };
    let refusals = vms.iter().filter_map(|(vm, mark)| Some(plan.refuse(object(vm, mark), check(vm, mark).err()?)));
    let refusal = refusals.last();
    for (vm, mark) in vms {
        let next = refusal.clone().unwrap_or_else(|| ha::teardown(proxmox_state, &mark.owner(), vm).into());
        let fields =
            [Field::removed("vm", format!("{} on {}", vm.vmid, vm.host))].into_iter().chain(guest::lost_disks(vm));
        let change = Change::destructive(object(vm, mark), Action::Remove, fields.collect(), next, None);
        plan.changes.push(change.caused_by(Cause::Commit));
    }
}
