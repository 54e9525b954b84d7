//! Waits for work that is under way.

use thiserror::Error;

use crate::{Stage, Unhealthy, VmId, VmLock};

/// Something is under way that ends by itself: a boot, a task, evicted pods.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Progress {
    // Rollouts
    /// The rollout halts if this lasts for `policy.healthTimeout`.
    #[error("{0}")]
    Recovering(Unhealthy),
    #[error("its guest agent has yet to answer")]
    AgentStarting,
    #[error("its last step has yet to take effect")]
    LastCallTakingEffect,
    #[error("{0} may yet come up")]
    MayComeUp(String),
    #[error("pod {namespace}/{name} is ending")]
    PodEnding { namespace: String, name: String },
    #[error("the volume {0} is being detached")]
    Detaching(String),
    #[error("{0} is settling")]
    Settling(String),
    #[error("the last node is settling")]
    LastNodeSettling,
    /// In a Kubernetes upgrade.
    #[error("the last node is settling")]
    LastPodSettling,

    // Joining and leaving
    #[error("it is taking its config")]
    TakingConfig,
    #[error("its address is not known yet: {0}")]
    AddressUnknown(String),
    #[error("it is {0}")]
    InStage(Stage),
    #[error("its boot waits for its services: {0}")]
    StartingServices(String),
    #[error("it is joining etcd")]
    JoiningEtcd,
    #[error("it is registering with Kubernetes")]
    Registering,
    #[error("{0} has been asked")]
    BootstrapRequested(String),
    #[error("etcd is starting")]
    EtcdStarting,
    #[error("it does not answer, though its Node is Ready")]
    UnreachableButReady,

    // Proxmox
    #[error("its task is running")]
    TaskRunning,
    #[error("its host is being chosen")]
    ChoosingHost,
    #[error("VM {0} is being made")]
    VmBeingMade(VmId),
    #[error("VM {0} is yet to be read")]
    VmNotReadYet(VmId),
    #[error("{storage} on {host} is yet to be read")]
    StorageNotReadYet { storage: String, host: String },
    #[error("it is restarting")]
    Restarting,
    #[error("it is shutting down")]
    ShuttingDown,
    #[error("the VM of {0} is migrating")]
    Migrating(String),
    #[error("the VM of {name} is locked for a {lock}")]
    Locked { name: String, lock: VmLock },
    #[error("it is being restored from a backup")]
    Restoring,
    #[error("the migration is queued")]
    MigrationQueued,
    #[error("{0} is reloading its network")]
    ReloadingNetwork(String),
    #[error("the HA manager is starting it")]
    HaIsStarting,
    #[error("the HA manager is moving VM {0}")]
    HaIsMoving(VmId),
    #[error("the HA manager is moving a VM from {0}")]
    HaIsMovingFrom(String),
    #[error("the HA manager is separating them")]
    HaIsSeparating,

    // Components
    #[error("its step is running")]
    StepRunning,
    #[error("its chart is being rendered")]
    Rendering,
    #[error("{0}")]
    ObjectNotReady(String),
    #[error("{0} is being deleted")]
    Deleting(String),
}
