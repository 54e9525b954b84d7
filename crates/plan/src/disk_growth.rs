//! Talos grows a volume only while it boots, so a node whose disk kedge grows is due a reboot. Its
//! mark records that debt. A disk that grew earlier, or by hand, causes none.

use kedge_model::{Change, Field, Properties};

use crate::guest::VmDiff;
use crate::node::ManagedNode;

/// Puts the record before the change that would grow a disk.
pub fn record_first(mut change: Change, vm_diff: &VmDiff, node: &ManagedNode) -> Change {
    if let Some(boot_id) = boot_id(node)
        && is_pending(vm_diff, node)
        && !is_recorded(node)
    {
        change.next = Ok(node.update_mark("record that its disk grows", |mark| {
            mark.grown_in = Some(boot_id.to_owned())
        }));
    }
    change
}

/// Whether a disk on which Talos has a volume is yet to grow.
pub fn is_pending(vm_diff: &VmDiff, node: &ManagedNode) -> bool {
    let has_user_volumes = node
        .talos()
        .is_some_and(|talos| talos.config.parsed.has_user_volumes());
    vm_diff.vm.running
        && vm_diff.disks().any(|(slot, disk, live)| {
            (has_user_volumes || !vm_diff.guest.disks.contains_key(slot))
                && vm_diff.vm.active.contains_key(slot)
                && live
                    .and_then(Properties::bytes)
                    .is_some_and(|bytes| bytes < disk.wanted_gib() << 30)
        })
}

/// A disk has grown, or is about to, in its present boot.
pub fn is_recorded(node: &ManagedNode) -> bool {
    node.mark.grown_in.is_some() && node.mark.grown_in.as_deref() == boot_id(node)
}

/// What the reboot is for, if one is due.
pub fn reboot_reason(vm_diff: &VmDiff, node: &ManagedNode) -> Option<Field> {
    node.talos()?;
    let is_due = if is_pending(vm_diff, node) {
        // A reboot that is under way would come too soon.
        node.mark.claim.is_none()
    } else {
        is_recorded(node)
    };
    is_due.then(|| Field::new("new room on its disk", Some("unused"), "in use"))
}

fn boot_id<'a>(node: &ManagedNode<'a>) -> Option<&'a str> {
    let reported = node.kube.map(|kube| kube.boot_id.as_str());
    node.talos()
        .map(|talos| talos.boot_id.as_str())
        .or(reported)
}
