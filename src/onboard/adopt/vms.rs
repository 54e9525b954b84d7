//! The keys for a cluster's VMs: what they share, and each node's own.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::discover::{DiscoveredNode, NodeVm, ProxmoxInventory};
use super::{hardware, rules};
use crate::onboard::discovered::{DiscoveredCluster, Keys, NodeDraft, commonest, keys};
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
    let addressings: Vec<_> = in_vms
        .iter()
        .map(|(node, _, vm)| addressing(node, vm))
        .collect();
    let holds_all = |(subnet, _): &(Ipv4Net, Ipv4Addr)| {
        in_vms
            .iter()
            .map(|(node, ..)| node.address)
            .chain(vip)
            .all(|address| subnet.contains(&address))
    };
    let addressing =
        commonest(&Vec::from_iter(addressings.iter().flatten().copied())).filter(holds_all);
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
    let mut network = factor_out(&mut first_nics, |key| {
        ["bridge", "vlan", "mtu"].contains(&key)
    });
    if let Some((subnet, gateway)) = addressing {
        let unanimous = |key| {
            commonest(&Vec::from_iter(in_vms.iter().map(|it| it.2.value(key))))
                .flatten()
                .filter(|value| in_vms.iter().all(|it| it.2.value(key) == Some(value)))
        };
        let dns: Vec<IpAddr> = unanimous("nameserver")
            .iter()
            .flat_map(|list| list.split([' ', ',', ';']))
            .flat_map(str::parse)
            .collect();
        let domain = unanimous("searchdomain").filter(|domain| !domain.contains([' ', ',']));
        network.extend(keys(
            json!({"subnet": subnet, "gateway": gateway, "dns": dns, "domain": domain}),
        ));
    }

    let mut own = Vec::new();
    for (((node, live, vm), mut nic), its_addressing) in
        in_vms.iter_mut().zip(first_nics).zip(addressings)
    {
        let host = (!misplaced.contains(&vm.vmid)).then_some(&vm.host);
        node.keys.extend(keys(
            json!({"host": host, "vmid": vm.vmid, "mac": nic.shift_remove("mac")}),
        ));
        let mut vm_keys = hardware::of(vm);
        if !nic.is_empty() {
            vm_keys.entry("nics").or_insert_with(|| json!({}))["net0"] = nic.into();
        }
        let has_secure_boot =
            (live.has_secure_boot && vm_keys.contains_key("uefi")).then_some(true);
        let has_cloud_init = addressing.is_some() && its_addressing == addressing;
        vm_keys.extend(keys(json!({
            "pool": inventory.listed[&vm.vmid].pool,
            "secureBoot": has_secure_boot,
            "iso": has_secure_boot,
            "platform": (!node.is_nocloud).then_some("metal"),
            "cloudInit": (node.is_nocloud && !has_cloud_init).then_some(false),
            "name": vm.value("name").filter(|name| *name != node.name),
            "ha": (!ha.is_null() && !inventory.ha_resources.contains_key(&vm.vmid)).then_some(false),
        })));
        own.push(vm_keys);
        notes.extend(notes_on(&node.name, vm));
    }
    let shared = factor_out(&mut own, |key| key != "name");
    for ((node, ..), own) in in_vms.iter_mut().zip(own) {
        node.keys.extend(keys(json!({"vm": own})));
    }
    discovered
        .keys
        .extend(keys(json!({"network": network, "vm": shared, "ha": ha})));
    Ok(())
}

/// The subnet and gateway, if cloud-init gives the node the address that it has.
fn addressing(node: &NodeDraft, vm: &LiveVm) -> Option<(Ipv4Net, Ipv4Addr)> {
    if !node.is_nocloud {
        return None;
    }
    let config = vm.active.get("ipconfig0")?;
    let ip: Ipv4Net = config.get("ip")?.parse().ok()?;
    let gateway: Ipv4Addr = config.get("gw")?.parse().ok()?;
    (ip.addr() == node.address && ip.contains(&gateway)).then_some((ip.trunc(), gateway))
}

/// Moves the commonest value of each key that all have into the defaults.
fn factor_out(all: &mut [Keys], may_share: impl Fn(&str) -> bool) -> Keys {
    let mut shared = Keys::new();
    let names = Vec::from_iter(
        all.first()
            .into_iter()
            .flat_map(Keys::keys)
            .filter(|key| may_share(key))
            .cloned(),
    );
    for key in names {
        let Some(values) = all
            .iter()
            .map(|own| own.get(&key).cloned())
            .collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        // Maps and tags add up with their defaults, and so cannot take any of them back.
        let is_replaced = |value: &Value| !value.is_object() && !value.is_array();
        let can_share = |usual: &Value| {
            values
                .iter()
                .all(|value| value == usual || (is_replaced(value) && is_replaced(usual)))
        };
        if let Some(usual) = commonest(&values).filter(can_share) {
            for own in all.iter_mut() {
                own.retain(|name, value| *name != key || *value != usual);
            }
            shared.insert(key, usual);
        }
    }
    shared
}

fn notes_on(node: &str, vm: &LiveVm) -> Vec<Problem> {
    let mut notes = Vec::new();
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
