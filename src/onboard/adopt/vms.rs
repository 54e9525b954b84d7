//! The keys for a cluster's VMs: what they share, and each node's own.

use serde_json::json;

use super::discover::{DiscoveredNode, NodeVm, ProxmoxInventory};
use super::network::{self, SharedNetwork};
use super::sharing::factor_out;
use super::{hardware, rules};
use crate::onboard::discovered::{DiscoveredCluster, keys};
use kedge_base::problem::Problem;
use kedge_model::LiveVm;

/// A cluster whose files were lost may be drafted again.
pub fn check_unmarked(vm: &LiveVm, site: &str, cluster: &str) -> Result<(), Problem> {
    let is_own = vm
        .mark
        .as_ref()
        .is_some_and(|mark| mark.site == site && mark.cluster == cluster);
    if is_own || !vm.notes.has_any_mark() {
        return Ok(());
    }
    let whose = vm
        .mark
        .as_ref()
        .map(|mark| format!(" of cluster `{}` of site `{}`", mark.cluster, mark.site));
    let problem = Problem::new(format!(
        "VM {} has kedge's mark{}",
        vm.vmid,
        whose.unwrap_or_default()
    ));
    Err(problem.hint("run `kedge release` in that site first, or adopt it under those names"))
}

pub fn describe(
    discovered: &mut DiscoveredCluster,
    inventory: &ProxmoxInventory,
    live_nodes: &[DiscoveredNode],
    node_vms: &[NodeVm],
    notes: &mut Vec<Problem>,
) -> Result<(), Problem> {
    let vip = discovered.endpoint_and_vip().1;
    let mut in_vms = Vec::new();
    for ((node, live), node_vm) in discovered.nodes.iter_mut().zip(live_nodes).zip(node_vms) {
        match node_vm {
            Some(vm) => in_vms.push((node, live, *vm)),
            None => drop(node.keys.insert("vm".into(), false.into())),
        }
    }
    let (ha, misplaced) = rules::of(
        inventory,
        &Vec::from_iter(in_vms.iter().map(|(it, _, vm)| (it.name.as_str(), *vm))),
        notes,
    );
    let nodes = Vec::from_iter(in_vms.iter().map(|(node, _, vm)| (&**node, *vm)));
    let shared_network = SharedNetwork::of(&nodes, vip);
    let mut first_nics: Vec<_> = in_vms
        .iter()
        .map(|(.., vm)| vm.active.get("net0").map(hardware::nic).unwrap_or_default())
        .collect();
    if let Some(index) = first_nics
        .iter()
        .position(|nic| !nic.contains_key("bridge"))
    {
        let problem = Problem::new(format!(
            "VM {} has no `net0` on a bridge",
            in_vms[index].2.vmid
        ));
        return Err(problem.hint("kedge needs a node's first NIC there"));
    }
    let mut network = factor_out(&mut first_nics, &|key| {
        ["bridge", "vlan", "mtu"].contains(&key)
    });
    network.extend(shared_network.iter().flat_map(SharedNetwork::keys));

    let mut own = Vec::new();
    for ((node, live, vm), mut nic) in in_vms.iter_mut().zip(first_nics) {
        let its_network = shared_network.as_ref().filter(|it| it.suits(node, vm));
        let mut left_out = hardware::left_out(vm);
        if node.is_nocloud {
            left_out.extend(network::left_out(its_network, vm));
        }
        if node.is_nocloud && its_network.is_none() {
            nic.extend(hardware::addresses(vm, "net0"));
        }
        let ip6 = its_network.and(network::first_nic(vm, "ip6"));
        let host = (!misplaced.contains(&vm.vmid)).then_some(&vm.host);
        node.keys.extend(keys(
            json!({"ip6": ip6, "host": host, "vmid": vm.vmid, "mac": nic.shift_remove("mac")}),
        ));
        let mut vm_keys = hardware::of(vm);
        if !nic.is_empty() {
            vm_keys.entry("nics").or_insert_with(|| json!({}))["net0"] = nic.into();
        }
        let has_secure_boot =
            (live.has_secure_boot && vm_keys.contains_key("uefi")).then_some(true);
        vm_keys.extend(keys(json!({
            "pool": inventory.listed[&vm.vmid].pool,
            "secureBoot": has_secure_boot,
            "iso": has_secure_boot,
            "platform": (!node.is_nocloud).then_some("metal"),
            "cloudInit": (node.is_nocloud && its_network.is_none()).then_some(false),
            "name": vm.value("name").filter(|name| *name != node.name),
            "ha": (!ha.is_null() && !inventory.ha_resources.contains_key(&vm.vmid)).then_some(false),
        })));
        own.push(vm_keys);
        notes.extend(notes_on(&node.name, vm, &left_out));
    }
    let shared = factor_out(&mut own, &|_| true);
    for ((node, ..), own) in in_vms.iter_mut().zip(own) {
        node.keys.extend(keys(json!({"vm": own})));
    }
    discovered
        .keys
        .extend(keys(json!({"network": network, "vm": shared, "ha": ha})));
    Ok(())
}

fn notes_on(node: &str, vm: &LiveVm, left_out: &[String]) -> Vec<Problem> {
    let mut notes = Vec::new();
    if !left_out.is_empty() {
        let note = Problem::new(format!(
            "the draft cannot say this of the VM of {node}: {}",
            left_out.join("; ")
        ));
        notes.push(note.hint("it stays as it is, but a rebuilt VM would differ there"));
    }
    let disks = hardware::undeclared_disks(vm);
    if !disks.is_empty() {
        notes.push(Problem::new(format!(
            "{} of {node} is left out, and stays as it is",
            disks.join(", ")
        )));
    }
    let pending = Vec::from_iter(vm.pending.keys().map(String::as_str));
    if !pending.is_empty() {
        let note = Problem::new(format!(
            "the VM of {node} has pending changes to {}",
            pending.join(", ")
        ));
        notes.push(note.hint(
            "the draft has what runs now; put them into it, or kedge reverts those that it manages",
        ));
    }
    notes
}
