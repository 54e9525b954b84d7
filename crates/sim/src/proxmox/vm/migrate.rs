//! Migration. A running guest notices nothing, and what is pending stays so.

use crate::proxmox::Proxmox;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::worker::{Job, TaskKind};

impl Proxmox {
    pub fn migrate_vm(&mut self, call: &Call) -> Reply {
        let host = call.host();
        let vmid = call.vmid();
        let target = call.text("target").to_owned();
        if target == host {
            return Err(Error::field("target", "target is local node."));
        }
        if !self.hosts.contains_key(&target) {
            return Err(format!("no such cluster node '{target}'").into());
        }
        let vm = self.vm(host, vmid)?;
        vm.check_lock()?;
        if vm.running.is_some() && !call.flag("online") {
            return Err("can't migrate running VM without --online".into());
        }
        let job = if self.ha.manages(vmid) {
            Job::new(TaskKind::HaMigrate, vmid)
                .then(1, move |proxmox| proxmox.queue_migration(vmid, &target))
        } else {
            Job::migrate(host, vmid, &target, call.flag("with-local-disks"))
        };
        self.reply_with_task(call, job)
    }

    fn begin_migration(
        &mut self,
        host: &str,
        vmid: u32,
        with_local_disks: bool,
    ) -> Result<(), String> {
        let vm = self.vm(host, vmid)?;
        vm.check_lock()?;
        if vm.running.is_some() && vm.config.keys().any(|key| key.starts_with("hostpci")) {
            return Err("can't migrate running VM which uses local devices".to_owned());
        }
        if let Some((_, iso)) = vm.drives().find(|(_, drive)| drive.is_iso()) {
            return Err(format!(
                "can't migrate local disk '{}': local cdrom image",
                iso.volume
            ));
        }
        let is_local = |id: &String| {
            self.volumes
                .get(id)
                .is_some_and(|volume| volume.host.is_some())
        };
        let has_local_disk = vm
            .drives()
            .any(|(_, drive)| drive.is_disk() && is_local(&drive.volume));
        if vm.running.is_some() && has_local_disk && !with_local_disks {
            return Err(
                "can't live migrate attached local disks without with-local-disks option"
                    .to_owned(),
            );
        }
        self.vm_mut(host, vmid)?
            .config
            .insert("lock".to_owned(), "migrate".to_owned());
        Ok(())
    }

    fn end_migration(&mut self, vmid: u32, arrived_on: Option<&str>) {
        let Some(vm) = self.vms.get_mut(&vmid) else {
            return;
        };
        vm.config.remove("lock");
        let Some(target) = arrived_on else { return };
        target.clone_into(&mut vm.host);
        for id in vm.volumes() {
            if let Some(host) = self
                .volumes
                .get_mut(&id)
                .and_then(|volume| volume.host.as_mut())
            {
                target.clone_into(host);
            }
        }
    }
}

impl Job {
    pub fn migrate(host: &str, vmid: u32, target: &str, with_local_disks: bool) -> Self {
        let host = host.to_owned();
        let target = target.to_owned();
        Self::new(TaskKind::Migrate, vmid)
            .then(1, move |proxmox| {
                proxmox.begin_migration(&host, vmid, with_local_disks)
            })
            .then(8, move |proxmox| {
                let arrive = proxmox
                    .is_up(&target)
                    .then(|| proxmox.end_migration(vmid, Some(&target)));
                arrive.ok_or_else(|| "migration aborted".to_owned())
            })
            .or_undo(move |proxmox| proxmox.end_migration(vmid, None))
    }
}
