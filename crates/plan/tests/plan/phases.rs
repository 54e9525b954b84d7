//! A row for each phase: how a node gets into it, and what the planner does there.

use kedge_model::{ReleaseStatus, Seen, Stage, StepErrorKind};
use serde_json::json;

use crate::edits::MINUTE;
use crate::world::{World, next_of};

/// What happens next, the phase that the change is then in, and its step or wait.
type Row = (fn(&mut World), &'static str, &'static str);

/// Each row goes on from the one before it.
fn walk(mut world: World, change: &str, rows: &[Row]) {
    for (number, (event, phase, next)) in rows.iter().enumerate() {
        event(&mut world);
        let planned = world
            .planned(change)
            .unwrap_or_else(|| panic!("row {number}:\n{}", world.describe()));
        let found = (
            planned.change.phase.unwrap_or_default(),
            next_of(&planned.change),
        );
        assert_eq!(found, (*phase, (*next).to_owned()), "row {number}");
        if planned.change.next.is_ok() {
            assert_eq!(world.ask_guard(&planned), Ok(()), "row {number}");
        }
    }
}

const ROLL: &str = "roll node cp1";
const UPDATE: &str = "update node cp1";
const REMOVE: &str = "remove node cp3";

/// cp1 has been drained, and told to upgrade.
fn upgrading() -> World {
    let mut world = World::healthy();
    world.upgrade_talos();
    world.take(4, ROLL);
    world
}

fn boot_new_image(world: &mut World) {
    world.boot("cp1");
    world.talos("cp1").image.version = "v1.12.6".parse().unwrap();
}

#[test]
fn an_upgrade() {
    walk(
        World::healthy(),
        ROLL,
        &[
            (
                World::upgrade_talos,
                "queued",
                "snapshot etcd and claim the node",
            ),
            (|world| world.take(1, ROLL), "draining", "cordon"),
            (|world| world.take(1, ROLL), "draining", "drain"),
            (
                |world| world.take(1, ROLL),
                "drained",
                "upgrade Talos and reboot",
            ),
            (
                |world| world.take(1, ROLL),
                "rebooting",
                "waits: its last step has yet to take effect",
            ),
            (
                |world| world.talos("cp1").stage = Stage::Upgrading,
                "rebooting",
                "waits: cp1 is upgrading",
            ),
            (boot_new_image, "verifying", "waits: cp1 is upgrading"),
            (
                |world| world.talos("cp1").stage = Stage::Running,
                "verifying",
                "waits: cp1 is not Ready",
            ),
            (
                |world| world.register("cp1"),
                "configuring",
                "apply the config without a reboot",
            ),
            (|world| world.take(1, ROLL), "healthy", "uncordon"),
            (|world| world.take(1, ROLL), "healthy", "remove the claim"),
        ],
    );
}

#[test]
fn a_node_that_falls_back_to_its_old_image() {
    walk(
        upgrading(),
        ROLL,
        &[
            (|world| world.boot("cp1"), "failed", "halt the rollout"),
            (
                |world| world.take(1, ROLL),
                "halted",
                "waits: the rollout is halted here",
            ),
            (|world| world.register("cp1"), "halted", "uncordon"),
            (
                |world| world.take(1, ROLL),
                "halted",
                "waits: the rollout is halted here",
            ),
            (
                |world| world.options.lifted = [world.now].into(),
                "healthy",
                "remove the claim",
            ),
            (
                |world| world.take(1, ROLL),
                "queued",
                "snapshot etcd and claim the node",
            ),
        ],
    );
}

#[test]
fn a_node_that_never_comes_back() {
    walk(
        upgrading(),
        ROLL,
        &[
            (
                |world| world.crash("cp1"),
                "rebooting",
                "waits: cp1 has not come back",
            ),
            (
                |world| world.wait(MINUTE * 15),
                "rebooting",
                "waits: cp1 has not come back",
            ),
            (|world| world.wait(MINUTE), "rebooting", "halt the rollout"),
            (
                |world| world.take(1, ROLL),
                "halted",
                "waits: the rollout is halted here",
            ),
            (
                |world| world.add_memory("cp1"),
                "superseded",
                "retry with the new target",
            ),
            (
                |world| world.take(1, ROLL),
                "drained",
                "power-cycle through Proxmox",
            ),
        ],
    );
}

#[test]
fn a_power_cycle_that_leaves_the_vm_off() {
    walk(
        World::healthy(),
        ROLL,
        &[
            (
                |world| world.add_memory("cp1"),
                "queued",
                "snapshot etcd and claim the node",
            ),
            (
                |world| world.take(3, ROLL),
                "drained",
                "power-cycle through Proxmox",
            ),
            (
                |world| world.take(1, ROLL),
                "rebooting",
                "waits: its last step has yet to take effect",
            ),
            (
                |world| world.stop_vm("cp1"),
                "rebooting",
                "waits: cp1 has not come back",
            ),
            (
                |world| world.wait(MINUTE * 2),
                "powered off",
                "set the hardware and address",
            ),
            (
                |world| world.take(1, ROLL),
                "rebooting",
                "waits: cp1 has not come back",
            ),
            (
                |world| world.wait(MINUTE * 2),
                "powered off",
                "start the VM",
            ),
            (
                |world| world.fail(ROLL, StepErrorKind::NotStarted, "no such CPU"),
                "powered off",
                "halt the rollout",
            ),
            (
                |world| world.take(1, ROLL),
                "halted",
                "waits: the rollout is halted here",
            ),
            (
                |world| world.commit(json!({"nodes": {"cp1": {"vm": null}}})),
                "powered off",
                "retry with the new hardware",
            ),
            (
                |world| world.hold("cp1"),
                "held",
                "waits: the VM of cp1 is tagged kedge-hold",
            ),
        ],
    );
}

#[test]
fn a_restart_that_never_happens_is_tried_three_times() {
    fn try_again(world: &mut World) {
        world.take(1, ROLL);
        world.wait(MINUTE * 2);
    }
    walk(
        upgrading(),
        ROLL,
        &[
            (
                |world| world.wait(MINUTE * 2),
                "drained",
                "upgrade Talos and reboot",
            ),
            (try_again, "drained", "upgrade Talos and reboot"),
            (try_again, "failed", "halt the rollout"),
        ],
    );
}

#[test]
fn a_config_that_rides_with_the_reboot_is_verified() {
    let mut world = World::healthy();
    world.add_sysctl();
    world.add_memory("cp1");
    world.take(1, UPDATE);
    world.mark("cp1").unverified = None;
    world.mark("cp1").claim = Some(serde_json::from_value(json!({"target": "older"})).unwrap());
    walk(
        world,
        ROLL,
        &[
            (|_| (), "healthy", "remove the claim"),
            (
                |world| world.kube("cp1").ready = false,
                "superseded",
                "retry with the new target",
            ),
            (
                |world| {
                    world.take(1, ROLL);
                    world.set("cp1", "memory", "8192");
                    world.leave_unverified("cp1");
                },
                "verifying",
                "waits: cp1 is not Ready",
            ),
        ],
    );
}

#[test]
fn a_cordon_whose_claim_was_lost() {
    walk(
        upgrading(),
        ROLL,
        &[
            (
                |world| world.mark("cp1").claim = None,
                "resuming",
                "uncordon",
            ),
            (
                |world| world.kube("cp1").ready = false,
                "resuming",
                "waits: cp1 is not Ready",
            ),
        ],
    );
}

#[test]
fn a_config_without_a_reboot() {
    walk(
        World::healthy(),
        UPDATE,
        &[
            (
                World::add_sysctl,
                "configuring",
                "apply the config without a reboot",
            ),
            (
                |world| world.take(1, UPDATE),
                "verifying",
                "waits: the services of cp1 have not been read",
            ),
            (
                |world| world.restart_services("cp1"),
                "verifying",
                "waits: cp1 is settling",
            ),
            (
                |world| world.wait(MINUTE),
                "verifying",
                "record that it is healthy on the new config",
            ),
            (
                |world| world.hold("cp1"),
                "held",
                "waits: the VM of cp1 is tagged kedge-hold",
            ),
        ],
    );
    walk(
        World::healthy(),
        "update node cp2",
        &[(World::add_sysctl, "queued", "waits: cp1 goes first")],
    );
}

#[test]
fn a_config_that_is_rejected_or_cuts_the_node_off() {
    walk(
        World::healthy(),
        UPDATE,
        &[
            (
                World::add_sysctl,
                "configuring",
                "apply the config without a reboot",
            ),
            (
                |world| world.fail(UPDATE, StepErrorKind::Rejected, "no such key"),
                "queued",
                "waits: no such key",
            ),
            (
                |world| {
                    world.leave_unverified("cp1");
                    world.fail(UPDATE, StepErrorKind::LostContact, "it stopped answering");
                },
                "failed",
                "halt the rollout",
            ),
            (
                |world| world.take(1, UPDATE),
                "halted",
                "waits: the rollout is halted here",
            ),
            (
                |world| world.options.lifted = [world.now].into(),
                "resuming",
                "lift the halt",
            ),
        ],
    );
}

#[test]
fn a_removal() {
    walk(
        World::healthy(),
        REMOVE,
        &[
            (
                |world| world.remove_node("cp3"),
                "queued",
                "snapshot etcd and claim the node",
            ),
            (|world| world.take(1, REMOVE), "draining", "cordon"),
            (
                |world| world.take(2, REMOVE),
                "draining",
                "record that it is leaving",
            ),
            (|world| world.take(1, REMOVE), "leaving", "leave etcd"),
            (
                |world| {
                    world.etcd().members.truncate(2);
                    world.talos("cp3").etcd = Seen::Absent;
                },
                "leaving",
                "stop the VM",
            ),
            (
                |world| world.stop_vm("cp3"),
                "leaving",
                "delete the Node object",
            ),
            (
                |world| world.kubernetes().nodes.retain(|kube| kube.name != "cp3"),
                "leaving",
                "destroy the VM",
            ),
            (
                |world| world.hold("cp3"),
                "held",
                "waits: the VM of cp3 is tagged kedge-hold",
            ),
        ],
    );
}

#[test]
fn a_removal_of_a_node_that_was_being_upgraded_or_has_halted() {
    walk(
        upgrading(),
        "remove node cp1",
        &[
            (
                |world| world.remove_node("cp1"),
                "superseded",
                "waits: its last step has yet to take effect",
            ),
            (|world| world.wait(MINUTE), "superseded", "uncordon"),
            (
                |world| world.take(1, "remove node cp1"),
                "superseded",
                "remove the claim",
            ),
            (
                |world| {
                    let halt = json!({"target": "remove", "reason": "it failed", "at": world.now});
                    world.mark("cp1").halt = serde_json::from_value(halt).unwrap();
                },
                "halted",
                "waits: the rollout is halted here",
            ),
        ],
    );
}

/// A component's phases have no names, since only nodes are listed with theirs.
#[test]
fn a_chart_upgrade_that_fails() {
    const UPGRADE: &str = "upgrade component web";
    walk(
        World::healthy(),
        UPGRADE,
        &[
            (World::upgrade_chart, "", "install web 2.0.0"),
            (
                |world| {
                    world.take(1, UPGRADE);
                    world.set_under_way(UPGRADE, true);
                },
                "",
                "waits: its step is running",
            ),
            (
                |world| {
                    world.set_under_way(UPGRADE, false);
                    world.set_revision(2, ReleaseStatus::PendingUpgrade);
                },
                "",
                "unlock the interrupted release",
            ),
            (
                |world| world.set_revision(2, ReleaseStatus::Failed),
                "",
                "record the failure",
            ),
            (
                |world| world.take(1, UPGRADE),
                "",
                "roll back to revision 1",
            ),
            (
                |world| {
                    world.take(1, UPGRADE);
                    world.set_revision(3, ReleaseStatus::Deployed);
                    world.component("web").release.as_mut().unwrap().description =
                        "Rollback to 1".into();
                },
                "",
                "record the rollback",
            ),
            (|world| world.take(1, UPGRADE), "", "waits: it has failed"),
        ],
    );
}
