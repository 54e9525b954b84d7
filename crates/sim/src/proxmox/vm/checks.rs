//! What is checked of an option's value beyond its format.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;

use super::devices::Drive;
use crate::proxmox::api::{Call, Error};
use crate::proxmox::{Section, property};

/// Each limit, and the one that it makes no sense without.
const LIMITS: [(&str, &str); 9] = [
    ("mbps_max", "mbps"),
    ("mbps_rd_max", "mbps_rd"),
    ("mbps_wr_max", "mbps_wr"),
    ("bps_max_length", "mbps_max"),
    ("bps_rd_max_length", "mbps_rd_max"),
    ("bps_wr_max_length", "mbps_wr_max"),
    ("iops_max_length", "iops_max"),
    ("iops_rd_max_length", "iops_rd_max"),
    ("iops_wr_max_length", "iops_wr_max"),
];

/// Before any task starts.
pub fn check_form(key: &str, value: &str) -> Result<(), Error> {
    if let Some(drive) = Drive::of(key, value) {
        return check_drive(key, &drive).map_err(|why| Error::field(key, why));
    }
    if key == "sshkeys" {
        let keys = percent_decode_str(value).decode_utf8_lossy();
        if !keys
            .lines()
            .all(|line| line.trim().is_empty() || is_public_key(line))
        {
            return Err("SSH public key validation error".into());
        }
    }
    Ok(())
}

/// In the task, as the option is written. `config` is the VM's, with what is pending.
pub fn check_in_config(
    config: &Section,
    call: &Call,
    key: &str,
    value: &str,
) -> Result<(), String> {
    if let Some(drive) = Drive::of(key, value) {
        let mut others = config.iter().filter(|(other, _)| *other != key);
        if drive.volume.ends_with(":cloudinit")
            && let Some((other, _)) = others.find(|(other, value)| {
                Drive::of(other, value).is_some_and(|drive| drive.is_cloud_init())
            })
        {
            return Err(format!(
                "{key} - cloud-init drive is already attached at '{other}'"
            ));
        }
        let version = |drive: &Drive| {
            drive
                .options
                .get("version")
                .cloned()
                .unwrap_or("v1.2".to_owned())
        };
        let old = config.get(key).and_then(|old| Drive::of(key, old));
        if old.is_some_and(|old| old.volume == drive.volume && version(&old) != version(&drive)) {
            return Err("cannot change TPM state version after creation".to_owned());
        }
    }
    if key != "boot" {
        return check_hardware(key, value);
    }
    let order = property::parse(value, "legacy")
        .remove("order")
        .unwrap_or_default();
    match property::list(&order)
        .find(|device| !config.contains_key(*device) && call.get(device).is_none())
    {
        Some(device) => Err(format!(
            "invalid bootorder: device '{device}' does not exist'"
        )),
        None => Ok(()),
    }
}

/// Fields that are each valid, and not together.
pub fn check_hardware(key: &str, value: &str) -> Result<(), String> {
    if !matches!(key, "machine" | "vga") {
        return Ok(());
    }
    let fields = property::parse(value, "type");
    let field = |name| fields.get(name).map(String::as_str);
    let kind = field("type").unwrap_or_default();
    Err(match (field("viommu"), field("aw-bits")) {
        (Some("intel"), _) if !kind.contains("q35") => {
            "to use Intel vIOMMU please set the machine type to q35".to_owned()
        }
        (Some("intel"), Some(bits)) if !["39", "48"].contains(&bits) => {
            "Intel vIOMMU supports only 39 or 48 bits as address width".to_owned()
        }
        (None, Some(_)) => "cannot set aw-bits if no vIOMMU is configured".to_owned(),
        _ if field("clipboard").is_some() && (kind == "none" || kind.starts_with("serial")) => {
            format!("vga type {kind} is not compatible with VNC clipboard")
        }
        _ => return Ok(()),
    })
}

fn check_drive(key: &str, drive: &Drive) -> Result<(), String> {
    let has = |option: &str| drive.options.contains_key(option);
    // A limit in bytes counts as its like in megabytes.
    let is_set = |option: &str| {
        let is_on = |option: &str| drive.options.get(option).is_some_and(|value| value != "0");
        is_on(option) || matches!(option, "mbps" | "mbps_rd" | "mbps_wr") && has(&option[1..])
    };
    let is_cdrom = drive
        .options
        .get("media")
        .is_some_and(|media| media == "cdrom");
    let is_contradictory = ["bps", "bps_rd", "bps_wr"]
        .iter()
        .any(|limit| has(limit) && has(&format!("m{limit}")))
        || LIMITS
            .iter()
            .any(|(limit, base)| is_set(limit) && !is_set(base))
        || ["mbps", "iops"].iter().any(|both| {
            is_set(both) && (is_set(&format!("{both}_rd")) || is_set(&format!("{both}_wr")))
        })
        || is_cdrom
            && (property::is_on(&drive.options, "snapshot")
                || has("format")
                || key.starts_with("virtio"));
    if is_contradictory {
        return Err("unable to parse drive options".to_owned());
    }
    if !has("import-from") {
        return Ok(());
    }
    if drive.new_size() != Some(0) {
        return Err(
            "'import-from' requires special syntax - use <storage ID>:0,import-from=<source>"
                .to_owned(),
        );
    }
    let needed: &[&str] = match key {
        "efidisk0" => &["efitype", "pre-enrolled-keys"],
        "tpmstate0" => &["version"],
        _ => &[],
    };
    match needed.iter().find(|option| !has(option)) {
        Some(option) => Err(format!(
            "need to specify '{option}' when using 'import-from'"
        )),
        None => Ok(()),
    }
}

/// As `ssh-keygen -l` would take it: options may come first, and then a type and a whole key of it.
fn is_public_key(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().collect();
    let is_key = |pair: &[&str]| {
        let blob = STANDARD.decode(pair[1]).unwrap_or_default();
        match ssh_strings(&blob).as_deref() {
            Some([kind, ..]) if *kind != pair[0].as_bytes() => false,
            Some([b"ssh-ed25519", key]) => key.len() == 32,
            Some([b"ssh-rsa", _, modulus]) => modulus.len() >= 128,
            Some([kind, _, _, ..]) => kind.starts_with(b"ecdsa-sha2-") || kind.starts_with(b"sk-"),
            _ => false,
        }
    };
    !line.trim_start().starts_with('#') && words.windows(2).any(is_key)
}

fn ssh_strings(mut blob: &[u8]) -> Option<Vec<&[u8]>> {
    let mut strings = Vec::new();
    while !blob.is_empty() {
        let (length, rest) = blob.split_first_chunk()?;
        let (string, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        strings.push(string);
        blob = rest;
    }
    Some(strings)
}
