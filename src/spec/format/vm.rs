//! The keys that describe a VM.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;

use ipnet::{Ipv4Net, Ipv6Net};

use super::{Addressing, Mac, Shaped, Shorthand, Size, Switch, Within, Word, keys};
use crate::model::VmId;

pub type Vlan = Within<1, 4094>;
pub type Mtu = Within<1, 65520>;
/// Any other of Proxmox's own keys or fields.
pub type Options = BTreeMap<String, String>;

/// The keys of `Vm` that a Talos node has elsewhere, or has no use for.
pub const PLAIN_ONLY: [&str; 9] = ["host", "hosts", "vmid", "image", "user", "sshKeys", "dns", "domain", "ha"];

keys! {
    pub struct Vm {
        pub template: Option<VmId>,
        pub iso: Option<String>,
        pub storage: Option<Word>,
        pub pool: Option<Word>,
        pub cpu: Option<String>,
        pub cores: Option<NonZeroU16>,
        pub sockets: Option<NonZeroU16>,
        pub numa: Option<bool>,
        pub memory: Option<Size<20>>,
        pub balloon: Option<String>,
        pub machine: Option<String>,
        pub uefi: Option<bool>,
        pub secure_boot: Option<bool>,
        pub tpm: Option<bool>,
        pub agent: Option<bool>,
        pub disk: Option<Shorthand<Size<30>, Disk>>,
        #[serde(default)]
        pub disks: BTreeMap<String, Shorthand<Size<30>, Disk>>,
        #[serde(default)]
        pub nics: BTreeMap<String, Nic>,
        #[serde(default)]
        pub pci: BTreeMap<String, Pci>,
        pub onboot: Option<bool>,
        pub startup: Option<Shorthand<Within<0, 99_999>, Startup>>,
        pub protection: Option<bool>,
        pub tags: Option<Vec<Word>>,
        #[serde(default)]
        pub options: Options,

        pub host: Option<Word>,
        #[serde(default)]
        pub hosts: Vec<Word>,
        pub vmid: Option<VmId>,
        pub image: Option<CloudImage>,
        pub user: Option<Word>,
        pub ssh_keys: Option<Shorthand<String, Vec<String>>>,
        #[serde(default)]
        pub dns: Vec<IpAddr>,
        pub domain: Option<Word>,
        pub ha: Option<Switch>,
    }

    #[derive(Default)]
    pub struct Disk {
        pub size: Option<Size<30>>,
        pub storage: Option<Word>,
        pub keep: Option<bool>,
        pub ssd: Option<bool>,
        pub discard: Option<bool>,
        pub iothread: Option<bool>,
        pub backup: Option<bool>,
        pub replicate: Option<bool>,
        pub cache: Option<Word>,
        pub aio: Option<Word>,
        pub serial: Option<Word>,
        #[serde(default)]
        pub options: Options,
    }

    pub struct Nic {
        pub bridge: Option<Word>,
        pub model: Option<Word>,
        pub vlan: Option<Vlan>,
        pub mtu: Option<Mtu>,
        pub mac: Option<Mac>,
        pub firewall: Option<bool>,
        pub queues: Option<Within<0, 64>>,
        pub ip: Option<Addressing<Ipv4Net>>,
        pub gateway: Option<Ipv4Addr>,
        pub ip6: Option<Addressing<Ipv6Net>>,
        pub gateway6: Option<Ipv6Addr>,
        #[serde(default)]
        pub options: Options,
    }

    pub struct Pci {
        pub mapping: Option<String>,
        /// Only so that its refusal can say what to write instead.
        pub host: Shaped,
        pub pcie: Option<bool>,
        pub rombar: Option<bool>,
        pub primary_gpu: Option<bool>,
        pub mdev: Option<Word>,
    }

    pub struct Startup {
        pub order: Option<u32>,
        pub up: Option<u32>,
        pub down: Option<u32>,
    }

    pub struct CloudImage {
        pub url: String,
        pub checksum: String,
    }
}
