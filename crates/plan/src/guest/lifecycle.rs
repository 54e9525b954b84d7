//! Whose a VM is, whether a person holds it, and whether it may be destroyed. The same for nodes
//! and plain VMs.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Field, FindingKind, LiveVm, Mark, Object, Operator, OperatorHold,
    PlainMark, Plan, PlanContext, Progress, Properties, ProxmoxState, Seen, VmLock, VmSpec, VmTask,
    Wait,
};

/// Longer than a backup, a restore or a clone usually takes.
const LONGEST_TASK: Duration = Duration::from_secs(6 * 3600);

/// What stands at a declared vmid. `T` is what the caller knows of a VM that is its own.
#[derive(Clone, Copy)]
pub enum VmStatus<'a, T> {
    /// Also while a backup is restored over it, since what it will be cannot be told.
    Unreadable,
    Missing,
    Cloning,
    /// Someone else's, or a clone that nothing will finish.
    Foreign(&'a LiveVm),
    /// Its removal is past the point of return, though Git declares it again.
    BeingRemoved,
    Ours(T),
}

impl<'a, T> VmStatus<'a, T> {
    /// `if_ours` judges a VM by its mark.
    pub fn of(seen: &'a Seen<LiveVm>, if_ours: impl FnOnce(&'a LiveVm) -> Option<T>) -> Self {
        match seen {
            Seen::Unknown(_) => Self::Unreadable,
            Seen::Absent => Self::Missing,
            Seen::Known(vm) if vm.task == Some(VmTask::Restore) => Self::Unreadable,
            Seen::Known(vm) if vm.task.is_some() => Self::Cloning,
            Seen::Known(vm) if vm.is_half_made() => Self::Foreign(vm),
            Seen::Known(vm) => if_ours(vm).map_or(Self::Foreign(vm), Self::Ours),
        }
    }

    pub fn ours(&self) -> Option<&T> {
        match self {
            Self::Ours(own) => Some(own),
            _ => None,
        }
    }

    /// It is not there yet, and kedge will make it.
    pub fn is_coming(&self) -> bool {
        matches!(self, Self::Missing | Self::Cloning | Self::BeingRemoved)
    }
}

/// Says why nothing is planned for a VM that cannot be read, or is someone else's.
pub fn report_unusable<T>(
    guest: &VmSpec,
    seen: &Seen<LiveVm>,
    status: &VmStatus<T>,
    plan: &mut Plan,
) {
    match (seen, status) {
        (Seen::Unknown(why), _) => plan.find(FindingKind::Unreadable, guest.object(), why.clone()),
        (Seen::Known(vm), _) if vm.task == Some(VmTask::Restore) => {
            let fields = vec![Field::new("status", Some("being restored"), "running")];
            let next = Err(Progress::Restoring.into());
            let change = Change::safe(guest.object(), Action::Update, fields, next);
            plan.changes.push(change.caused_by(Cause::Drift));
        }
        (_, VmStatus::Foreign(vm)) => plan.find(FindingKind::Refused, guest.object(), conflict(vm)),
        _ => return,
    }
    plan.unread.insert(guest.object());
}

pub fn check_vm_not_held(
    name: &str,
    vm: &LiveVm,
    proxmox_state: &ProxmoxState,
) -> Result<(), Wait> {
    match proxmox_state.hold_on(vm) {
        None => Ok(()),
        Some(OperatorHold::Locked(VmLock::Migrate)) => {
            check_lock_is_not_stale(vm, proxmox_state)?;
            Err(Progress::Migrating(name.to_owned()).into())
        }
        Some(OperatorHold::Locked(lock)) if lock.is_routine() => Err(Progress::Locked {
            name: name.to_owned(),
            lock,
        }
        .into()),
        Some(hold) => Err(Operator::Held {
            name: name.to_owned(),
            hold,
        }
        .into()),
    }
}

pub fn check_lock_is_not_stale(vm: &LiveVm, proxmox_state: &ProxmoxState) -> Result<(), Wait> {
    if proxmox_state.inventory.stale_locks.contains(&vm.vmid) {
        let (vmid, host) = (vm.vmid, vm.host.clone());
        return Err(Operator::StaleMigrationLock { vmid, host }.into());
    }
    Ok(())
}

/// Proxmox's routine work ends by itself, so that is no news.
pub fn report_hold(check: &Result<(), Wait>, vm: &LiveVm, object: Object, plan: &mut Plan) {
    if let Err(Wait::Operator(wait @ Operator::StaleMigrationLock { .. })) = check {
        return plan.find(FindingKind::Notice, object, Problem::new(wait.to_string()));
    }
    let Err(Wait::Operator(wait @ Operator::Held { hold, .. })) = check else {
        return;
    };
    let LiveVm { vmid, host, .. } = vm;
    let mut problem = Problem::new(format!("{wait}, and is left alone"));
    problem.hint = match hold {
        OperatorHold::HaError => Some(format!(
            "its last start task says why; fix that, run `ha-manager set vm:{vmid} --state disabled`, and once `ha-manager status` shows that, `ha-manager set vm:{vmid} --state started`"
        )),
        OperatorHold::Paused(_) => Some(format!(
            "if its storage is full or gone, fix that; then run `qm resume {vmid}` on {host}"
        )),
        OperatorHold::SetAsideInHa(_) => Some(format!(
            "if nobody needs that any more, run `ha-manager set vm:{vmid} --state started`"
        )),
        OperatorHold::Locked(_) | OperatorHold::Tagged => None,
    };
    plan.find(FindingKind::Notice, object, problem);
}

/// Says nothing of a task on a VM until it has lasted for hours.
pub fn report_busy(guest: &VmSpec, seen: &Seen<LiveVm>, context: &PlanContext, plan: &mut Plan) {
    let is_busy =
        |vm: &&LiveVm| vm.task.is_some() || vm.lock().is_some_and(|lock| lock.is_routine());
    let Some(LiveVm { vmid, host, .. }) = seen.known().filter(is_busy) else {
        return;
    };
    let object = guest.object();
    let since = context.busy_since.get(&object);
    if since.is_some_and(|since| context.since(*since) > LONGEST_TASK) {
        let problem = Problem::new(format!(
            "a task of Proxmox's has had it for over {}",
            humantime::format_duration(LONGEST_TASK)
        ));
        let hint = format!(
            "see the tasks of {host}; if none is at work on it, run `qm unlock {vmid}` there"
        );
        plan.find(FindingKind::Notice, object.clone(), problem.hint(hint));
    }
    plan.busy.insert(object);
}

/// A VM that is locked as if it were being made, although no task is at work on it.
fn interrupted(vm: &LiveVm, lock: &VmLock) -> Problem {
    let LiveVm { vmid, host, .. } = vm;
    let has_served = vm.mark.as_ref().is_some_and(|mark| mark.joined)
        || vm.plain_mark.as_ref().is_some_and(|mark| mark.has_run);
    // A create writes the mark last, so one that is there came from the VM that was restored over.
    if has_served || (*lock == VmLock::Create && vm.notes.has_any_mark()) {
        return Problem::new("a restore was interrupted, and left this VM locked").hint(format!(
            "as root on {host}, run `qm unlock {vmid}`, and restore it again"
        ));
    }
    Problem::new(format!("a {lock} was interrupted, and left this VM locked")).hint(format!(
        "as root on {host}, run `qm unlock {vmid} && qm destroy {vmid}`"
    ))
}

/// What to say of a VM that stands at an id which kedge needs.
pub fn conflict(vm: &LiveVm) -> Problem {
    match (vm.lock(), &vm.mark, &vm.plain_mark) {
        (Some(lock), ..) if lock.is_being_made() => interrupted(vm, &lock),
        (_, Some(mark), _) => Problem::new(format!(
            "the VM at this id has the mark of cluster `{}` of site `{}`, and is left alone",
            mark.cluster, mark.site
        ))
        .hint(
            "sites and clusters cannot be renamed: put the old name back, or choose a free `vmid`",
        ),
        (.., Some(mark)) => Problem::new(format!(
            "the VM at this id has the mark of `{}` of site `{}`, and is left alone",
            mark.name, mark.site
        ))
        .hint("sites and VMs cannot be renamed: put the old name back, or choose a free `vmid`"),
        _ if has_damaged_mark(vm) => damaged_mark(),
        _ if vm.value("name").is_none() && vm.disks().next().is_none() => Problem::new(
            "the VM at this id is empty and lacks this node's mark, as a failed restore leaves it",
        )
        .hint("restore it again; or, if it is someone else's, choose a free `vmid`"),
        _ => Problem::new(format!(
            "the VM at this id ({}) lacks this node's mark, and is left alone",
            vm.value("name").unwrap_or("unnamed")
        ))
        .hint("choose a free `vmid`"),
    }
}

/// The sound mark of another id, as on a copy, is not damaged.
fn has_damaged_mark(vm: &LiveVm) -> bool {
    let notes = &vm.notes;
    notes.has_any_mark() && notes.mark::<Mark>().is_none() && notes.mark::<PlainMark>().is_none()
}

fn damaged_mark() -> Problem {
    let hint = "restore the line that starts with `kedge {` in its notes, as from a backup; \
        or, on a node that runs, delete that line and approve the plan to adopt it";
    Problem::new("this VM's mark is damaged, or from a later kedge, so it is left alone").hint(hint)
}

/// Destroying a VM erases every volume that it owns, also those that kedge never declared.
pub fn check_vm_is_destroyable(vm: &LiveVm, declared: &[String]) -> Result<(), Problem> {
    if let Some((slot, disk)) =
        data_disks(vm).find(|(slot, _)| !declared.iter().any(|own| own == slot))
    {
        let volume = disk.get("").unwrap_or_default();
        let problem = Problem::new(format!(
            "VM {} holds the undeclared disk {volume} ({slot})",
            vm.vmid
        ));
        return Err(problem
            .hint("detach it if it is a pod's volume; else move it to another VM, or delete it"));
    }
    if vm.is_protected() {
        return Err(
            Problem::new(format!("VM {} is protected", vm.vmid)).hint("turn its protection off")
        );
    }
    Ok(())
}

/// What a plan shows of a VM's removal: the VM, and the data disks that go with it.
pub fn removal_fields(vm: &LiveVm) -> Vec<Field> {
    let mut fields = vec![Field::removed("vm", format!("{} on {}", vm.vmid, vm.host))];
    for (slot, disk) in
        data_disks(vm).filter(|(_, disk)| disk.owner() == Some(vm.vmid) && !disk.is_pod_volume())
    {
        fields.push(Field::removed(slot, disk.get("").unwrap_or_default()));
    }
    fields
}

fn data_disks(vm: &LiveVm) -> impl Iterator<Item = (&str, &Properties)> {
    let boot = vm.boot_disk().map(|(slot, _)| slot);
    vm.disks().filter(move |(slot, _)| Some(*slot) != boot)
}
