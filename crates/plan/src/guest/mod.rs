//! What Talos nodes and plain VMs have in common: where a VM goes, how it is made, and how it is kept as declared.

pub mod duplicates;
mod placement;
mod provisioner;
pub mod settings;
mod vm_diff;

pub use provisioner::Provisioner;
pub use vm_diff::VmDiff;

use kedge_base::problem::Problem;
use kedge_model::*;

/// Why there is no next step.
#[derive(Debug, Clone)]
pub enum Stop {
    Waits(Wait),
    Refused(Problem),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

pub fn wait<T>(on: Blocker, reason: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Waits(Wait::new(on, reason)))
}

/// A refusal is also recorded as a finding.
pub fn decide(plan: &mut Plan, object: Object, outcome: Result<Step, Stop>) -> Next {
    match outcome {
        Ok(step) => step.into(),
        Err(Stop::Waits(wait)) => Next::Waits(wait),
        Err(Stop::Refused(problem)) => plan.refuse(object, problem),
    }
}

/// Why a VM is to be left alone for now.
pub fn operator_hold(name: &str, vm: &LiveVm, proxmox_state: &ProxmoxState) -> Option<Wait> {
    let has_failed =
        || proxmox_state.listed.get(&vm.vmid).is_some_and(|listed| listed.ha_status == Some(HaStatus::Error));
    let (on, reason) = match (vm.lock(), proxmox_state.ha_resources.get(&vm.vmid).map(|ha| &ha.state)) {
        (Some(VmLock::Migrate), _) => (Blocker::Progress, "is migrating".into()),
        (Some(lock), _) => (Blocker::Operator, format!("is locked ({lock})")),
        _ if vm.is_tagged_hold() => (Blocker::Operator, "is tagged kedge-hold".into()),
        (_, Some(state @ (HaState::Disabled | HaState::Ignored))) => {
            (Blocker::Operator, format!("is set to HA `{state}`"))
        }
        _ if has_failed() => (Blocker::Operator, "is in HA's error state".into()),
        _ => return None,
    };
    Some(Wait::new(on, format!("the VM of {name} {reason}")))
}

pub fn report_held(operator_hold: Option<Wait>, object: Object, plan: &mut Plan) {
    if let Some(operator_hold) = operator_hold.filter(|operator_hold| operator_hold.on == Blocker::Operator) {
        plan.find(FindingKind::Notice, object, Problem::new(format!("{}, and is left alone", operator_hold.reason)));
    }
}

/// What to say of a VM that stands at an id which kedge needs.
pub fn conflict(vm: &LiveVm) -> Problem {
    let vmid = vm.vmid;
    match (vm.lock(), &vm.mark, &vm.plain_mark) {
        (Some(task @ (VmLock::Clone | VmLock::Create)), ..) => {
            Problem::new(format!("a {task} was interrupted, and left this VM locked"))
                .hint(format!("as root on {}, run `qm unlock {vmid} && qm destroy {vmid}`", vm.host))
        }
        (_, Some(mark), _) => Problem::new(format!(
            "the VM at this id has the mark of cluster `{}` of site `{}`, and is left alone",
            mark.cluster, mark.site
        ))
        .hint("sites and clusters cannot be renamed: put the old name back, or choose a free `vmid`"),
        (.., Some(mark)) => Problem::new(format!(
            "the VM at this id has the mark of `{}` of site `{}`, and is left alone",
            mark.name, mark.site
        ))
        .hint("sites and VMs cannot be renamed: put the old name back, or choose a free `vmid`"),
        _ => Problem::new(format!(
            "the VM at this id ({}) lacks this node's mark, and is left alone",
            vm.value("name").unwrap_or("unnamed")
        ))
        .hint("choose a free `vmid`"),
    }
}

/// Destroying a VM erases every volume that it owns, also those that kedge never declared.
pub fn check_destroyable(vm: &LiveVm, declared: &[String]) -> Result<(), Problem> {
    let boot = vm.boot_disk().map(|(key, _)| key);
    if let Some((key, disk)) =
        vm.disks().find(|(key, _)| Some(*key) != boot && !declared.iter().any(|slot| slot == key))
    {
        let volume = disk.get("").unwrap_or_default();
        let problem = Problem::new(format!("VM {} holds the undeclared disk {volume} ({key})", vm.vmid));
        return Err(
            problem.hint("if it is a pod's volume, drain the node by hand; else move it to another VM, or delete it")
        );
    }
    if vm.is_protected() {
        return Err(Problem::new(format!("VM {} is protected", vm.vmid)).hint("turn its protection off"));
    }
    Ok(())
}

/// What a plan shows of a VM's removal: the data disks that go with it.
pub fn lost_disks(vm: &LiveVm) -> impl Iterator<Item = Field> {
    let boot = vm.boot_disk().map(|(key, _)| key);
    let own = vm.disks().filter(move |(key, disk)| Some(*key) != boot && disk.owner() == Some(vm.vmid));
    own.map(|(key, disk)| Field::removed(key, disk.get("").unwrap_or_default()))
}
