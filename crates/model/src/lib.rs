//! The values that flow from Git and the live systems to the planner, and from there to reports. No I/O.

mod affinity;
mod audit_log;
mod change;
mod component;
mod context;
mod desired;
mod event;
mod flapping;
mod guest;
mod layout;
mod manifests;
mod mark;
mod object;
mod observed;
mod pin;
mod plan;
mod policy;
mod properties;
mod proxmox_state;
mod schedule;
mod sdn;
mod states;
mod step;
mod tree;
mod vm_keys;
mod wait;

pub use affinity::{Affinity, Rule};
pub use audit_log::*;
pub use change::*;
pub use component::*;
pub use context::*;
pub use desired::*;
pub use event::*;
pub use flapping::Flapping;
pub use guest::*;
pub use layout::*;
pub use manifests::*;
pub use mark::*;
pub use object::{Object, Scope};
pub use observed::*;
pub use pin::{Pin, Upstream};
pub use plan::{Finding, FindingKind, NodeSummary, Plan};
pub use policy::*;
pub use properties::{Properties, Settings, family, is_drive, sorted_list};
pub use proxmox_state::*;
pub use schedule::{Schedule, Window};
pub use sdn::*;
pub use states::{HaState, HaStatus, ReleaseStatus, Stage, VmLock};
pub use step::*;
pub use tree::Tree;
pub use vm_keys::{InGit, TakesEffect, VmKey, default_of};
pub use wait::{Blocker, Countdown, Dependency, Health, Operator, OperatorHold, Progress, Queued, Unhealthy, Wait};

pub use kedge_base::{Minor, REDACTED, Role, Version, digest};

pub type VmId = u32;
