//! What came of each step, and when one that did not go through is tried again.

use std::time::Duration;

use kedge_base::{Backoff, Time};
use kedge_model::{
    Blocker, Cause, Change, ChangeKey, EventKind, KubernetesStep, MarkStep, NodeStep, Settings,
    Step, StepError, StepErrorKind,
};

use super::ChangeTracker;
use crate::reconcile::steps::Ended;

const AFTER_FAILURE: Backoff = Backoff::doubling(Duration::from_secs(1), Duration::from_secs(300));
/// For a step that was only too early.
const AFTER_POSTPONEMENT: Backoff =
    Backoff::doubling(Duration::from_millis(200), Duration::from_secs(5));
/// A step that is put off this often in a row is as good as failing.
const MAX_POSTPONEMENTS: u32 = 15;
/// A setting that is taken this often in a row, and still differs, is one that Proxmox rewrites.
const MAX_REWRITES: u32 = 3;
/// A step that goes through this often in a row is not getting anywhere.
const MAX_REPEATS: u32 = 10;

#[derive(Default)]
pub struct Retries {
    /// In a row, of any kind.
    errors: u32,
    /// Those of them that were more than a postponement.
    pub failures: u32,
    retry_at: Option<Time>,
    /// The step whose error has been reported, and whether that was a budget's refusal.
    reported: Option<(String, bool)>,
    /// The settings last written, and how often in a row.
    written: (Settings, u32),
    /// The step that last went through, and how often in a row.
    repeated: (String, u32),
}

impl Retries {
    fn reset(&mut self) {
        self.errors = 0;
        self.failures = 0;
        self.retry_at = None;
    }

    /// What is left of it once its change has been reported as over.
    pub fn backoff_only(self) -> Self {
        Self {
            errors: self.errors,
            failures: self.failures,
            retry_at: self.retry_at,
            ..Self::default()
        }
    }

    pub fn is_backing_off(&self, now: Time) -> bool {
        self.retry_at.is_some_and(|time| now < time)
    }

    /// How often in a row a step has now written the same settings.
    fn count_write(&mut self, step: &Step) -> u32 {
        let Step::Mark(MarkStep::Edit { edit, .. }) = step else {
            self.written = Default::default();
            return 0;
        };
        let times = if self.written.0 == edit.set {
            self.written.1 + 1
        } else {
            1
        };
        self.written = (edit.set.clone(), times);
        if edit.set.is_empty() { 0 } else { times }
    }

    /// An eviction is repeated for as long as pods are left, and has a timeout of its own.
    fn is_in_vain(&mut self, step: &Step) -> bool {
        let (last, times) = &mut self.repeated;
        let is_same = std::mem::replace(last, step.to_string()) == *last;
        *times = if is_same { *times + 1 } else { 1 };
        *times > MAX_REPEATS && !matches!(step, Step::Kubernetes(KubernetesStep::Evict { .. }))
    }

    fn rewritten(&self) -> StepError {
        let keys = self
            .written
            .0
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .join(", ");
        let reason = format!(
            "Proxmox takes {keys} but keeps something else; write it in Git as Proxmox shows it"
        );
        StepError {
            kind: StepErrorKind::Failed,
            reason,
        }
    }

    /// Tells whether the error counts as a failure.
    fn back_off(&mut self, key: &ChangeKey, kind: StepErrorKind, now: Time) -> bool {
        self.errors += 1;
        let has_failed = matches!(
            kind,
            StepErrorKind::Failed | StepErrorKind::Invalid | StepErrorKind::NotStarted
        ) || (kind == StepErrorKind::Retry && self.errors > MAX_POSTPONEMENTS);
        self.failures += u32::from(has_failed);
        let delay = if has_failed {
            AFTER_FAILURE.delay(self.failures - 1, key)
        } else {
            AFTER_POSTPONEMENT.delay(self.errors - 1, key)
        };
        // The planner answers these two with a refusal or a halt, which need not wait.
        let is_final = matches!(kind, StepErrorKind::Rejected | StepErrorKind::LostContact);
        self.retry_at = if is_final { None } else { Some(now + delay) };
        has_failed
    }
}

impl ChangeTracker {
    pub fn step_started(&mut self, change: &Change, step: &Step) {
        let key = change.key();
        let (Some(progress), Some(open)) = (self.progress.get_mut(&key), self.open.get_mut(&key))
        else {
            return;
        };
        progress.under_way = true;
        open.reported_wait = None;
        if open.reported_step.replace(step.to_string()) != open.reported_step {
            self.emit(
                &change.object,
                EventKind::Step {
                    action: change.action,
                    step: step.to_string(),
                },
            );
        }
    }

    pub fn step_ended(
        &mut self,
        Ended {
            key,
            step,
            mut outcome,
        }: Ended,
    ) {
        let now = self.monotonic_now();
        let time_of_day = self.now();
        let (Some(progress), Some(open)) = (self.progress.get_mut(&key), self.open.get_mut(&key))
        else {
            return;
        };
        if outcome.is_ok() {
            match open.retries.count_write(&step) {
                // The same write again. Proxmox has accepted this value before, so someone is
                // undoing it.
                2.. if progress.cause == Cause::Drift => {
                    self.flapping
                        .corrected(&key, &open.reported_fields, time_of_day)
                }
                MAX_REWRITES.. => outcome = Err(open.retries.rewritten()),
                _ if open.retries.is_in_vain(&step) => {
                    outcome = Err(StepError {
                        kind: StepErrorKind::Retry,
                        reason: "it goes through, and changes nothing".into(),
                    })
                }
                _ => {}
            }
        }
        open.has_stepped = true;
        progress.under_way = false;
        progress.stepped = Some(now);
        progress.waiting = None;
        progress.step_error = outcome.clone().err();
        let is_eviction = matches!(step, Step::Kubernetes(KubernetesStep::Evict { .. }));
        progress.draining_since = is_eviction.then(|| progress.draining_since.unwrap_or(now));
        if matches!(
            step,
            Step::Node(NodeStep::Reconfigure {
                pull: None,
                is_inert: false,
                ..
            })
        ) {
            self.reconfigured = Some(now);
        }
        let retries = &mut open.retries;
        let Err(StepError { kind, reason }) = outcome else {
            retries.reset();
            retries.reported = None;
            self.progressed = Some(now);
            return;
        };
        tracing::debug!(object = %key.0, %step, ?kind, reason, "a step did not go through");
        let action = key.1;
        let what = if retries.back_off(&key, kind, now) {
            let error = format!("cannot {step}: {reason}");
            EventKind::Failed { action, error }
        } else if kind == StepErrorKind::Budget {
            let on = Blocker::Progress;
            EventKind::Waiting { action, on, reason }
        } else {
            return;
        };
        let report = Some((step.to_string(), kind == StepErrorKind::Budget));
        if std::mem::replace(&mut retries.reported, report) != retries.reported {
            self.emit(&key.0, what);
        }
    }

    pub(super) fn forget_failures(&mut self) {
        for progress in self.progress.values_mut() {
            progress.step_error.take_if(|error| {
                matches!(error.kind, StepErrorKind::Rejected | StepErrorKind::Invalid)
            });
        }
        for open in self.open.values_mut() {
            open.retries.reset();
        }
        self.kept_backoffs.clear();
    }

    pub fn is_backing_off(&self, key: &ChangeKey) -> bool {
        self.open
            .get(key)
            .is_some_and(|open| open.retries.is_backing_off(self.monotonic_now()))
    }

    /// The last error of a change that has failed at least this often in a row.
    pub fn lasting_error(&self, key: &ChangeKey, times: u32) -> Option<&str> {
        let error = self.progress.get(key)?.step_error.as_ref()?;
        (self.open.get(key)?.retries.failures >= times).then_some(&error.reason)
    }
}
