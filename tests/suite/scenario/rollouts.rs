//! Upgrades and reboots that go well.

use kedge_model::{Action, EventKind, FindingKind, Impact, Role};
use kedge_sim::{EMPTY_SCHEMATIC, Fault};
use kedge_sys::wire::machine::apply_configuration_request::Mode;

use super::Lab;
use super::lab::{CLUSTER, MINUTE, NODES, assert_finds, destructive, interactive, on_talos};

pub const NEEDS_REBOOT: &str =
    "machine: {files: [{path: /var/etc/motd, op: create, content: hello, permissions: 0o644}]}";
const EXTENSIONS: &str =
    "customization: {systemExtensions: {officialExtensions: [siderolabs/iscsi-tools]}}";

pub fn versions(lab: &Lab) -> Vec<String> {
    lab.world()
        .guests
        .nodes
        .values()
        .map(|node| node.version.to_string())
        .collect()
}

fn assert_kubernetes(lab: &Lab, version: &str) {
    let guests = lab.world().guests;
    let running = guests
        .nodes
        .values()
        .flat_map(|node| node.kubernetes.values());
    assert!(
        running.map(ToString::to_string).eq([version; 14]),
        "{guests:#?}"
    );
    assert!(guests.clusters["demo"].workloads["kube-system/kube-proxy"].ends_with(version));
}

#[tokio::test(start_paused = true)]
async fn talos_is_upgraded_in_place_on_either_api_control_planes_first() {
    for (old, new) in [
        ("1.11.6", "v1.12.6"),
        ("1.12.6", "v1.13.4"),
        ("1.13.4", "v1.14.3"),
        ("1.14.3", "v1.14.2"),
    ] {
        let mut lab = Lab::built_on(old).await;
        let disks = |lab: &Lab| NODES.map(|node| lab.node(node).hardware.disk);
        let before = disks(&lab);
        lab.sim.add_template(9101, new.parse().unwrap()).unwrap();
        lab.change(CLUSTER, "template: 9100", "template: 9101");
        assert_eq!(lab.plan().await.exit_code(), 0);
        lab.write("talos/version", new);
        lab.converge().await;
        assert_eq!(
            lab.order_of(Action::Roll),
            NODES.map(|node| format!("node {node}"))
        );
        assert_eq!(
            (versions(&lab), lab.reboots(), disks(&lab)),
            (vec![new.to_owned(); 5], vec![1; 5], before)
        );
        assert!(NODES.iter().all(|node| {
            !lab.node(node).cordoned
                && lab
                    .node(node)
                    .active_config
                    .unwrap()
                    .contains(&format!(":{new}"))
        }));
        lab.add_node(Role::Worker, 3);
        lab.converge().await;
        assert_eq!(
            (lab.node("demo-w3").version.to_string(), lab.reboots()[5]),
            (new.to_owned(), 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_patch_that_needs_a_reboot_takes_one_node_down_at_a_time() {
    for talos in ["1.12.6", "1.14.3"] {
        let mut lab = Lab::built_on(talos).await;
        lab.patch_all(NEEDS_REBOOT);
        assert!(
            lab.plan()
                .await
                .changes
                .iter()
                .map(|change| change.impact)
                .eq([Impact::Disruptive; 5])
        );
        lab.start();
        let watch = |lab: &Lab| {
            assert!(
                lab.world()
                    .guests
                    .nodes
                    .values()
                    .filter(|node| !node.healthy || node.cordoned)
                    .count()
                    <= 1
            );
            lab.status().in_sync
        };
        lab.until(watch).await;
        assert_eq!(lab.reboots(), [1; 5]);
        assert!(NODES.map(|node| lab.node(node)).iter().all(
            |node| !node.needs_reboot && node.active_config.as_ref().unwrap().contains("motd")
        ));
    }
}

#[tokio::test(start_paused = true)]
async fn pending_hardware_is_not_converged_until_a_power_cycle() {
    for ha in ["ha: true", "ha: false"] {
        let mut lab = Lab::empty();
        lab.change(CLUSTER, "ha: true", ha);
        let mut lab = lab.build().await;
        lab.change(CLUSTER, "memory: 8192", "memory: 12288");
        lab.root_on("demo-w1", "PUT", "/config", &[("memory", "12288")]);
        // A reboot from inside keeps the old QEMU process.
        lab.person(|guests, now| guests.person_reboots("demo-w1", now));
        tokio::time::sleep(MINUTE * 5).await;
        assert!(kedge::report::text::plan(&lab.plan().await).contains("memory: 8192 → 12288"));
        lab.converge().await;
        assert_eq!(
            (
                lab.node("demo-w1").hardware.memory_mib,
                lab.vm("demo-w1").pending.len()
            ),
            (12288, 0)
        );
        assert_eq!(lab.reboots(), [0, 0, 0, 2, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn image_config_and_hardware_share_one_drain_and_one_reboot() {
    let mut lab = Lab::built().await;
    lab.write("talos/version", "v1.14.4");
    lab.change(CLUSTER, "cores: 2", "cores: 4");
    lab.patch_all(NEEDS_REBOOT);
    insta::assert_snapshot!(kedge::report::text::plan(&lab.plan().await));
    lab.converge().await;
    let cordons = lab
        .events()
        .into_iter()
        .filter(|event| matches!(&event.what, EventKind::Step { step, .. } if step == "cordon"));
    assert_eq!(
        (versions(&lab), lab.reboots(), cordons.count()),
        (vec!["v1.14.4".to_owned(); 5], vec![1; 5], 5)
    );
    assert!(
        NODES
            .map(|node| lab.node(node))
            .iter()
            .all(|node| node.hardware.cores == 4 && !node.needs_reboot)
    );
}

#[tokio::test(start_paused = true)]
async fn each_node_is_upgraded_to_its_own_schematic() {
    for talos in ["1.12.6", "1.14.3"] {
        let mut lab = Lab::built_on(talos).await;
        lab.write("talos/iscsi.yaml", EXTENSIONS);
        lab.change(
            CLUSTER,
            "vm: {memory: 8192}",
            "vm: {memory: 8192}, schematic: talos/iscsi.yaml",
        );
        lab.inject(Fault::FactoryUnreachable);
        assert_finds(
            &lab.apply(interactive()).await,
            FindingKind::Failed,
            &["cannot register the schematic"],
        );
        assert!(!lab.node("demo-w1").cordoned);
        lab.inject(Fault::Clear);
        lab.converge().await;
        let own = lab.load().unwrap().clusters["demo"].nodes[3]
            .schematic
            .clone()
            .unwrap()
            .id;
        assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);
        lab.write(
            "talos/version",
            &lab.sim.settings().talos.next_patch().to_string(),
        );
        lab.converge().await;
        assert_eq!(
            NODES.map(|node| lab.node(node).schematic.unwrap()),
            [
                EMPTY_SCHEMATIC,
                EMPTY_SCHEMATIC,
                EMPTY_SCHEMATIC,
                &own,
                EMPTY_SCHEMATIC
            ]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn kubernetes_is_upgraded_without_a_reboot_manifests_included() {
    for (talos, old, new) in [
        ("1.14.3", "1.36.5", "1.37.1"),
        ("1.12.6", "1.35.5", "1.35.6"),
    ] {
        let mut lab = Lab::built_on(talos).await;
        lab.change(CLUSTER, old, new);
        lab.converge().await;
        assert_kubernetes(&lab, &format!("v{new}"));
        assert_eq!(lab.reboots(), [0; 5]);
        assert!(lab.sealed_snapshot().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn correcting_drift_neither_undoes_nor_outruns_a_kubernetes_upgrade() {
    let mut lab = Lab::built().await;
    lab.start();
    lab.change(CLUSTER, "1.36.5", "1.37.1");
    let runs = |lab: &Lab, node, component| {
        lab.node(node)
            .kubernetes
            .get(component)
            .map(ToString::to_string)
    };
    lab.until(|lab| runs(lab, "demo-cp1", "kube-apiserver").as_deref() == Some("v1.37.1"))
        .await;
    for node in ["demo-cp1", "demo-w1"] {
        let edited = lab
            .node(node)
            .active_config
            .unwrap()
            .replace("0.253", "0.252");
        lab.person(|guests, now| {
            guests.person_applies(node, edited.as_bytes(), Mode::NoReboot, now)
        });
    }
    let watch = |lab: &Lab| {
        assert!(
            lab.node("demo-cp1")
                .active_config
                .unwrap()
                .contains("kube-apiserver:v1.37.1")
        );
        lab.status().in_sync
    };
    lab.until(watch).await;
    assert_kubernetes(&lab, "v1.37.1");
    assert!(!lab.node("demo-w1").active_config.unwrap().contains("0.252"));
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_bumps_both_takes_the_order_that_is_supported() {
    // Talos 1.13 cannot run Kubernetes 1.37, and Talos 1.14 cannot run 1.31.
    for (old, new, first) in [
        ("1.36.5", "1.37.1", Action::Roll),
        ("1.31.9", "1.32.9", Action::Upgrade),
    ] {
        let mut lab = Lab::empty_with(on_talos("1.13.4"), Default::default());
        lab.change(CLUSTER, "1.36.5", old);
        let mut lab = lab.build().await;
        lab.write("talos/version", "v1.14.3");
        lab.change(CLUSTER, old, new);
        lab.converge().await;
        let actions = lab
            .events()
            .into_iter()
            .filter_map(|event| match event.what {
                EventKind::Step {
                    action: action @ (Action::Roll | Action::Upgrade),
                    ..
                } => Some(action),
                _ => None,
            });
        let mut actions: Vec<_> = actions.collect();
        actions.dedup();
        assert_eq!(
            (actions[0], actions.len(), versions(&lab)),
            (first, 2, vec!["v1.14.3".to_owned(); 5])
        );
        assert_kubernetes(&lab, &format!("v{new}"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unsupported_path_is_refused_before_any_node_is_touched() {
    let mut built = Lab::empty_with(on_talos("1.12.6"), Default::default());
    built.change(CLUSTER, "contract: v1.12", "contract: v1.11");
    built.change(CLUSTER, "[talos/resolver.yaml]", "[]");
    built.change(CLUSTER, "1.35.5", "1.33.5");
    let mut built = built.build().await;
    let frozen = built.freezer()();
    for (talos, kubernetes, words) in [
        ("v1.14.3", "1.33.5", ["cannot skip", "first v1.13"]),
        ("v1.11.6", "1.33.5", ["cannot go back", "keep v1.12"]),
        ("v1.12.7", "1.35.5", ["cannot skip", "first v1.34"]),
        ("v1.12.6", "1.32.5", ["cannot go back", "v1.33"]),
    ] {
        let mut lab = frozen.thaw();
        lab.write("talos/version", talos);
        lab.change(CLUSTER, "1.33.5", kubernetes);
        lab.add_node(Role::Worker, 3);
        assert_finds(
            &lab.apply(destructive()).await,
            FindingKind::Refused,
            &words,
        );
        assert_eq!(lab.writes(), built.writes(), "{talos} {kubernetes}");
    }
    built.change(CLUSTER, "1.33.5", "1.36.5");
    assert!(
        built
            .load()
            .unwrap_err()
            .to_string()
            .contains("does not support Kubernetes v1.36.5")
    );
    built.change(CLUSTER, "kubernetes:\n  version: 1.36.5", "kubernetes: {}");
    assert!(
        built
            .load()
            .unwrap_err()
            .to_string()
            .contains("never defaulted")
    );
}

#[tokio::test(start_paused = true)]
async fn objects_of_an_api_that_the_new_kubernetes_removed_hold_the_upgrade() {
    let mut lab = Lab::built().await;
    let object = serde_json::json!({
        "apiVersion": "scheduling.k8s.io/v1alpha2", "kind": "Workload", "metadata": {"name": "batch", "namespace": "default"},
    });
    lab.person(|guests, now| guests.person_puts("demo", object, now));
    lab.change(CLUSTER, "1.36.5", "1.37.1");
    let writes = lab.writes();
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["workloads.v1alpha2.scheduling.k8s.io"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_persons_cordon_outlasts_the_rollout() {
    let mut lab = Lab::built().await;
    lab.person(|guests, now| guests.person_cordons("demo-w1", true, now));
    lab.write("talos/version", "v1.14.4");
    lab.converge().await;
    assert_eq!(
        NODES.map(|node| lab.node(node).cordoned),
        [false, false, false, true, false]
    );
}

#[tokio::test(start_paused = true)]
async fn status_and_the_page_name_each_phase() {
    let mut lab = Lab::built().await.watched().await;
    lab.write(
        "talos/version",
        &lab.sim.settings().talos.next_patch().to_string(),
    );
    lab.push();
    let mut phases = Vec::new();
    for _ in 0..3000 {
        let status = lab.full_status();
        let mut nodes = status
            .report
            .clusters
            .iter()
            .flat_map(|cluster| &cluster.nodes);
        let phase = nodes
            .find(|node| node.name == "demo-cp2")
            .and_then(|node| node.phase.clone());
        if let Some(phase) = phase
            && phases.last() != Some(&phase)
        {
            assert!(
                kedge::report::text::clusters(&status.report).contains(&format!("({phase})")),
                "{phase}"
            );
            assert!(
                kedge::report::page::render(&status, &[], lab.clock.now())
                    .contains(&format!("({phase})")),
                "{phase}"
            );
            phases.push(phase);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    // The last two are over before the clock moves.
    assert_eq!(
        phases[..5],
        ["queued", "draining", "drained", "rebooting", "verifying"]
    );
}
