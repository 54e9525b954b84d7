//! Git's nodes matched with what was seen of them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use kedge_model::{
    Attempt, BrokenNode, Cluster, Condition, KubeNode, KubernetesState, LiveVm, Machine, Mark,
    NodeSpec, Object, Observed, PlanContext, Stage, VmSpec, digest,
};

use crate::bootstrap::EtcdState;
use crate::chores::replace;
use crate::guest::{Provisioner, VmDiff, VmStatus, settings};
use crate::node::ManagedNode;
use crate::staging::Staging;
use crate::versions::UpgradeOrder;

pub type NodeStatus<'a> = VmStatus<'a, ManagedNode<'a>>;

pub struct ClusterView<'a> {
    pub cluster: &'a Cluster,
    pub observed: &'a Observed,
    /// None for a cluster of bare metal alone.
    pub provisioner: Option<&'a Provisioner<'a>>,
    pub context: PlanContext<'a>,
    /// Each node that Git declares, with what stands in its place. Bare metal is always there.
    pub nodes: Vec<(&'a NodeSpec, NodeStatus<'a>)>,
    /// This cluster's nodes that are no longer in Git, are being replaced, or whose removal is past
    /// the point of return.
    pub removed_nodes: Vec<ManagedNode<'a>>,
    /// Nodes that run in their VMs, and have only the marks that adopting them would start from.
    pub unmarked: Vec<(&'a NodeSpec, ManagedNode<'a>)>,
    pub etcd_state: EtcdState,
    /// None unless Git's versions have been checked, and can be reached from those that run.
    pub upgrade_order: Option<UpgradeOrder>,
    /// Some node is Ready. Until a CNI is in, none is, and none is unhealthy for that.
    pub has_cni: bool,
    /// A node that a rollout broke and that is gone, while others are still due the same change.
    pub broken_node: Option<BrokenNode>,
    /// What waits for another cluster.
    pub staging: Staging,
}

impl<'a> ClusterView<'a> {
    pub fn new(
        cluster: &'a Cluster,
        observed: &'a Observed,
        provisioner: Option<&'a Provisioner<'a>>,
        context: PlanContext<'a>,
    ) -> Self {
        let matcher = Matcher::new(cluster, observed, context);
        let nodes: Vec<_> = cluster
            .nodes
            .iter()
            .map(|spec| (spec, matcher.status_of(spec)))
            .collect();
        let removed_nodes = matcher.removed_nodes();
        let is_ready = |machine: &Machine| match machine {
            Machine::Configured(talos) => {
                talos.stage == Stage::Running && !talos.unmet.iter().any(Condition::is_node_ready)
            }
            _ => false,
        };
        Self {
            cluster,
            observed,
            provisioner,
            context,
            etcd_state: EtcdState::of(&nodes, &removed_nodes, observed, &context),
            nodes,
            removed_nodes,
            unmarked: cluster
                .nodes
                .iter()
                .filter_map(|spec| Some((spec, matcher.unmarked(spec)?)))
                .collect(),
            upgrade_order: None,
            has_cni: observed.machines.values().any(is_ready),
            broken_node: None,
            staging: Staging::default(),
        }
    }

    /// The nodes that Git declares and that exist.
    pub fn declared(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&'a NodeSpec, ManagedNode<'a>)> + Clone {
        self.nodes
            .iter()
            .filter_map(|(spec, status)| Some((*spec, *status.ours()?)))
    }

    /// Also those that have left Git.
    pub fn managed_nodes(&self) -> impl Iterator<Item = ManagedNode<'a>> + Clone {
        self.declared()
            .map(|(_, node)| node)
            .chain(self.removed_nodes.iter().copied())
    }

    pub fn control_planes(&self) -> impl Iterator<Item = ManagedNode<'a>> + Clone {
        self.managed_nodes().filter(ManagedNode::is_control_plane)
    }

    /// The other nodes that have joined. One that is held or has left Git counts like any other.
    pub fn peers_of(&self, node: &ManagedNode) -> impl Iterator<Item = ManagedNode<'a>> {
        self.managed_nodes()
            .filter(move |peer| !peer.is(node) && peer.has_joined())
    }

    /// The first node whose VM cannot be read.
    pub fn unreadable_vm(&self) -> Option<&'a NodeSpec> {
        self.nodes
            .iter()
            .find(|(_, status)| matches!(status, VmStatus::Unreadable))
            .map(|(spec, _)| *spec)
    }

    pub fn kubernetes(&self) -> Option<&'a KubernetesState> {
        self.observed.kubernetes.known()
    }

    /// The nodes that are to have a VM.
    pub fn guests(&self) -> impl Iterator<Item = (&'a NodeSpec, &'a VmSpec, &NodeStatus<'a>)> {
        self.nodes
            .iter()
            .filter_map(|(spec, status)| Some((*spec, spec.vm.as_ref()?, status)))
    }

    /// None for bare metal.
    pub fn vm_diff(&self, spec: &'a NodeSpec, node: &ManagedNode<'a>) -> Option<VmDiff<'a>> {
        Some(VmDiff {
            provisioner: self.provisioner?,
            guest: spec.vm.as_ref()?,
            vm: node.vm?,
            recorded: &node.mark.disks,
            needs_agent: self.needs_agent(spec, node),
        })
    }

    /// Whether its VM must be given the guest agent's port. One that runs well on Git's image is
    /// left as it is.
    fn needs_agent(&self, spec: &NodeSpec, node: &ManagedNode) -> bool {
        let talos = node.talos();
        if talos.is_some_and(|talos| talos.lacks_agent_port) {
            return true;
        }
        let Some(schematic) = spec
            .schematic
            .as_ref()
            .filter(|schematic| schematic.has_agent() == Some(true))
        else {
            return false;
        };
        let is_to_get_it = talos.is_some_and(|talos| {
            !self.cluster.policy.external_upgrades
                && talos.stage == Stage::Running
                && talos.image.schematic.as_ref() != Some(&schematic.id)
        });
        is_to_get_it || !node.is_powered()
    }

    /// Whether a Node object is left over from when a node ran under another host name.
    pub fn is_former_name(&self, kube: &KubeNode) -> bool {
        self.managed_nodes().any(|node| {
            kube.addresses.contains(&node.address())
                && node.kube.is_some_and(|own| own.name != kube.name)
        })
    }

    /// The address of a healthy etcd voter.
    pub fn any_voter(&self) -> Option<Ipv4Addr> {
        self.control_planes()
            .find(ManagedNode::is_etcd_voter)
            .map(|node| node.address())
    }

    pub fn other_voters(&self, address: Ipv4Addr) -> Vec<Ipv4Addr> {
        let voters = self.control_planes().filter(ManagedNode::is_etcd_voter);
        voters
            .map(|voter| voter.address())
            .filter(|other| *other != address)
            .collect()
    }

    /// The one node that the cluster may have down.
    pub fn claimed_node(&self) -> Option<ManagedNode<'a>> {
        self.managed_nodes().find(|node| node.mark.claim.is_some())
    }

    /// The components whose disruptive change is under way.
    pub fn upgrading_components(&self) -> impl Iterator<Item = Object> {
        let marks = self
            .kubernetes()
            .into_iter()
            .flat_map(|kubernetes| &kubernetes.marks);
        let busy = marks.filter(|(_, mark)| {
            mark.as_ref()
                .is_ok_and(|mark| mark.closes_queue(self.context.now))
        });
        busy.map(|(name, _)| Object::Component(name.clone()))
    }

    /// A digest of all that Git wants of a node and that can take it down.
    pub fn target(&self, spec: &NodeSpec) -> String {
        self.target_with(spec, &spec.config_digest)
    }

    /// Whether Git wants what it did at `target`, even if kedge then read a patch differently.
    pub fn is_target(&self, spec: &NodeSpec, target: &str) -> bool {
        let former = spec.config.former();
        self.target(spec) == target
            || former.is_some_and(|former| self.target_with(spec, &former.digest()) == target)
    }

    fn target_with(&self, spec: &NodeSpec, config_digest: &str) -> String {
        let schematic = spec
            .schematic
            .as_ref()
            .map_or("", |schematic| &schematic.id);
        let hardware = spec
            .vm
            .as_ref()
            .map(settings::hardware_digest)
            .unwrap_or_default();
        digest([
            &self.cluster.talos.to_string(),
            schematic,
            config_digest,
            &hardware,
        ])
    }

    /// How long a node must stay unhealthy before a change is tried as its fix.
    pub fn repair_delay(&self) -> Duration {
        self.ack_timeout()
    }

    /// How long a call may take to show, after which it is taken to have been lost.
    pub fn ack_timeout(&self) -> Duration {
        (self.cluster.policy.settle * 3).max(Duration::from_secs(3))
    }

    /// The call has not had its time to show.
    pub fn is_pending(&self, attempt: &Attempt) -> bool {
        self.context.elapsed(attempt.at) < self.ack_timeout()
    }
}

/// Finds each mark's machine and Node object.
struct Matcher<'a> {
    cluster: &'a Cluster,
    observed: &'a Observed,
    context: PlanContext<'a>,
    by_address: BTreeMap<Ipv4Addr, &'a KubeNode>,
    by_name: BTreeMap<&'a str, &'a KubeNode>,
    by_boot_id: BTreeMap<&'a str, &'a KubeNode>,
    by_uuid: BTreeMap<&'a str, &'a KubeNode>,
}

impl<'a> Matcher<'a> {
    fn new(cluster: &'a Cluster, observed: &'a Observed, context: PlanContext<'a>) -> Self {
        let kube_nodes = observed
            .kubernetes
            .known()
            .map_or(&[][..], |kubernetes| &kubernetes.nodes);
        Self {
            cluster,
            observed,
            context,
            by_address: kube_nodes
                .iter()
                .flat_map(|kube| kube.addresses.iter().map(move |ip| (*ip, kube)))
                .collect(),
            by_name: kube_nodes
                .iter()
                .map(|kube| (kube.name.as_str(), kube))
                .collect(),
            by_uuid: kube_nodes
                .iter()
                .map(|kube| (kube.system_uuid.as_str(), kube))
                .collect(),
            // A host name that changes without a reboot leaves two Nodes with one boot id. The
            // Ready one wins.
            by_boot_id: kube_nodes
                .iter()
                .chain(kube_nodes.iter().filter(|kube| kube.ready))
                .map(|kube| (kube.boot_id.as_str(), kube))
                .collect(),
        }
    }

    fn node(&self, vm: Option<&'a LiveVm>, mark: &'a Mark) -> ManagedNode<'a> {
        let machine = self.observed.machines.get(&mark.machine_id());
        let named = self.by_name.get(mark.node.as_str());
        let expected = named.filter(|kube| mark.ip.is_some_and(|ip| kube.addresses.contains(&ip)));
        let of_this_boot = match machine {
            Some(Machine::Configured(talos)) => self.by_boot_id.get(talos.boot_id.as_str()),
            _ => None,
        };
        let at_its_address = match mark.ip {
            // A lease may have passed to another node.
            Some(ip) if !mark.dhcp => self.by_address.get(&ip),
            _ => None,
        };
        // With a host name of its own and a second NIC, nothing else tells a silent node's Node.
        let of_this_vm = || {
            self.by_uuid
                .get(vm?.uuid()?.to_lowercase().as_str())
                .filter(|_| mark.joined)
        };
        ManagedNode {
            vm,
            mark,
            machine,
            kube: of_this_boot
                .or(expected)
                .or(at_its_address)
                .or(named)
                .or_else(of_this_vm)
                .copied(),
            is_misnamed: of_this_boot
                .zip(expected)
                .is_some_and(|(present, expected)| present.name != expected.name),
            ha: mark
                .vmid
                .and_then(|vmid| self.observed.proxmox_state.ha_resources.get(&vmid)),
            observed: self.observed,
        }
    }

    fn node_in(&self, vm: &'a LiveVm) -> Option<ManagedNode<'a>> {
        let mark = vm.mark.as_ref().filter(|mark| mark.is_of(self.cluster))?;
        Some(self.node(Some(vm), mark))
    }

    fn status_of(&self, spec: &NodeSpec) -> NodeStatus<'a> {
        let status = match &spec.vm {
            Some(guest) => VmStatus::of(&self.observed.vms[&guest.vmid], |vm| self.node_in(vm)),
            None => VmStatus::Ours(self.node(None, &self.observed.metal[&spec.name])),
        };
        match status {
            VmStatus::Ours(node) if self.is_going(&node) => VmStatus::BeingRemoved,
            status => status,
        }
    }

    /// Whatever Git says of it.
    fn is_going(&self, node: &ManagedNode) -> bool {
        node.mark.leaving || replace::is_under_way(self.cluster, &self.context, node)
    }

    /// A claimed one first, then workers, then control planes.
    fn removed_nodes(&self) -> Vec<ManagedNode<'a>> {
        let is_undeclared = |mark: &Mark| match mark.vmid {
            Some(vmid) => self
                .observed
                .proxmox_state
                .undeclared_vms
                .iter()
                .any(|vm| vm.vmid == vmid),
            None => !self
                .cluster
                .nodes
                .iter()
                .any(|spec| spec.vm.is_none() && spec.name == mark.node),
        };
        let in_vms = self
            .observed
            .vms
            .values()
            .filter_map(|vm| self.node_in(vm.known()?));
        let on_metal = self
            .observed
            .metal
            .values()
            .map(|mark| self.node(None, mark));
        let mut removed: Vec<_> = in_vms
            .chain(on_metal)
            .filter(|node| self.is_going(node) || is_undeclared(node.mark))
            .collect();
        removed.sort_by_key(|node| {
            (
                node.mark.claim.is_none(),
                node.is_control_plane(),
                node.name(),
            )
        });
        removed
    }

    fn unmarked(&self, spec: &NodeSpec) -> Option<ManagedNode<'a>> {
        let vmid = spec.vm.as_ref()?.vmid;
        Some(self.node(
            self.observed.vms[&vmid].known(),
            self.observed.unmarked.get(&vmid)?,
        ))
    }
}
