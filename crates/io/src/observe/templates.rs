//! The templates that Git no longer needs, and what still hangs on the old ones.

use kedge_base::problem::Problem;
use kedge_model::{Desired, LiveVm, ProxmoxSpec, ProxmoxState};

use super::inventory::read_support_vms;
use crate::clients::proxmox::ProxmoxClient;

pub async fn read(
    proxmox: &ProxmoxClient,
    desired: &Desired,
    settings: &ProxmoxSpec,
    proxmox_state: &mut ProxmoxState,
) {
    let mut unused = proxmox_state.unused_templates(desired);
    unused.extend(proxmox_state.unfinished_templates());
    unused.retain(|vmid| !proxmox_state.inventory.support_vms.contains_key(vmid));
    let unused = read_support_vms(proxmox, proxmox_state, unused).await;
    proxmox_state.inventory.support_vms.extend(unused);

    let old: Vec<_> = proxmox_state
        .old_templates(desired)
        .into_iter()
        .cloned()
        .collect();
    if old.is_empty() {
        return;
    }
    let inventory = &mut proxmox_state.inventory;
    let storage = &settings.image_storage;
    let path = format!("/storage/{storage}");
    inventory.may_delete_images = proxmox.require(&path, "Datastore.Allocate").await.is_ok();
    for template in old {
        let files = proxmox.files(&template.host, storage, "import").await;
        let place = (template.host.clone(), "import");
        inventory.files.insert(place, files.map_err(Problem::from));
        let is_in_use = has_linked_clone(proxmox, &template).await;
        inventory.has_linked_clone.insert(template.vmid, is_in_use);
    }
}

/// Where a clone depends on its base, its volume's name begins with the base's.
async fn has_linked_clone(proxmox: &ProxmoxClient, template: &LiveVm) -> Result<bool, Problem> {
    for (_, disk) in template.disks() {
        let (Some(storage), Some(base)) = (disk.storage(), disk.get("")) else {
            continue;
        };
        let prefix = format!("{base}/");
        let volumes = proxmox.files(&template.host, storage, "images").await?;
        if volumes.iter().any(|volume| volume.starts_with(&prefix)) {
            return Ok(true);
        }
    }
    Ok(false)
}
