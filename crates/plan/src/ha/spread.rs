//! Running VMs that share a host against a rule. The HA manager separates them where it has rules,
//! and kedge where not.

use std::cmp::Reverse;
use std::time::Duration;

use kedge_model::{
    Action, Affinity, Change, ChangeKey, Field, HaStatus, Health, LiveVm, Next, Object, Operator,
    OperatorHold, Progress, ProxmoxStep, Queued, Rule, VmLock, VmSpec, Wait, family,
};

use super::HaPlanner;

/// For the HA manager to separate two VMs by itself, or for kedge's migrations to.
const TIMEOUT: Duration = Duration::from_secs(900);
/// Two rounds of the HA manager, in which a request shows nowhere, and some more.
const QUEUED: Duration = Duration::from_secs(60);
/// Between migrations, once they have long failed.
const RETRY_DELAY: Duration = Duration::from_secs(3600);

type Running<'a> = (&'a VmSpec, &'a LiveVm);

impl<'a> HaPlanner<'a> {
    /// Those of a rule's VMs that run under HA.
    fn running(&self, rule: &Rule) -> Vec<Running<'a>> {
        let ours = rule
            .members
            .iter()
            .map(|vmid| &self.vms[vmid])
            .filter_map(|own| Some((own.guest, *own.status.ours()?)));
        ours.filter(|(_, vm)| {
            vm.running && self.proxmox_state().ha_resources.contains_key(&vm.vmid)
        })
        .collect()
    }

    /// None unless the rule keeps VMs apart, and some of them share a host.
    pub(super) fn separation(&self, rule: &Rule, all: &[Rule]) -> Option<Change> {
        if rule.affinity != Affinity::Apart {
            return None;
        }
        let running = self.running(rule);
        let on = |host: &String| -> Vec<_> {
            running
                .iter()
                .copied()
                .filter(|(_, vm)| vm.host == *host)
                .collect()
        };
        let host = running
            .iter()
            .map(|(_, vm)| &vm.host)
            .find(|host| on(host).len() > 1)?;
        let colocated = on(host);
        let names = self.names(colocated.iter().map(|(_, vm)| &vm.vmid));
        let fields = vec![Field::new(
            format!("hosts of {names}"),
            Some(host),
            "different ones",
        )];
        let key = (Object::HaRule(rule.name.clone()), Action::Separate);
        let next = self.migrate_one(&key, colocated, all);
        Some(Change::safe(key.0, Action::Separate, fields, next).queued())
    }

    fn migrate_one(&self, key: &ChangeKey, mut colocated: Vec<Running>, all: &[Rule]) -> Next {
        let context = &self.context;
        self.check_ha_is_at_rest(key, &colocated)?;
        // The one that is not on its declared host goes first.
        colocated
            .sort_by_key(|(guest, vm)| (guest.host.as_ref() == Some(&vm.host), Reverse(vm.vmid)));
        let mut movable = colocated.into_iter().filter(|(_, vm)| self.is_movable(vm));
        let (vm, target) = movable
            .find_map(|(guest, vm)| Some((vm, self.migration_target(guest, all)?)))
            .ok_or(Health::NoHostToMoveTo)?;
        if self.proxmox_state().has_ha_rules() {
            let is_overdue = context.is_overdue(key, TIMEOUT);
            return Err(if is_overdue {
                Operator::HaHasNotSeparated.into()
            } else {
                Progress::HaIsSeparating.into()
            });
        }
        if self.is_busy {
            return Err(Queued::VmRestart.into());
        }
        if context.stepped_within(key, QUEUED) {
            return Err(Progress::MigrationQueued.into());
        }
        if context.age(key) > TIMEOUT && context.stepped_within(key, RETRY_DELAY) {
            return Err(Operator::NotMigrated {
                vmid: vm.vmid,
                host: target.clone(),
            }
            .into());
        }
        Ok(ProxmoxStep::Migrate {
            vm: vm.into(),
            target: target.clone(),
        }
        .into())
    }

    fn check_ha_is_at_rest(&self, key: &ChangeKey, colocated: &[Running]) -> Result<(), Wait> {
        let proxmox_state = self.proxmox_state();
        let manager = &proxmox_state.inventory.manager;
        if let Some(host) = manager.in_maintenance.first() {
            return Err(Health::HaWillMoveVmsBack(host.clone()).into());
        }
        for listed in self
            .vms
            .keys()
            .filter_map(|vmid| proxmox_state.listed.get(vmid))
        {
            let is_moving = match listed.ha_status {
                Some(HaStatus::Started) => !proxmox_state.is_online(&listed.host),
                Some(
                    HaStatus::Migrate | HaStatus::Relocate | HaStatus::Fence | HaStatus::Freeze,
                ) => true,
                Some(HaStatus::Error | HaStatus::Other(_)) | None => false,
            };
            if is_moving {
                return Err(Progress::HaIsMovingFrom(listed.host.clone()).into());
            }
        }
        // The list does not show what the manager has only just decided, or is about to.
        match colocated
            .iter()
            .find(|(_, vm)| manager.moving.contains(&vm.vmid))
        {
            Some((_, vm)) if !self.context.is_overdue(key, TIMEOUT) => {
                Err(Progress::HaIsMoving(vm.vmid).into())
            }
            _ => Ok(()),
        }
    }

    fn is_movable(&self, vm: &LiveVm) -> bool {
        let is_pinned = self
            .proxmox_state()
            .ha_resources
            .get(&vm.vmid)
            .is_some_and(|ha| ha.group.is_some());
        let has_device = vm
            .active
            .keys()
            .any(|key| matches!(family(key), "hostpci" | "usb"));
        let is_held = self
            .proxmox_state()
            .hold_on(vm)
            .is_some_and(|hold| hold != OperatorHold::Locked(VmLock::Migrate));
        !is_pinned && !has_device && !is_held
    }

    /// The host with the most free memory on which a VM would break no rule.
    fn migration_target(&self, guest: &VmSpec, all: &[Rule]) -> Option<&'a String> {
        let proxmox_state = self.proxmox_state();
        let allows = |rule: &Rule, host: &String| match &rule.affinity {
            Affinity::Apart => self.running(rule).iter().all(|(_, vm)| vm.host != *host),
            Affinity::Together => proxmox_state.has_ha_rules(),
            affinity => affinity.admits(host),
        };
        // With rules, the HA manager chooses, and does not ask for free memory.
        let has_memory = |host: &String| {
            proxmox_state.has_ha_rules()
                || guest
                    .memory_mib()
                    .is_none_or(|mib| self.provisioner.free_mib(host) >= mib as i64)
        };
        let open = proxmox_state.online_hosts().filter(|host| {
            all.iter()
                .filter(|rule| rule.members.contains(&guest.vmid))
                .all(|rule| allows(rule, host))
                && !self.provisioner.is_listed(host)
                && proxmox_state.has_storages(guest, host)
                && has_memory(host)
        });
        open.min_by_key(|host| {
            (
                guest.host.as_ref() != Some(host),
                Reverse(self.provisioner.free_mib(host)),
            )
        })
    }
}
