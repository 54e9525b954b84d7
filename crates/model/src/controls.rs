//! What the planner needs besides Git and live state: the time, what people have said, and recent memory.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Blocker, Cause, ChangeKey, Countdown, Fight, Next, Policy, Wait};
use kedge_base::Time;
use kedge_base::problem::Problem;

#[derive(Debug, Clone, Copy)]
pub struct Controls<'a> {
    pub now: Time,
    /// The time by a clock that never jumps. This process's own timers run on it.
    pub steady: Time,
    /// None for a working tree.
    pub commit: Option<&'a str>,
    pub orders: &'a Orders,
    pub record: &'a Record,
    pub recent: &'a BTreeMap<ChangeKey, Recent>,
    pub fights: &'a BTreeMap<ChangeKey, Fight>,
    /// When this process last gave a running node a new config, by the steady clock.
    pub reconfigured: Option<Time>,
    /// Since when the cluster has been unhealthy without a break, by the steady clock.
    pub unhealthy_since: Option<Time>,
    pub snapshots: SnapshotHistory,
    /// Something on this machine says that etcd has run with the cluster's secrets bundle.
    pub was_bootstrapped: bool,
}

/// The snapshots that are kept of a cluster.
#[derive(Debug, Clone, Copy, Default)]
pub struct SnapshotHistory {
    pub newest: Option<Time>,
    pub newest_scheduled: Option<Time>,
}

/// What the person, or the daemon's config, allows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Orders {
    /// A person is at the keyboard, so there is no grace time and no scheduled work.
    pub attended: bool,
    pub allow_disruptive: bool,
    pub allow_destructive: bool,
    pub approved: BTreeSet<String>,
    pub ignore_window: bool,
    pub paused: bool,
    pub observe_only: bool,
    /// Changes with each resume, which earns whatever has failed a fresh try.
    pub resumed: Option<Time>,
    /// The halts that stood at a resume, each known by the time that it records.
    pub lifted: BTreeSet<Time>,
    /// The fingerprints of the bundles with which another kedge on this machine has seen etcd run.
    pub bootstrapped: BTreeSet<String>,
    /// Rebuild lost control planes and recover etcd from a snapshot.
    pub restore: bool,
    /// The cluster whose orphans are to be destroyed.
    pub destroy: Option<String>,
    /// Mark running clusters that someone else built.
    pub adopt: bool,
    /// The cluster whose marks are to come off.
    pub release: Option<String>,
}

/// What the journal keeps about a scope. Losing it never makes kedge less careful than the marks do.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// Fingerprints of the bundles with which etcd has been bootstrapped.
    pub bootstrapped: BTreeSet<String>,
    /// Each object's target when it was last equal to Git, which tells drift from a commit.
    pub settled: BTreeMap<String, String>,
    #[serde(flatten)]
    pub memory: Memory,
}

/// What one plan of a cluster hands to the next, because live state may stop showing it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Memory {
    /// The fingerprint of the bundle under which a node was last seen Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub had_cni: Option<String>,
    /// Where a snapshot can be taken while Proxmox cannot say.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub control_planes: Vec<Ipv4Addr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub casualty: Option<Casualty>,
    /// The digest of each bootstrap object when nothing was last to be done about it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub manifests: BTreeMap<String, String>,
}

/// A node that a rollout has left unhealthy. Its mark says so too, but goes when its VM does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Casualty {
    pub node: String,
    /// Tells its VM from one that has replaced it.
    pub machine: String,
    /// What Git wanted of each node.
    pub targets: BTreeMap<String, String>,
    pub at: Time,
}

/// What this process has seen of an open change, by the steady clock. A restart forgets it, which only restarts the timers.
#[derive(Debug, Clone)]
pub struct Recent {
    pub since: Time,
    pub cause: Cause,
    pub waiting: Option<Waiting>,
    /// A step of it is running.
    pub under_way: bool,
    /// When its last step ended.
    pub stepped: Option<Time>,
    /// When the first eviction of the present drain was sent.
    pub draining_since: Option<Time>,
    pub setback: Option<Setback>,
}

#[derive(Debug, Clone, Copy)]
pub struct Waiting {
    pub on: Blocker,
    pub since: Time,
    countdown: Option<(Countdown, Time)>,
}

impl Waiting {
    /// Keeps the times of what was waited for before as well.
    pub fn after(before: Option<Self>, wait: &Wait, now: Time) -> Self {
        let before = before.filter(|before| before.on == wait.on);
        let running = before.and_then(|before| before.countdown);
        let countdown = wait.countdown.map(|new| running.filter(|(old, _)| *old == new).unwrap_or((new, now)));
        Self { on: wait.on, since: before.map_or(now, |before| before.since), countdown }
    }
}

/// Why the last step did not go through.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Setback {
    pub kind: SetbackKind,
    pub reason: String,
}

impl From<Problem> for Setback {
    fn from(problem: Problem) -> Self {
        Self { kind: SetbackKind::Failed, reason: problem.to_string() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SetbackKind {
    /// A precondition no longer held, or the other side said "not yet".
    NotYet,
    /// A disruption budget refused an eviction.
    Budget,
    /// A node refused the config, or helm or Kubernetes a component.
    Rejected,
    /// Proxmox refused a value.
    Invalid,
    /// The node stopped answering under a config on trial.
    CutOff,
    Failed,
}

impl Controls<'_> {
    /// How far a stored time is from now. One from a clock that was fast is no more recent than one that is as far back.
    pub fn elapsed(&self, stored: Time) -> Duration {
        (self.now - stored).abs().to_std().unwrap_or_default()
    }

    /// How long ago a time of the steady clock was.
    pub fn since(&self, steady: Time) -> Duration {
        (self.steady - steady).to_std().unwrap_or_default()
    }

    /// How long a change has been open.
    pub fn age(&self, key: &ChangeKey) -> Duration {
        self.recent.get(key).map(|recent| self.since(recent.since)).unwrap_or_default()
    }

    /// How long a change has been waiting for this, without a break.
    pub fn waited(&self, key: &ChangeKey, on: Blocker) -> Duration {
        let waiting = self.recent.get(key).and_then(|recent| recent.waiting);
        waiting.filter(|waiting| waiting.on == on).map(|waiting| self.since(waiting.since)).unwrap_or_default()
    }

    /// How long this countdown has run, without a break.
    pub fn counted(&self, key: &ChangeKey, countdown: Countdown) -> Duration {
        let running = self.recent.get(key).and_then(|recent| recent.waiting?.countdown);
        running.filter(|(running, _)| *running == countdown).map(|(_, since)| self.since(since)).unwrap_or_default()
    }

    /// Whether a change's last step ended less than this long ago.
    pub fn stepped_within(&self, key: &ChangeKey, span: Duration) -> bool {
        self.recent.get(key).and_then(|recent| recent.stepped).is_some_and(|time| self.since(time) < span)
    }

    /// Whether a change has waited for progress for longer than this, and so by now waits for a person.
    pub fn is_overdue(&self, key: &ChangeKey, limit: Duration) -> bool {
        self.waited(key, Blocker::Progress) > limit || !self.waited(key, Blocker::Person).is_zero()
    }

    /// Leaves a stopped or missing VM to whoever may be working on it.
    pub fn grace(&self, key: &ChangeKey, policy: &Policy) -> Option<Next> {
        let span = humantime::format_duration(policy.grace);
        let waits = !self.orders.attended && self.age(key) < policy.grace;
        waits.then(|| Blocker::Grace.because(format!("left for {span} to whoever may be at work")))
    }

    pub fn setback(&self, key: &ChangeKey) -> Option<&Setback> {
        self.recent.get(key)?.setback.as_ref()
    }
}
