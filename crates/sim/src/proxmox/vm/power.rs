//! Starting and stopping. Only a cold start applies what is pending and rebuilds the cloud-init
//! drive.

use super::pause::PRELAUNCH;
use crate::hardware::{Cause, ToGuest};
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error, Reply};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::{Notice, Proxmox};

const SHUTDOWN: u32 = 5;

impl Proxmox {
    pub fn start_vm(&mut self, call: &Call) -> Reply {
        let job = if self.ha.manages(call.vmid()) {
            Job::ha_start(call.vmid())
        } else {
            Job::start(call.host(), call.vmid(), call.flag("skiplock"))
        };
        self.reply_with_task(call, job)
    }

    pub fn stop_vm(&mut self, call: &Call) -> Reply {
        if call.flag("overrule-shutdown") && self.ha.manages(call.vmid()) {
            return Err(Error::field(
                "overrule-shutdown",
                "Not applicable for HA resources.",
            ));
        }
        self.stop_as(TaskKind::Stop, call)
    }

    pub fn shut_down_vm(&mut self, call: &Call) -> Reply {
        if !call.flag("forceStop") {
            self.check_not_paused(call.vmid())?;
        }
        self.stop_as(TaskKind::Shutdown, call)
    }

    /// The task ends once the VM is off. A second task, which the caller never hears of, starts it.
    pub fn reboot_vm(&mut self, call: &Call) -> Reply {
        let vmid = self.check_running(call)?;
        self.check_not_paused(vmid)?;
        let host = call.host().to_owned();
        let cause = call.caller.cause();
        self.notices.push(Notice::Guest(ToGuest::ShutdownAsked {
            vmid,
            ends: self.now + self.pace.scale(SHUTDOWN),
        }));
        let job = Job::new(TaskKind::Reboot, vmid).then(SHUTDOWN, move |proxmox| {
            proxmox.vm(&host, vmid)?.check_lock()?;
            proxmox.check_obeys(vmid)?;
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
        if let Some(run) = self.vms.get_mut(&vmid).and_then(|vm| vm.running.take()) {
            if run.is_silent {
                self.notices.extend(run.silence(false));
            }
            self.schedule_rounds();
        }
    }

    pub fn power_off(&mut self, vmid: u32, cause: Cause) {
        let Some(run) = self.vms.get_mut(&vmid).and_then(|vm| vm.running.take()) else {
            return;
        };
        self.notices
            .push(Notice::Guest(ToGuest::PowerOff { vmid, cause }));
        if run.is_silent {
            self.notices.extend(run.silence(false));
        }
    }

    /// One that an I/O error has stopped does not count here.
    fn check_not_paused(&self, vmid: u32) -> Result<(), String> {
        match self.vms.get(&vmid).map(|vm| vm.qmp_status()) {
            Some("paused" | PRELAUNCH) => Err("VM is paused - cannot shutdown".to_owned()),
            _ => Ok(()),
        }
    }

    /// A guest whose CPUs stand still never sees the power button.
    fn check_obeys(&self, vmid: u32) -> Result<(), String> {
        match self.vms[&vmid].running.as_ref().and_then(|run| run.pause) {
            Some(_) => Err("VM quit/powerdown failed - got timeout".to_owned()),
            None => Ok(()),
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
            Job::ha_start(vmid)
        } else {
            Job::start(&host, vmid, false)
        };
        self.spawn(&host, Caller::Root, job);
    }

    fn stop_as(&mut self, kind: TaskKind, call: &Call) -> Reply {
        let job = if self.ha.manages(call.vmid()) {
            let timeout = if kind == TaskKind::Stop {
                0
            } else {
                call.number("timeout").unwrap_or(60)
            };
            Job::ha_stop(call.vmid(), call.caller, timeout)
        } else {
            Job::stop(
                kind,
                call.host(),
                call.vmid(),
                call.caller.cause(),
                call.flag("skiplock"),
                kind == TaskKind::Stop || call.flag("forceStop"),
            )
        };
        self.reply_with_task(call, job)
    }
}

impl Job {
    /// Stopping a stopped VM succeeds.
    pub fn stop(
        kind: TaskKind,
        host: &str,
        vmid: u32,
        cause: Cause,
        skip_lock: bool,
        force: bool,
    ) -> Self {
        let host = host.to_owned();
        Self::new(kind, vmid).then(
            if kind == TaskKind::Stop { 1 } else { SHUTDOWN },
            move |proxmox| {
                let vm = proxmox.vm(&host, vmid)?;
                if !skip_lock && vm.running.is_some() {
                    vm.check_lock()?;
                }
                if !force {
                    proxmox.check_obeys(vmid)?;
                }
                proxmox.power_off(vmid, cause);
                Ok(())
            },
        )
    }
}
