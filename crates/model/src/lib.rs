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
mod manifests;
mod mark;
mod observed;
mod pin;
mod policy;
mod properties;
mod schedule;
mod sdn;
mod step;
mod tree;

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
pub use manifests::*;
pub use mark::*;
pub use observed::*;
pub use pin::{Pin, Upstream};
pub use policy::*;
pub use properties::{Properties, Settings, family, is_drive, sorted_list};
pub use schedule::{Schedule, Window};
pub use sdn::*;
pub use step::*;
pub use tree::Tree;

pub use kedge_base::{Minor, REDACTED, Role, Version, digest};

pub type VmId = u32;
