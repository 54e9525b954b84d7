//! Keeping Proxmox's rules equal to those that are wanted.

use std::collections::BTreeSet;
use std::mem::discriminant;

use super::{HaPlanner, Presence, Services, owned_rules, service};
use crate::guest::{Stop, decide, wait};
use kedge_base::problem::Problem;
use kedge_model::*;

fn list(services: &Services) -> String {
    services.iter().cloned().collect::<Vec<_>>().join(",")
}

impl HaPlanner<'_> {
    fn leaving(&self) -> Services {
        self.removed_nodes.iter().map(service).collect()
    }

    pub(super) fn remove_surplus(&self, wanted: &[Rule], plan: &mut Plan) {
        let has_ha = self.ha_vms.values().any(|ha_vm| ha_vm.guest.ha);
        // A rule that holds a leaver goes together with it.
        let may_go =
            |live: &HaRule| live.resources.is_disjoint(&self.leaving()) || (!has_ha && !self.ha_vms.is_empty());
        let surplus = owned_rules(self.proxmox_state(), &self.owner)
            .filter(|live| !wanted.iter().any(|rule| rule.name == live.name));
        for rule in surplus.filter(|live| may_go(live)) {
            let (fields, step) =
                (vec![Field::removed("resources", list(&rule.resources))], Step::DeleteHaRule(rule.name.clone()));
            let change = Change::safe(Object::HaRule(rule.name.clone()), Action::Remove, fields, step.into());
            plan.changes.push(change.caused_by(Cause::Commit));
        }
    }

    /// Tells whether the rule stands, and is enforced.
    pub(super) fn plan_rule(&self, rule: &Rule, all: &[Rule], coming: &BTreeSet<VmId>, plan: &mut Plan) -> bool {
        let (proxmox_state, object) = (self.proxmox_state(), Object::HaRule(rule.name.clone()));
        let live = proxmox_state.ha_rules.iter().flatten().find(|live| live.name == rule.name);
        if live.is_some_and(|live| live.notes.mark().as_ref() != Some(&self.owner)) {
            let problem = Problem::new("a rule of this name lacks kedge's mark, and is left alone");
            plan.find(FindingKind::Refused, object, problem.hint("delete that rule, and kedge makes its own"));
            return false;
        }
        let ours = || rule.members.iter().filter(|vmid| !matches!(self.ha_vms[vmid].presence, Presence::Foreign));
        let wanted: Services = ours().map(service).collect();
        let present: Services =
            ours().filter(|vmid| proxmox_state.ha_resources.contains_key(vmid)).map(service).collect();
        let found = live.map(|live| &live.resources - &self.leaving());
        let mut fields = Vec::new();
        if found.as_ref() != Some(&wanted) {
            fields.push(Field::new("resources", found.as_ref().map(list), list(&wanted)));
        }
        if live.is_none_or(|live| live.affinity != rule.affinity) {
            fields.push(Field::new("affinity", live.map(|live| &live.affinity), &rule.affinity));
        }
        if live.is_some_and(|live| live.disabled) {
            fields.push(Field::new("enabled", Some("no"), "yes"));
        }
        let errors = live.and_then(|live| live.errors.as_ref());
        if fields.is_empty() && errors.is_none() {
            return true;
        }
        // A node that awaits its removal stays apart from the others while there is room.
        let kept = live
            .map(|live| &live.resources & &self.leaving())
            .filter(|kept| kept.len() + present.len() <= proxmox_state.hosts.len());
        let written = HaRule {
            name: rule.name.clone(),
            affinity: rule.affinity.clone(),
            resources: &present | &kept.filter(|_| errors.is_none()).unwrap_or_default(),
            disabled: false,
            notes: Notes::default().with_mark(&self.owner),
            errors: None,
            digest: live.and_then(|live| live.digest.clone()),
        };
        let is_all_there_is = fields.len() == 1 && present != wanted && found.as_ref() == Some(&present);
        let is_early = rule.members.iter().any(|vmid| coming.contains(vmid))
            || written.resources.len() < rule.affinity.fewest_members();
        let step = self.check(rule, &written, all).and_then(|step| match live {
            _ if is_early || is_all_there_is => wait(Blocker::Queued, "its VMs become HA resources first"),
            Some(live) if fields.is_empty() && live.resources == written.resources => {
                wait(Blocker::Operator, format!("Proxmox does not enforce it: {}", errors.map_or("", String::as_str)))
            }
            Some(live) if !is_same_type(&live.affinity, &rule.affinity) => {
                Ok(step.unwrap_or(Step::ReplaceHaRule(written)))
            }
            Some(_) => Ok(step.unwrap_or(Step::UpdateHaRule(written))),
            None => Ok(Step::CreateHaRule(written)),
        });
        fields.extend(errors.map(|errors| Field::removed("errors", errors)));
        let next = decide(plan, object.clone(), step);
        let change =
            Change::safe(object.clone(), if live.is_some() { Action::Update } else { Action::Create }, fields, next);
        let is_known = self.context.record.last_synced.contains_key(&object.to_string());
        let is_new = !is_known && !rule.members.iter().all(|vmid| self.ha_vms[vmid].is_established);
        plan.changes.push(if is_new { change.caused_by(Cause::Commit) } else { change });
        false
    }

    /// Whether Proxmox would take a rule beside those that it has. Gives any step that must come first.
    fn check(&self, rule: &Rule, written: &HaRule, wanted: &[Rule]) -> Result<Option<Step>, Stop> {
        let (proxmox_state, names) = (self.proxmox_state(), || self.names(&rule.members));
        rule.affinity.ranks().into_iter().flatten().try_for_each(|(host, _)| proxmox_state.check_host(host))?;
        if rule.affinity == Affinity::Apart && rule.members.len() > proxmox_state.hosts.len() {
            return Err(Problem::new(format!(
                "{} cannot be kept apart on {} hosts",
                names(),
                proxmox_state.hosts.len()
            ))
            .into());
        }
        let others = proxmox_state
            .ha_rules
            .iter()
            .flatten()
            .filter(|live| !live.disabled && !live.resources.is_disjoint(&written.resources));
        let (ours, theirs): (Vec<_>, Vec<_>) = others.partition(|live| live.notes.mark().as_ref() == Some(&self.owner));
        let [ours, theirs] = [ours, theirs].map(|rules| rules.into_iter().map(HaRule::rule).collect::<Vec<_>>());
        if let Some((other, why)) = rule.clash(theirs.iter()) {
            let problem = Problem::new(format!("for {}, it contradicts the rule {}: {why}", names(), other.name));
            return Err(problem.hint("change one of the two; kedge leaves the other as it is").into());
        }
        let Some((other, _)) = written.rule().clash(ours.iter()) else { return Ok(None) };
        // Two rules that swap members would each wait for the other.
        let gives_way = ours.iter().any(|live| live.name == rule.name)
            && wanted.iter().any(|it| it.name == other.name && it.name > rule.name);
        if gives_way {
            Ok(Some(Step::DeleteHaRule(rule.name.clone())))
        } else {
            wait(Blocker::Queued, format!("{} changes first", other.name))
        }
    }
}

fn is_same_type(live: &Affinity, wanted: &Affinity) -> bool {
    let is_between_vms = |affinity: &Affinity| matches!(affinity, Affinity::Apart | Affinity::Together);
    discriminant(live) == discriminant(wanted) || (is_between_vms(live) && is_between_vms(wanted))
}
