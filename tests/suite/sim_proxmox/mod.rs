//! The simulator's Proxmox, trap by trap, and the frame around it.

mod cloning;
mod command;
mod configuration;
pub mod factory;
mod ha;
mod outages;
mod power;
pub mod rig;
mod rules;
pub mod sockets;
mod transport;
