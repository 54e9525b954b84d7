//! kedge keeps Proxmox VE and Talos clusters equal to a Git repository.
//!
//! These items serve the binary and its tests; they are no public API. `docs/architecture.md` is the map.

pub mod cli;
pub mod clients;
pub mod clock;
pub mod crypto;
pub mod daemon;
pub mod demo;
pub mod execute;
pub mod journal;
pub mod leash;
pub mod machineconfig;
pub mod model;
pub mod observe;
pub mod onboard;
pub mod plan;
pub mod problem;
pub mod reconcile;
pub mod renovate;
pub mod report;
pub mod sim;
pub mod socket;
pub mod sops;
pub mod source;
pub mod spec;
mod terms;
pub mod wire;
pub mod yaml;
