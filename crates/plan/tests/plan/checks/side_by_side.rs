//! Several workers at once.

use kedge_model::{Role, Turn};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

/// Of four workers, two are due the same change.
fn two_at_once(world: &mut World) {
    world.add_node("w3", Role::Worker, 23);
    world.add_node("w4", Role::Worker, 24);
    world.commit(json!({"policy": {"maxUnavailable": 2}}));
    world.converge();
    world.add_memory("w1");
    world.add_memory("w2");
}

/// The first is claimed, and its change counts as proven.
fn beside_the_first(world: &mut World) {
    two_at_once(world);
    world.take(1, "roll node w1");
    let (_, change) = world.plans().remove(0).1.carried.first_worker.unwrap();
    world.record.carried.proven.insert(change);
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "side_by_side::room_for_worker",
        given: beside_the_first,
        change: "roll node w2",
        trouble: |world| world.crash("w3"),
        says: "is 2, and these are out of service: w1, w3",
        guard: Refuses("as many workers as are allowed"),
    },
    Row {
        checks: "side_by_side::room_for_worker",
        given: beside_the_first,
        change: "roll node w2",
        trouble: |world| world.crash("cp3"),
        says: "cp3",
        guard: Refuses("cp3 is down"),
    },
    Row {
        checks: "side_by_side::rolled_workers_stay_up",
        given: |world| {
            beside_the_first(world);
            world.commit(json!({"policy": {"maxUnavailable": 3}}));
            let turns = &mut world.record.carried.turns;
            turns.insert("w3".into(), Turn::Took(Some(60)));
        },
        change: "roll node w2",
        trouble: |world| world.crash("w3"),
        says: "w3 does not answer",
        guard: Permits("the limit holds"),
    },
    Row {
        checks: "side_by_side::worker_may_join_others",
        given: beside_the_first,
        change: "roll node w2",
        trouble: |world| world.halt("w1"),
        says: "w1",
        guard: Refuses("halted at w1"),
    },
    Row {
        checks: "side_by_side::may_go_down_beside_others",
        given: |world| {
            beside_the_first(world);
            world.take(1, "roll node w2");
            let claim = world.mark("w2").claim.as_mut().unwrap();
            claim.installed = Some(kedge_model::Installed::Uncertain);
        },
        change: "roll node w2",
        trouble: |world| world.halt("w1"),
        says: "w1",
        guard: Permits("it was claimed before the halt, and the limit holds"),
    },
];
