//! The values that flow from Git and the live systems to the planner, and from there to reports. No I/O.

mod affinity;
mod change;
mod component;
mod controls;
mod deeds;
mod desired;
mod estate;
mod event;
mod fight;
mod guest;
mod layout;
mod mark;
mod observed;
mod pin;
mod policy;
mod properties;
mod schedule;
mod sdn;
mod step;
mod tree;
mod version;

pub use affinity::{Affinity, Rule};
pub use change::*;
pub use component::*;
pub use controls::*;
pub use deeds::*;
pub use desired::*;
pub use estate::*;
pub use event::*;
pub use fight::Fight;
pub use guest::*;
pub use layout::*;
pub use mark::*;
pub use observed::*;
pub use pin::{Pin, Upstream};
pub use policy::*;
pub use properties::{Properties, Settings, family, is_drive, sorted_list};
pub use schedule::{Schedule, Window};
pub use sdn::*;
pub use step::*;
pub use tree::Tree;
pub use version::{Minor, Version};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub type VmId = u32;

/// Stands for a value that may not be shown.
pub const REDACTED: &str = "(redacted)";

/// A short name for a list of parts. Marks store these, so the recipe never changes.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0]));
    hex::encode(&hash.finalize()[..6])
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, schemars::JsonSchema)]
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
