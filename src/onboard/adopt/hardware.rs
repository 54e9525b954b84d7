//! A live VM's config as the keys of `vm`. What kedge has no key for stays undeclared, and so
//! untouched.

use serde_json::{Value, json};

use crate::onboard::discovered::{Keys, keys};
use kedge_model::{LiveVm, Properties, family};

fn number(text: Option<&str>) -> Option<u64> {
    text?.parse().ok()
}

/// Only if it is on, or with `usual` only if it is off.
fn boolean(text: Option<&str>, usual: bool) -> Option<bool> {
    text.map(|text| ["1", "on", "yes", "true"].contains(&text))
        .filter(|on| *on != usual)
}

pub fn of(vm: &LiveVm) -> Keys {
    let boot = vm.boot_disk();
    let has = |key: &str| vm.active.contains_key(key);
    let storage = boot.and_then(|(_, disk)| disk.storage());
    let disks = data_disks(vm).filter(|(slot, disk)| is_declarable(vm, slot, disk));
    let devices = |kind: &str, describe: &dyn Fn(&Properties) -> Option<Keys>| {
        let devices = vm
            .active
            .iter()
            .filter(|(slot, _)| family(slot) == kind && *slot != "net0");
        Keys::from_iter(
            devices.filter_map(|(slot, device)| Some((slot.clone(), describe(device)?.into()))),
        )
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
    keys(json!({
        "storage": storage,
        // Talos runs on these only with flags that root passed in `args`.
        "cpu": vm.active.get("cpu").filter(|cpu| !matches!(cpu.get(""), None | Some("kvm64" | "qemu64"))).map(ToString::to_string),
        "cores": number(vm.value("cores")),
        "sockets": number(vm.value("sockets")).filter(|sockets| *sockets > 1),
        "numa": boolean(vm.value("numa"), false),
        "memory": number(vm.value("memory")),
        "balloon": number(vm.value("balloon")),
        "machine": vm.active.get("machine").map(ToString::to_string),
        "uefi": (vm.value("bios") == Some("ovmf") && has("efidisk0")).then_some(true),
        "tpm": has("tpmstate0").then_some(true),
        "agent": boolean(vm.value("agent"), false),
        "disk": boot.map(|(_, boot)| disk(boot, storage)),
        "disks": Keys::from_iter(disks.map(|(slot, data)| (slot.to_owned(), disk(data, storage)))),
        "nics": devices("net", &|nic| nic.get("bridge").map(|_| self::nic(nic))),
        "pci": devices("hostpci", &|device| pci(device, is_q35)),
        "onboot": boolean(vm.value("onboot"), false),
        "startup": startup,
        "protection": boolean(vm.value("protection"), false),
        "tags": Vec::from_iter(tags.into_iter().filter(|tag| tag != "kedge-hold" && !tag.contains('+'))),
    }))
}

fn data_disks(vm: &LiveVm) -> impl Iterator<Item = (&str, &Properties)> {
    let boot = vm.boot_disk().map(|(slot, _)| slot);
    vm.disks()
        .filter(move |(slot, _)| Some(*slot) != boot && vm.active.contains_key(*slot))
}

/// A CSI driver's volume belongs to another id, and comes and goes with its pod.
fn is_declarable(vm: &LiveVm, slot: &str, disk: &Properties) -> bool {
    let is_a_volume = disk.get("").is_some_and(|volume| volume.contains("-pvc-"));
    let is_slot = ["scsi", "virtio", "sata"].contains(&family(slot)) && slot != "scsi0";
    disk.owner() == Some(vm.vmid) && is_slot && !is_a_volume && disk.bytes() >= Some(1 << 30)
}

pub fn undeclared_disks(vm: &LiveVm) -> Vec<&str> {
    data_disks(vm)
        .filter(|(slot, disk)| !is_declarable(vm, slot, disk))
        .map(|(slot, _)| slot)
        .collect()
}

fn disk(disk: &Properties, usual_storage: Option<&str>) -> Value {
    let keys = keys(json!({
        "size": disk.bytes().map(|bytes| bytes >> 30).filter(|gib| *gib > 0),
        "storage": disk.storage().filter(|storage| Some(*storage) != usual_storage),
        "ssd": boolean(disk.get("ssd"), false),
        "discard": boolean(disk.get("discard"), false),
        "iothread": boolean(disk.get("iothread"), false),
        "backup": boolean(disk.get("backup"), true),
        "replicate": boolean(disk.get("replicate"), true),
        "cache": disk.get("cache").filter(|cache| *cache != "none"),
        "aio": disk.get("aio"),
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
    }))
}

fn pci(device: &Properties, is_q35: bool) -> Option<Keys> {
    Some(keys(json!({
        "mapping": device.get("mapping")?,
        "pcie": if is_q35 { boolean(device.get("pcie"), false) } else { None },
        "rombar": boolean(device.get("rombar"), true),
        "primaryGpu": boolean(device.get("x-vga"), false),
        "mdev": device.get("mdev"),
    })))
}
