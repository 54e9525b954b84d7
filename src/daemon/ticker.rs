//! Workers wake at the same instants, so that one reading of a Proxmox's lists serves them all.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::reconcile::ReadCache;

pub struct Ticker {
    first: Instant,
    /// By its instant and the serial of the input.
    latest: Mutex<((Instant, u64), Arc<ReadCache>)>,
}

impl Ticker {
    pub fn start() -> Self {
        let first = Instant::now();
        Self {
            first,
            latest: Mutex::new(((first, 0), Arc::default())),
        }
    }

    /// Later than now, by at most `interval`.
    pub fn next(&self, interval: Duration) -> Instant {
        let now = Instant::now();
        let past = (now - self.first)
            .as_nanos()
            .checked_rem(interval.as_nanos())
            .unwrap_or_default();
        now + (interval - Duration::from_nanos_u128(past))
    }

    pub fn read_cache(&self, at: Instant, serial: u64) -> Arc<ReadCache> {
        let mut latest = self.latest.lock().expect("no holder panics");
        if latest.0 != (at, serial) {
            *latest = ((at, serial), Arc::default());
        }
        latest.1.clone()
    }
}
