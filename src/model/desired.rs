//! What Git asks for, validated and with its secrets decrypted.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Component, Minor, Object, Pin, Policy, Properties, Role, Version, VmId};
use crate::clock::Time;
use crate::machineconfig::{Bundle, Config};
use crate::problem::Problem;

#[derive(Debug, Clone, Default)]
pub struct Desired {
    pub site: String,
    pub proxmox: BTreeMap<String, Arc<Proxmox>>,
    pub clusters: BTreeMap<String, Cluster>,
    pub pins: Vec<Pin>,
    pub warnings: Vec<Problem>,
}

impl Desired {
    pub fn cluster(&self, name: &str) -> Result<&Cluster, Problem> {
        self.clusters.get(name).ok_or_else(|| {
            Problem::new(format!("the site has no cluster `{name}`")).suggest(name, self.clusters.keys().map(|n| &**n))
        })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.clusters.values().flat_map(|cluster| &cluster.nodes)
    }

    pub fn clusters_on<'a>(&'a self, proxmox: &'a str) -> impl Iterator<Item = &'a Cluster> {
        self.clusters.values().filter(move |cluster| cluster.proxmox.name == proxmox)
    }
}

#[derive(Debug)]
pub struct Proxmox {
    pub name: String,
    pub endpoints: Vec<Url>,
    pub token: SecretString,
    pub trust: Trust,
}

/// Which servers to believe.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Trust {
    SystemRoots,
    /// Certificates in PEM.
    Authority(String),
    /// SHA-256 digests of the servers' own certificates.
    Fingerprints(Vec<[u8; 32]>),
    /// A node in maintenance mode has a throwaway certificate.
    Anyone,
}

#[derive(Debug, Clone)]
pub struct Cluster {
    pub site: String,
    pub name: String,
    pub proxmox: Arc<Proxmox>,
    pub factory: Factory,
    pub talos: Version,
    pub contract: Minor,
    pub bundle: Bundle,
    /// Stands for the bundle in marks and the journal.
    pub bundle_fingerprint: String,
    /// When each of the bundle's CAs expires.
    pub expiries: Vec<(&'static str, Time)>,
    pub kubernetes: Version,
    pub network: Network,
    pub ha: bool,
    /// Control planes first, then by name: the order of every rollout.
    pub nodes: Vec<Node>,
    /// Each after those that it needs.
    pub components: Vec<Component>,
    pub policy: Policy,
}

impl Cluster {
    pub fn control_planes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.role == Role::ControlPlane)
    }

    pub fn component(&self, name: &str) -> Option<&Component> {
        self.components.iter().find(|component| component.name == name)
    }
}

#[derive(Debug, Clone)]
pub struct Factory(pub Url);

impl Factory {
    pub fn installer(&self, schematic: &str, version: &Version) -> String {
        crate::machineconfig::installer_image(self.0.authority(), schematic, version)
    }
}

#[derive(Debug, Clone)]
pub struct Network {
    pub bridge: String,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    pub vip: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    /// The Kubernetes API's URL: on the VIP, or on the only control plane.
    pub endpoint: String,
}

#[derive(Debug, Clone)]
pub struct Node {
    pub name: String,
    pub role: Role,
    pub host: String,
    pub ip: Ipv4Addr,
    pub vmid: VmId,
    pub vm: Vm,
    /// When none is declared, a node keeps the one it runs.
    pub schematic: Option<SchematicChoice>,
    pub config: Config,
    pub config_digest: String,
}

impl Node {
    pub fn vm_object(&self) -> Object {
        Object::Vm { node: self.name.clone(), vmid: self.vmid }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SchematicChoice {
    pub id: String,
    /// What to register with the factory. Absent when Git gives only the id.
    pub text: Option<String>,
}

/// What is left out stays as the template, or a person, set it.
#[derive(Debug, Clone)]
pub struct Vm {
    pub template: VmId,
    pub storage: String,
    pub cpu: Option<Properties>,
    pub cores: Option<u32>,
    pub memory_mib: Option<u64>,
    pub disk_gib: Option<u64>,
    pub onboot: Option<bool>,
    pub tags: Vec<String>,
}

/// The Talos that a node runs. An image that did not come from a factory has no schematic.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub version: Version,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schematic: Option<String>,
}

impl Image {
    pub fn satisfies(&self, wanted: &Image) -> bool {
        self.version == wanted.version && (wanted.schematic.is_none() || self.schematic == wanted.schematic)
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.version)?;
        self.schematic.iter().try_for_each(|id| write!(f, " (schematic {id:.12})"))
    }
}
