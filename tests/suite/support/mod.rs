//! What the tests share.

pub mod configs;
pub mod foreign;
pub mod programs;
pub mod secrets;
pub mod web;
