use std::collections::BTreeSet;

use kedge_base::Time;
use kedge_io::snapshots::{Snapshot, SnapshotFolder, expired};
use kedge_model::Retention;
use rand::{RngExt, SeedableRng};

use crate::scenario::Lab;
use crate::scenario::lab::HOUR;

fn at(hour: u32, bundle: Option<&str>, before: Option<&str>) -> Snapshot {
    Snapshot {
        taken: Time::UNIX_EPOCH + HOUR * hour,
        bundle: bundle.map(String::from),
        before: before.map(String::from),
    }
}

fn hour_of(snapshot: &Snapshot) -> i64 {
    (snapshot.taken - Time::UNIX_EPOCH).num_hours()
}

fn retention_of(snapshots: &str) -> Retention {
    let mut lab = Lab::empty();
    lab.policy(&format!("snapshots: {snapshots}"));
    lab.load().unwrap().clusters["demo"]
        .policy
        .snapshots
        .retention
}

/// The hours of those that are left, after one at each of these hours.
fn left_after(hours: impl IntoIterator<Item = u32>, retention: &Retention) -> Vec<i64> {
    let mut all = BTreeSet::new();
    for new in hours.into_iter().map(|hour| at(hour, Some("a"), None)) {
        for old in expired(&all, &new, retention) {
            all.remove(&old);
        }
        all.insert(new);
    }
    all.iter().map(hour_of).collect()
}

#[test]
fn a_snapshot_displaces_only_expired_ones_of_its_own_cluster_and_kind() {
    let dir = tempfile::tempdir().unwrap();
    let folder = SnapshotFolder::new(dir.path());
    let retention = Retention {
        keep: 2,
        ..Retention::default()
    };
    let save = |hour, bundle, before: Option<&str>| {
        let file = folder.begin("demo").unwrap();
        (folder.keep("demo", &at(hour, bundle, before), file, &retention)).unwrap();
    };
    let hours = || Vec::from_iter(folder.list("demo").iter().rev().map(hour_of));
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

#[tokio::test]
async fn the_last_of_each_hour_day_and_week_is_kept() {
    let retention = retention_of("{keep: 1, retain: {hourly: 3, daily: 2, weekly: 3}}");
    // The epoch was a Thursday, so weeks end with the hours 95, 263 and 431.
    assert_eq!(
        left_after(0..=500, &retention),
        [263, 431, 479, 498, 499, 500]
    );
}

#[tokio::test]
async fn by_default_two_weeks_of_days_and_eight_weeks_are_kept() {
    let left = left_after((0..200).map(|day| day * 24), &retention_of("{}"));
    let days = Vec::from_iter(left.iter().map(|hour| hour / 24));
    assert_eq!(days[..5], [150, 157, 164, 171, 178]);
    assert_eq!(days[5..], Vec::from_iter(185..200));
}

#[test]
fn no_retention_keeps_less_than_its_keep() {
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    for _ in 0..200 {
        let mut few = || random.random_range(0..4);
        let retention = Retention {
            keep: few() + 1,
            hourly: few(),
            daily: few(),
            weekly: few(),
            monthly: few(),
        };
        let hours = BTreeSet::from_iter((0..30).map(|_| random.random_range(0..3000)));
        let left = left_after(hours.iter().copied(), &retention);
        let mut newest = hours.iter().rev().take(retention.keep);
        assert!(
            newest.all(|hour| left.contains(&i64::from(*hour))),
            "{retention:?}"
        );
    }
}
