//! What kedge writes on the objects it owns, so that ownership and progress outlive the bastion.
//!
//! A mark is one line, `kedge {JSON}`, in a VM's description or an HA entry's comment. This is a
//! stored format: add fields with defaults, and never change what one means.

mod notes;
mod plain;
mod progress;

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::{
    Cluster, Evacuation, Image, LiveVm, MachineId, Minor, NodeSpec, PAUSED_ON_REQUEST,
    RepairRecord, Role, SettingNames, Version, VmId,
};
use kedge_base::Time;
pub use notes::Notes;
pub use plain::{PlainKind, PlainMark, PowerCycleAttempt};
pub use progress::{
    Attempt, Claim, ColdStart, ConfigRollout, Halt, Installed, REMOVAL_TARGET, RestartKind,
    Unverified,
};

pub const MARK_FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub format: u32,
    pub site: String,
    pub cluster: String,
    pub node: String,
    /// None on bare metal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vmid: Option<VmId>,
    pub role: Role,
    /// With `dhcp`, where it was last found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dhcp: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub secure_boot: bool,
    pub storage: String,
    /// The slots of the data disks that Git declares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<String>,
    /// The VM's settings that Git has set. One that Git drops stays here until it is undone.
    #[serde(default, skip_serializing_if = "SettingNames::is_empty")]
    pub declared: SettingNames,
    pub endpoint: String,
    /// The secrets bundle's fingerprint.
    pub secrets: String,
    pub contract: Minor,
    /// The last version to which the whole cluster, its bootstrap manifests included, was brought.
    pub kubernetes: Version,
    /// The version of a Kubernetes upgrade that kedge began, from which a revert may return even
    /// across minors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrading_to: Option<Version>,
    /// The network settings of the guest's last cold start. Proxmox shows new ones as applied
    /// before they are.
    pub cloud_init: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Bootstrap>,
    /// The node has been a working member. From then on it counts when it is down.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub joined: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unverified: Option<Unverified>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halt: Option<Halt>,
    /// The boot in which kedge grew a disk. Talos uses the room only after the next one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grown_in: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evacuation: Option<Evacuation>,
    /// Some of its disks may have left `storage`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moving_disks: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repair: Option<RepairRecord>,
    /// Removal is past the point of return.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    /// What it ran, and the installer that its config named, when it was adopted. That stays until
    /// the first upgrade.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted: Option<Adopted>,
    /// Bare metal's mark is kept in the journal and on its Node, and the higher serial is the
    /// newer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<u64>,
}

impl Mark {
    /// For a node of which nothing is known but what Git says.
    pub fn new(cluster: &Cluster, node: &NodeSpec) -> Self {
        Self {
            format: MARK_FORMAT,
            site: cluster.site.clone(),
            cluster: cluster.name.clone(),
            node: node.name.clone(),
            vmid: node.vm.as_ref().map(|guest| guest.vmid),
            role: node.role,
            ip: node.ip,
            dhcp: node.ip.is_none(),
            secure_boot: node.build.has_secure_boot,
            storage: node
                .vm
                .as_ref()
                .map(|guest| guest.storage.clone())
                .unwrap_or_default(),
            disks: Vec::new(),
            declared: SettingNames::new(),
            endpoint: cluster.network.endpoint.clone(),
            secrets: cluster.bundle_fingerprint.clone(),
            contract: cluster.contract,
            kubernetes: cluster.kubernetes.clone(),
            upgrading_to: None,
            cloud_init: String::new(),
            bootstrap: None,
            joined: false,
            claim: None,
            unverified: None,
            halt: None,
            grown_in: None,
            evacuation: None,
            moving_disks: false,
            repair: None,
            leaving: false,
            adopted: None,
            serial: None,
        }
    }

    pub fn machine_id(&self) -> MachineId {
        MachineId::of(self.vmid, &self.node)
    }

    pub fn next_serial(&self) -> Option<u64> {
        self.vmid.is_none().then(|| self.serial.unwrap_or(0) + 1)
    }

    pub fn owner(&self) -> Owner {
        Owner::new(&self.site, Some(&self.cluster))
    }

    /// Drops the record of work under way that came back with a backup. A halt stays, since it only
    /// stops kedge. `generation` is the VM's `vmgenid`, which Proxmox renews at each restore and
    /// rollback.
    pub fn forget_restored_work(&mut self, generation: Option<&str>) {
        let claimed_in = self
            .claim
            .as_ref()
            .and_then(|claim| claim.generation.as_deref());
        if claimed_in.is_some() && claimed_in != generation {
            self.claim = None;
            self.leaving = false;
        }
        self.unverified
            .take_if(|it| it.generation.is_some() && it.generation.as_deref() != generation);
    }

    pub fn is_of(&self, cluster: &Cluster) -> bool {
        self.site == cluster.site && self.cluster == cluster.name
    }
}

impl LiveVm {
    /// Its `vmgenid`, unless that is turned off.
    pub fn generation(&self) -> Option<&str> {
        self.value("vmgenid").filter(|id| *id != "0")
    }

    /// The power cycle that kedge has begun on it, and not seen to its end.
    pub fn power_cycle(&self) -> Option<&ColdStart> {
        if let Some(mark) = &self.plain_mark {
            return Some(&mark.restart.as_ref()?.cold_start);
        }
        let attempt = self.mark.as_ref()?.claim.as_ref()?.attempt.as_ref()?;
        (attempt.kind == RestartKind::PowerCycle).then_some(&attempt.cold_start)
    }

    /// kedge pauses a node that does not answer, before it cuts its power.
    pub fn is_paused_for_stop(&self) -> bool {
        let mark = self.mark.as_ref().filter(|mark| mark.halt.is_none());
        self.paused.as_deref() == Some(PAUSED_ON_REQUEST)
            && mark
                .and_then(|mark| mark.claim.as_ref())
                .is_some_and(Claim::cuts_power)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adopted {
    pub image: Image,
    pub installer: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum AnyMark {
    Node(Box<Mark>),
    Plain(Box<PlainMark>),
}

impl From<Mark> for AnyMark {
    fn from(mark: Mark) -> Self {
        Self::Node(Box::new(mark))
    }
}

impl From<PlainMark> for AnyMark {
    fn from(mark: PlainMark) -> Self {
        Self::Plain(Box::new(mark))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "state")]
pub enum Bootstrap {
    /// Only `node` may be asked. `asked` is written on that node's own mark just before each call.
    Bootstrapping {
        node: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Time>,
        /// The boot in which it was asked.
        #[serde(default, rename = "bootId", skip_serializing_if = "Option::is_none")]
        boot_id: Option<String>,
    },
    /// A person is recovering etcd on `node` from a snapshot.
    Restoring {
        node: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Time>,
        /// The boot in which it was asked.
        #[serde(default, rename = "bootId", skip_serializing_if = "Option::is_none")]
        boot_id: Option<String>,
    },
    Bootstrapped,
}

/// The mark of an HA resource or rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub format: u32,
    pub site: String,
    /// None for plain VMs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

impl Owner {
    pub fn new(site: &str, cluster: Option<&str>) -> Self {
        Self {
            format: MARK_FORMAT,
            site: site.to_owned(),
            cluster: cluster.map(String::from),
        }
    }
}
