//! The sample site, a simulator to run it on, and the demo's story.

mod ground;
mod site;
mod story;

pub use ground::Ground;
pub use site::{MAX_NODES, Sample, Shape, node_line};
pub use story::{Line, play};
