//! A VM as Git declares it, whether it is to be a Talos node or a plain one.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{LiveVm, Object, Properties, SchematicChoice, Settings, VmId, digest};

/// What is left out stays as the template, or a person, set it.
#[derive(Debug, Clone)]
pub struct VmSpec {
    pub name: String,
    pub vmid: VmId,
    /// Where it is made. Without one, kedge chooses.
    pub host: Option<String>,
    /// What kedge may choose from. Empty for any.
    pub allowed_hosts: Vec<String>,
    /// VMs of one group are spread over the hosts.
    pub group: String,
    pub source: VmSource,
    pub storage: String,
    /// Every key of its config but those of volumes.
    pub settings: Settings,
    pub boot_disk: Disk,
    /// By slot.
    pub disks: BTreeMap<String, Disk>,
    /// The EFI and TPM volumes, as they are asked for. They are made once, and never compared.
    pub firmware: Settings,
    /// The VM that owns its kept disks, since destroying a VM erases all that it owns.
    pub disk_holder: VmId,
    pub pool: Option<String>,
    pub ha: bool,
    /// It is declared in an encrypted file, so the values of its settings are not shown.
    pub is_secret: bool,
}

/// What a new VM starts from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VmSource {
    /// One that a person made.
    Template(VmId),
    /// kedge makes a template of it.
    Image(Arc<Download>),
    Iso(Arc<Download>),
    /// An ISO that is in a storage already.
    Volume(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Disk {
    pub gib: Option<u64>,
    /// What it grows to if no size is declared.
    pub least_gib: u64,
    pub storage: String,
    pub options: Properties,
    pub retain: bool,
}

/// A file that a Proxmox host fetches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Download {
    pub url: String,
    /// The algorithm as Proxmox names it, and the sum.
    pub checksum: Option<(&'static str, String)>,
    /// Fit to be a VM's name.
    pub title: String,
    pub extension: &'static str,
    /// What the Image Factory must have been sent first.
    pub schematic: Option<SchematicChoice>,
    pub has_agent: bool,
}

/// The id of a VM that Git gives none. A VM is found again by it, so the recipe never changes.
pub fn derived_vmid<'a>(parts: impl IntoIterator<Item = &'a str>) -> VmId {
    let number = u64::from_str_radix(&digest(parts), 16).expect("a digest is hexadecimal");
    100_000_000 + (number % 899_999_000) as VmId
}

impl VmSpec {
    pub fn object(&self) -> Object {
        Object::Vm {
            node: self.name.clone(),
            vmid: self.vmid,
        }
    }

    pub fn memory_mib(&self) -> Option<u64> {
        self.settings.get("memory")?.get("")?.parse().ok()
    }

    /// None if Git does not say.
    pub fn is_uefi(&self) -> Option<bool> {
        Some(self.settings.get("bios")?.get("") == Some("ovmf"))
    }

    pub fn turns_agent_off(&self) -> bool {
        self.settings
            .get("agent")
            .is_some_and(|agent| agent.get("") == Some("0"))
    }

    pub fn bridges(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings
            .iter()
            .filter_map(|(key, nic)| Some((key.as_str(), nic.get("bridge")?)))
    }

    /// Those that its VM is not running on yet.
    pub fn new_bridges<'a>(&'a self, vm: Option<&'a LiveVm>) -> impl Iterator<Item = &'a str> {
        let live = move |slot: &str| vm.filter(|vm| vm.running)?.active.get(slot)?.get("bridge");
        self.bridges()
            .filter(move |(slot, bridge)| live(slot) != Some(*bridge))
            .map(|(_, bridge)| bridge)
    }

    pub fn kept_disks(&self) -> impl Iterator<Item = (&String, &Disk)> {
        self.disks.iter().filter(|(_, disk)| disk.retain)
    }

    /// The boot disk's first.
    pub fn storages(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.storage.as_str())
            .chain(self.disks.values().map(|disk| disk.storage.as_str()))
    }
}

impl VmSource {
    pub fn download(&self) -> Option<&Arc<Download>> {
        match self {
            Self::Image(download) | Self::Iso(download) => Some(download),
            Self::Template(_) | Self::Volume(_) => None,
        }
    }

    pub fn is_iso(&self) -> bool {
        matches!(self, Self::Iso(_) | Self::Volume(_))
    }
}

impl Disk {
    pub fn wanted_gib(&self) -> u64 {
        self.gib.unwrap_or(self.least_gib)
    }
}

impl Download {
    /// The kind of content that its storage must allow.
    pub fn content(&self) -> &'static str {
        if self.extension == "iso" {
            "iso"
        } else {
            "import"
        }
    }

    pub fn name(&self) -> String {
        let sum = self.checksum.as_ref().map_or("", |(_, sum)| sum);
        format!("{}-{}", self.title, digest([&self.url, sum]))
    }

    pub fn file(&self) -> String {
        format!("{}.{}", self.name(), self.extension)
    }

    pub fn volume(&self, storage: &str) -> String {
        format!("{storage}:{}/{}", self.content(), self.file())
    }
}
