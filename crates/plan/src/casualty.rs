//! Keeps a rollout halted when the node that it broke leaves Git, or its VM is deleted or restored, and its mark with it.

use super::due::Due;
use super::facts::{Facts, Member, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

/// Gives the casualty, if its halt stands.
pub fn follow<'a>(facts: &Facts<'a>, dues: &[Due], plan: &mut Plan) -> Option<&'a Casualty> {
    let remembered = facts.controls.record.memory.casualty.as_ref();
    if let Some((_, member)) = facts.declared().find(|(_, member)| is_broken(facts, member)) {
        let targets = facts.cluster.nodes.iter().map(|node| (node.name.clone(), facts.target(node))).collect();
        let same = remembered.filter(|known| is(known, &member) && known.targets == targets);
        let at = same.map_or(facts.controls.now, |known| known.at);
        plan.memory.casualty =
            Some(Casualty { node: member.name().to_owned(), machine: machine(&member), targets, at });
        return None;
    }
    let casualty = remembered?;
    let is_unread =
        |(node, standing): &(&Node, Standing)| node.name == casualty.node && matches!(standing, Standing::Unknown(_));
    if facts.slots.iter().any(is_unread) {
        return None;
    }
    if let Some(member) = facts.members().find(|member| is(casualty, member)) {
        let is_declared = facts.declared().any(|(_, declared)| declared.is(&member));
        let is_in_rollout = member.mark.claim.is_some() || member.mark.unverified.is_some();
        let is_unhealthy = member.mark.leaving || facts.known_ailment(&member, facts.has_network).is_some();
        if !is_unhealthy || (is_declared && !is_in_rollout) {
            plan.memory.casualty = None;
        }
        if !is_unhealthy || is_declared {
            return None;
        }
    }
    let unchanged: Vec<_> =
        dues.iter().filter(|due| casualty.targets.get(&due.node.name) == Some(&facts.target(due.node))).collect();
    let is_due = |due: &&Due| due.config.is_some() || due.needs_reboot() || due.member.mark.upgrading_to.is_some();
    let is_lifted = facts.controls.orders.lifted.contains(&casualty.at);
    if is_lifted || !unchanged.iter().any(is_due) {
        let is_all_read = facts.unknown().is_none() && unchanged.iter().all(|due| due.member.talos().is_some());
        if is_lifted || is_all_read {
            plan.memory.casualty = None;
        }
        return None;
    }
    let message =
        format!("the rollout halted: {} was unhealthy after its turn, and has since been taken away", casualty.node);
    let hint = "revert the commit; or, if that was not to blame, run `kedge resume` or `kedge apply --resume`";
    plan.halt(Object::Node(casualty.node.clone()), casualty.at, Problem::new(message).hint(hint));
    Some(casualty)
}

fn is_broken(facts: &Facts, member: &Member) -> bool {
    let mark = member.mark;
    let has_new_config = mark.unverified.as_ref().is_some_and(|unverified| !unverified.was_unhealthy);
    let has_rebooted = |claim: &Claim| {
        let attempt = claim.attempt.as_ref().zip(member.talos());
        !claim.mending && attempt.is_some_and(|(attempt, talos)| attempt.boot_id.as_ref() != Some(&talos.boot_id))
    };
    let is_changed = has_new_config || mark.claim.as_ref().is_some_and(has_rebooted) || facts.halt_of(member).is_some();
    is_changed && member.counts() && facts.known_ailment(member, facts.has_network).is_some()
}

fn is(casualty: &Casualty, member: &Member) -> bool {
    casualty.node == member.name() && casualty.machine == machine(member)
}

fn machine(member: &Member) -> String {
    digest(member.vm.iter().flat_map(|vm| [vm.uuid(), vm.generation()]).flatten())
}
