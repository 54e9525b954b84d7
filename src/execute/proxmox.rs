//! Writes to VMs and HA, each after a fresh look at what it is about to change.

use super::{Done, OnProxmox, not_yet};
use crate::clients::proxmox::Power;
use crate::model::{Edit, HaRule, LiveVm, Mark, Notes, Setback, VmAt};

impl OnProxmox<'_> {
    /// The VM as it is now, provided that it still carries the mark that was observed and nobody has taken hold of it.
    async fn recheck(&self, vm: &VmAt) -> Result<LiveVm, Setback> {
        let live =
            self.0.vm(&vm.host, vm.vmid).await?.ok_or_else(|| not_yet(format!("the VM has left {}", vm.host)))?;
        if live.mark.is_none() || live.mark != vm.notes.mark::<Mark>() {
            return Err(not_yet("the VM's mark has changed"));
        }
        if live.value("lock").is_some() || live.is_tagged_hold() {
            return Err(not_yet("someone has taken hold of the VM"));
        }
        Ok(live)
    }

    pub(super) async fn edit(&self, edit: &Edit) -> Done {
        let live = self.recheck(&edit.vm).await?;
        // Values are merged with what was observed, whereas a mark goes in beside whatever people have written since.
        if live.digest != edit.vm.digest && !(edit.set.is_empty() && edit.revert.is_empty()) {
            return Err(not_yet("the VM's config has changed"));
        }
        let notes =
            edit.mark.as_ref().filter(|mark| live.mark.as_ref() != Some(mark)).map(|mark| live.notes.with_mark(mark));
        Ok(self.0.edit(&VmAt::from(&live), notes, &edit.set, &edit.revert).await?)
    }

    pub(super) async fn edit_all(&self, edits: &[Edit]) -> Done {
        for edit in edits {
            self.edit(edit).await?;
        }
        Ok(())
    }

    pub(super) async fn power(&self, vm: &VmAt, power: Power) -> Done {
        self.recheck(vm).await?;
        if self.0.is_running(&vm.host, vm.vmid).await? == matches!(power, Power::Start) {
            return Err(not_yet("the VM's state has changed"));
        }
        Ok(self.0.power(vm, power).await?)
    }

    /// The digest covers the list of disks, which the planner has checked.
    pub(super) async fn destroy(&self, vm: &VmAt) -> Done {
        if self.recheck(vm).await?.digest != vm.digest {
            return Err(not_yet("the VM's config has changed"));
        }
        Ok(self.0.destroy(vm).await?)
    }

    pub(super) async fn add_ha_resource(&self, vm: &VmAt, notes: &Notes) -> Done {
        self.recheck(vm).await?;
        if !self.0.is_running(&vm.host, vm.vmid).await? {
            return Err(not_yet("the VM has stopped, and HA would start it"));
        }
        Ok(self.0.add_ha_resource(vm.vmid, notes).await?)
    }

    pub(super) async fn create_ha_rule(&self, rule: &HaRule) -> Done {
        // Proxmox counts the hosts that the HA manager has seen, and that starts only with the first resource.
        if self.0.ha_hosts().await? < rule.resources.len() {
            return Err(not_yet("the HA manager has not listed the hosts yet"));
        }
        Ok(self.0.create_ha_rule(rule).await?)
    }
}
