//! The VMs that the base of a pull request stands for, so that the planner's own rules can judge
//! them.

use std::collections::BTreeMap;
use std::sync::Arc;

use kedge_model::{
    Desired, LiveVm, Mark, MarkedVm, Notes, PlainKind, PlainMark, Properties, ProxmoxSpec,
    ProxmoxState, VmId, VmSpec,
};

/// What one Proxmox holds once it equals the base.
pub struct Built<'a> {
    pub proxmox: Option<&'a ProxmoxSpec>,
    pub vms: BTreeMap<VmId, LiveVm>,
    pub proxmox_state: ProxmoxState,
}

impl<'a> Built<'a> {
    /// The name of a Proxmox is in no mark, so one that is renamed is known by its endpoints.
    pub fn on(base: &'a Desired, settings: &ProxmoxSpec) -> Self {
        let endpoints = &settings.access.endpoints;
        let is_same = |old: &&Arc<ProxmoxSpec>| {
            old.access
                .endpoints
                .iter()
                .any(|url| endpoints.contains(url))
        };
        let proxmox = base
            .proxmox
            .get(&settings.name)
            .or_else(|| base.proxmox.values().find(is_same));
        let mut vms = BTreeMap::new();
        if let Some(proxmox) = proxmox {
            for guest in &proxmox.vms {
                let mark = PlainMark::new(
                    &base.site,
                    PlainKind::Vm,
                    &guest.name,
                    guest.vmid,
                    &guest.storage,
                );
                let mark = PlainMark {
                    disks: guest.disks.keys().cloned().collect(),
                    declared: guest.setting_names(),
                    ..mark
                };
                vms.insert(
                    guest.vmid,
                    LiveVm {
                        plain_mark: Some(mark),
                        ..vm(guest)
                    },
                );
            }
            for cluster in base.clusters_on(&proxmox.name) {
                for (node, guest) in cluster
                    .nodes
                    .iter()
                    .filter_map(|node| Some((node, node.vm.as_ref()?)))
                {
                    let mark = Mark {
                        disks: guest.disks.keys().cloned().collect(),
                        declared: guest.setting_names(),
                        ..Mark::new(cluster, node)
                    };
                    vms.insert(
                        guest.vmid,
                        LiveVm {
                            mark: Some(mark),
                            ..vm(guest)
                        },
                    );
                }
            }
        }
        let marked_vms = Arc::new(
            vms.values()
                .filter_map(MarkedVm::of)
                .map(Arc::new)
                .collect(),
        );
        Self {
            proxmox: proxmox.map(Arc::as_ref),
            vms,
            proxmox_state: ProxmoxState {
                marked_vms,
                ..ProxmoxState::default()
            },
        }
    }
}

fn vm(guest: &VmSpec) -> LiveVm {
    let mut active = guest.settings.clone();
    active.extend(guest.firmware.clone());
    let disks = guest.disks.iter().map(|(slot, disk)| (slot.as_str(), disk));
    for (number, (slot, disk)) in [("scsi0", &guest.boot_disk)]
        .into_iter()
        .chain(disks)
        .enumerate()
    {
        let owner = if disk.retain {
            guest.disk_holder
        } else {
            guest.vmid
        };
        let volume = Properties::plain(format!("{}:vm-{owner}-disk-{number}", disk.storage));
        active.insert(
            slot.to_owned(),
            volume.with("size", format!("{}G", disk.wanted_gib())),
        );
    }
    LiveVm {
        vmid: guest.vmid,
        host: guest.host.clone().unwrap_or_default(),
        digest: String::new(),
        notes: Notes::default(),
        mark: None,
        plain_mark: None,
        active,
        pending: BTreeMap::new(),
        running: true,
        uptime: None,
        paused: None,
        task: None,
        start_failure: None,
    }
}
