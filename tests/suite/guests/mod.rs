//! The simulated guests, driven through their wire protocols with no socket and no hypervisor.

mod configs;
mod etcd;
mod kubernetes;
pub mod pki;
mod referee;
pub mod rig;
mod talos_api;
mod upgrades;
