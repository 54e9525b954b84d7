//! What a simulator starts with, and where on loopback it lives.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use chrono::TimeDelta;
use clap::ValueEnum;

use super::Kube;
use kedge_base::Version;

/// Hosts take the addresses below the Image Factory's.
pub const MAX_HOSTS: u8 = 99;
pub const MAX_METAL: u8 = 50;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// From 1 to `MAX_HOSTS`.
    pub hosts: usize,
    pub host_memory_gib: u64,
    /// The hosts have no template, and no bridge but `vmbr0`.
    pub bare: bool,
    /// How many physical machines wait in maintenance mode, up to `MAX_METAL`.
    pub metal: u8,
    pub pve: Pve,
    /// The version on template 9100.
    pub talos: Version,
    /// The N of 127.N.0.0/16.
    pub network: u8,
    pub seed: u64,
    pub pace: Pace,
    pub lengths: Lengths,
    pub kube: Kube,
}

/// How long things take, in place of what the pace says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Lengths {
    /// From power to Talos's API.
    pub boot: Option<Duration>,
    pub pull: Option<Duration>,
    pub install: Option<Duration>,
    /// From a pod's eviction to its end.
    pub pod_stop: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Pve {
    #[value(name = "8")]
    V8,
    #[value(name = "9")]
    V9,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Pace {
    /// Fifty times as fast as life
    Quick,
    /// Life-like times
    Real,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            hosts: 4,
            host_memory_gib: 512,
            bare: false,
            metal: 0,
            pve: Pve::V9,
            talos: Version::new(1, 14, 3),
            network: 1,
            seed: 0,
            pace: Pace::Quick,
            lengths: Lengths::default(),
            kube: Kube::Embedded,
        }
    }
}

impl Settings {
    /// Each host's name and the address of its API.
    pub fn host_addresses(&self) -> impl Iterator<Item = (String, SocketAddrV4)> {
        let address = |number| SocketAddrV4::new(Ipv4Addr::new(127, self.network, 0, number), 8006);
        (1..=MAX_HOSTS)
            .take(self.hosts)
            .map(move |number| (format!("pve{number}"), address(number)))
    }

    /// The address and UUID of a physical machine, from 1.
    pub fn metal_machine(&self, number: u8) -> (Ipv4Addr, String) {
        (
            Ipv4Addr::new(127, self.network, 0, 200 + number),
            format!("4c4c4544-0000-4000-8000-{number:012}"),
        )
    }

    pub fn factory_address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::new(127, self.network, 0, MAX_HOSTS + 1), 8080)
    }
}

impl Pace {
    pub(super) fn slowdown(self) -> u32 {
        match self {
            Self::Quick => 1,
            Self::Real => 50,
        }
    }

    /// How long something takes here that takes `seconds` in life.
    pub(super) fn scale(self, seconds: u32) -> TimeDelta {
        TimeDelta::milliseconds(i64::from(seconds) * 20 * i64::from(self.slowdown()))
    }
}
