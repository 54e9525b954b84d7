//! Power-cycling plain VMs, one at a time, for what takes a cold start.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Blocker, Change, Edit, Field, Next, Operator, PlainMark, Plan, PlanContext,
    PowerCycleAttempt, Progress, ProxmoxStep, Queued, VmSpec, Wait,
};

use crate::guest::{VmDiff, settings};

const MAX_ATTEMPTS: u32 = 3;
/// Longer than Proxmox waits for a guest to shut down.
const LONGEST: Duration = Duration::from_secs(330);
/// Proxmox starts it again by itself, in a task of its own.
const LONGEST_OFF: Duration = Duration::from_secs(30);

pub fn is_under_way(mark: &PlainMark, context: &PlanContext) -> bool {
    mark.restart
        .as_ref()
        .is_some_and(|restart| context.elapsed(restart.at) < LONGEST)
}

fn change(vm_diff: VmDiff, fields: Vec<Field>, next: Next) -> Change {
    Change::disruptive(vm_diff.guest.object(), Action::Roll, fields, next, None)
}

/// For a VM whose power cycle is under way.
pub fn stopped(vm_diff: VmDiff, mark: &PlainMark, context: &PlanContext) -> Change {
    let is_left_off = context.waited(&(vm_diff.guest.object(), Action::Roll), Blocker::Progress)
        > LONGEST_OFF
        && !vm_diff
            .provisioner
            .proxmox_state
            .is_left_to_ha(vm_diff.vm.vmid);
    let next = if is_left_off {
        Ok(ProxmoxStep::StartVm(vm_diff.vm.into()).into())
    } else {
        Err(Progress::Restarting.into())
    };
    change(vm_diff, vm_diff.hardware(&mark.cloud_init).fields, next)
}

/// `restarting` is the VM whose turn it is.
pub fn running(
    vm_diff: VmDiff,
    mark: &PlainMark,
    restarting: Option<&str>,
    context: &PlanContext,
    plan: &mut Plan,
) -> Option<Change> {
    let VmDiff { guest, vm, .. } = vm_diff;
    let done = mark.restart.as_ref().filter(|restart| {
        vm.uptime
            .is_some_and(|uptime| uptime <= context.elapsed(restart.at))
    });
    let cloud_init = done
        .map_or(&mark.cloud_init, |restart| &restart.cloud_init)
        .clone();
    let fields = vm_diff.hardware(&cloud_init).fields;
    if done.is_none() && is_under_way(mark, context) {
        return Some(change(vm_diff, fields, Err(Progress::Restarting.into())));
    }
    if fields.is_empty() {
        mark.restart.as_ref()?;
        let edit = Edit::mark(
            vm,
            PlainMark {
                cloud_init,
                restart: None,
                ..mark.clone()
            },
        );
        return Some(change(vm_diff, fields, Ok(edit.step("record the restart"))));
    }
    let target = settings::hardware_digest(guest);
    let last = mark
        .restart
        .as_ref()
        .filter(|last| last.target == target && !context.options.lifted.contains(&last.at));
    if let Some(last) = last.filter(|last| last.count >= MAX_ATTEMPTS) {
        let problem = Problem::new(format!(
            "{} power cycles have not brought it to what Git declares",
            last.count
        ));
        let hint = "see whether its guest shuts down when asked; then run `kedge resume` or `kedge apply --resume`";
        plan.halt(guest.object(), last.at, problem.hint(hint));
        return Some(change(
            vm_diff,
            fields,
            Err(Operator::RestartsHalted.into()),
        ));
    }
    let approval = Approval::new([
        &vm_diff.provisioner.settings.name,
        "restart",
        &guest.name,
        &target,
    ]);
    let count = last.map_or(0, |last| last.count) + 1;
    let attempt = PowerCycleAttempt {
        target,
        count,
        at: context.now,
        cloud_init: settings::cloud_init_text(guest),
    };
    let mark = PlainMark {
        cloud_init,
        disks: vm_diff.slots(),
        restart: Some(attempt),
        ..mark.clone()
    };
    Some(
        change(vm_diff, fields, power_cycle(vm_diff, mark, restarting))
            .with_approval(Some(approval)),
    )
}

fn power_cycle(vm_diff: VmDiff, mark: PlainMark, restarting: Option<&str>) -> Next {
    check_no_other_vm_restarts(vm_diff.guest, restarting)?;
    vm_diff.check_vnets_are_up()?;
    let edit = Edit {
        set: vm_diff.everything().set,
        ..Edit::mark(vm_diff.vm, mark)
    };
    Ok(ProxmoxStep::PowerCyclePlainVm(Box::new(edit)).into())
}

fn check_no_other_vm_restarts(guest: &VmSpec, restarting: Option<&str>) -> Result<(), Wait> {
    match restarting {
        Some(first) if first != guest.name => Err(Queued::Behind(first.to_owned()).into()),
        _ => Ok(()),
    }
}
