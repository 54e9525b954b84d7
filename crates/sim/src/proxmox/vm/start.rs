//! A cold start, which is the first to meet much that a config may hold.

use std::collections::BTreeMap;

use super::nic::{Nic, SCRIPTS, ScriptFailure, tap_name};
use super::pause::PRELAUNCH;
use super::{Run, Vm};
use crate::hardware::{Cause, ToGuest};
use crate::proxmox::job::{Job, TaskKind};
use crate::proxmox::{MAPPING, Notice, Proxmox, property};

impl Job {
    pub fn start(host: &str, vmid: u32, skip_lock: bool) -> Self {
        let host = host.to_owned();
        Self::new(TaskKind::Start, vmid).then(2, move |proxmox| {
            let vm = proxmox.vm(&host, vmid)?;
            if vm.is_template() {
                return Err("you can't start a vm if it's a template".to_owned());
            }
            // During a backup, a start only lets the QEMU that is there run.
            if vm.has_lock("backup") && vm.running.is_some() {
                if vm.qmp_status() == PRELAUNCH {
                    return proxmox.launch(&host, vmid);
                }
                proxmox.resume(vmid);
                return Ok(());
            }
            if !skip_lock {
                vm.check_lock()?;
            }
            if vm.running.is_some() {
                return Err(format!("VM {vmid} already running"));
            }
            proxmox.start_qemu(&host, vmid)?;
            proxmox
                .launch(&host, vmid)
                .inspect_err(|_| proxmox.power_off(vmid, Cause::Fault))
        })
    }
}

impl Proxmox {
    /// Leaves it paused. What was pending stays applied even if this fails.
    pub(super) fn start_qemu(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        self.apply_pending(vmid, Cause::Fault, |_| true);
        let vm = self.vm(host, vmid)?;
        self.check_volumes(host, vm)?;
        let warnings = self.check_arguments(host, vm)?;
        let output = self.qemu_errors(host, vmid, vm);
        for warning in warnings {
            self.warn(&warning);
        }
        if !output.is_empty() {
            for line in output {
                self.log(line);
            }
            return Err("start failed: QEMU exited with code 1".to_owned());
        }
        let since = self.now;
        let installs_agent = self.boots_with(vmid, b"qemu-guest-agent");
        let vm = self.vm_mut(host, vmid)?;
        vm.has_agent |= installs_agent;
        vm.seeded = vm.cloud_init_values();
        vm.running = Some(Run {
            since,
            boot_volume: None,
            guest: None,
            uplink: None,
            lost_nics: BTreeMap::new(),
            pause: Some(PRELAUNCH),
            is_silent: false,
        });
        Ok(())
    }

    /// Lets the CPUs of a QEMU that has just started run.
    pub(super) fn launch(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        let vm = self.vm(host, vmid)?;
        let mac = self.link(vm).map(|(mac, _)| mac);
        let uplink = vm
            .nics()
            .find(|(_, nic)| nic.mac == mac)
            .map(|(key, _)| key.to_owned());
        let (boot_volume, guest) = self.talos_guest(vmid).unzip();
        if let Some(guest) = &guest {
            if let Some(address) = guest.address.filter(|address| !address.is_loopback()) {
                return Err(format!(
                    "the simulator refuses {address}: a guest's address must be in 127.0.0.0/8"
                ));
            }
            self.notices
                .push(Notice::Guest(ToGuest::PowerOn(guest.clone())));
        }
        if let Some(run) = self.run_mut(vmid) {
            run.boot_volume = boot_volume;
            run.guest = guest;
            run.uplink = uplink;
            run.pause = None;
        }
        Ok(())
    }

    fn check_volumes(&self, host: &str, vm: &Vm) -> Result<(), String> {
        for (_, drive) in vm.drives() {
            let Some(storage) = drive.storage() else {
                continue;
            };
            self.check_active(&*self.storage(storage)?, host)?;
            let volume = self.volumes.get(&drive.volume);
            // A cloud-init drive is made again at each start.
            let exists = drive.is_cloud_init()
                || self.file(host, &drive.volume).is_some()
                || volume.is_some_and(|volume| volume.is_visible_from(host));
            if !exists {
                return Err(format!("volume '{}' does not exist", drive.volume));
            }
        }
        Ok(())
    }

    /// What Proxmox itself finds as it writes QEMU's command line. Gives the warnings.
    pub(super) fn check_arguments(&self, host: &str, vm: &Vm) -> Result<Vec<String>, String> {
        let is_q35 = vm
            .field("machine", "type")
            .is_some_and(|machine| machine.contains("q35"));
        for (key, value) in &vm.config {
            let family = property::family(key);
            if !matches!(family, "hostpci" | "usb") {
                continue;
            }
            let device = property::parse(value, "host");
            match device.get("mapping") {
                Some(name) if family == "hostpci" && name != MAPPING => {
                    return Err(format!("PCI device mapping not found for '{name}'"));
                }
                Some(name) if family == "usb" && !self.usb_mappings.contains_key(name) => {
                    return Err(format!("USB device mapping not found for '{name}'"));
                }
                _ => {}
            }
            if property::is_on(&device, "pcie") && !is_q35 {
                return Err("q35 machine model is not enabled".to_owned());
            }
        }
        let (cpus, _) = self.host_size(host);
        if vm.max_cpus() > cpus {
            return Err(format!("MAX {cpus} vcpus allowed per VM on this node"));
        }
        if vm.hotplugs("memory") && !property::is_on(&vm.config, "numa") {
            return Err("NUMA needs to be enabled for memory hotplug".to_owned());
        }
        let mut warnings = Vec::new();
        for (key, nic) in vm.nics() {
            warnings.extend(self.check_mtu(host, key, &nic)?);
        }
        Ok(warnings)
    }

    /// What QEMU prints before it exits, if it does.
    fn qemu_errors(&self, host: &str, vmid: u32, vm: &Vm) -> Vec<String> {
        if vm.cpus() > vm.max_cpus() {
            return vec![
                "kvm: Invalid CPU topology: maxcpus must be equal to or greater than smp"
                    .to_owned(),
            ];
        }
        for (key, nic) in vm.nics() {
            if let Err(ScriptFailure { output, status }) = self.attach_tap(host, vmid, key, &nic) {
                let tap = tap_name(vmid, key);
                let script = format!("{SCRIPTS}/pve-bridge");
                let netdev = format!(
                    "type=tap,id={key},ifname={tap},script={script},downscript={script}down"
                );
                return vec![
                    output,
                    format!(
                        "kvm: -netdev {netdev}: network script {script} failed with status {status}"
                    ),
                ];
            }
        }
        // Linux overcommits, but gives no single process more than there is.
        let (_, memory) = self.host_size(host);
        if vm.memory_mib() > memory >> 20 {
            return vec![
                "kvm: cannot set up guest memory 'pc.ram': Cannot allocate memory".to_owned(),
            ];
        }
        Vec::new()
    }
}

impl Vm {
    pub(super) fn nics(&self) -> impl Iterator<Item = (&str, Nic)> {
        self.config
            .iter()
            .filter_map(|(key, value)| Some((key.as_str(), Nic::of(key, value)?)))
    }
}
