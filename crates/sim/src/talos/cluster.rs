//! Nodes together: certificates for workers, etcd's membership, the VIP, and the kubelets' dealings
//! with Kubernetes.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::json;

use super::config::Config;
use super::etcd::{EtcdCluster, Member};
use super::machine::{EtcdData, EtcdService, Machine, Phase};
use super::{manifests, snapshot};
use crate::guests::Guests;
use crate::guests::timeline::{Timeline, Wait, fingerprint};
use crate::hardware::DiskId;
use crate::kubernetes::real::Kube;
use crate::kubernetes::store::Store;
use crate::kubernetes::{self, mirror};
use crate::referee::{Referee, ViolationKind};

const JOIN_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const SLOW_PULL: Duration = Duration::from_secs(5 * 60);

/// Nodes are of one cluster when they trust one Talos CA.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterId(pub u64);

#[derive(Clone, Default)]
pub struct Cluster {
    pub name: String,
    /// Those of which some disk still holds data.
    pub etcd_clusters: Vec<EtcdCluster>,
    pub bootstraps: u32,
    /// It has had an etcd, and has had a configured node ever since.
    was_bootstrapped: bool,
    pub vip: Option<Vip>,
}

#[derive(Debug, Clone, Copy)]
pub struct Vip {
    pub address: Ipv4Addr,
    pub holder: DiskId,
    pub term: u64,
}

impl Guests {
    pub(crate) fn run_clusters(&mut self) {
        let mut nodes: BTreeMap<ClusterId, Vec<&mut Machine>> = BTreeMap::new();
        for machine in self.machines.values_mut() {
            let Some(config) = machine.config() else {
                continue;
            };
            let named = || Cluster {
                name: config.cluster_name.clone(),
                ..Cluster::default()
            };
            self.clusters.entry(config.cluster).or_insert_with(named);
            nodes.entry(config.cluster).or_default().push(machine);
        }
        for (id, cluster) in &mut self.clusters {
            let mut nodes = nodes.remove(id).unwrap_or_default();
            let timeline = &mut self.timeline;
            cluster.was_bootstrapped &= !nodes.is_empty();
            sign_workers(&mut nodes, timeline);
            cluster.count_votes(&nodes);
            for node in &mut nodes {
                cluster.run_etcd(node, self.kube, timeline, &mut self.referee);
                let etcd_clusters = cluster.etcd_clusters.iter_mut().filter(|etcd_cluster| {
                    self.kube == Kube::Real && !etcd_cluster.store.is_mirror()
                });
                for etcd_cluster in etcd_clusters {
                    mirror::begin(&mut etcd_cluster.store);
                }
                cluster.create_manifests(node, timeline);
                note_health(node, timeline);
            }
            cluster.elect_vip(*id, &nodes, timeline);
            cluster.run_kubernetes(&nodes, timeline);
        }
    }

    pub(crate) fn cluster_of(&self, machine: &Machine) -> Option<&Cluster> {
        self.clusters.get(&machine.cluster()?)
    }

    /// The etcd cluster of which a node holds data.
    pub(crate) fn etcd_cluster_of(&self, machine: &Machine) -> Option<&EtcdCluster> {
        let data = machine.disk.etcd?;
        self.cluster_of(machine)?
            .etcd_clusters
            .iter()
            .find(|etcd_cluster| etcd_cluster.id == data.etcd_cluster)
    }

    pub(crate) fn membership(&self, machine: &Machine) -> Option<(&EtcdCluster, &Member)> {
        let etcd_cluster = self.etcd_cluster_of(machine)?;
        Some((etcd_cluster, etcd_cluster.member(machine.member_id()?)?))
    }
}

impl Cluster {
    /// The etcd cluster that the kubelets reach: the oldest that works, or else the newest.
    pub fn etcd_cluster(&self) -> Option<&EtcdCluster> {
        self.etcd_clusters
            .iter()
            .find(|etcd_cluster| etcd_cluster.has_quorum())
            .or(self.etcd_clusters.last())
    }

    pub fn etcd_cluster_mut(&mut self) -> Option<&mut EtcdCluster> {
        self.etcd_cluster_by_id(self.etcd_cluster()?.id)
    }

    pub fn etcd_cluster_by_id(&mut self, id: u64) -> Option<&mut EtcdCluster> {
        self.etcd_clusters
            .iter_mut()
            .find(|etcd_cluster| etcd_cluster.id == id)
    }

    fn count_votes(&mut self, nodes: &[&mut Machine]) {
        self.etcd_clusters.retain(|etcd_cluster| {
            nodes.iter().any(|node| {
                node.disk
                    .etcd
                    .is_some_and(|data| data.etcd_cluster == etcd_cluster.id)
            })
        });
        for etcd_cluster in &mut self.etcd_clusters {
            for member in &mut etcd_cluster.members {
                let node = nodes
                    .iter()
                    .find(|node| matches!(node.disk.etcd, Some(data) if data.member == member.id));
                let boot = node.and_then(|node| node.online());
                member.active = boot.is_some_and(|boot| {
                    matches!(boot.etcd, EtcdService::Running { .. }) && !boot.failures.etcd
                });
                if let Some(boot) = boot.filter(|_| member.active) {
                    member.version = boot.etcd_version().minor();
                }
                member.is_full = boot.map_or(member.is_full, |boot| boot.failures.etcd_alarm);
                let quota = node
                    .and_then(|node| node.config())
                    .map(|config| config.etcd_quota());
                member.has_overrun |= member
                    .size
                    .zip(quota)
                    .is_some_and(|(size, quota)| size.file >= quota);
                member.alarm = member.is_full || member.has_overrun;
            }
            etcd_cluster.elect();
            etcd_cluster.raise_version();
        }
    }

    fn run_etcd(
        &mut self,
        node: &mut Machine,
        kube: Kube,
        timeline: &mut Timeline,
        referee: &mut Referee,
    ) {
        let address = node.etcd_address();
        let Some(boot) = node
            .boot
            .as_mut()
            .filter(|boot| boot.runs_services() && boot.is_control_plane())
        else {
            return;
        };
        let serial = boot.serial;
        let name = &*boot.hostname;
        let version = boot.etcd_version().minor();
        let member = |timeline: &mut Timeline, address, learner| Member {
            id: timeline.random(),
            name: name.to_owned(),
            address,
            learner,
            active: false,
            alarm: false,
            is_full: false,
            size: None,
            has_overrun: false,
            version,
        };
        let started = EtcdService::Running { healthy: false };
        match (boot.etcd, node.disk.etcd, address) {
            (EtcdService::Waiting, Some(data), _) if timeline.elapsed(serial, Wait::EtcdStart) => {
                let is_downgrade = self
                    .etcd_cluster_by_id(data.etcd_cluster)
                    .is_some_and(|etcd_cluster| version < etcd_cluster.version);
                boot.etcd = if is_downgrade {
                    EtcdService::Failed
                } else {
                    started
                };
            }
            (EtcdService::Waiting, None, _)
                if boot
                    .config
                    .as_ref()
                    .is_some_and(|config| config.bootstraps_itself)
                    && timeline.elapsed(serial, Wait::Controller) =>
            {
                boot.etcd = EtcdService::Bootstrapping {
                    recover: false,
                    check_hash: false,
                    serial,
                };
            }
            (EtcdService::Waiting, None, Some(address)) => {
                if let Some(etcd_cluster) = self
                    .etcd_cluster_mut()
                    .filter(|etcd_cluster| etcd_cluster.admits(name, address))
                    && timeline.elapsed(serial, Wait::EtcdStart)
                {
                    let member = member(timeline, address, true);
                    node.disk.etcd = Some(EtcdData {
                        etcd_cluster: etcd_cluster.id,
                        member: member.id,
                    });
                    etcd_cluster.members.push(member);
                    boot.etcd = started;
                } else if boot.phase == Phase::Services
                    && timeline.timed_out(serial, Wait::JoinDeadline, JOIN_TIMEOUT)
                {
                    boot.etcd = EtcdService::JoinTimedOut;
                }
            }
            (
                EtcdService::Bootstrapping {
                    recover,
                    check_hash,
                    serial: call,
                },
                None,
                Some(address),
            ) => {
                let has_started = if boot.failures.slow_etcd_pull {
                    timeline.timed_out(call, Wait::SlowPull, SLOW_PULL)
                } else {
                    timeline.elapsed(serial, Wait::EtcdStart)
                };
                if !has_started {
                    return;
                }
                let uploaded = node.disk.uploaded_snapshot.take().filter(|_| recover);
                let data = if recover {
                    let database = uploaded
                        .as_ref()
                        .and_then(|it| snapshot::checked(it, check_hash));
                    database.and_then(|database| match kube {
                        Kube::Embedded => snapshot::restore(database),
                        Kube::Real => Some((
                            fingerprint(database),
                            Store::restored(timeline.random(), 1, Vec::new()),
                        )),
                    })
                } else {
                    Some((
                        timeline.random(),
                        Store::new(timeline.random(), timeline.now()),
                    ))
                };
                let Some((marker, store)) = data else {
                    boot.etcd = EtcdService::Failed;
                    return;
                };
                if self.was_bootstrapped && !(recover && self.etcd_clusters.is_empty()) {
                    referee.record(
                        ViolationKind::SecondBootstrap,
                        format!("{} was bootstrapped again, on {name}", self.name),
                    );
                }
                let id = timeline.random();
                let member = member(timeline, address, false);
                node.disk.etcd = Some(EtcdData {
                    etcd_cluster: id,
                    member: member.id,
                });
                self.etcd_clusters.push(EtcdCluster {
                    id,
                    marker,
                    members: vec![member],
                    leader: None,
                    term: 1,
                    version,
                    store,
                    recovered_from: uploaded
                        .filter(|_| kube == Kube::Real)
                        .map(|it| it[..].into()),
                });
                self.was_bootstrapped = true;
                self.bootstraps += 1;
                boot.etcd = started;
            }
            (EtcdService::Running { .. }, Some(data), _) => {
                let Some(etcd_cluster) = self.etcd_cluster_by_id(data.etcd_cluster) else {
                    return;
                };
                let quorum = etcd_cluster.has_quorum();
                let Some(member) = etcd_cluster
                    .members
                    .iter_mut()
                    .find(|member| member.id == data.member)
                else {
                    boot.etcd = EtcdService::Failed;
                    return;
                };
                let connected = quorum && member.active;
                member.learner =
                    member.learner && !(connected && timeline.elapsed(serial, Wait::EtcdPromotion));
                let healthy = connected && !member.learner;
                // Losing health shows at once, and regaining it at the next check.
                let healthy = healthy
                    && (boot.etcd_is_healthy() || timeline.elapsed(serial, Wait::Controller));
                boot.etcd = EtcdService::Running { healthy };
            }
            _ => {}
        }
    }

    fn create_manifests(&mut self, node: &mut Machine, timeline: &mut Timeline) {
        let Some(boot) = &node.boot else { return };
        let Some(data) = node.disk.etcd else { return };
        let Some(config) = boot
            .config
            .clone()
            .filter(|config| boot.manifests_created != Some(config.fingerprint))
        else {
            return;
        };
        if serves_kubernetes(node)
            && let Some(etcd_cluster) = self.etcd_cluster_by_id(data.etcd_cluster)
            && timeline.elapsed(boot.serial, Wait::Manifests)
        {
            publish_root_ca(&mut etcd_cluster.store, &config, timeline);
            manifests::create_missing(
                &mut etcd_cluster.store,
                &config,
                boot.minor(),
                timeline.now(),
            );
            if let Some(boot) = &mut node.boot {
                boot.manifests_created = Some(config.fingerprint);
            }
        }
    }

    /// The VIP is elected through etcd, and given up by a node whose API server stops.
    fn elect_vip(&mut self, id: ClusterId, nodes: &[&mut Machine], timeline: &mut Timeline) {
        let candidates = || {
            let able = nodes.iter().filter(|node| serves_kubernetes(node));
            able.filter_map(|node| {
                Some((
                    node.config()?.vip.filter(Ipv4Addr::is_loopback)?,
                    node.hardware.disk,
                ))
            })
        };
        self.vip
            .take_if(|vip| !candidates().any(|candidate| candidate == (vip.address, vip.holder)));
        if self.vip.is_none()
            && let Some((address, holder)) = candidates().next()
            && timeline.elapsed(id.0, Wait::Vip)
        {
            self.vip = Some(Vip {
                address,
                holder,
                term: timeline.random(),
            });
        }
    }

    fn run_kubernetes(&mut self, nodes: &[&mut Machine], timeline: &mut Timeline) {
        let Some(etcd_cluster) = self
            .etcd_cluster_mut()
            .filter(|etcd_cluster| !etcd_cluster.has_alarm())
        else {
            return;
        };
        if nodes.iter().any(|node| {
            serves_kubernetes(node)
                && node
                    .disk
                    .etcd
                    .is_some_and(|data| data.etcd_cluster == etcd_cluster.id)
        }) {
            let kubelets: Vec<_> = nodes
                .iter()
                .filter_map(|node| kubernetes::Kubelet::of(node))
                .collect();
            kubernetes::run(&mut etcd_cluster.store, &kubelets, timeline);
        }
    }
}

/// As kube-controller-manager does, in every namespace.
fn publish_root_ca(store: &mut Store, config: &Config, timeline: &Timeline) {
    let (namespace, name) = ("kube-system", "kube-root-ca.crt");
    if store.get("configmaps", namespace, name).is_none() {
        let (metadata, data) = (
            json!({"name": name, "namespace": namespace}),
            json!({"ca.crt": *config.kubernetes_ca.pem}),
        );
        store.put_builtin(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}),
            timeline.now(),
        );
    }
}

fn serves_kubernetes(node: &Machine) -> bool {
    node.online().is_some_and(|boot| {
        boot.etcd_is_healthy()
            && boot.static_pods[0]
                .running
                .as_ref()
                .is_some_and(|server| server.ready)
    })
}

/// A worker holds no CA key, so its apid stays closed until a control plane has signed for it.
fn sign_workers(nodes: &mut [&mut Machine], timeline: &mut Timeline) {
    let mut control_planes = nodes
        .iter()
        .filter_map(|node| node.online())
        .filter(|boot| boot.is_control_plane());
    let Some(signer) = control_planes
        .find(|boot| boot.runs_services())
        .and_then(|boot| boot.signer.clone())
    else {
        return;
    };
    for node in nodes {
        if node.online().is_some_and(|boot| {
            boot.signer.is_none() && timeline.elapsed(boot.serial, Wait::Certificate)
        }) && let Some(boot) = &mut node.boot
        {
            boot.signer = Some(signer.clone());
        }
    }
}

fn note_health(node: &mut Machine, timeline: &Timeline) {
    if node.is_serving() {
        node.disk.has_served = true;
        node.down_since = None;
        node.taken_down = false;
    } else {
        node.down_since.get_or_insert(timeline.now());
    }
}
