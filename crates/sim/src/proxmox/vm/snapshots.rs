//! Snapshots. A rollback brings back the disks and the config, but for its description.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use super::Vm;
use super::devices::Drive;

use crate::proxmox::api::{Call, Reply, Rows};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::storage::Volume;
use crate::proxmox::{Notice, Proxmox, Section, property};
use kedge_base::Time;

const DURATION: u32 = 2;

#[derive(Clone)]
pub struct Snapshot {
    /// With a description of its own, and its parent.
    config: Section,
    time: Time,
    /// The VM ran, and its memory was saved too.
    has_state: bool,
    /// By volume id.
    disks: BTreeMap<String, Volume>,
}

impl Snapshot {
    pub fn shown_config(&self) -> Section {
        let mut config = self.config.clone();
        config.insert("snaptime".to_owned(), self.time.timestamp().to_string());
        config
    }
}

/// A snapshot neither saves nor restores these.
fn stays(key: &str) -> bool {
    matches!(property::family(key), "description" | "lock" | "unused")
}

impl Vm {
    pub(super) fn snapshot(&self, name: &str) -> Result<Arc<Snapshot>, String> {
        let snapshot = self.snapshots.get(name).cloned();
        snapshot.ok_or_else(|| format!("snapshot '{name}' does not exist"))
    }

    pub(super) fn is_in_snapshot(&self, volume: &str) -> bool {
        self.snapshots
            .values()
            .any(|snapshot| snapshot.disks.contains_key(volume))
    }
}

impl Proxmox {
    pub fn list_snapshots(&self, call: &Call) -> Rows {
        let vm = self.vm(call.host(), call.vmid())?;
        let mut rows = vec![json!({
            "name": "current", "description": "You are here!", "parent": vm.config.get("parent"),
            "digest": vm.digest(), "running": u8::from(vm.running.is_some()),
        })];
        rows.extend(vm.snapshots.iter().map(|(name, snapshot)| {
            json!({
                "name": name, "description": snapshot.config.get("description").map_or("", String::as_str),
                "parent": snapshot.config.get("parent"), "snaptime": snapshot.time.timestamp(),
                "vmstate": u8::from(snapshot.has_state),
            })
        }));
        Ok(rows)
    }

    pub fn take_snapshot(&mut self, call: &Call) -> Reply {
        let name = call.text("snapname");
        if name == "current" || name.eq_ignore_ascii_case("pending") {
            return Err(format!(
                "unable to use snapshot name '{}' (reserved name)",
                name.to_lowercase()
            )
            .into());
        }
        self.vm(call.host(), call.vmid())?;
        let job = Job::snapshot(
            call.host(),
            call.vmid(),
            name,
            call.get("description"),
            call.flag("vmstate"),
        );
        self.reply_with_task(call, job)
    }

    pub fn run_snapshot(&mut self, vmid: u32, seconds: Option<u32>) -> Result<(), String> {
        let host = self.host_of_idle(vmid)?;
        let name = format!("auto{}", self.tasks.len());
        self.spawn_stalled(
            &host,
            Job::snapshot(&host, vmid, &name, None, false),
            seconds,
        );
        Ok(())
    }

    /// A running VM just loses its power.
    pub fn roll_back_vm(&mut self, call: &Call) -> Reply {
        let vmid = call.vmid();
        let (first, last) = (call.clone(), call.clone());
        let job = Job::new(TaskKind::Rollback, vmid)
            .then(0, move |proxmox| {
                proxmox
                    .vm(first.host(), vmid)?
                    .snapshot(first.text("snapname"))?;
                proxmox.lock(first.host(), vmid, "rollback")?;
                proxmox.power_off(vmid, first.caller.cause());
                Ok(())
            })
            .then(DURATION, move |proxmox| proxmox.finish_rollback(&last));
        self.reply_with_task(call, job)
    }

    pub fn remove_snapshot(&mut self, call: &Call) -> Reply {
        let vmid = call.vmid();
        let (first, last) = (call.clone(), call.clone());
        let job = Job::new(TaskKind::DeleteSnapshot, vmid)
            .then(0, move |proxmox| {
                proxmox
                    .vm(first.host(), vmid)?
                    .snapshot(first.text("snapname"))?;
                proxmox.lock(first.host(), vmid, "snapshot-delete")
            })
            .then(DURATION, move |proxmox| {
                let name = last.text("snapname");
                let vm = proxmox.vm_mut(last.host(), vmid)?;
                let parent = vm.snapshot(name)?.config.get("parent").cloned();
                vm.snapshots.remove(name);
                let others = vm
                    .snapshots
                    .values_mut()
                    .map(|other| &mut Arc::make_mut(other).config);
                for config in others.chain([&mut vm.config]) {
                    if config.get("parent").is_some_and(|old| old == name) {
                        config.remove("parent");
                        config.extend(parent.clone().map(|parent| ("parent".to_owned(), parent)));
                    }
                }
                proxmox.unlock(vmid, "snapshot-delete");
                Ok(())
            });
        self.reply_with_task(call, job)
    }

    fn finish_rollback(&mut self, call: &Call) -> Result<(), String> {
        let host = call.host();
        let vmid = call.vmid();
        let name = call.text("snapname");
        let vm = self.vm(host, vmid)?;
        let snapshot = vm.snapshot(name)?;
        let attached: Vec<Drive> = vm.drives().map(|(_, drive)| drive).collect();
        let mut config = snapshot.config.clone();
        config.retain(|key, _| !stays(key));
        config.extend(
            vm.config
                .clone()
                .into_iter()
                .filter(|(key, value)| stays(key) && !snapshot.disks.contains_key(value)),
        );
        config.remove("lock");
        config.insert("parent".to_owned(), name.to_owned());
        for (id, saved) in &snapshot.disks {
            let volume = self
                .volumes
                .get_mut(id)
                .ok_or_else(|| format!("volume '{id}' does not exist"))?;
            volume.size = saved.size;
            volume.image.clone_from(&saved.image);
            self.notices.push(Notice::DiskCopied {
                from: saved.disk,
                to: volume.disk,
            });
        }
        self.write_restored(host, vmid, config)?;
        for drive in attached {
            self.vm_mut(host, vmid)?.keep_as_unused(vmid, drive);
        }
        if snapshot.has_state || call.flag("start") {
            self.start_as_root(vmid);
        }
        Ok(())
    }
}

impl Job {
    fn snapshot(
        host: &str,
        vmid: u32,
        name: &str,
        description: Option<&str>,
        with_state: bool,
    ) -> Self {
        let place = (host.to_owned(), name.to_owned());
        let (host, name) = place.clone();
        let description = description.map(|text| ("description".to_owned(), text.to_owned()));
        Self::new(TaskKind::Snapshot, vmid)
            .then(0, move |proxmox| {
                let (host, name) = &place;
                let vm = proxmox.vm(host, vmid)?;
                if vm.is_template() {
                    return Err("you can't take a snapshot if it's a template".to_owned());
                }
                if vm.snapshots.contains_key(name) {
                    return Err(format!("snapshot name '{name}' already used"));
                }
                proxmox.lock(host, vmid, "snapshot")
            })
            .then(DURATION, move |proxmox| {
                let vm = proxmox.vm(&host, vmid)?;
                let mut config = vm.config.clone();
                config.retain(|key, _| !stays(key));
                config.extend(description.clone());
                let has_state = with_state && vm.running.is_some();
                let volumes: Vec<_> = vm
                    .drives()
                    .filter(|(_, drive)| drive.is_disk())
                    .map(|(_, drive)| drive.volume)
                    .collect();
                let disks = volumes
                    .into_iter()
                    .filter_map(|id| Some((id.clone(), proxmox.copy_volume(&id)?)))
                    .collect();
                let snapshot = Snapshot {
                    config,
                    time: proxmox.now,
                    has_state,
                    disks,
                };
                let vm = proxmox.vm_mut(&host, vmid)?;
                vm.snapshots.insert(name.clone(), Arc::new(snapshot));
                vm.config.insert("parent".to_owned(), name.clone());
                proxmox.unlock(vmid, "snapshot");
                Ok(())
            })
            .or_undo(move |proxmox| proxmox.unlock(vmid, "snapshot"))
    }
}
