//! `ha.rules`, checked as far as can be without knowing the hosts.

use std::collections::{BTreeMap, BTreeSet};

use super::format::{self, Identifier, Label};
use super::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_model::{Affinity, Rule, VmSpec};

/// The VMs that each name stands for: one, or a pool's.
pub type Names<'a> = BTreeMap<&'a str, Vec<&'a VmSpec>>;

/// Each rule's name starts with `prefix`. A list of `hosts` that VMs under HA are made on also
/// confines them there.
pub fn read(
    entries: &BTreeMap<String, format::Rule>,
    names: &Names,
    prefix: &str,
    keeps_roles_apart: bool,
    source: &Source,
    diagnostics: &mut Diagnostics,
) -> Vec<Rule> {
    let mut rules = host_affinity_rules(names, prefix);
    for (name, entry) in entries {
        let checked = rule(name, entry, names, prefix).and_then(|rule| {
            check_against(&rule, &rules)?;
            check_chain(&rule, &rules, names, keeps_roles_apart)?;
            Ok(rule)
        });
        match checked {
            Ok(rule) => rules.push(rule),
            Err(problem) => diagnostics.add(Problem {
                hint: problem.hint,
                ..source.problem(&["ha", "rules", name], problem.message)
            }),
        }
    }
    rules.retain(|rule| rule.members.len() >= rule.affinity.fewest_members());
    rules
}

fn check_against(rule: &Rule, earlier: &[Rule]) -> Result<(), Problem> {
    if earlier.iter().any(|other| other.name == rule.name) {
        return Err(Problem::new("kedge makes a rule of this name"));
    }
    if let Some((other, why)) = rule.clash(earlier.iter()) {
        return Err(Problem::new(format!(
            "it contradicts {}: {why}",
            other.name
        )));
    }
    Ok(())
}

/// Rules that share a VM keep all their VMs together, also those that no one rule names side by
/// side.
fn check_chain(
    rule: &Rule,
    earlier: &[Rule],
    names: &Names,
    keeps_roles_apart: bool,
) -> Result<(), Problem> {
    let chain = rule.merged_with(earlier.iter()).members;
    if chain == rule.members {
        return Ok(());
    }
    let guests: BTreeMap<_, _> = names
        .values()
        .flatten()
        .filter(|guest| chain.contains(&guest.vmid))
        .map(|guest| (guest.vmid, *guest))
        .collect();
    let guests: Vec<_> = guests.into_values().collect();
    let is_named_together = |one: &VmSpec, other: &VmSpec| {
        earlier.iter().chain([rule]).any(|rule| {
            rule.affinity == Affinity::Together
                && rule.members.contains(&one.vmid)
                && rule.members.contains(&other.vmid)
        })
    };
    for (index, one) in guests.iter().enumerate().filter(|_| keeps_roles_apart) {
        let is_peer = |other: &&&VmSpec| other.group == one.group && !is_named_together(one, other);
        if let Some(other) = guests[..index].iter().find(is_peer) {
            let problem = Problem::new(format!(
                "together with the rules that share its VMs, it puts {} and {} on one host, though their role keeps them apart",
                other.name, one.name
            ));
            return Err(problem.hint("if that is meant, name both in one `together` rule"));
        }
    }
    contradiction(&Affinity::Together, &guests).map_or(Ok(()), Err)
}

fn host_affinity_rules(names: &Names, prefix: &str) -> Vec<Rule> {
    let mut confined = BTreeSet::new();
    let mut widest_first: Vec<_> = names.iter().collect();
    widest_first.sort_by_key(|(name, guests)| guests.iter().all(|guest| guest.name == **name));
    let mut rules = Vec::new();
    for (name, guests) in widest_first {
        let Some(first) = guests.first() else {
            continue;
        };
        if !first.ha || first.allowed_hosts.is_empty() {
            continue;
        }
        let mut members = BTreeSet::new();
        for guest in guests {
            if confined.insert(guest.vmid) {
                members.insert(guest.vmid);
            }
        }
        if !members.is_empty() {
            let ranks = first
                .allowed_hosts
                .iter()
                .map(|host| (host.clone(), 0))
                .collect();
            let affinity = Affinity::Hosts {
                ranks,
                is_strict: true,
            };
            rules.push(Rule {
                name: format!("{prefix}-{name}-hosts"),
                members,
                affinity,
            });
        }
    }
    rules
}

fn rule(name: &str, entry: &format::Rule, names: &Names, prefix: &str) -> Result<Rule, Problem> {
    Label::try_from(name.to_owned()).map_err(Problem::new)?;
    let role = name
        .trim_end_matches(|c: char| c.is_ascii_digit())
        .trim_end_matches('-');
    if ["controlplane", "worker"].contains(&role) && entry.name.is_none() {
        return Err(Problem::new("kedge makes a rule of this name"));
    }
    let is_bare = entry.hosts.is_empty() && entry.strict.is_none();
    let (listed, affinity) = match (&entry.apart, &entry.together, &entry.place) {
        (Some(listed), None, None) if is_bare => (listed, Affinity::Apart),
        (None, Some(listed), None) if is_bare => (listed, Affinity::Together),
        (None, None, Some(listed)) if !entry.hosts.is_empty() => {
            let ranks = entry
                .hosts
                .iter()
                .map(|text| ranked(text))
                .collect::<Option<_>>();
            let ranks = ranks.ok_or_else(|| {
                Problem::new("expected hosts, each with any priority as in pve1:2")
            })?;
            (
                listed,
                Affinity::Hosts {
                    ranks,
                    is_strict: entry.strict == Some(true),
                },
            )
        }
        _ => {
            return Err(Problem::new(
                "a rule has either `apart`, or `together`, or `place` with `hosts`",
            ));
        }
    };
    let mut guests = BTreeMap::new();
    for member in listed {
        let unknown = || {
            Problem::new(format!("`{member}` is not a VM here"))
                .suggest(member, names.keys().copied())
        };
        guests.extend(
            names
                .get(member.as_str())
                .ok_or_else(unknown)?
                .iter()
                .map(|guest| (guest.vmid, *guest)),
        );
    }
    let has_pool = listed
        .iter()
        .any(|member| !guests.values().any(|guest| guest.name == *member));
    if guests.len() < affinity.fewest_members() && !has_pool {
        return Err(Problem::new("it has too few VMs"));
    }
    if let Some(guest) = guests.values().find(|guest| !guest.ha) {
        return Err(
            Problem::new(format!("{} is not under HA", guest.name)).hint("give it `ha: true`")
        );
    }
    if let Some(problem) = contradiction(&affinity, &guests.values().copied().collect::<Vec<_>>()) {
        return Err(problem);
    }
    let name = entry
        .name
        .clone()
        .map_or_else(|| format!("{prefix}-{name}"), |own| own.0);
    Ok(Rule {
        name,
        members: guests.into_keys().collect(),
        affinity,
    })
}

fn ranked(text: &str) -> Option<(String, u32)> {
    let (host, rank) = text.split_once(':').unwrap_or((text, "0"));
    Some((
        Identifier::try_from(host.trim().to_owned()).ok()?.0,
        rank.trim().parse().ok().filter(|rank| *rank <= 1000)?,
    ))
}

/// How the hosts that VMs are to be made on go against their rule.
fn contradiction(affinity: &Affinity, guests: &[&VmSpec]) -> Option<Problem> {
    let placed: Vec<_> = guests
        .iter()
        .filter_map(|guest| Some((&guest.name, guest.host.as_ref()?)))
        .collect();
    let mut pairs = placed
        .iter()
        .enumerate()
        .flat_map(|(index, one)| placed[..index].iter().map(move |other| (other, one)));
    let message = match affinity {
        Affinity::Apart => pairs
            .find(|(a, b)| a.1 == b.1)
            .map(|(a, b)| format!("{} and {} both have the host {}", a.0, b.0, a.1)),
        Affinity::Together => pairs
            .find(|(a, b)| a.1 != b.1)
            .map(|(a, b)| format!("{} and {} have different hosts", a.0, b.0)),
        _ => placed
            .iter()
            .find(|(_, host)| !affinity.admits(host))
            .map(|(name, host)| format!("{name} has the host {host}")),
    };
    Some(
        Problem::new(format!("{}, which the rule forbids", message?))
            .hint("change the `host`, or leave it out"),
    )
}
