//! One short piece of work, with everything that was decided about it. Executing it chooses nothing.

use std::fmt;
use std::net::Ipv4Addr;

use super::{
    Act, HaRule, Hold, KubeNode, Kubernetes, LiveVm, Mark, Notes, Pod, SchematicChoice, Settings, Version, VmId, Work,
};
use crate::machineconfig::{Config, KubeComponent};

/// A VM as it was observed. A step fails its precondition if the VM's config has changed since.
#[derive(Debug, Clone)]
pub struct VmAt {
    pub vmid: VmId,
    pub host: String,
    pub digest: String,
    pub notes: Notes,
}

impl From<&LiveVm> for VmAt {
    fn from(vm: &LiveVm) -> Self {
        Self { vmid: vm.vmid, host: vm.host.clone(), digest: vm.digest.clone(), notes: vm.notes.clone() }
    }
}

/// A Kubernetes Node as it was observed, and the API server that showed it.
#[derive(Debug, Clone)]
pub struct NodeAt {
    pub server: Ipv4Addr,
    pub name: String,
    pub resource_version: String,
}

impl NodeAt {
    pub fn of(kubernetes: &Kubernetes, node: &KubeNode) -> Self {
        Self { server: kubernetes.server, name: node.name.clone(), resource_version: node.resource_version.clone() }
    }
}

/// One write to a VM's config.
#[derive(Debug, Clone)]
pub struct Edit {
    pub vm: VmAt,
    pub mark: Option<Mark>,
    pub set: Settings,
    /// Keys whose pending values are dropped.
    pub revert: Vec<String>,
}

impl Edit {
    pub fn mark(vm: &LiveVm, mark: Mark) -> Self {
        Self { vm: vm.into(), mark: Some(mark), set: Settings::new(), revert: Vec::new() }
    }
}

/// What must still hold at the moment a node is taken down.
#[derive(Debug, Clone)]
pub struct Clearance {
    pub node: Ipv4Addr,
    pub boot_id: Option<String>,
    /// Must be running, and on the boots that were observed.
    pub peers: Vec<(Ipv4Addr, String)>,
    /// Must be healthy etcd voters.
    pub voters: Vec<Ipv4Addr>,
    /// The node leads etcd, and hands that over first.
    pub hand_over: bool,
}

#[derive(Debug, Clone)]
pub struct Installer {
    pub reference: String,
    pub schematic: Option<SchematicChoice>,
    /// Through LifecycleService and ImageService, rather than MachineService.
    pub lifecycle: bool,
    /// Skips MachineService's own etcd check, which refuses a sick member and a pair of members.
    pub force: bool,
}

#[derive(Debug, Clone)]
pub enum Step {
    CloneVm {
        template: VmId,
        template_host: String,
        host: String,
        mark: Box<Mark>,
    },
    EditVm {
        edit: Box<Edit>,
        purpose: &'static str,
    },
    ResizeDisk {
        vm: VmAt,
        disk: String,
        gib: u64,
    },
    StartVm(VmAt),
    StopVm(VmAt),
    DestroyVm(VmAt),
    AddHaResource {
        vm: VmAt,
        notes: Notes,
    },
    RemoveHaResource(VmId),
    CreateHaRule(HaRule),
    UpdateHaRule(HaRule),
    DeleteHaRule(String),
    /// Writes marks on several VMs, in order.
    Record {
        edits: Vec<Edit>,
        purpose: &'static str,
        snapshot_from: Option<Ipv4Addr>,
    },
    FirstConfig {
        node: Ipv4Addr,
        uuid: String,
        config: Config,
    },
    /// `replaces` is the digest of the config that was observed. With `on_trial`, the config is kept only if the node still answers.
    Reconfigure {
        node: Ipv4Addr,
        replaces: String,
        config: Config,
        on_trial: bool,
        pull: Option<Pull>,
    },
    /// With `recover`, etcd starts from the snapshot that the person chose.
    Bootstrap {
        edit: Box<Edit>,
        node: Ipv4Addr,
        others: Vec<Ipv4Addr>,
        recover: bool,
    },
    Snapshot {
        from: Ipv4Addr,
    },
    /// Does everything that can fail harmlessly, then writes the claim.
    Claim {
        edit: Box<Edit>,
        node: Ipv4Addr,
        installer: Option<Installer>,
        config: Option<Config>,
        snapshot_from: Option<Ipv4Addr>,
    },
    Cordon {
        node: NodeAt,
        hold: Hold,
    },
    Evict {
        server: Ipv4Addr,
        pods: Vec<Pod>,
    },
    Uncordon {
        node: NodeAt,
        keep_cordon: bool,
    },
    /// Records the attempt, then acts. `done` is the mark to write after an install.
    Disrupt {
        edit: Box<Edit>,
        act: Act,
        clearance: Clearance,
        stage: Option<Config>,
        installer: Option<Installer>,
        done: Option<Box<Mark>>,
    },
    LeaveEtcd(Clearance),
    RemoveEtcdMember {
        through: Ipv4Addr,
        id: u64,
        voters: Vec<Ipv4Addr>,
    },
    DeleteNode(NodeAt),
    SyncManifests {
        from: Ipv4Addr,
        prune: bool,
        edits: Vec<Edit>,
    },
    Component(Box<Work>),
}

/// An image to fetch before the config that names it is applied.
#[derive(Debug, Clone)]
pub struct Pull {
    pub component: KubeComponent,
    pub version: Version,
    pub reference: String,
}

impl Step {
    pub fn mark(vm: &LiveVm, mark: Mark, purpose: &'static str) -> Self {
        Self::EditVm { edit: Box::new(Edit::mark(vm, mark)), purpose }
    }

    /// Whether it writes to Proxmox, if only a mark.
    pub fn writes_proxmox(&self) -> bool {
        !matches!(
            self,
            Self::FirstConfig { .. }
                | Self::Reconfigure { .. }
                | Self::Snapshot { .. }
                | Self::Cordon { .. }
                | Self::Evict { .. }
                | Self::Uncordon { .. }
                | Self::LeaveEtcd(_)
                | Self::RemoveEtcdMember { .. }
                | Self::DeleteNode(_)
                | Self::Component(_)
        )
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CloneVm { template, host, .. } => return write!(f, "clone template {template} to {host}"),
            Self::EditVm { purpose, .. } | Self::Record { purpose, .. } => purpose,
            Self::ResizeDisk { disk, gib, .. } => return write!(f, "grow {disk} to {gib} GiB"),
            Self::StartVm(_) => "start the VM",
            Self::StopVm(_) => "stop the VM",
            Self::DestroyVm(_) => "destroy the VM",
            Self::AddHaResource { .. } => "add the HA resource",
            Self::RemoveHaResource(_) => "remove the HA resource",
            Self::CreateHaRule(_) => "create the rule",
            Self::UpdateHaRule(_) => "update the rule",
            Self::DeleteHaRule(_) => "delete the rule",
            Self::FirstConfig { .. } => "apply the first config",
            Self::Reconfigure { on_trial: true, .. } => "try the config, and keep it if the node answers",
            Self::Reconfigure { pull: Some(pull), .. } => {
                return write!(f, "switch {} to {}", pull.component, pull.version);
            }
            Self::Reconfigure { .. } => "apply the config without a reboot",
            Self::Bootstrap { recover: true, .. } => "recover etcd from the snapshot",
            Self::Bootstrap { .. } => "bootstrap etcd",
            Self::Snapshot { .. } => "snapshot etcd",
            Self::Claim { snapshot_from: Some(_), .. } => "snapshot etcd and claim the node",
            Self::Claim { .. } => "claim the node",
            Self::Cordon { .. } => "cordon",
            Self::Evict { .. } => "drain",
            Self::Uncordon { .. } => "uncordon",
            Self::Disrupt { act: Act::Install, .. } => "install the new Talos image",
            Self::Disrupt { act: Act::Upgrade, .. } => "upgrade Talos and reboot",
            Self::Disrupt { act: Act::Reboot, .. } => "reboot",
            Self::Disrupt { act: Act::PowerCycle, .. } => "power-cycle through Proxmox",
            Self::LeaveEtcd(_) => "leave etcd",
            Self::RemoveEtcdMember { .. } => "remove the etcd member",
            Self::DeleteNode(_) => "delete the Node object",
            Self::SyncManifests { .. } => "apply the bootstrap manifests",
            Self::Component(work) => return work.task.fmt(f),
        })
    }
}
