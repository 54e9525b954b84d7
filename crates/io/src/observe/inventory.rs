//! What creating, starting and migrating VMs needs to know. A converged cluster needs none of it, so it is
//! not read.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::{CachedProxmox, moves, proxmox_state};
use crate::clients::proxmox::ProxmoxClient;
use kedge_base::problem::Problem;
use kedge_model::{
    Inventory, LiveVm, ProxmoxState, Seen, VmId, VmSource, VmSpec, VnetStates, family,
};

/// The VMs for which the inventory is read.
pub struct Request<'a> {
    pub site: &'a str,
    pub settings: &'a kedge_model::ProxmoxSpec,
    pub guests: Vec<&'a VmSpec>,
    /// Those of them that the caller manages itself.
    pub vms: &'a BTreeMap<VmId, Seen<LiveVm>>,
    pub has_rules: bool,
}

pub async fn read(
    cached_proxmox: &CachedProxmox,
    request: &Request<'_>,
    proxmox_state: &mut ProxmoxState,
) -> Result<(), Problem> {
    let proxmox = &*cached_proxmox.client;
    let is_uncreated = |guest: &&VmSpec| {
        proxmox_state
            .listed
            .get(&guest.vmid)
            .is_none_or(|listed| listed.is_half_made)
    };
    let uncreated: Vec<_> = request
        .guests
        .iter()
        .copied()
        .filter(is_uncreated)
        .collect();
    let needed = uncreated.iter().flat_map(|guest| &guest.needs);
    for vmid in BTreeSet::from_iter(needed.map(|it| it.vmid)) {
        if let Some(listed) = proxmox_state.listed.get(&vmid).filter(|it| !it.running)
            && proxmox
                .is_running(&listed.host, vmid)
                .await
                .unwrap_or(false)
        {
            proxmox_state.inventory.running_needed.insert(vmid);
        }
    }
    let mut needs_capacity = !uncreated.is_empty()
        || request.has_rules
        || request.own().any(|(guest, _)| guest.user_data.is_some())
        || request.has_group_on_one_host(proxmox_state)
        || request.concerns_ha(proxmox_state);
    needs_capacity |= read_for_new_hardware(proxmox, request, &mut proxmox_state.inventory).await;
    needs_capacity |= moves::read(proxmox, request, proxmox_state).await;
    let mut support_vms = read_support_vms(proxmox, proxmox_state, request.disk_holders()).await;
    if support_vms
        .values()
        .filter_map(Seen::known)
        .any(LiveVm::has_exposed_disks)
    {
        needs_capacity = true;
        proxmox_state.inventory.may_use_host_drive =
            proxmox.privileges("/").await?.contains("Sys.Console");
    }
    if needs_capacity {
        let ((capacities, storages), manager) = cached_proxmox.capacity().await?;
        proxmox_state.inventory.capacities = capacities;
        proxmox_state.inventory.storages = storages;
        proxmox_state.inventory.manager = manager;
    }
    let ceph_storages = request
        .settings
        .ceph_pools
        .iter()
        .filter(|(_, pool)| pool.is_storage);
    proxmox_state.inventory.ceph_storages = ceph_storages.map(|(name, _)| name.clone()).collect();
    let is_outside = |guest: &VmSpec| {
        guest.pool.as_ref()
            != proxmox_state
                .listed
                .get(&guest.vmid)
                .and_then(|it| it.pool.as_ref())
    };
    if request
        .guests
        .iter()
        .any(|guest| guest.pool.is_some() && is_outside(guest))
    {
        proxmox_state.inventory.pools = proxmox.pools().await?;
    }
    let mut templates = request.templates_to_return_to();
    let mut files = BTreeSet::new();
    for (guest, download) in uncreated
        .iter()
        .filter_map(|guest| Some((guest, guest.source.download()?)))
    {
        for host in proxmox_state.hosts_for(guest) {
            let template = proxmox_state.template_for(request.site, guest, host);
            templates.extend(template);
            if matches!(guest.source, VmSource::Iso(_))
                || template.is_some_and(|id| !proxmox_state.listed.contains_key(&id))
            {
                files.insert((host.clone(), download.content()));
            }
        }
    }
    support_vms.extend(read_support_vms(proxmox, proxmox_state, templates).await);
    proxmox_state.inventory.support_vms = support_vms;
    let lists = files
        .iter()
        .map(|(host, content)| proxmox.files(host, &request.settings.image_storage, content));
    let lists = join_all(lists)
        .await
        .into_iter()
        .map(|list| list.map_err(Problem::from));
    proxmox_state.inventory.files = files.into_iter().zip(lists).collect();
    proxmox_state.inventory.vnets = vnets(
        proxmox,
        request.settings,
        proxmox_state,
        &request.awaited_vnets(),
    )
    .await;
    Ok(())
}

pub async fn read_support_vms(
    proxmox: &ProxmoxClient,
    proxmox_state: &ProxmoxState,
    vmids: BTreeSet<VmId>,
) -> BTreeMap<VmId, Seen<LiveVm>> {
    let reads = vmids
        .iter()
        .map(|vmid| proxmox_state::as_listed(proxmox, proxmox_state, *vmid));
    let vms = join_all(reads).await;
    vmids.into_iter().zip(vms).collect()
}

/// Reads what tells whether each VM could start with what Git declares. Gives true if that also
/// takes the hosts' capacities.
async fn read_for_new_hardware(
    proxmox: &ProxmoxClient,
    request: &Request<'_>,
    inventory: &mut Inventory,
) -> bool {
    let mut needs_capacity = false;
    for (guest, vm) in request.own() {
        let Some(vm) = vm else { continue };
        let mut needs = guest.new_needs(vm);
        // What a dropped setting returns to is for the planner to say.
        let dropped = guest.dropped_from(vm);
        let has_dropped = |keys: &[&str]| dropped.iter().any(|it| keys.contains(&family(&it.key)));
        if has_dropped(&["net"]) {
            needs.nics = guest.bridges().map(|(_, bridge)| (bridge, None)).collect();
        }
        needs_capacity |= needs.vcpus.is_some()
            || needs.memory_mib.is_some()
            || has_dropped(&["cores", "sockets", "memory"]);
        let needs_mappings = !needs.pci_mappings.is_empty() || has_dropped(&["hostpci"]);
        if needs_mappings && inventory.pci_mappings.is_none() {
            inventory.pci_mappings = Some(proxmox.pci_mappings().await.map_err(Problem::from));
        }
        for (bridge, _) in needs.nics {
            let sdn = &request.settings.sdn;
            if sdn.zone_field(bridge, "mtu").is_some() && inventory.zone_mtus.is_none() {
                inventory.zone_mtus = Some(proxmox.zone_mtus().await.map_err(Problem::from));
            }
            if sdn.zone_of(bridge).is_none()
                && vm.running
                && !inventory.bridges.contains_key(&vm.host)
            {
                let bridges = proxmox.bridges(&vm.host).await.map_err(Problem::from);
                inventory.bridges.insert(vm.host.clone(), bridges);
            }
        }
    }
    needs_capacity
}

/// A zone that cannot be read counts as down, with the reason.
pub async fn vnets(
    proxmox: &ProxmoxClient,
    settings: &kedge_model::ProxmoxSpec,
    proxmox_state: &ProxmoxState,
    vnets: &BTreeSet<&str>,
) -> VnetStates {
    let zones: BTreeSet<_> = vnets
        .iter()
        .filter_map(|vnet| settings.sdn.zone_of(vnet))
        .collect();
    let places: Vec<_> = proxmox_state
        .online_hosts()
        .flat_map(|host| zones.iter().map(move |zone| (host, *zone)))
        .collect();
    let reads = join_all(
        places
            .iter()
            .map(|(host, zone)| proxmox.vnet_states(host, zone)),
    )
    .await;
    let mut states = VnetStates::new();
    for ((host, zone), read) in places.into_iter().zip(reads) {
        let of_host = states.entry(host.clone()).or_default();
        match read {
            Ok(read) => of_host.extend(read),
            Err(error) => {
                let why = Problem::from(error).to_string();
                for vnet in vnets
                    .iter()
                    .filter(|vnet| settings.sdn.zone_of(vnet) == Some(zone))
                {
                    of_host.insert(vnet.to_string(), Some(why.clone()));
                }
            }
        }
    }
    states
}

impl Request<'_> {
    fn own(&self) -> impl Iterator<Item = (&VmSpec, Option<&LiveVm>)> {
        self.guests
            .iter()
            .filter_map(|guest| Some((*guest, self.vms.get(&guest.vmid)?.known())))
    }

    /// Two VMs that HA may be meant to keep apart share a host.
    fn has_group_on_one_host(&self, proxmox_state: &ProxmoxState) -> bool {
        let mut seen = BTreeSet::new();
        let mut places = self
            .own()
            .filter(|(guest, _)| guest.ha && !guest.group.is_empty());
        places.any(|(guest, _)| {
            !seen.insert((
                &guest.group,
                proxmox_state.listed.get(&guest.vmid).map(|it| &it.host),
            ))
        })
    }

    /// A VM is to become an HA resource, or is one and is stopped.
    fn concerns_ha(&self, proxmox_state: &ProxmoxState) -> bool {
        self.own()
            .any(|(guest, vm)| match proxmox_state.ha_state(guest.vmid) {
                Some(_) => vm.is_some_and(|vm| !vm.running),
                None => guest.ha,
            })
    }

    /// The templates of the VMs from which Git has dropped a setting.
    fn templates_to_return_to(&self) -> BTreeSet<VmId> {
        let template = |(guest, vm): (&VmSpec, Option<&LiveVm>)| match guest.source {
            VmSource::Template(vmid) if !guest.dropped_from(vm?).is_empty() => Some(vmid),
            _ => None,
        };
        self.own().filter_map(template).collect()
    }

    fn disk_holders(&self) -> BTreeSet<VmId> {
        let guests = self.own().map(|(guest, _)| guest);
        guests
            .filter(|guest| guest.kept_disks().next().is_some())
            .map(|guest| guest.disk_holder)
            .collect()
    }

    /// The bridges that a VM is yet to run on, on its own host or another.
    fn awaited_vnets(&self) -> BTreeSet<&str> {
        self.own()
            .flat_map(|(guest, vm)| guest.new_bridges(vm))
            .chain(moves::may_migrate(self).flat_map(LiveVm::bridges))
            .collect()
    }
}
