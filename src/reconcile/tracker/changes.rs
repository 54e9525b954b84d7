//! Turns the differences between two plans into events: drift, a planned change, a wait, and each
//! one's end.

use std::collections::BTreeSet;

use kedge_model::{
    Action, Blocker, Cause, Change, ChangeKey, ChangeProgress, EventKind, Field, Object, Plan,
    Waiting,
};

use super::ChangeTracker;
use super::alerts::ALERT_DELAY;
use super::retries::Retries;

/// What has been reported of a change, and done about it.
#[derive(Default)]
pub struct OpenChange {
    target: Option<String>,
    pub reported_fields: BTreeSet<String>,
    pub reported_wait: Option<Blocker>,
    pub reported_step: Option<String>,
    pub has_stepped: bool,
    /// It is one more round of drift that keeps coming back, which has had its alert.
    is_flapping: bool,
    pub retries: Retries,
}

impl ChangeTracker {
    /// Whether this change has drift that is yet to be reported.
    pub fn has_unreported_drift(&self, change: &Change) -> bool {
        if change.cause != Cause::Drift {
            return false;
        }
        if self.flapping.has(change) {
            return !self.flapping.is_reported(&change.key());
        }
        let open = self.open.get(&change.key());
        change
            .fields
            .iter()
            .any(|field| open.is_none_or(|open| !open.reported_fields.contains(&field.name)))
    }

    pub(super) fn note_change(
        &mut self,
        change: &Change,
        target: Option<&String>,
        author: impl Fn(&Change, &str) -> Option<String>,
    ) {
        let now = self.monotonic_now();
        let action = change.action;
        let is_new = !self.open.contains_key(&change.key());
        let open = self.open.entry(change.key()).or_insert_with(|| OpenChange {
            retries: self.kept_backoffs.remove(&change.key()).unwrap_or_default(),
            ..OpenChange::default()
        });
        let progress = self
            .progress
            .entry(change.key())
            .or_insert_with(|| ChangeProgress::new(now, change.cause));
        let is_retargeted = !is_new && open.target.as_ref() != target;
        if is_retargeted {
            let ChangeProgress {
                since,
                under_way,
                stepped,
                ..
            } = *progress;
            *progress = ChangeProgress {
                under_way,
                stepped,
                ..ChangeProgress::new(since, Cause::Commit)
            };
        }
        open.target = target.cloned();
        progress.waiting = change
            .wait()
            .map(|wait| Waiting::after(progress.waiting, wait, now));
        // Time in which kedge may not evict does not count against the drain.
        if change
            .blocker()
            .is_some_and(|blocker| blocker != Blocker::Progress)
        {
            progress.draining_since = None;
        }

        let mut events = Vec::new();
        open.is_flapping = self.flapping.has(change);
        if open.is_flapping {
            open.reported_fields
                .extend(change.fields.iter().map(|field| field.name.clone()));
            events.extend(
                self.flapping.announce(
                    change,
                    change
                        .fields
                        .iter()
                        .find_map(|field| author(change, &field.name)),
                ),
            );
        } else if progress.cause != Cause::Commit {
            for Field { name, old, new } in change.fields.iter().cloned() {
                if open.reported_fields.insert(name.clone()) {
                    let by = author(change, &name);
                    events.push(EventKind::Drift {
                        field: name,
                        wanted: new,
                        found: old,
                        cause: progress.cause,
                        by,
                    });
                }
            }
        } else if is_new || is_retargeted {
            events.push(EventKind::Planned {
                action,
                impact: change.impact(),
                fields: change.fields.clone(),
            });
        }
        if let (Some(wait), Some(Waiting { on, since, .. })) = (change.wait(), progress.waiting) {
            let has_unreported_drift = match on {
                Blocker::Progress | Blocker::Queued | Blocker::Dependency => false,
                Blocker::Cluster => wait.on_cluster().is_some_and(|wait| wait.is_lasting()),
                // A check that fails for a moment is no news.
                Blocker::Health => now >= since + ALERT_DELAY,
                _ => true,
            };
            if has_unreported_drift
                && !open.is_flapping
                && open.reported_wait.replace(on) != Some(on)
            {
                events.push(EventKind::Waiting {
                    action,
                    on,
                    reason: wait.to_string(),
                });
            }
        }
        for what in events {
            self.emit(&change.object, what);
        }
    }

    /// Ends the changes that a plan no longer lists, unless their objects could not be read.
    pub(super) fn close_unlisted(&mut self, plan: &Plan) {
        let listed: BTreeSet<_> = plan.changes.iter().map(Change::key).collect();
        let is_over = |key: &ChangeKey, _: &mut OpenChange| {
            let is_read = if plan.proxmox_unreachable {
                key.1 == Action::Snapshot
            } else {
                !plan.unread.contains(&key.0)
            };
            !listed.contains(key) && !self.progress[key].under_way && is_read
        };
        for (key, open) in self.open.extract_if(.., is_over).collect::<Vec<_>>() {
            let action = key.1;
            let cause = self.progress.remove(&key).map(|progress| progress.cause);
            let is_roll = matches!(key, (Object::Node(_), Action::Roll));
            let was_withdrawn =
                (open.retries.failures > 0 || is_roll) && !plan.targets.contains_key(&key.0);
            let what = if !open.has_stepped || was_withdrawn {
                EventKind::Resolved {
                    what: format!("no need to {action} any more"),
                }
            } else if cause == Some(Cause::Commit) {
                EventKind::Applied { action }
            } else {
                EventKind::Corrected { action }
            };
            if cause == Some(Cause::Drift) && matches!(what, EventKind::Corrected { .. }) {
                self.flapping
                    .corrected(&key, &open.reported_fields, self.now());
            }
            if !open.is_flapping {
                self.emit(&key.0, what);
            }
            if open.retries.failures > 0 {
                self.kept_backoffs.insert(key, open.retries.backoff_only());
            }
        }
        let now = self.monotonic_now();
        self.kept_backoffs
            .retain(|_, retries| retries.is_backing_off(now));
        for (object, what) in self
            .flapping
            .expire(self.now(), |key| self.open.contains_key(key))
        {
            self.emit(&object, what);
        }
        for (key, progress) in &mut self.progress {
            if !listed.contains(key) {
                progress.waiting = None;
            }
        }
    }
}
