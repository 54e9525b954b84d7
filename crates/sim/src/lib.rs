//! A simulator of Proxmox VE, Talos and Kubernetes, written from upstream's behaviour.
//!
//! It shares only generated wire types and plumbing with the rest of kedge.

mod backup;
pub mod charts;
mod claim;
pub mod control;
pub mod endpoint;
mod factory;
mod fault;
pub mod guests;
pub mod hardware;
mod kubernetes;
mod proxmox;
pub mod referee;
pub mod s3;
mod settings;
mod simulator;
mod sockets;
mod talos;
mod traffic;
mod world;

pub use backup::Backup;
pub use claim::{NetworkClaim, claim_network};
pub use endpoint::{Dropped, Refusal};
pub use factory::EMPTY_SCHEMATIC;
pub use fault::Fault;
pub use guests::{GuestFault, Guests};
pub use kubernetes::real::Kube;
pub use proxmox::{
    BRIDGE, DisarmMode, Foreign, Request, SHARED_STORAGE, SdnState, Section, TEMPLATE, TaskKind,
    VmState, VolumeState,
};
pub use settings::{Lengths, MAX_HOSTS, MAX_METAL, Pace, Pve, Settings};
pub use simulator::{Session, Simulator};
pub use sockets::{Serving, serve};
pub use traffic::Arrival;
pub use world::{Inspection, Stats};
