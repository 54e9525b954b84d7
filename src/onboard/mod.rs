//! A person's first steps: starting a site, drafting a cluster that exists, and checking the setup.
//!
//! Nothing here writes to Proxmox, Talos or Kubernetes, or changes what a file has.

pub mod adopt;
mod discovered;
pub mod doctor;
pub mod init;
mod scaffold;
mod secret_values;
pub mod talhelper;
mod talosconfig;

pub use scaffold::{Finished, Scaffold, schema_files};
pub use talosconfig::Talosconfig;
