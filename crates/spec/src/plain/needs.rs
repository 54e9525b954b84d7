//! `needs`: the plain VMs that must run before others are made.

use std::collections::{BTreeMap, BTreeSet};

use super::key_of;
use crate::Source;
use kedge_base::problem::Problem;
use kedge_model::{NeededVm, VmSpec};

/// The name of replicas stands for them all.
pub fn resolve<'a>(
    names: &[String],
    vms: impl Iterator<Item = &'a VmSpec> + Clone,
    source: &Source,
    key: &[&str],
) -> Result<Vec<NeededVm>, Problem> {
    let mut needed = Vec::new();
    for name in names {
        let named = (vms.clone()).filter(|guest| [&guest.name, &guest.group].contains(&name));
        if name.is_empty() || named.clone().next().is_none() {
            let problem = source.problem(key, format!("its Proxmox has no plain VM `{name}`"));
            return Err(problem.suggest(name, vms.map(key_of)));
        }
        needed.extend(named.map(|guest| NeededVm {
            name: guest.name.clone(),
            vmid: guest.vmid,
        }));
    }
    Ok(needed)
}

pub fn refuse_cycles(vms: &[VmSpec], source: &Source) -> Result<(), Problem> {
    let mut waiting = BTreeMap::from_iter(vms.iter().map(|guest| (guest.name.as_str(), guest)));
    let awaited = |waiting: &BTreeMap<&str, &VmSpec>, guest: &VmSpec| {
        let mut needed = guest.needs.iter().map(|it| it.name.clone());
        needed.find(|name| waiting.contains_key(name.as_str()))
    };
    loop {
        let before = waiting.clone();
        waiting.retain(|_, guest| awaited(&before, guest).is_some());
        if waiting.len() == before.len() {
            break;
        }
    }
    let Some(mut guest) = waiting.values().next().copied() else {
        return Ok(());
    };
    // Each that is left needs another, so the walk comes round.
    let (mut walk, mut seen) = (Vec::new(), BTreeSet::new());
    while seen.insert(&guest.name) {
        walk.push(guest.name.as_str());
        guest = waiting[awaited(&waiting, guest).expect("it waits").as_str()];
    }
    let cycle = Vec::from_iter(walk.into_iter().skip_while(|name| *name != guest.name));
    let message = format!("there is a cycle: {} → {}", cycle.join(" → "), guest.name);
    let problem = source.problem(&["vms", key_of(guest), "needs"], message);
    Err(problem.hint("remove one of these from a `needs`"))
}
