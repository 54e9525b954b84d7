//! The API of HA rules, which came with version 9.

use serde_json::{Value, json};

use super::feasibility::violations;
use super::{
    check_digest, digest, edit, members, priorities, section_row, sorted_list, text, vmid_of,
};
use crate::proxmox::api::{Call, Error, Reply, merged};
use crate::proxmox::{Proxmox, Section, property};

impl Proxmox {
    pub fn read_rules(&self, call: &Call) -> Reply {
        let wanted = self.ha.rules.iter().filter(|(_, rule)| {
            call.get("type")
                .is_none_or(|kind| kind == text(rule, "type"))
                && call
                    .get("resource")
                    .is_none_or(|sid| vmid_of(sid).is_some_and(|id| members(rule).contains(&id)))
        });
        let names: Vec<_> = wanted.map(|(name, _)| name.as_str()).collect();
        Ok(self.rule_rows(|name| names.contains(&name)).into())
    }

    pub fn read_rule(&self, call: &Call) -> Reply {
        let wanted = call.text("rule");
        self.rule_rows(|name| name == wanted)
            .pop()
            .ok_or_else(|| format!("no such ha rule '{wanted}'").into())
    }

    pub fn add_rule(&mut self, call: &Call) -> Reply {
        let name = call.text("rule");
        let outcome = if self.ha.rules.contains_key(name) {
            Err(format!("HA rule '{name}' already defined").into())
        } else {
            self.store_rule(
                call,
                Section::from([("type".to_owned(), call.text("type").to_owned())]),
            )
        };
        outcome.map_err(|error| Error {
            message: format!("create ha rule failed: {}", error.message),
            ..error
        })
    }

    pub fn edit_rule(&mut self, call: &Call) -> Reply {
        let name = call.text("rule");
        let rule = check_digest(call, &self.ha.rules).and_then(|()| {
            self.ha
                .rules
                .get(name)
                .cloned()
                .ok_or_else(|| format!("HA rule '{name}' does not exist"))
        });
        let outcome = rule
            .map_err(Error::from)
            .and_then(|rule| self.store_rule(call, rule));
        outcome.map_err(|error| Error {
            message: format!("update HA rules failed: {}", error.message),
            ..error
        })
    }

    /// Deleting a rule that is not there succeeds.
    pub fn remove_rule(&mut self, call: &Call) -> Reply {
        self.ha.rules.shift_remove(call.text("rule"));
        Ok(Value::Null)
    }

    /// The hosts that the checks count: those in the manager's status, offline ones too.
    pub(super) fn known_to_manager(&self) -> Vec<&str> {
        if self.ha.master.is_none() {
            return Vec::new();
        }
        self.hosts.keys().map(String::as_str).collect()
    }

    fn store_rule(&mut self, call: &Call, mut rule: Section) -> Reply {
        let name = call.text("rule");
        let mut call = call.clone();
        call.parameters
            .retain(|key, value| key != "disable" || value == "1");
        let (own, foreign): (&[&str], &[&str]) = match text(&rule, "type") {
            "node-affinity" => (&["nodes", "strict"], &["affinity"]),
            _ => (&["affinity"], &["nodes", "strict"]),
        };
        if let Some(key) = foreign.iter().find(|key| call.get(key).is_some()) {
            return Err(format!("unexpected property '{key}'").into());
        }
        edit(
            &mut rule,
            &call,
            &[own, &["resources", "comment", "disable"]].concat(),
            &["resources", own[0]],
        )?;
        for key in ["resources", "nodes"] {
            let Some(list) = rule.get_mut(key) else {
                continue;
            };
            *list = sorted_list(property::list(list).map(str::to_owned));
            if list.is_empty() {
                return Err(format!("no {key} were specified").into());
            }
        }
        let is_managed =
            |sid: &&str| vmid_of(sid).is_some_and(|vmid| self.ha.resources.contains_key(&vmid));
        let unmanaged: Vec<_> = property::list(text(&rule, "resources"))
            .filter(|sid| !is_managed(sid))
            .collect();
        if call.get("resources").is_some() && !unmanaged.is_empty() {
            return Err(
                format!("cannot use unmanaged resource(s) {}.", unmanaged.join(", ")).into(),
            );
        }
        if let Some(host) = priorities(&rule)
            .into_keys()
            .find(|host| !self.hosts.contains_key(*host))
        {
            return Err(format!("cannot use non-existent node(s) {host}.").into());
        }
        let mut rules = self.ha.rules.clone();
        rules.insert(name.to_owned(), rule);
        // Only this rule is judged, though it may spoil others.
        if let Some(reasons) = violations(&rules, &self.known_to_manager()).get(name) {
            // Inside the config's lock, an exception is flattened into text.
            return Err(format!(
                "400 Rule '{name}' is invalid.\nresources: {}",
                reasons.join(", ")
            )
            .into());
        }
        self.ha.rules = rules;
        Ok(Value::Null)
    }

    fn rule_rows(&self, wanted: impl Fn(&str) -> bool) -> Vec<Value> {
        let violations = violations(&self.ha.rules, &self.known_to_manager());
        let digest = digest(&self.ha.rules);
        let rules = self
            .ha
            .rules
            .iter()
            .zip(1..)
            .filter(|((name, _), _)| wanted(name));
        let row = |((name, rule), order): ((&String, &Section), u32)| {
            let errors = violations
                .get(name.as_str())
                .map(|reasons| json!({"resources": reasons}));
            let strict = rule.contains_key("nodes").then_some(0);
            let row = json!({"rule": name, "digest": digest, "order": order, "strict": strict, "errors": errors});
            merged(row, section_row(rule))
        };
        rules.map(row).collect()
    }
}
