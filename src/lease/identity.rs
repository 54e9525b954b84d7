//! Who a process is to the others, and whether one that held a lease on this machine is gone.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::Tenure;
use crate::daemon::site_lock;
use kedge_model::{Desired, digest};

pub struct Identity {
    /// For people.
    pub name: String,
    pub(super) id: String,
    /// The same for processes that see the same abstract sockets.
    machine: Option<String>,
    /// Bound for as long as this value lives.
    presence: Option<UnixDatagram>,
}

impl Identity {
    pub fn new(name: String, machine: Option<String>) -> Self {
        let id = hex::encode(rand::random::<[u8; 8]>());
        let presence = address(&id).and_then(|address| UnixDatagram::bind_addr(&address));
        Self {
            name,
            id,
            machine,
            presence: presence.ok(),
        }
    }

    /// The machine is known by its boot, since a cloned VM has its original's name and machine id.
    pub fn of_this_process(role: &str) -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let network = std::fs::read_link("/proc/self/ns/net").ok();
        let machine = boot.zip(network);
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        Self::new(
            format!("{role} on {host} (pid {})", std::process::id()),
            machine.map(|(boot, network)| format!("{boot}{}", network.display())),
        )
    }

    /// The same for processes that contend for one site lock.
    pub(super) fn machine(&self, desired: &Desired) -> Option<String> {
        let machine = self.machine.clone().filter(|_| self.presence.is_some())?;
        Some(digest(
            site_lock::names(desired).into_iter().chain([machine]),
        ))
    }

    /// The holder ran on this machine, and no longer does.
    pub(super) fn has_outlived(&self, holder: &Tenure, desired: &Desired) -> bool {
        let is_gone = || {
            let reached = address(&holder.id)
                .and_then(|address| UnixDatagram::unbound()?.connect_addr(&address));
            reached.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        };
        holder.machine.is_some() && holder.machine == self.machine(desired) && is_gone()
    }
}

fn address(id: &str) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("kedge/process/{id}"))
}
