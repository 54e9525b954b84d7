//! Keeping Proxmox's rules equal to those that are wanted.

use std::collections::BTreeSet;
use std::mem::discriminant;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Affinity, Cause, Change, Field, HaRule, Notes, Object, Operator, ProxmoxStep, Queued,
    Rule, VmId, Wait,
};

use super::{HaPlanner, Services, owned_rules, service};
use crate::guest::VmStatus;

/// How a wanted rule compares with Proxmox's rule of that name.
pub enum RuleDiff {
    /// It stands, and is enforced.
    Equal,
    /// It is missing, differs, or is not enforced.
    Differs(Box<Change>),
    /// Someone else's rule has its name.
    Foreign,
    /// Proxmox VE 8 has no rules.
    Unsupported,
}

fn list(services: &Services) -> String {
    services.iter().cloned().collect::<Vec<_>>().join(",")
}

impl HaPlanner<'_> {
    fn removed_services(&self) -> Services {
        self.removed.iter().map(service).collect()
    }

    /// The deletions of this owner's rules that are no longer wanted.
    pub(super) fn surplus_rules(&self, wanted: &[Rule]) -> Vec<Change> {
        let is_ha_turned_off = !self.vms.is_empty() && self.vms.values().all(|vm| !vm.guest.ha);
        let mut changes = Vec::new();
        for live in owned_rules(self.proxmox_state(), &self.owner) {
            // A rule that holds a removed VM goes together with that VM.
            let may_go = is_ha_turned_off || live.resources.is_disjoint(&self.removed_services());
            if may_go && !wanted.iter().any(|rule| rule.name == live.name) {
                let fields = vec![Field::removed("resources", list(&live.resources))];
                let next = Ok(ProxmoxStep::DeleteHaRule(live.name.clone()).into());
                let change = Change::safe(
                    Object::HaRule(live.name.clone()),
                    Action::Remove,
                    fields,
                    next,
                );
                changes.push(change.caused_by(Cause::Commit));
            }
        }
        changes
    }

    /// `coming` are the VMs that are about to become HA resources.
    pub(super) fn diff_rule(&self, rule: &Rule, all: &[Rule], coming: &BTreeSet<VmId>) -> RuleDiff {
        let proxmox_state = self.proxmox_state();
        let Some(live_rules) = &*proxmox_state.ha_rules else {
            return RuleDiff::Unsupported;
        };
        let live = live_rules.iter().find(|live| live.name == rule.name);
        if live.is_some_and(|live| live.notes.mark().as_ref() != Some(&self.owner)) {
            return RuleDiff::Foreign;
        }
        let members = || {
            rule.members
                .iter()
                .filter(|vmid| !matches!(self.vms[vmid].status, VmStatus::Foreign(_)))
        };
        let wanted: Services = members().map(service).collect();
        let gone = &self.removed_services() - &wanted;
        let found = live.map(|live| &live.resources - &gone);
        let mut fields = Vec::new();
        if found.as_ref() != Some(&wanted) {
            fields.push(Field::new(
                "resources",
                found.as_ref().map(list),
                list(&wanted),
            ));
        }
        if live.is_none_or(|live| live.affinity != rule.affinity) {
            fields.push(Field::new(
                "affinity",
                live.map(|live| &live.affinity),
                &rule.affinity,
            ));
        }
        if live.is_some_and(|live| live.disabled) {
            fields.push(Field::new("enabled", Some("no"), "yes"));
        }
        let errors = live.and_then(|live| live.errors.as_ref());
        if fields.is_empty() && errors.is_none() {
            return RuleDiff::Equal;
        }

        // Proxmox takes only HA resources into a rule.
        let present: Services = members()
            .filter(|vmid| proxmox_state.ha_resources.contains_key(vmid))
            .map(service)
            .collect();
        let written = self.to_write(rule, live, &present);
        let lacks_only_resources =
            fields.len() == 1 && present != wanted && found.as_ref() == Some(&present);
        // A member's removal takes it out of the rule, and must not find it put back.
        let is_going = |vmid| matches!(self.vms[vmid].status, VmStatus::BeingRemoved);
        let is_early = (rule.members.iter()).any(|vmid| coming.contains(vmid) || is_going(vmid))
            || written.resources.len() < rule.affinity.fewest_members();
        let next = self
            .check_proxmox_takes(rule, &written, all)
            .and_then(|must_give_way| {
                let step = match live {
                    _ if is_early || lacks_only_resources => return Err(Queued::HaResources.into()),
                    Some(live) if fields.is_empty() && live.resources == written.resources => {
                        return Err(
                            Operator::RuleNotEnforced(errors.cloned().unwrap_or_default()).into(),
                        );
                    }
                    None => ProxmoxStep::CreateHaRule(written),
                    Some(_) if must_give_way => ProxmoxStep::DeleteHaRule(rule.name.clone()),
                    Some(live) if !is_same_type(&live.affinity, &rule.affinity) => {
                        ProxmoxStep::ReplaceHaRule(written)
                    }
                    Some(_) => ProxmoxStep::UpdateHaRule(written),
                };
                Ok(step.into())
            });
        if let Some(errors) = errors {
            fields.push(Field::removed("errors", errors));
        }
        let object = Object::HaRule(rule.name.clone());
        let was_in_sync = self
            .context
            .record
            .last_synced
            .contains_key(&object.to_string());
        let mut change = Change::safe(
            object,
            if live.is_some() {
                Action::Update
            } else {
                Action::Create
            },
            fields,
            next,
        );
        if !was_in_sync
            && !rule
                .members
                .iter()
                .all(|vmid| self.vms[vmid].is_established)
        {
            change.cause = Cause::Commit;
        }
        RuleDiff::Differs(Box::new(change))
    }

    fn to_write(&self, rule: &Rule, live: Option<&HaRule>, present: &Services) -> HaRule {
        let mut resources = present.clone();
        // A node that awaits its removal stays apart from the others while there is a host for it.
        if let Some(live) = live.filter(|live| live.errors.is_none()) {
            let awaiting = &live.resources & &self.removed_services();
            if awaiting.len() + present.len() <= self.proxmox_state().hosts.len() {
                resources.extend(awaiting);
            }
        }
        HaRule {
            name: rule.name.clone(),
            affinity: rule.affinity.clone(),
            resources,
            disabled: false,
            notes: Notes::default().with_mark(&self.owner),
            errors: None,
            digest: live.and_then(|live| live.digest.clone()),
        }
    }

    /// Proxmox would take the rule beside those that it has. Gives true if the live one must be
    /// deleted first, since two rules that swap members would each wait for the other.
    fn check_proxmox_takes(
        &self,
        rule: &Rule,
        written: &HaRule,
        wanted: &[Rule],
    ) -> Result<bool, Wait> {
        let proxmox_state = self.proxmox_state();
        for (host, _) in rule.affinity.ranks().into_iter().flatten() {
            proxmox_state.check_host(host)?;
        }
        let names = self.names(&rule.members);
        let hosts = proxmox_state.hosts.len();
        if rule.affinity == Affinity::Apart && rule.members.len() > hosts {
            return Err(
                Problem::new(format!("{names} cannot be kept apart on {hosts} hosts")).into(),
            );
        }
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for live in proxmox_state.ha_rules.iter().flatten() {
            if !live.disabled {
                let rules = if live.notes.mark().as_ref() == Some(&self.owner) {
                    &mut ours
                } else {
                    &mut theirs
                };
                rules.push(live.rule());
            }
        }
        // One of ours may chain it to more VMs of theirs.
        let chained = rule.merged_with(ours.iter().filter(|live| live.name != rule.name));
        if let Some((other, why)) = chained.clash(theirs.iter()) {
            let problem = Problem::new(format!(
                "for {names}, it contradicts the rule {}: {why}",
                other.name
            ));
            return Err(problem
                .hint("change one of the two; kedge leaves the other as it is")
                .into());
        }
        let Some((other, _)) = written.rule().clash(ours.iter()) else {
            return Ok(false);
        };
        let is_live = ours.iter().any(|live| live.name == rule.name);
        if is_live
            && other.name > rule.name
            && wanted.iter().any(|wanted| wanted.name == other.name)
        {
            return Ok(true);
        }
        Err(Queued::HaRule(other.name.clone()).into())
    }
}

fn is_same_type(live: &Affinity, wanted: &Affinity) -> bool {
    let is_between_vms =
        |affinity: &Affinity| matches!(affinity, Affinity::Apart | Affinity::Together);
    discriminant(live) == discriminant(wanted) || (is_between_vms(live) && is_between_vms(wanted))
}
