//! Names, ids and addresses that are each well formed, but conflict with each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::node_list::Entry;
use super::site::Site;
use super::{Diagnostics, Source, format};
use kedge_base::problem::Problem;
use kedge_model::{Cluster, Role, VmId, VmSpec};

const MAX_SITE_NODES: usize = 10_000;

pub fn vmid(vmid: VmId) -> Result<(), &'static str> {
    if !(100..=999_999_999).contains(&vmid) {
        return Err("Proxmox's ids run from 100 to 999999999");
    }
    Ok(())
}

pub fn addresses_and_ids(
    network: &format::Network,
    entries: &[Entry],
    source: &Source,
    diagnostics: &mut Diagnostics,
) {
    let mut check = |key: &[&str], address: Ipv4Addr| {
        let Some(subnet) = network.subnet else { return };
        if !subnet.contains(&address) || [subnet.network(), subnet.broadcast()].contains(&address) {
            diagnostics.add(source.problem(
                key,
                format!("{address} is not a host address of the subnet {subnet}"),
            ));
        } else if network.gateway == Some(address) && key != ["network", "gateway"] {
            diagnostics.add(
                source
                    .problem(key, format!("{address} is also the address of the gateway"))
                    .hint("choose a free one"),
            );
        }
    };
    if let Some(gateway) = network.gateway {
        check(&["network", "gateway"], gateway);
    }
    if let Some(vip) = network.vip {
        check(&["network", "vip"], vip);
    }
    // Bare metal may be on another network.
    for entry in entries.iter().filter(|entry| entry.vmid.is_some()) {
        if let Some(ip) = entry.ip {
            check(&entry.key("ip"), ip);
        }
    }
    for entry in entries {
        if let Some(id) = entry.vmid
            && let Err(why) = vmid(id)
        {
            diagnostics.add(source.problem(&entry.key("vmid"), why));
        }
    }
}

pub fn control_planes(
    network: &format::Network,
    entries: &[Entry],
    source: &Source,
    diagnostics: &mut Diagnostics,
) {
    match entries
        .iter()
        .filter(|entry| entry.role == Role::ControlPlane)
        .count()
    {
        0 => diagnostics.add(source.problem(
            &["nodes"],
            "a cluster needs a node with `role: controlplane`",
        )),
        2.. if network.vip.is_none() && network.endpoint.is_none() => {
            diagnostics.add(source.problem(&["network"], "several control planes need a `vip`"))
        }
        _ => {}
    }
}

/// The names, ids and addresses that must be unique in the site, each with its owner.
#[derive(Default)]
pub struct UniqueIds {
    owners: BTreeMap<(&'static str, String), String>,
    duplicates: BTreeSet<String>,
    nodes: usize,
}

impl UniqueIds {
    /// `within` is where it must be unique, or empty for the whole site.
    fn reserve(
        &mut self,
        what: &'static str,
        within: &str,
        value: impl ToString,
        owner: &str,
    ) -> Result<(), String> {
        let value = value.to_string();
        let other = self
            .owners
            .insert((what, format!("{within} {value}")), owner.to_owned());
        let Some(other) = other else { return Ok(()) };
        self.duplicates.insert(value.clone());
        Err(format!("{value} is also the {what} of {other}"))
    }

    /// None if the site has too many nodes to go on.
    pub fn add_nodes(
        &mut self,
        name: &str,
        file: &format::Cluster,
        entries: &[Entry],
        site: Option<&Site>,
        source: &Source,
        diagnostics: &mut Diagnostics,
    ) -> Option<()> {
        self.nodes += entries.len();
        if self.nodes > MAX_SITE_NODES {
            diagnostics.add(
                Problem::new(format!("a site has at most {MAX_SITE_NODES} nodes"))
                    .in_file(&source.path),
            );
            return None;
        }
        let whole = format!("the cluster `{name}`");
        let proxmox = file
            .proxmox
            .as_ref()
            .or(site.and_then(|site| site.proxmox.keys().next()));
        let mut note = |key: &[&str], reserved: Result<(), String>| {
            if let Err(message) = reserved {
                diagnostics.add(taken(source.problem(key, message)));
            }
        };
        if let Some(vip) = file.network.vip {
            note(
                &["network", "vip"],
                self.reserve("address", "", vip, &format!("the VIP of {whole}")),
            );
        }
        for entry in entries {
            note(
                &entry.key,
                self.reserve("name", "", &entry.name, &format!("a node of {whole}")),
            );
            // One bastion reaches every node, so addresses cannot repeat even on separate networks.
            if let Some(ip) = entry.ip {
                note(
                    &entry.key("ip"),
                    self.reserve("address", "", ip, &entry.name),
                );
            }
            let within = proxmox.map_or("", String::as_str);
            if let Some(vmid) = entry.vmid {
                note(
                    &entry.key("vmid"),
                    self.reserve("id", within, vmid, &entry.name),
                );
            }
        }
        Some(())
    }

    pub fn add_cluster(
        &mut self,
        cluster: &Cluster,
        entries: &[Entry],
        source: &Source,
        diagnostics: &mut Diagnostics,
    ) {
        let whole = format!("the cluster `{}`", cluster.name);
        let bundle = self.reserve("secrets bundle", "", &cluster.bundle_fingerprint, &whole);
        if let Err(message) = bundle {
            diagnostics.add(taken(source.problem(&["talos", "secrets"], message)));
        }
        for (node, entry) in cluster.nodes.iter().zip(entries) {
            let Some((guest, proxmox)) = node.vm.as_ref().zip(cluster.proxmox.as_ref()) else {
                continue;
            };
            let is_reported = node
                .ip
                .is_some_and(|ip| self.duplicates.contains(&ip.to_string()));
            if let Err(message) = self.add_devices(guest, &proxmox.name)
                && !is_reported
            {
                diagnostics.add(taken(source.problem(&entry.key, message)));
            }
        }
    }

    /// `source` is the Proxmox's key.
    pub fn add_plain_vm(
        &mut self,
        guest: &VmSpec,
        proxmox: &str,
        source: &Source,
        diagnostics: &mut Diagnostics,
    ) {
        let reserved = [
            self.reserve("name", "", &guest.name, &format!("a VM on `{proxmox}`")),
            self.reserve("id", proxmox, guest.vmid, &guest.name),
            self.add_devices(guest, proxmox),
        ];
        for message in reserved.into_iter().filter_map(Result::err) {
            diagnostics.add(taken(
                source.problem(&["vms", crate::plain::key_of(guest)], message),
            ));
        }
    }

    /// Two NICs on one network cannot share a MAC or an address.
    fn add_devices(&mut self, guest: &VmSpec, proxmox: &str) -> Result<(), String> {
        for (slot, bridge) in guest.bridges() {
            let nic = &guest.settings[slot];
            let addresses = guest.settings.get(&slot.replace("net", "ipconfig"));
            let network = format!("{proxmox} {bridge} {}", nic.get("tag").unwrap_or_default());
            if let Some(mac) = nic.get("macaddr") {
                self.reserve("MAC", &network, mac, &guest.name)?;
            }
            for (address, _) in ["ip", "ip6"]
                .into_iter()
                .filter_map(|field| addresses?.get(field)?.split_once('/'))
            {
                self.reserve("address", &network, address, &guest.name)?;
            }
        }
        Ok(())
    }
}

fn taken(problem: Problem) -> Problem {
    problem.hint("choose a free one")
}
