//! Which snapshots have expired. It goes by their own times alone, so no wrong clock deletes one.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::Snapshot;
use kedge_model::Retention;

/// No number of rollouts pushes out a snapshot that is younger.
const KEPT_BEFORE_CHANGES: TimeDelta = TimeDelta::days(14);

/// A good snapshot displaces only earlier ones of its own cluster and kind, and so never itself.
pub fn expired<'a>(
    all: impl IntoIterator<Item = &'a Snapshot>,
    new: &'a Snapshot,
    retention: &Retention,
) -> Vec<Snapshot> {
    let is_alike =
        |old: &&Snapshot| old.bundle == new.bundle && old.before.is_some() == new.before.is_some();
    let earlier = all
        .into_iter()
        .filter(is_alike)
        .filter(|old| old.taken < new.taken);
    let mut newest_first: Vec<_> = earlier.chain([new]).collect();
    newest_first.sort_by(|a, b| b.cmp(a));
    let beyond = newest_first.iter().copied().skip(retention.keep.max(1));
    if new.before.is_none() {
        let kept = last_of_periods(&newest_first, retention);
        return beyond.filter(|old| !kept.contains(old)).cloned().collect();
    }
    // Of the tries of one change, the first and the last are kept.
    if let [_, last, before_last, ..] = newest_first[..]
        && new.reason() == "before a change"
        && last.before == new.before
        && before_last.before == new.before
    {
        return vec![last.clone()];
    }
    beyond
        .filter(|old| new.taken - old.taken > KEPT_BEFORE_CHANGES)
        .cloned()
        .collect()
}

fn last_of_periods<'a>(
    newest_first: &[&'a Snapshot],
    retention: &Retention,
) -> BTreeSet<&'a Snapshot> {
    let periods = [
        ("%F %H", retention.hourly),
        ("%F", retention.daily),
        ("%G %V", retention.weekly),
        ("%Y %m", retention.monthly),
    ];
    let mut kept = BTreeSet::new();
    for (format, count) in periods {
        let period = |snapshot: &Snapshot| snapshot.taken.format(format).to_string();
        let by_period = newest_first.chunk_by(|a, b| period(a) == period(b));
        kept.extend(by_period.take(count).map(|snapshots| snapshots[0]));
    }
    kept
}
