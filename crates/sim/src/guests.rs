//! The simulated guests: Talos nodes, their etcd and Kubernetes, and the referee that watches them.
//!
//! A plain state machine. Whoever owns it brings the time, the sockets and the timers.

mod fault;
mod network;
mod person;
mod summary;
pub(super) mod timeline;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(super) use fault::Faults;
pub use fault::{GuestFault, Service};
pub use summary::{ClusterSummary, ConfigText, MemberSummary, Mode, NodeSummary, Summary};
use timeline::Timeline;

use super::hardware::{Cause, DiskId, FromGuest, Hardware, ToGuest};
use super::kubernetes::real::Kube;
use super::referee::{Disruption, Referee, Violation};
use super::talos::cluster::{Cluster, ClusterId};
use super::talos::config::Parser;
use super::talos::images::Registry;
use super::talos::machine::Machine;
use kedge_base::Time;

#[derive(Clone)]
pub struct Guests {
    pub(super) machines: BTreeMap<DiskId, Machine>,
    pub(super) clusters: BTreeMap<ClusterId, Cluster>,
    pub(super) timeline: Timeline,
    pub(super) registry: Registry,
    pub(super) parser: Parser,
    pub(super) faults: Faults,
    pub(super) referee: Referee,
    pub(super) stats: Stats,
    pub(super) outbox: Vec<FromGuest>,
    pub(super) kube: Kube,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calls {
    pub reads: u64,
    pub writes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    pub talos: Calls,
    pub kubernetes: Calls,
    /// By the VM's host name. A disk's first boot does not count.
    pub reboots: BTreeMap<String, u64>,
    pub violations: Vec<Violation>,
}

impl Calls {
    pub(super) fn count(&mut self, write: bool) {
        *if write {
            &mut self.writes
        } else {
            &mut self.reads
        } += 1;
    }
}

impl Guests {
    /// At a `slowdown` of 1 a boot takes a fraction of a second; at 50, about as long as in life.
    pub fn new(seed: u64, slowdown: u32) -> Self {
        Self {
            machines: BTreeMap::new(),
            clusters: BTreeMap::new(),
            timeline: Timeline::new(seed, slowdown),
            registry: Registry::default(),
            parser: Parser::default(),
            faults: Faults::default(),
            referee: Referee::default(),
            stats: Stats::default(),
            outbox: Vec::new(),
            kube: Kube::Embedded,
        }
    }

    /// The real Kubernetes answers only while `sim::serve` runs.
    pub fn with_kube(self, kube: Kube) -> Self {
        Self { kube, ..self }
    }

    pub fn handle(&mut self, message: ToGuest, now: Time) {
        self.catch_up(now);
        match message {
            ToGuest::PowerOn(hardware) => self.power_on(hardware),
            ToGuest::PowerOff { vmid, cause } => self.power_off(vmid, cause),
            ToGuest::ShutdownAsked { vmid, ends } => {
                let asked = self
                    .machines
                    .values_mut()
                    .filter(|machine| machine.hardware.vmid == vmid);
                for machine in asked {
                    machine.shutdown = Some(now..=ends);
                }
            }
            ToGuest::DiskErased { disk, cause } => self.erase(disk, cause),
        }
        self.settle();
    }

    /// When `advance` next has something to do. Any other call may bring that forward.
    pub fn next_due(&self) -> Option<Time> {
        if self.outbox.is_empty() {
            self.timeline.next_due()
        } else {
            Some(self.timeline.now())
        }
    }

    pub fn advance(&mut self, now: Time) -> Vec<FromGuest> {
        self.catch_up(now);
        std::mem::take(&mut self.outbox)
    }

    /// Lets nodes pull the Image Factory's installers for this schematic.
    pub fn register_schematic(&mut self, id: &str, has_agent: bool) {
        self.registry.register(id, has_agent);
    }

    pub fn stats(&self) -> Stats {
        Stats {
            violations: self.referee.violations().to_vec(),
            ..self.stats.clone()
        }
    }

    pub fn referee_mut(&mut self) -> &mut Referee {
        &mut self.referee
    }

    fn catch_up(&mut self, now: Time) {
        while let Some(due) = self.timeline.next_due().filter(|due| *due <= now) {
            self.timeline.move_to(due);
            self.settle();
        }
        self.timeline.move_to(now);
    }

    /// Starts whatever the present state calls for, and finishes whatever is due.
    pub(super) fn settle(&mut self) {
        loop {
            self.run_machines();
            self.run_clusters();
            if !self.timeline.finish_pass() {
                return;
            }
        }
    }

    fn power_on(&mut self, hardware: Hardware) {
        let disk = hardware.disk;
        let machine = self
            .machines
            .entry(disk)
            .or_insert_with(|| Machine::new(hardware.clone()));
        if machine.boot.is_none() {
            machine.hardware = hardware;
            self.start_boot(disk);
        }
    }

    fn power_off(&mut self, vmid: u32, cause: Cause) {
        let running = self
            .machines
            .values()
            .find(|machine| machine.boot.is_some() && machine.hardware.vmid == vmid);
        let Some(disk) = running.map(|machine| machine.hardware.disk) else {
            return;
        };
        self.judge_disruption(disk, Disruption::PowerOff, cause);
        let machine = self.machine_mut(disk);
        machine.boot = None;
        machine.shutdown = None;
    }

    fn erase(&mut self, disk: DiskId, cause: Cause) {
        if self.machines.contains_key(&disk) {
            self.judge_erasure(disk, cause);
            self.machines.remove(&disk);
        }
    }

    pub(super) fn machine_mut(&mut self, disk: DiskId) -> &mut Machine {
        self.machines
            .get_mut(&disk)
            .expect("a disk's id is used only while the disk exists")
    }
}
