//! What the tests share.

pub mod configs;
pub mod programs;
