//! Waits for another change.

use thiserror::Error;

use crate::{Minor, VmId};

/// Another change of the same cluster, or of the same Proxmox, comes first. Each variant names that
/// one.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Queued {
    #[error("`policy.maxUnavailable` is {limit}, and these are out of service: {away}")]
    AtTheLimit { limit: usize, away: String },
    #[error("{0} goes first")]
    Behind(String),
    #[error("it is not merged")]
    NotMerged,

    // Nodes
    #[error("{0} has a new config, and has not been seen healthy on it")]
    PeerUnverified(String),
    #[error("its VM is made first")]
    VmCreation,
    #[error("its VM starts first")]
    VmStart,
    #[error("its removal ends first")]
    OwnRemoval,
    #[error("its {0} ends first")]
    OwnChore(crate::Chore),
    #[error("its turn in the rollout ends first")]
    OwnRollout,
    #[error("{0} is configured first")]
    FirstConfigOf(String),
    #[error("{0} joins first")]
    JoinOf(String),
    #[error("new nodes join first")]
    NewNodes,
    #[error("its network settings are tried first")]
    NetworkTrial,
    #[error("its disk grows first")]
    DiskGrowth,
    #[error("its disks move first")]
    DiskMove,

    // etcd and versions
    #[error("etcd is bootstrapped first")]
    Bootstrap,
    #[error("its stale etcd member is removed first")]
    StaleMemberRemoval,
    #[error("{0}, which was chosen to bootstrap etcd, is removed first")]
    BootstrapNodeRemoval(String),
    #[error("the contract changes first")]
    Contract,
    #[error("Talos is upgraded first")]
    TalosUpgrade,
    #[error("{node} must first be seen to run Talos {minor}")]
    TalosUpgradeOf { node: String, minor: Minor },
    #[error("Kubernetes is upgraded first, since the new Talos does not support its version")]
    KubernetesUpgrade,

    // HA
    #[error("the rules go first")]
    HaRules,
    #[error("{0} changes first")]
    HaRule(String),
    #[error("its VMs become HA resources first")]
    HaResources,
    #[error("the VM that is being taken down goes first")]
    VmRestart,

    // Components
    #[error("Kubernetes comes first")]
    Kubernetes,
    #[error("its chart is rendered first")]
    Render,
    #[error("{0} may take these objects over, so its chart is read first")]
    ChartOf(String),
    #[error("{0} is removed first")]
    RemovalOf(String),
    #[error("what replaces it comes first")]
    Replacement,
}

/// A VM needs something that the Proxmox's own worker provides.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Dependency {
    #[error("the VM {0} must run first")]
    Vm(String),
    #[error("the pool {0} is made first")]
    Pool(String),
    #[error("the Ceph pool {0} is made first")]
    CephPool(String),
    #[error("the template {0} is built first")]
    Template(String),
    #[error("{0} is downloaded first")]
    Download(String),
    #[error("the VNet {vnet} comes to {host} first")]
    Vnet { vnet: String, host: String },
    #[error("the VNet {vnet} is not up on {host}: {why}")]
    VnetDown {
        vnet: String,
        host: String,
        why: String,
    },
    #[error("the zone {zone} gets the MTU {mtu} first")]
    ZoneMtu { zone: String, mtu: u32 },
    #[error("{0} cannot be read: {1}")]
    Unreadable(String, String),
    #[error("{0} has its address, and goes first")]
    AddressInUseBy(String),
    #[error("VM {0} has its kept disks, and goes first")]
    KeptDisksInUseBy(VmId),
}
