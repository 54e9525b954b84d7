//! Files in a host's own storage, and fetching them. The simulator dials nothing: its hosts reach
//! only its own factory.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use super::Proxmox;
use super::api::{Call, Error, Reply};
use super::job::{Job, TaskKind};
use crate::hardware::Image;

/// Any file below this path is a cloud image, whose bytes are its name. It is qcow2, as Ubuntu's
/// `.img` files are, unless its name has `raw` or `vmdk` in it or ends in `.iso`.
pub const CLOUD_PATH: &str = "/cloud/";
pub const TALOS_IMAGE_SIZE: u64 = 4248 << 20;
const CLOUD_IMAGE_SIZE: u64 = 3 << 30;

#[derive(Clone)]
pub struct File {
    /// Of the disk that it holds.
    pub size: u64,
    /// None for anything but Talos.
    pub image: Option<Image>,
    pub bytes: Bytes,
    /// On its storage.
    length: u64,
    created: i64,
    /// What it really is, whatever it is called.
    pub format: &'static str,
}

/// What the hosts can reach.
#[derive(Clone, Default)]
pub struct Web {
    /// The factory's URL, unless it is down.
    pub factory: Option<String>,
    /// The schematics that it has been sent, and whether each has the guest agent.
    pub schematics: BTreeMap<String, bool>,
}

fn format_of(name: &str) -> &'static str {
    let mut words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    match words.find(|word| ["raw", "vmdk"].contains(word)) {
        Some("vmdk") => "vmdk",
        Some(_) => "raw",
        None if name.ends_with(".iso") => "raw",
        None => "qcow2",
    }
}

/// The name that a file is stored under, if its storage takes it.
fn stored_name(call: &Call) -> Result<String, Error> {
    let name = call
        .text("filename")
        .rsplit(['/', '\\'])
        .next()
        .unwrap_or_default();
    let is_safe = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.-".contains(byte);
    let name: String = name
        .bytes()
        .map(|byte| if is_safe(&byte) { byte.into() } else { '_' })
        .collect();
    let (shown, extensions, refusal) = match call.text("content") {
        "iso" => (name.to_lowercase(), ".iso .img", "wrong file extension"),
        "vztmpl" => (
            name.to_lowercase(),
            ".tar .tar.gz .tar.xz .tar.zst .tar.bz2",
            "wrong file extension",
        ),
        _ => (
            name.clone(),
            ".ova .qcow2 .raw .vmdk",
            "invalid filename or wrong extension",
        ),
    };
    let fits = |extension| {
        shown
            .strip_suffix(extension)
            .is_some_and(|stem| !stem.is_empty())
    };
    if extensions.split(' ').any(fits) {
        Ok(name)
    } else {
        Err(Error::field("filename", refusal))
    }
}

/// Where a file of the storage `local` is on its host.
pub fn path_of(volume: &str) -> String {
    let name = volume.split_once(':').unwrap_or_default().1;
    match name.split_once('/').unwrap_or_default() {
        ("iso", name) => format!("/var/lib/vz/template/iso/{name}"),
        ("vztmpl", name) => format!("/var/lib/vz/template/cache/{name}"),
        ("backup", name) => format!("/var/lib/vz/dump/{name}"),
        _ => format!("/var/lib/vz/{name}"),
    }
}

impl Web {
    fn get(&self, url: &str, created: i64) -> Option<File> {
        let path = url.strip_prefix(self.factory.as_deref()?)?;
        if let Some(name) = path.strip_prefix(CLOUD_PATH) {
            return Some(File {
                size: CLOUD_IMAGE_SIZE,
                image: None,
                bytes: name.to_owned().into(),
                length: CLOUD_IMAGE_SIZE / 40,
                created,
                format: format_of(name),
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
            bytes: path.to_owned().into(),
            length: TALOS_IMAGE_SIZE / 40,
            created,
            format: format_of(name),
        })
    }
}

impl File {
    fn check_sum(&self, call: &Call) -> Result<(), String> {
        let Some(expected) = call.get("checksum") else {
            return Ok(());
        };
        let sum = match call.text("checksum-algorithm") {
            "sha1" => hex::encode(Sha1::digest(&self.bytes)),
            "sha224" => hex::encode(Sha224::digest(&self.bytes)),
            "sha256" => hex::encode(Sha256::digest(&self.bytes)),
            "sha384" => hex::encode(Sha384::digest(&self.bytes)),
            "sha512" => hex::encode(Sha512::digest(&self.bytes)),
            other => return Err(format!("the simulator computes no {other} sums")),
        };
        if expected.eq_ignore_ascii_case(&sum) {
            Ok(())
        } else {
            Err(format!(
                "checksum mismatch: got '{sum}' != expect '{expected}'"
            ))
        }
    }

    /// `qemu-img` opens an image as what its name says. Anything at all opens as raw.
    fn check_format(&self, volume: &str) -> Result<(), String> {
        let named = volume.rsplit('.').next().unwrap_or_default();
        let why = match named {
            _ if named == self.format || !volume.contains(":import/") => return Ok(()),
            "qcow2" => "Image is not in qcow2 format",
            "vmdk" => "invalid VMDK image descriptor",
            _ => return Ok(()),
        };
        Err(format!(
            "failed to verify file: qemu-img: Could not open '{}.tmp_dwnl.4242': {why}",
            path_of(volume)
        ))
    }
}

impl Proxmox {
    pub(super) fn download(&mut self, call: &Call) -> Reply {
        if !(self.may(call.caller, "/", "Sys.Audit") && self.may(call.caller, "/", "Sys.Modify")) {
            self.require(
                call.caller,
                &format!("/nodes/{}", call.host()),
                "Sys.AccessNetwork",
            )?;
        }
        let (name, place) = self.place_for_file(call)?;
        let asked = call.clone();
        let job = Job::new(TaskKind::Download, 0).with_id(name);
        self.reply_with_task(
            call,
            job.then(15, move |proxmox| proxmox.fetch(&place, &asked)),
        )
    }

    /// Unlike a download, this overwrites a file of the same name.
    pub(super) fn upload(&mut self, call: &Call) -> Reply {
        let (_, place) = self.place_for_file(call)?;
        let bytes = self.uploaded.take().ok_or("missing temporary file name")?;
        let length = bytes.len() as u64;
        let format = if bytes.starts_with(b"QFI\xfb") {
            "qcow2"
        } else {
            "raw"
        };
        let file = File {
            size: length,
            image: None,
            bytes,
            length,
            created: self.now.timestamp(),
            format,
        };
        let asked = call.clone();
        let job = Job::new(TaskKind::Upload, 0).then(1, move |proxmox| {
            file.check_sum(&asked)?;
            file.check_format(&place.1)?;
            proxmox.files.insert(place.clone(), file.clone());
            Ok(())
        });
        // The host that took the file runs the task, whichever host it is for.
        let task = self.spawn(&call.entry, call.caller, job);
        Ok(self.tasks[task.0].upid.as_str().into())
    }

    /// The file's name, and its host and volume id.
    fn place_for_file(&self, call: &Call) -> Result<(String, (String, String)), Error> {
        let storage = self.storage(call.text("storage"))?;
        if storage.plugin != "dir" {
            return Err(format!(
                "can't upload to storage type '{}', not a file based storage!",
                storage.plugin
            )
            .into());
        }
        let name = stored_name(call)?;
        self.check_active(&storage, call.host())?;
        let id = format!("{}:{}/{name}", storage.name, call.text("content"));
        Ok((name, (call.host().to_owned(), id)))
    }

    fn fetch(&mut self, place: &(String, String), call: &Call) -> Result<(), String> {
        let url = call.text("url");
        let content = call.text("content");
        let path = path_of(&place.1);
        if !call.text("compression").is_empty() && content != "iso" {
            return Err(format!("decompression not supported for {content}"));
        }
        self.log(format!("downloading {url} to {path}"));
        if let Some(file) = self.files.get(place) {
            if call.get("checksum").is_none() {
                return Err(format!("refusing to override existing file '{path}'"));
            }
            return file.check_sum(call).map_err(|why| why + ", aborting");
        }
        let file = self
            .web
            .get(url, self.now.timestamp())
            .ok_or("download failed: exit code 8")?;
        file.check_sum(call)?;
        file.check_format(&place.1)?;
        self.log(format!("download of '{url}' to '{path}' finished"));
        self.files.insert(place.clone(), file);
        Ok(())
    }

    pub fn file_contents(&self) -> BTreeMap<(String, String), Bytes> {
        let files = self.files.iter();
        files
            .map(|(place, file)| (place.clone(), file.bytes.clone()))
            .collect()
    }

    pub(super) fn file(&self, host: &str, volume: &str) -> Option<&File> {
        self.files.get(&(host.to_owned(), volume.to_owned()))
    }

    pub(super) fn file_rows(&self, call: &Call) -> impl Iterator<Item = Value> {
        let here = self
            .files
            .iter()
            .filter(|((host, _), _)| host == call.host());
        here.filter_map(|((_, id), file)| {
            let path = id.strip_prefix(call.text("storage"))?.strip_prefix(':')?;
            let (content, name) = path.split_once('/')?;
            Some(json!({"volid": id, "content": content, "size": file.length, "ctime": file.created, "format": name.rsplit('.').next()}))
        })
    }
}
