//! What kedge adds to a rollout: its requests, its pulls, and its word on the time left.

use std::time::Duration;

use kedge::report::text;
use kedge_model::{FindingKind, RolloutProgress};
use kedge_sim::{Fault, GuestFault, Lengths, Settings};

use super::Lab;
use super::lab::{MINUTE, assert_finds};

const NEW: &str = "v1.14.4";

async fn built(nodes: u8, lengths: Lengths) -> Lab {
    let settings = Settings {
        lengths,
        ..Settings::default()
    };
    Lab::with_nodes(settings, nodes).build().await
}

fn boots_in(seconds: u64) -> Lengths {
    Lengths {
        boot: Some(Duration::from_secs(seconds)),
        ..Lengths::default()
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_s_turn_reads_each_other_node_a_few_times_however_many_steps_it_takes() {
    let mut requests = Vec::new();
    for nodes in [5, 15] {
        let mut lab = built(nodes, boots_in(30)).await.watched().await;
        lab.write("talos/version", NEW);
        let mut counts = Vec::new();
        for node in ["demo-cp2", "demo-cp3"] {
            lab.until(|lab| lab.node(node).cordoned).await;
            let stats = lab.sim.stats();
            counts.push(stats.proxmox.reads + stats.talos.reads + stats.kubernetes.reads);
        }
        requests.push(counts[1] - counts[0]);
    }
    // A few whole passes of three reads each, where the turn takes some twenty-five.
    assert!(requests[1] - requests[0] <= 10 * 20, "{requests:?}");
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_fails_unseen_by_kubernetes_still_stops_the_reboot() {
    let mut lab = built(5, Lengths::default()).await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.node("demo-cp2").cordoned).await;
    lab.inject(GuestFault::NodeHangs {
        node: "demo-w2".into(),
    });
    lab.wait(MINUTE * 2).await;
    assert_eq!(lab.reboots(), [1, 0, 0, 0, 0], "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn only_the_first_node_waits_for_its_image() {
    let mut took = Vec::new();
    for seconds in [1, 41] {
        let lengths = Lengths {
            pull: Some(Duration::from_secs(seconds)),
            ..boots_in(40)
        };
        let mut lab = built(5, lengths).await;
        lab.write("talos/version", NEW);
        let began = lab.clock.now();
        lab.converge().await;
        took.push((lab.clock.now() - began).num_seconds());
    }
    assert!((25..60).contains(&(took[1] - took[0])), "{took:?}");
}

fn progress(lab: &Lab) -> Option<RolloutProgress> {
    lab.status().clusters.pop()?.rollout
}

#[tokio::test(start_paused = true)]
async fn the_time_left_is_near_the_truth_outlasts_a_restart_and_is_not_told_in_a_pause() {
    for (nodes, limit) in [(5, 1), (8, 2)] {
        let mut lab = built(nodes, boots_in(100)).await;
        lab.policy(&format!("maxUnavailable: {limit}"));
        let mut lab = lab.watched().await;
        lab.write("talos/version", NEW);
        lab.until(|lab| lab.node("demo-cp1").cordoned).await;
        assert_eq!(
            progress(&lab).unwrap().to_string(),
            format!("0 of {nodes} nodes done")
        );

        lab.until(|lab| lab.node("demo-cp3").cordoned).await;
        lab.pause();
        lab.until(|lab| progress(lab).is_some()).await;
        assert_eq!(progress(&lab).unwrap().seconds_left, None);
        lab.resume();
        lab.start();
        lab.until(|lab| progress(lab).is_some_and(|it| it.seconds_left.is_some()))
            .await;
        let shown = text::clusters(&lab.status());
        assert!(
            shown.contains(&format!("Rollout: 2 of {nodes} nodes done, about ")),
            "{shown}"
        );
        let (told, at) = (
            progress(&lab).unwrap().seconds_left.unwrap(),
            lab.clock.now(),
        );
        lab.until(|lab| lab.status().in_sync).await;
        let took = (lab.clock.now() - at).num_seconds().unsigned_abs();
        assert!(
            told.abs_diff(took) < took / 5,
            "{told} s were told, and it took {took}"
        );
        assert_eq!(progress(&lab), None);
    }
}

#[tokio::test(start_paused = true)]
async fn the_total_counts_a_node_that_cannot_be_read() {
    for (at_work, done) in [("demo-cp2", 1), ("demo-w2", 4)] {
        let mut lab = built(5, boots_in(100)).await.watched().await;
        lab.write("talos/version", NEW);
        lab.until(|lab| lab.node(at_work).cordoned).await;
        lab.pause();
        lab.inject(Fault::HostHangs {
            host: lab.vm("demo-w2").host,
            status: 596,
            seconds: None,
        });
        let report = lab.wait(MINUTE * 10).await;
        assert_finds(&report, FindingKind::Unreadable, &[]);
        let shown = progress(&lab).unwrap();
        assert_eq!((shown.done, shown.total), (done, 5), "{report:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_was_seen_only_in_part_gives_no_estimate() {
    let mut lab = built(5, boots_in(100)).await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.reboots()[0] == 1).await;
    lab.lose_state();
    lab.start();
    lab.until(|lab| lab.node("demo-cp2").cordoned).await;
    assert_eq!(progress(&lab).unwrap().to_string(), "1 of 5 nodes done");
}

#[tokio::test(start_paused = true)]
async fn a_pause_in_a_slow_boot_raises_no_alert() {
    let mut lab = built(5, boots_in(200)).await.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| !lab.node("demo-cp1").healthy).await;
    lab.pause();
    lab.wait(MINUTE * 10).await;
    assert_eq!(lab.alerts(FindingKind::Degraded), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_rebooting_worker_does_not_slow_the_steps_of_the_others() {
    let mut lab = built(12, boots_in(90)).await;
    lab.policy("maxUnavailable: 8");
    let mut lab = lab.watched().await;
    lab.write("talos/version", NEW);
    lab.until(|lab| lab.node("demo-w1").cordoned).await;
    let began = lab.clock.now();
    lab.until(|lab| lab.node("demo-w2").cordoned).await;
    let first = lab.clock.now() - began;
    lab.until(|lab| lab.status().in_sync).await;
    let others = lab.clock.now() - began - first;
    assert!(
        others < first * 5 / 4,
        "one took {first}, and eight {others}"
    );
}
