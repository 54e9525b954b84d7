//! A simulator of Proxmox VE, Talos and Kubernetes, written from upstream's behaviour.
//!
//! It shares only generated wire types and plumbing with the rest of kedge.

pub mod hardware;
