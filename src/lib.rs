//! kedge keeps Proxmox VE and Talos clusters equal to a Git repository.
//!
//! These items serve the binary and its tests; they are no public API. `docs/architecture.md` is the map.

pub mod cli;
pub mod clients;
pub mod clock;
pub mod machineconfig;
pub mod model;
pub mod problem;
pub mod sim;
pub mod sops;
pub mod source;
pub mod wire;
pub mod yaml;
