use kedge::orders::Request;
use kedge_model::{Action, Chore, FindingKind};
use kedge_sim::GuestFault;

use super::{after_every_kill, request};
use crate::scenario::Lab;
use crate::scenario::lab::{HOUR, MINUTE, NODES, assert_finds, assert_waits};
use crate::scenario::maintenance::KINDS;
use crate::scenario::metal;

const SATURDAY: &str = "window: {start: '0 2 * * 6', duration: 1h}";

fn whole_cluster() -> Request {
    Request {
        cluster: Some("demo".into()),
        ..request(Chore::Reboot, &[])
    }
}

#[tokio::test(start_paused = true)]
async fn a_cluster_s_nodes_reboot_once_each_however_often_that_is_asked() {
    let lab = Lab::built().await.watched().await;
    lab.ask(&whole_cluster()).unwrap();
    lab.wait(MINUTE / 6).await;
    lab.ask(&whole_cluster()).unwrap();
    lab.finish_orders().await;
    lab.wait(HOUR).await;
    assert_eq!(lab.reboots(), [1; 5]);
    assert_eq!(
        lab.order_of(Action::Reboot),
        NODES.map(|it| format!("node {it}"))
    );
    assert_eq!(lab.alerts(FindingKind::Degraded), [""; 0]);
    lab.assert_all_in_service();
}

#[tokio::test(start_paused = true)]
async fn bare_metal_reboots_too() {
    let lab = metal::mixed().build().await.watched().await;
    lab.ask(&whole_cluster()).unwrap();
    lab.finish_orders().await;
    assert!(lab.reboots().iter().all(|count| *count == 1));
}

#[tokio::test(start_paused = true)]
async fn a_reboot_survives_every_kill() {
    for kind in KINDS {
        let lab = Lab::on_hosts(3, 4, kind).build().await;
        let both = request(Chore::Reboot, &["demo-cp2", "demo-w1"]);
        after_every_kill(
            lab,
            |lab| lab.ask(&both).unwrap(),
            |lab, keeps_state| {
                // An order that has not begun is lost with the state.
                let reboots = lab.reboots();
                let is_right =
                    reboots == [0, 1, 0, 1] || !keeps_state && reboots.iter().all(|it| *it <= 1);
                assert!(is_right, "{reboots:?}\n{}", lab.transcript());
            },
        )
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn orders_outlast_a_reboot_of_the_bastion() {
    let mut lab = Lab::built().await.watched().await;
    lab.ask(&whole_cluster()).unwrap();
    lab.wait(MINUTE / 6).await;
    // The first daemon lives on in its own world, so its lease looks like another machine's.
    let mut rebooted = lab.freezer()().thaw();
    rebooted.start();
    rebooted.wait(MINUTE).await;
    assert!(rebooted.full_status().standby);
    rebooted.finish_orders().await;
    assert_eq!(rebooted.reboots(), [1; 5]);
}

#[tokio::test(start_paused = true)]
async fn it_waits_for_the_window_and_can_be_taken_back() {
    let mut lab = Lab::built().await;
    lab.policy(SATURDAY);
    let lab = lab.watched().await;
    lab.order(Chore::Reboot, "demo-w1");
    lab.order(Chore::Reboot, "demo-w2");
    assert_waits(&lab.wait(HOUR).await, "the window opens");
    assert!(lab.full_status().notes()[0].starts_with("Asked to reboot demo-w1, demo-w2."));
    lab.cancel(Chore::Reboot, "demo-w1");
    lab.wait(HOUR * 24).await;
    assert_eq!(lab.reboots(), [0, 0, 0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_urgent_reboot_brings_in_nothing_that_still_waits() {
    let mut lab = Lab::built().await;
    lab.policy(SATURDAY);
    lab.policy("approve: disruptive");
    let mut lab = lab.watched().await;
    lab.write("talos/version", "v1.14.4");
    lab.witness().declare(|declared| declared.window = None);
    let is_urgent = true;
    lab.ask(&Request {
        is_urgent,
        ..request(Chore::Reboot, &["demo-cp3"])
    })
    .unwrap();
    assert_waits(&lab.wait(HOUR).await, "kedge approve");
    assert_eq!(lab.reboots(), [0, 0, 1, 0, 0]);
    assert_eq!(lab.node("demo-cp3").version.to_string(), "v1.14.3");
    lab.assert_all_in_service();
}

#[tokio::test(start_paused = true)]
async fn a_rollout_s_reboot_does_for_an_order() {
    let mut lab = Lab::built().await.watched().await;
    lab.write("talos/version", "v1.14.4");
    lab.ask(&whole_cluster()).unwrap();
    lab.finish_orders().await;
    assert_eq!(lab.reboots(), [1; 5]);
}

#[tokio::test(start_paused = true)]
async fn no_healthy_node_reboots_while_another_is_down() {
    let lab = Lab::built().await.watched().await;
    lab.inject(GuestFault::NodeHangs {
        node: "demo-cp1".into(),
    });
    lab.wait(MINUTE * 2).await;
    lab.order(Chore::Reboot, "demo-cp2");
    assert_waits(&lab.wait(HOUR).await, "demo-cp1 does not answer");
    assert_eq!(lab.reboots(), [0; 5]);
    lab.order(Chore::Reboot, "demo-cp1");
    lab.finish_orders().await;
    assert_eq!(lab.reboots(), [1, 1, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn two_hung_workers_are_power_cycled_in_turn() {
    for kind in KINDS {
        let lab = Lab::on_hosts(3, 5, kind).build().await.watched().await;
        for node in ["demo-w1", "demo-w2"] {
            lab.inject(GuestFault::NodeHangs { node: node.into() });
        }
        lab.wait(MINUTE * 2).await;
        lab.ask(&request(Chore::Reboot, &["demo-w1", "demo-w2"]))
            .unwrap();
        lab.finish_orders().await;
        assert_eq!(lab.reboots(), [0, 0, 0, 1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_does_not_recover_halts_the_rest() {
    let lab = Lab::built().await.watched().await;
    lab.ask(&request(Chore::Reboot, &["demo-w1", "demo-w2"]))
        .unwrap();
    lab.until(|lab| lab.reboots()[3] == 1).await;
    lab.inject(GuestFault::DiskCorrupt {
        node: "demo-w1".into(),
    });
    assert_finds(&lab.until_halted().await, FindingKind::Halted, &["demo-w1"]);
    lab.wait(HOUR).await;
    assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);

    let old = lab.uuid("demo-w1");
    lab.order(Chore::Replace, "demo-w1");
    lab.until(|lab| lab.uuid("demo-w1") != old).await;
    lab.wait(MINUTE / 6).await;
    lab.witness().declare(|declared| declared.halted_at = None);
    lab.finish_orders().await;
    assert_eq!(lab.reboots()[4], 1);
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_name_orders_nothing() {
    let lab = Lab::built().await.watched().await;
    let said = |names: &[&str]| {
        lab.ask(&request(Chore::Reboot, names))
            .unwrap_err()
            .to_string()
    };
    assert!(said(&["demo-w1", "demo-w22"]).contains("did you mean `demo-w2`"));
    assert!(said(&["demo"]).contains("--cluster demo"));
    assert!(lab.wait(HOUR).await.in_sync);
    assert_eq!(lab.reboots(), [0; 5]);
}
