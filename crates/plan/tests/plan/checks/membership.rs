//! Bootstrapping, joining and leaving.

use kedge_model::{EtcdMember, LocalEtcd, Machine, Role, Seen};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::edits::MINUTE;
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

const BOOTSTRAP: &str = "bootstrap etcd";

/// The control planes have their configs, and know which of them is to bootstrap etcd.
fn ready_to_bootstrap(world: &mut World) {
    world.commit(json!({"nodes": {"w1": null, "w2": null}}));
    world.converge();
    world.observed.etcd = Seen::Absent;
    world.observed.kubernetes = Seen::Absent;
    for name in ["cp1", "cp2", "cp3"] {
        world.talos(name).etcd = Seen::Absent;
        world.mark(name).joined = false;
        world.mark(name).bootstrap = None;
    }
    world.take(1, BOOTSTRAP);
}

fn two_new_control_planes(world: &mut World) {
    world.add_node("cp4", Role::ControlPlane, 14);
    world.add_node("cp5", Role::ControlPlane, 15);
    world.converge();
}

/// cp3 is leaving, does not answer, and has no member that anything shows to be its own.
fn has_left_etcd(world: &mut World) {
    world.remove_node("cp3");
    world.take(4, "remove node cp3");
    world.silence("cp3");
    world.etcd().members.pop();
}

#[test]
fn a_node_that_still_shows_its_old_certificate_is_waited_for() {
    let mut world = World::healthy();
    world.make_new("w2");
    world.end_step("configure node w2");
    *world.machine("w2") = Machine::Foreign;
    assert_eq!(
        world.describe(),
        "configure node w2: waits: it is taking its config"
    );
    world.wait(MINUTE * 2);
    assert!(world.describe().contains("is not of this cluster"));
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "bootstrap::control_planes_are_empty",
        given: ready_to_bootstrap,
        change: BOOTSTRAP,
        trouble: |world| world.silence("cp3"),
        says: "cp3 is configured first",
        guard: Refuses("etcd may have been bootstrapped before"),
    },
    Row {
        checks: "bootstrap::control_planes_are_empty",
        given: ready_to_bootstrap,
        change: BOOTSTRAP,
        trouble: |world| world.mark("cp2").joined = true,
        says: "this cluster was bootstrapped before",
        guard: Refuses("etcd may have been bootstrapped before"),
    },
    // Joining
    Row {
        checks: "join::is_the_right_machine",
        given: |world| world.make_new("w2"),
        change: "configure node w2",
        trouble: |world| world.set("w2", "smbios1", "uuid=another"),
        says: "is not VM 122",
        guard: Refuses("is not this site's to change"),
    },
    Row {
        checks: "join::image_fits",
        given: |world| world.make_new("w2"),
        change: "configure node w2",
        trouble: |world| {
            *world.machine("w2") = Machine::Maintenance {
                uuid: "uuid-w2".into(),
                version: "v1.11.0".parse().ok(),
            };
        },
        says: "is older than the contract",
        guard: Permits("the node holds nothing yet"),
    },
    Row {
        checks: "join::may_configure join::config_has_broken_no_peer",
        given: |world| world.make_new("w2"),
        change: "configure node w2",
        trouble: |world| world.leave_unverified("w1"),
        says: "w1 has a new config",
        guard: Permits("the node holds nothing yet"),
    },
    Row {
        checks: "join::quorum_is_steady",
        given: |world| {
            two_new_control_planes(world);
            world.make_new("cp5");
        },
        change: "configure node cp5",
        trouble: |world| {
            world.mark("cp4").joined = false;
            world.talos("cp4").etcd = Seen::Absent;
            world.etcd().members.pop();
        },
        says: "cp4 goes first",
        guard: Permits("it joins as a learner, of which etcd takes one at a time"),
    },
    Row {
        checks: "bootstrap::control_plane_may_join node_vms::may_create",
        given: |world| world.add_node("cp4", Role::ControlPlane, 14),
        change: "create vm cp4 (114)",
        trouble: |world| world.observed.etcd = Seen::Absent,
        says: "etcd does not answer",
        guard: Permits("a new VM takes nothing from the cluster"),
    },
    Row {
        checks: "join::has_joined",
        given: |world| world.mark("w2").joined = false,
        change: "configure node w2",
        trouble: |world| world.boot("w2"),
        says: "it is registering with Kubernetes",
        guard: Permits("a node that counts as joined only makes kedge more careful"),
    },
    // Leaving
    Row {
        checks: "removal::holds_no_vote",
        given: has_left_etcd,
        change: "remove node cp3",
        trouble: |world| {
            world.break_etcd("cp2");
            world.etcd().members.push(EtcdMember {
                id: 99,
                name: "store3".into(),
                addresses: vec![[10, 0, 0, 3].into()],
                learner: false,
            });
        },
        says: "the etcd member cp2 is not a healthy voter",
        guard: Refuses("etcd would lose its quorum"),
    },
    Row {
        checks: "removal::holds_no_vote",
        given: has_left_etcd,
        change: "remove node cp3",
        trouble: |world| {
            *world.machine("cp3") = world.machine("cp1").clone();
            world.talos("cp3").boot_id = "boot-cp3".into();
            world.talos("cp3").etcd = Seen::Known(LocalEtcd::Healthy {
                size: Default::default(),
                id: 99,
                leader: true,
                learner: false,
                version: None,
            });
        },
        says: "it still votes",
        guard: Refuses("etcd would lose its quorum"),
    },
    Row {
        checks: "removal::may_start",
        given: |world| world.remove_node("w1"),
        change: "remove node w1",
        trouble: |world| world.crash("w2"),
        says: "w2 does not answer",
        guard: Refuses("w2 is down or being changed"),
    },
    Row {
        checks: "removal::may_start_on_down_node",
        given: |world| {
            world.remove_node("w1");
            world.crash("w1");
            world.wait(MINUTE * 2);
        },
        change: "remove node w1",
        trouble: |world| {
            world.mark("w2").claim = serde_json::from_value(json!({"target": "remove"})).unwrap();
            world.mark("w2").leaving = true;
            world.hold("w2");
        },
        says: "w2 goes first",
        guard: Permits("the node is out of service already"),
    },
    Row {
        checks: "removal::kubernetes_answers checks::kubernetes_answers",
        given: |world| {
            world.remove_node("w1");
            world.take(4, "remove node w1");
        },
        change: "remove node w1",
        trouble: World::lose_kubernetes,
        says: "Kubernetes does not answer",
        guard: Permits("the node has been drained, and only its Node object would be left behind"),
    },
    Row {
        checks: "removal::destroyable lifecycle::vm_is_destroyable",
        given: |world| {
            world.remove_node("w1");
            world.take(4, "remove node w1");
            world.stop_vm("w1");
            world.kubernetes().nodes.retain(|kube| kube.name != "w1");
        },
        change: "remove node w1",
        trouble: |world| world.set("w1", "scsi5", "ceph:vm-121-disk-5,size=8G"),
        says: "holds the undeclared disk",
        guard: Refuses("the disk scsi5 of VM 121"),
    },
    Row {
        checks: "duplicates::id_owns_no_volume",
        given: |world| world.add_node("w3", Role::Worker, 23),
        change: "create vm w3 (123)",
        trouble: |world| world.set("w1", "scsi5", "ceph:vm-123-pvc-1,size=8G"),
        says: "keeps pods' volumes under the id 123",
        guard: Permits("the id is free, and making a VM loses nothing"),
    },
    Row {
        checks: "stale_members::quorum_holds_without",
        given: |world| {
            world.delete_vm("cp3");
            world.options.allow_destructive = true;
        },
        change: "replace node cp3",
        trouble: |world| world.break_etcd("cp2"),
        says: "and no quorum",
        guard: Refuses("etcd would lose its quorum"),
    },
    Row {
        checks: "stale_members::quorum_holds_without",
        given: |world| {
            world.remove_node("cp3");
            world.take(4, "remove node cp3");
        },
        change: "remove node cp3",
        trouble: |world| world.break_etcd("cp2"),
        says: "and no quorum",
        guard: Refuses("etcd would lose its quorum"),
    },
];
