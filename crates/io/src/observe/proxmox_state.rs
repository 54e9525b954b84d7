//! What a Proxmox cluster holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::future::join_all;

use crate::clients::proxmox::{Error, ProxmoxClient, RunState};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    Desired, LiveVm, MarkedVm, PlainKind, ProxmoxState, Seen, VmId, VmLock, VmSummary, VmTask,
};

const RECHECK_UNMANAGED: Duration = Duration::from_secs(3600);
/// While a VM is yet to be created, since another VM may carry its mark.
const RECHECK_BEFORE_CREATE: Duration = Duration::from_secs(60);

/// What was last read of each VM that a worker does not read for itself in every pass.
#[derive(Default)]
pub struct UnmanagedVmCache(Mutex<BTreeMap<VmId, CacheEntry>>);

struct CacheEntry {
    at: Time,
    was_declared: bool,
    /// That of its mark, unless it is a template.
    site: Option<String>,
    marked_vm: Option<Arc<MarkedVm>>,
}

impl UnmanagedVmCache {
    fn known(&self) -> MutexGuard<'_, BTreeMap<VmId, CacheEntry>> {
        self.0.lock().expect("no holder panics")
    }
}

pub async fn read(
    proxmox: &ProxmoxClient,
    desired: &Desired,
    settings: &kedge_model::ProxmoxSpec,
    unmanaged_vms: &UnmanagedVmCache,
    now: Time,
) -> Result<ProxmoxState, Problem> {
    let hosts = proxmox.hosts().await?;
    let hosts =
        hosts.ok_or_else(|| Problem::new("Proxmox has no quorum, so its answers may be stale"))?;
    let (mut listed, ha_resources, ha_rules) =
        futures::try_join!(proxmox.guests(), proxmox.ha_resources(), proxmox.ha_rules())?;
    let declared: BTreeSet<_> = desired
        .guests_on(settings)
        .flat_map(|(guest, _)| [guest.vmid, guest.disk_holder])
        .collect();
    let has_uncreated = desired
        .guests_on(settings)
        .any(|(guest, _)| !listed.contains_key(&guest.vmid));
    let fresh_for = if has_uncreated {
        RECHECK_BEFORE_CREATE
    } else {
        RECHECK_UNMANAGED
    };
    let vms: Vec<_> = listed
        .iter()
        .filter(|(_, guest)| !guest.container)
        .map(|(vmid, _)| *vmid)
        .collect();
    let is_due = |vmid: &VmId| {
        let known = unmanaged_vms.known();
        let fresh = known.get(vmid).filter(|entry| now < entry.at + fresh_for);
        if declared.contains(vmid) {
            has_uncreated && fresh.is_none()
        } else {
            fresh.is_none_or(|entry| entry.site.as_ref() == Some(&desired.site))
        }
    };
    unmanaged_vms.known().retain(|vmid, entry| {
        listed.contains_key(vmid) && entry.was_declared == declared.contains(vmid)
    });
    let due: Vec<_> = vms.into_iter().filter(is_due).collect();
    let reads = join_all(
        due.iter()
            .map(|vmid| config(proxmox, &hosts, &listed[vmid], *vmid)),
    )
    .await;
    let mut undeclared_vms = Vec::new();
    for (vmid, vm) in due.into_iter().zip(reads) {
        let is_declared = declared.contains(&vmid);
        let Ok(vm) = vm else {
            listed
                .entry(vmid)
                .and_modify(|guest| guest.unread = !is_declared);
            continue;
        };
        let site = site_of(&vm).cloned();
        // A clone gets its mark part-way through.
        if site.is_some() || vm.lock().is_none() {
            let entry = CacheEntry {
                at: now,
                was_declared: is_declared,
                site: site.clone(),
                marked_vm: MarkedVm::of(&vm).map(Arc::new),
            };
            unmanaged_vms.known().insert(vmid, entry);
        }
        if !is_declared && site.as_ref() == Some(&desired.site) {
            undeclared_vms.push(vm);
        }
    }
    let marked_vms = if has_uncreated {
        Arc::new(
            unmanaged_vms
                .known()
                .values()
                .filter_map(|entry| entry.marked_vm.clone())
                .collect(),
        )
    } else {
        Arc::default()
    };
    for vm in &mut undeclared_vms {
        vm.running = proxmox.is_running(&vm.host, vm.vmid).await.unwrap_or(true);
        vm.task = writing_task(proxmox, vm).await.unwrap_or_default();
    }
    let listed = listed.into();
    let ha_resources = ha_resources.into();
    let ha_rules = ha_rules.into();
    Ok(ProxmoxState {
        hosts,
        listed,
        undeclared_vms,
        marked_vms,
        ha_resources,
        ha_rules,
        inventory: Default::default(),
    })
}

/// A template is never one of the undeclared VMs.
fn site_of(vm: &LiveVm) -> Option<&String> {
    let plain = vm
        .plain_mark
        .as_ref()
        .filter(|mark| mark.kind != PlainKind::Template);
    vm.mark
        .as_ref()
        .map(|mark| &mark.site)
        .or(plain.map(|mark| &mark.site))
}

pub async fn vm(proxmox: &ProxmoxClient, proxmox_state: &ProxmoxState, vmid: VmId) -> Seen<LiveVm> {
    let is_undeclared = proxmox_state
        .undeclared_vms
        .iter()
        .any(|vm| vm.vmid == vmid);
    // The list is some seconds behind a start or a stop.
    let may_lag = |vm: &LiveVm| !vm.running || vm.is_stopped_for_maintenance();
    match as_listed(proxmox, proxmox_state, vmid).await {
        Seen::Known(vm) if may_lag(&vm) && vm.task.is_none() && !is_undeclared => proxmox
            .is_running_queued(&vm.host, vmid)
            .await
            .map(|running| LiveVm { running, ..vm })
            .into(),
        other => other,
    }
}

/// Whether it runs is what the list says, which lags.
pub async fn as_listed(
    proxmox: &ProxmoxClient,
    proxmox_state: &ProxmoxState,
    vmid: VmId,
) -> Seen<LiveVm> {
    if let Some(undeclared) = proxmox_state
        .undeclared_vms
        .iter()
        .find(|vm| vm.vmid == vmid)
    {
        return Seen::Known(undeclared.clone());
    }
    let read = async {
        let Some(listed) = find(proxmox, proxmox_state, vmid).await? else {
            return Ok(None);
        };
        let mut vm = config(proxmox, &proxmox_state.hosts, &listed, vmid).await?;
        if may_be_unfinished(&vm) {
            vm.task = writing_task(proxmox, &vm).await?;
            if vm.task.is_none() {
                // The task may have ended between the two reads.
                vm = config(proxmox, &proxmox_state.hosts, &listed, vmid).await?;
            }
        }
        vm.running = listed.running;
        if listed.paused
            && let RunState::Paused(why) = proxmox.run_state(&vm.host, vmid).await?
        {
            vm.paused = Some(why);
        }
        Ok::<_, Problem>(Some(vm))
    };
    read.await.transpose().map_or(Seen::Absent, Seen::from)
}

/// A restore may leave nothing of the config until it ends, not even a lock.
fn may_be_unfinished(vm: &LiveVm) -> bool {
    vm.is_half_made() || (!vm.notes.has_any_mark() && vm.boot_disk().is_none())
}

async fn writing_task(proxmox: &ProxmoxClient, vm: &LiveVm) -> Result<Option<VmTask>, Error> {
    // A clone's task is listed under its source's id.
    if vm.lock() == Some(VmLock::Clone) {
        let clones = proxmox.active_tasks(&vm.host, "qmclone").await?;
        return Ok((!clones.is_empty()).then_some(VmTask::Make));
    }
    if !may_be_unfinished(vm) {
        return Ok(None);
    }
    proxmox.writing_task(&vm.host, vm.vmid).await
}

/// Finds out why each VM that a power cycle has left off did not start. The planner can do without.
pub async fn add_start_failures(proxmox: &ProxmoxClient, vms: &mut BTreeMap<VmId, Seen<LiveVm>>) {
    for seen in vms.values_mut() {
        if let Seen::Known(vm) = seen
            && !vm.running
            && vm.power_cycle().is_some()
        {
            vm.start_failure = proxmox
                .start_failure(&vm.host, vm.vmid)
                .await
                .unwrap_or_default();
        }
    }
}

async fn find(
    proxmox: &ProxmoxClient,
    proxmox_state: &ProxmoxState,
    vmid: VmId,
) -> Result<Option<VmSummary>, Problem> {
    let listed = match proxmox_state.listed.get(&vmid) {
        Some(listed) => Some(listed.clone()),
        None if proxmox.is_free(vmid).await? => return Ok(None),
        // Made since the list was read, or hidden.
        None => proxmox.guests().await?.remove(&vmid),
    };
    match listed {
        Some(listed) if listed.container => {
            Err(Problem::new("a container has this id").hint("choose a free `vmid`"))
        }
        Some(listed) => Ok(Some(listed)),
        None => Err(
            Problem::new("the id is taken by a guest that the token cannot see").hint(format!(
                "grant the token VM.Audit on /vms/{vmid}, or choose a free `vmid`"
            )),
        ),
    }
}

async fn config(
    proxmox: &ProxmoxClient,
    hosts: &BTreeMap<String, bool>,
    listed: &VmSummary,
    vmid: VmId,
) -> Result<LiveVm, Problem> {
    if hosts.get(&listed.host) == Some(&false) {
        return Err(Problem::new(format!("its host {} is offline", listed.host)));
    }
    let read = async {
        if let Some(vm) = proxmox.vm(&listed.host, vmid).await? {
            return Ok(Some(vm));
        }
        match proxmox.guests().await?.get(&vmid) {
            Some(moved) => proxmox.vm(&moved.host, vmid).await,
            None => Ok::<_, Error>(None),
        }
    };
    read.await?
        .ok_or_else(|| Problem::new(format!("it has just left {}", listed.host)))
}
