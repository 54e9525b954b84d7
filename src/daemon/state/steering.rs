//! What people tell the daemon: `pause`, `resume` and `approve`.

use super::State;
use crate::daemon::approvals;
use crate::lease::ascii_json;
use crate::lease::command::overrule_id;
use crate::report::Report;
use kedge_base::problem::Problem;
use kedge_io::journal::OperatorState;
use kedge_model::{Event, EventKind, Pause, Scope};

/// A lifted halt is soon taken out of its mark, so only the latest need to be remembered.
const LIFTED_HALTS: usize = 256;
const LONGEST_REASON: usize = 200;
/// Of the 4,096 characters that a lease holds.
const ROOM_FOR_PAUSES: usize = 2400;

impl State {
    /// Pauses one cluster, or the site. A reason never keeps a pause from being set.
    pub fn pause(&mut self, cluster: Option<&str>, reason: Option<&str>) -> Result<(), Problem> {
        self.check_is_known(cluster)?;
        let reason = reason.map(|text| text.trim().chars().take(LONGEST_REASON).collect());
        let since = self.context.clock.now();
        self.leadership.leases.with_pauses(|shared| {
            let earlier = shared.own.get(cluster).and_then(|it| it.reason.clone());
            for reason in [reason.or(earlier), None] {
                let is_last_try = reason.is_none();
                let mut pauses = shared.own.clone();
                pauses.set(cluster, Some(Pause { since, reason }));
                if ascii_json(&pauses).len() <= ROOM_FOR_PAUSES || is_last_try && cluster.is_none()
                {
                    shared.own = pauses;
                    return Ok(());
                }
            }
            Err(Problem::new("too many clusters have a pause of their own")
                .hint("`kedge pause` stops them all"))
        })?;
        self.take_up_pauses();
        Ok(())
    }

    /// Ends the pause of the cluster, or of the site, if there is one. Otherwise it lifts that
    /// cluster's halts, or all of them.
    pub fn resume(&mut self, cluster: Option<&str>) -> Result<(), Problem> {
        let was_paused = self.leadership.leases.with_pauses(|shared| {
            let was_paused = shared.own.get(cluster).is_some();
            shared.own.set(cluster, None);
            was_paused
        });
        if was_paused {
            self.take_up_pauses();
            return Ok(());
        }
        self.check_is_known(cluster)?;
        self.check_leads()?;
        let named = cluster.map(|name| Scope::Cluster(name.to_owned()));
        let reports = self.workers.reports().into_iter();
        let halts: Vec<_> = reports
            .filter(|(scope, ..)| named.as_ref().is_none_or(|named| named == scope))
            .flat_map(|(_, report, _)| report)
            .flat_map(|report| report.halts)
            .collect();
        let now = self.context.clock.now();
        self.emit_for(cluster, EventKind::Resumed);
        self.update_operator_state(None, |operator_state| {
            let clusters = &mut operator_state.cluster_resumes;
            let resumes = match cluster {
                Some(name) => clusters.entry(name.to_owned()).or_default(),
                None => {
                    for resumes in clusters.values_mut() {
                        resumes.resumed = None;
                    }
                    &mut operator_state.resumes
                }
            };
            resumes.resumed = Some(now);
            resumes.lifted.extend(halts);
            let excess = resumes.lifted.len().saturating_sub(LIFTED_HALTS);
            resumes.lifted.drain(..excess);
        });
        Ok(())
    }

    /// Stores and announces what has changed in the pauses, here or on another daemon.
    pub(super) fn take_up_pauses(&mut self) {
        let shared = self.leadership.leases.with_pauses(|shared| shared.clone());
        let before = std::mem::replace(&mut self.operator_state.pauses, shared.clone());
        if before == shared {
            return;
        }
        self.operator_state.paused = shared.own.site.is_some();
        self.context
            .journal
            .set_operator_state(&self.operator_state);
        for (cluster, pause) in shared.own.iter() {
            if before.own.get(cluster) != Some(pause) {
                let reason = pause.reason.clone();
                self.emit_for(cluster, EventKind::Paused { reason });
            }
        }
        for (cluster, _) in before.own.iter() {
            if shared.own.get(cluster).is_none() {
                self.emit_for(cluster, EventKind::Resumed);
            }
        }
        if before.own != shared.own {
            self.update_workers();
        }
    }

    /// Only a change that is listed now can be approved, so that nobody agrees to what they have
    /// not seen. Tells whether it was rewritten history, which takes a fetch to be applied.
    pub fn approve(&mut self, id: &str, is_urgent: bool) -> Result<bool, Problem> {
        let approved = Some(EventKind::Approved { id: id.to_owned() });
        if let Some(rewrite) = self
            .git_state
            .rejected
            .clone()
            .filter(|rejected| rejected.id.as_deref() == Some(id))
        {
            self.update_operator_state(approved, |operator_state| {
                operator_state.accepted_rewrite = Some(rewrite.commit);
                operator_state.overruled = operator_state.last_good_commit.clone();
            });
            return Ok(true);
        }
        self.check_leads()?;
        let own = self.git_state.applied.as_ref().map(|it| it.commit.as_str());
        if let Some(applied) = self
            .leadership
            .ahead()
            .filter(|it| overrule_id(it, own) == id)
        {
            self.update_operator_state(approved, |operator_state| {
                operator_state.overruled = Some(applied)
            });
            return Ok(false);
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
                .extend([id.to_owned()]);
            operator_state
                .urgent
                .extend(is_urgent.then(|| id.to_owned()));
        };
        self.update_operator_state(approved, approve);
        Ok(false)
    }

    fn check_is_known(&self, cluster: Option<&str>) -> Result<(), Problem> {
        match (cluster, &self.git_state.applied) {
            (None, _) => Ok(()),
            (Some(name), Some(applied)) => applied.desired.cluster(name).map(drop),
            (Some(name), None) => Err(Problem::new(format!(
                "no commit is applied, so the daemon knows no cluster `{name}`"
            ))
            .hint("`kedge pause` stops every cluster")),
        }
    }

    /// A standby would keep the order, and carry it out at some takeover long after.
    pub(super) fn check_leads(&self) -> Result<(), Problem> {
        match self.leadership.leases.other_leader() {
            Some(leader) => Err(Problem::new(format!(
                "this daemon stands by, and {} leads",
                leader.name
            ))
            .hint("run the command there")),
            None => Ok(()),
        }
    }

    fn emit_for(&self, cluster: Option<&str>, what: EventKind) {
        self.context.emit(&Event {
            time: self.context.clock.now(),
            scope: cluster.map(|name| Scope::Cluster(name.to_owned())),
            commit: self.git_state.applied.as_ref().map(|it| it.commit.clone()),
            object: None,
            what,
        });
    }
}
