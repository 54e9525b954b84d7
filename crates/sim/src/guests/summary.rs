//! The true state of the guests, for tests to compare.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Guests;
use crate::hardware::Hardware;
use crate::kubernetes::store::{DAEMON_SETS, DEPLOYMENTS, NODES};
use crate::talos::cluster::Cluster;
use crate::talos::config::COMPONENTS;
use crate::talos::machine::{Machine, Phase};
use crate::talos::manifests;
use kedge_base::{Role, Version};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Summary {
    /// By the VM's host name. A disk that never booted is not here.
    pub nodes: BTreeMap<String, NodeSummary>,
    pub clusters: BTreeMap<String, ClusterSummary>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Off,
    Maintenance,
    Booting,
    Running,
    /// Rebooting, upgrading, resetting or shutting down.
    Leaving,
}

#[derive(Clone, PartialEq, Eq)]
pub struct ConfigText(pub Arc<str>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeSummary {
    pub mode: Mode,
    /// On the network, with a healthy kubelet and etcd.
    pub healthy: bool,
    pub cluster: Option<String>,
    pub role: Option<Role>,
    pub version: Version,
    pub schematic: Option<String>,
    pub boot_id: Option<String>,
    pub hardware: Hardware,
    pub active_config: Option<ConfigText>,
    pub persisted_config: Option<ConfigText>,
    /// The active config holds a change that only a reboot puts into effect.
    pub needs_reboot: bool,
    /// What runs, by name: `kubelet`, `kube-apiserver`, `kube-controller-manager`,
    /// `kube-scheduler`.
    pub kubernetes: BTreeMap<&'static str, Version>,
    /// These three are the Node object's.
    pub ready: bool,
    pub cordoned: bool,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemberSummary {
    pub name: String,
    pub id: u64,
    pub learner: bool,
    pub leader: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterSummary {
    /// By name.
    pub members: Vec<MemberSummary>,
    pub quorum: bool,
    /// Recoveries included.
    pub bootstraps: u32,
    pub nodes: Vec<String>,
    /// Each DaemonSet and Deployment as `namespace/name`, with its first image.
    pub workloads: BTreeMap<String, String>,
    /// The keys of the bootstrap manifests' inventory, which Talos keeps from 1.13.
    pub inventory: Vec<String>,
    /// Drawn at the first bootstrap, and carried by snapshots.
    pub data_marker: Option<u64>,
}

impl std::ops::Deref for ConfigText {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// A config holds keys, so a failed comparison shows only enough to tell two apart.
impl std::fmt::Debug for ConfigText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "<{} bytes, {:016x}>",
            self.len(),
            super::timeline::fingerprint(self.as_bytes())
        )
    }
}

impl Guests {
    pub fn summary(&self) -> Summary {
        Summary {
            nodes: self
                .machines
                .values()
                .map(|node| (node.hardware.hostname.clone(), self.describe(node)))
                .collect(),
            clusters: self
                .clusters
                .values()
                .map(|cluster| (cluster.name.clone(), describe(cluster)))
                .collect(),
        }
    }

    fn describe(&self, machine: &Machine) -> NodeSummary {
        let boot = machine.boot.as_ref();
        let image = boot.map_or(&machine.disk.image, |boot| &boot.image);
        let cluster = self.cluster_of(machine);
        let node =
            cluster.and_then(|cluster| cluster.etcd_cluster()?.store.node(&machine.node_name()));
        let annotations = node.and_then(|node| node.json["metadata"]["annotations"].as_object());
        let pods = boot
            .into_iter()
            .flat_map(|boot| COMPONENTS.into_iter().zip(&boot.static_pods));
        let pods = pods.filter_map(|(name, pod)| Some((name, &pod.running.as_ref()?.component)));
        let kubelet = boot.and_then(|boot| Some(("kubelet", &boot.kubelet.as_ref()?.component)));
        NodeSummary {
            mode: match boot {
                None => Mode::Off,
                Some(boot) if boot.sequence.is_some() => Mode::Leaving,
                Some(boot) if boot.phase == Phase::Maintenance => Mode::Maintenance,
                Some(boot) if boot.phase == Phase::Running => Mode::Running,
                Some(_) => Mode::Booting,
            },
            healthy: machine.is_serving(),
            cluster: cluster.map(|cluster| cluster.name.clone()),
            role: machine.config().map(|config| config.role),
            version: image.version.clone(),
            schematic: image.schematic.clone(),
            boot_id: boot.map(|boot| boot.id.clone()),
            hardware: machine.hardware.clone(),
            active_config: boot
                .and_then(|boot| Some(ConfigText(boot.config.as_ref()?.text.clone()))),
            persisted_config: machine
                .disk
                .config
                .as_ref()
                .map(|config| ConfigText(config.text.clone())),
            needs_reboot: boot.is_some_and(|boot| boot.needs_reboot()),
            kubernetes: pods
                .chain(kubelet)
                .filter_map(|(name, part)| Some((name, part.version.clone()?)))
                .collect(),
            ready: node.is_some_and(|node| node.parsed.ready == Some(true)),
            cordoned: node.is_some_and(|node| node.parsed.unschedulable),
            annotations: (annotations.into_iter().flatten())
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
                .collect(),
        }
    }
}

fn describe(cluster: &Cluster) -> ClusterSummary {
    let etcd_cluster = cluster.etcd_cluster();
    let all = |resource| {
        etcd_cluster
            .into_iter()
            .flat_map(move |etcd_cluster| etcd_cluster.store.all(resource))
    };
    let mut members: Vec<_> = (etcd_cluster
        .iter()
        .flat_map(|etcd_cluster| &etcd_cluster.members))
    .map(|member| MemberSummary {
        name: member.name.clone(),
        id: member.id,
        learner: member.learner,
        leader: etcd_cluster.is_some_and(|etcd_cluster| etcd_cluster.leader == Some(member.id)),
    })
    .collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    ClusterSummary {
        members,
        quorum: etcd_cluster.is_some_and(|etcd_cluster| etcd_cluster.has_quorum()),
        bootstraps: cluster.bootstraps,
        nodes: all(NODES).map(|node| node.name.clone()).collect(),
        workloads: (all(DAEMON_SETS).chain(all(DEPLOYMENTS)))
            .map(|object| {
                (
                    format!("{}/{}", object.namespace, object.name),
                    object.parsed.image.clone(),
                )
            })
            .collect(),
        inventory: etcd_cluster
            .map(|etcd_cluster| {
                manifests::inventory(&etcd_cluster.store)
                    .into_keys()
                    .collect()
            })
            .unwrap_or_default(),
        data_marker: etcd_cluster.map(|etcd_cluster| etcd_cluster.marker),
    }
}
