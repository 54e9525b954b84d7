//! The addresses and clusters that marked VMs hold, whichever site marked them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::{LiveVm, Mark, PlainKind, Settings, VmId, family};

/// A node's VM or a plain one.
#[derive(Debug, Clone)]
pub struct MarkedVm {
    pub vmid: VmId,
    pub site: String,
    pub name: String,
    /// None for a plain VM.
    pub node: Option<Mark>,
    pub nics: Vec<Nic>,
    /// The ids that own the pods' volumes that it has.
    pub volume_owners: BTreeSet<VmId>,
}

#[derive(Debug, Clone)]
pub struct Nic {
    /// The bridge and the VLAN.
    pub network: (String, Option<String>),
    pub mac: Option<String>,
    /// The fixed ones, without their prefix lengths.
    pub addresses: BTreeSet<String>,
}

/// Indexed, since each of a thousand new VMs is checked against a thousand others.
#[derive(Debug, Default)]
pub struct MarkedVms {
    by_address: BTreeMap<String, Vec<Arc<MarkedVm>>>,
    plain_by_name: BTreeMap<String, Vec<Arc<MarkedVm>>>,
    /// One node for each site, cluster, bundle and endpoint.
    clusters: BTreeMap<[String; 4], Arc<MarkedVm>>,
    volume_owners: BTreeSet<VmId>,
}

impl Nic {
    pub fn all_in(settings: &Settings) -> Vec<Self> {
        let nics = settings.iter().filter(|(key, _)| family(key) == "net");
        let nics = nics.map(|(slot, nic)| Self {
            network: (
                nic.get("bridge").unwrap_or_default().to_owned(),
                nic.get("tag").map(String::from),
            ),
            mac: nic.get("macaddr").map(str::to_lowercase),
            addresses: settings
                .get(&slot.replace("net", "ipconfig"))
                .map_or_else(BTreeSet::new, |config| {
                    fixed_addresses(&config.to_string()).collect()
                }),
        });
        nics.collect()
    }

    pub fn addresses_and_mac(&self) -> impl Iterator<Item = &String> {
        self.addresses.iter().chain(&self.mac)
    }
}

/// In cloud-init settings, such as `gw=192.0.2.1,ip=192.0.2.5/24`.
fn fixed_addresses(text: &str) -> impl Iterator<Item = String> {
    let values = text
        .split([' ', ','])
        .filter_map(|part| part.strip_prefix("ip=").or(part.strip_prefix("ip6=")));
    values.filter_map(|value| Some(value.parse::<ipnet::IpNet>().ok()?.addr().to_string()))
}

/// The VIP or lone control plane that a cluster's endpoint names.
pub fn endpoint_address(endpoint: &str) -> Option<Ipv4Addr> {
    let address = url::Url::parse(endpoint).ok()?.host_str()?.parse().ok()?;
    (address != Ipv4Addr::LOCALHOST).then_some(address)
}

impl MarkedVm {
    /// None for a VM without a mark, a template or a disk holder.
    pub fn of(vm: &LiveVm) -> Option<Self> {
        let plain = vm
            .plain_mark
            .as_ref()
            .filter(|mark| mark.kind == PlainKind::Vm);
        let (site, name, booted_with) = match (&vm.mark, plain) {
            (Some(mark), _) => (&mark.site, &mark.node, &mark.cloud_init),
            (None, Some(mark)) => (&mark.site, &mark.name, &mark.cloud_init),
            (None, None) => return None,
        };
        let mut nics = Nic::all_in(&vm.active);
        // A guest keeps the addresses that it booted with, whatever its config has said since.
        let configured: BTreeSet<_> = nics.iter().flat_map(|nic| nic.addresses.clone()).collect();
        for nic in &mut nics {
            nic.addresses.extend(
                fixed_addresses(booted_with).filter(|address| !configured.contains(address)),
            );
        }
        if let Some((mark, first)) = vm.mark.as_ref().zip(nics.first_mut()) {
            first.addresses.extend(
                mark.ip
                    .iter()
                    .chain(&endpoint_address(&mark.endpoint))
                    .map(Ipv4Addr::to_string),
            );
        }
        Some(Self {
            vmid: vm.vmid,
            site: site.clone(),
            name: name.clone(),
            node: vm.mark.clone(),
            nics,
            volume_owners: vm
                .pod_volumes()
                .filter_map(|(_, disk)| disk.owner())
                .collect(),
        })
    }
}

impl MarkedVms {
    pub fn with_address(&self, address: &str) -> impl Iterator<Item = &MarkedVm> + use<'_> {
        self.by_address
            .get(address)
            .into_iter()
            .flatten()
            .map(Arc::as_ref)
    }

    pub fn plain_named(&self, name: &str) -> impl Iterator<Item = &MarkedVm> + use<'_> {
        self.plain_by_name
            .get(name)
            .into_iter()
            .flatten()
            .map(Arc::as_ref)
    }

    pub fn has_pod_volume_of(&self, owner: VmId) -> bool {
        self.volume_owners.contains(&owner)
    }

    pub fn clusters(&self) -> impl Iterator<Item = &Mark> {
        self.clusters
            .values()
            .filter_map(|holder| holder.node.as_ref())
    }
}

impl FromIterator<Arc<MarkedVm>> for MarkedVms {
    fn from_iter<I: IntoIterator<Item = Arc<MarkedVm>>>(all: I) -> Self {
        let mut marked_vms = Self::default();
        for holder in all {
            marked_vms.volume_owners.extend(&holder.volume_owners);
            let mut addresses: BTreeSet<_> = holder
                .nics
                .iter()
                .flat_map(Nic::addresses_and_mac)
                .cloned()
                .collect();
            match &holder.node {
                Some(mark) => {
                    addresses.extend(mark.ip.map(|ip| ip.to_string()));
                    let key = [&mark.site, &mark.cluster, &mark.secrets, &mark.endpoint]
                        .map(String::clone);
                    marked_vms
                        .clusters
                        .entry(key)
                        .or_insert_with(|| holder.clone());
                }
                None => marked_vms
                    .plain_by_name
                    .entry(holder.name.clone())
                    .or_default()
                    .push(holder.clone()),
            }
            for address in addresses {
                marked_vms
                    .by_address
                    .entry(address)
                    .or_default()
                    .push(holder.clone());
            }
        }
        marked_vms
    }
}
