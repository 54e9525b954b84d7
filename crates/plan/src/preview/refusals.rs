//! What `plan` would refuse after a merge. The rules are the planner's, given the base in place of
//! live state.

use super::base::Built;
use crate::guest::{self, Provisioner, VmDiff, duplicates};
use crate::identity::{self, Existing};
use crate::shared::{self, plain};
use crate::versions;
use kedge_base::problem::Problem;
use kedge_model::{
    Cluster, Desired, FindingKind, Mark, NodeSpec, Object, PlainKind, Plan, ProxmoxSpec, Version,
    Wait,
};

pub fn of_proxmox(head: &Desired, settings: &ProxmoxSpec, built: &Built, plan: &mut Plan) {
    for (id, wanted) in &settings.sdn.0 {
        if let Some(applied) = built.proxmox.and_then(|old| old.sdn.0.get(id)) {
            refuse(
                plan,
                Object::Sdn,
                shared::check_sdn_type(id, wanted, applied).err(),
            );
        }
    }
    let provisioner = Provisioner::new(head, settings, &built.proxmox_state);
    let ours = || {
        built
            .vms
            .values()
            .filter_map(|vm| Some((vm, vm.plain_mark_of(&head.site, PlainKind::Vm)?)))
    };
    for guest in &settings.vms {
        let problem = match (
            ours().find(|(_, mark)| mark.name == guest.name),
            built.vms.get(&guest.vmid),
        ) {
            (Some((vm, mark)), _) if vm.vmid == guest.vmid => {
                VmDiff {
                    provisioner: &provisioner,
                    guest,
                    vm,
                    recorded: &mark.disks,
                    needs_agent: false,
                }
                .report_refusals(plan);
                None
            }
            (_, Some(other)) => Some(guest::conflict(other)),
            (Some((_, mark)), None) => Some(plain::renumbered(mark)),
            (None, None) => refusal(duplicates::check_plain(
                &built.proxmox_state.marked_vms,
                &head.site,
                guest,
            )),
        };
        refuse(plan, guest.object(), problem);
    }
    for (vm, mark) in ours() {
        if !settings
            .vms
            .iter()
            .any(|guest| guest.name == mark.name || guest.vmid == vm.vmid)
        {
            let problem = plain::check_not_moved(head, &settings.name, mark).err();
            let problem = problem.or_else(|| guest::check_vm_is_destroyable(vm, &mark.disks).err());
            refuse(
                plan,
                Object::Vm {
                    node: mark.name.clone(),
                    vmid: vm.vmid,
                },
                problem,
            );
        }
    }
}

/// `built` is the cluster's Proxmox, if it has one.
pub fn of_cluster(
    base: &Desired,
    head: &Desired,
    new: &Cluster,
    built: Option<&Built>,
    plan: &mut Plan,
) {
    let object = Object::Cluster(new.name.clone());
    match base
        .clusters
        .get(&new.name)
        .filter(|old| old.site == new.site)
    {
        Some(old) => {
            refuse(plan, object, moved(old, built));
            of_identity(old, new, plan);
            of_versions(old, new, plan);
        }
        None => {
            let first_mark = |old: &Cluster| Some(Mark::new(old, old.nodes.first()?));
            let marks: Vec<_> = base.clusters.values().filter_map(first_mark).collect();
            refuse(plan, object, duplicates::check_cluster(new, &marks).err());
        }
    }
    if let Some((settings, built)) = new.proxmox.as_ref().zip(built)
        && !plan.has_errors()
    {
        of_vms(
            &Provisioner::new(head, settings, &built.proxmox_state),
            new,
            built,
            plan,
        );
    }
}

fn moved(old: &Cluster, built: Option<&Built>) -> Option<Problem> {
    let before = old.proxmox.as_ref()?;
    let has_no_vm = old.guests().next().is_none();
    if has_no_vm
        || built
            .and_then(|built| built.proxmox)
            .is_some_and(|proxmox| proxmox.name == before.name)
    {
        return None;
    }
    let problem = Problem::new(format!(
        "the Proxmox ({}) of a live cluster cannot change",
        before.name
    ));
    Some(problem.hint("restore it; to rename a Proxmox and change its endpoints, use two commits"))
}

fn of_identity(old: &Cluster, new: &Cluster, plan: &mut Plan) {
    let is_sealed = old.has_sealed_bundle || new.has_sealed_bundle;
    if is_sealed && old.bundle_fingerprint != new.bundle_fingerprint {
        let problem = Problem::new(
            "its secrets bundle is another file, which cannot be compared without the key",
        );
        let hint = "if that holds other secrets, kedge will refuse the change";
        plan.find(
            FindingKind::Notice,
            Object::Cluster(new.name.clone()),
            problem.hint(hint),
        );
    }
    let secrets = if is_sealed {
        &new.bundle_fingerprint
    } else {
        &old.bundle_fingerprint
    };
    let mark = |node| Mark {
        secrets: secrets.clone(),
        ..Mark::new(old, node)
    };
    let host_name = |node: &NodeSpec| {
        node.config
            .static_hostname()
            .unwrap_or_else(|| node.name.clone())
    };
    let nodes: Vec<_> = old
        .nodes
        .iter()
        .map(|node| (node, mark(node), host_name(node)))
        .collect();
    let mut existing = Vec::new();
    for (before, mark, host_name) in &nodes {
        existing.push(Existing {
            mark,
            spec: new
                .nodes
                .iter()
                .find(|node| node.machine_id() == before.machine_id()),

            config: (old.has_sealed_bundle == new.has_sealed_bundle).then_some(&before.config),
            host_name: Some(host_name),
            // Unless Git says, a person's template decides, and any other VM has SeaBIOS.
            is_uefi: before.vm.as_ref().and_then(|guest| {
                guest.is_uefi().or(
                    (!matches!(guest.source, kedge_model::VmSource::Template(_))).then_some(false),
                )
            }),
        });
    }
    for (object, problem) in identity::refusals(new, &existing) {
        plan.find(FindingKind::Refused, object, problem);
    }
}

fn of_versions(old: &Cluster, new: &Cluster, plan: &mut Plan) {
    if new.policy.external_upgrades {
        return;
    }
    let talos = [&old.talos, &new.talos].map(Version::minor);
    let kubernetes = [&old.kubernetes, &new.kubernetes].map(Version::minor);
    refuse(
        plan,
        Object::Cluster(new.name.clone()),
        versions::check_talos_step(talos).err(),
    );
    let mut outcome = versions::check_kubernetes_step(kubernetes)
        .and(versions::check_one_can_go_first(talos, kubernetes));
    if kubernetes[1] > kubernetes[0] {
        outcome = outcome.and(versions::check_no_removed_setting(new));
    }
    refuse(plan, Object::Kubernetes, outcome.err());
}

fn of_vms(provisioner: &Provisioner, cluster: &Cluster, built: &Built, plan: &mut Plan) {
    for node in &cluster.nodes {
        let Some(guest) = &node.vm else { continue };
        let Some(vm) = built.vms.get(&guest.vmid) else {
            refuse(
                plan,
                guest.object(),
                refusal(duplicates::check_node(
                    &built.proxmox_state.marked_vms,
                    cluster,
                    node,
                    guest,
                )),
            );
            continue;
        };
        match vm.mark.as_ref().filter(|mark| mark.is_of(cluster)) {
            Some(mark) => VmDiff {
                provisioner,
                guest,
                vm,
                recorded: &mark.disks,
                needs_agent: false,
            }
            .report_refusals(plan),
            None => plan.find(FindingKind::Refused, guest.object(), guest::conflict(vm)),
        }
    }
    for vm in built.vms.values() {
        let Some(mark) = vm.mark.as_ref().filter(|mark| mark.is_of(cluster)) else {
            continue;
        };
        if !cluster.guests().any(|guest| guest.vmid == vm.vmid) {
            refuse(
                plan,
                Object::Node(mark.node.clone()),
                guest::check_vm_is_destroyable(vm, &mark.disks).err(),
            );
        }
    }
}

fn refusal(outcome: Result<(), Wait>) -> Option<Problem> {
    match outcome {
        Err(Wait::Refused(problem)) => Some(problem),
        _ => None,
    }
}

fn refuse(plan: &mut Plan, object: Object, problem: Option<Problem>) {
    if let Some(problem) = problem {
        plan.find(FindingKind::Refused, object, problem);
    }
}
