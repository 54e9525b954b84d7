//! What follows from the loss of a host or of the quorum.

use super::{Proxmox, property, statistics};
use crate::Refusal;
use crate::hardware::Cause;

const WATCHDOG: u32 = 60;
const HOST_BOOT: u32 = 60;

impl Proxmox {
    /// Whether a host's API answers. Connections made under another epoch are broken.
    pub fn api_epoch(&self, host: &str) -> Result<u64, Refusal> {
        if !self.is_up(host) {
            Err(Refusal::NoRoute)
        } else if self.faults.unreachable.contains(host) {
            Err(Refusal::Closed)
        } else {
            Ok(self.hosts[host].epoch)
        }
    }

    pub(super) fn cut_power(&mut self, name: &str) {
        let Some(host) = self
            .hosts
            .get_mut(name)
            .filter(|host| host.down_since.is_none())
        else {
            return;
        };
        host.down_since = Some(self.now);
        host.epoch += 1;
        self.kill_tasks_on(name);
        for vmid in self.vmids_on(name) {
            self.power_off(vmid, Cause::Fault);
        }
        self.after(statistics::LIFETIME, Self::schedule_rounds);
    }

    pub(super) fn boot_host(&mut self, name: &str) {
        self.faults.in_maintenance.remove(name);
        let Some(host) = self
            .hosts
            .get_mut(name)
            .filter(|host| host.down_since.is_some())
        else {
            return;
        };
        host.down_since = None;
        host.booted = self.now;
        self.reload_network(name);
        self.start_on_boot(name.to_owned());
    }

    /// A host starts its `onboot` VMs once it has quorum, and leaves those of HA to the manager.
    fn start_on_boot(&mut self, host: String) {
        if !self.is_up(&host) {
            return;
        }
        if !self.is_quorate() {
            self.ha.awaiting_quorum.insert(host);
            return;
        }
        for vmid in self.vmids_on(&host) {
            self.unlock(vmid, "backup");
            if property::is_on(&self.vms[&vmid].config, "onboot") && !self.ha.manages(vmid) {
                self.start_as_root(vmid);
            }
        }
    }

    pub(super) fn follow_quorum(&mut self, was_quorate: bool) {
        self.schedule_rounds();
        if self.is_quorate() {
            self.ha.quorum_lost_at = None;
            for host in std::mem::take(&mut self.ha.awaiting_quorum) {
                self.start_on_boot(host);
            }
        } else if was_quorate {
            let lost = Some(self.now);
            self.ha.quorum_lost_at = lost;
            self.after(WATCHDOG, move |proxmox| {
                if proxmox.ha.quorum_lost_at == lost {
                    for host in proxmox.ha_hosts() {
                        proxmox.reset_host(host);
                    }
                }
            });
        }
    }

    fn reset_host(&mut self, host: String) {
        self.cut_power(&host);
        self.after(HOST_BOOT, move |proxmox| {
            // Unless it has since been booted and cut off again.
            if proxmox.is_down_for(&host, HOST_BOOT) {
                let was_quorate = proxmox.is_quorate();
                proxmox.boot_host(&host);
                proxmox.follow_quorum(was_quorate);
            }
        });
    }
}
