//! What changes and findings are about. The journal knows an object by its text, so that never
//! changes.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Cluster, Desired, Layer, Policy, ProxmoxSpec, VmId};

/// What one worker looks after.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Proxmox(String),
    Cluster(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Object {
    Proxmox(String),
    Cluster(String),
    Etcd,
    Kubernetes,
    Manifests,
    Vm { node: String, vmid: VmId },
    Node(String),
    HaResource { node: String, vmid: VmId },
    HaRule(String),
    Sdn,
    Pool(String),
    CephPool(String),
    Template { name: String, vmid: VmId },
    Iso { file: String, host: String },
    Component(String),
}

impl Scope {
    pub fn cluster<'a>(&self, desired: &'a Desired) -> Option<&'a Cluster> {
        match self {
            Self::Cluster(name) => desired.clusters.get(name),
            Self::Proxmox(_) => None,
        }
    }

    pub fn proxmox<'a>(&self, desired: &'a Desired) -> Option<&'a Arc<ProxmoxSpec>> {
        match self {
            Self::Cluster(name) => desired.clusters.get(name)?.proxmox.as_ref(),
            Self::Proxmox(name) => desired.proxmox.get(name),
        }
    }

    pub fn policy<'a>(&self, desired: &'a Desired) -> Option<&'a Policy> {
        match self {
            Self::Cluster(name) => desired.clusters.get(name).map(|cluster| &cluster.policy),
            Self::Proxmox(name) => desired.proxmox.get(name).map(|proxmox| &proxmox.policy),
        }
    }
}

impl Object {
    pub fn layer(&self) -> Layer {
        match self {
            Self::Cluster(_) | Self::Etcd | Self::Kubernetes | Self::Manifests | Self::Node(_) => {
                Layer::Talos
            }
            Self::Component(_) => Layer::Components,
            _ => Layer::Proxmox,
        }
    }

    pub fn node(&self) -> Option<&str> {
        match self {
            Self::Vm { node, .. } | Self::Node(node) | Self::HaResource { node, .. } => Some(node),
            _ => None,
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxmox(name) => write!(f, "proxmox {name}"),
            Self::Cluster(name) => write!(f, "cluster {name}"),
            Self::Etcd => f.write_str("etcd"),
            Self::Kubernetes => f.write_str("kubernetes"),
            Self::Manifests => f.write_str("bootstrap manifests"),
            Self::Vm { node, vmid } => write!(f, "vm {node} ({vmid})"),
            Self::Node(name) => write!(f, "node {name}"),
            Self::HaResource { node, vmid } => write!(f, "ha-resource vm:{vmid} ({node})"),
            Self::HaRule(name) => write!(f, "ha-rule {name}"),
            Self::Sdn => f.write_str("sdn"),
            Self::Pool(name) => write!(f, "pool {name}"),
            Self::CephPool(name) => write!(f, "ceph-pool {name}"),
            Self::Template { name, vmid } => write!(f, "template {name} ({vmid})"),
            Self::Iso { file, host } => write!(f, "iso {file} on {host}"),
            Self::Component(name) => write!(f, "component {name}"),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxmox(name) => write!(f, "proxmox {name}"),
            Self::Cluster(name) => write!(f, "cluster {name}"),
        }
    }
}
