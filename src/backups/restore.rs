//! Choosing what a restore starts from.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use super::{Backups, Place};
use crate::reconcile::{self, Context, Input};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_io::snapshots::{Recovery, Snapshot};
use kedge_model::{Action, Scope};
use kedge_sops::Keys;

pub struct Chosen {
    pub recovery: Recovery,
    pub copy: String,
    pub taken: Option<Time>,
}

/// The control planes that a restore would have to erase first.
#[derive(Default)]
pub struct Remains {
    /// Of those changes.
    pub ids: BTreeSet<String>,
    pub answering: Vec<Ipv4Addr>,
}

impl Remains {
    pub async fn of(context: &Arc<Context>, input: &Input, cluster: &str) -> Self {
        let scopes = vec![Scope::Cluster(cluster.to_owned())];
        let (_, plan) = reconcile::plan(context, input, scopes).await.remove(0);
        let mut remains = Self::default();
        let erasures = plan.changes.iter().filter(|it| {
            it.action == Action::Replace && it.phase.is_none() && it.approval.is_none()
        });
        for change in erasures {
            remains.ids.extend(change.covered_by.clone());
            let node = plan
                .nodes
                .iter()
                .find(|node| Some(&*node.name) == change.object.node());
            remains.answering.extend(
                node.filter(|node| node.talos.is_some())
                    .and_then(|node| node.address),
            );
        }
        remains
    }
}

impl Backups<'_> {
    /// A member without a quorum may still hand out its data. Gives why not, for each that does not.
    pub async fn salvage(&self, remains: &Remains) -> Vec<Problem> {
        let talos = self.talos();
        let mut failures = Vec::new();
        for address in &remains.answering {
            if let Err(problem) = self.take_from(&talos, *address, Snapshot::SALVAGED).await {
                failures.push(Problem::new(format!(
                    "etcd's data on {address} cannot be saved: {problem}"
                )));
            }
        }
        failures
    }

    /// A damaged snapshot is never passed over for an older one unasked, since that loses data.
    pub async fn choose(&self, wanted: Option<&str>, keys: &Arc<Keys>) -> Result<Chosen, Problem> {
        if let Some(wanted) = wanted {
            let (places, taken) = self.find(wanted).await?;
            return self.first_whole(places, taken, keys).await;
        }
        // A member that was cut off long ago gives a new snapshot of old data.
        let mut best: Option<Chosen> = None;
        let revision = |chosen: &Chosen| chosen.recovery.contents.as_ref().map(|it| it.revision);
        for entry in self.whole_list().await? {
            let chosen = self
                .first_whole(entry.places().collect(), Some(entry.taken), keys)
                .await;
            let chosen = chosen.map_err(|mut problem| {
                let hint = format!(
                    "name another with --snapshot; `kedge snapshot list {}` shows them",
                    self.cluster.name
                );
                problem.hint.get_or_insert(hint);
                problem
            })?;
            if best
                .as_ref()
                .is_none_or(|best| revision(best) < revision(&chosen))
            {
                best = Some(chosen);
            }
            if Snapshot::parse(&entry.name)
                .and_then(|it| it.before)
                .as_deref()
                != Some(Snapshot::SALVAGED)
            {
                break;
            }
        }
        Ok(best.expect("the list is not empty"))
    }

    async fn first_whole(
        &self,
        places: Vec<Place>,
        taken: Option<Time>,
        keys: &Arc<Keys>,
    ) -> Result<Chosen, Problem> {
        let mut first_failure = None;
        for place in places {
            match self.open_whole(&place, keys).await {
                Ok(recovery) => {
                    return Ok(Chosen {
                        recovery,
                        copy: self.name_of(&place),
                        taken,
                    });
                }
                Err(problem) => drop(first_failure.get_or_insert(problem)),
            }
        }
        Err(first_failure.expect("a snapshot has a copy"))
    }
}
