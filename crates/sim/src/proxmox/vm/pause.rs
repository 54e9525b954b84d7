//! Pausing a VM, and telling the guests when a running one cannot be reached.

use super::Run;
use super::nic::Nic;
use crate::proxmox::api::{Call, Reply};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::{Notice, Proxmox, property};

/// QEMU has started, and its CPUs have never run.
pub const PRELAUNCH: &str = "prelaunch";

impl Proxmox {
    pub fn suspend_vm(&mut self, call: &Call) -> Reply {
        let vmid = self.check_running(call)?;
        if call.flag("todisk") {
            return Err("the simulator does not suspend to disk".into());
        }
        let asked = call.clone();
        let job = Job::new(TaskKind::Pause, vmid).then(1, move |proxmox| {
            proxmox.check_lock_but_backup(&asked)?;
            proxmox.pause(vmid, false)
        });
        self.reply_with_task(call, job)
    }

    pub fn resume_vm(&mut self, call: &Call) -> Reply {
        let vmid = self.check_running(call)?;
        let asked = call.clone();
        let job = Job::new(TaskKind::Resume, vmid).then(1, move |proxmox| {
            proxmox.check_lock_but_backup(&asked)?;
            if proxmox.vms[&vmid].qmp_status() == PRELAUNCH {
                return proxmox.launch(asked.host(), vmid);
            }
            proxmox.resume(vmid);
            Ok(())
        });
        self.reply_with_task(call, job)
    }

    pub fn pause(&mut self, vmid: u32, by_io_error: bool) -> Result<(), String> {
        let run = self
            .run_mut(vmid)
            .ok_or_else(|| format!("VM {vmid} not running"))?;
        run.pause
            .get_or_insert(if by_io_error { "io-error" } else { "paused" });
        self.follow_silence(vmid);
        Ok(())
    }

    pub fn resume(&mut self, vmid: u32) {
        if let Some(run) = self.run_mut(vmid) {
            run.pause.take_if(|pause| *pause != PRELAUNCH);
        }
        self.follow_silence(vmid);
    }

    /// For guests that have forgotten every fault.
    pub fn repeat_silences(&mut self) {
        for vm in self.vms.values() {
            if let Some(run) = vm.running.as_ref().filter(|run| run.is_silent) {
                self.notices.extend(run.silence(true));
            }
        }
    }

    /// Call after a change to a running VM's pause or NICs.
    pub(super) fn follow_silence(&mut self, vmid: u32) {
        let Some(vm) = self.vms.get_mut(&vmid) else {
            return;
        };
        let Some(run) = &mut vm.running else {
            return;
        };
        let is_down = |key: &String| {
            let nic = vm.config.get(key).and_then(|value| Nic::of(key, value));
            run.lost_nics.contains_key(key)
                || nic.is_none_or(|nic| property::is_on(&nic.options, "link_down"))
        };
        let is_silent = run.pause.is_some() || run.uplink.as_ref().is_some_and(is_down);
        if std::mem::replace(&mut run.is_silent, is_silent) != is_silent {
            self.notices.extend(run.silence(is_silent));
        }
    }

    pub(super) fn run_mut(&mut self, vmid: u32) -> Option<&mut Run> {
        self.vms.get_mut(&vmid)?.running.as_mut()
    }

    /// Gives the vmid.
    pub(super) fn check_running(&self, call: &Call) -> Result<u32, String> {
        let vmid = call.vmid();
        match self.vm(call.host(), vmid)?.running {
            Some(_) => Ok(vmid),
            None => Err(format!("VM {vmid} not running")),
        }
    }

    fn check_lock_but_backup(&self, call: &Call) -> Result<(), String> {
        let vm = self.vm(call.host(), call.vmid())?;
        if call.flag("skiplock") || vm.has_lock("backup") {
            return Ok(());
        }
        vm.check_lock()
    }
}

impl Run {
    /// None for anything but Talos.
    pub(super) fn silence(&self, is_silent: bool) -> Option<Notice> {
        let node = self.guest.as_ref()?.hostname.clone();
        Some(Notice::Silence { node, is_silent })
    }
}
