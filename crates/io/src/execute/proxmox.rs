//! Writes to VMs and HA, each after a fresh read of what it is about to change.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{OnProxmox, StepResult, misplanned, retry, step_error};
use crate::clients::factory;
use crate::clients::proxmox::{Power, RunState};
use kedge_model::ProxmoxStep;
use kedge_model::{
    Affinity, Disarmed, Edit, HaRule, HaState, LiveVm, Notes, PAUSED_ON_REQUEST, StepError, VmAt,
};

/// The manager's rounds are 10 s apart.
const LONGEST_HA_ROUND: Duration = Duration::from_secs(30);

impl OnProxmox<'_> {
    pub(super) async fn run(&self, step: &ProxmoxStep) -> StepResult {
        let proxmox = self.client;
        let made = |is_made: bool| {
            is_made
                .then_some(())
                .ok_or_else(|| retry("the id has been taken meanwhile"))
        };
        match step {
            ProxmoxStep::CloneVm {
                vm,
                template,
                template_host,
            } => made(proxmox.clone_vm(vm, *template, template_host).await?),
            ProxmoxStep::CreateVm { vm, settings, .. } => {
                made(proxmox.create_vm(vm, settings).await?)
            }
            ProxmoxStep::MakeTemplate(vm) => self.make_template(vm).await,
            ProxmoxStep::Download {
                host,
                storage,
                download,
            } => {
                if let Some(schematic) = &download.schematic {
                    factory::register(self.connector, &self.settings.factory, schematic).await?;
                }
                proxmox
                    .download(host, storage, download)
                    .await
                    .map_err(step_error::of_download)
            }
            ProxmoxStep::CreatePool(pool) => Ok(proxmox.create_pool(pool).await?),
            ProxmoxStep::JoinPool { vm, pool } => self.join_pool(vm, pool).await,
            ProxmoxStep::LeavePool { vm, pool } => self.leave_pool(vm, pool).await,
            ProxmoxStep::CreateCephPool { host, name, pool } => {
                Ok(proxmox.create_ceph_pool(host, name, *pool).await?)
            }
            ProxmoxStep::ApplySdn(update) => self.apply_sdn(update).await,
            ProxmoxStep::UnlockSdn => self.abandon_sdn().await,
            ProxmoxStep::Migrate { vm, target } => self.migrate(vm, target).await,
            ProxmoxStep::Relocate(migration) => self.relocate(migration).await,
            ProxmoxStep::SetHaFailback { vm, is_on } => {
                self.recheck(vm).await?;
                Ok(proxmox.set_ha_failback(vm.vmid, *is_on).await?)
            }
            ProxmoxStep::ShutDownPlainVm(edit) => {
                self.edit(edit).await?;
                self.shut_down(edit).await
            }
            ProxmoxStep::MoveDisk { vm, slot, storage } => self.move_disk(vm, slot, storage).await,
            ProxmoxStep::DeleteImage { template, volume } => {
                self.delete_image(template, volume).await
            }
            ProxmoxStep::DeleteSeed {
                host,
                volume,
                owner,
            } => self.delete_seed(host, volume, owner.as_ref()).await,
            ProxmoxStep::DestroyTemplate(template) => self.destroy_template(template).await,
            ProxmoxStep::PowerCyclePlainVm(edit) => self.restart(edit).await,
            ProxmoxStep::ResizeDisk { vm, disk, gib } => self.resize(vm, disk, *gib).await,
            ProxmoxStep::StartVm(vm) => self
                .power(vm, Power::Start)
                .await
                .map_err(step_error::of_start),
            ProxmoxStep::StopVm(vm) => self.power(vm, Power::Stop).await,
            ProxmoxStep::DestroyVm(vm) => self.destroy(vm).await,
            ProxmoxStep::AddHaResource { vm, notes } => self.add_ha_resource(vm, notes).await,
            ProxmoxStep::RemoveHaResource(vmid) => Ok(proxmox.remove_ha_resource(*vmid).await?),
            ProxmoxStep::SetHaState { vm, state } => self.set_ha_state(vm, state).await,
            ProxmoxStep::CreateHaRule(rule) => self.create_ha_rule(rule).await,
            ProxmoxStep::UpdateHaRule(rule) => Ok(proxmox.update_ha_rule(rule).await?),
            ProxmoxStep::ReplaceHaRule(rule) => {
                proxmox.delete_ha_rule(&rule.name).await?;
                self.create_ha_rule(rule).await
            }
            ProxmoxStep::DeleteHaRule(name) => Ok(proxmox.delete_ha_rule(name).await?),
            ProxmoxStep::Unmark { vms, entries } => {
                self.describe(vms).await?;
                self.comment(entries).await
            }
        }
    }

    /// The VM as it is now, provided that it still carries the mark that was observed and nobody
    /// has taken hold of it.
    pub(super) async fn recheck(&self, vm: &VmAt) -> Result<LiveVm, StepError> {
        let live = self
            .client
            .vm(&vm.host, vm.vmid)
            .await?
            .ok_or_else(|| retry(format!("the VM has left {}", vm.host)))?;
        let mark = |notes: &Notes| notes.mark::<serde_json::Value>();
        if (live.mark.is_none() && live.plain_mark.is_none())
            || mark(&live.notes) != mark(&vm.notes)
        {
            return Err(retry("the VM's mark has changed"));
        }
        if live.hold().is_some() {
            return Err(retry("someone has taken hold of the VM"));
        }
        Ok(live)
    }

    pub(super) async fn edit(&self, edit: &Edit) -> StepResult {
        self.write(edit, false).await
    }

    /// Writes what a power cycle is about to bring in. One that `cuts_power` may find the VM paused
    /// by its own last attempt.
    pub(super) async fn edit_for_power_cycle(&self, edit: &Edit, cuts_power: bool) -> StepResult {
        let vm = edit.vm().ok_or_else(|| misplanned("VM"))?;
        let disarmed = self.client.ha_manager().await?.disarmed;
        if disarmed.is_some_and(|mode| mode != Disarmed::Ignore)
            && self.client.ha_resources().await?.contains_key(&vm.vmid)
        {
            return Err(retry(
                "HA has been disarmed, and would not start the VM again",
            ));
        }
        // The cluster's list shows that only after some seconds.
        if let RunState::Paused(why) = self.client.run_state(&vm.host, vm.vmid).await?
            && !(cuts_power && why == PAUSED_ON_REQUEST)
        {
            return Err(retry("the VM has been paused"));
        }
        self.write(edit, true).await
    }

    async fn write(&self, edit: &Edit, may_stay_pending: bool) -> StepResult {
        let vm = edit.vm().ok_or_else(|| misplanned("VM"))?;
        let live = self.recheck(vm).await?;
        // Values are merged with what was observed, whereas a mark goes in beside whatever people
        // have written since.
        let is_only_a_mark =
            edit.set.is_empty() && edit.revert.is_empty() && edit.delete.is_empty();
        if live.digest != vm.digest && !is_only_a_mark {
            return Err(retry("the VM's config has changed"));
        }
        if let Some(seed) = &edit.seed {
            self.upload_seed(&live.host, seed).await?;
        }
        let notes = edit.mark.as_ref().map(|mark| live.notes.with_mark(mark));
        let notes = notes.filter(|new| new.mark::<serde_json::Value>() != live.notes.mark());
        match self
            .client
            .edit(
                &VmAt::from(&live),
                notes.clone(),
                &edit.set,
                &edit.revert,
                &edit.delete,
            )
            .await
        {
            // Proxmox has stored all of it, and keeps pending what it could not hot-plug.
            Err(error) if may_stay_pending && error.says("hotplug problem") => Ok(()),
            // A mark announces an act. One that arrived unanswered would use the attempt up for
            // nothing.
            Err(error) if error.is_uncertain() => match notes {
                Some(notes)
                    if self
                        .recheck(&VmAt {
                            notes: notes.clone(),
                            ..vm.clone()
                        })
                        .await
                        .is_ok() =>
                {
                    Ok(())
                }
                _ => Err(error.into()),
            },
            written => Ok(written?),
        }
    }

    pub(super) async fn restart(&self, edit: &Edit) -> StepResult {
        self.edit_for_power_cycle(edit, false).await?;
        Ok(self
            .client
            .power(edit.vm().ok_or_else(|| misplanned("VM"))?, Power::Reboot)
            .await?)
    }

    pub(super) async fn make_template(&self, vm: &VmAt) -> StepResult {
        self.client.wait_for_tasks(&vm.host, "qmtemplate").await?;
        if self.recheck(vm).await?.is_template() {
            return Ok(());
        }
        Ok(self.client.make_template(vm).await?)
    }

    /// If the volume has that size already, Proxmox succeeds and keeps the old one in the config.
    /// Any write of the drive makes it look again.
    pub(super) async fn resize(&self, vm: &VmAt, slot: &str, gib: u64) -> StepResult {
        self.client.resize(vm, slot, gib).await?;
        let live = self.recheck(vm).await?;
        let Some(stale) = live
            .active
            .get(slot)
            .filter(|disk| disk.bytes() < Some(gib << 30))
        else {
            return Ok(());
        };
        let set = [(
            slot.to_owned(),
            stale.clone().with("size", format!("{gib}G")),
        )]
        .into();
        Ok(self
            .client
            .edit(&(&live).into(), None, &set, &[], &[])
            .await?)
    }

    pub(super) async fn join_pool(&self, vm: &VmAt, pool: &str) -> StepResult {
        self.recheck(vm).await?;
        Ok(self.client.join_pool(vm.vmid, pool).await?)
    }

    async fn leave_pool(&self, vm: &VmAt, pool: &str) -> StepResult {
        self.recheck(vm).await?;
        // A token that has its rights through the pool would lose the VM for good.
        self.client.require("/vms", "VM.Audit").await?;
        Ok(self.client.leave_pool(vm.vmid, pool).await?)
    }

    pub(super) async fn migrate(&self, vm: &VmAt, target: &str) -> StepResult {
        self.recheck(vm).await?;
        if !self.client.ha_manager().await?.in_maintenance.is_empty() {
            return Err(retry("a host has gone into maintenance"));
        }
        Ok(self.client.migrate(vm, target).await?)
    }

    pub(super) async fn power(&self, vm: &VmAt, power: Power) -> StepResult {
        self.recheck(vm).await?;
        if self.client.is_running(&vm.host, vm.vmid).await? == matches!(power, Power::Start) {
            return Err(retry("the VM's state has changed"));
        }
        Ok(self.client.power(vm, power).await?)
    }

    /// Until the manager has let go of the VM, it would start it again.
    pub(super) async fn bypass_ha(&self, vm: &VmAt) -> StepResult {
        self.client.set_ha_state(vm.vmid, &HaState::Ignored).await?;
        let began = Instant::now();
        while self.client.ha_manager().await?.services.contains(&vm.vmid) {
            if began.elapsed() > LONGEST_HA_ROUND {
                return Err(retry("the HA manager does not let go of the VM"));
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    pub(super) async fn shut_down(&self, edit: &Edit) -> StepResult {
        let vm = edit.vm().ok_or_else(|| misplanned("VM"))?;
        Ok(self.client.power(vm, Power::Shutdown).await?)
    }

    async fn delete_image(&self, template: &VmAt, volume: &str) -> StepResult {
        self.recheck_config(template).await?;
        Ok(self.client.delete_file(&template.host, volume).await?)
    }

    async fn destroy_template(&self, template: &VmAt) -> StepResult {
        // A full clone takes no lock that would stop this.
        self.client
            .wait_for_tasks(&template.host, "qmclone")
            .await?;
        self.client
            .wait_for_tasks(&template.host, "qmdestroy")
            .await?;
        self.destroy(template).await
    }

    /// The digest covers the list of disks, which the planner has checked.
    pub(super) async fn destroy(&self, vm: &VmAt) -> StepResult {
        self.recheck_config(vm).await?;
        Ok(self.client.destroy(vm).await?)
    }

    pub(super) async fn recheck_config(&self, vm: &VmAt) -> StepResult {
        if self.recheck(vm).await?.digest != vm.digest {
            return Err(retry("the VM's config has changed"));
        }
        Ok(())
    }

    pub(super) async fn add_ha_resource(&self, vm: &VmAt, notes: &Notes) -> StepResult {
        self.recheck(vm).await?;
        if !self.client.is_running(&vm.host, vm.vmid).await? {
            return Err(retry("the VM has stopped, and HA would start it"));
        }
        Ok(self.client.add_ha_resource(vm.vmid, notes).await?)
    }

    async fn set_ha_state(&self, vm: &VmAt, state: &HaState) -> StepResult {
        self.recheck(vm).await?;
        if *state != HaState::Started && self.client.is_running(&vm.host, vm.vmid).await? {
            return Err(retry("the VM has started, and HA would stop it"));
        }
        Ok(self.client.set_ha_state(vm.vmid, state).await?)
    }

    pub(super) async fn create_ha_rule(&self, rule: &HaRule) -> StepResult {
        // Proxmox counts the hosts that the HA manager has seen, and that starts only with the
        // first resource.
        if self.client.ha_manager().await?.hosts < rule.resources.len()
            && rule.affinity == Affinity::Apart
        {
            return Err(retry("the HA manager has not listed the hosts yet"));
        }
        Ok(self.client.create_ha_rule(rule).await?)
    }
}
