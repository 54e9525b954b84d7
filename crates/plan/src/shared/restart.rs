//! Power-cycling plain VMs, one at a time, for what takes a cold start.

use std::time::Duration;

use crate::guest::{Stop, VmDiff, decide, settings, wait};
use kedge_base::problem::Problem;
use kedge_model::*;

const MAX_ATTEMPTS: u32 = 3;
/// Longer than Proxmox waits for a guest to shut down.
const LONGEST: Duration = Duration::from_secs(330);
/// Proxmox starts it again by itself, in a task of its own.
const LONGEST_OFF: Duration = Duration::from_secs(30);

pub fn is_under_way(mark: &PlainMark, context: &PlanContext) -> bool {
    mark.restart.as_ref().is_some_and(|restart| context.elapsed(restart.at) < LONGEST)
}

fn change(vm_diff: VmDiff, fields: Vec<Field>, next: Next, approval: Option<Approval>) -> Change {
    Change::disruptive(vm_diff.guest.object(), Action::Roll, fields, next, approval)
}

pub fn stopped(vm_diff: VmDiff, mark: &PlainMark, context: &PlanContext) -> Change {
    let is_left_to_ha = vm_diff.provisioner.proxmox_state.is_left_to_ha(vm_diff.vm.vmid);
    let is_left_off =
        context.waited(&(vm_diff.guest.object(), Action::Roll), Blocker::Progress) > LONGEST_OFF && !is_left_to_ha;
    let next = if is_left_off {
        Step::StartVm(vm_diff.vm.into()).into()
    } else {
        Blocker::Progress.because("it is restarting")
    };
    change(vm_diff, vm_diff.hardware(&mark.cloud_init).fields, next, None)
}

/// `restarting` is the VM whose turn it is.
pub fn running(
    vm_diff: VmDiff,
    mark: &PlainMark,
    restarting: Option<&str>,
    context: &PlanContext,
    plan: &mut Plan,
) -> Option<Change> {
    let (guest, vm, target) = (vm_diff.guest, vm_diff.vm, settings::hardware_digest(vm_diff.guest));
    let done =
        mark.restart.as_ref().filter(|restart| vm.uptime.is_some_and(|uptime| uptime <= context.elapsed(restart.at)));
    let cloud_init = done.map_or(&mark.cloud_init, |restart| &restart.cloud_init).clone();
    let fields = vm_diff.hardware(&cloud_init).fields;
    if done.is_none() && is_under_way(mark, context) {
        return Some(change(vm_diff, fields, Blocker::Progress.because("it is restarting"), None));
    }
    if fields.is_empty() {
        let edit =
            mark.restart.as_ref().map(|_| Edit::mark(vm, PlainMark { cloud_init, restart: None, ..mark.clone() }))?;
        return Some(change(vm_diff, fields, edit.step("record the restart").into(), None));
    }
    let last = mark.restart.as_ref().filter(|last| last.target == target && !context.options.lifted.contains(&last.at));
    let tried = last.map_or(0, |last| last.count);
    if let Some(last) = last.filter(|_| tried >= MAX_ATTEMPTS) {
        let problem = Problem::new(format!("{tried} power cycles have not brought it to what Git declares"));
        let hint = "see whether its guest shuts down when asked; then run `kedge resume` or `kedge apply --resume`";
        plan.halt(guest.object(), last.at, problem.hint(hint));
        return Some(change(vm_diff, fields, Blocker::Operator.because("its restarts are halted"), None));
    }
    let approval = Approval::new([&vm_diff.provisioner.settings.name, "restart", &guest.name, &target]);
    let restart =
        PowerCycleAttempt { target, count: tried + 1, at: context.now, cloud_init: settings::cloud_init_text(guest) };
    let step = || -> Result<Step, Stop> {
        if let Some(first) = restarting.filter(|first| *first != guest.name) {
            return wait(Blocker::Queued, format!("{first} goes first"));
        }
        vm_diff.provisioner.await_vnets(guest, Some(vm), &vm.host)?;
        let mark = PlainMark { cloud_init, disks: vm_diff.slots(), restart: Some(restart), ..mark.clone() };
        Ok(Step::PowerCyclePlainVm(Box::new(Edit { set: vm_diff.everything().set, ..Edit::mark(vm, mark) })))
    };
    Some(change(vm_diff, fields, decide(plan, guest.object(), step()), Some(approval)))
}
