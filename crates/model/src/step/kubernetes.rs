//! Steps through the Kubernetes API, other than those on a component.

use std::fmt;
use std::net::Ipv4Addr;

use crate::{
    BootstrapObject, CordonAnnotation, InventoryKey, KubeNode, KubernetesState, Pod, Topology,
};

/// The key of the `PreferNoSchedule` taint on nodes that are yet to roll.
pub const SOFT_TAINT: &str = "kedge/reboot-pending";

#[derive(Debug, Clone)]
pub enum KubernetesStep {
    /// Also takes the soft taint off this Node.
    Cordon {
        node: NodeAt,
        annotation: CordonAnnotation,
        /// The Nodes that get the soft taint first, so that the evicted pods go elsewhere.
        to_taint: Vec<String>,
    },
    Untaint {
        server: Ipv4Addr,
        nodes: Vec<String>,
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
    LabelNode(NodeAt, Topology),
    ApplyManifests {
        server: Ipv4Addr,
        objects: Vec<BootstrapObject>,
        has_inventory: bool,
    },
    PruneManifests {
        server: Ipv4Addr,
        keys: Vec<InventoryKey>,
    },
    /// Takes keys out of Talos's inventory, and leaves their objects alone.
    UnlistManifests {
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
            Self::Untaint { .. } => write!(f, "take the rollout's taint off"),
            Self::Evict { .. } => write!(f, "drain"),
            Self::Uncordon { .. } => write!(f, "uncordon"),
            Self::LabelNode(..) => write!(f, "set the topology labels"),
            Self::DeleteNode(_) => write!(f, "delete the Node object"),
            Self::ApplyManifests { .. } => write!(f, "apply the bootstrap manifests"),
            Self::UnlistManifests { .. } => write!(f, "update Talos's inventory"),
            Self::PruneManifests { .. } => {
                write!(f, "delete what the bootstrap manifests no longer hold")
            }
        }
    }
}
