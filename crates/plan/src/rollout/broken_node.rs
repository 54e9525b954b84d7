//! Keeps a rollout halted when the node that it broke leaves Git, or its VM is deleted or restored,
//! and its mark with it.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_model::{BrokenNode, MAINTENANCE_TARGET, Object, Plan, REMOVAL_TARGET};

use crate::diff::NodeDiff;
use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// Gives the broken node that the next pass is to know of, and whether the one known now halts the
/// rollout.
pub fn track(view: &ClusterView, diffs: &[NodeDiff]) -> (Option<BrokenNode>, bool) {
    let known = view.context.record.carried.broken_node.as_ref();
    let is_halted = |node: &ManagedNode| {
        let halt = view.standing_halt(node);
        halt.is_some_and(|halt| halt.target != MAINTENANCE_TARGET)
    };
    let broken = view.declared().find(|(_, node)| is_broken(view, node));
    if let Some((_, node)) = broken.or_else(|| view.declared().find(|(_, node)| is_halted(node))) {
        let targets = targets(view);
        let same = known.filter(|known| is_same(known, &node) && known.targets == targets);
        let at = same.map_or(view.context.now, |known| known.at);
        return (
            Some(BrokenNode {
                node: node.name().to_owned(),
                machine: node.vm_fingerprint(),
                targets,
                at,
                halted: view.standing_halt(&node).is_some(),
            }),
            false,
        );
    }
    let Some(known) = known.cloned().or_else(|| removed_while_broken(view)) else {
        return (None, false);
    };
    match judge(view, diffs, &known) {
        Outcome::Forgotten => (None, false),
        Outcome::Remembered => (Some(known), false),
        Outcome::Halts => {
            let halted = true;
            (Some(BrokenNode { halted, ..known }), true)
        }
    }
}

/// Without a journal, only its mark tells of a broken node that has left Git. What Git wanted then
/// is unknown, and is taken to be what it wants now.
fn removed_while_broken(view: &ClusterView) -> Option<BrokenNode> {
    if !view.context.record.last_synced.is_empty() {
        return None;
    }
    let halt_of = |node: &ManagedNode| {
        let halt = node.mark.halt.as_ref()?;
        (halt.target != REMOVAL_TARGET).then_some(halt.at)
    };
    let node = view.removed_nodes.iter().find(|node| {
        node.mark
            .claim
            .as_ref()
            .is_none_or(|claim| !claim.is_for_removal())
            && (is_broken(view, node) || (halt_of(node).is_some() && view.is_known_unhealthy(node)))
    })?;
    Some(BrokenNode {
        node: node.name().to_owned(),
        machine: node.vm_fingerprint(),
        targets: targets(view),
        at: halt_of(node).unwrap_or(view.context.now),
        halted: halt_of(node).is_some(),
    })
}

fn targets(view: &ClusterView) -> BTreeMap<String, String> {
    let nodes = view.cluster.nodes.iter();
    nodes
        .map(|spec| (spec.name.clone(), view.target(spec)))
        .collect()
}

pub fn report(broken: &BrokenNode) -> Plan {
    let mut plan = Plan::default();
    let message = format!(
        "the rollout halted: {} did not get through its turn, and has since been taken away",
        broken.node
    );
    let hint = "revert the commit; or, if that was not to blame, run `kedge resume` or `kedge apply --resume`";
    plan.halt(
        Object::Node(broken.node.clone()),
        broken.at,
        Problem::new(message).hint(hint),
    );
    plan
}

enum Outcome {
    Forgotten,
    Remembered,
    Halts,
}

fn judge(view: &ClusterView, diffs: &[NodeDiff], broken: &BrokenNode) -> Outcome {
    if view
        .nodes
        .iter()
        .any(|(spec, status)| spec.name == broken.node && matches!(status, VmStatus::Unreadable))
    {
        return Outcome::Remembered;
    }
    if let Some(node) = view.managed_nodes().find(|node| is_same(broken, node)) {
        let is_in_git = view.declared().any(|(_, declared)| declared.is(&node));
        let has_recovered = !node.mark.leaving && !view.is_known_unhealthy(&node);
        if has_recovered && (is_in_git || !broken.halted) {
            return Outcome::Forgotten;
        }
        // While it is in Git, its own mark keeps the others waiting.
        if is_in_git {
            let is_in_rollout = node.mark.claim.is_some() || node.mark.unverified.is_some();
            return if is_in_rollout {
                Outcome::Remembered
            } else {
                Outcome::Forgotten
            };
        }
    }
    if view.context.options.lifted.contains(&broken.at) {
        return Outcome::Forgotten;
    }
    let has_same_target =
        |diff: &&NodeDiff| broken.targets.get(&diff.spec.name) == Some(&view.target(diff.spec));
    let at_risk: Vec<_> = diffs.iter().filter(has_same_target).collect();
    if at_risk.iter().any(|diff| {
        diff.config.is_some() || diff.needs_reboot() || diff.node.mark.upgrading_to.is_some()
    }) {
        return Outcome::Halts;
    }
    let is_all_read =
        view.unreadable_vm().is_none() && at_risk.iter().all(|diff| diff.node.talos().is_some());
    if is_all_read {
        Outcome::Forgotten
    } else {
        Outcome::Remembered
    }
}

/// It is unhealthy after a rollout has changed it.
fn is_broken<'a>(view: &ClusterView<'a>, node: &ManagedNode<'a>) -> bool {
    let has_new_config = node
        .mark
        .unverified
        .as_ref()
        .is_some_and(|unverified| !unverified.was_unhealthy);
    let was_rebooted =
        node.mark
            .claim
            .as_ref()
            .is_some_and(|claim| match (&claim.attempt, node.talos()) {
                (Some(attempt), Some(talos)) => {
                    !claim.repairing && attempt.boot_id.as_ref() != Some(&talos.boot_id)
                }
                _ => false,
            });
    let was_changed = has_new_config || was_rebooted || view.standing_halt(node).is_some();
    was_changed && node.has_joined() && view.is_known_unhealthy(node)
}

fn is_same(broken: &BrokenNode, node: &ManagedNode) -> bool {
    broken.node == node.name() && broken.machine == node.vm_fingerprint()
}
