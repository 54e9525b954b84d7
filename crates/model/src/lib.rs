//! The values that flow from Git and the live systems to the planner, and from there to reports. No
//! I/O.

mod affinity;
mod audit_log;
mod change;
mod chores;
mod component;
mod context;
mod csi;
mod declared;
mod desired;
mod event;
mod flapping;
mod fleet;
mod guest;
mod input_file;
mod layout;
mod maintenance;
mod manifests;
mod mark;
mod object;
mod observed;
mod pause;
mod pin;
mod plan;
mod policy;
mod properties;
mod proxmox_state;
mod schedule;
mod sdn;
mod stages;
mod states;
mod step;
mod templates;
mod tree;
mod user_data;
mod vm_keys;
mod wait;

pub use affinity::{Affinity, Rule};
pub use audit_log::{AuditAction, AuditEntry, AuditLog};
pub use change::{Action, Approval, Cause, Change, ChangeKey, Field, Impact, Next};
pub use chores::{Chore, Order, OrderNews, Orders, RepairRecord};
pub use component::{
    Access, Chart, ChartVersion, Component, ComponentAction, ComponentMark, ComponentStep,
    Contents, CrdPolicy, CrdRecord, DiffResult, Effects, Failure, FieldPath, FluxKind, Forecast,
    INTERRUPTED, Ignore, InventoryEntry, LiveComponent, LiveCrds, LiveObject, LiveRelease, Manage,
    ManagedBy, Manifest, Mismatch, NEXT_CAUSE, ObjectId, Operation, Origin, Private, Prunable,
    RecordedCrd, Redactor, Release, ReleaseMark, ReleaseName, Takeover, Vocabulary, crd_covers,
    crd_versions, is_passing_error, list_causes,
};
pub use context::{
    BrokenNode, CarriedState, ChangeProgress, PlanContext, RunOptions, SnapshotHistory, StepError,
    StepErrorKind, SyncRecord, Turn, Waiting,
};
pub use csi::{AttachedVolume, Topology, USUAL_VOLUME_OWNER};
pub use declared::{SettingName, SettingNames};
pub use desired::{
    AGENT_EXTENSION, ApiAccess, Build, CephPool, Cluster, Desired, Factory, Image, Network,
    NodeSpec, ProxmoxSpec, SchematicChoice, Trust, UNLEASED,
};
pub use event::{AlertState, Event, EventKind};
pub use flapping::Flapping;
pub use fleet::{
    Fleet, FleetRecord, SoakRecord, StageStanding, Standing, Trial, TrialMark, TrialState,
    UNREAD_FLEET,
};
pub use guest::{Disk, Download, HostNeeds, VmSource, VmSpec, derived_vmid};
pub use input_file::{Feed, InputFile, Leaf};
pub use layout::{BrokenRule, HostLayout, Layout, VmLayout};
pub use maintenance::{
    CephAnswer, Evacuation, HostMaintenance, MAINTENANCE_TARGET, ha_maintenance_command,
};
pub use manifests::{BootstrapObject, InventoryKey, ManifestDifference, Manifests};
pub use mark::{
    Adopted, AnyMark, Attempt, Bootstrap, Claim, ColdStart, ConfigRollout, Halt, Installed,
    MARK_FORMAT, Mark, Notes, Owner, PlainKind, PlainMark, PowerCycleAttempt, REMOVAL_TARGET,
    RestartKind, Unverified,
};
pub use object::{Object, Scope};
pub use observed::{
    Condition, CordonAnnotation, Etcd, EtcdMember, EtcdSize, HardwareIds, KubeNode,
    KubernetesState, LiveConfig, LocalEtcd, Machine, MachineId, Observed, PendingService, Pod,
    PodOwner, PodVersions, Restarts, Seen, ServiceState, StaticPod, TalosState,
};
pub use pause::{Pause, Pauses, RecordedPauses, SharedPauses};
pub use pin::{Pin, Upstream};
pub use plan::{Finding, FindingKind, NodeSummary, Plan, RolloutProgress, VersionSummary};
pub use policy::{
    Check, Layer, MaxUnavailable, Mode, Policy, RepairPolicy, Retention, S3, SnapshotPolicy, Test,
};
pub use properties::{Properties, Settings, family, is_drive, sorted_list};
pub use proxmox_state::{
    Capacity, CephPools, HaManager, HaResource, HaRule, Inventory, LiveVm, MarkedVm, MarkedVms,
    Nic, PAUSED_ON_REQUEST, PIN_SLOT, ProxmoxState, Replicas, SharedState, Storage, VmSummary,
    VmTask, endpoint_address,
};
pub use schedule::{Schedule, Window};
pub use sdn::{LiveSdn, Sdn, SdnFields, SdnId, SdnObject, VnetStates, unmet};
pub use states::{Disarmed, HaState, HaStatus, ReleaseStatus, Stage, VmLock};
pub use step::{
    Edit, EtcdStep, HaComments, Installer, KubernetesStep, MarkLocation, MarkStep, Migration,
    NewVm, NodeAt, NodeStep, Preconditions, ProxmoxStep, Pull, SOFT_TAINT, SdnUpdate, Step, VmAt,
};
pub use tree::Tree;
pub use user_data::{NeededVm, Seed, SeedRecord, UserData};
pub use vm_keys::{InGit, TakesEffect, VmKey, default_of};
pub use wait::{
    Blocker, Countdown, Dependency, Health, NoLease, Operator, OperatorHold, OtherCluster,
    Progress, Queued, Unhealthy, Wait,
};

pub use kedge_base::{Minor, REDACTED, Role, Version, digest};

pub type VmId = u32;
