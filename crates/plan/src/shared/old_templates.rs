//! Removing the templates that kedge has built and has long stopped using, with their images.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Desired, Field, FindingKind, LiveVm, Object, Plan, Properties,
    ProxmoxStep,
};

use crate::guest::{Provisioner, template_hardware};

/// What Proxmox adds to a VM that becomes a template.
const ADDED: [&str; 5] = ["name", "template", "meta", "smbios1", "vmgenid"];

pub fn plan(desired: &Desired, provisioner: &Provisioner) -> Plan {
    let mut plan = Plan::default();
    let proxmox_state = provisioner.proxmox_state;
    let inventory = &proxmox_state.inventory;
    let mut old = proxmox_state.old_templates(desired);
    old.retain(|vm| {
        is_as_built(provisioner, vm)
            && inventory.has_linked_clone.get(&vm.vmid) == Some(&Ok(false))
            && !provisioner.is_listed(&vm.host)
    });
    for vm in &old {
        let Some(Ok(files)) = inventory.files.get(&(vm.host.clone(), "import")) else {
            continue;
        };
        let name = vm.value("name").unwrap_or_default();
        let object = Object::Template {
            name: name.to_owned(),
            vmid: vm.vmid,
        };
        // Another site's template of the same image has the same name.
        let is_still_used = proxmox_state.listed.iter().any(|(vmid, listed)| {
            listed.name.as_deref() == Some(name) && old.iter().all(|it| it.vmid != *vmid)
        });
        let storage = &provisioner.settings.image_storage;
        let image = ["qcow2", "raw"]
            .map(|extension| format!("{storage}:import/{name}.{extension}"))
            .into_iter()
            .find(|volume| files.contains(volume) && !is_still_used);
        if image.is_some() && !inventory.may_delete_images {
            let problem = Problem::new(format!(
                "it is no longer used, and stays since the token lacks Datastore.Allocate on /storage/{storage}"
            ));
            let hint = "grant that privilege, or delete the template and its image by hand";
            plan.find(FindingKind::Notice, object, problem.hint(hint));
            continue;
        }
        let mut fields = vec![Field::removed("host", &vm.host)];
        fields.extend(image.iter().map(|volume| Field::removed("image", volume)));
        // The template goes last, because its mark is the only record that the image is kedge's.
        let step = match image {
            Some(volume) => ProxmoxStep::DeleteImage {
                template: (*vm).into(),
                volume,
            },
            None => ProxmoxStep::DestroyTemplate((*vm).into()),
        };
        let change = Change::safe(object, Action::Remove, fields, Ok(step.into()));
        plan.changes.push(change.caused_by(Cause::Commit).queued());
    }
    plan
}

/// Whoever has changed anything about it has made it theirs.
fn is_as_built(provisioner: &Provisioner, vm: &LiveVm) -> bool {
    let (Some(mark), Some(disk)) = (&vm.plain_mark, vm.active.get("scsi0")) else {
        return false;
    };
    let volume = disk
        .clone()
        .filtered(|field, _| ["", "size"].contains(&field));
    let built = template_hardware(volume, vm.active.contains_key("agent"));
    let mut live = vm.active.clone();
    live.retain(|key, _| !ADDED.contains(&key.as_str()));
    let is_same = |(key, value): (&String, &Properties)| {
        live.get(key).map(ToString::to_string) == Some(value.to_string())
    };

    let proxmox_state = provisioner.proxmox_state;
    let words = vm.notes.without_mark().0;
    live.len() == built.len()
        && built.iter().all(is_same)
        && vm.pending.is_empty()
        && vm.value("name") == Some(&mark.name)
        && disk.storage() == Some(&mark.storage)
        && words
            .strip_prefix("Built from ")
            .is_some_and(|url| !url.contains(char::is_whitespace))
        && proxmox_state
            .listed
            .get(&vm.vmid)
            .is_some_and(|it| it.pool.is_none())
        && proxmox_state.ha_state(vm.vmid).is_none()
}
