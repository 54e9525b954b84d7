//! The right to write to a site's Proxmox, which one process on a machine holds at a time.
//!
//! It is a name among the kernel's abstract sockets, so it ends with its process, however that
//! dies.

use std::collections::{BTreeMap, BTreeSet};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Weak};

use kedge_base::problem::Problem;
use kedge_model::{Cluster, Desired, digest};

/// Held for as long as this value lives.
pub struct SiteLock {
    _names: Vec<Arc<UnixDatagram>>,
}

/// The names that this process may still hold, through steps that are under way.
#[derive(Default)]
pub struct SiteLocks {
    /// Only processes with the same one contend.
    namespace: String,
    held: BTreeMap<String, Weak<UnixDatagram>>,
    /// Tell other kedges on this machine, of any user, which clusters have been bootstrapped.
    bootstrap_sockets: BTreeMap<String, Option<UnixDatagram>>,
}

impl SiteLocks {
    pub fn in_namespace(namespace: String) -> Self {
        Self {
            namespace,
            ..Self::default()
        }
    }

    fn address(&self, name: &str) -> std::io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("{}{name}", self.namespace))
    }

    /// `has_run` is asked until it says yes. The name may be another daemon's, which then says the
    /// same.
    pub fn announce_bootstrap(&mut self, cluster: &Cluster, has_run: impl FnOnce() -> bool) {
        let name = bootstrap_name(cluster);
        if !self.bootstrap_sockets.contains_key(&name) && has_run() {
            let socket = self
                .address(&name)
                .and_then(|address| UnixDatagram::bind_addr(&address));
            self.bootstrap_sockets.insert(name, socket.ok());
        }
    }

    pub fn is_bootstrap_announced(&self, cluster: &Cluster) -> bool {
        self.address(&bootstrap_name(cluster))
            .and_then(|address| UnixDatagram::unbound()?.connect_addr(&address))
            .is_ok()
    }

    pub fn take(&mut self, desired: &Desired) -> Result<SiteLock, Problem> {
        self.held.retain(|_, held| held.strong_count() > 0);
        let names = names(desired)
            .into_iter()
            .map(|name| self.take_name(name))
            .collect::<std::io::Result<_>>();
        names
            .map(|names| SiteLock { _names: names })
            .map_err(|error| match error.kind() {
                std::io::ErrorKind::AddrInUse => Problem::new(format!(
                    "another kedge on this machine, a daemon or an `apply`, manages the site `{}`",
                    desired.site
                )),
                _ => Problem::new(format!(
                    "cannot make sure that no other kedge manages this site: {error}"
                )),
            })
    }

    fn take_name(&mut self, name: String) -> std::io::Result<Arc<UnixDatagram>> {
        if let Some(held) = self.held.get(&name).and_then(Weak::upgrade) {
            return Ok(held);
        }
        let held = Arc::new(UnixDatagram::bind_addr(&self.address(&name)?)?);
        self.held.insert(name, Arc::downgrade(&held));
        Ok(held)
    }

    pub fn are_released(&self) -> bool {
        self.held.values().all(|held| held.strong_count() == 0)
    }
}

/// One for each of the site's Proxmox endpoints, and each cluster that has none. Releases must
/// agree on these, so the derivation never changes.
pub fn names(desired: &Desired) -> BTreeSet<String> {
    let endpoints = desired
        .proxmox
        .values()
        .flat_map(|proxmox| &proxmox.access.endpoints)
        .map(|url| url.authority());
    let metal = desired
        .clusters
        .values()
        .filter(|cluster| cluster.proxmox.is_none());
    let places = endpoints.chain(metal.map(|cluster| cluster.network.endpoint.as_str()));
    places
        .map(|place| format!("kedge/{}", digest([desired.site.as_str(), place])))
        .collect()
}

fn bootstrap_name(cluster: &Cluster) -> String {
    format!(
        "kedge/bootstrapped/{}",
        digest([&cluster.bundle_fingerprint])
    )
}
