//! An HA resource for each VM, and rules that keep the VMs of one role on different hosts.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Facts, Standing};
use crate::model::*;
use crate::problem::Problem;

type Services = BTreeSet<String>;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let rules = facts.observed.estate.ha_rules.as_deref();
    let mut wanted = wanted_rules(facts);
    if rules.is_none() && !std::mem::take(&mut wanted).is_empty() {
        let problem = Problem::new("Proxmox VE 8 has no HA rules, so nothing keeps this cluster's VMs apart");
        plan.find(FindingKind::Notice, Object::Cluster(facts.cluster.name.clone()), problem);
    }
    let (rules, owner) = (rules.unwrap_or_default(), owner(facts));
    let leaving: Services = facts.leavers.iter().map(|leaver| service(leaver.vm.vmid)).collect();
    // A rule that holds a leaver goes together with it.
    let surplus = owned_rules(&facts.observed.estate, &owner).filter(|rule| !wanted.contains_key(&rule.name));
    let surplus: Vec<_> = surplus.filter(|rule| !facts.cluster.ha || rule.resources.is_disjoint(&leaving)).collect();
    for rule in &surplus {
        let fields = vec![Field::removed("resources", list(&rule.resources))];
        let change = Change::safe(
            Object::HaRule(rule.name.clone()),
            Action::Remove,
            fields,
            Step::DeleteHaRule(rule.name.clone()).into(),
        );
        plan.changes.push(change.caused_by(Cause::Commit));
    }
    let coming = resources(facts, &owner, !surplus.is_empty(), plan);
    for (name, members) in wanted {
        let object = Object::HaRule(name.clone());
        plan.targets.insert(object.clone(), digest(members.iter().map(|node| service(node.vmid))));
        match rules.iter().find(|rule| rule.name == name) {
            Some(live) if live.notes.mark().as_ref() != Some(&owner) => {
                let problem = Problem::new("a rule of this name lacks kedge's mark, and is left alone");
                plan.find(FindingKind::Refused, object, problem.hint("delete that rule, and kedge makes its own"));
            }
            live => rule(facts, name, &members, live, &coming, plan),
        }
    }
}

fn owner(facts: &Facts) -> Owner {
    Owner { format: MARK_FORMAT, site: facts.cluster.site.clone(), cluster: facts.cluster.name.clone() }
}

fn owned_rules<'a>(estate: &'a Estate, owner: &Owner) -> impl Iterator<Item = &'a HaRule> {
    estate.ha_rules.iter().flatten().filter(move |rule| rule.notes.mark().as_ref() == Some(owner))
}

fn service(vmid: VmId) -> String {
    format!("vm:{vmid}")
}

fn list(services: &Services) -> String {
    services.iter().cloned().collect::<Vec<_>>().join(",")
}

/// A rule cannot hold more VMs than there are hosts, so a larger role is cut into groups, in the order of vmids.
fn wanted_rules<'a>(facts: &Facts<'a>) -> BTreeMap<String, Vec<&'a Node>> {
    let (cluster, mut rules) = (facts.cluster, BTreeMap::new());
    for role in [Role::ControlPlane, Role::Worker] {
        let mut nodes: Vec<_> = cluster.nodes.iter().filter(|node| cluster.ha && node.role == role).collect();
        nodes.sort_by_key(|node| node.vmid);
        for (index, group) in
            nodes.chunks(facts.observed.estate.hosts.len().max(1)).enumerate().filter(|(_, group)| group.len() > 1)
        {
            let suffix = if index == 0 { String::new() } else { format!("-{}", index + 1) };
            rules.insert(format!("kedge-{}-{}-{role}{suffix}", cluster.site, cluster.name), group.to_vec());
        }
    }
    rules
}

/// Gives the VMs whose resources will come without anyone's help.
fn resources(facts: &Facts, owner: &Owner, rules_first: bool, plan: &mut Plan) -> BTreeSet<VmId> {
    let is_stuck = |change: &Change| change.wait().is_some_and(|wait| wait.on != Blocker::Progress);
    let stuck: BTreeSet<_> =
        plan.changes.iter().filter(|change| is_stuck(change)).map(|change| change.object.clone()).collect();
    let mut coming = BTreeSet::new();
    for (node, standing) in &facts.slots {
        let object = Object::HaResource { node: node.name.clone(), vmid: node.vmid };
        let live = facts.observed.estate.ha_resources.get(&node.vmid);
        plan.targets.insert(object.clone(), facts.cluster.ha.to_string());
        let next = match (standing, live) {
            (Standing::Unknown(_) | Standing::Foreign(_), _) => {
                plan.unread.insert(object);
                continue;
            }
            (Standing::Ours(member), Some(live)) if !facts.cluster.ha && live.notes.mark().as_ref() == Some(owner) => {
                let step = if rules_first {
                    Blocker::Turn.because("the rules go first")
                } else {
                    Step::RemoveHaResource(node.vmid).into()
                };
                let next = member.held().map_or(step, Next::Waits);
                plan.changes.push(Change::safe(
                    object,
                    Action::Remove,
                    vec![Field::removed("state", &live.state)],
                    next,
                ));
                continue;
            }
            _ if live.is_some() || !facts.cluster.ha => continue,
            // Adding the resource would boot a VM that is not ready for it.
            (Standing::Ours(member), _) if member.vm.running => {
                let step = Step::AddHaResource { vm: member.vm.into(), notes: Notes::default().with_mark(owner) };
                member.held().map_or(step.into(), Next::Waits)
            }
            _ => Blocker::Turn.because("its VM starts first"),
        };
        let change = Change::safe(object, Action::Create, vec![Field::added("state", "started")], next);
        let held = change.wait().is_some_and(|wait| wait.on == Blocker::Person);
        coming.extend((!held && !stuck.contains(&node.vm_object())).then_some(node.vmid));
        plan.changes.push(if has_joined(facts, node) { change } else { change.caused_by(Cause::Commit) });
    }
    coming
}

fn has_joined(facts: &Facts, node: &Node) -> bool {
    let mark = facts.observed.vms[&node.vmid].known().and_then(|vm| vm.mark.as_ref());
    mark.is_some_and(|mark| mark.joined)
}

fn rule(
    facts: &Facts,
    name: String,
    members: &[&Node],
    live: Option<&HaRule>,
    coming: &BTreeSet<VmId>,
    plan: &mut Plan,
) {
    let estate = &facts.observed.estate;
    let object = Object::HaRule(name.clone());
    let is_foreign =
        |node: &Node| facts.slots.iter().any(|slot| slot.0.vmid == node.vmid && matches!(slot.1, Standing::Foreign(_)));
    let wanted: Services = members.iter().filter(|node| !is_foreign(node)).map(|node| service(node.vmid)).collect();
    let present: Services =
        estate.ha_resources.keys().map(|vmid| service(*vmid)).filter(|sid| wanted.contains(sid)).collect();
    let leavers: Services = facts.leavers.iter().map(|leaver| service(leaver.vm.vmid)).collect();
    let found = live.map(|live| &live.resources - &leavers);
    let mut fields = Vec::new();
    if found.as_ref() != Some(&wanted) {
        fields.push(Field::new("resources", found.as_ref().map(list), list(&wanted)));
    }
    if live.is_none_or(|live| live.affinity != "negative") {
        fields.push(Field::new("affinity", live.map(|live| &live.affinity), "negative"));
    }
    if live.is_some_and(|live| live.disabled) {
        fields.push(Field::new("enabled", Some("no"), "yes"));
    }
    if fields.is_empty() {
        let errors = live
            .and_then(|live| live.errors.as_ref())
            .map(|errors| Problem::new(format!("Proxmox does not enforce it: {errors}")));
        return errors.into_iter().for_each(|problem| plan.find(FindingKind::Notice, object.clone(), problem));
    }
    // A node that awaits its removal stays apart from the others while there is room.
    let kept =
        live.map(|live| &live.resources & &leavers).filter(|kept| kept.len() + present.len() <= estate.hosts.len());
    let resources = &present | &kept.unwrap_or_default();
    let notes = Notes::default().with_mark(&owner(facts));
    let digest = live.and_then(|live| live.digest.clone());
    let written = HaRule { name, affinity: "negative".into(), resources, disabled: false, notes, errors: None, digest };
    let is_all_there_is = fields.len() == 1 && present != wanted && found.as_ref() == Some(&present);
    let next = match live {
        _ if members.iter().any(|node| coming.contains(&node.vmid))
            || written.resources.len() < 2
            || is_all_there_is =>
        {
            Blocker::Turn.because("its VMs become HA resources first")
        }
        None => Step::CreateHaRule(written).into(),
        Some(live) if live.affinity == "node-affinity" => Step::DeleteHaRule(written.name).into(),
        Some(_) => Step::UpdateHaRule(written).into(),
    };
    let change =
        Change::safe(object.clone(), if live.is_some() { Action::Update } else { Action::Create }, fields, next);
    let is_known = facts.controls.record.settled.contains_key(&object.to_string());
    let is_new = !is_known && !members.iter().all(|node| has_joined(facts, node));
    plan.changes.push(if is_new { change.caused_by(Cause::Commit) } else { change });
}

/// The next step in taking a VM out of its cluster's rules and out of HA. None once it is out.
pub fn withdraw(estate: &Estate, mark: &Mark) -> Option<Step> {
    let owner = Owner { format: MARK_FORMAT, site: mark.site.clone(), cluster: mark.cluster.clone() };
    let sid = service(mark.vmid);
    match owned_rules(estate, &owner).find(|rule| rule.resources.contains(&sid)) {
        Some(rule) if rule.resources.len() <= 2 || rule.affinity != "negative" => {
            Some(Step::DeleteHaRule(rule.name.clone()))
        }
        Some(rule) => {
            Some(Step::UpdateHaRule(HaRule { resources: &rule.resources - &Services::from([sid]), ..rule.clone() }))
        }
        None => estate.ha_resources.contains_key(&mark.vmid).then_some(Step::RemoveHaResource(mark.vmid)),
    }
}
