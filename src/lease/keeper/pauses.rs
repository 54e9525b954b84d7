//! Carries pauses between a daemon and a lease, in both directions.

use super::Keeper;
use crate::lease::Wish;
use crate::lease::record::Record;
use kedge_model::{Pause, Pauses, RecordedPauses};

impl Keeper {
    /// Puts into `next` what the daemon and `record` hold between them. Gives the daemon's own.
    pub(super) fn merge_pauses(&self, record: &Record, next: &mut Record) -> Pauses {
        let Some(mut shared) = self.shared.pauses() else {
            return Pauses::default();
        };
        let name = &self.key.1;
        let seen = shared.seen.get(name).cloned().unwrap_or_default();
        let is_outdated = record.pauses != seen && record.pauses.revision <= seen.revision;
        let mut merged = shared.own.clone();
        if is_outdated {
            // A copy that was restored or made anew ends no pause. It may also be a stale read, so
            // its own pauses count only once the write shows that it is not.
            merged.merge(&Pauses::default(), &record.pauses.pauses);
        } else {
            merged.merge(&seen.pauses, &record.pauses.pauses);
            shared.own = merged.clone();
            shared.seen.insert(name.clone(), record.pauses.clone());
        }
        if is_outdated || merged != record.pauses.pauses {
            next.pauses = RecordedPauses {
                revision: seen.revision.max(record.pauses.revision) + 1,
                pauses: merged,
            };
        }
        shared.own.clone()
    }

    /// A halt on bare metal stays behind in the last leader's journal, so a pause takes its place.
    pub(super) fn pause_inherited_halts(&self, record: &Record, next: &mut Record, wish: &Wish) {
        if self.is_own(record.leader.as_ref()) {
            return;
        }
        for cluster in record.halted.difference(&wish.halted) {
            let pause = Pause {
                since: self.shared.context.clock.now(),
                reason: Some("its rollout was halted under the last leader".into()),
            };
            next.pauses.pauses.set(Some(cluster), Some(pause));
            next.pauses.revision += 1;
        }
    }

    /// A person may have paused or resumed while the write was on its way, and that stands.
    pub(super) fn note_written(&self, written: &Record, own_before: &Pauses) {
        if let Some(mut shared) = self.shared.pauses() {
            shared.own.merge(own_before, &written.pauses.pauses);
            (shared.seen).insert(self.key.1.clone(), written.pauses.clone());
        }
    }
}
