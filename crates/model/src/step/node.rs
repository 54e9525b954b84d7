//! Steps on one Talos node.

use std::fmt;
use std::net::Ipv4Addr;

use kedge_machineconfig::{Config, KubeComponent};

use crate::{Edit, Mark, NodeAt, RestartKind, SchematicChoice, Version};

#[derive(Debug, Clone)]
pub enum NodeStep {
    FirstConfig {
        node: Ipv4Addr,
        uuid: String,
        config: Config,
        /// To be registered first, for a node that installs itself.
        schematic: Option<SchematicChoice>,
    },
    /// `replaces` is the digest of the config that was observed. With `on_trial`, the config is
    /// kept only if the node still answers.
    Reconfigure {
        /// Written once the node has accepted the config in a dry run, and before it gets it.
        record: Option<Box<Edit>>,
        node: Ipv4Addr,
        replaces: String,
        config: Config,
        on_trial: bool,
        /// Only the installer's name changes, so nothing has to settle.
        is_inert: bool,
        pull: Option<Pull>,
    },
    PullInstaller {
        node: Ipv4Addr,
        installer: Installer,
    },
    /// Does everything that can fail harmlessly, then writes the claim.
    Claim {
        edit: Box<Edit>,
        node: Ipv4Addr,
        installer: Option<Installer>,
        config: Option<Config>,
        snapshot_from: Option<Ipv4Addr>,
    },
    /// Records the attempt, then acts. `mark_after` is the mark to write after an install.
    Restart {
        edit: Box<Edit>,
        kind: RestartKind,
        preconditions: Preconditions,
        stage: Option<Config>,
        installer: Option<Installer>,
        mark_after: Option<Box<Mark>>,
    },
    /// Writes its mark, and shuts it down.
    ShutDown {
        edit: Box<Edit>,
        /// HA is told to ignore the VM first. It would carry a stop out only some rounds after the
        /// checks, and cannot be told to take one back.
        bypasses_ha: bool,
        preconditions: Preconditions,
    },
    /// Reboots a control plane that has never joined, and whose etcd has given up trying.
    RetryJoin { node: Ipv4Addr, boot_id: String },
    /// Erases bare metal's config and data, which returns it to maintenance mode.
    Reset { node: Ipv4Addr, boot_id: String },
}

/// What must still hold at the moment a node is taken down.
#[derive(Debug, Clone)]
pub struct Preconditions {
    pub node: Ipv4Addr,
    pub boot_id: Option<String>,
    /// Must be running, and on the boots that were observed.
    pub peers: Vec<(Ipv4Addr, String)>,
    /// Must be healthy etcd voters.
    pub voters: Vec<Ipv4Addr>,
    /// Its Node, if it goes without a drain for not being Ready. That must still be so.
    pub undrained: Option<NodeAt>,
    /// The node leads etcd, and hands that over first.
    pub forfeit_leadership: bool,
}

#[derive(Debug, Clone)]
pub struct Installer {
    pub reference: String,
    pub schematic: Option<SchematicChoice>,
    /// Through LifecycleService and ImageService, rather than MachineService.
    pub lifecycle: bool,
    /// Skips MachineService's own etcd check, which refuses an unhealthy member and a pair of
    /// members.
    pub force: bool,
    /// An earlier install may have gone through unheard. The node is asked whether it has installed
    /// this version.
    pub may_have_installed: Option<Version>,
}

/// An image to fetch before the config that names it is applied.
#[derive(Debug, Clone)]
pub struct Pull {
    pub component: KubeComponent,
    pub version: Version,
    pub reference: String,
}

impl fmt::Display for NodeStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FirstConfig { .. } => write!(f, "apply the first config"),
            Self::Reconfigure { on_trial: true, .. } => {
                write!(f, "try the config, and keep it if the node answers")
            }
            Self::Reconfigure {
                pull: Some(pull), ..
            } => write!(f, "switch {} to {}", pull.component, pull.version),
            Self::Reconfigure { .. } => write!(f, "apply the config without a reboot"),
            Self::Claim {
                snapshot_from: Some(_),
                ..
            } => write!(f, "snapshot etcd and claim the node"),
            Self::PullInstaller { .. } => write!(f, "pull the installer"),
            Self::Claim { .. } => write!(f, "claim the node"),
            Self::Restart {
                kind: RestartKind::Install,
                ..
            } => write!(f, "install the new Talos image"),
            Self::Restart {
                kind: RestartKind::Upgrade,
                ..
            } => write!(f, "upgrade Talos and reboot"),
            Self::Restart {
                kind: RestartKind::Reboot,
                ..
            } => write!(f, "reboot"),
            Self::Restart {
                kind: RestartKind::PowerCycle,
                ..
            } => write!(f, "power-cycle through Proxmox"),
            Self::ShutDown { .. } => write!(f, "shut the VM down"),
            Self::RetryJoin { .. } => write!(f, "reboot, so that it tries to join etcd again"),
            Self::Reset { .. } => write!(f, "erase the node's config and data"),
        }
    }
}
