//! What making and moving VMs takes. A cluster at rest needs none of it, and so is spared the reads.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::{View, estate};
use crate::clients::proxmox::Proxmox;
use kedge_base::problem::Problem;
use kedge_model::{Base, Estate, Guest, LiveVm, Seen, VmId, VnetStates};

/// The VMs for which stock is taken.
pub struct Needs<'a> {
    pub site: &'a str,
    pub settings: &'a kedge_model::Proxmox,
    pub guests: Vec<&'a Guest>,
    /// Those of them that the caller looks after itself.
    pub vms: &'a BTreeMap<VmId, Seen<LiveVm>>,
    pub has_rules: bool,
}

pub async fn read(view: &View, needs: &Needs<'_>, estate: &mut Estate) -> Result<(), Problem> {
    let proxmox = &*view.client;
    let is_unmade = |guest: &&Guest| estate.listed.get(&guest.vmid).is_none_or(|listed| listed.is_stub);
    let unmade: Vec<_> = needs.guests.iter().copied().filter(is_unmade).collect();
    if !unmade.is_empty() || needs.has_rules || needs.is_crowded(estate) {
        ((estate.stock.memory_mib, estate.stock.storages), estate.stock.manager) = view.room().await?;
    }
    let ceph_storages = needs.settings.ceph_pools.iter().filter(|(_, pool)| pool.is_storage);
    estate.stock.ceph_storages = ceph_storages.map(|(name, _)| name.clone()).collect();
    let is_outside =
        |guest: &Guest| guest.pool.as_ref() != estate.listed.get(&guest.vmid).and_then(|it| it.pool.as_ref());
    if needs.guests.iter().any(|guest| guest.pool.is_some() && is_outside(guest)) {
        estate.stock.pools = proxmox.pools().await?;
    }
    let (mut helpers, mut files) = (needs.keepers(), BTreeSet::new());
    for (guest, download) in unmade.iter().filter_map(|guest| Some((guest, guest.base.download()?))) {
        for host in estate.hosts_for(guest) {
            let template = estate.template_for(needs.site, guest, host);
            helpers.extend(template);
            if matches!(guest.base, Base::Iso(_)) || template.is_some_and(|id| !estate.listed.contains_key(&id)) {
                files.insert((host.clone(), download.content()));
            }
        }
    }
    let vms = join_all(helpers.iter().map(|vmid| estate::vm(proxmox, estate, *vmid))).await;
    estate.stock.helpers = helpers.into_iter().zip(vms).collect();
    let lists = files.iter().map(|(host, content)| proxmox.files(host, &needs.settings.image_storage, content));
    let lists = join_all(lists).await.into_iter().map(|list| list.map_err(Problem::from));
    estate.stock.files = files.into_iter().zip(lists).collect();
    estate.stock.vnets = vnets(proxmox, needs.settings, estate, &needs.awaited_vnets()).await;
    Ok(())
}

/// A zone that cannot be read counts as down, with the reason.
pub async fn vnets(
    proxmox: &Proxmox,
    settings: &kedge_model::Proxmox,
    estate: &Estate,
    vnets: &BTreeSet<&str>,
) -> VnetStates {
    let zones: BTreeSet<_> = vnets.iter().filter_map(|vnet| settings.sdn.zone_of(vnet)).collect();
    let places: Vec<_> = estate.online_hosts().flat_map(|host| zones.iter().map(move |zone| (host, *zone))).collect();
    let reads = join_all(places.iter().map(|(host, zone)| proxmox.vnet_states(host, zone))).await;
    let mut states = VnetStates::new();
    for ((host, zone), read) in places.into_iter().zip(reads) {
        let unread = |error| {
            let (why, own) =
                (Problem::from(error), vnets.iter().filter(|vnet| settings.sdn.zone_of(vnet) == Some(zone)));
            own.map(|vnet| (vnet.to_string(), Some(why.to_string()))).collect()
        };
        states.entry(host.clone()).or_default().extend(read.unwrap_or_else(unread));
    }
    states
}

impl Needs<'_> {
    fn own(&self) -> impl Iterator<Item = (&Guest, Option<&LiveVm>)> {
        self.guests.iter().filter_map(|guest| Some((*guest, self.vms.get(&guest.vmid)?.known())))
    }

    /// Two VMs that HA may be meant to keep apart share a host.
    fn is_crowded(&self, estate: &Estate) -> bool {
        let mut seen = BTreeSet::new();
        let mut places = self.own().filter(|(guest, _)| guest.ha && !guest.group.is_empty());
        places.any(|(guest, _)| !seen.insert((&guest.group, estate.listed.get(&guest.vmid).map(|it| &it.host))))
    }

    fn keepers(&self) -> BTreeSet<VmId> {
        let lacks_a_disk = |(guest, vm): &(&Guest, Option<&LiveVm>)| {
            guest.kept_disks().any(|(slot, _)| vm.is_none_or(|vm| vm.device(slot).is_none()))
        };
        self.own().filter(lacks_a_disk).map(|(guest, _)| guest.keeper).collect()
    }

    /// The bridges that a VM is yet to run on.
    fn awaited_vnets(&self) -> BTreeSet<&str> {
        self.own().flat_map(|(guest, vm)| guest.new_bridges(vm)).collect()
    }
}
