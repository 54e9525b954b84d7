//! Moving a disk to another storage or another VM. It sets no `lock`, and edits wait for it.

use super::devices::Drive;
use crate::hardware::DiskId;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::ha::STALE;
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::storage::Content;
use crate::proxmox::{Proxmox, Section, property};

const COPY: u32 = 6;

impl Proxmox {
    pub fn move_disk(&mut self, call: &Call) -> Reply {
        let vmid = call.vmid();
        let (first, last) = (call.clone(), call.clone());
        let job = match (call.get("storage"), call.number::<u32>("target-vmid")) {
            (Some(storage), None) => {
                self.require(
                    call.caller,
                    &format!("/storage/{storage}"),
                    "Datastore.AllocateSpace",
                )?;
                if call.text("disk").starts_with("unused") {
                    return Err(format!("cannot move disk '{}', only configured disks can be moved to another storage", call.text("disk")).into());
                }
                self.check_move(call)?;
                Job::new(TaskKind::MoveDisk, vmid)
                    .then(0, move |proxmox| {
                        proxmox.check_move(&first).map_err(|error| error.message)?;
                        proxmox.hold_config(first.host(), vmid)
                    })
                    .then(COPY, move |proxmox| proxmox.finish_move(&last))
            }
            (None, Some(target)) => {
                self.require(call.caller, &format!("/vms/{target}"), "VM.Config.Disk")?;
                if target == vmid {
                    return Err(Error::field(
                        "target-vmid",
                        "must be different than source VMID to reassign disk",
                    ));
                }
                self.check_reassign(call, target)?;
                let id = format!("{vmid}-{}>{target}-{}", call.text("disk"), target_key(call));
                Job::new(TaskKind::MoveDisk, vmid)
                    .with_id(id)
                    .then(1, move |proxmox| proxmox.reassign(&last, target))
            }
            (storage, _) => {
                let why = match storage {
                    Some(_) => "either set 'storage' or 'target-vmid', but not both",
                    None => "both 'storage' and 'target-vmid' missing, either needs to be set",
                };
                return Err(Error::fields(
                    ["storage", "target-vmid"]
                        .map(|key| (key.to_owned(), why.to_owned()))
                        .into(),
                ));
            }
        };
        self.reply_with_task(call, job)
    }

    fn disk_to_move(&self, call: &Call) -> Result<Drive, String> {
        let key = call.text("disk");
        let vm = self.vm(call.host(), call.vmid())?;
        vm.check_lock()?;
        call.check_digest(&vm.digest(), STALE)?;
        let value = vm
            .config
            .get(key)
            .ok_or_else(|| format!("disk '{key}' does not exist"))?;
        let drive = Drive::of(key, value).unwrap_or(Drive {
            volume: value.clone(),
            options: Section::new(),
        });
        if !drive.is_disk() {
            return Err("you can't move a cdrom".to_owned());
        }
        Ok(drive)
    }

    fn check_move(&self, call: &Call) -> Result<Drive, Error> {
        let drive = self.disk_to_move(call)?;
        if drive.storage() == call.get("storage") {
            return Err("you can't move to the same storage with same format".into());
        }
        self.storage_for_images(call.text("storage"))?;
        if call.flag("delete") && self.vms[&call.vmid()].is_in_snapshot(&drive.volume) {
            return Err("you can't move a disk with snapshots and delete the source".into());
        }
        Ok(drive)
    }

    /// The guest goes on with the copy.
    fn finish_move(&mut self, call: &Call) -> Result<(), String> {
        let host = call.host();
        let vmid = call.vmid();
        let old = self.disk_to_move(call)?;
        let source = self.volumes.get(&old.volume).cloned();
        let source = source.ok_or_else(|| format!("volume '{}' does not exist", old.volume))?;
        let content = Content::Disk {
            size: source.size,
            image: source.image,
            base: None,
        };
        let storage = self.storage(call.text("storage"))?;
        let volume = self
            .allocate(&storage, host, vmid, content)
            .map_err(|why| format!("storage migration failed: {why}"))?;
        let left = DiskId(self.draw(vmid));
        self.volumes
            .entry(volume.clone())
            .and_modify(|copy| copy.disk = source.disk);
        self.volumes
            .entry(old.volume.clone())
            .and_modify(|source| source.disk = left);
        if let Some(run) = self
            .run_mut(vmid)
            .filter(|run| run.boot_volume.as_ref() == Some(&old.volume))
        {
            run.boot_volume = Some(volume.clone());
        }
        let vm = self.vm_mut(host, vmid)?;
        vm.config.insert(
            call.text("disk").to_owned(),
            property::print(volume, &old.options),
        );
        if call.flag("delete") {
            self.free(&old.volume, call.caller.cause());
        } else {
            vm.keep_as_unused(vmid, old);
        }
        if self.vm(host, vmid)?.is_template() {
            self.convert(host, vmid)?;
        }
        Ok(())
    }

    fn check_reassign(&self, call: &Call, target: u32) -> Result<Drive, String> {
        let drive = self.disk_to_move(call)?;
        let source = &self.vms[&call.vmid()];
        let other = self
            .vms
            .get(&target)
            .ok_or_else(|| format!("could not find target VM {target}"))?;
        if other.host != source.host {
            return Err(format!(
                "Both VMs need to be on the same node ({} != {})",
                source.host, other.host
            ));
        }
        other.check_lock()?;
        if source.is_template() || other.is_template() {
            return Err("Can't move disks from or to template VMs".to_owned());
        }
        if !["", "0", &other.digest()].contains(&call.text("target-digest")) {
            return Err(format!("VM {target}: {STALE}"));
        }
        if other.config.contains_key(target_key(call)) {
            return Err(format!(
                "Target disk key '{}' is already in use for VM '{target}'",
                target_key(call)
            ));
        }
        if source.is_in_snapshot(&drive.volume) {
            return Err("Can't move disk used by a snapshot to another VM".to_owned());
        }
        if source.running.is_some() && !call.text("disk").starts_with("unused") {
            return Err(
                "Cannot move disk to another VM while the source VM is running - detach first"
                    .to_owned(),
            );
        }
        Ok(drive)
    }

    /// The volume is renamed for its new owner.
    fn reassign(&mut self, call: &Call, target: u32) -> Result<(), String> {
        let host = call.host();
        let drive = self.check_reassign(call, target)?;
        let storage = self.storage(drive.storage().unwrap_or_default())?;
        let mut volume = self
            .volumes
            .get(&drive.volume)
            .cloned()
            .ok_or_else(|| format!("volume '{}' does not exist", drive.volume))?;
        let content = Content::Disk {
            size: volume.size,
            image: None,
            base: volume.base.clone(),
        };
        let id = self.allocate(&storage, host, target, content)?;
        volume.owner = target;
        self.volumes.remove(&drive.volume);
        self.volumes.insert(id.clone(), volume);
        self.vm_mut(host, call.vmid())?
            .config
            .remove(call.text("disk"));
        let key = target_key(call);
        let value = if key.starts_with("unused") {
            id
        } else {
            self.materialize(host, target, key, &property::print(id, &drive.options))?
        };
        self.vm_mut(host, target)?.set_pending(target, key, value);
        self.apply_pending(target, call.caller.cause(), |touched| touched == key);
        Ok(())
    }
}

fn target_key(call: &Call) -> &str {
    call.get("target-disk").unwrap_or(call.text("disk"))
}
