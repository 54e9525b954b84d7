//! A Proxmox's `vms`: guests that kedge sets up through cloud-init, and no further.

mod image;
pub mod needs;
mod replicas;
mod user_data;
mod variables;

use std::collections::BTreeMap;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::format::{self, Label, NODE_ONLY};
use super::guest::{self, Layers, VmInputs};
use super::{Diagnostics, Source, checks};
use kedge_base::problem::Problem;
use kedge_model::{Properties, Sdn, VmSource, VmSpec, derived_vmid};

/// Proxmox stores SSH keys percent-encoded.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The key that declares a VM.
pub fn key_of(guest: &VmSpec) -> &str {
    if guest.group.is_empty() {
        &guest.name
    } else {
        &guest.group
    }
}

/// `source` is the Proxmox's key.
pub fn read_all(
    site: &str,
    entries: &BTreeMap<String, format::Vm>,
    sdn: &Sdn,
    source: &Source,
    diagnostics: &mut Diagnostics,
) -> Option<Vec<VmSpec>> {
    let copies = |(key, vm): (&String, &format::Vm)| {
        let numbers = match vm.replicas {
            Some(count) => Vec::from_iter((1..=count.0).map(Some)),
            None => vec![None],
        };
        let copies = numbers
            .into_iter()
            .map(|number| read(site, (key, number), vm, sdn, source));
        diagnostics.take(copies.collect::<Result<Vec<_>, _>>())
    };
    let groups = Vec::from_iter(entries.iter().map(copies));
    let mut vms = groups.into_iter().collect::<Option<Vec<_>>>()?.concat();
    let all = vms.clone();
    let mut prints = variables::Prints::of(site);
    for guest in &mut vms {
        let key = key_of(guest).to_owned();
        let vm = &entries[&key];
        let needs = needs::resolve(&vm.needs, all.iter(), source, &["vms", &key, "needs"]);
        guest.needs = diagnostics.take(needs)?;
        let entry = user_data::Entry {
            vm,
            guest,
            all: &all,
            source,
        };
        let user_data = entry.read(&mut prints, &mut diagnostics.warnings);
        guest.user_data = diagnostics.take(user_data)?.map(Arc::new);
    }
    diagnostics.take(needs::refuse_cycles(&vms, source))?;
    Some(vms)
}

fn read(
    site: &str,
    (key, number): (&str, Option<u32>),
    vm: &format::Vm,
    sdn: &Sdn,
    source: &Source,
) -> Result<VmSpec, Problem> {
    let name = &number.map_or(key.to_owned(), |number| format!("{key}-{number}"));
    let offset = number.unwrap_or(1) - 1;
    Label::try_from(name.to_owned()).map_err(|rule| source.problem(&["vms", key], rule))?;
    let layers = Layers::new(source, vec![vec!["vms", key]]);
    if let Some(key) = NODE_ONLY.into_iter().find(|key| layers.has(key)) {
        return Err(layers.problem(&[key], "only a node's VM has this key"));
    }
    let base = match (vm.template, &vm.image, &vm.iso) {
        (Some(template), None, None) => VmSource::Template(template),
        (None, Some(image), None) => VmSource::Image(Arc::new(image::download(image, &layers)?)),
        (None, None, Some(volume)) => guest::iso_volume(volume, &layers)?,
        _ => {
            return Err(layers.problem(
                &[],
                "a VM needs exactly one of `image`, `template` and `iso`",
            ));
        }
    };
    if vm.host.is_some() && !vm.hosts.is_empty() {
        return Err(layers.problem(&["hosts"], "give `host` or `hosts`, not both"));
    }
    let mut settings = guest::resolver(&vm.dns, vm.domain.as_ref());
    let keys = ssh_keys(vm).map_err(|why| layers.problem(&["sshKeys"], why))?;
    // With user data, they go into the seed.
    if vm.user_data.is_none() {
        if let Some(user) = &vm.user {
            settings.insert("ciuser".into(), Properties::plain(&user.0));
        }
        if !keys.is_empty() {
            let encoded = Properties::plain(utf8_percent_encode(&keys.join("\n"), ESCAPED));
            settings.insert("sshkeys".into(), encoded);
        }
    }
    let derived = || derived_vmid([site, "vm", name]);
    let vmid = vm
        .vmid
        .map_or_else(derived, |first| first.saturating_add(offset));
    checks::vmid(vmid).map_err(|why| layers.problem(&["vmid"], why))?;
    let inputs = VmInputs {
        site,
        name,
        vmid,
        host: vm.host.as_ref(),
        allowed_hosts: &vm.hosts,
        group: number.map_or("", |_| key).to_owned(),
        base,
        settings,
        ha: vm.ha.is_some_and(|ha| ha.0),
        is_talos: false,
        may_need_agent: false,
    };
    let mut guest = guest::read(inputs, vm, &layers, sdn)?;
    replicas::count_up(&mut guest.settings, offset, &layers)?;
    Ok(guest)
}

fn ssh_keys(vm: &format::Vm) -> Result<Vec<&str>, &'static str> {
    let entries: &[String] = vm.ssh_keys.as_ref().map_or(&[], |keys| keys.all());
    let lines = entries
        .iter()
        .flat_map(|entry| entry.lines())
        .map(str::trim);
    let keys: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    if !keys.iter().all(|key| {
        key.split_whitespace()
            .skip(1)
            .any(|word| word.starts_with("AAAA"))
    }) {
        return Err("expected public keys, each as a line of authorized_keys");
    }
    Ok(keys)
}
