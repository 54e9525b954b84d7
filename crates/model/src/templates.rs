//! Which of kedge's templates are old. The observer needs this too, to read no more than it must.

use std::collections::BTreeSet;

use crate::{Desired, LiveVm, PlainKind, ProxmoxState, Seen, Version, VmId, VmSource, VmSpec};

impl Desired {
    /// On any Proxmox, since two entries of kedge.yaml may be the same Proxmox cluster.
    fn all_guests(&self) -> impl Iterator<Item = &VmSpec> {
        let plain = self.proxmox.values().flat_map(|proxmox| &proxmox.vms);
        plain.chain(self.nodes().filter_map(|node| node.vm.as_ref()))
    }

    fn image_names(&self) -> BTreeSet<String> {
        let downloads = self.all_guests().filter_map(|it| it.source.download());
        downloads.map(|download| download.name()).collect()
    }
}

impl ProxmoxState {
    /// The templates that kedge may have built, and that Git would make no VM from.
    pub fn unused_templates(&self, desired: &Desired) -> BTreeSet<VmId> {
        let mut templates = self
            .listed
            .iter()
            .filter(|(_, listed)| listed.is_template && !listed.container)
            .filter_map(|(vmid, listed)| Some((*vmid, listed.name.as_ref()?)))
            .filter(|(_, name)| ends_in_digest(name))
            .peekable();
        if templates.peek().is_none() {
            return BTreeSet::new();
        }
        let wanted = desired.image_names();
        let is_named = |vmid| {
            let mut guests = desired.all_guests();
            guests.any(|guest| guest.source == VmSource::Template(vmid))
        };
        templates
            .filter(|(vmid, name)| !wanted.contains(*name) && !is_named(*vmid))
            .map(|(vmid, _)| vmid)
            .collect()
    }

    /// The VMs that kedge may have imported an image into, and not turned into templates yet.
    pub fn unfinished_templates(&self) -> BTreeSet<VmId> {
        let listed = self.listed.iter();
        listed
            .filter(|(_, vm)| !vm.is_template && !vm.running && !vm.container)
            .filter(|(_, vm)| vm.name.as_deref().is_some_and(ends_in_digest))
            .map(|(vmid, _)| *vmid)
            .collect()
    }

    /// Those of the unused that are this site's, and two versions old.
    pub fn old_templates(&self, desired: &Desired) -> Vec<&LiveVm> {
        let unused = self.unused_templates(desired);
        let ours: Vec<_> = unused
            .iter()
            .filter_map(|vmid| self.inventory.support_vms.get(vmid).and_then(Seen::known))
            .filter_map(|vm| {
                let mark = vm.plain_mark_of(&desired.site, PlainKind::Template)?;
                Some((vm, mark.name.as_str()))
            })
            .collect();
        if ours.is_empty() {
            return Vec::new();
        }
        let wanted = desired.image_names();
        let is_old = |(vm, name): &&(&LiveVm, &str)| match talos_version(name) {
            Some(version) => {
                let built = ours.iter().map(|(_, name)| *name);
                is_old_talos(&version, built.chain(wanted.iter().map(String::as_str)))
            }
            // A cloud image has no version to go by, so each later one of its kind counts as one.
            None => {
                let is_alike = |other: &str| other.split('-').next() == name.split('-').next();
                let later: BTreeSet<_> = ours
                    .iter()
                    .filter(|(other, its)| its != name && is_alike(its) && made(other) > made(vm))
                    .map(|(_, its)| its)
                    .collect();
                later.len() + usize::from(wanted.iter().any(|it| is_alike(it))) >= 2
            }
        };
        ours.iter().filter(is_old).map(|(vm, _)| *vm).collect()
    }
}

/// Two later versions are known, or one that is two patch releases or two minors on.
fn is_old_talos<'a>(version: &Version, names: impl Iterator<Item = &'a str>) -> bool {
    let later: BTreeSet<_> = names
        .filter_map(talos_version)
        .filter(|other| other > version)
        .collect();
    let is_two_on = |other: &Version| {
        other.minor() > version.minor().next()
            || (other.minor() == version.minor() && *other > version.next_patch())
    };
    later.len() >= 2 || later.iter().any(is_two_on)
}

/// From `talos-VERSION-DIGEST`.
fn talos_version(name: &str) -> Option<Version> {
    let (title, _) = name.rsplit_once('-')?;
    title.strip_prefix("talos-")?.parse().ok()
}

fn ends_in_digest(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(_, end)| {
        end.len() == crate::digest([""]).len() && end.bytes().all(|it| it.is_ascii_hexdigit())
    })
}

/// Proxmox stamps each VM that it creates.
fn made(vm: &LiveVm) -> Option<u64> {
    let meta = vm.active.get("meta")?.to_string();
    let ctime = meta.split(',').find_map(|it| it.strip_prefix("ctime="))?;
    ctime.parse().ok()
}
