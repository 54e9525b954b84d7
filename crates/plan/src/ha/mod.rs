//! An HA resource for each VM that is to have one, and the rules on where they run.

mod groups;
mod rules;
mod spread;

use std::collections::{BTreeMap, BTreeSet};

use super::guest::{self, Provisioner};
use super::view::{ClusterView, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

type Services = BTreeSet<String>;

/// The VMs of one owner: a cluster's, or a Proxmox's plain ones.
pub struct HaPlanner<'a> {
    pub provisioner: &'a Provisioner<'a>,
    pub context: PlanContext<'a>,
    pub owner: Owner,
    pub ha_vms: BTreeMap<VmId, HaVm<'a>>,
    pub removed_nodes: BTreeSet<VmId>,
    pub rules: &'a [Rule],
    /// The VMs of each role, under the name of the first rule that keeps them apart.
    pub roles: BTreeMap<String, Vec<VmId>>,
    /// One of them is being taken down, so none is to be moved.
    pub is_busy: bool,
}

pub struct HaVm<'a> {
    pub guest: &'a VmSpec,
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

impl<'a> HaPlanner<'a> {
    pub fn of_cluster(view: &'a ClusterView<'a>, provisioner: &'a Provisioner<'a>) -> Self {
        let (cluster, mut ha_vms, mut roles) = (view.cluster, BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (node, guest, standing) in view.guests() {
            let presence = match standing {
                Standing::Unknown(_) => Presence::Unread,
                Standing::Foreign(_) => Presence::Foreign,
                Standing::Ours(member) => member.vm.map_or(Presence::Coming, Presence::Here),
                Standing::Missing | Standing::Cloning | Standing::Leaving => Presence::Coming,
            };
            let mark = view.observed.vms[&guest.vmid].known().and_then(|vm| vm.mark.as_ref());
            ha_vms.insert(guest.vmid, HaVm { guest, presence, is_established: mark.is_some_and(|mark| mark.joined) });
            if cluster.keeps_roles_apart && guest.ha {
                roles.entry(role_rule(cluster, node.role)).or_default().push(guest.vmid);
            }
        }
        roles.values_mut().for_each(|members| members.sort());
        Self {
            provisioner,
            context: view.context,
            owner: Owner::new(&cluster.site, Some(&cluster.name)),
            ha_vms,
            removed_nodes: view.removed_nodes.iter().filter_map(|removed| removed.mark.vmid).collect(),
            rules: &cluster.rules,
            roles,
            is_busy: view.claimant().is_some(),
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
            if !self.proxmox_state().has_ha_rules() || self.plan_rule(rule, &wanted, &coming, plan) {
                self.separate(rule, &wanted, plan);
            }
        }
    }

    fn proxmox_state(&self) -> &'a ProxmoxState {
        self.provisioner.proxmox_state
    }

    fn names<'b>(&self, members: impl IntoIterator<Item = &'b VmId>) -> String {
        let name = |vmid| self.ha_vms.get(vmid).map_or_else(|| service(vmid), |ha_vm| ha_vm.guest.name.clone());
        members.into_iter().map(name).collect::<Vec<_>>().join(", ")
    }

    /// Gives the VMs whose resources will come without anyone's help.
    fn resources(&self, plan: &mut Plan) -> BTreeSet<VmId> {
        let is_stuck = |change: &&Change| {
            change.wait().is_some_and(|wait| !matches!(wait.on, Blocker::Progress | Blocker::Dependency))
        };
        let stuck: BTreeSet<_> = plan.changes.iter().filter(is_stuck).map(|change| change.object.clone()).collect();
        let mut coming = BTreeSet::new();
        for (vmid, HaVm { guest, presence, is_established }) in &self.ha_vms {
            let object = Object::HaResource { node: guest.name.clone(), vmid: *vmid };
            let live = self.proxmox_state().ha_resources.get(vmid);
            let unless_held =
                |vm, next| guest::operator_hold(&guest.name, vm, self.proxmox_state()).map_or(next, Next::Waits);
            plan.targets.insert(object.clone(), guest.ha.to_string());
            let next = match (presence, live) {
                (Presence::Unread | Presence::Foreign, _) => {
                    plan.unread.insert(object);
                    continue;
                }
                (Presence::Here(vm), Some(live)) if !guest.ha && live.notes.mark().as_ref() == Some(&self.owner) => {
                    let next = match owned_rules(self.proxmox_state(), &self.owner)
                        .any(|rule| rule.resources.contains(&service(vmid)))
                    {
                        true => Blocker::Queued.because("the rules go first"),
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
                _ => Blocker::Queued.because("its VM starts first"),
            };
            let change = Change::safe(object, Action::Create, vec![Field::added("state", "started")], next);
            let operator_hold = change.wait().is_some_and(|wait| wait.on == Blocker::Operator);
            coming.extend((!operator_hold && !stuck.contains(&guest.object())).then_some(*vmid));
            plan.changes.push(if *is_established { change } else { change.caused_by(Cause::Commit) });
        }
        coming
    }

    /// Where HA cannot do what it seems to promise.
    fn warn(&self, wanted: &[Rule], plan: &mut Plan) {
        let (hosts, has_rules) = (self.proxmox_state().hosts.len(), self.proxmox_state().has_ha_rules());
        let mut notice = |object, message: String| plan.find(FindingKind::Notice, object, Problem::new(message));
        if let Some(ha_vm) = self.ha_vms.values().find(|ha_vm| ha_vm.guest.ha && hosts == 1) {
            let object = self.owner.cluster.clone().map_or_else(|| ha_vm.guest.object(), Object::Cluster);
            return notice(object, "with a single host, HA has nowhere to fail over to".into());
        }
        let capacity = |rule: &Rule| {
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
                Affinity::Apart if rule.members.len() == capacity(rule) => format!(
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

fn owned_rules<'a>(proxmox_state: &'a ProxmoxState, owner: &Owner) -> impl Iterator<Item = &'a HaRule> {
    proxmox_state.ha_rules.iter().flatten().filter(move |rule| rule.notes.mark().as_ref() == Some(owner))
}

fn service(vmid: &VmId) -> String {
    format!("vm:{vmid}")
}

/// The next step in taking a VM out of its owner's rules and out of HA, stopping it, and destroying it.
pub fn teardown(proxmox_state: &ProxmoxState, owner: &Owner, vm: &LiveVm) -> Step {
    let sid = service(&vm.vmid);
    match owned_rules(proxmox_state, owner).find(|rule| rule.resources.contains(&sid)) {
        Some(rule) if rule.resources.len() <= rule.affinity.fewest_members() || rule.errors.is_some() => {
            Step::DeleteHaRule(rule.name.clone())
        }
        Some(rule) => {
            Step::UpdateHaRule(HaRule { resources: &rule.resources - &Services::from([sid]), ..rule.clone() })
        }
        None if proxmox_state.ha_resources.contains_key(&vm.vmid) => Step::RemoveHaResource(vm.vmid),
        None if vm.running => Step::StopVm(vm.into()),
        None => Step::DestroyVm(vm.into()),
    }
}
