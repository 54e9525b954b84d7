//! The time of day, taken from a value so that tests can start it anywhere and pause it.

use std::sync::atomic::{AtomicI64, Ordering};

use chrono::{TimeDelta, Utc};
use kedge_base::Time;
use tokio::time::Instant;

#[derive(Debug, Clone, Copy)]
pub enum Clock {
    System,
    /// Advances with tokio's timer, which a test may pause.
    Anchored {
        time: Time,
        at: Instant,
    },
    /// The same, and wrong by a number of seconds that a test may change at any moment.
    Skewed {
        time: Time,
        at: Instant,
        seconds: &'static AtomicI64,
    },
}

impl Clock {
    pub fn starting_at(time: Time) -> Self {
        Self::Anchored {
            time,
            at: Instant::now(),
        }
    }

    pub fn now(&self) -> Time {
        match self {
            Self::System => Utc::now(),
            Self::Anchored { time, at } => *time + at.elapsed(),
            Self::Skewed { time, at, seconds } => {
                *time + at.elapsed() + TimeDelta::seconds(seconds.load(Ordering::Relaxed))
            }
        }
    }
}
