//! The keys of one Proxmox in `kedge.yaml`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::{Approve, Destination, Mtu, Rule, Secret, Shorthand, Span, Vm, Window, Within, Word, keys};
use crate::model::Mode;

keys! {
    pub struct Proxmox {
        pub endpoints: Vec<String>,
        pub token: Secret,
        pub ca: Option<String>,
        #[serde(default)]
        pub fingerprints: Vec<String>,
        pub tunnel: Option<Shorthand<Destination, Vec<Destination>>>,
        pub requests: Option<Within<1, 64>>,
        pub image_storage: Option<Word>,
        pub overcommit: Option<f64>,
        #[serde(default)]
        pub sdn: Sdn,
        #[serde(default)]
        pub ceph_pools: BTreeMap<String, CephPool>,
        #[serde(default)]
        pub vms: BTreeMap<String, Vm>,
        pub ha: Option<SharedHa>,
        /// A part of a cluster's, and read as that is.
        #[serde(rename = "policy")]
        pub _policy: Option<SharedPolicy>,
    }

    pub struct SharedHa {
        #[serde(default)]
        pub rules: BTreeMap<String, Rule>,
    }

    pub struct SharedPolicy {
        #[serde(rename = "mode")]
        pub _mode: Option<Mode>,
        #[serde(rename = "window")]
        pub _window: Option<Window>,
        #[serde(rename = "grace")]
        pub _grace: Option<Span>,
        #[serde(rename = "approve")]
        pub _approve: Option<Approve>,
    }

    #[derive(Default)]
    pub struct Sdn {
        #[serde(default)]
        pub zones: BTreeMap<String, Zone>,
        #[serde(default)]
        pub vnets: BTreeMap<String, Vnet>,
    }

    pub struct Zone {
        #[serde(rename = "type")]
        pub kind: ZoneKind,
        pub bridge: Option<Word>,
        #[serde(default)]
        pub peers: Vec<IpAddr>,
        pub mtu: Option<Mtu>,
        #[serde(default)]
        pub hosts: Vec<Word>,
    }

    pub struct Vnet {
        pub zone: String,
        pub tag: Option<Within<1, 16_777_215>>,
        pub alias: Option<String>,
        pub vlan_aware: Option<bool>,
        #[serde(default)]
        pub subnets: BTreeMap<String, Subnet>,
    }

    pub struct Subnet {
        pub gateway: Option<IpAddr>,
        pub snat: Option<bool>,
    }

    pub struct CephPool {
        pub size: Option<Within<1, 7>>,
        pub min_size: Option<Within<1, 7>>,
        pub storage: Option<bool>,
    }
}

#[derive(serde::Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum ZoneKind {
    Simple,
    Vlan,
    Vxlan,
}
