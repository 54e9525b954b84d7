//! Power-cycling plain VMs, one at a time, for what takes a cold start.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Blocker, Change, Edit, Field, FindingKind, LiveVm, Next, Operator, PlainMark,
    Plan, PlanContext, PowerCycleAttempt, Progress, Properties, ProxmoxStep, Queued, Settings,
    VmSpec, Wait, family,
};

use crate::guest::cold_start::{LeftOff, Outcome};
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
        let edit = Edit {
            set: own_hotplug(vm_diff, mark),
            ..Edit::mark(
                vm,
                PlainMark {
                    cloud_init,
                    restart: None,
                    hotplug: None,
                    ..mark.clone()
                },
            )
        };
        return Some(change(vm_diff, fields, Ok(edit.step("record the restart"))));
    }
    if fields.iter().any(|field| field.name == "cloud-init") {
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
    let count = last.map_or(0, |last| last.count) + 1;
    let mut set = own_hotplug(vm_diff, mark);
    set.extend(vm_diff.everything().set);
    let own_kinds = mark.hotplug.clone();
    let mut mark = PlainMark {
        cloud_init,
        disks: vm_diff.slots(),
        hotplug: None,
        ..mark.clone()
    };
    let mut attempt = |set: &Settings| {
        let mut cold_start = vm_diff.cold_start(set);
        if own_kinds.is_some() {
            cold_start
                .replaced
                .insert("hotplug".into(), own_kinds.clone());
        }
        mark.restart = Some(PowerCycleAttempt {
            target: target.clone(),
            count,
            at: context.now,
            cloud_init: settings::cloud_init_text(guest),
            cold_start,
        });
    };
    let step = match nic_hotplug(vm_diff, &set) {
        None => {
            attempt(&set);
            ProxmoxStep::PowerCyclePlainVm(Box::new(Edit {
                set,
                ..Edit::mark(vm, mark)
            }))
            .into()
        }
        Some(hotplug) => {
            let others: Vec<_> = hotplug
                .iter()
                .map(String::as_str)
                .filter(|kind| *kind != "network")
                .collect();
            // With either of these, Proxmox changes `hotplug` itself only at a cold start.
            let takes_a_start = others.contains(&"cpu") || others.contains(&"memory");
            let value = if others.is_empty() {
                "0".into()
            } else {
                others.join(",")
            };
            let set = Settings::from([("hotplug".to_owned(), Properties::plain(value))]);
            if takes_a_start {
                attempt(&set);
            }
            mark.hotplug = Some(hotplug.join(","));
            let edit = Edit {
                set,
                ..Edit::mark(vm, mark)
            };
            if takes_a_start {
                ProxmoxStep::PowerCyclePlainVm(Box::new(edit)).into()
            } else {
                edit.step("turn the hot-plugging of NICs off")
            }
        }
    };
    let next = check_no_other_vm_restarts(guest, restarting)
        .and(vm_diff.check_would_start_again())
        .and(Ok(step));
    Some(change(vm_diff, fields, next).with_approval(Some(approval)))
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

/// All that the VM hot-plugs, if writing `set` would unplug a NIC under its guest. Shutting the VM
/// down first would not do, since kedge may reach Proxmox through it.
fn nic_hotplug(vm_diff: VmDiff, set: &Settings) -> Option<Vec<String>> {
    let kinds = match vm_diff.vm.active.get("hotplug").map(Properties::words) {
        Some(kinds) if kinds != ["1"] => kinds,
        _ => ["network", "disk", "usb"].map(String::from).into(),
    };
    let has_nic = set.keys().any(|key| family(key) == "net");
    (has_nic && kinds.iter().any(|kind| kind == "network")).then_some(kinds)
}

/// What puts the VM's `hotplug` back. Git's, if it declares one, is a difference like any other.
fn own_hotplug(vm_diff: VmDiff, mark: &PlainMark) -> Settings {
    let own = mark
        .hotplug
        .iter()
        .filter(|_| !vm_diff.guest.settings.contains_key("hotplug"));
    own.map(|own| ("hotplug".to_owned(), Properties::plain(own)))
        .collect()
}

fn check_no_other_vm_restarts(guest: &VmSpec, restarting: Option<&str>) -> Result<(), Wait> {
    match restarting {
        Some(first) if first != guest.name => Err(Queued::Behind(first.to_owned()).into()),
        _ => Ok(()),
    }
}
