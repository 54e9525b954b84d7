//! Emptying a host, and moving disks.

use std::sync::Arc;

use kedge_model::{Capacity, Disarmed, Evacuation, HaState, Inventory, Storage};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

const HOSTS: [&str; 3] = ["pve1", "pve2", "pve3"];
const LIVE: &str = "a live migration interrupts nothing";

fn inventory(world: &mut World) -> &mut Inventory {
    &mut world.observed.proxmox_state.inventory
}

/// Every host has room, a bridge, and the shared storages `ceph` and `fast`.
fn equip(world: &mut World) {
    let inventory = inventory(world);
    let storage = Storage {
        is_shared: true,
        content: ["images".into()].into(),
        hosts: HOSTS.map(String::from).into(),
        ..Storage::default()
    };
    inventory.storages = ["ceph", "fast"]
        .map(|name| (name.into(), storage.clone()))
        .into();
    for host in HOSTS {
        inventory.capacities.insert(
            host.into(),
            Capacity {
                memory_mib: 65_536,
                cpus: 16,
            },
        );
        inventory
            .bridges
            .insert(host.into(), Ok([("vmbr0".into(), None)].into()));
    }
}

fn list(world: &mut World, host: &str) {
    equip(world);
    world.commit_proxmox(json!({"maintenance": [host]}));
}

fn record(world: &mut World, name: &str, from: &str, stopped: bool) {
    let generation = world.vm(name).generation().map(String::from);
    world.mark(name).evacuation = Some(Evacuation {
        from: from.into(),
        generation,
        stopped,
        ..Evacuation::default()
    });
}

/// w2 is about to leave pve2.
fn w2_leaves(world: &mut World) {
    list(world, "pve2");
    world.take(1, "migrate vm w2 (122)");
}

/// cp3 was stopped on pve3, which is back in service.
fn cp3_is_off(world: &mut World) {
    equip(world);
    record(world, "cp3", "pve3", true);
    world.stop_vm("cp3");
}

fn w1_changes_storage(world: &mut World) {
    equip(world);
    world.commit(json!({"nodes": {"w1": {"vm": {"storage": "fast"}}}}));
    world.take(1, "move vm w1 (121)");
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "own_vms::is_free migration::may_migrate",
        given: w2_leaves,
        change: "migrate vm w2 (122)",
        trouble: |world| world.hold("w2"),
        says: "is tagged kedge-hold",
        guard: Refuses("a person holds"),
    },
    Row {
        checks: "migration::may_migrate",
        given: |world| {
            equip(world);
            record(world, "cp3", "pve3", false);
            world
                .observed
                .proxmox_state
                .hosts
                .insert("pve4".into(), true);
            world.vm("cp3").host = "pve4".into();
            world.reread();
        },
        change: "migrate vm cp3 (113)",
        trouble: |world| world.crash("cp1"),
        says: "cp1 does not answer",
        guard: Refuses("etcd would lose its quorum"),
    },
    Row {
        checks: "own_vms::no_vm_is_under_way",
        given: w2_leaves,
        change: "migrate vm w2 (122)",
        trouble: |world| world.leave_unverified("w1"),
        says: "w1 goes first",
        guard: Permits(LIVE),
    },
    Row {
        checks: "migration::moved_vms_are_healthy",
        given: w2_leaves,
        change: "migrate vm w2 (122)",
        trouble: |world| {
            record(world, "w1", "pve2", false);
            world.crash("w1");
        },
        says: "after its move, w1 does not answer",
        guard: Permits(LIVE),
    },
    Row {
        checks: "own_vms::has_settled",
        given: |world| {
            equip(world);
            record(world, "w1", "pve1", false);
        },
        change: "migrate vm w1 (121)",
        trouble: |world| world.end_step("migrate vm w1 (121)"),
        says: "w1 is settling",
        guard: Permits("only a mark is written"),
    },
    Row {
        checks: "destination::can_leave",
        given: w2_leaves,
        change: "migrate vm w2 (122)",
        trouble: |world| world.set("w2", "scsi3", "hidden:vm-9999-pvc"),
        says: "lacks Datastore.Audit",
        guard: Permits("Proxmox refuses it, and nothing is lost"),
    },
    Row {
        checks: "destination::host_has_all",
        given: w2_leaves,
        change: "migrate vm w2 (122)",
        trouble: |world| inventory(world).bridges.clear(),
        says: "its network cannot be read",
        guard: Permits("Proxmox refuses it, and nothing is lost"),
    },
    Row {
        checks: "destination::rules_allow",
        given: w2_leaves,
        change: "migrate vm w2 (122)",
        trouble: |world| {
            world.commit(json!({"ha": {"rules": {"pin": {"place": ["w2"], "hosts": ["pve2"], "strict": true}}}}))
        },
        says: "stop node w2",
        guard: Permits(LIVE),
    },
    Row {
        checks: "node_stop::may_claim node_stop::may_go_down",
        given: |world| list(world, "pve3"),
        change: "stop node cp3",
        trouble: |world| world.crash("w1"),
        says: "w1 does not answer",
        guard: Refuses("w1 is down or being changed"),
    },
    Row {
        checks: "node_stop::may_go_down",
        given: |world| {
            list(world, "pve3");
            world.take(3, "stop node cp3");
        },
        change: "stop node cp3",
        trouble: |world| world.crash("cp1"),
        says: "cp1 does not answer",
        guard: Refuses("cp1 is down or being changed"),
    },
    Row {
        checks: "node_stop::is_back",
        given: |world| {
            list(world, "pve3");
            world.take(3, "stop node cp3");
            world.commit_proxmox(json!({"maintenance": []}));
        },
        change: "start node cp3",
        trouble: |world| world.crash("cp3"),
        says: "cp3 does not answer",
        guard: Permits("the claim outlasts the cordon"),
    },
    Row {
        checks: "power::may_run_there",
        given: cp3_is_off,
        change: "start vm cp3 (113)",
        trouble: |world| list(world, "pve3"),
        says: "pve3 is listed under",
        guard: Refuses("pve3 is listed under"),
    },
    Row {
        checks: "power::no_host_is_unknown",
        given: cp3_is_off,
        change: "start vm cp3 (113)",
        trouble: |world| list(world, "pve33"),
        says: "pve33, which is no host",
        guard: Permits("Git does not list its host"),
    },
    Row {
        checks: "power::ha_is_armed",
        given: |world| {
            cp3_is_off(world);
            world.put_under_ha("cp3", HaState::Disabled);
        },
        change: "start vm cp3 (113)",
        trouble: |world| inventory(world).manager.disarmed = Some(Disarmed::Ignore),
        says: "if it is disarmed, arm it",
        guard: Permits("a start takes nothing down"),
    },
    Row {
        checks: "power::may_stop_plain_vm",
        given: |world| {
            list(world, "pve1");
            world.set("dns1", "hostpci0", "mapping=gpu");
            world.vm("dns2").host = "pve2".into();
            world.reread();
        },
        change: "stop vm dns1 (201)",
        trouble: |world| {
            let apart = kedge_model::HaRule {
                name: "dns".into(),
                affinity: kedge_model::Affinity::Apart,
                resources: ["vm:201".into(), "vm:202".into()].into(),
                disabled: false,
                notes: Default::default(),
                errors: None,
                digest: None,
            };
            world.observed.proxmox_state.ha_rules = Arc::new(Some(vec![apart]));
            let generation = world.vm("dns2").generation().map(String::from);
            world.vm("dns2").plain_mark.as_mut().unwrap().evacuation = Some(Evacuation {
                generation,
                stopped: true,
                ..Evacuation::default()
            });
        },
        says: "two VMs that are kept apart",
        guard: Permits("plain VMs have no limit on how many are down"),
    },
    Row {
        checks: "disk_moves::disks_can_move",
        given: w1_changes_storage,
        change: "move vm w1 (121)",
        trouble: |world| world.set("w1", "scsi0", "ceph:vm-9999-disk-0,size=40G"),
        says: "scsi0 is not this VM's alone",
        guard: Refuses("the disk scsi0 of VM 121"),
    },
    Row {
        checks: "disk_moves::may_move",
        given: w1_changes_storage,
        change: "move vm w1 (121)",
        trouble: |world| world.crash("w2"),
        says: "w2 does not answer",
        guard: Refuses("w2 is down or being changed"),
    },
];
