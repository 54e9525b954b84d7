//! Remembers what has been said and tried, so that each thing is reported once when it starts and once when it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::flapping::FlapTracker;
use super::steps::Ended;
use super::{Context, Input};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_io::journal::traces;
use kedge_model::*;

/// How long a closed gate may be taken for a passing thing.
const ALERT_DELAY: Duration = Duration::from_secs(30);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// A step that is put off this often in a row is as good as failing.
const MAX_POSTPONEMENTS: u32 = 15;
/// A setting that is taken this often in a row, and still differs, is one that Proxmox rewrites.
const MAX_REWRITES: u32 = 3;

pub struct ChangeTracker {
    scope: Scope,
    context: Arc<Context>,
    commit: Option<String>,
    resumed: Option<Time>,
    record: SyncRecord,
    progress: BTreeMap<ChangeKey, ChangeProgress>,
    open: BTreeMap<ChangeKey, OpenChange>,
    alerts: BTreeMap<(Object, FindingKind), Alert>,
    flapping: FlapTracker,
    reconfigured: Option<Time>,
    unhealthy_since: Option<Time>,
    /// Where the steady clock begins.
    started: (Time, Instant),
    /// When a step last went through.
    pub progressed: Option<Time>,
}

#[derive(Default)]
struct OpenChange {
    target: Option<String>,
    told_fields: BTreeSet<String>,
    told_wait: Option<Blocker>,
    told_step: Option<String>,
    told_error: Option<String>,
    acted: bool,
    /// It is one more round of a fight, which has had its alert.
    is_flapping: bool,
    /// The settings last written, and how often in a row.
    written: (Settings, u32),
    step_errors: u32,
    failures: u32,
    retry_at: Option<Time>,
}

impl OpenChange {
    /// How often in a row a step has now written the same settings.
    fn count_write(&mut self, step: &Step) -> u32 {
        let Step::Edit { edit, .. } = step else { return 0 };
        self.written = (edit.set.clone(), if self.written.0 == edit.set { self.written.1 + 1 } else { 1 });
        if edit.set.is_empty() { 0 } else { self.written.1 }
    }

    fn rewritten(&self) -> StepError {
        let keys = self.written.0.keys().cloned().collect::<Vec<_>>().join(", ");
        let reason = format!("Proxmox takes {keys} but keeps something else; write it in Git as Proxmox shows it");
        StepError { kind: StepErrorKind::Failed, reason }
    }
}

struct Alert {
    since: Time,
    told: Vec<Problem>,
}

impl ChangeTracker {
    pub fn new(scope: Scope, context: Arc<Context>) -> Self {
        let record = context.journal.record(&scope);
        let (progress, open, alerts, flapping) = Default::default();
        Self {
            started: (context.clock.now(), Instant::now()),
            unhealthy_since: None,
            scope,
            context,
            commit: None,
            resumed: None,
            record,
            progress,
            open,
            alerts,
            flapping,
            reconfigured: None,
            progressed: None,
        }
    }

    pub fn plan_context<'a>(&'a self, input: &'a Input) -> PlanContext<'a> {
        let (now, options, cluster) = (self.now(), &input.options, self.scope.cluster(&input.desired));
        let snapshots = cluster.map(|cluster| self.context.snapshots.of(cluster, now)).unwrap_or_default();
        let was_bootstrapped = |cluster: &Cluster| {
            traces::has_run(cluster, &self.record, &snapshots)
                || options.bootstrapped.contains(&cluster.bundle_fingerprint)
                || self.context.journal.has_bootstrap(&cluster.bundle_fingerprint)
        };
        PlanContext {
            now,
            steady: self.steady(),
            commit: self.commit.as_deref(),
            options,
            record: &self.record,
            progress: &self.progress,
            flapping: &self.flapping.all,
            reconfigured: self.reconfigured,
            unhealthy_since: self.unhealthy_since,
            snapshots: SnapshotHistory {
                newest: snapshots.first().map(|snapshot| snapshot.taken),
                newest_scheduled: snapshots.iter().find(|it| it.before.is_none()).map(|snapshot| snapshot.taken),
            },
            was_bootstrapped: cluster.is_some_and(was_bootstrapped),
        }
    }

    /// A time for timers, which setting the machine's clock does not move.
    pub fn steady(&self) -> Time {
        self.started.0 + self.started.1.elapsed()
    }

    fn now(&self) -> Time {
        self.context.clock.now()
    }

    fn emit(&self, object: &Object, what: EventKind) {
        let (scope, commit, object) = (Some(self.scope.clone()), self.commit.clone(), Some(object.to_string()));
        self.context.emit(&Event { time: self.now(), scope, commit, object, what });
    }

    /// A new commit, or a person's `resume`, earns whatever failed a fresh try.
    pub fn follow(&mut self, input: &Input) {
        if self.resumed != input.options.resumed {
            self.flapping.all.clear();
        }
        if (&self.commit, self.resumed) != (&input.commit, input.options.resumed) {
            (self.commit, self.resumed) = (input.commit.clone(), input.options.resumed);
            let is_lasting = |step_error: &mut StepError| {
                matches!(step_error.kind, StepErrorKind::Rejected | StepErrorKind::Invalid)
            };
            self.progress.values_mut().for_each(|progress| drop(progress.step_error.take_if(is_lasting)));
            self.open.values_mut().for_each(|open| (open.step_errors, open.failures, open.retry_at) = (0, 0, None));
        }
    }

    /// Whether this change has drift that is yet to be reported.
    pub fn is_news(&self, change: &Change) -> bool {
        let (key, open) = (change.key(), self.open.get(&change.key()));
        let is_untold = |field: &Field| open.is_none_or(|open| !open.told_fields.contains(&field.name));
        change.cause == Cause::Drift
            && if self.flapping.has(change) {
                !self.flapping.is_told(&key)
            } else {
                change.fields.iter().any(is_untold)
            }
    }

    /// `author` tells who made a field of a change differ.
    pub fn note(&mut self, plan: &Plan, input: &Input, author: impl Fn(&Change, &str) -> Option<String>) {
        self.note_findings(plan, input);
        if plan.proxmox_unreachable {
            // What could not be watched was not seen to fail.
            self.progress.values_mut().for_each(|progress| progress.waiting = None);
        } else {
            self.unhealthy_since = plan.is_unhealthy.then(|| self.unhealthy_since.unwrap_or(self.steady()));
        }
        plan.changes.iter().for_each(|change| self.note_change(change, plan.targets.get(&change.object), &author));
        let listed: BTreeSet<_> = plan.changes.iter().map(Change::key).collect();
        let is_over = |key: &ChangeKey, _: &mut OpenChange| {
            let is_read =
                if plan.proxmox_unreachable { key.1 == Action::Snapshot } else { !plan.unread.contains(&key.0) };
            !listed.contains(key) && !self.progress[key].under_way && is_read
        };
        for ((object, action), open) in self.open.extract_if(.., is_over).collect::<Vec<_>>() {
            let key = (object, action);
            let cause = self.progress.remove(&key).map(|progress| progress.cause);
            let what = match cause {
                _ if !open.acted || (open.failures > 0 && !plan.targets.contains_key(&key.0)) => {
                    EventKind::Resolved { what: format!("no need to {action} any more") }
                }
                Some(Cause::Commit) => EventKind::Applied { action },
                _ => EventKind::Corrected { action },
            };
            if cause == Some(Cause::Drift) && matches!(what, EventKind::Corrected { .. }) {
                self.flapping.corrected(&key, &open.told_fields, self.now());
            }
            if !open.is_flapping {
                self.emit(&key.0, what);
            }
        }
        for (object, what) in self.flapping.expire(self.now(), |key| self.open.contains_key(key)) {
            self.emit(&object, what);
        }
        self.progress
            .iter_mut()
            .filter(|(key, _)| !listed.contains(key))
            .for_each(|(_, progress)| progress.waiting = None);
        if !plan.proxmox_unreachable {
            self.update_record(plan, input);
        }
    }

    fn note_change(
        &mut self,
        change: &Change,
        target: Option<&String>,
        author: impl Fn(&Change, &str) -> Option<String>,
    ) {
        let (now, action) = (self.steady(), change.action);
        let fresh = || ChangeProgress {
            since: now,
            cause: change.cause,
            waiting: None,
            under_way: false,
            stepped: None,
            draining_since: None,
            step_error: None,
        };
        let progress = self.progress.entry(change.key()).or_insert_with(fresh);
        let is_new = !self.open.contains_key(&change.key());
        let open = self.open.entry(change.key()).or_default();
        let is_retargeted = !is_new && open.target.as_ref() != target;
        if is_retargeted {
            let ChangeProgress { since, under_way, stepped, .. } = *progress;
            *progress = ChangeProgress { since, under_way, stepped, cause: Cause::Commit, ..fresh() };
        }
        open.target = target.cloned();
        let wait = change.wait();
        progress.waiting = wait.map(|wait| Waiting::after(progress.waiting, wait, now));
        // Time in which kedge may not evict does not count against the drain.
        progress.draining_since.take_if(|_| wait.is_some_and(|wait| wait.on != Blocker::Progress));
        let mut news = Vec::new();
        open.is_flapping = self.flapping.has(change);
        if open.is_flapping {
            open.told_fields.extend(change.fields.iter().map(|field| field.name.clone()));
            news.extend(self.flapping.announce(change, change.fields.iter().find_map(|it| author(change, &it.name))));
        } else if progress.cause != Cause::Commit {
            let untold = change.fields.iter().filter(|field| open.told_fields.insert(field.name.clone())).cloned();
            news.extend(untold.map(|Field { name, old, new }| EventKind::Drift {
                by: author(change, &name),
                field: name,
                wanted: new,
                found: old,
                cause: progress.cause,
            }));
        } else if is_new || is_retargeted {
            news.push(EventKind::Planned { action, impact: change.impact, fields: change.fields.clone() });
        }
        // A gate that closes for a moment is no news.
        let is_lasting = progress
            .waiting
            .is_some_and(|Waiting { on, since, .. }| on != Blocker::Health || now >= since + ALERT_DELAY);
        if let Some(Wait { on, reason, .. }) = wait
            .filter(|wait| !matches!(wait.on, Blocker::Progress | Blocker::Queued | Blocker::Dependency) && is_lasting)
            && !open.is_flapping
            && open.told_wait.replace(*on) != Some(*on)
        {
            news.push(EventKind::Waiting { action, on: *on, reason: reason.clone() });
        }
        news.into_iter().for_each(|what| self.emit(&change.object, what));
    }

    fn note_findings(&mut self, plan: &Plan, input: &Input) {
        let now = self.steady();
        let doubt = self.scope.cluster(&input.desired).map_or(ALERT_DELAY, |cluster| cluster.policy.blip());
        for Finding { object, kind, problem } in &plan.findings {
            // Each Proxmox's own worker reports that it cannot be read, once for all its clusters.
            if plan.proxmox_unreachable && *kind == FindingKind::Unreadable && matches!(self.scope, Scope::Cluster(_)) {
                continue;
            }
            let alert = self.alerts.entry((object.clone(), *kind)).or_insert(Alert { since: now, told: Vec::new() });
            let may_pass = *kind == FindingKind::Unreadable && !plan.proxmox_unreachable;
            let is_one_alert = may_pass || *kind == FindingKind::Degraded;
            let is_told = alert.told.iter().any(|told| is_one_alert || told.message == problem.message);
            // The daemon's plans leave a blip out, whereas those for a person show whatever is seen.
            let may_be_blip = *kind == FindingKind::Degraded && input.options.interactive;
            let is_in_doubt = (may_pass || may_be_blip) && now < alert.since + doubt;
            if !is_told && !is_in_doubt {
                alert.told.push(problem.clone());
                self.emit(object, EventKind::Alert { kind: *kind, problem: problem.clone() });
            }
        }
        let stands = |object: &Object, kind| {
            plan.findings.iter().any(|finding| finding.object == *object && finding.kind == kind)
        };
        let is_over = |(object, kind): &(Object, FindingKind), _: &mut Alert| {
            let is_read = match kind {
                FindingKind::Overdue => true,
                FindingKind::Halted => !plan.proxmox_unreachable && !plan.unread.contains(object),
                _ => !plan.proxmox_unreachable,
            };
            is_read && !stands(object, *kind)
        };
        for ((object, _), alert) in self.alerts.extract_if(.., is_over).collect::<Vec<_>>() {
            alert
                .told
                .into_iter()
                .for_each(|problem| self.emit(&object, EventKind::Resolved { what: problem.message }));
        }
    }

    fn update_record(&mut self, plan: &Plan, input: &Input) {
        let mut record = self.record.clone();
        let unsettled: BTreeSet<_> = plan.changes.iter().map(|change| &change.object).chain(&plan.unread).collect();
        let settled = |(object, target): (&Object, &String)| match unsettled.contains(object) {
            true => self
                .record
                .last_synced
                .get_key_value(&object.to_string())
                .map(|(name, target)| (name.clone(), target.clone())),
            false => Some((object.to_string(), target.clone())),
        };
        record.last_synced = plan.targets.iter().filter_map(settled).collect();
        let cluster = self.scope.cluster(&input.desired).filter(|_| plan.bootstrapped);
        if let Some(fingerprint) = cluster.map(|cluster| &cluster.bundle_fingerprint) {
            record.bootstrapped.insert(fingerprint.clone());
            if !self.context.journal.has_bootstrap(fingerprint) {
                self.context.journal.note_bootstrap(fingerprint);
            }
        }
        record.carried = plan.carried.clone();
        if record != self.record {
            self.context.journal.set_record(&self.scope, &record);
            self.record = record;
        }
    }

    pub fn step_started(&mut self, change: &Change, step: &Step) {
        let key = change.key();
        let (Some(progress), Some(open)) = (self.progress.get_mut(&key), self.open.get_mut(&key)) else { return };
        (progress.under_way, open.told_wait) = (true, None);
        if open.told_step.replace(step.to_string()) != open.told_step {
            self.emit(&change.object, EventKind::Step { action: change.action, step: step.to_string() });
        }
    }

    pub fn step_ended(&mut self, Ended { key, step, outcome }: Ended) {
        let (now, time_of_day) = (self.steady(), self.now());
        let (Some(progress), Some(open)) = (self.progress.get_mut(&key), self.open.get_mut(&key)) else { return };
        let outcome = outcome.and_then(|()| match open.count_write(&step) {
            // Proxmox has kept this value before, so someone undoes it faster than kedge looks.
            2.. if progress.cause == Cause::Drift => {
                self.flapping.corrected(&key, &open.told_fields, time_of_day);
                Ok(())
            }
            MAX_REWRITES.. => Err(open.rewritten()),
            _ => Ok(()),
        });
        (progress.under_way, open.acted, progress.stepped, progress.waiting) = (false, true, Some(now), None);
        progress.draining_since = matches!(step, Step::Evict { .. }).then(|| progress.draining_since.unwrap_or(now));
        progress.step_error = outcome.clone().err();
        if matches!(step, Step::Reconfigure { pull: None, .. }) {
            self.reconfigured = Some(now);
        }
        let Err(StepError { kind, reason }) = outcome else {
            (open.step_errors, open.failures, open.retry_at, open.told_error) = (0, 0, None, None);
            return self.progressed = Some(now);
        };
        tracing::debug!(object = %key.0, %step, ?kind, reason, "setback");
        open.step_errors += 1;
        let has_failed = matches!(kind, StepErrorKind::Failed | StepErrorKind::Invalid)
            || (kind == StepErrorKind::Retry && open.step_errors > MAX_POSTPONEMENTS);
        open.failures += u32::from(has_failed);
        let backoff = match has_failed {
            true => (Duration::from_secs(1) * 2u32.pow(open.failures.min(10) - 1)).min(LONGEST_BACKOFF),
            false => (Duration::from_millis(200) * 2u32.pow(open.step_errors.min(6) - 1)).min(Duration::from_secs(5)),
        };
        open.retry_at = (!matches!(kind, StepErrorKind::Rejected | StepErrorKind::LostContact)).then(|| now + backoff);
        if has_failed && open.told_error.replace(step.to_string()) != open.told_error {
            self.emit(&key.0, EventKind::Failed { action: key.1, error: format!("cannot {step}: {reason}") });
        }
    }

    pub fn is_backing_off(&self, key: &ChangeKey) -> bool {
        self.open.get(key).and_then(|open| open.retry_at).is_some_and(|time| self.steady() < time)
    }

    /// The last error of a change that has failed at least this often in a row.
    pub fn failure(&self, key: &ChangeKey, times: u32) -> Option<&str> {
        let step_error = self.progress.get(key)?.step_error.as_ref()?;
        (self.open.get(key)?.failures >= times).then_some(&step_error.reason)
    }

    /// Something cannot be read, or is unhealthy, that may well be back in a moment.
    pub fn is_in_doubt(&self) -> bool {
        let is_degraded = self.alerts.keys().any(|(_, kind)| *kind == FindingKind::Degraded);
        self.alerts.values().any(|alert| alert.told.is_empty()) || (self.unhealthy_since.is_some() && !is_degraded)
    }
}
