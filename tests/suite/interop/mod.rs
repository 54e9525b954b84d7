//! Tests against real programs and upstream data. A missing one fails the test.

<<<<<<< HEAD
mod git_remotes;
mod git_signatures;
mod git_site;
mod machineconfig;
pub mod proxmoxer;
pub mod pve_schema;
mod sim_frame;
mod sops;
mod sops_documents;
=======
mod golden_guests;
mod guests;
>>>>>>> 82bcafd (Run the simulator on a real Kubernetes with --kube real)
