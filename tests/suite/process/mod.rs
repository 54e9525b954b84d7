//! The kedge binary as users run it, against a simulator on loopback sockets.

mod commands;
mod daemon;
mod failures;
mod leaks;
mod site;

pub use site::{Site, eventually};
