//! Brakes for one cluster, and an approval that passes the window.

use kedge::demo::Shape;
use kedge_model::{Blocker, FindingKind};
use kedge_sim::{GuestFault, Settings};

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, assert_waits, id_in};

/// Two clusters of one node, each with a memory size of its own to change.
pub async fn two_clusters() -> Lab {
    let shape = Shape {
        clusters: 2,
        nodes: 1,
    };
    let mut lab = Lab::empty_with(Settings::default(), shape);
    for path in [CLUSTER, SECOND] {
        if !lab.files[path].contains("allowDowntime") {
            lab.change(path, "policy:\n", "policy:\n  allowDowntime: true\n");
        }
    }
    lab.build().await
}

pub const SECOND: &str = "clusters/demo2.yaml";

fn states(lab: &Lab) -> Vec<String> {
    let clusters = lab.status().clusters.into_iter();
    clusters.map(|cluster| cluster.state).collect()
}

#[tokio::test(start_paused = true)]
async fn a_cluster_s_pause_holds_that_cluster_alone_until_it_is_resumed_by_name() {
    let mut lab = two_clusters().await.watched().await;
    let order = |lab: &Lab, pause: bool, cluster: Option<&str>| {
        let mut state = lab.daemon().process.state();
        if pause {
            state.pause(cluster, Some("moving the «rack»"))
        } else {
            state.resume(cluster)
        }
    };
    let typo = order(&lab, true, Some("demo3")).unwrap_err();
    assert!(typo.to_string().contains("demo3"), "{typo}");
    order(&lab, true, Some("demo2")).unwrap();
    lab.change(CLUSTER, "memory: 4096", "memory: 5120");
    lab.change(SECOND, "memory: 4096", "memory: 6144");
    assert_waits(&lab.wait(MINUTE * 10).await, "`kedge resume demo2`");
    assert_eq!(lab.reboots(), [1, 0]);

    // The lease remembers it, and no other resume ends it.
    lab.lose_state();
    lab.start();
    lab.wait(MINUTE).await;
    lab.pause();
    lab.resume();
    lab.resume();
    order(&lab, false, Some("demo")).unwrap();
    lab.wait(MINUTE * 10).await;
    let status = lab.full_status();
    assert_eq!((status.paused, lab.reboots()), (false, vec![1, 0]));
    assert!(
        status.notes()[0].contains("(moving the «rack»)"),
        "{status:?}"
    );

    order(&lab, false, Some("demo2")).unwrap();
    lab.settle().await;
    assert_eq!(lab.reboots(), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn resuming_one_cluster_lifts_no_other_s_halt() {
    let mut lab = two_clusters().await.watched().await;
    for (path, node, version) in [
        (SECOND, "demo2-cp1", "v1.14.5"),
        (CLUSTER, "demo-cp1", "v1.14.4"),
    ] {
        lab.inject(GuestFault::UpgradeReverts { node: node.into() });
        lab.change(path, "{file: talos/version}", version);
        lab.wait(MINUTE * 10).await;
    }
    assert_eq!(states(&lab), ["halted", "halted"]);
    lab.inject(kedge_sim::Fault::Clear);
    lab.witness().declare(|declared| declared.halted_at = None);
    lab.daemon().process.state().resume(Some("demo")).unwrap();
    lab.wait(MINUTE * 15).await;
    assert_eq!(states(&lab), ["in sync", "halted"], "{}", lab.transcript());
    assert_eq!(lab.alerts(FindingKind::Halted).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_approval_with_now_passes_the_window_for_that_change_alone() {
    let mut lab = Lab::built().await;
    lab.policy("window: {start: '0 2 * * 1', duration: 1h}");
    let mut lab = lab.watched().await;
    lab.write("talos/version", "v1.14.4");
    let id = id_in(&lab.wait(MINUTE).await);
    lab.approve(&id);
    assert_waits(&lab.wait(HOUR).await, "the window opens");

    lab.witness().declare(|declared| declared.window = None);
    lab.daemon().process.state().approve(&id, true).unwrap();
    lab.until(|lab| lab.status().in_sync).await;
    assert_eq!(lab.reboots(), [1; 5]);

    // The same change a second time is another occurrence.
    lab.write("talos/version", "v1.14.3");
    let report = lab.wait(HOUR).await;
    let waits = report.changes[0].waits.as_ref().unwrap();
    assert_eq!((waits.on, lab.reboots()), (Blocker::Window, vec![1; 5]));
}
