//! The seven checks that a set of rules must pass. A rule that fails one stays listed, and is not
//! enforced.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::{members, priorities, text};
use crate::proxmox::{Section, property};

struct Rule<'a> {
    name: &'a str,
    members: BTreeSet<u32>,
    section: &'a Section,
}

pub fn merge_overlapping(sets: impl Iterator<Item = BTreeSet<u32>>) -> Vec<BTreeSet<u32>> {
    let mut merged: Vec<BTreeSet<u32>> = Vec::new();
    for mut set in sets {
        let touched: Vec<_> = merged
            .extract_if(.., |other| !other.is_disjoint(&set))
            .collect();
        set.extend(touched.into_iter().flatten());
        merged.push(set);
    }
    merged
}

/// The reasons against each rule that has any. Disabled rules take no part.
pub fn violations<'a>(
    rules: &'a IndexMap<String, Section>,
    hosts: &[&str],
) -> BTreeMap<&'a str, Vec<&'static str>> {
    let enabled = rules
        .iter()
        .filter(|(_, rule)| !property::is_on(rule, "disable"));
    let rules: Vec<_> = enabled
        .map(|(name, section)| Rule {
            name,
            members: members(section),
            section,
        })
        .collect();
    let with = |affinity| {
        rules
            .iter()
            .filter(|rule| text(rule.section, "affinity") == affinity)
            .collect::<Vec<_>>()
    };
    let together = with("positive");
    let apart = with("negative");
    let pinned = with("");
    let pins_on = |members: &BTreeSet<u32>| -> Vec<&Rule> {
        pinned
            .iter()
            .copied()
            .filter(|pin| !pin.members.is_disjoint(members))
            .collect()
    };
    let pins_of = |rule: &Rule| pins_on(&rule.members);
    // Rules that keep a common member together are judged as one.
    let groups = merge_overlapping(together.iter().map(|rule| rule.members.clone()));
    let group_of = |rule: &Rule| {
        groups
            .iter()
            .find(|group| !group.is_disjoint(&rule.members))
    };
    let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut reject = |rules: &[&Rule<'a>], reason| {
        for rule in rules {
            let reasons = found.entry(rule.name).or_default();
            if !reasons.contains(&reason) {
                reasons.push(reason);
            }
        }
    };
    for rule in together.iter().chain(&apart) {
        if rule.members.len() < 2 {
            reject(
                &[rule],
                "rule is ineffective as there are less than two resources",
            );
        }
        let mut ranked: Vec<&Rule> = pins_of(rule);
        ranked.retain(|pin| BTreeSet::from_iter(priorities(pin.section).into_values()).len() > 1);
        if !ranked.is_empty() {
            reject(
                &[rule],
                "resources are in node affinity rules with multiple priorities",
            );
            reject(
                &ranked,
                "resources are in a resource affinity rule and cannot be in a node affinity rule with \
                 multiple priorities",
            );
        }
    }
    for rule in &apart {
        if rule.members.len() > hosts.len() {
            reject(&[rule], "rule defines more resources than available nodes");
        }
        for other in &together {
            if group_of(other).is_some_and(|group| group.intersection(&rule.members).count() > 1) {
                reject(
                    &[rule],
                    "rule shares two or more resources with a positive resource affinity rule",
                );
                reject(
                    &[other],
                    "rule shares two or more resources with a negative resource affinity rule",
                );
            }
        }
        let pins: Vec<&Rule> = pins_of(rule);
        let confined = rule
            .members
            .iter()
            .filter(|vmid| pins.iter().any(|pin| pin.members.contains(vmid)))
            .count();
        let room: BTreeSet<_> = pins
            .iter()
            .flat_map(|pin| priorities(pin.section).into_keys())
            .collect();
        if room.len() < confined {
            reject(
                &[rule],
                "two or more resources are restricted to less nodes than available to the resources",
            );
            reject(
                &pins,
                "at least one resource is in a negative resource affinity rule and this rule would \
                 restrict these to less nodes than available to the resources",
            );
        }
    }
    for rule in &together {
        let pins = group_of(rule).map(pins_on).unwrap_or_default();
        if pins.len() > 1 {
            reject(&[rule], "resources are in multiple node affinity rules");
            reject(
                &pins,
                "at least one resource is in a positive resource affinity rule and there are other \
                 resources in at least one other node affinity rule already",
            );
        }
    }
    for rule in pinned.iter().filter(|rule| Vec::len(&pins_of(rule)) > 1) {
        reject(
            &[rule],
            "a resource is already used in another node affinity rule",
        );
    }
    found
}
