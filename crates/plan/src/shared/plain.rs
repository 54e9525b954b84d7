//! Plain VMs: made, kept running as declared, and removed after approval.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, Desired, Edit, Field, FindingKind, LiveVm, Next, Notes,
    Object, Owner, PlainKind, PlainMark, Plan, PlanContext, Progress, Seen, SharedState, VmSpec,
    digest,
};

use super::restart;
use crate::guest::{self, Provisioner, VmDiff, VmStatus, duplicates, settings};
use crate::ha::{self, HaPlanner, HaVm};

struct PlainVmPlanner<'a> {
    provisioner: &'a Provisioner<'a>,
    context: PlanContext<'a>,
    /// kedge's plain VMs that are no longer in Git.
    removed: Vec<(&'a LiveVm, &'a PlainMark)>,
    /// The one that is being power-cycled.
    restarting: Option<&'a str>,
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
    for (vm, mark) in &planner.removed {
        match check_not_moved(desired, &provisioner.settings.name, mark) {
            Ok(()) => planner.plan_removal(vm, mark, &ha.owner, &mut plan),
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

/// A person may move the disk, and then say so in Git.
pub fn check_storage(guest: &VmSpec, vm: &LiveVm, mark: &PlainMark) -> Result<(), Problem> {
    if mark.storage == guest.storage
        || vm.boot_disk().and_then(|(_, disk)| disk.storage()) == Some(&guest.storage)
    {
        return Ok(());
    }
    let problem = Problem::new(format!(
        "the storage ({}) of a live VM cannot change",
        mark.storage
    ));
    Err(problem.hint("restore it, or move the disk first"))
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
        let target = digest([
            settings::immediate_digest(guest),
            settings::hardware_digest(guest),
        ]);
        plan.targets.insert(guest.object(), target);
        let mark = seen
            .known()
            .and_then(|vm| vm.plain_mark_of(self.provisioner.site, PlainKind::Vm));
        let mark = mark.filter(|mark| mark.name == guest.name);
        let mut status = VmStatus::of(seen, |vm| mark.and(Some(vm)));
        guest::report_unusable(guest, seen, &status, plan);
        guest::report_busy(guest, seen, &self.context, plan);
        match (status, mark) {
            (VmStatus::Missing, _) => self.plan_create(guest, plan),
            (VmStatus::Cloning, _) => plan.changes.push(
                self.provisioner
                    .creation(guest, Err(Progress::TaskRunning.into())),
            ),
            (VmStatus::Ours(vm), Some(mark)) => match check_storage(guest, vm, mark) {
                Ok(()) => self.plan_update(
                    VmDiff {
                        provisioner: self.provisioner,
                        guest,
                        vm,
                        recorded: &mark.disks,
                        needs_agent: false,
                    },
                    mark,
                    plan,
                ),
                Err(problem) => {
                    plan.find(FindingKind::Refused, guest.object(), problem);
                    plan.unread.insert(guest.object());
                    // Its HA entries are left as they are, too.
                    status = VmStatus::Unreadable;
                }
            },
            _ => {}
        }
        HaVm {
            guest,
            status,
            is_established: mark.is_some_and(|mark| mark.has_run),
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
        let mark = PlainMark::new(site, PlainKind::Vm, &guest.name, guest.vmid, &guest.storage);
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
            if let Some(change) = vm_diff.update(if_changed(new_mark)) {
                vm_diff.push_unless_held(change, plan);
            }
            if let Some(change) =
                restart::running(vm_diff, mark, self.restarting, &self.context, plan)
            {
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

    fn plan_removal(&self, vm: &LiveVm, mark: &PlainMark, owner: &Owner, plan: &mut Plan) {
        let Provisioner {
            settings,
            proxmox_state,
            ..
        } = self.provisioner;
        // Its name at another id has been refused.
        if settings.vms.iter().any(|guest| guest.name == mark.name) {
            return;
        }
        let next = guest::check_vm_not_held(&mark.name, vm, proxmox_state).and_then(|()| {
            guest::check_vm_is_destroyable(vm, &mark.disks)?;
            Ok(ha::teardown(proxmox_state, owner, vm).into())
        });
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
