//! The kedge binary as users run it, against a simulator on loopback sockets.

mod commands;
mod daemon;
mod failures;
mod leaks;
mod pull_requests;
mod site;

pub use leaks::{files_under, forms};
pub use site::{CLUSTER, Daemon, Site, eventually};
