//! A live VM's config as the keys of `vm`, so that a VM built from them is the same.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::onboard::discovered::{Keys, keys};
use kedge_machineconfig::secret_text;
use kedge_model::{InGit, LiveVm, Properties, VmKey, default_of, family};
use kedge_spec::Identifier;

/// Keys that `options` would take, and that have a key of their own here, or say what state a VM is
/// in, or name slots that a new VM may lack.
const NO_OPTIONS: &str =
    "numa agent boot bootdisk parent snaptime vmstate runningcpu runningmachine cloudinit";
/// What a new VM has without being told.
const AS_NEW: [(&str, &str); 3] = [
    ("ostype", "l26"),
    ("scsihw", "virtio-scsi-single"),
    ("serial0", "socket"),
];

fn number(text: Option<&str>) -> Option<u64> {
    text?.parse().ok()
}

/// Only if it is on, or with `usual` only if it is off.
fn boolean(text: Option<&str>, usual: bool) -> Option<bool> {
    text.map(|text| ["1", "on", "yes", "true"].contains(&text))
        .filter(|on| *on != usual)
}

fn scalar(text: &str) -> Value {
    let number = number(Some(text)).filter(|number| number.to_string() == text);
    number.map_or(text.into(), Value::from)
}

/// The fields of a device but for those that are listed.
fn other_fields(device: &Properties, listed: &str) -> Keys {
    let fields = device.fields();
    fields
        .filter(|(field, _)| !field.is_empty() && !listed.split(' ').any(|it| it == *field))
        .map(|(field, value)| (field.to_owned(), scalar(value)))
        .collect()
}

/// Without `net0`, which the cluster's `network` has a part in.
pub fn of(vm: &LiveVm) -> Keys {
    let boot = vm.boot_disk();
    let storage = boot.and_then(|(_, disk)| disk.storage());
    let disks = data_disks(vm).filter(|(slot, disk)| is_declarable(vm, slot, disk));
    let devices = |kind: &str, describe: &dyn Fn(&str, &Properties) -> Option<Keys>| {
        let devices = vm
            .active
            .iter()
            .filter(|(slot, _)| family(slot) == kind && *slot != "net0");
        let described =
            |(slot, device): (&String, _)| Some((slot.clone(), describe(slot, device)?.into()));
        Keys::from_iter(devices.filter_map(described))
    };
    let is_q35 = vm
        .value("machine")
        .is_some_and(|machine| machine.contains("q35"));
    let tags = vm
        .active
        .get("tags")
        .map(Properties::words)
        .unwrap_or_default();
    let startup = vm.active.get("startup").map(|it| {
        keys(json!({"order": number(it.get("")), "up": number(it.get("up")), "down": number(it.get("down"))}))
    });
    // kedge's defaults for these are not Proxmox's.
    let or_default = |key| number(vm.value(key).or(default_of(key, "")));
    let further_nic = |slot: &str, own: &Properties| {
        own.get("bridge")?;
        let mut keys = nic(own);
        keys.extend(addresses(vm, slot));
        Some(keys)
    };
    keys(json!({
        "storage": storage,
        "cpu": cpu(vm),
        "cores": or_default("cores"),
        "sockets": number(vm.value("sockets")).filter(|sockets| *sockets > 1),
        "numa": boolean(vm.value("numa"), false),
        "memory": or_default("memory"),
        "balloon": number(vm.value("balloon")),
        "machine": vm.active.get("machine").map(ToString::to_string),
        "uefi": has_uefi(vm).then_some(true),
        "tpm": vm.active.contains_key("tpmstate0").then_some(true),
        "agent": boolean(vm.value("agent"), false),
        "disk": boot.map(|(_, boot)| disk(boot, storage, true)),
        "disks": Keys::from_iter(disks.map(|(slot, data)| (slot.to_owned(), disk(data, storage, false)))),
        "nics": devices("net", &further_nic),
        "pci": devices("hostpci", &|_, device| pci(device, is_q35)),
        "onboot": boolean(vm.value("onboot"), false),
        "startup": startup,
        "protection": boolean(vm.value("protection"), false),
        "tags": Vec::from_iter(tags.into_iter().filter(|tag| tag != "kedge-hold" && is_word(tag))),
        "options": options(vm),
    }))
}

fn is_word(text: &str) -> bool {
    Identifier::try_from(text.to_owned()).is_ok()
}

/// Talos runs on Proxmox's default only with flags that root passed in `args`.
fn cpu(vm: &LiveVm) -> Option<String> {
    let cpu = vm.active.get("cpu")?;
    (!matches!(cpu.get(""), None | Some("kvm64" | "qemu64"))).then(|| cpu.to_string())
}

fn has_uefi(vm: &LiveVm) -> bool {
    vm.value("bios") == Some("ovmf") && vm.active.contains_key("efidisk0")
}

fn options(vm: &LiveVm) -> Keys {
    let mut options = Keys::new();
    for (key, value) in &vm.active {
        let value = match key.as_str() {
            "agent" => value.clone().filtered(|field, _| !field.is_empty()),
            "smbios1" if !has_secret_smbios(value) => {
                value.clone().filtered(|field, _| field != "uuid")
            }
            // The user data of a Talos node is its config.
            "cicustom" => value.clone().filtered(|field, _| field != "user"),
            "smbios1" => continue,
            // A new VM boots from SCSI, which this one's controller need not be fit for.
            "scsihw"
                if vm
                    .boot_disk()
                    .is_none_or(|(slot, _)| family(slot) != "scsi") =>
            {
                continue;
            }
            _ if NO_OPTIONS.split(' ').any(|own| own == key) || is_raw_device(key, value) => {
                continue;
            }
            _ if VmKey::of(key).in_git == InGit::UnderOptions => value.clone(),
            _ => continue,
        };
        let text = value.to_string();
        let as_new = AS_NEW
            .iter()
            .find(|(own, _)| own == key)
            .map(|(_, value)| *value);
        if !text.is_empty() && as_new.or(default_of(key, "")) != Some(&text) {
            options.insert(key.clone(), scalar(&text));
        }
    }
    options
}

/// Talos takes its config's URL from there.
fn has_secret_smbios(smbios: &Properties) -> bool {
    let mut fields = smbios
        .fields()
        .filter(|(field, _)| !["uuid", "base64"].contains(field));
    fields.any(|(_, value)| {
        let decoded = BASE64_STANDARD
            .decode(value)
            .ok()
            .filter(|_| smbios.get("base64") == Some("1"));
        secret_text::holds_a_secret(&String::from_utf8_lossy(
            decoded.as_deref().unwrap_or(value.as_bytes()),
        ))
    })
}

/// Only root may pass one through by its address.
fn is_raw_device(key: &str, value: &Properties) -> bool {
    match family(key) {
        "hostpci" | "usb" => value.get("").is_some_and(|host| host != "spice"),
        "serial" => value.get("") != Some("socket"),
        _ => false,
    }
}

/// What the draft cannot say, so that a VM built from it would differ there.
pub fn left_out(vm: &LiveVm) -> Vec<String> {
    let mut names = Vec::new();
    for (key, value) in &vm.active {
        let is_left_out = match key.as_str() {
            "lock" => false,
            "cpu" => cpu(vm).is_none(),
            "bios" => value.get("") == Some("ovmf") && !has_uefi(vm),
            "smbios1" => has_secret_smbios(value),
            _ if family(key) == "net" => value.get("bridge").is_none(),
            _ => VmKey::of(key).in_git == InGit::RootOnly || is_raw_device(key, value),
        };
        if is_left_out {
            names.push(key.clone());
        }
    }
    for (slot, disk) in vm.disks() {
        if disk.owner() == Some(vm.vmid) && disk.get("serial").is_some_and(|it| !is_word(it)) {
            names.push(format!("the serial of {slot}"));
        }
    }
    if let Some((slot, _)) = vm.boot_disk().filter(|(slot, _)| *slot != "scsi0") {
        names.push(format!("that it boots from {slot}, and not scsi0"));
    }
    names
}

fn data_disks(vm: &LiveVm) -> impl Iterator<Item = (&str, &Properties)> {
    let boot = vm.boot_disk().map(|(slot, _)| slot);
    vm.disks()
        .filter(move |(slot, _)| Some(*slot) != boot && vm.active.contains_key(*slot))
}

/// A CSI driver's volume belongs to another id, and comes and goes with its pod.
fn is_declarable(vm: &LiveVm, slot: &str, disk: &Properties) -> bool {
    let is_slot = ["scsi", "virtio", "sata"].contains(&family(slot)) && slot != "scsi0";
    disk.owner() == Some(vm.vmid)
        && is_slot
        && !disk.is_pod_volume()
        && disk.bytes() >= Some(1 << 30)
}

pub fn undeclared_disks(vm: &LiveVm) -> Vec<&str> {
    data_disks(vm)
        .filter(|(slot, disk)| !is_declarable(vm, slot, disk))
        .map(|(slot, _)| slot)
        .collect()
}

/// A new VM's boot disk has `discard`.
fn disk(disk: &Properties, usual_storage: Option<&str>, is_boot_disk: bool) -> Value {
    let listed = "size media format ssd discard iothread backup replicate cache aio serial";
    let keys = keys(json!({
        "size": disk.bytes().map(|bytes| bytes >> 30).filter(|gib| *gib > 0),
        "storage": disk.storage().filter(|storage| Some(*storage) != usual_storage),
        "ssd": boolean(disk.get("ssd"), false),
        "discard": boolean(disk.get("discard").or(Some("ignore")), is_boot_disk),
        "iothread": boolean(disk.get("iothread"), false),
        "backup": boolean(disk.get("backup"), true),
        "replicate": boolean(disk.get("replicate"), true),
        "cache": disk.get("cache").filter(|cache| *cache != "none"),
        "aio": disk.get("aio"),
        "serial": disk.get("serial").filter(|serial| is_word(serial)),
        "options": other_fields(disk, listed),
    }));
    match keys.get("size") {
        Some(size) if keys.len() == 1 => size.clone(),
        _ => keys.into(),
    }
}

pub fn nic(nic: &Properties) -> Keys {
    keys(json!({
        "bridge": nic.get("bridge"),
        "vlan": number(nic.get("tag")),
        "mtu": number(nic.get("mtu")),
        "model": nic.get("model").filter(|model| *model != "virtio"),
        "mac": nic.get("macaddr"),
        "firewall": boolean(nic.get("firewall"), false),
        "queues": number(nic.get("queues")),
        "options": other_fields(nic, "bridge tag mtu model macaddr firewall queues"),
    }))
}

/// What cloud-init tells the guest of the NIC in this slot.
pub fn addresses(vm: &LiveVm, slot: &str) -> Keys {
    let field = |name| vm.active.get(&slot.replace("net", "ipconfig"))?.get(name);
    keys(json!({
        "ip": field("ip"),
        "gateway": field("gw"),
        "ip6": field("ip6"),
        "gateway6": field("gw6"),
    }))
}

fn pci(device: &Properties, is_q35: bool) -> Option<Keys> {
    Some(keys(json!({
        "mapping": device.get("mapping")?,
        "pcie": if is_q35 { boolean(device.get("pcie"), false) } else { None },
        "rombar": boolean(device.get("rombar"), true),
        "primaryGpu": boolean(device.get("x-vga"), false),
        "mdev": device.get("mdev"),
        "options": other_fields(device, "mapping pcie rombar x-vga mdev romfile"),
    })))
}
