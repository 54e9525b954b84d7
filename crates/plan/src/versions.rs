//! Whether the way from the running versions to Git's is a supported one, and which upgrade comes
//! first.

use kedge_base::problem::Problem;
use kedge_machineconfig::{KubeComponent, compatibility};
use kedge_model::{
    Cluster, Finding, FindingKind, Image, LiveConfig, LocalEtcd, Machine, Minor, NodeSpec, Object,
    Seen, TalosState, Version,
};

use crate::bootstrap::EtcdState;
use crate::node::ManagedNode;
use crate::view::ClusterView;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpgradeOrder {
    TalosFirst,
    /// The new Talos does not support the Kubernetes that runs now.
    KubernetesFirst,
}

/// One of Kubernetes' own programs, such as the API server, as one node's live config has it.
pub struct Program<'a> {
    pub component: KubeComponent,
    pub node: ManagedNode<'a>,
    pub config: &'a LiveConfig,
    pub version: Version,
}

/// In the order of an upgrade.
pub fn programs<'a>(view: &ClusterView<'a>) -> Vec<Program<'a>> {
    let mut programs = Vec::new();
    for component in KubeComponent::ALL {
        for (_, node) in view.declared() {
            if (node.is_control_plane() || component == KubeComponent::Kubelet)
                && let Some(TalosState { config, .. }) = node.talos()
                && let Some(version) = config.parsed.component_version(component)
            {
                programs.push(Program {
                    component,
                    node,
                    config,
                    version,
                });
            }
        }
    }
    programs
}

/// The last Kubernetes version that the whole cluster ran.
pub fn last_reached(view: &ClusterView) -> Version {
    let recorded = view.managed_nodes().map(|node| &node.mark.kubernetes).min();
    recorded.unwrap_or(&view.cluster.kubernetes).clone()
}

/// Of Kubernetes. It is not over before its manifests are applied.
pub fn is_upgrade_under_way(view: &ClusterView) -> bool {
    view.managed_nodes()
        .any(|node| node.mark.upgrading_to.is_some())
}

/// A new node never runs ahead of an API server.
pub fn for_new_node(view: &ClusterView) -> Version {
    let configs = view
        .control_planes()
        .filter_map(|node| Some(&node.talos()?.config.parsed));
    match configs
        .filter_map(|config| config.component_version(KubeComponent::ApiServer))
        .min()
    {
        Some(oldest) => oldest,
        None if view.etcd_state == EtcdState::NotBootstrapped => view.cluster.kubernetes.clone(),
        None => last_reached(view),
    }
}

pub fn wanted_image(cluster: &Cluster, spec: &NodeSpec, running: &Image) -> Image {
    if cluster.policy.external_upgrades {
        return running.clone();
    }
    let schematic = spec
        .schematic
        .as_ref()
        .map(|schematic| schematic.id.clone())
        .or_else(|| running.schematic.clone());
    Image {
        version: cluster.talos.clone(),
        schematic,
    }
}

/// Gives the refusal if Git's versions cannot be reached.
pub fn upgrade_order(view: &ClusterView) -> Result<UpgradeOrder, Box<Finding>> {
    let cluster = view.cluster;
    if cluster.policy.external_upgrades {
        return Ok(UpgradeOrder::TalosFirst);
    }
    let refusal = |object, problem| Finding {
        object,
        kind: FindingKind::Refused,
        problem,
    };
    for (spec, node) in view.declared() {
        check_talos_upgrade(cluster, spec, &node)
            .map_err(|problem| refusal(Object::Cluster(cluster.name.clone()), problem))?;
    }
    let live: Vec<_> = programs(view)
        .iter()
        .map(|program| program.version.minor())
        .collect();
    let unfinished = is_upgrade_under_way(view).then(|| last_reached(view).minor());
    check_kubernetes_upgrade(view, &live, unfinished)
        .map_err(|problem| refusal(Object::Kubernetes, problem))?;
    if live
        .iter()
        .chain(&unfinished)
        .any(|minor| is_unsupported(cluster.talos.minor(), *minor))
    {
        return Ok(UpgradeOrder::KubernetesFirst);
    }
    Ok(UpgradeOrder::TalosFirst)
}

/// A node can go straight to Git's Talos version.
pub fn check_talos_upgrade(
    cluster: &Cluster,
    spec: &NodeSpec,
    node: &ManagedNode,
) -> Result<(), Problem> {
    if cluster.policy.external_upgrades {
        return Ok(());
    }
    check_can_run(spec, node, cluster.talos.minor())
}

/// A revert may return a node that an upgrade left broken, unless etcd has moved on.
fn check_can_run(spec: &NodeSpec, node: &ManagedNode, wanted: Minor) -> Result<(), Problem> {
    let Some(talos) = node.talos() else {
        return Ok(());
    };
    let running = &talos.image.version;
    let wanted_etcd = compatibility::etcd_of(wanted);
    if wanted < running.minor()
        && !spec.config.names_etcd_image()
        && let Some(etcd) = etcd_data_version(node).filter(|etcd| *etcd > wanted_etcd)
    {
        let problem = Problem::new(format!(
            "Talos cannot go back from {} to {wanted}, since its etcd {wanted_etcd} cannot read the data of {etcd}",
            running.minor()
        ));
        return Err(problem.hint(format!(
            "set `talos.version` to {running} again, and fix the cause of any halt there"
        )));
    }
    if came_from(node) == Some(wanted) {
        return Ok(());
    }
    check_talos_step([running.minor(), wanted])
}

fn came_from(node: &ManagedNode) -> Option<Minor> {
    node.mark.claim.as_ref()?.from.as_ref().map(Version::minor)
}

/// etcd raises its data to the version of its oldest member, as soon as that runs. None if this
/// node's member does not run, since a revert then takes nothing away.
fn etcd_data_version(node: &ManagedNode) -> Option<Minor> {
    let version = |talos: &TalosState| match talos.etcd {
        Seen::Known(LocalEtcd::Healthy { version, .. }) => version,
        _ => None,
    };
    version(node.talos()?)?;
    let members = node
        .observed
        .machines
        .values()
        .filter_map(|machine| match machine {
            Machine::Configured(talos) => version(talos),
            _ => None,
        });
    members.min()
}

/// The release that a halted node came from, if the cluster can no longer return to it.
pub fn release_left_for_good(view: &ClusterView, halted: &ManagedNode) -> Option<Minor> {
    let earlier = came_from(halted).filter(|earlier| *earlier < view.cluster.talos.minor())?;
    let is_refused = view
        .declared()
        .any(|(spec, node)| check_can_run(spec, &node, earlier).is_err());
    is_refused.then_some(earlier)
}

/// `unfinished` is the release that an upgrade under way is leaving.
fn check_kubernetes_upgrade(
    view: &ClusterView,
    live: &[Minor],
    unfinished: Option<Minor>,
) -> Result<(), Problem> {
    let (Some(&lowest), Some(&highest)) = (live.iter().min(), live.iter().max()) else {
        return Ok(());
    };
    let wanted = view.cluster.kubernetes.minor();
    if wanted > lowest {
        check_kubernetes_step([lowest, wanted])?;
    }
    let is_highest_unfinished = view
        .managed_nodes()
        .any(|node| node.mark.upgrading_to.as_ref().map(Version::minor) == Some(highest));
    let is_revert = is_highest_unfinished && wanted == last_reached(view).minor();
    if wanted < highest && !is_revert {
        check_kubernetes_step([highest, wanted])?;
    }
    let oldest = unfinished.map_or(lowest, |unfinished| unfinished.min(lowest));
    for talos in view.declared().filter_map(|(_, node)| node.talos()) {
        check_one_can_go_first(
            [talos.image.version.minor(), view.cluster.talos.minor()],
            [oldest, wanted],
        )?;
    }
    if let Some(api) = view
        .kubernetes()
        .and_then(|kubernetes| kubernetes.removed_apis_in_use.first())
    {
        let problem = Problem::new(format!(
            "there are objects of {api}, which Kubernetes {wanted} removed"
        ));
        return Err(problem.hint(format!(
            "move or delete what `kubectl get --all-namespaces {api}` lists"
        )));
    }
    if wanted > lowest {
        check_no_removed_setting(view.cluster)?;
    }
    Ok(())
}

pub fn check_talos_step([from, to]: [Minor; 2]) -> Result<(), Problem> {
    check_step(
        "Talos",
        from,
        to,
        format!("keep {from}; or remove the nodes that run it from Git, and add new ones"),
    )
}

pub fn check_kubernetes_step([from, to]: [Minor; 2]) -> Result<(), Problem> {
    check_step("Kubernetes", from, to, format!("keep {from}"))
}

fn check_step(what: &str, from: Minor, to: Minor, no_way_back: String) -> Result<(), Problem> {
    if to > from.next() {
        let stops = std::iter::successors(Some(from.next()), |minor| Some(minor.next()))
            .take_while(|minor| *minor < to);
        let stops: Vec<_> = stops.take(8).map(|minor| minor.to_string()).collect();
        let hint = format!(
            "go one minor at a time, each at its latest patch: first {}",
            stops.join(", then ")
        );
        return Err(Problem::new(format!("{what} cannot skip from {from} to {to}")).hint(hint));
    }
    if to < from {
        return Err(
            Problem::new(format!("{what} cannot go back from {from} to {to}")).hint(no_way_back),
        );
    }
    Ok(())
}

/// Of an upgrade of Talos and one of Kubernetes, each given as the old release and the new.
pub fn check_one_can_go_first(
    [old_talos, talos]: [Minor; 2],
    [old, kubernetes]: [Minor; 2],
) -> Result<(), Problem> {
    if is_unsupported(talos, old) && is_unsupported(old_talos, kubernetes) {
        let message = format!(
            "Talos {old_talos} does not support Kubernetes {kubernetes}, nor Talos {talos} Kubernetes {old}"
        );
        return Err(Problem::new(message)
            .hint("upgrade them in separate commits, through a pair that both support"));
    }
    Ok(())
}

fn is_unsupported(talos: Minor, kubernetes: Minor) -> bool {
    compatibility::supports(talos, kubernetes) == Some(false)
}

/// The configs have no setting that Git's Kubernetes no longer takes.
pub fn check_no_removed_setting(cluster: &Cluster) -> Result<(), Problem> {
    for spec in &cluster.nodes {
        if let Some(removed) =
            compatibility::removed_settings(&spec.config, cluster.kubernetes.minor()).pop()
        {
            return Err(Problem::new(removed).hint("remove it from the patches first"));
        }
    }
    Ok(())
}
