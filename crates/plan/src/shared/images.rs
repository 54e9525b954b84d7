//! Templates and ISOs. Only a VM that is yet to be made asks for one, so a new image touches no VM
//! that exists.

use std::collections::BTreeMap;
use std::sync::Arc;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Download, Field, Next, Object, PlainKind, Plan, PlanContext,
    ProxmoxStep, Step, VmId, VmSpec,
};

use crate::guest::Provisioner;

/// A template or ISO that some VM needs.
struct Needed<'a> {
    provisioner: &'a Provisioner<'a>,
    download: &'a Arc<Download>,
    storage: &'a str,
    /// Those on which it would serve.
    hosts: Vec<&'a String>,
}

pub fn plan(provisioner: &Provisioner, guests: &[&VmSpec], context: &PlanContext) -> Plan {
    let mut plan = Plan::default();
    for (object, needed) in needed(provisioner, guests) {
        let mut fields = vec![Field::added("url", &needed.download.url)];
        let mut next = match object {
            Object::Template { vmid, .. } if needed.is_built(vmid) => continue,
            Object::Template { vmid, .. } => {
                fields.push(Field::added("storage", needed.storage));
                needed.build(vmid)
            }
            _ => match provisioner.downloaded(needed.hosts[0], needed.download) {
                Ok(Some(_)) => continue,
                lacking => lacking.map(|_| needed.download_to(needed.hosts[0])),
            },
        };
        if let Some(reason) = context.rejection(&(object.clone(), Action::Create)) {
            next = Err(Problem::new(reason)
                .hint("correct the image's `url` or `checksum`")
                .into());
        }
        plan.note_refusal(&object, &next);
        plan.changes
            .push(Change::safe(object, Action::Create, fields, next).caused_by(Cause::Commit));
    }
    // One that no VM needs any more is finished too, since only templates are ever cleared away.
    for vmid in provisioner.proxmox_state.unfinished_templates() {
        let is_it = |change: &Change| matches!(change.object, Object::Template { vmid: its, .. } if its == vmid);
        if let Ok(Some(vm)) = provisioner.support_vm(vmid, PlainKind::Template)
            && let Some(mark) = &vm.plain_mark
            && !vm.is_template()
            && vm.hold().is_none()
            && !plan.changes.iter().any(is_it)
        {
            let name = mark.name.clone();
            let fields = vec![Field::added("template", 1)];
            let next = Ok(ProxmoxStep::MakeTemplate(vm.into()).into());
            let change = Change::safe(
                Object::Template { name, vmid },
                Action::Create,
                fields,
                next,
            );
            plan.changes.push(change.caused_by(Cause::Commit));
        }
    }
    plan
}

/// Where hosts share nothing, each that a VM could go to gets its own, since the choice may yet
/// change.
fn needed<'a>(provisioner: &'a Provisioner, guests: &[&'a VmSpec]) -> BTreeMap<Object, Needed<'a>> {
    let proxmox_state = provisioner.proxmox_state;
    let is_shared = proxmox_state.is_shared(&provisioner.settings.image_storage);
    let host_for_all = if is_shared {
        proxmox_state
            .online_hosts()
            .find(|host| !provisioner.is_listed(host))
    } else {
        None
    };
    let mut all = BTreeMap::new();
    for guest in guests
        .iter()
        .filter(|guest| !proxmox_state.listed.contains_key(&guest.vmid))
    {
        let Some(download) = guest.source.download() else {
            continue;
        };
        for host in proxmox_state
            .hosts_for(guest)
            .filter(|host| !provisioner.is_listed(host))
        {
            let object = match proxmox_state.template_for(provisioner.site, guest, host) {
                Some(vmid) => Object::Template {
                    name: download.name(),
                    vmid,
                },
                None => Object::Iso {
                    file: download.file(),
                    host: host_for_all.unwrap_or(host).clone(),
                },
            };
            let first = Needed {
                provisioner,
                download,
                storage: &guest.storage,
                hosts: Vec::new(),
            };
            all.entry(object).or_insert(first).hosts.push(host);
        }
    }
    for needed in all.values_mut() {
        needed.hosts.sort();
    }
    all
}

impl Needed<'_> {
    fn is_built(&self, vmid: VmId) -> bool {
        matches!(self.provisioner.support_vm(vmid, PlainKind::Template), Ok(Some(vm)) if vm.is_template())
    }

    fn build(&self, vmid: VmId) -> Next {
        let Self {
            provisioner,
            download,
            storage,
            hosts,
        } = self;
        if let Some(vm) = provisioner.support_vm(vmid, PlainKind::Template)? {
            return Ok(ProxmoxStep::MakeTemplate(vm.into()).into());
        }
        let host = hosts
            .iter()
            .find(|host| matches!(provisioner.downloaded(host, download), Ok(Some(_))))
            .unwrap_or(&hosts[0]);
        provisioner.check_storage(storage, host, "images")?;
        Ok(match provisioner.downloaded(host, download)? {
            Some(volume) => provisioner.import(download, volume, vmid, host, storage),
            None => self.download_to(host),
        })
    }

    fn download_to(&self, host: &str) -> Step {
        let storage = self.provisioner.settings.image_storage.clone();
        ProxmoxStep::Download {
            host: host.to_owned(),
            storage,
            download: self.download.clone(),
        }
        .into()
    }
}
