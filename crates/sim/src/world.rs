//! Proxmox, its guests and the Image Factory as one plain state machine, which a test can copy at
//! any instant.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddrV4;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::endpoint::{Body, Dropped, Peer, Refusal};
use super::guests::{Calls, GuestFault, Guests, Summary};
use super::hardware::{DiskId, FromGuest, Hardware, Image, ToGuest};
use super::proxmox::{Notice, Proxmox, SdnState, Section, VmState, VolumeState};
use super::referee::{Violation, ViolationKind};
use super::s3::S3;
use super::talos::machine::Machine;
use super::{Fault, Settings, charts, factory};
use kedge_base::Time;
use kedge_base::problem::Problem;

#[derive(Clone)]
pub struct World {
    pub proxmox: Proxmox,
    pub guests: Guests,
    pub now: Time,
    /// Where the Image Factory answers, unless it is down.
    pub factory: Option<SocketAddrV4>,
    pub s3: S3,
    /// What backups and snapshots hold, and restored disks that have yet to boot.
    pub(super) copies: BTreeMap<DiskId, Machine>,
    settings: Settings,
}

/// An open connection.
#[derive(Debug, Clone)]
pub enum Link {
    Proxmox { host: String, epoch: u64 },
    Factory,
    Guest(Peer),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    pub proxmox: Calls,
    /// The calls to USB mappings, which `proxmox` leaves out.
    pub lease: Calls,
    pub talos: Calls,
    pub kubernetes: Calls,
    /// By node name. A first boot does not count.
    pub reboots: BTreeMap<String, u64>,
    pub violations: Vec<Violation>,
}

/// The true state, with no lag and no filter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Inspection {
    pub vms: BTreeMap<u32, VmState>,
    /// By vmid. `state` is always there.
    pub ha_resources: BTreeMap<u32, Section>,
    pub ha_rules: BTreeMap<String, Section>,
    pub ha_groups: BTreeMap<String, Section>,
    /// By volume id.
    pub volumes: BTreeMap<String, VolumeState>,
    /// ISOs and images, by host and volume id.
    pub files: BTreeMap<(String, String), bytes::Bytes>,
    pub pools: BTreeMap<String, BTreeSet<u32>>,
    /// Each one's size and least size.
    pub ceph_pools: BTreeMap<String, (u8, u8)>,
    pub sdn: SdnState,
    pub guests: Summary,
}

impl Stats {
    pub fn writes(&self) -> u64 {
        self.proxmox.writes + self.talos.writes + self.kubernetes.writes
    }
}

impl World {
    pub fn new(settings: &Settings, now: Time) -> Self {
        let mut guests =
            Guests::new(settings.seed, settings.pace.slowdown()).with_kube(settings.kube);
        guests.timeline.lengths = settings.lengths;
        for number in 1..=settings.metal {
            guests.handle(ToGuest::PowerOn(metal(settings, number)), now);
        }
        let mut world = Self {
            proxmox: Proxmox::new(settings, now),
            guests,
            now,
            factory: None,
            s3: S3::default(),
            copies: BTreeMap::new(),
            settings: settings.clone(),
        };
        world.open_factory(true);
        world
    }

    fn open_factory(&mut self, is_open: bool) {
        self.factory = is_open.then(|| self.settings.factory_address());
        self.proxmox.web.factory = self.factory.map(|address| format!("http://{address}"));
    }

    pub fn next_due(&self) -> Option<Time> {
        self.proxmox
            .next_due()
            .into_iter()
            .chain(self.guests.next_due())
            .min()
    }

    /// Runs both halves up to `now` in step, since each causes events in the other.
    pub fn advance(&mut self, now: Time) {
        let now = now.max(self.now);
        loop {
            self.deliver_notices();
            let due = self.next_due().filter(|due| *due <= now);
            self.now = due.unwrap_or(now).max(self.now);
            self.proxmox.advance(self.now);
            for message in self.guests.advance(self.now) {
                match message {
                    FromGuest::PoweredOff { vmid } => self.proxmox.guest_powered_off(vmid),
                    FromGuest::Installed { disk, image } => {
                        self.proxmox.guest_installed(disk, &image)
                    }
                }
            }
            if due.is_none() {
                return;
            }
        }
    }

    pub fn deliver_notices(&mut self) {
        for notice in self.proxmox.take_notices() {
            match notice {
                Notice::Guest(message) => {
                    if let ToGuest::PowerOn(hardware) = &message {
                        self.attach_copy(hardware.disk);
                    }
                    self.guests.handle(message, self.now)
                }
                Notice::Silence {
                    node,
                    is_silent: true,
                } => self
                    .guests
                    .inject(GuestFault::NodeUnreachable { node }, self.now),
                Notice::Silence {
                    node,
                    is_silent: false,
                } => self
                    .guests
                    .inject(GuestFault::NodeReachable { node }, self.now),
                Notice::NicUnplugged { disk, cause } => self.guests.judge_unplug(disk, cause),
                Notice::DiskCopied { from, to } => self.copy_disk(from, to),
                Notice::ForeignWrite(detail) => self
                    .guests
                    .referee_mut()
                    .record(ViolationKind::ForeignWrite, detail),
                Notice::WriteToPersonsObject(detail) => {
                    self.guests.referee_mut().judge_foreign_write(detail)
                }
                Notice::Destroying { vmid, generation } => self
                    .guests
                    .referee_mut()
                    .judge_loss(&generation, &format!("VM {vmid}")),
                Notice::Described { vmid, notes } => {
                    self.guests
                        .referee_mut()
                        .note_work(vmid, notes.contains("\"claim\""), self.now)
                }
            }
        }
    }

    pub fn dial(
        &mut self,
        address: SocketAddrV4,
        client_certificate: Option<&str>,
    ) -> Result<Link, Refusal> {
        if address == self.settings.factory_address() {
            return self.factory.map(|_| Link::Factory).ok_or(Refusal::Closed);
        }
        match self
            .settings
            .host_addresses()
            .find(|(_, api)| *api == address)
        {
            Some((host, _)) => self
                .proxmox
                .api_epoch(&host)
                .map(|epoch| Link::Proxmox { host, epoch }),
            None => self
                .guests
                .dial(address, client_certificate, self.now)
                .map(Link::Guest),
        }
    }

    pub fn is_open(&self, link: &Link) -> bool {
        match link {
            Link::Proxmox { host, epoch } => self.proxmox.api_epoch(host) == Ok(*epoch),
            Link::Factory => self.factory.is_some(),
            Link::Guest(peer) => self.guests.is_open(peer),
        }
    }

    pub fn serve(
        &mut self,
        link: &Link,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Body>, Dropped> {
        let writes = self.writes();
        let method = request.method().clone();
        let uri = request.uri().clone();
        let response = self.answer(link, request);
        if self.writes() > writes {
            self.guests
                .referee_mut()
                .judge_write(self.now, || format!("{method} {uri}"));
        }
        response
    }

    fn writes(&self) -> u64 {
        self.proxmox.calls.writes
            + self.guests.stats.talos.writes
            + self.guests.stats.kubernetes.writes
    }

    fn answer(
        &mut self,
        link: &Link,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Body>, Dropped> {
        match link {
            Link::Guest(peer) => self.guests.serve(peer, request, self.now),
            _ if !self.is_open(link) => Err(Dropped),
            Link::Proxmox { host, .. } => Ok(self.proxmox.serve(host, &request)),
            Link::Factory if let Some(response) = self.s3.serve(&request) => Ok(response),
            Link::Factory => Ok(match request.uri().path().strip_prefix(charts::PATH) {
                Some(file) => charts::serve(file),
                None => factory::serve(&request, |id, has_agent| {
                    self.guests.register_schematic(id, has_agent);
                    self.proxmox.web.schematics.insert(id.to_owned(), has_agent);
                }),
            }),
        }
    }

    pub fn inject(&mut self, fault: Fault) -> Result<(), Problem> {
        self.proxmox.inject(&fault)?;
        match fault {
            Fault::Guest(fault) => self.guests.inject(fault, self.now),
            Fault::FactoryUnreachable => self.open_factory(false),
            Fault::S3Down => self.s3.is_down = true,
            Fault::S3ForbidsDeleting => self.s3.forbids_deleting = true,
            Fault::Clear => {
                self.s3.is_down = false;
                self.s3.forbids_deleting = false;
                self.open_factory(true);
                self.guests.inject(GuestFault::ClearGuests, self.now);
            }
            _ => {}
        }
        Ok(())
    }

    /// Differs after any call that may have changed who listens, or when the next event is due.
    pub fn revision(&self) -> (u64, Option<Time>) {
        (self.guests.timeline.passes(), self.next_due())
    }

    pub fn stats(&self) -> Stats {
        let guests = self.guests.stats();
        Stats {
            proxmox: self.proxmox.calls,
            lease: self.proxmox.lease_calls,
            talos: guests.talos,
            kubernetes: guests.kubernetes,
            reboots: guests.reboots,
            violations: guests.violations,
        }
    }

    pub fn inspect(&self) -> Inspection {
        let ha = &self.proxmox.ha;
        Inspection {
            vms: self.proxmox.vm_states(),
            ha_resources: ha.resources.clone(),
            ha_rules: ha.rules.clone().into_iter().collect(),
            ha_groups: ha.groups.clone(),
            volumes: self.proxmox.volume_states(),
            files: self.proxmox.file_contents(),
            pools: self.proxmox.pools.clone(),
            ceph_pools: self.proxmox.ceph_pools.clone(),
            sdn: self.proxmox.sdn.state(),
            guests: self.guests.summary(),
        }
    }
}

/// Booted from an ISO, under an id that no VM can have.
fn metal(settings: &Settings, number: u8) -> Hardware {
    let (address, uuid) = settings.metal_machine(number);
    Hardware {
        vmid: number.into(),
        uuid,
        mac: Some(format!("02:00:00:00:00:{number:02x}")),
        disk: DiskId(number.into()),
        image: Image::plain(settings.talos.clone()),
        is_installed: false,
        hostname: format!("metal{number}"),
        address: Some(address),
        other_addresses: Vec::new(),
        is_uefi: false,
        has_agent_port: false,
        cores: 8,
        memory_mib: 16_384,
    }
}
