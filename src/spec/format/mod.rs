//! The keys of `kedge.yaml` and `clusters/NAME.yaml`.

mod proxmox;
mod values;
mod vm;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};
pub use proxmox::*;
use serde::Deserialize;
pub use values::*;
pub use vm::*;

use crate::model::{Mode, Role, VmId};

/// A key that has several shapes, and is read from the document itself.
pub type Shaped = Option<serde::de::IgnoredAny>;

macro_rules! keys {
    ($($(#[$meta:meta])* pub struct $name:ident $fields:tt)*) => {$(
        $(#[$meta])*
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct $name $fields
    )*};
}
pub(super) use keys;

keys! {
    pub struct Site {
        #[serde(rename = "format")]
        pub _format: u32,
        pub site: Label,
        #[serde(default)]
        pub proxmox: BTreeMap<String, Proxmox>,
        pub image_factory: Option<String>,
    }

    pub struct Secret {
        pub secret: String,
        pub file: Option<String>,
    }

    pub struct Cluster {
        pub proxmox: Option<String>,
        pub talos: Talos,
        pub kubernetes: Kubernetes,
        #[serde(default)]
        pub network: Network,
        pub vm: Option<Shorthand<Switch, Vm>>,
        pub ha: Option<Shorthand<Switch, Ha>>,
        #[serde(default)]
        pub nodes: BTreeMap<String, Node>,
        #[serde(default)]
        pub pools: BTreeMap<String, Pool>,
        #[serde(default)]
        pub components: Vec<String>,
        #[serde(default)]
        pub policy: Policy,
    }

    pub struct Talos {
        #[serde(rename = "version")]
        pub _version: Shaped,
        #[serde(rename = "contract")]
        pub _contract: Shaped,
        pub secrets: Option<String>,
        #[serde(rename = "schematic")]
        pub _schematic: Shaped,
        #[serde(rename = "patches")]
        pub _patches: Option<Patches>,
        pub install_disk: Option<String>,
    }

    pub struct Patches {
        #[serde(rename = "all")]
        pub _all: Shaped,
        #[serde(rename = "controlplane")]
        pub _controlplane: Shaped,
        #[serde(rename = "worker")]
        pub _worker: Shaped,
    }

    pub struct Kubernetes {
        #[serde(rename = "version")]
        pub _version: Shaped,
        pub workloads_on_control_planes: Option<bool>,
    }

    #[derive(Default)]
    pub struct Network {
        pub bridge: Option<Word>,
        pub vlan: Option<Vlan>,
        pub mtu: Option<Mtu>,
        pub subnet: Option<Ipv4Net>,
        pub gateway: Option<Ipv4Addr>,
        pub gateway6: Option<Ipv6Addr>,
        pub vip: Option<Ipv4Addr>,
        #[serde(default)]
        pub dns: Vec<IpAddr>,
        pub domain: Option<Word>,
    }

    pub struct Node {
        pub role: Role,
        pub host: Option<Word>,
        pub ip: Option<Addressing<Ipv4Addr>>,
        pub ip6: Option<Addressing<Ipv6Net>>,
        pub mac: Option<Mac>,
        pub vmid: Option<VmId>,
        pub vm: Option<Shorthand<Switch, Vm>>,
        pub uuid: Option<Word>,
        #[serde(rename = "patches")]
        pub _patches: Shaped,
        #[serde(rename = "schematic")]
        pub _schematic: Shaped,
        pub config: Option<String>,
    }

    pub struct Pool {
        pub role: Role,
        pub replicas: Within<0, 999>,
        pub addresses: Option<AddressRange>,
        pub vmid: Option<VmId>,
        #[serde(default)]
        pub hosts: Vec<Word>,
        #[serde(rename = "vm")]
        pub _vm: Option<Vm>,
        #[serde(rename = "patches")]
        pub _patches: Shaped,
        #[serde(rename = "schematic")]
        pub _schematic: Shaped,
    }

    pub struct Ha {
        pub roles_apart: Option<bool>,
        #[serde(default)]
        pub rules: BTreeMap<String, Rule>,
    }

    pub struct Rule {
        pub apart: Option<Vec<String>>,
        pub together: Option<Vec<String>>,
        pub place: Option<Vec<String>>,
        #[serde(default)]
        pub hosts: Vec<String>,
        pub strict: Option<bool>,
    }

    #[derive(Default)]
    pub struct Policy {
        #[serde(rename = "mode")]
        pub _mode: Shaped,
        pub window: Option<Window>,
        pub grace: Option<Span>,
        pub settle: Option<Span>,
        pub drain_timeout: Option<Span>,
        pub health_timeout: Option<Span>,
        pub approve: Option<Approve>,
        #[serde(default)]
        pub allow_downtime: bool,
        pub upgrades: Option<Upgrades>,
        #[serde(default)]
        pub checks: Vec<Check>,
        #[serde(default)]
        pub snapshots: Snapshots,
    }

    pub struct Modes {
        pub proxmox: Option<Mode>,
        pub talos: Option<Mode>,
        pub components: Option<Mode>,
    }

    pub struct Window {
        pub start: String,
        pub duration: Span,
        pub timezone: Option<String>,
    }

    pub struct Check {
        pub api_version: String,
        pub kind: String,
        pub namespace: Option<String>,
        pub name: Option<String>,
        pub condition: Option<String>,
        pub field: Option<String>,
        pub equals: Option<String>,
        pub timeout: Option<Span>,
    }

    #[derive(Default)]
    pub struct Snapshots {
        pub schedule: Option<String>,
        pub timezone: Option<String>,
        pub keep: Option<std::num::NonZeroU16>,
        #[serde(default)]
        pub recipients: Vec<String>,
    }
}

/// The least impact that waits for `kedge approve`.
#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Approve {
    Destructive,
    Disruptive,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Upgrades {
    Kedge,
    External,
}
