//! What Git asks for, validated and with its secrets decrypted.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{
    Component, InputFile, MachineId, Minor, Pin, Policy, Replicas, Role, Rule, Scope, Sdn, Version,
    VmSpec,
};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_machineconfig::{Bundle, Config};

/// Stands in configs for the address of a lone control plane that DHCP has yet to give.
pub const UNLEASED: &str = "dhcp-lease.invalid";

pub const AGENT_EXTENSION: &str = "siderolabs/qemu-guest-agent";

#[derive(Debug, Clone, Default)]
pub struct Desired {
    pub site: String,
    pub proxmox: BTreeMap<String, Arc<ProxmoxSpec>>,
    pub clusters: BTreeMap<String, Cluster>,
    pub pins: Vec<Pin>,
    /// Those that it was read from.
    pub files: BTreeSet<String>,
    pub warnings: Vec<Problem>,
}

impl Desired {
    pub fn cluster(&self, name: &str) -> Result<&Cluster, Problem> {
        self.clusters.get(name).ok_or_else(|| {
            Problem::new(format!("the site has no cluster `{name}`"))
                .suggest(name, self.clusters.keys().map(|n| &**n))
        })
    }

    pub fn scopes(&self) -> Vec<Scope> {
        let proxmox = self.proxmox.keys().cloned().map(Scope::Proxmox);
        proxmox
            .chain(self.clusters.keys().cloned().map(Scope::Cluster))
            .collect()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeSpec> {
        self.clusters.values().flat_map(|cluster| &cluster.nodes)
    }

    pub fn clusters_on<'a>(&'a self, proxmox: &'a str) -> impl Iterator<Item = &'a Cluster> {
        self.clusters.values().filter(move |cluster| {
            cluster
                .proxmox
                .as_ref()
                .is_some_and(|own| own.name == proxmox)
        })
    }

    /// Every VM that Git declares on a Proxmox, with the policy that it is under.
    pub fn guests_on<'a>(
        &'a self,
        proxmox: &'a ProxmoxSpec,
    ) -> impl Iterator<Item = (&'a VmSpec, &'a Policy)> {
        let of_cluster =
            |cluster: &'a Cluster| cluster.guests().map(|guest| (guest, &cluster.policy));
        let plain = proxmox.vms.iter().map(|guest| (guest, &proxmox.policy));
        plain.chain(self.clusters_on(&proxmox.name).flat_map(of_cluster))
    }
}

#[derive(Debug)]
pub struct ProxmoxSpec {
    pub name: String,
    pub access: ApiAccess,
    pub factory: Factory,
    pub image_storage: String,
    /// How much memory its VMs may be given, as a multiple of what a host has.
    pub overcommit: f64,
    /// The hosts to empty, and to keep empty.
    pub maintenance: BTreeSet<String>,
    pub sdn: Sdn,
    pub ceph_pools: BTreeMap<String, CephPool>,
    /// The plain VMs, and the rules among them.
    pub vms: Vec<VmSpec>,
    pub rules: Vec<Rule>,
    pub policy: Policy,
}

#[derive(Debug, Clone)]
pub struct ApiAccess {
    pub endpoints: Vec<Url>,
    pub token: SecretString,
    pub trust: Trust,
    /// `ssh://` URLs of the hosts to go through, tried in turn.
    pub tunnels: Vec<Url>,
    /// How many requests may be in flight.
    pub requests: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CephPool {
    pub replicas: Replicas,
    /// It is also to be a storage of the same name.
    pub is_storage: bool,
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
    /// None only for bare metal.
    pub proxmox: Option<Arc<ProxmoxSpec>>,
    pub factory: Factory,
    pub talos: Version,
    pub contract: Minor,
    pub bundle: Bundle,
    /// Stands for the bundle in marks and the journal.
    pub bundle_fingerprint: String,
    /// In an offline check without the key. A placeholder stands for the bundle, and its path for
    /// the fingerprint.
    pub has_sealed_bundle: bool,
    /// When each of the bundle's CAs expires.
    pub expiries: Vec<(&'static str, Time)>,
    pub kubernetes: Version,
    /// With it, each VM's Node gets the topology labels.
    pub topology_region: Option<String>,
    pub network: Network,
    /// HA keeps the VMs of each role on different hosts.
    pub keeps_roles_apart: bool,
    pub rules: Vec<Rule>,
    /// Control planes first, then by name: the order of every rollout.
    pub nodes: Vec<NodeSpec>,
    /// Each after those that it needs.
    pub components: Vec<Component>,
    /// By path. Empty in a site of one cluster, which shares nothing.
    pub files: BTreeMap<String, InputFile>,
    pub policy: Policy,
}

impl Cluster {
    pub fn control_planes(&self) -> impl Iterator<Item = &NodeSpec> {
        self.nodes
            .iter()
            .filter(|node| node.role == Role::ControlPlane)
    }

    pub fn guests(&self) -> impl Iterator<Item = &VmSpec> + Clone {
        self.nodes.iter().filter_map(|node| node.vm.as_ref())
    }

    pub fn awaits_lease(&self) -> bool {
        self.network.endpoint.contains(UNLEASED)
    }

    /// With its control plane's leased address written into every config.
    pub fn leased(&self, address: Ipv4Addr) -> Self {
        let mut cluster = self.clone();
        for node in &mut cluster.nodes {
            node.config = node.config.with_replaced(UNLEASED, &address.to_string());
            node.config_digest = node.config.digest();
        }
        cluster
    }

    pub fn component(&self, name: &str) -> Option<&Component> {
        self.components
            .iter()
            .find(|component| component.name == name)
    }
}

#[derive(Debug, Clone)]
pub struct Factory(pub Url);

impl Factory {
    pub fn installer(&self, build: Build, schematic: &str, version: &Version) -> String {
        format!(
            "{}/{}-installer{}/{schematic}:{version}",
            self.0.authority(),
            build.platform(),
            build.suffix()
        )
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.0.as_str().trim_end_matches('/'))
    }

    pub fn image(
        &self,
        build: Build,
        schematic: &str,
        version: &Version,
        extension: &str,
    ) -> String {
        self.url(&format!(
            "image/{schematic}/{version}/{}-amd64{}.{extension}",
            build.platform(),
            build.suffix()
        ))
    }
}

/// Which of the Image Factory's builds a node runs. Only the nocloud one reads a VM's cloud-init
/// drive.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Build {
    pub is_metal: bool,
    pub has_secure_boot: bool,
}

impl Build {
    fn platform(self) -> &'static str {
        if self.is_metal { "metal" } else { "nocloud" }
    }

    fn suffix(self) -> &'static str {
        if self.has_secure_boot {
            "-secureboot"
        } else {
            ""
        }
    }
}

#[derive(Debug, Clone)]
pub struct Network {
    pub vip: Option<Ipv4Addr>,
    /// The Kubernetes API's URL: on the VIP, or on the only control plane.
    pub endpoint: String,
}

#[derive(Debug, Clone)]
pub struct NodeSpec {
    pub name: String,
    pub role: Role,
    /// None if DHCP gives it.
    pub ip: Option<Ipv4Addr>,
    /// None for bare metal.
    pub vm: Option<VmSpec>,
    /// By which bare metal is known in maintenance mode.
    pub uuid: Option<String>,
    pub build: Build,
    /// When none is declared, a node keeps the one it runs.
    pub schematic: Option<SchematicChoice>,
    pub config: Config,
    pub config_digest: String,
}

impl NodeSpec {
    pub fn machine_id(&self) -> MachineId {
        MachineId::of(self.vm.as_ref().map(|guest| guest.vmid), &self.name)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SchematicChoice {
    pub id: String,
    /// What to register with the factory. Absent when Git gives only the id.
    pub text: Option<String>,
}

impl SchematicChoice {
    /// None if Git gives only the id.
    pub fn has_agent(&self) -> Option<bool> {
        self.text
            .as_ref()
            .map(|text| text.contains(AGENT_EXTENSION))
    }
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
        self.version == wanted.version
            && (wanted.schematic.is_none() || self.schematic == wanted.schematic)
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.version)?;
        self.schematic
            .iter()
            .try_for_each(|id| write!(f, " (schematic {id:.12})"))
    }
}
