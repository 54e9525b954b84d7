//! Running VMs that share a host against a rule. The HA manager parts them where it has rules, and kedge where not.

use std::time::Duration;

use super::{HaPlanner, HaVm, Presence};
use crate::guest::{self, Stop, decide, wait};
use kedge_model::*;

/// For the HA manager to part two VMs by itself, or for kedge's migrations to.
const PATIENCE: Duration = Duration::from_secs(900);
/// Two rounds of the HA manager, in which a request shows nowhere, and some more.
const QUEUED: Duration = Duration::from_secs(60);

impl<'a> HaPlanner<'a> {
    fn running(&self, rule: &Rule) -> Vec<(&HaVm<'a>, &'a LiveVm)> {
        let ha_vms = rule.members.iter().map(|vmid| &self.ha_vms[vmid]);
        let running = |ha_vm: &HaVm<'a>| match ha_vm.presence {
            Presence::Here(vm) if vm.running && self.proxmox_state().ha_resources.contains_key(&vm.vmid) => Some(vm),
            _ => None,
        };
        ha_vms.filter_map(|ha_vm| Some((ha_vm, running(ha_vm)?))).collect()
    }

    pub(super) fn separate(&self, rule: &Rule, all: &[Rule], plan: &mut Plan) {
        let running = if rule.affinity == Affinity::Apart { self.running(rule) } else { Vec::new() };
        let is_shared = |host: &&String| running.iter().filter(|(_, vm)| vm.host == **host).count() > 1;
        let Some(host) = running.iter().map(|(_, vm)| &vm.host).find(is_shared) else { return };
        let colocated: Vec<_> = running.iter().copied().filter(|(_, vm)| vm.host == *host).collect();
        let (object, names) = (Object::HaRule(rule.name.clone()), self.names(colocated.iter().map(|(_, vm)| &vm.vmid)));
        let step = self.migrate_one(&(object.clone(), Action::Separate), colocated, all);
        let fields = vec![Field::new(format!("hosts of {names}"), Some(host), "different ones")];
        let change = Change::safe(object.clone(), Action::Separate, fields, decide(plan, object, step));
        plan.changes.push(change.queued());
    }

    fn migrate_one(&self, key: &ChangeKey, mut colocated: Vec<(&HaVm, &LiveVm)>, all: &[Rule]) -> Result<Step, Stop> {
        let proxmox_state = self.proxmox_state();
        if let Some(host) = proxmox_state.inventory.manager.in_maintenance.first() {
            return wait(Blocker::Health, format!("{host} is in maintenance, and HA will move its VMs back"));
        }
        let is_in_flux = |listed: &&VmSummary| match &listed.ha_status {
            Some(HaStatus::Started) => !proxmox_state.is_online(&listed.host),
            state => matches!(state, Some(HaStatus::Migrate | HaStatus::Relocate | HaStatus::Fence | HaStatus::Freeze)),
        };
        if let Some(listed) = self.ha_vms.keys().filter_map(|vmid| proxmox_state.listed.get(vmid)).find(is_in_flux) {
            return wait(Blocker::Progress, format!("the HA manager is moving a VM from {}", listed.host));
        }
        // The list does not show what the manager has only just decided, or is about to.
        let moving = colocated.iter().find(|(_, vm)| proxmox_state.inventory.manager.moving.contains(&vm.vmid));
        if let Some((_, vm)) = moving.filter(|_| !self.context.is_overdue(key, PATIENCE)) {
            return wait(Blocker::Progress, format!("the HA manager is moving VM {}", vm.vmid));
        }
        // The one that is not at home goes first.
        colocated.sort_by_key(|(ha_vm, vm)| (ha_vm.guest.host.as_ref() == Some(&vm.host), std::cmp::Reverse(vm.vmid)));
        let mut moves = colocated.iter().filter(|(ha_vm, vm)| self.is_movable(ha_vm, vm));
        let Some((vm, target)) = moves.find_map(|(ha_vm, vm)| Some((vm, self.migration_target(ha_vm.guest, all)?)))
        else {
            return wait(Blocker::Health, "none of them can move to a host that is free for it");
        };
        let has_rules = proxmox_state.has_ha_rules();
        let has_tried = self.context.progress.get(key).is_some_and(|progress| progress.stepped.is_some());
        match () {
            _ if has_rules && self.context.is_overdue(key, PATIENCE) => {
                wait(Blocker::Operator, "the HA manager has not separated them")
            }
            _ if has_rules => wait(Blocker::Progress, "the HA manager is separating them"),
            _ if self.is_busy => wait(Blocker::Queued, "the VM that is being taken down goes first"),
            _ if self.context.stepped_within(key, QUEUED) => wait(Blocker::Progress, "the migration is queued"),
            // An hour's rest between tries, once they have long failed.
            _ if has_tried && self.context.age(key) > PATIENCE && self.context.stepped_within(key, PATIENCE * 4) => {
                wait(Blocker::Operator, format!("VM {} has not moved to {target}; see its migration tasks", vm.vmid))
            }
            _ => Ok(Step::Migrate { vm: (*vm).into(), target: target.clone() }),
        }
    }

    fn is_movable(&self, ha_vm: &HaVm, vm: &LiveVm) -> bool {
        let is_pinned = self.proxmox_state().ha_resources.get(&vm.vmid).is_some_and(|ha| ha.group.is_some());
        let has_device = vm.active.keys().any(|key| matches!(family(key), "hostpci" | "usb"));
        !is_pinned
            && !has_device
            && guest::operator_hold(&ha_vm.guest.name, vm, self.proxmox_state())
                .is_none_or(|operator_hold| operator_hold.on == Blocker::Progress)
    }

    /// The host with the most room on which a VM would break no rule.
    fn migration_target(&self, guest: &VmSpec, all: &[Rule]) -> Option<&'a String> {
        let proxmox_state = self.proxmox_state();
        let allows = |rule: &Rule, host: &String| match &rule.affinity {
            Affinity::Apart => self.running(rule).iter().all(|(_, vm)| vm.host != *host),
            Affinity::Together => proxmox_state.has_ha_rules(),
            affinity => affinity.admits(host),
        };
        let needs = guest.memory_mib().filter(|_| !proxmox_state.has_ha_rules()).map_or(i64::MIN, |mib| mib as i64);
        let open = proxmox_state.online_hosts().filter(|host| {
            all.iter().filter(|rule| rule.members.contains(&guest.vmid)).all(|rule| allows(rule, host))
                && proxmox_state.has_storages(guest, host)
                && self.provisioner.free_mib(host) >= needs
        });
        open.min_by_key(|host| (guest.host.as_ref() != Some(host), std::cmp::Reverse(self.provisioner.free_mib(host))))
    }
}
