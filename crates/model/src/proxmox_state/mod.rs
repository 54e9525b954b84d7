//! What was seen of a Proxmox cluster.

mod live_vm;
mod marked_vms;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kedge_base::problem::Problem;
pub use live_vm::{LiveVm, PAUSED_ON_REQUEST, PIN_SLOT, VmTask};
pub use marked_vms::{MarkedVm, MarkedVms, Nic, endpoint_address};

use crate::{
    Affinity, CephAnswer, Disarmed, Download, HaState, HaStatus, LiveSdn, Notes, OperatorHold,
    Rule, Seen, VmId, VmSource, VmSpec, VnetStates, derived_vmid,
};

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
    /// The VMs that it looks after.
    pub services: BTreeSet<VmId>,
    pub stopped_or_frozen: BTreeSet<VmId>,
    /// The VMs that it is moving, or will move back to a host that has left maintenance.
    pub moving: BTreeSet<VmId>,
    pub disarmed: Option<Disarmed>,
}

/// What making and moving VMs takes. Each part is read only while a VM needs it, and is empty
/// otherwise.
#[derive(Debug, Clone, Default)]
pub struct Inventory {
    /// By host.
    pub capacities: BTreeMap<String, Capacity>,
    pub manager: HaManager,
    pub storages: BTreeMap<String, Storage>,
    /// Git's, which every host will share once they are made.
    pub ceph_storages: BTreeSet<String>,
    /// The templates that kedge builds, those of VMs from which Git has dropped a setting, and the
    /// disk holders of disks.
    pub support_vms: BTreeMap<VmId, Seen<LiveVm>>,
    /// The volumes in the image storage, by host and kind of content.
    pub files: BTreeMap<(String, &'static str), Result<BTreeSet<String>, Problem>>,
    pub pools: BTreeSet<String>,
    pub vnets: VnetStates,
    /// What is applied, by zone.
    pub zone_mtus: Option<Result<BTreeMap<String, u32>, Problem>>,
    /// By host, each with its MTU if that is known.
    pub bridges: BTreeMap<String, Result<BTreeMap<String, Option<u32>>, Problem>>,
    /// The hosts on which each has a device.
    pub pci_mappings: Option<Result<BTreeMap<String, BTreeSet<String>>, Problem>>,
    /// The token may give a VM the host's CD drive.
    pub may_use_host_drive: bool,
    /// The VMs on which a shutdown, a migration or a disk's move is running, or may be.
    pub in_task: BTreeSet<VmId>,
    /// The VMs that are locked for a migration which no host is running.
    pub stale_locks: BTreeSet<VmId>,
    /// By host, for those in maintenance that are empty.
    pub ceph_answers: BTreeMap<String, Result<Vec<CephAnswer>, Problem>>,
    /// For each old template, whether a linked clone rests on it.
    pub has_linked_clone: BTreeMap<VmId, Result<bool, Problem>>,
    /// The token may delete files in the image storage.
    pub may_delete_images: bool,
    /// Those that run, of the VMs that one which is yet to be made needs. The cluster's list lags.
    pub running_needed: BTreeSet<VmId>,
    /// The site's seeds in the image storage, by host.
    pub seeds: BTreeMap<String, Result<BTreeSet<String>, Problem>>,
    /// Whether the guest agent answers, for each VM whose seed waits for that.
    pub agents: BTreeMap<VmId, Result<(), Problem>>,
}

/// What a host has. Zero while it does not say.
#[derive(Debug, Clone, Copy, Default)]
pub struct Capacity {
    pub memory_mib: u64,
    pub cpus: u32,
}

impl Capacity {
    pub fn has_too_few_cpus(&self, vcpus: u32) -> bool {
        self.cpus > 0 && self.cpus < vcpus
    }
}

#[derive(Debug, Clone, Default)]
pub struct Storage {
    pub is_shared: bool,
    pub content: BTreeSet<String>,
    /// Those on which it works.
    pub hosts: BTreeSet<String>,
    /// Those on which it is configured, and does not work.
    pub inactive_on: BTreeSet<String>,
    /// By host.
    pub free_bytes: BTreeMap<String, u64>,
}

/// What no single cluster owns.
#[derive(Debug, Clone)]
pub struct SharedState {
    pub proxmox_state: ProxmoxState,
    /// The plain VMs that Git declares.
    pub vms: BTreeMap<VmId, Seen<LiveVm>>,
    /// None while Git declares nothing of the kind.
    pub sdn: Option<Result<LiveSdn, Problem>>,
    pub ceph_pools: Option<Result<CephPools, Problem>>,
    /// The resource pools that are wanted, but that the token may not see.
    pub hidden_pools: BTreeMap<String, Problem>,
    /// The ids of the tasks that a step of any worker has been waiting on for long.
    pub slow_tasks: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct CephPools {
    /// One that has Ceph installed.
    pub host: String,
    pub pools: BTreeMap<String, Replicas>,
}

/// How many copies a Ceph pool keeps, and with how few it still takes writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Replicas {
    pub size: u8,
    pub min_size: u8,
}

/// A row of the cluster-wide list. Its name, status and memory lag by some seconds.
#[derive(Debug, Clone, PartialEq)]
pub struct VmSummary {
    pub host: String,
    pub name: Option<String>,
    pub running: bool,
    /// It runs, but its guest stands still.
    pub paused: bool,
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
pub struct HaResource {
    pub state: HaState,
    pub notes: Notes,
    /// On Proxmox VE 8, a person's list of hosts for it.
    pub group: Option<String>,
    /// The manager moves it to a host that its rule prefers, whenever it can.
    pub fails_back: bool,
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
        !self.inventory.capacities.is_empty() && !self.inventory.storages.contains_key(storage)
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
        let storage = self.inventory.storages.get(name);
        if storage.is_some_and(|storage| storage.inactive_on.contains(host)) {
            let problem = Problem::new(format!("the storage {name} is not active on {host}"));
            return Err(problem.hint(format!("`pvesm status` on {host} says why")));
        }
        match storage.filter(|storage| storage.hosts.contains(host)) {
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

    /// Why a VM is to be left alone. What kedge's own power cycle has caused is no such reason.
    pub fn hold_on(&self, vm: &LiveVm) -> Option<OperatorHold> {
        if let Some(hold) = vm.hold() {
            return Some(hold);
        }
        let own = vm.power_cycle().filter(|_| !vm.running);
        match self.ha_state(vm.vmid) {
            Some(HaState::Disabled) if own.is_some_and(|own| own.resets_ha) => None,
            Some(HaState::Disabled) if vm.is_stopped_for_maintenance() && !vm.running => None,
            Some(HaState::Ignored) if vm.bypasses_ha() => None,
            Some(state @ (HaState::Disabled | HaState::Ignored)) => {
                Some(OperatorHold::SetAsideInHa(state.clone()))
            }
            _ => (own.is_none() && self.is_in_ha_error(vm.vmid)).then_some(OperatorHold::HaError),
        }
    }

    pub fn ha_state(&self, vmid: VmId) -> Option<&HaState> {
        Some(&self.ha_resources.get(&vmid)?.state)
    }

    /// Until the manager has seen a `disabled` VM stopped, it would recover it if its host went down.
    pub fn is_ha_yet_to_disable(&self, vmid: VmId) -> bool {
        let manager = &self.inventory.manager;
        self.ha_state(vmid) == Some(&HaState::Disabled)
            && manager.disarmed.is_none()
            && !manager.stopped_or_frozen.contains(&vmid)
    }

    fn ha_status(&self, vmid: VmId) -> Option<&HaStatus> {
        self.listed.get(&vmid)?.ha_status.as_ref()
    }

    /// The HA manager has something in mind for it besides keeping it running.
    pub fn is_ha_at_work_on(&self, vmid: VmId) -> bool {
        self.ha_state(vmid)
            .is_some_and(|it| *it != HaState::Started)
            || self
                .ha_status(vmid)
                .is_some_and(|it| *it != HaStatus::Started)
    }

    /// The HA manager has given up on starting it.
    pub fn is_in_ha_error(&self, vmid: VmId) -> bool {
        self.ha_status(vmid) == Some(&HaStatus::Error)
    }

    /// The HA manager would record a request to start it, and do nothing.
    pub fn is_frozen_in_ha(&self, vmid: VmId) -> bool {
        match &self.inventory.manager.disarmed {
            Some(Disarmed::Ignore) => false,
            Some(_) => self.ha_resources.contains_key(&vmid),
            None => self.ha_status(vmid) == Some(&HaStatus::Freeze),
        }
    }

    /// The HA manager starts such a VM whenever it is stopped.
    pub fn is_left_to_ha(&self, vmid: VmId) -> bool {
        self.ha_state(vmid) == Some(&HaState::Started)
            && self.inventory.manager.disarmed != Some(Disarmed::Ignore)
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
