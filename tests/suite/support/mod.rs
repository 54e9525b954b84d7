//! What the tests share.

pub mod configs;
pub mod programs;
pub mod secrets;
pub mod web;
