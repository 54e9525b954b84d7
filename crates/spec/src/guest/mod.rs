//! A VM's keys, checked, as a `VmSpec`. Talos nodes and plain VMs share this.

mod devices;
mod layers;
mod options;

use std::net::IpAddr;

pub use devices::addresses;
pub use layers::Layers;

use super::format::{self, Identifier, Shorthand, Size};
use kedge_base::problem::Problem;
use kedge_model::{Properties, Sdn, Settings, VmId, VmSource, VmSpec, derived_vmid};

/// The settings that nodes and plain VMs declare under different keys.
pub struct VmInputs<'a> {
    pub site: &'a str,
    pub name: &'a str,
    pub vmid: VmId,
    pub host: Option<&'a Identifier>,
    pub allowed_hosts: &'a [Identifier],
    pub group: String,
    pub base: VmSource,
    pub settings: Settings,
    pub ha: bool,
    /// Talos brings Secure Boot keys of its own, and an image that is too small to run in.
    pub is_talos: bool,
    pub may_need_agent: bool,
}

const LEAST_TALOS_DISK_GIB: u64 = 20;

pub fn read(
    inputs: VmInputs,
    vm: &format::Vm,
    layers: &Layers,
    sdn: &Sdn,
) -> Result<VmSpec, Problem> {
    let VmInputs {
        site,
        name,
        vmid,
        base,
        mut settings,
        is_talos,
        ..
    } = inputs;
    let missing = || {
        layers
            .problem(&["storage"], "every VM needs one")
            .hint("name the Proxmox storage for its disks")
    };
    let storage = vm.storage.clone().ok_or_else(missing)?.0;
    if base == VmSource::Template(vmid) {
        return Err(layers.problem(&["template"], format!("this is the id of {name} itself")));
    }
    let (guest, least) = if is_talos {
        ("Talos", 512)
    } else {
        ("a guest", 65)
    };
    if let Some(memory) = vm
        .memory
        .map(|size| size.0)
        .filter(|memory| *memory < least)
    {
        let problem = layers.problem(&["memory"], format!("{guest} cannot boot in {memory} MiB"));
        return Err(problem.hint(format!(
            "a bare number counts MiB; did you mean {memory}GiB?"
        )));
    }
    let mut boot_disk =
        devices::disk(vm.disk.as_ref(), &storage).map_err(|why| layers.problem(&["disk"], why))?;
    if boot_disk.retain || boot_disk.storage != storage {
        return Err(layers.problem(
            &["disk"],
            "the boot disk is on the VM's `storage`, and goes with the VM",
        ));
    }
    if is_talos && !matches!(base, VmSource::Template(_)) {
        boot_disk.least_gib = LEAST_TALOS_DISK_GIB;
    } else if base.is_iso() && boot_disk.gib.is_none() {
        return Err(layers.problem(
            &["disk"],
            "a VM that boots from an ISO needs a size for its disk",
        ));
    }
    settings.insert(
        "name".into(),
        Properties::plain(vm.name.as_ref().map_or(name, |own| &own.0)),
    );
    settings.extend(single_value_keys(vm, layers)?);
    settings.extend(devices::pci(vm, layers)?);
    devices::add_nics(&mut settings, vm, sdn, layers)?;
    devices::check_firewalls(&settings, vmid, layers)?;
    options::add(&mut settings, &vm.options, layers)?;
    Ok(VmSpec {
        name: name.to_owned(),
        vmid,
        host: inputs.host.map(|host| host.0.clone()),
        allowed_hosts: inputs
            .allowed_hosts
            .iter()
            .map(|host| host.0.clone())
            .collect(),
        group: inputs.group,
        source: base,
        settings,
        boot_disk,
        disks: devices::data_disks(vm, &storage, layers)?,
        firmware: firmware(vm, &storage, is_talos),
        disk_holder: derived_vmid([site, "keeper", name]),
        pool: vm.pool.clone().map(|pool| pool.0),
        ha: inputs.ha,
        is_secret: layers.is_encrypted(),
        is_talos,
        may_need_agent: inputs.may_need_agent,
        user_data: None,
        needs: Vec::new(),
        storage,
    })
}

/// What cloud-init tells a guest of name servers.
pub fn resolver(dns: &[IpAddr], domain: Option<&Identifier>) -> Settings {
    let mut settings = Settings::new();
    if !dns.is_empty() {
        let servers: Vec<_> = dns.iter().map(ToString::to_string).collect();
        settings.insert("nameserver".into(), Properties::plain(servers.join(" ")));
    }
    if let Some(domain) = domain {
        settings.insert("searchdomain".into(), Properties::plain(&domain.0));
    }
    settings
}

/// An ISO that is in a storage already.
pub fn iso_volume(text: &str, layers: &Layers) -> Result<VmSource, Problem> {
    let parts = text
        .split_once(":iso/")
        .filter(|(_, file)| !file.is_empty() && !file.contains([',', '/', '\n']));
    let is_volume =
        parts.is_some_and(|(storage, _)| Identifier::try_from(storage.to_owned()).is_ok());
    if !is_volume {
        return Err(layers.problem(&["iso"], "expected a volume, such as local:iso/system.iso"));
    }
    Ok(VmSource::Volume(text.to_owned()))
}

fn has_uefi(vm: &format::Vm) -> Option<bool> {
    vm.uefi.or(vm.secure_boot.filter(|on| *on))
}

fn firmware(vm: &format::Vm, storage: &str, is_talos: bool) -> Settings {
    let volume = Properties::plain(format!("{storage}:1"));
    let has_keys = u8::from(vm.secure_boot == Some(true) && !is_talos);
    let mut settings = Settings::new();
    if has_uefi(vm) == Some(true) {
        settings.insert(
            "efidisk0".into(),
            volume
                .clone()
                .with("efitype", "4m")
                .with("pre-enrolled-keys", has_keys),
        );
    }
    if vm.tpm == Some(true) {
        settings.insert("tpmstate0".into(), volume.with("version", "v2.0"));
    }
    settings
}

fn single_value_keys(vm: &format::Vm, layers: &Layers) -> Result<Settings, Problem> {
    if vm.secure_boot == Some(true) && vm.uefi == Some(false) {
        return Err(layers.problem(&["secureBoot"], "Secure Boot needs UEFI"));
    }
    let tags = vm
        .tags
        .iter()
        .flatten()
        .map(|tag| tag.0.as_str())
        .collect::<Vec<_>>()
        .join(";");
    let tags = Properties::plain(tags).words();
    if tags.iter().any(|tag| tag == "kedge-hold") {
        let problem = layers.problem(
            &["tags"],
            "with `kedge-hold`, kedge would stop at its own VM",
        );
        return Err(problem.hint("set that tag in Proxmox, for as long as you work on the VM"));
    }
    let startup = vm.startup.as_ref().map(|startup| match startup {
        Shorthand::Short(order) => Properties::plain(order.0),
        Shorthand::Full(full) => Properties::default()
            .with_any("", full.order)
            .with_any("up", full.up)
            .with_any("down", full.down),
    });
    let bit = |boolean: Option<bool>| boolean.map(|on| Properties::plain(u8::from(on)));
    let declared = [
        (
            "cpu",
            vm.cpu.as_ref().map(|cpu| Properties::parse("cpu", cpu)),
        ),
        ("cores", vm.cores.map(Properties::plain)),
        ("sockets", vm.sockets.map(Properties::plain)),
        ("numa", bit(vm.numa)),
        ("memory", vm.memory.map(|size| Properties::plain(size.0))),
        (
            "balloon",
            balloon(vm)
                .map_err(|why| layers.problem(&["balloon"], why))?
                .map(Properties::plain),
        ),
        (
            "machine",
            vm.machine
                .as_ref()
                .map(|machine| Properties::parse("machine", machine)),
        ),
        (
            "bios",
            has_uefi(vm).map(|on| Properties::plain(if on { "ovmf" } else { "seabios" })),
        ),
        ("agent", bit(vm.agent)),
        ("onboot", bit(vm.onboot)),
        ("startup", startup.filter(|startup| !startup.is_empty())),
        ("protection", bit(vm.protection)),
        (
            "tags",
            (!tags.is_empty()).then(|| Properties::plain(tags.join(";"))),
        ),
    ];
    Ok(declared
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)))
        .collect())
}

/// The least memory that the balloon leaves, or 0 for no balloon.
fn balloon(vm: &format::Vm) -> Result<Option<u64>, String> {
    let Some(text) = &vm.balloon else {
        return Ok(None);
    };
    let least = if ["0", "false"].contains(&text.as_str()) {
        0
    } else {
        Size::<20>::try_from(text.clone())?.0
    };
    match vm.memory {
        Some(memory) if least > memory.0 => Err(format!(
            "the balloon cannot leave more than the {} MiB of `memory`",
            memory.0
        )),
        _ => Ok(Some(least)),
    }
}
