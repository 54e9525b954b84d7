//! A node on its own: from power to running services.

use std::sync::Arc;
use std::time::Duration;

use super::config::Config;
use super::machine::{Boot, EtcdService, InjectedFailures, Machine, Phase, Process};
use crate::guests::timeline::{Timeline, Wait};
use crate::guests::{Faults, GuestFault, Guests};
use crate::hardware::{Cause, DiskId, FromGuest};

/// A boot that still waits for a service which will never start fails by then, and the node
/// reboots.
const BOOT_TIMEOUT: Duration = Duration::from_secs(70 * 60);

impl Guests {
    pub(crate) fn start_boot(&mut self, id: DiskId) {
        let Some(machine) = self.machines.get_mut(&id) else {
            return;
        };
        let name = &machine.hardware.hostname;
        let disk = &mut machine.disk;
        *self.stats.reboots.entry(name.clone()).or_default() += u64::from(machine.has_booted);
        machine.has_booted = true;
        if let Some(previous) = disk.fallback.take()
            && self
                .faults
                .take(&GuestFault::UpgradeReverts { node: name.clone() })
        {
            disk.previous = Some(std::mem::replace(&mut disk.image, previous));
        }
        // Defaults, such as the manifests' images, belong to the version that reads the config.
        if let Some(config) = &mut disk.config
            && let Ok(reread) = self
                .parser
                .parse(config.text.as_bytes(), disk.image.version.minor())
        {
            *config = reread;
        }
        machine.boot = Some(Boot {
            serial: self.timeline.random(),
            id: self.timeline.uuid(),
            started: self.timeline.now(),
            image: disk.image.clone(),
            hostname: name.as_str().into(),
            node_name: name.as_str().into(),
            lacks_agent_port: self.registry.has_agent(&disk.image)
                && !machine.hardware.has_agent_port,
            phase: Phase::Kernel,
            config: None,
            config_version: 0,
            configured: self.timeline.now(),
            kubelet_configured: self.timeline.now(),
            log: String::new(),
            first_config: None,
            trial: None,
            sealed: false,
            signer: None,
            failures: InjectedFailures::default(),
            outages: 0,
            etcd: EtcdService::Waiting,
            kubelet: None,
            static_pods: Default::default(),
            manifests_created: None,
            pulled: Default::default(),
            pull_ends: Default::default(),
            installing: None,
            sequence: None,
        });
    }

    /// From an ISO, the first config installs the image that it names, and the node boots that. If
    /// the image cannot be pulled, the node is back in maintenance mode.
    pub(crate) fn install_first(&mut self, id: DiskId, config: Arc<Config>) {
        let reference = config.documents.setting(
            "UnattendedInstallConfig",
            "/installer/image",
            "/machine/install/image",
        );
        if let Some(image) = reference
            .as_str()
            .and_then(|reference| self.registry.pull(reference).ok()?)
        {
            self.outbox.push(FromGuest::Installed {
                disk: id,
                image: image.clone(),
            });
            let machine = self.machine_mut(id);
            machine.disk.image = image;
            machine.disk.config = Some(config);
            machine.disk.is_uninstalled = false;
            machine.disk.is_for_uefi = Some(machine.hardware.is_uefi);
            machine.has_booted = false;
        }
        self.start_boot(id);
    }

    pub(crate) fn run_machines(&mut self) {
        let mut leaving = Vec::new();
        let mut timed_out = Vec::new();
        for (disk, machine) in &mut self.machines {
            machine.run(&mut self.timeline, &self.faults);
            if machine.is_leaving() {
                leaving.push(*disk);
            } else if machine.has_boot_timed_out(&mut self.timeline) {
                timed_out.push(*disk);
            }
        }
        for disk in timed_out {
            self.reboot(disk, Cause::Fault);
        }
        for disk in leaving {
            self.run_sequence(disk);
        }
    }
}

impl Machine {
    fn has_boot_timed_out(&self, timeline: &mut Timeline) -> bool {
        self.boot.as_ref().is_some_and(|boot| {
            let is_stuck = boot.etcd == EtcdService::JoinTimedOut
                || (boot.runs_services() && boot.lacks_agent_port);
            is_stuck && timeline.timed_out(boot.serial, Wait::BootDeadline, BOOT_TIMEOUT)
        })
    }

    fn run(&mut self, timeline: &mut Timeline, faults: &Faults) {
        let Some(boot) = &mut self.boot else { return };
        let mut changed = false;
        match boot.phase {
            // Firmware that has taken Talos's keys boots nothing unsigned.
            Phase::Kernel
                if self.hardware.image.has_secure_boot && !self.disk.image.has_secure_boot => {}
            Phase::Kernel if self.disk.is_for_uefi == Some(!self.hardware.is_uefi) => {}
            Phase::Kernel if !self.disk.blank && timeline.elapsed(boot.serial, Wait::Kernel) => {
                // The disk image has a boot loader for each firmware, and its first boot deletes
                // the other.
                if boot.since(10) && !self.disk.is_uninstalled {
                    self.disk.is_for_uefi = Some(self.hardware.is_uefi);
                }
                boot.phase = Phase::Maintenance;
                if let Some(config) = &self.disk.config {
                    boot.activate(config.clone(), &self.hardware, timeline.now());
                    boot.phase = Phase::Mounting;
                }
                changed = true;
            }
            Phase::Configuring if timeline.elapsed(boot.serial, Wait::FirstConfig) => {
                boot.phase = Phase::Mounting
            }
            Phase::Mounting if timeline.elapsed(boot.serial, Wait::Mount) => {
                boot.phase = Phase::Services
            }
            Phase::Services if boot.services_are_healthy() => boot.phase = Phase::Running,
            _ => {}
        }
        if let Some(trial) = boot
            .trial
            .take_if(|trial| timeline.timed_out(trial.serial, Wait::Deadline, trial.timeout))
        {
            boot.activate(trial.previous, &self.hardware, timeline.now());
            changed = true;
        }
        if let Some(Some(image)) = boot
            .installing
            .take_if(|_| timeline.elapsed(boot.serial, Wait::Install))
        {
            boot.log_install(&format!("installation of {} complete", image.version));
            // There are two slots, so a second install before the reboot takes that of the running
            // image.
            self.disk.fallback = Some(std::mem::replace(&mut self.disk.image, image));
            self.disk.previous = self.disk.fallback.clone();
        }
        if boot.runs_services() {
            boot.run_kubelet(timeline);
            boot.run_static_pods(timeline);
        }
        if changed {
            self.apply_faults(faults);
        }
    }
}

impl Boot {
    /// machined logs each line that the installer prints.
    pub(super) fn log_install(&mut self, line: &str) {
        let fields = serde_json::json!({"service": "lifecycle", "message": format!("{line}\n")});
        self.log += &format!("INFO upgrade progress {fields}\n");
    }

    fn run_kubelet(&mut self, timeline: &mut Timeline) {
        let Some(config) = &self.config else { return };
        match &mut self.kubelet {
            Some(kubelet) if kubelet.component.fingerprint == config.kubelet.fingerprint => {
                kubelet.ready = kubelet.ready || timeline.elapsed(self.serial, Wait::KubeletStart);
            }
            slot => {
                if timeline.elapsed(self.serial, Wait::KubeletStop) {
                    let component = config.kubelet.clone();
                    let serial = timeline.random();
                    let started = timeline.now();
                    *slot = Some(Process {
                        serial,
                        component,
                        config_version: 0,
                        started,
                        crashes: false,
                        crashing_since: None,
                        ready: false,
                    });
                }
            }
        }
    }

    fn run_static_pods(&mut self, timeline: &mut Timeline) {
        let kubelet = self.kubelet_is_healthy();
        let etcd = self.etcd_is_healthy();
        if !kubelet || !self.is_control_plane() {
            return;
        }
        let Some(config) = &self.config else { return };
        for ((index, pod), wanted) in (0..).zip(&mut self.static_pods).zip(&config.control_plane) {
            let wanted = if self.etcd != EtcdService::Left {
                wanted.as_ref()
            } else {
                None
            };
            match (&mut pod.running, wanted) {
                (Some(running), Some(_)) if running.config_version == pod.config_version => {
                    running.crashing_since = running
                        .crashes
                        .then(|| running.crashing_since.unwrap_or(timeline.now()));
                    let starts = etcd && !running.crashes;
                    running.ready = running.ready
                        || starts && timeline.elapsed(self.serial, Wait::StaticPodStart(index));
                }
                (None, None) => {}
                (None, Some(_)) if !etcd => {}
                (slot, wanted) => {
                    let is_replaced = slot.is_some() && wanted.is_some();
                    let wait = if is_replaced {
                        Wait::StaticPodPoll(index)
                    } else {
                        Wait::StaticPodStop(index)
                    };
                    if timeline.elapsed(self.serial, wait) {
                        *slot = wanted.map(|component| Process {
                            serial: timeline.random(),
                            component: component.clone(),
                            config_version: pod.config_version,
                            started: timeline.now(),
                            crashes: index == 0 && self.failures.api_server,
                            crashing_since: None,
                            ready: false,
                        });
                    }
                }
            }
        }
    }
}
