//! What the planner needs besides Git and live state: the time, what people have said, and recent
//! memory.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Blocker, Cause, ChangeKey, Countdown, Flapping, NoLease, Object, Policy, VmId, Wait};
use kedge_base::Time;
use kedge_base::problem::Problem;

#[derive(Debug, Clone, Copy)]
pub struct PlanContext<'a> {
    pub now: Time,
    /// The time by a clock that never jumps. This process's own timers run on it.
    pub steady: Time,
    /// None for a working tree.
    pub commit: Option<&'a str>,
    pub options: &'a RunOptions,
    pub record: &'a SyncRecord,
    pub progress: &'a BTreeMap<ChangeKey, ChangeProgress>,
    pub flapping: &'a BTreeMap<ChangeKey, Flapping>,
    /// When this process last gave a running node a new config, by the steady clock.
    pub reconfigured: Option<Time>,
    /// Since when the cluster has been unhealthy without a break, by the steady clock.
    pub unhealthy_since: Option<Time>,
    /// Since when a task of Proxmox's has had each of these without a break, by the steady clock.
    pub busy_since: &'a BTreeMap<Object, Time>,
    pub snapshots: SnapshotHistory,
    pub fleet: &'a crate::Fleet,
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
pub struct RunOptions {
    /// A person is at the keyboard, so there is no grace time and no scheduled work.
    pub interactive: bool,
    pub allow_disruptive: bool,
    pub allow_destructive: bool,
    pub approved: BTreeSet<String>,
    pub ignore_window: bool,
    /// The approvals that pass the window.
    pub urgent: BTreeSet<String>,
    pub orders: crate::Orders,
    /// A command carries out its orders, and leaves the other changes alone.
    pub orders_only: bool,
    pub paused: bool,
    /// The cluster that is being planned, if it has a pause of its own.
    pub paused_cluster: Option<String>,
    /// Why this process is not the one writer.
    pub no_lease: Option<NoLease>,
    pub observe_only: bool,
    /// Changes with each resume, which earns whatever has failed a fresh try.
    pub resumed: Option<Time>,
    /// The halts that stood at a resume, each known by the time that it records.
    pub lifted: BTreeSet<Time>,
    /// The fingerprints of the bundles with which another kedge on this machine has seen etcd run.
    pub bootstrapped: BTreeSet<String>,
    /// Rebuild lost control planes and recover etcd from a snapshot.
    pub restore: bool,
    /// The control planes whose etcd data a restore may erase, each by its change's id.
    pub discards: Option<BTreeSet<String>>,
    /// The cluster whose orphans are to be destroyed.
    pub destroy: Option<String>,
    /// Mark running clusters that someone else built.
    pub adopt: bool,
    /// The cluster whose marks are to come off.
    pub release: Option<String>,
}

/// What the journal keeps about a scope. Losing it never makes kedge less careful than the marks
/// do.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SyncRecord {
    /// Fingerprints of the bundles with which etcd has been bootstrapped.
    pub bootstrapped: BTreeSet<String>,
    /// Each object's target when it was last equal to Git, which tells drift from a commit.
    #[serde(rename = "settled")]
    pub last_synced: BTreeMap<String, String>,
    #[serde(flatten)]
    pub carried: CarriedState,
}

/// What one plan of a cluster hands to the next, because live state may stop showing it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CarriedState {
    /// The fingerprint of the bundle under which a node was last seen Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub had_cni: Option<String>,
    /// Where a snapshot can be taken while Proxmox cannot say.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub control_planes: Vec<Ipv4Addr>,
    #[serde(rename = "casualty", skip_serializing_if = "Option::is_none")]
    pub broken_node: Option<BrokenNode>,
    /// The digest of each bootstrap object when nothing was last to be done about it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub manifests: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "crate::FleetRecord::is_empty")]
    pub fleet: crate::FleetRecord,
    /// The VMs that kedge has stopped for maintenance. No mark can be read while their host is down.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub stopped_vms: BTreeSet<VmId>,
    /// The hosts in maintenance that have been seen empty, so that a VM which comes there is drift.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub emptied_hosts: BTreeSet<String>,
    /// The worker that is the first to get a change, and a digest of that change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_worker: Option<(String, String)>,
    /// The digests of the changes on which a worker has come back healthy.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub proven: BTreeSet<String>,
    /// The nodes of the present rollout that have been claimed, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub turns: BTreeMap<String, Turn>,
    /// The nodes that were due a reboot when they were last read.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub due: BTreeSet<String>,
    /// The image storage may hold a seed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_seeds: bool,
    /// The nodes whose replacement has begun, until their fresh VMs have joined. The mark that says
    /// so goes with the old VM.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replacing: BTreeMap<String, crate::Chore>,
}

/// One node's time in a rollout, from which the time left is estimated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Turn {
    /// None if it was not seen from its start, or has stood still.
    Since(Option<Time>),
    /// In seconds.
    Took(Option<u64>),
}

impl CarriedState {
    /// The median of the turns that were timed.
    pub fn typical_turn(&self) -> Option<Duration> {
        let mut lengths = Vec::from_iter(self.turns.values().filter_map(|turn| match turn {
            Turn::Took(seconds) => *seconds,
            Turn::Since(_) => None,
        }));
        lengths.sort();
        lengths
            .get(lengths.len() / 2)
            .copied()
            .map(Duration::from_secs)
    }
}

/// A node that a rollout has left unhealthy, or has halted at. Its mark says so too, but goes when
/// its VM does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokenNode {
    pub node: String,
    /// Tells its VM from one that has replaced it.
    pub machine: String,
    /// What Git wanted of each node.
    pub targets: BTreeMap<String, String>,
    pub at: Time,
    /// The rollout had halted at it, which its recovery alone does not undo.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub halted: bool,
}

/// What this process has seen of an open change, by the steady clock. A restart forgets it, which
/// only restarts the timers.
#[derive(Debug, Clone)]
pub struct ChangeProgress {
    pub since: Time,
    pub cause: Cause,
    pub waiting: Option<Waiting>,
    /// A step of it is running.
    pub under_way: bool,
    /// When its last step ended.
    pub stepped: Option<Time>,
    /// When the first eviction of the present drain was sent.
    pub draining_since: Option<Time>,
    pub step_error: Option<StepError>,
}

impl ChangeProgress {
    pub fn new(since: Time, cause: Cause) -> Self {
        Self {
            since,
            cause,
            waiting: None,
            under_way: false,
            stepped: None,
            draining_since: None,
            step_error: None,
        }
    }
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
        let on = wait.blocker();
        let before = before.filter(|before| before.on == on);
        let running = before.and_then(|before| before.countdown);
        let countdown = wait
            .countdown()
            .map(|new| running.filter(|(old, _)| *old == new).unwrap_or((new, now)));
        Self {
            on,
            since: before.map_or(now, |before| before.since),
            countdown,
        }
    }
}

/// Why the last step did not go through.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepError {
    pub kind: StepErrorKind,
    pub reason: String,
}

impl From<Problem> for StepError {
    fn from(problem: Problem) -> Self {
        Self {
            kind: StepErrorKind::Failed,
            reason: problem.to_string(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepErrorKind {
    /// A precondition no longer held, or the other side said "not yet".
    Retry,
    /// A disruption budget refused an eviction.
    Budget,
    /// A node refused the config, or helm or Kubernetes a component.
    Rejected,
    /// Proxmox refused a value.
    Invalid,
    /// The node stopped answering under a config on trial.
    LostContact,
    /// A VM was asked to start, and did not.
    NotStarted,
    Failed,
}

impl PlanContext<'_> {
    /// How far a stored time is from now. One from a clock that was fast is no more recent than one
    /// that is as far back.
    pub fn elapsed(&self, stored: Time) -> Duration {
        (self.now - stored).abs().to_std().unwrap_or_default()
    }

    /// How long ago a time of the steady clock was.
    pub fn since(&self, steady: Time) -> Duration {
        (self.steady - steady).to_std().unwrap_or_default()
    }

    /// How long a change has been open.
    pub fn age(&self, key: &ChangeKey) -> Duration {
        self.progress
            .get(key)
            .map(|progress| self.since(progress.since))
            .unwrap_or_default()
    }

    /// How long a change has been waiting for this, without a break.
    pub fn waited(&self, key: &ChangeKey, on: Blocker) -> Duration {
        let waiting = self.progress.get(key).and_then(|progress| progress.waiting);
        waiting
            .filter(|waiting| waiting.on == on)
            .map(|waiting| self.since(waiting.since))
            .unwrap_or_default()
    }

    /// How long this countdown has run, without a break.
    pub fn countdown_elapsed(&self, key: &ChangeKey, countdown: Countdown) -> Duration {
        let running = self
            .progress
            .get(key)
            .and_then(|progress| progress.waiting?.countdown);
        running
            .filter(|(running, _)| *running == countdown)
            .map(|(_, since)| self.since(since))
            .unwrap_or_default()
    }

    /// Whether a change's last step ended less than this long ago.
    pub fn stepped_within(&self, key: &ChangeKey, span: Duration) -> bool {
        self.progress
            .get(key)
            .and_then(|progress| progress.stepped)
            .is_some_and(|time| self.since(time) < span)
    }

    /// Whether a change has waited for progress for longer than this, and so by now waits for a
    /// person.
    pub fn is_overdue(&self, key: &ChangeKey, limit: Duration) -> bool {
        self.waited(key, Blocker::Progress) > limit
            || !self.waited(key, Blocker::Operator).is_zero()
    }

    /// Leaves a stopped or missing VM to whoever may be working on it.
    pub fn check_grace_is_over(&self, key: &ChangeKey, policy: &Policy) -> Result<(), Wait> {
        if !self.options.interactive && self.age(key) < policy.grace {
            return Err(Wait::Grace(policy.grace));
        }
        Ok(())
    }

    /// The reason for which the other side refused a change's last step.
    pub fn rejection(&self, key: &ChangeKey) -> Option<&str> {
        let error = self.step_error(key)?;
        (error.kind == StepErrorKind::Rejected).then_some(&error.reason)
    }

    pub fn step_error(&self, key: &ChangeKey) -> Option<&StepError> {
        self.progress.get(key)?.step_error.as_ref()
    }
}
