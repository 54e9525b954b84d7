//! Why a change takes no step now. Each kind of reason is an enum of its own, and gives one value
//! of `waits.on`.

mod cluster;
mod health;
mod lease;
mod operator;
mod progress;
mod queued;

use std::time::Duration;

pub use cluster::OtherCluster;
pub use health::{Health, Unhealthy};
use kedge_base::Time;
use kedge_base::problem::Problem;
pub use lease::NoLease;
pub use operator::{Operator, OperatorHold};
pub use progress::Progress;
pub use queued::{Dependency, Queued};
use serde::{Deserialize, Serialize};
use thiserror::Error;

#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Wait {
    #[error(transparent)]
    Progress(#[from] Progress),
    #[error(transparent)]
    Queued(#[from] Queued),
    #[error(transparent)]
    Dependency(#[from] Dependency),
    #[error(transparent)]
    Health(#[from] Health),
    #[error(transparent)]
    Operator(#[from] Operator),
    #[error(transparent)]
    Cluster(#[from] OtherCluster),
    /// Git asks for something that kedge will not do. The plan also lists this as a finding.
    #[error("{}", .0.message)]
    Refused(Problem),
    #[error("{} grace period, in case someone is working on it", humantime::format_duration(*.0))]
    Grace(Duration),
    #[error("something keeps undoing it; the next try is at {}, or after `kedge resume`", .0.format("%H:%M:%SZ"))]
    Flapping(Time),
    #[error("the window opens {0}")]
    Window(String),
    #[error("{why}: run `kedge approve {id}`, or without a daemon `kedge {command}`")]
    Approval {
        why: String,
        id: String,
        command: String,
    },
    #[error("kedge is paused; `kedge resume` goes on")]
    Paused,
    #[error("{0} is paused; `kedge resume {0}` goes on")]
    ClusterPaused(String),
    #[error("the mode is `observe`")]
    Observing,
    #[error(transparent)]
    Lease(#[from] NoLease),
}

/// The kind of a wait, as `waits.on` and the metrics name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Blocker {
    Progress,
    #[serde(rename = "turn")]
    Queued,
    #[serde(rename = "supply")]
    Dependency,
    Health,
    Grace,
    #[serde(rename = "fight")]
    Flapping,
    Window,
    Approval,
    #[serde(rename = "person")]
    Operator,
    Paused,
    Observing,
    Lease,
    Cluster,
}

/// A wait that kedge acts on once it has lasted. Time spent waiting for anything else does not
/// count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Countdown {
    /// The node is down while the rest of its cluster is healthy.
    Repair,
    /// The check at this position of `policy.checks` fails.
    Check(usize),
    /// The node is healthy on its new config.
    Settle,
    /// The node's pods have left, and their volumes have not.
    Detach,
}

impl Wait {
    pub fn blocker(&self) -> Blocker {
        match self {
            Self::Progress(_) => Blocker::Progress,
            Self::Queued(_) => Blocker::Queued,
            Self::Dependency(_) => Blocker::Dependency,
            Self::Health(_) => Blocker::Health,
            Self::Operator(_) | Self::Refused(_) => Blocker::Operator,
            Self::Cluster(_) => Blocker::Cluster,
            Self::Grace(_) => Blocker::Grace,
            Self::Flapping(_) => Blocker::Flapping,
            Self::Window(_) => Blocker::Window,
            Self::Approval { .. } => Blocker::Approval,
            Self::Paused | Self::ClusterPaused(_) => Blocker::Paused,
            Self::Lease(_) => Blocker::Lease,
            Self::Observing => Blocker::Observing,
        }
    }

    pub fn on_cluster(&self) -> Option<&OtherCluster> {
        match self {
            Self::Cluster(wait) => Some(wait),
            _ => None,
        }
    }

    pub fn countdown(&self) -> Option<Countdown> {
        match self {
            Self::Health(Health::MayRecover(_) | Health::MayComeUp(_)) => Some(Countdown::Repair),
            Self::Health(Health::CheckFails { position, .. }) => Some(Countdown::Check(*position)),
            Self::Progress(Progress::Settling(_) | Progress::LastPodSettling) => {
                Some(Countdown::Settle)
            }
            Self::Progress(Progress::Detaching(_)) => Some(Countdown::Detach),
            _ => None,
        }
    }
}

impl From<Problem> for Wait {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

impl From<Unhealthy> for Wait {
    fn from(reason: Unhealthy) -> Self {
        Health::Unhealthy(reason).into()
    }
}
