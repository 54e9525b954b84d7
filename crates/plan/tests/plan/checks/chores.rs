//! Reboots, replacements and repairs.

use kedge_model::{Chore, HaState, Order, Orders};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::edits::MINUTE;
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

fn order(world: &mut World, chore: Chore, node: &str) {
    let order = Order {
        chore,
        instance: None,
        is_agreed: true,
        is_urgent: false,
    };
    let mut orders = Orders([(node.to_owned(), order)].into());
    world.options.orders = orders.clone();
    orders.follow(&world.plans()[0].1.orders);
    world.options = world.options.clone().with_orders(&orders);
}

fn sick_worker(world: &mut World) {
    world.commit(json!({"policy": {"repair": true, "approve": "disruptive"}}));
    world.unhealthy_since = Some(world.now - MINUTE * 2);
    world.crash("w1");
    world.wait(MINUTE * 11);
}

const ONLY_DOWN: &str = "the worker is down already";

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "chores::chore_may_start",
        given: |world| order(world, Chore::Reboot, "w1"),
        change: "reboot node w1",
        trouble: |world| world.crash("w2"),
        says: "w2 does not answer",
        guard: Refuses("w2 is down"),
    },
    Row {
        checks: "replace::no_peer_is_being_replaced",
        given: |world| order(world, Chore::Reboot, "w1"),
        change: "reboot node w1",
        trouble: |world| {
            let replacing = &mut world.record.carried.replacing;
            replacing.insert("w2".into(), Chore::Replace);
            world.make_new("w2");
        },
        says: "w2",
        guard: Permits("a node that has yet to join runs nothing"),
    },
    Row {
        checks: "join::quorum_is_steady",
        // The claimed node waits for this join, so the join must not wait for it.
        given: |world| {
            world.upgrade_talos();
            world.take(3, "roll node cp1");
            let replacing = &mut world.record.carried.replacing;
            replacing.insert("cp3".into(), Chore::Replace);
            world.make_new("cp3");
        },
        change: "configure node cp3",
        trouble: |world| {
            let mut rebooting = World::healthy();
            rebooting.upgrade_talos();
            rebooting.take(4, "roll node cp1");
            *world.mark("cp1") = rebooting.mark("cp1").clone();
        },
        says: "cp1 goes first",
        guard: Permits("it joins as a learner, which does not count towards the quorum"),
    },
    Row {
        checks: "replace::can_be_replaced replace::etcd_can_do_without",
        given: |world| order(world, Chore::Replace, "cp1"),
        change: "replace node cp1",
        trouble: |world| {
            world.break_etcd("cp2");
            world.break_etcd("cp3");
            world.observed.etcd = kedge_model::Seen::Absent;
        },
        says: "may hold the only copy",
        guard: Refuses("cp2 is down"),
    },
    Row {
        checks: "provisioner::could_be_made provisioner::template_exists",
        given: |world| order(world, Chore::Replace, "w1"),
        change: "replace node w1",
        trouble: |world| world.commit(json!({"vm": {"template": 9001}})),
        says: "there is no template 9001",
        guard: Permits("a person has agreed to the loss"),
    },
    Row {
        checks: "repair::may_repair",
        given: sick_worker,
        change: "repair node w1",
        trouble: |world| world.crash("w2"),
        says: "2 of 2 workers are sick",
        guard: Permits(ONLY_DOWN),
    },
    Row {
        checks: "repair::may_repair",
        given: sick_worker,
        change: "repair node w1",
        trouble: |world| world.put_under_ha("w1", HaState::Stopped),
        says: "HA is at work on w1",
        guard: Permits(ONLY_DOWN),
    },
    Row {
        checks: "repair::may_repair",
        given: sick_worker,
        change: "repair node w1",
        trouble: |world| world.commit(json!({"policy": {"repair": null}})),
        says: "degraded",
        guard: Refuses("nobody has agreed"),
    },
];
