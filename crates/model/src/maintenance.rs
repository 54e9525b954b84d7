//! What is recorded, read and reported about a host that Git lists under `maintenance`.

use serde::{Deserialize, Serialize};

use crate::{Claim, LiveVm};

/// The target of a claim, cordon or halt on a node that is stopped for its host's maintenance.
pub const MAINTENANCE_TARGET: &str = "maintenance";

/// Written into a VM's mark before it is moved off a host or stopped on it, and removed once all
/// that has been undone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Evacuation {
    /// The host that it goes back to.
    pub from: String,
    /// As in a claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
    /// It was unhealthy already, so its staying so says nothing against the move.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_unhealthy: bool,
    /// kedge shuts it down, and its HA state `disabled` is no person's hold.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    /// kedge has it `ignored` in HA for the shutdown, which is no person's hold either.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bypasses_ha: bool,
    /// It had `onboot`, which kedge turns off while it is stopped.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub onboot: bool,
    /// Its HA resource had `failback`, which kedge turns off while it is away.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub failback: bool,
}

/// Whether one of Ceph's daemons may stop, in Ceph's own opinion.
#[derive(Debug, Clone)]
pub struct CephAnswer {
    /// Such as `osd.3`.
    pub daemon: String,
    pub is_safe: bool,
    pub reason: String,
}

/// Scripts read these fields, so they only get added to.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostMaintenance {
    /// None of kedge's VMs runs there, or would be started there.
    pub empty: bool,
    pub safe_to_reboot: bool,
    /// Why it is not.
    pub reasons: Vec<String>,
    /// The guests there that are not kedge's.
    pub others: Vec<String>,
    /// None unless the host is empty, and runs a part of Ceph.
    pub ceph: Option<String>,
    /// What keeps the HA manager from bringing VMs. None if that is done, or nothing is under HA.
    pub ha_command: Option<String>,
}

impl Claim {
    pub fn is_for_maintenance(&self) -> bool {
        self.target == MAINTENANCE_TARGET
    }
}

impl LiveVm {
    /// Also one that came back with a backup.
    pub fn recorded_evacuation(&self) -> Option<&Evacuation> {
        match (&self.mark, &self.plain_mark) {
            (Some(mark), _) => mark.evacuation.as_ref(),
            (None, mark) => mark.as_ref()?.evacuation.as_ref(),
        }
    }

    pub fn evacuation(&self) -> Option<&Evacuation> {
        self.recorded_evacuation()
            .filter(|record| record.generation.as_deref() == self.generation())
    }

    /// From just before its shutdown until it runs again.
    pub fn is_stopped_for_maintenance(&self) -> bool {
        self.evacuation().is_some_and(|record| record.stopped)
    }

    pub fn bypasses_ha(&self) -> bool {
        self.evacuation().is_some_and(|record| record.bypasses_ha)
    }
}

/// HA's own maintenance mode has no API. `verb` is `enable` or `disable`.
pub fn ha_maintenance_command(verb: &str, host: &str) -> String {
    format!("ha-manager crm-command node-maintenance {verb} {host}")
}
