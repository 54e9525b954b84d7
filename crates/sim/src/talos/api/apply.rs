//! ApplyConfiguration, whose modes mean something else in each version and in maintenance mode.

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use super::grpc::{Answer, Call, Reply};
use crate::guests::Guests;
use crate::hardware::{Cause, DiskId};
use crate::talos::config::Config;
use crate::talos::machine::{Boot, Phase, Trial};
use crate::talos::{diff, validate};
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use kedge_sys::wire::machine::{ApplyConfiguration, ApplyConfigurationRequest};

const TRIAL: Duration = Duration::from_secs(60);

pub fn configuration(guests: &mut Guests, call: &Call) -> Answer {
    guests
        .apply_configuration(call.disk, &call.request()?, Cause::Api)
        .map(Reply::unary)
}

impl Guests {
    pub(crate) fn apply_configuration(
        &mut self,
        disk: DiskId,
        request: &ApplyConfigurationRequest,
        cause: Cause,
    ) -> Result<ApplyConfiguration, Status> {
        let asked =
            Mode::try_from(request.mode).map_err(|_| Status::invalid_argument("incorrect mode"))?;
        let boot = self.boot_mut(disk);
        if boot.phase == Phase::Maintenance && !boot.since(13) {
            return self.apply_in_old_maintenance(disk, request, cause);
        }
        if boot.sealed && boot.since(12) {
            return Err(Status::failed_precondition(
                "configuration was already applied and node is rebooting",
            ));
        }
        boot.trial.take_if(|_| asked != Mode::Try);
        let boot = self.boot(disk);
        let config = self
            .parser
            .parse(&request.data, boot.minor())
            .map_err(Status::invalid_argument)?;
        let mode = resolve(asked, boot, &config)?;
        let mut details = match mode {
            Mode::Reboot => "Applied configuration with a reboot",
            Mode::Staged => "Staged configuration to be applied after the next reboot",
            _ => "Applied configuration without a reboot",
        }
        .to_owned();
        if request.dry_run {
            let diff = diff::between(boot.config.as_deref(), &config)
                .unwrap_or_else(|| "No changes.".to_owned());
            details = format!(
                "Dry run summary:\n{details} (skipped in dry-run).\nConfig diff:\n\n{diff}"
            );
        } else {
            if mode == Mode::Try {
                let timeout = request
                    .try_mode_timeout
                    .map_or(TRIAL, |given| given.try_into().unwrap_or_default());
                details += &format!(
                    "\nThe config is applied in 'try' mode and will be reverted in {timeout:?}"
                );
                // A second trial falls back to the first, not to what is on the disk.
                let previous = boot.config.clone();
                let serial = self.timeline.random();
                self.boot_mut(disk).trial = previous.map(|previous| Trial {
                    serial,
                    timeout,
                    previous,
                });
            }
            self.take_config(disk, config, mode, cause);
        }
        Ok(ApplyConfiguration {
            mode: mode.into(),
            mode_details: details,
            ..Default::default()
        })
    }

    /// Up to 1.12, maintenance mode is a server of its own.
    fn apply_in_old_maintenance(
        &mut self,
        disk: DiskId,
        request: &ApplyConfigurationRequest,
        cause: Cause,
    ) -> Result<ApplyConfiguration, Status> {
        if matches!(request.mode(), Mode::NoReboot | Mode::Staged) {
            let mode = request
                .mode()
                .as_str_name()
                .to_lowercase()
                .replace('_', "-");
            let why =
                format!("apply configuration --mode='{mode}' is not supported in maintenance mode");
            return Err(Status::unimplemented(why));
        }
        let config = self.parser.parse(&request.data, self.boot(disk).minor());
        let config = config.map_err(|why| {
            if validate::is_about_decoding(&why) {
                Status::unknown(format!("failed to parse config: {why}"))
            } else {
                Status::invalid_argument(format!("configuration validation failed: {why}"))
            }
        })?;
        let mut reply = ApplyConfiguration::default();
        if request.dry_run {
            reply.mode_details =
                "Dry run summary:\nNode is running in maintenance mode and has no config yet."
                    .into();
        } else {
            self.take_config(disk, config, Mode::NoReboot, cause);
        }
        Ok(reply)
    }

    fn take_config(&mut self, disk: DiskId, config: Arc<Config>, mode: Mode, cause: Cause) {
        if cause == Cause::Api {
            self.judge_config(disk, &config);
            self.judge_spread_of_config(disk, &config);
            if mode != Mode::Staged {
                self.judge_halt_and_window_on_config(disk, &config);
            }
        }
        if self.machines[&disk].disk.is_uninstalled {
            return self.install_first(disk, config);
        }
        if mode != Mode::Try {
            self.machine_mut(disk).disk.config = Some(config.clone());
        }
        match mode {
            Mode::Staged => {}
            Mode::Reboot => {
                self.boot_mut(disk).sealed = true;
                self.reboot(disk, cause);
            }
            _ => self.activate(disk, config, cause),
        }
    }

    fn activate(&mut self, disk: DiskId, config: Arc<Config>, cause: Cause) {
        let mut changed = self.machines[&disk].clone();
        if let Some(boot) = &mut changed.boot {
            boot.activate(config, &changed.hardware, self.timeline.now());
            if boot.phase == Phase::Maintenance {
                boot.phase = Phase::Configuring;
            }
        }
        changed.apply_faults(&self.faults);
        let loses_etcd = changed
            .online()
            .is_none_or(|boot| boot.is_control_plane() && boot.failures.etcd);
        if cause == Cause::Api
            && self.machines[&disk].is_serving()
            && (loses_etcd || !changed.is_serving())
        {
            if loses_etcd {
                self.judge_quorum(disk);
            }
            self.judge_outage(disk);
        }
        self.machine_mut(disk).boot = changed.boot;
    }
}

fn resolve(asked: Mode, boot: &Boot, new: &Config) -> Result<Mode, Status> {
    let active = boot.config.as_deref();
    let demands_reboot =
        !boot.since(14) && active.is_some_and(|old| old.demands_reboot != new.demands_reboot);
    match asked {
        Mode::Reboot if active.is_none() => Ok(Mode::NoReboot),
        Mode::Reboot if boot.since(14) => Err(Status::unimplemented(
            "the REBOOT mode is not supported, please use AUTO or NO_REBOOT modes instead",
        )),
        Mode::Auto => Ok(if demands_reboot {
            Mode::Reboot
        } else {
            Mode::NoReboot
        }),
        // As upstream's does, this error can hold secrets.
        Mode::NoReboot | Mode::Try if demands_reboot => Err(Status::invalid_argument(format!(
            "this config change can't be applied in immediate mode\ndiff:\n{}",
            diff::between(active, new).unwrap_or_default()
        ))),
        other => Ok(other),
    }
}
