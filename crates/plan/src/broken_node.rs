//! Keeps a rollout halted when the node that it broke leaves Git, or its VM is deleted or restored, and its mark with it.

use super::diff::NodeDiff;
use super::view::{ClusterView, ManagedNode, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

/// Gives the casualty, if its halt stands.
pub fn follow<'a>(view: &ClusterView<'a>, diffs: &[NodeDiff], plan: &mut Plan) -> Option<&'a BrokenNode> {
    let remembered = view.context.record.carried.broken_node.as_ref();
    if let Some((_, member)) = view.declared().find(|(_, member)| is_broken(view, member)) {
        let targets = view.cluster.nodes.iter().map(|node| (node.name.clone(), view.target(node))).collect();
        let same = remembered.filter(|known| is(known, &member) && known.targets == targets);
        let at = same.map_or(view.context.now, |known| known.at);
        plan.carried.broken_node =
            Some(BrokenNode { node: member.name().to_owned(), machine: machine(&member), targets, at });
        return None;
    }
    let broken_node = remembered?;
    let is_unread = |(node, standing): &(&NodeSpec, Standing)| {
        node.name == broken_node.node && matches!(standing, Standing::Unknown(_))
    };
    if view.nodes.iter().any(is_unread) {
        return None;
    }
    if let Some(member) = view.members().find(|member| is(broken_node, member)) {
        let is_declared = view.declared().any(|(_, declared)| declared.is(&member));
        let is_in_rollout = member.mark.claim.is_some() || member.mark.unverified.is_some();
        let is_unhealthy = member.mark.leaving || view.known_ailment(&member, view.has_network).is_some();
        if !is_unhealthy || (is_declared && !is_in_rollout) {
            plan.carried.broken_node = None;
        }
        if !is_unhealthy || is_declared {
            return None;
        }
    }
    let unchanged: Vec<_> =
        diffs.iter().filter(|diff| broken_node.targets.get(&diff.node.name) == Some(&view.target(diff.node))).collect();
    let is_due =
        |diff: &&NodeDiff| diff.config.is_some() || diff.needs_reboot() || diff.member.mark.upgrading_to.is_some();
    let is_lifted = view.context.options.lifted.contains(&broken_node.at);
    if is_lifted || !unchanged.iter().any(is_due) {
        let is_all_read = view.unknown().is_none() && unchanged.iter().all(|diff| diff.member.talos().is_some());
        if is_lifted || is_all_read {
            plan.carried.broken_node = None;
        }
        return None;
    }
    let message =
        format!("the rollout halted: {} was unhealthy after its turn, and has since been taken away", broken_node.node);
    let hint = "revert the commit; or, if that was not to blame, run `kedge resume` or `kedge apply --resume`";
    plan.halt(Object::Node(broken_node.node.clone()), broken_node.at, Problem::new(message).hint(hint));
    Some(broken_node)
}

fn is_broken(view: &ClusterView, member: &ManagedNode) -> bool {
    let mark = member.mark;
    let has_new_config = mark.unverified.as_ref().is_some_and(|unverified| !unverified.was_unhealthy);
    let has_rebooted = |claim: &Claim| {
        let attempt = claim.attempt.as_ref().zip(member.talos());
        !claim.repairing && attempt.is_some_and(|(attempt, talos)| attempt.boot_id.as_ref() != Some(&talos.boot_id))
    };
    let is_changed = has_new_config || mark.claim.as_ref().is_some_and(has_rebooted) || view.halt_of(member).is_some();
    is_changed && member.has_joined() && view.known_ailment(member, view.has_network).is_some()
}

fn is(broken_node: &BrokenNode, member: &ManagedNode) -> bool {
    broken_node.node == member.name() && broken_node.machine == machine(member)
}

fn machine(member: &ManagedNode) -> String {
    digest(member.vm.iter().flat_map(|vm| [vm.uuid(), vm.generation()]).flatten())
}
