//! Taking seeds off the hosts: out of the drive once the guest has read one, and then off the storage.

use std::collections::BTreeSet;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Field, FindingKind, LiveVm, MarkStep, Next, Object, Operator, Plan,
    PlanContext, Progress, Properties, ProxmoxStep, Seed, Seen, SharedState, Step, VmId,
};

use crate::guest::settings::SettingsDiff;
use crate::guest::{self, Provisioner, VmDiff, seed};
use crate::ha;

/// Tidying up is the last part of whatever brought the seed.
fn action_for(object: &Object, context: &PlanContext) -> Action {
    let is_open = |action: &Action| context.progress.contains_key(&(object.clone(), *action));
    let mut earlier = [Action::Create, Action::Roll].into_iter();
    earlier.find(is_open).unwrap_or(Action::Update)
}

/// For a running VM that has no restart due.
pub fn of_running(vm_diff: VmDiff, context: &PlanContext, plan: &mut Plan) -> Option<Change> {
    let VmDiff {
        guest,
        vm,
        provisioner,
        ..
    } = vm_diff;
    let (volume, record) = vm.attached_seed().zip(vm.seed_record())?;
    let mut diff = SettingsDiff::default();
    if !guest.awaits_agent(vm, provisioner.proxmox_state) {
        // Without the file, its next start would fail.
        vm_diff
            .is_seed_missing()
            .then(|| vm_diff.add_seed(&mut diff))?;
        let step = (!diff.writes_nothing())
            .then(|| vm_diff.edit(None, diff).step("upload its user data again"))?;
        let fields = vec![Field::added("iso", volume)];
        return Some(
            Change::safe(guest.object(), Action::Update, fields, Ok(step)).caused_by(Cause::Drift),
        );
    }
    let empty = Properties::plain("none").with("media", "cdrom");
    diff.set.insert(record.slot.clone(), empty);
    let is_overdue = vm.uptime > Some(provisioner.settings.policy.health_timeout);
    let next = match provisioner.proxmox_state.inventory.agents.get(&vm.vmid) {
        Some(Ok(())) => Ok(vm_diff.edit(None, diff).step("eject its user data")),
        _ if !guest.expects_agent() && !record.secret => {
            Err(seed::pinned_by_seed(&provisioner.settings.image_storage).into())
        }
        Some(Err(why)) if is_overdue => {
            let what = if record.secret {
                "its secrets still lie"
            } else {
                "HA cannot move it with its user data"
            };
            let problem = Problem::new(format!(
                "its guest agent does not answer, so {what} in {volume} on {}",
                vm.host
            ));
            let hint = format!(
                "{}; see `cloud-init status --long` in the guest",
                why.message
            );
            plan.find(FindingKind::Failed, guest.object(), problem.hint(hint));
            Err(Operator::AgentSilent.into())
        }
        _ => Err(Progress::AgentStarting.into()),
    };
    let (action, fields) = (
        action_for(&guest.object(), context),
        vec![Field::removed("iso", volume)],
    );
    Some(Change::safe(guest.object(), action, fields, next).caused_by(Cause::Commit))
}

/// Each seed that was seen, on each host that lists it, and the VM that it was made for.
fn listed<'a>(
    provisioner: &Provisioner<'a>,
) -> impl Iterator<Item = (&'a String, &'a String, VmId)> + use<'a> {
    let (site, seeds) = (provisioner.site, &provisioner.proxmox_state.inventory.seeds);
    let files = seeds
        .iter()
        .flat_map(|(host, files)| files.iter().flatten().map(move |it| (host, it)));
    files.filter_map(move |(host, volume)| Some((host, volume, Seed::owner(volume, site)?)))
}

/// The next step of a plain VM's removal. Its seeds go before it does, since its mark tells of them.
pub fn teardown(provisioner: &Provisioner, vm: &LiveVm) -> Next {
    let mark = vm.plain_mark.as_ref().expect("it is kedge's");
    let Provisioner {
        site,
        proxmox_state,
        ..
    } = provisioner;
    guest::check_vm_not_held(&mark.name, vm, proxmox_state)?;
    guest::check_vm_is_destroyable(vm, &mark.disks)?;
    let step = ha::teardown(proxmox_state, &kedge_model::Owner::new(site, None), vm);
    match listed(provisioner).find(|(.., vmid)| *vmid == vm.vmid) {
        Some((host, volume, _)) if matches!(step, ProxmoxStep::DestroyVm(_)) => {
            Ok(ProxmoxStep::DeleteSeed {
                host: host.clone(),
                volume: volume.clone(),
                owner: None,
            }
            .into())
        }
        _ => Ok(step.into()),
    }
}

/// Deletes the seeds that no VM has, and that no step which is ready is about to attach.
pub fn sweep(
    provisioner: &Provisioner,
    shared: &SharedState,
    context: &PlanContext,
    others: &Plan,
) -> Plan {
    let Provisioner {
        settings,
        proxmox_state,
        ..
    } = provisioner;
    let mut plan = Plan::default();
    for (host, files) in &proxmox_state.inventory.seeds {
        if let Err(why) = files {
            let problem = Problem::new(format!("the ISOs of user data on {host} cannot be listed"));
            plan.find(
                FindingKind::Notice,
                Object::Proxmox(settings.name.clone()),
                problem.hint(&why.message),
            );
        }
    }
    let upload = |change: &Change| match &change.next {
        Ok(
            Step::Mark(MarkStep::Edit { edit, .. })
            | Step::Proxmox(ProxmoxStep::PowerCyclePlainVm(edit)),
        ) => Some(edit.seed.as_ref()?.volume.clone()),
        _ => None,
    };
    let coming = BTreeSet::from_iter(others.changes.iter().filter_map(upload));
    let mut keys = BTreeSet::from_iter(others.changes.iter().map(Change::key));
    for (host, volume, vmid) in listed(provisioner).filter(|(_, it, _)| !coming.contains(*it)) {
        let guest = settings.vms.iter().find(|guest| guest.vmid == vmid);
        let vm = shared.vms.get(&vmid).and_then(Seen::known);
        let key = match guest.zip(vm) {
            Some((_, vm))
                if vm.plain_mark.is_none()
                    || vm.task.is_some()
                    || vm.attached_seed() == Some(volume) =>
            {
                continue;
            }
            Some((guest, _)) => (guest.object(), action_for(&guest.object(), context)),
            None if proxmox_state.listed.contains_key(&vmid) => continue,
            None => {
                let file = volume.rsplit('/').next().unwrap_or_default().to_owned();
                (
                    Object::Iso {
                        file,
                        host: host.clone(),
                    },
                    Action::Remove,
                )
            }
        };
        if keys.insert(key.clone()) {
            let step = ProxmoxStep::DeleteSeed {
                host: host.clone(),
                volume: volume.clone(),
                owner: vm.map(Into::into),
            };
            let change = Change::safe(
                key.0,
                key.1,
                vec![Field::removed("iso", volume)],
                Ok(step.into()),
            );
            plan.changes.push(change.caused_by(Cause::Commit));
        }
    }
    plan
}

/// Whether the next pass must look for seeds, even if no VM tells of one.
pub fn may_remain(provisioner: &Provisioner, context: &PlanContext) -> bool {
    let Provisioner {
        settings,
        proxmox_state,
        ..
    } = provisioner;
    let is_listed = |host| matches!(proxmox_state.inventory.seeds.get(host), Some(Ok(_)));
    listed(provisioner).next().is_some()
        || settings.vms.iter().any(|guest| guest.user_data.is_some())
        || (context.record.carried.has_seeds && !proxmox_state.hosts.keys().all(is_listed))
}
