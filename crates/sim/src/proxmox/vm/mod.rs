//! A QEMU VM: its config file, and whether it runs.

mod clone;
mod config;
mod create;
mod devices;
mod guest;
mod migrate;
mod pending;
mod power;
mod read;

use std::collections::BTreeMap;

use sha1::{Digest, Sha1};

use super::{Proxmox, Section, property};
use crate::hardware::Hardware;
pub use create::TEMPLATE;
use devices::Drive;
use kedge_base::Time;

#[derive(Clone, Default)]
pub struct Vm {
    pub host: String,
    pub config: Section,
    /// None stands for a pending deletion.
    pending: BTreeMap<String, Option<String>>,
    pub running: Option<Run>,
    /// What the cloud-init drive was last built from.
    seeded: Section,
    /// The drives that a worker has allocated, and not yet written to the config.
    draft: Section,
}

#[derive(Clone)]
pub struct Run {
    pub since: Time,
    /// The volume that the guest booted from, and will not let go of.
    boot_volume: Option<String>,
    /// None for anything but Talos.
    guest: Option<Hardware>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VmState {
    pub host: String,
    pub running: bool,
    /// Without what is pending.
    pub config: Section,
    /// None stands for a pending deletion.
    pub pending: BTreeMap<String, Option<String>>,
}

impl Vm {
    pub fn is_template(&self) -> bool {
        property::is_on(&self.config, "template")
    }

    pub fn cpus(&self) -> u32 {
        let count = |key| {
            self.config
                .get(key)
                .and_then(|count| count.parse::<u32>().ok())
        };
        count("vcpus").unwrap_or(
            count("cores")
                .unwrap_or(1)
                .saturating_mul(count("sockets").unwrap_or(1)),
        )
    }

    pub fn memory_mib(&self) -> u64 {
        self.field("memory", "current")
            .and_then(|mib| mib.parse().ok())
            .unwrap_or(512)
    }

    /// The disks that the firmware tries, in order.
    pub fn boot_volumes(&self) -> Vec<String> {
        let disk = |key: &str| {
            Drive::of(key, self.config.get(key)?)
                .filter(Drive::is_disk)
                .map(|drive| drive.volume)
        };
        match self.field("boot", "order") {
            Some(order) => property::list(&order).filter_map(disk).collect(),
            None => self.config.keys().filter_map(|key| disk(key)).collect(),
        }
    }

    /// A field of a property string. A value without a key counts as that field.
    fn field(&self, key: &str, field: &str) -> Option<String> {
        property::parse(self.config.get(key)?, field).remove(field)
    }

    fn drives(&self) -> impl Iterator<Item = (&str, Drive)> {
        self.config
            .iter()
            .filter_map(|(key, value)| Some((key.as_str(), Drive::of(key, value)?)))
    }

    /// Every volume that the config names: attached, unused or pending.
    fn volumes(&self) -> Vec<String> {
        let pending = self
            .pending
            .iter()
            .filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let volume = |(key, value): (&String, &String)| match property::family(key) {
            "unused" => Some(value.clone()),
            _ => Drive::of(key, value).map(|drive| drive.volume),
        };
        self.config
            .iter()
            .chain(pending)
            .filter_map(volume)
            .collect()
    }

    /// The config as it will be once nothing is pending.
    fn config_with_pending(&self) -> Section {
        let mut config = self.config.clone();
        for (key, value) in &self.pending {
            match value {
                Some(value) => config.insert(key.clone(), value.clone()),
                None => config.remove(key),
            };
        }
        config
    }

    fn digest(&self) -> String {
        hex::encode(Sha1::digest(format!("{:?}{:?}", self.config, self.pending)))
    }

    fn check_lock(&self) -> Result<(), String> {
        self.config
            .get("lock")
            .map_or(Ok(()), |lock| Err(format!("VM is locked ({lock})")))
    }

    fn check_protection(&self, what: String) -> Result<(), String> {
        if property::is_on(&self.config, "protection") {
            Err(what + " - protection mode enabled")
        } else {
            Ok(())
        }
    }
}

impl Proxmox {
    pub fn vm_states(&self) -> BTreeMap<u32, VmState> {
        let state = |vm: &Vm| VmState {
            host: vm.host.clone(),
            running: vm.running.is_some(),
            config: vm.config.clone(),
            pending: vm.pending.clone(),
        };
        self.vms
            .iter()
            .map(|(vmid, vm)| (*vmid, state(vm)))
            .collect()
    }

    pub(super) fn vmids_on(&self, host: &str) -> Vec<u32> {
        self.vms
            .iter()
            .filter(|(_, vm)| vm.host == host)
            .map(|(vmid, _)| *vmid)
            .collect()
    }

    /// A VM on another host looks the same as none at all.
    fn vm(&self, host: &str, vmid: u32) -> Result<&Vm, String> {
        self.vms
            .get(&vmid)
            .filter(|vm| vm.host == host)
            .ok_or_else(|| no_config(host, vmid))
    }

    fn vm_mut(&mut self, host: &str, vmid: u32) -> Result<&mut Vm, String> {
        self.vms
            .get_mut(&vmid)
            .filter(|vm| vm.host == host)
            .ok_or_else(|| no_config(host, vmid))
    }
}

fn no_config(host: &str, vmid: u32) -> String {
    format!("Configuration file 'nodes/{host}/qemu-server/{vmid}.conf' does not exist")
}

/// The VM's name is the guest's host name, so it counts too.
fn is_cloud_init_key(key: &str) -> bool {
    let keys =
        "name ipconfig nameserver searchdomain sshkeys cicustom cipassword citype ciuser ciupgrade";
    keys.split(' ').any(|known| known == property::family(key))
}
