//! The last check before every write. The executor runs only a [`Permit`], and only [`check`] makes
//! one.
//!
//! It reads the step and the observed state for itself, and shares no code with the planner, so
//! that one mistake cannot be made in both. It asks less than the planner does: only whether the
//! step could break a promise. A refusal is therefore always a bug in kedge.

mod allowed;
mod availability;
mod bootstrap;
mod consent;
mod moves;
mod nodes;
mod ownership;
mod repair;
mod write;

use kedge_base::Time;
use kedge_model::{
    Change, Desired, LiveVm, Observed, Policy, ProxmoxState, RunOptions, Scope, Seen, SharedState,
    Step, VmId,
};
use nodes::Nodes;
use write::Write;

/// A step that may be executed.
#[derive(Debug)]
pub struct Permit(Step);

impl Permit {
    pub fn step(&self) -> &Step {
        &self.0
    }

    /// False for a snapshot, which only reads.
    pub fn writes(&self) -> bool {
        Write::of(&self.0).is_some()
    }
}

/// What the plan was made from.
pub enum Observation {
    Cluster(Box<Observed>),
    Shared(Box<SharedState>),
    /// Proxmox could not be read.
    Nothing,
}

#[derive(Clone, Copy)]
pub struct GuardInput<'a> {
    pub desired: &'a Desired,
    pub scope: &'a Scope,
    pub observation: &'a Observation,
    pub options: &'a RunOptions,
    pub now: Time,
    /// Something on this machine says that the cluster's etcd has run.
    pub was_bootstrapped: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("nothing was observed to judge it by")]
    NotObserved,
    #[error("{0} is not this site's to change")]
    NotOurs(String),
    #[error("a person holds the VM of {0}")]
    Held(String),

    #[error("the mode is `observe`")]
    Observing,
    #[error("kedge is paused")]
    Paused,
    #[error("kedge does not hold the lease")]
    NoLease,
    #[error("the rollout is halted at {0}")]
    Halted(String),
    #[error("the window is closed")]
    WindowClosed,

    #[error("nobody has agreed to it")]
    NoConsent,
    #[error("{0} is not being removed")]
    NotBeingRemoved(String),
    #[error("it would erase {0}, which no approval covers")]
    UndeclaredData(String),

    #[error("etcd would lose its quorum")]
    QuorumLost,
    #[error("etcd has an alarm")]
    EtcdAlarm,
    #[error("{0} is down or being changed, and one node at a time may be")]
    PeerUnavailable(String),
    #[error("{0} has not been claimed and drained")]
    NotDrained(String),
    #[error("one of `policy.checks` fails")]
    PolicyCheckFails,

    #[error("{0} is listed under `maintenance`")]
    HostInMaintenance(String),
    #[error("etcd may have been bootstrapped before")]
    SecondBootstrap,
}

/// One step, with all that the questions below go by.
struct StepCheck<'a> {
    input: GuardInput<'a>,
    change: &'a Change,
    write: Write<'a>,
    policy: &'a Policy,
    proxmox_state: &'a ProxmoxState,
    vms: &'a std::collections::BTreeMap<VmId, Seen<LiveVm>>,
    /// Empty when the scope is a Proxmox, and not a cluster.
    nodes: Nodes<'a>,
}

/// `step` is the next of `change`.
pub fn check(input: GuardInput, change: &Change, step: &Step) -> Result<Permit, Refusal> {
    let Some(write) = Write::of(step) else {
        return Ok(Permit(step.clone()));
    };
    let (proxmox_state, vms, nodes) = match (input.observation, input.scope.cluster(input.desired))
    {
        (Observation::Cluster(observed), Some(cluster)) => (
            &observed.proxmox_state,
            &observed.vms,
            Nodes::of(cluster, observed),
        ),
        (Observation::Shared(shared), None) => {
            (&shared.proxmox_state, &shared.vms, Nodes::default())
        }
        _ => return Err(Refusal::NotObserved),
    };
    let policy = input
        .scope
        .policy(input.desired)
        .ok_or(Refusal::NotObserved)?;
    let check = StepCheck {
        input,
        change,
        write,
        policy,
        proxmox_state,
        vms,
        nodes,
    };

    check.check_is_ours()?;
    check.check_writing_is_allowed()?;
    check.check_consent()?;
    check.check_cluster_stays_up()?;
    check.check_move()?;
    check.check_is_first_bootstrap()?;
    Ok(Permit(step.clone()))
}
