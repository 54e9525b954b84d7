//! Drift that comes back each time it is corrected.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Cause, Change};
use kedge_base::{Backoff, Time};

const ROUNDS_BEFORE_BACKOFF: u32 = 3;
const BACKOFF: Backoff = Backoff::doubling(Duration::from_secs(300), Duration::from_secs(3600));

#[derive(Debug, Clone)]
pub struct Flapping {
    pub fields: BTreeSet<String>,
    /// How often they have been corrected, and when last.
    pub rounds: u32,
    pub corrected: Time,
}

impl Flapping {
    /// Whether a change is one more round, of enough that they are no accident.
    pub fn recurs_in(&self, change: &Change) -> bool {
        self.rounds >= ROUNDS_BEFORE_BACKOFF
            && change.cause == Cause::Drift
            && change
                .fields
                .iter()
                .any(|field| self.fields.contains(&field.name))
    }

    pub fn next_try(&self) -> Time {
        self.corrected
            + BACKOFF.delay(
                self.rounds.saturating_sub(ROUNDS_BEFORE_BACKOFF),
                &self.fields,
            )
    }
}
