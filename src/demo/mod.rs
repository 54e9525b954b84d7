//! The sample site, a simulator to run it on, and the demo's script.

mod sandbox;
mod script;
mod site;

pub use sandbox::Sandbox;
pub use script::{Line, play};
pub use site::{MAX_NODES, Sample, Shape, node_line};
