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
mod sdn;
pub mod sockets;
mod supplies;
mod transport;
