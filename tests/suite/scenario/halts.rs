//! Rollouts that go wrong: they stop, say why once, and can be fixed.

use kedge_model::FindingKind;
use kedge_sim::GuestFault;
use kedge_sim::guests::Service;
use serde_json::json;

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, NODES, assert_finds, assert_waits, vmid};
use super::rollouts::versions;

/// Runs the daemon for hours, also across a restart without its state, and expects one halt and
/// then no more writes.
async fn assert_halts(lab: &mut Lab, words: &[&str]) {
    lab.start();
    lab.until(|lab| !lab.alerts(FindingKind::Halted).is_empty())
        .await;
    assert_finds(&lab.wait(MINUTE * 10).await, FindingKind::Halted, words);
    let writes = lab.writes();
    lab.wait(HOUR).await;
    assert_eq!(
        lab.alerts(FindingKind::Halted).len(),
        1,
        "{}",
        lab.transcript()
    );
    lab.lose_state();
    lab.start();
    assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, words);
    assert_eq!(lab.writes(), writes, "{}", lab.transcript());
}

pub fn budget(lab: &Lab, unavailable: u32) {
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "keep-web", "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": unavailable},
    });
    lab.person(|guests, now| guests.person_puts("demo", budget, now));
}

fn ceph(lab: &Lab, health: &str) {
    let object = json!({
        "apiVersion": "ceph.rook.io/v1", "kind": "CephCluster", "metadata": {"name": "ceph", "namespace": "rook"},
        "status": {"ceph": {"health": health}},
    });
    lab.person(|guests, now| guests.person_puts("demo", object, now));
}

fn check_ceph(lab: &mut Lab, health: &str) {
    ceph(lab, health);
    lab.policy("checks: [{apiVersion: ceph.rook.io/v1, kind: CephCluster, namespace: rook, field: status.ceph.health, equals: HEALTH_OK}]");
}

#[tokio::test(start_paused = true)]
async fn a_blocked_drain_names_pod_and_budget_uncordons_and_does_not_reboot() {
    for talos in ["1.12.6", "1.14.3"] {
        let mut lab = Lab::built_on(talos).await;
        budget(&lab, 0);
        lab.write(
            "talos/version",
            &lab.sim.settings().talos.next_patch().to_string(),
        );
        assert_halts(
            &mut lab,
            &["pod default/web-", "keep-web", "not drained in 10m"],
        )
        .await;
        assert_eq!(
            (lab.reboots(), NODES.map(|node| lab.node(node).cordoned)),
            (vec![0; 5], [false; 5])
        );
        budget(&lab, 1);
        lab.resume();
        lab.settle().await;
        assert_eq!(lab.reboots(), [1; 5]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_not_on_the_new_version_halts_the_rollout() {
    let node = || "demo-cp2".to_owned();
    for talos in ["1.12.6", "1.14.3"] {
        let frozen = Lab::built_on(talos).await.freezer()();
        for (fault, words, reboots) in [
            (
                GuestFault::UpgradeReverts { node: node() },
                "came back on Talos",
                [1, 1, 0, 0, 0],
            ),
            (
                GuestFault::NeverReboots { node: node() },
                "demo-cp2",
                [1, 0, 0, 0, 0],
            ),
        ] {
            let mut lab = frozen.thaw();
            let (old, new) = (
                lab.sim.settings().talos.to_string(),
                lab.sim.settings().talos.next_patch().to_string(),
            );
            lab.inject(fault);
            lab.write("talos/version", &new);
            assert_halts(&mut lab, &["node demo-cp2", words]).await;
            assert_eq!(
                (versions(&lab), lab.reboots()),
                (
                    [&new, &old, &old, &old, &old].map(String::clone).into(),
                    reboots.into()
                )
            );
            lab.inject(GuestFault::ClearGuests);
            lab.resume();
            lab.settle().await;
            assert_eq!(versions(&lab), [new.as_str(); 5]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_install_is_tried_again() {
    for talos in ["1.12.6", "1.14.3"] {
        let mut lab = Lab::built_on(talos).await;
        let new = lab.sim.settings().talos.next_patch().to_string();
        lab.inject(GuestFault::InstallFails {
            node: "demo-w1".into(),
        });
        lab.write("talos/version", &new);
        // The older API reboots whatever the installer did, which looks like a node that came back
        // on its old version.
        if talos == "1.12.6" {
            assert_halts(&mut lab, &["demo-w1", "came back on"]).await;
            lab.resume();
        } else {
            lab.start();
        }
        lab.settle().await;
        assert_eq!(versions(&lab), [new.as_str(); 5]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_comes_back_unhealthy_halts_the_rollout_and_a_revert_repairs_it() {
    for (old, new) in [
        ("v1.12.6", "v1.12.7"),
        ("v1.12.6", "v1.13.4"),
        ("v1.13.4", "v1.14.3"),
        ("v1.14.3", "v1.14.4"),
    ] {
        let frozen = Lab::built_on(old).await.freezer()();
        for service in [Service::Etcd, Service::Kubelet] {
            let mut lab = frozen.thaw();
            let members = lab.world().guests.clusters["demo"]
                .members
                .iter()
                .map(|member| member.id)
                .collect::<Vec<_>>();
            lab.inject(GuestFault::UnhealthyOnVersion {
                service,
                version: new.parse().unwrap(),
                node: None,
            });
            lab.write("talos/version", new);
            assert_halts(&mut lab, &["node demo-cp1"]).await;
            assert_eq!(versions(&lab), [new, old, old, old, old]);
            lab.write("talos/version", old);
            lab.settle().await;
            assert_eq!(
                (versions(&lab), &lab.reboots()[1..]),
                (vec![old.to_owned(); 5], &[0; 4][..])
            );
            assert!(
                lab.world().guests.clusters["demo"]
                    .members
                    .iter()
                    .map(|member| member.id)
                    .eq(members)
            );
            assert!(
                NODES
                    .map(|node| lab.node(node))
                    .iter()
                    .all(|node| node.ready && !node.cordoned)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_revert_repairs_a_node_that_a_config_broke_at_its_reboot() {
    let mut lab = Lab::built().await;
    lab.inject(GuestFault::UnhealthyWithConfig {
        service: Service::Kubelet,
        text: "motd".into(),
        node: None,
    });
    lab.patch_all(super::rollouts::NEEDS_REBOOT);
    assert_halts(&mut lab, &["node demo-cp1"]).await;
    lab.patch_all("");
    lab.settle().await;
    assert_eq!(
        (lab.reboots(), lab.node("demo-cp1").ready),
        (vec![2, 0, 0, 0, 0], true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_revert_repairs_a_kubernetes_upgrade_that_broke_a_kubelet() {
    let mut lab = Lab::built().await;
    lab.inject(GuestFault::UnhealthyWithConfig {
        service: Service::Kubelet,
        text: "kubelet:v1.37.1".into(),
        node: None,
    });
    lab.change(CLUSTER, "1.36.5", "1.37.1");
    assert_halts(&mut lab, &["node demo-cp1"]).await;
    lab.change(CLUSTER, "1.37.1", "1.36.5");
    lab.settle().await;
    assert!(NODES.map(|node| lab.node(node)).iter().all(|node| {
        node.ready
            && node
                .kubernetes
                .values()
                .all(|version| version.to_string() == "v1.36.5")
    }));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_disrupted_while_the_cluster_is_unhealthy() {
    let mut built = Lab::built().await;
    let frozen = built.freezer()();
    for (fault, words) in [
        (
            GuestFault::EtcdAlarm {
                node: "demo-cp3".into(),
            },
            "NOSPACE",
        ),
        (
            GuestFault::NodeUnreachable {
                node: "demo-w2".into(),
            },
            "demo-w2",
        ),
        (
            GuestFault::NodeUnreachable {
                node: "demo-cp3".into(),
            },
            "demo-cp3",
        ),
    ] {
        let mut lab = frozen.thaw();
        lab.inject(fault);
        lab.write("talos/version", "v1.14.4");
        lab.start();
        assert_waits(&lab.wait(HOUR).await, words);
        assert_eq!(lab.writes(), built.writes());
        lab.inject(GuestFault::ClearGuests);
        lab.settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_fails_during_the_drain_stops_the_reboot() {
    let mut lab = Lab::built().await;
    budget(&lab, 0);
    lab.write("talos/version", "v1.14.4");
    lab.start();
    lab.until(|lab| lab.node("demo-cp1").cordoned).await;
    lab.inject(GuestFault::NodeUnreachable {
        node: "demo-cp2".into(),
    });
    budget(&lab, 2);
    assert_waits(&lab.wait(HOUR).await, "demo-cp2");
    assert_eq!(lab.reboots(), [0; 5]);
    lab.inject(GuestFault::ClearGuests);
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_only_lacks_its_peers_is_not_taken_for_broken() {
    let mut lab = Lab::built().await;
    budget(&lab, 0);
    lab.write("talos/version", "v1.14.4");
    lab.start();
    lab.until(|lab| lab.node("demo-cp1").cordoned).await;
    NODES[1..3].iter().for_each(|node| {
        lab.inject(GuestFault::NodeUnreachable {
            node: node.to_string(),
        })
    });
    assert_waits(&lab.wait(MINUTE * 20).await, "demo-cp2");
    assert_eq!(lab.reboots(), [0; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_ha_has_yet_to_carry_out_holds_the_rollout_back() {
    let mut lab = Lab::built().await;
    lab.write("talos/version", "v1.14.4");
    lab.root_on("demo-w2", "POST", "/status/stop", &[]);
    assert!(
        lab.within(
            MINUTE,
            |lab| lab.world().ha_resources[&vmid("demo-w2")]["state"] == "stopped"
        )
        .await
    );
    assert!(lab.vm("demo-w2").running);
    assert_waits(&lab.plan().await, "HA is about to stop demo-w2");
}

#[tokio::test(start_paused = true)]
async fn a_failing_check_holds_the_next_node_and_in_the_end_halts() {
    let mut lab = Lab::built().await;
    check_ceph(&mut lab, "HEALTH_OK");
    lab.write("talos/version", "v1.14.4");
    lab.start();
    lab.until(|lab| lab.reboots()[0] == 1).await;
    ceph(&lab, "HEALTH_WARN");
    assert_waits(&lab.wait(MINUTE * 20).await, "HEALTH_WARN");
    assert_eq!(
        (lab.reboots(), NODES.map(|node| lab.node(node).ready)),
        (vec![1, 0, 0, 0, 0], [true; 5])
    );
    ceph(&lab, "HEALTH_OK");
    lab.until(|lab| lab.reboots()[1] == 1).await;
    ceph(&lab, "HEALTH_ERR");
    assert_halts(&mut lab, &["CephCluster", "HEALTH_ERR"]).await;
    assert_eq!(lab.reboots(), [1, 1, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn time_in_another_wait_does_not_count_against_a_check() {
    let mut lab = Lab::built().await;
    check_ceph(&mut lab, "HEALTH_WARN");
    lab.inject(GuestFault::EtcdAlarm {
        node: "demo-cp3".into(),
    });
    lab.write("talos/version", "v1.14.4");
    lab.start();
    assert_waits(&lab.wait(HOUR).await, "NOSPACE");
    lab.inject(GuestFault::ClearGuests);
    assert_waits(&lab.wait(MINUTE * 20).await, "HEALTH_WARN");
    assert!(
        lab.alerts(FindingKind::Halted).is_empty(),
        "{}",
        lab.transcript()
    );
    ceph(&lab, "HEALTH_OK");
    lab.settle().await;
    assert_eq!(lab.reboots(), [1; 5]);
}

#[tokio::test(start_paused = true)]
async fn time_in_another_wait_does_not_count_as_time_that_a_node_was_down() {
    let mut lab = Lab::built_on("v1.14.3").await;
    check_ceph(&mut lab, "HEALTH_WARN");
    lab.write("talos/version", "v1.14.4");
    lab.start();
    assert_waits(&lab.wait(MINUTE * 20).await, "HEALTH_WARN");
    let (version, node) = ("v1.14.3".parse().unwrap(), Some("demo-cp1".into()));
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version,
        node,
    });
    let report = lab.wait(MINUTE * 4).await;
    assert_eq!(lab.reboots(), [0; 5], "{}", lab.transcript());
    assert_waits(&report, "demo-cp1 is not");
    lab.wait(MINUTE * 6).await;
    assert_eq!(
        (lab.reboots(), lab.node("demo-cp1").ready),
        (vec![1, 0, 0, 0, 0], true)
    );
}
