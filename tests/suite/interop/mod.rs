//! Tests against real programs, and in `upstream` against other projects' data. A missing program
//! fails its test.

mod adoption;
mod backups;
mod charts;
mod components;
mod container;
mod durability;
mod end_to_end;
mod files;
mod first_steps;
mod garage;
mod git_remotes;
mod git_signatures;
mod git_site;
mod gitea;
mod guests;
mod judge;
mod machineconfig;
mod manifests;
mod ntfy;
mod package;
mod page;
mod private_tls;
mod prometheus;
pub mod proxmoxer;
mod renovate;
mod renovate_stages;
mod server;
mod service;
mod sim_frame;
mod sops;
mod sops_documents;
mod sshd;
mod tunnel;
mod upstream;
mod user_data;
mod workflow;

pub use upstream::pve_schema;
