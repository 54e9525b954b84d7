//! A simulator of Proxmox VE, Talos and Kubernetes, written from upstream's behaviour.
//!
//! It shares only generated wire types and plumbing with the rest of kedge.

pub mod endpoint;
pub mod guests;
pub mod hardware;
mod kubernetes;
pub mod referee;
mod talos;
