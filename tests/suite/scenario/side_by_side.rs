//! `policy.maxUnavailable`.

use std::time::Duration;

use kedge::demo::Shape;
use kedge_model::{Action, FindingKind};
use kedge_sim::guests::Service;
use kedge_sim::{GuestFault, Settings};

use super::Lab;
use super::crashes::survives_every_kill;
use super::halts::budget;
use super::lab::{CLUSTER, HOUR, MINUTE, assert_waits, id_in};

const NEW: &str = "v1.14.4";

async fn with_workers(nodes: u8, limit: &str) -> Lab {
    let mut lab = Lab::empty_with(Settings::default(), Shape { clusters: 1, nodes });
    lab.policy(&format!("maxUnavailable: {limit}"));
    lab.policy("healthTimeout: 3m");
    lab.build().await
}

fn cordoned(lab: &Lab) -> Vec<String> {
    let nodes = lab.world().guests.nodes.into_iter();
    nodes
        .filter(|(_, it)| it.cordoned)
        .map(|(name, _)| name)
        .collect()
}

/// Each set of nodes that was cordoned, until the daemon is in sync.
async fn waves(lab: &Lab) -> Vec<Vec<String>> {
    let mut waves = Vec::new();
    for _ in 0..3600 {
        tokio::time::sleep(Duration::from_secs(1)).await;
        waves.push(cordoned(lab));
        waves.dedup();
        if lab.status().in_sync {
            waves.retain(|it| !it.is_empty());
            return waves;
        }
    }
    panic!("no end\n{:#?}\n{}", lab.status(), lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn control_planes_and_the_first_worker_go_alone_and_the_rest_side_by_side() {
    let mut lab = with_workers(10, "45%").await.watched().await;
    lab.write("talos/version", NEW);
    let waves = waves(&lab).await;
    assert_eq!(
        waves[..4],
        [["demo-cp1"], ["demo-cp2"], ["demo-cp3"], ["demo-w1"]]
    );
    assert!(!waves[4].contains(&"demo-w1".into()));
    assert_eq!(
        (waves.iter().map(Vec::len).max(), lab.reboots()),
        (Some(3), vec![1; 10])
    );
    assert_eq!(lab.alerts(FindingKind::Degraded), [""; 0]);
}

/// A power cycle for each worker, and for no control plane.
fn add_cores(lab: &mut Lab) {
    let with_cores = |line: &str| match line.contains("role: worker") {
        true if line.contains("vm: {") => line.replace("vm: {", "vm: {cores: 3, "),
        true => line.replace("role: worker", "role: worker, vm: {cores: 3}"),
        false => line.to_owned(),
    };
    let file = String::from_iter(lab.files[CLUSTER].split_inclusive('\n').map(with_cores));
    lab.write(CLUSTER, &file);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_down_counts_towards_the_limit() {
    let mut lab = with_workers(9, "3").await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.reboots()[3] == 1).await;
    lab.inject(GuestFault::NodeHangs {
        node: "demo-w6".into(),
    });
    let mut widest = 0;
    while lab.reboots()[7] == 0
        && lab
            .within(MINUTE * 5, |lab| !cordoned(lab).is_empty())
            .await
    {
        widest = widest.max(cordoned(&lab).len());
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(lab.alerts(FindingKind::Halted), [""; 0]);
    }
    assert_eq!((widest, lab.reboots()[7]), (2, 1), "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_a_person_has_stopped_leaves_room_for_another() {
    let mut lab = with_workers(6, "2").await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.reboots()[3] == 1).await;
    lab.root_on("demo-w3", "POST", "/status/stop", &[]);
    let second = |lab: &Lab| lab.reboots()[4] == 1;
    assert!(lab.within(MINUTE * 8, second).await, "{}", lab.transcript());
    assert!(!lab.vm("demo-w3").running);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_breaks_workers_breaks_one() {
    let mut lab = with_workers(8, "3").await.watched().await;
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version: NEW.parse().unwrap(),
        node: Some("demo-w1".into()),
    });
    lab.write("talos/version", NEW);
    lab.until_halted().await;
    lab.lose_state();
    lab.start();
    lab.wait(MINUTE * 20).await;
    assert_eq!(lab.reboots(), [1, 1, 1, 1, 0, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_overdue_holds_the_rest_before_it_halts() {
    let mut lab = with_workers(10, "2").await.watched().await;
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version: NEW.parse().unwrap(),
        node: Some("demo-w2".into()),
    });
    lab.write("talos/version", NEW);
    lab.until_halted().await;
    assert_eq!(lab.reboots()[8..], [0, 0], "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_dies_after_its_turn_holds_the_rest_until_it_is_back() {
    let mut lab = with_workers(11, "3").await.watched().await;
    add_cores(&mut lab);
    lab.until(|lab| lab.transcript().contains("demo-w1: done (roll)"))
        .await;
    lab.inject(GuestFault::NodeHangs {
        node: "demo-w1".into(),
    });
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "demo-w1 does not answer");
    assert_eq!(lab.reboots()[6..], [0; 5], "{}", lab.transcript());
    assert_eq!(cordoned(&lab), [""; 0]);
    assert_eq!(
        report.clusters[0].rollout.as_ref().unwrap().seconds_left,
        None
    );

    lab.inject(GuestFault::ClearGuests);
    lab.root_on("demo-w1", "POST", "/status/stop", &[]);
    lab.settle().await;
    assert_eq!(lab.reboots()[4..], [1; 7]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_leaves_git_in_mid_drain_holds_nothing_up_while_it_awaits_approval() {
    for limit in ["1", "3"] {
        let mut lab = with_workers(7, limit).await.watched().await;
        budget(&lab, 0);
        add_cores(&mut lab);
        lab.until(|lab| cordoned(lab) == ["demo-w1"]).await;
        lab.remove_node("demo-w1");
        lab.wait(MINUTE).await;
        budget(&lab, 1);
        let report = lab.wait(HOUR).await;
        assert_eq!(lab.reboots()[3..], [0, 1, 1, 1], "{}", lab.transcript());
        assert_eq!((cordoned(&lab), report.changes.len()), (vec![], 1));
        assert!(!lab.transcript().contains("demo-w1: done (roll)"));
        lab.approve(&id_in(&report));
        lab.settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_halt_starts_no_further_worker() {
    let mut lab = with_workers(8, "2").await.watched().await;
    lab.inject(GuestFault::UpgradeReverts {
        node: "demo-w2".into(),
    });
    lab.write("talos/version", NEW);
    lab.until_halted().await;
    let claimed = lab.order_of(Action::Roll);
    lab.wait(HOUR).await;
    assert!(
        !claimed.contains(&"node demo-w5".into()) && lab.reboots()[7] == 0,
        "{}",
        lab.transcript()
    );
    lab.inject(GuestFault::ClearGuests);
    lab.resume();
    lab.settle().await;
}

#[tokio::test(start_paused = true)]
async fn of_two_blocked_drains_the_later_gives_way() {
    let mut lab = with_workers(7, "3").await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.reboots()[3] == 1).await;
    budget(&lab, 0);
    let report = lab.wait(MINUTE * 8).await;
    assert_eq!(cordoned(&lab), ["demo-w2"], "{}", lab.transcript());
    assert_waits(&report, "keep-web");
    assert_eq!(
        report.clusters[0].rollout.as_ref().unwrap().seconds_left,
        None
    );
    let told = lab.transcript();
    let told = told
        .lines()
        .filter(|line| line.contains("demo-w2: roll waits") && line.contains("keep-web"));
    assert_eq!(told.count(), 1, "{}", lab.transcript());
    budget(&lab, 1);
    lab.settle().await;
    assert_eq!(
        (lab.reboots(), lab.alerts(FindingKind::Halted)),
        (vec![1; 7], vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn it_survives_every_kill() {
    let mut lab = Lab::empty_with(
        Settings::default(),
        Shape {
            clusters: 1,
            nodes: 2,
        },
    );
    lab.policy("maxUnavailable: 2");
    (2..=3).for_each(|index| lab.add_node(kedge_model::Role::Worker, index));
    let mut lab = lab.build().await;
    add_cores(&mut lab);
    survives_every_kill(lab).await;
}
