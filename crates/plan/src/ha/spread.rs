//! Running VMs that share a host against a rule. The HA manager parts them where it has rules, and kedge where not.

use std::time::Duration;

use super::{Charge, Herd, Presence};
use crate::guest::{self, Stop, decide, wait};
use kedge_model::*;

/// For the HA manager to part two VMs by itself, or for kedge's migrations to.
const PATIENCE: Duration = Duration::from_secs(900);
/// Two rounds of the HA manager, in which a request shows nowhere, and some more.
const QUEUED: Duration = Duration::from_secs(60);

impl<'a> Herd<'a> {
    fn running(&self, rule: &Rule) -> Vec<(&Charge<'a>, &'a LiveVm)> {
        let charges = rule.members.iter().map(|vmid| &self.charges[vmid]);
        let running = |charge: &Charge<'a>| match charge.presence {
            Presence::Here(vm) if vm.running && self.estate().ha_resources.contains_key(&vm.vmid) => Some(vm),
            _ => None,
        };
        charges.filter_map(|charge| Some((charge, running(charge)?))).collect()
    }

    pub(super) fn separate(&self, rule: &Rule, all: &[Rule], plan: &mut Plan) {
        let running = if rule.affinity == Affinity::Apart { self.running(rule) } else { Vec::new() };
        let is_shared = |host: &&String| running.iter().filter(|(_, vm)| vm.host == **host).count() > 1;
        let Some(host) = running.iter().map(|(_, vm)| &vm.host).find(is_shared) else { return };
        let crowd: Vec<_> = running.iter().copied().filter(|(_, vm)| vm.host == *host).collect();
        let (object, names) = (Object::HaRule(rule.name.clone()), self.names(crowd.iter().map(|(_, vm)| &vm.vmid)));
        let step = self.part(&(object.clone(), Action::Separate), crowd, all);
        let fields = vec![Field::new(format!("hosts of {names}"), Some(host), "different ones")];
        let change = Change::safe(object.clone(), Action::Separate, fields, decide(plan, object, step));
        plan.changes.push(change.queued());
    }

    fn part(&self, key: &ChangeKey, mut crowd: Vec<(&Charge, &LiveVm)>, all: &[Rule]) -> Result<Step, Stop> {
        let estate = self.estate();
        if let Some(host) = estate.stock.manager.in_maintenance.first() {
            return wait(Blocker::Health, format!("{host} is in maintenance, and HA will move its VMs back"));
        }
        let is_in_flux = |listed: &&Listed| match listed.ha_state.as_deref() {
            Some("started") => !estate.is_online(&listed.host),
            state => matches!(state, Some("migrate" | "relocate" | "fence" | "freeze")),
        };
        if let Some(listed) = self.charges.keys().filter_map(|vmid| estate.listed.get(vmid)).find(is_in_flux) {
            return wait(Blocker::Progress, format!("the HA manager is moving a VM from {}", listed.host));
        }
        // The list does not show what the manager has only just decided, or is about to.
        let moving = crowd.iter().find(|(_, vm)| estate.stock.manager.moving.contains(&vm.vmid));
        if let Some((_, vm)) = moving.filter(|_| !self.controls.is_overdue(key, PATIENCE)) {
            return wait(Blocker::Progress, format!("the HA manager is moving VM {}", vm.vmid));
        }
        // The one that is not at home goes first.
        crowd.sort_by_key(|(charge, vm)| (charge.guest.host.as_ref() == Some(&vm.host), std::cmp::Reverse(vm.vmid)));
        let mut moves = crowd.iter().filter(|(charge, vm)| self.is_movable(charge, vm));
        let Some((vm, target)) = moves.find_map(|(charge, vm)| Some((vm, self.refuge(charge.guest, all)?))) else {
            return wait(Blocker::Health, "none of them can move to a host that is free for it");
        };
        let has_rules = estate.ha_rules.is_some();
        let has_tried = self.controls.recent.get(key).is_some_and(|recent| recent.stepped.is_some());
        match () {
            _ if has_rules && self.controls.is_overdue(key, PATIENCE) => {
                wait(Blocker::Person, "the HA manager has not parted them")
            }
            _ if has_rules => wait(Blocker::Progress, "the HA manager is parting them"),
            _ if self.is_busy => wait(Blocker::Turn, "the VM that is being taken down goes first"),
            _ if self.controls.stepped_within(key, QUEUED) => wait(Blocker::Progress, "the migration is queued"),
            // An hour's rest between tries, once they have long failed.
            _ if has_tried && self.controls.age(key) > PATIENCE && self.controls.stepped_within(key, PATIENCE * 4) => {
                wait(Blocker::Person, format!("VM {} has not moved to {target}; see its migration tasks", vm.vmid))
            }
            _ => Ok(Step::Migrate { vm: (*vm).into(), target: target.clone() }),
        }
    }

    fn is_movable(&self, charge: &Charge, vm: &LiveVm) -> bool {
        let is_pinned = self.estate().ha_resources.get(&vm.vmid).is_some_and(|ha| ha.group.is_some());
        let has_device = vm.active.keys().any(|key| matches!(family(key), "hostpci" | "usb"));
        !is_pinned
            && !has_device
            && guest::held(&charge.guest.name, vm, self.estate()).is_none_or(|held| held.on == Blocker::Progress)
    }

    /// The host with the most room on which a VM would break no rule.
    fn refuge(&self, guest: &Guest, all: &[Rule]) -> Option<&'a String> {
        let estate = self.estate();
        let allows = |rule: &Rule, host: &String| match &rule.affinity {
            Affinity::Apart => self.running(rule).iter().all(|(_, vm)| vm.host != *host),
            Affinity::Together => estate.ha_rules.is_some(),
            affinity => affinity.admits(host),
        };
        let needs = guest.memory_mib().filter(|_| estate.ha_rules.is_none()).map_or(i64::MIN, |mib| mib as i64);
        let open = estate.online_hosts().filter(|host| {
            all.iter().filter(|rule| rule.members.contains(&guest.vmid)).all(|rule| allows(rule, host))
                && estate.has_storages(guest, host)
                && self.yard.free_mib(host) >= needs
        });
        open.min_by_key(|host| (guest.host.as_ref() != Some(host), std::cmp::Reverse(self.yard.free_mib(host))))
    }
}
