//! What cloud-init tells the nodes of their first NIC, as far as the cluster's `network` can say it.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use serde_json::json;

use crate::onboard::discovered::{Keys, NodeDraft, commonest, keys};
use kedge_model::LiveVm;

pub struct SharedNetwork<'a> {
    subnet: Ipv4Net,
    gateway: Ipv4Addr,
    gateway6: Option<&'a str>,
    dns: Option<&'a str>,
    domain: Option<&'a str>,
}

impl<'a> SharedNetwork<'a> {
    /// None if cloud-init gives no node its address, or no one subnet holds them all.
    pub fn of(nodes: &[(&NodeDraft, &'a LiveVm)], vip: Option<Ipv4Addr>) -> Option<Self> {
        let addressings = nodes.iter().filter_map(|(node, vm)| addressing(node, vm));
        let (subnet, gateway) = commonest(&Vec::from_iter(addressings))?;
        let mut addresses = nodes.iter().map(|(node, _)| node.address).chain(vip);
        if !addresses.all(|address| subnet.contains(&address)) {
            return None;
        }
        let vms = || nodes.iter().map(|(_, vm)| *vm);
        let unanimous = |key| {
            let first = vms().next()?.value(key)?;
            vms()
                .all(|vm| vm.value(key) == Some(first))
                .then_some(first)
        };
        let gateways = vms().filter_map(|vm| first_nic(vm, "gw6"));
        Some(Self {
            subnet,
            gateway,
            gateway6: commonest(&Vec::from_iter(gateways)),
            dns: unanimous("nameserver"),
            domain: unanimous("searchdomain").filter(|domain| !domain.contains([' ', ','])),
        })
    }

    pub fn keys(&self) -> Keys {
        let servers = self.dns.iter().flat_map(|list| list.split([' ', ',', ';']));
        let dns: Vec<IpAddr> = servers.flat_map(str::parse).collect();
        keys(json!({
            "subnet": self.subnet,
            "gateway": self.gateway,
            "gateway6": self.gateway6,
            "dns": dns,
            "domain": self.domain,
        }))
    }

    /// Whether it gives this node the addresses that it has.
    pub fn suits(&self, node: &NodeDraft, vm: &LiveVm) -> bool {
        let has_fixed_ip6 = first_nic(vm, "ip6").is_some_and(|ip| ip.contains('/'));
        addressing(node, vm) == Some((self.subnet, self.gateway))
            && (!has_fixed_ip6 || first_nic(vm, "gw6") == self.gateway6)
    }
}

/// The resolver's keys that a VM has, and that the draft cannot give one node alone.
pub fn left_out(network: Option<&SharedNetwork>, vm: &LiveVm) -> Vec<String> {
    let drafted = [
        ("nameserver", network.and_then(|it| it.dns)),
        ("searchdomain", network.and_then(|it| it.domain)),
    ];
    let differing = drafted
        .into_iter()
        .filter(|(key, value)| vm.value(key) != *value);
    differing.map(|(key, _)| key.to_owned()).collect()
}

pub fn first_nic<'a>(vm: &'a LiveVm, field: &str) -> Option<&'a str> {
    vm.active.get("ipconfig0")?.get(field)
}

/// The subnet and gateway, if cloud-init gives the node the address that it has.
fn addressing(node: &NodeDraft, vm: &LiveVm) -> Option<(Ipv4Net, Ipv4Addr)> {
    let ip: Ipv4Net = first_nic(vm, "ip")?.parse().ok()?;
    let gateway: Ipv4Addr = first_nic(vm, "gw")?.parse().ok()?;
    let is_its = node.is_nocloud && ip.addr() == node.address && ip.contains(&gateway);
    is_its.then_some((ip.trunc(), gateway))
}
