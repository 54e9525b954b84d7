//! Waits for something that is unhealthy, or cannot be read.

use std::net::Ipv4Addr;

use kedge_machineconfig::KubeComponent;
use thiserror::Error;

use crate::{Stage, VmId};

/// A safety check fails, and may pass again by itself.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Health {
    // Nodes
    #[error("{0}")]
    Unhealthy(Unhealthy),
    /// The node is rolled or configured all the same once this has lasted, since the change may be
    /// what fixes it.
    #[error("{0}")]
    MayRecover(Unhealthy),
    #[error("{0} may yet come up")]
    MayComeUp(String),
    #[error("{0} has a new config, and has not been seen healthy on it")]
    PeerUnverified(String),
    #[error("{sick} of {all} workers are sick, so the cause is likely not in this one")]
    ManyAreSick { sick: usize, all: usize },
    #[error("HA is at work on {0}")]
    HaIsAtWork(String),
    #[error("HA is about to stop {0}")]
    HaIsStopping(String),
    #[error("the VM of {0} cannot be read")]
    VmUnreadable(String),
    #[error("no VM can be read")]
    NoVmReadable,
    #[error("{0} is not seen to run in its VM")]
    NotSeenInItsVm(String),
    #[error("nothing answers at {0}; boot it from a Talos image")]
    MetalUnreachable(Ipv4Addr),

    // etcd and Kubernetes
    #[error("etcd does not answer")]
    EtcdUnavailable,
    #[error("etcd has the alarm {0}")]
    EtcdAlarm(String),
    #[error("the etcd member {0} is not a healthy voter")]
    EtcdMemberUnhealthy(String),
    /// For a moment after it has left, or for good if it has an etcd of its own.
    #[error(
        "it still votes, though etcd does not list it; if this lasts, compare `talosctl etcd members` on the control planes"
    )]
    StillVotes,
    #[error("Kubernetes does not answer")]
    KubernetesUnavailable,
    #[error("its pods cannot be read")]
    PodsUnreadable,
    #[error("the bootstrap manifests cannot be read")]
    ManifestsUnreadable,
    /// `position` is that in `policy.checks`.
    #[error("the check of {check} fails: {found}")]
    CheckFails {
        position: usize,
        check: String,
        found: String,
    },

    // Proxmox
    #[error("the host {0} is offline")]
    HostOffline(String),
    #[error("the host {0} is in maintenance")]
    HostInMaintenance(String),
    #[error("{why}, while {away} is away")]
    NoHostWhileOneIsAway { why: String, away: String },
    #[error("none of them can move to a host that is free for it")]
    NoHostToMoveTo,
    #[error("{0} is in maintenance, and HA will move its VMs back")]
    HaWillMoveVmsBack(String),
    #[error("after its move, {0}")]
    UnhealthySinceMove(Unhealthy),
    #[error("{host} cannot take it yet: {why}")]
    HostNotReady { host: String, why: String },
    #[error("VM {0} has this name, and cannot be read")]
    UnreadVmHasName(VmId),
    #[error("VM {0} cannot be read, and may hold its address")]
    UnreadVmMayHoldAddress(VmId),
    #[error("VM {vmid} cannot be read: {why}")]
    SupportVmUnreadable { vmid: VmId, why: String },

    // Components
    #[error("{0} cannot be read")]
    ComponentUnreadable(String),
    #[error("{name} is not ready: {why}")]
    ComponentNotReady { name: String, why: String },
    #[error("its chart cannot be rendered")]
    ChartUnavailable,
}

/// What is wrong with one node. A lone string is the node's name.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Unhealthy {
    // As Proxmox and Talos see it
    #[error("the VM of {0} is stopped")]
    VmStopped(String),
    #[error("{node} does not answer ({why})")]
    Unreachable { node: String, why: String },
    #[error("{0} has not come back")]
    NotBack(String),
    #[error("HA is about to stop {0}")]
    AboutToStop(String),
    #[error("{0} is in maintenance mode")]
    InMaintenanceMode(String),
    #[error("{0} answers for another cluster")]
    OfAnotherCluster(Ipv4Addr),
    #[error("{node} is {stage}")]
    NotRunning { node: String, stage: Stage },
    #[error("the boot of {node} waits for its services: {services}")]
    ServicesPending { node: String, services: String },
    #[error("{node} is not ready ({conditions})")]
    ConditionsUnmet { node: String, conditions: String },
    #[error("etcd on {node} is unhealthy: {why}")]
    EtcdUnhealthy { node: String, why: String },
    #[error("etcd on {0} is still a learner")]
    EtcdLearner(String),
    #[error("etcd is not running on {0}")]
    EtcdNotRunning(String),

    // As Kubernetes sees it
    #[error("Kubernetes does not answer ({0})")]
    KubernetesUnreadable(String),
    #[error("Kubernetes does not answer")]
    KubernetesNotAsked,
    #[error("{0} has not registered with Kubernetes")]
    NotRegistered(String),
    #[error("{0} has no Node object")]
    NoNodeObject(String),
    #[error("{0} is not Ready")]
    NotReady(String),
    #[error("the kubelet of {0} does not report")]
    KubeletNotReporting(String),
    #[error("{component} on {node} is not ready at its configured version")]
    NotAtItsVersion {
        component: KubeComponent,
        node: String,
    },

    // After a new config
    #[error("the services of {node} cannot be read ({why})")]
    ServicesUnreadable { node: String, why: String },
    #[error("the services of {0} have not been read")]
    ServicesNotRead(String),
    #[error("the kubelet of {0} has not restarted")]
    KubeletNotRestarted(String),
    #[error("{component} on {node} has not restarted")]
    PodNotRestarted {
        component: KubeComponent,
        node: String,
    },
    #[error("{component} on {node} is not Ready")]
    PodNotReady {
        component: KubeComponent,
        node: String,
    },
}
