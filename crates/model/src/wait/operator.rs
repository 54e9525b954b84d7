//! Waits for a person.

use thiserror::Error;

use crate::{HaState, VmId, VmLock, ha_maintenance_command};

/// A person must act: lift a hold, fix Git, resume.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum Operator {
    #[error("the VM of {name} {hold}")]
    Held { name: String, hold: OperatorHold },
    #[error("its guest agent does not answer")]
    AgentSilent,
    #[error(
        "cloud-init runs this only at a VM's first boot, and a restart applies only `bootcmd` and the network; run `kedge replace {0}` for a fresh VM, or revert"
    )]
    NeedsFreshVm(String),
    #[error("it keeps failing")]
    KeepsFailing,
    #[error("it is no part of this command; `kedge apply` makes it")]
    NotOrdered,

    // Nodes
    #[error("the rollout is halted at {0}")]
    HaltedAt(String),
    #[error("the rollout is halted here")]
    HaltedHere,
    #[error("{0} has a new config, and has not been seen healthy on it")]
    HeldPeerUnverified(String),
    #[error("Git's versions are refused")]
    VersionsRefused,
    #[error(
        "with under three control planes, this reboot takes the API down; set `policy.allowDowntime: true` to consent"
    )]
    Downtime,
    #[error("etcd's data is lost")]
    EtcdDataLost,
    #[error("it erases what is left of etcd's data; give `--allow-destroy`")]
    DiscardsEtcd,
    #[error("another cluster's node has its address")]
    AddressTaken,

    // Proxmox
    #[error("its restarts are halted")]
    RestartsHalted,
    #[error("HA is frozen, and would not start the VM of {0}; if it is disarmed, arm it")]
    HaFrozen(String),
    #[error(
        "applying would also bring in what someone has staged for {0}; apply or revert that first"
    )]
    StagedSdnEdits(String),
    #[error("Proxmox does not enforce it: {0}")]
    RuleNotEnforced(String),
    #[error("the HA manager has not separated them")]
    HaHasNotSeparated,
    #[error("VM {vmid} has not moved to {host}; see its migration tasks")]
    NotMigrated { vmid: VmId, host: String },

    // Hosts in maintenance
    #[error("{0} is listed under `maintenance` in kedge.yaml")]
    HostIsListed(String),
    #[error("`maintenance` lists {0}, which is no host, and may be meant for this one")]
    UnknownHostIsListed(String),
    #[error("HA still has {} in maintenance; run `{}`", .0, ha_maintenance_command("disable", .0))]
    HaKeepsHostEmpty(String),
    #[error("it is in the HA group {group}, so the HA manager must move it; run `{}`", ha_maintenance_command("enable", .host))]
    InHaGroup { group: String, host: String },
    #[error("a migration has left it locked; if none is running, run `qm unlock {vmid}` on {host}")]
    StaleMigrationLock { vmid: VmId, host: String },
    #[error("stopping it as well as {peer} would {cost}; {help}")]
    CannotAlsoStop {
        peer: String,
        cost: &'static str,
        help: String,
    },

    // Components
    #[error("helm is not on PATH")]
    NoHelm,
    #[error("it has failed")]
    ComponentFailed,
    #[error("{0} is refused")]
    ComponentRefused(String),
    #[error("{0} is held up")]
    ComponentStuck(String),
    #[error("someone else's helm operation is pending")]
    ForeignHelmOperation,
}

/// Why kedge leaves a VM, and the node in it, alone.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum OperatorHold {
    #[error("is locked ({0})")]
    Locked(VmLock),
    #[error("is tagged kedge-hold")]
    Tagged,
    #[error("is set to HA `{0}`")]
    SetAsideInHa(HaState),
    #[error("is in HA's error state")]
    HaError,
    /// With QEMU's word for it, such as `io-error`.
    #[error("is paused{}", if .0 == "paused" { String::new() } else { format!(" ({})", .0) })]
    Paused(String),
}
