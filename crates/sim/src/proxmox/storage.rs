//! Storages and their volumes. A volume belongs to the vmid in its name, whoever has it attached.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::access::Caller;
use super::api::{Call, Error, Reply, Rows, merged};
use super::faults::Condition;
use super::{Notice, Proxmox, property};
use crate::hardware::{Cause, DiskId, Image, ToGuest};

pub const SHARED_STORAGE: &str = "ceph";
const CLOUD_INIT_SIZE: u64 = 4 << 20;

pub struct Storage {
    pub name: String,
    pub plugin: &'static str,
    pub content: &'static str,
    pub shared: bool,
    pub capacity: u64,
}

#[derive(Clone)]
pub struct Volume {
    pub owner: u32,
    pub size: u64,
    /// None on shared storage.
    pub host: Option<String>,
    pub disk: DiskId,
    pub image: Option<Image>,
    /// The template's volume that a linked clone rests on.
    pub base: Option<String>,
    /// It was imported as raw from a file of another format, so nothing boots from it.
    pub is_garbled: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VolumeState {
    pub owner: u32,
    pub bytes: u64,
    /// None on shared storage.
    pub host: Option<String>,
    /// It was imported as raw from a file of another format, so nothing boots from it.
    pub is_garbled: bool,
}

/// What a new volume holds.
#[derive(Clone)]
pub enum Content {
    CloudInit,
    Disk {
        size: u64,
        image: Option<Image>,
        base: Option<String>,
    },
}

impl Storage {
    /// What every simulator starts with.
    pub fn first() -> [Self; 3] {
        let local = |name: &str, plugin, content, capacity| Self {
            name: name.into(),
            plugin,
            content,
            shared: false,
            capacity,
        };
        [
            Self::rbd(SHARED_STORAGE),
            local("local", "dir", "backup,import,iso,vztmpl", 96 << 30),
            local("local-lvm", "lvmthin", "images,rootdir", 2 << 40),
        ]
    }

    pub fn rbd(name: &str) -> Self {
        Self {
            name: name.into(),
            plugin: "rbd",
            content: "images,rootdir",
            shared: true,
            capacity: 64 << 40,
        }
    }

    pub fn holds(&self, content: &str) -> bool {
        property::list(self.content).any(|held| held == content)
    }
}

/// The vmid in the name of a disk or a backup. Other files have no owner.
pub fn owner_in(name: &str) -> Option<u32> {
    if ["iso/", "import/", "vztmpl/", "snippets/"]
        .iter()
        .any(|folder| name.starts_with(folder))
    {
        return None;
    }
    let name = name.rsplit('/').next()?;
    let rest = ["vm-", "base-", "vzdump-qemu-"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))?;
    rest.split_once('-')?.0.parse().ok()
}

impl Volume {
    pub fn is_visible_from(&self, host: &str) -> bool {
        self.host.as_deref().is_none_or(|own| own == host)
    }
}

impl Proxmox {
    pub(super) fn storage(&self, name: &str) -> Result<Arc<Storage>, String> {
        let storage = self.storages.iter().find(|storage| storage.name == name);
        storage
            .cloned()
            .ok_or_else(|| format!("storage '{name}' does not exist"))
    }

    pub(super) fn storage_for_images(&self, name: &str) -> Result<Arc<Storage>, Error> {
        let storage = self.storage(name)?;
        if !storage.holds("images") {
            return Err(Error::field(
                "storage",
                format!("storage '{name}' does not support vm images"),
            ));
        }
        Ok(storage)
    }

    pub(super) fn check_active(&self, storage: &Storage, host: &str) -> Result<(), String> {
        let name = &storage.name;
        let inactive = Condition::StorageInactive {
            host: host.to_owned(),
            storage: name.clone(),
        };
        if self.condition(&inactive).is_none() {
            return Ok(());
        }
        Err(match storage.plugin {
            "lvmthin" => "no such logical volume pve/data".to_owned(),
            "rbd" => "rbd error: rbd: couldn't connect to the cluster!".to_owned(),
            _ => format!(
                "unable to activate storage '{name}' - directory '/var/lib/vz' does not exist or is unreachable"
            ),
        })
    }

    /// The right to attach or read a volume or file. `vmid` is the VM that it is for.
    pub(super) fn require_volume(
        &self,
        caller: Caller,
        id: &str,
        vmid: Option<u32>,
    ) -> Result<(), Error> {
        let (storage, name) = id.split_once(':').unwrap_or_default();
        let path = format!("/storage/{storage}");
        if self.may(caller, &path, "Datastore.Allocate") {
            return Ok(());
        }
        match owner_in(name) {
            None => self.require_any(
                caller,
                &path,
                &["Datastore.AllocateSpace", "Datastore.Audit"],
            ),
            owner if owner == vmid => Ok(()),
            Some(owner) if name.starts_with("backup/") => {
                self.require(caller, &path, "Datastore.AllocateSpace")?;
                self.require(caller, &format!("/vms/{owner}"), "VM.Backup")
            }
            Some(owner) => {
                self.require(caller, &path, "Datastore.Audit")?;
                self.require(caller, &format!("/vms/{owner}"), "VM.Config.Disk")
            }
        }
    }

    pub fn volume_states(&self) -> BTreeMap<String, VolumeState> {
        let state = |volume: &Volume| VolumeState {
            owner: volume.owner,
            bytes: volume.size,
            host: volume.host.clone(),
            is_garbled: volume.is_garbled,
        };
        self.volumes
            .iter()
            .map(|(id, volume)| (id.clone(), state(volume)))
            .collect()
    }

    pub(super) fn allocate(
        &mut self,
        storage: &Storage,
        host: &str,
        owner: u32,
        content: Content,
    ) -> Result<String, String> {
        self.check_active(storage, host)?;
        let prefix = format!("{}:", storage.name);
        let taken = |name: &str| {
            self.volumes
                .keys()
                .any(|id| id.starts_with(&prefix) && id.ends_with(name))
        };
        let (name, size, image, base) = match content {
            Content::CloudInit if taken(&format!("vm-{owner}-cloudinit")) => {
                return Err(format!(
                    "create 'vm-{owner}-cloudinit' error: (17) File exists"
                ));
            }
            Content::CloudInit => (format!("vm-{owner}-cloudinit"), CLOUD_INIT_SIZE, None, None),
            Content::Disk { size, image, base } => {
                let number = (0..u32::MAX)
                    .find(|number| !taken(&format!("-{owner}-disk-{number}")))
                    .unwrap_or_default();
                // Only RBD names the base in a linked clone's id.
                let parent = match base.as_deref().and_then(|base| base.strip_prefix(&prefix)) {
                    Some(parent) if storage.shared => format!("{parent}/"),
                    _ => String::new(),
                };
                (
                    format!("{parent}vm-{owner}-disk-{number}"),
                    size,
                    image,
                    base,
                )
            }
        };
        let disk = DiskId(self.draw(owner));
        let host = (!storage.shared).then(|| host.to_owned());
        self.volumes.insert(
            format!("{prefix}{name}"),
            Volume {
                owner,
                size,
                host,
                disk,
                image,
                base,
                is_garbled: false,
            },
        );
        Ok(format!("{prefix}{name}"))
    }

    /// Checks no VM's config: a borrower of the volume just loses it.
    pub(super) fn free(&mut self, id: &str, cause: Cause) {
        if let Some(Volume { disk, .. }) = self.volumes.remove(id) {
            self.notices
                .push(Notice::Guest(ToGuest::DiskErased { disk, cause }));
        }
    }

    pub(super) fn volumes_of(&self, owner: u32) -> Vec<String> {
        self.volumes
            .iter()
            .filter(|(_, volume)| volume.owner == owner)
            .map(|(id, _)| id.clone())
            .collect()
    }

    pub(super) fn space_used(&self, storage: &Storage, host: &str) -> u64 {
        self.volumes_on(storage, host)
            .fold(0, |sum, (_, volume)| volume.size.saturating_add(sum))
    }

    pub(super) fn list_storages(&self, call: &Call) -> Rows {
        let wanted = self.storages.iter().filter(|storage| {
            self.may_any(
                call.caller,
                &format!("/storage/{}", storage.name),
                &["Datastore.Audit", "Datastore.AllocateSpace"],
            ) && call.get("storage").is_none_or(|name| name == storage.name)
                && call
                    .get("content")
                    .is_none_or(|kinds| property::list(kinds).any(|kind| storage.holds(kind)))
                && call
                    .get("target")
                    .is_none_or(|target| storage.shared || target == call.host())
        });
        Ok(wanted
            .map(|storage| {
                merged(
                    json!({"storage": storage.name}),
                    self.storage_row(storage, call),
                )
            })
            .collect())
    }

    pub(super) fn read_storage_status(&self, call: &Call) -> Reply {
        let storage = &self.storage(call.text("storage"))?;
        Ok(self.storage_row(storage, call))
    }

    pub(super) fn list_volumes(&self, call: &Call) -> Rows {
        let storage = &self.storage(call.text("storage"))?;
        self.check_active(storage, call.host())?;
        let row = |(id, volume): (&String, &Volume)| json!({"volid": id, "vmid": volume.owner, "size": volume.size, "format": "raw", "content": "images"});
        let rows = self
            .volumes_on(storage, call.host())
            .map(row)
            .chain(self.file_rows(call))
            .chain(self.backup_rows(call));
        let is_wanted = |row: &Value| {
            call.get("content")
                .is_none_or(|content| row["content"] == content)
                && call
                    .number("vmid")
                    .is_none_or(|vmid: u32| row["vmid"] == vmid)
                && self
                    .require_volume(call.caller, row["volid"].as_str().unwrap_or_default(), None)
                    .is_ok()
        };
        Ok(rows.filter(is_wanted).collect())
    }

    fn volumes_on(
        &self,
        storage: &Storage,
        host: &str,
    ) -> impl Iterator<Item = (&String, &Volume)> {
        let here = move |id: &str| id.split(':').next() == Some(&storage.name);
        self.volumes
            .iter()
            .filter(move |(id, volume)| here(id) && volume.is_visible_from(host))
    }

    fn storage_row(&self, storage: &Storage, call: &Call) -> Value {
        let is_active = self.check_active(storage, call.host()).is_ok();
        let (total, used) = if is_active {
            (storage.capacity, self.space_used(storage, call.host()))
        } else {
            (0, 0)
        };
        json!({
            "type": storage.plugin, "content": storage.content, "shared": u8::from(storage.shared),
            "active": u8::from(is_active), "enabled": 1, "total": total, "used": used, "avail": total.saturating_sub(used),
        })
    }
}
