//! What a Proxmox's clusters share, and its plain VMs.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::{CachedProxmox, inventory, moves, proxmox_state, templates};
use crate::clients::proxmox::ProxmoxClient;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    CephPools, Desired, LiveSdn, LiveVm, ProxmoxState, SdnId, Seen, SharedState, VmId, VmSpec,
};

/// With `has_token`, the SDN is read even if Git no longer declares any, so that its lock can be
/// given up. `has_seeds` does the same for seeds.
pub async fn read(
    cached_proxmox: &CachedProxmox,
    desired: &Desired,
    settings: &kedge_model::ProxmoxSpec,
    (has_token, has_seeds): (bool, bool),
    now: Time,
) -> Result<SharedState, Problem> {
    let proxmox = &*cached_proxmox.client;
    let mut proxmox_state = cached_proxmox.proxmox_state(desired, settings, now).await?;
    let mut vms = plain_vms(proxmox, &proxmox_state, &settings.vms).await;
    proxmox_state::add_start_failures(proxmox, &mut vms).await;
    let guests: Vec<_> = desired
        .guests_on(settings)
        .map(|(guest, _)| guest)
        .collect();
    let pools: BTreeSet<_> = guests
        .iter()
        .filter_map(|guest| guest.pool.as_ref())
        .collect();
    let request = inventory::Request {
        site: &desired.site,
        settings,
        guests,
        vms: &vms,
        has_rules: !settings.rules.is_empty(),
    };
    inventory::read(cached_proxmox, &request, &mut proxmox_state).await?;
    moves::ask_ceph(proxmox, &request, &mut proxmox_state).await;
    templates::read(proxmox, desired, settings, &mut proxmox_state).await;

    let mut hidden_pools = BTreeMap::new();
    for pool in pools
        .into_iter()
        .filter(|pool| !proxmox_state.has_pool(pool))
    {
        if let Err(problem) = proxmox
            .require(&format!("/pool/{pool}"), "Pool.Audit")
            .await
        {
            hidden_pools.insert(pool.clone(), problem);
        }
    }
    let mut sdn = None;
    if has_token || !settings.sdn.0.is_empty() {
        sdn = Some(
            live_sdn(proxmox, &proxmox_state)
                .await
                .map(|sdn| LiveSdn { has_token, ..sdn }),
        );
        let vnets = settings.sdn.0.keys().filter_map(|id| {
            if let SdnId::Vnet(name) = id {
                Some(name.as_str())
            } else {
                None
            }
        });
        proxmox_state.inventory.vnets =
            inventory::vnets(proxmox, settings, &proxmox_state, &vnets.collect()).await;
    }
    let mut ceph_pools = None;
    if !settings.ceph_pools.is_empty() {
        ceph_pools = live_ceph_pools(proxmox, &proxmox_state).await;
    }
    let mut shared = SharedState {
        proxmox_state,
        vms,
        sdn,
        ceph_pools,
        hidden_pools,
        slow_tasks: proxmox.slow_tasks(),
    };
    super::seeds::read(proxmox, (&desired.site, settings), has_seeds, &mut shared).await;
    Ok(shared)
}

/// From the first host that can tell, since one that only computes need not have Ceph installed.
async fn live_ceph_pools(
    proxmox: &ProxmoxClient,
    proxmox_state: &ProxmoxState,
) -> Option<Result<CephPools, Problem>> {
    let mut failure = None;
    for host in proxmox_state.online_hosts() {
        match proxmox.ceph_pools(host).await {
            Ok(pools) => {
                return Some(Ok(CephPools {
                    host: host.clone(),
                    pools,
                }));
            }
            Err(error) if failure.is_none() || !error.says("not installed") => {
                failure = Some(error)
            }
            Err(_) => {}
        }
    }
    failure.map(|error| Err(error.into()))
}

async fn live_sdn(
    proxmox: &ProxmoxClient,
    proxmox_state: &ProxmoxState,
) -> Result<LiveSdn, Problem> {
    proxmox.require("/sdn", "SDN.Audit").await?;
    Ok(proxmox
        .sdn(&proxmox_state.online_hosts().cloned().collect::<Vec<_>>())
        .await?)
}

/// Nothing but its host tells for sure whether one runs, since the cluster's list lags.
async fn plain_vms(
    proxmox: &ProxmoxClient,
    proxmox_state: &ProxmoxState,
    guests: &[VmSpec],
) -> BTreeMap<VmId, Seen<LiveVm>> {
    let vms = join_all(
        guests
            .iter()
            .map(|guest| proxmox_state::as_listed(proxmox, proxmox_state, guest.vmid)),
    )
    .await;
    let hosts: BTreeSet<_> = vms
        .iter()
        .filter_map(Seen::known)
        .map(|vm| vm.host.clone())
        .collect();
    let lists = join_all(hosts.iter().map(|host| proxmox.uptimes(host))).await;
    let lists = lists.into_iter().map(|list| list.map_err(Problem::from));
    let lists: BTreeMap<_, _> = hosts.into_iter().zip(lists).collect();
    let with_uptime = |vm: LiveVm| {
        let uptime = lists[&vm.host]
            .as_ref()
            .map_err(Problem::clone)?
            .get(&vm.vmid);
        let uptime =
            *uptime.ok_or_else(|| Problem::new(format!("it has just left {}", vm.host)))?;
        Ok::<_, Problem>(LiveVm {
            running: uptime.is_some(),
            uptime,
            ..vm
        })
    };
    let vms = vms.into_iter().map(|vm| match vm {
        Seen::Known(vm) if !vm.is_half_made() && vm.task.is_none() => with_uptime(vm).into(),
        other => other,
    });
    guests.iter().map(|guest| guest.vmid).zip(vms).collect()
}
