//! How long to wait before trying again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

/// The most by which jitter shortens a delay.
const JITTER: f64 = 0.1;

/// Delays that grow from `first` by `factor`, up to `longest`.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    pub first: Duration,
    pub factor: f64,
    pub longest: Duration,
}

impl Backoff {
    pub const fn doubling(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            factor: 2.0,
            longest,
        }
    }

    /// The delay after this many earlier delays. `who` decides the jitter, so that two who fail
    /// together do not retry together, while the planner stays pure and a test can be run again.
    pub fn delay(&self, earlier: u32, who: impl Hash) -> Duration {
        let grown = self.first.as_secs_f64() * self.factor.powf(f64::from(earlier));
        let mut hasher = DefaultHasher::new();
        (who, earlier).hash(&mut hasher);
        let share = hasher.finish() as f64 / u64::MAX as f64;
        Duration::from_secs_f64(grown.min(self.longest.as_secs_f64()) * (1.0 - JITTER * share))
    }
}

#[cfg(test)]
mod tests {
    use super::{Backoff, Duration};

    const BACKOFF: Backoff = Backoff::doubling(Duration::from_secs(1), Duration::from_secs(300));

    #[test]
    fn delays_double_up_to_the_longest_and_jitter_only_shortens_them() {
        for (earlier, seconds) in [
            (0, 1.0),
            (1, 2.0),
            (8, 256.0),
            (9, 300.0),
            (u32::MAX, 300.0),
        ] {
            let delay = BACKOFF.delay(earlier, "a").as_secs_f64();
            assert!(
                (seconds * 0.9..=seconds).contains(&delay),
                "{earlier}: {delay}"
            );
        }
    }

    #[test]
    fn jitter_differs_between_two_and_not_between_runs() {
        assert_ne!(BACKOFF.delay(3, "a"), BACKOFF.delay(3, "b"));
        assert_eq!(BACKOFF.delay(3, "a"), BACKOFF.delay(3, "a"));
    }
}
