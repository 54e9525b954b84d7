//! Drives, and how a value changes on its way into the config.

use std::collections::BTreeSet;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::nic::Nic;

use crate::proxmox::downloads::path_of;
use crate::proxmox::storage::{Content, Storage};
use crate::proxmox::{Proxmox, Section, property, uuid};

#[derive(Clone)]
pub struct Drive {
    pub volume: String,
    pub options: Section,
}

impl Drive {
    /// None if `key` names no drive.
    pub fn of(key: &str, value: &str) -> Option<Self> {
        if !matches!(
            property::family(key),
            "ide" | "sata" | "scsi" | "virtio" | "efidisk" | "tpmstate"
        ) {
            return None;
        }
        let mut options = property::parse(value, "file");
        Some(Self {
            volume: options
                .remove("file")
                .or_else(|| options.remove("volume"))
                .unwrap_or_default(),
            options,
        })
    }

    pub fn is_cloud_init(&self) -> bool {
        self.volume.ends_with("cloudinit")
    }

    pub fn is_disk(&self) -> bool {
        !self.is_cloud_init()
            && self
                .options
                .get("media")
                .is_none_or(|media| media != "cdrom")
    }

    pub fn is_iso(&self) -> bool {
        self.volume.contains(":iso/")
    }

    /// None for an empty CD-ROM drive, or a path.
    pub fn storage(&self) -> Option<&str> {
        if self.volume.starts_with('/') {
            return None;
        }
        self.volume.split_once(':').map(|(storage, _)| storage)
    }

    /// In `store:32`, the bytes to allocate.
    pub fn new_size(&self) -> Option<u64> {
        property::parse_size(&format!("{}G", self.volume.split_once(':')?.1))
    }

    pub fn print(&self) -> String {
        property::print(self.volume.clone(), &self.options)
    }
}

impl Proxmox {
    /// The storage to allocate on, if a drive asks for a new volume.
    pub(super) fn allocates_on(&self, drive: &Drive) -> Option<Arc<Storage>> {
        let is_new = drive.new_size().is_some() || drive.volume.ends_with(":cloudinit");
        if !is_new {
            return None;
        }
        self.storage(drive.storage()?).ok()
    }

    /// The value as it is stored. This is where volumes are allocated and MACs drawn.
    pub(super) fn materialize(
        &mut self,
        host: &str,
        vmid: u32,
        key: &str,
        value: &str,
    ) -> Result<String, String> {
        if let Some(drive) = Drive::of(key, value) {
            return self.materialize_drive(host, vmid, key, drive);
        }
        if let Some(nic) = Nic::of(key, value) {
            return Ok(self.print_nic(vmid, nic));
        }
        Ok(match key {
            "description" => value.trim_end().to_owned(),
            // cgroup v2 takes no more.
            "cpuunits" => value
                .parse::<u32>()
                .map_or_else(|_| value.to_owned(), |units| units.min(10_000).to_string()),
            "tags" => {
                Vec::from_iter(BTreeSet::from_iter(property::list(&value.to_lowercase()))).join(";")
            }
            "cipassword" => format!(
                "$5${}",
                hex::encode(Sha256::digest(format!("{}{value}", self.draw(vmid))))
            ),
            "boot" => match property::parse(value, "legacy").get("order") {
                Some(order) => format!("order={}", Vec::from_iter(property::list(order)).join(";")),
                None => value.to_owned(),
            },
            "vmgenid" if value == "1" => self.new_uuid(vmid),
            _ => value.to_owned(),
        })
    }

    pub(super) fn with_new_mac(&mut self, vmid: u32, nic: Nic) -> String {
        self.print_nic(vmid, Nic { mac: None, ..nic })
    }

    pub(super) fn new_uuid(&mut self, vmid: u32) -> String {
        uuid(self.draw(vmid), self.draw(vmid))
    }

    fn print_nic(&mut self, vmid: u32, nic: Nic) -> String {
        let mac = nic.mac.unwrap_or_else(|| {
            let [a, b, c, ..] = self.draw(vmid).to_le_bytes();
            format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
        });
        property::print(format!("{}={mac}", nic.model), &nic.options)
    }

    fn materialize_drive(
        &mut self,
        host: &str,
        vmid: u32,
        key: &str,
        mut drive: Drive,
    ) -> Result<String, String> {
        let existing = |proxmox: &Self, id: &str| {
            let volume = proxmox
                .volumes
                .get(id)
                .filter(|volume| volume.is_visible_from(host));
            volume
                .cloned()
                .ok_or_else(|| format!("volume '{id}' does not exist"))
        };
        if let Some(storage) = &self.allocates_on(&drive) {
            if let Some(format) = drive.options.get("format")
                && format != "raw"
                && storage.plugin == "lvmthin"
                && !drive.options.contains_key("import-from")
            {
                return Err(format!("unsupported format '{format}'"));
            }
            let mut is_garbled = false;
            let content_of = |id: String| match self.file(host, &id) {
                Some(file) => {
                    is_garbled = id.ends_with(".raw") && file.format != "raw";
                    Ok((file.size, file.image.clone().filter(|_| !is_garbled)))
                }
                None if id.contains(":import/") => {
                    Err(format!("failed to stat '{}'", path_of(&id)))
                }
                None => existing(self, &id).map(|volume| (volume.size, volume.image)),
            };
            let source = drive
                .options
                .remove("import-from")
                .map(content_of)
                .transpose()?;
            let content = match (source, drive.new_size(), property::family(key)) {
                (Some((size, image)), ..) => Content::Disk {
                    size,
                    image,
                    base: None,
                },
                (_, None, _) => Content::CloudInit,
                (.., "efidisk" | "tpmstate") => Content::Disk {
                    size: 4 << 20,
                    image: None,
                    base: None,
                },
                (_, Some(size), _) => Content::Disk {
                    size,
                    image: None,
                    base: None,
                },
            };
            drive.volume = self.allocate(storage, host, vmid, content)?;
            drive.options.remove("format");
            self.volumes
                .entry(drive.volume.clone())
                .and_modify(|volume| volume.is_garbled = is_garbled);
        }
        if drive.is_cloud_init() {
            drive.options.insert("media".to_owned(), "cdrom".to_owned());
        }
        if drive.is_iso() {
            self.file(host, &drive.volume)
                .ok_or_else(|| format!("volume '{}' does not exist", drive.volume))?;
        } else if drive.storage().is_some() {
            // Whatever `size=` said, the volume's own size is written.
            let size = property::print_size(existing(self, &drive.volume)?.size);
            if drive.is_disk() {
                drive.options.insert("size".to_owned(), size);
            }
        }
        Ok(drive.print())
    }
}
