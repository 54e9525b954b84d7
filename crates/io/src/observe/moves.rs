//! What emptying a host and moving disks need to know. Nothing is read while neither is due.

use futures::future::join_all;
use kedge_base::problem::Problem;
use kedge_model::{LiveVm, ProxmoxState, Seen, VmLock};

use super::inventory::Request;
use super::proxmox_state::as_listed;
use crate::clients::proxmox::ProxmoxClient;

/// Gives true if it also takes the hosts' capacities, the storages and the HA manager's status.
pub async fn read(
    proxmox: &ProxmoxClient,
    request: &Request<'_>,
    proxmox_state: &mut ProxmoxState,
) -> bool {
    let mut concerned: Vec<_> = may_migrate(request).collect();
    if !concerned.is_empty() {
        let hosts: Vec<_> = proxmox_state.online_hosts().cloned().collect();
        let lists = join_all(hosts.iter().map(|host| proxmox.bridges(host))).await;
        let lists = lists.into_iter().map(|list| list.map_err(Problem::from));
        proxmox_state
            .inventory
            .bridges
            .extend(hosts.into_iter().zip(lists));
    }
    for guest in &request.guests {
        let vm = request.vms.get(&guest.vmid).and_then(Seen::known);
        concerned.extend(vm.filter(|vm| guest.has_disks_to_move(vm)));
    }
    for vm in request.vms.values().filter_map(Seen::known) {
        if has_stale_lock(proxmox, proxmox_state, vm).await {
            proxmox_state.inventory.stale_locks.insert(vm.vmid);
        }
    }
    for vm in &concerned {
        let is_in_task = proxmox.is_being_stopped_or_moved(&vm.host, vm.vmid).await;
        if is_in_task.unwrap_or(true) {
            proxmox_state.inventory.in_task.insert(vm.vmid);
        }
    }
    !concerned.is_empty() || !request.settings.maintenance.is_empty()
}

/// A migration that dies with its host, or with the quorum, leaves its lock behind.
async fn has_stale_lock(proxmox: &ProxmoxClient, state: &ProxmoxState, vm: &LiveVm) -> bool {
    let is_locked = |vm: &LiveVm| vm.lock() == Some(VmLock::Migrate);
    if !is_locked(vm) {
        return false;
    }
    let ask = |host| proxmox.is_being_stopped_or_moved(host, vm.vmid);
    let is_no = |answer: &Result<bool, _>| matches!(answer, Ok(false));
    if !is_no(&ask(&vm.host).await) {
        return false;
    }
    // The task runs on the old host, and ends only after the VM has come to the new one.
    let others = state.online_hosts().filter(|host| **host != vm.host);
    let in_task = join_all(others.map(|host| ask(host))).await;
    // It may also have ended between the two reads.
    in_task.iter().all(is_no)
        && (as_listed(proxmox, state, vm.vmid).await.known()).is_some_and(is_locked)
}

/// The VMs that are yet to leave a host in maintenance, or to go back to one that has left it.
pub fn may_migrate<'a>(request: &'a Request) -> impl Iterator<Item = &'a LiveVm> {
    let listed = &request.settings.maintenance;
    request.vms.values().filter_map(Seen::known).filter(|vm| {
        if listed.contains(&vm.host) {
            return vm.running || !vm.is_stopped_for_maintenance();
        }
        vm.recorded_evacuation()
            .is_some_and(|record| record.stopped || !listed.contains(&record.from))
    })
}

/// Only about a host on which none of Git's VMs runs, since it takes a call for each daemon.
pub async fn ask_ceph(
    proxmox: &ProxmoxClient,
    request: &Request<'_>,
    proxmox_state: &mut ProxmoxState,
) {
    for host in &request.settings.maintenance {
        let is_in_use = request.guests.iter().any(|guest| {
            let listed = proxmox_state.listed.get(&guest.vmid);
            listed.is_some_and(|listed| listed.running && listed.host == *host)
        });
        if proxmox_state.is_online(host) && !is_in_use {
            let answers = proxmox.ceph_answers(host).await.map_err(Problem::from);
            proxmox_state
                .inventory
                .ceph_answers
                .insert(host.clone(), answers);
        }
    }
}
