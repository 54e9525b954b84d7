//! Giving a plain VM a fresh one, which only a person's order does.

use kedge_model::{
    Action, Cause, Change, Chore, Field, LiveVm, Object, Operator, OrderNews, Plan, Queued,
    RunOptions, VmSpec, Wait,
};

use super::seeds;
use crate::guest::{self, VmDiff, VmStatus};

/// The order stands, and this is still the VM that it was given for.
pub fn is_ordered(options: &RunOptions, guest: &VmSpec, vm: &LiveVm) -> bool {
    options.orders.instance(&guest.name, Chore::Replace) == Some(&vm.fingerprint())
}

/// Its old VM is gone, and its order has yet to end.
pub fn is_being_made(options: &RunOptions, guest: &VmSpec, vm: Option<&LiveVm>) -> bool {
    options
        .orders
        .instance(&guest.name, Chore::Replace)
        .is_some()
        && !vm.is_some_and(|vm| is_ordered(options, guest, vm))
}

/// Tells a new order which VM it is for, and an old one when the fresh VM has run.
pub fn report_order(
    options: &RunOptions,
    guest: &VmSpec,
    status: &VmStatus<&LiveVm>,
    plan: &mut Plan,
) {
    let Some(order) = options.orders.0.get(&guest.name) else {
        return;
    };
    let has_run = |vm: &LiveVm| vm.plain_mark.as_ref().is_some_and(|mark| mark.has_run);
    let news = match (&order.instance, status) {
        (None, VmStatus::Ours(vm)) => OrderNews::IsFor(vm.fingerprint()),
        (None, VmStatus::Missing | VmStatus::Cloning) => {
            OrderNews::IsFor(crate::chores::NONE.into())
        }
        (Some(_), VmStatus::Ours(vm)) if has_run(vm) && !is_ordered(options, guest, vm) => {
            OrderNews::Done
        }
        _ => return,
    };
    plan.orders.insert(guest.name.clone(), news);
}

/// How the data that it has run differs from Git's, if it does.
fn outdated_data(vm_diff: VmDiff) -> Option<Field> {
    let old = vm_diff.vm.seed_record().map(|record| record.once.clone());
    let new = vm_diff
        .guest
        .user_data
        .as_ref()
        .map(|data| data.once.clone());
    let name = "user data".into();
    (old != new && !vm_diff.is_fresh()).then_some(Field { name, old, new })
}

/// Keeps a VM that runs older data out of sync, until a person decides.
pub fn unasked(vm_diff: VmDiff) -> Option<Change> {
    let guest = vm_diff.guest;
    let next = Err(Operator::NeedsFreshVm(guest.name.clone()).into());
    let fields = vec![outdated_data(vm_diff)?];
    Some(
        Change::destructive(guest.object(), Action::Replace, fields, next, None)
            .caused_by(Cause::Commit),
    )
}

/// `under_way` is the VM whose turn it is.
pub fn ordered(vm_diff: VmDiff, under_way: Option<&str>) -> Change {
    let VmDiff {
        guest,
        vm,
        provisioner,
        ..
    } = vm_diff;
    let mut fields = guest::removal_fields(vm);
    fields.extend(
        guest
            .kept_disks()
            .map(|(slot, _)| Field::added(slot, "kept")),
    );
    fields.extend(outdated_data(vm_diff));
    let next = check_may_replace(vm_diff, under_way).and(seeds::teardown(provisioner, vm));
    let approval = Chore::Replace.approval(&guest.name, &vm.fingerprint(), &[]);
    Change::destructive(
        guest.object(),
        Action::Replace,
        fields,
        next,
        Some(approval),
    )
    .caused_by(Cause::Commit)
}

/// Nothing is destroyed that could not be made again.
fn check_may_replace(vm_diff: VmDiff, under_way: Option<&str>) -> Result<(), Wait> {
    let VmDiff {
        guest,
        vm,
        provisioner,
        ..
    } = vm_diff;
    provisioner.check_could_be_made(guest)?;
    provisioner.check_can_be_seeded(guest, &vm.host)?;
    match under_way.filter(|first| *first != guest.name && vm.running) {
        Some(first) => Err(Queued::Behind(first.to_owned()).into()),
        None => Ok(()),
    }
}

/// What a replacement undoes is no drift. And a command that runs from a working tree makes no edit
/// that nobody has asked for. `making` are the VMs whose old ones are going or gone.
pub fn follow(options: &RunOptions, making: &[&VmSpec], plan: &mut Plan) {
    for change in &mut plan.changes {
        let is_part = match &change.object {
            Object::Vm { node, .. } | Object::HaResource { node, .. } => {
                making.iter().any(|it| it.name == *node)
            }
            Object::HaRule(_) | Object::Template { .. } | Object::Iso { .. } => !making.is_empty(),
            _ => false,
        };
        let is_ordered = change.action == Action::Replace && change.approval.is_some();
        if is_part {
            change.cause = Cause::Commit;
        } else if options.orders_only && !is_ordered {
            change.next = Err(Operator::NotOrdered.into());
            change.approval = None;
        }
    }
}
