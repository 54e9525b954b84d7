//! Keeping a VM off while its host is in maintenance, and what is undone once it runs again. Also
//! the shutdown of a plain VM, which needs no drain.

use kedge_model::{
    Action, Affinity, Approval, Cause, Change, Edit, Evacuation, Field, HaState, LiveVm, Next,
    Operator, Plan, Progress, Properties, ProxmoxStep, VmId, Wait,
};

use super::destination::Reason;
use super::migration::Stuck;
use super::{Maintenance, write};
use crate::guest::Provisioner;
use crate::own_vms::OwnVm;

/// Asked before a stopped VM is started.
pub fn check_may_run_there(provisioner: &Provisioner, name: &str, vm: &LiveVm) -> Result<(), Wait> {
    if provisioner.is_listed(&vm.host) {
        return Err(Operator::HostIsListed(vm.host.clone()).into());
    }
    if !vm.is_stopped_for_maintenance() {
        return Ok(());
    }
    check_no_host_is_unknown(provisioner)?;
    let proxmox_state = provisioner.proxmox_state;
    if proxmox_state.ha_state(vm.vmid).is_some()
        && proxmox_state
            .inventory
            .manager
            .in_maintenance
            .contains(&vm.host)
    {
        return Err(Operator::HaKeepsHostEmpty(vm.host.clone()).into());
    }
    check_ha_is_armed(provisioner, name, vm)
}

/// A slip in the name of a host that is being worked on must not fill it again.
pub(super) fn check_no_host_is_unknown(provisioner: &Provisioner) -> Result<(), Wait> {
    let mut listed = provisioner.settings.maintenance.iter();
    match listed.find(|host| !provisioner.proxmox_state.hosts.contains_key(*host)) {
        Some(host) => Err(Operator::UnknownHostIsListed(host.clone()).into()),
        None => Ok(()),
    }
}

/// In either mode, a disarmed manager would not record that the VM is to stop or to start.
pub(super) fn check_ha_is_armed(
    provisioner: &Provisioner,
    name: &str,
    vm: &LiveVm,
) -> Result<(), Wait> {
    let proxmox_state = provisioner.proxmox_state;
    if proxmox_state.ha_state(vm.vmid).is_some()
        && proxmox_state.inventory.manager.disarmed.is_some()
    {
        return Err(Operator::HaFrozen(name.to_owned()).into());
    }
    Ok(())
}

/// Adds to an edit what gives the VM its `onboot` back.
pub(super) fn with_own_onboot(own: &OwnVm, mut edit: Edit) -> Edit {
    let Some(record) = own.vm.recorded_evacuation().filter(|it| it.stopped) else {
        return edit;
    };
    let declared = own.guest.and_then(|guest| guest.settings.get("onboot"));
    if declared.map_or(record.onboot, |it| it.get("") == Some("1")) {
        edit.set.insert("onboot".into(), Properties::plain(1));
    }
    edit
}

pub(super) fn stop_fields(reason: Option<&Reason>) -> Vec<Field> {
    let mut fields = vec![Field::new("status", Some("running"), "stopped")];
    fields.extend(reason.map(|reason| Field::added("cannot move", &reason.why)));
    fields
}

impl Maintenance<'_> {
    /// Records the stop, and keeps the host from starting the VM as it boots.
    pub(super) fn record_stop(&self, own: &OwnVm, bypasses_ha: bool) -> Edit {
        let starts_on_boot = own.vm.value("onboot") == Some("1");
        let mut record = self.record(own);
        record.stopped = true;
        record.bypasses_ha = bypasses_ha;
        record.onboot |= starts_on_boot;
        let mut edit = write(own, Some(record));
        if starts_on_boot {
            edit.set.insert("onboot".into(), Properties::plain(0));
        }
        edit
    }

    /// The HA manager, or a task, is carrying out kedge's shutdown.
    pub(super) fn is_shutting_down(&self, own: &OwnVm) -> bool {
        let vm = own.vm;
        let is_asked = self.proxmox_state.ha_state(vm.vmid) == Some(&HaState::Stopped)
            || self.proxmox_state.inventory.in_task.contains(&vm.vmid);
        vm.running && vm.is_stopped_for_maintenance() && is_asked
    }

    /// In the state `stopped`, HA would still recover the VM to another host once this one is
    /// down, where its volumes or devices are not.
    pub(super) fn keep_off(&self, own: &OwnVm) -> Option<Change> {
        let vm = own.vm;
        let is_claimed = own.node.is_some_and(|node| super::has_claimed(&node));
        let is_to_stay_off = vm.is_stopped_for_maintenance() || is_claimed;
        if vm.running || !is_to_stay_off || !self.is_on_listed_host(own) {
            return None;
        }
        let ha_state = self.proxmox_state.ha_state(vm.vmid);
        let (field, step) = if !vm.is_stopped_for_maintenance() || vm.value("onboot") == Some("1") {
            (
                Field::new("onboot", vm.value("onboot"), 0),
                self.record_stop(own, vm.bypasses_ha())
                    .step("keep it from starting with its host"),
            )
        } else if ha_state.is_some_and(|state| *state != HaState::Disabled) {
            let state = HaState::Disabled;
            (
                Field::new("HA state", ha_state, &state),
                ProxmoxStep::SetHaState {
                    vm: vm.into(),
                    state,
                }
                .into(),
            )
        } else if vm.bypasses_ha() {
            (
                Field::new("status", Some("stopping"), "stopped"),
                self.record_stop(own, false)
                    .step("record that it has stopped"),
            )
        } else {
            return None;
        };
        let object = own.node.map_or(own.object(), |node| node.object());
        let next = if vm.bypasses_ha() && self.proxmox_state.is_ha_yet_to_disable(vm.vmid) {
            Err(Progress::ShuttingDown.into())
        } else {
            self.vms.check_is_free(own).and(Ok(step))
        };
        Some(Change::safe(object, Action::Stop, vec![field], next).caused_by(Cause::Commit))
    }

    /// For a VM that was stopped, and runs again on a host in service.
    pub(super) fn record_start(&self, own: &OwnVm) -> Option<Change> {
        let record = own.vm.evacuation().filter(|record| record.stopped)?;
        if !own.vm.running || self.is_on_listed_host(own) {
            return None;
        }
        let is_away = record.from != own.vm.host || record.failback;
        let rest = is_away.then(|| Evacuation {
            stopped: false,
            bypasses_ha: false,
            onboot: false,
            ..record.clone()
        });
        let next: Next = if self.is_shutting_down(own) {
            Err(Progress::ShuttingDown.into())
        } else {
            let step = if self.proxmox_state.ha_state(own.vm.vmid) == Some(&HaState::Ignored) {
                let (vm, state) = (own.vm.into(), HaState::Started);
                ProxmoxStep::SetHaState { vm, state }.into()
            } else {
                with_own_onboot(own, write(own, rest)).step("record that it runs again")
            };
            self.vms.check_is_free(own).and(Ok(step))
        };
        let fields = vec![Field::new("status", Some("stopped"), "running")];
        Some(Change::safe(own.object(), Action::Start, fields, next).caused_by(Cause::Commit))
    }

    pub(super) fn plan_plain_stops(&self, stuck: &[Stuck], plan: &mut Plan) {
        for (own, reason) in stuck {
            let is_shutting_down = self.is_shutting_down(own);
            let next = if is_shutting_down {
                Err(Progress::ShuttingDown.into())
            } else {
                let step = ProxmoxStep::ShutDownPlainVm(Box::new(self.record_stop(own, false)));
                self.check_may_stop_plain_vm(own, reason)
                    .and(Ok(step.into()))
            };
            let proxmox = &self.provisioner.settings.name;
            let approval = Approval::new([proxmox, "stop", own.name, &own.vm.host]);
            let needed = (!is_shutting_down).then(|| approval.clone());
            let change = Change::disruptive(
                own.object(),
                Action::Stop,
                stop_fields(Some(reason)),
                next,
                needed,
            );
            plan.changes
                .push(change.covered_by(&approval).caused_by(Cause::Commit));
        }
    }

    fn check_may_stop_plain_vm(&self, own: &OwnVm, reason: &Reason) -> Result<(), Wait> {
        self.vms.check_is_free(own)?;
        self.vms.check_no_vm_is_under_way()?;
        check_ha_is_armed(self.provisioner, own.name, own.vm)?;
        // VMs are kept apart so that one of them is always there.
        let is_apart = |vmid: VmId| {
            let mut rules = self.rules_of(own.vm.vmid);
            vmid != own.vm.vmid
                && rules
                    .any(|rule| rule.affinity == Affinity::Apart && rule.members.contains(&vmid))
        };
        let stopped = self
            .vms
            .all
            .iter()
            .filter(|peer| peer.vm.is_stopped_for_maintenance());
        let mut stopped = stopped
            .filter_map(|peer| peer.guest)
            .chain(self.vms.down_with_host.iter().copied());
        match stopped.find(|peer| is_apart(peer.vmid)) {
            Some(peer) => Err(Operator::CannotAlsoStop {
                peer: peer.name.clone(),
                cost: "take down two VMs that are kept apart",
                help: format!("empty one host at a time, or {}", reason.help),
            }
            .into()),
            None => Ok(()),
        }
    }
}
