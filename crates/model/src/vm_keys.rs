//! All that kedge knows of each key of a VM's config. A key that is not listed takes a power cycle,
//! and may go under `options`.

use crate::family;

#[derive(Debug, Clone, Copy)]
pub struct VmKey {
    /// Without a slot's number: `scsi` stands for `scsi12`.
    pub name: &'static str,
    pub takes_effect: TakesEffect,
    pub in_git: InGit,
    /// For a list of fields, the one whose name may be left out, or `""` if there is none. None for
    /// a single value.
    pub unnamed_field: Option<&'static str>,
    /// What Proxmox assumes when the key is not set.
    pub default: Option<&'static str>,
    /// An earlier commit may have had it in an encrypted file, so its live value is never shown.
    pub is_free_text: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TakesEffect {
    AtOnce,
    /// Proxmox takes it at once, but the guest sees it only at its next cold start.
    ThroughCloudInit,
    /// It needs a power cycle, or would cut the guest's link.
    OnColdStart,
}

/// How a site declares it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InGit {
    /// Under `options`, even if kedge also has a key of its own for it.
    UnderOptions,
    /// Only under these keys of kedge's own.
    Under(&'static str),
    /// Proxmox lets no token set it.
    RootOnly,
    /// It is kedge's own, Proxmox's own, unreadable once set, or no key of the config at all.
    Never,
}

const SAME_NAME: &str = "the key of that name";
const DISKS: &str = "`disk`, `disks` and `iso`";

const KEYS: &[VmKey] = &[
    at_once("name").never(),
    at_once("tags").under(SAME_NAME),
    at_once("onboot").under(SAME_NAME).default("0"),
    at_once("protection").under(SAME_NAME).default("0"),
    at_once("startup").under(SAME_NAME).fields("order"),
    at_once("shares"),
    at_once("cpulimit").default("0"),
    at_once("cpuunits"),
    at_once("vmstatestorage"),
    at_once("migrate_downtime"),
    at_once("migrate_speed"),
    cloud_init("ipconfig").under("`nics`").fields(""),
    cloud_init("nameserver").under("`dns`"),
    cloud_init("searchdomain").under("`domain`").free_text(),
    cloud_init("ciuser").under("`user`").free_text(),
    cloud_init("sshkeys").under("`sshKeys`"),
    cloud_init("cicustom").fields("").free_text(),
    cloud_init("citype"),
    cloud_init("ciupgrade"),
    cold("cpu")
        .under(SAME_NAME)
        .fields("cputype")
        .default("kvm64"),
    cold("cores").under(SAME_NAME).default("1"),
    cold("sockets").under(SAME_NAME).default("1"),
    cold("memory")
        .under(SAME_NAME)
        .fields("current")
        .default("512"),
    cold("balloon").under(SAME_NAME),
    cold("machine")
        .under(SAME_NAME)
        .fields("type")
        .default("pc"),
    at_once("pool").under(SAME_NAME),
    cold("bios").under("`uefi`").default("seabios"),
    cold("efidisk").under("`uefi`").fields("file"),
    cold("tpmstate").under("`tpm`").fields("file"),
    cold("hostpci").under("`pci`").fields("host"),
    cold("net").under("`nics`").fields(""),
    cold("scsi").under(DISKS).fields("file"),
    cold("virtio").under(DISKS).fields("file"),
    cold("sata").under(DISKS).fields("file"),
    cold("ide").under(DISKS).fields("file"),
    cold("unused").under(DISKS).fields("file"),
    cold("cdrom").under(DISKS),
    cold("acpi").default("1"),
    cold("agent").fields("enabled").default("0"),
    cold("audio").fields(""),
    cold("boot").fields(""),
    cold("hotplug").default("1"),
    cold("kvm").default("1"),
    cold("numa").fields("").default("0"),
    cold("rng").fields("source"),
    cold("scsihw").default("lsi"),
    cold("smbios").fields("").free_text(),
    cold("tablet").default("1"),
    cold("usb").fields("host"),
    cold("vga").fields("type"),
    cold("virtiofs").fields("dirid"),
    cold("watchdog").fields("model"),
    cold("affinity").root_only(),
    cold("amd-sev").root_only().fields("type"),
    cold("arch").root_only(),
    cold("args").root_only(),
    cold("hookscript").root_only(),
    cold("hugepages").root_only(),
    cold("intel-tdx").root_only().fields("type"),
    cold("ivshmem").root_only(),
    cold("keephugepages").root_only(),
    cold("lock").root_only(),
    cold("parallel").root_only(),
    cold("spice_enhancements").root_only().fields(""),
    cold("archive").never(),
    cold("cipassword").never(),
    cold("delete").never(),
    cold("description").never(),
    cold("digest").never(),
    cold("force").never(),
    cold("meta").never(),
    cold("node").never(),
    cold("revert").never(),
    cold("skiplock").never(),
    cold("start").never(),
    cold("storage").never(),
    cold("template").never(),
    cold("vmgenid").never(),
    cold("vmid").never(),
];

const fn cold(name: &'static str) -> VmKey {
    VmKey {
        name,
        takes_effect: TakesEffect::OnColdStart,
        in_git: InGit::UnderOptions,
        unnamed_field: None,
        default: None,
        is_free_text: false,
    }
}

const fn at_once(name: &'static str) -> VmKey {
    VmKey {
        takes_effect: TakesEffect::AtOnce,
        ..cold(name)
    }
}

const fn cloud_init(name: &'static str) -> VmKey {
    VmKey {
        takes_effect: TakesEffect::ThroughCloudInit,
        ..cold(name)
    }
}

impl VmKey {
    pub fn of(key: &str) -> Self {
        let name = family(key);
        KEYS.iter()
            .find(|known| known.name == name)
            .copied()
            .unwrap_or(cold(""))
    }

    const fn under(self, keys: &'static str) -> Self {
        Self {
            in_git: InGit::Under(keys),
            ..self
        }
    }

    const fn root_only(self) -> Self {
        Self {
            in_git: InGit::RootOnly,
            ..self
        }
    }

    const fn never(self) -> Self {
        Self {
            in_git: InGit::Never,
            ..self
        }
    }

    const fn fields(self, unnamed: &'static str) -> Self {
        Self {
            unnamed_field: Some(unnamed),
            ..self
        }
    }

    const fn default(self, value: &'static str) -> Self {
        Self {
            default: Some(value),
            ..self
        }
    }

    const fn free_text(self) -> Self {
        Self {
            is_free_text: true,
            ..self
        }
    }
}

/// What Proxmox assumes for a field of a key that leaves it out. The field `""` is the key's own
/// value.
pub fn default_of(key: &str, field: &str) -> Option<&'static str> {
    match field {
        // `numa0` is a device, and has nothing of the default of `numa`.
        "" if family(key) == key => VmKey::of(key).default,
        "backup" | "replicate" | "rombar" => Some("1"),
        "ssd" | "discard" | "iothread" | "firewall" | "link_down" | "pcie" | "x-vga" => Some("0"),
        "cache" => Some("none"),
        _ => None,
    }
}
