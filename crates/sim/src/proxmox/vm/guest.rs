//! What runs in a VM: whether its firmware finds a Talos to boot, its address, and its guest agent.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::json;

use super::Vm;
use super::devices::Drive;
use super::nic::Nic;
use crate::hardware::{DiskId, Hardware, Image};
use crate::proxmox::api::{Call, Reply};
use crate::proxmox::{Proxmox, acl, property};

/// The agent starts some way into the boot.
const AGENT_START: u32 = 12;
const LEASES: std::ops::Range<u8> = 101..200;

impl Proxmox {
    /// None if QEMU runs but no Talos comes up. Talos needs x86-64-v2, which the default CPU type
    /// lacks.
    pub(super) fn talos_guest(&mut self, vmid: u32) -> Option<(String, Hardware)> {
        let vm = &self.vms[&vmid];
        vm.field("cpu", "cputype")
            .filter(|cpu| !matches!(cpu.as_str(), "kvm64" | "qemu64"))?;
        let (volume, disk, image, is_installed) = self.boot_medium(vm)?;
        // Talos is signed with keys of its own, which firmware takes only while it has none.
        let has_foreign_keys = vm
            .field("efidisk0", "pre-enrolled-keys")
            .is_some_and(|keys| keys == "1");
        let is_uefi = vm.config.get("bios").is_some_and(|bios| bios == "ovmf");
        if (is_uefi && has_foreign_keys) || (image.has_secure_boot && !is_uefi) {
            return None;
        }
        let name = vm
            .config
            .get("name")
            .and_then(|name| name.split('.').next());
        let hardware = Hardware {
            vmid,
            uuid: vm
                .field("smbios1", "uuid")
                .unwrap_or_else(|| "00000000-0000-0000-0000-000000000000".to_owned()),
            mac: vm
                .config
                .get("net0")
                .and_then(|nic| Nic::of("net0", nic)?.mac)
                .map(|mac| mac.to_lowercase()),
            disk,
            image,
            is_installed,
            hostname: name.map_or_else(|| format!("VM{vmid}"), str::to_owned),
            cores: vm.cpus(),
            memory_mib: vm.memory_mib(),
            other_addresses: self.other_addresses(vm),
            is_uefi,
            has_agent_port: has_agent_port(vm),
            address: self.link(vm).and_then(|(mac, ip)| {
                if ip == "dhcp" {
                    self.lease(mac)
                } else {
                    Some(ip.parse::<Ipv4Net>().ok()?.addr())
                }
            }),
        };
        Some((volume, hardware))
    }

    /// The first disk that holds Talos, or else an empty one and a Talos ISO to install it from.
    fn boot_medium(&self, vm: &Vm) -> Option<(String, DiskId, Image, bool)> {
        let disks: Vec<_> = vm
            .boot_volumes()
            .into_iter()
            .filter_map(|id| Some((self.volumes.get(&id)?, id)))
            .collect();
        let installed = disks
            .iter()
            .find_map(|(volume, id)| Some((id.clone(), volume.disk, volume.image.clone()?, true)));
        installed.or_else(|| {
            let iso = |key: &str| {
                self.file(&vm.host, &Drive::of(key, vm.config.get(key)?)?.volume)?
                    .image
                    .clone()
            };
            let image = property::list(&vm.field("boot", "order")?).find_map(iso)?;
            let (volume, id) = disks.first()?;
            Some((id.clone(), volume.disk, image, false))
        })
    }

    /// The MAC and cloud-init address of the NIC that the bastion reaches. Hosts with no other
    /// bridge route `vmbr0`.
    pub(super) fn link(&self, vm: &Vm) -> Option<(String, String)> {
        let has_cloud_init = vm.drives().any(|(_, drive)| drive.is_cloud_init());
        if !has_cloud_init {
            return None;
        }
        vm.config.iter().find_map(|(key, value)| {
            let nic = Nic::of(key, value)?;
            nic.options.get("bridge").filter(|bridge| {
                (self.is_bare || *bridge != "vmbr0") && !property::is_on(&nic.options, "link_down")
            })?;
            Some((nic.mac?, vm.field(&key.replace("net", "ipconfig"), "ip")?))
        })
    }

    fn other_addresses(&self, vm: &Vm) -> Vec<Ipv4Addr> {
        let reached = self.link(vm).map(|(_, ip)| ip);
        let keys = vm.config.keys().filter(|key| key.starts_with("ipconfig"));
        keys.filter_map(|key| vm.field(key, "ip"))
            .filter(|ip| Some(ip) != reached.as_ref())
            .filter_map(|ip| Some(ip.parse::<Ipv4Net>().ok()?.addr()))
            .collect()
    }

    fn lease(&mut self, mac: String) -> Option<Ipv4Addr> {
        let [_, network, ..] = self.hosts.values().next()?.address.octets();
        if !self.leases.contains_key(&mac) {
            self.leases
                .insert(mac.clone(), LEASES.clone().nth(self.leased)?);
            self.leased += 1;
        }
        Some(Ipv4Addr::new(127, network, 0, self.leases[&mac]))
    }

    pub fn guest_installed(&mut self, disk: DiskId, image: &Image) {
        for volume in self
            .volumes
            .values_mut()
            .filter(|volume| volume.disk == disk)
        {
            volume.image = Some(image.clone());
        }
    }

    /// Whether an ISO in one of its drives holds these bytes.
    pub(super) fn boots_with(&self, vmid: u32, wanted: &[u8]) -> bool {
        let vm = &self.vms[&vmid];
        let drives = vm
            .config
            .iter()
            .filter_map(|(key, value)| Drive::of(key, value));
        let mut files = drives.filter_map(|drive| self.file(&vm.host, &drive.volume));
        files.any(|file| file.bytes.windows(wanted.len()).any(|it| it == wanted))
    }

    /// The guest's other links come first, and one of them has an address that looks as good.
    pub fn read_guest_interfaces(&self, call: &Call) -> Reply {
        let vmid = call.vmid();
        let vm = self.vm(call.host(), call.vmid())?;
        self.require(
            call.caller,
            &format!("/vms/{vmid}"),
            acl::agent_privilege(self.version),
        )?;
        if !has_agent_port(vm) {
            return Err("No QEMU guest agent configured".into());
        }
        let run = vm
            .running
            .as_ref()
            .ok_or_else(|| format!("VM {vmid} is not running"))?;
        let has_agent = |guest: &&Hardware| {
            guest
                .image
                .schematic
                .as_ref()
                .and_then(|id| self.web.schematics.get(id))
                == Some(&true)
        };
        let is_up = self.now - run.since >= self.pace.scale(AGENT_START) && run.pause.is_none();
        let talos = run.guest.as_ref().filter(has_agent);
        if !is_up || (talos.is_none() && !vm.has_agent) {
            return Err("QEMU guest agent is not running".into());
        }
        let address = talos.and_then(|guest| guest.address);
        let link = |name: &str, mac: &str, addresses: &[(&str, String)]| {
            let entry = |(kind, address): &(&str, String)| json!({"ip-address-type": kind, "ip-address": address, "prefix": 24});
            json!({"name": name, "hardware-address": mac.to_lowercase(), "ip-addresses": Vec::from_iter(addresses.iter().map(entry))})
        };
        let own = [("ipv6", "fe80::1".to_owned())]
            .into_iter()
            .chain(address.map(|address| ("ipv4", address.to_string())));
        Ok(json!({"result": [
            link("lo", "00:00:00:00:00:00", &[("ipv4", "127.0.0.1".to_owned())]),
            {"name": "bond0", "hardware-address": "5e:11:22:33:44:55"},
            link("flannel.1", "6a:11:22:33:44:55", &[("ipv4", "127.0.0.244".to_owned())]),
            link("eth0", &self.link(vm).unwrap_or_default().0, &Vec::from_iter(own)),
        ]}))
    }
}

fn has_agent_port(vm: &Vm) -> bool {
    vm.field("agent", "enabled")
        .and_then(|enabled| property::boolean(&enabled))
        == Some(true)
}
