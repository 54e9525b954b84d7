//! Power-cycling plain VMs, one at a time, for what takes a cold start.

use std::time::Duration;

use crate::guest::{Fit, Stop, decide, settings, wait};
use kedge_base::problem::Problem;
use kedge_model::*;

const MAX_ATTEMPTS: u32 = 3;
/// Longer than Proxmox waits for a guest to shut down.
const LONGEST: Duration = Duration::from_secs(330);
/// Proxmox starts it again by itself, in a task of its own.
const LONGEST_OFF: Duration = Duration::from_secs(30);

pub fn is_under_way(mark: &PlainMark, controls: &Controls) -> bool {
    mark.restart.as_ref().is_some_and(|restart| controls.elapsed(restart.at) < LONGEST)
}

fn change(fit: Fit, fields: Vec<Field>, next: Next, gate: Option<Gate>) -> Change {
    Change::disruptive(fit.guest.object(), Action::Roll, fields, next, gate)
}

pub fn stopped(fit: Fit, mark: &PlainMark, controls: &Controls) -> Change {
    let is_left_to_ha = fit.yard.estate.is_left_to_ha(fit.vm.vmid);
    let is_left_off =
        controls.waited(&(fit.guest.object(), Action::Roll), Blocker::Progress) > LONGEST_OFF && !is_left_to_ha;
    let next =
        if is_left_off { Step::StartVm(fit.vm.into()).into() } else { Blocker::Progress.because("it is restarting") };
    change(fit, fit.hardware(&mark.cloud_init).fields, next, None)
}

/// `restarting` is the VM whose turn it is.
pub fn running(
    fit: Fit,
    mark: &PlainMark,
    restarting: Option<&str>,
    controls: &Controls,
    plan: &mut Plan,
) -> Option<Change> {
    let (guest, vm, target) = (fit.guest, fit.vm, settings::hardware_digest(fit.guest));
    let done =
        mark.restart.as_ref().filter(|restart| vm.uptime.is_some_and(|uptime| uptime <= controls.elapsed(restart.at)));
    let cloud_init = done.map_or(&mark.cloud_init, |restart| &restart.cloud_init).clone();
    let fields = fit.hardware(&cloud_init).fields;
    if done.is_none() && is_under_way(mark, controls) {
        return Some(change(fit, fields, Blocker::Progress.because("it is restarting"), None));
    }
    if fields.is_empty() {
        let edit =
            mark.restart.as_ref().map(|_| Edit::mark(vm, PlainMark { cloud_init, restart: None, ..mark.clone() }))?;
        return Some(change(fit, fields, edit.step("record the restart").into(), None));
    }
    let last = mark.restart.as_ref().filter(|last| last.target == target && !controls.orders.lifted.contains(&last.at));
    let tried = last.map_or(0, |last| last.count);
    if let Some(last) = last.filter(|_| tried >= MAX_ATTEMPTS) {
        let problem = Problem::new(format!("{tried} power cycles have not brought it to what Git declares"));
        let hint = "see whether its guest shuts down when asked; then run `kedge resume` or `kedge apply --resume`";
        plan.halt(guest.object(), last.at, problem.hint(hint));
        return Some(change(fit, fields, Blocker::Person.because("its restarts are halted"), None));
    }
    let gate = Gate::new([&fit.yard.settings.name, "restart", &guest.name, &target]);
    let restart = Restart { target, count: tried + 1, at: controls.now, cloud_init: settings::cloud_init_text(guest) };
    let step = || -> Result<Step, Stop> {
        if let Some(first) = restarting.filter(|first| *first != guest.name) {
            return wait(Blocker::Turn, format!("{first} goes first"));
        }
        fit.yard.await_vnets(guest, Some(vm), &vm.host)?;
        let mark = PlainMark { cloud_init, disks: fit.slots(), restart: Some(restart), ..mark.clone() };
        Ok(Step::RestartVm(Box::new(Edit { set: fit.everything().set, ..Edit::mark(vm, mark) })))
    };
    Some(change(fit, fields, decide(plan, guest.object(), step()), Some(gate)))
}
