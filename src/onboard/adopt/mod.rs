//! Drafts the files of a running cluster, by reading it.

mod components;
mod discover;
mod hardware;
mod network;
mod rules;
mod sharing;
mod vms;

use std::sync::Arc;

pub use components::WantedComponent;
use discover::{DiscoveredNode, LiveCluster, NodeVm};
use secrecy::ExposeSecret;
use serde_json::json;

use super::discovered::{DiscoveredCluster, Keys, NodeDraft, bundle_path, keys, label};
use super::secret_values::SecretValues;
use super::{Scaffold, Talosconfig};
use kedge_base::problem::{Problem, Problems};
use kedge_io::clients::Connector;
use kedge_machineconfig::{Bundle, KubeComponent};
use kedge_model::{Desired, Role, Tree};
use kedge_spec::Label;
use kedge_sys::clock::Clock;

pub struct Request<'a> {
    pub cluster: &'a str,
    pub talosconfig: &'a Talosconfig,
    pub context: Option<&'a str>,
    /// The cluster's is among these. Without any, it is recovered from a control plane.
    pub bundles: Vec<Bundle>,
    pub components: &'a [WantedComponent],
}

pub async fn draft(
    request: Request<'_>,
    (tree, age_keys): (&Tree, &kedge_sops::Keys),
    connector: Arc<dyn Connector>,
    clock: Clock,
) -> Result<Scaffold, Problems> {
    let name = request.cluster;
    let site = kedge_spec::load(tree, age_keys)?;
    Label::try_from(name.to_owned()).map_err(|rule| Problem::new(format!("`{name}`: {rule}")))?;
    if site.clusters.contains_key(name) {
        let problem = Problem::new(format!("the site has a cluster `{name}` already"));
        return Err(problem
            .hint("to mark it as kedge's, run `kedge apply --adopt`")
            .into());
    }
    let mut scaffold = Scaffold::default();
    scaffold.secret_values = Some(SecretValues::under(
        &format!("talos-{name}"),
        tree,
        age_keys,
    )?);
    let paths = [
        bundle_path(name),
        bundle_path(name).replace(".yaml", ".yml"),
    ];
    let stored = paths
        .iter()
        .find_map(|path| Some((path, tree.files.get(path)?.as_ref().ok()?)));
    let stored = stored
        .map(|(path, bytes)| stored_bundle(path, bytes, age_keys))
        .transpose()?;
    let offered = [Vec::from_iter(stored.clone()), request.bundles].concat();
    let context = request.talosconfig.context(request.context, name)?;
    let LiveCluster {
        bundle,
        nodes: live_nodes,
        stale_nodes,
        releases,
    } = discover::cluster(context, offered, &connector, clock).await?;
    scaffold.notes.extend(stale_nodes.iter().map(stale_note));
    if let Some(same) = site
        .clusters
        .values()
        .find(|cluster| cluster.bundle == bundle)
    {
        let problem = Problem::new(format!("this is the site's cluster `{}`", same.name));
        return Err(problem
            .hint("to draft it under another name, delete its files first")
            .into());
    }
    if stored.as_ref() != Some(&bundle) {
        scaffold.add_secret(bundle_path(name), vec![bundle.to_node()]);
    }
    let inventory = discover::proxmox(&site, &live_nodes, &*connector).await?;
    if site.proxmox.is_empty() {
        let note =
            Problem::new("kedge.yaml names no Proxmox, so every node is drafted as bare metal");
        scaffold.notes.push(
            note.hint(
                "if they are VMs, begin again with `kedge init --no-cluster --endpoint HOST`",
            ),
        );
    }
    let node_vms = inventory.as_ref().map_or_else(
        || vec![None; live_nodes.len()],
        |inventory| inventory.node_vms(&live_nodes),
    );
    let nodes = live_nodes
        .iter()
        .zip(&node_vms)
        .map(|(live, node_vm)| draft_node(live, *node_vm, &site, &mut scaffold.notes));
    let nodes = nodes.collect::<Result<Vec<_>, _>>()?;
    check_names_differ(&nodes, &live_nodes)?;
    node_vms
        .iter()
        .flatten()
        .try_for_each(|vm| vms::check_unmarked(vm, &site.site, name))?;

    let versions = |live: &DiscoveredNode| {
        KubeComponent::ALL.map(|component| live.config.component_version(component))
    };
    let kubernetes = live_nodes
        .iter()
        .flat_map(versions)
        .flatten()
        .chain(live_nodes.iter().filter_map(|it| it.kubelet.clone()));
    let kubernetes = newest("Kubernetes", kubernetes.collect(), &mut scaffold.notes)?;
    let talos = newest(
        "Talos",
        live_nodes
            .iter()
            .map(|it| it.image.version.clone())
            .collect(),
        &mut scaffold.notes,
    )?;
    let mut discovered = DiscoveredCluster {
        name: name.into(),
        bundle,
        talos,
        kubernetes,
        nodes,
        keys: Keys::new(),
        secrets: Vec::new(),
    };
    if let Some(inventory) = &inventory {
        vms::describe(
            &mut discovered,
            inventory,
            &live_nodes,
            &node_vms,
            &mut scaffold.notes,
        )?;
        if site.proxmox.len() > 1 {
            discovered
                .keys
                .insert("proxmox".into(), json!(inventory.name));
        }
    }
    scaffold.notes.extend(dhcp_note(&discovered));
    let components = components::draft(name, request.components, &releases, tree, &mut scaffold)?;
    discovered
        .keys
        .insert("components".into(), json!(components));
    discovered.draft(tree, &mut scaffold)?;
    Ok(scaffold)
}

fn stored_bundle(path: &str, bytes: &[u8], keys: &kedge_sops::Keys) -> Result<Bundle, Problem> {
    let document = kedge_base::yaml::single_document(kedge_sops::documents(path, bytes, keys)?);
    document
        .and_then(|document| Bundle::parse(&document))
        .map_err(|problem| problem.in_file(path))
}

fn stale_note((stale, current): &(String, String)) -> Problem {
    Problem::new(format!(
        "the Node {stale} is left out, since {current} now has its address"
    ))
    .hint(format!("delete it with `kubectl delete node {stale}`"))
}

/// A node is named by the first label of its Node's name.
fn check_names_differ(nodes: &[NodeDraft], live_nodes: &[DiscoveredNode]) -> Result<(), Problem> {
    for (index, node) in nodes.iter().enumerate() {
        if let Some(other) = nodes[..index].iter().position(|it| it.name == node.name) {
            let problem = Problem::new(format!(
                "the Nodes {} and {} would both be the node `{}`",
                live_nodes[other].name, live_nodes[index].name, node.name
            ));
            return Err(problem.hint("give one a host name that differs before its first dot"));
        }
    }
    Ok(())
}

/// An older one would ask for a downgrade.
fn newest<T: Ord + std::fmt::Display>(
    what: &str,
    mut versions: Vec<T>,
    notes: &mut Vec<Problem>,
) -> Result<T, Problem> {
    versions.sort();
    versions.dedup();
    let newest = versions
        .pop()
        .ok_or_else(|| Problem::new(format!("no node tells its {what} version")))?;
    let behind = |oldest| {
        format!(
            "some nodes still run {what} {oldest}; once it enforces, kedge upgrades them to {newest}"
        )
    };
    notes.extend(versions.first().map(behind).map(Problem::new));
    Ok(newest)
}

fn draft_node(
    live: &DiscoveredNode,
    node_vm: NodeVm,
    site: &Desired,
    notes: &mut Vec<Problem>,
) -> Result<NodeDraft, Problem> {
    let DiscoveredNode {
        config,
        image,
        platform,
        ..
    } = live;
    let installer = config.installer_image().unwrap_or_default();
    let is_stock = installer.is_empty() || installer.starts_with("ghcr.io/siderolabs/installer");
    let unsupported_image = match (platform.as_str(), node_vm) {
        _ if image.schematic.is_none() && !is_stock && !installer.contains("factory") => {
            Some("its installer is none of an Image Factory's".into())
        }
        ("metal", None) if live.has_secure_boot => Some("it is bare metal with Secure Boot".into()),
        ("metal", _) | ("nocloud", Some(_)) => None,
        (platform, _) => Some(format!(
            "kedge would replace its {platform} image with another platform's"
        )),
    };
    if node_vm.is_none() && !site.proxmox.is_empty() {
        let note = Problem::new(format!(
            "{} runs in no VM that the token sees, and is drafted as bare metal",
            live.name
        ));
        notes.push(
            note.hint("if it has a VM, grant VM.Audit on that, delete the draft and adopt again"),
        );
    }
    Ok(NodeDraft {
        name: label(&live.name)?,
        role: if config.identity()["role"] == "worker" {
            Role::Worker
        } else {
            Role::ControlPlane
        },
        address: live.address,
        config: config.clone(),
        talos: image.version.clone(),
        schematic: image.schematic.clone().map(Into::into),
        is_metal: node_vm.is_none(),
        is_nocloud: node_vm.is_some() && platform == "nocloud",
        unsupported_image,
        keys: keys(
            json!({"uuid": Some(&live.hardware_ids.uuid).filter(|uuid| node_vm.is_none() && !uuid.is_empty())}),
        ),
    })
}

/// The nodes whose address neither cloud-init nor their config gives.
fn dhcp_note(discovered: &DiscoveredCluster) -> Option<Problem> {
    let is_leased = |node: &&NodeDraft| {
        let own = node
            .keys
            .get("vm")
            .and_then(|vm| vm.pointer("/nics/net0/ip"));
        !discovered.has_cloud_init(node)
            && own.is_none_or(|ip| ip == "dhcp")
            && !node
                .config
                .text()
                .expose_secret()
                .contains(&format!("{}/", node.address))
    };
    let names: Vec<_> = discovered
        .nodes
        .iter()
        .filter(is_leased)
        .map(|node| node.name.as_str())
        .collect();
    let note = Problem::new(format!(
        "DHCP seems to give the addresses of {}, which the draft fixes",
        names.join(", ")
    ));
    (!names.is_empty()).then(|| note.hint("reserve them in the DHCP server"))
}
