//! What a VM that is built from today's Git has where Git says nothing.

use kedge_model::{
    Dependency, LiveVm, Properties, Seen, SettingName, Settings, VmSource, VmSpec, Wait,
};

use super::VmDiff;
use super::placement::USUAL_MEMORY_MIB;

const LEAST_TALOS_MEMORY_MIB: u64 = 1024;

/// What kedge's own VMs start from. Proxmox's defaults would boot neither Talos nor most cloud
/// images.
pub(super) fn default_hardware(disk: Properties, has_agent: bool) -> Settings {
    let memory = USUAL_MEMORY_MIB.to_string();
    let plain = [
        ("ostype", "l26"),
        ("cpu", "x86-64-v2-AES"),
        ("cores", "2"),
        ("memory", &memory),
        ("scsihw", "virtio-scsi-single"),
        ("serial0", "socket"),
    ];
    let plain = plain.into_iter().chain(has_agent.then_some(("agent", "1")));
    let plain = plain.map(|(key, value)| (key.to_owned(), Properties::plain(value)));
    plain
        .chain([("scsi0".to_owned(), disk.with("discard", "on"))])
        .collect()
}

pub fn template_hardware(disk: Properties, has_agent: bool) -> Settings {
    let mut settings = default_hardware(disk, has_agent);
    settings.insert("boot".into(), Properties::default().with("order", "scsi0"));
    settings
}

/// For a VM that kedge makes from an image or an ISO. The boot disk is under its key in marks.
pub(super) fn without_template(guest: &VmSpec) -> Settings {
    let has_agent = guest.source.download().is_some_and(|it| it.has_agent);
    let mut settings = default_hardware(Properties::default(), has_agent);
    let disk = settings.remove("scsi0").unwrap_or_default();
    settings.insert(SettingName::BOOT_DISK.into(), disk);
    let order = if guest.source.is_iso() {
        "scsi0;ide0"
    } else {
        "scsi0"
    };
    settings.insert("boot".into(), Properties::default().with("order", order));
    settings
}

fn of_template(guest: &VmSpec, template: &LiveVm) -> Settings {
    let mut settings = template.active.clone();
    if let Some((_, disk)) = template.boot_disk() {
        settings.insert(SettingName::BOOT_DISK.into(), disk.clone());
    }
    if !guest.is_talos {
        return settings;
    }
    // A template may count on Git for what Talos needs.
    let usual = without_template(guest);
    for key in ["cpu", "memory", "scsihw"] {
        if !template.value(key).is_some_and(|it| boots_talos(key, it)) {
            let value = settings.remove(key).unwrap_or_default();
            settings.insert(key.into(), value.overlaid(&usual[key]));
        }
    }
    settings
}

fn boots_talos(key: &str, value: &str) -> bool {
    match key {
        "cpu" => !["kvm32", "kvm64", "qemu32", "qemu64"].contains(&value),
        "memory" => value
            .parse()
            .is_ok_and(|mib: u64| mib >= LEAST_TALOS_MEMORY_MIB),
        "scsihw" => !value.starts_with("lsi"),
        _ => true,
    }
}

impl VmDiff<'_> {
    /// A template that has been deleted leaves kedge's own defaults.
    pub(super) fn baseline(&self) -> Result<Settings, Wait> {
        let VmSource::Template(vmid) = self.guest.source else {
            return Ok(without_template(self.guest));
        };
        let templates = &self.provisioner.proxmox_state.inventory.support_vms;
        let why = match templates.get(&vmid) {
            Some(Seen::Known(template)) => return Ok(of_template(self.guest, template)),
            Some(Seen::Absent) => return Ok(without_template(self.guest)),
            Some(Seen::Unknown(why)) => why.message.clone(),
            None => "it has not been read yet".into(),
        };
        Err(Dependency::Unreadable(format!("the template {vmid}"), why).into())
    }
}
