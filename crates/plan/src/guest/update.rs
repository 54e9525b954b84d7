//! Starting a VM, and what it takes without a reboot. The same for nodes and plain VMs.

use std::collections::BTreeMap;

use kedge_model::{
    Action, AnyMark, Cause, Change, Dependency, Edit, Field, Next, Operator, OperatorHold, Plan,
    PlanContext, Policy, Progress, Properties, ProxmoxStep, SettingName, TakesEffect, VmKey,
};

use super::settings::{self, SettingsDiff};
use super::{VmDiff, check_vm_not_held};
use crate::maintenance;

/// Something that differs, and the step for it.
pub(super) struct Part {
    pub fields: Vec<Field>,
    pub next: Next,
}

impl VmDiff<'_> {
    /// For a stopped VM. `mark` is the one that it is to have, if it has another. One that has
    /// never been in service is still being created.
    pub fn start(
        &self,
        mark: Option<AnyMark>,
        was_in_service: bool,
        context: &PlanContext,
        policy: &Policy,
    ) -> Change {
        if !was_in_service {
            let next = self
                .check_vnets_are_up()
                .and(self.check_host_fits())
                .and_then(|()| self.start_step(mark));
            return self.provisioner.creation(self.guest, next);
        }
        let key = (self.guest.object(), Action::Start);
        let mut next = self.start_step(mark);
        if !self.provisioner.proxmox_state.is_left_to_ha(self.vm.vmid)
            && self.vm.start_failure.is_none()
            && !self.vm.is_stopped_for_maintenance()
        {
            next = context.check_grace_is_over(&key, policy).and(next);
        }
        let mut fields = vec![Field::new("status", Some("stopped"), "running")];
        fields.extend(self.everything().fields);
        let cause = if self.vm.is_stopped_for_maintenance() {
            Cause::Commit
        } else {
            Cause::Drift
        };
        Change::safe(key.0, Action::Start, fields, next).caused_by(cause)
    }

    /// Starts it as it is, unless that is for HA to do or is barred.
    pub fn bare_start(&self) -> Next {
        let proxmox_state = self.provisioner.proxmox_state;
        let name = self.guest.name.clone();
        maintenance::check_may_run_there(self.provisioner, &name, self.vm)?;
        if proxmox_state.is_in_ha_error(self.vm.vmid) {
            return Err(Operator::Held {
                name,
                hold: OperatorHold::HaError,
            }
            .into());
        }
        if proxmox_state.is_frozen_in_ha(self.vm.vmid) {
            return Err(Operator::HaFrozen(name).into());
        }
        if proxmox_state.is_left_to_ha(self.vm.vmid) {
            return Err(Progress::HaIsStarting.into());
        }
        self.check_vnets_are_up()?;
        Ok(ProxmoxStep::StartVm(self.vm.into()).into())
    }

    /// A stopped VM takes all its settings before it starts, since nothing is disrupted by that.
    fn start_step(&self, mark: Option<AnyMark>) -> Next {
        let start = self.bare_start()?;
        if let Some(part) = self.kept_disks() {
            return part.next;
        }
        if let Some(Part { next: Ok(step), .. }) = self.inert_disk_holder() {
            return Ok(step);
        }
        let diff = self.startable_settings();
        if !diff.writes_nothing() || mark.is_some() || self.declared() != *self.vm.declared() {
            return Ok(self.edit(mark, diff).step("set the hardware and address"));
        }
        match self.growth().or_else(|| self.pool()) {
            Some(part) => part.next,
            None => Ok(start),
        }
    }

    /// All that differs on a stopped VM. If its host cannot give it Git's hardware, it starts with
    /// what it has.
    pub(super) fn startable_settings(&self) -> SettingsDiff {
        let mut diff = self.everything();
        if self.check_host_fits().is_err() {
            let is_hot = |key: &String| VmKey::of(key).takes_effect != TakesEffect::OnColdStart;
            diff.set.retain(|key, _| is_hot(key));
            diff.delete.retain(is_hot);
        }
        diff
    }

    /// What a running VM takes at once, if anything. `mark` is the one that it is to have, if it
    /// has another.
    pub fn update(&self, mark: Option<AnyMark>) -> Option<Change> {
        let mut parts = [
            self.settings(mark),
            self.kept_disks(),
            self.growth(),
            self.pool(),
            self.inert_disk_holder(),
        ]
        .into_iter()
        .flatten();
        let Part { mut fields, next } = parts.next()?;
        fields.extend(parts.flat_map(|part| part.fields));
        Some(Change::safe(
            self.guest.object(),
            Action::Update,
            fields,
            next,
        ))
    }

    /// Lists a change of this VM, which waits while a person holds the VM.
    pub fn push_unless_held(&self, mut change: Change, plan: &mut Plan) {
        plan.note_refusal(&change.object, &change.next);
        change.next = check_vm_not_held(&self.guest.name, self.vm, self.provisioner.proxmox_state)
            .and(change.next);
        plan.changes.push(change);
    }

    fn settings(&self, mark: Option<AnyMark>) -> Option<Part> {
        let mut diff = settings::differences(self.guest, self.wanted(true), self.vm);
        self.undo(&mut diff, |it| it != TakesEffect::OnColdStart);
        let mut fields = std::mem::take(&mut diff.fields);
        let mut revert = Vec::new();
        if !self.vm.pending.is_empty() {
            let overridden = settings::overridden_by_pending(&self.wanted(false), self.vm);
            let overridden = overridden.into_iter().chain(self.dropped_while_pending());
            for (key, value) in BTreeMap::from_iter(overridden) {
                let value = value.map_or("deletion".into(), |value| {
                    settings::shown_live(key, "", &value.to_string())
                });
                fields.push(settings::redacted_if(
                    self.guest.is_secret,
                    Field::removed(format!("pending {key}"), value),
                ));
                // Proxmox does not set and revert one key in the same call.
                if !diff.set.contains_key(key) && !diff.delete.contains(key) {
                    revert.push(key.clone());
                }
            }
        }
        if !fields.is_empty()
            && diff.writes_nothing()
            && revert.is_empty()
            && mark.is_none()
            && let Err(wait) = self.baseline()
        {
            return Some(Part {
                fields,
                next: Err(wait),
            });
        }
        if fields.is_empty() {
            mark.as_ref()?;
            fields.push(Field::new(
                "data disks",
                Some(self.recorded.join(",")),
                self.slots().join(","),
            ));
        }
        let edit = Edit {
            revert,
            ..self.edit(mark, diff)
        };
        Some(Part {
            fields,
            next: Ok(edit.step("set the VM's config")),
        })
    }

    fn growth(&self) -> Option<Part> {
        for (slot, disk, live) in self
            .disks()
            .filter(|(slot, ..)| self.vm.active.contains_key(*slot))
        {
            let gib = disk.wanted_gib();
            if let Some(bytes) = live
                .and_then(Properties::bytes)
                .filter(|bytes| *bytes < gib << 30)
            {
                let name = if self.guest.disks.contains_key(slot) {
                    slot
                } else {
                    "disk"
                };
                let field = Field::new(
                    name,
                    Some(format!("{} GiB", bytes >> 30)),
                    format!("{gib} GiB"),
                );
                let step = ProxmoxStep::ResizeDisk {
                    vm: self.vm.into(),
                    disk: slot.to_owned(),
                    gib,
                };
                return Some(Part {
                    fields: vec![field],
                    next: Ok(step.into()),
                });
            }
        }
        None
    }

    pub(super) fn live_pool(&self) -> Option<&String> {
        let listed = self.provisioner.proxmox_state.listed.get(&self.vm.vmid)?;
        listed.pool.as_ref()
    }

    /// The pool that it is in, if Git had one and has none now.
    pub(super) fn dropped_pool(&self) -> Option<&String> {
        let name = SettingName::new(SettingName::POOL, "");
        self.live_pool()
            .filter(|_| self.guest.pool.is_none() && self.vm.declared().contains(&name))
    }

    fn pool(&self) -> Option<Part> {
        if let Some(pool) = self.dropped_pool() {
            let step = ProxmoxStep::LeavePool {
                vm: self.vm.into(),
                pool: pool.clone(),
            };
            return Some(Part {
                fields: vec![Field::removed("pool", pool)],
                next: Ok(step.into()),
            });
        }
        let proxmox_state = self.provisioner.proxmox_state;
        let pool = self.guest.pool.as_ref()?;
        let live = self.live_pool();
        if live == Some(pool) {
            return None;
        }
        let next = if proxmox_state.has_pool(pool) {
            Ok(ProxmoxStep::JoinPool {
                vm: self.vm.into(),
                pool: pool.clone(),
            }
            .into())
        } else {
            Err(Dependency::Pool(pool.clone()).into())
        };
        Some(Part {
            fields: vec![Field::new("pool", live, pool)],
            next,
        })
    }
}
