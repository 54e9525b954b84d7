//! The only code that knows a wire format.

mod credentials;
pub mod factory;
pub mod helm;
pub mod hooks;
pub mod kubernetes;
pub mod proxmox;
pub(crate) mod s3;
mod sockets;
pub mod talos;
mod tls;
mod transport;
mod tunnel;

use std::sync::Arc;

pub use sockets::Sockets;
pub use transport::{Body, Connector, Fault, Protocol, Tls, Transport};

use kedge_machineconfig::Bundle;
use kedge_sys::clock::Clock;

/// The clients that one cluster's secrets open.
pub struct ClusterClients {
    pub talos: talos::TalosClient,
    pub kubernetes: kubernetes::KubernetesClient,
}

impl ClusterClients {
    pub fn new(connector: &Arc<dyn Connector>, clock: Clock, bundle: &Bundle) -> Self {
        Self {
            talos: talos::TalosClient::new(connector.clone(), clock, bundle.clone()),
            kubernetes: kubernetes::KubernetesClient::new(connector.clone(), clock, bundle.clone()),
        }
    }
}
