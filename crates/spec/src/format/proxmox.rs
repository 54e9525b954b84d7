//! The keys of one Proxmox in `kedge.yaml`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::{
    Approve, Destination, HumanDuration, Identifier, Mtu, Rule, Secret, Shorthand, Vm, Window,
    Within, keys,
};
use kedge_model::Mode;

keys! {
    pub struct Proxmox {
        /// HTTPS URLs, tried in turn. A bare host name gets port 8006; a full URL must state it.
        pub endpoints: Vec<String>,
        /// Holds `user@realm!name=value`.
        pub token: Secret,
        /// A PEM file with the CA to trust, such as a copy of /etc/pve/pve-root-ca.pem. Default: the system's roots.
        pub ca: Option<String>,
        /// In place of `ca`: the SHA-256 of each host's certificate, with or without colons.
        #[serde(default)]
        pub fingerprints: Vec<String>,
        /// Reach the API through ssh. A list is tried in turn.
        pub tunnel: Option<Shorthand<Destination, Vec<Destination>>>,
        /// The most requests in flight. Default: 4.
        pub requests: Option<Within<1, 64>>,
        /// Where downloads go. It must take the content `import`, or `iso` for ISOs. Default: `local`.
        pub image_storage: Option<Identifier>,
        /// How many times its memory a host may give out when kedge chooses hosts. Default: 1.
        pub overcommit: Option<f64>,
        /// Hosts to empty of kedge's VMs, and to keep empty.
        #[serde(default)]
        pub maintenance: Vec<Identifier>,
        /// Zones, VNets and subnets.
        #[serde(default)]
        pub sdn: Sdn,
        /// Made if missing, and never changed.
        #[serde(default)]
        pub ceph_pools: BTreeMap<String, CephPool>,
        /// Plain VMs.
        #[serde(default)]
        pub vms: BTreeMap<String, Vm>,
        /// For the plain VMs.
        pub ha: Option<SharedHa>,
        /// For the SDN, pools, templates and plain VMs.
        #[serde(rename = "policy")]
        pub _policy: Option<SharedPolicy>,
    }

    pub struct SharedHa {
        /// Rules among them.
        #[serde(default)]
        pub rules: BTreeMap<String, Rule>,
    }

    pub struct SharedPolicy {
        /// As a cluster's.
        #[serde(rename = "mode")]
        pub _mode: Option<Mode>,
        /// As a cluster's.
        #[serde(rename = "window")]
        pub _window: Option<Window>,
        /// As a cluster's.
        #[serde(rename = "grace")]
        pub _grace: Option<HumanDuration>,
        /// As a cluster's.
        #[serde(rename = "approve")]
        pub _approve: Option<Approve>,
    }

    #[derive(Default)]
    pub struct Sdn {
        /// By id.
        #[serde(default)]
        pub zones: BTreeMap<String, Zone>,
        /// By id.
        #[serde(default)]
        pub vnets: BTreeMap<String, Vnet>,
    }

    pub struct Zone {
        /// How it carries its VNets.
        #[serde(rename = "type")]
        pub kind: ZoneKind,
        /// For `vlan`: the hosts' bridge.
        pub bridge: Option<Identifier>,
        /// For `vxlan`: the hosts' addresses.
        #[serde(default)]
        pub peers: Vec<IpAddr>,
        /// Its VNets' NICs get this too.
        pub mtu: Option<Mtu>,
        /// Confines it. Default: all.
        #[serde(default)]
        pub hosts: Vec<Identifier>,
    }

    pub struct Vnet {
        /// May be one that you made.
        pub zone: String,
        /// Needed except in a simple zone.
        pub tag: Option<Within<1, 16_777_215>>,
        /// A description.
        pub alias: Option<String>,
        /// Lets guests use VLANs on it.
        pub vlan_aware: Option<bool>,
        /// By prefix.
        #[serde(default)]
        pub subnets: BTreeMap<String, Subnet>,
    }

    pub struct Subnet {
        /// Its gateway's address.
        pub gateway: Option<IpAddr>,
        /// Masquerade what leaves it.
        pub snat: Option<bool>,
    }

    pub struct CephPool {
        /// How many copies it keeps. Default: 3.
        pub size: Option<Within<1, 7>>,
        /// With how few it still takes writes. Default: 2.
        pub min_size: Option<Within<1, 7>>,
        /// Make it a storage of the same name. Default: `true`.
        pub storage: Option<bool>,
    }
}

#[derive(serde::Deserialize, Clone, Copy, PartialEq, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ZoneKind {
    Simple,
    Vlan,
    Vxlan,
}
