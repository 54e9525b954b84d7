//! What can never change on a live node or cluster. One such edit stops every write to the cluster.

use kedge_base::problem::Problem;
use kedge_machineconfig::Config;
use kedge_model::{Cluster, FindingKind, Mark, NodeSpec, Object, Plan};

use crate::guest::{VmStatus, duplicates};
use crate::node::ManagedNode;
use crate::view::ClusterView;

const NEW_NODE: &str =
    "restore it; to change it, add a node under a new name, then remove this one";
const NEW_CLUSTER: &str = "restore it; to change it, build a new cluster beside this one";

/// What the rules ask of a node that exists: as it was seen, or as the base of a pull request
/// declares it.
pub struct Existing<'a> {
    pub mark: &'a Mark,
    /// What Git has for its VM or bare metal. None if it is leaving.
    pub spec: Option<&'a NodeSpec>,

    /// None if that cannot be read, or equals Git's.
    pub config: Option<&'a Config>,
    pub host_name: Option<&'a str>,
    /// Whether it has booted under UEFI. None if it has not booted, or that cannot be told.
    pub is_uefi: Option<bool>,
}

impl<'a> Existing<'a> {
    fn of(view: &ClusterView, node: ManagedNode<'a>, spec: Option<&'a NodeSpec>) -> Self {
        let config = node.talos().map(|talos| &talos.config);
        let config =
            config.filter(|config| spec.is_some_and(|spec| spec.config_digest != config.digest));
        Self {
            mark: node.mark,
            spec,

            config: config.map(|config| &config.parsed),
            host_name: node.kube.map(|kube| kube.name.as_str()),
            is_uefi: spec.and_then(|spec| booted_under_uefi(view, spec, &node)),
        }
    }
}

/// A node that does not answer may be down because its VM has the wrong firmware. Then Git's is the
/// fix, if it is a revert or has not changed.
fn booted_under_uefi(view: &ClusterView, spec: &NodeSpec, node: &ManagedNode) -> Option<bool> {
    let answers = node.talos().is_some() || node.is_in_maintenance_mode();
    let last_synced = view
        .context
        .record
        .last_synced
        .get(&node.object().to_string());
    let may_be_the_fix = node.mark.claim.is_some() || last_synced == Some(&view.target(spec));
    let is_known = answers || (node.mark.joined && !may_be_the_fix);
    is_known.then_some(node.vm?.value("bios") == Some("ovmf"))
}

/// The findings, if Git has such an edit.
pub fn refuse(view: &ClusterView) -> Option<Plan> {
    let declared = view
        .declared()
        .map(|(spec, node)| Existing::of(view, node, Some(spec)));
    let existing: Vec<_> = declared
        .chain(
            view.removed_nodes
                .iter()
                .map(|node| Existing::of(view, *node, None)),
        )
        .collect();
    let mut plan = Plan::default();
    for (object, problem) in refusals(view.cluster, &existing) {
        plan.find(FindingKind::Refused, object, problem);
    }
    if let Err(problem) = check_not_renamed_or_moved(view) {
        plan.find(
            FindingKind::Refused,
            Object::Cluster(view.cluster.name.clone()),
            problem,
        );
    }
    plan.has_errors().then_some(plan)
}

fn check_not_renamed_or_moved(view: &ClusterView) -> Result<(), Problem> {
    let proxmox_state = &view.observed.proxmox_state;
    // The journal keeps bare metal's marks under the secrets bundle, whatever the names are.
    let mut marks: Vec<_> = view.observed.metal.values().collect();
    for (_, status) in &view.nodes {
        if let VmStatus::Foreign(vm) = status {
            marks.extend(&vm.mark);
        }
    }
    // A cluster that has VMs of its own is not frozen by a duplicate elsewhere. It only gets no
    // further VM.
    if !view.managed_nodes().any(|node| node.vm.is_some()) {
        marks.extend(
            proxmox_state
                .undeclared_vms
                .iter()
                .filter_map(|vm| vm.mark.as_ref()),
        );
        marks.extend(proxmox_state.marked_vms.clusters());
    }
    duplicates::check_cluster(view.cluster, marks)?;
    if let Some(address) = view.observed.runs_elsewhere {
        let problem = Problem::new(format!(
            "it runs at {address}, but none of its VMs is on the Proxmox that Git names"
        ));
        return Err(problem
            .hint("put the old `proxmox` back; a second cluster needs a secrets bundle and addresses of its own"));
    }
    Ok(())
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
        match live.spec {
            Some(spec) => {
                if let Some(is_uefi) = replaced_firmware(spec, live) {
                    let hint = format!(
                        "Talos keeps only the boot loader that it first used, so put `uefi: {is_uefi}` back, or undo a switch made in Proxmox; to change it, add a node under a new name, then remove this one"
                    );
                    refuse(
                        Object::Node(spec.name.clone()),
                        "the firmware of a node that has booted".into(),
                        &hint,
                    );
                }
                for what in node_changes(cluster, spec, live) {
                    refuse(Object::Node(spec.name.clone()), what, NEW_NODE);
                }
            }
            None => {
                for (spec, what) in on_another_machine(cluster, live.mark) {
                    refuse(Object::Node(spec.name.clone()), what, NEW_NODE);
                }
            }
        }
        for what in cluster_changes(cluster, live) {
            refuse(Object::Cluster(cluster.name.clone()), what, NEW_CLUSTER);
        }
    }
    refusals
}

/// The nodes that have a removed node's name or address, in another VM or on bare metal.
fn on_another_machine<'a>(
    cluster: &'a Cluster,
    old: &'a Mark,
) -> impl Iterator<Item = (&'a NodeSpec, String)> {
    let is_same_node = |spec: &&NodeSpec| {
        old.node == spec.name || (spec.ip.is_some() && !old.dhcp && old.ip == spec.ip)
    };
    cluster
        .nodes
        .iter()
        .filter(is_same_node)
        .filter(|spec| spec.machine_id() != old.machine_id())
        .map(|spec| {
            let what = old.vmid.map_or("the name or bare metal".into(), |vmid| {
                format!("the vmid ({vmid})")
            });
            let address = old.ip.map(|ip| format!(" at {ip}")).unwrap_or_default();
            (
                spec,
                format!("{what} of the live node {}{address}", old.node),
            )
        })
}

fn cluster_changes(cluster: &Cluster, live: &Existing) -> Vec<String> {
    let mut changed = Vec::new();
    if live.mark.secrets != cluster.bundle_fingerprint {
        changed.push("the secrets bundle of a live cluster".into());
    }
    if live.mark.endpoint != cluster.network.endpoint {
        changed.push(format!(
            "the VIP or endpoint ({}) of a live cluster",
            live.mark.endpoint
        ));
    }
    // A new bundle or endpoint shows in the config too, and is said once.
    if let Some((config, spec)) = live.config.zip(live.spec)
        && changed.is_empty()
    {
        let wanted = spec.config.identity();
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

/// The `uefi` that it has booted with, if Git has the other. A change of Secure Boot is refused by
/// itself.
fn replaced_firmware(spec: &NodeSpec, live: &Existing) -> Option<bool> {
    let wanted = spec.vm.as_ref()?.is_uefi()?;
    live.is_uefi
        .filter(|is_uefi| *is_uefi != wanted && live.mark.secure_boot == spec.build.has_secure_boot)
}

fn node_changes(cluster: &Cluster, spec: &NodeSpec, live: &Existing) -> Vec<String> {
    let wanted = Mark::new(cluster, spec);
    let mut changed: Vec<_> = changes(live.mark, &wanted).collect();
    if let Some(name) = live.host_name
        && live.config.is_some()
        && spec
            .config
            .static_hostname()
            .is_some_and(|wanted| wanted.split('.').next() != name.split('.').next())
    {
        // Unquoted, since it may be from a secret.
        changed.push("the host name of a live node".into());
    }
    changed
}

fn changes(live: &Mark, wanted: &Mark) -> impl Iterator<Item = String> + use<> {
    let address = |mark: &Mark| match mark.ip {
        Some(ip) if !mark.dhcp => ip.to_string(),
        _ => "DHCP".into(),
    };
    let fixed_fields = |mark: &Mark| {
        [
            ("name", mark.node.clone()),
            ("address", address(mark)),
            ("role", mark.role.to_string()),
            (
                "vmid",
                mark.vmid.map_or("none".into(), |vmid| vmid.to_string()),
            ),
            (
                "Secure Boot",
                if mark.secure_boot { "on" } else { "off" }.into(),
            ),
        ]
    };
    let changed = fixed_fields(live)
        .into_iter()
        .zip(fixed_fields(wanted))
        .filter(|(live, wanted)| live != wanted);
    changed.map(|((what, live), _)| format!("the {what} ({live}) of a live node"))
}
