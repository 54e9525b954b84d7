//! What the daemon asks of the leases, and what it tells people of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::AppliedRevision;
use crate::lease::command::{lacking_privilege, overrule_id};
use crate::lease::{Leases, Standing, Wish};
use kedge_base::problem::Problem;
use kedge_io::journal::{Journal, OperatorState};
use kedge_model::{
    AlertState, Desired, EventKind, FindingKind, Mode, NoLease, Policy, ProxmoxSpec,
};

/// A standby often fetches a commit first. Its leader gets this long to fetch it too.
const LONGEST_LAG: Duration = Duration::from_secs(300);

pub struct Leadership {
    pub leases: Arc<Leases>,
    pub mode: Mode,
    pub duration: Duration,
    wished: Option<Terms>,
    /// What was last announced.
    role: Option<EventKind>,
    /// The Proxmoxes on which this daemon could not write at the last look.
    barred: BTreeSet<String>,
    lagging_since: Option<Instant>,
    forbidden: AlertState,
    behind: AlertState,
    failure: AlertState,
    lag: AlertState,
}

/// The part of a wish that changes between commits.
#[derive(PartialEq)]
struct Terms {
    leads: bool,
    writes: bool,
    halted: BTreeSet<String>,
}

/// How the daemon stands with this machine's own lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Lock {
    /// By the daemon, or by a step that has yet to end.
    Held,
    Released,
    Refused,
}

impl Leadership {
    pub fn new(leases: Arc<Leases>, mode: Mode, duration: Duration) -> Self {
        Self {
            leases,
            mode,
            duration,
            wished: None,
            role: None,
            barred: BTreeSet::new(),
            lagging_since: None,
            forbidden: AlertState::default(),
            behind: AlertState::default(),
            failure: AlertState::default(),
            lag: AlertState::default(),
        }
    }

    fn standings(&self) -> impl Iterator<Item = (String, Standing)> {
        let standings = self.leases.standings().into_iter();
        standings.filter_map(|(name, standing)| Some((name, standing?)))
    }

    /// Every lease has been asked for once, so it is known whether another daemon leads.
    pub fn has_looked(&self) -> bool {
        self.leases.standings().values().all(Option::is_some)
    }

    /// Makes the next call of `wish` go through, whatever it says.
    pub fn forget_wish(&mut self) {
        self.wished = None;
    }

    pub fn wish(
        &mut self,
        applied: &AppliedRevision,
        lock: Lock,
        operator_state: &OperatorState,
        journal: &(dyn Journal + 'static),
    ) {
        let desired = &applied.desired;
        let halted = desired
            .clusters
            .values()
            .filter(|it| journal.holds_halt(it));
        let terms = Terms {
            // The daemon that has the lock could not write under this one's lead.
            leads: lock != Lock::Refused || self.standings().any(|(_, it)| it.is_leader),
            writes: lock == Lock::Held,
            halted: halted.map(|cluster| cluster.name.clone()).collect(),
        };
        if self.wished.as_ref() == Some(&terms) {
            return;
        }
        // An adoption goes through in observe mode, once it is approved.
        let may_write = |proxmox: &&Arc<ProxmoxSpec>| {
            self.mode == Mode::Enforce
                && (is_enforced(desired, proxmox) || !operator_state.approved.is_empty())
        };
        let proxmoxes = desired.proxmox.values().filter(may_write);
        self.leases.set_wish(Wish {
            desired: desired.clone(),
            history: applied.history.clone(),
            proxmoxes: proxmoxes.map(|proxmox| proxmox.name.clone()).collect(),
            leads: terms.leads,
            writes: terms.writes,
            overruled: operator_state.overruled.clone(),
            halted: terms.halted.clone(),
            duration: self.duration,
        });
        self.wished = Some(terms);
    }

    /// Gives what is to be announced since the last call, and whether the workers should look
    /// again.
    pub fn review(&mut self, commit: &str) -> (Vec<EventKind>, bool) {
        let standings: Vec<_> = self.standings().collect();
        let leader = self.leases.other_leader();
        let role = match &leader {
            Some(leader) => Some(EventKind::Standby {
                leader: leader.name.clone(),
            }),
            None => (standings.iter().any(|(_, it)| it.is_leader)).then_some(EventKind::Leading),
        };
        let was_standby = matches!(self.role, Some(EventKind::Standby { .. }));
        let mut events = Vec::from_iter(role.clone().filter(|_| role != self.role));
        self.role = role;

        let barred = standings.iter().filter(|(_, it)| it.fence.is_err());
        let barred: BTreeSet<_> = barred.map(|(name, _)| name.clone()).collect();
        let wakes = was_standby != leader.is_some() || !self.barred.is_subset(&barred);
        self.barred = barred;

        let forbidden = standings.iter().find(|(_, it)| it.is_forbidden);
        let forbidden = forbidden.map(|(name, _)| lacking_privilege(name));
        events.extend(self.forbidden.set(FindingKind::Notice, forbidden));
        let behind = self.ahead().filter(|_| self.leases.wants_to_write());
        let behind = behind.map(|applied| behind_problem(&applied, commit));
        events.extend(self.behind.set(FindingKind::Refused, behind));
        let failure = standings.iter().find_map(|(name, it)| {
            let Problem { message, hint, .. } = it.failure.clone()?;
            let message = format!("{name}: {}", NoLease::Failed(message));
            Some(Problem {
                hint,
                ..Problem::new(message)
            })
        });
        events.extend(self.failure.set(FindingKind::Failed, failure));

        let lag = self.lag_problem(commit);
        if let (Some(problem), None) = (&lag, self.lagging_since) {
            tracing::warn!(object = "lease", "{}", problem.message);
        }
        self.lagging_since =
            (lag.as_ref()).map(|_| self.lagging_since.unwrap_or_else(Instant::now));
        let is_long = self
            .lagging_since
            .is_some_and(|at| at.elapsed() > LONGEST_LAG);
        events.extend(self.lag.set(FindingKind::Notice, lag.filter(|_| is_long)));
        (events, wakes)
    }

    /// The applied commit that this daemon's own does not follow from.
    pub fn ahead(&self) -> Option<String> {
        self.standings().find_map(|(_, standing)| standing.ahead)
    }

    pub fn has_recorded(&self, commit: &str) -> bool {
        let standings = self.leases.standings();
        let is_recorded = |it: &Standing| it.recorded_commit.as_deref() == Some(commit);
        !standings.is_empty()
            && standings
                .values()
                .all(|it| it.as_ref().is_some_and(is_recorded))
    }

    /// A daemon, here or elsewhere, has yet to give up the right to write.
    pub fn is_a_daemon_writing(&self) -> bool {
        self.standings()
            .any(|(_, Standing { writer, leader, .. })| {
                writer.is_some_and(|writer| {
                    self.leases.is_own(&writer)
                        || leader.is_some_and(|leader| leader.id == writer.id)
                })
            })
    }

    /// This daemon too.
    pub fn leader(&self) -> Option<String> {
        let leads = self.standings().any(|(_, standing)| standing.is_leader);
        let other = self.leases.other_leader().map(|leader| leader.name);
        other.or(leads.then(|| self.leases.name().to_owned()))
    }

    fn lag_problem(&self, commit: &str) -> Option<Problem> {
        let lagging = self.standings().filter(|(_, it)| it.is_leader_behind);
        let leader = lagging.filter_map(|(_, standing)| standing.leader).next()?;
        let problem = Problem::new(format!(
            "this standby has commit {commit:.8}, and its leader, {}, is still at {:.8}",
            leader.name,
            leader.commit.unwrap_or_default()
        ));
        Some(problem.hint(
            "run `kedge status` there; if it cannot fetch, stop it, and this daemon takes over",
        ))
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        [&self.behind, &self.failure]
            .into_iter()
            .flat_map(AlertState::problem)
    }

    pub fn warnings(&self, commit: &str, operator_state: &OperatorState) -> Vec<Problem> {
        let is_unshared = |(_, it): &(String, Standing)| {
            it.pauses != operator_state.pauses.own && matches!(it.fence, Err(NoLease::Failed(_)))
        };
        let unshared = self.standings().find(is_unshared).map(|(name, _)| {
            Problem::new(format!(
                "the last pause or resume has not reached the lease of {name}, so other daemons do not know of it"
            ))
        });
        let forbidden = self.forbidden.problem().cloned();
        [forbidden, self.lag_problem(commit), unshared]
            .into_iter()
            .flatten()
            .collect()
    }
}

/// Whether Git has kedge write anything under this Proxmox's lease.
fn is_enforced(desired: &Desired, proxmox: &ProxmoxSpec) -> bool {
    let is_first = desired.proxmox.keys().next() == Some(&proxmox.name);
    let metal = desired
        .clusters
        .values()
        .filter(|it| is_first && it.proxmox.is_none());
    let policies: Vec<_> = (desired.clusters_on(&proxmox.name).chain(metal))
        .map(|cluster| &cluster.policy)
        .collect();
    let has_own_work = policies.is_empty()
        || !(proxmox.vms.is_empty() && proxmox.sdn.0.is_empty() && proxmox.ceph_pools.is_empty());
    policies.into_iter().any(Policy::enforces_any_layer)
        || has_own_work
            && !proxmox
                .policy
                .observe_only_layers
                .contains(&kedge_model::Layer::Proxmox)
}

fn behind_problem(applied: &str, own: &str) -> Problem {
    Problem::new(format!(
        "commit {applied:.8} has been applied, and this daemon's, {own:.8}, is behind it or has diverged from it, so it writes nothing"
    ))
    .hint(format!(
        "check that its source has that commit; if history was rewritten on purpose, run `kedge approve {}`",
        overrule_id(applied, Some(own))
    ))
}
