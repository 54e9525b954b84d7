//! The lease as `plan` and `apply` meet it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{DEFAULT_DURATION, History, Identity, Leases, Standing, Tenure, Wish};
use crate::reconcile::{self, Context, Input};
use kedge_base::problem::Problem;
use kedge_model::{Action, Blocker, Desired, NoLease, Plan, Scope, digest};

/// What a person must approve to have `own` applied over a commit that it does not follow from.
pub fn overrule_id(recorded: &str, own: Option<&str>) -> String {
    digest(["overrule", recorded, own.unwrap_or_default()])
}

pub fn lacking_privilege(proxmox: &str) -> Problem {
    Problem::new(format!(
        "the token of {proxmox} may not write the lease, so nothing keeps out a kedge on another machine"
    ))
    .hint("it lacks Mapping.Modify on /mapping/usb; run `pveum role modify Kedge --append 1 --privs Mapping.Modify`")
}

/// What the leases of a site say to a command. Reading them writes nothing.
pub struct Survey {
    desired: Arc<Desired>,
    history: Arc<dyn History>,
    standings: Vec<Standing>,
    /// A holder that has renewed of late.
    writer: Option<Tenure>,
    overruled: Option<String>,
}

impl Survey {
    pub async fn take(
        context: &Arc<Context>,
        identity: Identity,
        input: &Input,
        history: Arc<dyn History>,
    ) -> Self {
        let mut survey = Self {
            desired: input.desired.clone(),
            history,
            standings: Vec::new(),
            writer: None,
            overruled: None,
        };
        let leases = Leases::new(context.clone(), identity, None);
        leases.set_wish(survey.wish(false));
        survey.standings = leases.look_at_all().await.into_values().collect();
        let is_recent = |writer: &&Tenure| {
            let age = (context.clock.now() - writer.renewed).abs();
            age.to_std().is_ok_and(|age| age < writer.duration())
        };
        let mut writers = survey.standings.iter().flat_map(|it| &it.writer);
        survey.writer = writers.find(is_recent).cloned();
        let is_approved = |commit: &&String| {
            let id = overrule_id(commit, survey.history.commit());
            input.options.approved.contains(&id)
        };
        let mut ahead = survey.standings.iter().flat_map(|it| &it.ahead);
        survey.overruled = ahead.find(is_approved).cloned();
        survey
    }

    fn wish(&self, writes: bool) -> Wish {
        Wish {
            desired: self.desired.clone(),
            history: self.history.clone(),
            proxmoxes: self.desired.proxmox.keys().cloned().collect(),
            leads: false,
            writes,
            overruled: self.overruled.clone(),
            halted: BTreeSet::new(),
            duration: DEFAULT_DURATION,
        }
    }

    /// A pause of the site makes way for a command. A pause of one cluster holds for it too.
    pub fn paused_clusters(&self) -> impl Iterator<Item = &String> {
        self.standings
            .iter()
            .flat_map(|it| it.pauses.clusters.keys())
    }

    pub fn check_nobody_writes(&self) -> Result<(), Problem> {
        self.writer.as_ref().map_or(Ok(()), |it| Err(held_by(it)))
    }

    pub fn check_is_current(&self) -> Result<(), Problem> {
        let mut ahead = self.standings.iter().flat_map(|it| &it.ahead);
        match ahead.find(|commit| self.overruled.as_ref() != Some(commit)) {
            Some(commit) => Err(self.behind(commit)),
            None => Ok(()),
        }
    }

    fn behind(&self, applied: &str) -> Problem {
        let own = self.history.commit();
        let id = overrule_id(applied, own);
        let (fault, remedy) = match own {
            Some(own) => (
                format!("this checkout, at {own:.8}, is behind it or has diverged from it"),
                "pull or rebase first, and fetch all history into a shallow clone",
            ),
            None => (
                "this folder has no commit to compare it with".to_owned(),
                "run kedge in a clone of the site's repository",
            ),
        };
        Problem::new(format!("commit {applied:.8} has been applied, and {fault}")).hint(format!(
            "{remedy}; to go back on purpose, or after history was rewritten, run `kedge apply --approve {id}`"
        ))
    }

    /// Applies, and holds the leases only if there comes to be something to write.
    pub async fn apply(
        &self,
        context: &Arc<Context>,
        identity: Identity,
        (mut input, scopes): (Input, Vec<Scope>),
        planned: &[(Scope, Plan)],
        warn: impl Fn(&Problem),
    ) -> Result<Vec<(Scope, Plan)>, Problem> {
        let leases = Leases::new(context.clone(), identity, None);
        leases.set_wish(self.wish(false));
        input.leases = Some(leases.clone());
        if !has_write(planned) {
            let remaining = reconcile::apply(context, &input, scopes.clone()).await;
            if !has_write(&remaining) {
                return Ok(remaining);
            }
        }
        leases.set_wish(self.wish(true));
        let outcome = match self.acquire(&leases, warn).await {
            Ok(()) => Ok(reconcile::apply(context, &input, scopes).await),
            Err(problem) => Err(problem),
        };
        leases.release().await;
        outcome
    }

    /// Waits out a holder that has died, and gives up on one that is seen to renew. A Proxmox that
    /// cannot be reached holds up only its own clusters.
    async fn acquire(&self, leases: &Leases, warn: impl Fn(&Problem)) -> Result<(), Problem> {
        let mut awaited: Option<Vec<Tenure>> = None;
        loop {
            let standings = leases.look_at_all().await;
            if let Some(commit) = standings.values().find_map(|it| it.ahead.as_ref()) {
                return Err(self.behind(commit));
            }
            let is_held = |it: &&Standing| matches!(it.fence, Err(NoLease::HeldBy(_)));
            let held = standings.values().filter(is_held);
            let holders: Vec<_> = held.filter_map(|it| it.writer.clone()).collect();
            let Some(first) = holders.first() else {
                for (name, _) in standings.iter().filter(|(_, it)| it.is_forbidden) {
                    warn(&lacking_privilege(name));
                }
                return Ok(());
            };
            let awaited = awaited.get_or_insert_with(|| {
                warn(&Problem::new(format!(
                    "{} holds the lease, and seems to be down; waiting {} to be sure",
                    first.name,
                    humantime::format_duration(first.duration())
                )));
                holders.clone()
            });
            if let Some(renewed) = holders.iter().find(|it| !awaited.contains(it)) {
                return Err(held_by(renewed));
            }
            leases.next_look().await;
        }
    }
}

fn held_by(writer: &Tenure) -> Problem {
    Problem::new(format!("{} holds the lease, and leads this site", writer.name)).hint(format!(
        "push the change instead, or run `kedge pause` on a daemon's machine first; if it has died, try again in {}",
        humantime::format_duration(writer.duration())
    ))
}

/// Whether a step is ready, or lacks nothing but the lease.
pub fn has_write(plans: &[(Scope, Plan)]) -> bool {
    let mut changes = plans.iter().flat_map(|(_, plan)| &plan.changes);
    changes.any(|change| {
        change.action != Action::Snapshot && matches!(change.blocker(), None | Some(Blocker::Lease))
    })
}
