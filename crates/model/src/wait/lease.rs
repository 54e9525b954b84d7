//! Why a kedge may not write, when nobody has paused it.

use thiserror::Error;

#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum NoLease {
    #[error("this kedge stands by, and {0} leads")]
    LedBy(String),
    #[error("{0} holds the lease")]
    HeldBy(String),
    #[error("commit {0:.8} has been applied, and this kedge's commit does not follow from it")]
    Behind(String),
    #[error("the lease cannot be taken or renewed: {0}")]
    Failed(String),
    #[error("kedge has not taken the lease")]
    NotTaken,
}
