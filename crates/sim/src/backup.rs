//! Backing a node's VM up, and restoring it in place.

use super::hardware::DiskId;
use super::talos::machine::Disk;
use super::world::World;

/// A VM's notes and its guest's disk.
#[derive(Clone)]
pub struct Backup {
    vmid: u32,
    notes: String,
    disk: Disk,
}

impl World {
    pub(super) fn copy_disk(&mut self, from: DiskId, to: DiskId) {
        let source = self.guests.machines.get(&from).or(self.copies.get(&from));
        let Some(mut copy) = source.cloned() else {
            // It had never booted.
            self.guests.machines.remove(&to);
            self.copies.remove(&to);
            return;
        };
        if let Some(machine) = self.guests.machines.get_mut(&to) {
            machine.disk = copy.disk;
            let vmid = machine.hardware.vmid;
            self.guests.referee_mut().note_work(vmid, false, self.now);
        } else {
            copy.boot = None;
            self.copies.insert(to, copy);
        }
    }

    /// Just before a disk boots. Until then a restored one is no node.
    pub(super) fn attach_copy(&mut self, disk: DiskId) {
        if let Some(copy) = self.copies.remove(&disk) {
            self.guests.machines.insert(disk, copy);
        }
    }

    pub fn back_up(&self, vmid: u32) -> Option<Backup> {
        let notes = self
            .proxmox
            .vm_states()
            .remove(&vmid)?
            .config
            .remove("description")?;
        let machine = self
            .guests
            .machines
            .values()
            .find(|machine| machine.hardware.vmid == vmid)?;
        Some(Backup {
            vmid,
            notes,
            disk: machine.disk.clone(),
        })
    }

    /// As in Proxmox, the VM gets a new `vmgenid`. If it was running, it boots from the old disk.
    pub fn restore(&mut self, Backup { vmid, notes, disk }: Backup) -> Result<(), String> {
        let machine = self
            .guests
            .machines
            .values_mut()
            .find(|machine| machine.hardware.vmid == vmid);
        let machine = machine.ok_or_else(|| format!("there is no VM {vmid}"))?;
        machine.disk = disk;
        let id = machine.hardware.disk;
        let was_running = machine.boot.take().is_some();
        if was_running {
            self.guests.start_boot(id);
        }
        let generation = self.guests.timeline.uuid();
        self.proxmox.edit_config_file(vmid, "description", &notes);
        self.proxmox.edit_config_file(vmid, "vmgenid", &generation);
        self.guests.referee_mut().note_work(vmid, false, self.now);
        self.guests.settle();
        Ok(())
    }
}
