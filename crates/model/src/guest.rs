//! A VM as Git declares it, whether it is to be a Talos node or a plain one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{LiveVm, Object, Properties, SchematicChoice, Settings, VmId, digest, family};

/// What Git has never declared stays as the template, or a person, set it.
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
    pub is_talos: bool,
    /// It is a node whose image has the guest agent, or of which Git does not tell.
    pub may_need_agent: bool,
    pub user_data: Option<Arc<crate::UserData>>,
    pub needs: Vec<crate::NeededVm>,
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
    /// The URL ends in `.img`, which some use for a qcow2 and others for a raw image.
    pub may_be_raw: bool,
    /// What the Image Factory must have been sent first.
    pub schematic: Option<SchematicChoice>,
    pub has_agent: bool,
}

/// What a VM would ask of its host at its next start, and does not ask now.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct HostNeeds<'a> {
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u64>,
    /// Each NIC's bridge, and its MTU if it has one that Proxmox heeds.
    pub nics: Vec<(&'a str, Option<u32>)>,
    pub pci_mappings: Vec<&'a str>,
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

    /// Those that its VM is not running on yet, or not with the MTU that Git declares.
    pub fn new_bridges<'a>(&'a self, vm: Option<&'a LiveVm>) -> impl Iterator<Item = &'a str> {
        self.new_nics(vm.filter(|vm| vm.running))
            .map(|(bridge, _)| bridge)
    }

    fn new_nics<'a>(
        &'a self,
        vm: Option<&'a LiveVm>,
    ) -> impl Iterator<Item = (&'a str, Option<u32>)> {
        self.bridges().filter_map(move |(slot, bridge)| {
            let live = |field| vm?.active.get(slot)?.get(field);
            let mtu = self.settings[slot].get("mtu");
            let is_new = live("bridge") != Some(bridge) || (mtu.is_some() && live("mtu") != mtu);
            let model = self.settings[slot].get("model").or(live("model"));
            let mtu = mtu.filter(|_| model.is_none_or(|model| model == "virtio"));
            is_new.then(|| (bridge, mtu.and_then(|mtu| mtu.parse().ok())))
        })
    }

    /// `vm` fills in what Git leaves out.
    pub fn vcpus(&self, vm: Option<&LiveVm>) -> u32 {
        vcpus(|key| self.settings.get(key).or_else(|| vm?.active.get(key)))
    }

    pub fn new_needs<'a>(&'a self, vm: &'a LiveVm) -> HostNeeds<'a> {
        let live_mib = vm.value("memory").and_then(|mib| mib.parse().ok());
        let mut pci_mappings = Vec::new();
        for (slot, device) in &self.settings {
            let live = vm.active.get(slot).and_then(|live| live.get("mapping"));
            if family(slot) == "hostpci" && device.get("mapping") != live {
                pci_mappings.extend(device.get("mapping"));
            }
        }
        HostNeeds {
            vcpus: Some(self.vcpus(Some(vm))).filter(|new| *new > vcpus(|key| vm.active.get(key))),
            memory_mib: self.memory_mib().filter(|new| Some(*new) > live_mib),
            nics: self.new_nics(Some(vm)).collect(),
            pci_mappings,
        }
    }

    pub fn kept_disks(&self) -> impl Iterator<Item = (&String, &Disk)> {
        self.disks.iter().filter(|(_, disk)| disk.retain)
    }

    /// Its `storage` has changed in Git, or a move that kedge began is not over.
    pub fn is_changing_storage(&self, vm: &LiveVm) -> bool {
        let (storage, is_begun) = match (&vm.mark, &vm.plain_mark) {
            (Some(mark), _) => (&mark.storage, mark.moving_disks),
            (None, Some(mark)) => (&mark.storage, mark.moving_disks),
            (None, None) => return false,
        };
        is_begun || *storage != self.storage
    }

    /// The data disks that the VM owns, and that are not on the storage which Git gives them.
    pub fn misplaced_disks<'a>(
        &'a self,
        vm: &'a LiveVm,
    ) -> impl Iterator<Item = (&'a String, &'a Disk)> {
        self.disks.iter().filter(|(slot, disk)| {
            vm.active.get(*slot).is_some_and(|live| {
                !disk.retain
                    && live.owner() == Some(vm.vmid)
                    && live.get("media") != Some("cdrom")
                    && live.storage() != Some(&disk.storage)
            })
        })
    }

    pub fn has_disks_to_move(&self, vm: &LiveVm) -> bool {
        self.is_changing_storage(vm) || self.misplaced_disks(vm).next().is_some()
    }

    /// The boot disk's first.
    pub fn storages(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.storage.as_str())
            .chain(self.disks.values().map(|disk| disk.storage.as_str()))
    }
}

fn vcpus<'a>(setting: impl Fn(&str) -> Option<&'a Properties>) -> u32 {
    let count = |key| setting(key)?.get("")?.parse::<u32>().ok();
    count("cores")
        .unwrap_or(1)
        .saturating_mul(count("sockets").unwrap_or(1))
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

    /// The same file as a raw image, if it may be one. Proxmox goes by the extension.
    pub fn as_raw(&self) -> Option<Self> {
        self.may_be_raw.then(|| Self {
            extension: "raw",
            may_be_raw: false,
            ..self.clone()
        })
    }

    /// Its volume, if that is among these.
    pub fn volume_among(&self, files: &BTreeSet<String>, storage: &str) -> Option<String> {
        let raw = self.as_raw().map(|raw| raw.volume(storage));
        std::iter::once(self.volume(storage))
            .chain(raw)
            .find(|volume| files.contains(volume))
    }
}
