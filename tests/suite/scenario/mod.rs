//! The real reconciler against the simulator's own handlers, in memory and on a paused clock, at life's pace.
//!
//! A name that ends in `rNN` is a situation that users of other tools have reported.

mod access;
pub mod adoption;
mod affinity;
mod brakes;
mod budget;
mod build;
mod component_files;
mod components;
mod configs;
mod crashes;
mod doctor;
mod drift;
pub mod examples;
mod fights;
mod halts;
mod hosts;
mod images;
mod lab;
mod metal;
mod moves;
mod outcome;
mod placement;
mod plain;
mod random;
mod rollouts;
mod scaling;
mod sdn;
mod shapes;
mod snapshots;
mod spec;
mod vm_files;
mod wires;

use lab::Lab;
