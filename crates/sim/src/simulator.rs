//! The shared handle on a world, and connections to it.

use std::net::{SocketAddr, SocketAddrV4};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use sha2::{Digest, Sha512};
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedReceiver;

use super::endpoint::{Body, Dropped, Refusal};
use super::guests::Guests;
use super::hardware::Image;
use super::kubernetes::real::Forward;
use super::proxmox::{Again, CLOUD_PATH, Certificates, Foreign, Request};
use super::s3::S3;
use super::talos::api::RealSnapshot;
use super::traffic::{Arrival, Traffic};
use super::world::{Inspection, Link, Stats, World};
use super::{Backup, Fault, Settings};
use kedge_base::Time;
use kedge_base::Version;
use kedge_base::problem::Problem;
use kedge_sys::clock::Clock;

/// Every call first catches up with the clock, so use in memory needs no background task.
#[derive(Clone)]
pub struct Simulator(Arc<Shared>);

struct Shared {
    settings: Settings,
    clock: Clock,
    world: Mutex<World>,
    /// Made on first use, and shared with forks.
    certificates: Arc<OnceLock<Certificates>>,
    world_changed: Notify,
    traffic: Mutex<Traffic>,
}

/// A connection to any simulated address.
#[derive(Clone)]
pub struct Session {
    simulator: Simulator,
    link: Link,
    server: SocketAddrV4,
    connection: u64,
}

impl Simulator {
    pub fn new(settings: Settings, clock: Clock) -> Self {
        let world = Mutex::new(World::new(&settings, clock.now()));
        Self(Arc::new(Shared {
            settings,
            clock,
            world,
            certificates: Arc::default(),
            world_changed: Notify::new(),
            traffic: Mutex::default(),
        }))
    }

    /// An independent copy. It stands still for as long as `clock` is behind the original's.
    pub fn fork(&self, clock: Clock) -> Self {
        Self(Arc::new(Shared {
            settings: self.0.settings.clone(),
            clock,
            world: Mutex::new(self.read_world(World::clone)),
            certificates: self.0.certificates.clone(),
            world_changed: Notify::new(),
            traffic: Mutex::default(),
        }))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn proxmox_urls(&self) -> Vec<String> {
        self.settings()
            .host_addresses()
            .map(|(_, address)| format!("https://{address}"))
            .collect()
    }

    /// As `user@realm!name=value`.
    pub fn token(&self) -> String {
        self.read_world(|world| world.proxmox.token())
    }

    /// As PEM.
    pub fn proxmox_ca(&self) -> String {
        self.certificates().authority.to_string()
    }

    /// The SHA-256 of each host's certificate, as Proxmox shows it.
    pub fn proxmox_fingerprints(&self) -> Vec<String> {
        self.certificates()
            .hosts
            .iter()
            .map(|host| host.fingerprint.clone())
            .collect()
    }

    pub fn factory_url(&self) -> String {
        format!("http://{}", self.settings().factory_address())
    }

    pub fn charts_url(&self) -> String {
        self.factory_url() + super::charts::PATH
    }

    /// For a person's own look at the bucket, or edit of it.
    pub fn with_s3<R>(&self, act: impl FnOnce(&mut S3) -> R) -> R {
        self.write_world(|world| act(&mut world.s3))
    }

    /// The URL and SHA-512 of a cloud image that the hosts can download.
    pub fn cloud_image(&self, file: &str) -> (String, String) {
        (
            format!("{}{CLOUD_PATH}{file}", self.factory_url()),
            hex::encode(Sha512::digest(file)),
        )
    }

    /// The token's privileges before any fault.
    pub fn privileges(&self) -> Vec<&'static str> {
        self.read_world(|world| world.proxmox.privileges().collect())
    }

    /// Fails if the fault names something that does not exist, or could not happen to it now.
    pub fn inject(&self, fault: impl Into<Fault>) -> Result<(), Problem> {
        self.write_world(|world| world.inject(fault.into()))
    }

    /// Adds a template like 9100, with another Talos version.
    pub fn add_template(&self, vmid: u32, version: Version) -> Result<(), String> {
        self.write_world(|world| world.proxmox.add_template(vmid, Image::plain(version)))
    }

    /// From now on the referee reports each write that the token aims at this object.
    pub fn declare_foreign(&self, object: Foreign) {
        self.write_world(|world| world.proxmox.foreign.insert(object));
    }

    pub fn stats(&self) -> Stats {
        self.read_world(World::stats)
    }

    /// Each distinct request that the token has sent.
    pub fn proxmox_requests(&self) -> Vec<Request> {
        self.read_world(|world| {
            world
                .proxmox
                .requests
                .iter()
                .map(|request| Request::clone(request))
                .collect()
        })
    }

    pub fn inspect(&self) -> Inspection {
        self.read_world(World::inspect)
    }

    /// A person at the keyboard, uncounted and unblamed. `path` is below `/api2/json`. A task takes
    /// its usual time.
    pub fn as_root(
        &self,
        method: &str,
        path: &str,
        params: &[(&str, &str)],
    ) -> Result<Value, String> {
        self.write_world(|world| world.proxmox.serve_root(method, path, params))
    }

    /// Root edits a VM's file under /etc/pve, which no log records.
    pub fn edit_config_file(&self, vmid: u32, key: &str, value: &str) {
        self.write_world(|world| world.proxmox.edit_config_file(vmid, key, value));
    }

    /// None unless the VM is a node that has been started.
    pub fn back_up(&self, vmid: u32) -> Option<Backup> {
        self.read_world(|world| world.back_up(vmid))
    }

    pub fn restore(&self, backup: Backup) -> Result<(), String> {
        self.write_world(|world| world.restore(backup))
    }

    pub fn with_guests<R>(&self, act: impl FnOnce(&mut Guests, Time) -> R) -> R {
        self.write_world(|world| act(&mut world.guests, world.now))
    }

    pub fn dial(
        &self,
        address: SocketAddr,
        client_certificate_pem: Option<&str>,
    ) -> Result<Session, Refusal> {
        let SocketAddr::V4(address) = address else {
            return Err(Refusal::NoRoute);
        };
        let link = self.serve_call(|world| world.dial(address, client_certificate_pem))?;
        let mut traffic = self.traffic();
        traffic.connections += 1;
        Ok(Session {
            simulator: self.clone(),
            link,
            server: address,
            connection: traffic.connections,
        })
    }

    /// Holds each request back for this long before it is served.
    pub fn set_latency(&self, latency: Duration) {
        self.traffic().latency = latency;
    }

    /// Every request from now on, until the receiver is dropped or this is called again.
    pub fn watch(&self) -> UnboundedReceiver<Arrival> {
        self.traffic().watch()
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.0
            .traffic
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn certificates(&self) -> &Certificates {
        let mint =
            || Certificates::mint(self.settings()).expect("fresh keys make valid certificates");
        self.0.certificates.get_or_init(mint)
    }

    /// Ends once a call may have changed who listens, or when the next event is due.
    pub(super) async fn world_changed(&self) {
        self.0.world_changed.notified().await;
    }

    pub(super) fn read_world<R>(&self, read: impl FnOnce(&World) -> R) -> R {
        self.caught_up(|world| read(world))
    }

    fn write_world<R>(&self, act: impl FnOnce(&mut World) -> R) -> R {
        let result = self.caught_up(act);
        self.0.world_changed.notify_one();
        result
    }

    /// As `write_world`, for a client's call. Most are reads, which must not each cost a scan of
    /// every listener.
    fn serve_call<R>(&self, act: impl FnOnce(&mut World) -> R) -> R {
        self.caught_up(|world| {
            let before = world.revision();
            let result = act(world);
            world.deliver_notices();
            if world.revision() != before {
                self.0.world_changed.notify_one();
            }
            result
        })
    }

    fn caught_up<R>(&self, act: impl FnOnce(&mut World) -> R) -> R {
        let mut world = self.0.world.lock().unwrap_or_else(PoisonError::into_inner);
        world.advance(self.0.clock.now());
        let result = act(&mut world);
        world.deliver_notices();
        result
    }
}

impl Session {
    /// The PEM of the CA that the server's certificate chains to. The factory and maintenance mode
    /// have none.
    pub fn authority(&self) -> Option<Arc<str>> {
        match &self.link {
            Link::Proxmox { .. } => Some(self.simulator.certificates().authority.clone()),
            Link::Factory => None,
            Link::Guest(peer) => peer.server_ca.clone(),
        }
    }

    pub async fn call(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Body>, Dropped> {
        let latency = self.simulator.traffic().latency;
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        self.simulator
            .traffic()
            .note(self.server, self.connection, &request);
        let mut response = self
            .simulator
            .serve_call(|world| world.serve(&self.link, request))?;
        while let Some(Again(request)) = response.extensions_mut().remove() {
            tokio::time::sleep(response.body().delay).await;
            response = self
                .simulator
                .serve_call(|world| world.serve(&self.link, request))?;
        }
        if let Some(forward) = response.extensions_mut().remove::<Forward>() {
            return forward.send(&self.simulator).await;
        }
        if let Some(snapshot) = response.extensions_mut().remove::<RealSnapshot>() {
            return Ok(snapshot.fetch().await);
        }
        let delay = std::mem::take(&mut response.body_mut().delay);
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
            if !self.simulator.read_world(|world| world.is_open(&self.link)) {
                return Err(Dropped);
            }
        }
        Ok(response)
    }
}
