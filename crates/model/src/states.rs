//! The states that Talos, Proxmox and Helm report as words. The clients parse them, so nothing else
//! compares strings.

use std::fmt;

/// Declares an enum with upstream's word for each variant, and `Other` for a word that is new to
/// kedge.
macro_rules! states {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum $name {
            $($variant,)*
            Other(String),
        }

        impl From<&str> for $name {
            fn from(word: &str) -> Self {
                match word {
                    $($word => Self::$variant,)*
                    other => Self::Other(other.to_owned()),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $word,)*
                    Self::Other(word) => word,
                })
            }
        }
    };
}

states! {
    /// What a Talos node is doing.
    Stage {
        Booting = "booting",
        Installing = "installing",
        Maintenance = "maintenance",
        Running = "running",
        Rebooting = "rebooting",
        ShuttingDown = "shutting down",
        Resetting = "resetting",
        Upgrading = "upgrading",
    }
}

states! {
    /// The state that was requested for an HA resource.
    HaState {
        Started = "started",
        Stopped = "stopped",
        Disabled = "disabled",
        Ignored = "ignored",
    }
}

states! {
    /// What the HA manager is doing with a resource.
    HaStatus {
        Started = "started",
        Migrate = "migrate",
        Relocate = "relocate",
        Fence = "fence",
        Freeze = "freeze",
        Error = "error",
    }
}

states! {
    /// The task for which Proxmox has locked a VM.
    VmLock {
        Clone = "clone",
        Create = "create",
        Migrate = "migrate",
        Backup = "backup",
        Snapshot = "snapshot",
        SnapshotDelete = "snapshot-delete",
    }
}

states! {
    /// What becomes of HA's resources while a person has disarmed it.
    Disarmed {
        Freeze = "freeze",
        Ignore = "ignore",
    }
}

states! {
    /// Of one revision of a Helm release.
    ReleaseStatus {
        Deployed = "deployed",
        Failed = "failed",
        Superseded = "superseded",
        PendingInstall = "pending-install",
        PendingUpgrade = "pending-upgrade",
        PendingRollback = "pending-rollback",
        Uninstalling = "uninstalling",
        Uninstalled = "uninstalled",
    }
}

impl Stage {
    /// It is up, or on its way up.
    pub fn is_running_or_booting(&self) -> bool {
        matches!(self, Self::Running | Self::Booting)
    }
}

impl VmLock {
    /// The VM's disks are still being written, or were when the task died.
    pub fn is_being_made(&self) -> bool {
        matches!(self, Self::Clone | Self::Create)
    }

    /// Proxmox takes it for routine work, and gives it up by itself.
    pub fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::Migrate | Self::Backup | Self::Snapshot | Self::SnapshotDelete
        )
    }
}

impl ReleaseStatus {
    /// An install, upgrade or rollback has begun and not ended.
    pub fn is_pending(&self) -> bool {
        matches!(
            self,
            Self::PendingInstall | Self::PendingUpgrade | Self::PendingRollback
        )
    }
}
