//! Times how long the leader's or the writer's place in a lease has gone without a renewal.

use std::time::Duration;

use tokio::time::Instant;

use super::Tenure;

#[derive(Default)]
pub struct Slot {
    last: Option<(Tenure, Instant)>,
    /// Its holder has been seen to renew, or to take the place.
    has_moved: bool,
}

impl Slot {
    pub fn see(&mut self, tenure: Option<&Tenure>) {
        if tenure != self.holder() {
            self.has_moved = self.last.is_some();
            self.last = tenure.map(|tenure| (tenure.clone(), Instant::now()));
        }
    }

    pub fn holder(&self) -> Option<&Tenure> {
        self.last.as_ref().map(|(tenure, _)| tenure)
    }

    pub fn has_moved(&self) -> bool {
        self.has_moved
    }

    /// Its holder, unless that has been silent for its own duration and `margin`.
    pub fn live_holder(&self, margin: Duration) -> Option<&Tenure> {
        let (tenure, since) = self.last.as_ref()?;
        (since.elapsed() < tenure.duration() + margin).then_some(tenure)
    }
}
