//! etcd snapshots, and restoring from one.

use std::sync::Arc;

use kedge::reconcile::Input;
use kedge_base::Time;
use kedge_io::journal::SnapshotFolder;
use kedge_io::journal::snapshots::{self, Snapshot};
use kedge_model::{EventKind, FindingKind, RunOptions};
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault};

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, NODES, assert_finds, destructive, interactive};

async fn with_snapshots() -> Lab {
    let mut lab = Lab::built().await;
    lab.policy("snapshots: {schedule: '30 */2 * * *'}");
    lab.start();
    lab.wait(HOUR * 3).await;
    lab.kill();
    lab
}

#[tokio::test(start_paused = true)]
async fn snapshots_follow_their_schedule_and_are_encrypted_and_verified() {
    let lab = with_snapshots().await;
    let taken = lab.events().into_iter().filter(
        |event| matches!(&event.what, EventKind::Step { step, .. } if step == "snapshot etcd"),
    );
    let taken: Vec<_> = taken
        .map(|event| event.time.format("%H:%M").to_string())
        .collect();
    assert_eq!(taken[1..], ["12:30", "14:30"]);

    let sealed = lab.sealed_snapshot().unwrap();
    let plain = snapshots::open(&sealed, &lab.keys).unwrap();
    assert!(
        sealed.starts_with(b"age-encryption.org/v1")
            && snapshots::open(&sealed, &Lab::empty().keys).is_err()
    );
    assert!(snapshots::open(&sealed[..sealed.len() - 1], &lab.keys).is_err());
    assert!(
        snapshots::seal(&plain[1..], &lab.keys.recipients())
            .unwrap_err()
            .message
            .contains("checksum")
    );
}

#[test]
fn a_snapshot_displaces_only_expired_ones_of_its_own_cluster_and_kind() {
    let dir = tempfile::tempdir().unwrap();
    let folder = SnapshotFolder::new(dir.path());
    let save = |hour: u32, bundle: Option<&str>, before: Option<&str>| {
        let snapshot = Snapshot {
            taken: Time::UNIX_EPOCH + HOUR * hour,
            bundle: bundle.map(String::from),
            before: before.map(String::from),
        };
        folder.save("demo", &snapshot, b"data", 2).unwrap();
    };
    let hours = || {
        Vec::from_iter(
            folder
                .list("demo")
                .iter()
                .rev()
                .map(|it| (it.taken - Time::UNIX_EPOCH).num_hours()),
        )
    };
    save(0, None, None);
    std::fs::write(dir.path().join("snapshots/demo/mine.db"), "").unwrap();
    save(1, Some("old"), None);
    // From a clock that was fast.
    save(9000, Some("new"), None);
    (2..=5).for_each(|hour| save(hour, Some("new"), None));
    assert_eq!(hours(), [0, 1, 4, 5, 9000]);

    (10..=13).for_each(|hour| save(hour, Some("new"), Some(&format!("node{hour}"))));
    (20..=29).for_each(|hour| save(hour, Some("new"), Some("retried")));
    assert_eq!(hours(), [0, 1, 4, 5, 10, 11, 12, 13, 20, 29, 9000]);

    save(400, Some("new"), Some("later"));
    assert_eq!(hours(), [0, 1, 4, 5, 29, 400, 9000]);
    assert!(dir.path().join("snapshots/demo/mine.db").exists());
}

fn scheduled(lab: &Lab) -> Vec<Snapshot> {
    lab.snapshots()
        .list("demo")
        .into_iter()
        .filter(|snapshot| snapshot.before.is_none())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn neither_retries_nor_rollouts_cost_an_older_snapshot() {
    let mut lab = Lab::built().await;
    lab.policy("snapshots: {schedule: '0 13,14 25 12 *', keep: 3}");
    lab.start();
    lab.wait(HOUR * 3).await;
    let before = scheduled(&lab);
    lab.inject(Fault::RevokePrivilege {
        privilege: "VM.Config.Options".into(),
    });
    lab.write("talos/version", "v1.14.4");
    lab.wait(HOUR * 3).await;
    assert_eq!(
        (
            before.len(),
            lab.snapshots().list("demo").len(),
            lab.reboots()
        ),
        (3, 5, vec![0; 5])
    );
    lab.inject(Fault::Clear);
    for version in ["v1.14.4", "v1.14.5"] {
        lab.write("talos/version", version);
        lab.settle().await;
    }
    assert_eq!(
        (scheduled(&lab), lab.snapshots().list("demo").len()),
        (before, 3 + 1 + 6)
    );
}

#[tokio::test(start_paused = true)]
async fn the_schedule_needs_only_talos() {
    let frozen = with_snapshots().await.freezer()();
    let troubles: [&dyn Fn(&mut Lab); 6] = [
        &|lab| lab.inject(Fault::ApiUnreachable { host: None }),
        &|lab| {
            lab.inject(Fault::RevokePrivilege {
                privilege: "VM.Audit".into(),
            })
        },
        &|lab| lab.change(CLUSTER, "storage: ceph", "storage: local-lvm"),
        &|lab| lab.change("kedge.yaml", "site: home", "site: away"),
        &|lab| lab.pause(),
        &|lab| {
            lab.inject(Fault::ApiUnreachable { host: None });
            lab.inject(GuestFault::NodeUnreachable {
                node: "demo-cp1".into(),
            });
        },
    ];
    for trouble in troubles {
        let mut lab = frozen.thaw();
        let before = scheduled(&lab).len();
        lab.start();
        trouble(&mut lab);
        lab.start();
        lab.wait(HOUR * 4).await;
        assert_eq!(
            (scheduled(&lab).len(), lab.alerts(FindingKind::Overdue)),
            (before + 2, vec![]),
            "{}",
            lab.transcript()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_schedule_outlasts_a_clock_that_was_fast() {
    let mut lab = with_snapshots().await;
    lab.skew_clock(86_400 * 30);
    lab.start();
    lab.wait(MINUTE).await;
    lab.skew_clock(0);
    let before = scheduled(&lab).len();
    lab.wait(HOUR * 4).await;
    assert_eq!(scheduled(&lab).len(), before + 2);
}

#[tokio::test(start_paused = true)]
async fn an_overdue_one_is_alerted_on_once() {
    let frozen = with_snapshots().await.freezer()();
    for proxmox_unreachable in [false, true] {
        let mut lab = frozen.thaw();
        lab.inject(GuestFault::UnhealthyOnVersion {
            service: Service::Etcd,
            version: "v1.14.3".parse().unwrap(),
            node: None,
        });
        if proxmox_unreachable {
            lab.inject(Fault::ApiUnreachable { host: None });
        }
        lab.start();
        assert_finds(
            &lab.wait(HOUR * 5).await,
            FindingKind::Overdue,
            &["demo", "overdue", "the last is of 2026-12-25 14:30Z"],
        );
        lab.inject(Fault::Clear);
        lab.settle().await;
        assert_eq!(lab.alerts(FindingKind::Overdue).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_trace_enough_to_stop_a_second_bootstrap() {
    let mut lost = with_snapshots().await;
    for node in NODES {
        lost.delete_vm(node).await;
    }
    let frozen = lost.freezer()();
    for names_its_bundle in [true, false] {
        let mut lab = frozen.thaw();
        let (sealed, taken) = (lab.sealed_snapshot().unwrap(), lab.clock.now());
        let bundle = lab
            .snapshots()
            .list("demo")
            .remove(0)
            .bundle
            .filter(|_| names_its_bundle);
        lab.lose_state();
        lab.snapshots()
            .save(
                "demo",
                &Snapshot {
                    taken,
                    bundle,
                    before: None,
                },
                &sealed,
                1,
            )
            .unwrap();
        let input = lab.input(destructive());
        assert_finds(
            &lab.apply_unforeseen(input).await,
            FindingKind::Halted,
            &["kedge restore demo"],
        );
        assert_eq!(lab.world().guests.clusters["demo"].bootstraps, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_person_restores_a_cluster_that_lost_its_control_planes() {
    let frozen = with_snapshots().await.freezer()();
    for deleted in [3, 2, 0] {
        let mut lab = frozen.thaw();
        let data = |lab: &Lab| lab.world().guests.clusters["demo"].data_marker;
        let (before, plain) = (
            data(&lab),
            snapshots::open(&lab.sealed_snapshot().unwrap(), &lab.keys).unwrap(),
        );
        for node in &NODES[..deleted] {
            lab.delete_vm(node).await;
        }
        NODES[deleted..3].iter().for_each(|node| {
            lab.inject(GuestFault::EtcdDataLost {
                node: node.to_string(),
            })
        });
        let talos_writes = lab.sim.stats().talos.writes;
        lab.start();
        assert_finds(
            &lab.wait(HOUR).await,
            FindingKind::Halted,
            &["kedge restore demo"],
        );
        assert_eq!(lab.sim.stats().talos.writes, talos_writes);
        lab.kill();

        let input = Input {
            recovery: Some(Arc::new(plain)),
            ..lab.input(RunOptions {
                restore: true,
                ..interactive()
            })
        };
        assert!(lab.apply_input(input).await.in_sync, "{}", lab.transcript());
        let lab = lab.build().await;
        assert_eq!(
            (
                data(&lab),
                lab.members().len(),
                NODES.map(|node| lab.node(node).ready)
            ),
            (before, 3, [true; 5])
        );
    }
}
