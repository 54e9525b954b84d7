//! Templates and ISOs. Only a VM that is yet to be made asks for one, so a new image touches no VM that exists.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::guest::{Provisioner, Stop, decide};
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(provisioner: &Provisioner, guests: &[&VmSpec], context: &PlanContext, plan: &mut Plan) {
    let (proxmox_state, mut needs) = (provisioner.proxmox_state, BTreeMap::<_, (_, _, Vec<_>)>::new());
    let unmade = guests.iter().filter(|guest| !proxmox_state.listed.contains_key(&guest.vmid));
    // Where hosts share nothing, each that a VM could go to gets its own, since the choice may yet change.
    for (guest, download) in unmade.filter_map(|guest| Some((guest, guest.source.download()?))) {
        for host in proxmox_state.hosts_for(guest) {
            let first = proxmox_state
                .online_hosts()
                .next()
                .filter(|_| proxmox_state.is_shared(&provisioner.settings.image_storage));
            let object = match proxmox_state.template_for(provisioner.site, guest, host) {
                Some(vmid) => Object::Template { name: download.name(), vmid },
                None => Object::Iso { file: download.file(), host: first.unwrap_or(host).clone() },
            };
            needs.entry(object).or_insert((download, &guest.storage, Vec::new())).2.push(host);
        }
    }
    for (object, (download, storage, mut hosts)) in needs {
        hosts.sort();
        let step = match object {
            Object::Template { vmid, .. } => build(provisioner, download, vmid, storage, &hosts),
            _ => fetch(provisioner, download, hosts[0]),
        };
        let Some(step) = step.transpose() else { continue };
        let mut fields = vec![Field::added("url", &download.url)];
        fields.extend(matches!(object, Object::Template { .. }).then(|| Field::added("storage", storage)));
        let rejected =
            context.step_error(&(object.clone(), Action::Create)).filter(|it| it.kind == StepErrorKind::Rejected);
        let refusal =
            rejected.map(|step_error| Problem::new(&step_error.reason).hint("correct the image's `url` or `checksum`"));
        let next = decide(plan, object.clone(), refusal.map_or(step, |problem| Err(problem.into())));
        plan.changes.push(Change::safe(object, Action::Create, fields, next).caused_by(Cause::Commit));
    }
}

fn fetch(provisioner: &Provisioner, download: &Arc<Download>, host: &str) -> Result<Option<Step>, Stop> {
    let step = || Step::Download {
        host: host.to_owned(),
        storage: provisioner.settings.image_storage.clone(),
        download: download.clone(),
    };
    Ok((!provisioner.has_file(host, download)?).then(step))
}

fn build(
    provisioner: &Provisioner,
    image: &Arc<Download>,
    vmid: VmId,
    storage: &str,
    hosts: &[&String],
) -> Result<Option<Step>, Stop> {
    if let Some(vm) = provisioner.support_vm(vmid, PlainKind::Template)? {
        return Ok((!vm.is_template()).then(|| Step::MakeTemplate(vm.into())));
    }
    let host = hosts.iter().find(|host| matches!(provisioner.has_file(host, image), Ok(true))).unwrap_or(&hosts[0]);
    provisioner.check_storage(storage, host, "images")?;
    Ok(fetch(provisioner, image, host)?.or_else(|| Some(provisioner.import(image, vmid, host, storage))))
}
