//! Everything that reads or writes a live system or the state directory. It decides nothing.

pub mod clients;
pub mod execute;
pub mod journal;
pub mod observe;
pub mod snapshots;
