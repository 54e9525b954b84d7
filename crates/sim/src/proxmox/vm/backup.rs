//! vzdump, which backs up one VM after another to a host's own storage.

use std::collections::BTreeMap;
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::{Value, json};

use super::Vm;
use super::pause::PRELAUNCH;
use crate::hardware::{Cause, DiskId};
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::downloads::path_of;
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::storage::Volume;
use crate::proxmox::{Notice, Proxmox, Section, property};
use kedge_base::Time;

const STORAGE: &str = "local";
const DURATION: u32 = 14;
const ESCAPED: &AsciiSet = &CONTROLS.add(b':').add(b'%');

pub struct Archive {
    pub vmid: u32,
    pub time: Time,
    pub config: Section,
    /// By the drive's key.
    pub disks: BTreeMap<String, Volume>,
}

impl Vm {
    /// The keys and volumes of the disks that a backup takes.
    fn disks_to_back_up(&self) -> Vec<(String, String)> {
        let is_off = |flag: &String| property::boolean(flag) == Some(false);
        self.drives()
            .filter(|(_, drive)| {
                drive.is_disk() && !drive.options.get("backup").is_some_and(is_off)
            })
            .map(|(key, drive)| (key.to_owned(), drive.volume))
            .collect()
    }
}

impl Proxmox {
    /// VMs on other hosts are skipped. The right to each is checked only in the task.
    pub fn back_up_vms(&mut self, call: &Call) -> Reply {
        let listed = |key| -> Vec<u32> {
            property::list(call.text(key))
                .filter_map(|vmid| vmid.parse().ok())
                .collect()
        };
        let is_all = call.flag("all") || call.get("exclude").is_some();
        let mut vmids = match (call.get("vmid"), call.get("pool")) {
            (Some(_), _) if is_all => {
                return Err(Error::field("all", "option conflicts with option 'vmid'"));
            }
            (Some(_), _) => listed("vmid"),
            (None, Some(pool)) => self
                .pools
                .get(pool)
                .into_iter()
                .flatten()
                .copied()
                .collect(),
            (None, None) if is_all => self.vmids_on(call.host()),
            (None, None) => return Err(Error::field("vmid", "property is missing")),
        };
        vmids.retain(|vmid| {
            !listed("exclude").contains(vmid)
                && self.vms.get(vmid).is_none_or(|vm| vm.host == call.host())
        });
        if vmids.is_empty() && !is_all {
            return Ok(json!("OK"));
        }
        let storage = call.get("storage").unwrap_or(STORAGE).to_owned();
        self.require(
            call.caller,
            &format!("/storage/{storage}"),
            "Datastore.AllocateSpace",
        )?;
        let (caller, checked) = (call.caller, vmids.clone());
        let job = Job::backup(call.host(), vmids, move |proxmox| {
            let storage = proxmox.storage(&storage)?;
            if !storage.holds("backup") {
                return Err(format!(
                    "can't use storage '{}' for backups - wrong content type",
                    storage.name
                ));
            }
            for vmid in &checked {
                proxmox
                    .require(caller, &format!("/vms/{vmid}"), "VM.Backup")
                    .map_err(|error| error.to_string())?;
            }
            Ok(())
        });
        self.reply_with_task(call, job)
    }

    pub fn run_backup(&mut self, vmid: u32, seconds: Option<u32>) -> Result<(), String> {
        let host = self.host_of_idle(vmid)?;
        self.spawn_stalled(&host, Job::backup(&host, vec![vmid], |_| Ok(())), seconds);
        Ok(())
    }

    /// As the text of a config file, in which the description is comments.
    pub fn read_backed_up_config(&self, call: &Call) -> Reply {
        let id = call.text("volume");
        self.require_volume(call.caller, id, None)?;
        let mut config = self.archive(call.host(), id)?.config.clone();
        let mut text = String::new();
        for line in config.remove("description").unwrap_or_default().lines() {
            text += &format!("#{}\n", utf8_percent_encode(line, ESCAPED));
        }
        for (key, value) in config {
            text += &format!("{key}: {value}\n");
        }
        Ok(json!(text))
    }

    pub(super) fn archive(&self, host: &str, id: &str) -> Result<Arc<Archive>, String> {
        let archive = self.backups.get(&(host.to_owned(), id.to_owned()));
        archive
            .cloned()
            .ok_or_else(|| format!("can't find file '{}'", path_of(id)))
    }

    pub fn backup_rows(&self, call: &Call) -> impl Iterator<Item = Value> {
        let here = self
            .backups
            .iter()
            .filter(|((host, _), _)| host == call.host() && call.text("storage") == STORAGE);
        here.map(|((_, id), archive)| {
            let size: u64 = archive.disks.values().map(|disk| disk.size / 8).sum();
            json!({
                "volid": id, "content": "backup", "subtype": "qemu", "format": "vma", "vmid": archive.vmid,
                "size": size + 292, "ctime": archive.time.timestamp(),
            })
        })
    }

    /// A copy of what a volume holds now, under a disk id of its own.
    pub(super) fn copy_volume(&mut self, id: &str) -> Option<Volume> {
        let mut copy = self.volumes.get(id)?.clone();
        let from = std::mem::replace(&mut copy.disk, DiskId(self.draw(copy.owner)));
        self.notices.push(Notice::DiskCopied {
            from,
            to: copy.disk,
        });
        Some(copy)
    }

    /// QEMU reads the disks, so one is started for a VM that is off.
    fn begin_backup(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        self.log(format!("INFO: Starting Backup of VM {vmid} (qemu)"));
        self.check_config_free(vmid)?;
        self.lock(host, vmid, "backup")?;
        self.vm_mut(host, vmid)?.backed_up_by = self.current_task;
        let vm = self.vm(host, vmid)?;
        if vm.disks_to_back_up().is_empty() {
            self.log("INFO: backup contains no disks");
        } else if vm.running.is_none() {
            self.log("INFO: starting kvm to execute backup task");
            self.start_qemu(host, vmid)?;
        }
        Ok(())
    }

    fn write_archive(&mut self, host: &str, vmid: u32) {
        let vm = &self.vms[&vmid];
        let mut config = vm.config.clone();
        config.retain(|key, _| !matches!(property::family(key), "lock" | "parent" | "unused"));
        let disks = vm
            .disks_to_back_up()
            .into_iter()
            .filter_map(|(key, id)| Some((key, self.copy_volume(&id)?)))
            .collect();
        let time = self.now;
        let id = format!(
            "{STORAGE}:backup/vzdump-qemu-{vmid}-{}.vma",
            time.format("%Y_%m_%d-%H_%M_%S")
        );
        self.backups.insert(
            (host.to_owned(), id),
            Arc::new(Archive {
                vmid,
                time,
                config,
                disks,
            }),
        );
        self.log(format!("INFO: Finished Backup of VM {vmid}"));
    }

    fn is_backing_up(&self, vmid: u32) -> bool {
        self.vms
            .get(&vmid)
            .is_some_and(|vm| vm.backed_up_by.is_some() && vm.backed_up_by == self.current_task)
    }

    /// A VM that someone has started meanwhile runs on.
    fn end_backup(&mut self, vmid: u32) {
        if !self.is_backing_up(vmid) {
            return;
        }
        if self.vms[&vmid].qmp_status() == PRELAUNCH {
            self.power_off(vmid, Cause::Fault);
        }
        self.unlock(vmid, "backup");
        self.vms.entry(vmid).and_modify(|vm| vm.backed_up_by = None);
    }

    fn sum_up_backups(&mut self) -> Result<(), String> {
        let log = self
            .current_task
            .iter()
            .flat_map(|task| &self.tasks[task.0].log);
        if log.into_iter().any(|line| line.starts_with("ERROR: ")) {
            self.log("INFO: Backup job finished with errors");
            return Err("job errors".to_owned());
        }
        self.log("INFO: Backup job finished successfully");
        Ok(())
    }
}

impl Job {
    /// A job of several VMs has no id, so no search by vmid finds it.
    fn backup(
        host: &str,
        vmids: Vec<u32>,
        check: impl Fn(&mut Proxmox) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        let only = if vmids.len() == 1 { vmids[0] } else { 0 };
        let mut job = Self::new(TaskKind::Backup, only).then(0, check);
        for (index, vmid) in vmids.iter().copied().enumerate() {
            let is_last = index + 1 == vmids.len();
            let (here, there) = (host.to_owned(), host.to_owned());
            job = job.then(0, move |proxmox| {
                if let Err(why) = proxmox.begin_backup(&here, vmid) {
                    proxmox.log(format!("ERROR: Backup of VM {vmid} failed - {why}"));
                    proxmox.end_backup(vmid);
                }
                Ok(())
            });
            job = job.then(DURATION, move |proxmox| {
                if proxmox.is_backing_up(vmid) {
                    proxmox.write_archive(&there, vmid);
                    proxmox.end_backup(vmid);
                }
                if is_last {
                    proxmox.sum_up_backups()
                } else {
                    Ok(())
                }
            });
        }
        job.or_undo(move |proxmox| {
            for vmid in &vmids {
                proxmox.end_backup(*vmid);
            }
        })
    }
}
