//! The time of day, taken from a value so that tests can start it anywhere and pause it.

use chrono::{DateTime, Utc};
use tokio::time::Instant;

pub type Time = DateTime<Utc>;

#[derive(Debug, Clone, Copy)]
pub enum Clock {
    System,
    /// Advances with tokio's timer, which a test may pause.
    Anchored {
        time: Time,
        at: Instant,
    },
}

impl Clock {
    pub fn starting_at(time: Time) -> Self {
        Self::Anchored { time, at: Instant::now() }
    }

    pub fn now(&self) -> Time {
        match self {
            Self::System => Utc::now(),
            Self::Anchored { time, at } => *time + at.elapsed(),
        }
    }
}
