//! The real reconciler against the simulator's own handlers, in memory and on a paused clock, at
//! life's pace.

mod access;
pub mod adoption;
mod affinity;
mod bad_configs;
mod budget;
mod build;
mod component_files;
mod components;
mod configs;
mod consent;
mod crashes;
mod daemon;
mod doctor;
mod drift;
pub mod examples;
mod flapping;
mod guard;
mod halts;
mod health;
mod hosts;
mod images;
mod lab;
mod manifests;
mod metal;
mod moves;
mod outcome;
mod pinned;
mod placement;
mod plain;
mod pods;
mod policy;
mod random;
mod referee;
mod restored;
mod rollouts;
mod scaling;
mod sdn;
mod shapes;
mod snapshots;
mod spec;
mod vm_files;
mod wires;
mod witness;

use lab::Lab;
