//! What every other crate is written in: errors, versions, roles, digests and YAML. No I/O.

mod backoff;
pub mod problem;
mod version;
pub mod yaml;

pub use backoff::Backoff;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
pub use version::{Minor, Version};

pub type Time = chrono::DateTime<chrono::Utc>;

/// Stands for a value that may not be shown.
pub const REDACTED: &str = "(redacted)";

/// A short name for a list of parts. Marks store these, so the recipe never changes.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), |hash, part| {
        hash.chain_update(part).chain_update([0])
    });
    hex::encode(&hash.finalize()[..6])
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    ControlPlane,
    Worker,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::ControlPlane => "controlplane",
            Self::Worker => "worker",
        })
    }
}
