//! An HA resource for each VM that is to have one, and the rules on where they run.

mod groups;
mod rules;
mod spread;

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Facts, Standing};
use super::guest::{self, Yard};
use kedge_base::problem::Problem;
use kedge_model::*;

type Services = BTreeSet<String>;

/// The VMs of one owner: a cluster's, or a Proxmox's plain ones.
pub struct Herd<'a> {
    pub yard: &'a Yard<'a>,
    pub controls: Controls<'a>,
    pub owner: Owner,
    pub charges: BTreeMap<VmId, Charge<'a>>,
    pub leavers: BTreeSet<VmId>,
    pub rules: &'a [Rule],
    /// The VMs of each role, under the name of the first rule that keeps them apart.
    pub roles: BTreeMap<String, Vec<VmId>>,
    /// One of them is being taken down, so none is to be moved.
    pub is_busy: bool,
}

pub struct Charge<'a> {
    pub guest: &'a Guest,
    pub presence: Presence<'a>,
    /// It has been in service, so what it lacks was lost.
    pub is_established: bool,
}

#[derive(Clone, Copy)]
pub enum Presence<'a> {
    Unread,
    Foreign,
    Coming,
    Here(&'a LiveVm),
}

impl<'a> Herd<'a> {
    pub fn of_cluster(facts: &'a Facts<'a>, yard: &'a Yard<'a>) -> Self {
        let (cluster, mut charges, mut roles) = (facts.cluster, BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (node, guest, standing) in facts.guests() {
            let presence = match standing {
                Standing::Unknown(_) => Presence::Unread,
                Standing::Foreign(_) => Presence::Foreign,
                Standing::Ours(member) => member.vm.map_or(Presence::Coming, Presence::Here),
                Standing::Missing | Standing::Cloning | Standing::Leaving => Presence::Coming,
            };
            let mark = facts.observed.vms[&guest.vmid].known().and_then(|vm| vm.mark.as_ref());
            charges
                .insert(guest.vmid, Charge { guest, presence, is_established: mark.is_some_and(|mark| mark.joined) });
            if cluster.keeps_roles_apart && guest.ha {
                roles.entry(role_rule(cluster, node.role)).or_default().push(guest.vmid);
            }
        }
        roles.values_mut().for_each(|members| members.sort());
        Self {
            yard,
            controls: facts.controls,
            owner: Owner::new(&cluster.site, Some(&cluster.name)),
            charges,
            leavers: facts.leavers.iter().filter_map(|leaver| leaver.mark.vmid).collect(),
            rules: &cluster.rules,
            roles,
            is_busy: facts.claimant().is_some(),
        }
    }

    pub fn plan(&self, plan: &mut Plan) {
        let wanted: Vec<_> = self.rules.iter().cloned().chain(self.role_rules(plan)).collect();
        for rule in &wanted {
            let affinity = (rule.affinity != Affinity::Apart).then(|| rule.affinity.to_string());
            plan.targets
                .insert(Object::HaRule(rule.name.clone()), digest(rule.members.iter().map(service).chain(affinity)));
        }
        self.remove_surplus(&wanted, plan);
        let coming = self.resources(plan);
        self.warn(&wanted, plan);
        for rule in &wanted {
            if self.estate().ha_rules.is_none() || self.keep(rule, &wanted, &coming, plan) {
                self.separate(rule, &wanted, plan);
            }
        }
    }

    fn estate(&self) -> &'a Estate {
        self.yard.estate
    }

    fn names<'b>(&self, members: impl IntoIterator<Item = &'b VmId>) -> String {
        let name = |vmid| self.charges.get(vmid).map_or_else(|| service(vmid), |charge| charge.guest.name.clone());
        members.into_iter().map(name).collect::<Vec<_>>().join(", ")
    }

    /// Gives the VMs whose resources will come without anyone's help.
    fn resources(&self, plan: &mut Plan) -> BTreeSet<VmId> {
        let is_stuck = |change: &&Change| {
            change.wait().is_some_and(|wait| !matches!(wait.on, Blocker::Progress | Blocker::Supply))
        };
        let stuck: BTreeSet<_> = plan.changes.iter().filter(is_stuck).map(|change| change.object.clone()).collect();
        let mut coming = BTreeSet::new();
        for (vmid, Charge { guest, presence, is_established }) in &self.charges {
            let object = Object::HaResource { node: guest.name.clone(), vmid: *vmid };
            let live = self.estate().ha_resources.get(vmid);
            let unless_held = |vm, next| guest::held(&guest.name, vm, self.estate()).map_or(next, Next::Waits);
            plan.targets.insert(object.clone(), guest.ha.to_string());
            let next = match (presence, live) {
                (Presence::Unread | Presence::Foreign, _) => {
                    plan.unread.insert(object);
                    continue;
                }
                (Presence::Here(vm), Some(live)) if !guest.ha && live.notes.mark().as_ref() == Some(&self.owner) => {
                    let next = match owned_rules(self.estate(), &self.owner)
                        .any(|rule| rule.resources.contains(&service(vmid)))
                    {
                        true => Blocker::Turn.because("the rules go first"),
                        false => Step::RemoveHaResource(*vmid).into(),
                    };
                    let fields = vec![Field::removed("state", &live.state)];
                    plan.changes.push(Change::safe(object, Action::Remove, fields, unless_held(vm, next)));
                    continue;
                }
                _ if live.is_some() || !guest.ha => continue,
                // Adding the resource would boot a VM that is not ready for it.
                (Presence::Here(vm), _) if vm.running => {
                    let notes = Notes::default().with_mark(&self.owner);
                    unless_held(vm, Step::AddHaResource { vm: (*vm).into(), notes }.into())
                }
                _ => Blocker::Turn.because("its VM starts first"),
            };
            let change = Change::safe(object, Action::Create, vec![Field::added("state", "started")], next);
            let held = change.wait().is_some_and(|wait| wait.on == Blocker::Person);
            coming.extend((!held && !stuck.contains(&guest.object())).then_some(*vmid));
            plan.changes.push(if *is_established { change } else { change.caused_by(Cause::Commit) });
        }
        coming
    }

    /// Where HA cannot do what it seems to promise.
    fn warn(&self, wanted: &[Rule], plan: &mut Plan) {
        let (hosts, has_rules) = (self.estate().hosts.len(), self.estate().ha_rules.is_some());
        let mut notice = |object, message: String| plan.find(FindingKind::Notice, object, Problem::new(message));
        if let Some(charge) = self.charges.values().find(|charge| charge.guest.ha && hosts == 1) {
            let object = self.owner.cluster.clone().map_or_else(|| charge.guest.object(), Object::Cluster);
            return notice(object, "with a single host, HA has nowhere to fail over to".into());
        }
        let room = |rule: &Rule| {
            let only =
                |vmid| wanted.iter().filter(|pin| pin.members.contains(vmid)).find_map(|pin| pin.affinity.only_hosts());
            let confined = rule.members.iter().map(only).collect::<Option<Vec<_>>>();
            confined.map_or(hosts, |lists| lists.into_iter().flatten().collect::<BTreeSet<_>>().len())
        };
        // A role's further rules would only say the same again.
        for rule in wanted.iter().filter(|rule| self.roles.contains_key(&rule.name) || self.rules.contains(rule)) {
            let message = match &rule.affinity {
                Affinity::Apart if !has_rules => continue,
                _ if !has_rules => "Proxmox VE 8 has no such rule, so it holds only when a VM is made".into(),
                Affinity::Apart if rule.members.len() == room(rule) => format!(
                    "it leaves no host to fail over to: whichever of {} loses its host stays down",
                    self.names(&rule.members)
                ),
                Affinity::Hosts { ranks, is_strict: true } if ranks.len() == 1 => {
                    format!("it leaves {} no host to fail over to", self.names(&rule.members))
                }
                _ => continue,
            };
            notice(Object::HaRule(rule.name.clone()), message);
        }
    }
}

/// The name of the first rule that keeps a role apart.
pub fn role_rule(cluster: &Cluster, role: Role) -> String {
    format!("kedge-{}-{}-{role}", cluster.site, cluster.name)
}

fn owned_rules<'a>(estate: &'a Estate, owner: &Owner) -> impl Iterator<Item = &'a HaRule> {
    estate.ha_rules.iter().flatten().filter(move |rule| rule.notes.mark().as_ref() == Some(owner))
}

fn service(vmid: &VmId) -> String {
    format!("vm:{vmid}")
}

/// The next step in taking a VM out of its owner's rules and out of HA, stopping it, and destroying it.
pub fn dismantle(estate: &Estate, owner: &Owner, vm: &LiveVm) -> Step {
    let sid = service(&vm.vmid);
    match owned_rules(estate, owner).find(|rule| rule.resources.contains(&sid)) {
        Some(rule) if rule.resources.len() <= rule.affinity.fewest_members() || rule.errors.is_some() => {
            Step::DeleteHaRule(rule.name.clone())
        }
        Some(rule) => {
            Step::UpdateHaRule(HaRule { resources: &rule.resources - &Services::from([sid]), ..rule.clone() })
        }
        None if estate.ha_resources.contains_key(&vm.vmid) => Step::RemoveHaResource(vm.vmid),
        None if vm.running => Step::StopVm(vm.into()),
        None => Step::DestroyVm(vm.into()),
    }
}
