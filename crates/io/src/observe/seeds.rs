//! The seeds on the hosts, and the guest agents that tell when one has been read.

use futures::future::join_all;

use crate::clients::proxmox::ProxmoxClient;
use kedge_base::problem::Problem;
use kedge_model::{LiveVm, ProxmoxSpec, Seed, Seen, SharedState};

/// A site that has never had user data reads nothing.
pub async fn read(
    proxmox: &ProxmoxClient,
    (site, settings): (&str, &ProxmoxSpec),
    may_remain: bool,
    shared: &mut SharedState,
) {
    let live = &shared.proxmox_state;
    let mut vms = shared
        .vms
        .values()
        .filter_map(Seen::known)
        .chain(live.undeclared_vms.iter());
    let is_declared = settings.vms.iter().any(|guest| guest.user_data.is_some());
    if !may_remain && !is_declared && !vms.any(|vm| vm.seed_record().is_some()) {
        return;
    }
    let storage = &settings.image_storage;
    let list = |host: &String| {
        let host = host.clone();
        async move {
            let mut files = proxmox
                .files(&host, storage, "iso")
                .await
                .map_err(Problem::from);
            if let Ok(files) = &mut files {
                files.retain(|volume| Seed::owner(volume, site).is_some());
            }
            (host, files)
        }
    };
    let seeds = join_all(live.online_hosts().map(list)).await;
    let awaited = settings.vms.iter().filter_map(|guest| {
        (shared.vms[&guest.vmid].known()).filter(|vm| guest.awaits_agent(vm, live))
    });
    let agents = join_all(awaited.map(|vm| ask_agent(proxmox, vm))).await;
    let inventory = &mut shared.proxmox_state.inventory;
    inventory.seeds = seeds.into_iter().collect();
    inventory.agents = agents.into_iter().collect();
}

/// By the one call that the role allows on both versions.
async fn ask_agent(proxmox: &ProxmoxClient, vm: &LiveVm) -> (u32, Result<(), Problem>) {
    let answer = proxmox.guest_addresses(vm).await;
    (vm.vmid, answer.map(drop).map_err(Problem::from))
}
