//! Everything that can be made to go wrong.

use clap::Subcommand;
use serde::{Deserialize, Serialize};

use super::guests::GuestFault;
use super::proxmox::{DisarmMode, TaskKind};

// `seconds` are those of real life, and pass at the simulator's pace.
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
    /// A person has staged an SDN prefix list, which the next SDN apply activates
    PrefixListStaged,
    /// A person has staged an SDN route map, which the next SDN apply activates
    RouteMapStaged,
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
    /// A host answers every call that is sent to it with this status, such as 401, 502 or 595
    EndpointFails {
        host: String,
        #[arg(value_parser = clap::value_parser!(u16).range(400..600))]
        status: u16,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A host stays in the cluster, but each call to it or for it hangs for 30 s and then fails
    HostHangs {
        host: String,
        #[arg(long, default_value_t = 596, value_parser = clap::value_parser!(u16).range(595..=596))]
        status: u16,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A host has fewer CPUs and less memory than the others
    SmallHost {
        host: String,
        cpus: u32,
        memory_gib: u32,
    },
    /// A host lacks the Ceph packages, though it can use Ceph storage
    CephMissing {
        host: String,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A storage is defined on a host, but does not work there
    StorageInactive {
        host: String,
        storage: String,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// New tasks of a type stop short of their last step
    TasksHang {
        kind: TaskKind,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A backup locks a VM, and starts a paused QEMU if the VM is off and has a disk to back up
    BackupRuns {
        vmid: u32,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A snapshot is being taken of a VM, which locks it
    SnapshotRuns {
        vmid: u32,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A person stops a VM, restores its present state over it, and starts it again
    RestoreRuns {
        vmid: u32,
        /// The config stays under the lock `create`, and is not cut down to `memory: 128`
        #[arg(long)]
        locked: bool,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A VM is being migrated, with its local disks
    MigrationRuns {
        vmid: u32,
        target: String,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A person migrates all of a host's stopped VMs and templates, with their local disks
    BulkMigration { host: String, target: String },
    /// A person has disarmed HA, which needs version 9
    HaDisarmed {
        mode: DisarmMode,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A running VM is paused, and its guest is silent
    VmPaused {
        vmid: u32,
        /// By an I/O error, as when its storage is full
        #[arg(long)]
        io_error: bool,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// A guest ignores requests to eject a device, so that each hot-unplug fails
    EjectsIgnored {
        vmid: u32,
        /// End after so long, and not only at `clear`
        #[arg(long)]
        seconds: Option<u32>,
    },
    /// The Image Factory refuses connections
    FactoryUnreachable,
    /// S3 answers every request with 503
    S3Down,
    /// The key for S3 may not delete
    S3ForbidsDeleting,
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
