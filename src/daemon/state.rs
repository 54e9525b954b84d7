//! What Git and people have last told the daemon, and the input for its workers that follows from
//! that.

mod chores;
mod steering;

use std::sync::Arc;
use std::time::Duration;

use super::Workers;
use super::approvals::Confirmed;
use super::git_tracker::GitState;
use super::leadership::{Leadership, Lock};
use super::site_lock::SiteLocks;
use crate::lease::Leases;
use crate::reconcile::{Context, Input};
use crate::report::{PauseReport, Report, Status};
use kedge_base::problem::Problem;
use kedge_io::journal::{OperatorState, traces};
use kedge_model::{AlertState, Desired, EventKind, FindingKind, Mode, Pause, RunOptions, Scope};

pub struct State {
    context: Arc<Context>,
    workers: Arc<Workers>,
    leadership: Leadership,
    git_state: GitState,
    operator_state: OperatorState,
    confirmed: Confirmed,
    site_locks: SiteLocks,
    /// Why the site lock could not be taken. Until it is, the daemon only watches.
    lock_refusal: Option<Problem>,
    lock_alert: AlertState,
    /// Why the config could not be read again.
    config_alert: AlertState,
}

impl State {
    pub fn new(
        context: Arc<Context>,
        workers: Arc<Workers>,
        (mode, takeover_after): (Mode, Duration),
        (site_locks, leases): (SiteLocks, Arc<Leases>),
    ) -> Self {
        let mut operator_state = context.journal.operator_state();
        if let Some(doubt) = context.journal.operator_state_error() {
            operator_state.paused = true;
            operator_state.approved.clear();
            operator_state.orders.0.clear();
            operator_state.overruled = None;
            operator_state.pauses.seen.clear();
            let problem =
                Problem::new(format!("kedge has started paused, since it cannot tell whether it was: {doubt}"))
                    .hint("check the disk and `kedge status`, then run `kedge resume`; approvals, reboots and replacements must be asked for again");
            context.announce(
                Some("journal"),
                None,
                EventKind::Alert {
                    kind: FindingKind::Failed,
                    problem,
                },
            );
        }
        if operator_state.paused {
            operator_state.pauses.own.site.get_or_insert(Pause {
                since: context.clock.now(),
                reason: None,
            });
        }
        operator_state.paused = operator_state.pauses.own.site.is_some();
        leases.with_pauses(|shared| *shared = operator_state.pauses.clone());
        context.journal.set_operator_state(&operator_state);
        let confirmed = Confirmed::of(&operator_state);
        Self {
            context,
            workers,
            leadership: Leadership::new(leases, mode, takeover_after),
            git_state: GitState::default(),
            operator_state,
            confirmed,
            site_locks,
            lock_refusal: None,
            lock_alert: AlertState::default(),
            config_alert: AlertState::default(),
        }
    }

    pub fn site(&self) -> Option<&str> {
        self.git_state
            .applied
            .as_ref()
            .map(|applied| applied.desired.site.as_str())
    }

    pub fn desired(&self) -> Result<Arc<Desired>, Problem> {
        let applied = self.git_state.applied.as_ref();
        let desired = applied.map(|applied| applied.desired.clone());
        desired.ok_or_else(|| Problem::new("no commit is applied, so the daemon knows no cluster"))
    }

    pub fn is_git_reachable(&self) -> bool {
        self.git_state.unreachable.problem().is_none()
    }

    /// Another kedge has applied a commit that this daemon may not have fetched yet.
    pub fn missing_commit(&self) -> Option<String> {
        self.leadership.ahead()
    }

    /// Takes the mode and `takeoverAfter` of a config that was read again, or why it could not be used.
    pub fn reloaded(&mut self, outcome: Result<(Mode, Duration), Problem>) {
        let event = self
            .config_alert
            .set(FindingKind::Refused, outcome.as_ref().err().cloned());
        if let Some(what) = event {
            self.emit(Some("config"), what);
        }
        if let Ok(settings) = outcome {
            (self.leadership.mode, self.leadership.duration) = settings;
            self.emit(None, EventKind::Reloaded);
            self.update_workers();
        }
    }

    /// With `wake`, the workers start a new pass even if nothing has changed.
    pub fn set_git_state(&mut self, git_state: GitState, wake: bool) {
        let commit = |git_state: &GitState| {
            git_state
                .applied
                .as_ref()
                .map(|applied| applied.commit.clone())
        };
        let old = commit(&self.git_state);
        let new = commit(&git_state);
        if old != new {
            self.end_approvals();
        }
        self.git_state = git_state;
        if old != new {
            self.record_commit(new);
        } else if wake {
            self.update_workers();
        }
    }

    /// Stores the commit that is now applied, with the approvals that outlast it.
    fn record_commit(&mut self, commit: Option<String>) {
        // After a restart the last good commit is applied again, and an approval must outlast that.
        if self.operator_state.last_good_commit != commit {
            let mut approved = self.confirmed.on_commit(&self.operator_state);
            // A commit that was never planned may have reverted an approved change.
            let parent = self
                .git_state
                .applied
                .as_ref()
                .and_then(|applied| applied.parent.as_ref());
            if parent != self.operator_state.last_good_commit.as_ref() {
                approved.clear();
            }
            self.operator_state.approved = approved;
            self.operator_state.accepted_rewrite = None;
        }
        self.update_operator_state(None, |operator_state| {
            operator_state.last_good_commit = commit
        });
    }

    fn end_approvals(&mut self) {
        if self.operator_state.approved.is_empty() || self.git_state.applied.is_none() {
            return;
        }
        let approved = self
            .confirmed
            .on_reports(&self.operator_state, &self.workers.reports());
        if approved != self.operator_state.approved {
            self.update_operator_state(None, |operator_state| operator_state.approved = approved);
        }
    }

    /// To be called after each pass, and each look at a lease.
    pub fn after_pass(&mut self) {
        self.take_up_pauses();
        self.end_approvals();
        self.follow_orders();
        let Context {
            journal,
            snapshots,
            clock,
            ..
        } = &*self.context;
        for cluster in self
            .git_state
            .applied
            .iter()
            .flat_map(|applied| applied.desired.clusters.values())
        {
            self.site_locks.announce_bootstrap(cluster, || {
                let record = journal.record(&Scope::Cluster(cluster.name.clone()));
                journal.has_bootstrap(&cluster.bundle_fingerprint)
                    || traces::has_run(cluster, &record, &snapshots.of(cluster, clock.now()))
            });
        }
        self.follow_leases();
    }

    /// Also asks again for a site lock that was refused.
    fn follow_leases(&mut self) {
        let Some(applied) = self.git_state.applied.clone() else {
            return;
        };
        let (events, wakes) = self.leadership.review(&applied.commit);
        for what in events {
            self.emit(Some("lease"), what);
        }
        let is_spent = self.operator_state.overruled.is_some()
            && self.operator_state.accepted_rewrite.is_none()
            && self.leadership.has_recorded(&applied.commit);
        if is_spent {
            self.update_operator_state(None, |operator_state| operator_state.overruled = None);
        } else if wakes
            || self.lock_refusal.is_some() && self.site_locks.take(&applied.desired).is_ok()
        {
            self.update_workers();
        }
        self.update_wish();
        // Until then, the other kedge may turn out to be this daemon's leader.
        let refusal = self.lock_refusal.clone();
        if self.leadership.has_looked()
            && let Some(what) = self.lock_alert.set(FindingKind::Refused, refusal)
        {
            self.emit(Some("lease"), what);
        }
    }

    fn update_wish(&mut self) {
        let lock = match self.lock_refusal {
            _ if !self.site_locks.are_released() => Lock::Held,
            Some(_) => Lock::Refused,
            None => Lock::Released,
        };
        if let Some(applied) = &self.git_state.applied {
            let journal = &*self.context.journal;
            self.leadership
                .wish(applied, lock, &self.operator_state, journal);
        }
    }

    /// A step that began before a pause has yet to end.
    fn is_finishing(&self) -> bool {
        let mut clusters = self.operator_state.pauses.own.clusters.keys();
        let is_writing = !self.site_locks.are_released() || self.leadership.is_a_daemon_writing();
        self.operator_state.paused && is_writing
            || clusters.any(|name| self.workers.is_at_work(&Scope::Cluster(name.clone())))
    }

    pub fn status(&self) -> Status {
        let applied = self.git_state.applied.as_ref();
        let reports = self.workers.reports();
        // News of an order leads to one more pass.
        let is_outdated = |(_, report, is_fresh): &(Scope, Option<Report>, bool)| {
            !is_fresh || report.as_ref().is_some_and(|it| !it.orders.is_empty())
        };
        let checking = reports.iter().any(is_outdated);
        let errors: Vec<_> = [&self.git_state.unreachable, &self.lock_alert]
            .into_iter()
            .flat_map(AlertState::problem)
            .chain(self.leadership.errors())
            .cloned()
            .collect();
        let mut report = Report::joined(reports.into_iter().filter_map(|(_, report, _)| report));
        report.in_sync &= applied.is_some()
            && !checking
            && self.git_state.rejected.is_none()
            && self.is_git_reachable();
        Status {
            site: applied.map(|applied| applied.desired.site.clone()),
            commit: applied.map(|applied| applied.commit.clone()),
            summary: applied.map(|applied| applied.summary.clone()),
            mode: self.leadership.mode,
            paused: self.operator_state.paused,
            pauses: (self.operator_state.pauses.own.iter())
                .map(|(cluster, pause)| PauseReport {
                    cluster: cluster.map(String::from),
                    pause: pause.clone(),
                })
                .collect(),
            orders: (self.operator_state.orders.0.iter())
                .map(|(node, order)| (node.clone(), order.chore))
                .collect(),
            finishing: self.is_finishing(),
            standby: self.leadership.leases.other_leader().is_some(),
            leader: self.leadership.leader(),
            checking,
            rejected: self.git_state.rejected.clone(),
            errors,
            warnings: self
                .config_alert
                .problem()
                .cloned()
                .into_iter()
                .chain(self.context.journal.write_error())
                .chain(applied.into_iter().flat_map(|applied| {
                    (self.leadership).warnings(&applied.commit, &self.operator_state)
                }))
                .collect(),
            passes: self.workers.timings(),
            snapshots: self.workers.backups(),
            report,
        }
    }

    fn update_operator_state(
        &mut self,
        what: Option<EventKind>,
        change: impl FnOnce(&mut OperatorState),
    ) {
        change(&mut self.operator_state);
        let OperatorState {
            approved, urgent, ..
        } = &mut self.operator_state;
        urgent.retain(|id| approved.values().any(|ids| ids.contains(id)));
        self.context
            .journal
            .set_operator_state(&self.operator_state);
        if let Some(what) = what {
            self.emit(None, what);
        }
        self.update_workers();
    }

    fn update_workers(&mut self) {
        let Some(applied) = self.git_state.applied.clone() else {
            return;
        };
        let is_standby = self.leadership.leases.other_leader().is_some();
        let wants_lock = !self.operator_state.paused && !is_standby;
        let site_lock = wants_lock.then(|| self.site_locks.take(&applied.desired));
        let site_lock = site_lock.transpose();
        let hint = "this daemon only watches until the other one ends or is paused";
        self.lock_refusal = site_lock.as_ref().err().map(|it| it.clone().hint(hint));
        let site_lock = site_lock.ok().flatten();
        self.leadership.forget_wish();
        self.update_wish();
        let options = RunOptions {
            approved: self
                .operator_state
                .approved
                .values()
                .flatten()
                .cloned()
                .collect(),
            urgent: self.operator_state.urgent.clone(),
            paused: self.operator_state.paused || self.lock_refusal.is_some(),
            observe_only: self.leadership.mode == Mode::Observe,
            resumed: self.operator_state.resumes.resumed,
            lifted: self.operator_state.resumes.lifted.iter().copied().collect(),
            ..RunOptions::default()
        }
        .with_orders(&self.operator_state.orders);
        let site_lock = site_lock.map(|site_lock| Arc::new(site_lock) as _);
        self.workers.set_input(Input {
            desired: applied.desired,
            commit: Some(applied.commit),
            options,
            recovery: None,
            site_lock,
            leases: Some(self.leadership.leases.clone()),
            paused_clusters: self
                .operator_state
                .pauses
                .own
                .clusters
                .keys()
                .cloned()
                .collect(),
            resumes: self.operator_state.cluster_resumes.clone(),
        });
    }

    fn emit(&self, object: Option<&str>, what: EventKind) {
        self.context.announce(
            object,
            self.git_state
                .applied
                .as_ref()
                .map(|applied| applied.commit.as_str()),
            what,
        );
    }
}
