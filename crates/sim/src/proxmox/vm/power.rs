//! Starting and stopping. Only a cold start applies what is pending and rebuilds the cloud-init
//! drive.

use super::Run;
use super::devices::Nic;
use crate::hardware::{Cause, ToGuest};
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Reply};
use crate::proxmox::worker::{Job, TaskKind};
use crate::proxmox::{MAPPING, Notice, Proxmox, property};

const SHUTDOWN: u32 = 5;

impl Proxmox {
    pub fn start_vm(&mut self, call: &Call) -> Reply {
        let job = if self.ha.manages(call.vmid()) {
            Job::ha_request(TaskKind::HaStart, call.vmid(), call.caller)
        } else {
            Job::start(call.host(), call.vmid(), call.flag("skiplock"))
        };
        self.reply_with_task(call, job)
    }

    pub fn stop_vm(&mut self, call: &Call) -> Reply {
        self.stop_as(TaskKind::Stop, call)
    }

    pub fn shut_down_vm(&mut self, call: &Call) -> Reply {
        self.stop_as(TaskKind::Shutdown, call)
    }

    /// The task ends once the VM is off. A second task, which the caller never hears of, starts it.
    pub fn reboot_vm(&mut self, call: &Call) -> Reply {
        let vmid = call.vmid();
        if self.vm(call.host(), vmid)?.running.is_none() {
            return Err(format!("VM {vmid} not running").into());
        }
        let host = call.host().to_owned();
        let cause = call.caller.cause();
        self.notices.push(Notice::Guest(ToGuest::ShutdownAsked {
            vmid,
            ends: self.now + self.pace.scale(SHUTDOWN),
        }));
        let job = Job::new(TaskKind::Reboot, vmid).then(SHUTDOWN, move |proxmox| {
            proxmox.vm(&host, vmid)?.check_lock()?;
            proxmox.power_off(vmid, cause);
            proxmox.after(1, move |proxmox| proxmox.start_as_root(vmid));
            Ok(())
        });
        self.reply_with_task(call, job)
    }

    pub fn rebuild_cloud_init(&mut self, call: &Call) -> Reply {
        let vm = self.vm_mut(call.host(), call.vmid())?;
        vm.check_lock()?;
        vm.seeded = vm.cloud_init_values();
        Ok(serde_json::Value::Null)
    }

    pub fn guest_powered_off(&mut self, vmid: u32) {
        if let Some(vm) = self.vms.get_mut(&vmid) {
            vm.running = None;
            self.schedule_rounds();
        }
    }

    pub fn power_off(&mut self, vmid: u32, cause: Cause) {
        if self
            .vms
            .get_mut(&vmid)
            .and_then(|vm| vm.running.take())
            .is_some()
        {
            self.notices
                .push(Notice::Guest(ToGuest::PowerOff { vmid, cause }));
        }
    }

    pub fn start_as_root(&mut self, vmid: u32) {
        let Some(host) = self
            .vms
            .get(&vmid)
            .map(|vm| vm.host.clone())
            .filter(|host| self.is_up(host))
        else {
            return;
        };
        let job = if self.ha.manages(vmid) {
            Job::ha_request(TaskKind::HaStart, vmid, Caller::Root)
        } else {
            Job::start(&host, vmid, false)
        };
        self.spawn(&host, Caller::Root, job);
    }

    fn stop_as(&mut self, kind: TaskKind, call: &Call) -> Reply {
        let job = if self.ha.manages(call.vmid()) {
            Job::ha_request(TaskKind::HaStop, call.vmid(), call.caller)
        } else {
            Job::stop(
                kind,
                call.host(),
                call.vmid(),
                call.caller.cause(),
                call.flag("skiplock"),
            )
        };
        self.reply_with_task(call, job)
    }

    fn power_on(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        let vm = self.vm(host, vmid)?;
        if vm.is_template() {
            return Err("you can't start a vm if it's a template".to_owned());
        }
        if vm.running.is_some() {
            return Err(format!("VM {vmid} already running"));
        }
        self.apply_pending(vmid, |_| true);
        let vm = self.vm(host, vmid)?;
        let mut nics = vm
            .config
            .iter()
            .filter_map(|(key, value)| Nic::of(key, value));
        nics.try_for_each(|nic| nic.check_bridge(&self.bridges(host)))?;
        for key in vm
            .config
            .keys()
            .filter(|key| property::family(key) == "hostpci")
        {
            let unknown = property::parse(&vm.config[key], "host")
                .remove("mapping")
                .filter(|name| name != MAPPING);
            unknown.map_or(Ok(()), |name| {
                Err(format!("PCI device mapping not found for '{name}'"))
            })?;
        }
        if let Some((_, iso)) = vm
            .drives()
            .find(|(_, drive)| drive.is_iso() && self.file(host, &drive.volume).is_none())
        {
            return Err(format!("volume '{}' does not exist", iso.volume));
        }
        for (_, drive) in vm
            .drives()
            .filter(|(_, drive)| drive.is_disk() && drive.storage().is_some())
        {
            let volume = self
                .volumes
                .get(&drive.volume)
                .filter(|volume| volume.is_visible_from(host));
            volume.ok_or_else(|| format!("volume '{}' does not exist", drive.volume))?;
        }
        let (boot_volume, hardware) = self.talos_guest(vmid).unzip();
        if let Some(address) = hardware
            .as_ref()
            .and_then(|guest| guest.address)
            .filter(|ip| !ip.is_loopback())
        {
            return Err(format!(
                "the simulator refuses {address}: a guest's address must be in 127.0.0.0/8"
            ));
        }
        self.notices.extend(
            hardware
                .clone()
                .map(|hardware| Notice::Guest(ToGuest::PowerOn(hardware))),
        );
        let since = self.now;
        let vm = self.vm_mut(host, vmid)?;
        vm.seeded = vm.cloud_init_values();
        vm.running = Some(Run {
            since,
            boot_volume,
            guest: hardware,
        });
        Ok(())
    }
}

impl Job {
    pub fn start(host: &str, vmid: u32, skip_lock: bool) -> Self {
        let host = host.to_owned();
        Self::new(TaskKind::Start, vmid).then(2, move |proxmox| {
            let vm = proxmox.vm(&host, vmid)?;
            if !skip_lock {
                vm.check_lock()?;
            }
            proxmox.power_on(&host, vmid)
        })
    }

    /// Stopping a stopped VM succeeds.
    pub fn stop(kind: TaskKind, host: &str, vmid: u32, cause: Cause, skip_lock: bool) -> Self {
        let host = host.to_owned();
        Self::new(kind, vmid).then(
            if kind == TaskKind::Stop { 1 } else { SHUTDOWN },
            move |proxmox| {
                let vm = proxmox.vm(&host, vmid)?;
                if !skip_lock {
                    vm.check_lock()?;
                }
                proxmox.power_off(vmid, cause);
                Ok(())
            },
        )
    }
}
