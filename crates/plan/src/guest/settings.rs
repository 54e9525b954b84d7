//! The VM settings that Git declares, compared field by field. What Git leaves out is kept as it
//! is, unless `dropped.rs` undoes it.

use kedge_model::{TakesEffect, VmKey, default_of};
use std::collections::BTreeMap;

use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use kedge_model::{
    Field, LiveVm, Properties, REDACTED, Settings, VmSpec, digest, family, sorted_list,
};

const AS_ADOPTED: &str = "as adopted";

fn declared(
    guest: &VmSpec,
    wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (&String, &Properties)> {
    guest.settings.iter().filter(move |(key, _)| wanted(key))
}

fn is_immediate(key: &str) -> bool {
    VmKey::of(key).takes_effect != TakesEffect::OnColdStart
}

fn is_cloud_init(key: &str) -> bool {
    VmKey::of(key).takes_effect == TakesEffect::ThroughCloudInit
}

/// Applies at once on a running VM.
pub fn immediate(guest: &VmSpec) -> Settings {
    declared(guest, is_immediate)
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// Takes a cold start, or cuts the guest's link.
pub fn hardware(guest: &VmSpec) -> Settings {
    declared(guest, |key| !is_immediate(key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// The options of a disk that a running VM takes at once, or else those that it does not.
pub fn disk_options(options: &Properties, at_once: bool) -> Properties {
    options
        .clone()
        .filtered(|field, _| is_hot_disk_option(field) == at_once)
}

pub fn is_hot_disk_option(field: &str) -> bool {
    ["backup", "replicate", "bps", "mbps", "iops"]
        .iter()
        .any(|hot| field.starts_with(hot))
}

/// Marks store this, so its form never changes.
pub fn cloud_init_text(guest: &VmSpec) -> String {
    let values = declared(guest, is_cloud_init);
    let commands = guest.user_data.iter().flat_map(|data| &data.each_boot);
    values
        .map(|(key, value)| shown(key, &value.to_string()))
        .chain(commands.map(|digest| format!("bootcmd:{digest}")))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The same for a VM that kedge did not start, which is taken to have booted with what its config
/// says.
pub fn booted_text(guest: &VmSpec, vm: &LiveVm) -> String {
    let wanted = declared(guest, is_cloud_init).map(|(key, value)| (key.clone(), value.clone()));
    if differences(guest, wanted.collect(), vm).fields.is_empty() {
        cloud_init_text(guest)
    } else {
        AS_ADOPTED.into()
    }
}

/// Whether the text that a guest has booted with differs only by keys that Git no longer manages.
pub fn has_only_lost_keys(guest: &VmSpec, vm: &LiveVm, booted: &str) -> bool {
    let all = vm
        .active
        .iter()
        .chain(&guest.settings)
        .filter(|(key, _)| is_cloud_init(key));
    let booted = format!("{booted} ");
    let rest =
        BTreeMap::from_iter(all)
            .into_iter()
            .try_fold(booted.as_str(), |rest, (key, value)| {
                let after = rest.strip_prefix(&format!("{} ", shown(key, &value.to_string())));
                after.or((!guest.settings.contains_key(key)).then_some(rest))
            });
    rest == Some("")
}

fn keys_in_short(encoded: &str) -> String {
    format!("keys:{}", digest([meaning("sshkeys", "", encoded)]))
}

/// The declared volumes' part in what takes a cold start, or in what does not.
pub fn volumes(guest: &VmSpec, at_once: bool) -> Settings {
    let mut settings = Settings::new();
    settings.insert(
        "disk".into(),
        disk_options(&guest.boot_disk.options, at_once),
    );
    for (slot, disk) in &guest.disks {
        let mut fields = disk_options(&disk.options, at_once);
        if is_hot_pluggable(slot) == at_once {
            fields = fields.with("", &disk.storage);
        }
        if let Some(gib) = disk.gib
            && at_once
        {
            fields = fields.with("size", format!("{gib}G"));
        }
        settings.insert(slot.clone(), fields);
    }
    if !at_once {
        settings.extend(
            guest
                .firmware
                .keys()
                .map(|key| (key.clone(), Properties::plain(&guest.storage))),
        );
    }
    settings.retain(|_, fields| !fields.is_empty());
    settings
}

pub fn is_hot_pluggable(slot: &str) -> bool {
    matches!(family(slot), "scsi" | "virtio")
}

pub fn hardware_digest(guest: &VmSpec) -> String {
    digest(
        spelt_out(hardware(guest))
            .chain(spelt_out(volumes(guest, false)))
            .chain([cloud_init_text(guest)]),
    )
}

pub fn immediate_digest(guest: &VmSpec) -> String {
    let rest = guest
        .boot_disk
        .gib
        .map(|gib| gib.to_string())
        .into_iter()
        .chain(guest.pool.clone());
    digest(
        spelt_out(immediate(guest))
            .chain(spelt_out(volumes(guest, true)))
            .chain(rest),
    )
}

fn spelt_out(settings: Settings) -> impl Iterator<Item = String> {
    settings
        .into_iter()
        .map(|(key, value)| format!("{key}={value}"))
}

pub fn shown(key: &str, value: &str) -> String {
    if key == "sshkeys" {
        keys_in_short(value)
    } else {
        value.to_owned()
    }
}

pub fn shown_live(key: &str, field: &str, value: &str) -> String {
    if VmKey::of(key).is_free_text || field == "serial" {
        REDACTED.to_owned()
    } else {
        shown(key, value)
    }
}

/// The text that a guest has booted with, without the words that may have been secret.
pub fn shown_cloud_init(booted: &str, wanted: &str) -> String {
    let is_public = |word: &&str| {
        ["ip=", "ip6=", "gw=", "gw6=", "keys:", "bootcmd:"]
            .iter()
            .any(|prefix| word.starts_with(prefix))
            || word.parse::<std::net::IpAddr>().is_ok()
            || wanted.split(' ').any(|own| own == *word)
    };
    if booted == AS_ADOPTED {
        return booted.to_owned();
    }
    booted
        .split_whitespace()
        .map(|word| if is_public(&word) { word } else { REDACTED })
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn redacted_if(is_secret: bool, field: Field) -> Field {
    let hide = |value: Option<String>| {
        value.map(|value| {
            if is_secret {
                REDACTED.to_owned()
            } else {
                value
            }
        })
    };
    Field {
        name: field.name,
        old: hide(field.old),
        new: hide(field.new),
    }
}

/// What to write, and how to show it.
#[derive(Default)]
pub struct SettingsDiff {
    pub set: Settings,
    pub delete: Vec<String>,
    pub fields: Vec<Field>,
}

impl SettingsDiff {
    pub fn writes_nothing(&self) -> bool {
        self.set.is_empty() && self.delete.is_empty()
    }
}

/// What the guest has now or, if the VM is stopped, what it would start with.
pub fn live<'a>(vm: &'a LiveVm, key: &str) -> Option<&'a Properties> {
    match vm.pending.get(key) {
        Some(next) if !vm.running => next.as_ref(),
        _ => vm.active.get(key),
    }
}

/// Whether a field of `live` means this value.
pub fn has(
    key: &str,
    live: Option<&Properties>,
    (field, value): (&str, &str),
    vm: &LiveVm,
) -> bool {
    let wanted = as_pinned(key, Properties::default().with(field, value), live, vm);
    unmet(key, live, &wanted).next().is_none()
}

pub fn differences(guest: &VmSpec, wanted: Settings, vm: &LiveVm) -> SettingsDiff {
    let mut found = SettingsDiff::default();
    for (key, wanted) in wanted {
        let live = live(vm, &key);
        let wanted = as_pinned(&key, wanted, live, vm);
        if unmet(&key, live, &wanted).next().is_none() {
            continue;
        }
        let merged = merge(&key, live, &wanted);
        found.fields.extend(unmet(&key, live, &wanted).map(|field| {
            let name = if field.is_empty() {
                key.clone()
            } else {
                format!("{key}.{field}")
            };
            let old = live
                .and_then(|live| live.get(field))
                .map(|old| shown_live(&key, field, old));
            redacted_if(
                guest.is_secret,
                Field::new(
                    name,
                    old,
                    shown(&key, merged.get(field).unwrap_or_default()),
                ),
            )
        }));
        found.set.insert(key, merged);
    }
    found
}

/// Proxmox pins the version of a Windows guest's machine, however often it is asked for none.
fn as_pinned(key: &str, wanted: Properties, live: Option<&Properties>, vm: &LiveVm) -> Properties {
    let prefix = match wanted.get("") {
        _ if key != "machine" || !vm.value("ostype").is_some_and(|os| os.starts_with('w')) => {
            return wanted;
        }
        Some("q35") => "pc-q35-",
        Some("pc") => "pc-i440fx-",
        _ => return wanted,
    };
    wanted.with_any(
        "",
        live.and_then(|live| live.get(""))
            .filter(|pinned| pinned.starts_with(prefix)),
    )
}

/// The declared keys that are right now, but that a pending value would put wrong.
pub fn overridden_by_pending<'a>(
    wanted: &Settings,
    vm: &'a LiveVm,
) -> Vec<(&'a String, Option<&'a Properties>)> {
    let is_right = |key: &String, live| {
        wanted
            .get(key)
            .is_none_or(|wanted| unmet(key, live, wanted).next().is_none())
    };
    let pending = vm.pending.iter().map(|(key, value)| (key, value.as_ref()));
    pending
        .filter(|(key, value)| is_right(key, vm.active.get(*key)) && !is_right(key, *value))
        .collect()
}

/// A property string is replaced whole, so the fields that Git leaves out, a NIC's MAC above all,
/// are written back.
fn merge(key: &str, live: Option<&Properties>, wanted: &Properties) -> Properties {
    let base = match (family(key), live) {
        ("tags", Some(live)) => {
            // A datacenter may be set to keep the case of tags.
            let new = wanted
                .words()
                .into_iter()
                .filter(|tag| !live.words().contains(tag));
            return Properties::plain(
                sorted_list(&format!("{live};{}", Vec::from_iter(new).join(";"))).replace(',', ";"),
            );
        }
        ("net", None) => Properties::default().with("model", "virtio"),
        (_, live) => live.cloned().unwrap_or_default(),
    };
    let is_leased = |field| wanted.get(field).is_some_and(|ip| !ip.contains('/'));
    // Proxmox refuses each of these beside what takes its place.
    let is_displaced = |field: &str| match field {
        "gw" => is_leased("ip"),
        "gw6" => is_leased("ip6"),
        "" => matches!(family(key), "hostpci" | "boot"),
        _ => false,
    };
    base.filtered(|field, _| !is_displaced(field))
        .overlaid(wanted)
}

/// The declared fields whose live value means something else.
fn unmet<'a>(
    key: &'a str,
    live: Option<&'a Properties>,
    wanted: &'a Properties,
) -> impl Iterator<Item = &'a str> {
    let is_met = move |field: &str, value: &str| {
        let found = match live {
            Some(live) => live.get(field).or_else(|| default_of(key, field)),
            None if field.is_empty() => default_of(key, field),
            None => None,
        };
        found.is_some_and(|found| match (key, field, value) {
            _ if found == value => true,
            ("tags", ..) => {
                live.is_some_and(|live| wanted.words().iter().all(|tag| live.words().contains(tag)))
            }
            _ => meaning(key, field, found) == meaning(key, field, value),
        })
    };
    wanted
        .fields()
        .filter(move |(field, value)| !is_met(field, value))
        .map(|(field, _)| field)
}

/// One spelling for all that mean the same.
fn meaning(key: &str, field: &str, value: &str) -> String {
    let address = |text: &str| text.parse::<IpNet>().map(|net| net.to_string()).ok();
    let address = |text: &str| {
        address(text).or_else(|| Some(text.parse::<std::net::IpAddr>().ok()?.to_string()))
    };
    match (key, field, value.to_lowercase().as_str()) {
        ("name" | "ciuser", ..) | (_, "serial", _) => value.to_owned(),
        ("sshkeys", ..) => percent_decode_str(value)
            .decode_utf8_lossy()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" "),
        ("hotplug", _, list) => sorted_list(if list == "1" {
            "network,disk,usb"
        } else {
            list
        }),
        ("nameserver", _, list) => list
            .split([' ', ',', ';'])
            .filter_map(address)
            .collect::<Vec<_>>()
            .join(" "),
        (_, "macaddr" | "uuid", lower) => lower.to_owned(),
        (.., "on" | "yes" | "true") => "1".into(),
        (.., "off" | "no" | "false" | "ignore") => "0".into(),
        _ => value
            .parse::<f64>()
            .ok()
            .map(|number| number.to_string())
            .or_else(|| address(value))
            .unwrap_or_else(|| value.to_owned()),
    }
}
