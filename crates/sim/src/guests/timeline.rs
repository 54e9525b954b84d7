//! Time and randomness for the guests.
//!
//! Nothing is scheduled by hand. Each pass over the guests asks whether a wait has elapsed for as
//! long as its cause holds, and a wait that nobody asks about any more is forgotten.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::TimeDelta;

use crate::Lengths;
use kedge_base::Time;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    Kernel,
    FirstConfig,
    Mount,
    Certificate,
    EtcdStart,
    EtcdPromotion,
    KubeletStop,
    KubeletStart,
    StaticPodStop(u8),
    /// The kubelet asks Talos for its static pods every 20 seconds, and only then stops one that
    /// has changed.
    StaticPodPoll(u8),
    StaticPodStart(u8),
    Manifests,
    Vip,
    Step,
    Pull,
    Install,
    NodeStatus,
    NodeLost,
    MirrorPod(u8),
    Controller,
    PodStart,
    PodStop,
    Deadline,
    DrainDeadline,
    BootDeadline,
    JoinDeadline,
    SlowPull,
}

/// A wait is up to this many ticks longer than its own length, by jitter and rounding.
const SLACK: i64 = 2;

impl Wait {
    /// At a slowdown of 50 a tick is half a second, which is near to life.
    fn ticks(self) -> i64 {
        match self {
            Self::Controller | Self::Certificate | Self::Vip | Self::KubeletStop => 1,
            Self::Mount
            | Self::Step
            | Self::Manifests
            | Self::StaticPodStop(_)
            | Self::MirrorPod(_) => 2,
            Self::EtcdStart
            | Self::EtcdPromotion
            | Self::KubeletStart
            | Self::StaticPodStart(_) => 3,
            Self::FirstConfig | Self::NodeStatus | Self::PodStart | Self::Pull => 4,
            Self::Install | Self::PodStop => 8,
            Self::Kernel => 10,
            Self::StaticPodPoll(_) => 42,
            Self::NodeLost => 80,
            Self::Deadline
            | Self::DrainDeadline
            | Self::BootDeadline
            | Self::JoinDeadline
            | Self::SlowPull => 0,
        }
    }
}

#[derive(Clone)]
pub struct Timeline {
    now: Time,
    now_ms: i64,
    tick_ms: i64,
    pub lengths: Lengths,
    random: u64,
    /// When each wait ends, and the last pass that asked about it.
    waits: BTreeMap<(u64, Wait), (i64, u64)>,
    pass: u64,
    fired: bool,
}

impl Timeline {
    pub fn new(seed: u64, slowdown: u32) -> Self {
        let tick_ms = 10 * i64::from(slowdown.max(1));
        Self {
            now: Time::UNIX_EPOCH,
            now_ms: 0,
            tick_ms,
            lengths: Lengths::default(),
            random: seed,
            waits: BTreeMap::new(),
            pass: 0,
            fired: false,
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn move_to(&mut self, time: Time) {
        self.now = self.now.max(time);
        self.now_ms = self.now.timestamp_millis();
    }

    pub fn next_due(&self) -> Option<Time> {
        self.waits
            .values()
            .map(|(due, _)| *due)
            .min()
            .and_then(Time::from_timestamp_millis)
    }

    /// Whether `subject` has now waited long enough. The first call starts the wait.
    pub fn elapsed(&mut self, subject: u64, wait: Wait) -> bool {
        // Ending on whole ticks lets many waits share one pass.
        let jitter = (mix(subject ^ self.now_ms as u64) % 2) as i64;
        self.ask(
            subject,
            wait,
            (self.now_ms / self.tick_ms + 1 + self.ticks(wait) + jitter) * self.tick_ms,
        )
    }

    fn ticks(&self, wait: Wait) -> i64 {
        let length = match wait {
            Wait::Kernel => self.lengths.boot,
            Wait::Pull => self.lengths.pull,
            Wait::Install => self.lengths.install,
            Wait::PodStop => self.lengths.pod_stop,
            _ => None,
        };
        length.map_or(wait.ticks(), |length| {
            length.as_millis() as i64 / self.tick_ms
        })
    }

    /// As `elapsed`, for a timeout that upstream fixes and no slowdown changes.
    pub fn timed_out(&mut self, subject: u64, wait: Wait, timeout: Duration) -> bool {
        const YEARS: u128 = 1 << 40;
        self.ask(
            subject,
            wait,
            self.now_ms + timeout.as_millis().min(YEARS) as i64,
        )
    }

    fn ask(&mut self, subject: u64, wait: Wait, due: i64) -> bool {
        let entry = self.waits.entry((subject, wait)).or_insert((due, 0));
        entry.1 = self.pass;
        let over = entry.0 <= self.now_ms;
        if over {
            self.waits.remove(&(subject, wait));
            self.fired = true;
        }
        over
    }

    /// Ends a pass. True if a wait ended in it, so that another is needed.
    pub fn finish_pass(&mut self) -> bool {
        let pass = self.pass;
        self.waits.retain(|_, (_, asked)| *asked == pass);
        self.pass += 1;
        std::mem::take(&mut self.fired)
    }

    pub fn passes(&self) -> u64 {
        self.pass
    }

    /// The longest that `wait` takes.
    pub fn longest(&self, wait: Wait) -> Duration {
        Duration::from_millis(((self.ticks(wait) + SLACK) * self.tick_ms).unsigned_abs())
    }

    /// How long a failure may go unnoticed by a caller who checks just before acting.
    pub fn notice(&self) -> TimeDelta {
        TimeDelta::milliseconds(SLACK * self.tick_ms)
    }

    pub fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.random)
    }

    pub fn uuid(&mut self) -> String {
        let digits = format!("{:016x}{:016x}", self.random(), self.random());
        format!(
            "{}-{}-4{}-a{}-{}",
            &digits[..8],
            &digits[8..12],
            &digits[13..16],
            &digits[17..20],
            &digits[20..]
        )
    }
}

/// SplitMix64's output function: the sequence of a seed must not change with a library's version.
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// FNV-1a.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}
