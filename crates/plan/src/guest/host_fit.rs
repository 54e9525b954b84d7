//! Whether a VM could start with what Git declares. Proxmox takes any of this into a config, and
//! refuses it only at the start, when the VM is off already.

use kedge_base::problem::Problem;
use kedge_model::{
    Dependency, HostNeeds, Inventory, Operator, Properties, Settings, TakesEffect, VmSpec, Wait,
    default_of, family,
};

use super::VmDiff;

impl VmDiff<'_> {
    /// Asked before a running VM is taken down.
    pub fn check_would_start_again(&self) -> Result<(), Wait> {
        if self.provisioner.proxmox_state.is_frozen_in_ha(self.vm.vmid) {
            return Err(Operator::HaFrozen(self.guest.name.clone()).into());
        }
        self.check_host_fits()?;
        self.check_vnets_are_up()
    }

    pub(super) fn check_host_fits(&self) -> Result<(), Wait> {
        if !self.dropped(|it| it == TakesEffect::OnColdStart).is_empty() {
            self.baseline()?;
        }
        let next = VmSpec {
            settings: self.next_settings(),
            ..self.guest.clone()
        };
        let needs = next.new_needs(self.vm);
        Self::check_settings_agree(&next.settings)?;
        self.check_capacity(&needs)?;
        for mapping in &needs.pci_mappings {
            self.check_pci_mapping(mapping)?;
        }
        for (bridge, mtu) in needs.nics {
            match self.provisioner.settings.sdn.zone_of(bridge) {
                Some(zone) => self.check_zone_mtu(zone, bridge, mtu)?,
                None => self.check_bridge(bridge, mtu)?,
            }
        }
        Ok(())
    }

    fn inventory(&self) -> &Inventory {
        &self.provisioner.proxmox_state.inventory
    }

    /// The whole config that it would start with.
    fn next_settings(&self) -> Settings {
        let diff = self.everything();
        let mut next = self.vm.active.clone();
        for (key, value) in &self.vm.pending {
            // On a running VM, those that Git is against are reverted.
            if !self.vm.running || !self.guest.settings.contains_key(key) {
                next.extend(value.clone().map(|value| (key.clone(), value)));
            }
        }
        next.extend(diff.set);
        for key in diff.delete {
            match default_of(&key, "") {
                Some(usual) => next.insert(key, Properties::plain(usual)),
                None => next.remove(&key),
            };
        }
        next
    }

    /// Git may declare one of two settings that depend on each other, and the VM have the other.
    fn check_settings_agree(settings: &Settings) -> Result<(), Problem> {
        let next = |key: &str, field: &str| {
            let value = settings.get(key).and_then(|value| value.get(field));
            value.unwrap_or_default()
        };
        let mut devices = settings.keys().filter(|slot| family(slot) == "hostpci");
        if !next("machine", "").contains("q35")
            && let Some(slot) = devices.find(|slot| next(slot, "pcie") == "1")
        {
            return Err(Problem::new(format!(
                "it could not start, since {slot} is PCI Express, and its machine has none"
            ))
            .hint("set `machine: q35`"));
        }
        if next("hotplug", "").contains("memory") && next("numa", "") != "1" {
            return Err(
                Problem::new("it could not start, since it hot-plugs memory without NUMA")
                    .hint("set `numa: true`"),
            );
        }
        let mib = |key| next(key, "").parse::<u64>().ok();
        if let Some((balloon, memory)) = mib("balloon").zip(mib("memory"))
            && balloon > memory
        {
            return Err(Problem::new(format!(
                "its balloon cannot leave {balloon} MiB of the {memory} MiB that it would have"
            ))
            .hint("set `memory`, or lower `balloon`"));
        }
        Ok(())
    }

    fn check_capacity(&self, needs: &HostNeeds) -> Result<(), Problem> {
        let host = &self.vm.host;
        let Some(has) = self.inventory().capacities.get(host) else {
            return Ok(());
        };
        let message = match (needs.vcpus, needs.memory_mib) {
            (Some(vcpus), _) if has.has_too_few_cpus(vcpus) => {
                format!(
                    "it could not start with {vcpus} vCPUs, since {host} has {}",
                    has.cpus
                )
            }
            (_, Some(mib)) if has.memory_mib > 0 && mib > has.memory_mib => {
                format!(
                    "it could not start with {mib} MiB of memory, since {host} has {}",
                    has.memory_mib
                )
            }
            _ => return Ok(()),
        };
        Err(Problem::new(message).hint("give it less, or migrate it to a larger host"))
    }

    fn check_pci_mapping(&self, mapping: &str) -> Result<(), Wait> {
        let host = &self.vm.host;
        let Some(mappings) = &self.inventory().pci_mappings else {
            return Ok(());
        };
        let mappings = mappings
            .as_ref()
            .map_err(|why| unreadable("the PCI mappings", why))?;
        let problem = match mappings.get(mapping) {
            Some(hosts) if hosts.contains(host) => return Ok(()),
            Some(_) => Problem::new(format!("the PCI mapping {mapping} has no device on {host}"))
                .hint("add one under Datacenter > Resource Mappings, or migrate the VM to a host that has one"),
            None => Problem::new(format!("there is no PCI mapping {mapping}, or the token lacks Mapping.Use on it"))
                .hint("correct `mapping`, or add it under Datacenter > Resource Mappings")
                .suggest(mapping, mappings.keys().map(String::as_str)),
        };
        Err(problem.into())
    }

    /// A NIC's MTU follows its zone's in Git, whose change may wait for an approval.
    fn check_zone_mtu(&self, zone: &str, vnet: &str, mtu: Option<u32>) -> Result<(), Wait> {
        let declared = self.provisioner.settings.sdn.zone_field(vnet, "mtu");
        let declared = declared.and_then(|mtu| mtu.parse::<u32>().ok());
        let (Some(mtu), Some(declared), Some(applied)) =
            (mtu, declared, &self.inventory().zone_mtus)
        else {
            return Ok(());
        };
        if mtu > declared {
            return Err(mtu_too_large(mtu, vnet, declared).into());
        }
        let applied = applied
            .as_ref()
            .map_err(|why| unreadable("the SDN's zones", why))?;
        if applied.get(zone).is_none_or(|applied| *applied < mtu) {
            return Err(Dependency::ZoneMtu {
                zone: zone.to_owned(),
                mtu: declared,
            }
            .into());
        }
        Ok(())
    }

    /// A VM that is off loses nothing by trying, and the host may have a bridge that it does not
    /// list.
    fn check_bridge(&self, bridge: &str, mtu: Option<u32>) -> Result<(), Wait> {
        let host = &self.vm.host;
        let Some(bridges) = self
            .inventory()
            .bridges
            .get(host)
            .filter(|_| self.vm.running)
        else {
            return Ok(());
        };
        let bridges = bridges
            .as_ref()
            .map_err(|why| unreadable(&format!("the network of {host}"), why))?;
        let problem = match (bridges.get(bridge), mtu) {
            (None, _) => Problem::new(format!(
                "{host} has no bridge or VNet {bridge}, or the token lacks SDN.Use on it"
            ))
            .hint("correct `bridge`, or add it to that host's network")
            .suggest(bridge, bridges.keys().map(String::as_str)),
            (Some(Some(most)), Some(mtu)) if mtu > *most => mtu_too_large(mtu, bridge, *most),
            _ => return Ok(()),
        };
        Err(problem.into())
    }
}

fn mtu_too_large(mtu: u32, bridge: &str, most: u32) -> Problem {
    Problem::new(format!(
        "it could not start with a NIC of MTU {mtu}, since {bridge} has {most}"
    ))
    .hint("lower the NIC's `mtu`, or first set a larger one on its network")
}

fn unreadable(what: &str, why: &Problem) -> Dependency {
    Dependency::Unreadable(what.to_owned(), why.message.clone())
}
