//! The planner's table tests. Each row builds a site in memory and plans it once, so they need no
//! simulator.

mod agreement;
mod checks;
mod components;
mod edits;
mod live;
mod phases;
mod preview;
mod world;
