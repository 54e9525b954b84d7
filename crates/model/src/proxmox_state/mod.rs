//! What was seen of a Proxmox cluster.

mod marked_vms;

use crate::{HaState, HaStatus, OperatorHold, VmLock};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use marked_vms::{MarkedVm, MarkedVms, Nic, endpoint_address};

use super::{
    Affinity, Download, LiveSdn, Mark, Notes, PlainKind, PlainMark, Properties, Rule, Seen,
    Settings, VmId, VmSource, VmSpec, VnetStates, derived_vmid, family,
};
use kedge_base::problem::Problem;

/// What a quorate Proxmox cluster holds. Each cluster gets a copy, so the lists that grow with the
/// site are shared.
#[derive(Debug, Clone, Default)]
pub struct ProxmoxState {
    /// Whether each host is online.
    pub hosts: BTreeMap<String, bool>,
    pub listed: Arc<BTreeMap<VmId, VmSummary>>,
    /// VMs with this site's mark at ids that Git no longer declares.
    pub undeclared_vms: Vec<LiveVm>,
    /// Every marked VM, of any site. Empty while each VM that Git declares is there.
    pub marked_vms: Arc<MarkedVms>,
    pub ha_resources: Arc<BTreeMap<VmId, HaResource>>,
    /// None on Proxmox VE 8, which has no rules.
    pub ha_rules: Arc<Option<Vec<HaRule>>>,
    pub inventory: Inventory,
}

/// What the HA manager had in mind at the end of one round.
#[derive(Debug, Clone, Default)]
pub struct HaManager {
    /// How many it knows.
    pub hosts: usize,
    pub in_maintenance: BTreeSet<String>,
    /// The VMs that it is moving, or will move back to a host that has left maintenance.
    pub moving: BTreeSet<VmId>,
}

/// What making and moving VMs takes. Each part is read only while a VM needs it, and is empty
/// otherwise.
#[derive(Debug, Clone, Default)]
pub struct Inventory {
    /// By host.
    pub memory_mib: BTreeMap<String, u64>,
    pub manager: HaManager,
    pub storages: BTreeMap<String, Storage>,
    /// Git's, which every host will share once they are made.
    pub ceph_storages: BTreeSet<String>,
    /// The templates that kedge builds, and the disk holders of disks.
    pub support_vms: BTreeMap<VmId, Seen<LiveVm>>,
    /// The volumes in the image storage, by host and kind of content.
    pub files: BTreeMap<(String, &'static str), Result<BTreeSet<String>, Problem>>,
    pub pools: BTreeSet<String>,
    pub vnets: VnetStates,
}

#[derive(Debug, Clone, Default)]
pub struct Storage {
    pub is_shared: bool,
    pub content: BTreeSet<String>,
    pub hosts: BTreeSet<String>,
}

/// What no single cluster owns.
#[derive(Debug, Clone)]
pub struct SharedState {
    pub proxmox_state: ProxmoxState,
    /// The plain VMs that Git declares.
    pub vms: BTreeMap<VmId, Seen<LiveVm>>,
    /// None while Git declares nothing of the kind.
    pub sdn: Option<Result<LiveSdn, Problem>>,
    pub ceph_pools: Option<Result<BTreeMap<String, Replicas>, Problem>>,
    /// The resource pools that are wanted, but that the token may not see.
    pub hidden_pools: BTreeMap<String, Problem>,
}

/// How many copies a Ceph pool keeps, and with how few it still takes writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Replicas {
    pub size: u8,
    pub min_size: u8,
}

/// A row of the cluster-wide list. Its name, status and memory lag by some seconds.
#[derive(Debug, Clone)]
pub struct VmSummary {
    pub host: String,
    pub name: Option<String>,
    pub running: bool,
    pub container: bool,
    pub is_template: bool,
    pub memory_mib: u64,
    pub pool: Option<String>,
    /// A clone or a create is under way, or was cut short. A clone is then still on its source's
    /// host.
    pub is_half_made: bool,
    pub ha_status: Option<HaStatus>,
    /// It is not declared, and its config could not be read to see whose it is.
    pub unread: bool,
}

#[derive(Debug, Clone)]
pub struct LiveVm {
    pub vmid: VmId,
    pub host: String,
    pub digest: String,
    pub notes: Notes,
    /// Only a mark made for this vmid: a copy of a VM is foreign.
    pub mark: Option<Mark>,
    /// Likewise, for a VM that is no Talos node.
    pub plain_mark: Option<PlainMark>,
    pub active: Settings,
    /// What the next cold start changes. None deletes the key.
    pub pending: BTreeMap<String, Option<Properties>>,
    pub running: bool,
    /// Read only for a plain VM.
    pub uptime: Option<Duration>,
    /// A clone or create task is still writing it.
    pub cloning: bool,
}

#[derive(Debug, Clone)]
pub struct HaResource {
    pub state: HaState,
    pub notes: Notes,
    /// On Proxmox VE 8, a person's list of hosts for it.
    pub group: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HaRule {
    pub name: String,
    pub affinity: Affinity,
    /// Service ids such as `vm:100`.
    pub resources: BTreeSet<String>,
    pub disabled: bool,
    pub notes: Notes,
    /// Why Proxmox does not enforce it.
    pub errors: Option<String>,
    pub digest: Option<String>,
}

impl ProxmoxState {
    /// Proxmox VE 9 has them, and 8 does not.
    pub fn has_ha_rules(&self) -> bool {
        self.ha_rules.is_some()
    }

    /// It came in the same release as HA rules.
    pub fn has_sdn_lock(&self) -> bool {
        self.has_ha_rules()
    }

    pub fn is_online(&self, host: &str) -> bool {
        self.hosts.get(host) == Some(&true)
    }

    pub fn online_hosts(&self) -> impl Iterator<Item = &String> {
        self.hosts
            .iter()
            .filter(|(_, online)| **online)
            .map(|(host, _)| host)
    }

    pub fn has_pool(&self, pool: &str) -> bool {
        self.inventory.pools.contains(pool)
            || self
                .listed
                .values()
                .any(|listed| listed.pool.as_deref() == Some(pool))
    }

    /// False while the storages have not been read.
    pub fn lacks_storage(&self, storage: &str) -> bool {
        !self.inventory.memory_mib.is_empty() && !self.inventory.storages.contains_key(storage)
    }

    pub fn is_shared(&self, storage: &str) -> bool {
        self.inventory
            .storages
            .get(storage)
            .map_or(self.inventory.ceph_storages.contains(storage), |live| {
                live.is_shared
            })
    }

    /// False while the storages have not been read.
    pub fn is_local(&self, storage: &str) -> bool {
        self.inventory
            .storages
            .get(storage)
            .is_some_and(|storage| !storage.is_shared)
    }

    /// None unless they tie a VM to one host.
    pub fn host_of_kept_disks(&self, guest: &VmSpec) -> Option<&String> {
        let disk_holder = self.listed.get(&guest.disk_holder)?;
        guest
            .kept_disks()
            .any(|(_, disk)| self.is_local(&disk.storage))
            .then_some(&disk_holder.host)
    }

    /// A storage that has not been read counts as there.
    pub fn has_storages(&self, guest: &VmSpec, host: &str) -> bool {
        guest.storages().all(|storage| {
            self.inventory
                .storages
                .get(storage)
                .is_none_or(|it| it.hosts.contains(host))
        })
    }

    pub fn check_host(&self, host: &str) -> Result<(), Problem> {
        let unknown = || {
            Problem::new(format!("Proxmox has no host {host}"))
                .suggest(host, self.hosts.keys().map(String::as_str))
        };
        self.hosts.get(host).map(drop).ok_or_else(unknown)
    }

    pub fn check_storage(&self, name: &str, host: &str, content: &str) -> Result<(), Problem> {
        match self
            .inventory
            .storages
            .get(name)
            .filter(|storage| storage.hosts.contains(host))
        {
            Some(storage) if storage.content.contains(content) => Ok(()),
            Some(storage) => {
                let all = storage
                    .content
                    .iter()
                    .map(String::as_str)
                    .chain([content])
                    .collect::<Vec<_>>()
                    .join(",");
                let problem =
                    Problem::new(format!("the storage {name} takes no `{content}` content"));
                Err(problem.hint(format!(
                    "name another; or if it holds files, run `pvesm set {name} --content {all}`"
                )))
            }
            None => {
                let message = format!(
                    "{host} has no storage {name}, or the token lacks Datastore.Audit on /storage/{name}"
                );
                Err(Problem::new(message).suggest(
                    name,
                    self.inventory
                        .storages
                        .keys()
                        .map(String::as_str)
                        .filter(|it| *it != name),
                ))
            }
        }
    }

    /// Why a VM is to be left alone.
    pub fn hold_on(&self, vm: &LiveVm) -> Option<OperatorHold> {
        if let Some(hold) = vm.hold() {
            return Some(hold);
        }
        if let Some(resource) = self.ha_resources.get(&vm.vmid)
            && matches!(resource.state, HaState::Disabled | HaState::Ignored)
        {
            return Some(OperatorHold::SetAsideInHa(resource.state.clone()));
        }
        (self.listed.get(&vm.vmid)?.ha_status == Some(HaStatus::Error))
            .then_some(OperatorHold::HaError)
    }

    /// The HA manager starts such a VM whenever it is stopped.
    pub fn is_left_to_ha(&self, vmid: VmId) -> bool {
        self.ha_resources
            .get(&vmid)
            .is_some_and(|ha| ha.state == HaState::Started)
    }

    /// The online hosts on which a VM that is yet to be made could be.
    pub fn hosts_for<'a>(&'a self, guest: &'a VmSpec) -> impl Iterator<Item = &'a String> {
        self.online_hosts().filter(move |host| match &guest.host {
            Some(own) => own == *host,
            None => {
                (guest.allowed_hosts.is_empty() || guest.allowed_hosts.contains(host))
                    && self.has_storages(guest, host)
            }
        })
    }

    /// The template that a VM on this host is cloned from. Only one on shared storage serves every
    /// host.
    pub fn template_for(&self, site: &str, guest: &VmSpec, host: &str) -> Option<VmId> {
        let built = |image: &Download| {
            let host = if self.is_shared(&guest.storage) {
                ""
            } else {
                host
            };
            derived_vmid([site, "template", &image.file(), &guest.storage, host])
        };
        match &guest.source {
            VmSource::Template(vmid) => Some(*vmid),
            VmSource::Image(image) => Some(built(image)),
            VmSource::Iso(_) | VmSource::Volume(_) => None,
        }
    }
}

impl LiveVm {
    pub fn value(&self, key: &str) -> Option<&str> {
        self.active.get(key)?.get("")
    }

    pub fn plain_mark_of(&self, site: &str, kind: PlainKind) -> Option<&PlainMark> {
        self.plain_mark
            .as_ref()
            .filter(|mark| mark.site == site && mark.kind == kind)
    }

    pub fn uuid(&self) -> Option<&str> {
        self.active.get("smbios1")?.get("uuid")
    }

    pub fn mac(&self) -> Option<&str> {
        self.active.get("net0")?.get("macaddr")
    }

    /// The hold that its own config shows. `ProxmoxState::hold_on` also asks HA.
    pub fn hold(&self) -> Option<OperatorHold> {
        if let Some(lock) = self.lock() {
            return Some(OperatorHold::Locked(lock));
        }
        let tags = self.active.get("tags")?.words();
        tags.iter()
            .any(|tag| tag == "kedge-hold")
            .then_some(OperatorHold::Tagged)
    }

    pub fn is_half_made(&self) -> bool {
        self.lock().is_some_and(|lock| lock.is_being_made())
    }

    pub fn lock(&self) -> Option<VmLock> {
        self.value("lock").map(VmLock::from)
    }

    pub fn is_template(&self) -> bool {
        self.value("template") == Some("1")
    }

    pub fn is_protected(&self) -> bool {
        self.value("protection") == Some("1")
    }

    /// What is in a slot, or will be after the next cold start.
    pub fn device(&self, key: &str) -> Option<&Properties> {
        self.active
            .get(key)
            .or_else(|| self.pending.get(key)?.as_ref())
    }

    /// The volumes that hold data: not CD-ROMs, the cloud-init drive or firmware state.
    pub fn disks(&self) -> impl Iterator<Item = (&str, &Properties)> {
        let is_disk =
            |key: &str| ["scsi", "virtio", "sata", "ide", "unused"].contains(&family(key));
        let pending = self
            .pending
            .iter()
            .filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let all = self
            .active
            .iter()
            .chain(pending.filter(|(key, _)| !self.active.contains_key(*key)));
        all.map(|(key, disk)| (key.as_str(), disk))
            .filter(move |(key, disk)| is_disk(key) && disk.get("media") != Some("cdrom"))
    }

    pub fn boot_disk(&self) -> Option<(&str, &Properties)> {
        let order = self
            .active
            .get("boot")
            .and_then(|boot| boot.get("order"))
            .unwrap_or_default();
        let mut candidates = order
            .split(';')
            .chain(["scsi0", "virtio0", "sata0", "ide0"]);
        candidates.find_map(|wanted| self.disks().find(|(key, _)| *key == wanted))
    }
}

impl HaRule {
    /// Containers count too, since they share the VMs' ids.
    pub fn rule(&self) -> Rule {
        let members = self
            .resources
            .iter()
            .filter_map(|sid| sid.split_once(':')?.1.parse().ok());
        Rule {
            name: self.name.clone(),
            members: members.collect(),
            affinity: self.affinity.clone(),
        }
    }
}
