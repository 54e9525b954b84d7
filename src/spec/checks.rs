//! Names, ids and addresses that are each well formed, but cannot stand together.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::format::{self, Label};
use super::{Found, Source};
use crate::model::{Cluster, Role};

pub fn within_cluster(file: &format::Cluster, source: &Source, found: &mut Found) {
    let format::Network { subnet, gateway, vip, .. } = &file.network;
    let mut taken = BTreeMap::new();
    let mut claim = |key: &[&str], address: Ipv4Addr, holder: &str, found: &mut Found| {
        if !subnet.contains(&address) || [subnet.network(), subnet.broadcast()].contains(&address) {
            found.add(source.problem(key, format!("{address} is not a host address of the subnet {subnet}")));
        } else if let Some(other) = taken.insert(address, holder.to_owned()) {
            found.add(
                source.problem(key, format!("{address} is also the address of {other}")).hint("choose a free one"),
            );
        }
    };
    claim(&["network", "gateway"], *gateway, "the gateway", found);
    vip.iter().for_each(|vip| claim(&["network", "vip"], *vip, "the VIP", found));
    let mut ids = BTreeMap::new();
    for (name, node) in &file.nodes {
        found.take(Label::try_from(name.clone()).map_err(|rule| source.problem(&["nodes", name], rule)));
        claim(&["nodes", name, "ip"], node.ip, name, found);
        let key = ["nodes", name, "vmid"];
        if !(100..=999_999_999).contains(&node.vmid) {
            found.add(source.problem(&key, "Proxmox's ids run from 100 to 999999999"));
        } else if let Some(other) = ids.insert(node.vmid, name) {
            found.add(
                source.problem(&key, format!("{} is also the id of {other}", node.vmid)).hint("choose a free one"),
            );
        }
    }
    match file.nodes.values().filter(|node| node.role == Role::ControlPlane).count() {
        0 => found.add(source.problem(&["nodes"], "a cluster needs a node with `role: controlplane`")),
        2.. if vip.is_none() => found.add(source.problem(&["network"], "several control planes need a `vip`")),
        _ => {}
    }
}

pub fn across_clusters<'a>(clusters: impl Iterator<Item = (&'a Cluster, &'a Source<'a>)>, found: &mut Found) {
    let mut holders: BTreeMap<String, &str> = BTreeMap::new();
    for (cluster, source) in clusters {
        let mut claim = |key: &[&str], what: &str, value: String| {
            let holder = *holders.entry(format!("{what} {value}")).or_insert(&cluster.name);
            if holder != cluster.name {
                found.add(source.problem(key, format!("the cluster `{holder}` has this {what} too")));
            }
        };
        claim(&["talos", "secrets"], "secrets bundle", cluster.bundle_fingerprint.clone());
        cluster.network.vip.iter().for_each(|vip| claim(&["network", "vip"], "address", vip.to_string()));
        for node in &cluster.nodes {
            claim(&["nodes", &node.name], "node name", node.name.clone());
            claim(&["nodes", &node.name, "vmid"], "vmid", format!("{} {}", cluster.proxmox.name, node.vmid));
            // One bastion reaches every node, so addresses cannot repeat even on separate networks.
            claim(&["nodes", &node.name, "ip"], "address", node.ip.to_string());
        }
    }
}
