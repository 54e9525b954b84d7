//! What the tests share.

pub mod programs;
pub mod secrets;
