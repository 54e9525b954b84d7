//! etcd snapshots, and restoring from one.

use std::sync::Arc;

use kedge::journal::{SnapshotFolder, Snapshots, snapshots};
use kedge::model::{FindingKind, Happening, Orders};
use kedge::reconcile::Input;
use kedge::sim::GuestFault;

use super::Lab;
use super::lab::*;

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
    let taken = lab
        .events()
        .into_iter()
        .filter(|event| matches!(&event.what, Happening::Step { step, .. } if step == "snapshot etcd"));
    let taken: Vec<_> = taken.map(|event| event.time.format("%H:%M").to_string()).collect();
    assert_eq!(taken[1..], ["12:30", "14:30"]);

    let sealed = lab.journal.sealed_snapshot("demo").unwrap();
    let plain = snapshots::open(&sealed, &lab.keys).unwrap();
    assert!(sealed.starts_with(b"age-encryption.org/v1") && snapshots::open(&sealed, &Lab::empty().keys).is_err());
    assert!(snapshots::open(&sealed[..sealed.len() - 1], &lab.keys).is_err());
    assert!(snapshots::seal(&plain[1..], &lab.keys.recipients()).unwrap_err().message.contains("checksum"));
}

#[test]
fn only_the_newest_snapshots_are_kept() {
    let dir = tempfile::tempdir().unwrap();
    let (folder, start) = (SnapshotFolder::new(dir.path()), kedge::clock::Time::UNIX_EPOCH);
    folder.save("other", start, b"other", 2).unwrap();
    std::fs::write(dir.path().join("snapshots/other/mine.db"), "").unwrap();
    for (cluster, hour) in ["demo", "other"].into_iter().flat_map(|cluster| (1..=4).map(move |hour| (cluster, hour))) {
        folder.save(cluster, start + HOUR * hour, &[hour as u8], 2).unwrap();
    }
    let count = |cluster| std::fs::read_dir(dir.path().join("snapshots").join(cluster)).unwrap().count();
    assert_eq!((count("demo"), count("other")), (2, 3));
    assert_eq!(std::fs::read(folder.newest_file("demo").unwrap().1).unwrap(), [4]);
}

#[tokio::test(start_paused = true)]
async fn only_a_person_restores_a_cluster_that_lost_its_control_planes() {
    let frozen = with_snapshots().await.freezer()();
    for deleted in [3, 2, 0] {
        let mut lab = frozen.thaw();
        let data = |lab: &Lab| lab.world().guests.clusters["demo"].data_marker;
        let (before, plain) =
            (data(&lab), snapshots::open(&lab.journal.sealed_snapshot("demo").unwrap(), &lab.keys).unwrap());
        for node in &NODES[..deleted] {
            lab.delete_vm(node).await;
        }
        NODES[deleted..3].iter().for_each(|node| lab.inject(GuestFault::EtcdDataLost { node: node.to_string() }));
        let talos_writes = lab.sim.stats().talos.writes;
        lab.start();
        assert_finds(&lab.wait(HOUR).await, FindingKind::Halted, &["kedge restore demo"]);
        assert_eq!(lab.sim.stats().talos.writes, talos_writes);
        lab.kill();

        let input = Input { recovery: Some(Arc::new(plain)), ..lab.input(Orders { restore: true, ..attended() }) };
        assert!(lab.apply_input(input).await.in_sync, "{}", lab.transcript());
        let lab = lab.build().await;
        assert_eq!((data(&lab), lab.members().len(), NODES.map(|node| lab.node(node).ready)), (before, 3, [true; 5]));
    }
}
