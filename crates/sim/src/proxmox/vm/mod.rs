//! A QEMU VM: its config file, and whether it runs.

mod backup;
mod checks;
mod clone;
mod config;
mod create;
mod devices;
mod guest;
mod migrate;
mod move_disk;
mod nic;
mod pause;
mod pending;
mod power;
mod privileges;
mod read;
mod restore;
mod snapshots;
mod start;

use std::collections::BTreeMap;
use std::sync::Arc;

use sha1::{Digest, Sha1};

use super::worker::TaskId;
use super::{Proxmox, Section, property};
use crate::hardware::Hardware;
pub use backup::Archive;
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
    snapshots: BTreeMap<String, Arc<snapshots::Snapshot>>,
    /// The last worker that took the lock on the config's file, which no read shows.
    held_by: Option<TaskId>,
    backed_up_by: Option<TaskId>,
    /// It is no Talos, and has booted with user data that installs the guest agent.
    has_agent: bool,
}

#[derive(Clone)]
pub struct Run {
    pub since: Time,
    /// The volume that the guest booted from, and will not let go of.
    boot_volume: Option<String>,
    /// None for anything but Talos.
    guest: Option<Hardware>,
    /// The NIC by which the guest is reached.
    uplink: Option<String>,
    /// NICs that the config still has, and a failed hotplug has taken from the guest.
    lost_nics: BTreeMap<String, nic::Loss>,
    /// QEMU's word for it, unless it runs.
    pause: Option<&'static str>,
    /// The guests have been told that it does not answer.
    is_silent: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VmState {
    pub host: String,
    pub running: bool,
    /// `running`, `stopped`, `paused`, `io-error`, or `prelaunch` while a backup has started it.
    pub qmp_status: &'static str,
    /// NICs that the config still has, and a failed hotplug has taken from the guest.
    pub lost_nics: Vec<String>,
    /// Without what is pending.
    pub config: Section,
    /// None stands for a pending deletion.
    pub pending: BTreeMap<String, Option<String>>,
}

impl Vm {
    pub fn is_template(&self) -> bool {
        property::is_on(&self.config, "template")
    }

    pub fn qmp_status(&self) -> &'static str {
        match &self.running {
            Some(run) => run.pause.unwrap_or("running"),
            None => "stopped",
        }
    }

    /// Those that are plugged in at the start.
    pub fn cpus(&self) -> u32 {
        self.count("vcpus").unwrap_or(self.max_cpus())
    }

    fn max_cpus(&self) -> u32 {
        let sockets = self.count("sockets").or(self.count("smp")).unwrap_or(1);
        sockets.saturating_mul(self.count("cores").unwrap_or(1))
    }

    fn count(&self, key: &str) -> Option<u32> {
        Some(self.config.get(key)?.parse().unwrap_or(u32::MAX))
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

    fn has_lock(&self, lock: &str) -> bool {
        self.config.get("lock").is_some_and(|held| held == lock)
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
            qmp_status: vm.qmp_status(),
            lost_nics: vm
                .running
                .iter()
                .flat_map(|run| run.lost_nics.keys().cloned())
                .collect(),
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

    /// Fails as a wait for the lock on the config's file would end, if a worker has that.
    pub(super) fn check_config_free(&self, vmid: u32) -> Result<(), String> {
        match self.vms.get(&vmid).and_then(|vm| vm.held_by) {
            Some(task) if self.tasks[task.0].end.is_none() => Err(format!(
                "can't lock file '/var/lock/qemu-server/lock-{vmid}.conf' - got timeout"
            )),
            _ => Ok(()),
        }
    }

    /// Until the task whose step is running ends.
    fn hold_config(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        self.vm_mut(host, vmid)?.held_by = self.current_task;
        Ok(())
    }

    fn lock(&mut self, host: &str, vmid: u32, lock: &str) -> Result<(), String> {
        let vm = self.vm_mut(host, vmid)?;
        vm.check_lock()?;
        vm.config.insert("lock".to_owned(), lock.to_owned());
        Ok(())
    }

    /// Leaves any other lock.
    pub(super) fn unlock(&mut self, vmid: u32, lock: &str) {
        if let Some(vm) = self.vms.get_mut(&vmid)
            && vm.has_lock(lock)
        {
            vm.config.remove("lock");
        }
    }

    /// The host of a VM on which a fault is to start some work.
    fn host_of_idle(&self, vmid: u32) -> Result<String, String> {
        let vm = self
            .vms
            .get(&vmid)
            .ok_or_else(|| format!("there is no VM {vmid}"))?;
        vm.check_lock()?;
        self.check_config_free(vmid)?;
        if !self.is_up(&vm.host) {
            return Err(format!("VM {vmid} is on {}, which is down", vm.host));
        }
        Ok(vm.host.clone())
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
