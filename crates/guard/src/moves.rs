//! Does a host in maintenance stay empty, and does a move or a clean-up lose nothing?

use kedge_model::{LiveVm, PlainKind, VmSource};

use crate::write::Effect;
use crate::{Refusal, StepCheck};

impl StepCheck<'_> {
    pub(crate) fn check_move(&self) -> Result<(), Refusal> {
        let vm = |vmid| self.vm(vmid).ok_or(Refusal::NotObserved);
        match self.write.effect {
            Effect::Migrates(vmid, target) => {
                self.check_is_not_listed(target)?;
                // A guest stands still for a moment as it changes hosts.
                match self.nodes.in_vm(vmid) {
                    Some(node) => self.check_quorum_survives_restart(&node),
                    None => Ok(()),
                }
            }
            Effect::StartsVm => {
                for vmid in &self.write.vms {
                    // A power cycle that is under way is finished.
                    if vm(*vmid)?.power_cycle().is_none() {
                        self.check_is_not_listed(&vm(*vmid)?.host)?;
                    }
                }
                Ok(())
            }
            Effect::MovesDisk(vmid, slot) => {
                let disk = vm(vmid)?.active.get(slot);
                if disk.and_then(|disk| disk.owner()) != Some(vmid) {
                    return Err(Refusal::NotOurs(format!("the disk {slot} of VM {vmid}")));
                }
                match self.nodes.in_vm(vmid) {
                    Some(node) => self.check_peers_are_up(&node),
                    None => Ok(()),
                }
            }
            Effect::RemovesTemplate(vmid, image) => self.check_is_unused_template(vm(vmid)?, image),
            _ => Ok(()),
        }
    }

    fn check_is_not_listed(&self, host: &str) -> Result<(), Refusal> {
        let settings = self.input.scope.proxmox(self.input.desired);
        if settings.is_some_and(|settings| settings.maintenance.contains(host)) {
            return Err(Refusal::HostInMaintenance(host.to_owned()));
        }
        Ok(())
    }

    fn check_is_unused_template(&self, vm: &LiveVm, image: Option<&str>) -> Result<(), Refusal> {
        let desired = self.input.desired;
        let mark = vm
            .plain_mark_of(&desired.site, PlainKind::Template)
            .filter(|mark| vm.is_template() && image.is_none_or(|it| it.contains(&mark.name)))
            .ok_or_else(|| Refusal::NotOurs(format!("the template {}", vm.vmid)))?;
        let mut guests = desired
            .proxmox
            .values()
            .flat_map(|it| desired.guests_on(it));
        let is_wanted = guests.any(|(guest, _)| match &guest.source {
            VmSource::Template(vmid) => *vmid == vm.vmid,
            source => source.download().is_some_and(|it| it.name() == mark.name),
        });
        let has_linked_clone = self.proxmox_state.inventory.has_linked_clone.get(&vm.vmid);
        if is_wanted || has_linked_clone != Some(&Ok(false)) {
            return Err(Refusal::NotBeingRemoved(format!(
                "the template {}",
                vm.vmid
            )));
        }
        Ok(())
    }
}
