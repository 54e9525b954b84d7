//! Everything that can be made to go wrong.

use clap::Subcommand;
use serde::{Deserialize, Serialize};

use super::guests::GuestFault;
use super::proxmox::TaskKind;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, Subcommand)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// A host loses power, with its VMs and tasks
    HostDown { host: String },
    /// A host that was down has booted, or has left maintenance mode
    HostUp { host: String },
    /// A host goes into HA's maintenance mode, and its HA VMs move away until `host-up`
    HostMaintenance { host: String },
    /// A person has staged an edit of a host's interfaces, which the next SDN apply activates
    HostNetworkEdited { host: String },
    /// A person has staged an SDN fabric, which the next SDN apply activates
    FabricStaged,
    /// A host's network reloads fail, while the SDN's apply task succeeds
    NetworkReloadFails { host: String },
    /// The DHCP server forgets its leases, so each VM gets a new one at its next cold start
    LeasesLost,
    /// Proxmox turns read-only, and hosts that run HA services reset after a minute
    QuorumLost,
    /// Proxmox has its quorum again
    QuorumBack,
    /// The next Proxmox writes take effect, but are answered with 596
    LoseReplies { count: u32 },
    /// The next tasks of a type fail at their last step
    FailTasks { kind: TaskKind, count: u32 },
    /// The next tasks of a type succeed with `WARNINGS: 1`
    WarnTasks { kind: TaskKind, count: u32 },
    /// The next clone's worker is killed, leaving a locked stub and an orphan volume
    KillClone,
    /// The next Proxmox reads show the cluster as it is now, whatever happens to it
    StaleReads { count: u32 },
    /// The token loses a privilege, such as VM.Audit, on every path
    RevokePrivilege { privilege: String },
    /// The token loses all access to a VM, which drops out of lists
    HideVm { vmid: u32 },
    /// The Proxmox API refuses connections, while VMs keep running
    ApiUnreachable {
        /// Only on this host
        #[arg(long)]
        host: Option<String>,
    },
    /// The Proxmox API answers again on every host that is up
    ApiReachable,
    /// The Image Factory refuses connections
    FactoryUnreachable,
    /// Ends every fault and boots every host; locked stubs and lost data stay
    Clear,
    #[command(flatten)]
    Guest(GuestFault),
}

impl From<GuestFault> for Fault {
    fn from(fault: GuestFault) -> Self {
        Self::Guest(fault)
    }
}
