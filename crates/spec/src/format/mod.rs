//! The keys of `kedge.yaml` and `clusters/NAME.yaml`. Their doc comments are the schemas' and the
//! reference's text.

mod proxmox;
pub mod shapes;
mod values;
mod vm;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};
pub use proxmox::{CephPool, Proxmox, Sdn, Subnet, Vnet, Zone, ZoneKind};
use serde::Deserialize;
pub use values::{
    AddressRange, Addressing, Boolean, Destination, Endpoint, HumanDuration, Identifier, Label,
    Mac, Shorthand, Size, Within,
};
pub use vm::{CloudImage, Disk, Mtu, NODE_ONLY, Options, PLAIN_ONLY, Platform, Vlan, Vm};

use kedge_model::{Mode, Role, VmId};

/// A key that has several shapes, and is read from the document itself.
pub type Shaped = Option<serde::de::IgnoredAny>;

macro_rules! keys {
    ($($(#[$meta:meta])* pub struct $name:ident $fields:tt)*) => {$(
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        $(#[$meta])*
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct $name $fields
    )*};
}
pub(super) use keys;

keys! {
    pub struct Site {
        /// Always 1.
        #[serde(rename = "format")]
        pub _format: u32,
        /// Written into every mark. After a change, kedge no longer knows its own VMs.
        pub site: Label,
        /// Each Proxmox cluster or lone host.
        #[serde(default)]
        pub proxmox: BTreeMap<String, Proxmox>,
        /// Where schematics are registered and installers come from. Default: `https://factory.talos.dev`.
        pub image_factory: Option<String>,
    }

    #[schemars(rename = "SecretReference")]
    pub struct Secret {
        /// The value's keys, joined by dots.
        pub secret: String,
        /// The SOPS file. Default: `secrets/secrets.sops.yaml`.
        pub file: Option<String>,
    }

    pub struct Cluster {
        /// A name under `proxmox` in kedge.yaml. Default: the only one.
        pub proxmox: Option<String>,
        /// Plain VMs that must run before its nodes are made.
        #[serde(default)]
        pub needs: Vec<String>,
        /// What the nodes run.
        pub talos: Talos,
        /// What runs on that.
        pub kubernetes: Kubernetes,
        /// The nodes' first network.
        #[serde(default)]
        pub network: Network,
        /// The VM of every node, or `false` for bare metal.
        pub vm: Option<Shorthand<Boolean, Vm>>,
        /// Proxmox HA for the VMs. Default: `false`.
        pub ha: Option<Shorthand<Boolean, Ha>>,
        /// Nodes by name. The cluster needs a control plane.
        #[serde(default)]
        pub nodes: BTreeMap<String, Node>,
        /// Numbered nodes, named CLUSTER-POOL-NUMBER.
        #[serde(default)]
        pub pools: BTreeMap<String, Pool>,
        /// Folders under `k8s/`.
        #[serde(default)]
        pub components: Vec<String>,
        /// When and how kedge may act.
        #[serde(default)]
        pub policy: Policy,
    }

    pub struct Talos {
        /// v1.9 or later, with three numbers.
        #[serde(rename = "version")]
        #[schemars(with = "shapes::Version")]
        pub _version: Shaped,
        /// The config's shape: v1.9 to v1.14, and no newer than the version.
        #[serde(rename = "contract")]
        #[schemars(with = "shapes::Version")]
        pub _contract: Shaped,
        /// The bundle, as `talosctl gen secrets` writes it. Default: `secrets/CLUSTER.sops.yaml`.
        pub secrets: Option<String>,
        /// The Image Factory's description of the image. Default: what each node runs.
        #[serde(rename = "schematic")]
        #[schemars(with = "Option<shapes::Schematic>")]
        pub _schematic: Shaped,
        /// Patches to the generated configs.
        #[serde(rename = "patches")]
        pub _patches: Option<Patches>,
        /// The boot disk as the guest sees it: `/dev/vda` for one on `virtio0`. Default: `/dev/sda`.
        pub install_disk: Option<String>,
    }

    pub struct Patches {
        /// For every node.
        #[serde(rename = "all")]
        #[schemars(with = "Option<shapes::Patches>")]
        pub _all: Shaped,
        /// For the control planes, after `all`.
        #[serde(rename = "controlplane")]
        #[schemars(with = "Option<shapes::Patches>")]
        pub _controlplane: Shaped,
        /// For the workers, after `all`.
        #[serde(rename = "worker")]
        #[schemars(with = "Option<shapes::Patches>")]
        pub _worker: Shaped,
    }

    pub struct Kubernetes {
        /// One that the Talos version supports.
        #[serde(rename = "version")]
        #[schemars(with = "shapes::Version")]
        pub _version: Shaped,
        /// Whether pods may run on the control planes. Default: only with a single node.
        pub workloads_on_control_planes: Option<bool>,
        /// Label each VM's Node with this region, and with its host as the zone, as the Proxmox CSI driver needs.
        pub topology_region: Option<Identifier>,
    }

    #[derive(Default)]
    pub struct Network {
        /// The bridge or VNet of `net0`. VMs need it.
        pub bridge: Option<Identifier>,
        /// The tag of `net0`.
        pub vlan: Option<Vlan>,
        /// The MTU of `net0`.
        pub mtu: Option<Mtu>,
        /// IPv4, as in 192.0.2.0/24. VMs that cloud-init gives an `ip` need it.
        #[schemars(with = "Option<String>")]
        pub subnet: Option<Ipv4Net>,
        /// Those VMs need this too.
        pub gateway: Option<Ipv4Addr>,
        /// For nodes with a fixed `ip6`.
        pub gateway6: Option<Ipv6Addr>,
        /// The Kubernetes API's shared address. Several control planes need it or an `endpoint`, and it cannot be added
        /// later.
        pub vip: Option<Ipv4Addr>,
        /// The Kubernetes API's URL, if that is a name or a load balancer. Default: on the VIP, or the only control
        /// plane.
        pub endpoint: Option<Endpoint>,
        /// Name servers, set through cloud-init.
        #[serde(default)]
        pub dns: Vec<IpAddr>,
        /// The search domain, set through cloud-init.
        pub domain: Option<Identifier>,
    }

    pub struct Node {
        /// What it is for.
        pub role: Role,
        /// Where its VM is made. Default: kedge chooses.
        pub host: Option<Identifier>,
        /// An address in the subnet. Default: `dhcp`.
        pub ip: Option<Addressing<Ipv4Addr>>,
        /// An address with its prefix, `auto` or `dhcp`.
        pub ip6: Option<Addressing<Ipv6Net>>,
        /// That of `net0`. Default: Proxmox chooses.
        pub mac: Option<Mac>,
        /// From 100 to 999999999. Default: derived from the site's name and the node's.
        pub vmid: Option<VmId>,
        /// Overrides the cluster's key by key; `false` for bare metal.
        pub vm: Option<Shorthand<Boolean, Vm>>,
        /// For bare metal: its SMBIOS UUID, so that no other machine at its address is given its config.
        pub uuid: Option<Identifier>,
        /// Applied after the cluster's.
        #[serde(rename = "patches")]
        #[schemars(with = "Option<shapes::Patches>")]
        pub _patches: Shaped,
        /// In place of the cluster's.
        #[serde(rename = "schematic")]
        #[schemars(with = "Option<shapes::Schematic>")]
        pub _schematic: Shaped,
        /// The path of a whole machine config, in place of the generated one.
        pub config: Option<String>,
    }

    pub struct Pool {
        /// What its nodes are for.
        pub role: Role,
        /// How many nodes.
        pub replicas: Within<0, 999>,
        /// The range that they take their addresses from, in order. Default: DHCP.
        pub addresses: Option<AddressRange>,
        /// The first node's id. Default: derived.
        pub vmid: Option<VmId>,
        /// The hosts to choose among. Default: all.
        #[serde(default)]
        pub hosts: Vec<Identifier>,
        /// Overrides the cluster's key by key.
        #[serde(rename = "vm")]
        pub _vm: Option<Vm>,
        /// Applied after the cluster's.
        #[serde(rename = "patches")]
        #[schemars(with = "Option<shapes::Patches>")]
        pub _patches: Shaped,
        /// In place of the cluster's.
        #[serde(rename = "schematic")]
        #[schemars(with = "Option<shapes::Schematic>")]
        pub _schematic: Shaped,
    }

    pub struct Ha {
        /// Keep the VMs of each role on different hosts. Default: `true`.
        pub roles_apart: Option<bool>,
        /// Further rules.
        #[serde(default)]
        pub rules: BTreeMap<String, Rule>,
    }

    pub struct Rule {
        /// Its name in Proxmox. Default: `kedge-SITE-CLUSTER-RULE`.
        pub name: Option<Identifier>,
        /// Nodes, pools or plain VMs that share no host.
        pub apart: Option<Vec<String>>,
        /// Those that share one host.
        pub together: Option<Vec<String>>,
        /// Those that prefer `hosts`.
        pub place: Option<Vec<String>>,
        /// With `place`: hosts, each with any priority, as in `pve3:2`.
        #[serde(default)]
        pub hosts: Vec<String>,
        /// With `place`: they run on no other host. Default: `false`.
        pub strict: Option<bool>,
    }

    #[derive(Default)]
    pub struct Policy {
        /// `observe` only reports. Default: `enforce`.
        #[serde(rename = "mode")]
        #[schemars(with = "Option<Shorthand<Mode, Modes>>")]
        pub _mode: Shaped,
        /// When disruption may begin. Default: at any time.
        pub window: Option<Window>,
        /// Clusters that must have run a change, healthy, before this one takes it from a file that they use too.
        #[serde(default)]
        pub after: Vec<String>,
        /// With `after`: for how long they must have run it. Default: `0s`.
        pub soak: Option<HumanDuration>,
        /// How long the daemon leaves a stopped VM or a missing worker alone. Default: `10m`.
        pub grace: Option<HumanDuration>,
        /// How long a node must be healthy on a new config before the next gets it, and the length of a trial in try
        /// mode. A cluster is degraded after six times as long. Default: `10s`.
        pub settle: Option<HumanDuration>,
        /// The longest drain. Default: `10m`.
        pub drain_timeout: Option<HumanDuration>,
        /// The longest wait for a node to join, or to come back healthy. Default: `15m`.
        pub health_timeout: Option<HumanDuration>,
        /// How many workers a rollout may have out of service: a number, or a share of them such as `20%`. Default: `1`.
        #[schemars(with = "Option<shapes::Scalar>")]
        pub max_unavailable: Option<String>,
        /// The least impact that waits for approval. Default: `destructive`.
        pub approve: Option<Approve>,
        /// Consent to rebooting a control plane when there are fewer than three. Default: `false`.
        #[serde(default)]
        pub allow_downtime: bool,
        /// With `external`, running nodes keep their Talos, schematic and Kubernetes versions. Default: `kedge`.
        pub upgrades: Option<Upgrades>,
        /// Health checks that must pass before a node is taken down: `longhorn`, `rook`, `cloudnative-pg`, or your own.
        #[serde(default)]
        pub checks: Vec<Shorthand<Identifier, Check>>,
        /// Of etcd.
        #[serde(default)]
        pub snapshots: Snapshots,
        /// Has the daemon repair a worker that stays NotReady. Default: `false`.
        pub repair: Option<Shorthand<Boolean, Repair>>,
    }

    #[derive(Default)]
    pub struct Repair {
        /// How long it must stay NotReady before each try. Default: `10m`.
        pub after: Option<HumanDuration>,
        /// How often it is power-cycled. Default: 2.
        pub attempts: Option<Within<1, 10>>,
        /// Then replace its VM, once, without asking. Default: `false`.
        #[serde(default)]
        pub rebuild: bool,
    }

    pub struct Modes {
        /// VMs and HA entries.
        pub proxmox: Option<Mode>,
        /// Nodes, etcd and Kubernetes.
        pub talos: Option<Mode>,
        /// Releases and their objects.
        pub components: Option<Mode>,
    }

    pub struct Window {
        /// Five fields, as in a crontab: Sunday is 0 or 7.
        pub start: String,
        /// How long it stays open.
        pub duration: HumanDuration,
        /// An IANA name. Default: `UTC`.
        pub timezone: Option<String>,
    }

    pub struct Check {
        /// Of the Kubernetes object.
        pub api_version: String,
        /// Of the Kubernetes object.
        pub kind: String,
        /// Default: `default` with a `name`, and all without.
        pub namespace: Option<String>,
        /// One object. Without it, all that match must pass.
        pub name: Option<String>,
        /// Only the objects that have these values, by dotted path.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub r#where: BTreeMap<String, String>,
        /// Only the objects that have these labels.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub labels: BTreeMap<String, String>,
        /// Pass, with a notice, if no object matches. Default: `false`.
        #[serde(default)]
        pub optional: bool,
        /// A type in `status.conditions` that must be `True`.
        pub condition: Option<String>,
        /// In place of `condition`: a dotted path, without list positions.
        pub field: Option<String>,
        /// What `field` must hold.
        #[schemars(with = "Option<shapes::Scalar>")]
        pub equals: Option<String>,
        /// How long it may fail before the rollout halts. Default: `30m`.
        pub timeout: Option<HumanDuration>,
    }

    #[derive(Default)]
    pub struct Snapshots {
        /// When the daemon takes them, as in a crontab; or `off`. Default: `0 3 * * *`.
        pub schedule: Option<String>,
        /// An IANA name. Default: `UTC`.
        pub timezone: Option<String>,
        /// How many scheduled ones to keep, and at least as many of those taken before changes. Default: 14.
        pub keep: Option<std::num::NonZeroU16>,
        /// Older scheduled ones to keep too. Default: `{daily: 14, weekly: 8}` without `keep`, and none with it.
        pub retain: Option<Retain>,
        /// Public age keys that can open them, besides kedge's own.
        #[serde(default)]
        pub recipients: Vec<String>,
        /// Where they are copied.
        pub s3: Option<S3>,
    }

    pub struct Retain {
        /// The last snapshot of each of so many hours.
        #[serde(default)]
        pub hourly: u16,
        /// Of days, in UTC.
        #[serde(default)]
        pub daily: u16,
        /// Of weeks.
        #[serde(default)]
        pub weekly: u16,
        /// Of months.
        #[serde(default)]
        pub monthly: u16,
    }

    pub struct S3 {
        /// The server's URL, without the bucket, such as `https://s3.eu-west-1.amazonaws.com`.
        pub endpoint: String,
        /// It must exist.
        pub bucket: String,
        /// Default: `us-east-1`.
        pub region: Option<Identifier>,
        /// A folder in the bucket. Below it, snapshots go under `SITE/CLUSTER/`.
        pub prefix: Option<String>,
        /// The key's id.
        pub access_key: Secret,
        /// The key itself.
        pub secret_key: Secret,
        /// The path of the server's CA, as PEM. Default: the system's roots.
        pub ca: Option<String>,
        /// With `false`, the bucket's name goes before the host's. Default: `true`.
        pub path_style: Option<bool>,
    }
}

#[derive(Deserialize, PartialEq, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Approve {
    Destructive,
    Disruptive,
}

#[derive(Deserialize, PartialEq, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Upgrades {
    Kedge,
    External,
}
