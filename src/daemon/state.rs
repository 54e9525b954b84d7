//! What Git and people have last told the daemon, and the brief for its workers that follows from that.

use std::sync::Arc;

use super::Crew;
use super::lease::Leases;
use super::tracker::Tracked;
use crate::journal::Steering;
use crate::model::{Alarm, FindingKind, Happening, Mode, Orders, Scope};
use crate::problem::Problem;
use crate::reconcile::{Context, Input};
use crate::report::{Report, Status};

pub struct State {
    context: Arc<Context>,
    crew: Arc<Crew>,
    mode: Mode,
    tracked: Tracked,
    steering: Steering,
    leases: Leases,
    /// Why the lease could not be had. Until it is, the daemon only watches.
    locked_out: Alarm,
    /// Why the config could not be read again.
    misconfigured: Alarm,
}

impl State {
    pub fn new(context: Arc<Context>, crew: Arc<Crew>, mode: Mode) -> Self {
        let steering = context.journal.steering();
        let (tracked, leases, locked_out, misconfigured) = Default::default();
        Self { context, crew, mode, tracked, steering, leases, locked_out, misconfigured }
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
            self.emit(None, Happening::Reloaded);
            self.brief();
        }
    }

    /// With `wake`, the workers look again even if nothing has changed.
    pub fn adopt(&mut self, tracked: Tracked, wake: bool) {
        let commit = |tracked: &Tracked| tracked.enforced.as_ref().map(|enforced| enforced.commit.clone());
        let (old, new) = (commit(&self.tracked), commit(&tracked));
        self.tracked = tracked;
        if old != new {
            self.steer(None, |steering| {
                // After a restart the last good commit comes into force again, and an approval must outlast that.
                steering.accepted_rewrite.take_if(|_| steering.last_good_commit != new);
                steering.last_good_commit = new;
            });
        } else if wake {
            self.brief();
        }
    }

    pub fn pause(&mut self) {
        self.steer(Some(Happening::Paused), |steering| steering.paused = true);
    }

    pub fn resume(&mut self) {
        let now = self.context.clock.now();
        self.steer(Some(Happening::Resumed), |steering| (steering.paused, steering.resumed) = (false, Some(now)));
    }

    /// Only a change that is listed now can be approved, so that nobody agrees to what they have not seen.
    /// Tells whether it was rewritten history, which takes a fetch to come into force.
    pub fn approve(&mut self, id: &str) -> Result<bool, Problem> {
        let approved = Some(Happening::Approved { id: id.to_owned() });
        if let Some(rewrite) = self.tracked.rejected.clone().filter(|rejected| rejected.id.as_deref() == Some(id)) {
            self.steer(approved, |steering| steering.accepted_rewrite = Some(rewrite.commit));
            return Ok(true);
        }
        let lists = |report: &Report| report.changes.iter().any(|change| change.id.as_deref() == Some(id));
        let scope = self.crew.reports().into_iter().find(|(_, report, _)| report.as_ref().is_some_and(lists));
        let cluster = scope.map(|(scope, ..)| approvals_key(&scope)).ok_or_else(|| {
            Problem::new(format!("no change that waits has the id `{id}`"))
                .hint("`kedge status` lists them; an id changes with its change")
        })?;
        let approve = |steering: &mut Steering| steering.approved.entry(cluster).or_default().extend([id.to_owned()]);
        self.steer(approved, approve);
        Ok(false)
    }

    /// Forgets the approvals of clusters that are in sync, and asks again for a lease that was refused.
    pub fn tidy(&mut self) {
        let reports = if self.steering.approved.is_empty() { Vec::new() } else { self.crew.reports() };
        for (scope, report, is_fresh) in reports {
            let name = approvals_key(&scope);
            if is_fresh && report.is_some_and(|report| report.in_sync) && self.steering.approved.contains_key(&name) {
                self.steer(None, |steering| drop(steering.approved.remove(&name)));
            }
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
            [&self.tracked.unreachable, &self.locked_out].into_iter().flat_map(Alarm::problem).cloned().collect();
        let mut report = Report::joined(reports.into_iter().filter_map(|(_, report, _)| report));
        report.in_sync &= enforced.is_some() && !checking && self.tracked.rejected.is_none() && self.is_git_reachable();
        Status {
            site: enforced.map(|enforced| enforced.desired.site.clone()),
            commit: enforced.map(|enforced| enforced.commit.clone()),
            summary: enforced.map(|enforced| enforced.summary.clone()),
            mode: self.mode,
            paused: self.steering.paused,
            finishing: self.steering.paused && !self.leases.are_given_up(),
            checking,
            rejected: self.tracked.rejected.clone(),
            errors,
            warnings: self.misconfigured.problem().cloned().into_iter().chain(self.context.journal.trouble()).collect(),
            passes: self.crew.timings(),
            report,
        }
    }

    fn steer(&mut self, what: Option<Happening>, change: impl FnOnce(&mut Steering)) {
        change(&mut self.steering);
        self.context.journal.set_steering(&self.steering);
        what.into_iter().for_each(|what| self.emit(None, what));
        self.brief();
    }

    fn brief(&mut self) {
        let Some(enforced) = self.tracked.enforced.clone() else { return };
        let lease = (!self.steering.paused).then(|| self.leases.take(&enforced.desired)).transpose();
        let hint = "this daemon only watches until the other one ends or is paused";
        let news = self.locked_out.set(FindingKind::Refused, lease.as_ref().err().map(|it| it.clone().hint(hint)));
        news.into_iter().for_each(|what| self.emit(Some("lease"), what));
        let lease = lease.ok().flatten();
        let orders = Orders {
            approved: self.steering.approved.values().flatten().cloned().collect(),
            paused: lease.is_none(),
            observe_only: self.mode == Mode::Observe,
            resumed: self.steering.resumed,
            ..Orders::default()
        };
        let permit = lease.map(|lease| Arc::new(lease) as _);
        self.crew.brief(Input {
            desired: enforced.desired,
            commit: Some(enforced.commit),
            orders,
            recovery: None,
            permit,
        });
    }

    fn emit(&self, object: Option<&str>, what: Happening) {
        self.context.announce(object, self.tracked.enforced.as_ref().map(|enforced| enforced.commit.as_str()), what);
    }
}

fn approvals_key(scope: &Scope) -> String {
    match scope {
        Scope::Cluster(name) => name.clone(),
        Scope::Proxmox(_) => scope.to_string(),
    }
}
