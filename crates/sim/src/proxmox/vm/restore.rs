//! Restoring a backup. While the disks are written, the config is a stub that tells nothing.

use super::Vm;

use super::config::options;
use super::devices::Drive;
use super::nic::Nic;
use crate::hardware::Cause;
use crate::proxmox::api::{Call, Error, Reply};

use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::storage::{Content, Volume};
use crate::proxmox::{Notice, Proxmox, Section, property};

const DURATION: u32 = 8;

fn stub() -> Section {
    Section::from([("memory".to_owned(), "128".to_owned())])
}

impl Proxmox {
    pub(super) fn restore_vm(&mut self, call: &Call) -> Reply {
        let host = call.host();
        let vmid = call.vmid();
        let id = call.text("archive");
        if let Some((key, _)) = options(call).find(|(key, value)| Drive::of(key, value).is_some()) {
            return Err(Error::field(key, "option conflicts with option 'archive'"));
        }
        let (storage, name) = id
            .split_once(':')
            .ok_or("Only root can pass arbitrary filesystem paths.")?;
        self.storage(storage)?;
        if !name.starts_with("backup/") {
            return Err(
                format!("unable to use volume {id} - content type needs to be 'backup'").into(),
            );
        }
        self.require_volume(call.caller, id, Some(vmid))?;
        let refusal = |why| format!("unable to restore VM {vmid} - {why}");
        if let Some(vm) = self.vms.get(&vmid)
            && (!call.flag("force") || vm.host != host)
        {
            return Err(refusal(format!("VM {vmid} already exists on node '{}'", vm.host)).into());
        }
        self.vms.entry(vmid).or_insert_with(|| Vm {
            host: host.to_owned(),
            ..Vm::default()
        });
        self.lock(host, vmid, "create").map_err(refusal)?;
        let (first, last) = (call.clone(), call.clone());
        // A failure leaves the VM as it is then, which may be empty.
        let job = Job::new(TaskKind::Restore, vmid)
            .then(0, |_| Ok(()))
            .then(1, move |proxmox| proxmox.begin_restore(&first))
            .then(DURATION, move |proxmox| proxmox.finish_restore(&last))
            .or_undo(move |proxmox| proxmox.unlock(vmid, "create"));
        self.reply_with_task(call, job)
    }

    /// The backup is of this very moment, so the disks stay as they are.
    pub fn run_restore(
        &mut self,
        vmid: u32,
        locked: bool,
        seconds: Option<u32>,
    ) -> Result<(), String> {
        let host = self.host_of_idle(vmid)?;
        let was_running = self.vms[&vmid].running.is_some();
        let config = self.vms[&vmid].config.clone();
        // The manager would start it again.
        let requested = if self.ha.manages(vmid) {
            self.ha.request(vmid, "stopped")
        } else {
            None
        };
        self.power_off(vmid, Cause::Fault);
        self.lock(&host, vmid, "create")?;
        let (here, there) = (host.clone(), host.clone());
        let begin = move |proxmox: &mut Self| {
            if !locked {
                let vm = proxmox.vm_mut(&here, vmid)?;
                vm.config = stub();
                vm.pending.clear();
            }
            proxmox.hold_config(&here, vmid)
        };
        let finish = move |proxmox: &mut Self| {
            proxmox.write_restored(&there, vmid, config.clone())?;
            if let Some(state) = &requested {
                proxmox.ha.request(vmid, state);
            } else if was_running {
                proxmox.start_as_root(vmid);
            }
            Ok(())
        };
        let job = Job::new(TaskKind::Restore, vmid)
            .then(0, begin)
            .then(DURATION, finish);
        self.spawn_stalled(
            &host,
            job.or_undo(move |proxmox| proxmox.unlock(vmid, "create")),
            seconds,
        );
        Ok(())
    }

    /// Frees the VM's own disks in the slots that the backup fills. Its others will be unused.
    fn begin_restore(&mut self, call: &Call) -> Result<(), String> {
        let host = call.host();
        let vmid = call.vmid();
        let vm = self.vm(host, vmid)?;
        vm.check_protection(format!("unable to restore VM {vmid} -"))?;
        if vm.running.is_some() {
            return Err(format!("unable to restore VM {vmid} - vm is running"));
        }
        let archive = self.archive(host, call.text("archive"))?;
        for (key, value) in &archive.config {
            let drive = Drive::of(key, value).filter(|_| archive.disks.contains_key(key));
            let storage = drive
                .as_ref()
                .and_then(|drive| call.get("storage").or(drive.storage()));
            self.require_use(call.caller, storage, key, value)
                .map_err(|error| error.to_string())?;
        }
        let mut replaced = self.volumes_of(vmid);
        replaced.retain(|id| {
            vm.drives().any(|(key, drive)| {
                drive.volume == *id && (archive.disks.contains_key(key) || drive.is_cloud_init())
            })
        });
        for id in replaced {
            self.free(&id, call.caller.cause());
        }
        let vm = self.vm_mut(host, vmid)?;
        vm.config = stub();
        vm.pending.clear();
        vm.snapshots.clear();
        self.hold_config(host, vmid)
    }

    fn finish_restore(&mut self, call: &Call) -> Result<(), String> {
        let host = call.host();
        let vmid = call.vmid();
        let archive = self.archive(host, call.text("archive"))?;
        let mut config = Section::new();
        for (key, value) in &archive.config {
            let value = match (Drive::of(key, value), Nic::of(key, value)) {
                (Some(drive), _) => self.restore_drive(call, archive.disks.get(key), drive)?,
                (_, Some(nic)) if call.flag("unique") => Some(self.with_new_mac(vmid, nic)),
                _ if key == "smbios1" && call.flag("unique") => {
                    let mut rest = property::parse(value, "");
                    rest.remove("uuid");
                    Some(property::print(
                        format!("uuid={}", self.new_uuid(vmid)),
                        &rest,
                    ))
                }
                _ => Some(value.clone()),
            };
            config.extend(value.map(|value| (key.clone(), value)));
        }
        for (key, value) in options(call) {
            config.insert(key.to_owned(), self.materialize(host, vmid, key, value)?);
        }
        self.write_restored(host, vmid, config)?;
        self.log("rescan volumes...");
        for volume in self.volumes_of(vmid) {
            let options = Section::new();
            self.vm_mut(host, vmid)?
                .keep_as_unused(vmid, Drive { volume, options });
        }
        if call.get("pool").is_some() {
            self.put_in_pool(vmid, call.get("pool"));
        }
        if self.vm(host, vmid)?.is_template() {
            self.convert(host, vmid)?;
        } else if call.flag("start") {
            self.start_as_root(vmid);
        }
        Ok(())
    }

    /// None for a disk that was left out of the backup.
    fn restore_drive(
        &mut self,
        call: &Call,
        saved: Option<&Volume>,
        mut drive: Drive,
    ) -> Result<Option<String>, String> {
        let content = match saved {
            Some(saved) => Content::Disk {
                size: saved.size,
                image: saved.image.clone(),
                base: None,
            },
            None if drive.is_cloud_init() => Content::CloudInit,
            None => return Ok((!drive.is_disk()).then(|| drive.print())),
        };
        let storage = self.storage(call.get("storage").or(drive.storage()).unwrap_or_default())?;
        drive.volume = self.allocate(&storage, call.host(), call.vmid(), content)?;
        if let Some(saved) = saved {
            let to = self.volumes[&drive.volume].disk;
            self.notices.push(Notice::DiskCopied {
                from: saved.disk,
                to,
            });
        }
        Ok(Some(drive.print()))
    }

    /// Only `vmgenid` tells a restored VM from the one that was backed up.
    pub(super) fn write_restored(
        &mut self,
        host: &str,
        vmid: u32,
        mut config: Section,
    ) -> Result<(), String> {
        if let Some(generation) = config
            .get_mut("vmgenid")
            .filter(|generation| *generation != "0")
        {
            *generation = self.new_uuid(vmid);
        }
        let vm = self.vm_mut(host, vmid)?;
        vm.config = config;
        vm.pending.clear();
        vm.held_by = None;
        Ok(())
    }
}
