//! A VM's disks, NICs and PCI devices, in Proxmox's terms.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::Layers;
use crate::format::{self, Addressing, Options, Shorthand, Size};
use kedge_base::problem::Problem;
use kedge_model::{Disk, Properties, Sdn, Settings, VmId, family};

/// Whether a key is one of a kind's slots, as `net0` to `net31` are.
fn is_slot(key: &str, kinds: &[(&str, u8)]) -> bool {
    kinds.iter().any(|(kind, slots)| {
        (0..*slots).any(|slot| key.strip_prefix(kind) == Some(&slot.to_string()))
    })
}

fn bit(boolean: Option<bool>) -> Option<u8> {
    boolean.map(u8::from)
}

/// YAML's `true` and `false` are Proxmox's 1 and 0.
pub fn option_value(text: &str) -> &str {
    match text.trim() {
        "true" | "True" => "1",
        "false" | "False" => "0",
        text => text,
    }
}

/// `taken` are the fields that kedge has its own keys for, or must set itself.
fn with_options(own: Properties, options: &Options, taken: &str) -> Result<Properties, String> {
    let mut all = own;
    for (field, value) in options {
        if taken.split(' ').any(|own| own == field) {
            return Err(format!("`{field}` cannot be set among the options"));
        }
        let is_field = !field.is_empty()
            && field
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let value = option_value(value);
        if !is_field || value.is_empty() || value.contains([',', '\n']) {
            return Err(format!("`{field}` needs one value, without a comma"));
        }
        all = all.with(field, value);
    }
    Ok(all)
}

pub fn disk(
    entry: Option<&Shorthand<Size<30>, format::Disk>>,
    storage: &str,
) -> Result<Disk, String> {
    let short;
    let entry = match entry {
        Some(Shorthand::Full(entry)) => entry,
        size => {
            let size = if let Some(Shorthand::Short(size)) = size {
                Some(*size)
            } else {
                None
            };
            short = format::Disk {
                size,
                ..Default::default()
            };
            &short
        }
    };
    let word = |word: &Option<format::Identifier>| word.clone().map(|word| word.0);
    let options = Properties::default()
        .with_any("ssd", bit(entry.ssd))
        .with_any(
            "discard",
            entry.discard.map(|on| if on { "on" } else { "ignore" }),
        )
        .with_any("iothread", bit(entry.iothread))
        .with_any("backup", bit(entry.backup))
        .with_any("replicate", bit(entry.replicate))
        .with_any("cache", word(&entry.cache))
        .with_any("aio", word(&entry.aio))
        .with_any("serial", word(&entry.serial));
    let choices = [
        ("cache", "none writethrough writeback unsafe directsync"),
        ("aio", "native threads io_uring"),
    ];
    for (field, words) in choices {
        if options
            .get(field)
            .is_some_and(|value| !words.split(' ').any(|word| word == value))
        {
            return Err(format!("`{field}` is one of: {}", words.replace(' ', ", ")));
        }
    }
    if let Some(field) = ["bps", "bps_rd", "bps_wr"]
        .into_iter()
        .find(|field| entry.options.contains_key(*field))
    {
        return Err(format!(
            "Proxmox stores `{field}` as `m{field}`, so give that, in MB/s"
        ));
    }
    let taken = "file volume size media format import-from ssd discard iothread backup replicate cache aio serial";
    Ok(Disk {
        gib: entry.size.map(|size| size.0),
        least_gib: 0,
        storage: word(&entry.storage).unwrap_or_else(|| storage.to_owned()),
        options: with_options(options, &entry.options, taken)?,
        retain: entry.keep == Some(true),
    })
}

pub fn data_disks(
    vm: &format::Vm,
    storage: &str,
    layers: &Layers,
) -> Result<BTreeMap<String, Disk>, Problem> {
    let mut disks = BTreeMap::new();
    for (slot, entry) in &vm.disks {
        let disk =
            disk(Some(entry), storage).map_err(|why| layers.problem(&["disks", slot], why))?;
        check_data_disk(slot, &disk).map_err(|why| layers.problem(&["disks", slot], why))?;
        disks.insert(slot.clone(), disk);
    }
    Ok(disks)
}

fn check_data_disk(slot: &str, disk: &Disk) -> Result<(), &'static str> {
    if slot == "scsi0" {
        return Err("scsi0 is the boot disk, which `disk` describes");
    }
    if !is_slot(slot, &[("scsi", 31), ("virtio", 16), ("sata", 6)]) {
        return Err("a disk's slot is scsi1 to scsi30, virtio0 to virtio15, or sata0 to sata5");
    }
    if disk.gib.is_none() {
        return Err("a disk needs a `size`");
    }
    let has = |field| disk.options.get(field).is_some();
    match family(slot) {
        "virtio" if has("ssd") => Err("a virtio disk has no `ssd`"),
        "sata" if disk.retain => Err("a kept disk is on SCSI or virtio"),
        "sata" if has("iothread") => Err("a SATA disk has no `iothread`"),
        _ => Ok(()),
    }
}

/// What cloud-init tells a guest of one NIC.
pub fn addresses<A: Display, B: Display>(
    (ip, gateway): (Option<Addressing<A>>, Option<impl Display>),
    (ip6, gateway6): (Option<Addressing<B>>, Option<impl Display>),
) -> Properties {
    let fields = match ip {
        Some(Addressing::Fixed(ip)) => Properties::default().with("ip", ip).with_any("gw", gateway),
        Some(_) => Properties::default().with("ip", "dhcp"),
        None => Properties::default(),
    };
    match ip6 {
        Some(Addressing::Fixed(ip)) => fields.with("ip6", ip).with_any("gw6", gateway6),
        Some(Addressing::Dhcp) => fields.with("ip6", "dhcp"),
        Some(Addressing::Auto) => fields.with("ip6", "auto"),
        None => fields,
    }
}

/// Lays `nics` over what `settings` has from a cluster's `network`.
pub fn add_nics(
    settings: &mut Settings,
    vm: &format::Vm,
    sdn: &Sdn,
    layers: &Layers,
) -> Result<(), Problem> {
    for (slot, nic) in &vm.nics {
        let problem = |message: &str| layers.problem(&["nics", slot], message);
        let own = settings.remove(slot).unwrap_or_default();
        let own = own
            .with_any("bridge", nic.bridge.as_ref().map(|word| &word.0))
            .with_any("model", nic.model.as_ref().map(|word| &word.0))
            .with_any("tag", nic.vlan.map(|vlan| vlan.0))
            .with_any("mtu", nic.mtu.map(|mtu| mtu.0))
            .with_any("macaddr", nic.mac.as_ref().map(|mac| &mac.0))
            .with_any("firewall", bit(nic.firewall))
            .with_any("queues", nic.queues.map(|queues| queues.0));
        let taken = "bridge model tag mtu macaddr firewall queues virtio";
        let own = with_options(own, &nic.options, taken).map_err(|why| problem(&why))?;
        let addresses = addresses((nic.ip, nic.gateway), (nic.ip6, nic.gateway6));
        let key = slot.replace("net", "ipconfig");
        let lacks_address = |gateway: bool, field| gateway && addresses.get(field).is_none();
        if !is_slot(slot, &[("net", 32)]) {
            return Err(problem("a NIC's slot is net0 to net31"));
        }
        if own.get("bridge").is_none() {
            return Err(problem("a NIC needs a `bridge`"));
        }
        if lacks_address(nic.gateway.is_some(), "gw")
            || lacks_address(nic.gateway6.is_some(), "gw6")
        {
            return Err(problem("a gateway needs a fixed address beside it"));
        }
        if !addresses.is_empty() {
            if settings.contains_key(&key) {
                return Err(problem(
                    "a node's first addresses are its own `ip` and `ip6`",
                ));
            }
            settings.insert(key, addresses);
        }
        settings.insert(slot.clone(), own);
    }
    // On Proxmox VE 8, a NIC without an MTU does not take its bridge's.
    for nic in settings.values_mut().filter(|nic| nic.get("mtu").is_none()) {
        let is_virtio = nic.get("model").is_none_or(|model| model == "virtio");
        if !is_virtio {
            continue;
        }
        let mtu = nic
            .get("bridge")
            .and_then(|bridge| sdn.zone_field(bridge, "mtu"));
        *nic = nic.clone().with_any("mtu", mtu);
    }
    Ok(())
}

/// Proxmox puts a firewalled NIC on a bridge of its own, whose name must fit Linux's limit.
pub fn check_firewalls(settings: &Settings, vmid: VmId, layers: &Layers) -> Result<(), Problem> {
    const LONGEST_NAME: usize = 15;
    for (slot, nic) in settings {
        let Some(number) = slot.strip_prefix("net") else {
            continue;
        };
        let bridge = format!("fwbr{vmid}i{number}");
        if nic.get("firewall") == Some("1") && bridge.len() > LONGEST_NAME {
            let message = format!(
                "the VM could not start, since the name of its firewall's bridge, {bridge}, is too long for Linux"
            );
            return Err(layers.problem(&["nics", slot], message).hint(
                "use one of net0 to net9, or give a new VM a `vmid` of at most eight digits",
            ));
        }
    }
    Ok(())
}

pub const USE_A_MAPPING: &str =
    "add it under Datacenter > Resource Mappings, and give that name as `mapping`";

pub fn pci(vm: &format::Vm, layers: &Layers) -> Result<Settings, Problem> {
    let mut devices = Settings::new();
    for (slot, device) in &vm.pci {
        let problem = |message| layers.problem(&["pci", slot], message);
        let is_name = |name: &&String| {
            name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let (Some(mapping), None) = (device.mapping.as_ref().filter(is_name), &device.host) else {
            let message =
                "a device needs a `mapping`, since Proxmox lets no token pass one by its address";
            return Err(problem(message).hint(USE_A_MAPPING));
        };
        if !is_slot(slot, &[("hostpci", 16)]) {
            return Err(problem("a device's slot is hostpci0 to hostpci15"));
        }
        if device.pcie == Some(true)
            && !vm
                .machine
                .as_ref()
                .map_or(vm.template.is_some(), |it| it.contains("q35"))
        {
            return Err(problem("`pcie` needs `machine: q35`"));
        }
        let fields = Properties::default()
            .with("mapping", mapping)
            .with_any("pcie", bit(device.pcie))
            .with_any("rombar", bit(device.rombar))
            .with_any("x-vga", bit(device.primary_gpu))
            .with_any("mdev", device.mdev.as_ref().map(|word| &word.0));
        let taken = "host romfile mapping pcie rombar x-vga mdev";
        let fields = with_options(fields, &device.options, taken)
            .map_err(|why| layers.problem(&["pci", slot], why))?;
        devices.insert(slot.clone(), fields);
    }
    Ok(devices)
}
