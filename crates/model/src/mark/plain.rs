//! The marks of plain VMs, templates and disk holders.

use kedge_base::Time;
use serde::{Deserialize, Serialize};

use super::{ColdStart, MARK_FORMAT};
use crate::{Evacuation, SettingNames, VmId};

/// The mark of a VM that is no Talos node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlainMark {
    pub format: u32,
    pub site: String,
    pub kind: PlainKind,
    /// A disk holder has that of the VM whose disks it owns.
    pub name: String,
    pub vmid: VmId,
    pub storage: String,
    /// The slots of its data disks. For a disk holder, those that have been made inert.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<String>,
    /// As in a node's mark.
    #[serde(default, skip_serializing_if = "SettingNames::is_empty")]
    pub declared: SettingNames,
    /// As in a node's mark.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cloud_init: String,
    /// It has been seen to run, so someone may have stopped it on purpose.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_run: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evacuation: Option<Evacuation>,
    /// Some of its disks may have left `storage`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moving_disks: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<PowerCycleAttempt>,
    /// The VM's own `hotplug`, while kedge has taken NICs out of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hotplug: Option<String>,
    /// Only if it was made with user data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<crate::SeedRecord>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PlainKind {
    Vm,
    Template,
    #[serde(rename = "keeper")]
    DiskHolder,
}

/// Written just before a plain VM is power-cycled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PowerCycleAttempt {
    pub target: String,
    pub count: u32,
    pub at: Time,
    pub cloud_init: String,
    #[serde(default, skip_serializing_if = "ColdStart::is_empty")]
    pub cold_start: ColdStart,
}

impl PlainMark {
    pub fn new(site: &str, kind: PlainKind, name: &str, vmid: VmId, storage: &str) -> Self {
        Self {
            format: MARK_FORMAT,
            site: site.to_owned(),
            kind,
            name: name.to_owned(),
            vmid,
            storage: storage.to_owned(),
            disks: Vec::new(),
            declared: SettingNames::new(),
            cloud_init: String::new(),
            has_run: false,
            seed: None,
            evacuation: None,
            moving_disks: false,
            restart: None,
            hotplug: None,
        }
    }
}
