//! What else may happen while a host is emptied or filled.

use std::collections::BTreeSet;
use std::time::Duration;

use kedge_model::{Action, FindingKind};
use kedge_sim::{Fault, GuestFault, TaskKind};
use tokio::time::sleep;

use super::{KINDS, is_at_rest};
use crate::scenario::Lab;
use crate::scenario::lab::{
    CLUSTER, Frozen, MINUTE, assert_finds, assert_waits, interactive, vmid,
};

fn unreachable(node: &str) -> GuestFault {
    GuestFault::NodeUnreachable { node: node.into() }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_dies_while_it_is_emptied_is_an_outage_and_is_filled_again_later() {
    for kind in [KINDS[0], KINDS[3]] {
        let mut lab = Lab::on_hosts(3, 4, kind).build().await.watched().await;
        lab.maintain("pve1");
        lab.until(|lab| lab.vm("demo-w1").config.contains_key("lock"))
            .await;
        lab.inject(Fault::HostDown {
            host: "pve1".into(),
        });
        lab.wait(MINUTE * 5).await;
        assert_ne!(lab.alerts(FindingKind::Unreadable), [""; 0]);
        lab.inject(Fault::HostUp {
            host: "pve1".into(),
        });
        // The migration that died with its host has left its lock.
        if lab.vm("demo-w1").config.contains_key("lock") {
            assert_waits(&lab.wait(MINUTE * 5).await, "qm unlock 5001021");
            lab.root_on(
                "demo-w1",
                "PUT",
                "/config",
                &[("delete", "lock"), ("skiplock", "1")],
            );
        }
        lab.until_safe("pve1").await;
        lab.maintain("");
        lab.settle().await;
        lab.assert_no_vm_has_a_record();
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollout_finishes_its_node_and_then_waits_until_the_stopped_node_is_back() {
    let mut lab = Lab::on_hosts(3, 4, KINDS[0]).build().await.watched().await;
    lab.write("talos/version", "v1.14.4");
    lab.until(|lab| lab.node("demo-cp1").cordoned).await;
    lab.maintain("pve3");
    lab.until(|lab| !lab.vm("demo-cp3").running).await;
    assert_waits(&lab.wait(MINUTE * 20).await, "demo-cp3 goes first");
    assert_eq!(lab.reboots(), [1, 0, 0, 0]);
    lab.maintain("");
    lab.settle().await;
    assert_eq!(lab.reboots(), [1, 1, 2, 1]);
}

#[tokio::test(start_paused = true)]
async fn while_a_control_plane_is_down_only_workers_leave_the_host() {
    for hosts in [3, 4] {
        let mut lab = Lab::on_hosts(hosts, 5, KINDS[1])
            .build()
            .await
            .watched()
            .await;
        lab.inject(unreachable("demo-cp3"));
        lab.maintain("pve1");
        assert_waits(&lab.wait(MINUTE * 20).await, "demo-cp3 does not answer");
        let vms = lab.world().vms.into_iter();
        let left: Vec<_> = vms
            .filter(|(_, vm)| vm.running && vm.host == "pve1")
            .map(|it| it.0)
            .collect();
        assert_eq!(left, [vmid("demo-cp1")]);
        lab.inject(Fault::Clear);
        lab.until_safe("pve1").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_breaks_a_vm_gets_no_second_one() {
    let mut lab = Lab::on_hosts(2, 2, KINDS[1]);
    lab.change(CLUSTER, "host: pve2", "host: pve1");
    let mut lab = lab.build().await.watched().await;
    lab.maintain("pve1");
    lab.until(|lab| lab.vm("demo-cp1").host == "pve2").await;
    lab.inject(unreachable("demo-cp1"));
    assert_waits(
        &lab.wait(MINUTE * 20).await,
        "after its move, demo-cp1 does not answer",
    );
    assert_eq!(lab.vm("demo-w1").host, "pve1");
}

#[tokio::test(start_paused = true)]
async fn a_migration_that_keeps_failing_is_reported_and_holds_up_no_rollout() {
    for kind in [KINDS[0], KINDS[1]] {
        let mut lab = Lab::on_hosts(4, 4, kind).build().await.watched().await;
        lab.inject(Fault::FailTasks {
            kind: TaskKind::Migrate,
            count: 1000,
        });
        lab.maintain("pve4");
        lab.patch_all("machine: {sysctls: {vm.swappiness: '7'}}");
        lab.until(|lab| lab.order_of(Action::Update).len() >= 4)
            .await;
        assert!(
            lab.alarms()
                .iter()
                .any(|it| it.contains("cannot migrate VM 5001021")),
            "{}",
            lab.transcript()
        );
        lab.inject(Fault::Clear);
        lab.until_safe("pve4").await;
        assert_eq!(lab.reboots(), [0; 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_does_not_come_back_halts_until_it_is_resumed() {
    let mut lab = Lab::on_hosts(3, 3, KINDS[0]).build().await.watched().await;
    lab.maintain("pve2");
    lab.until_safe("pve2").await;
    lab.inject(unreachable("demo-cp2"));
    lab.maintain("pve3");
    assert_finds(
        &lab.until_halted().await,
        FindingKind::Halted,
        &["demo-cp2 does not answer"],
    );
    lab.inject(Fault::Clear);
    assert_waits(&lab.wait(MINUTE * 5).await, "halted at demo-cp2");
    lab.resume();
    lab.until_safe("pve3").await;
}

#[tokio::test(start_paused = true)]
async fn a_backup_from_a_past_maintenance_moves_and_stops_nothing() {
    let mut lab = Lab::on_hosts(3, 4, KINDS[0]).build().await;
    lab.maintain("pve1");
    assert!(is_at_rest(&lab.apply(interactive()).await));
    let backups = ["demo-cp1", "demo-w1"].map(|node| lab.sim.back_up(vmid(node)).unwrap());
    lab.maintain("");
    lab.converge().await;
    lab.root_on(
        "demo-w1",
        "POST",
        "/migrate",
        &[("target", "pve3"), ("online", "1")],
    );
    tokio::time::sleep(MINUTE * 2).await;
    for backup in backups {
        lab.sim.restore(backup).unwrap();
        tokio::time::sleep(MINUTE * 3).await;
    }
    let (hosts, reboots) = (lab.hosts_of_vms(), lab.reboots());
    lab.converge().await;
    assert_eq!((lab.hosts_of_vms(), lab.reboots()), (hosts, reboots));
    lab.assert_no_vm_has_a_record();
}

/// A lab whose kedge has just told HA to ignore demo-cp1, so as to shut that down.
async fn about_to_shut_down(start: &Frozen) -> Lab {
    let mut lab = start.thaw().watched().await;
    lab.maintain("pve1");
    while ha_state(&lab) != "ignored" {
        assert!(lab.vm("demo-cp1").running, "{}", lab.transcript());
        sleep(Duration::from_millis(100)).await;
    }
    lab
}

fn ha_state(lab: &Lab) -> String {
    lab.world().ha_resources[&vmid("demo-cp1")]["state"].clone()
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_fails_before_a_node_goes_down_keeps_that_node_up_and_under_ha() {
    let start = Lab::on_hosts(3, 3, KINDS[0]).build().await.freezer()();
    let mut outcomes = BTreeSet::new();
    for seconds in [0, 3, 9, 12, 20] {
        let lab = about_to_shut_down(&start).await;
        sleep(Duration::from_secs(seconds)).await;
        let was_up = lab.node("demo-cp1").healthy;
        lab.inject(unreachable("demo-cp3"));
        sleep(MINUTE * 2).await;
        assert_eq!(lab.vm("demo-cp1").running, was_up, "{}", lab.transcript());
        outcomes.insert((was_up, ha_state(&lab)));
    }
    let expected = [(false, "disabled".into()), (true, "started".into())];
    assert_eq!(outcomes, expected.into());
}

#[tokio::test(start_paused = true)]
async fn a_node_is_given_back_to_ha_if_kedge_dies_in_its_shutdown_and_the_host_is_unlisted() {
    let start = Lab::on_hosts(3, 3, KINDS[0]).build().await.freezer()();
    for seconds in [0, 12] {
        let mut lab = about_to_shut_down(&start).await;
        sleep(Duration::from_secs(seconds)).await;
        lab.lose_state();
        lab.maintain("");
        lab.converge().await;
        assert_eq!(ha_state(&lab), "started");
        lab.assert_no_vm_has_a_record();
    }
}

#[tokio::test(start_paused = true)]
async fn a_person_who_has_ha_ignore_a_stopped_node_holds_it() {
    let mut lab = Lab::on_hosts(3, 3, KINDS[0]).build().await.watched().await;
    lab.maintain("pve1");
    lab.until_safe("pve1").await;
    let path = format!("/cluster/ha/resources/vm:{}", vmid("demo-cp1"));
    lab.root("PUT", &path, &[("state", "ignored")]);
    lab.maintain("");
    let report = lab.wait(MINUTE * 20).await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["`ignored`", "--state started"],
    );
    assert!(!lab.vm("demo-cp1").running);
}

#[tokio::test(start_paused = true)]
async fn a_node_is_started_again_if_its_host_is_unlisted_in_its_shutdown() {
    let start = Lab::on_hosts(3, 3, KINDS[0]).build().await.freezer()();
    for seconds in [0, 9] {
        let mut lab = about_to_shut_down(&start).await;
        sleep(Duration::from_secs(seconds)).await;
        lab.maintain("");
        lab.push();
        let report = lab.wait(MINUTE * 5).await;
        assert!(report.in_sync, "{}", lab.transcript());
        assert_eq!(ha_state(&lab), "started");
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_may_go_down_in_the_second_in_which_it_is_called_safe() {
    let start = Lab::on_hosts(3, 3, KINDS[0]).build().await.freezer()();
    let lab = about_to_shut_down(&start).await;
    let is_safe =
        || super::maintenance_of(&lab.status(), "pve1").is_some_and(|it| it.safe_to_reboot);
    let became_safe = async {
        while !is_safe() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(MINUTE * 5, became_safe).await.unwrap();
    let host = "pve1".into();
    lab.inject(Fault::HostDown { host });
    lab.wait(MINUTE * 6).await;
    assert_eq!(lab.vm("demo-cp1").host, "pve1", "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn two_vms_with_one_place_to_go_do_not_take_turns_at_failing() {
    let mut lab = Lab::on_hosts(4, 4, KINDS[1]).build().await.watched().await;
    lab.inject(Fault::FailTasks {
        kind: TaskKind::Migrate,
        count: 100,
    });
    lab.policy("window: {start: '0 2 * * sat', duration: 4h}");
    lab.maintain("pve2, pve3");
    lab.wait(MINUTE * 30).await;
    let said = lab.transcript();
    assert_eq!(said.matches("cannot migrate VM").count(), 1, "{said}");
    assert!(!said.contains("done (migrate)"), "{said}");
}
