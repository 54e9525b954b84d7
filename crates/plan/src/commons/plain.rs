//! Plain VMs: made, kept running as declared, and removed after approval.

use super::restart;
use crate::guest::{self, Fit, Stop, Yard, decide, settings, twins};
use crate::ha::{self, Charge, Herd, Presence};
use kedge_base::problem::Problem;
use kedge_model::*;

struct Warden<'a> {
    yard: &'a Yard<'a>,
    controls: Controls<'a>,
    /// kedge's plain VMs that are no longer in Git.
    leavers: Vec<(&'a LiveVm, &'a PlainMark)>,
    /// The one that is being power-cycled.
    restarting: Option<&'a str>,
}

pub fn plan(desired: &Desired, yard: &Yard, commons: &Commons, controls: Controls, plan: &mut Plan) {
    let marked = |vm| Some((vm, LiveVm::plain_mark_of(vm, yard.site, PlainKind::Vm)?));
    let mut ours = commons.vms.values().filter_map(|vm| marked(vm.known()?));
    // One that has not come back keeps its turn, or a bad change would take them all down.
    let restarting =
        ours.find(|(vm, mark)| restart::is_under_way(mark, &controls) || (mark.restart.is_some() && !vm.running));
    let restarting = restarting.map(|(_, mark)| mark.name.as_str());
    let warden = Warden { yard, controls, leavers: yard.estate.strays.iter().filter_map(marked).collect(), restarting };
    let charges =
        yard.settings.vms.iter().map(|guest| (guest.vmid, warden.keep(guest, &commons.vms[&guest.vmid], plan)));
    let herd = Herd {
        yard,
        controls,
        owner: Owner::new(yard.site, None),
        charges: charges.collect(),
        leavers: warden.leavers.iter().map(|(vm, _)| vm.vmid).collect(),
        rules: &yard.settings.rules,
        roles: Default::default(),
        is_busy: restarting.is_some(),
    };
    herd.plan(plan);
    for (vm, mark) in &warden.leavers {
        match moved(desired, &yard.settings.name, mark) {
            Some(problem) => {
                plan.find(FindingKind::Refused, Object::Vm { node: mark.name.clone(), vmid: vm.vmid }, problem);
            }
            None => warden.remove(vm, mark, &herd.owner, plan),
        }
    }
}

/// For a VM that has left the Proxmox it stands on, but not Git.
pub fn moved(desired: &Desired, proxmox: &str, mark: &PlainMark) -> Option<Problem> {
    let is_it = |guest: &Guest| guest.name == mark.name && guest.vmid == mark.vmid;
    let other = desired.proxmox.values().find(|other| other.vms.iter().any(is_it))?;
    let problem = Problem::new(format!("it stands on {proxmox}, and is declared under {}", other.name));
    Some(problem.hint("if both are one Proxmox, merge them in kedge.yaml; or else destroy this one by hand"))
}

/// A person may move the disk, and then say so in Git.
pub fn check_storage(guest: &Guest, vm: &LiveVm, mark: &PlainMark) -> Result<(), Problem> {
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

impl<'a> Warden<'a> {
    fn keep(&self, guest: &'a Guest, seen: &'a Seen<LiveVm>, plan: &mut Plan) -> Charge<'a> {
        let object = guest.object();
        plan.targets
            .insert(object.clone(), digest([settings::immediate_digest(guest), settings::hardware_digest(guest)]));
        let mark = seen
            .known()
            .and_then(|vm| vm.plain_mark_of(self.yard.site, PlainKind::Vm))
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
            (Seen::Known(vm), Some(mark)) if !vm.is_stub() => match check_storage(guest, vm, mark) {
                Err(problem) => stop(FindingKind::Refused, problem, Presence::Unread),
                Ok(()) => {
                    self.tend(Fit { yard: self.yard, guest, vm, recorded: &mark.disks }, mark, plan);
                    Presence::Here(vm)
                }
            },
            (Seen::Known(vm), _) => stop(FindingKind::Refused, guest::conflict(vm), Presence::Foreign),
            (Seen::Absent, _) => {
                self.make(guest, plan);
                Presence::Coming
            }
        };
        Charge { guest, presence, is_established: mark.is_some_and(|mark| mark.has_run) }
    }

    fn create(&self, guest: &Guest, next: Next) -> Change {
        Change::safe(guest.object(), Action::Create, self.yard.outline(guest), next).caused_by(Cause::Commit)
    }

    fn first_step(&self, guest: &Guest) -> Result<Step, Stop> {
        let Yard { site, estate, settings, .. } = self.yard;
        if let Some((_, mark)) = self.leavers.iter().find(|(_, mark)| mark.name == guest.name) {
            return Err(renumbered(mark).into());
        }
        twins::check_plain(&estate.holders, site, guest)?;
        let mark = PlainMark::new(site, PlainKind::Vm, &guest.name, guest.vmid, &guest.storage);
        let step = self.yard.make(guest, Notes::default().with_mark(&mark))?;
        twins::await_unread(estate, settings.vms.iter())?;
        Ok(step)
    }

    fn make(&self, guest: &Guest, plan: &mut Plan) {
        let (object, made) = (guest.object(), self.first_step(guest));
        let is_lost = self.controls.record.settled.contains_key(&object.to_string());
        let grace =
            self.controls.grace(&(object.clone(), Action::Create), &self.yard.settings.policy).filter(|_| is_lost);
        let change = self.create(guest, grace.unwrap_or_else(|| decide(plan, object, made)));
        plan.changes.push(if is_lost { change.caused_by(Cause::Drift) } else { change });
    }

    fn tend(&self, fit: Fit, mark: &PlainMark, plan: &mut Plan) {
        let (guest, vm, object) = (fit.guest, fit.vm, fit.guest.object());
        let if_changed = |new: PlainMark| (new != *mark).then(|| new.into());
        let (held, mut changes) = (guest::held(&guest.name, vm, self.yard.estate), Vec::new());
        guest::report_held(held.clone(), object.clone(), plan);
        fit.report_refusals(plan);
        if vm.running && !mark.has_run {
            changes.push(self.create(
                guest,
                Edit::mark(vm, PlainMark { has_run: true, ..mark.clone() }).step("record that it runs").into(),
            ));
        } else if vm.running {
            if let Some((fields, step)) = fit.update(if_changed(PlainMark { disks: fit.slots(), ..mark.clone() })) {
                changes.push(Change::safe(object.clone(), Action::Update, fields, decide(plan, object, step)));
            }
            changes.extend(restart::running(fit, mark, self.restarting, &self.controls, plan));
        } else if mark.restart.is_some() && restart::is_under_way(mark, &self.controls) {
            changes.push(restart::stopped(fit, mark, &self.controls));
        } else {
            let fresh = PlainMark {
                cloud_init: settings::cloud_init_text(guest),
                disks: fit.slots(),
                restart: mark
                    .restart
                    .clone()
                    .map(|restart| Restart { cloud_init: settings::cloud_init_text(guest), ..restart }),
                ..mark.clone()
            };
            let is_left_to_ha = self.yard.estate.is_left_to_ha(vm.vmid);
            let grace = self.controls.grace(&(object.clone(), Action::Start), &self.yard.settings.policy);
            let next = grace.filter(|_| mark.has_run && !is_left_to_ha);
            let next = next.unwrap_or_else(|| decide(plan, object.clone(), fit.start(if_changed(fresh))));
            let fields = [vec![Field::new("status", Some("stopped"), "running")], fit.everything().fields].concat();
            changes.push(match mark.has_run {
                true => Change::safe(object, Action::Start, fields, next).caused_by(Cause::Drift),
                false => self.create(guest, next),
            });
        }
        plan.changes.extend(
            changes.into_iter().map(|change| Change { next: held.clone().map_or(change.next, Next::Waits), ..change }),
        );
    }

    fn remove(&self, vm: &LiveVm, mark: &PlainMark, owner: &Owner, plan: &mut Plan) {
        // Its name at another id has been refused.
        if self.yard.settings.vms.iter().any(|guest| guest.name == mark.name) {
            return;
        }
        let (object, estate) = (Object::Vm { node: mark.name.clone(), vmid: vm.vmid }, self.yard.estate);
        let step =
            guest::check_destroyable(vm, &mark.disks).map(|()| ha::dismantle(estate, owner, vm)).map_err(Into::into);
        let next = guest::held(&mark.name, vm, estate).map_or_else(|| decide(plan, object.clone(), step), Next::Waits);
        let fields =
            [Field::removed("vm", format!("{} on {}", vm.vmid, vm.host))].into_iter().chain(guest::lost_disks(vm));
        let gate = Gate::new([&self.yard.settings.name, "remove", &mark.name, vm.uuid().unwrap_or_default()]);
        let change = Change::destructive(object, Action::Remove, fields.collect(), next, Some(gate));
        plan.changes.push(change.caused_by(Cause::Commit));
    }
}
