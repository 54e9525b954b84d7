//! What happened, for logs and the journal. The journal stores these as JSON, so variants and
//! fields only get added.

use serde::{Deserialize, Serialize};

use super::{Action, Blocker, Cause, Field, FindingKind, Impact, Scope};
use kedge_base::Time;
use kedge_base::problem::Problem;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
    #[serde(flatten)]
    pub what: EventKind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum EventKind {
    Commit {
        summary: String,
    },
    /// A commit is invalid, and the last good one stays enforced.
    Rejected {
        problem: Problem,
    },
    /// One field differs from Git, and no commit is known to have caused that.
    Drift {
        field: String,
        wanted: Option<String>,
        found: Option<String>,
        cause: Cause,
        /// The Proxmox user who did it, where the cluster's log tells.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        by: Option<String>,
    },
    Planned {
        action: Action,
        impact: Impact,
        fields: Vec<Field>,
    },
    Waiting {
        action: Action,
        on: Blocker,
        reason: String,
    },
    Step {
        action: Action,
        step: String,
    },
    Failed {
        action: Action,
        error: String,
    },
    /// Drift has ended through kedge's doing.
    Corrected {
        action: Action,
    },
    Applied {
        action: Action,
    },
    /// A difference or an alert has ended without kedge's doing.
    Resolved {
        what: String,
    },
    Alert {
        kind: FindingKind,
        problem: Problem,
    },
    Paused {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Resumed,
    /// This daemon has become the one that writes.
    Leading,
    Standby {
        leader: String,
    },
    Reloaded,
    Approved {
        id: String,
    },
    Ordered {
        chore: crate::Chore,
        nodes: Vec<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        cancelled: bool,
    },
}

/// A trouble that is announced when it starts and when it ends, however its wording changes in
/// between.
#[derive(Debug, Clone, Default)]
pub struct AlertState {
    told: Option<String>,
    problem: Option<Problem>,
}

impl AlertState {
    pub fn problem(&self) -> Option<&Problem> {
        self.problem.as_ref()
    }

    /// Gives what is to be announced.
    pub fn set(&mut self, kind: FindingKind, problem: Option<Problem>) -> Option<EventKind> {
        self.problem = problem.clone();
        match problem {
            None => self.told.take().map(|what| EventKind::Resolved { what }),
            Some(_) if self.told.is_some() => None,
            Some(problem) => {
                self.told = Some(problem.message.clone());
                Some(EventKind::Alert { kind, problem })
            }
        }
    }
}
