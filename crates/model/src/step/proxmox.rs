//! Steps that write to Proxmox alone.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use crate::{
    CephPool, Download, Edit, HaRule, HaState, LiveVm, Notes, Object, Sdn, SdnId, Settings, VmId,
};

#[derive(Debug, Clone)]
pub enum ProxmoxStep {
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
    LeavePool {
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
    /// Off a host in maintenance, or back to it. Unlike `Migrate`, it ends once the VM is there.
    Relocate(Migration),
    SetHaFailback {
        vm: VmAt,
        is_on: bool,
    },
    /// Writes a plain VM's mark, and shuts it down.
    ShutDownPlainVm(Box<Edit>),
    /// The source is deleted once the copy has taken over.
    MoveDisk {
        vm: VmAt,
        slot: String,
        storage: String,
    },
    /// The download that an old template was built from.
    DeleteImage {
        template: VmAt,
        volume: String,
    },
    DestroyTemplate(VmAt),
    /// Unless the VM that it was made for is found to need it.
    DeleteSeed {
        host: String,
        volume: String,
        /// None once that VM is gone, or about to be.
        owner: Option<VmAt>,
    },
    /// Writes a plain VM's settings, and power-cycles it.
    PowerCyclePlainVm(Box<Edit>),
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
    /// Only for a stopped VM: on its way out of HA's error state, or to keep it on its host.
    SetHaState {
        vm: VmAt,
        state: HaState,
    },
    CreateHaRule(HaRule),
    UpdateHaRule(HaRule),
    /// Proxmox cannot change a rule's type.
    ReplaceHaRule(HaRule),
    DeleteHaRule(String),
    /// The VMs go first, since kedge then changes nothing more.
    Unmark {
        vms: Vec<(VmAt, Notes)>,
        entries: HaComments,
    },
}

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
        Self {
            vmid: vm.vmid,
            host: vm.host.clone(),
            digest: vm.digest.clone(),
            notes: vm.notes.clone(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Migration {
    pub vm: VmAt,
    pub target: String,
    /// The guests that were counted on the target, and the memory that they and the VM leave.
    pub counted: BTreeSet<VmId>,
    pub spare_mib: u64,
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

/// HA entries, each with the comment that was observed and the one that it is to have.
#[derive(Debug, Clone, Default)]
pub struct HaComments {
    pub rules: Vec<(String, [Notes; 2])>,
    pub resources: Vec<(VmId, [Notes; 2])>,
}

impl HaComments {
    pub fn names(&self) -> impl Iterator<Item = String> {
        let resources = self
            .resources
            .iter()
            .map(|(vmid, _)| format!("ha-resource vm:{vmid}"));
        resources.chain(
            self.rules
                .iter()
                .map(|(name, _)| Object::HaRule(name.clone()).to_string()),
        )
    }
}

impl fmt::Display for ProxmoxStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CloneVm { template, vm, .. } => {
                write!(f, "clone template {template} to {}", vm.host)
            }
            Self::CreateVm { purpose, .. } => write!(f, "{purpose}"),
            Self::MakeTemplate(_) => write!(f, "turn the VM into a template"),
            Self::Download { host, download, .. } => {
                write!(f, "download {} to {host}", download.file())
            }
            Self::CreatePool(_) | Self::CreateCephPool { .. } => write!(f, "create the pool"),
            Self::JoinPool { pool, .. } => write!(f, "put the VM in the pool {pool}"),
            Self::LeavePool { pool, .. } => write!(f, "take the VM out of the pool {pool}"),
            Self::ApplySdn(_) => write!(f, "stage and apply the SDN"),
            Self::UnlockSdn => write!(f, "give up the SDN's lock"),
            Self::Migrate { vm, target } | Self::Relocate(Migration { vm, target, .. }) => {
                write!(f, "migrate VM {} to {target}", vm.vmid)
            }
            Self::SetHaFailback { is_on: true, .. } => write!(f, "turn HA's failback on again"),
            Self::SetHaFailback { .. } => write!(f, "turn HA's failback off"),
            Self::ShutDownPlainVm(_) => write!(f, "shut the VM down"),
            Self::MoveDisk { slot, storage, .. } => write!(f, "move {slot} to {storage}"),
            Self::DeleteImage { volume, .. } | Self::DeleteSeed { volume, .. } => {
                write!(f, "delete {volume}")
            }
            Self::DestroyTemplate(_) => write!(f, "destroy the template"),
            Self::PowerCyclePlainVm(_) => write!(f, "power-cycle through Proxmox"),
            Self::ResizeDisk { disk, gib, .. } => write!(f, "grow {disk} to {gib} GiB"),
            Self::StartVm(_) => write!(f, "start the VM"),
            Self::StopVm(_) => write!(f, "stop the VM"),
            Self::DestroyVm(_) => write!(f, "destroy the VM"),
            Self::AddHaResource { .. } => write!(f, "add the HA resource"),
            Self::RemoveHaResource(_) => write!(f, "remove the HA resource"),
            Self::SetHaState { state, .. } => write!(f, "set the HA resource to `{state}`"),
            Self::CreateHaRule(_) => write!(f, "create the rule"),
            Self::UpdateHaRule(_) => write!(f, "update the rule"),
            Self::ReplaceHaRule(_) => write!(f, "replace the rule"),
            Self::DeleteHaRule(_) => write!(f, "delete the rule"),
            Self::Unmark { .. } => write!(f, "take the marks off"),
        }
    }
}
