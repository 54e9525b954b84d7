//! A cluster's HA entries as the key `ha`, under the names that they have.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::discover::ProxmoxInventory;
use crate::onboard::discovered::{Keys, keys, label};
use kedge_base::problem::Problem;
use kedge_model::{Affinity, LiveVm, VmId};

/// Null if no VM is under HA. Also gives the VMs whose present host breaks their rule.
pub fn of(
    inventory: &ProxmoxInventory,
    nodes: &[(&str, &LiveVm)],
    notes: &mut Vec<Problem>,
) -> (Value, BTreeSet<VmId>) {
    let managed: Vec<_> = nodes
        .iter()
        .filter(|(_, vm)| inventory.ha_resources.contains_key(&vm.vmid))
        .collect();
    let mut rules = Keys::new();
    let mut misplaced = BTreeSet::new();
    for live in &inventory.ha_rules {
        let members = live.rule().members;
        let own: Vec<_> = managed
            .iter()
            .filter(|(_, vm)| members.contains(&vm.vmid))
            .collect();
        let (names, hosts): (Vec<_>, BTreeSet<_>) = own
            .iter()
            .map(|(name, vm)| (*name, vm.host.as_str()))
            .unzip();
        let entry = match &live.affinity {
            _ if own.is_empty() => continue,
            _ if live.disabled || live.errors.is_some() => Err("Proxmox does not enforce it"),
            _ if own.len() < members.len() => Err("it also holds other guests"),
            Affinity::Other(_) => Err("kedge does not know its type"),
            Affinity::Apart => Ok((json!({"apart": names}), hosts.len() == own.len())),
            Affinity::Together => Ok((json!({"together": names}), hosts.len() == 1)),
            place @ Affinity::Hosts { is_strict, .. } => {
                let listed = Vec::from_iter(place.host_list().split(',').map(String::from));
                let entry =
                    json!({"place": names, "hosts": listed, "strict": is_strict.then_some(true)});
                Ok((entry, hosts.iter().all(|host| place.admits(host))))
            }
        };
        match entry {
            Err(why) => notes.push(Problem::new(format!(
                "the HA rule {} is left out, and stays as it is: {why}",
                live.name
            ))),
            Ok((entry, is_satisfied)) => {
                if !is_satisfied {
                    misplaced.extend(members);
                }
                let key = label(&live.name)
                    .ok()
                    .filter(|key| !rules.contains_key(key));
                let mut rule = keys(json!({"name": live.name}));
                rule.extend(keys(entry));
                rules.insert(
                    key.unwrap_or_else(|| format!("rule-{}", rules.len() + 1)),
                    rule.into(),
                );
            }
        }
    }
    let ha = keys(json!({"rolesApart": false, "rules": rules}));
    (
        if managed.is_empty() {
            Value::Null
        } else {
            ha.into()
        },
        misplaced,
    )
}
