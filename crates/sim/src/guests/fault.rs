//! What can be made to go wrong in the guests.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

use super::Guests;
use crate::hardware::Hardware;
use crate::kubernetes::store::Store;
use crate::talos::etcd::Size;
use crate::talos::machine::{Boot, EtcdService, InjectedFailures};
use kedge_base::Time;
use kedge_base::{Role, Version};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Service {
    Etcd,
    Kubelet,
    ApiServer,
}

impl Service {
    fn runs_on(self, role: Role) -> bool {
        self == Self::Kubelet || role == Role::ControlPlane
    }
}

/// A node is named by its VM's host name, and need not exist yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, Subcommand)]
#[serde(rename_all = "kebab-case")]
pub enum GuestFault {
    /// The next Talos writes take effect, but lose their reply
    LoseTalosReplies { count: u32 },
    /// The next Kubernetes writes take effect, but lose their reply
    LoseKubernetesReplies { count: u32 },
    /// The next Kubernetes reads show the cluster as it is now, whatever happens to it
    StaleKubernetesReads { count: u32 },
    /// A node keeps running, but drops off the network
    NodeUnreachable { node: String },
    /// An unreachable node is back on the network
    NodeReachable { node: String },
    /// A node hangs, and is off the network until its VM is stopped
    NodeHangs { node: String },
    /// A node's kubelet is unhealthy until the node reboots
    KubeletHangs { node: String },
    /// A node's kubelet is unhealthy for as long as the node has this disk
    DiskCorrupt { node: String },
    /// A node returns from its next upgrade on its old version
    UpgradeReverts { node: String },
    /// A node's next install ends with a non-zero exit code
    InstallFails { node: String },
    /// A node acknowledges each reboot and upgrade, but never reboots
    NeverReboots { node: String },
    /// A service is unhealthy while its node runs this Talos version
    UnhealthyOnVersion {
        service: Service,
        #[arg(id = "talos_version", value_name = "VERSION")]
        version: Version,
        /// Only this node
        #[arg(long)]
        node: Option<String>,
    },
    /// A service is unhealthy while the config in effect on its node contains this text
    UnhealthyWithConfig {
        service: Service,
        text: String,
        /// Only this node
        #[arg(long)]
        node: Option<String>,
    },
    /// A node is off the network while the config in effect contains this text
    ConfigCutsNetwork { text: String },
    /// A node's etcd member is full and raises NOSPACE, and Kubernetes refuses writes
    EtcdAlarm { node: String },
    /// The database of every etcd member has grown; at its quota, the member raises NOSPACE
    EtcdGrows {
        file_mib: u64,
        /// What a defragmentation leaves of it
        in_use_mib: u64,
    },
    /// Each etcd snapshot ends in free pages of this size, which do not compress
    SnapshotsGrow { mib: usize },
    /// A node loses its etcd data directory
    EtcdDataLost { node: String },
    /// No image whose reference contains this text can be pulled
    ImageMissing { text: String },
    /// A node takes five minutes to pull etcd's image when it is bootstrapped
    SlowEtcdPull { node: String },
    /// Ends every fault of the guests; lost data stays lost
    ClearGuests,
}

#[derive(Clone, Default)]
pub struct Faults {
    pub lost_talos_replies: u32,
    pub lost_kubernetes_replies: u32,
    pub stale_reads: u32,
    pub snapshot_padding: usize,
    /// By etcd cluster.
    pub stale_stores: BTreeMap<u64, Store>,
    active: Vec<GuestFault>,
    /// By boot id.
    hung_boots: BTreeSet<String>,
    hung_kubelets: BTreeSet<String>,
    /// By the machine's UUID.
    corrupt_disks: BTreeSet<String>,
}

impl Faults {
    pub fn has(&self, fault: &GuestFault) -> bool {
        self.active.contains(fault)
    }

    /// Uses up a fault that happens once.
    pub fn take(&mut self, fault: &GuestFault) -> bool {
        self.active
            .iter()
            .position(|active| active == fault)
            .map(|at| self.active.remove(at))
            .is_some()
    }

    /// Uses up one occurrence of a fault that happens a fixed number of times.
    pub fn consume_one(left: &mut u32) -> bool {
        left.checked_sub(1).map(|fewer| *left = fewer).is_some()
    }

    /// The texts that break any node of a role whose config has them.
    pub fn harmful_texts(&self, role: Role) -> impl Iterator<Item = &str> {
        self.active.iter().filter_map(move |fault| match fault {
            GuestFault::UnhealthyWithConfig {
                service,
                text,
                node: None,
            } if service.runs_on(role) => Some(text.as_str()),
            GuestFault::ConfigCutsNetwork { text } => Some(text.as_str()),
            _ => None,
        })
    }

    pub fn is_image_missing(&self, reference: &str) -> bool {
        self.active.iter().any(
            |fault| matches!(fault, GuestFault::ImageMissing { text } if reference.contains(text)),
        )
    }

    /// Whether any node of a role is unhealthy on this version.
    pub fn is_harmful(&self, wanted: &Version, role: Role) -> bool {
        self.active.iter().any(|fault| {
            matches!(fault, GuestFault::UnhealthyOnVersion { service, version, node: None } if version == wanted && service.runs_on(role))
        })
    }

    pub fn failures(&self, hardware: &Hardware, boot: &Boot) -> InjectedFailures {
        let name = hardware.hostname.as_str();
        let here = |node: &Option<String>| node.as_deref().is_none_or(|node| node == name);
        let mut failures = InjectedFailures {
            cut_off: self.hung_boots.contains(&boot.id),
            ..InjectedFailures::default()
        };
        if self.hung_kubelets.contains(&boot.id) || self.corrupt_disks.contains(&hardware.uuid) {
            failures.mark_unhealthy(Service::Kubelet);
        }
        for fault in &self.active {
            match fault {
                GuestFault::NodeUnreachable { node } if node == name => failures.cut_off = true,
                GuestFault::EtcdAlarm { node } if node == name => failures.etcd_alarm = true,
                GuestFault::SlowEtcdPull { node } if node == name => failures.slow_etcd_pull = true,
                GuestFault::ConfigCutsNetwork { text } if boot.acts_on(text) => {
                    failures.cut_off = true
                }
                GuestFault::UnhealthyOnVersion {
                    service,
                    version,
                    node,
                } if here(node) && *version == boot.image.version => {
                    failures.mark_unhealthy(*service);
                }
                GuestFault::UnhealthyWithConfig {
                    service,
                    text,
                    node,
                } if here(node) && boot.acts_on(text) => {
                    failures.mark_unhealthy(*service);
                }
                _ => {}
            }
        }
        failures
    }
}

impl Guests {
    fn boot_id_of(&self, node: &str) -> Option<String> {
        let mut named = self
            .machines
            .values()
            .filter(|it| it.hardware.hostname == node);
        named.find_map(|machine| Some(machine.boot.as_ref()?.id.clone()))
    }

    pub fn inject(&mut self, fault: GuestFault, now: Time) {
        self.catch_up(now);
        match fault {
            GuestFault::LoseTalosReplies { count } => self.faults.lost_talos_replies = count,
            GuestFault::LoseKubernetesReplies { count } => {
                self.faults.lost_kubernetes_replies = count
            }
            GuestFault::StaleKubernetesReads { count } => {
                let etcd_clusters = self
                    .clusters
                    .values()
                    .flat_map(|cluster| &cluster.etcd_clusters);
                self.faults.stale_stores = etcd_clusters
                    .map(|etcd_cluster| (etcd_cluster.id, etcd_cluster.store.clone()))
                    .collect();
                self.faults.stale_reads = count;
            }
            GuestFault::NodeReachable { node } => {
                let cut = GuestFault::NodeUnreachable { node };
                self.faults.active.retain(|active| *active != cut);
            }
            GuestFault::EtcdDataLost { node } => {
                for machine in self
                    .machines
                    .values_mut()
                    .filter(|machine| machine.hardware.hostname == node)
                {
                    machine.disk.etcd = None;
                    if let Some(boot) = &mut machine.boot {
                        boot.etcd = EtcdService::Waiting;
                    }
                }
            }
            GuestFault::NodeHangs { node } => {
                let boot = self.boot_id_of(&node);
                self.faults.hung_boots.extend(boot);
            }
            GuestFault::KubeletHangs { node } => {
                let boot = self.boot_id_of(&node);
                self.faults.hung_kubelets.extend(boot);
            }
            GuestFault::DiskCorrupt { node } => {
                let hardware = self.machines.values().map(|machine| &machine.hardware);
                let named = hardware.filter(|it| it.hostname == node);
                self.faults
                    .corrupt_disks
                    .extend(named.map(|it| it.uuid.clone()));
            }
            GuestFault::EtcdGrows {
                file_mib,
                in_use_mib,
            } => {
                let etcd_clusters = self
                    .clusters
                    .values_mut()
                    .flat_map(|it| &mut it.etcd_clusters);
                for member in etcd_clusters.flat_map(|it| &mut it.members) {
                    member.size = Some(Size {
                        file: file_mib << 20,
                        in_use: in_use_mib.min(file_mib) << 20,
                    });
                }
            }
            GuestFault::SnapshotsGrow { mib } => self.faults.snapshot_padding = mib << 20,
            GuestFault::ClearGuests => self.faults = Faults::default(),
            lasting => self.faults.active.push(lasting),
        }
        for machine in self.machines.values_mut() {
            machine.apply_faults(&self.faults);
        }
        self.settle();
    }
}
