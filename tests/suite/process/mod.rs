//! The kedge binary as users run it, against a simulator on loopback sockets.

mod alerts;
mod backups;
mod certificates;
mod checkouts;
mod chores;
mod commands;
mod daemon;
mod doctor;
mod failures;
mod health;
mod http;
mod init;
mod leaks;
mod proxies;
mod pull_requests;
mod reload;
mod renovate;
mod service;
mod site;
mod standby;
mod state;
mod talhelper;
mod trust;

pub use leaks::{files_under, forms};
pub use site::{CLUSTER, Daemon, Site, eventually};
