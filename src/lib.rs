//! kedge keeps Proxmox VE and Talos clusters equal to a Git repository.
//!
//! These items serve the binary and its tests; they are no public API. `docs/architecture.md` is
//! the map.

pub mod backups;
pub mod cli;
pub mod daemon;
pub mod demo;
pub mod lease;
pub mod onboard;
pub mod orders;
pub mod reconcile;
pub mod report;
pub mod source;
