//! Bringing up a VM that a power cycle of kedge's has left off. The same for nodes and plain VMs.

use kedge_model::{
    AnyMark, ColdStart, Edit, HaState, Next, Operator, ProxmoxStep, StepError, StepErrorKind, Wait,
};

use super::{VmDiff, settings};

#[expect(
    clippy::large_enum_variant,
    reason = "it is matched at once, and never stored"
)]
pub enum Outcome {
    Next(Next),
    /// The HA manager is at work on it.
    LeftToHa,
    /// It does not start, for this reason.
    Failed(String),
}

/// What the caller knows of the power cycle.
pub struct LeftOff<'a> {
    pub record: &'a ColdStart,
    /// A halt of it has been lifted.
    pub is_resumed: bool,
    pub last_error: Option<&'a StepError>,
    /// Gives the VM's mark with this record, and without a halt.
    pub mark_with: &'a dyn Fn(ColdStart) -> AnyMark,
}

impl VmDiff<'_> {
    /// The record of a power cycle that is about to begin.
    pub fn cold_start(&self) -> ColdStart {
        ColdStart {
            hardware: settings::hardware_digest(self.guest),
            resets_ha: false,
        }
    }

    pub fn bring_up(&self, left_off: &LeftOff) -> Outcome {
        let proxmox_state = self.provisioner.proxmox_state;
        let vmid = self.vm.vmid;
        let is_in_ha_error = proxmox_state.is_in_ha_error(vmid);
        let record = left_off.record;
        if left_off.is_resumed || record.hardware != settings::hardware_digest(self.guest) {
            return Outcome::Next(self.begin_again(left_off));
        }
        if proxmox_state.is_frozen_in_ha(vmid) {
            return Outcome::Next(Err(Operator::HaFrozen(self.guest.name.clone()).into()));
        }
        if record.resets_ha {
            // Only `disabled` leaves the error state, and `stopped` keeps the VM off while it gets
            // its settings.
            let is_disabled = proxmox_state.ha_state(vmid) == Some(&HaState::Disabled);
            match (is_in_ha_error, is_disabled) {
                (true, false) => return self.set_ha_state(HaState::Disabled),
                (true, true) => return Outcome::LeftToHa,
                (false, true) => return self.set_ha_state(HaState::Stopped),
                (false, false) => {}
            }
        } else if is_in_ha_error {
            let why = self
                .vm
                .start_failure
                .as_deref()
                .unwrap_or("its start tasks say why");
            return Outcome::Failed(format!("the HA manager has given up on it: {why}"));
        }
        if let Some(error) = left_off.last_error
            && matches!(
                error.kind,
                StepErrorKind::NotStarted | StepErrorKind::Invalid
            )
        {
            return Outcome::Failed(error.reason.clone());
        }
        // It has failed to start with what it has, and what Git wants may soon be possible.
        if self.vm.start_failure.is_some()
            && let Err(wait @ Wait::Dependency(_)) = self.check_host_fits()
        {
            return Outcome::Next(Err(wait));
        }
        let diff = self.startable_settings();
        if !diff.writes_nothing() || record.resets_ha {
            let edit = self.edit(Some((left_off.mark_with)(self.cold_start())), diff);
            return Outcome::Next(Ok(edit.step("set the hardware and address")));
        }
        if proxmox_state.is_left_to_ha(vmid) {
            return Outcome::LeftToHa;
        }
        Outcome::Next(Ok(ProxmoxStep::StartVm(self.vm.into()).into()))
    }

    fn begin_again(&self, left_off: &LeftOff) -> Next {
        let old = left_off.record;
        let record = ColdStart {
            resets_ha: old.resets_ha || self.provisioner.proxmox_state.is_in_ha_error(self.vm.vmid),
            ..self.cold_start()
        };
        let purpose = if record.hardware == old.hardware {
            "lift the halt"
        } else {
            "retry with the new hardware"
        };
        Ok(Edit::mark(self.vm, (left_off.mark_with)(record)).step(purpose))
    }

    fn set_ha_state(&self, state: HaState) -> Outcome {
        Outcome::Next(Ok(ProxmoxStep::SetHaState {
            vm: self.vm.into(),
            state,
        }
        .into()))
    }
}
