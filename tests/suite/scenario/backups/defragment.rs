use kedge_model::{Action, EventKind, FindingKind};
use kedge_sim::GuestFault;

use crate::scenario::Lab;
use crate::scenario::crashes::survives_every_kill;
use crate::scenario::lab::{HOUR, MINUTE, assert_finds, assert_waits};

const SATURDAY: &str = "window: {start: '0 2 * * 6', duration: 1h}";

fn grow(lab: &Lab, file_mib: u64, in_use_mib: u64) {
    lab.inject(GuestFault::EtcdGrows {
        file_mib,
        in_use_mib,
    });
}

fn steps(lab: &Lab) -> Vec<String> {
    let step = |event: kedge_model::Event| match event.what {
        EventKind::Step { action, step } => (action == Action::Defragment).then_some(step),
        _ => None,
    };
    lab.events().into_iter().filter_map(step).collect()
}

#[tokio::test(start_paused = true)]
async fn a_half_empty_database_is_defragmented_in_the_window_after_a_snapshot_the_leader_last() {
    let mut lab = Lab::built().await;
    lab.policy(SATURDAY);
    let lab = lab.watched().await;
    let members = lab.world().guests.clusters.remove("demo").unwrap().members;
    let leader = members.into_iter().find(|it| it.leader).unwrap().name;
    let leader = format!("127.1.1.1{}", &leader["demo-cp".len()..]);
    grow(&lab, 900, 300);
    assert!(lab.wait(HOUR * 13).await.in_sync && steps(&lab).is_empty());
    assert!(lab.wait(HOUR + MINUTE * 30).await.in_sync);
    let steps = steps(&lab);
    assert!(steps.len() == 3 && steps[2].contains(&leader), "{steps:?}");
    assert_eq!(lab.snapshots().list("demo")[0].reason(), "before a change");
    assert_eq!(lab.reboots(), [0; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_small_or_well_used_database_is_left_alone() {
    let lab = Lab::built().await.watched().await;
    for (file, in_use) in [(90, 10), (900, 500)] {
        grow(&lab, file, in_use);
        assert_eq!(lab.wait(MINUTE * 10).await.findings, []);
    }
    grow(&lab, 1700, 1600);
    let report = lab.wait(MINUTE * 10).await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["80% of its quota of 2048 MiB"],
    );
    assert_eq!(steps(&lab), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn no_member_pauses_while_a_node_is_sick() {
    let lab = Lab::built().await.watched().await;
    lab.inject(GuestFault::NodeHangs {
        node: "demo-cp3".into(),
    });
    grow(&lab, 900, 300);
    assert_waits(&lab.wait(HOUR).await, "demo-cp3 does not answer");
    assert_eq!(steps(&lab), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_full_one_is_mended_at_once_and_its_alarm_cleared() {
    let mut lab = Lab::built().await;
    lab.policy(SATURDAY);
    let lab = lab.watched().await;
    let snapshots = lab.snapshots().list("demo").len();
    grow(&lab, 2048, 1200);
    let report = lab.wait(MINUTE * 20).await;
    assert!(report.in_sync && report.findings.is_empty(), "{report:#?}");
    assert!(steps(&lab).len() == 4 && steps(&lab)[3].contains("alarm"));
    assert!(lab.snapshots().list("demo").len() > snapshots);
}

#[tokio::test(start_paused = true)]
async fn where_no_room_can_be_made_the_alarm_stays_and_snapshots_go_on() {
    let mut lab = Lab::built().await;
    lab.policy("snapshots: {schedule: '30 * * * *'}");
    let lab = lab.watched().await;
    let snapshots = lab.snapshots().list("demo").len();
    grow(&lab, 2048, 2040);
    let report = lab.wait(HOUR * 2).await;
    assert_finds(
        &report,
        FindingKind::Degraded,
        &["NOSPACE", "quota-backend-bytes"],
    );
    assert_eq!(
        (steps(&lab).len(), lab.snapshots().list("demo").len()),
        (0, snapshots + 2)
    );
}

#[tokio::test(start_paused = true)]
async fn mending_a_full_one_survives_every_kill() {
    let lab = Lab::built().await;
    grow(&lab, 2048, 500);
    survives_every_kill(lab).await;
}
