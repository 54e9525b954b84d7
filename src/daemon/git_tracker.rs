//! Follows the branch, and keeps to the last good commit while the newest is refused or out of
//! reach.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::lease::History;
use crate::reconcile::Context;
use crate::report::Rejected;
use crate::source::{FetchError, Revision, Source};
use kedge_base::problem::{Problem, Problems};
use kedge_io::journal::OperatorState;
use kedge_model::{AlertState, Desired, EventKind, FindingKind, digest};
use kedge_sops::Keys;

/// Asked at every load, so that a replaced key needs no restart.
pub type FindKeys = Arc<dyn Fn() -> Result<Keys, Problem> + Send + Sync>;

#[derive(Clone, Default)]
pub struct GitState {
    pub applied: Option<AppliedRevision>,
    pub rejected: Option<Rejected>,
    pub unreachable: AlertState,
}

#[derive(Clone)]
pub struct AppliedRevision {
    pub commit: String,
    pub parent: Option<String>,
    pub summary: String,
    pub desired: Arc<Desired>,
    pub history: Arc<dyn History>,
}

pub struct GitTracker {
    find_keys: FindKeys,
    context: Arc<Context>,
    git_state: Mutex<GitState>,
}

impl GitTracker {
    pub fn new(find_keys: FindKeys, context: Arc<Context>) -> Self {
        Self {
            find_keys,
            context,
            git_state: Mutex::default(),
        }
    }

    /// Fetches, and hands the outcome to `adopt` before another refresh can begin.
    pub async fn refresh(&self, source: &Source, on_fetched: impl FnOnce(GitState)) {
        let mut git_state = self.git_state.lock().await;
        let head = source.fetch().await;
        let operator_state = self.context.journal.operator_state();
        let is_applied = |commit: &String| {
            git_state
                .applied
                .as_ref()
                .is_some_and(|it| it.commit == *commit)
        };
        let (outcome, unreachable) = match head {
            Ok(head) if is_applied(&head.commit) => (Some(Ok(None)), None),
            Ok(head) => (
                Some(
                    self.check_and_load(source, head, &operator_state)
                        .await
                        .map(Some),
                ),
                None,
            ),
            Err(FetchError {
                commit: Some(commit),
                problem,
            }) => (
                Some(Err(Rejected {
                    commit,
                    errors: problem.into(),
                    id: None,
                })),
                None,
            ),
            Err(FetchError {
                commit: None,
                problem,
            }) => (None, Some(problem)),
        };
        let event = git_state
            .unreachable
            .set(FindingKind::Unreadable, unreachable);
        if let Some(what) = event {
            self.context.announce(
                Some("git"),
                operator_state.last_good_commit.as_deref(),
                what,
            );
        }
        if let Some(outcome) = outcome {
            self.note_rejection(&mut git_state, outcome.as_ref().err());
            if let Ok(Some(applied)) = outcome {
                self.mark_applied(&mut git_state, applied);
            }
        }
        if let Some(commit) = operator_state.last_good_commit
            && git_state.applied.is_none()
            && let Ok(revision) = source.at(&commit).await
            && let Ok(applied) = self.load(source, revision).await
        {
            self.mark_applied(&mut git_state, applied);
        }
        on_fetched(git_state.clone());
    }

    async fn check_and_load(
        &self,
        source: &Source,
        head: Revision,
        operator_state: &OperatorState,
    ) -> Result<AppliedRevision, Rejected> {
        let commit = head.commit.clone();
        let rejected = |errors: Problems| Rejected {
            commit: commit.clone(),
            errors,
            id: None,
        };
        let mut follows = false;
        for trusted in operator_state
            .last_good_commit
            .iter()
            .chain(&operator_state.accepted_rewrite)
        {
            follows |= source
                .descends(&commit, trusted)
                .await
                .map_err(|problem| rejected(problem.into()))?;
        }
        if let Some(last) = operator_state.last_good_commit.as_ref()
            && !follows
        {
            let id = digest(["rewrite", last, &commit]);
            let problem = Problem::new(format!(
                "history was rewritten: it does not follow from {last:.8}"
            ))
            .hint(format!("if that was meant, run `kedge approve {id}`"));
            return Err(Rejected {
                id: Some(id),
                ..rejected(problem.into())
            });
        }
        self.load(source, head).await.map_err(rejected)
    }

    fn note_rejection(&self, git_state: &mut GitState, rejected: Option<&Rejected>) {
        match (
            std::mem::replace(&mut git_state.rejected, rejected.cloned()),
            rejected,
        ) {
            (previous, Some(rejected)) if previous.as_ref() != Some(rejected) => {
                for problem in rejected.errors.0.iter().cloned() {
                    self.context.announce(
                        None,
                        Some(&rejected.commit),
                        EventKind::Rejected { problem },
                    );
                }
            }
            (Some(Rejected { commit, .. }), None) => {
                let what = format!("commit {commit:.8} was rejected");
                self.context
                    .announce(None, Some(&commit), EventKind::Resolved { what });
            }
            _ => {}
        }
    }

    async fn load(
        &self,
        source: &Source,
        Revision {
            commit,
            parent,
            summary,
            tree,
        }: Revision,
    ) -> Result<AppliedRevision, Problems> {
        let find_keys = self.find_keys.clone();
        let desired =
            tokio::task::spawn_blocking(move || kedge_spec::load(&tree, &find_keys()?)).await;
        let desired =
            desired.map_err(|_| Problem::new("reading this commit ran into a bug in kedge"))??;
        Ok(AppliedRevision {
            history: source.history(&commit),
            commit,
            parent,
            summary,
            desired: Arc::new(desired),
        })
    }

    fn mark_applied(&self, git_state: &mut GitState, applied: AppliedRevision) {
        let announce = |what| self.context.announce(None, Some(&applied.commit), what);
        announce(EventKind::Commit {
            summary: applied.summary.clone(),
        });
        for problem in applied.desired.warnings.iter().cloned() {
            announce(EventKind::Alert {
                kind: FindingKind::Notice,
                problem,
            });
        }
        git_state.applied = Some(applied);
    }
}
