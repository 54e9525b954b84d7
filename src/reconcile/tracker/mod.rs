//! What a reconciler remembers between passes: the timers that the planner reads, what has been
//! reported, and when a failed step is tried again. Each thing is reported once when it starts and
//! once when it ends.

mod alerts;
mod changes;
mod flapping;
mod record;
mod retries;

use std::collections::BTreeMap;
use std::sync::Arc;

use alerts::Alerts;
use changes::OpenChange;
use flapping::FlapTracker;
use kedge_base::Time;
use kedge_io::journal::traces;
use kedge_model::{
    Change, ChangeKey, ChangeProgress, Event, EventKind, FindingKind, Object, Plan, PlanContext,
    Scope, SnapshotHistory, SyncRecord,
};
use retries::Retries;
use tokio::time::Instant;

use super::{Context, Input};

pub struct ChangeTracker {
    scope: Scope,
    context: Arc<Context>,
    commit: Option<String>,
    resumed: Option<Time>,
    record: SyncRecord,
    /// Both have an entry for each change that is listed, or whose step is still running.
    progress: BTreeMap<ChangeKey, ChangeProgress>,
    open: BTreeMap<ChangeKey, OpenChange>,
    /// Of the changes that left the plan while they were backing off, and may come back.
    kept_backoffs: BTreeMap<ChangeKey, Retries>,
    alerts: Alerts,
    flapping: FlapTracker,
    reconfigured: Option<Time>,
    unhealthy_since: Option<Time>,
    busy_since: BTreeMap<Object, Time>,
    /// Where the steady clock begins.
    started: (Time, Instant),
    /// When a step last went through.
    pub progressed: Option<Time>,
}

impl ChangeTracker {
    pub fn new(scope: Scope, context: Arc<Context>) -> Self {
        Self {
            record: context.journal.record(&scope),
            started: (context.clock.now(), Instant::now()),
            scope,
            context,
            commit: None,
            resumed: None,
            progress: BTreeMap::new(),
            open: BTreeMap::new(),
            kept_backoffs: BTreeMap::new(),
            alerts: Alerts::default(),
            flapping: FlapTracker::default(),
            reconfigured: None,
            unhealthy_since: None,
            busy_since: BTreeMap::new(),
            progressed: None,
        }
    }

    pub fn plan_context<'a>(&'a self, input: &'a Input) -> PlanContext<'a> {
        let now = self.now();
        let cluster = self.scope.cluster(&input.desired);
        let snapshots = cluster
            .map(|cluster| self.context.snapshots.of(cluster, now))
            .unwrap_or_default();
        let was_bootstrapped = cluster.is_some_and(|cluster| {
            traces::has_run(cluster, &self.record, &snapshots)
                || input
                    .options
                    .bootstrapped
                    .contains(&cluster.bundle_fingerprint)
                || self
                    .context
                    .journal
                    .has_bootstrap(&cluster.bundle_fingerprint)
        });
        PlanContext {
            now,
            steady: self.monotonic_now(),
            commit: self.commit.as_deref(),
            options: &input.options,
            record: &self.record,
            progress: &self.progress,
            flapping: &self.flapping.all,
            fleet: &kedge_model::UNREAD_FLEET,
            reconfigured: self.reconfigured,
            unhealthy_since: self.unhealthy_since,
            busy_since: &self.busy_since,
            snapshots: SnapshotHistory {
                newest: snapshots.first().map(|snapshot| snapshot.taken),
                newest_scheduled: snapshots
                    .iter()
                    .find(|it| it.before.is_none())
                    .map(|snapshot| snapshot.taken),
            },
            was_bootstrapped,
        }
    }

    /// A time for timers, which setting the machine's clock does not move.
    pub fn monotonic_now(&self) -> Time {
        self.started.0 + self.started.1.elapsed()
    }

    fn now(&self) -> Time {
        self.context.clock.now()
    }

    fn emit(&self, object: &Object, what: EventKind) {
        let scope = Some(self.scope.clone());
        let object = Some(object.to_string());
        self.context.emit(&Event {
            time: self.now(),
            scope,
            commit: self.commit.clone(),
            object,
            what,
        });
    }

    /// A new commit, or a person's `resume`, earns whatever failed a fresh try.
    pub fn on_input(&mut self, input: &Input) {
        let is_resumed = self.resumed != input.options.resumed;
        if is_resumed {
            self.flapping.all.clear();
        }
        if is_resumed || self.commit != input.commit {
            self.commit = input.commit.clone();
            self.resumed = input.options.resumed;
            self.forget_failures();
        }
    }

    /// Takes in a new plan. `author` tells who made a field of a change differ.
    pub fn record_plan(
        &mut self,
        plan: &Plan,
        input: &Input,
        author: impl Fn(&Change, &str) -> Option<String>,
    ) {
        for (object, what) in self
            .alerts
            .update(plan, input, &self.scope, self.monotonic_now())
        {
            self.emit(&object, what);
        }
        if plan.proxmox_unreachable {
            // Time in which nothing could be read does not count towards a timeout.
            for progress in self.progress.values_mut() {
                progress.waiting = None;
            }
        } else {
            self.unhealthy_since = plan
                .is_unhealthy
                .then(|| self.unhealthy_since.unwrap_or(self.monotonic_now()));
            let now = self.monotonic_now();
            self.busy_since
                .retain(|object, _| plan.busy.contains(object));
            for object in &plan.busy {
                self.busy_since.entry(object.clone()).or_insert(now);
            }
        }
        for change in &plan.changes {
            self.note_change(change, plan.targets.get(&change.object), &author);
        }
        self.close_unlisted(plan);
        if !plan.proxmox_unreachable {
            self.update_record(plan, input);
        }
    }

    /// Something cannot be read, or is unhealthy, that may well be back before its alert is due.
    pub fn has_pending_alert(&self) -> bool {
        self.alerts.has_delayed()
            || (self.unhealthy_since.is_some() && !self.alerts.has(FindingKind::Degraded))
    }
}
