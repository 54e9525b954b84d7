//! Plain VMs that have user data, need others, or are replaced.

use std::sync::Arc;

use kedge_model::{Chore, Order, Orders, Role};
use serde_json::json;

use super::Guard::Permits;
use super::{Row, run};
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

fn order_replacement(world: &mut World) {
    let order = Order {
        chore: Chore::Replace,
        instance: Some(world.vm("dns1").fingerprint()),
        is_agreed: true,
        is_urgent: false,
    };
    let orders = Orders([("dns1".to_owned(), order)].into());
    world.options = world.options.clone().with_orders(&orders);
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "provisioner::needed_vms_run",
        given: |world| {
            world.commit(json!({"needs": ["dns1"]}));
            world.add_node("w3", Role::Worker, 23);
        },
        change: "create vm w3 (123)",
        trouble: |world| {
            let listed = Arc::make_mut(&mut world.observed.proxmox_state.listed);
            listed.get_mut(&201).unwrap().running = false;
        },
        says: "the VM dns1 must run first",
        guard: Permits("a VM that is made too early loses nothing"),
    },
    Row {
        checks: "replace::may_replace seed::can_be_seeded",
        given: order_replacement,
        change: "replace vm dns1 (201)",
        trouble: |world| {
            world.commit_files(json!({"data.yaml": "#!/bin/sh"}));
            world.commit_proxmox(json!({"vms": {"dns1": {"userData": "data.yaml", "ha": true}}}));
        },
        says: "local",
        guard: Permits("a person has asked for this very VM to go"),
    },
];
