//! What a Proxmox's clusters share, and its plain VMs.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::{estate, stock};
use crate::clients::proxmox::Proxmox;
use crate::model::{self, Commons, Desired, Estate, Guest, LiveSdn, LiveVm, SdnId, Seen};
use crate::problem::Problem;

/// With `has_token`, the SDN is read even if Git no longer declares any, so that its lock can be given up.
pub async fn read(
    proxmox: &Proxmox,
    desired: &Desired,
    settings: &model::Proxmox,
    mut estate: Estate,
    has_token: bool,
) -> Result<Commons, Problem> {
    let vms = join_all(settings.vms.iter().map(|guest| plain_vm(proxmox, &estate, guest))).await;
    let vms = settings.vms.iter().map(|guest| guest.vmid).zip(vms).collect();
    let guests: Vec<_> = desired.guests_on(settings).map(|(guest, _)| guest).collect();
    let pools: BTreeSet<_> = guests.iter().filter_map(|guest| guest.pool.as_ref()).collect();
    let needs =
        stock::Needs { site: &desired.site, settings, guests, vms: &vms, has_rules: !settings.rules.is_empty() };
    stock::read(proxmox, &needs, &mut estate).await?;

    let mut hidden_pools = BTreeMap::new();
    for pool in pools.into_iter().filter(|pool| !estate.has_pool(pool)) {
        let sight = proxmox.require(&format!("/pool/{pool}"), "Pool.Audit").await;
        hidden_pools.extend(sight.err().map(|problem| (pool.clone(), problem)));
    }
    let mut sdn = None;
    if has_token || !settings.sdn.0.is_empty() {
        sdn = Some(live_sdn(proxmox, &estate).await.map(|sdn| LiveSdn { has_token, ..sdn }));
        let vnets =
            settings.sdn.0.keys().filter_map(|id| if let SdnId::Vnet(name) = id { Some(name.as_str()) } else { None });
        estate.stock.vnets = stock::vnets(proxmox, settings, &estate, &vnets.collect()).await;
    }
    let mut ceph_pools = None;
    if let Some(host) = estate.online_hosts().next().filter(|_| !settings.ceph_pools.is_empty()) {
        ceph_pools = Some(proxmox.ceph_pools(host).await.map_err(Problem::from));
    }
    Ok(Commons { estate, vms, sdn, ceph_pools, hidden_pools })
}

async fn live_sdn(proxmox: &Proxmox, estate: &Estate) -> Result<LiveSdn, Problem> {
    proxmox.require("/sdn", "SDN.Audit").await?;
    Ok(proxmox.sdn(&estate.online_hosts().cloned().collect::<Vec<_>>()).await?)
}

/// Nothing but its host tells for sure whether it runs, since the list lags.
async fn plain_vm(proxmox: &Proxmox, estate: &Estate, guest: &Guest) -> Seen<LiveVm> {
    match estate::vm(proxmox, estate, guest.vmid).await {
        Seen::Known(vm) if !vm.is_stub() => {
            let uptime = proxmox.uptime(&vm.host, vm.vmid).await;
            uptime.map(|uptime| LiveVm { running: uptime.is_some(), uptime, ..vm }).into()
        }
        other => other,
    }
}
