//! Bringing up a VM that a power cycle of kedge's has left off. The same for nodes and plain VMs.
//!
//! Git manages only the keys that it declares, so a revert alone would leave a key that the bad
//! commit added. The mark therefore holds what was replaced, and that goes back first.

use kedge_model::{
    AnyMark, ColdStart, Edit, HaState, Next, Operator, Properties, ProxmoxStep, Settings,
    StepError, StepErrorKind, TakesEffect, VmKey, is_drive,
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
    /// The record of a power cycle that writes `set`.
    pub fn cold_start(&self, set: &Settings) -> ColdStart {
        self.noting(ColdStart::default(), set)
    }

    fn noting(&self, mut record: ColdStart, set: &Settings) -> ColdStart {
        record.hardware = settings::hardware_digest(self.guest);
        for key in set.keys() {
            let known = VmKey::of(key);
            // Taking a drive back could lose a volume, and free text may be secret.
            if known.takes_effect == TakesEffect::OnColdStart
                && !is_drive(key)
                && !known.is_free_text
            {
                let live = self.vm.active.get(key).map(ToString::to_string);
                record.replaced.entry(key.clone()).or_insert(live);
            }
        }
        record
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
        let set = self.startable_settings();
        if !set.is_empty() || record.resets_ha {
            let record = ColdStart {
                resets_ha: false,
                ..self.noting(record.clone(), &set)
            };
            let edit = Edit {
                set,
                ..Edit::mark(self.vm, (left_off.mark_with)(record))
            };
            return Outcome::Next(Ok(edit.step("set the hardware and address")));
        }
        if proxmox_state.is_left_to_ha(vmid) {
            return Outcome::LeftToHa;
        }
        Outcome::Next(Ok(ProxmoxStep::StartVm(self.vm.into()).into()))
    }

    /// After a resume, what a person has set on the VM stays.
    fn begin_again(&self, left_off: &LeftOff) -> Next {
        let old = left_off.record;
        let record = ColdStart {
            hardware: settings::hardware_digest(self.guest),
            resets_ha: old.resets_ha || self.provisioner.proxmox_state.is_in_ha_error(self.vm.vmid),
            ..old.clone()
        };
        let is_new = record.hardware != old.hardware;
        let mut edit = Edit::mark(self.vm, (left_off.mark_with)(record));
        if !is_new {
            return Ok(edit.step("lift the halt"));
        }
        for (key, value) in &old.replaced {
            match value {
                Some(value) => {
                    edit.set.insert(key.clone(), Properties::parse(key, value));
                }
                None if self.vm.device(key).is_some() => edit.delete.push(key.clone()),
                None => {}
            }
        }
        Ok(edit.step("put back the hardware that it last ran with"))
    }

    fn set_ha_state(&self, state: HaState) -> Outcome {
        Outcome::Next(Ok(ProxmoxStep::SetHaState {
            vm: self.vm.into(),
            state,
        }
        .into()))
    }
}
