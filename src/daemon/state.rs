//! What Git and people have last told the daemon, and the input for its workers that follows from
//! that.

use std::sync::Arc;

use super::Workers;
use super::approvals::{self, Confirmed};
use super::git_tracker::GitState;
use super::site_lock::SiteLocks;
use crate::reconcile::{Context, Input};
use crate::report::{Report, Status};
use kedge_base::problem::Problem;
use kedge_io::journal::{OperatorState, traces};
use kedge_model::{AlertState, EventKind, FindingKind, Mode, RunOptions, Scope};

/// A lifted halt is soon taken out of its mark, so only the latest need to be remembered.
const LIFTED_HALTS: usize = 256;

pub struct State {
    context: Arc<Context>,
    workers: Arc<Workers>,
    mode: Mode,
    git_state: GitState,
    operator_state: OperatorState,
    confirmed: Confirmed,
    site_locks: SiteLocks,
    /// Why the site lock could not be taken. Until it is, the daemon only watches.
    lock_alert: AlertState,
    /// Why the config could not be read again.
    config_alert: AlertState,
}

impl State {
    pub fn new(
        context: Arc<Context>,
        workers: Arc<Workers>,
        mode: Mode,
        site_locks: SiteLocks,
    ) -> Self {
        let mut operator_state = context.journal.operator_state();
        if let Some(doubt) = context.journal.operator_state_error() {
            operator_state.paused = true;
            operator_state.approved.clear();
            let problem =
                Problem::new(format!("kedge has started paused, since it cannot tell whether it was: {doubt}"))
                    .hint("check the disk and `kedge status`, then run `kedge resume`; approvals must be given again");
            context.announce(
                Some("journal"),
                None,
                EventKind::Alert {
                    kind: FindingKind::Failed,
                    problem,
                },
            );
        }
        context.journal.set_operator_state(&operator_state);
        let confirmed = Confirmed::of(&operator_state);
        Self {
            context,
            workers,
            mode,
            git_state: GitState::default(),
            operator_state,
            confirmed,
            site_locks,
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

    pub fn is_git_reachable(&self) -> bool {
        self.git_state.unreachable.problem().is_none()
    }

    /// Takes the mode of a config that was read again, or why it could not be used.
    pub fn reloaded(&mut self, outcome: Result<Mode, Problem>) {
        let event = self
            .config_alert
            .set(FindingKind::Refused, outcome.as_ref().err().cloned());
        if let Some(what) = event {
            self.emit(Some("config"), what);
        }
        if let Ok(mode) = outcome {
            self.mode = mode;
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

    pub fn pause(&mut self) {
        self.update_operator_state(Some(EventKind::Paused), |operator_state| {
            operator_state.paused = true
        });
    }

    /// Ends the pause if there is one, and otherwise lifts the current halts.
    pub fn resume(&mut self) {
        if self.operator_state.paused {
            return self.update_operator_state(Some(EventKind::Resumed), |operator_state| {
                operator_state.paused = false
            });
        }
        let now = self.context.clock.now();
        let halts: Vec<_> = self
            .workers
            .reports()
            .into_iter()
            .flat_map(|(_, report, _)| report)
            .flat_map(|it| it.halts)
            .collect();
        self.update_operator_state(Some(EventKind::Resumed), |operator_state| {
            operator_state.resumed = Some(now);
            operator_state.lifted.extend(halts);
            operator_state
                .lifted
                .drain(..operator_state.lifted.len().saturating_sub(LIFTED_HALTS));
        });
    }

    /// Only a change that is listed now can be approved, so that nobody agrees to what they have
    /// not seen. Tells whether it was rewritten history, which takes a fetch to be applied.
    pub fn approve(&mut self, id: &str) -> Result<bool, Problem> {
        let approved = Some(EventKind::Approved { id: id.to_owned() });
        if let Some(rewrite) = self
            .git_state
            .rejected
            .clone()
            .filter(|rejected| rejected.id.as_deref() == Some(id))
        {
            self.update_operator_state(approved, |operator_state| {
                operator_state.accepted_rewrite = Some(rewrite.commit)
            });
            return Ok(true);
        }
        let lists = |report: &Report| {
            report
                .changes
                .iter()
                .any(|change| change.id.as_deref() == Some(id))
        };
        let scope = self
            .workers
            .reports()
            .into_iter()
            .find(|(_, report, _)| report.as_ref().is_some_and(lists));
        if let Some((_, Some(report), true)) = &scope {
            self.confirmed.add(id, report);
        }
        let cluster = scope
            .map(|(scope, ..)| approvals::key(&scope))
            .ok_or_else(|| {
                Problem::new(format!("no change that waits has the id `{id}`"))
                    .hint("`kedge status` lists them; an id changes with its change")
            })?;
        let approve = |operator_state: &mut OperatorState| {
            operator_state
                .approved
                .entry(cluster)
                .or_default()
                .extend([id.to_owned()])
        };
        self.update_operator_state(approved, approve);
        Ok(false)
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

    /// To be called after each pass. Also asks again for a site lock that was refused.
    pub fn after_pass(&mut self) {
        self.end_approvals();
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
        if self.lock_alert.problem().is_some()
            && let Some(applied) = &self.git_state.applied
            && self.site_locks.take(&applied.desired).is_ok()
        {
            self.update_workers();
        }
    }

    pub fn status(&self) -> Status {
        let applied = self.git_state.applied.as_ref();
        let reports = self.workers.reports();
        let checking = reports.iter().any(|(.., is_fresh)| !is_fresh);
        let errors: Vec<_> = [&self.git_state.unreachable, &self.lock_alert]
            .into_iter()
            .flat_map(AlertState::problem)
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
            mode: self.mode,
            paused: self.operator_state.paused,
            finishing: self.operator_state.paused && !self.site_locks.are_released(),
            checking,
            rejected: self.git_state.rejected.clone(),
            errors,
            warnings: self
                .config_alert
                .problem()
                .cloned()
                .into_iter()
                .chain(self.context.journal.write_error())
                .collect(),
            passes: self.workers.timings(),
            report,
        }
    }

    fn update_operator_state(
        &mut self,
        what: Option<EventKind>,
        change: impl FnOnce(&mut OperatorState),
    ) {
        change(&mut self.operator_state);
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
        let site_lock = if self.operator_state.paused {
            Ok(None)
        } else {
            self.site_locks.take(&applied.desired).map(Some)
        };
        let hint = "this daemon only watches until the other one ends or is paused";
        let event = self.lock_alert.set(
            FindingKind::Refused,
            site_lock.as_ref().err().map(|it| it.clone().hint(hint)),
        );
        if let Some(what) = event {
            self.emit(Some("lease"), what);
        }
        let site_lock = site_lock.ok().flatten();
        let options = RunOptions {
            approved: self
                .operator_state
                .approved
                .values()
                .flatten()
                .cloned()
                .collect(),
            paused: site_lock.is_none(),
            observe_only: self.mode == Mode::Observe,
            resumed: self.operator_state.resumed,
            lifted: self.operator_state.lifted.iter().copied().collect(),
            ..RunOptions::default()
        };
        let site_lock = site_lock.map(|site_lock| Arc::new(site_lock) as _);
        self.workers.set_input(Input {
            desired: applied.desired,
            commit: Some(applied.commit),
            options,
            recovery: None,
            site_lock,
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
