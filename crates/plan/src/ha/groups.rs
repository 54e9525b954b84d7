//! The rules that keep each role apart. One rule holds no more VMs than there are hosts, so a
//! larger role has several.

use std::collections::{BTreeMap, BTreeSet};

use super::{HaPlanner, owned_rules};
use kedge_base::problem::Problem;
use kedge_model::{Affinity, FindingKind, HaRule, Object, Plan, Rule, VmId};

impl HaPlanner<'_> {
    pub(super) fn role_rules(&self, plan: &mut Plan) -> Vec<Rule> {
        let live: Vec<_> = owned_rules(self.proxmox_state(), &self.owner)
            .map(HaRule::rule)
            .collect();
        let mut rules = Vec::new();
        for (name, members) in &self.roles {
            let groups = self.groups(name, members, &live);
            if groups.len() > 1
                && members.len() <= self.proxmox_state().hosts.len()
                && name.ends_with("controlplane")
            {
                let problem = Problem::new(format!(
                    "the other rules do not let all of {} be kept apart",
                    self.names(members)
                ));
                plan.find(FindingKind::Notice, Object::HaRule(name.clone()), problem);
            }
            for (number, group) in groups {
                if group.len() > 1 {
                    rules.push(apart(name, number, group));
                }
            }
        }
        rules
    }

    /// A VM stays in the rule that it is in, so that scaling moves no other. A new one goes where
    /// it costs no move.
    fn groups(
        &self,
        name: &str,
        members: &[VmId],
        live: &[Rule],
    ) -> BTreeMap<usize, BTreeSet<VmId>> {
        let hosts = self.proxmox_state().hosts.len().max(1);
        let needed = members.len().div_ceil(hosts);
        let is_feasible = |group: &BTreeSet<VmId>| {
            group.len() <= hosts
                && (self.rules.is_empty()
                    || apart(name, 1, group.clone())
                        .clash(self.rules.iter())
                        .is_none())
        };
        let mut left = BTreeSet::from_iter(members.iter().copied());
        let mut groups = BTreeMap::new();
        let number_of = |rule: &Rule| match rule.name.strip_prefix(name)? {
            "" => Some(1),
            suffix => suffix
                .strip_prefix('-')?
                .parse::<usize>()
                .ok()
                .filter(|number| *number > 1),
        };
        // Once all fit into one rule, only one keeps them all apart.
        let is_current =
            |(number, _): &(usize, &Rule)| *number == 1 || needed > 1 || !self.rules.is_empty();
        for (number, rule) in live
            .iter()
            .filter_map(|rule| Some((number_of(rule)?, rule)))
            .filter(is_current)
            .collect::<BTreeMap<_, _>>()
        {
            let group = &rule.members & &left;
            if group.len() > 1 && is_feasible(&group) {
                left = &left - &group;
                groups.insert(number, group);
            }
        }
        let host = |vmid: &VmId| self.provisioner.host_of(self.vms[vmid].guest);
        for vmid in left {
            let has_room = |group: &BTreeSet<VmId>| {
                group.len() < hosts && is_feasible(&(group | &BTreeSet::from([vmid])))
            };
            let mut open = groups.iter().filter(|(_, group)| has_room(group));
            let needs_no_move = |group: &BTreeSet<VmId>| {
                host(&vmid).is_none() || group.iter().all(|peer| host(peer) != host(&vmid))
            };
            let mut chosen = open
                .clone()
                .find(|(_, group)| needs_no_move(group))
                .map(|(number, _)| *number);
            if chosen.is_none() && groups.len() >= needed {
                chosen = open.next().map(|(number, _)| *number);
            }
            let number = chosen
                .or_else(|| (1..).find(|number| !groups.contains_key(number)))
                .unwrap_or_default();
            groups.entry(number).or_default().insert(vmid);
        }
        groups
    }

    /// The VMs that Git would have made beside another of their role, although there is a host for
    /// each.
    pub fn misplaced(&self) -> BTreeMap<VmId, Problem> {
        let mut misplaced = BTreeMap::new();
        let is_coming = |vmid: &&VmId| self.vms[*vmid].status.is_coming();
        let small = self
            .roles
            .iter()
            .filter(|(_, members)| members.len() <= self.proxmox_state().hosts.len());
        for (name, members) in small {
            for vmid in members.iter().filter(is_coming) {
                let Some(host) = &self.vms[vmid].guest.host else {
                    continue;
                };
                let is_beside = |peer: &&VmId| {
                    let guest = self.vms[*peer].guest;
                    let may_separate = apart(name, 1, [*vmid, **peer].into())
                        .clash(self.rules.iter())
                        .is_none();
                    *peer != vmid
                        && guest.host.as_ref() == Some(host)
                        && self.provisioner.host_of(guest) == Some(host)
                        && may_separate
                };
                if let Some(peer) = members.iter().find(is_beside) {
                    let pair = self.names(&BTreeSet::from([*vmid, *peer]));
                    let problem = Problem::new(format!(
                        "{pair} both have the host {host}, and {name} keeps them apart"
                    ));
                    misplaced.insert(*vmid, problem.hint("change one's `host`, or leave it out"));
                }
            }
        }
        misplaced
    }
}

fn apart(name: &str, number: usize, members: BTreeSet<VmId>) -> Rule {
    let name = if number == 1 {
        name.to_owned()
    } else {
        format!("{name}-{number}")
    };
    Rule {
        name,
        members,
        affinity: Affinity::Apart,
    }
}
