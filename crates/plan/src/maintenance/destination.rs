//! Where a VM could be migrated to, and if nowhere, why.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kedge_base::problem::Problem;
use kedge_model::{
    Affinity, HaRule, Health, LiveVm, Migration, Operator, Plan, Queued, Rule, VmId, Wait, family,
    is_drive,
};

use super::Maintenance;
use crate::own_vms::OwnVm;

/// How many hosts' reasons are given.
const NAMED: usize = 3;

/// Where the VMs that go first in this plan will be.
pub type Planned = BTreeMap<VmId, String>;

pub enum Obstacle {
    /// It may pass, or cannot be judged, so nothing is stopped for it.
    Passing(Wait),
    Lasting(Reason),
}

#[derive(Clone)]
pub struct Reason {
    pub why: String,
    /// What would let it move.
    pub help: &'static str,
}

fn lasting<T>(why: String, help: &'static str) -> Result<T, Obstacle> {
    Err(Obstacle::Lasting(Reason { why, help }))
}

fn not_ready<T>(host: &str, why: String) -> Result<T, Obstacle> {
    let host = host.to_owned();
    Err(Obstacle::Passing(Health::HostNotReady { host, why }.into()))
}

impl Maintenance<'_> {
    /// Its own host first, then what its rule prefers, then away from its kind, then the most room.
    pub(super) fn destination(
        &self,
        own: &OwnVm,
        planned: &Planned,
    ) -> Result<Migration, Obstacle> {
        let party = self.party(own, planned)?;
        let mut open = Vec::new();
        let mut passing = None;
        let mut reasons = Vec::new();
        let manager = &self.proxmox_state.inventory.manager;
        for host in self.proxmox_state.online_hosts() {
            if self.provisioner.is_listed(host) || manager.in_maintenance.contains(host) {
                continue;
            }
            match self.migration_of(own, &party, host, planned) {
                Ok(migration) => open.push(migration),
                Err(Obstacle::Passing(wait)) => passing = Some(wait),
                Err(Obstacle::Lasting(reason)) => reasons.push(reason),
            }
        }
        let home = own.vm.evacuation().map(|record| &record.from);
        let best = open.into_iter().min_by_key(
            |Migration {
                 target, spare_mib, ..
             }| {
                let alike = self.vms.all.iter().filter(|peer| {
                    peer.is_control_plane() == own.is_control_plane()
                        && self.host_of(peer.vm.vmid, planned) == Some(target)
                });
                let mut rules = self.rules_of(own.vm.vmid);
                let rank = rules.find_map(|rule| rule.affinity.ranks()?.get(target));
                (
                    home != Some(target),
                    Reverse(rank),
                    alike.count(),
                    Reverse(*spare_mib),
                )
            },
        );
        match (best, passing, reasons.first()) {
            (Some(best), ..) => Ok(best),
            (None, Some(wait), _) => Err(Obstacle::Passing(wait)),
            (None, None, Some(first)) => {
                let named: Vec<_> = reasons.iter().take(NAMED).map(|it| &*it.why).collect();
                lasting(named.join("; "), first.help)
            }
            (None, None, None) => lasting(
                "no other host is in service".into(),
                "bring another host into service",
            ),
        }
    }

    pub(super) fn migration_to(
        &self,
        own: &OwnVm,
        host: &String,
        planned: &Planned,
    ) -> Result<Migration, Obstacle> {
        self.migration_of(own, &self.party(own, planned)?, host, planned)
    }

    /// Whether the HA manager would take the VM from `target` to a host in maintenance.
    pub(super) fn would_fail_back(&self, vmid: VmId, target: &str) -> bool {
        let mut rules = self
            .enforced_rules()
            .filter(|it| it.members.contains(&vmid));
        rules.any(|rule| {
            let rank = |host: &str| rule.affinity.ranks()?.get(host).copied();
            let mut listed = self.provisioner.settings.maintenance.iter();
            listed.any(|host| rank(host) > rank(target))
        })
    }

    /// Anyone's.
    fn enforced_rules(&self) -> impl Iterator<Item = Rule> {
        let live = self.proxmox_state.ha_rules.iter().flatten();
        live.filter(|rule| !rule.disabled && rule.errors.is_none())
            .map(HaRule::rule)
    }

    /// Git's too, which hold also where Proxmox has no rules.
    pub(super) fn rules_of(&self, vmid: VmId) -> impl Iterator<Item = &Rule> {
        let rules = self.rules.get_or_init(|| {
            let mut rules = self.ha.wanted_rules(&mut Plan::default());
            rules.extend(self.enforced_rules());
            rules.extend(self.control_planes_apart());
            let merged = rules.iter().map(|rule| rule.merged_with(rules.iter()));
            merged.collect()
        });
        rules
            .iter()
            .filter(move |rule| rule.members.contains(&vmid))
    }

    /// With or without HA, two on one host would make that host's failure cost etcd its quorum.
    fn control_planes_apart(&self) -> Option<Rule> {
        let guests = self
            .vms
            .view?
            .cluster
            .control_planes()
            .filter_map(|spec| spec.vm.as_ref());
        let members: BTreeSet<_> = guests.map(|guest| guest.vmid).collect();
        (members.len() <= self.proxmox_state.hosts.len()).then(|| Rule {
            name: String::new(),
            members,
            affinity: Affinity::Apart,
        })
    }

    fn host_of<'b>(&'b self, vmid: VmId, planned: &'b Planned) -> Option<&'b String> {
        let listed = || Some(&self.proxmox_state.listed.get(&vmid)?.host);
        planned.get(&vmid).or_else(listed)
    }

    fn name_of(&self, vmid: VmId) -> String {
        let listed = self.proxmox_state.listed.get(&vmid);
        listed
            .and_then(|it| it.name.clone())
            .unwrap_or_else(|| format!("VM {vmid}"))
    }

    /// The VM, and those on its host that a rule keeps with it. Each must be free to leave.
    fn party<'b>(
        &'b self,
        own: &'b OwnVm,
        planned: &Planned,
    ) -> Result<Vec<&'b OwnVm<'b>>, Obstacle> {
        let mut members = BTreeSet::from([own.vm.vmid]);
        for rule in self.rules_of(own.vm.vmid) {
            if rule.affinity == Affinity::Together {
                let is_here = |vmid: &&VmId| self.host_of(**vmid, planned) == Some(&own.vm.host);
                members.extend(rule.members.iter().filter(is_here));
            }
        }
        let mut party = Vec::new();
        for vmid in members {
            let Some(member) = self.vms.all.iter().find(|it| it.vm.vmid == vmid) else {
                let why = format!("a rule would take {} along", self.name_of(vmid));
                return lasting(why, "take it out of that rule");
            };
            self.check_can_leave(member)?;
            party.push(member);
        }
        Ok(party)
    }

    fn check_can_leave(&self, own: &OwnVm) -> Result<(), Obstacle> {
        let OwnVm { name, vm, .. } = own;
        let pending = vm
            .pending
            .iter()
            .filter_map(|(key, it)| Some((key, it.as_ref()?)));
        for (key, value) in vm.active.iter().chain(pending) {
            let volume = value.get("").unwrap_or_default();
            let is_device = matches!(family(key), "hostpci" | "usb" | "parallel")
                && !value.to_string().contains("spice");
            let is_hosts_own = (is_drive(key) || family(key) == "serial")
                && (volume == "cdrom" || volume.starts_with('/'));
            if is_device || is_hosts_own {
                return lasting(
                    format!("{name} has a device of its host ({key})"),
                    "take the device out",
                );
            }
            // Proxmox makes a cloud-init drive again on the target.
            let Some(storage) = value
                .storage()
                .filter(|_| is_drive(key) && !volume.contains("cloudinit"))
            else {
                continue;
            };
            if self.proxmox_state.is_local(storage) {
                if own.guest.is_some_and(|it| {
                    it.has_disks_to_move(vm)
                        && it.storages().all(|to| self.proxmox_state.is_shared(to))
                }) {
                    return Err(Obstacle::Passing(Queued::DiskMove.into()));
                }
                return lasting(
                    format!("{name} has the local volume {volume}"),
                    "put that volume on shared storage",
                );
            }
            if !self.proxmox_state.is_shared(storage) {
                let problem = Problem::new(format!(
                    "there is no storage {storage}, or the token lacks Datastore.Audit on it"
                ));
                return Err(Obstacle::Passing(problem.into()));
            }
        }
        // Version 8 would move it back, if the group allowed the move at all.
        let resource = self.proxmox_state.ha_resources.get(&vm.vmid);
        if let Some(group) = resource.and_then(|it| it.group.clone()) {
            if self
                .proxmox_state
                .inventory
                .manager
                .in_maintenance
                .contains(&vm.host)
            {
                return lasting(
                    format!("its HA group {group} has no other host"),
                    "add a host to that group",
                );
            }
            let host = vm.host.clone();
            return Err(Obstacle::Passing(
                Operator::InHaGroup { group, host }.into(),
            ));
        }
        Ok(())
    }

    fn migration_of(
        &self,
        own: &OwnVm,
        party: &[&OwnVm],
        host: &String,
        planned: &Planned,
    ) -> Result<Migration, Obstacle> {
        for member in party {
            self.check_rules_allow(member, party, host, planned)?;
        }
        for member in party {
            self.check_host_has_all(member, host)?;
        }
        let mib_of = |vmid: &VmId| {
            self.proxmox_state
                .listed
                .get(vmid)
                .map_or(0, |it| it.memory_mib as i64)
        };
        let mut free = self.provisioner.free_mib(host);
        for (vmid, target) in planned {
            let has_left = self
                .proxmox_state
                .listed
                .get(vmid)
                .is_some_and(|it| it.host == *host);
            free += mib_of(vmid) * (i64::from(has_left) - i64::from(target == host));
        }
        let needs: i64 = party
            .iter()
            .map(|it| memory_mib(it.vm).unwrap_or_else(|| mib_of(&it.vm.vmid)))
            .sum();
        let Ok(spare_mib) = u64::try_from(free - needs) else {
            let why = format!(
                "{host} has {} MiB free of the {needs} that it needs",
                free.max(0)
            );
            return lasting(why, "make room, or raise `overcommit`");
        };
        let there = self
            .proxmox_state
            .listed
            .iter()
            .filter(|(_, it)| it.host == *host);
        Ok(Migration {
            vm: own.vm.into(),
            target: host.clone(),
            counted: there.map(|(vmid, _)| *vmid).collect(),
            spare_mib,
        })
    }

    /// A stopped VM counts, as it does for the HA manager.
    fn check_rules_allow(
        &self,
        own: &OwnVm,
        party: &[&OwnVm],
        host: &String,
        planned: &Planned,
    ) -> Result<(), Obstacle> {
        const RULES: &str = "loosen its HA rules, for example with `rolesApart: false`";
        let allowed = own.guest.map_or(&[][..], |guest| &guest.allowed_hosts);
        if !allowed.is_empty() && !allowed.contains(host) {
            return lasting(
                format!("{host} is not among its `hosts`"),
                "add a host to its `hosts`",
            );
        }
        for rule in self.rules_of(own.vm.vmid) {
            let mut others = rule
                .members
                .iter()
                .filter(|vmid| party.iter().all(|it| it.vm.vmid != **vmid));
            let at = |vmid: &&VmId| self.host_of(**vmid, planned);
            let why = match &rule.affinity {
                Affinity::Apart => others
                    .find(|vmid| at(vmid) == Some(host))
                    .map(|vmid| format!("{host} has {}", self.name_of(*vmid))),
                Affinity::Together => others
                    .find(|vmid| {
                        at(vmid).is_some_and(|it| it != host && !self.provisioner.is_listed(it))
                    })
                    .map(|vmid| format!("{host} lacks {}", self.name_of(*vmid))),
                affinity => (!affinity.admits(host))
                    .then(|| format!("the rule {} leaves {host} out", rule.name)),
            };
            if let Some(why) = why {
                let is_apart = own.is_control_plane() && rule.affinity == Affinity::Apart;
                return lasting(why, if is_apart { "add a host" } else { RULES });
            }
        }
        Ok(())
    }

    fn check_host_has_all(&self, own: &OwnVm, host: &String) -> Result<(), Obstacle> {
        const EQUIP: &str = "give another host what it lacks";
        let inventory = &self.proxmox_state.inventory;
        let Some(has) = inventory
            .capacities
            .get(host)
            .filter(|it| it.memory_mib > 0)
        else {
            return not_ready(host, "it has not reported its memory".into());
        };
        let count = |key| {
            own.vm
                .value(key)
                .and_then(|it| it.parse().ok())
                .unwrap_or(1_u32)
        };
        if has.has_too_few_cpus(count("cores").saturating_mul(count("sockets"))) {
            return lasting(format!("{host} has only {} CPUs", has.cpus), EQUIP);
        }
        let drives = own.vm.active.iter().filter(|(key, _)| is_drive(key));
        for name in drives.filter_map(|(_, drive)| drive.storage()) {
            match inventory.storages.get(name) {
                Some(storage) if storage.hosts.contains(host) => {}
                Some(storage) if storage.inactive_on.contains(host) => {
                    return not_ready(host, format!("the storage {name} is not active there"));
                }
                _ => return lasting(format!("{host} lacks the storage {name}"), EQUIP),
            }
        }
        let sdn = &self.provisioner.settings.sdn;
        for bridge in own.vm.bridges() {
            let is_missing = if sdn.zone_of(bridge).is_some() {
                let state = inventory.vnets.get(host).and_then(|it| it.get(bridge));
                let zone = sdn.zone_field(bridge, "nodes");
                let is_outside = zone.is_some_and(|hosts| hosts.split(',').all(|it| it != host));
                if !is_outside && state != Some(&None) {
                    return not_ready(host, format!("the VNet {bridge} is not up there"));
                }
                is_outside
            } else {
                let Some(Ok(bridges)) = inventory.bridges.get(host) else {
                    return not_ready(host, "its network cannot be read".into());
                };
                // A bridge that its own host does not list either may be there all the same.
                let here = inventory
                    .bridges
                    .get(&own.vm.host)
                    .and_then(|it| it.as_ref().ok());
                !bridges.contains_key(bridge) && here.is_none_or(|it| it.contains_key(bridge))
            };
            if is_missing {
                return lasting(format!("{host} lacks the bridge {bridge}"), EQUIP);
            }
        }
        Ok(())
    }
}

fn memory_mib(vm: &LiveVm) -> Option<i64> {
    vm.value("memory")?.parse().ok()
}
