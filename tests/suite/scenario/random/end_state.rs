//! What must hold at the end of a schedule.

use kedge_model::{Role, Version};
use kedge_sim::Pve;

use crate::scenario::Lab;
use crate::scenario::author::APP_VMID;
use crate::scenario::hosts::SITE;
use crate::scenario::lab::CLUSTER;
use crate::scenario::moves::Move;

/// Judges by the simulator's own state, not by what kedge reports.
pub fn assert_equals_git(lab: &Lab, moves: &[Move]) {
    let (desired, world) = (lab.load().unwrap(), lab.world());
    let (wanted, found) = (&desired.clusters["demo"], &world.guests.clusters["demo"]);
    let mut failures = Vec::new();
    let mut expect = |holds: bool, what: String| failures.extend((!holds).then_some(what));
    let names = |role: Option<Role>| {
        let nodes = wanted
            .nodes
            .iter()
            .filter(|node| role.is_none_or(|role| node.role == role));
        std::collections::BTreeSet::from_iter(nodes.map(|node| node.name.clone()))
    };
    expect(
        names(None) == found.nodes.iter().cloned().collect(),
        format!("Nodes {:?}", found.nodes),
    );
    expect(
        names(Some(Role::ControlPlane)) == lab.members().into_iter().collect(),
        format!("{:?}", found.members),
    );
    expect(found.bootstraps == 1 && found.quorum, format!("{found:?}"));
    // A clone that died with its host has no mark, so nothing ties it to a node that has left Git.
    let whole = world
        .vms
        .values()
        .filter(|vm| !vm.config.contains_key("lock"));
    let whole = whole.filter(|vm| !vm.config.contains_key("template"));
    let plain_vms = usize::from(lab.files[SITE].contains("vms:"));
    expect(
        whole.count() == wanted.nodes.len() + plain_vms,
        format!("VMs {:?}", world.vms.keys()),
    );
    if let Some(vm) = world.vms.get(&301) {
        let is_declared = lab.files[SITE].contains(&format!("memory: {}", vm.config["memory"]));
        expect(
            vm.running && vm.pending.is_empty() && is_declared,
            format!("dns: {vm:?}"),
        );
    }
    if let Some(vm) = world
        .vms
        .get(&APP_VMID)
        .filter(|vm| !vm.config.contains_key("lock"))
    {
        let address = vm.config["ipconfig0"].trim_start_matches("ip=");
        expect(
            vm.running && lab.files[SITE].contains(address),
            format!("app: {vm:?}"),
        );
    }
    expect(
        lab.seeds().is_empty(),
        format!("secrets in {:?}", lab.seeds()),
    );
    expect(
        lab.tainted().is_empty(),
        format!("taints on {:?}", lab.tainted()),
    );
    let control_planes: Vec<_> = wanted
        .control_planes()
        .filter_map(|node| Some(format!("vm:{}", node.vm.as_ref()?.vmid)))
        .collect();
    let has_ha = wanted.keeps_roles_apart;
    let rule = world.ha_rules.get("kedge-home-demo-controlplane");
    let is_kept_apart = rule.is_some_and(|rule| {
        control_planes
            .iter()
            .all(|id| rule["resources"].contains(id))
    });
    expect(
        is_kept_apart || control_planes.len() < 2 || !has_ha || lab.sim.settings().pve == Pve::V8,
        format!("{rule:?}"),
    );
    let (store, shop) = (
        lab.object("Deployment", "store"),
        lab.object("ConfigMap", "shop"),
    );
    let image = store["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
    let store_file = lab.files.get("k8s/store/store.yaml");
    expect(
        store_file.is_none_or(|file| image.is_some_and(|image| file.contains(image))),
        format!("store: {store}"),
    );
    expect(
        shop.is_object() == lab.files[CLUSTER].contains("[shop, store]"),
        format!("shop: {shop}"),
    );
    expect(
        world.ha_resources.len() == if has_ha { wanted.nodes.len() } else { 0 },
        format!("{:?}", world.ha_resources),
    );
    for (node, guest) in wanted.nodes.iter().zip(wanted.guests()) {
        let vm = &world.vms[&guest.vmid];
        let live = world
            .guests
            .nodes
            .values()
            .find(|live| live.hardware.vmid == guest.vmid)
            .unwrap();
        let was_cordoned = moves
            .iter()
            .any(|made| matches!(made, Move::Cordon(name) if *name == node.name));
        let runs_git = live.version == wanted.talos
            && live
                .kubernetes
                .values()
                .all(|own| *own == wanted.kubernetes);
        let is_well =
            live.healthy && live.ready && !live.needs_reboot && (was_cordoned || !live.cordoned);
        expect(
            runs_git && is_well && Some(live.hardware.memory_mib) == guest.memory_mib(),
            format!("{}: {live:?}", node.name),
        );
        let (config, patch) = (
            live.active_config.as_ref().unwrap().to_string(),
            lab.files.get("talos/own.yaml"),
        );
        for text in ["vm.swappiness", "vm.poison", "some-flag", "motd"] {
            let is_wanted = patch.is_some_and(|patch| patch.contains(text));
            expect(
                config.contains(text) == is_wanted,
                format!("{}: {text} should be {is_wanted}", node.name),
            );
        }
        expect(
            vm.pending.is_empty() && vm.config["name"] == node.name,
            format!("{}: {vm:?}", node.name),
        );
        let is_as_before_maintenance = !vm.config["description"].contains("evacuation")
            && vm.config.get("onboot").is_none_or(|it| it == "1");
        let has_moved = vm.config["scsi0"].starts_with(&guest.storage)
            && vm.config["ide2"].starts_with(&guest.storage);
        // A backup from the middle of a move has the new disk and the old record, as after a
        // person's move.
        let was_restored = |made: &Move| matches!(made, Move::Restore(it) if *it == node.name);
        let notice = format!("({}): its boot disk was moved or restored", guest.vmid);
        let is_left = moves.iter().any(was_restored) && lab.transcript().contains(&notice);
        expect(
            is_as_before_maintenance && (has_moved || is_left),
            format!("{}: {vm:?}", node.name),
        );
    }
    for name in lab.template_names() {
        let version = name
            .split('-')
            .nth(1)
            .and_then(|it| it.parse::<Version>().ok());
        let is_old = version.is_some_and(|it| it.next_patch() < wanted.talos)
            && name.matches('-').count() == 2;
        expect(!is_old, format!("the template {name}"));
    }
    assert_eq!(failures, [""; 0], "{}", lab.transcript());
}
