//! A config that needs no reboot is a rollout too: it breaks one node at most, whatever else goes
//! on.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kedge_model::{Action, FindingKind, Impact, Role};
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault, Settings};
use serde_json::json;

use super::Lab;
use super::configs::{SWAPPINESS, holders};
use super::lab::{CLUSTER, HOUR, MINUTE, NODES, assert_finds, assert_waits, interactive, vmid};
use super::rollouts::NEEDS_REBOOT;

const BAD: &str = "vm.swappiness";
const MTU: &str = "apiVersion: v1alpha1\nkind: LinkConfig\nname: eth0\nmtu: 1300";
pub const KUBELET_FLAG: &str =
    "apiVersion: v1alpha1\nkind: KubeletConfig\nextraArgs: {some-flag: '1'}";
const SERVER_FLAG: &str =
    "apiVersion: v1alpha1\nkind: KubeAPIServerConfig\nextraArgs: {some-flag: '1'}";

pub fn poison(lab: &Lab, service: Service, text: &str) {
    lab.inject(GuestFault::UnhealthyWithConfig {
        service,
        text: text.into(),
        node: None,
    });
}

/// The patch has broken demo-cp1 a minute ago, so there is no halt yet.
async fn with_a_broken_node(service: Service) -> Lab {
    let mut lab = Lab::built().await.watched().await;
    poison(&lab, service, BAD);
    lab.patch_all(SWAPPINESS);
    lab.wait(MINUTE).await;
    assert_eq!(holders(&lab, BAD), ["demo-cp1"]);
    lab
}

fn holders_among_the_living(lab: &Lab) -> Vec<String> {
    let has_it = |node: &kedge_sim::guests::NodeSummary| {
        node.active_config
            .as_ref()
            .is_some_and(|it| it.to_string().contains(BAD))
    };
    lab.world()
        .guests
        .nodes
        .into_iter()
        .filter(|(_, node)| has_it(node))
        .map(|(name, _)| name)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn it_halts_at_one_node_even_without_the_state_and_a_revert_fixes_it() {
    for (service, named) in [(Service::Kubelet, "kubelet"), (Service::Etcd, "etcd")] {
        let mut lab = with_a_broken_node(service).await;
        let commit = lab.input(interactive()).commit.unwrap();
        assert_finds(
            &lab.until_halted().await,
            FindingKind::Halted,
            &["demo-cp1", named, &commit[..8], "revert"],
        );
        assert_eq!(
            (
                lab.alerts(FindingKind::Halted).len(),
                lab.alerts(FindingKind::Degraded).len()
            ),
            (1, 0)
        );
        lab.lose_state();
        lab.start();
        assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
        assert_eq!(holders(&lab, BAD), ["demo-cp1"]);
        lab.patch_all("");
        lab.settle().await;
        assert_eq!(
            (
                holders(&lab, BAD),
                lab.node("demo-cp1").healthy,
                lab.reboots()
            ),
            (vec![], true, vec![0; 5])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn no_outage_of_a_peer_lets_it_through() {
    let mut broken = with_a_broken_node(Service::Etcd).await;
    broken.kill();
    let frozen = broken.freezer()();
    for (outage, resumes) in [
        (Duration::from_secs(4), false),
        (MINUTE * 8, false),
        (HOUR, false),
        (MINUTE * 8, true),
    ] {
        let mut lab = frozen.thaw();
        lab.start();
        if resumes {
            lab.until_halted().await;
            lab.resume();
        }
        lab.inject(GuestFault::NodeUnreachable {
            node: "demo-cp2".into(),
        });
        lab.push();
        lab.wait(outage).await;
        lab.inject(GuestFault::NodeReachable {
            node: "demo-cp2".into(),
        });
        assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
        assert_eq!(holders(&lab, BAD), ["demo-cp1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_holding_hiding_or_dropping_the_broken_node() {
    let mut broken = with_a_broken_node(Service::Etcd).await;
    broken.kill();
    let frozen = broken.freezer()();
    let cp1 = vmid("demo-cp1");
    let deeds: [&dyn Fn(&mut Lab); 4] = [
        &|lab| lab.root_on("demo-cp1", "PUT", "/config", &[("tags", "kedge-hold")]),
        &|lab| {
            lab.root(
                "PUT",
                &format!("/cluster/ha/resources/vm:{cp1}"),
                &[("state", "ignored")],
            )
        },
        &|lab| lab.inject(Fault::HideVm { vmid: cp1 }),
        &|lab| lab.remove_node("demo-cp1"),
    ];
    for (deed, keeps_state) in deeds.iter().flat_map(|deed| [(deed, true), (deed, false)]) {
        let mut lab = frozen.thaw();
        deed(&mut lab);
        if !keeps_state {
            lab.lose_state();
        }
        lab.start();
        assert!(!lab.wait(HOUR).await.in_sync);
        assert_eq!(holders(&lab, BAD), ["demo-cp1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_its_recovery_once_dropping_it_has_halted_the_rollout() {
    let mut lab = with_a_broken_node(Service::Etcd).await;
    lab.remove_node("demo-cp1");
    lab.push();
    lab.until_halted().await;
    lab.inject(Fault::Clear);
    let report = lab.wait(MINUTE * 10).await;
    assert_finds(&report, FindingKind::Halted, &["taken away"]);
    assert_eq!(holders(&lab, BAD), ["demo-cp1"]);
}

#[tokio::test(start_paused = true)]
async fn nor_does_a_peer_that_comes_back_from_a_backup_taken_in_its_own_turn() {
    let mut lab = Lab::built().await.watched().await;
    lab.patch_all(KUBELET_FLAG);
    lab.until(|lab| lab.vm("demo-cp2").config["description"].contains("unverified"))
        .await;
    let backup = lab.sim.back_up(vmid("demo-cp2")).unwrap();
    lab.settle().await;
    poison(&lab, Service::Etcd, BAD);
    lab.patch_all(SWAPPINESS);
    lab.wait(MINUTE).await;
    lab.sim.restore(backup).unwrap();
    assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
    assert_eq!(holders(&lab, BAD), ["demo-cp1"]);
}

async fn approve_removal(lab: &mut Lab) {
    let mut changes = lab.wait(MINUTE).await.changes.into_iter();
    let removal = changes.find(|change| change.action == Action::Remove);
    lab.approve(&removal.unwrap().id.unwrap());
}

#[tokio::test(start_paused = true)]
async fn the_halt_outlasts_the_broken_nodes_removal() {
    let mut lab = with_a_broken_node(Service::Etcd).await;
    lab.remove_node("demo-cp1");
    approve_removal(&mut lab).await;
    assert_finds(
        &lab.wait(HOUR).await,
        FindingKind::Halted,
        &["demo-cp1", "taken away"],
    );
    assert_eq!(
        (holders_among_the_living(&lab), lab.members().len()),
        (vec![], 2)
    );

    lab.inject(GuestFault::ClearGuests);
    lab.resume();
    lab.settle().await;
    assert_eq!(holders_among_the_living(&lab).len(), 4);
}

#[tokio::test(start_paused = true)]
async fn the_halt_also_outlasts_the_loss_of_the_state_directory_with_that_removal() {
    let mut lab = with_a_broken_node(Service::Kubelet).await;
    lab.lose_state();
    lab.remove_node("demo-cp1");
    lab.start();
    approve_removal(&mut lab).await;
    assert_finds(
        &lab.wait(MINUTE * 20).await,
        FindingKind::Halted,
        &["demo-cp1", "taken away"],
    );
    assert_eq!(holders_among_the_living(&lab).len(), 0);
}

#[tokio::test(start_paused = true)]
async fn so_does_that_of_an_upgrade() {
    let mut lab = Lab::built().await.watched().await;
    lab.policy("allowDowntime: true");
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version: "v1.14.4".parse().unwrap(),
        node: None,
    });
    lab.write("talos/version", "v1.14.4");
    lab.until_halted().await;
    lab.remove_node("demo-cp1");
    approve_removal(&mut lab).await;
    assert_finds(
        &lab.wait(HOUR).await,
        FindingKind::Halted,
        &["demo-cp1", "taken away"],
    );
    assert!(!lab.world().vms.contains_key(&vmid("demo-cp1")) && lab.reboots()[1..] == [0; 4]);
    lab.write("talos/version", "v1.14.3");
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn the_last_or_only_node_halts_too_and_is_not_in_sync() {
    let mut last = Lab::built().await;
    last.write("talos/flag.yaml", KUBELET_FLAG);
    last.change(
        CLUSTER,
        "demo-w1: {",
        "demo-w1: {patches: [talos/flag.yaml], ",
    );
    let mut only = Lab::with_nodes(Settings::default(), 1).build().await;
    only.patch_all(KUBELET_FLAG);
    for (mut lab, node) in [(last, "demo-w1"), (only, "demo-cp1")] {
        poison(&lab, Service::Kubelet, "some-flag");
        let report = lab.apply(interactive()).await;
        assert_finds(&report, FindingKind::Halted, &[node, "kubelet", "revert"]);
        assert_eq!(report.exit_code(), 1);
        lab.write("talos/flag.yaml", "");
        lab.patch_all("");
        lab.converge().await;
        assert!(lab.node(node).healthy);
    }
}

#[tokio::test(start_paused = true)]
async fn a_control_planes_restarted_pods_are_seen_ready_before_the_next_one_gets_the_flag() {
    let mut lab = Lab::built().await;
    lab.write("talos/flag.yaml", SERVER_FLAG);
    lab.change(
        CLUSTER,
        "    all: [",
        "    controlplane: [talos/flag.yaml]\n    all: [",
    );
    assert!(
        lab.plan()
            .await
            .changes
            .iter()
            .map(|change| change.impact)
            .eq([Impact::Disruptive; 3])
    );
    let frozen = lab.freezer()();

    poison(&lab, Service::ApiServer, "some-flag");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Halted,
        &["demo-cp1", "kube-apiserver"],
    );
    assert_eq!(holders(&lab, "some-flag"), ["demo-cp1"]);
    lab.write("talos/flag.yaml", "");
    lab.converge().await;

    let mut lab = frozen.thaw();
    lab.start();
    lab.until(|lab| holders(lab, "some-flag").len() == 2).await;
    let pod = lab.object("Pod", "kube-apiserver-demo-cp1");
    let seen = (
        &pod["metadata"]["annotations"]["talos.dev/config-version"],
        &pod["status"]["conditions"][0]["status"],
    );
    assert_eq!(seen, (&json!("2"), &json!("True")));
}

#[tokio::test(start_paused = true)]
async fn a_restart_waits_for_the_window_and_a_revert_that_fixes_does_not() {
    let mut lab = Lab::built().await.watched().await;
    poison(&lab, Service::Kubelet, "some-flag");
    lab.policy("window: {start: '0 14 * * *', duration: 10m}");
    lab.patch_all(KUBELET_FLAG);
    assert_waits(&lab.wait(HOUR).await, "the window opens");
    assert!(holders(&lab, "some-flag").is_empty());
    lab.until_halted().await;
    lab.patch_all("");
    assert!(lab.wait(MINUTE * 5).await.in_sync);
}

#[tokio::test(start_paused = true)]
async fn it_halts_while_proxmox_is_only_observed() {
    let mut lab = Lab::built().await;
    lab.change(CLUSTER, "mode: enforce", "mode: {proxmox: observe}");
    poison(&lab, Service::Etcd, BAD);
    lab.patch_all(SWAPPINESS);
    let writes = lab.sim.stats().proxmox.writes;
    lab.start();
    assert_finds(
        &lab.until_halted().await,
        FindingKind::Halted,
        &["demo-cp1", "etcd"],
    );
    lab.start();
    assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["demo-cp1"]);
    lab.patch_all("");
    lab.settle().await;
    assert_eq!(
        (holders(&lab, BAD), lab.sim.stats().proxmox.writes),
        (vec![], writes)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cluster_without_a_cni_takes_configs() {
    let mut lab = Lab::empty();
    lab.write(
        "talos/no-cni.yaml",
        "apiVersion: v1alpha1\nkind: KubeFlannelCNIConfig\n$patch: delete",
    );
    lab.change(
        CLUSTER,
        "    all: [",
        "    controlplane: [talos/no-cni.yaml]\n    all: [",
    );
    let mut lab = lab.build().await.watched().await;
    lab.add_node(Role::Worker, 3);
    lab.patch_all(KUBELET_FLAG);
    lab.settle().await;
    assert!(lab.wait(HOUR).await.in_sync && !lab.node("demo-w1").ready);
    assert_eq!(
        (
            holders(&lab, "some-flag"),
            lab.alerts(FindingKind::Degraded)
        ),
        (NODES.to_vec(), vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn network_settings_that_come_with_a_reboot_are_tried_first() {
    for talos in ["1.12.6", "1.14.3"] {
        let mut lab = Lab::built_on(talos).await;
        lab.inject(GuestFault::ConfigCutsNetwork {
            text: "mtu: 1300".into(),
        });
        lab.patch_all(&format!("{NEEDS_REBOOT}\n---\n{MTU}"));
        let input = lab.input(interactive());
        assert_finds(
            &lab.apply_unforeseen(input).await,
            FindingKind::Halted,
            &["demo-cp1", "stopped answering"],
        );
        tokio::time::sleep(MINUTE * 2).await;
        assert!(lab.reboots() == [0; 5] && NODES.iter().all(|node| lab.node(node).healthy));
        lab.change("talos/own.yaml", "1300", "1400");
        lab.converge().await;
        assert_eq!(
            (
                holders(&lab, "mtu: 1400"),
                holders(&lab, "motd"),
                lab.reboots()
            ),
            (NODES.to_vec(), NODES.to_vec(), vec![1; 5])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_install_whose_reply_was_lost_is_not_repeated_so_the_node_can_still_fall_back() {
    let mut lab = Lab::built().await;
    lab.write("talos/version", "v1.14.4");
    let (kills, freeze) = (Arc::new(Mutex::new(Vec::new())), lab.freezer());
    let seen = kills.clone();
    lab.tap = Some(Arc::new(move |write| {
        seen.lock()
            .unwrap()
            .extend(write.ends_with("LifecycleService/Upgrade").then(&freeze));
    }));
    lab.converge().await;
    // Just before the first node's install, and just after.
    let kills = kills.lock().unwrap()[..2].to_vec();
    for frozen in kills {
        let mut lab = frozen.thaw();
        lab.inject(GuestFault::UpgradeReverts {
            node: "demo-cp1".into(),
        });
        lab.start();
        assert_finds(
            &lab.until_halted().await,
            FindingKind::Halted,
            &["came back on Talos v1.14.3"],
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_node_is_not_given_it_either() {
    let mut lab = with_a_broken_node(Service::Kubelet).await;
    lab.add_node(Role::Worker, 3);
    assert_waits(&lab.wait(HOUR).await, "halted at demo-cp1");
    assert_eq!(holders_among_the_living(&lab), ["demo-cp1"]);
    lab.patch_all("");
    lab.settle().await;
    assert!(lab.node("demo-w3").healthy);
}

#[tokio::test(start_paused = true)]
async fn a_broken_node_whose_fix_waits_for_a_person_is_degraded() {
    let mut lab = with_a_broken_node(Service::Kubelet).await;
    lab.until_halted().await;
    lab.policy("approve: disruptive");
    lab.patch_all(KUBELET_FLAG);
    let status = lab.wait(HOUR).await;
    assert_waits(&status, "kedge approve");
    assert_finds(&status, FindingKind::Degraded, &["demo-cp1"]);
}

#[tokio::test(start_paused = true)]
async fn one_revert_mends_a_node_that_a_version_and_then_a_patch_have_broken() {
    let mut lab = Lab::built().await.watched().await;
    lab.spoil("v1.14.4");
    lab.write("talos/version", "v1.14.4");
    lab.until_halted().await;
    poison(&lab, Service::Kubelet, BAD);
    lab.patch_all(SWAPPINESS);
    lab.until(|lab| !holders(lab, BAD).is_empty()).await;
    lab.until_halted().await;
    lab.files.insert("talos/version".into(), "v1.14.3".into());
    lab.patch_all("");
    lab.settle().await;
    assert_eq!(lab.reboots(), [2, 0, 0, 0, 0]);
}
