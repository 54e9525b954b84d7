//! The hosts with their VMs, and the HA rules that do not hold as they stand.

use std::collections::{BTreeMap, BTreeSet};

use kedge_model::{
    Affinity, BrokenRule, Desired, HaRule, HostLayout, Layout, NodeSpec, ProxmoxSpec, ProxmoxState,
    VmId, VmLayout, VmSummary,
};

use crate::maintenance;

pub fn of(desired: &Desired, settings: &ProxmoxSpec, proxmox_state: &ProxmoxState) -> Layout {
    let mut declared: BTreeMap<_, _> = settings
        .vms
        .iter()
        .map(|guest| (guest.vmid, None))
        .collect();
    for cluster in desired.clusters_on(&settings.name) {
        let entry =
            |node: &NodeSpec| Some((node.vm.as_ref()?.vmid, Some((&cluster.name, node.role))));
        declared.extend(cluster.nodes.iter().filter_map(entry));
    }
    let host = |(name, online): (&String, &bool)| {
        let here = proxmox_state
            .listed
            .iter()
            .filter(|(_, listed)| listed.host == *name && !listed.is_template);
        let vm = |(vmid, listed): (&VmId, &VmSummary)| {
            let node = declared.get(vmid).copied().flatten();
            VmLayout {
                vmid: *vmid,
                name: listed.name.clone(),
                running: listed.running,
                declared: declared.contains_key(vmid),
                cluster: node.map(|(cluster, _)| cluster.clone()),
                role: node.map(|(_, role)| role),
            }
        };
        HostLayout {
            name: name.clone(),
            online: *online,
            vms: here.map(vm).collect(),
            maintenance: settings
                .maintenance
                .contains(name)
                .then(|| maintenance::readiness(desired, settings, proxmox_state, name)),
        }
    };
    let rules = proxmox_state
        .ha_rules
        .iter()
        .flatten()
        .filter(|rule| !rule.disabled);
    Layout {
        name: settings.name.clone(),
        hosts: proxmox_state.hosts.iter().map(host).collect(),
        broken_rules: rules
            .filter_map(|rule| broken_rule(rule, proxmox_state))
            .collect(),
    }
}

fn broken_rule(live: &HaRule, proxmox_state: &ProxmoxState) -> Option<BrokenRule> {
    let rule = live.rule();
    let mut by_host = BTreeMap::<_, BTreeSet<_>>::new();
    for vmid in &rule.members {
        if let Some(listed) = proxmox_state.listed.get(vmid)
            && listed.running
        {
            by_host.entry(&listed.host).or_default().insert(*vmid);
        }
    }
    let (reason, vms) = match (&live.errors, &rule.affinity) {
        (Some(errors), _) => (
            format!("Proxmox does not enforce it: {errors}"),
            rule.members,
        ),
        (_, Affinity::Together) if by_host.len() > 1 => {
            ("its VMs are on different hosts".into(), rule.members)
        }
        (_, Affinity::Apart) => {
            let (host, colocated) = by_host.into_iter().find(|(_, vms)| vms.len() > 1)?;
            (
                format!("{} of its VMs share {host}", colocated.len()),
                colocated,
            )
        }
        (_, affinity) => {
            let (host, misplaced) = by_host
                .into_iter()
                .find(|(host, _)| !affinity.admits(host))?;
            (format!("it does not allow {host}"), misplaced)
        }
    };
    Some(BrokenRule {
        name: live.name.clone(),
        reason,
        vms,
    })
}
