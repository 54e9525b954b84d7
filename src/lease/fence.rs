//! Stops a step once its process can no longer be sure that it holds the lease.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use kedge_base::Time;
use kedge_sys::clock::Clock;

/// An instant by both clocks, because the steady one stands still while a machine sleeps.
#[derive(Clone, Copy)]
pub struct Moment {
    clock: Clock,
    time: Time,
    pub instant: Instant,
}

impl Moment {
    pub fn now(clock: Clock) -> Self {
        Self {
            clock,
            time: clock.now(),
            instant: Instant::now(),
        }
    }

    /// By the clock that says more.
    pub fn elapsed(&self) -> Duration {
        let by_time = (self.clock.now() - self.time).to_std().unwrap_or_default();
        by_time.max(self.instant.elapsed())
    }
}

/// From when, and for how long, writing is allowed. It ends early when the sender is dropped.
pub type Allowance = watch::Sender<(Moment, Duration)>;

/// Belongs to one unbroken tenure. What was observed under it is of no use under the next.
#[derive(Clone)]
pub struct Fence(Option<watch::Receiver<(Moment, Duration)>>);

impl Fence {
    /// For a site without a Proxmox, which has no lease.
    pub fn open() -> Self {
        Self(None)
    }

    pub(super) fn of(allowance: &Allowance) -> Self {
        Self(Some(allowance.subscribe()))
    }

    pub fn holds(&self) -> bool {
        self.0.as_ref().is_none_or(|allowance| {
            let (since, length) = *allowance.borrow();
            allowance.has_changed().is_ok() && since.elapsed() < length
        })
    }

    /// Runs `work`, or abandons it as a kill would. The fence is asked each time before the work
    /// goes on, so a process that wakes up late sends nothing more.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let fenced = std::future::poll_fn(|task| {
            if !self.holds() {
                return Poll::Ready(None);
            }
            work.as_mut().poll(task).map(Some)
        });
        tokio::select! {
            biased;
            outcome = fenced => outcome,
            () = self.clone().lapses() => None,
        }
    }

    async fn lapses(self) {
        let Some(mut allowance) = self.0 else {
            return std::future::pending().await;
        };
        loop {
            let (since, length) = *allowance.borrow_and_update();
            tokio::select! {
                biased;
                changed = allowance.changed() => if changed.is_err() { return },
                () = sleep_until(since.instant + length) => return,
            }
        }
    }
}
