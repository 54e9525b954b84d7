//! Which VMs are on which hosts, for people to look at. Scripts read these fields, so they only get
//! added to.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{HostMaintenance, Role, VmId};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub name: String,
    pub hosts: Vec<HostLayout>,
    pub broken_rules: Vec<BrokenRule>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostLayout {
    pub name: String,
    pub online: bool,
    pub vms: Vec<VmLayout>,
    /// Only while Git lists it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<HostMaintenance>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VmLayout {
    pub vmid: VmId,
    pub name: Option<String>,
    pub running: bool,
    /// Git declares a VM with this id.
    pub declared: bool,
    pub cluster: Option<String>,
    pub role: Option<Role>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BrokenRule {
    pub name: String,
    pub reason: String,
    pub vms: BTreeSet<VmId>,
}
