//! Where a node is in its rollout, from its mark and its live state alone.

use kedge_model::{
    Attempt, Claim, ColdStart, Installed, Progress, RestartKind, StepErrorKind, Unhealthy, Wait,
};

use super::{LONGEST_BOOT, NodeRollout, QUEUED, is_under_way};
use crate::diff::ConfigDiff;
use crate::guest::VmDiff;

const MAX_ATTEMPTS: u32 = 3;

pub enum Phase<'a> {
    /// It is due, and has not been claimed.
    Queued,
    Draining(&'a Claim),
    /// This install or reboot is next.
    Drained(&'a Claim, RestartKind),
    /// The last call may still be taking effect.
    Rebooting(Progress),
    /// A power cycle has stopped its VM, and Proxmox has not started that again.
    PoweredOff(VmDiff<'a>, &'a ColdStart),
    /// It is up, and not healthy yet.
    Verifying(Unhealthy),
    /// It is due a config that needs no reboot, before the reboot or after it.
    Configuring(&'a ConfigDiff),
    VerifyingConfig,
    /// Nothing is left to do but to put it back into service.
    Healthy,

    /// A person is working on its VM.
    Held(Wait),
    /// Other work has claimed it.
    Yielding(Wait),
    /// It goes back into the queue, for the sake of another worker.
    GivingWay,
    /// The rollout is to halt, for this reason.
    Failed(&'a Claim, String),
    Halted,
    /// Git wants something else of it, or a person has resumed, and it is not fit to go back into
    /// service first.
    Superseded(&'a Claim),
    /// It has no claim, but a halt that was lifted, or a cordon whose claim went with a lost VM.
    Resuming,
}

impl Phase<'_> {
    /// As `status` shows it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Queued | Self::Yielding(_) | Self::GivingWay => QUEUED,
            Self::Draining(_) => "draining",
            Self::Drained(..) => "drained",
            Self::Rebooting(_) => "rebooting",
            Self::PoweredOff(..) => "powered off",
            Self::Verifying(_) | Self::VerifyingConfig => "verifying",
            Self::Configuring(_) => "configuring",
            Self::Healthy => "healthy",
            Self::Held(_) => "held",
            Self::Failed(..) => "failed",
            Self::Halted => "halted",
            Self::Superseded(_) => "superseded",
            Self::Resuming => "resuming",
        }
    }
}

impl<'a> NodeRollout<'a> {
    pub(super) fn phase(&self) -> Phase<'a> {
        let node = &self.node;
        if let Err(hold) = node.check_not_held() {
            return Phase::Held(hold);
        }
        if let Some(wait) = self.wait_for_other_claim() {
            return Phase::Yielding(wait);
        }
        if self.view.standing_halt(node).is_some() {
            return Phase::Halted;
        }
        let Some(claim) = &node.mark.claim else {
            return if is_under_way(node) && self.chore.is_none() {
                Phase::Resuming
            } else {
                Phase::Queued
            };
        };
        let was_halted = node.mark.halt.is_some();
        if let Some((vm_diff, attempt)) = self.diff.vm_diff.zip(claim.attempt.as_ref())
            && attempt.kind == RestartKind::PowerCycle
            && !vm_diff.vm.running
            && (was_halted || vm_diff.vm.start_failure.is_some() || !self.is_recent(attempt))
        {
            return Phase::PoweredOff(vm_diff, &attempt.cold_start);
        }
        if let Some(attempt) = &claim.attempt
            && !was_halted
            && !(claim.is_stop_unseen() && node.talos().is_none() && !self.is_recent(attempt))
            && let Some(phase) = self.phase_of_attempt(attempt)
        {
            return phase;
        }
        if was_halted || claim.target != self.target {
            return self.phase_of_outdated_claim(claim);
        }
        if self.gives_way(claim) {
            return Phase::GivingWay;
        }
        self.phase_of_claim(claim)
    }

    /// The call may still be taking effect.
    fn is_recent(&self, attempt: &Attempt) -> bool {
        let view = self.view;
        view.is_pending(attempt) || view.context.stepped_within(&self.key, view.ack_timeout())
    }

    /// None once the attempt is over: the node is on a new boot, or the call has had its time.
    fn phase_of_attempt(&self, attempt: &Attempt) -> Option<Phase<'a>> {
        let node = &self.node;
        let Some(talos) = node.talos() else {
            let why = match self.view.talos_health(node) {
                // An install takes no node down.
                Err(why) if attempt.kind == RestartKind::Install => why,
                _ => Unhealthy::NotBack(node.name().to_owned()),
            };
            return Some(Phase::Rebooting(Progress::Recovering(why)));
        };
        if self.diff.rebooted {
            return None;
        }
        if !talos.stage.is_running_or_booting() {
            let going_down = Unhealthy::NotRunning {
                node: node.name().to_owned(),
                stage: talos.stage.clone(),
            };
            return Some(Phase::Rebooting(Progress::Recovering(going_down)));
        }
        self.is_recent(attempt)
            .then_some(Phase::Rebooting(Progress::LastCallTakingEffect))
    }

    /// Git has changed, or a person has resumed. A healthy node goes back into service, and queues
    /// afresh.
    fn phase_of_outdated_claim(&self, claim: &'a Claim) -> Phase<'a> {
        let Self { view, node, .. } = self;
        if view.confirmed_health(node).is_ok() && self.installed(claim).is_none() {
            return Phase::Healthy;
        }
        let time_to_boot = LONGEST_BOOT.min(view.cluster.policy.health_timeout);
        let is_recent = claim
            .attempt
            .as_ref()
            .is_some_and(|attempt| view.context.elapsed(attempt.at) < time_to_boot);
        if self.diff.rebooted && is_recent && node.mark.halt.is_none() {
            return Phase::Rebooting(Progress::MayComeUp(node.name().to_owned()));
        }
        Phase::Superseded(claim)
    }

    /// A reboot is judged before anything more is done, so that a node which it broke is not
    /// rebooted again.
    fn phase_of_claim(&self, claim: &'a Claim) -> Phase<'a> {
        let diff = self.diff;
        if diff.rebooted {
            if let Some(reason) = self.fallback_reason(claim) {
                return Phase::Failed(claim, reason);
            }
            if let Err(unhealthy) = self.health() {
                // One that was down before may need both the reboot and the config.
                let may_mend = |config: &&ConfigDiff| {
                    claim.repairing && !config.is_inert && !self.has_config_failed()
                };
                let config = diff.config_without_reboot().filter(may_mend);
                return config.map_or(Phase::Verifying(unhealthy), Phase::Configuring);
            }
        }
        let has_config_failed = self.has_config_failed();
        if let Some(error) = self.view.context.step_error(&self.key) {
            // A config that the running Talos refuses may be meant for the new one.
            if error.kind == StepErrorKind::Invalid
                || (has_config_failed && diff.pending_image.is_none())
            {
                return Phase::Failed(claim, error.reason.clone());
            }
        }
        if let Some(kind) = self.restart_kind(claim) {
            return match &diff.network_trial {
                Some(network)
                    if matches!(kind, RestartKind::Reboot | RestartKind::PowerCycle)
                        && !has_config_failed =>
                {
                    Phase::Configuring(network)
                }
                _ if attempts(claim, kind) >= MAX_ATTEMPTS => {
                    Phase::Failed(claim, self.exhausted_reason(claim, kind))
                }
                _ if self.drain().is_done() => Phase::Drained(claim, kind),
                _ => Phase::Draining(claim),
            };
        }
        if let Some(config) = &diff.config {
            return Phase::Configuring(config);
        }
        if self.node.mark.unverified.is_some() {
            return Phase::VerifyingConfig;
        }
        match self.health() {
            Ok(()) => Phase::Healthy,
            Err(unhealthy) => Phase::Verifying(unhealthy),
        }
    }

    /// A node that has never joined need only answer, since it may need others to be fixed before
    /// it can join.
    fn health(&self) -> Result<(), Unhealthy> {
        if !self.node.has_joined() && self.node.talos().is_some() {
            return Ok(());
        }
        self.view.confirmed_health(&self.node)
    }

    /// What to say of a node that has rebooted into another image than the one it was given.
    fn fallback_reason(&self, claim: &Claim) -> Option<String> {
        self.diff.pending_image.as_ref()?;
        let expected = claim.attempt.as_ref()?.image.as_ref()?;
        Some(format!(
            "{} came back on Talos {}, not {expected}",
            self.node.name(),
            self.node.talos()?.image
        ))
    }

    fn exhausted_reason(&self, claim: &Claim, kind: RestartKind) -> String {
        let outcome = match kind {
            RestartKind::Install => "the new image was not installed on",
            _ if self.diff.rebooted => "rebooting did not change",
            _ => "no reboot happened on",
        };
        let why = self
            .view
            .context
            .step_error(&self.key)
            .map(|error| format!(": {}", error.reason))
            .unwrap_or_default();
        format!(
            "{outcome} {} in {} attempts{why}",
            self.node.name(),
            attempts(claim, kind)
        )
    }

    /// The node has rejected its config, or stopped answering under it.
    pub(super) fn has_config_failed(&self) -> bool {
        let error = self.view.context.step_error(&self.key);
        error.is_some_and(|error| {
            matches!(
                error.kind,
                StepErrorKind::Rejected | StepErrorKind::LostContact
            )
        })
    }

    /// What an install has left on disk for the next boot.
    pub(super) fn installed(&self, claim: &'a Claim) -> Option<&'a Installed> {
        if self.diff.rebooted {
            None
        } else {
            claim.installed.as_ref()
        }
    }

    /// None if nothing that is due takes an install or a reboot.
    fn restart_kind(&self, claim: &'a Claim) -> Option<RestartKind> {
        let diff = self.diff;
        if self.chore.is_some() {
            return diff.chore_restart;
        }
        let needs_install =
            diff.wanted_image
                .as_ref()
                .is_some_and(|wanted| match self.installed(claim) {
                    Some(Installed::Image(installed)) => !installed.satisfies(wanted),
                    Some(Installed::Uncertain) => true,
                    None => diff.pending_image.is_some(),
                });
        if needs_install {
            Some(if self.has_lifecycle_service() {
                RestartKind::Install
            } else {
                RestartKind::Upgrade
            })
        } else if diff.needs_power_cycle() {
            Some(RestartKind::PowerCycle)
        } else if diff.needs_reboot() {
            Some(RestartKind::Reboot)
        } else {
            None
        }
    }
}

/// How often this kind of restart has been tried under a claim.
pub fn attempts(claim: &Claim, kind: RestartKind) -> u32 {
    claim
        .attempt
        .as_ref()
        .filter(|attempt| attempt.kind == kind)
        .map_or(0, |attempt| attempt.count)
}
