//! Git's nodes matched with what was seen of them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use super::bootstrap::{self, EtcdState};
use super::guest::{self, Provisioner, VmDiff, settings};
use super::versions::UpgradeOrder;
use kedge_base::problem::Problem;
use kedge_model::*;

pub struct ClusterView<'a> {
    pub cluster: &'a Cluster,
    pub observed: &'a Observed,
    /// None for a cluster of bare metal alone.
    pub provisioner: Option<&'a Provisioner<'a>>,
    pub context: PlanContext<'a>,
    pub nodes: Vec<(&'a NodeSpec, Standing<'a>)>,
    /// This cluster's nodes that are no longer in Git, or whose removal is past the point of return.
    pub removed_nodes: Vec<ManagedNode<'a>>,
    /// Nodes that run in their VMs, and have only the marks that adopting them would start from.
    pub unmarked: Vec<(&'a NodeSpec, ManagedNode<'a>)>,
    pub etcd_state: EtcdState,
    pub upgrade_order: UpgradeOrder,
    /// Some node is Ready. Until a CNI is in, none is, and that is no ailment.
    pub has_network: bool,
    /// A node that a rollout broke and that is gone, while others are still due the same change.
    pub broken_node: Option<&'a BrokenNode>,
}

/// What stands at a declared vmid. Bare metal is always there.
#[derive(Clone, Copy)]
pub enum Standing<'a> {
    Unknown(&'a Problem),
    Missing,
    Cloning,
    /// Not this node's, or a clone that nothing will finish.
    Foreign(&'a LiveVm),
    Leaving,
    Ours(ManagedNode<'a>),
}

/// A VM or bare metal with this cluster's mark.
#[derive(Clone, Copy)]
pub struct ManagedNode<'a> {
    /// None for bare metal.
    pub vm: Option<&'a LiveVm>,
    pub mark: &'a Mark,
    /// None while the VM is stopped.
    pub machine: Option<&'a Machine>,
    pub kube: Option<&'a KubeNode>,
    /// It has booted while its VM had another name, and so has registered a second Node.
    pub is_misnamed: bool,
    pub ha: Option<&'a HaResource>,
    observed: &'a Observed,
}

impl<'a> ManagedNode<'a> {
    pub fn name(&self) -> &'a str {
        &self.mark.node
    }

    pub fn is(&self, other: &ManagedNode) -> bool {
        std::ptr::eq(self.mark, other.mark)
    }

    /// Unspecified, and so equal to no other, until a DHCP node has been found.
    pub fn address(&self) -> Ipv4Addr {
        self.mark.ip.unwrap_or(Ipv4Addr::UNSPECIFIED)
    }

    pub fn is_powered(&self) -> bool {
        self.vm.is_none_or(|vm| vm.running)
    }

    pub fn is_control_plane(&self) -> bool {
        self.mark.role == Role::ControlPlane
    }

    pub fn talos(&self) -> Option<&'a TalosState> {
        match self.machine? {
            Machine::Configured(talos) => Some(talos),
            _ => None,
        }
    }

    pub fn local_etcd(&self) -> Option<&'a LocalEtcd> {
        self.talos()?.etcd.known()
    }

    /// Its etcd member's id, if that is a healthy voter.
    pub fn etcd_voter_id(&self) -> Option<u64> {
        match self.local_etcd()? {
            LocalEtcd::Healthy { id, learner: false, .. } => Some(*id),
            _ => None,
        }
    }

    /// Whether the cluster would miss it.
    pub fn has_joined(&self) -> bool {
        self.mark.joined || self.kube.is_some() || self.local_etcd().is_some()
    }

    pub fn node_object(&self) -> Object {
        Object::Node(self.name().to_owned())
    }

    /// Why the VM is to be left alone for now.
    pub fn operator_hold(&self) -> Option<Wait> {
        guest::operator_hold(self.name(), self.vm?, &self.observed.proxmox_state)
    }

    pub fn node_at(&self) -> Option<NodeAt> {
        Some(NodeAt::of(self.observed.kubernetes.known()?, self.kube?))
    }

    /// A claim on it as it is now.
    pub fn new_claim(&self, target: String) -> Claim {
        let generation = self.vm.and_then(LiveVm::generation).map(String::from);
        Claim { target, from: None, repairing: false, installed: None, attempt: None, generation, pods: Vec::new() }
    }

    /// Whether something besides the mark shows that its claim did not come back with a backup: the VM has not been
    /// restored since, or its Node has kedge's cordon. Only then does the consent that began the work still hold.
    pub fn is_claim_current(&self) -> bool {
        let generation = self.vm.and_then(LiveVm::generation);
        let is_same_vm = |claim: &Claim| generation.is_some() && claim.generation.as_deref() == generation;
        let is_cordoned = |claim: &Claim| {
            self.kube.and_then(|node| node.cordon_annotation.as_ref()).is_some_and(|hold| hold.target == claim.target)
        };
        self.mark.claim.as_ref().is_some_and(|claim| is_same_vm(claim) || is_cordoned(claim))
    }

    /// The step that writes a changed copy of the mark.
    pub fn update_mark(&self, purpose: &'static str, change: impl FnOnce(&mut Mark)) -> Next {
        self.edit(change).step(purpose).into()
    }

    pub fn edit(&self, change: impl FnOnce(&mut Mark)) -> Edit {
        let mut mark = self.mark.clone();
        change(&mut mark);
        Edit::of(
            self.vm.map_or_else(|| MarkLocation::Metal(self.node_at()), |vm| MarkLocation::Vm(vm.into())),
            Some(mark.into()),
        )
    }
}

impl<'a> ClusterView<'a> {
    pub fn new(
        cluster: &'a Cluster,
        observed: &'a Observed,
        provisioner: Option<&'a Provisioner<'a>>,
        context: PlanContext<'a>,
    ) -> Self {
        let kube_nodes = || observed.kubernetes.known().into_iter().flat_map(|kubernetes| &kubernetes.nodes);
        let by_address: BTreeMap<_, _> =
            kube_nodes().flat_map(|node| node.addresses.iter().map(move |ip| (*ip, node))).collect();
        let by_name: BTreeMap<_, _> = kube_nodes().map(|node| (node.name.as_str(), node)).collect();
        let by_boot: BTreeMap<_, _> = kube_nodes().map(|node| (node.boot_id.as_str(), node)).collect();
        let member = |vm: Option<&'a LiveVm>, mark: &'a Mark| {
            let named = by_name.get(mark.node.as_str());
            let expected = named.filter(|node| mark.ip.is_some_and(|ip| node.addresses.contains(&ip)));
            let machine = observed.machines.get(&mark.machine_id());
            let present = match machine {
                Some(Machine::Configured(talos)) => by_boot.get(talos.boot_id.as_str()),
                _ => None,
            };
            // A lease may have passed to another node.
            let at_its_address = mark.ip.filter(|_| !mark.dhcp).and_then(|ip| by_address.get(&ip));
            ManagedNode {
                vm,
                mark,
                machine,
                kube: present.or(expected).or(at_its_address).or(named).copied(),
                is_misnamed: present.zip(expected).is_some_and(|(present, expected)| present.name != expected.name),
                ha: mark.vmid.and_then(|vmid| observed.proxmox_state.ha_resources.get(&vmid)),
                observed,
            }
        };
        let in_vm = |vm: &'a LiveVm| Some(member(Some(vm), vm.mark.as_ref().filter(|mark| mark.is_of(cluster))?));
        let of = |member: ManagedNode<'a>| if member.mark.leaving { Standing::Leaving } else { Standing::Ours(member) };
        let standing = |node: &NodeSpec| match node.vm.as_ref().map(|guest| &observed.vms[&guest.vmid]) {
            None => of(member(None, &observed.metal[&node.name])),
            Some(Seen::Unknown(problem)) => Standing::Unknown(problem),
            Some(Seen::Absent) => Standing::Missing,
            Some(Seen::Known(vm)) if vm.cloning => Standing::Cloning,
            Some(Seen::Known(vm)) => in_vm(vm).filter(|_| !vm.is_half_made()).map_or(Standing::Foreign(vm), of),
        };
        let nodes: Vec<_> = cluster.nodes.iter().map(|node| (node, standing(node))).collect();
        let is_stray = |mark: &Mark| match mark.vmid {
            Some(vmid) => observed.proxmox_state.undeclared_vms.iter().any(|undeclared| undeclared.vmid == vmid),
            None => !cluster.nodes.iter().any(|node| node.vm.is_none() && node.name == mark.node),
        };
        let members = observed.vms.values().filter_map(|vm| in_vm(vm.known()?));
        let members = members.chain(observed.metal.values().map(|mark| member(None, mark)));
        let mut removed_nodes: Vec<_> = members.filter(|member| member.mark.leaving || is_stray(member.mark)).collect();
        removed_nodes.sort_by_key(|removed| (removed.mark.claim.is_none(), removed.is_control_plane(), removed.name()));
        let unmarked = |node: &'a NodeSpec| {
            let vmid = node.vm.as_ref()?.vmid;
            Some((node, member(observed.vms[&vmid].known(), observed.unmarked.get(&vmid)?)))
        };
        let is_ready = |machine: &Machine| matches!(machine, Machine::Configured(talos) if talos.stage == Stage::Running && !talos.unmet.iter().any(Condition::is_node_ready));
        let has_network = observed.machines.values().any(is_ready);
        let mut view = Self {
            cluster,
            observed,
            provisioner,
            context,
            nodes,
            removed_nodes,
            unmarked: cluster.nodes.iter().filter_map(unmarked).collect(),
            etcd_state: EtcdState::NotBootstrapped,
            upgrade_order: UpgradeOrder::default(),
            has_network,
            broken_node: None,
        };
        view.etcd_state = bootstrap::etcd_state(&view);
        view
    }

    pub fn declared(&self) -> impl DoubleEndedIterator<Item = (&'a NodeSpec, ManagedNode<'a>)> + Clone {
        self.nodes.iter().filter_map(|(node, standing)| match standing {
            Standing::Ours(member) => Some((*node, *member)),
            _ => None,
        })
    }

    pub fn members(&self) -> impl Iterator<Item = ManagedNode<'a>> + Clone {
        self.declared().map(|(_, member)| member).chain(self.removed_nodes.iter().copied())
    }

    pub fn control_planes(&self) -> impl Iterator<Item = ManagedNode<'a>> + Clone {
        self.members().filter(ManagedNode::is_control_plane)
    }

    pub fn unknown(&self) -> Option<&'a NodeSpec> {
        self.nodes.iter().find(|(_, standing)| matches!(standing, Standing::Unknown(_))).map(|(node, _)| *node)
    }

    pub fn kubernetes(&self) -> Option<&'a KubernetesState> {
        self.observed.kubernetes.known()
    }

    /// The nodes that are to have a VM.
    pub fn guests(&self) -> impl Iterator<Item = (&'a NodeSpec, &'a VmSpec, &Standing<'a>)> {
        self.nodes.iter().filter_map(|(node, standing)| Some((*node, node.vm.as_ref()?, standing)))
    }

    /// None for bare metal.
    pub fn vm_diff(&self, node: &'a NodeSpec, member: &ManagedNode<'a>) -> Option<VmDiff<'a>> {
        Some(VmDiff {
            provisioner: self.provisioner?,
            guest: node.vm.as_ref()?,
            vm: member.vm?,
            recorded: &member.mark.disks,
        })
    }

    /// Whether a Node is left over from when a member ran under another host name.
    pub fn is_former_name(&self, node: &KubeNode) -> bool {
        self.members().any(|member| {
            node.addresses.contains(&member.address()) && member.kube.is_some_and(|own| own.name != node.name)
        })
    }

    pub fn etcd_member(&self, address: Ipv4Addr) -> Option<&'a EtcdMember> {
        self.observed.etcd.known()?.members.iter().find(|member| member.addresses.contains(&address))
    }

    /// A DHCP node's member goes by its name, since a new VM gets another lease.
    pub fn etcd_member_of(&self, node: &NodeSpec) -> Option<&'a EtcdMember> {
        let named = || self.observed.etcd.known()?.members.iter().find(|member| member.name == node.name);
        node.ip.map_or_else(named, |ip| self.etcd_member(ip))
    }

    /// The node that the cluster may have down.
    pub fn claimant(&self) -> Option<ManagedNode<'a>> {
        self.members().find(|member| member.mark.claim.is_some())
    }

    /// A digest of all that Git wants of a node and that can take it down.
    pub fn target(&self, node: &NodeSpec) -> String {
        let schematic = node.schematic.as_ref().map_or("", |schematic| &schematic.id);
        let (talos, hardware) =
            (self.cluster.talos.to_string(), node.vm.as_ref().map(settings::hardware_digest).unwrap_or_default());
        digest([&talos, schematic, &node.config_digest, &hardware])
    }

    /// How long a call may take to show, after which it is taken to have been lost.
    pub fn ack_timeout(&self) -> Duration {
        (self.cluster.policy.settle * 3).max(Duration::from_secs(3))
    }

    pub fn grace(&self, key: &ChangeKey) -> Option<Next> {
        self.context.grace(key, &self.cluster.policy)
    }
}
