//! What can never change on a live node or cluster. One such edit stops every write to the cluster.

use super::guest::duplicates;
use super::view::{ClusterView, ManagedNode, Standing};
use kedge_base::problem::Problem;
use kedge_machineconfig::Config;
use kedge_model::{Cluster, FindingKind, Mark, NodeSpec, Object, Plan};

const NEW_NODE: &str = "restore it; to change it, add a node under a new name, then remove this one";
const NEW_CLUSTER: &str = "restore it; to change it, build a new cluster beside this one";

/// What the rules ask of a node that exists: as it was seen, or as the base of a pull request declares it.
pub struct Existing<'a> {
    pub mark: &'a Mark,
    /// What Git has for its seat. None if it is leaving.
    pub node: Option<&'a NodeSpec>,
    /// Where its boot disk is.
    pub storage: Option<&'a str>,
    /// None if that cannot be read, or equals Git's.
    pub config: Option<&'a Config>,
    pub host_name: Option<&'a str>,
}

impl<'a> Existing<'a> {
    fn of(member: ManagedNode<'a>, node: Option<&'a NodeSpec>) -> Self {
        let config = member.talos().map(|talos| &talos.config);
        let config = config.filter(|config| node.is_some_and(|node| node.config_digest != config.digest));
        Self {
            mark: member.mark,
            node,
            storage: member.vm.and_then(|vm| vm.boot_disk()?.1.storage()),
            config: config.map(|config| &config.parsed),
            host_name: member.kube.map(|kube| kube.name.as_str()),
        }
    }
}

pub fn holds(view: &ClusterView, plan: &mut Plan) -> bool {
    let (cluster, proxmox_state) = (view.cluster, &view.observed.proxmox_state);
    let declared = view.declared().map(|(node, member)| Existing::of(member, Some(node)));
    let existing: Vec<_> =
        declared.chain(view.removed_nodes.iter().map(|removed| Existing::of(*removed, None))).collect();
    let mut refusals = refusals(cluster, &existing);

    let at_its_ids = view.nodes.iter().filter_map(|(_, standing)| match standing {
        Standing::Foreign(vm) => vm.mark.as_ref(),
        _ => None,
    });
    // A cluster that has VMs of its own is not frozen by a twin elsewhere. It only gets no further VM.
    let has_vms = view.members().any(|member| member.vm.is_some());
    let undeclared_vms = proxmox_state.undeclared_vms.iter().filter_map(|vm| vm.mark.as_ref());
    let elsewhere = undeclared_vms.chain(proxmox_state.marked_vms.clusters()).filter(|_| !has_vms);
    let renamed = duplicates::of_cluster(cluster, at_its_ids.chain(elsewhere));
    let moved = view.observed.runs_elsewhere.map(|address| {
        Problem::new(format!("it runs at {address}, but none of its VMs is on the Proxmox that Git names"))
            .hint("put the old `proxmox` back; a second cluster needs a secrets bundle and addresses of its own")
    });
    refusals.extend(renamed.or(moved).map(|problem| (Object::Cluster(cluster.name.clone()), problem)));

    let holds = refusals.is_empty();
    refusals.into_iter().for_each(|(object, problem)| plan.find(FindingKind::Refused, object, problem));
    holds
}

pub fn refusals(cluster: &Cluster, existing: &[Existing]) -> Vec<(Object, Problem)> {
    let mut refusals = Vec::new();
    let mut refuse = |object: Object, what: String, hint: &str| {
        let refusal = (object, cannot_change(&what, hint));
        if !refusals.contains(&refusal) {
            refusals.push(refusal);
        }
    };
    for live in existing {
        match live.node {
            Some(node) => {
                for what in node_changes(cluster, node, live) {
                    refuse(Object::Node(node.name.clone()), what, NEW_NODE);
                }
            }
            None => {
                for (node, what) in reseated(cluster, live.mark) {
                    refuse(Object::Node(node.name.clone()), what, NEW_NODE);
                }
            }
        }
        for what in cluster_changes(cluster, live) {
            refuse(Object::Cluster(cluster.name.clone()), what, NEW_CLUSTER);
        }
    }
    refusals
}

/// The nodes that have a leaver's name or address, in another VM or on bare metal.
fn reseated<'a>(cluster: &'a Cluster, old: &'a Mark) -> impl Iterator<Item = (&'a NodeSpec, String)> {
    let is_its_twin = |node: &&NodeSpec| old.node == node.name || (node.ip.is_some() && !old.dhcp && old.ip == node.ip);
    cluster.nodes.iter().filter(is_its_twin).filter(|node| node.machine_id() != old.machine_id()).map(|node| {
        let what = old.vmid.map_or("the name or bare metal".into(), |vmid| format!("the vmid ({vmid})"));
        let address = old.ip.map(|ip| format!(" at {ip}")).unwrap_or_default();
        (node, format!("{what} of the live node {}{address}", old.node))
    })
}

fn cluster_changes(cluster: &Cluster, live: &Existing) -> Vec<String> {
    let mut changed = Vec::new();
    if live.mark.secrets != cluster.bundle_fingerprint {
        changed.push("the secrets bundle of a live cluster".into());
    }
    if live.mark.endpoint != cluster.network.endpoint {
        changed.push(format!("the VIP or endpoint ({}) of a live cluster", live.mark.endpoint));
    }
    // A new bundle or endpoint shows in the config too, and is said once.
    if let Some((config, node)) = live.config.zip(live.node).filter(|_| changed.is_empty()) {
        let wanted = node.config.identity();
        for (what, value) in config.identity() {
            if wanted.get(what).is_some_and(|wanted| wanted != value) {
                changed.push(format!("the {what} of a live cluster"));
            }
        }
    }
    changed
}

fn cannot_change(what: &str, hint: &str) -> Problem {
    Problem::new(format!("{what} cannot change")).hint(hint)
}

fn node_changes(cluster: &Cluster, node: &NodeSpec, live: &Existing) -> Vec<String> {
    let wanted = Mark::new(cluster, node);
    let mut changed: Vec<_> = changes(live.mark, &wanted).collect();
    // A person may move the disk, and then say so in Git.
    if live.mark.storage != wanted.storage && live.storage != Some(&wanted.storage) {
        changed.push(format!("the storage ({}) of a live node", live.mark.storage));
    }
    if let Some(name) = live.host_name.filter(|_| live.config.is_some())
        && node.config.static_hostname().is_some_and(|wanted| wanted.split('.').next() != name.split('.').next())
    {
        // Unquoted, since it may be from a secret.
        changed.push("the host name of a live node".into());
    }
    changed
}

fn changes(live: &Mark, wanted: &Mark) -> impl Iterator<Item = String> + use<> {
    let address = |mark: &Mark| mark.ip.filter(|_| !mark.dhcp).map_or("DHCP".into(), |ip| ip.to_string());
    let facets = |mark: &Mark| {
        [
            ("name", mark.node.clone()),
            ("address", address(mark)),
            ("role", mark.role.to_string()),
            ("vmid", mark.vmid.map_or("none".into(), |vmid| vmid.to_string())),
            ("Secure Boot", if mark.secure_boot { "on" } else { "off" }.into()),
        ]
    };
    let changed = facets(live).into_iter().zip(facets(wanted)).filter(|(live, wanted)| live != wanted);
    changed.map(|((what, live), _)| format!("the {what} ({live}) of a live node"))
}
