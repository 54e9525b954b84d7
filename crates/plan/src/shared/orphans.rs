//! VMs of this site whose cluster has left Git. They are reported, and destroyed only on an
//! explicit order.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Desired, FindingKind, LiveVm, Mark, Object, OperatorHold, PlainKind,
    Plan, PlanContext, ProxmoxState, Wait,
};

use crate::{guest, ha};

pub fn plan(
    desired: &Desired,
    proxmox: &str,
    proxmox_state: &ProxmoxState,
    context: &PlanContext,
) -> Plan {
    let mut plan = Plan::default();
    let mut orphans: BTreeMap<&str, Vec<(&LiveVm, &Mark)>> = BTreeMap::new();
    for vm in &proxmox_state.undeclared_vms {
        if let Some(mark) = &vm.mark
            && !desired
                .clusters_on(proxmox)
                .any(|cluster| cluster.name == mark.cluster)
        {
            orphans.entry(&mark.cluster).or_default().push((vm, mark));
        }
    }
    for (cluster, mut vms) in orphans {
        if context.options.destroy.as_deref() == Some(cluster) {
            vms.sort_by_key(|(_, mark)| std::cmp::Reverse(mark.role));
            plan.append(destroy(proxmox_state, &vms));
            continue;
        }
        let names: Vec<_> = vms
            .iter()
            .map(|(vm, mark)| format!("{} ({})", mark.node, vm.vmid))
            .collect();
        let mut message = format!(
            "it is not in Git, and its VMs are left as they are: {}",
            names.join(", ")
        );
        let claimed = vms.iter().filter(|(_, mark)| mark.claim.is_some());
        let claimed = Vec::from_iter(claimed.map(|(_, mark)| mark.node.as_str())).join(", ");
        if !claimed.is_empty() {
            message += &format!("; work on {claimed} is unfinished, so cordons and taints stay");
        }
        let problem = Problem::new(message);
        let hint = format!(
            "restore clusters/{cluster}.yaml, or run `kedge release {cluster}` or `kedge destroy {cluster}`"
        );
        plan.find(
            FindingKind::Notice,
            Object::Cluster(cluster.to_owned()),
            problem.hint(hint),
        );
    }
    for vm in &proxmox_state.undeclared_vms {
        if let Some(mark) = vm.plain_mark_of(&desired.site, PlainKind::DiskHolder) {
            let object = Object::Vm {
                node: format!("{}-disks", mark.name),
                vmid: vm.vmid,
            };
            let problem = Problem::new(format!(
                "it keeps the disks of {}, which is not in Git",
                mark.name
            ));
            let hint = "a VM of that name gets them again; to erase them, turn this one's protection off and destroy it";
            plan.find(FindingKind::Notice, object, problem.hint(hint));
        }
    }
    plan
}

/// Nothing is destroyed unless all of it can be.
fn destroy(proxmox_state: &ProxmoxState, vms: &[(&LiveVm, &Mark)]) -> Plan {
    let mut plan = Plan::default();
    let object = |vm: &LiveVm, mark: &Mark| Object::Vm {
        node: mark.node.clone(),
        vmid: vm.vmid,
    };
    let mut all_can_go = Ok(());
    for (vm, mark) in vms {
        if let Err(problem) = check_can_go(proxmox_state, vm, mark) {
            plan.find(FindingKind::Refused, object(vm, mark), problem.clone());
            all_can_go = Err(Wait::Refused(problem));
        }
    }
    for (vm, mark) in vms {
        let next = all_can_go
            .clone()
            .map(|()| ha::teardown(proxmox_state, &mark.owner(), vm).into());
        let change = Change::destructive(
            object(vm, mark),
            Action::Remove,
            guest::removal_fields(vm),
            next,
            None,
        );
        plan.changes.push(change.caused_by(Cause::Commit));
    }
    plan
}

fn check_can_go(proxmox_state: &ProxmoxState, vm: &LiveVm, mark: &Mark) -> Result<(), Problem> {
    // No person has put a VM into HA's error state.
    if proxmox_state
        .hold_on(vm)
        .is_some_and(|hold| hold != OperatorHold::HaError)
    {
        return Err(Problem::new(format!(
            "VM {} is locked, paused, tagged kedge-hold, or set aside in HA",
            vm.vmid
        )));
    }
    guest::check_vm_is_destroyable(vm, &mark.disks)
}
