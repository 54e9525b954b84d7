//! Follows the branch, and keeps to the last good commit while the newest is refused or out of reach.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::reconcile::Context;
use crate::report::Rejected;
use crate::source::{Snapshot, Source, Unfetched};
use kedge_base::problem::{Problem, Problems};
use kedge_io::journal::OperatorState;
use kedge_model::{AlertState, Desired, EventKind, FindingKind, digest};
use kedge_sops::Keys;

/// Asked at every load, so that a replaced key needs no restart.
pub type FindKeys = Arc<dyn Fn() -> Result<Keys, Problem> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Tracked {
    pub enforced: Option<Enforced>,
    pub rejected: Option<Rejected>,
    pub unreachable: AlertState,
}

#[derive(Clone)]
pub struct Enforced {
    pub commit: String,
    pub parent: Option<String>,
    pub summary: String,
    pub desired: Arc<Desired>,
}

pub struct Tracker {
    find_keys: FindKeys,
    context: Arc<Context>,
    tracked: Mutex<Tracked>,
}

impl Tracker {
    pub fn new(find_keys: FindKeys, context: Arc<Context>) -> Self {
        Self { find_keys, context, tracked: Mutex::default() }
    }

    /// Fetches, and hands the outcome to `adopt` before another refresh can begin.
    pub async fn refresh(&self, source: &Source, adopt: impl FnOnce(Tracked)) {
        let mut tracked = self.tracked.lock().await;
        let (head, operator_state) = (source.fetch().await, self.context.journal.operator_state());
        let is_in_force = |commit: &String| tracked.enforced.as_ref().is_some_and(|it| it.commit == *commit);
        let (verdict, unreachable) = match head {
            Ok(head) if is_in_force(&head.commit) => (Some(Ok(None)), None),
            Ok(head) => (Some(self.judge(source, head, &operator_state).await.map(Some)), None),
            Err(Unfetched { commit: Some(commit), problem }) => {
                (Some(Err(Rejected { commit, errors: problem.into(), id: None })), None)
            }
            Err(Unfetched { commit: None, problem }) => (None, Some(problem)),
        };
        let news = tracked.unreachable.set(FindingKind::Unreadable, unreachable);
        news.into_iter()
            .for_each(|what| self.context.announce(Some("git"), operator_state.last_good_commit.as_deref(), what));
        if let Some(verdict) = verdict {
            self.note_rejection(&mut tracked, verdict.as_ref().err());
            verdict.into_iter().flatten().for_each(|enforced| self.enforce(&mut tracked, enforced));
        }
        if let Some(commit) = operator_state.last_good_commit.filter(|_| tracked.enforced.is_none())
            && let Ok(snapshot) = source.at(&commit).await
            && let Ok(enforced) = self.load(snapshot).await
        {
            self.enforce(&mut tracked, enforced);
        }
        adopt(tracked.clone());
    }

    async fn judge(
        &self,
        source: &Source,
        head: Snapshot,
        operator_state: &OperatorState,
    ) -> Result<Enforced, Rejected> {
        let commit = head.commit.clone();
        let rejected = |errors: Problems| Rejected { commit: commit.clone(), errors, id: None };
        let mut follows = false;
        for trusted in operator_state.last_good_commit.iter().chain(&operator_state.accepted_rewrite) {
            follows |= source.descends(&commit, trusted).await.map_err(|problem| rejected(problem.into()))?;
        }
        if let Some(last) = operator_state.last_good_commit.as_ref().filter(|_| !follows) {
            let id = digest(["rewrite", last, &commit]);
            let problem = Problem::new(format!("history was rewritten: it does not follow from {last:.8}"))
                .hint(format!("if that was meant, run `kedge approve {id}`"));
            return Err(Rejected { id: Some(id), ..rejected(problem.into()) });
        }
        self.load(head).await.map_err(rejected)
    }

    fn note_rejection(&self, tracked: &mut Tracked, rejected: Option<&Rejected>) {
        match (std::mem::replace(&mut tracked.rejected, rejected.cloned()), rejected) {
            (told, Some(rejected)) if told.as_ref() != Some(rejected) => {
                for problem in rejected.errors.0.iter().cloned() {
                    self.context.announce(None, Some(&rejected.commit), EventKind::Rejected { problem });
                }
            }
            (Some(Rejected { commit, .. }), None) => {
                let what = format!("commit {commit:.8} was rejected");
                self.context.announce(None, Some(&commit), EventKind::Resolved { what });
            }
            _ => {}
        }
    }

    async fn load(&self, Snapshot { commit, parent, summary, tree }: Snapshot) -> Result<Enforced, Problems> {
        let find_keys = self.find_keys.clone();
        let desired = tokio::task::spawn_blocking(move || kedge_spec::load(&tree, &find_keys()?)).await;
        let desired = desired.map_err(|_| Problem::new("reading this commit ran into a bug in kedge"))??;
        Ok(Enforced { commit, parent, summary, desired: Arc::new(desired) })
    }

    fn enforce(&self, tracked: &mut Tracked, enforced: Enforced) {
        let announce = |what| self.context.announce(None, Some(&enforced.commit), what);
        announce(EventKind::Commit { summary: enforced.summary.clone() });
        for problem in enforced.desired.warnings.iter().cloned() {
            announce(EventKind::Alert { kind: FindingKind::Notice, problem });
        }
        tracked.enforced = Some(enforced);
    }
}
