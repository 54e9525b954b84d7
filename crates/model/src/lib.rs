//! The values that flow from Git and the live systems to the planner, and from there to reports. No
//! I/O.

mod affinity;
mod audit_log;
mod change;
mod component;
mod context;
mod desired;
mod event;
mod flapping;
mod guest;
mod layout;
mod manifests;
mod mark;
mod object;
mod observed;
mod pin;
mod plan;
mod policy;
mod properties;
mod proxmox_state;
mod schedule;
mod sdn;
mod states;
mod step;
mod tree;
mod vm_keys;
mod wait;

pub use affinity::{Affinity, Rule};
pub use audit_log::{AuditAction, AuditEntry, AuditLog};
pub use change::{Action, Approval, Cause, Change, ChangeKey, Field, Impact, Next};
pub use component::{
    Access, Chart, ChartVersion, Component, ComponentAction, ComponentMark, ComponentStep,
    Contents, DiffResult, Effects, Failure, FieldPath, Forecast, INTERRUPTED, Ignore,
    InventoryEntry, LiveComponent, LiveObject, LiveRelease, Manage, Manifest, Mismatch, ObjectId,
    Operation, Origin, Private, Prunable, Redactor, Release, ReleaseMark, ReleaseName, Vocabulary,
    is_passing_error,
};
pub use context::{
    BrokenNode, CarriedState, ChangeProgress, PlanContext, RunOptions, SnapshotHistory, StepError,
    StepErrorKind, SyncRecord, Waiting,
};
pub use desired::{
    AGENT_EXTENSION, ApiAccess, Build, CephPool, Cluster, Desired, Factory, Image, Network,
    NodeSpec, ProxmoxSpec, SchematicChoice, Trust, UNLEASED,
};
pub use event::{AlertState, Event, EventKind};
pub use flapping::Flapping;
pub use guest::{Disk, Download, HostNeeds, VmSource, VmSpec, derived_vmid};
pub use layout::{BrokenRule, HostLayout, Layout, VmLayout};
pub use manifests::{BootstrapObject, InventoryKey, ManifestDifference, Manifests};
pub use mark::{
    Adopted, AnyMark, Attempt, Bootstrap, Claim, ColdStart, ConfigRollout, Halt, Installed,
    MARK_FORMAT, Mark, Notes, Owner, PlainKind, PlainMark, PowerCycleAttempt, REMOVAL_TARGET,
    RestartKind, Unverified,
};
pub use object::{Object, Scope};
pub use observed::{
    Condition, CordonAnnotation, Etcd, EtcdMember, HardwareIds, KubeNode, KubernetesState,
    LiveConfig, LocalEtcd, Machine, MachineId, Observed, PendingService, Pod, PodOwner,
    PodVersions, Restarts, Seen, ServiceState, StaticPod, TalosState,
};
pub use pin::{Pin, Upstream};
pub use plan::{Finding, FindingKind, NodeSummary, Plan};
pub use policy::{Check, Layer, Mode, Policy, SnapshotPolicy, Test};
pub use properties::{Properties, Settings, family, is_drive, sorted_list};
pub use proxmox_state::{
    Capacity, CephPools, HaManager, HaResource, HaRule, Inventory, LiveVm, MarkedVm, MarkedVms,
    Nic, PIN_SLOT, ProxmoxState, Replicas, SharedState, Storage, VmSummary, VmTask,
    endpoint_address,
};
pub use schedule::{Schedule, Window};
pub use sdn::{LiveSdn, Sdn, SdnFields, SdnId, SdnObject, VnetStates, unmet};
pub use states::{Disarmed, HaState, HaStatus, ReleaseStatus, Stage, VmLock};
pub use step::{
    Edit, EtcdStep, HaComments, Installer, KubernetesStep, MarkLocation, MarkStep, NewVm, NodeAt,
    NodeStep, Preconditions, ProxmoxStep, Pull, SdnUpdate, Step, VmAt,
};
pub use tree::Tree;
pub use vm_keys::{InGit, TakesEffect, VmKey, default_of};
pub use wait::{
    Blocker, Countdown, Dependency, Health, Operator, OperatorHold, Progress, Queued, Unhealthy,
    Wait,
};

pub use kedge_base::{Minor, REDACTED, Role, Version, digest};

pub type VmId = u32;
