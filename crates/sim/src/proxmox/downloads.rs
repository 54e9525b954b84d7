//! Files in a host's own storage, and fetching them. The simulator dials nothing: its hosts reach
//! only its own factory.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256, Sha512};

use super::Proxmox;
use super::api::{Call, Error, Reply};
use super::worker::{Job, TaskKind};
use crate::hardware::Image;

/// Any file below this path is a cloud image, whose bytes are its name.
pub const CLOUD_PATH: &str = "/cloud/";
pub const TALOS_IMAGE_SIZE: u64 = 4248 << 20;
const CLOUD_IMAGE_SIZE: u64 = 3 << 30;

#[derive(Clone)]
pub struct File {
    /// Of the disk that it holds.
    pub size: u64,
    /// None for anything but Talos.
    pub image: Option<Image>,
    bytes: String,
}

/// What the hosts can reach.
#[derive(Clone, Default)]
pub struct Web {
    /// The factory's URL, unless it is down.
    pub factory: Option<String>,
    /// The schematics that it has been sent, and whether each has the guest agent.
    pub schematics: BTreeMap<String, bool>,
}

impl Web {
    fn get(&self, url: &str) -> Option<File> {
        let path = url.strip_prefix(self.factory.as_deref()?)?;
        if let Some(name) = path.strip_prefix(CLOUD_PATH) {
            return Some(File {
                size: CLOUD_IMAGE_SIZE,
                image: None,
                bytes: name.to_owned(),
            });
        }
        let [id, version, name] =
            <[_; 3]>::try_from(Vec::from_iter(path.strip_prefix("/image/")?.split('/'))).ok()?;
        let (stem, _) = name
            .split_once('.')
            .filter(|(_, extension)| ["qcow2", "raw", "iso", "raw.xz"].contains(extension))?;
        let suffix = stem
            .strip_prefix("nocloud-amd64")
            .filter(|suffix| ["", "-secureboot"].contains(suffix))?;
        if !self.schematics.contains_key(id) {
            return None;
        }
        let version = version.strip_prefix('v')?.parse().ok()?;
        let image = Image {
            version,
            schematic: Some(id.to_owned()),
            has_secure_boot: !suffix.is_empty(),
        };
        Some(File {
            size: TALOS_IMAGE_SIZE,
            image: Some(image),
            bytes: path.to_owned(),
        })
    }
}

impl File {
    fn has_sum(&self, call: &Call) -> bool {
        let sum = match call.text("checksum-algorithm") {
            "sha512" => hex::encode(Sha512::digest(&self.bytes)),
            _ => hex::encode(Sha256::digest(&self.bytes)),
        };
        call.text("checksum").eq_ignore_ascii_case(&sum)
    }
}

impl Proxmox {
    pub(super) fn download(&mut self, call: &Call) -> Reply {
        let storage = self.storage(call.text("storage"))?;
        let content = call.text("content");
        let name = call.text("filename");
        self.require(
            call.caller,
            &format!("/storage/{}", storage.name),
            "Datastore.AllocateTemplate",
        )?;
        self.require(
            call.caller,
            &format!("/nodes/{}", call.host()),
            "Sys.AccessNetwork",
        )
        .or_else(|refusal| {
            self.require(call.caller, "/", "Sys.Modify")
                .map_err(|_| refusal)
        })?;
        if storage.plugin != "dir" {
            return Err(format!(
                "can't upload to storage type '{}', not a file based storage!",
                storage.plugin
            )
            .into());
        }
        let extensions: &[_] = if content == "iso" {
            &["iso", "img"]
        } else {
            &["qcow2", "raw", "vmdk", "ova"]
        };
        if !name
            .rsplit_once('.')
            .is_some_and(|(_, extension)| extensions.contains(&extension))
        {
            return Err(Error::field("filename", "wrong file extension"));
        }
        if call.get("checksum").is_some() != call.get("checksum-algorithm").is_some() {
            return Err(Error::field(
                "checksum",
                "missing property - 'checksum-algorithm' requires this property",
            ));
        }
        let place = (
            call.host().to_owned(),
            format!("{}:{content}/{name}", storage.name),
        );
        let asked = call.clone();
        self.reply_with_task(
            call,
            Job::new(TaskKind::Download, 0).then(15, move |proxmox| proxmox.fetch(&place, &asked)),
        )
    }

    fn fetch(&mut self, place: &(String, String), call: &Call) -> Result<(), String> {
        let has_sum = call.get("checksum").is_some();
        match self.files.get(place) {
            Some(file) if has_sum && file.has_sum(call) => return Ok(()),
            Some(_) => {
                return Err(format!(
                    "refusing to override existing file '{}'",
                    call.text("filename")
                ));
            }
            None if call.get("compression").is_some() && call.text("content") == "import" => {
                return Err("decompression not supported for content type 'import'".to_owned());
            }
            None => {}
        }
        let file = self
            .web
            .get(call.text("url"))
            .ok_or("download failed: exit code 8")?;
        if has_sum && !file.has_sum(call) {
            return Err(format!(
                "checksum mismatch: got another sum than '{}'",
                call.text("checksum")
            ));
        }
        self.files.insert(place.clone(), file);
        Ok(())
    }

    pub(super) fn file(&self, host: &str, volume: &str) -> Option<&File> {
        self.files.get(&(host.to_owned(), volume.to_owned()))
    }

    pub(super) fn file_rows(&self, call: &Call) -> impl Iterator<Item = Value> {
        self.files.iter().filter(|((host, _), _)| host == call.host()).filter_map(|((_, id), file)| {
            let (content, name) = id.strip_prefix(call.text("storage"))?.strip_prefix(':')?.split_once('/')?;
            let row =
                json!({"volid": id, "content": content, "size": file.size / 40, "format": name.rsplit('.').next()});
            call.get("content").is_none_or(|wanted| wanted == content).then_some(row)
        })
    }
}
