//! The guard's own reading of a cluster's nodes.

use std::net::Ipv4Addr;

use kedge_machineconfig::KubeComponent;
use kedge_model::{
    Claim, Cluster, Etcd, EtcdMember, KubeNode, KubernetesState, LiveVm, LocalEtcd, Machine, Mark,
    NodeSpec, Observed, Role, Seen, Stage, TalosState, VmId, VmSpec,
};

use crate::StepCheck;
use crate::write::NodeRef;

#[derive(Default)]
pub struct Nodes<'a> {
    pub cluster: Option<&'a Cluster>,
    pub observed: Option<&'a Observed>,
    /// Each VM and bare-metal machine with the cluster's mark.
    pub all: Vec<Node<'a>>,
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub mark: &'a Mark,
    pub vm: Option<&'a LiveVm>,
    pub machine: Option<&'a Machine>,
    kubernetes: Option<&'a KubernetesState>,
}

impl<'a> Nodes<'a> {
    pub fn of(cluster: &'a Cluster, observed: &'a Observed) -> Self {
        let in_vms = observed
            .vms
            .values()
            .filter_map(Seen::known)
            .filter_map(|vm| Some((Some(vm), vm.mark.as_ref()?)));
        let mut all = Vec::new();
        for (vm, mark) in in_vms.chain(observed.metal.values().map(|mark| (None, mark))) {
            if mark.site == cluster.site && mark.cluster == cluster.name {
                let machine = observed.machines.get(&mark.machine_id());
                all.push(Node {
                    mark,
                    vm,
                    machine,
                    kubernetes: observed.kubernetes.known(),
                });
            }
        }
        Self {
            cluster: Some(cluster),
            observed: Some(observed),
            all,
        }
    }

    pub fn etcd(&self) -> Option<&'a Etcd> {
        self.observed?.etcd.known()
    }

    pub fn kube_nodes(&self) -> &'a [KubeNode] {
        self.observed
            .and_then(|observed| observed.kubernetes.known())
            .map_or(&[], |kubernetes| &kubernetes.nodes)
    }

    pub fn others(&self, node: &Node) -> impl Iterator<Item = &Node<'a>> {
        self.all
            .iter()
            .filter(move |other| !std::ptr::eq(other.mark, node.mark))
    }

    /// By the id that it reports. Otherwise by a name of its own, or by its address unless that is
    /// a lease which has passed to another node.
    pub fn is_member_of(&self, member: &EtcdMember, node: &Node) -> bool {
        if let Some(id) = node.member_id() {
            return id == member.id;
        }
        if node.mark.role != Role::ControlPlane
            || self
                .others(node)
                .any(|other| other.member_id() == Some(member.id))
        {
            return false;
        }
        let has_its_address = node
            .mark
            .ip
            .is_some_and(|ip| member.addresses.contains(&ip));
        node.goes_by(&member.name)
            || (has_its_address
                && !self.others(node).any(|other| {
                    other.mark.role == Role::ControlPlane && other.goes_by(&member.name)
                }))
    }

    pub fn in_vm(&self, vmid: VmId) -> Option<Node<'a>> {
        self.all
            .iter()
            .copied()
            .find(|node| node.mark.vmid == Some(vmid))
    }

    /// `name` decides between nodes that have one address, as two that DHCP has yet to serve.
    pub fn find(&self, target: NodeRef, name: Option<&str>) -> Option<Node<'a>> {
        let is_it = |node: &&Node| match target {
            NodeRef::Address(address) => node.mark.ip.unwrap_or(Ipv4Addr::UNSPECIFIED) == address,
            NodeRef::Name(name) => node.mark.node == name,
            NodeRef::KubeNode(name) => node.kube_nodes().any(|kube| kube.name == name),
            NodeRef::HostOf(pod) => node
                .kube_nodes()
                .any(|kube| kube.pods.iter().flatten().any(|own| own == pod)),
        };
        self.all
            .iter()
            .filter(is_it)
            .min_by_key(|node| Some(node.mark.node.as_str()) != name)
            .copied()
    }
}

impl<'a> StepCheck<'a> {
    /// The node that the step acts on, if there is one and it is this cluster's.
    pub(crate) fn node(&self) -> Option<Node<'a>> {
        self.nodes
            .find(self.write.node_ref()?, self.change.object.node())
    }

    /// The first node in Git whose VM cannot be read.
    pub(crate) fn unreadable_node(&self) -> Option<&'a NodeSpec> {
        let is_unreadable =
            |guest: &VmSpec| matches!(self.vms.get(&guest.vmid), Some(Seen::Unknown(_)));
        self.nodes
            .cluster?
            .nodes
            .iter()
            .find(|spec| spec.vm.as_ref().is_some_and(is_unreadable))
    }
}

impl<'a> Node<'a> {
    pub fn name(&self) -> String {
        self.mark.node.clone()
    }

    pub fn talos(&self) -> Option<&'a TalosState> {
        match self.machine {
            Some(Machine::Configured(talos)) => Some(talos),
            _ => None,
        }
    }

    /// Every Node object that may be its own. One that has run under two names has two.
    pub fn kube_nodes(&self) -> impl Iterator<Item = &'a KubeNode> {
        self.kubernetes
            .into_iter()
            .flat_map(|kubernetes| &kubernetes.nodes)
            .filter(|kube| {
                kube.name == self.mark.node
                    || self.mark.ip.is_some_and(|ip| kube.addresses.contains(&ip))
                    || self
                        .talos()
                        .is_some_and(|talos| talos.boot_id == kube.boot_id)
                    || (self.mark.joined
                        && self
                            .vm
                            .and_then(LiveVm::uuid)
                            .is_some_and(|uuid| uuid.eq_ignore_ascii_case(&kube.system_uuid)))
            })
    }

    fn goes_by(&self, host: &str) -> bool {
        let in_config = self
            .talos()
            .and_then(|talos| talos.config.parsed.static_hostname());
        [
            Some(self.mark.node.as_str()),
            self.vm.and_then(|vm| vm.value("name")),
            in_config.as_deref(),
        ]
        .into_iter()
        .flatten()
        .chain(self.kube_nodes().map(|kube| kube.name.as_str()))
        .any(|name| names_host(name, host))
    }

    fn member_id(&self) -> Option<u64> {
        match self.talos()?.etcd {
            Seen::Known(LocalEtcd::Healthy { id, .. }) => Some(id),
            _ => None,
        }
    }

    /// Its etcd member's id, if that is a healthy voter.
    pub fn healthy_voter_id(&self) -> Option<u64> {
        match self.talos()?.etcd {
            Seen::Known(LocalEtcd::Healthy {
                id, learner: false, ..
            }) => Some(id),
            _ => None,
        }
    }

    /// Talos finds nothing wrong with it, and Kubernetes, where that answers, has it Ready.
    pub fn is_up(&self) -> bool {
        self.talos()
            .is_some_and(|talos| talos.stage == Stage::Running && talos.unmet.is_empty())
            && (self.mark.role == Role::Worker || self.healthy_voter_id().is_some())
            && (self.kubernetes.is_none() || self.kube_nodes().any(|kube| kube.ready))
    }

    /// It has joined and is up, on the boot that Kubernetes knows. Only such a node is missed when
    /// it is taken down.
    pub fn is_in_service(&self) -> bool {
        self.mark.joined
            && self.is_up()
            && (self.kubernetes.is_none() || self.ready_on_this_boot().is_some())
    }

    pub fn ready_on_this_boot(&self) -> Option<&'a KubeNode> {
        let talos = self.talos()?;
        self.kube_nodes()
            .find(|kube| kube.ready && kube.boot_id == talos.boot_id)
    }

    /// Kubernetes shows one of its programs to run at the version that the node's config gives it.
    pub fn is_seen_to_run(&self, component: KubeComponent) -> bool {
        let (Some(talos), Some(kube), Some(kubernetes)) =
            (self.talos(), self.ready_on_this_boot(), self.kubernetes)
        else {
            return false;
        };
        let version = talos.config.parsed.component_version(component);
        let mut pods = kubernetes
            .static_pods
            .iter()
            .filter(|pod| pod.node == kube.name && pod.component == component);
        match component {
            KubeComponent::Proxy => true,
            KubeComponent::Kubelet => kube.kubelet == version,
            _ => pods.any(|pod| pod.ready && pod.version == version),
        }
    }

    /// Its claim, unless that may have come back with a backup.
    pub fn current_claim(&self) -> Option<&'a Claim> {
        let claim = self.mark.claim.as_ref()?;
        let is_same_vm = claim.generation.is_some()
            && claim.generation.as_deref() == self.vm.and_then(|vm| vm.value("vmgenid"));
        let mut cordons = self
            .kube_nodes()
            .filter_map(|kube| kube.cordon_annotation.as_ref());
        (is_same_vm || cordons.any(|cordon| cordon.target == claim.target)).then_some(claim)
    }
}

/// Whatever its domain and its case.
pub fn names_host(name: &str, host: &str) -> bool {
    name.split('.')
        .next()
        .is_some_and(|own| own.eq_ignore_ascii_case(host))
}
