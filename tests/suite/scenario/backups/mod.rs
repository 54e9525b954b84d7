//! etcd's snapshots on this machine.

mod defragment;
mod restore;
mod retention;
mod s3;

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use kedge::backups::Backups;
use kedge_io::snapshots::{Snapshot, Verified};
use kedge_model::{EventKind, FindingKind, RunOptions};
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault};
use kedge_sops::Keys;

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, assert_finds};

/// With one snapshot, and no daemon.
async fn backed_up() -> Lab {
    let mut lab = Lab::built().await.watched().await;
    lab.kill();
    lab
}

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
    assert!(sealed.starts_with(b"age-encryption.org/v1"));
    assert!(opens(&sealed, &lab.keys).await && !opens(&sealed, &Lab::empty().keys).await);
    for length in [0, 10, sealed.len() / 2, sealed.len() - 1] {
        assert!(!opens(&sealed[..length], &lab.keys).await, "{length}");
    }
    let plain = plain(&sealed, &lab.keys);
    assert!(opens(&plain, &lab.keys).await && !opens(&plain[1..], &lab.keys).await);
}

async fn opens(stored: &[u8], keys: &Arc<Keys>) -> bool {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(stored).unwrap();
    Verified::open(file, keys.clone(), &drop).await.is_ok()
}

/// As etcd made it.
fn plain(sealed: &[u8], keys: &Keys) -> Vec<u8> {
    let mut plain = Vec::new();
    let mut unpacked = flate2::read::GzDecoder::new(keys.decrypt_stream(sealed).unwrap());
    unpacked.read_to_end(&mut plain).unwrap();
    plain
}

fn flip_a_bit(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let middle = bytes.len() * 2 / 3;
    bytes[middle] ^= 1;
    bytes
}

impl Lab {
    async fn with_backups<R>(&mut self, act: impl AsyncFnOnce(Backups<'_>) -> R) -> R {
        let (input, context) = (
            self.input(RunOptions::default()),
            self.context(&self.journal),
        );
        act(Backups::of(&context, &input.desired.clusters["demo"])).await
    }

    fn newest_snapshot_file(&self) -> std::path::PathBuf {
        let newest = self.snapshots().list("demo").remove(0);
        self.snapshots().path("demo", &newest).unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn one_is_taken_each_night_unless_that_is_turned_off() {
    let frozen = Lab::built().await.freezer()();
    for (policy, count) in [
        ("{}", 1 + 3),
        ("{schedule: off}", 0),
        ("{schedule: false}", 0),
    ] {
        let mut lab = frozen.thaw();
        let before = scheduled(&lab).len();
        lab.policy(&format!("snapshots: {policy}"));
        lab.interval = HOUR;
        lab.start();
        lab.wait(HOUR * 72).await;
        assert_eq!(scheduled(&lab).len() - before, count, "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_one_is_found_set_aside_and_made_up_for() {
    let mut lab = Lab::built().await;
    lab.policy("snapshots: {schedule: '0 3 1 * *'}");
    lab.interval = HOUR;
    let mut lab = lab.watched().await;
    let damaged = lab.newest_snapshot_file();
    std::fs::write(&damaged, flip_a_bit(&lab.sealed_snapshot().unwrap())).unwrap();
    lab.witness().lose_state();
    lab.start();
    lab.wait(HOUR * 26).await;
    assert!(lab.alerts(FindingKind::Failed)[0].contains("fails its check"));
    assert!(!damaged.exists() && damaged.with_added_extension("damaged").exists());
    assert!(opens(&lab.sealed_snapshot().unwrap(), &lab.keys).await);
    assert_eq!(lab.full_status().snapshots[0].errors, []);
}

#[tokio::test(start_paused = true)]
async fn what_a_killed_kedge_was_writing_never_counts_and_is_cleared_away() {
    let mut lab = with_snapshots().await;
    let (before, whole) = (lab.snapshots().list("demo"), lab.sealed_snapshot().unwrap());
    let begin = || {
        let mut partial = lab.snapshots().begin("demo").unwrap();
        partial.write_all(&whole[..whole.len() / 2]).unwrap();
        partial
    };
    let under_way = begin();
    let (_, abandoned) = begin().keep().unwrap();
    assert_eq!(lab.snapshots().list("demo"), before);
    lab.start();
    lab.wait(HOUR * 2).await;
    assert_eq!(lab.snapshots().list("demo")[1..], before);
    assert!(!abandoned.exists() && File::open(under_way.path()).is_ok());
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
        &|lab| lab.change(CLUSTER, "demo-cp1:", "demo-cp9:"),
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
