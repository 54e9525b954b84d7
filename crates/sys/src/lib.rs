//! What the clients and the simulator both need of the machine, and all that they share.

pub mod child_process;
pub mod clock;
pub mod crypto;
pub mod socket;
pub mod wire;
