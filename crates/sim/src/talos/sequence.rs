//! What a node does after it has acknowledged a reboot, upgrade, reset or shutdown. No failure here
//! reaches the caller.

use std::collections::VecDeque;
use std::time::Duration;

use super::images::preflight;
use super::machine::{EtcdService, Phase};
use crate::guests::timeline::Wait;
use crate::guests::{GuestFault, Guests};
use crate::hardware::{Cause, DiskId, FromGuest, Image};
use crate::referee::Disruption;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Sequence {
    pub disruption: Disruption,
    cause: Cause,
    steps: VecDeque<Step>,
}

#[derive(Clone)]
pub enum Step {
    /// The call itself is still pulling the installer.
    Pull,
    Drain,
    LeaveEtcd,
    Stop,
    Install(Image),
    Wipe {
        state: bool,
        ephemeral: bool,
        system: bool,
    },
    Reboot,
    PowerOff,
}

impl Sequence {
    /// As MachineStatus names it, once the call has returned.
    pub fn stage(&self) -> Option<&'static str> {
        let stage = match self.disruption {
            Disruption::Reboot => "rebooting",
            Disruption::Upgrade => "upgrading",
            Disruption::Reset => "resetting",
            Disruption::PowerOff => "shutting down",
            Disruption::NicUnplug => "running",
        };
        (!matches!(self.steps.front(), Some(Step::Pull))).then_some(stage)
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.steps.front(), Some(Step::Drain))
    }
}

impl Guests {
    pub(crate) fn reboot(&mut self, disk: DiskId, cause: Cause) {
        self.begin(disk, Disruption::Reboot, cause, [Step::Stop, Step::Reboot]);
    }

    /// A node runs one sequence at a time, and only logs that it is locked.
    pub(super) fn begin(
        &mut self,
        disk: DiskId,
        disruption: Disruption,
        cause: Cause,
        steps: impl IntoIterator<Item = Step>,
    ) {
        let machine = &self.machines[&disk];
        if machine.is_leaving() {
            return;
        }
        let stuck = matches!(disruption, Disruption::Reboot | Disruption::Upgrade)
            && self.faults.has(&GuestFault::NeverReboots {
                node: machine.hardware.hostname.clone(),
            });
        self.judge_disruption(disk, disruption, cause);
        if let Some(boot) = &mut self.machine_mut(disk).boot {
            boot.sealed &= !stuck;
            boot.sequence = (!stuck).then(|| Sequence {
                disruption,
                cause,
                steps: steps.into_iter().collect(),
            });
        }
    }

    pub(super) fn run_sequence(&mut self, disk: DiskId) {
        let machine = &self.machines[&disk];
        let Some(boot) = &machine.boot else { return };
        let Some((step, cause)) = boot
            .sequence
            .as_ref()
            .and_then(|all| Some((all.steps.front()?.clone(), all.cause)))
        else {
            return;
        };
        let store = self
            .cluster_of(machine)
            .and_then(|cluster| cluster.etcd_cluster())
            .map(|etcd_cluster| &etcd_cluster.store);
        let done = match step {
            Step::Pull => self.timeline.elapsed(boot.serial, Wait::Pull),
            Step::Install(_) => self.timeline.elapsed(!boot.serial, Wait::Install),
            Step::Drain
                if store.is_some_and(|store| store.undrained(&machine.node_name()).is_some()) =>
            {
                self.timeline
                    .timed_out(boot.serial, Wait::DrainDeadline, DRAIN_TIMEOUT)
            }
            _ => self.timeline.elapsed(boot.serial, Wait::Step),
        };
        if done {
            let sequence = self
                .machine_mut(disk)
                .boot
                .as_mut()
                .and_then(|boot| boot.sequence.as_mut());
            if let Some(sequence) = sequence {
                sequence.steps.pop_front();
            }
            self.finish(disk, step, cause);
        }
    }

    fn finish(&mut self, disk: DiskId, step: Step, cause: Cause) {
        match step {
            Step::Pull | Step::Drain => {}
            // A failed sequence ends in a reboot.
            Step::LeaveEtcd => {
                if self.machines[&disk].disk.etcd.is_some() && self.leave_etcd(disk).is_err() {
                    self.start_boot(disk);
                }
            }
            Step::Stop => {
                if let Some(boot) = &mut self.machine_mut(disk).boot {
                    boot.phase = Phase::Stopped;
                    boot.etcd = EtcdService::Left;
                    boot.kubelet = None;
                    boot.static_pods = Default::default();
                    boot.installing = None;
                }
            }
            Step::Install(image) => {
                if self.run_installer(disk, &image).is_ok() {
                    let disk = &mut self.machine_mut(disk).disk;
                    disk.fallback = Some(std::mem::replace(&mut disk.image, image));
                    disk.previous = disk.fallback.clone();
                }
            }
            Step::Wipe {
                state,
                ephemeral,
                system,
            } => {
                if ephemeral {
                    self.judge_erasure(disk, cause);
                }
                let disk = &mut self.machine_mut(disk).disk;
                disk.config.take_if(|_| state);
                disk.etcd.take_if(|_| ephemeral);
                disk.uploaded_snapshot.take_if(|_| ephemeral);
                disk.has_served &= !state;
                disk.blank |= system;
            }
            Step::Reboot => self.start_boot(disk),
            Step::PowerOff => {
                let machine = self.machine_mut(disk);
                machine.boot = None;
                let vmid = machine.hardware.vmid;
                self.outbox.push(FromGuest::PoweredOff { vmid });
            }
        }
    }

    /// Whether the installer of `image` would succeed on this node.
    pub(super) fn run_installer(&mut self, disk: DiskId, image: &Image) -> Result<(), String> {
        self.judge_spread_of_image(disk, image);
        let machine = &self.machines[&disk];
        let running = machine
            .boot
            .as_ref()
            .map_or(&machine.disk.image, |boot| &boot.image);
        preflight(&running.version, &image.version)?;
        // The installer reads the config as its own version does, without the checks that need a
        // running node.
        if let Some(config) = machine.config() {
            super::validate::known_keys(&config.documents, image.version.minor())?;
        }
        if self.faults.take(&GuestFault::InstallFails {
            node: machine.hardware.hostname.clone(),
        }) {
            return Err("failed to install bootloader: no space left on device".to_owned());
        }
        Ok(())
    }
}
