//! One short piece of work, with everything that was decided about it. Executing it chooses nothing.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use super::*;
use kedge_machineconfig::{Config, KubeComponent};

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
    pub fn of(kubernetes: &KubernetesState, node: &KubeNode) -> Self {
        Self { server: kubernetes.server, name: node.name.clone(), resource_version: node.resource_version.clone() }
    }
}

/// What carries a mark.
#[derive(Debug, Clone)]
pub enum MarkLocation {
    Vm(VmAt),
    /// The journal and, once it has registered, the Node.
    Metal(Option<NodeAt>),
    /// Only the mark's config rollout is written, for a VM that kedge may not write to.
    Journal,
}

/// One write to a VM's config, or to bare metal's mark.
#[derive(Debug, Clone)]
pub struct Edit {
    pub location: MarkLocation,
    pub mark: Option<AnyMark>,
    pub set: Settings,
    /// Keys whose pending values are dropped.
    pub revert: Vec<String>,
}

impl Edit {
    pub fn of(location: MarkLocation, mark: Option<AnyMark>) -> Self {
        Self { location, mark, set: Settings::new(), revert: Vec::new() }
    }

    pub fn mark(vm: &LiveVm, mark: impl Into<AnyMark>) -> Self {
        Self::of(MarkLocation::Vm(vm.into()), Some(mark.into()))
    }

    /// The edit that writes another mark once this one is made.
    pub fn then(&self, mark: Mark) -> Self {
        let location = match &self.location {
            MarkLocation::Vm(vm) => MarkLocation::Vm(VmAt { notes: vm.notes.with_mark(&self.mark), ..vm.clone() }),
            other => other.clone(),
        };
        Self::of(location, Some(Mark { serial: mark.next_serial(), ..mark }.into()))
    }

    pub fn vm(&self) -> Option<&VmAt> {
        match &self.location {
            MarkLocation::Vm(vm) => Some(vm),
            MarkLocation::Metal(_) | MarkLocation::Journal => None,
        }
    }

    /// Empty unless it writes a claim.
    pub fn claim_target(&self) -> &str {
        match &self.mark {
            Some(AnyMark::Node(mark)) => mark.claim.as_ref().map_or("", |claim| &claim.target),
            _ => "",
        }
    }

    pub fn step(self, purpose: &'static str) -> Step {
        Step::Edit { edit: Box::new(self), purpose }
    }
}

/// A VM that is about to be made.
#[derive(Debug, Clone)]
pub struct NewVm {
    pub vmid: VmId,
    pub name: String,
    pub host: String,
    pub storage: String,
    pub notes: Notes,
}

/// What to bring into the SDN in one apply.
#[derive(Debug, Clone)]
pub struct SdnUpdate {
    pub wanted: Sdn,
    /// Those of them that are applied already. Any other must still be new.
    pub existing: Vec<SdnId>,
    pub hosts: Vec<String>,
    /// Proxmox VE 8 has no lock.
    pub has_lock: bool,
    /// Some of it is staged already.
    pub is_begun: bool,
}

/// What must still hold at the moment a node is taken down.
#[derive(Debug, Clone)]
pub struct Preconditions {
    pub node: Ipv4Addr,
    pub boot_id: Option<String>,
    /// Must be running, and on the boots that were observed.
    pub peers: Vec<(Ipv4Addr, String)>,
    /// Must be healthy etcd voters.
    pub voters: Vec<Ipv4Addr>,
    /// The node leads etcd, and hands that over first.
    pub forfeit_leadership: bool,
}

#[derive(Debug, Clone)]
pub struct Installer {
    pub reference: String,
    pub schematic: Option<SchematicChoice>,
    /// Through LifecycleService and ImageService, rather than MachineService.
    pub lifecycle: bool,
    /// Skips MachineService's own etcd check, which refuses a sick member and a pair of members.
    pub force: bool,
    /// An earlier install may have gone through unheard. The node is asked whether it has installed this version.
    pub may_have_installed: Option<Version>,
}

#[derive(Debug, Clone)]
pub enum Step {
    CloneVm {
        vm: NewVm,
        template: VmId,
        template_host: String,
    },
    CreateVm {
        vm: NewVm,
        settings: Settings,
        purpose: &'static str,
    },
    MakeTemplate(VmAt),
    Download {
        host: String,
        storage: String,
        download: Arc<Download>,
    },
    CreatePool(String),
    JoinPool {
        vm: VmAt,
        pool: String,
    },
    CreateCephPool {
        host: String,
        name: String,
        pool: CephPool,
    },
    ApplySdn(SdnUpdate),
    /// Drops what kedge has staged, and gives up the lock.
    UnlockSdn,
    Migrate {
        vm: VmAt,
        target: String,
    },
    /// Writes a plain VM's settings, and power-cycles it.
    PowerCyclePlainVm(Box<Edit>),
    Edit {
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
    /// Proxmox cannot change a rule's type.
    ReplaceHaRule(HaRule),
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
        /// To be registered first, for a node that installs itself.
        schematic: Option<SchematicChoice>,
    },
    /// `replaces` is the digest of the config that was observed. With `on_trial`, the config is kept only if the node still answers.
    Reconfigure {
        /// Written once the node has accepted the config in a dry run, and before it gets it.
        record: Option<Box<Edit>>,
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
    /// A scheduled one, from the first of these that has a healthy etcd.
    Snapshot {
        from: Vec<Ipv4Addr>,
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
        hold: CordonAnnotation,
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
    Restart {
        edit: Box<Edit>,
        act: RestartKind,
        preconditions: Preconditions,
        stage: Option<Config>,
        installer: Option<Installer>,
        done: Option<Box<Mark>>,
    },
    LeaveEtcd(Preconditions),
    RemoveEtcdMember {
        through: Ipv4Addr,
        id: u64,
        voters: Vec<Ipv4Addr>,
    },
    DeleteNode(NodeAt),
    /// Erases bare metal's config and data, which returns it to maintenance mode.
    Reset {
        node: Ipv4Addr,
        boot_id: String,
    },
    /// Drops both copies of bare metal's mark, and with it the Node.
    Forget {
        name: String,
        node: Option<NodeAt>,
    },
    ApplyManifests {
        server: Ipv4Addr,
        objects: Vec<BootstrapObject>,
        has_inventory: bool,
    },
    PruneManifests {
        server: Ipv4Addr,
        keys: Vec<InventoryKey>,
    },
    Component(Box<ComponentStep>),
    /// The VMs go last, so that a cluster is still to be adopted for as long as anything lacks its mark.
    Adopt {
        snapshot_from: Ipv4Addr,
        entries: HaComments,
        metal: Vec<Edit>,
        vms: Vec<(VmAt, Notes)>,
    },
    /// Drops the marks that Kubernetes and the journal hold: those of components, and of bare metal with its Node's name.
    UnmarkInKubernetes {
        server: Ipv4Addr,
        components: Vec<String>,
        metal: Vec<(String, Option<String>)>,
    },
    /// The VMs go first, since kedge then changes nothing more.
    Unmark {
        vms: Vec<(VmAt, Notes)>,
        entries: HaComments,
    },
}

/// HA entries, each with the comment that was observed and the one that it is to have.
#[derive(Debug, Clone, Default)]
pub struct HaComments {
    pub rules: Vec<(String, [Notes; 2])>,
    pub resources: Vec<(VmId, [Notes; 2])>,
}

impl HaComments {
    pub fn names(&self) -> impl Iterator<Item = String> {
        let resources = self.resources.iter().map(|(vmid, _)| format!("ha-resource vm:{vmid}"));
        resources.chain(self.rules.iter().map(|(name, _)| Object::HaRule(name.clone()).to_string()))
    }
}

/// An image to fetch before the config that names it is applied.
#[derive(Debug, Clone)]
pub struct Pull {
    pub component: KubeComponent,
    pub version: Version,
    pub reference: String,
}

impl Step {
    /// Whether it writes to Proxmox, if only a mark.
    pub fn writes_proxmox(&self) -> bool {
        match self {
            Self::Edit { edit, .. }
            | Self::Bootstrap { edit, .. }
            | Self::Claim { edit, .. }
            | Self::Restart { edit, .. } => edit.vm().is_some(),
            Self::Record { edits, .. } => edits.iter().any(|edit| edit.vm().is_some()),
            Self::Reconfigure { record, .. } => record.as_ref().is_some_and(|edit| edit.vm().is_some()),
            Self::FirstConfig { .. }
            | Self::ApplyManifests { .. }
            | Self::PruneManifests { .. }
            | Self::Snapshot { .. }
            | Self::Cordon { .. }
            | Self::Evict { .. }
            | Self::Uncordon { .. }
            | Self::LeaveEtcd(_)
            | Self::RemoveEtcdMember { .. }
            | Self::DeleteNode(_)
            | Self::Reset { .. }
            | Self::Forget { .. }
            | Self::UnmarkInKubernetes { .. }
            | Self::Component(_) => false,
            _ => true,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CloneVm { template, vm, .. } => return write!(f, "clone template {template} to {}", vm.host),
            Self::Edit { purpose, .. } | Self::Record { purpose, .. } | Self::CreateVm { purpose, .. } => purpose,
            Self::MakeTemplate(_) => "turn the VM into a template",
            Self::Download { host, download, .. } => return write!(f, "download {} to {host}", download.file()),
            Self::CreatePool(_) | Self::CreateCephPool { .. } => "create the pool",
            Self::JoinPool { pool, .. } => return write!(f, "put the VM in the pool {pool}"),
            Self::ApplySdn(_) => "stage and apply the SDN",
            Self::UnlockSdn => "give up the SDN's lock",
            Self::Migrate { vm, target } => return write!(f, "migrate VM {} to {target}", vm.vmid),
            Self::Reset { .. } => "erase the node's config and data",
            Self::Forget { .. } => "delete the Node object and the mark",
            Self::ResizeDisk { disk, gib, .. } => return write!(f, "grow {disk} to {gib} GiB"),
            Self::StartVm(_) => "start the VM",
            Self::StopVm(_) => "stop the VM",
            Self::DestroyVm(_) => "destroy the VM",
            Self::AddHaResource { .. } => "add the HA resource",
            Self::RemoveHaResource(_) => "remove the HA resource",
            Self::CreateHaRule(_) => "create the rule",
            Self::UpdateHaRule(_) => "update the rule",
            Self::ReplaceHaRule(_) => "replace the rule",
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
            Self::Restart { act: RestartKind::Install, .. } => "install the new Talos image",
            Self::Restart { act: RestartKind::Upgrade, .. } => "upgrade Talos and reboot",
            Self::Restart { act: RestartKind::Reboot, .. } => "reboot",
            Self::Restart { act: RestartKind::PowerCycle, .. } | Self::PowerCyclePlainVm(_) => {
                "power-cycle through Proxmox"
            }
            Self::LeaveEtcd(_) => "leave etcd",
            Self::RemoveEtcdMember { .. } => "remove the etcd member",
            Self::DeleteNode(_) => "delete the Node object",
            Self::ApplyManifests { .. } => "apply the bootstrap manifests",
            Self::PruneManifests { .. } => "delete what the bootstrap manifests no longer hold",
            Self::Adopt { .. } => "snapshot etcd and write the marks",
            Self::UnmarkInKubernetes { .. } => "take the marks out of Kubernetes",
            Self::Unmark { .. } => "take the marks off",
            Self::Component(work) => return work.action.fmt(f),
        })
    }
}
