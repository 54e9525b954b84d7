//! Power-cycling plain VMs, one at a time, for what takes a cold start.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Blocker, Change, Edit, Field, FindingKind, LiveVm, Next, Operator, PlainMark,
    Plan, PlanContext, PowerCycleAttempt, Progress, ProxmoxStep, Queued, VmSpec, Wait,
};

use super::hotplug;
use crate::guest::VmDiff;
use crate::guest::cold_start::{LeftOff, Outcome};
use crate::guest::settings::{self, SettingsDiff};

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

/// None unless it is a power cycle that has left the VM off. A person may have stopped it since.
pub fn stopped(
    vm_diff: VmDiff,
    mark: &PlainMark,
    context: &PlanContext,
    plan: &mut Plan,
) -> Option<Change> {
    let VmDiff { guest, vm, .. } = vm_diff;
    let attempt = mark.restart.as_ref()?;
    let key = (guest.object(), Action::Roll);
    let proxmox_state = vm_diff.provisioner.proxmox_state;
    let has_failed = vm.start_failure.is_some()
        || attempt.cold_start.resets_ha
        || proxmox_state.is_in_ha_error(vm.vmid);
    if !has_failed && !is_under_way(mark, context) {
        return None;
    }
    let mark_with = |cold_start| {
        let restart = Some(PowerCycleAttempt {
            at: context.now,
            cloud_init: settings::cloud_init_text(guest),
            cold_start,
            ..attempt.clone()
        });
        PlainMark {
            restart,
            ..mark.clone()
        }
        .into()
    };
    let left_off = LeftOff {
        record: &attempt.cold_start,
        is_resumed: context.options.lifted.contains(&attempt.at),
        last_error: context.step_error(&key),
        mark_with: &mark_with,
    };
    let is_left_off = has_failed || context.waited(&key, Blocker::Progress) > LONGEST_OFF;
    let next = match vm_diff.bring_up(&left_off) {
        Outcome::Next(next) if is_left_off => next,
        Outcome::Next(_) | Outcome::LeftToHa => Err(Progress::Restarting.into()),
        Outcome::Failed(why) => {
            let hint = "revert the commit; or fix the cause, then run `kedge resume` or `kedge apply --resume`";
            plan.halt(
                guest.object(),
                attempt.at,
                Problem::new(format!("it does not start: {why}")).hint(hint),
            );
            // The cause may pass, and a start takes nothing down.
            match proxmox_state.ha_state(vm.vmid) {
                None => Ok(ProxmoxStep::StartVm(vm.into()).into()),
                Some(_) => Err(Operator::RestartsHalted.into()),
            }
        }
    };
    Some(change(
        vm_diff,
        vm_diff.hardware(&mark.cloud_init).fields,
        next,
    ))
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
        if mark.restart.is_none() && mark.hotplug.is_none() {
            return None;
        }
        let mut diff = SettingsDiff::default();
        diff.set.extend(hotplug::own(vm_diff, mark));
        let mark = PlainMark {
            cloud_init,
            restart: None,
            hotplug: None,
            ..mark.clone()
        };
        let edit = vm_diff.edit(Some(mark.into()), diff);
        return Some(change(vm_diff, fields, Ok(edit.step("record the restart"))));
    }
    if guest.user_data.is_none() && fields.iter().any(|field| field.name == "cloud-init") {
        plan.find(FindingKind::Notice, guest.object(), new_instance(vm));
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
    let attempt = PowerCycleAttempt {
        target,
        count: last.map_or(0, |last| last.count) + 1,
        at: context.now,
        cloud_init: settings::cloud_init_text(guest),
        cold_start: vm_diff.cold_start(),
    };
    let mark = PlainMark {
        cloud_init,
        disks: vm_diff.slots(),
        ..mark.clone()
    };
    let edit = power_cycle(vm_diff, &mark, attempt.clone());
    let step = match hotplug::unplugging_kinds(vm, &edit) {
        Some(kinds) => hotplug::turn_off_for_nics(vm, mark, &kinds, attempt),
        None => ProxmoxStep::PowerCyclePlainVm(Box::new(edit)).into(),
    };
    let next = check_no_other_vm_restarts(guest, restarting)
        .and(vm_diff.check_would_start_again())
        .and(Ok(step));
    Some(change(vm_diff, fields, next).with_approval(Some(approval)))
}

/// Writes all that differs, and puts the VM's `hotplug` back.
fn power_cycle(vm_diff: VmDiff, mark: &PlainMark, attempt: PowerCycleAttempt) -> Edit {
    let mut diff = vm_diff.everything();
    diff.set.extend(hotplug::own(vm_diff, mark));
    let mark = PlainMark {
        restart: Some(attempt),
        hotplug: None,
        ..mark.clone()
    };
    vm_diff.edit(Some(mark.into()), diff)
}

/// Proxmox derives cloud-init's instance id from the settings.
fn new_instance(vm: &LiveVm) -> Problem {
    let message =
        "at its restart, cloud-init takes it for a new machine, and makes new SSH host keys";
    if vm.value("ciupgrade") == Some("0") {
        return Problem::new(message);
    }
    Problem::new(message)
        .hint("it also upgrades its packages, unless you set `options: {ciupgrade: false}`")
}

fn check_no_other_vm_restarts(guest: &VmSpec, restarting: Option<&str>) -> Result<(), Wait> {
    match restarting {
        Some(first) if first != guest.name => Err(Queued::Behind(first.to_owned()).into()),
        _ => Ok(()),
    }
}
