//! Tests against real programs and upstream data. A missing one fails the test.

mod adoption;
mod charts;
mod components;
mod end_to_end;
mod first_steps;
mod git_remotes;
mod git_signatures;
mod git_site;
mod golden_guests;
mod guests;
mod machineconfig;
mod manifests;
mod package;
mod page;
mod prometheus;
pub mod proxmoxer;
pub mod pve_schema;
mod renovate;
mod sim_frame;
mod sops;
mod sops_documents;
mod sshd;
mod tunnel;
