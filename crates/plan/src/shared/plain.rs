//! Plain VMs: made, kept running as declared, and removed after approval.

use super::restart;
use crate::guest::{self, Provisioner, Stop, VmDiff, decide, duplicates, settings};
use crate::ha::{self, HaPlanner, HaVm, Presence};
use kedge_base::problem::Problem;
use kedge_model::*;

struct PlainVmPlanner<'a> {
    provisioner: &'a Provisioner<'a>,
    context: PlanContext<'a>,
    /// kedge's plain VMs that are no longer in Git.
    removed_nodes: Vec<(&'a LiveVm, &'a PlainMark)>,
    /// The one that is being power-cycled.
    restarting: Option<&'a str>,
}

pub fn plan(desired: &Desired, provisioner: &Provisioner, shared: &SharedState, context: PlanContext, plan: &mut Plan) {
    let marked = |vm| Some((vm, LiveVm::plain_mark_of(vm, provisioner.site, PlainKind::Vm)?));
    let mut ours = shared.vms.values().filter_map(|vm| marked(vm.known()?));
    // One that has not come back keeps its turn, or a bad change would take them all down.
    let restarting =
        ours.find(|(vm, mark)| restart::is_under_way(mark, &context) || (mark.restart.is_some() && !vm.running));
    let restarting = restarting.map(|(_, mark)| mark.name.as_str());
    let planner = PlainVmPlanner {
        provisioner,
        context,
        removed_nodes: provisioner.proxmox_state.undeclared_vms.iter().filter_map(marked).collect(),
        restarting,
    };
    let ha_vms = provisioner
        .settings
        .vms
        .iter()
        .map(|guest| (guest.vmid, planner.plan_vm(guest, &shared.vms[&guest.vmid], plan)));
    let ha_planner = HaPlanner {
        provisioner,
        context,
        owner: Owner::new(provisioner.site, None),
        ha_vms: ha_vms.collect(),
        removed_nodes: planner.removed_nodes.iter().map(|(vm, _)| vm.vmid).collect(),
        rules: &provisioner.settings.rules,
        roles: Default::default(),
        is_busy: restarting.is_some(),
    };
    ha_planner.plan(plan);
    for (vm, mark) in &planner.removed_nodes {
        match moved(desired, &provisioner.settings.name, mark) {
            Some(problem) => {
                plan.find(FindingKind::Refused, Object::Vm { node: mark.name.clone(), vmid: vm.vmid }, problem);
            }
            None => planner.remove(vm, mark, &ha_planner.owner, plan),
        }
    }
}

/// For a VM that has left the Proxmox it stands on, but not Git.
pub fn moved(desired: &Desired, proxmox: &str, mark: &PlainMark) -> Option<Problem> {
    let is_it = |guest: &VmSpec| guest.name == mark.name && guest.vmid == mark.vmid;
    let other = desired.proxmox.values().find(|other| other.vms.iter().any(is_it))?;
    let problem = Problem::new(format!("it stands on {proxmox}, and is declared under {}", other.name));
    Some(problem.hint("if both are one Proxmox, merge them in kedge.yaml; or else destroy this one by hand"))
}

/// A person may move the disk, and then say so in Git.
pub fn check_storage(guest: &VmSpec, vm: &LiveVm, mark: &PlainMark) -> Result<(), Problem> {
    if mark.storage == guest.storage || vm.boot_disk().and_then(|(_, disk)| disk.storage()) == Some(&guest.storage) {
        return Ok(());
    }
    let problem = Problem::new(format!("the storage ({}) of a live VM cannot change", mark.storage));
    Err(problem.hint("restore it, or move the disk first"))
}

pub fn renumbered(mark: &PlainMark) -> Problem {
    let problem = Problem::new(format!("the vmid ({}) of a live VM cannot change", mark.vmid));
    problem.hint("restore it; to change it, add a VM under a new name, then remove this one")
}

impl<'a> PlainVmPlanner<'a> {
    fn plan_vm(&self, guest: &'a VmSpec, seen: &'a Seen<LiveVm>, plan: &mut Plan) -> HaVm<'a> {
        let object = guest.object();
        plan.targets
            .insert(object.clone(), digest([settings::immediate_digest(guest), settings::hardware_digest(guest)]));
        let mark = seen
            .known()
            .and_then(|vm| vm.plain_mark_of(self.provisioner.site, PlainKind::Vm))
            .filter(|mark| mark.name == guest.name);
        let mut stop = |kind, problem, presence| {
            plan.unread.insert(object.clone());
            plan.find(kind, object.clone(), problem);
            presence
        };
        let presence = match (seen, mark) {
            (Seen::Unknown(why), _) => stop(FindingKind::Unreadable, why.clone(), Presence::Unread),
            (Seen::Known(vm), _) if vm.cloning => {
                plan.changes.push(self.create(guest, Blocker::Progress.because("its task is running")));
                Presence::Coming
            }
            (Seen::Known(vm), Some(mark)) if !vm.is_half_made() => match check_storage(guest, vm, mark) {
                Err(problem) => stop(FindingKind::Refused, problem, Presence::Unread),
                Ok(()) => {
                    self.plan_update(
                        VmDiff { provisioner: self.provisioner, guest, vm, recorded: &mark.disks },
                        mark,
                        plan,
                    );
                    Presence::Here(vm)
                }
            },
            (Seen::Known(vm), _) => stop(FindingKind::Refused, guest::conflict(vm), Presence::Foreign),
            (Seen::Absent, _) => {
                self.plan_create(guest, plan);
                Presence::Coming
            }
        };
        HaVm { guest, presence, is_established: mark.is_some_and(|mark| mark.has_run) }
    }

    fn create(&self, guest: &VmSpec, next: Next) -> Change {
        Change::safe(guest.object(), Action::Create, self.provisioner.create_diff(guest), next).caused_by(Cause::Commit)
    }

    fn first_step(&self, guest: &VmSpec) -> Result<Step, Stop> {
        let Provisioner { site, proxmox_state, settings, .. } = self.provisioner;
        if let Some((_, mark)) = self.removed_nodes.iter().find(|(_, mark)| mark.name == guest.name) {
            return Err(renumbered(mark).into());
        }
        duplicates::check_plain(&proxmox_state.marked_vms, site, guest)?;
        let mark = PlainMark::new(site, PlainKind::Vm, &guest.name, guest.vmid, &guest.storage);
        let step = self.provisioner.make(guest, Notes::default().with_mark(&mark))?;
        duplicates::await_unread(proxmox_state, settings.vms.iter())?;
        Ok(step)
    }

    fn plan_create(&self, guest: &VmSpec, plan: &mut Plan) {
        let (object, made) = (guest.object(), self.first_step(guest));
        let is_lost = self.context.record.last_synced.contains_key(&object.to_string());
        let grace = self
            .context
            .grace(&(object.clone(), Action::Create), &self.provisioner.settings.policy)
            .filter(|_| is_lost);
        let change = self.create(guest, grace.unwrap_or_else(|| decide(plan, object, made)));
        plan.changes.push(if is_lost { change.caused_by(Cause::Drift) } else { change });
    }

    fn plan_update(&self, vm_diff: VmDiff, mark: &PlainMark, plan: &mut Plan) {
        let (guest, vm, object) = (vm_diff.guest, vm_diff.vm, vm_diff.guest.object());
        let if_changed = |new: PlainMark| (new != *mark).then(|| new.into());
        let (operator_hold, mut changes) =
            (guest::operator_hold(&guest.name, vm, self.provisioner.proxmox_state), Vec::new());
        guest::report_held(operator_hold.clone(), object.clone(), plan);
        vm_diff.report_refusals(plan);
        if vm.running && !mark.has_run {
            changes.push(self.create(
                guest,
                Edit::mark(vm, PlainMark { has_run: true, ..mark.clone() }).step("record that it runs").into(),
            ));
        } else if vm.running {
            if let Some((fields, step)) =
                vm_diff.update(if_changed(PlainMark { disks: vm_diff.slots(), ..mark.clone() }))
            {
                changes.push(Change::safe(object.clone(), Action::Update, fields, decide(plan, object, step)));
            }
            changes.extend(restart::running(vm_diff, mark, self.restarting, &self.context, plan));
        } else if mark.restart.is_some() && restart::is_under_way(mark, &self.context) {
            changes.push(restart::stopped(vm_diff, mark, &self.context));
        } else {
            let fresh = PlainMark {
                cloud_init: settings::cloud_init_text(guest),
                disks: vm_diff.slots(),
                restart: mark
                    .restart
                    .clone()
                    .map(|restart| PowerCycleAttempt { cloud_init: settings::cloud_init_text(guest), ..restart }),
                ..mark.clone()
            };
            let is_left_to_ha = self.provisioner.proxmox_state.is_left_to_ha(vm.vmid);
            let grace = self.context.grace(&(object.clone(), Action::Start), &self.provisioner.settings.policy);
            let next = grace.filter(|_| mark.has_run && !is_left_to_ha);
            let next = next.unwrap_or_else(|| decide(plan, object.clone(), vm_diff.start(if_changed(fresh))));
            let fields = [vec![Field::new("status", Some("stopped"), "running")], vm_diff.everything().fields].concat();
            changes.push(match mark.has_run {
                true => Change::safe(object, Action::Start, fields, next).caused_by(Cause::Drift),
                false => self.create(guest, next),
            });
        }
        plan.changes.extend(
            changes
                .into_iter()
                .map(|change| Change { next: operator_hold.clone().map_or(change.next, Next::Waits), ..change }),
        );
    }

    fn remove(&self, vm: &LiveVm, mark: &PlainMark, owner: &Owner, plan: &mut Plan) {
        // Its name at another id has been refused.
        if self.provisioner.settings.vms.iter().any(|guest| guest.name == mark.name) {
            return;
        }
        let (object, proxmox_state) =
            (Object::Vm { node: mark.name.clone(), vmid: vm.vmid }, self.provisioner.proxmox_state);
        let step = guest::check_destroyable(vm, &mark.disks)
            .map(|()| ha::teardown(proxmox_state, owner, vm))
            .map_err(Into::into);
        let next = guest::operator_hold(&mark.name, vm, proxmox_state)
            .map_or_else(|| decide(plan, object.clone(), step), Next::Waits);
        let fields =
            [Field::removed("vm", format!("{} on {}", vm.vmid, vm.host))].into_iter().chain(guest::lost_disks(vm));
        let approval =
            Approval::new([&self.provisioner.settings.name, "remove", &mark.name, vm.uuid().unwrap_or_default()]);
        let change = Change::destructive(object, Action::Remove, fields.collect(), next, Some(approval));
        plan.changes.push(change.caused_by(Cause::Commit));
    }
}
