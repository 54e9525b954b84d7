//! Cloning, which is far from atomic: a nameless stub, then one drive after another, then the move
//! to the target.

use std::sync::Arc;

use super::Vm;
use super::devices::Drive;
use super::nic::Nic;
use crate::hardware::Cause;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::storage::{Content, Storage};
use crate::proxmox::{Proxmox, Section, property};

const COPY: u32 = 6;

struct Copy {
    key: String,
    drive: Drive,
    storage: Arc<Storage>,
    linked: bool,
}

fn other_host(call: &Call) -> Option<&str> {
    call.get("target")
        .filter(|target| ![call.host(), "localhost"].contains(target))
}

impl Proxmox {
    pub fn clone_vm(&mut self, call: &Call) -> Reply {
        let host = call.host().to_owned();
        let newid = call.number::<u32>("newid").unwrap_or_default();
        self.require_on_vm(call, newid, &["VM.Allocate"])?;
        if let Some(name) = call.get("snapname") {
            self.vm(&host, call.vmid())?.snapshot(name)?;
            return Err("the simulator does not clone snapshots".into());
        }
        let copies = self.plan_copies(call)?;
        if self.vms.contains_key(&newid) {
            return Err(format!("unable to create VM {newid}: config file already exists").into());
        }
        let mut config = self.inherited_config(call, newid)?;
        config.retain(|key, _| !copies.iter().any(|copy| copy.key == *key));
        let here = host.clone();
        let mut job = Job::new(TaskKind::Clone, call.vmid())
            .then(1, move |proxmox| proxmox.write_stub(&here, newid));
        for copy in copies {
            let seconds = if copy.linked || copy.drive.is_cloud_init() {
                0
            } else {
                COPY
            };
            let here = host.clone();
            let there = host.clone();
            let config = config.clone();
            job = job.then_locking(Some(copy.storage.clone()), 1, move |proxmox| {
                proxmox.allocate_copy(&here, newid, &copy)
            });
            job = job.then(seconds, move |proxmox| {
                proxmox
                    .vm_mut(&there, newid)
                    .map(|vm| vm.write_draft(&config))
            });
        }
        let target = other_host(call).unwrap_or(&host).to_owned();
        let pool = call.get("pool").map(String::from);
        let job = job.then(1, move |proxmox| {
            let vm = proxmox.vm_mut(&host, newid)?;
            vm.finish_building(&config);
            vm.host.clone_from(&target);
            proxmox.put_in_pool(newid, pool.as_deref());
            Ok(())
        });
        self.reply_with_task(call, job.or_undo(move |proxmox| proxmox.abandon(newid)))
    }

    /// Removes a VM that was being built, with what its worker had allocated.
    pub(super) fn abandon(&mut self, vmid: u32) {
        let Some(mut vm) = self.vms.remove(&vmid) else {
            return;
        };
        vm.config = vm.draft.clone();
        let made = vm.volumes();
        for id in self.volumes_of(vmid).iter().filter(|id| made.contains(id)) {
            self.free(id, Cause::Fault);
        }
    }

    fn plan_copies(&self, call: &Call) -> Result<Vec<Copy>, Error> {
        let source = self.vm(call.host(), call.vmid())?;
        let target = other_host(call);
        if let Some(target) = target.filter(|target| !self.hosts.contains_key(*target)) {
            return Err(format!("no such cluster node '{target}'").into());
        }
        self.check_pool(call.get("pool"))?;
        source.check_lock()?;
        let linked = call
            .get("full")
            .map_or(source.is_template(), |full| full == "0");
        if let Some(name) = ["storage", "format"]
            .into_iter()
            .find(|name| linked && call.get(name).is_some())
        {
            return Err(format!("parameter '{name}' not allowed for linked clones").into());
        }
        let destination = call
            .get("storage")
            .map(|name| self.storage_for_images(name))
            .transpose()?;
        if let Some(storage) = destination
            .as_ref()
            .filter(|storage| target.is_some() && !storage.shared)
        {
            return Err(format!("can't clone to non-shared storage '{}'", storage.name).into());
        }
        let mut copies = Vec::new();
        for (key, value) in &source.config {
            self.require_use(call.caller, None, key, value)?;
            if matches!(property::family(key), "hostpci" | "usb") {
                self.require_device(call.caller, key, value)?;
            }
            if key == "tpmstate0" && !linked && source.running.is_some() {
                return Err("cannot clone TPM state while VM is running".into());
            }
            let Some(drive) = Drive::of(key, value) else {
                continue;
            };
            let Some(own) = drive.storage().map(|name| self.storage(name)).transpose()? else {
                continue;
            };
            if let Some(target) = target
                && !own.shared
            {
                return Err(
                    format!("can't clone VM to node '{target}' (VM uses local storage)").into(),
                );
            }
            if linked && drive.is_disk() && !source.is_template() {
                return Err(format!(
                    "Linked clone feature is not supported for '{}' ({key})",
                    drive.volume
                )
                .into());
            }
            if drive.is_disk() || drive.is_cloud_init() {
                let storage = destination.clone().unwrap_or(own);
                self.require_use(call.caller, Some(&storage.name), "", "")?;
                copies.push(Copy {
                    key: key.clone(),
                    drive,
                    storage,
                    linked: linked && key != "tpmstate0",
                });
            }
        }
        Ok(copies)
    }

    /// Tags and protection carry over; MACs and UUIDs are new.
    fn inherited_config(&mut self, call: &Call, newid: u32) -> Result<Section, String> {
        let source = self.vm(call.host(), call.vmid())?;
        let mut config = source.config.clone();
        let mut smbios = property::parse(config.get("smbios1").map_or("", String::as_str), "");
        let copy_of = format!(
            "Copy-of-VM-{}",
            config
                .get("name")
                .cloned()
                .unwrap_or(call.vmid().to_string())
        );
        config.retain(|key, _| !matches!(property::family(key), "template" | "unused" | "parent"));
        for (key, value) in &mut config {
            if let Some(nic) = Nic::of(key, value) {
                *value = self.with_new_mac(newid, nic);
            } else if key == "vmgenid" {
                *value = self.new_uuid(newid);
            }
        }
        smbios.remove("uuid");
        config.insert(
            "smbios1".to_owned(),
            property::print(format!("uuid={}", self.new_uuid(newid)), &smbios),
        );
        config.insert(
            "name".to_owned(),
            call.get("name").map_or(copy_of, str::to_owned),
        );
        let description = call
            .get("description")
            .map(str::trim_end)
            .filter(|text| !text.is_empty());
        config.extend(description.map(|text| ("description".to_owned(), text.to_owned())));
        Ok(config)
    }

    fn write_stub(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        if self.vms.contains_key(&vmid) {
            return Err(format!(
                "unable to create VM {vmid}: config file already exists"
            ));
        }
        // The stub's comment line reads back as a description.
        let config = [
            ("lock", "clone"),
            ("description", " qmclone temporary file"),
        ];
        let config = config
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect();
        self.vms.insert(
            vmid,
            Vm {
                host: host.to_owned(),
                config,
                ..Vm::default()
            },
        );
        Ok(())
    }

    fn allocate_copy(&mut self, host: &str, vmid: u32, copy: &Copy) -> Result<(), String> {
        self.vm(host, vmid)?;
        let id = &copy.drive.volume;
        let source = self
            .volumes
            .get(id)
            .ok_or_else(|| format!("volume {id} does not exist"))?;
        let is_garbled = source.is_garbled;
        let content = if copy.drive.is_cloud_init() {
            Content::CloudInit
        } else {
            Content::Disk {
                size: source.size,
                image: source.image.clone(),
                base: copy.linked.then(|| id.clone()),
            }
        };
        let mut drive = Drive {
            volume: self.allocate(&copy.storage, host, vmid, content)?,
            ..copy.drive.clone()
        };
        self.volumes
            .entry(drive.volume.clone())
            .and_modify(|volume| volume.is_garbled = is_garbled);
        drive.options.insert(
            "size".to_owned(),
            property::print_size(self.volumes[&drive.volume].size),
        );
        self.vm_mut(host, vmid)?
            .draft
            .insert(copy.key.clone(), drive.print());
        Ok(())
    }
}

impl Vm {
    /// Writes `config` and the drives so far, and keeps the lock.
    fn write_draft(&mut self, config: &Section) {
        self.config.retain(|key, _| key == "lock");
        self.config
            .extend(config.clone().into_iter().chain(self.draft.clone()));
    }

    pub(super) fn finish_building(&mut self, config: &Section) {
        self.config = config.clone();
        self.config.append(&mut self.draft);
    }
}
