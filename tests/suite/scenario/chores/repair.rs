use kedge_model::{Action, FindingKind};
use kedge_sim::{Fault, GuestFault};

use super::after_every_kill;
use crate::scenario::Lab;
use crate::scenario::lab::{CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, vmid};
use crate::scenario::maintenance::KINDS;
use crate::scenario::pods::bare_pod;

const REBUILDS: &str = "repair: {after: 2m, attempts: 1, rebuild: true}";

async fn watched_with(policy: &str) -> Lab {
    let mut lab = Lab::built().await;
    lab.policy(policy);
    lab.watched().await
}

fn hang(lab: &Lab, node: &str) {
    lab.inject(GuestFault::NodeHangs { node: node.into() });
}

fn corrupt(lab: &Lab, node: &str) {
    lab.inject(GuestFault::DiskCorrupt { node: node.into() });
}

#[tokio::test(start_paused = true)]
async fn it_is_off_by_default() {
    let lab = Lab::built().await.watched().await;
    let writes = lab.writes();
    hang(&lab, "demo-w1");
    assert_finds(
        &lab.wait(HOUR * 2).await,
        FindingKind::Degraded,
        &["demo-w1"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_stays_sick_is_power_cycled_whatever_the_window() {
    let mut lab = Lab::built().await;
    lab.policy("repair: true");
    lab.policy("approve: disruptive");
    lab.policy("window: {start: '0 2 * * 6', duration: 1h}");
    let lab = lab.watched().await;
    let notes = lab.vm("demo-w1").config["description"].clone();
    lab.inject(GuestFault::KubeletHangs {
        node: "demo-w1".into(),
    });
    assert_waits(&lab.wait(MINUTE * 9).await, "demo-w1 is not Ready");
    assert!(lab.wait(MINUTE * 9).await.in_sync, "{}", lab.transcript());
    assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);
    lab.wait(HOUR * 2).await;
    assert_eq!(lab.vm("demo-w1").config["description"], notes);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_would_wake_while_ha_gets_round_to_its_stop_stays_out_of_service() {
    let lab = watched_with("repair: {after: 20s}").await;
    hang(&lab, "demo-w1");
    lab.until(|lab| lab.vm("demo-w1").qmp_status == "paused")
        .await;
    lab.inject(Fault::Clear);
    lab.until(|lab| lab.reboots()[3] == 1 && lab.status().in_sync)
        .await;
    assert_eq!(lab.alerts(FindingKind::Notice), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn its_attempts_end_also_if_the_state_is_lost_and_halt_nothing() {
    let mut lab = watched_with("repair: {attempts: 2}").await;
    corrupt(&lab, "demo-w1");
    lab.until(|lab| lab.reboots()[3] == 1).await;
    lab.lose_state();
    lab.start();
    let report = lab.wait(HOUR * 6).await;
    assert_finds(
        &report,
        FindingKind::Failed,
        &["`policy.repair.rebuild` is off", "kedge replace demo-w1"],
    );
    assert_eq!(lab.reboots(), [0, 0, 0, 2, 0]);
    assert_eq!(lab.alerts(FindingKind::Halted), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn it_is_rebuilt_once() {
    let lab = watched_with(REBUILDS).await;
    let old = lab.uuid("demo-w1");
    lab.witness().consent_to_replace(vmid("demo-w1"));
    corrupt(&lab, "demo-w1");
    lab.wait(MINUTE * 2).await;
    lab.finish_orders().await;
    let fresh = lab.uuid("demo-w1");
    assert_ne!(fresh, old);
    corrupt(&lab, "demo-w1");
    assert_finds(
        &lab.wait(HOUR * 6).await,
        FindingKind::Failed,
        &["has been rebuilt too"],
    );
    assert_eq!(lab.uuid("demo-w1"), fresh);
}

#[tokio::test(start_paused = true)]
async fn no_rebuild_loses_a_data_disk_or_a_pod_without_a_controller() {
    let mut lab = Lab::empty();
    lab.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, disks: {scsi1: {size: 4}}",
    );
    lab.policy(REBUILDS);
    let built = lab.build().await.freezer()();
    for (node, why) in [
        ("demo-w1", "its data disk scsi1"),
        ("demo-w2", "default/only-copy"),
    ] {
        let lab = built.thaw().watched().await;
        lab.person(|guests, now| guests.person_puts("demo", bare_pod("only-copy", "demo-w2"), now));
        let old = lab.uuid(node);
        corrupt(&lab, node);
        assert_finds(&lab.wait(HOUR * 3).await, FindingKind::Failed, &[why]);
        assert_eq!(lab.uuid(node), old);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_repaired_while_the_cause_may_be_elsewhere_or_a_person_is_at_work() {
    let mut lab = Lab::built().await;
    lab.policy(REBUILDS);
    let built = lab.build().await.freezer()();
    let troubles: [fn(&Lab); 5] = [
        |lab| hang(lab, "demo-w2"),
        |lab| hang(lab, "demo-cp1"),
        |lab| lab.root_on("demo-w1", "PUT", "/config", &[("tags", "kedge-hold")]),
        |lab| lab.person(|guests, now| guests.person_cordons("demo-w1", true, now)),
        |lab| {
            lab.inject(Fault::HostDown {
                host: lab.vm("demo-w1").host,
            })
        },
    ];
    for trouble in troubles {
        let lab = built.thaw().watched().await;
        hang(&lab, "demo-w1");
        trouble(&lab);
        lab.wait(HOUR * 2).await;
        assert_eq!(
            lab.order_of(Action::Repair),
            [""; 0],
            "{}",
            lab.transcript()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_power_cycle_survives_every_kill() {
    for kind in KINDS {
        let mut lab = Lab::on_hosts(3, 4, kind);
        lab.policy("repair: {after: 2m, attempts: 1}");
        after_every_kill(
            lab.build().await,
            |lab| hang(lab, "demo-w1"),
            |lab, _| {
                assert_eq!(lab.reboots(), [0, 0, 0, 1], "{}", lab.transcript());
            },
        )
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_survives_every_kill() {
    for kind in [KINDS[0], KINDS[3]] {
        let mut lab = Lab::on_hosts(3, 4, kind);
        lab.policy(REBUILDS);
        lab.policy("healthTimeout: 3m");
        let lab = lab.build().await;
        let old = lab.uuid("demo-w1");
        lab.witness().consent_to_replace(vmid("demo-w1"));
        after_every_kill(
            lab,
            |lab| corrupt(lab, "demo-w1"),
            |lab, _| {
                assert_ne!(lab.uuid("demo-w1"), old, "{}", lab.transcript());
            },
        )
        .await;
    }
}
