//! Counts how often each drift has been corrected, so that drift which keeps coming back is one
//! alert and not a stream of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Change, ChangeKey, EventKind, FindingKind, Flapping, Object};

/// Once a correction has held for this long, the count starts again. It is above an hour, so that
/// an hourly job is found out.
const FLAP_RESET: Duration = Duration::from_secs(90 * 60);

#[derive(Default)]
pub struct FlapTracker {
    pub all: BTreeMap<ChangeKey, Flapping>,
    /// The alert of each that has had one.
    reported: BTreeMap<ChangeKey, String>,
}

impl FlapTracker {
    pub fn corrected(&mut self, key: &ChangeKey, fields: &BTreeSet<String>, now: Time) {
        let is_same = |flapping: &Flapping| !flapping.fields.is_disjoint(fields);
        // Other drift on the object must not make known flapping forgotten.
        if self.reported.contains_key(key) && !self.all.get(key).is_some_and(is_same) {
            return;
        }
        let rounds = self
            .all
            .remove(key)
            .filter(is_same)
            .map_or(0, |flapping| flapping.rounds)
            + 1;
        self.all.insert(
            key.clone(),
            Flapping {
                fields: fields.clone(),
                rounds,
                corrected: now,
            },
        );
    }

    pub fn has(&self, change: &Change) -> bool {
        self.all
            .get(&change.key())
            .is_some_and(|flapping| flapping.recurs_in(change))
    }

    pub fn is_reported(&self, key: &ChangeKey) -> bool {
        self.reported.contains_key(key)
    }

    /// The alert for flapping, the first time that it is asked for.
    pub fn announce(&mut self, change: &Change, author: Option<String>) -> Option<EventKind> {
        if self.is_reported(&change.key()) {
            return None;
        }
        let flapping = self.all.get(&change.key())?;
        let who = author.unwrap_or("something".into());
        let fields = Vec::from_iter(flapping.fields.iter().cloned());
        let problem = Problem::new(format!(
            "fighting: {who} keeps undoing the correction of {}",
            fields.join(", ")
        ))
        .hint(
            "stop whatever does that, or make Git agree with it; kedge now tries ever less often",
        );
        self.reported.insert(change.key(), problem.message.clone());
        Some(EventKind::Alert {
            kind: FindingKind::Flapping,
            problem,
        })
    }

    pub fn expire(
        &mut self,
        now: Time,
        is_open: impl Fn(&ChangeKey) -> bool,
    ) -> Vec<(Object, EventKind)> {
        self.all
            .retain(|key, flapping| is_open(key) || now < flapping.corrected + FLAP_RESET);
        let ended = self
            .reported
            .extract_if(.., |key, _| !self.all.contains_key(key));
        ended
            .map(|((object, _), what)| (object, EventKind::Resolved { what }))
            .collect()
    }
}
