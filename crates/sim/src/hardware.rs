//! What passes between the simulated hypervisor and its guests.

use std::net::Ipv4Addr;

use kedge_base::Time;
use kedge_base::Version;

/// A boot disk's identity. The guest's state lives and dies with it, whatever vmid it is attached
/// to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskId(pub u64);

/// The Talos nocloud image that a disk was first written with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image {
    pub version: Version,
    pub schematic: Option<String>,
    pub has_secure_boot: bool,
}

impl Image {
    pub fn plain(version: Version) -> Self {
        Self {
            version,
            schematic: Some(super::EMPTY_SCHEMATIC.to_owned()),
            has_secure_boot: false,
        }
    }
}

/// What QEMU gives a guest at a cold start. A reboot from inside the guest keeps all of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hardware {
    pub vmid: u32,
    pub uuid: String,
    pub mac: Option<String>,
    pub disk: DiskId,
    pub image: Image,
    /// Otherwise the image is an ISO, from which the first config installs Talos.
    pub is_installed: bool,
    /// From the cloud-init drive, as is the address. A guest without a loopback address is never
    /// reachable.
    pub hostname: String,
    pub address: Option<Ipv4Addr>,
    /// Those of its other NICs, which the bastion does not reach.
    pub other_addresses: Vec<Ipv4Addr>,
    pub is_uefi: bool,
    /// The virtio port that QEMU's guest agent talks through.
    pub has_agent_port: bool,
    pub cores: u32,
    pub memory_mib: u64,
}

impl Hardware {
    /// In Talos's order. etcd and the kubelet go by the first, unless they are told otherwise.
    pub fn sorted_addresses(&self) -> Vec<Ipv4Addr> {
        let mut addresses = self.other_addresses.clone();
        addresses.extend(self.address);
        addresses.sort();
        addresses
    }
}

/// Who took a guest's power or disk away. The referee holds only API callers to the promises.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Api,
    Fault,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ToGuest {
    PowerOn(Hardware),
    PowerOff {
        vmid: u32,
        cause: Cause,
    },
    /// The power goes off at `ends`, unless the task fails.
    ShutdownAsked {
        vmid: u32,
        ends: Time,
    },
    DiskErased {
        disk: DiskId,
        cause: Cause,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FromGuest {
    PoweredOff { vmid: u32 },
    Installed { disk: DiskId, image: Image },
}
