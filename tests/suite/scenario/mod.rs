//! The real reconciler against the simulator's own handlers, in memory and on a paused clock, at life's pace.
//!
//! A name that ends in `rNN` is a situation that users of other tools have reported.

mod brakes;
mod build;
mod component_files;
mod components;
mod configs;
mod crashes;
mod drift;
mod halts;
mod lab;
mod moves;
mod outcome;
mod random;
mod rollouts;
mod scaling;
mod snapshots;
mod spec;
mod wires;

use lab::Lab;
