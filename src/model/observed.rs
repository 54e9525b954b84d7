//! Live state. Each fact is known, absent, or unknown with a reason.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::{ComponentMark, Image, LiveComponent, Mark, Notes, Properties, Settings, Version, VmId};
use crate::clock::Time;
use crate::machineconfig::{Config, KubeComponent};
use crate::problem::Problem;

#[derive(Debug, Clone)]
pub enum Seen<T> {
    Known(T),
    /// Confirmed not to exist.
    Absent,
    Unknown(Problem),
}

impl<T> Seen<T> {
    pub fn known(&self) -> Option<&T> {
        match self {
            Self::Known(fact) => Some(fact),
            _ => None,
        }
    }
}

impl<T, E: Into<Problem>> From<Result<T, E>> for Seen<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|error| Self::Unknown(error.into()), Self::Known)
    }
}

/// One cluster, and the Proxmox under it.
#[derive(Debug, Clone)]
pub struct Observed {
    pub estate: Estate,
    /// The VMs at the cluster's declared ids, and its strays.
    pub vms: BTreeMap<VmId, Seen<LiveVm>>,
    /// The Talos nodes in the VMs that carry this cluster's mark.
    pub machines: BTreeMap<VmId, Machine>,
    pub etcd: Seen<Etcd>,
    pub kubernetes: Seen<Kubernetes>,
    /// Those in Git and those with a mark, while Kubernetes answers.
    pub components: BTreeMap<String, Result<LiveComponent, Problem>>,
    pub has_helm: bool,
}

/// What a quorate Proxmox cluster holds.
#[derive(Debug, Clone, Default)]
pub struct Estate {
    /// Whether each host is online.
    pub hosts: BTreeMap<String, bool>,
    pub listed: BTreeMap<VmId, Listed>,
    /// VMs with this site's mark at ids that Git no longer declares.
    pub strays: Vec<LiveVm>,
    pub ha_resources: BTreeMap<VmId, HaResource>,
    /// None on Proxmox VE 8, which has no rules.
    pub ha_rules: Option<Vec<HaRule>>,
}

/// A row of the cluster-wide list. Its name and status lag by some seconds.
#[derive(Debug, Clone)]
pub struct Listed {
    pub host: String,
    pub name: Option<String>,
    pub running: bool,
    pub container: bool,
    /// The HA manager has given up on it.
    pub ha_failed: bool,
    /// It is not declared, and its config could not be read to see whose it is.
    pub unread: bool,
}

#[derive(Debug, Clone)]
pub struct LiveVm {
    pub vmid: VmId,
    pub host: String,
    pub digest: String,
    pub notes: Notes,
    /// Only a mark made for this vmid: a copy of a VM is foreign.
    pub mark: Option<Mark>,
    pub active: Settings,
    /// What the next cold start changes. None deletes the key.
    pub pending: BTreeMap<String, Option<Properties>>,
    pub running: bool,
    /// A clone task is still writing it.
    pub cloning: bool,
}

impl LiveVm {
    pub fn value(&self, key: &str) -> Option<&str> {
        self.active.get(key)?.get("")
    }

    pub fn uuid(&self) -> Option<&str> {
        self.active.get("smbios1")?.get("uuid")
    }

    pub fn is_tagged_hold(&self) -> bool {
        self.active.get("tags").is_some_and(|tags| tags.words().iter().any(|tag| tag == "kedge-hold"))
    }

    /// The volumes that hold data: not CD-ROMs, the cloud-init drive or firmware state.
    pub fn disks(&self) -> impl Iterator<Item = (&str, &Properties)> {
        let is_disk = |key: &str| {
            ["scsi", "virtio", "sata", "ide", "unused"].contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()))
        };
        let pending = self.pending.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let all = self.active.iter().chain(pending.filter(|(key, _)| !self.active.contains_key(*key)));
        all.map(|(key, disk)| (key.as_str(), disk))
            .filter(move |(key, disk)| is_disk(key) && disk.get("media") != Some("cdrom"))
    }

    pub fn boot_disk(&self) -> Option<(&str, &Properties)> {
        let order = self.active.get("boot").and_then(|boot| boot.get("order")).unwrap_or_default();
        let mut candidates = order.split(';').chain(["scsi0", "virtio0", "sata0", "ide0"]);
        candidates.find_map(|wanted| self.disks().find(|(key, _)| *key == wanted))
    }
}

#[derive(Debug, Clone)]
pub struct HaResource {
    /// What was requested: `started`, `stopped`, `disabled` or `ignored`.
    pub state: String,
    pub notes: Notes,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HaRule {
    pub name: String,
    /// `negative` or `positive` for resource affinity, or the type of any other rule.
    pub affinity: String,
    /// Service ids such as `vm:100`.
    pub resources: BTreeSet<String>,
    pub disabled: bool,
    pub notes: Notes,
    /// Why Proxmox does not enforce it.
    pub errors: Option<String>,
    pub digest: Option<String>,
}

#[derive(Debug, Clone)]
pub enum Machine {
    Silent(Problem),
    /// Waits for its first config. Talos 1.9 does not tell its version here.
    Maintenance {
        uuid: String,
        version: Option<Version>,
    },
    /// Answers, but does not belong to this cluster.
    Foreign,
    Configured(Box<Talos>),
}

#[derive(Debug, Clone)]
pub struct Talos {
    pub boot_id: String,
    pub image: Image,
    pub stage: String,
    /// The names of the readiness conditions that do not hold.
    pub unmet: Vec<String>,
    pub config: LiveConfig,
    /// What the node would boot with, where that differs from the active config.
    pub staged: Option<LiveConfig>,
    /// By the node's own clock.
    pub config_changed: Option<Time>,
    /// Absent on a worker, and on a control plane whose etcd directory is empty.
    pub etcd: Seen<LocalEtcd>,
}

#[derive(Debug, Clone)]
pub struct LiveConfig {
    pub parsed: Config,
    pub digest: String,
}

/// The etcd member on one control plane, whose data directory is not empty.
#[derive(Debug, Clone)]
pub enum LocalEtcd {
    Healthy { id: u64, leader: bool, learner: bool },
    Ailing(String),
}

#[derive(Debug, Clone)]
pub struct Etcd {
    pub members: Vec<EtcdMember>,
    pub alarms: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct EtcdMember {
    pub id: u64,
    pub name: String,
    pub addresses: Vec<Ipv4Addr>,
    pub learner: bool,
}

#[derive(Debug, Clone)]
pub struct Kubernetes {
    /// The control plane that answered.
    pub server: Ipv4Addr,
    pub nodes: Vec<KubeNode>,
    pub static_pods: Vec<StaticPod>,
    /// The user's checks that fail, by position, with what was found.
    pub failing_checks: Vec<(usize, String)>,
    /// The APIs that hold objects, and that Git's version no longer serves.
    pub doomed_apis: Vec<&'static str>,
    pub marks: BTreeMap<String, Result<ComponentMark, Problem>>,
}

#[derive(Debug, Clone)]
pub struct KubeNode {
    pub name: String,
    pub resource_version: String,
    pub addresses: Vec<Ipv4Addr>,
    pub ready: bool,
    pub boot_id: String,
    pub kubelet: Option<Version>,
    pub cordoned: bool,
    pub hold: Option<Hold>,
    /// What a drain has yet to move. Read only for a node with a hold.
    pub pods: Vec<Pod>,
}

/// The annotation that is written together with kedge's cordon. A stored format, like the marks.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub target: String,
    pub boot_id: String,
    /// Someone else had cordoned the node first, so the cordon stays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_cordon: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub terminating: bool,
}

#[derive(Debug, Clone)]
pub struct StaticPod {
    pub node: String,
    pub component: KubeComponent,
    pub version: Option<Version>,
    pub ready: bool,
}
