//! Follows the branch, and keeps the last good commit in force while the newest is invalid or out of reach.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::model::{Desired, Event, FindingKind, Happening};
use crate::problem::{Problem, Problems};
use crate::reconcile::Context;
use crate::sops::Keys;
use crate::source::{Snapshot, Source};
use crate::spec;

/// Asked at every load, so that a replaced key needs no restart.
pub type FindKeys = Arc<dyn Fn() -> Result<Keys, Problem> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Tracked {
    pub enforced: Option<Enforced>,
    pub rejected: Option<Rejected>,
    pub unreachable: Option<Problem>,
}

#[derive(Clone)]
pub struct Enforced {
    pub commit: String,
    pub summary: String,
    pub desired: Arc<Desired>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rejected {
    pub commit: String,
    pub errors: Problems,
}

pub struct Tracker {
    pub source: Source,
    find_keys: FindKeys,
    context: Arc<Context>,
    tracked: Mutex<Tracked>,
}

impl Tracker {
    pub fn new(source: Source, find_keys: FindKeys, context: Arc<Context>) -> Self {
        Self { source, find_keys, context, tracked: Mutex::default() }
    }

    /// Fetches, and hands the outcome to `adopt` before another refresh can begin.
    pub async fn refresh(&self, last_good: Option<String>, adopt: impl FnOnce(Tracked)) {
        let mut tracked = self.tracked.lock().await;
        let head = self.source.fetch().await;
        self.note_reach(&mut tracked, head.as_ref().err());
        if let Ok(head) = head {
            self.consider(&mut tracked, head).await;
        }
        if let Some(commit) = last_good.filter(|_| tracked.enforced.is_none())
            && let Ok(snapshot) = self.source.at(&commit).await
            && let Ok(enforced) = self.load(snapshot).await
        {
            self.enforce(&mut tracked, enforced);
        }
        adopt(tracked.clone());
    }

    fn note_reach(&self, tracked: &mut Tracked, problem: Option<&Problem>) {
        match (std::mem::replace(&mut tracked.unreachable, problem.cloned()), problem) {
            (told, Some(problem)) if told.as_ref() != Some(problem) => {
                self.emit(None, Happening::Alert { kind: FindingKind::Unreadable, problem: problem.clone() });
            }
            (Some(told), None) => self.emit(None, Happening::Resolved { what: told.message }),
            _ => {}
        }
    }

    async fn consider(&self, tracked: &mut Tracked, head: Snapshot) {
        let (commit, told) = (head.commit.clone(), tracked.rejected.take());
        if tracked.enforced.as_ref().is_some_and(|enforced| enforced.commit == commit) {
            return;
        }
        match self.load(head).await {
            Ok(enforced) => self.enforce(tracked, enforced),
            Err(errors) => {
                let rejected = tracked.rejected.insert(Rejected { commit, errors });
                for problem in rejected.errors.0.iter().filter(|_| told.as_ref() != Some(rejected)) {
                    self.emit(Some(&rejected.commit), Happening::Rejected { problem: problem.clone() });
                }
            }
        }
    }

    async fn load(&self, Snapshot { commit, summary, tree }: Snapshot) -> Result<Enforced, Problems> {
        let find_keys = self.find_keys.clone();
        let desired = tokio::task::spawn_blocking(move || spec::load(&tree, &find_keys()?)).await;
        let desired = desired.map_err(|_| Problem::new("reading this commit ran into a bug in kedge"))??;
        Ok(Enforced { commit, summary, desired: Arc::new(desired) })
    }

    fn enforce(&self, tracked: &mut Tracked, enforced: Enforced) {
        self.emit(Some(&enforced.commit), Happening::Commit { summary: enforced.summary.clone() });
        for problem in enforced.desired.warnings.iter().cloned() {
            self.emit(Some(&enforced.commit), Happening::Alert { kind: FindingKind::Notice, problem });
        }
        tracked.enforced = Some(enforced);
    }

    fn emit(&self, commit: Option<&String>, what: Happening) {
        self.context.emit(&Event {
            time: self.context.clock.now(),
            scope: None,
            commit: commit.cloned(),
            object: None,
            what,
        });
    }
}
