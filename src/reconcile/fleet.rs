//! Where the reconcilers of a process post their standings for each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use kedge_io::journal::Resumes;
use kedge_model::{Desired, Fleet, Plan, RunOptions, Scope};
use tokio::sync::watch;

use super::Input;

#[derive(Default)]
pub struct Board {
    posts: Mutex<Posts>,
    /// Counts the posts that had news for the other clusters.
    revision: watch::Sender<u64>,
}

#[derive(Default)]
struct Posts {
    fleet: Fleet,
    /// What each standing was planned from.
    inputs: BTreeMap<Scope, Premise>,
}

/// An input as all reconcilers have it, before each adds what holds for its own scope.
#[derive(Clone, Default)]
pub struct Premise {
    desired: Weak<Desired>,
    options: RunOptions,
    paused_clusters: BTreeSet<String>,
    resumes: BTreeMap<String, Resumes>,
}

impl Premise {
    pub fn of(input: &Input) -> Self {
        Self {
            desired: Arc::downgrade(&input.desired),
            options: input.options.clone(),
            paused_clusters: input.paused_clusters.clone(),
            resumes: input.resumes.clone(),
        }
    }

    fn is(&self, other: &Self) -> bool {
        self.desired.ptr_eq(&other.desired)
            && self.options == other.options
            && self.paused_clusters == other.paused_clusters
            && self.resumes == other.resumes
    }
}

impl Board {
    /// Plans, and posts the plan's standing. No other plan comes between the two, so two clusters
    /// never both take themselves for the first. Also gives the revision that the plan knows.
    pub fn plan(
        &self,
        scope: &Scope,
        premise: &Premise,
        plan: impl FnOnce(&Fleet) -> Plan,
    ) -> (Plan, u64) {
        let Posts { fleet, inputs } = &mut *self.posts();
        for (scope, standing) in &mut fleet.0 {
            standing.is_current = inputs[scope].is(premise);
        }
        let plan = plan(fleet);

        let mut standing = plan.standing.clone();
        standing.is_current = true;
        let before = fleet.0.get(scope);
        // The VMs of a cluster that has left Git stay as they were last seen.
        if let (Scope::Proxmox(_), Some(before), true) = (scope, before, plan.proxmox_unreachable) {
            standing.trials = before.trials.clone();
        }
        if before.is_none_or(|before| before.differs_from(&standing)) {
            self.revision.send_modify(|revision| *revision += 1);
        }
        fleet.0.insert(scope.clone(), standing);
        inputs.insert(scope.clone(), premise.clone());
        (plan, self.revision())
    }

    /// For a new reconciler, whose steady clock is not the last one's.
    pub fn forget(&self, scope: &Scope) {
        self.posts().fleet.0.remove(scope);
    }

    pub fn revision(&self) -> u64 {
        *self.revision.borrow()
    }

    /// Ends once there is news since a revision.
    pub async fn news_since(&self, known: u64) {
        let mut revisions = self.revision.subscribe();
        let _ = revisions.wait_for(|revision| *revision != known).await;
    }

    fn posts(&self) -> MutexGuard<'_, Posts> {
        self.posts.lock().expect("no holder panics")
    }
}

/// The reconcilers of one `apply`, each with the revision at which it has nothing left to do but to
/// wait for another cluster.
pub struct Idlers(Mutex<BTreeMap<Scope, Option<u64>>>);

impl Idlers {
    pub fn of(scopes: &[Scope]) -> Self {
        Self(Mutex::new(
            scopes.iter().map(|scope| (scope.clone(), None)).collect(),
        ))
    }

    pub fn set_idle_at(&self, scope: &Scope, revision: Option<u64>) {
        self.all().insert(scope.clone(), revision);
    }

    pub fn leave(&self, scope: &Scope) {
        self.all().remove(scope);
    }

    /// Each has seen all the news, so waiting longer changes nothing.
    pub fn is_idle(&self, board: &Board) -> bool {
        let latest = Some(board.revision());
        self.all().values().all(|revision| *revision == latest)
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<Scope, Option<u64>>> {
        self.0.lock().expect("no holder panics")
    }
}
