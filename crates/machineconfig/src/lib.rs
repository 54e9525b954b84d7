//! Talos secrets and machine configs: generate, patch, check, compare and redact. No I/O.
//!
//! `docs/machine-configs.md` gives the rules, and `releases.rs` says how to add a Talos release.

pub mod compatibility;
mod config;
mod derive;
mod diff;
mod digest;
mod document;
mod effect;
mod former;
mod generate;
mod kube_binary;
mod overrides;
mod patch;
mod pki;
mod provenance;
mod redact;
mod releases;
mod render;
pub mod schema;
mod schematic;
mod validate;

pub use config::Config;
pub use derive::{Patches, Scope as PatchScope, TargetConfig, derive, make_readable, secret_text};
pub use diff::Difference;
pub use effect::Effect;
pub use former::reading as former_reading;
pub use generate::generate;
pub use kube_binary::KubeComponent;
pub use patch::{Patch, merge_like_talosctl};
pub use pki::{Bundle, Credentials, ServiceAccountKey};
pub use provenance::{Origin, reveals};
pub use releases::Feature;
pub use render::{Inputs, Rendered, render, render_overriding};
pub use schematic::Schematic;
