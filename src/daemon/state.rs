//! What Git and people have last told the daemon, and the brief for its workers that follows from that.

use std::sync::Arc;

use super::Crew;
use super::approvals::{self, Confirmed};
use super::lease::Leases;
use super::tracker::Tracked;
use crate::reconcile::{Context, Input};
use crate::report::{Report, Status};
use kedge_base::problem::Problem;
use kedge_io::journal::{OperatorState, traces};
use kedge_model::{AlertState, EventKind, FindingKind, Mode, RunOptions, Scope};

/// A lifted halt is soon taken out of its mark, so only the latest need to be remembered.
const LIFTED_HALTS: usize = 256;

pub struct State {
    context: Arc<Context>,
    crew: Arc<Crew>,
    mode: Mode,
    tracked: Tracked,
    operator_state: OperatorState,
    confirmed: Confirmed,
    leases: Leases,
    /// Why the lease could not be had. Until it is, the daemon only watches.
    locked_out: AlertState,
    /// Why the config could not be read again.
    misconfigured: AlertState,
}

impl State {
    pub fn new(context: Arc<Context>, crew: Arc<Crew>, mode: Mode, leases: Leases) -> Self {
        let mut operator_state = context.journal.operator_state();
        if let Some(doubt) = context.journal.operator_state_doubt() {
            operator_state.paused = true;
            operator_state.approved.clear();
            let problem =
                Problem::new(format!("kedge has started paused, since it cannot tell whether it was: {doubt}"))
                    .hint("check the disk and `kedge status`, then run `kedge resume`; approvals must be given again");
            context.announce(Some("journal"), None, EventKind::Alert { kind: FindingKind::Failed, problem });
        }
        context.journal.set_operator_state(&operator_state);
        let confirmed = Confirmed::of(&operator_state);
        let (tracked, locked_out, misconfigured) = Default::default();
        Self { context, crew, mode, tracked, operator_state, confirmed, leases, locked_out, misconfigured }
    }

    pub fn site(&self) -> Option<&str> {
        self.tracked.enforced.as_ref().map(|enforced| enforced.desired.site.as_str())
    }

    pub fn is_git_reachable(&self) -> bool {
        self.tracked.unreachable.problem().is_none()
    }

    /// Takes the mode of a config that was read again, or why it could not be used.
    pub fn reloaded(&mut self, outcome: Result<Mode, Problem>) {
        let news = self.misconfigured.set(FindingKind::Refused, outcome.as_ref().err().cloned());
        news.into_iter().for_each(|what| self.emit(Some("config"), what));
        if let Ok(mode) = outcome {
            self.mode = mode;
            self.emit(None, EventKind::Reloaded);
            self.brief();
        }
    }

    /// With `wake`, the workers look again even if nothing has changed.
    pub fn adopt(&mut self, tracked: Tracked, wake: bool) {
        let commit = |tracked: &Tracked| tracked.enforced.as_ref().map(|enforced| enforced.commit.clone());
        let (old, new) = (commit(&self.tracked), commit(&tracked));
        if old != new {
            self.end_approvals();
        }
        self.tracked = tracked;
        if old != new {
            // After a restart the last good commit comes into force again, and an approval must outlast that.
            let mut approved =
                (self.operator_state.last_good_commit != new).then(|| self.confirmed.on_commit(&self.operator_state));
            // A commit that was never planned may have reverted an approved change.
            let parent = self.tracked.enforced.as_ref().and_then(|enforced| enforced.parent.as_ref());
            if let Some(approved) = &mut approved
                && parent != self.operator_state.last_good_commit.as_ref()
            {
                approved.clear();
            }
            self.steer(None, |operator_state| {
                if let Some(approved) = approved {
                    operator_state.approved = approved;
                    operator_state.accepted_rewrite = None;
                }
                operator_state.last_good_commit = new;
            });
        } else if wake {
            self.brief();
        }
    }

    pub fn pause(&mut self) {
        self.steer(Some(EventKind::Paused), |operator_state| operator_state.paused = true);
    }

    /// Lifts one brake: the pause if there is one, and otherwise the halts that stand now.
    pub fn resume(&mut self) {
        if self.operator_state.paused {
            return self.steer(Some(EventKind::Resumed), |operator_state| operator_state.paused = false);
        }
        let now = self.context.clock.now();
        let halts: Vec<_> =
            self.crew.reports().into_iter().flat_map(|(_, report, _)| report).flat_map(|it| it.halts).collect();
        self.steer(Some(EventKind::Resumed), |operator_state| {
            operator_state.resumed = Some(now);
            operator_state.lifted.extend(halts);
            operator_state.lifted.drain(..operator_state.lifted.len().saturating_sub(LIFTED_HALTS));
        });
    }

    /// Only a change that is listed now can be approved, so that nobody agrees to what they have not seen.
    /// Tells whether it was rewritten history, which takes a fetch to come into force.
    pub fn approve(&mut self, id: &str) -> Result<bool, Problem> {
        let approved = Some(EventKind::Approved { id: id.to_owned() });
        if let Some(rewrite) = self.tracked.rejected.clone().filter(|rejected| rejected.id.as_deref() == Some(id)) {
            self.steer(approved, |operator_state| operator_state.accepted_rewrite = Some(rewrite.commit));
            return Ok(true);
        }
        let lists = |report: &Report| report.changes.iter().any(|change| change.id.as_deref() == Some(id));
        let scope = self.crew.reports().into_iter().find(|(_, report, _)| report.as_ref().is_some_and(lists));
        if let Some((_, Some(report), true)) = &scope {
            self.confirmed.add(id, report);
        }
        let cluster = scope.map(|(scope, ..)| approvals::key(&scope)).ok_or_else(|| {
            Problem::new(format!("no change that waits has the id `{id}`"))
                .hint("`kedge status` lists them; an id changes with its change")
        })?;
        let approve = |operator_state: &mut OperatorState| {
            operator_state.approved.entry(cluster).or_default().extend([id.to_owned()])
        };
        self.steer(approved, approve);
        Ok(false)
    }

    fn end_approvals(&mut self) {
        if self.operator_state.approved.is_empty() || self.tracked.enforced.is_none() {
            return;
        }
        let approved = self.confirmed.on_reports(&self.operator_state, &self.crew.reports());
        if approved != self.operator_state.approved {
            self.steer(None, |operator_state| operator_state.approved = approved);
        }
    }

    /// To be called after each pass. Also asks again for a lease that was refused.
    pub fn tidy(&mut self) {
        self.end_approvals();
        let Context { journal, snapshots, clock, .. } = &*self.context;
        for cluster in self.tracked.enforced.iter().flat_map(|enforced| enforced.desired.clusters.values()) {
            self.leases.announce_bootstrap(cluster, || {
                let record = journal.record(&Scope::Cluster(cluster.name.clone()));
                journal.has_bootstrap(&cluster.bundle_fingerprint)
                    || traces::has_run(cluster, &record, &snapshots.of(cluster, clock.now()))
            });
        }
        let enforced = self.tracked.enforced.as_ref().filter(|_| self.locked_out.problem().is_some());
        if enforced.is_some_and(|enforced| self.leases.take(&enforced.desired).is_ok()) {
            self.brief();
        }
    }

    pub fn status(&self) -> Status {
        let (enforced, reports) = (self.tracked.enforced.as_ref(), self.crew.reports());
        let checking = reports.iter().any(|(.., is_fresh)| !is_fresh);
        let errors: Vec<_> =
            [&self.tracked.unreachable, &self.locked_out].into_iter().flat_map(AlertState::problem).cloned().collect();
        let mut report = Report::joined(reports.into_iter().filter_map(|(_, report, _)| report));
        report.in_sync &= enforced.is_some() && !checking && self.tracked.rejected.is_none() && self.is_git_reachable();
        Status {
            site: enforced.map(|enforced| enforced.desired.site.clone()),
            commit: enforced.map(|enforced| enforced.commit.clone()),
            summary: enforced.map(|enforced| enforced.summary.clone()),
            mode: self.mode,
            paused: self.operator_state.paused,
            finishing: self.operator_state.paused && !self.leases.are_given_up(),
            checking,
            rejected: self.tracked.rejected.clone(),
            errors,
            warnings: self.misconfigured.problem().cloned().into_iter().chain(self.context.journal.trouble()).collect(),
            passes: self.crew.timings(),
            report,
        }
    }

    fn steer(&mut self, what: Option<EventKind>, change: impl FnOnce(&mut OperatorState)) {
        change(&mut self.operator_state);
        self.context.journal.set_operator_state(&self.operator_state);
        what.into_iter().for_each(|what| self.emit(None, what));
        self.brief();
    }

    fn brief(&mut self) {
        let Some(enforced) = self.tracked.enforced.clone() else { return };
        let lease = (!self.operator_state.paused).then(|| self.leases.take(&enforced.desired)).transpose();
        let hint = "this daemon only watches until the other one ends or is paused";
        let news = self.locked_out.set(FindingKind::Refused, lease.as_ref().err().map(|it| it.clone().hint(hint)));
        news.into_iter().for_each(|what| self.emit(Some("lease"), what));
        let lease = lease.ok().flatten();
        let options = RunOptions {
            approved: self.operator_state.approved.values().flatten().cloned().collect(),
            paused: lease.is_none(),
            observe_only: self.mode == Mode::Observe,
            resumed: self.operator_state.resumed,
            lifted: self.operator_state.lifted.iter().copied().collect(),
            ..RunOptions::default()
        };
        let permit = lease.map(|lease| Arc::new(lease) as _);
        self.crew.brief(Input {
            desired: enforced.desired,
            commit: Some(enforced.commit),
            options,
            recovery: None,
            permit,
        });
    }

    fn emit(&self, object: Option<&str>, what: EventKind) {
        self.context.announce(object, self.tracked.enforced.as_ref().map(|enforced| enforced.commit.as_str()), what);
    }
}
