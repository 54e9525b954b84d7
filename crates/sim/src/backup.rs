//! Backing a node's VM up, and restoring it in place.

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
