//! Git's nodes matched with what was seen of them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use super::bootstrap::{self, Life};
use super::settings;
use super::versions::Course;
use crate::model::*;
use crate::problem::Problem;

pub struct Facts<'a> {
    pub cluster: &'a Cluster,
    pub observed: &'a Observed,
    pub controls: Controls<'a>,
    pub slots: Vec<(&'a Node, Standing<'a>)>,
    /// This cluster's VMs that are no longer in Git, or whose removal is past the point of return.
    pub leavers: Vec<Member<'a>>,
    pub life: Life,
    pub course: Course,
    /// Some node is Ready. Until a CNI is in, none is, and that is no ailment.
    pub has_network: bool,
}

/// What stands at a declared vmid.
#[derive(Clone, Copy)]
pub enum Standing<'a> {
    Unknown(&'a Problem),
    Missing,
    Cloning,
    /// Not this node's, or a clone that nothing will finish.
    Foreign(&'a LiveVm),
    Leaving,
    Ours(Member<'a>),
}

/// A VM with this cluster's mark.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub vm: &'a LiveVm,
    pub mark: &'a Mark,
    /// None while the VM is stopped.
    pub machine: Option<&'a Machine>,
    pub kube: Option<&'a KubeNode>,
    /// It has booted while its VM had another name, and so has registered a second Node.
    pub is_misnamed: bool,
    pub ha: Option<&'a HaResource>,
    ha_failed: bool,
}

impl<'a> Member<'a> {
    pub fn name(&self) -> &'a str {
        &self.mark.node
    }

    pub fn is(&self, other: &Member) -> bool {
        self.vm.vmid == other.vm.vmid
    }

    pub fn is_control_plane(&self) -> bool {
        self.mark.role == Role::ControlPlane
    }

    pub fn talos(&self) -> Option<&'a Talos> {
        match self.machine? {
            Machine::Configured(talos) => Some(talos),
            _ => None,
        }
    }

    pub fn local_etcd(&self) -> Option<&'a LocalEtcd> {
        self.talos()?.etcd.known()
    }

    /// Its etcd member's id, if that is a healthy voter.
    pub fn vote(&self) -> Option<u64> {
        match self.local_etcd()? {
            LocalEtcd::Healthy { id, learner: false, .. } => Some(*id),
            _ => None,
        }
    }

    /// Whether the cluster would miss it.
    pub fn counts(&self) -> bool {
        self.mark.joined || self.kube.is_some() || self.local_etcd().is_some()
    }

    pub fn vm_object(&self) -> Object {
        Object::Vm { node: self.name().to_owned(), vmid: self.vm.vmid }
    }

    pub fn node_object(&self) -> Object {
        Object::Node(self.name().to_owned())
    }

    /// Why the VM is to be left alone for now.
    pub fn held(&self) -> Option<Wait> {
        let (on, reason) = match (self.vm.value("lock"), self.ha.map(|ha| ha.state.as_str())) {
            (Some("migrate"), _) => (Blocker::Progress, "is migrating".into()),
            (Some(lock), _) => (Blocker::Person, format!("is locked ({lock})")),
            _ if self.vm.is_tagged_hold() => (Blocker::Person, "is tagged kedge-hold".into()),
            (_, Some(state @ ("disabled" | "ignored"))) => (Blocker::Person, format!("is set to HA `{state}`")),
            _ if self.ha_failed => (Blocker::Person, "is in HA's error state".into()),
            _ => return None,
        };
        Some(Wait { on, reason: format!("the VM of {} {reason}", self.name()) })
    }

    /// The step that writes a changed copy of the mark.
    pub fn remark(&self, purpose: &'static str, change: impl FnOnce(&mut Mark)) -> Next {
        Step::EditVm { edit: Box::new(self.edit(change)), purpose }.into()
    }

    pub fn edit(&self, change: impl FnOnce(&mut Mark)) -> Edit {
        let mut mark = self.mark.clone();
        change(&mut mark);
        Edit::mark(self.vm, mark)
    }
}

impl<'a> Facts<'a> {
    pub fn new(cluster: &'a Cluster, observed: &'a Observed, controls: Controls<'a>) -> Self {
        let kube_nodes = || observed.kubernetes.known().into_iter().flat_map(|kubernetes| &kubernetes.nodes);
        let by_address: BTreeMap<_, _> =
            kube_nodes().flat_map(|node| node.addresses.iter().map(move |ip| (*ip, node))).collect();
        let by_name: BTreeMap<_, _> = kube_nodes().map(|node| (node.name.as_str(), node)).collect();
        let by_boot: BTreeMap<_, _> = kube_nodes().map(|node| (node.boot_id.as_str(), node)).collect();
        let member = |vm: &'a LiveVm| {
            let mark = vm.mark.as_ref().filter(|mark| mark.site == cluster.site && mark.cluster == cluster.name)?;
            let named = by_name.get(mark.node.as_str());
            let (machine, expected) =
                (observed.machines.get(&vm.vmid), named.filter(|node| node.addresses.contains(&mark.ip)));
            let present = match machine {
                Some(Machine::Configured(talos)) => by_boot.get(talos.boot_id.as_str()),
                _ => None,
            };
            Some(Member {
                vm,
                mark,
                machine,
                kube: present.or(expected).or(by_address.get(&mark.ip)).or(named).copied(),
                is_misnamed: present.zip(expected).is_some_and(|(present, expected)| present.name != expected.name),
                ha: observed.estate.ha_resources.get(&vm.vmid),
                ha_failed: observed.estate.listed.get(&vm.vmid).is_some_and(|listed| listed.ha_failed),
            })
        };
        let standing = |node: &Node| match &observed.vms[&node.vmid] {
            Seen::Unknown(problem) => Standing::Unknown(problem),
            Seen::Absent => Standing::Missing,
            Seen::Known(vm) if vm.cloning => Standing::Cloning,
            Seen::Known(vm) => match member(vm).filter(|_| !matches!(vm.value("lock"), Some("clone" | "create"))) {
                Some(member) if member.mark.leaving => Standing::Leaving,
                Some(member) => Standing::Ours(member),
                None => Standing::Foreign(vm),
            },
        };
        let slots: Vec<_> = cluster.nodes.iter().map(|node| (node, standing(node))).collect();
        let is_stray = |vmid| observed.estate.strays.iter().any(|stray| stray.vmid == vmid);
        let members = observed.vms.values().filter_map(|vm| member(vm.known()?));
        let mut leavers: Vec<_> = members.filter(|member| member.mark.leaving || is_stray(member.vm.vmid)).collect();
        leavers.sort_by_key(|leaver| (leaver.mark.claim.is_none(), leaver.is_control_plane(), leaver.name()));
        let is_ready = |machine: &Machine| matches!(machine, Machine::Configured(talos) if talos.stage == "running" && !talos.unmet.iter().any(|name| name == "nodeReady"));
        let has_network = observed.machines.values().any(is_ready);
        let mut facts = Self {
            cluster,
            observed,
            controls,
            slots,
            leavers,
            life: Life::Unborn,
            course: Course::default(),
            has_network,
        };
        facts.life = bootstrap::life(&facts);
        facts
    }

    pub fn declared(&self) -> impl DoubleEndedIterator<Item = (&'a Node, Member<'a>)> + Clone {
        self.slots.iter().filter_map(|(node, standing)| match standing {
            Standing::Ours(member) => Some((*node, *member)),
            _ => None,
        })
    }

    pub fn members(&self) -> impl Iterator<Item = Member<'a>> + Clone {
        self.declared().map(|(_, member)| member).chain(self.leavers.iter().copied())
    }

    pub fn control_planes(&self) -> impl Iterator<Item = Member<'a>> + Clone {
        self.members().filter(Member::is_control_plane)
    }

    pub fn unknown(&self) -> Option<&'a Node> {
        self.slots.iter().find(|(_, standing)| matches!(standing, Standing::Unknown(_))).map(|(node, _)| *node)
    }

    pub fn kubernetes(&self) -> Option<&'a Kubernetes> {
        self.observed.kubernetes.known()
    }

    pub fn node_at(&self, member: &Member) -> Option<NodeAt> {
        Some(NodeAt::of(self.kubernetes()?, member.kube?))
    }

    /// Whether a Node is left over from when a member ran under another host name.
    pub fn is_former_name(&self, node: &KubeNode) -> bool {
        self.members().any(|member| {
            node.addresses.contains(&member.mark.ip) && member.kube.is_some_and(|own| own.name != node.name)
        })
    }

    pub fn etcd_member(&self, address: Ipv4Addr) -> Option<&'a EtcdMember> {
        self.observed.etcd.known()?.members.iter().find(|member| member.addresses.contains(&address))
    }

    /// The node that the cluster may have down.
    pub fn claimant(&self) -> Option<Member<'a>> {
        self.members().find(|member| member.mark.claim.is_some())
    }

    /// A digest of all that Git wants of a node and that can take it down.
    pub fn target(&self, node: &Node) -> String {
        let schematic = node.schematic.as_ref().map_or("", |schematic| &schematic.id);
        let (talos, hardware) = (self.cluster.talos.to_string(), settings::hardware_digest(self.cluster, node));
        digest([&talos, schematic, &node.config_digest, &hardware])
    }

    /// How long a call may take to show, after which it is taken to have been lost.
    pub fn patience(&self) -> Duration {
        (self.cluster.policy.settle * 3).max(Duration::from_secs(3))
    }

    /// Whether a change's last step ended less than this long ago.
    pub fn stepped_within(&self, key: &ChangeKey, span: Duration) -> bool {
        let stepped = self.controls.recent.get(key).and_then(|recent| recent.stepped);
        stepped.is_some_and(|time| self.controls.elapsed(time) < span)
    }

    /// Leaves a stopped or missing VM to whoever may be working on it.
    pub fn grace(&self, key: &ChangeKey) -> Option<Next> {
        let grace = self.cluster.policy.grace;
        let waits = !self.controls.orders.attended && self.controls.age(key) < grace;
        waits.then(|| {
            Blocker::Grace.because(format!("left for {} to whoever may be at work", humantime::format_duration(grace)))
        })
    }
}
