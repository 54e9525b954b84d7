//! NICs, and what plugging one in or out of a running VM comes to.

use crate::Pve;
use crate::hardware::Cause;
use crate::proxmox::api::NIC_MODELS;
use crate::proxmox::{Notice, Proxmox, Section, property};

pub const SCRIPTS: &str = "/usr/libexec/qemu-server";
/// Linux allows no longer name.
const LONGEST_INTERFACE: usize = 15;

#[derive(Clone)]
pub struct Nic {
    pub model: String,
    pub mac: Option<String>,
    pub options: Section,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// The guest no longer has the device.
    Unplugged,
    /// Its tap is on no bridge.
    Detached,
}

/// Why the script that QEMU runs for a tap fails.
pub struct ScriptFailure {
    pub output: String,
    pub status: u32,
}

impl Nic {
    pub fn of(key: &str, value: &str) -> Option<Self> {
        let mut options =
            (property::family(key) == "net").then(|| property::parse(value, "model"))?;
        let short = NIC_MODELS
            .split(' ')
            .find_map(|model| Some((model.to_owned(), options.remove(model)?)));
        let (model, mac) = short.unzip();
        let model = model.or(options.remove("model"));
        let mac = mac.or(options.remove("macaddr"));
        Some(Self {
            model: model.unwrap_or_default(),
            mac,
            options,
        })
    }

    fn differs(&self, other: &Self, keys: &[&str]) -> bool {
        keys.iter()
            .any(|key| self.options.get(*key) != other.options.get(*key))
    }

    /// Any other change is made on the host's side.
    fn needs_replug(&self, new: &Self) -> bool {
        self.model != new.model
            || self.mac != new.mac
            || self.differs(new, &["queues", "mtu"])
            || !(self.options.contains_key("bridge") && new.options.contains_key("bridge"))
    }
}

pub fn tap_name(vmid: u32, key: &str) -> String {
    format!("tap{vmid}i{}", key.trim_start_matches("net"))
}

impl Proxmox {
    /// What is checked while the device's arguments are put together. Gives any warning.
    pub(super) fn check_mtu(
        &self,
        host: &str,
        key: &str,
        nic: &Nic,
    ) -> Result<Option<String>, String> {
        let mtu = nic
            .options
            .get("mtu")
            .and_then(|mtu| mtu.parse::<u32>().ok());
        let ignored = |why| mtu.map(|mtu| format!("netdev {key}: ignoring MTU '{mtu}', {why}"));
        let Some(bridge) = nic.options.get("bridge") else {
            return Ok(ignored("no bridge configured"));
        };
        if nic.model != "virtio" {
            return Ok(ignored("not using VirtIO"));
        }
        // Only version 9 gives a NIC its bridge's MTU unasked.
        if mtu.is_none() && self.version == Pve::V8 {
            return Ok(None);
        }
        let most = self.bridge_mtu(host, bridge);
        let most = most.ok_or_else(|| format!("bridge '{bridge}' does not exist"))?;
        match mtu {
            Some(mtu @ 2..576) => Err(format!(
                "netdev {key}: MTU '{mtu}' is smaller than the IP minimum MTU '576'"
            )),
            Some(mtu) if mtu > most => Err(format!(
                "netdev {key}: MTU '{mtu}' is bigger than the bridge MTU '{most}' - adjust the MTU for the network \
                 device in the VM configuration, while ensuring that the bridge is configured as desired."
            )),
            _ => Ok(None),
        }
    }

    pub(super) fn attach_tap(
        &self,
        host: &str,
        vmid: u32,
        key: &str,
        nic: &Nic,
    ) -> Result<(), ScriptFailure> {
        let Some(bridge) = nic.options.get("bridge") else {
            return Ok(());
        };
        if self.bridge_mtu(host, bridge).is_none() {
            let output = format!("bridge '{bridge}' does not exist");
            return Err(ScriptFailure {
                output,
                status: 512,
            });
        }
        let name = tap_name(vmid, key).replace("tap", "fwbr");
        if property::is_on(&nic.options, "firewall") && name.len() > LONGEST_INTERFACE {
            let output = format!(
                "failed to create interface '{name}' - the interface name {name} is too long"
            );
            return Err(ScriptFailure {
                output,
                status: 65280,
            });
        }
        Ok(())
    }

    /// Whether a running VM takes the change. The old NIC goes before the new one is checked.
    pub(super) fn hotplug_nic(
        &mut self,
        vmid: u32,
        key: &str,
        new: Option<&str>,
        cause: Cause,
    ) -> Result<bool, String> {
        let vm = &self.vms[&vmid];
        let host = vm.host.clone();
        let old = vm.config.get(key).and_then(|old| Nic::of(key, old));
        let new = new.and_then(|new| Nic::of(key, new));
        let loss = vm
            .running
            .as_ref()
            .and_then(|run| run.lost_nics.get(key))
            .copied();
        if let (Some(old), Some(new)) = (&old, &new)
            && !old.needs_replug(new)
        {
            if !old.differs(new, &["bridge", "tag", "trunks", "firewall"]) {
                return Ok(true);
            }
            if loss == Some(Loss::Unplugged) {
                return Err(format!(
                    "can't enslave '{}' to '{}'",
                    tap_name(vmid, key),
                    new.options["bridge"]
                ));
            }
            if old.differs(new, &["bridge", "tag"]) {
                self.report_unplug(vmid, cause);
            }
            self.set_loss(vmid, key, Some(Loss::Detached));
            self.attach_tap(&host, vmid, key, new)
                .map_err(|failure| failure.output)?;
            self.set_loss(vmid, key, None);
            return Ok(true);
        }
        if !vm.hotplugs("network") {
            return Ok(false);
        }
        if old.is_some() && loss != Some(Loss::Unplugged) {
            // Asking is the risk, whether or not the guest obeys.
            self.report_unplug(vmid, cause);
            self.check_ejects(vmid, key)?;
            self.set_loss(vmid, key, Some(Loss::Unplugged));
        }
        if let Some(new) = &new {
            self.attach_tap(&host, vmid, key, new).map_err(|ScriptFailure { status, .. }| {
                format!("VM {vmid} qmp command 'netdev_add' failed - network script {SCRIPTS}/pve-bridge-hotplug failed with status {status}")
            })?;
            self.check_mtu(&host, key, new)?;
        }
        self.set_loss(vmid, key, None);
        Ok(true)
    }

    fn report_unplug(&mut self, vmid: u32, cause: Cause) {
        if let Some(guest) = self.vms[&vmid]
            .running
            .as_ref()
            .and_then(|run| run.guest.as_ref())
        {
            self.notices.push(Notice::NicUnplugged {
                disk: guest.disk,
                cause,
            });
        }
    }

    fn set_loss(&mut self, vmid: u32, key: &str, loss: Option<Loss>) {
        if let Some(run) = self.run_mut(vmid) {
            match loss {
                Some(loss) => run.lost_nics.insert(key.to_owned(), loss),
                None => run.lost_nics.remove(key),
            };
        }
    }
}
