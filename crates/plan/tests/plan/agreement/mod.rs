//! The guard must permit every step that the planner proposes, since a refusal stops that step for
//! good.

mod states;
mod walk;

use kedge_base::problem::Problem;
use kedge_model::{KubeNode, Seen, Step};
use serde_json::json;

use crate::edits::MINUTE;
use crate::world::World;

use states::{move_to_dhcp, move_to_metal, set_ready};

const NODES: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];

/// Each step of the plans that the guard permits, with the node that it is for. Fails at the first
/// that it refuses.
fn permitted_steps(world: &World) -> Result<Vec<(Step, String)>, String> {
    let mut steps = Vec::new();
    for change in world.plans().into_iter().flat_map(|(_, plan)| plan.changes) {
        let Ok(step) = change.next.clone() else {
            continue;
        };
        let name = format!("{} {}", change.action, change.object);
        let node = change.object.node().unwrap_or_default().to_owned();
        let mut planned = world.planned(&name).unwrap();
        planned.change = change;
        if let Err(refusal) = world.ask_guard(&planned) {
            return Err(format!("{name}: `{step}` is refused: {refusal}"));
        }
        steps.push((step, node));
    }
    Ok(steps)
}

fn assert_agreement(world: &World) {
    if let Err(refusal) = permitted_steps(world) {
        panic!("{refusal}\nin:\n{}", world.describe());
    }
}

/// A backup is being restored over it. Proxmox keeps the old config, mark and all, and adds a lock.
fn begin_restore(world: &mut World, name: &str) {
    world.stop_vm(name);
    set_ready(world, name, false);
    world.vm(name).task = Some(kedge_model::VmTask::Make);
    world.set(name, "lock", "create");
}

#[test]
fn a_config_waits_while_a_peer_is_restored() {
    let mut world = World::healthy();
    world.add_sysctl();
    begin_restore(&mut world, "w2");
    assert_agreement(&world);
    // The restore has died, and left its lock.
    world.vm("w2").task = None;
    assert_agreement(&world);
}

/// Its host name has changed without a reboot, so two Nodes have its boot id.
fn leave_former_node(world: &mut World, name: &str, former: &str) {
    let former = KubeNode {
        name: former.into(),
        ready: false,
        is_unreachable: true,
        ..world.kube(name).clone()
    };
    let nodes = &mut world.kubernetes().nodes;
    nodes.push(former);
    nodes.sort_by_key(|kube| kube.name.clone());
}

#[test]
fn a_node_that_was_renamed_within_a_boot_is_drained() {
    let mut world = World::healthy();
    leave_former_node(&mut world, "cp1", "talos-abc-123");
    world.upgrade_talos();
    world.wait(MINUTE * 6);
    world.take(1, "roll node cp1");
    assert_agreement(&world);
    assert_eq!(world.step_of("roll node cp1").to_string(), "cordon");
}

/// The journal keeps bare metal's marks under the secrets bundle, so they outlast a new name.
#[test]
fn a_cluster_of_bare_metal_cannot_be_renamed() {
    let mut world = World::healthy();
    move_to_metal(&mut world, &NODES);
    world.commit_proxmox(json!({"vms": null}));
    for vmid in [201, 202] {
        world.observed.vms.remove(&vmid);
    }
    world.commit_files(json!({"kedge.yaml": {"site": "house"}}));
    world.upgrade_talos();
    assert_agreement(&world);
    assert!(world.describe().contains("cannot change"));
}

#[test]
fn a_plain_vm_is_not_restarted_again_while_another_is_off() {
    let mut world = World::healthy();
    // The guest of dns2 does not shut down when asked.
    world.commit_proxmox(json!({"vms": {"dns2": {"memory": 2048}}}));
    for _ in 0..3 {
        world.take(1, "roll vm dns2 (202)");
        world.wait(MINUTE * 6);
    }
    world.commit_proxmox(json!({"vms": {"dns1": {"memory": 2048}}}));
    world.take(1, "roll vm dns1 (201)");
    world.wait(MINUTE);
    // dns1 is back and still differs, and a person has stopped dns2.
    world.vm("dns1").uptime = Some(MINUTE / 2);
    world.stop_vm("dns2");
    assert_agreement(&world);
}

#[test]
fn a_voter_is_not_rebooted_while_the_members_cannot_be_listed() {
    let mut world = World::healthy();
    world.upgrade_talos();
    set_ready(&mut world, "cp1", false);
    world.wait(MINUTE * 6);
    world.take(1, "roll node cp1");
    world.crash("cp3");
    world.remove_node("cp3");
    world.wait(MINUTE * 2);
    world.take(2, "remove node cp3");
    world.hold("cp3");
    world.observed.etcd = Seen::Unknown(Problem::new("timed out"));
    assert_agreement(&world);
}

#[test]
fn a_worker_leaves_without_the_member_that_has_its_old_lease() {
    let mut world = World::healthy();
    move_to_dhcp(&mut world, &["cp3", "w1"]);
    world.stop_vm("w1");
    set_ready(&mut world, "w1", false);
    let lease = world.mark("cp3").ip;
    world.mark("w1").ip = lease;
    world.kube("w1").addresses = Vec::from_iter(lease);
    world.remove_node("w1");
    world.take(2, "remove node w1");
    assert_agreement(&world);
    assert_eq!(
        world.step_of("remove node w1").to_string(),
        "delete the Node object"
    );
    world.kubernetes().nodes.retain(|kube| kube.name != "w1");
    assert_agreement(&world);
}
