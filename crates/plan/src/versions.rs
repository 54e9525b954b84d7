//! Whether the way from the running versions to Git's is a supported one, and which upgrade comes first.

use super::bootstrap::EtcdState;
use super::view::{ClusterView, ManagedNode};
use kedge_base::problem::Problem;
use kedge_machineconfig::{KubeComponent, compatibility};
use kedge_model::*;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum UpgradeOrder {
    #[default]
    TalosFirst,
    /// The new Talos does not support the Kubernetes that runs now.
    KubernetesFirst,
    Refused,
}

impl UpgradeOrder {
    pub fn frozen(self) -> Option<Next> {
        (self == Self::Refused).then(|| Blocker::Operator.because("Git's versions are refused"))
    }
}

/// The version of each component in each live config, in the order of an upgrade.
pub fn components<'a>(view: &ClusterView<'a>) -> Vec<(KubeComponent, ManagedNode<'a>, Version)> {
    let on_nodes = |component| {
        let members = view
            .declared()
            .map(|(_, member)| member)
            .filter(move |member| member.is_control_plane() || component == KubeComponent::Kubelet);
        members.filter_map(move |member| {
            Some((component, member, member.talos()?.config.parsed.component_version(component)?))
        })
    };
    KubeComponent::ALL.into_iter().flat_map(on_nodes).collect()
}

/// The last version that the whole cluster ran.
pub fn settled(view: &ClusterView) -> Version {
    let recorded = view.members().map(|member| &member.mark.kubernetes).min();
    recorded.unwrap_or(&view.cluster.kubernetes).clone()
}

/// A new node never runs ahead of an API server.
pub fn for_new_node(view: &ClusterView) -> Version {
    let servers = view
        .control_planes()
        .filter_map(|member| member.talos()?.config.parsed.component_version(KubeComponent::ApiServer));
    servers.min().unwrap_or_else(|| {
        if view.etcd_state == EtcdState::NotBootstrapped { view.cluster.kubernetes.clone() } else { settled(view) }
    })
}

pub fn wanted_image(cluster: &Cluster, node: &NodeSpec, running: &Image) -> Image {
    if cluster.policy.external_upgrades {
        return running.clone();
    }
    let schematic = node.schematic.as_ref().map(|schematic| schematic.id.clone()).or_else(|| running.schematic.clone());
    Image { version: cluster.talos.clone(), schematic }
}

/// Why a node cannot go straight to Git's Talos version. A revert may always return a node that an upgrade left broken.
pub fn talos_refusal(cluster: &Cluster, member: &ManagedNode) -> Option<Problem> {
    let (runs, wanted) = (member.talos()?.image.version.minor(), cluster.talos.minor());
    let came_from = member.mark.claim.as_ref().and_then(|claim| claim.from.as_ref()).map(Version::minor);
    talos_step([runs, wanted]).filter(|_| !cluster.policy.external_upgrades && came_from != Some(wanted))
}

/// Why Talos cannot go from the first to the second.
pub fn talos_step([from, to]: [Minor; 2]) -> Option<Problem> {
    step("Talos", from, to, format!("keep {from}; or remove the nodes that run it from Git, and add new ones"))
}

pub fn kubernetes_step([from, to]: [Minor; 2]) -> Option<Problem> {
    step("Kubernetes", from, to, format!("keep {from}"))
}

fn step(what: &str, from: Minor, to: Minor, no_way_back: String) -> Option<Problem> {
    if to > from.next() {
        return Some(Problem::new(format!("{what} cannot skip from {from} to {to}")).hint(path(from, to)));
    }
    (to < from).then(|| Problem::new(format!("{what} cannot go back from {from} to {to}")).hint(no_way_back))
}

/// Why neither of two upgrades can go first.
pub fn pair_step([old_talos, talos]: [Minor; 2], [old, kubernetes]: [Minor; 2]) -> Option<Problem> {
    let unsupported = |talos, kubernetes| compatibility::supports(talos, kubernetes) == Some(false);
    (unsupported(talos, old) && unsupported(old_talos, kubernetes)).then(|| {
        Problem::new(format!(
            "Talos {old_talos} does not support Kubernetes {kubernetes}, nor Talos {talos} Kubernetes {old}"
        ))
        .hint("upgrade them in separate commits, through a pair that both support")
    })
}

/// A setting in the configs that Git's Kubernetes no longer takes.
pub fn removed_setting(cluster: &Cluster) -> Option<Problem> {
    let objection =
        |node: &NodeSpec| compatibility::kubernetes_objections(&node.config, cluster.kubernetes.minor()).pop();
    cluster
        .nodes
        .iter()
        .find_map(objection)
        .map(|objection| Problem::new(objection).hint("remove it from the patches first"))
}

fn path(from: Minor, to: Minor) -> String {
    let stops =
        std::iter::successors(Some(from.next()), |minor| Some(minor.next())).take_while(|minor| *minor < to).take(8);
    let stops: Vec<_> = stops.map(|minor| minor.to_string()).collect();
    format!("go one minor at a time, each at its latest patch: first {}", stops.join(", then "))
}

pub fn upgrade_order(view: &ClusterView, plan: &mut Plan) -> UpgradeOrder {
    let cluster = view.cluster;
    if cluster.policy.external_upgrades {
        return UpgradeOrder::default();
    }
    let live: Vec<_> = components(view).into_iter().map(|(.., version)| version.minor()).collect();
    // An upgrade is not over before its manifests are applied.
    let leaving = view.members().any(|member| member.mark.upgrading_to.is_some()).then(|| settled(view).minor());
    let fits_new_talos =
        live.iter().chain(&leaving).all(|minor| compatibility::supports(cluster.talos.minor(), *minor) != Some(false));
    let talos = view.declared().find_map(|(_, member)| talos_refusal(cluster, &member));
    let refusal = (talos.map(|problem| (Object::Cluster(cluster.name.clone()), problem)))
        .or_else(|| Some((Object::Kubernetes, kubernetes_refusal(view, &live, leaving)?)));
    match refusal {
        Some((object, problem)) => {
            plan.find(FindingKind::Refused, object, problem);
            UpgradeOrder::Refused
        }
        None if fits_new_talos => UpgradeOrder::TalosFirst,
        None => UpgradeOrder::KubernetesFirst,
    }
}

fn kubernetes_refusal(view: &ClusterView, live: &[Minor], leaving: Option<Minor>) -> Option<Problem> {
    let (lowest, highest, wanted) = (*live.iter().min()?, *live.iter().max()?, view.cluster.kubernetes.minor());
    let is_unfinished = view
        .members()
        .any(|member| member.mark.upgrading_to.as_ref().is_some_and(|version| version.minor() == highest));
    let goes_back = wanted < highest && !(is_unfinished && wanted == settled(view).minor());
    let skip = kubernetes_step([lowest, wanted]).filter(|_| wanted > lowest);
    let back = || kubernetes_step([highest, wanted]).filter(|_| goes_back);
    let pair = || {
        let oldest = leaving.map_or(lowest, |leaving| leaving.min(lowest));
        let mut running = view.declared().filter_map(|(_, member)| Some(member.talos()?.image.version.minor()));
        running.find_map(|talos| pair_step([talos, view.cluster.talos.minor()], [oldest, wanted]))
    };
    let doomed = || {
        let api = view.kubernetes()?.removed_apis_in_use.first()?;
        let problem = Problem::new(format!("there are objects of {api}, which Kubernetes {wanted} removed"));
        Some(problem.hint(format!("move or delete what `kubectl get --all-namespaces {api}` lists")))
    };
    let setting = || (wanted > lowest).then(|| removed_setting(view.cluster)).flatten();
    skip.or_else(back).or_else(pair).or_else(doomed).or_else(setting)
}
