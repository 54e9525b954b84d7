//! Migrating VMs off the listed hosts and back, one at a time, each seen healthy before the next.

use kedge_base::Time;
use kedge_model::{
    Action, Cause, Change, Evacuation, Field, HaStatus, Health, Migration, Next, Operator, Plan,
    Progress, ProxmoxStep, Queued, VmLock, Wait,
};

use super::destination::{Obstacle, Planned, Reason};
use super::{Maintenance, has_claimed, power, write};
use crate::guest::check_lock_is_not_stale;
use crate::own_vms::OwnVm;

/// A running VM that cannot leave its host.
pub type Stuck<'a> = (OwnVm<'a>, Reason);

impl<'a> Maintenance<'a> {
    /// Gives the VMs that have to be stopped instead.
    pub(super) fn plan_migrations(&self, plan: &mut Plan) -> Vec<Stuck<'a>> {
        let mut planned = Planned::new();
        let mut first: Option<&str> = None;
        let mut stuck = Vec::new();
        let mut stranded = Vec::new();
        let find = |own: &OwnVm<'a>, planned: &Planned| match self.home_of(own) {
            None => self.destination(own, planned),
            Some(home) => self.way_home(own, home, planned),
        };
        let due = self.due();
        // It keeps its place there, or two VMs would take turns at failing and at having to stop.
        for own in due.iter().filter(|own| self.last_failure(own).is_some()) {
            if let Ok(migration) = find(own, &planned) {
                planned.insert(own.vm.vmid, migration.target);
            }
        }
        for own in due {
            planned.remove(&own.vm.vmid);
            if let Err(wait) = check_lock_is_not_stale(own.vm, self.proxmox_state) {
                plan.changes.push(self.change(own, None, Err(wait)));
                continue;
            }
            if self.is_migrating(own) {
                let next = Err(Progress::Migrating(own.name.to_owned()).into());
                plan.changes.push(self.change(own, None, next));
                first.get_or_insert(own.name);
                continue;
            }
            let (target, next) = match find(own, &planned) {
                Ok(migration) => {
                    let target = migration.target.clone();
                    let next = self.check_may_migrate(own).and_then(|()| {
                        planned.insert(own.vm.vmid, target.clone());
                        match first.replace(first.unwrap_or(own.name)) {
                            Some(first) => Err(Queued::Behind(first.to_owned()).into()),
                            None => self.migration_step(own, migration),
                        }
                    });
                    (Some(target), next)
                }
                Err(Obstacle::Passing(wait)) => (self.home_of(own).cloned(), Err(wait)),
                Err(Obstacle::Lasting(reason)) => {
                    if self.home_of(own).is_some() {
                        stranded.push((own, reason));
                    } else if own.vm.running {
                        stuck.push((*own, reason));
                    }
                    continue;
                }
            };
            plan.changes.push(self.change(own, target, next));
        }
        // What is in a VM's way back may itself be moved, for as long as anything is to be.
        if plan.changes.is_empty()
            && self.provisioner.settings.maintenance.is_empty()
            && let Some((own, reason)) = stranded.first()
        {
            let field = Field::removed("way back", &reason.why);
            plan.changes.push(self.forget(own, field, Ok(())));
        }
        for own in &self.vms.all {
            plan.changes.extend(self.after_move(own));
        }
        stuck
    }

    /// One that is under way first. Then those that go back, which makes room for those that leave.
    /// One that has failed goes last, so that it holds up no other.
    fn due(&self) -> Vec<&'a OwnVm<'a>> {
        let is_any_left = self.vms.view.is_some()
            && self
                .vms
                .all
                .iter()
                .any(|own| own.vm.running && self.is_on_listed_host(own));
        let is_due = |own: &&OwnVm| {
            if is_restored(own) || own.node.is_some_and(|node| node.mark.leaving) {
                return false;
            }
            if own.vm.is_stopped_for_maintenance() && !own.vm.running {
                // It stays where it is, unless it may be what keeps another from being stopped.
                return self.is_on_listed_host(own) && is_any_left;
            }
            let is_claimed = own.node.is_some_and(|node| has_claimed(&node));
            !is_claimed && (self.is_on_listed_host(own) || self.home_of(own).is_some())
        };
        let mut due: Vec<_> = self.vms.all.iter().filter(is_due).collect();
        due.sort_by_cached_key(|own| {
            (
                !self.is_migrating(own),
                self.last_failure(own),
                self.vms.health(own).is_err(),
                self.is_on_listed_host(own),
            )
        });
        due
    }

    fn last_failure(&self, own: &OwnVm) -> Option<Time> {
        let progress = self.vms.context.progress.get(&own.key(Action::Migrate))?;
        progress.step_error.as_ref().and(progress.stepped)
    }

    /// The host that it is to go back to now.
    fn home_of<'b>(&self, own: &OwnVm<'b>) -> Option<&'b String> {
        let record = own.vm.evacuation().filter(|record| !record.stopped)?;
        let home = &record.from;
        let is_away = *home != own.vm.host && !self.is_on_listed_host(own);
        let is_back =
            self.proxmox_state.hosts.contains_key(home) && !self.provisioner.is_listed(home);
        (is_away && is_back).then_some(home)
    }

    fn way_home(
        &self,
        own: &OwnVm,
        home: &String,
        planned: &Planned,
    ) -> Result<Migration, Obstacle> {
        power::check_no_host_is_unknown(self.provisioner).map_err(Obstacle::Passing)?;
        let wait = if !self.proxmox_state.is_online(home) {
            Health::HostOffline(home.clone()).into()
        } else if self
            .proxmox_state
            .inventory
            .manager
            .in_maintenance
            .contains(home)
        {
            Operator::HaKeepsHostEmpty(home.clone()).into()
        } else {
            return self.migration_to(own, home, planned);
        };
        Err(Obstacle::Passing(wait))
    }

    fn is_migrating(&self, own: &OwnVm) -> bool {
        let vmid = own.vm.vmid;
        let listed = self.proxmox_state.listed.get(&vmid);
        let progress = self.vms.context.progress.get(&own.key(Action::Migrate));
        progress.is_some_and(|progress| progress.under_way)
            || own.vm.lock() == Some(VmLock::Migrate)
            || self.proxmox_state.inventory.manager.moving.contains(&vmid)
            || listed.is_some_and(|it| it.ha_status == Some(HaStatus::Migrate))
    }

    /// What holds up this VM, and no other.
    fn check_may_migrate(&self, own: &OwnVm) -> Result<(), Wait> {
        self.vms.check_is_free(own)?;
        if self.proxmox_state.is_frozen_in_ha(own.vm.vmid) {
            return Err(Operator::HaFrozen(own.name.to_owned()).into());
        }
        // A guest stands still for a moment as it changes hosts, and etcd must outlast that.
        if let Some((view, node)) = self.vms.view.zip(own.node)
            && node.is_etcd_voter()
        {
            view.check_other_control_planes_are_voters(&node)?;
            view.check_etcd_is_healthy(&node)?;
        }
        if self.vms.health(own).is_ok() {
            self.check_moved_vms_are_healthy()?;
        }
        Ok(())
    }

    /// A host that breaks what comes to it, as by a VLAN that its switch port lacks, breaks one VM.
    fn check_moved_vms_are_healthy(&self) -> Result<(), Wait> {
        for peer in &self.vms.all {
            let record = peer.vm.evacuation();
            let is_claimed = peer.node.is_some_and(|node| node.mark.claim.is_some());
            if record.is_some_and(|it| !it.was_unhealthy && !it.stopped) && !is_claimed {
                self.vms.health(peer).map_err(Health::UnhealthySinceMove)?;
            }
        }
        Ok(())
    }

    fn migration_step(&self, own: &OwnVm, migration: Migration) -> Next {
        self.vms.check_no_vm_is_under_way()?;
        for peer in self.vms.all.iter().filter(|peer| !peer.is(own)) {
            self.vms.check_has_settled(peer, Action::Migrate)?;
        }
        let vmid = own.vm.vmid;
        let resource = self.proxmox_state.ha_resources.get(&vmid);
        let would_return = resource.is_some_and(|it| it.fails_back)
            && self.would_fail_back(vmid, &migration.target);
        let mut record = self.record(own);
        record.failback |= would_return;
        if own.vm.evacuation().is_none() && self.has_strayed(own) && !would_return {
            // It has no home to go back to.
            record.from.clone_from(&migration.target);
        }
        if own.vm.evacuation() != Some(&record) {
            return Ok(write(own, Some(record)).step("record where it comes from"));
        }
        if would_return {
            return Ok(ProxmoxStep::SetHaFailback {
                vm: own.vm.into(),
                is_on: false,
            }
            .into());
        }
        Ok(ProxmoxStep::Relocate(migration).into())
    }

    fn change(&self, own: &OwnVm, target: Option<String>, next: Next) -> Change {
        let host = &own.vm.host;
        let field = Field::new("host", Some(host), target.as_deref().unwrap_or("another"));

        let cause = if self.has_strayed(own) {
            Cause::Drift
        } else {
            Cause::Commit
        };
        Change::safe(own.object(), Action::Migrate, vec![field], next)
            .caused_by(cause)
            .queued()
    }

    /// For a VM that has a record, and no move to make.
    fn after_move(&self, own: &OwnVm) -> Option<Change> {
        let record = own.vm.recorded_evacuation()?;
        let field = Field::removed("moved from", &record.from);
        if is_restored(own) {
            return Some(self.forget(own, field, Ok(())));
        }
        if record.stopped || self.is_on_listed_host(own) || self.home_of(own).is_some() {
            return None;
        }
        let settled = self.vms.check_has_settled(own, Action::Migrate);
        if self.provisioner.is_listed(&record.from) {
            // The change stays open that long, since its timer goes with it.
            let here = Some(own.vm.host.clone());
            return settled.err().map(|wait| self.change(own, here, Err(wait)));
        }
        let health = self.vms.health(own).or_else(|why| {
            if record.was_unhealthy {
                Ok(())
            } else {
                Err(why)
            }
        });
        let may_forget = settled.and(health.map_err(|why| Health::UnhealthySinceMove(why).into()));
        Some(self.forget(own, field, may_forget))
    }

    /// Puts back what kedge has turned off, and removes the record.
    fn forget(&self, own: &OwnVm, field: Field, may_forget: Result<(), Wait>) -> Change {
        let none = Evacuation::default();
        let record = own.vm.recorded_evacuation().unwrap_or(&none);
        let resource = self.proxmox_state.ha_resources.get(&own.vm.vmid);
        let step = if record.failback && resource.is_some_and(|it| !it.fails_back) {
            ProxmoxStep::SetHaFailback {
                vm: own.vm.into(),
                is_on: true,
            }
            .into()
        } else {
            power::with_own_onboot(own, write(own, None)).step("remove the record of its move")
        };
        let next = self.vms.check_is_free(own).and(may_forget).and(Ok(step));
        // At the end of a correction, the record would be reported as more drift.
        let open = self.vms.context.progress.get(&own.key(Action::Migrate));
        let fields = open
            .is_none_or(|it| it.cause == Cause::Commit)
            .then_some(field);
        Change::safe(own.object(), Action::Migrate, Vec::from_iter(fields), next)
            .caused_by(Cause::Commit)
    }
}

/// Its record came back with a backup, and is no reason to move, stop or start anything.
fn is_restored(own: &OwnVm) -> bool {
    own.vm.recorded_evacuation() != own.vm.evacuation()
}
