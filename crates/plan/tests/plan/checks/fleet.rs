//! What must hold in the other clusters. The world has only `demo`, and is told of `staging`.

use std::time::Duration;

use kedge_model::{Scope, Standing, Trial, TrialState};
use serde_json::json;

use super::Guard::Permits;
use super::{Guard, Row, run};
use crate::world::{CLUSTER, World};

#[test]
fn rows() {
    run(ROWS);
}

const ROLL: &str = "roll node cp1";
const ONE_CLUSTER: Guard = Permits("it sees one cluster; the simulator's referee judges the site");

fn standing(world: &mut World) -> &mut Standing {
    let standings = &mut world.fleet.0;
    standings
        .entry(Scope::Cluster("staging".into()))
        .or_default()
}

/// Both clusters take their Talos from one file, which has just been raised.
fn share_an_upgrade(world: &mut World) {
    let version = json!({"file": "talos/version"});
    world.commit_files(json!({
        "talos/version": "v1.12.6",
        "secrets/staging.sops.yaml": include_str!("../../../../../examples/pair/secrets/pair.sops.yaml"),
        "clusters/demo.yaml": {"talos": {"version": version}},
        "clusters/staging.yaml": {
            "talos": {"version": version, "contract": "v1.12"},
            "kubernetes": {"version": "1.34.1"},
            "vm": false,
            "nodes": {"metal": {"role": "controlplane", "ip": "198.51.100.11"}},
        },
    }));
    standing(world).is_current = true;
}

fn put_on_trial(world: &mut World, state: TrialState) {
    standing(world).trials.push(Trial {
        cluster: "staging".into(),
        object: "node metal".into(),
        subjects: None,
        state,
    });
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "gates::may_begin gates::none_has_halted",
        given: share_an_upgrade,
        change: ROLL,
        trouble: |world| put_on_trial(world, TrialState::Halted(world.now)),
        says: "staging has halted on Talos v1.12.6",
        guard: ONE_CLUSTER,
    },
    Row {
        checks: "gates::none_goes_first",
        given: share_an_upgrade,
        change: ROLL,
        trouble: |world| put_on_trial(world, TrialState::First),
        says: "staging goes first with Talos v1.12.6",
        guard: ONE_CLUSTER,
    },
    Row {
        checks: "gates::others_are_read",
        given: share_an_upgrade,
        change: ROLL,
        trouble: |world| standing(world).is_current = false,
        says: "staging is read first",
        guard: ONE_CLUSTER,
    },
    Row {
        checks: "gates::others_are_read",
        given: share_an_upgrade,
        change: ROLL,
        trouble: |world| standing(world).unread_nodes = Some("it is away".into()),
        says: "staging may have halted on Talos v1.12.6, and it is away",
        guard: ONE_CLUSTER,
    },
    Row {
        checks: "gates::stages_have_run gates::has_soaked",
        given: share_an_upgrade,
        change: ROLL,
        trouble: |world| {
            world.commit(json!({"policy": {"after": ["staging"], "soak": "2h"}}));
            standing(world).stage = Some(kedge_model::StageStanding {
                soak: Default::default(),
                at: world.now,
                healthy_at: Some(world.now),
                trouble: None,
                soaked: [("talos/version".into(), Duration::from_secs(3600))].into(),
            });
        },
        says: "talos/version soaks in staging for 2h, until 2026-01-07 13:00:00 UTC",
        guard: ONE_CLUSTER,
    },
];

/// As for bare metal, which has no VM to tell its uptime.
#[test]
fn between_runs_of_apply_heartbeats_measure_a_soak_less_their_lag() {
    let mut world = World::healthy();
    share_an_upgrade(&mut world);
    world.commit_files(json!({
        "talos/version": "v1.12.5",
        "clusters/staging.yaml": {"policy": {"after": [CLUSTER], "soak": "2h"}},
    }));
    world.options.interactive = true;
    let start = world.now;
    let mut soaked_at = |minutes: u64| {
        for node in ["cp1", "cp2", "cp3", "w1", "w2"] {
            world.vm(node).uptime = None;
            world.kube(node).heartbeat = Some(start + Duration::from_secs(minutes * 60));
        }
        let (_, plan) = world.plans().remove(0);
        world.record.carried = plan.carried;
        plan.standing.stage.unwrap().soaked["talos/version"].as_secs() / 60
    };
    assert_eq!([soaked_at(0), soaked_at(60), soaked_at(600)], [0, 55, 120]);
}
