//! The keys that describe a VM.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;

use ipnet::{Ipv4Net, Ipv6Net};

use super::{Addressing, Boolean, Identifier, Mac, Shaped, Shorthand, Size, Within, keys, shapes};
use kedge_model::VmId;

pub type Vlan = Within<1, 4094>;
pub type Mtu = Within<1, 65520>;
pub type Options = BTreeMap<String, String>;

/// The keys of `Vm` that a Talos node has elsewhere, or has no use for.
pub const PLAIN_ONLY: [&str; 12] = [
    "host", "hosts", "vmid", "image", "user", "sshKeys", "dns", "domain", "userData", "keepIso",
    "replicas", "needs",
];
/// And those that a plain VM has no use for.
pub const NODE_ONLY: [&str; 3] = ["name", "cloudInit", "platform"];

keys! {
    pub struct Vm {
        /// The vmid of a template of your own. Default: kedge builds one.
        pub template: Option<VmId>,
        /// Install from a volume such as `local:iso/a.iso`, on a `host` that has it; or for a node `true`, the Image
        /// Factory's.
        #[schemars(with = "Option<shapes::Scalar>")]
        pub iso: Option<String>,
        /// Where its disks go. Every VM needs one.
        pub storage: Option<Identifier>,
        /// A resource pool.
        pub pool: Option<Identifier>,
        /// A CPU type, or Proxmox's whole `cpu` string. Talos cannot boot on `kvm64` or `qemu64`.
        pub cpu: Option<String>,
        /// In each socket.
        pub cores: Option<NonZeroU16>,
        /// How many CPUs.
        pub sockets: Option<NonZeroU16>,
        /// Show the guest its NUMA layout.
        pub numa: Option<bool>,
        /// MiB, or a size such as `8GiB`. Talos needs at least 512, and any guest more than 64.
        pub memory: Option<Size<20>>,
        /// The least memory that the balloon leaves, or 0 for no balloon.
        #[schemars(with = "Option<shapes::Scalar>")]
        pub balloon: Option<String>,
        /// Such as `q35`.
        pub machine: Option<String>,
        /// Boot with UEFI, and add an EFI disk.
        pub uefi: Option<bool>,
        /// UEFI with Secure Boot. A node gets the Image Factory's signed image.
        pub secure_boot: Option<bool>,
        /// Add a TPM.
        pub tpm: Option<bool>,
        /// Expect the guest agent.
        pub agent: Option<bool>,
        /// The boot disk.
        pub disk: Option<Shorthand<Size<30>, Disk>>,
        /// Data disks by slot: `scsi1` to `scsi30`, `virtio0` to `virtio15`, `sata0` to `sata5`.
        #[serde(default)]
        pub disks: BTreeMap<String, Shorthand<Size<30>, Disk>>,
        /// By slot, `net0` to `net31`.
        #[serde(default)]
        pub nics: BTreeMap<String, Nic>,
        /// Passed-through devices by slot, `hostpci0` to `hostpci15`.
        #[serde(default)]
        pub pci: BTreeMap<String, Pci>,
        /// Start with the host.
        pub onboot: Option<bool>,
        /// The start order.
        pub startup: Option<Shorthand<Within<0, 99_999>, Startup>>,
        /// While it is on, the VM cannot be removed.
        pub protection: Option<bool>,
        /// Tags that it must have. Those that a person adds stay.
        pub tags: Option<Vec<Identifier>>,
        /// Any other key of Proxmox's, as in `{vga: serial0}`.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub options: Options,
        /// Make it an HA resource. Default: for a node, as its cluster's `ha`; else `false`.
        pub ha: Option<Boolean>,

        /// For a node: the VM's name, which cloud-init makes the host name unless the config sets one. Default: the
        /// node's.
        pub name: Option<Identifier>,
        /// For a node: with `false`, its `ip` must come from its config or a DHCP reservation. Default: `true` on
        /// `nocloud`.
        pub cloud_init: Option<bool>,
        /// For a node: which of Talos's images it runs. Only `nocloud` reads cloud-init. Default: `nocloud`.
        pub platform: Option<Platform>,

        /// For a plain VM: where it is made.
        pub host: Option<Identifier>,
        /// For a plain VM: the hosts to choose among.
        #[serde(default)]
        pub hosts: Vec<Identifier>,
        /// For a plain VM: 100 to 999999999. Default: derived.
        pub vmid: Option<VmId>,
        /// For a plain VM: what to build its template from, in place of `template` or `iso`.
        pub image: Option<CloudImage>,
        /// For a plain VM: cloud-init's user. There is no password.
        pub user: Option<Identifier>,
        /// For a plain VM: that user's public keys.
        pub ssh_keys: Option<Shorthand<String, Vec<String>>>,
        /// For a plain VM: name servers.
        #[serde(default)]
        pub dns: Vec<IpAddr>,
        /// For a plain VM: the search domain.
        pub domain: Option<Identifier>,
        /// For a plain VM: the path of its cloud-config or script.
        pub user_data: Option<String>,
        /// For a plain VM: let the ISO with its user data stay on the host, although that holds a secret.
        pub keep_iso: Option<bool>,
        /// For a plain VM: make this many, named `NAME-1` and so on. Its `vmid` and addresses count up.
        pub replicas: Option<Within<0, 250>>,
        /// For a plain VM: other plain VMs that must run before it is made.
        #[serde(default)]
        pub needs: Vec<String>,
    }

    #[derive(Default)]
    pub struct Disk {
        /// GiB, or a size such as `1TiB`.
        pub size: Option<Size<30>>,
        /// Default: the VM's.
        pub storage: Option<Identifier>,
        /// It outlives its VM, and the next of that name gets it back.
        pub keep: Option<bool>,
        /// Show it as an SSD.
        pub ssd: Option<bool>,
        /// Pass TRIM on.
        pub discard: Option<bool>,
        /// Give it a thread of its own.
        pub iothread: Option<bool>,
        /// Include it in backups.
        pub backup: Option<bool>,
        /// Include it in replication.
        pub replicate: Option<bool>,
        /// `none`, `writethrough`, `writeback`, `unsafe` or `directsync`.
        pub cache: Option<Identifier>,
        /// `native`, `threads` or `io_uring`.
        pub aio: Option<Identifier>,
        /// What the guest sees as its serial number.
        pub serial: Option<Identifier>,
        /// Any other of Proxmox's fields.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub options: Options,
    }

    pub struct Nic {
        /// A bridge or VNet. A node's `net0` has the cluster's.
        pub bridge: Option<Identifier>,
        /// Default: `virtio`.
        pub model: Option<Identifier>,
        /// Its tag.
        pub vlan: Option<Vlan>,
        /// Default: on a VNet of a declared zone, the zone's.
        pub mtu: Option<Mtu>,
        /// Default: Proxmox chooses.
        pub mac: Option<Mac>,
        /// Put it behind Proxmox's firewall.
        pub firewall: Option<bool>,
        /// How many packet queues.
        pub queues: Option<Within<0, 64>>,
        /// An address with its prefix, or `dhcp`.
        pub ip: Option<Addressing<Ipv4Net>>,
        /// Beside a fixed `ip`.
        pub gateway: Option<Ipv4Addr>,
        /// An address with its prefix, `auto` or `dhcp`.
        pub ip6: Option<Addressing<Ipv6Net>>,
        /// Beside a fixed `ip6`.
        pub gateway6: Option<Ipv6Addr>,
        /// Any other of Proxmox's fields.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub options: Options,
    }

    pub struct Pci {
        /// A name under Datacenter > Resource Mappings. Every device needs one.
        pub mapping: Option<String>,
        /// Only so that its refusal can say what to write instead.
        #[schemars(skip)]
        pub host: Shaped,
        /// Attach it as PCI Express, which needs `machine: q35`.
        pub pcie: Option<bool>,
        /// Show the guest its ROM.
        pub rombar: Option<bool>,
        /// Make it the guest's display.
        pub primary_gpu: Option<bool>,
        /// The type of a mediated device.
        pub mdev: Option<Identifier>,
        /// Any other of Proxmox's fields.
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, shapes::Scalar>")]
        pub options: Options,
    }

    pub struct Startup {
        /// Lower starts first.
        pub order: Option<u32>,
        /// Seconds before the next VM starts.
        pub up: Option<u32>,
        /// Seconds that it may take to shut down.
        pub down: Option<u32>,
    }

    pub struct CloudImage {
        /// Of an uncompressed `.qcow2`, `.img`, `.raw` or `.vmdk`.
        pub url: String,
        /// Its SHA-256 or SHA-512.
        pub checksum: String,
    }
}

#[derive(serde::Deserialize, Clone, Copy, PartialEq, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Nocloud,
    Metal,
}
