//! Steps through the Kubernetes API, other than those on a component.

use std::fmt;
use std::net::Ipv4Addr;

use crate::{BootstrapObject, CordonAnnotation, InventoryKey, KubeNode, KubernetesState, Pod};

#[derive(Debug, Clone)]
pub enum KubernetesStep {
    Cordon {
        node: NodeAt,
        annotation: CordonAnnotation,
    },
    Evict {
        server: Ipv4Addr,
        pods: Vec<Pod>,
    },
    Uncordon {
        node: NodeAt,
        keep_cordon: bool,
    },
    DeleteNode(NodeAt),
    ApplyManifests {
        server: Ipv4Addr,
        objects: Vec<BootstrapObject>,
        has_inventory: bool,
    },
    PruneManifests {
        server: Ipv4Addr,
        keys: Vec<InventoryKey>,
    },
}

/// A Kubernetes Node as it was observed, and the API server that showed it.
#[derive(Debug, Clone)]
pub struct NodeAt {
    pub server: Ipv4Addr,
    pub name: String,
    pub resource_version: String,
}

impl NodeAt {
    pub fn of(kubernetes: &KubernetesState, node: &KubeNode) -> Self {
        Self {
            server: kubernetes.server,
            name: node.name.clone(),
            resource_version: node.resource_version.clone(),
        }
    }
}

impl fmt::Display for KubernetesStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cordon { .. } => write!(f, "cordon"),
            Self::Evict { .. } => write!(f, "drain"),
            Self::Uncordon { .. } => write!(f, "uncordon"),
            Self::DeleteNode(_) => write!(f, "delete the Node object"),
            Self::ApplyManifests { .. } => write!(f, "apply the bootstrap manifests"),
            Self::PruneManifests { .. } => {
                write!(f, "delete what the bootstrap manifests no longer hold")
            }
        }
    }
}
