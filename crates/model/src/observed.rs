//! Live state. Each fact is known, absent, or unknown with a reason.

use crate::Stage;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

use super::{
    AttachedVolume, ComponentMark, Image, LiveComponent, LiveVm, Manifests, Mark, Minor,
    ProxmoxState, Topology, Version, VmId,
};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_machineconfig::{Config, KubeComponent};

#[derive(Debug, Clone)]
pub enum Seen<T> {
    Known(T),
    /// Confirmed not to exist.
    Absent,
    Unknown(Problem),
}

impl<T> Seen<T> {
    pub fn known(&self) -> Option<&T> {
        match self {
            Self::Known(fact) => Some(fact),
            _ => None,
        }
    }
}

impl<T, E: Into<Problem>> From<Result<T, E>> for Seen<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|error| Self::Unknown(error.into()), Self::Known)
    }
}

/// One cluster, and the Proxmox under it.
#[derive(Debug, Clone)]
pub struct Observed {
    pub proxmox_state: ProxmoxState,
    /// The VMs at the cluster's declared ids, and those of its VMs that have left Git.
    pub vms: BTreeMap<VmId, Seen<LiveVm>>,
    /// The marks of its bare metal, by name. One that kedge has yet to store has no serial.
    pub metal: BTreeMap<String, Mark>,
    /// The nodes whose marks hold a config rollout from the journal.
    pub journaled: BTreeSet<String>,
    /// For each VM without a mark in which this cluster's node runs, the mark that it would get.
    pub unmarked: BTreeMap<VmId, Mark>,
    /// The Talos nodes on that metal, and in the running VMs that carry this cluster's mark or are
    /// among those.
    pub machines: BTreeMap<MachineId, Machine>,
    /// What the guest agent says of each DHCP node that is not at the address in its mark.
    pub leases: BTreeMap<VmId, Ipv4Addr>,
    /// Where a control plane of this cluster answers, although none of its VMs exists.
    pub runs_elsewhere: Option<Ipv4Addr>,
    /// Whether S3 has a snapshot of it. Absent also if something else tells that it has run, since
    /// S3 is not asked then.
    pub snapshot_in_s3: Seen<()>,
    pub etcd: Seen<Etcd>,
    pub kubernetes: Seen<KubernetesState>,
    /// Absent while a control plane is down or being changed, since they are not read then.
    pub manifests: Seen<Manifests>,
    /// Those in Git and those with a mark, while Kubernetes answers.
    pub components: BTreeMap<String, Result<LiveComponent, Problem>>,
    pub has_helm: bool,
}

/// What a node runs on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum MachineId {
    Vm(VmId),
    Metal(String),
}

impl MachineId {
    pub fn of(vmid: Option<VmId>, node: &str) -> Self {
        vmid.map_or_else(|| Self::Metal(node.to_owned()), Self::Vm)
    }
}

#[derive(Debug, Clone)]
pub enum Machine {
    Unreachable(Problem),
    /// Waits for its first config. Talos 1.9 does not tell its version here.
    Maintenance {
        uuid: String,
        version: Option<Version>,
    },
    /// Answers, but does not belong to this cluster.
    Foreign,
    Configured(Box<TalosState>),
}

#[derive(Debug, Clone)]
pub struct TalosState {
    pub boot_id: String,
    pub image: Image,
    pub stage: Stage,
    /// The readiness conditions that do not hold.
    pub unmet: Vec<Condition>,
    /// The services that its boot waits for. Read only while it is booting.
    pub pending_services: Vec<PendingService>,
    /// Its boot waits for nothing but the guest agent's port, which kedge can give its VM. It
    /// serves meanwhile, so `stage` says that it runs.
    pub lacks_agent_port: bool,
    pub config: LiveConfig,
    /// What the node would boot with, where that differs from the active config.
    pub staged: Option<LiveConfig>,
    /// Read only while its mark has an unverified config.
    pub restarts: Seen<Restarts>,
    /// Absent on a worker, and on a control plane whose etcd directory is empty.
    pub etcd: Seen<LocalEtcd>,
}

#[derive(Debug, Clone)]
pub struct Condition {
    pub name: String,
    pub reason: String,
}

impl Condition {
    /// The one that cannot hold without a CNI.
    pub fn is_node_ready(&self) -> bool {
        self.name == "nodeReady"
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PendingService {
    pub name: String,
    pub state: ServiceState,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ServiceState {
    /// For a file, another service or the like.
    Waiting,
    Starting,
    Unhealthy,
    Failed(String),
    /// etcd has found no cluster to join in half an hour, and does not try again in this boot.
    JoinTimedOut,
}

impl PendingService {
    pub fn waits_for_agent_port(&self) -> bool {
        self.name == "ext-qemu-guest-agent" && self.state == ServiceState::Waiting
    }
}

impl fmt::Display for PendingService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match &self.state {
            ServiceState::Waiting => write!(f, "{name} cannot start yet"),
            ServiceState::Starting => write!(f, "{name} is starting"),
            ServiceState::Unhealthy => write!(f, "{name} is not healthy"),
            ServiceState::Failed(why) => write!(f, "{name} has failed ({why})"),
            ServiceState::JoinTimedOut => write!(f, "{name} has given up joining"),
        }
    }
}

/// What tells the processes that a new config starts from those that it replaces.
#[derive(Debug, Clone)]
pub struct Restarts {
    /// The kubelet that runs was started before its settings changed.
    pub is_kubelet_outdated: bool,
    /// The control-plane pods that Talos wants the kubelet to run.
    pub static_pods: BTreeMap<KubeComponent, PodVersions>,
}

/// The `talos.dev/…-version` annotations of a control-plane pod, which change with its settings.
pub type PodVersions = BTreeMap<String, String>;

/// What a node says of the machine under it.
#[derive(Debug, Clone)]
pub struct HardwareIds {
    pub uuid: String,
    pub macs: Vec<String>,
}

impl HardwareIds {
    /// 0 for another machine. A careless copy of a VM keeps its UUID, so the MAC counts for more.
    pub fn match_score(&self, vm: &LiveVm) -> u8 {
        let has_mac = |mac: &str| self.macs.iter().any(|own| own.eq_ignore_ascii_case(mac));
        let by_mac = vm
            .active
            .values()
            .filter_map(|device| device.get("macaddr"))
            .any(has_mac);
        2 * u8::from(by_mac)
            + u8::from(
                vm.uuid()
                    .is_some_and(|uuid| uuid.eq_ignore_ascii_case(&self.uuid)),
            )
    }
}

#[derive(Debug, Clone)]
pub struct LiveConfig {
    pub parsed: Config,
    pub digest: String,
}

/// The etcd member on one control plane, whose data directory is not empty.
#[derive(Debug, Clone)]
pub enum LocalEtcd {
    Healthy {
        id: u64,
        leader: bool,
        learner: bool,
        /// Of etcd itself.
        version: Option<Minor>,
        size: EtcdSize,
    },
    Unhealthy(String),
}

/// Of one member's database, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct EtcdSize {
    pub file: u64,
    pub in_use: u64,
}

#[derive(Debug, Clone)]
pub struct Etcd {
    pub members: Vec<EtcdMember>,
    pub alarms: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct EtcdMember {
    pub id: u64,
    pub name: String,
    pub addresses: Vec<Ipv4Addr>,
    pub learner: bool,
}

#[derive(Debug, Clone)]
pub struct KubernetesState {
    /// The control plane that answered.
    pub server: Ipv4Addr,
    pub nodes: Vec<KubeNode>,
    pub static_pods: Vec<StaticPod>,
    /// The user's checks that fail, by position, with what was found.
    pub failing_checks: Vec<(usize, String)>,
    /// Those that pass only because they match no object.
    pub empty_checks: Vec<usize>,
    /// The APIs that hold objects, and that Git's version no longer serves.
    pub removed_apis_in_use: Vec<&'static str>,
    pub marks: BTreeMap<String, Result<ComponentMark, Problem>>,
}

#[derive(Debug, Clone)]
pub struct KubeNode {
    pub name: String,
    pub resource_version: String,
    pub addresses: Vec<Ipv4Addr>,
    pub ready: bool,
    /// Its kubelet has stopped reporting.
    pub is_unreachable: bool,
    pub registered: Option<Time>,
    /// When its `Ready` condition last changed, and was last reported, by its own clock.
    pub ready_since: Option<Time>,
    pub heartbeat: Option<Time>,
    /// A CNI has left its condition on it.
    pub has_had_cni: bool,
    pub boot_id: String,
    /// In lower case.
    pub system_uuid: String,
    pub kubelet: Option<Version>,
    pub cordoned: bool,
    /// It has kedge's taint for nodes that are yet to roll.
    pub has_soft_taint: bool,
    pub cordon_annotation: Option<CordonAnnotation>,
    /// Bare metal has no VM to carry it.
    pub mark: Option<Box<Mark>>,
    /// Read only for a node that kedge has cordoned, or that a plan asks about.
    pub pods: Option<Vec<Pod>>,
    /// Read only for a node that kedge has cordoned.
    pub volumes: Vec<AttachedVolume>,
    pub topology: Topology,
}

/// The annotation that is written together with kedge's cordon. A stored format, like the marks.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CordonAnnotation {
    pub target: String,
    pub boot_id: String,
    /// Someone else had cordoned the node first, so the cordon stays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_cordon: bool,
    /// The uids of the pods that were on the node then, of those that a cordon does not keep away.
    /// The drain evicts these, and not the ones that replace them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// It tolerates a cordon, or its controller has named its node.
    pub ignores_cordon: bool,
    pub terminating: bool,
    pub is_finished: bool,
    pub owner: PodOwner,
    /// The volume claims that it uses, as `namespace/name`.
    pub claims: Vec<String>,
}

/// What would make a pod again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodOwner {
    Nothing,
    DaemonSet,
    /// It mirrors a static pod.
    Kubelet,
    /// Any other controller.
    Controller,
}

#[derive(Debug, Clone)]
pub struct StaticPod {
    pub node: String,
    pub component: KubeComponent,
    pub version: Option<Version>,
    pub versions: PodVersions,
    pub ready: bool,
}
