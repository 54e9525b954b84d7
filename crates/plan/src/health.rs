//! What is wrong with one node.

use super::view::{ClusterView, ManagedNode};
use kedge_machineconfig::KubeComponent;
use kedge_model::Stage;
use kedge_model::{LocalEtcd, Machine, Seen};

impl ClusterView<'_> {
    /// As far as the node itself can tell, which needs no Kubernetes.
    pub fn talos_ailment(&self, member: &ManagedNode) -> Option<String> {
        self.own_verdict(member, self.has_network)
    }

    fn own_verdict(&self, member: &ManagedNode, needs_ready: bool) -> Option<String> {
        let name = member.name();
        let talos = match member.machine {
            None => return Some(format!("the VM of {name} is stopped")),
            Some(Machine::Unreachable(why)) => return Some(format!("{name} does not answer ({})", why.message)),
            Some(Machine::Maintenance { .. }) => return Some(format!("{name} is in maintenance mode")),
            Some(Machine::Foreign) => return Some(format!("{} answers for another cluster", member.address())),
            Some(Machine::Configured(talos)) => talos,
        };
        let unmet = talos.unmet.iter().filter(|condition| needs_ready || !condition.is_node_ready());
        let unmet: Vec<_> = unmet.map(|condition| format!("{}: {}", condition.name, condition.reason)).collect();
        match &talos.etcd {
            Seen::Known(LocalEtcd::Unhealthy(why)) => Some(format!("etcd on {name} is unhealthy: {why}")),
            Seen::Known(LocalEtcd::Healthy { learner: true, .. }) => Some(format!("etcd on {name} is still a learner")),
            _ if talos.stage != Stage::Running => Some(format!("{name} is {}", talos.stage)),
            Seen::Absent | Seen::Unknown(_) if member.is_control_plane() => {
                Some(format!("etcd is not running on {name}"))
            }
            _ => (!unmet.is_empty()).then(|| format!("{name} is not ready ({})", unmet.join("; "))),
        }
    }

    /// None only if both Talos and Kubernetes say that the node's present boot works.
    pub fn unhealthy_reason(&self, member: &ManagedNode) -> Option<String> {
        let name = member.name();
        let kubernetes = || match (&self.observed.kubernetes, member.kube) {
            (Seen::Unknown(why), _) => Some(format!("Kubernetes does not answer ({})", why.message)),
            (_, None) => Some(format!("{name} has not registered with Kubernetes")),
            (_, Some(node)) if !node.ready || member.talos().is_some_and(|talos| talos.boot_id != node.boot_id) => {
                Some(format!("{name} is not Ready"))
            }
            _ => (KubeComponent::ALL.into_iter().find(|component| !self.runs(member, *component)))
                .map(|component| format!("{component} on {name} is not ready at its configured version")),
        };
        self.talos_ailment(member).or_else(kubernetes)
    }

    /// What is known to be wrong with a node. Kubernetes counts where it answers, and readiness with `needs_ready`.
    pub fn known_ailment(&self, member: &ManagedNode, needs_ready: bool) -> Option<String> {
        let name = member.name();
        let in_kubernetes = || match (self.kubernetes()?, member.kube) {
            (_, None) => Some(format!("{name} has no Node object")),
            (_, Some(node)) if node.is_unreachable => Some(format!("the kubelet of {name} does not report")),
            (_, Some(node)) => (needs_ready && !node.ready).then(|| format!("{name} is not Ready")),
        };
        self.own_verdict(member, needs_ready).or_else(in_kubernetes)
    }

    /// None only once whatever its new config restarts has been seen to run with it, and the node is healthy.
    pub fn ailment_on_new_config(&self, member: &ManagedNode, needs_ready: bool) -> Option<String> {
        let name = member.name();
        if let Some(unhealthy_reason) = self.known_ailment(member, needs_ready) {
            return Some(unhealthy_reason);
        }
        let (kubernetes, node) = match (&self.observed.kubernetes, member.kube) {
            (Seen::Known(kubernetes), Some(node)) => (kubernetes, node),
            (Seen::Unknown(why), _) => return Some(format!("Kubernetes does not answer ({})", why.message)),
            _ => return Some("Kubernetes does not answer".into()),
        };
        let restarts = match member.talos().map(|talos| &talos.restarts) {
            Some(Seen::Known(restarts)) => restarts,
            Some(Seen::Unknown(why)) => {
                return Some(format!("the services of {name} cannot be read ({})", why.message));
            }
            _ => return Some(format!("the services of {name} have not been read")),
        };
        if restarts.is_kubelet_outdated {
            return Some(format!("the kubelet of {name} has not restarted"));
        }
        restarts.static_pods.iter().find_map(|(component, versions)| {
            let mut pods = kubernetes.static_pods.iter();
            match pods.find(|pod| pod.node == node.name && pod.component == *component && pod.versions == *versions) {
                None => Some(format!("{component} on {name} has not restarted")),
                Some(pod) => (!pod.ready).then(|| format!("{component} on {name} is not Ready")),
            }
        })
    }

    /// Whether a component runs as the node's config says.
    pub fn runs(&self, member: &ManagedNode, component: KubeComponent) -> bool {
        let (Some(talos), Some(node), Some(kubernetes)) = (member.talos(), member.kube, self.kubernetes()) else {
            return false;
        };
        match (component, talos.config.parsed.component_version(component)) {
            (KubeComponent::Proxy, _) | (_, None) => true,
            (KubeComponent::Kubelet, version) => node.ready && node.kubelet == version,
            _ if !member.is_control_plane() => true,
            (_, version) => (kubernetes.static_pods.iter())
                .any(|pod| pod.node == node.name && pod.component == component && pod.ready && pod.version == version),
        }
    }

    /// Known to be out of service, as opposed to merely unconfirmed.
    pub fn is_down(&self, member: &ManagedNode) -> bool {
        self.talos_ailment(member).is_some() || member.kube.is_some_and(|node| !node.ready)
    }
}
