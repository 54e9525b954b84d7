//! Talos nodes and their etcd, from 1.9 to 1.14. A later version behaves as 1.14 does.

pub(crate) mod api;
mod boot;
pub mod cluster;
pub mod config;
mod diff;
pub mod etcd;
pub mod images;
pub mod machine;
pub mod manifests;
pub mod pki;
mod sequence;
mod snapshot;
mod validate;
