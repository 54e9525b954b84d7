//! Watches for broken promises. It judges by the true state, and blames only callers of an API.

mod declared;
mod limit;
mod reports;
mod spread;
mod writers;

use std::collections::BTreeSet;
use std::fmt;

pub use declared::Declared;
use serde::{Deserialize, Serialize};

use super::guests::Guests;
use super::hardware::{Cause, DiskId};
use super::kubernetes::store::Store;
use super::talos::cluster::ClusterId;
use super::talos::config::{COMPONENTS, Component, Config};
use super::talos::etcd::{EtcdCluster, Member};
use super::talos::machine::Machine;
use kedge_base::{Minor, Version};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ViolationKind {
    SecondBootstrap,
    QuorumLost,
    TwoNodesDown,
    NotDrained,
    CordonLifted,
    IdentityChanged,
    MemberErased,
    VersionSkew,
    ForeignWrite,
    TwoNodesBroken,
    DataDestroyed,
    WriteWhileStopped,
    PastHalt,
    OutsideWindow,
    FalselyInSync,
    SecretShown,
    TwoWriters,
    OlderCommit,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Violation {
    #[serde(rename = "offence")]
    pub kind: ViolationKind,
    pub detail: String,
}

#[derive(Clone, Default)]
pub struct Referee {
    violations: Vec<Violation>,
    allowed: BTreeSet<ViolationKind>,
    persons_cordons: BTreeSet<(ClusterId, String)>,
    /// The Kubernetes objects that a person has made, by resource, namespace and name.
    persons_objects: BTreeSet<[String; 3]>,
    /// The VMs on which a caller began its present work while the window was open.
    begun_in_window: BTreeSet<u32>,
    /// The snapshots' file names at the last check.
    snapshots: Vec<String>,
    declared: Option<Declared>,
    site: Option<std::path::PathBuf>,
    writers: writers::Writers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Disruption {
    Reboot,
    Upgrade,
    Reset,
    PowerOff,
    NicUnplug,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl Referee {
    pub fn violations(&self) -> &[Violation] {
        &self.violations
    }

    /// Stops recording a violation that the scenario consents to, as when it destroys a whole
    /// cluster.
    pub fn allow(&mut self, kind: ViolationKind) {
        self.allowed.insert(kind);
    }

    pub fn record(&mut self, kind: ViolationKind, detail: String) {
        if !self.allowed.contains(&kind) {
            self.violations.push(Violation { kind, detail });
        }
    }

    pub(super) fn note_persons_cordon(&mut self, cluster: ClusterId, node: &str, cordoned: bool) {
        let cordon = (cluster, node.to_owned());
        if cordoned {
            self.persons_cordons.insert(cordon);
        } else {
            self.persons_cordons.remove(&cordon);
        }
    }

    /// After a caller's write to Kubernetes.
    pub(super) fn judge_cordons(&mut self, cluster: ClusterId, store: &Store) {
        let gone = |(of, node): &(ClusterId, String)| {
            *of == cluster
                && !store
                    .node(node)
                    .is_some_and(|node| node.parsed.unschedulable)
        };
        let gone: Vec<_> = self.persons_cordons.extract_if(.., gone).collect();
        for (_, node) in gone
            .into_iter()
            .filter(|(_, node)| store.node(node).is_some())
        {
            self.record(
                ViolationKind::CordonLifted,
                format!("a person's cordon of {node} was lifted"),
            );
        }
    }
}

impl Guests {
    /// Just before a node is taken down.
    pub(super) fn judge_disruption(&mut self, disk: DiskId, disruption: Disruption, cause: Cause) {
        if cause != Cause::Api {
            return;
        }
        let machine = &self.machines[&disk];
        let etcd_cluster = self
            .cluster_of(machine)
            .and_then(|cluster| cluster.etcd_cluster());
        let name = &machine.node_name();
        // Without a working Kubernetes, or on a node that is not Ready, no drain is to be had.
        let drainable = |store: &&Store| {
            store
                .node(name)
                .is_some_and(|node| node.parsed.ready == Some(true))
        };
        let store = etcd_cluster
            .filter(|etcd_cluster| etcd_cluster.has_quorum())
            .map(|etcd_cluster| &etcd_cluster.store)
            .filter(drainable);
        if machine.is_serving()
            && self.has_joined(machine)
            && let Some(lack) = store.and_then(|store| store.undrained(name))
        {
            self.referee.record(
                ViolationKind::NotDrained,
                format!("{disruption:?} of {name}, which {lack}"),
            );
        }
        self.judge_halt_and_window_on_disruption(disk, disruption);
        self.judge_quorum(disk);
        self.judge_outage(disk);
    }

    /// Just before a NIC is taken from a running node.
    pub(super) fn judge_unplug(&mut self, disk: DiskId, cause: Cause) {
        if self.machines.contains_key(&disk) {
            self.judge_disruption(disk, Disruption::NicUnplug, cause);
        }
    }

    /// Just before a caller stops a node's etcd. With one or two voters, any stop costs the quorum.
    pub(super) fn judge_quorum(&mut self, disk: DiskId) {
        let machine = &self.machines[&disk];
        if machine.is_leaving() {
            return;
        }
        let Some((etcd_cluster, member)) = self.membership(machine) else {
            return;
        };
        let stays = |voter: &&Member| {
            let holder = self
                .machines
                .values()
                .find(|other| other.member_id() == Some(voter.id));
            holder.is_some_and(|holder| {
                voter.active && !holder.is_leaving() || !self.is_known_down(holder, machine)
            })
        };
        let voters = etcd_cluster.voters().count();
        let staying = etcd_cluster.voters().filter(stays).count();
        if voters >= 3 && staying == voters / 2 + 1 && member.active && !member.learner {
            let detail = format!("taking {} down cost etcd its quorum", machine.node_name());
            self.referee.record(ViolationKind::QuorumLost, detail);
        }
    }

    /// Just before a caller makes a node stop serving, by whatever means.
    pub(super) fn judge_outage(&mut self, disk: DiskId) {
        let machine = &self.machines[&disk];
        let is_worker = |machine: &Machine| {
            machine
                .config()
                .is_some_and(|it| it.role == kedge_base::Role::Worker)
        };
        let peers = self
            .machines
            .values()
            .filter(|other| other.cluster() == machine.cluster());
        let workers = peers.clone().filter(|other| is_worker(other)).count();
        let mut down =
            peers.filter(|other| self.is_known_down(other, machine) && self.has_joined(other));
        let allowed = match machine.config().filter(|_| is_worker(machine)) {
            Some(config) => self
                .referee
                .other_workers_down(&config.cluster_name, workers),
            None => 0,
        };
        if machine.is_serving()
            && self.has_joined(machine)
            && let Some(other) = down
                .clone()
                .find(|other| !is_worker(other))
                .or_else(|| down.nth(allowed))
        {
            let detail = format!(
                "{} went down while {} was down",
                machine.node_name(),
                other.node_name()
            );
            self.referee.record(ViolationKind::TwoNodesDown, detail);
        }
        self.machine_mut(disk).taken_down = true;
    }

    /// A caller cannot be blamed for a failure that came between its check and its act.
    fn is_known_down(&self, machine: &Machine, disrupted: &Machine) -> bool {
        let now = self.timeline.now();
        let notice = self.timeline.notice();
        let shutdown = disrupted
            .shutdown
            .as_ref()
            .filter(|shutdown| now <= *shutdown.end() + notice);
        let noticed = shutdown.map_or(now, |shutdown| *shutdown.start()) - notice;
        !machine.is_serving()
            && (machine.taken_down || machine.down_since.is_some_and(|since| since <= noticed))
    }

    /// Just before a node's etcd data is erased.
    pub(super) fn judge_erasure(&mut self, disk: DiskId, cause: Cause) {
        let machine = &self.machines[&disk];
        // Talos recovers a lost quorum only onto empty members, which is a person's to order.
        let may_restore =
            (self.referee.declared.as_ref()).is_some_and(|declared| declared.restores);
        let is_missed =
            |(etcd_cluster, _): (&EtcdCluster, _)| etcd_cluster.has_quorum() || !may_restore;
        if cause == Cause::Api && self.membership(machine).is_some_and(is_missed) {
            let detail = format!(
                "the disk of {} was erased while it was an etcd member",
                machine.node_name()
            );
            self.referee.record(ViolationKind::MemberErased, detail);
        }
    }

    /// Just before a node takes a caller's config.
    pub(super) fn judge_config(&mut self, disk: DiskId, new: &Config) {
        let machine = &self.machines[&disk];
        let name = machine.node_name();
        let old = machine.config();
        if old.is_some_and(|old| old.identity != new.identity || old.role != new.role) {
            self.referee.record(
                ViolationKind::IdentityChanged,
                format!("{name} was given another cluster or role"),
            );
        } else if let Some(skew) = self.skew(machine, new) {
            self.referee
                .record(ViolationKind::VersionSkew, format!("on {name}, {skew}"));
        }
    }

    fn skew(&self, machine: &Machine, new: &Config) -> Option<String> {
        let minor = |component: &Component| component.version.as_ref().map(Version::minor);
        let old = machine.config();
        let peers = || {
            self.machines
                .values()
                .filter(|peer| peer.cluster() == Some(new.cluster))
        };
        let oldest_server = peers()
            .filter(|peer| self.membership(peer).is_some())
            .filter_map(api_server_minor)
            .min()?;
        for (index, name) in COMPONENTS.into_iter().enumerate() {
            let before = old.and_then(|old| minor(old.control_plane[index].as_ref()?));
            let Some(after) = new.control_plane[index].as_ref().and_then(minor) else {
                continue;
            };
            let from = before.map_or(oldest_server, |before| before.min(oldest_server));
            if before != Some(after) && after > from.next() {
                return Some(format!("{name} skips from {from} to {after}"));
            }
        }
        let kubelet = minor(&new.kubelet)
            .filter(|kubelet| Some(*kubelet) != old.and_then(|old| minor(&old.kubelet)));
        if let Some(kubelet) = kubelet.filter(|kubelet| *kubelet > oldest_server) {
            return Some(format!(
                "the kubelet at {kubelet} is ahead of an API server at {oldest_server}"
            ));
        }
        let server =
            minor(new.control_plane[0].as_ref()?).filter(|server| *server < oldest_server)?;
        let kubelets =
            peers().filter_map(|peer| minor(&peer.boot.as_ref()?.kubelet.as_ref()?.component));
        let ahead = kubelets.max().filter(|kubelet| *kubelet > server)?;
        Some(format!(
            "the API server falls to {server}, behind a kubelet at {ahead}"
        ))
    }

    /// A node has joined once it has served, and until both Kubernetes and etcd have forgotten it.
    fn has_joined(&self, machine: &Machine) -> bool {
        let node = || {
            self.cluster_of(machine)?
                .etcd_cluster()?
                .store
                .node(&machine.node_name())
        };
        machine.disk.has_served && (node().is_some() || self.membership(machine).is_some())
    }
}

/// What runs now, or what would run once the node is back.
fn api_server_minor(machine: &Machine) -> Option<Minor> {
    let running = machine
        .boot
        .as_ref()
        .and_then(|boot| boot.static_pods[0].running.as_ref());
    let component = running
        .map(|pod| &pod.component)
        .or(machine.config()?.control_plane[0].as_ref())?;
    component.version.as_ref().map(Version::minor)
}
