//! The simulator's Proxmox, trap by trap, and the frame around it.

mod cloning;
mod command;
mod configuration;
pub mod factory;
mod ha;
mod half_dead;
mod hotplug;
mod lifecycle;
mod outages;
mod power;
mod recorded;
pub mod rig;
mod roles;
mod rules;
mod sdn;
pub mod sockets;
mod starts;
mod supplies;
mod transport;
mod validation;
mod volumes;
