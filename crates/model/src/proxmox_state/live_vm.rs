//! One VM, as its host shows it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{
    Mark, Notes, OperatorHold, PlainKind, PlainMark, Properties, Settings, VmId, VmLock, family,
};

/// Where a disk holder gets the host's own CD drive. Proxmox migrates no VM that has that.
pub const PIN_SLOT: &str = "ide2";
/// QEMU's word for a VM that was told to pause, as opposed to one that an error has halted.
pub const PAUSED_ON_REQUEST: &str = "paused";

#[derive(Debug, Clone)]
pub struct LiveVm {
    pub vmid: VmId,
    pub host: String,
    pub digest: String,
    pub notes: Notes,
    /// Only a mark made for this vmid: a copy of a VM is foreign.
    pub mark: Option<Mark>,
    /// Likewise, for a VM that is no Talos node.
    pub plain_mark: Option<PlainMark>,
    pub active: Settings,
    /// What the next cold start changes. None deletes the key.
    pub pending: BTreeMap<String, Option<Properties>>,
    pub running: bool,
    /// Read only for a plain VM.
    pub uptime: Option<Duration>,
    /// QEMU's word for why the guest of a running VM stands still, such as `io-error`.
    pub paused: Option<String>,
    pub task: Option<VmTask>,
    /// Why its last start failed. Read only while a power cycle of kedge's has left it off.
    pub start_failure: Option<String>,
}

/// A task that is still writing a VM's disks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VmTask {
    /// A clone or a create.
    Make,
    Restore,
}

impl LiveVm {
    pub fn value(&self, key: &str) -> Option<&str> {
        self.active.get(key)?.get("")
    }

    pub fn plain_mark_of(&self, site: &str, kind: PlainKind) -> Option<&PlainMark> {
        self.plain_mark
            .as_ref()
            .filter(|mark| mark.site == site && mark.kind == kind)
    }

    pub fn uuid(&self) -> Option<&str> {
        self.active.get("smbios1")?.get("uuid")
    }

    pub fn mac(&self) -> Option<&str> {
        self.active.get("net0")?.get("macaddr")
    }

    /// The hold that its own config shows. `ProxmoxState::hold_on` also asks HA.
    pub fn hold(&self) -> Option<OperatorHold> {
        if let Some(lock) = self.lock() {
            return Some(OperatorHold::Locked(lock));
        }
        let tags = self.active.get("tags").map(Properties::words);
        if tags.is_some_and(|tags| tags.iter().any(|tag| tag == "kedge-hold")) {
            return Some(OperatorHold::Tagged);
        }
        let paused = self.paused.clone().filter(|_| !self.is_paused_for_stop());
        paused.map(OperatorHold::Paused)
    }

    pub fn is_half_made(&self) -> bool {
        self.lock().is_some_and(|lock| lock.is_being_made())
    }

    pub fn lock(&self) -> Option<VmLock> {
        self.value("lock").map(VmLock::from)
    }

    pub fn is_template(&self) -> bool {
        self.value("template") == Some("1")
    }

    pub fn is_protected(&self) -> bool {
        self.value("protection") == Some("1")
    }

    /// Tells it from the VM that replaces it, and from a restored backup of it.
    pub fn fingerprint(&self) -> String {
        crate::digest([self.uuid(), self.generation()].into_iter().flatten())
    }

    /// What is in a slot, or will be after the next cold start.
    pub fn device(&self, key: &str) -> Option<&Properties> {
        self.active
            .get(key)
            .or_else(|| self.pending.get(key)?.as_ref())
    }

    /// The volumes that hold data: not CD-ROMs, the cloud-init drive or firmware state.
    pub fn disks(&self) -> impl Iterator<Item = (&str, &Properties)> {
        let is_disk =
            |key: &str| ["scsi", "virtio", "sata", "ide", "unused"].contains(&family(key));
        let pending = self
            .pending
            .iter()
            .filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let all = self
            .active
            .iter()
            .chain(pending.filter(|(key, _)| !self.active.contains_key(*key)));
        all.map(|(key, disk)| (key.as_str(), disk))
            .filter(move |(key, disk)| is_disk(key) && disk.get("media") != Some("cdrom"))
    }

    /// Those that its NICs are on now.
    pub fn bridges(&self) -> impl Iterator<Item = &str> {
        let nics = self.active.iter().filter(|(key, _)| family(key) == "net");
        nics.filter_map(|(_, nic)| nic.get("bridge"))
    }

    /// It is a disk holder with disks that a backup or a migration could get at.
    pub fn has_exposed_disks(&self) -> bool {
        let holder = self
            .plain_mark
            .as_ref()
            .filter(|mark| mark.kind == PlainKind::DiskHolder);
        let is_ejected = self.value(PIN_SLOT) == Some("none");
        holder.is_some_and(|mark| {
            is_ejected
                || self
                    .disks()
                    .any(|(slot, _)| !mark.disks.iter().any(|inert| inert == slot))
        })
    }

    pub fn boot_disk(&self) -> Option<(&str, &Properties)> {
        let order = self
            .active
            .get("boot")
            .and_then(|boot| boot.get("order"))
            .unwrap_or_default();
        let mut candidates = order
            .split(';')
            .chain(["scsi0", "virtio0", "sata0", "ide0"]);
        candidates.find_map(|wanted| self.disks().find(|(key, _)| *key == wanted))
    }
}
