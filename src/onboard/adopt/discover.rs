//! Reads a cluster that Git does not know yet, and the Proxmox under it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};

use crate::onboard::talosconfig::Context;
use kedge_base::problem::Problem;
use kedge_io::clients::kubernetes::ReleaseSummary;
use kedge_io::clients::proxmox::ProxmoxClient;
use kedge_io::clients::talos::{self, TalosClient};
use kedge_io::clients::{ClusterClients, Connector};
use kedge_machineconfig::{Bundle, Config};
use kedge_model::{
    Desired, HaResource, HaRule, HardwareIds, Image, KubeNode, LiveVm, Version, VmId, VmSummary,
};
use kedge_sys::clock::Clock;

const NODES_AT_ONCE: usize = 16;

pub struct DiscoveredNode {
    /// Its Node's.
    pub name: String,
    pub address: Ipv4Addr,
    pub kubelet: Option<Version>,
    pub image: Image,
    pub platform: String,
    pub has_secure_boot: bool,
    pub hardware_ids: HardwareIds,
    pub config: Config,
    boot_id: String,
}

pub struct LiveCluster {
    pub bundle: Bundle,
    /// Control planes first.
    pub nodes: Vec<DiscoveredNode>,
    /// Each Node that a machine has left behind, with the one that now answers at its address.
    pub stale_nodes: Vec<(String, String)>,
    pub releases: Vec<ReleaseSummary>,
}

/// One Proxmox.
pub struct ProxmoxInventory {
    pub name: String,
    pub listed: BTreeMap<VmId, VmSummary>,
    pub ha_resources: BTreeMap<VmId, HaResource>,
    pub ha_rules: Vec<HaRule>,
    vms: Vec<LiveVm>,
    unread: Option<Problem>,
}

/// The VM that a node runs in, if any.
pub type NodeVm<'a> = Option<&'a LiveVm>;

/// Every node must answer, or the draft would lack it.
pub async fn cluster(
    context: Context<'_>,
    offered: Vec<Bundle>,
    connector: &Arc<dyn Connector>,
    clock: Clock,
) -> Result<LiveCluster, Problem> {
    let (server, config) = control_plane(
        context,
        &TalosClient::with_credentials(connector.clone(), clock, context.credentials()?),
    )
    .await?;
    let bundle = if offered.is_empty() {
        Bundle::of_control_plane(&config).map_err(|problem| {
            let message = format!(
                "the bundle cannot be recovered from {server}: {}",
                problem.message
            );
            Problem::new(message).hint("give it with --secrets")
        })?
    } else {
        offered
            .into_iter()
            .find(|bundle| config.authority_foreign_to(bundle).is_none())
            .ok_or_else(|| {
                Problem::new("the secrets are another cluster's")
                    .hint("without them, kedge recovers this one's by itself")
            })?
    };
    let clients = ClusterClients::new(connector, clock, &bundle);
    let nodes = clients.kubernetes.at(server).nodes().await?;
    let vips = config.vips();
    let reads = futures::stream::iter(
        nodes
            .iter()
            .map(|node| read_node(&clients.talos, node, &vips))
            .collect::<Vec<_>>(),
    );
    let read: Vec<_> = reads.buffered(NODES_AT_ONCE).try_collect().await?;
    let (mut live_nodes, stale_nodes) = one_for_each_machine(read, &nodes);
    live_nodes.sort_by_key(|it| (it.config.identity()["role"].clone(), it.name.clone()));
    // A control plane that Kubernetes has lost still counts towards quorum.
    let members = clients.talos.node(server).etcd_cluster().await?.members;
    let is_seen = |addresses: &[Ipv4Addr]| {
        nodes
            .iter()
            .flat_map(|node| &node.addresses)
            .any(|it| addresses.contains(it))
    };
    match members
        .iter()
        .find(|member| !is_seen(&member.addresses) && nodes.iter().all(|it| it.name != member.name))
    {
        Some(member) => Err(Problem::new(format!(
            "the etcd member {} is no Node of Kubernetes",
            member.name
        ))
        .hint("bring it back, or remove it with `talosctl etcd remove-member`")),
        None => Ok(LiveCluster {
            releases: clients.kubernetes.at(server).all_releases().await?,
            bundle,
            nodes: live_nodes,
            stale_nodes,
        }),
    }
}

/// A Node stays when its machine takes another name, or leaves its address to another machine. Also
/// gives the names of such Nodes, each with that of the current one.
fn one_for_each_machine(
    read: Vec<DiscoveredNode>,
    nodes: &[KubeNode],
) -> (Vec<DiscoveredNode>, Vec<(String, String)>) {
    let mut read = Vec::from_iter(read.into_iter().zip(nodes));
    read.sort_by_key(|(live, kube)| {
        let is_of_this_boot = kube.boot_id == live.boot_id;
        Reverse((is_of_this_boot, !kube.is_unreachable, kube.registered))
    });
    let mut current: Vec<DiscoveredNode> = Vec::new();
    let mut stale = Vec::new();
    for (live, _) in read {
        match current.iter().find(|other| other.boot_id == live.boot_id) {
            Some(other) => stale.push((live.name, other.name.clone())),
            None => current.push(live),
        }
    }
    (current, stale)
}

async fn control_plane(
    context: Context<'_>,
    talos: &TalosClient,
) -> Result<(Ipv4Addr, Config), Problem> {
    let mut failure = None;
    for host in context.hosts("endpoints").chain(context.hosts("nodes")) {
        let read = async {
            let mut found = tokio::net::lookup_host((host, 0))
                .await
                .map_err(|error| Problem::new(error.to_string()))?;
            let address = found.find_map(|found| {
                if let IpAddr::V4(address) = found.ip() {
                    Some(address)
                } else {
                    None
                }
            });
            let address =
                address.ok_or_else(|| Problem::new("kedge reaches nodes over IPv4 only"))?;
            let config = config_of(&talos.node(address)).await?;
            let is_worker = config.identity()["role"] == "worker";
            if is_worker {
                Err(Problem::new("it is a worker"))
            } else {
                Ok((address, config))
            }
        };
        match read.await {
            Ok(found) => return Ok(found),
            Err(problem) => drop(failure.get_or_insert(format!("{host}: {}", problem.message))),
        }
    }
    let why = failure.unwrap_or_else(|| "it names no endpoint".into());
    Err(Problem::new(format!("the talosconfig leads to no control plane; {why}"))
        .hint("it needs the role os:admin, and a control plane's address, as `talosctl config endpoint` sets"))
}

async fn config_of(node: &talos::NodeClient<'_>) -> Result<Config, Problem> {
    Config::parse(&node.configs().await?.0.bytes)
}

async fn read_node(
    talos: &TalosClient,
    node: &KubeNode,
    vips: &[Ipv4Addr],
) -> Result<DiscoveredNode, Problem> {
    let mut why = "it has no IPv4 address".to_owned();
    for address in node
        .addresses
        .iter()
        .copied()
        .filter(|address| !vips.contains(address))
    {
        let client = talos.node(address);
        let read = async {
            Ok::<_, Problem>(DiscoveredNode {
                name: node.name.clone(),
                address,
                kubelet: node.kubelet.clone(),
                config: config_of(&client).await?,
                image: Image {
                    version: client.version().await?,
                    schematic: client.schematic().await?,
                },
                platform: client.platform().await?,
                has_secure_boot: client.has_secure_boot().await?,
                hardware_ids: client.hardware_ids().await?,
                boot_id: client.boot_id().await?,
            })
        };
        match read.await {
            Ok(live) => return Ok(live),
            Err(problem) => why = format!("{address}: {}", problem.message),
        }
    }
    Err(
        Problem::new(format!("the node {} cannot be read; {why}", node.name))
            .hint("start it; or if it is gone for good, delete its Node with kubectl"),
    )
}

/// The Proxmox that runs the most of the nodes. None if all are bare metal.
pub async fn proxmox(
    site: &Desired,
    nodes: &[DiscoveredNode],
    connector: &dyn Connector,
) -> Result<Option<ProxmoxInventory>, Problem> {
    let mut inventories = Vec::new();
    for (name, settings) in &site.proxmox {
        inventories.push(
            ProxmoxInventory::read(name, &ProxmoxClient::new(connector, &settings.access)).await?,
        );
    }
    let in_vms =
        |inventory: &ProxmoxInventory| inventory.node_vms(nodes).into_iter().flatten().count();
    if inventories
        .iter()
        .all(|inventory| in_vms(inventory) < nodes.len())
    {
        inventories
            .iter()
            .find_map(|inventory| inventory.unread.clone())
            .map_or(Ok(()), Err)?;
    }
    Ok(inventories
        .into_iter()
        .max_by_key(in_vms)
        .filter(|inventory| in_vms(inventory) > 0))
}

impl ProxmoxInventory {
    async fn read(name: &str, proxmox: &ProxmoxClient) -> Result<Self, Problem> {
        proxmox
            .hosts()
            .await?
            .ok_or_else(|| Problem::new("Proxmox has no quorum, so its answers may be stale"))?;
        let (listed, ha_resources, ha_rules) =
            futures::try_join!(proxmox.guests(), proxmox.ha_resources(), proxmox.ha_rules())?;
        let candidates = || {
            listed
                .iter()
                .filter(|(_, guest)| !guest.container && !guest.is_template)
        };
        let reads =
            join_all(candidates().map(|(vmid, guest)| proxmox.vm(&guest.host, *vmid))).await;
        let mut vms = Vec::new();
        let mut unread = None;
        for ((vmid, guest), read) in candidates().zip(reads) {
            match read {
                Ok(vm) => vms.extend(vm.map(|vm| LiveVm {
                    running: guest.running,
                    ..vm
                })),
                Err(error) => {
                    unread = Some(Problem::new(format!(
                        "VM {vmid} may be a node, and cannot be read: {error}"
                    )))
                }
            }
        }
        Ok(Self {
            name: name.to_owned(),
            listed,
            ha_resources,
            ha_rules: ha_rules.unwrap_or_default(),
            vms,
            unread,
        })
    }

    /// A restored backup has the same MAC and UUID, but is not running.
    pub fn node_vms(&self, nodes: &[DiscoveredNode]) -> Vec<NodeVm<'_>> {
        let node_vm = |node: &DiscoveredNode| {
            let alike = self
                .vms
                .iter()
                .filter(|vm| node.hardware_ids.match_score(vm) > 0);
            alike.max_by_key(|vm| (vm.running, node.hardware_ids.match_score(vm)))
        };
        nodes.iter().map(node_vm).collect()
    }
}
