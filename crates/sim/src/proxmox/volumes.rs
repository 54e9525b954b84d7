//! The API of single volumes and files, which asks no VM's config.

use serde_json::json;

use super::api::{Call, Error, Reply};
use super::downloads::path_of;
use super::job::{Job, TaskKind};
use super::storage::{Storage, Volume, owner_in};
use super::{Proxmox, property};
use crate::hardware::DiskId;

impl Proxmox {
    /// The owner need not exist, and its id still counts as free.
    pub(super) fn add_volume(&mut self, call: &Call) -> Reply {
        let storage = self.storage(call.text("storage"))?;
        let owner = call.vmid();
        let name = call.text("filename");
        self.check_active(&storage, call.host())?;
        if !storage.holds("images") {
            return Err(format!("storage '{}' does not support vm images", storage.name).into());
        }
        let extension = ["raw", "qcow2", "vmdk"]
            .into_iter()
            .find(|format| name.ends_with(&format!(".{format}")));
        if let (Some(given), Some(named)) = (call.get("format"), extension)
            && given != named
        {
            return Err(Error::field(
                "format",
                format!("different storage formats ({given} != {named})"),
            ));
        }
        if let Some(format) = extension
            .or(call.get("format"))
            .filter(|format| *format != "raw" && storage.plugin == "lvmthin")
        {
            return Err(format!("unsupported format '{format}'").into());
        }
        if !name.starts_with(&format!("vm-{owner}-")) || name.contains('/') {
            return Err(format!("illegal name '{name}' - should be 'vm-{owner}-*'").into());
        }
        let id = format!("{}:{name}", storage.name);
        if self.volumes.contains_key(&id) {
            return Err(format!("create '{name}' error: (17) File exists").into());
        }
        let size = call.text("size");
        let unit = if size.ends_with(['M', 'G']) { "" } else { "K" };
        let volume = Volume {
            owner,
            size: property::parse_size(&format!("{size}{unit}")).unwrap_or_default(),
            host: (!storage.shared).then(|| call.host().to_owned()),
            disk: DiskId(self.draw(owner)),
            image: None,
            base: None,
            is_garbled: false,
        };
        self.volumes.insert(id.clone(), volume);
        Ok(json!(id))
    }

    pub(super) fn read_volume(&self, call: &Call) -> Reply {
        let id = self.volume_id(call)?;
        self.require_volume(call.caller, &id, None)?;
        let volume = self
            .volumes
            .get(&id)
            .filter(|volume| volume.is_visible_from(call.host()));
        let (size, path) = match (volume, self.file(call.host(), &id)) {
            (Some(volume), _) => (volume.size, format!("/dev/{}", id.replace(':', "/"))),
            (_, Some(file)) => (file.size, path_of(&id)),
            _ => return Err(format!("volume_size_info on '{id}' failed - no format").into()),
        };
        Ok(json!({"size": size, "used": size, "path": path, "format": "raw"}))
    }

    /// Deleting a file that is not there succeeds.
    pub(super) fn remove_volume(&mut self, call: &Call) -> Reply {
        let id = self.volume_id(call)?;
        let (storage, name) = id.split_once(':').unwrap_or_default();
        let owner = owner_in(name);
        let path = format!("/storage/{storage}");
        match owner.filter(|_| name.starts_with("backup/")) {
            Some(owner) => {
                self.require(call.caller, &path, "Datastore.AllocateSpace")?;
                self.require(call.caller, &format!("/vms/{owner}"), "VM.Backup")?;
            }
            None => self.require(call.caller, &path, "Datastore.Allocate")?,
        }
        let task_id = owner.map_or(storage.to_owned(), |owner| format!("{owner}@{storage}"));
        let place = (call.host().to_owned(), id);
        self.judge_volume_loss(call, &place.1);
        let waits = call.get("delay").is_some();
        let cause = call.caller.cause();
        let job = Job::new(TaskKind::DeleteVolume, 0).with_id(task_id).then(
            u32::from(!waits),
            move |proxmox| {
                let (host, id) = &place;
                if proxmox
                    .volumes
                    .values()
                    .any(|volume| volume.host.is_none() && volume.base.as_ref() == Some(id))
                {
                    return Err(format!(
                        "base volume '{id}' is still in use by linked clones"
                    ));
                }
                if proxmox
                    .volumes
                    .get(id)
                    .is_some_and(|volume| volume.is_visible_from(host))
                {
                    proxmox.free(id, cause);
                }
                proxmox.files.remove(&place);
                proxmox.backups.remove(&place);
                proxmox.log(format!("Removed volume '{id}'"));
                Ok(())
            },
        );
        if waits {
            return Ok(self.reply_with_outcome(call, job)?);
        }
        self.reply_with_task(call, job)
    }

    /// The path may give it with or without its storage.
    fn volume_id(&self, call: &Call) -> Result<String, Error> {
        let storage = call.text("storage");
        let given = call.text("volume");
        let (named, name) = given.split_once(':').unwrap_or((storage, given));
        if named != storage {
            return Err(Error::field(
                "volume",
                format!("storage ID mismatch ({named} != {storage})"),
            ));
        }
        self.check_volume_name(&*self.storage(storage)?, name)?;
        Ok(format!("{storage}:{name}"))
    }

    pub(super) fn check_volume_name(&self, storage: &Storage, name: &str) -> Result<(), String> {
        let is_file = ["iso/", "import/", "vztmpl/", "snippets/", "backup/"]
            .iter()
            .any(|folder| name.starts_with(folder));
        match storage.plugin {
            "dir" if is_file => Ok(()),
            "dir" => Err(format!("unable to parse directory volume name '{name}'")),
            _ if !is_file && owner_in(name).is_some() => Ok(()),
            "rbd" => Err(format!("unable to parse rbd volume name '{name}'")),
            _ => Err(format!("unable to parse lvm volume name '{name}'")),
        }
    }
}
