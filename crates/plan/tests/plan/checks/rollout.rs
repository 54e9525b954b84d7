//! One node at a time, and only while the cluster can spare it.

use kedge_model::{HaState, StepErrorKind};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::edits::MINUTE;
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

const ROLL: &str = "roll node cp1";
const UPDATE: &str = "update node cp1";
const KUBERNETES: &str = "upgrade kubernetes";

fn claim(world: &mut World, name: &str) {
    world.mark(name).claim = serde_json::from_value(json!({"target": "another"})).unwrap();
}

/// The reboot of cp1 is next.
fn drained(world: &mut World) {
    world.upgrade_talos();
    world.take(3, ROLL);
}

/// cp1 still votes, but has long been NotReady, and is claimed so that its reboot may fix that.
fn claimed_for_repair(world: &mut World) {
    world.upgrade_talos();
    world.kube("cp1").ready = false;
    world.wait(MINUTE * 6);
    world.take(1, ROLL);
}

/// The first API server is next.
fn kubernetes_upgrade_begun(world: &mut World) {
    world.upgrade_kubernetes();
    world.take(1, KUBERNETES);
}

fn first_api_server_runs(world: &mut World) {
    world.kubernetes().static_pods[0].version = "1.35.0".parse().ok();
}

/// The first API server has not started on the new version, and the commit has been reverted.
fn kubernetes_upgrade_reverted(world: &mut World) {
    kubernetes_upgrade_begun(world);
    world.take(1, KUBERNETES);
    world.commit(json!({"kubernetes": {"version": "1.34.1"}}));
}

pub(super) const ROWS: &[Row] = &[
    // Before a node is claimed
    Row {
        checks: "start::is_next",
        given: |world| world.add_memory("cp2"),
        change: "roll node cp2",
        trouble: |world| {
            world.add_memory("cp1");
            world.hold("cp1");
        },
        says: "cp1 goes first",
        guard: Permits("either order is safe, and the second to be claimed is refused"),
    },
    Row {
        checks: "start::may_start start::is_next",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| {
            claim(world, "cp2");
            world.hold("cp2");
        },
        says: "cp2 goes first",
        guard: Refuses("cp2 is down or being changed"),
    },
    Row {
        checks: "checks::not_halted",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.halt("w2"),
        says: "the rollout is halted at w2",
        guard: Refuses("the rollout is halted at w2"),
    },
    Row {
        checks: "checks::no_config_is_unverified",
        given: World::add_sysctl,
        change: UPDATE,
        trouble: |world| {
            world.leave_unverified("w2");
            world.hold("w2");
        },
        says: "w2 has a new config",
        guard: Refuses("w2 is down or being changed"),
    },
    Row {
        checks: "checks::can_spare checks::vms_are_readable",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.hide_vm("w2"),
        says: "the VM of w2 cannot be read",
        guard: Refuses("w2 is down or being changed"),
    },
    Row {
        checks: "checks::peers_are_healthy",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.silence("w2"),
        says: "w2 does not answer",
        guard: Refuses("w2 is down or being changed"),
    },
    Row {
        checks: "checks::other_kube_nodes_are_ready",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| {
            world.crash("w2");
            world.delete_vm("w2");
        },
        says: "w2 is not Ready",
        guard: Refuses("w2 is down or being changed"),
    },
    // Kubernetes takes a while to notice.
    Row {
        checks: "checks::etcd_is_healthy",
        given: drained,
        change: ROLL,
        trouble: |world| world.delete_vm("cp3"),
        says: "the etcd member cp3 is not a healthy voter",
        guard: Refuses("cp3 is down or being changed"),
    },
    Row {
        checks: "checks::etcd_is_healthy checks::etcd_has_no_alarm",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.etcd().alarms.push("NOSPACE".into()),
        says: "etcd has the alarm NOSPACE",
        guard: Refuses("etcd has an alarm"),
    },
    Row {
        checks: "checks::ha_is_stopping_no_node",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.put_under_ha("cp2", HaState::Stopped),
        says: "HA is about to stop cp2",
        guard: Refuses("cp2 is down or being changed"),
    },
    Row {
        checks: "checks::last_config_has_settled",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.reconfigured = Some(world.now),
        says: "the last node is settling",
        guard: Permits("the wait is for a list that lags, and the guard reads the same list"),
    },
    Row {
        checks: "checks::policy_checks_pass",
        given: |world| {
            let check =
                json!({"apiVersion": "v1", "kind": "Pod", "name": "db", "condition": "Ready"});
            world.commit(json!({"policy": {"checks": [check]}}));
            world.upgrade_talos();
        },
        change: ROLL,
        trouble: |world| {
            world
                .kubernetes()
                .failing_checks
                .push((0, "it is not Ready".into()))
        },
        says: "the check of Pod db fails",
        guard: Refuses("one of `policy.checks` fails"),
    },
    Row {
        checks: "start::config_is_accepted",
        given: |world| world.add_memory("cp1"),
        change: ROLL,
        trouble: |world| world.fail(ROLL, StepErrorKind::Rejected, "no such key"),
        says: "no such key",
        guard: Permits("the node refuses the config again in the claim's dry run"),
    },
    Row {
        checks: "start::healthy_or_long_down",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.kube("cp1").ready = false,
        says: "cp1 is not Ready",
        guard: Permits("no second node goes down"),
    },
    Row {
        checks: "node::not_held lifecycle::vm_not_held",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| world.hold("cp1"),
        says: "is tagged kedge-hold",
        guard: Refuses("a person holds the VM of cp1"),
    },
    Row {
        checks: "lifecycle::lock_is_not_stale",
        given: World::upgrade_talos,
        change: ROLL,
        trouble: |world| {
            world.set("cp1", "lock", "migrate");
            let vmid = world.vm("cp1").vmid;
            let inventory = &mut world.observed.proxmox_state.inventory;
            inventory.stale_locks.insert(vmid);
        },
        says: "a migration has left it locked",
        guard: Refuses("a person holds the VM of cp1"),
    },
    // Between the claim and the reboot
    Row {
        checks: "start::may_go_down drain::peers_allow_it",
        given: drained,
        change: ROLL,
        trouble: |world| world.break_etcd("cp2"),
        says: "etcd on cp2 is unhealthy",
        guard: Refuses("cp2 is down or being changed"),
    },
    Row {
        checks: "checks::other_control_planes_are_voters",
        given: claimed_for_repair,
        change: ROLL,
        trouble: |world| world.break_etcd("cp2"),
        says: "etcd on cp2 is unhealthy",
        guard: Refuses("etcd would lose its quorum"),
    },
    Row {
        checks: "checks::other_etcd_members_are_voters",
        given: claimed_for_repair,
        change: ROLL,
        trouble: |world| world.delete_vm("cp3"),
        says: "the etcd member cp3 is not a healthy voter",
        guard: Refuses("etcd would lose its quorum"),
    },
    // A config that needs no reboot
    Row {
        checks: "config::may_configure checks::queue_is_open checks::nothing_is_under_way",
        given: World::add_sysctl,
        change: UPDATE,
        trouble: |world| claim(world, "w2"),
        says: "w2 goes first",
        guard: Refuses("w2 is down or being changed"),
    },
    Row {
        checks: "config::may_configure_healthy_node",
        given: World::add_sysctl,
        change: UPDATE,
        trouble: |world| world.silence("cp2"),
        says: "cp2 does not answer",
        guard: Refuses("cp2 is down or being changed"),
    },
    Row {
        checks: "config::may_configure_healthy_node",
        given: World::add_sysctl,
        change: UPDATE,
        trouble: |world| world.delete_vm("cp3"),
        says: "the etcd member cp3 is not a healthy voter",
        guard: Refuses("cp3 is down or being changed"),
    },
    Row {
        checks: "config::may_configure_unhealthy_node",
        given: |world| {
            world.add_sysctl();
            world.kube("cp1").ready = false;
            world.wait(MINUTE * 2);
        },
        change: UPDATE,
        trouble: |world| world.halt("w2"),
        says: "the rollout is halted at w2",
        guard: Permits("the node is out of service already"),
    },
    // Kubernetes upgrades
    Row {
        checks: "kubernetes::is_next",
        given: kubernetes_upgrade_begun,
        change: KUBERNETES,
        trouble: |world| world.halt("w2"),
        says: "the rollout is halted at w2",
        guard: Refuses("the rollout is halted at w2"),
    },
    Row {
        checks: "kubernetes::nodes_are_at_rest",
        given: kubernetes_upgrade_begun,
        change: KUBERNETES,
        trouble: |world| world.hold("cp1"),
        says: "is tagged kedge-hold",
        guard: Refuses("a person holds the VM of cp1"),
    },
    Row {
        checks: "node::not_held",
        given: kubernetes_upgrade_reverted,
        change: KUBERNETES,
        trouble: |world| world.hold("cp1"),
        says: "is tagged kedge-hold",
        guard: Refuses("a person holds the VM of cp1"),
    },
    Row {
        checks: "kubernetes::last_pod_has_settled",
        given: kubernetes_upgrade_begun,
        change: KUBERNETES,
        trouble: |world| {
            world.take(1, KUBERNETES);
            first_api_server_runs(world);
        },
        says: "the last node is settling",
        guard: Permits("it has no clock to tell how long a pod has been Ready"),
    },
];
