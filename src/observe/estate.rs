//! What a Proxmox cluster holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use futures::future::join_all;

use crate::clients::proxmox::{Error, Proxmox};
use crate::clock::Time;
use crate::model::{self, Desired, Estate, Listed, LiveVm, PlainKind, Seen, VmId};
use crate::problem::Problem;

const RECHECK_STRANGERS: Duration = Duration::from_secs(3600);

/// Undeclared VMs that did not carry this site's mark, and when that was read.
#[derive(Default)]
pub struct Strangers(Mutex<BTreeMap<VmId, Time>>);

impl Strangers {
    fn known(&self) -> MutexGuard<'_, BTreeMap<VmId, Time>> {
        self.0.lock().expect("no holder panics")
    }
}

pub async fn read(
    proxmox: &Proxmox,
    desired: &Desired,
    settings: &model::Proxmox,
    strangers: &Strangers,
    now: Time,
) -> Result<Estate, Problem> {
    let hosts = proxmox.hosts().await?;
    let hosts = hosts.ok_or_else(|| Problem::new("Proxmox has no quorum, so its answers may be stale"))?;
    let (mut listed, ha_resources, ha_rules) =
        futures::try_join!(proxmox.guests(), proxmox.ha_resources(), proxmox.ha_rules())?;
    let declared: BTreeSet<_> = desired.guests_on(settings).flat_map(|(guest, _)| [guest.vmid, guest.keeper]).collect();
    let is_undeclared =
        |vmid: &VmId| listed.get(vmid).is_some_and(|guest| !guest.container) && !declared.contains(vmid);
    strangers.known().retain(|vmid, read| is_undeclared(vmid) && now < *read + RECHECK_STRANGERS);
    let unsorted: Vec<_> =
        listed.keys().copied().filter(|vmid| is_undeclared(vmid) && !strangers.known().contains_key(vmid)).collect();
    let reads = join_all(unsorted.iter().map(|vmid| config(proxmox, &hosts, &listed[vmid], *vmid))).await;
    let mut strays = Vec::new();
    for (vmid, vm) in unsorted.into_iter().zip(reads) {
        match vm {
            Ok(vm) if is_stray(&vm, &desired.site) => strays.push(vm),
            // A clone gets its mark part-way through.
            Ok(vm) if vm.value("lock").is_some() => {}
            Ok(_) => drop(strangers.known().insert(vmid, now)),
            Err(_) => drop(listed.entry(vmid).and_modify(|guest| guest.unread = true)),
        }
    }
    for vm in &mut strays {
        vm.running = proxmox.is_running(&vm.host, vm.vmid).await.unwrap_or(true);
    }
    let (listed, ha_resources, ha_rules) = (listed.into(), ha_resources.into(), ha_rules.into());
    Ok(Estate { hosts, listed, strays, ha_resources, ha_rules, stock: Default::default() })
}

/// A template that no VM needs any more is simply left.
fn is_stray(vm: &LiveVm, site: &str) -> bool {
    vm.mark.as_ref().is_some_and(|mark| mark.site == site)
        || vm.plain_mark.as_ref().is_some_and(|mark| mark.site == site && mark.kind != PlainKind::Template)
}

pub async fn vm(proxmox: &Proxmox, estate: &Estate, vmid: VmId) -> Seen<LiveVm> {
    let is_stray = estate.strays.iter().any(|vm| vm.vmid == vmid);
    match as_listed(proxmox, estate, vmid).await {
        Seen::Known(vm) if !vm.running && !vm.cloning && !is_stray => {
            proxmox.is_running_in_turn(&vm.host, vmid).await.map(|running| LiveVm { running, ..vm }).into()
        }
        other => other,
    }
}

/// Whether it runs is what the list says, which lags.
pub async fn as_listed(proxmox: &Proxmox, estate: &Estate, vmid: VmId) -> Seen<LiveVm> {
    if let Some(stray) = estate.strays.iter().find(|vm| vm.vmid == vmid) {
        return Seen::Known(stray.clone());
    }
    let read = async {
        let Some(listed) = find(proxmox, estate, vmid).await? else { return Ok(None) };
        let mut vm = config(proxmox, &estate.hosts, &listed, vmid).await?;
        if let Some(lock) = vm.value("lock").filter(|_| vm.is_stub()) {
            // The task may have ended between the two reads.
            let cloning = !proxmox.active_tasks(&listed.host, &format!("qm{lock}")).await?.is_empty();
            vm = if cloning { LiveVm { cloning, ..vm } } else { config(proxmox, &estate.hosts, &listed, vmid).await? };
        }
        vm.running = listed.running;
        Ok::<_, Problem>(Some(vm))
    };
    read.await.transpose().map_or(Seen::Absent, Seen::from)
}

async fn find(proxmox: &Proxmox, estate: &Estate, vmid: VmId) -> Result<Option<Listed>, Problem> {
    let listed = match estate.listed.get(&vmid) {
        Some(listed) => Some(listed.clone()),
        None if proxmox.is_free(vmid).await? => return Ok(None),
        // Made since the list was read, or hidden.
        None => proxmox.guests().await?.remove(&vmid),
    };
    match listed {
        Some(listed) if listed.container => Err(Problem::new("a container has this id").hint("choose a free `vmid`")),
        Some(listed) => Ok(Some(listed)),
        None => Err(Problem::new("the id is taken by a guest that the token cannot see")
            .hint(format!("grant the token VM.Audit on /vms/{vmid}, or choose a free `vmid`"))),
    }
}

async fn config(
    proxmox: &Proxmox,
    hosts: &BTreeMap<String, bool>,
    listed: &Listed,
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
    read.await?.ok_or_else(|| Problem::new(format!("it has just left {}", listed.host)))
}
