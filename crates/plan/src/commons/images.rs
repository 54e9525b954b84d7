//! Templates and ISOs. Only a VM that is yet to be made asks for one, so a new image touches no VM that exists.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::guest::{Stop, Yard, decide};
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(yard: &Yard, guests: &[&Guest], controls: &Controls, plan: &mut Plan) {
    let (estate, mut needs) = (yard.estate, BTreeMap::<_, (_, _, Vec<_>)>::new());
    let unmade = guests.iter().filter(|guest| !estate.listed.contains_key(&guest.vmid));
    // Where hosts share nothing, each that a VM could go to gets its own, since the choice may yet change.
    for (guest, download) in unmade.filter_map(|guest| Some((guest, guest.base.download()?))) {
        for host in estate.hosts_for(guest) {
            let first = estate.online_hosts().next().filter(|_| estate.is_shared(&yard.settings.image_storage));
            let object = match estate.template_for(yard.site, guest, host) {
                Some(vmid) => Object::Template { name: download.name(), vmid },
                None => Object::Iso { file: download.file(), host: first.unwrap_or(host).clone() },
            };
            needs.entry(object).or_insert((download, &guest.storage, Vec::new())).2.push(host);
        }
    }
    for (object, (download, storage, mut hosts)) in needs {
        hosts.sort();
        let step = match object {
            Object::Template { vmid, .. } => build(yard, download, vmid, storage, &hosts),
            _ => fetch(yard, download, hosts[0]),
        };
        let Some(step) = step.transpose() else { continue };
        let mut fields = vec![Field::added("url", &download.url)];
        fields.extend(matches!(object, Object::Template { .. }).then(|| Field::added("storage", storage)));
        let rejected =
            controls.setback(&(object.clone(), Action::Create)).filter(|it| it.kind == SetbackKind::Rejected);
        let refusal =
            rejected.map(|setback| Problem::new(&setback.reason).hint("correct the image's `url` or `checksum`"));
        let next = decide(plan, object.clone(), refusal.map_or(step, |problem| Err(problem.into())));
        plan.changes.push(Change::safe(object, Action::Create, fields, next).caused_by(Cause::Commit));
    }
}

fn fetch(yard: &Yard, download: &Arc<Download>, host: &str) -> Result<Option<Step>, Stop> {
    let step = || Step::Download {
        host: host.to_owned(),
        storage: yard.settings.image_storage.clone(),
        download: download.clone(),
    };
    Ok((!yard.has_file(host, download)?).then(step))
}

fn build(
    yard: &Yard,
    image: &Arc<Download>,
    vmid: VmId,
    storage: &str,
    hosts: &[&String],
) -> Result<Option<Step>, Stop> {
    if let Some(vm) = yard.helper(vmid, PlainKind::Template)? {
        return Ok((vm.value("template") != Some("1")).then(|| Step::MakeTemplate(vm.into())));
    }
    let host = hosts.iter().find(|host| matches!(yard.has_file(host, image), Ok(true))).unwrap_or(&hosts[0]);
    yard.check_storage(storage, host, "images")?;
    Ok(fetch(yard, image, host)?.or_else(|| Some(yard.import(image, vmid, host, storage))))
}
