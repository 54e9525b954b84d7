//! High availability: what is configured, and what the manager makes of it.

mod disarm;
mod feasibility;
mod groups;
mod manager;
mod placement;
mod resources;
mod rules;
mod status;

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde_json::{Value, json};
use sha1::{Digest, Sha1};

use super::api::Call;
use super::{Section, property};
use crate::hardware::Cause;
use kedge_base::Time;
use manager::Service;

pub use disarm::DisarmMode;

pub const STALE: &str = "detected modified configuration - file changed by other user? Try again.";

#[derive(Clone, Default)]
pub struct Ha {
    pub resources: BTreeMap<u32, Section>,
    /// In the order of their creation.
    pub rules: IndexMap<String, Section>,
    pub groups: BTreeMap<String, Section>,
    pub quorum_lost_at: Option<Time>,
    /// Hosts that have booted, and start their VMs once there is quorum.
    pub awaiting_quorum: BTreeSet<String>,
    /// None until the manager has run for the first time. Until then it knows of no host.
    master: Option<String>,
    services: BTreeMap<u32, Service>,
    /// Migrations that the manager has yet to see.
    queued: BTreeMap<u32, String>,
    /// The host in maintenance that each service was moved off, and returns to.
    displaced: BTreeMap<u32, String>,
    /// Who last asked for each resource to stop. A later start does not call off a stop under way.
    stop_asked_by: BTreeMap<u32, Cause>,
    disarm: Option<disarm::Disarm>,
    /// A request that the manager has yet to see.
    queued_arming: Option<disarm::Request>,
}

/// Takes `vm:100` and `100`.
pub fn vmid_of(sid: &str) -> Option<u32> {
    let digits = sid.strip_prefix("vm:").unwrap_or(sid);
    if !digits.starts_with('+') {
        digits.parse().ok()
    } else {
        None
    }
}

impl Ha {
    /// Whether calls about the VM's power go through the manager.
    pub fn manages(&self, vmid: u32) -> bool {
        self.requested(vmid).is_some_and(|state| state != "ignored")
            && !self.is_disarmed(DisarmMode::Ignore)
    }

    /// Gives the state that was requested before.
    pub fn request(&mut self, vmid: u32, state: &str) -> Option<String> {
        self.resources
            .get_mut(&vmid)?
            .insert("state".to_owned(), state.to_owned())
    }

    /// Purging also takes it out of rules, and deletes those that this empties.
    pub fn forget(&mut self, vmid: u32, purge: bool) {
        if self.resources.remove(&vmid).is_some() && purge {
            self.rules.retain(|_, rule| {
                let rest = members(rule).into_iter().filter(|member| *member != vmid);
                let rest = sorted_list(rest.map(|member| format!("vm:{member}")));
                rule.insert("resources".to_owned(), rest.clone());
                !rest.is_empty()
            });
        }
    }

    fn requested(&self, vmid: u32) -> Option<&str> {
        self.resources.get(&vmid)?.get("state").map(String::as_str)
    }
}

fn text<'a>(section: &'a Section, key: &str) -> &'a str {
    section.get(key).map_or("", String::as_str)
}

fn members(rule: &Section) -> BTreeSet<u32> {
    property::list(text(rule, "resources"))
        .filter_map(vmid_of)
        .collect()
}

/// The hosts of a node rule or a group.
fn priorities(section: &Section) -> BTreeMap<&str, u32> {
    let pairs = property::list(text(section, "nodes"))
        .map(|node| node.split_once(':').unwrap_or((node, "0")));
    pairs
        .map(|(host, priority)| (host, priority.parse().unwrap_or(0)))
        .collect()
}

/// Sorted as text, so `vm:1000` comes before `vm:200`.
fn sorted_list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(items)).join(",")
}

/// One digest covers a whole file of sections.
pub(super) fn digest(file: &impl std::fmt::Debug) -> String {
    hex::encode(Sha1::digest(format!("{file:?}")))
}

pub(super) fn check_digest(call: &Call, file: &impl std::fmt::Debug) -> Result<(), String> {
    call.check_digest(&digest(file), STALE)
}

/// Applies a call's `delete` list, and its values for `keys`.
pub(super) fn edit(
    section: &mut Section,
    call: &Call,
    keys: &[&str],
    required: &[&str],
) -> Result<(), String> {
    for key in property::list(call.text("delete")) {
        match key {
            _ if !keys.contains(&key) => return Err(format!("no such option '{key}'")),
            _ if required.contains(&key) => {
                return Err(format!("unable to delete required option '{key}'"));
            }
            _ if call.get(key).is_some() => {
                return Err(format!(
                    "cannot set and delete property '{key}' at the same time!"
                ));
            }
            _ => section.remove(key),
        };
    }
    section.extend(
        keys.iter()
            .filter_map(|key| Some((key.to_string(), call.get(key)?.to_owned()))),
    );
    let missing = required.iter().find(|key| !section.contains_key(**key));
    missing.map_or(Ok(()), |key| {
        Err(format!("missing value for required option '{key}'"))
    })
}

fn section_row(section: &Section) -> Value {
    let shown = |(key, value): (&String, &String)| match value.parse::<u64>() {
        Ok(number) if !matches!(key.as_str(), "comment" | "nodes") => (key.clone(), json!(number)),
        _ => (key.clone(), json!(value)),
    };
    section.iter().map(shown).collect()
}
