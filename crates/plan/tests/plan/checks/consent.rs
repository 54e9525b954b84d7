//! What only a person can allow.

use serde_json::json;

use super::Guard::Refuses;
use super::{Row, run};
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

#[test]
fn the_guard_permits_no_write_without_the_lease() {
    let mut world = World::healthy();
    world.upgrade_talos();
    let planned = world.planned(ROLL).unwrap();
    assert_eq!(world.ask_guard(&planned), Ok(()));
    world.options.no_lease = Some(kedge_model::NoLease::NotTaken);
    assert_eq!(
        world.ask_guard(&planned),
        Err(kedge_guard::Refusal::NoLease)
    );
}

const ROLL: &str = "roll node cp1";

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "consent::consent consent::mode_is_enforce",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.commit(json!({"policy": {"mode": "observe"}})),
        says: "the mode is `observe`",
        guard: Refuses("the mode is `observe`"),
    },
    // A claim is written on the VM.
    Row {
        checks: "consent::mode_is_enforce",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.commit(json!({"policy": {"mode": {"proxmox": "observe"}}})),
        says: "the mode is `observe`",
        guard: Refuses("the mode is `observe`"),
    },
    Row {
        checks: "consent::not_paused",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.options.paused = true,
        says: "kedge is paused",
        guard: Refuses("kedge is paused"),
    },
    Row {
        checks: "consent::not_paused",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.options.paused_cluster = Some("demo".into()),
        says: "demo is paused",
        guard: Refuses("kedge is paused"),
    },
    Row {
        checks: "consent::approved",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.commit(json!({"policy": {"approve": "disruptive"}})),
        says: "it is disruptive",
        guard: Refuses("nobody has agreed"),
    },
    Row {
        checks: "consent::approved",
        given: |world| world.remove_node("w1"),
        change: "remove node w1",
        trouble: |world| world.options.allow_destructive = false,
        says: "it is destructive",
        guard: Refuses("nobody has agreed"),
    },
    // The claim has come back with a backup, so it is no record of consent.
    Row {
        checks: "consent::approved",
        given: |world| {
            world.remove_node("w1");
            world.take(4, "remove node w1");
            world.options.allow_destructive = false;
        },
        change: "remove node w1",
        trouble: |world| {
            world.set("w1", "vmgenid", "restored");
            world.kube("w1").cordon_annotation = None;
        },
        says: "it is destructive",
        guard: Refuses("nobody has agreed"),
    },
    Row {
        checks: "consent::window_is_open",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| {
            world.commit(json!({"policy": {"window": {"start": "0 2 * * sun", "duration": "4h"}}}))
        },
        says: "the window opens",
        guard: Refuses("the window is closed"),
    },
    Row {
        checks: "checks::downtime_is_allowed",
        given: |world| {
            world.commit(json!({"nodes": {"cp3": null}, "policy": {"allowDowntime": true}}));
            world.converge();
            world.upgrade_talos();
        },
        change: ROLL,
        trouble: |world| world.commit(json!({"policy": {"allowDowntime": false}})),
        says: "set `policy.allowDowntime: true`",
        guard: Refuses("etcd would lose its quorum"),
    },
];
