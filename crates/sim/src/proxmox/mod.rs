//! A Proxmox VE cluster: a plain state machine with a queue of timed events.
//!
//! Every duration is given in seconds of real life, and scaled by the pace.

mod access;
mod acl;
mod api;
mod ceph;
mod certificates;
mod cluster;
mod downloads;
mod faults;
mod ha;
mod job;
mod log;
mod mappings;
mod outages;
mod pools;
mod property;
mod sdn;
mod statistics;
mod storage;
mod tasks;
mod vm;
mod volumes;
mod worker;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;

pub use api::{Again, Foreign, Request};
pub use certificates::Certificates;
pub use downloads::CLOUD_PATH;
pub use ha::DisarmMode;
pub use job::TaskKind;
pub use sdn::SdnState;
pub use storage::{SHARED_STORAGE, VolumeState};
pub use vm::{TEMPLATE, VmState};

use super::guests::Calls;
use super::guests::timeline::mix;
use super::hardware::{Cause, DiskId, Image, ToGuest};
use super::{EMPTY_SCHEMATIC, Pace, Pve, Settings};
use kedge_base::Time;

/// The bridge that guests are reachable on.
pub const BRIDGE: &str = "k8s5001";
/// The PCI mapping that every host has.
const MAPPING: &str = "gpu";
/// The statistics daemon and the HA manager both work in rounds of this length.
const ROUND: u32 = 10;

/// The keys and values of a config file, or of one section in it.
pub type Section = BTreeMap<String, String>;

/// An event captures only plain values, so that a copy of the cluster can share it.
type Event = Arc<dyn Fn(&mut Proxmox) + Send + Sync>;

#[derive(Clone)]
pub struct Proxmox {
    version: Pve,
    pace: Pace,
    seed: u64,
    now: Time,
    events: BTreeMap<(Time, u64), Event>,
    scheduled: u64,
    round_is_due: bool,
    /// How many values each vmid has drawn.
    draws: BTreeMap<u32, u64>,
    hosts: BTreeMap<String, Host>,
    host_memory: u64,
    is_bare: bool,
    vms: BTreeMap<u32, vm::Vm>,
    storages: Vec<Arc<storage::Storage>>,
    /// By host and volume id.
    files: BTreeMap<(String, String), downloads::File>,
    /// The last octet of each MAC's address, and how many have ever been given.
    leases: BTreeMap<String, u8>,
    leased: usize,
    volumes: BTreeMap<String, storage::Volume>,
    /// When each storage's lock is next free.
    storage_locks: BTreeMap<String, Time>,
    statistics: BTreeMap<u32, statistics::Sample>,
    /// By host and volume id.
    backups: BTreeMap<(String, String), Arc<vm::Archive>>,
    /// The file that came with the request that is being served.
    uploaded: Option<bytes::Bytes>,
    usb_mappings: BTreeMap<String, Section>,
    pool_details: BTreeMap<String, pools::Details>,
    acl: Arc<acl::Acl>,
    tasks: Vec<Arc<worker::Task>>,
    /// The task whose step is running, and so has what is logged.
    current_task: Option<worker::TaskId>,
    edits: VecDeque<Arc<log::Entry>>,
    faults: faults::Faults,
    notices: Vec<Notice>,
    pub ha: ha::Ha,
    pub sdn: sdn::Sdn,
    pub pools: BTreeMap<String, BTreeSet<u32>>,
    pub ceph_pools: BTreeMap<String, (u8, u8)>,
    pub web: downloads::Web,
    pub calls: Calls,
    /// Those to USB mappings, which `calls` leaves out.
    pub lease_calls: Calls,
    pub requests: BTreeSet<Arc<Request>>,
    pub foreign: BTreeSet<Foreign>,
    made_by_root: BTreeSet<Foreign>,
}

#[derive(Clone)]
struct Host {
    address: Ipv4Addr,
    booted: Time,
    down_since: Option<Time>,
    /// Rises whenever connections to the host break.
    epoch: u64,
}

/// What the rest of the world must hear of.
#[derive(Clone)]
pub enum Notice {
    Guest(ToGuest),
    /// A running guest is paused or has lost its link, or that is over.
    Silence {
        node: String,
        is_silent: bool,
    },
    /// A NIC is taken from a running guest, if only for a moment.
    NicUnplugged {
        disk: DiskId,
        cause: Cause,
    },
    /// What one disk holds is written over another, which may be a backup's or a snapshot's.
    DiskCopied {
        from: DiskId,
        to: DiskId,
    },
    ForeignWrite(String),
    /// A write aims at something that root has made.
    WriteToPersonsObject(String),
    Destroying {
        vmid: u32,
        generation: String,
    },
    Described {
        vmid: u32,
        notes: String,
    },
}

impl Proxmox {
    pub fn new(settings: &Settings, now: Time) -> Self {
        let host = |address| Host {
            address,
            booted: now,
            down_since: None,
            epoch: 0,
        };
        let mut proxmox = Self {
            version: settings.pve,
            pace: settings.pace,
            seed: settings.seed,
            now,
            events: BTreeMap::new(),
            scheduled: 0,
            round_is_due: false,
            draws: BTreeMap::new(),
            hosts: settings
                .host_addresses()
                .map(|(name, api)| (name, host(*api.ip())))
                .collect(),
            host_memory: settings.host_memory_gib << 30,
            is_bare: settings.bare,
            vms: BTreeMap::new(),
            storages: storage::Storage::first().map(Arc::new).into(),
            files: BTreeMap::new(),
            leases: BTreeMap::new(),
            leased: 0,
            volumes: BTreeMap::new(),
            storage_locks: BTreeMap::new(),
            statistics: BTreeMap::new(),
            backups: BTreeMap::new(),
            uploaded: None,
            usb_mappings: BTreeMap::new(),
            pool_details: BTreeMap::new(),
            acl: Arc::new(acl::Acl::new(settings.pve)),
            tasks: Vec::new(),
            current_task: None,
            edits: VecDeque::new(),
            faults: faults::Faults::default(),
            notices: Vec::new(),
            ha: ha::Ha::default(),
            sdn: sdn::Sdn::default(),
            pools: BTreeMap::new(),
            ceph_pools: [(SHARED_STORAGE.to_owned(), (3, 2))].into(),
            web: downloads::Web {
                factory: None,
                schematics: [(EMPTY_SCHEMATIC.to_owned(), false)].into(),
            },
            calls: Calls::default(),
            lease_calls: Calls::default(),
            requests: BTreeSet::new(),
            foreign: BTreeSet::new(),
            made_by_root: BTreeSet::new(),
        };
        if !settings.bare {
            let image = Image::plain(settings.talos.clone());
            proxmox
                .add_template(TEMPLATE, image)
                .expect("an empty cluster has room for a template");
        }
        proxmox
    }

    pub fn next_due(&self) -> Option<Time> {
        self.events.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn advance(&mut self, now: Time) {
        while let Some(entry) = self
            .events
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
        {
            let ((due, _), event) = entry.remove_entry();
            self.now = due;
            event(self);
        }
        self.now = now;
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    fn at(&mut self, due: Time, event: impl Fn(&mut Self) + Send + Sync + 'static) {
        self.scheduled += 1;
        self.events.insert((due, self.scheduled), Arc::new(event));
    }

    fn after(&mut self, seconds: u32, event: impl Fn(&mut Self) + Send + Sync + 'static) {
        self.at(self.now + self.pace.scale(seconds), event);
    }

    /// Call after any change. Rounds run at a fixed interval, but are skipped while they would find
    /// nothing new.
    fn schedule_rounds(&mut self) {
        if std::mem::replace(&mut self.round_is_due, true) {
            return;
        }
        let round = self.pace.scale(ROUND).num_milliseconds();
        let next = (self.now.timestamp_millis().div_euclid(round) + 1) * round;
        self.at(
            Time::from_timestamp_millis(next).unwrap_or(self.now),
            |proxmox| {
                proxmox.round_is_due = false;
                proxmox.run_ha_round();
                proxmox.send_statistics();
            },
        );
    }

    fn is_up(&self, host: &str) -> bool {
        self.hosts
            .get(host)
            .is_some_and(|host| host.down_since.is_none())
    }

    fn hosts_up(&self) -> impl Iterator<Item = &String> {
        self.hosts.keys().filter(|host| self.is_up(host))
    }

    /// Whether a host has been down for at least so long.
    fn is_down_for(&self, host: &str, seconds: u32) -> bool {
        self.hosts[host]
            .down_since
            .is_some_and(|since| self.now - since >= self.pace.scale(seconds))
    }

    fn is_quorate(&self) -> bool {
        !self.faults.partitioned && self.hosts_up().count() * 2 > self.hosts.len()
    }

    /// Random numbers, kept apart by vmid so that the order in which VMs are built does not show in
    /// them.
    fn draw(&mut self, vmid: u32) -> u64 {
        let count = self.draws.entry(vmid).or_default();
        *count += 1;
        mix(mix(self.seed) ^ (u64::from(vmid) << 32 | *count))
    }
}

fn uuid(high: u64, low: u64) -> String {
    let digits = format!("{high:016x}{low:016x}");
    format!(
        "{}-{}-4{}-9{}-{}",
        &digits[..8],
        &digits[8..12],
        &digits[13..16],
        &digits[17..20],
        &digits[20..]
    )
}
