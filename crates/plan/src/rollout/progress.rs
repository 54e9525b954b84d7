//! How many nodes have had their reboot, and how long the rest will take.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kedge_model::{
    Action, Blocker, CarriedState, Change, Chore, Object, Plan, RolloutProgress, Turn,
};

use crate::view::ClusterView;

pub(super) fn is_reboot(change: &Change) -> bool {
    matches!(
        (&change.object, change.action),
        (Object::Node(_), Action::Roll | Action::Reboot)
    )
}

/// It waits for no person, window or other cluster.
pub(super) fn is_moving(change: &Change) -> bool {
    matches!(
        change.blocker(),
        None | Some(
            Blocker::Progress
                | Blocker::Queued
                | Blocker::Health
                | Blocker::Dependency
                | Blocker::Lease
        )
    )
}

/// The queue cannot go on until a person acts.
pub(super) fn is_stuck(plan: &Plan) -> bool {
    let mut reboots = plan.changes.iter().filter(|change| is_reboot(change));
    !plan.halts.is_empty() || reboots.any(|change| change.blocker() == Some(Blocker::Operator))
}

/// None unless a node is due a reboot.
pub fn follow(
    view: &ClusterView,
    plan: &Plan,
    carried: &mut CarriedState,
) -> Option<RolloutProgress> {
    let reboots = || plan.changes.iter().filter(|change| is_reboot(change));
    let due = BTreeSet::from_iter(reboots().filter_map(|change| change.object.node()));
    if due.is_empty() && view.unreadable_vm().is_none() {
        carried.turns.clear();
        carried.due.clear();
        return None;
    }
    note_turns(view, &due, &mut carried.turns);
    // A node that cannot be read is not in the plan, but its turn is still to come.
    carried.due.retain(|name| {
        plan.unread.contains(&Object::Node(name.clone()))
            && !matches!(carried.turns.get(name), Some(Turn::Took(_)))
    });
    carried.due.extend(due.iter().map(ToString::to_string));
    if carried.due.is_empty() {
        return None;
    }
    for node in reboots()
        .filter(|change| !is_moving(change))
        .filter_map(|change| change.object.node())
    {
        if let Some(Turn::Since(time)) = carried.turns.get_mut(node) {
            *time = None;
        }
    }
    let is_under_way = !is_stuck(plan)
        && reboots().all(is_moving)
        && reboots().any(|change| matches!(change.blocker(), None | Some(Blocker::Progress)));
    // Nothing says how long a turn will take once it has taken twice the usual time.
    let is_late = |typical: Duration| {
        let mut turns = carried.turns.values();
        turns.any(|turn| matches!(turn, Turn::Since(Some(time)) if view.context.elapsed(*time) > typical * 2))
    };
    let typical = carried.typical_turn();
    let typical =
        typical.filter(|it| is_under_way && view.unreadable_vm().is_none() && !is_late(*it));
    let done = carried
        .turns
        .values()
        .filter(|turn| matches!(turn, Turn::Took(_)))
        .count();
    Some(RolloutProgress {
        done,
        total: done + carried.due.len(),
        seconds_left: typical
            .map(|typical| seconds_left(view, &due, &carried.turns, typical.as_secs())),
    })
}

fn note_turns(view: &ClusterView, due: &BTreeSet<&str>, turns: &mut BTreeMap<String, Turn>) {
    for (_, node) in view.declared() {
        let name = node.name();
        match (turns.get(name), due.contains(name), &node.mark.claim) {
            (None | Some(Turn::Took(_)), true, Some(claim)) => {
                let is_start = claim.attempt.is_none() && node.cordon_annotation().is_none();
                turns.insert(
                    name.to_owned(),
                    Turn::Since(is_start.then_some(view.context.now)),
                );
            }
            (Some(Turn::Since(time)), false, _) => {
                let seconds = time.map(|time| view.context.elapsed(time).as_secs());
                turns.insert(name.to_owned(), Turn::Took(seconds));
            }
            // It has given way, or a later commit has made it due again.
            (Some(_), true, None) => {
                turns.remove(name);
            }
            _ => {}
        }
    }
}

fn seconds_left(
    view: &ClusterView,
    due: &BTreeSet<&str>,
    turns: &BTreeMap<String, Turn>,
    typical: u64,
) -> u64 {
    let mut alone = 0;
    // When each of the places for workers is free again.
    let mut places = vec![0; view.cluster.workers_at_once().min(due.len())];
    let has_first_worker = view.declared().any(|(_, node)| {
        !node.is_control_plane() && matches!(turns.get(node.name()), Some(Turn::Took(_)))
    });
    let mut goes_alone = !has_first_worker;
    let mut nodes = Vec::from_iter(
        view.declared()
            .map(|(_, node)| node)
            .filter(|it| due.contains(it.name())),
    );
    nodes.sort_by_key(|node| node.mark.claim.is_none());
    for node in nodes {
        let left = match turns.get(node.name()) {
            Some(Turn::Since(Some(time))) => {
                typical.saturating_sub(view.context.elapsed(*time).as_secs())
            }
            _ => typical,
        };
        let is_ordered = view
            .context
            .options
            .orders
            .instance(node.name(), Chore::Reboot)
            .is_some();
        if node.is_control_plane() || is_ordered || std::mem::take(&mut goes_alone) {
            alone += left;
        } else if let Some(first_free) = places.iter_mut().min() {
            *first_free += left;
        }
    }
    alone + places.into_iter().max().unwrap_or(0)
}
