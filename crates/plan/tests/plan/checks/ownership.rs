//! Whose a cluster, a VM or an address is.

use std::sync::Arc;

use kedge_model::{Mark, Role, VmSummary};
use serde_json::json;

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::live;
use crate::world::{CLUSTER, World};

#[test]
fn rows() {
    run(ROWS);
}

const ONLY_MAKES: &str = "making a VM at a free id loses nothing";
const ONLY_MARKS: &str = "marks interrupt nothing";
const NODES: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];

/// It runs without marks, and a person has asked for its adoption.
fn unmarked(world: &mut World) {
    for name in NODES {
        let mark = world.vm(name).mark.take().unwrap();
        world.observed.unmarked.insert(
            world.vmid(name),
            Mark {
                joined: false,
                bootstrap: None,
                ..mark
            },
        );
    }
    world.reread();
    world.options.adopt = true;
}

fn new_plain_vm(world: &mut World, nic: serde_json::Value) {
    let vm = json!({"vmid": 203, "template": 9000, "storage": "ceph", "host": "pve1", "nics": {"net0": nic}});
    world.commit_proxmox(json!({"vms": {"proxy": vm}}));
}

/// A copy of a VM, at an id that Git does not declare, with the mark of another site.
fn copy_for_another_site(world: &mut World, name: &str, edit: fn(&mut kedge_model::LiveVm)) {
    let mut vm = world.vm(name).clone();
    vm.vmid = 500;
    vm.active.remove("name");
    if let Some(mark) = &mut vm.mark {
        mark.site = "office".into();
        mark.vmid = Some(500);
        mark.secrets = "another".into();
        mark.endpoint = "https://192.0.2.100:6443".into();
    }
    if let Some(mark) = &mut vm.plain_mark {
        mark.site = "office".into();
    }
    edit(&mut vm);
    world.observed.vms.insert(500, kedge_model::Seen::Known(vm));
    world.reread();
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "identity::not_renamed_or_moved duplicates::cluster",
        given: World::upgrade_talos,
        change: "roll node cp1",
        trouble: |world| {
            for name in NODES {
                world.mark(name).cluster = "before".into();
            }
        },
        says: "the name of the live cluster `before` cannot change",
        guard: Refuses("VM 111 is not this site's to change"),
    },
    Row {
        checks: "duplicates::node",
        given: |world| world.add_node("w3", Role::Worker, 23),
        change: "create vm w3 (123)",
        trouble: |world| {
            copy_for_another_site(world, "w2", |vm| {
                vm.mark.as_mut().unwrap().ip = "192.0.2.23".parse().ok()
            })
        },
        says: "its address 192.0.2.23 is held by VM 500",
        guard: Permits(ONLY_MAKES),
    },
    Row {
        checks: "duplicates::plain duplicates::nics",
        given: |world| new_plain_vm(world, json!({"bridge": "vmbr0", "ip": "192.0.2.50/24"})),
        change: "create vm proxy (203)",
        trouble: |world| world.set("w2", "ipconfig0", "ip=192.0.2.50/24"),
        says: "its address is held by VM 122",
        guard: Permits(ONLY_MAKES),
    },
    Row {
        checks: "duplicates::other_vms_are_readable",
        given: |world| {
            world.delete_vm("dns1");
            world.delete_vm("dns2");
        },
        change: "create vm dns1 (201)",
        trouble: |world| {
            let unread = VmSummary {
                unread: true,
                ..live::summary("pve2")
            };
            Arc::make_mut(&mut world.observed.proxmox_state.listed).insert(500, unread);
        },
        says: "VM 500 cannot be read",
        guard: Permits(ONLY_MAKES),
    },
    Row {
        checks: "plain::not_moved",
        given: |world| {
            world.commit_proxmox(json!({"vms": {"dns2": null}}));
            world.options.allow_destructive = true;
        },
        change: "remove vm dns2 (202)",
        trouble: |world| {
            let vm = json!({"vmid": 202, "template": 9000, "storage": "ceph", "host": "pve1"});
            let other = json!({"endpoints": ["pve2.lab.example"], "token": {"secret": "proxmox.token"}, "vms": {"dns2": vm}});
            world.commit_files(
                json!({"kedge.yaml": {"proxmox": {"other": other}}, "clusters/demo.yaml": {"proxmox": "lab"}}),
            );
        },
        says: "is declared under other",
        guard: Refuses("VM 202 is not being removed"),
    },
    Row {
        checks: "orphans::can_go",
        given: |world| {
            world.commit_files(json!({"clusters/demo.yaml": null}));
            world.options.destroy = Some(CLUSTER.into());
        },
        change: "remove vm w1 (121)",
        trouble: |world| world.hold("w1"),
        says: "tagged kedge-hold",
        guard: Refuses("a person holds the VM of w1"),
    },
    // Adopting and releasing
    Row {
        checks: "adoption::may_adopt",
        given: unmarked,
        change: "adopt cluster demo",
        trouble: World::lose_kubernetes,
        says: "Kubernetes does not answer",
        guard: Permits(ONLY_MARKS),
    },
    Row {
        checks: "adoption::identity_is_as_in_git",
        given: unmarked,
        change: "adopt cluster demo",
        trouble: |world| world.commit(json!({"network": {"vip": "192.0.2.9"}})),
        says: "is not as Git has it",
        guard: Permits(ONLY_MARKS),
    },
    Row {
        checks: "release::every_mark_can_come_off",
        given: |world| world.options.release = Some(CLUSTER.into()),
        change: "release cluster demo",
        trouble: |world| world.hide_vm("w2"),
        says: "the VM of w2 cannot be read",
        guard: Refuses("VM 122 is not this site's to change"),
    },
    Row {
        checks: "release::no_work_is_unfinished",
        given: |world| world.options.release = Some(CLUSTER.into()),
        change: "release cluster demo",
        trouble: |world| world.leave_unverified("w2"),
        says: "kedge is at work on w2",
        guard: Permits(ONLY_MARKS),
    },
];
