//! Plain VMs: made, kept running as declared, and removed after approval.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, Desired, Edit, Field, FindingKind, LiveVm, Next, Notes,
    Object, Owner, PlainKind, PlainMark, Plan, PlanContext, Progress, SeedRecord, Seen,
    SharedState, VmSpec, digest,
};

use super::{replace, restart, seeds};
use crate::guest::{self, Provisioner, VmDiff, VmStatus, duplicates, settings};
use crate::ha::{HaPlanner, HaVm};
use crate::own_vms::OwnVms;
use crate::{consent, disk_moves, maintenance};

struct PlainVmPlanner<'a> {
    provisioner: &'a Provisioner<'a>,
    context: PlanContext<'a>,
    /// kedge's plain VMs that are no longer in Git.
    removed: Vec<(&'a LiveVm, &'a PlainMark)>,
    /// The one that is being power-cycled.
    restarting: Option<&'a str>,
    unproven: Option<&'a str>,
}

pub fn plan(
    desired: &Desired,
    provisioner: &Provisioner,
    shared: &SharedState,
    context: PlanContext,
) -> Plan {
    let mut plan = Plan::default();
    let marked = |vm| {
        Some((
            vm,
            LiveVm::plain_mark_of(vm, provisioner.site, PlainKind::Vm)?,
        ))
    };
    let ours = || shared.vms.values().filter_map(|vm| marked(vm.known()?));
    // One that has not come back keeps its turn, or a bad change would take them all down.
    let restarting = ours()
        .find(|(vm, mark)| mark.restart.is_some() && !vm.running)
        .or_else(|| ours().find(|(_, mark)| restart::is_under_way(mark, &context)));
    // So does one that has yet to show that it is well on new user data.
    let is_unproven = |guest: &&VmSpec| {
        let vm = shared.vms[&guest.vmid].known();
        replace::is_being_made(context.options, guest, vm)
            || vm.is_some_and(|vm| {
                (!vm.running && replace::is_ordered(context.options, guest, vm))
                    || (guest.expects_agent() && guest.awaits_agent(vm, provisioner.proxmox_state))
            })
    };
    let unproven = || provisioner.settings.vms.iter().find(is_unproven);
    let planner = PlainVmPlanner {
        provisioner,
        context,
        removed: provisioner
            .proxmox_state
            .undeclared_vms
            .iter()
            .filter_map(marked)
            .collect(),
        restarting: restarting.map(|(_, mark)| mark.name.as_str()),
        unproven: unproven().map(|guest| guest.name.as_str()),
    };
    let mut vms = BTreeMap::new();
    for guest in &provisioner.settings.vms {
        vms.insert(
            guest.vmid,
            planner.plan_vm(guest, &shared.vms[&guest.vmid], &mut plan),
        );
    }
    let ha = HaPlanner {
        provisioner,
        context,
        owner: Owner::new(provisioner.site, None),
        vms,
        removed: planner.removed.iter().map(|(vm, _)| vm.vmid).collect(),
        rules: &provisioner.settings.rules,
        roles: BTreeMap::new(),
        is_busy: planner.restarting.is_some(),
    };
    plan.append(ha.plan(&plan.changes));
    let vms = OwnVms::plain(&ha, shared, planner.restarting);
    let moves = maintenance::plan(&vms, &ha, &mut plan.carried);
    plan.append(moves);
    plan.append(disk_moves::plan(&vms));
    for (vm, mark) in &planner.removed {
        match check_not_moved(desired, &provisioner.settings.name, mark) {
            Ok(()) => planner.plan_removal(vm, mark, &mut plan),
            Err(problem) => plan.find(
                FindingKind::Refused,
                Object::Vm {
                    node: mark.name.clone(),
                    vmid: vm.vmid,
                },
                problem,
            ),
        }
    }
    plan
}

/// The VMs whose replacement has begun.
pub fn being_replaced<'a>(
    provisioner: &Provisioner<'a>,
    shared: &SharedState,
    context: &PlanContext,
    plan: &Plan,
) -> Vec<&'a VmSpec> {
    let is_begun = |guest: &&VmSpec| {
        let is_going = |change: &Change| {
            change.key() == (guest.object(), Action::Replace) && change.next.is_ok()
        };
        replace::is_being_made(context.options, guest, shared.vms[&guest.vmid].known())
            || plan.changes.iter().any(is_going)
    };
    provisioner.settings.vms.iter().filter(is_begun).collect()
}

/// A VM that has left the Proxmox it stands on must have left Git too.
pub fn check_not_moved(desired: &Desired, proxmox: &str, mark: &PlainMark) -> Result<(), Problem> {
    let is_it = |guest: &VmSpec| guest.name == mark.name && guest.vmid == mark.vmid;
    let Some(other) = desired
        .proxmox
        .values()
        .find(|other| other.vms.iter().any(is_it))
    else {
        return Ok(());
    };
    let problem = Problem::new(format!(
        "it stands on {proxmox}, and is declared under {}",
        other.name
    ));
    Err(problem.hint(
        "if both are one Proxmox, merge them in kedge.yaml; or else destroy this one by hand",
    ))
}

/// A digest of what Git wants of a plain VM.
pub fn target(guest: &VmSpec) -> String {
    digest(
        [
            settings::immediate_digest(guest),
            settings::hardware_digest(guest),
        ]
        .into_iter()
        .chain(guest.user_data.iter().map(|data| data.once.clone())),
    )
}

pub fn renumbered(mark: &PlainMark) -> Problem {
    let problem = Problem::new(format!(
        "the vmid ({}) of a live VM cannot change",
        mark.vmid
    ));
    problem.hint("restore it; to change it, add a VM under a new name, then remove this one")
}

impl<'a> PlainVmPlanner<'a> {
    /// Gives what the HA planner needs to know of the VM.
    fn plan_vm(&self, guest: &'a VmSpec, seen: &'a Seen<LiveVm>, plan: &mut Plan) -> HaVm<'a> {
        plan.targets.insert(guest.object(), target(guest));
        let mark = seen
            .known()
            .and_then(|vm| vm.plain_mark_of(self.provisioner.site, PlainKind::Vm));
        let mark = mark.filter(|mark| mark.name == guest.name);
        let mut status = VmStatus::of(seen, |vm| mark.and(Some(vm)));
        if !maintenance::is_down_with_its_host(self.provisioner, &self.context, guest, seen) {
            guest::report_unusable(guest, seen, &status, plan);
        }
        guest::report_busy(guest, seen, &self.context, plan);
        replace::report_order(self.context.options, guest, &status, plan);
        match (status, mark) {
            (VmStatus::Missing, _) => self.plan_create(guest, plan),
            (VmStatus::Cloning, _) => plan.changes.push(
                self.provisioner
                    .creation(guest, Err(Progress::TaskRunning.into())),
            ),
            (VmStatus::Ours(vm), Some(mark)) => {
                let vm_diff = VmDiff {
                    provisioner: self.provisioner,
                    guest,
                    vm,
                    recorded: &mark.disks,
                    needs_agent: false,
                };
                if self.plan_replacement(vm_diff, plan) {
                    status = VmStatus::BeingRemoved;
                } else if mark.seed.is_some() == guest.user_data.is_some() || vm_diff.is_fresh() {
                    self.plan_update(vm_diff, mark, plan);
                } else {
                    self.plan_until_replaced(vm_diff, plan);
                }
            }
            _ => {}
        }
        HaVm {
            guest,
            status,
            is_established: mark.is_some_and(|mark| mark.has_run),
        }
    }

    /// Tells whether the VM is being torn down now.
    fn plan_replacement(&self, vm_diff: VmDiff, plan: &mut Plan) -> bool {
        let VmDiff { guest, vm, .. } = vm_diff;
        if !replace::is_ordered(self.context.options, guest, vm) {
            plan.changes.extend(replace::unasked(vm_diff));
            return false;
        }
        let mut own = Plan::default();
        let change = replace::ordered(vm_diff, self.restarting.or(self.unproven));
        own.note_refusal(&change.object, &change.next);
        own.changes.push(change.queued());
        consent::enforce(&mut own, &self.provisioner.settings.policy, &self.context);
        let is_going = own.changes[0].next.is_ok();
        plan.append(own);
        is_going
    }

    /// Git has given it user data, or taken that away. With Git's settings, cloud-init would take it
    /// for a new machine, so it is only kept running.
    fn plan_until_replaced(&self, vm_diff: VmDiff, plan: &mut Plan) {
        let VmDiff { guest, vm, .. } = vm_diff;
        plan.unread.insert(guest.object());
        let change = if vm.running {
            seeds::of_running(vm_diff, &self.context, plan)
        } else {
            let fields = vec![Field::new("status", Some("stopped"), "running")];
            let policy = &self.provisioner.settings.policy;
            let grace = self
                .context
                .check_grace_is_over(&(guest.object(), Action::Start), policy);
            let next = vm_diff.bare_start().and_then(|step| grace.and(Ok(step)));
            Some(Change::safe(guest.object(), Action::Start, fields, next).caused_by(Cause::Drift))
        };
        if let Some(change) = change {
            vm_diff.push_unless_held(change, plan);
        }
    }

    fn plan_create(&self, guest: &VmSpec, plan: &mut Plan) {
        let object = guest.object();
        let mut change = self.provisioner.creation(guest, self.creation_step(guest));
        if self
            .context
            .record
            .last_synced
            .contains_key(&object.to_string())
            && !replace::is_being_made(self.context.options, guest, None)
        {
            change.cause = Cause::Drift;
            change.next = self
                .context
                .check_grace_is_over(&change.key(), &self.provisioner.settings.policy)
                .and(change.next);
        }
        plan.note_refusal(&object, &change.next);
        plan.changes.push(change);
    }

    fn creation_step(&self, guest: &VmSpec) -> Next {
        let Provisioner {
            site,
            proxmox_state,
            settings,
            ..
        } = self.provisioner;
        if let Some((_, mark)) = self
            .removed
            .iter()
            .find(|(_, mark)| mark.name == guest.name)
        {
            return Err(renumbered(mark).into());
        }
        duplicates::check_plain(&proxmox_state.marked_vms, site, guest)?;
        let mark = PlainMark {
            seed: guest.user_data.as_ref().map(|_| SeedRecord::default()),
            ..PlainMark::new(site, PlainKind::Vm, &guest.name, guest.vmid, &guest.storage)
        };
        let step = self
            .provisioner
            .create(guest, Notes::default().with_mark(&mark))?;
        duplicates::check_other_vms_are_readable(proxmox_state, settings.vms.iter())?;
        Ok(step)
    }

    fn plan_update(&self, vm_diff: VmDiff, mark: &PlainMark, plan: &mut Plan) {
        let VmDiff { guest, vm, .. } = vm_diff;
        let hold = guest::check_vm_not_held(&guest.name, vm, self.provisioner.proxmox_state);
        guest::report_hold(&hold, vm, guest.object(), plan);
        vm_diff.report_refusals(plan);
        let if_changed = |new: PlainMark| (new != *mark).then(|| new.into());
        let mut new_mark = PlainMark {
            disks: vm_diff.slots(),
            ..mark.clone()
        };
        if let Some(paused) = &vm.paused
            && vm.lock().is_none()
            && let Err(hold) = hold
        {
            let fields = vec![Field::new("status", Some(paused), "running")];
            let change = Change::safe(guest.object(), Action::Start, fields, Err(hold));
            plan.changes.push(change.caused_by(Cause::Drift));
            // Its other changes are not listed, and are not done either.
            plan.unread.insert(guest.object());
        } else if vm.running && !mark.has_run {
            let step = Edit::mark(
                vm,
                PlainMark {
                    has_run: true,
                    ..mark.clone()
                },
            )
            .step("record that it runs");
            vm_diff.push_unless_held(self.provisioner.creation(guest, Ok(step)), plan);
        } else if vm.running {
            let policy = &self.provisioner.settings.policy;
            let update = vm_diff.update(if_changed(new_mark));
            let update = update.or_else(|| vm_diff.record_change(&self.context, policy));
            let turn = self.restarting.or(self.unproven);
            let mut last = restart::running(vm_diff, mark, turn, &self.context, plan);
            // An agent that answers before the restart says nothing of the new seed.
            if last.is_none() && update.is_none() {
                last = seeds::of_running(vm_diff, &self.context, plan);
            }
            for change in update.into_iter().chain(last) {
                vm_diff.push_unless_held(change, plan);
            }
        } else if let Some(change) = restart::stopped(vm_diff, mark, &self.context, plan) {
            vm_diff.push_unless_held(change, plan);
        } else {
            new_mark.cloud_init = settings::cloud_init_text(guest);
            if let Some(restart) = &mut new_mark.restart {
                restart.cloud_init = new_mark.cloud_init.clone();
            }
            let change = vm_diff.start(
                if_changed(new_mark),
                mark.has_run,
                &self.context,
                &self.provisioner.settings.policy,
            );
            vm_diff.push_unless_held(change, plan);
        }
    }

    fn plan_removal(&self, vm: &LiveVm, mark: &PlainMark, plan: &mut Plan) {
        let settings = self.provisioner.settings;
        // Its name at another id has been refused.
        if settings.vms.iter().any(|guest| guest.name == mark.name) {
            return;
        }
        let next = seeds::teardown(self.provisioner, vm);
        let object = Object::Vm {
            node: mark.name.clone(),
            vmid: vm.vmid,
        };
        plan.note_refusal(&object, &next);
        let approval = Approval::new([
            &settings.name,
            "remove",
            &mark.name,
            vm.uuid().unwrap_or_default(),
        ]);
        let change = Change::destructive(
            object,
            Action::Remove,
            guest::removal_fields(vm),
            next,
            Some(approval),
        );
        plan.changes.push(change.caused_by(Cause::Commit));
    }
}
