//! Whose a VM is, whether a person holds it, and whether it may be destroyed. The same for nodes
//! and plain VMs.

use kedge_base::problem::Problem;
use kedge_model::{
    Field, FindingKind, LiveVm, Mark, Object, Operator, OperatorHold, PlainMark, Plan, Progress,
    Properties, ProxmoxState, Seen, VmLock, VmSpec, Wait,
};

/// What stands at a declared vmid. `T` is what the caller knows of a VM that is its own.
#[derive(Clone, Copy)]
pub enum VmStatus<'a, T> {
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
            Seen::Known(vm) if vm.cloning => Self::Cloning,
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
            Err(Progress::Migrating(name.to_owned()).into())
        }
        Some(hold) => Err(Operator::Held {
            name: name.to_owned(),
            hold,
        }
        .into()),
    }
}

/// A migration ends by itself, so that is no news.
pub fn report_hold(check: &Result<(), Wait>, object: Object, plan: &mut Plan) {
    if let Err(Wait::Operator(hold)) = check {
        plan.find(
            FindingKind::Notice,
            object,
            Problem::new(format!("{hold}, and is left alone")),
        );
    }
}

/// What to say of a VM that stands at an id which kedge needs.
pub fn conflict(vm: &LiveVm) -> Problem {
    let vmid = vm.vmid;
    match (vm.lock(), &vm.mark, &vm.plain_mark) {
        (Some(task @ (VmLock::Clone | VmLock::Create)), ..) => Problem::new(format!(
            "a {task} was interrupted, and left this VM locked"
        ))
        .hint(format!(
            "as root on {}, run `qm unlock {vmid} && qm destroy {vmid}`",
            vm.host
        )),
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
        return Err(
            problem.hint("if it is a pod's volume, drain the node by hand; else move it to another VM, or delete it")
        );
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
    for (slot, disk) in data_disks(vm).filter(|(_, disk)| disk.owner() == Some(vm.vmid)) {
        fields.push(Field::removed(slot, disk.get("").unwrap_or_default()));
    }
    fields
}

fn data_disks(vm: &LiveVm) -> impl Iterator<Item = (&str, &Properties)> {
    let boot = vm.boot_disk().map(|(slot, _)| slot);
    vm.disks().filter(move |(slot, _)| Some(*slot) != boot)
}
