//! An HA resource for each VM that is to have one, and the rules on where they run.

mod groups;
mod rules;
mod spread;

use std::collections::{BTreeMap, BTreeSet};

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Affinity, Blocker, Cause, Change, Cluster, Field, FindingKind, HaRule, HaState, LiveVm,
    Next, Notes, Object, Owner, Plan, PlanContext, ProxmoxState, ProxmoxStep, Queued, Role, Rule,
    VmId, VmSpec, digest,
};

use self::rules::RuleDiff;
use crate::guest::{self, Provisioner, VmStatus};
use crate::view::ClusterView;

type Services = BTreeSet<String>;

/// The VMs of one owner: a cluster's, or a Proxmox's plain ones.
pub struct HaPlanner<'a> {
    pub provisioner: &'a Provisioner<'a>,
    pub context: PlanContext<'a>,
    pub owner: Owner,
    pub vms: BTreeMap<VmId, HaVm<'a>>,
    /// Those that have left Git.
    pub removed: BTreeSet<VmId>,
    pub rules: &'a [Rule],
    /// The VMs of each role, under the name of the first rule that keeps them apart.
    pub roles: BTreeMap<String, Vec<VmId>>,
    /// One of them is being taken down, so none is to be moved.
    pub is_busy: bool,
}

pub struct HaVm<'a> {
    pub guest: &'a VmSpec,
    pub status: VmStatus<'a, &'a LiveVm>,
    /// It has been in service, so what it lacks was lost.
    pub is_established: bool,
}

impl<'a> HaPlanner<'a> {
    pub fn of_cluster(view: &'a ClusterView<'a>, provisioner: &'a Provisioner<'a>) -> Self {
        let cluster = view.cluster;
        let mut vms = BTreeMap::new();
        let mut roles = BTreeMap::<_, Vec<_>>::new();
        for (spec, guest, status) in view.guests() {
            let seen = &view.observed.vms[&guest.vmid];
            let status = match status {
                VmStatus::BeingRemoved => VmStatus::BeingRemoved,
                _ => VmStatus::of(seen, |vm| status.ours().and(Some(vm))),
            };
            let is_established = seen
                .known()
                .and_then(|vm| vm.mark.as_ref())
                .is_some_and(|mark| mark.joined);
            vms.insert(
                guest.vmid,
                HaVm {
                    guest,
                    status,
                    is_established,
                },
            );
            if cluster.keeps_roles_apart && guest.ha {
                roles
                    .entry(role_rule(cluster, spec.role))
                    .or_default()
                    .push(guest.vmid);
            }
        }
        for members in roles.values_mut() {
            members.sort();
        }
        Self {
            provisioner,
            context: view.context,
            owner: Owner::new(&cluster.site, Some(&cluster.name)),
            vms,
            removed: view
                .removed_nodes
                .iter()
                .filter_map(|node| node.mark.vmid)
                .collect(),
            rules: &cluster.rules,
            roles,
            is_busy: view.claimed_node().is_some(),
        }
    }

    /// `vm_changes` tell which VMs will not be running soon.
    pub fn plan(&self, vm_changes: &[Change]) -> Plan {
        let mut plan = Plan::default();
        let wanted = self.wanted_rules(&mut plan);
        for rule in &wanted {
            let affinity = (rule.affinity != Affinity::Apart).then(|| rule.affinity.to_string());
            let target = digest(rule.members.iter().map(service).chain(affinity));
            plan.targets
                .insert(Object::HaRule(rule.name.clone()), target);
        }
        plan.changes.extend(self.surplus_rules(&wanted));
        let coming = self.plan_resources(vm_changes, &mut plan);
        self.warn(&wanted, &mut plan);
        for rule in &wanted {
            let change = match self.diff_rule(rule, &wanted, &coming) {
                RuleDiff::Differs(change) => change,
                RuleDiff::Foreign => {
                    let problem =
                        Problem::new("a rule of this name lacks kedge's mark, and is left alone");
                    let problem = problem.hint("delete that rule, and kedge makes its own");
                    plan.find(
                        FindingKind::Refused,
                        Object::HaRule(rule.name.clone()),
                        problem,
                    );
                    continue;
                }
                RuleDiff::Equal | RuleDiff::Unsupported => match self.separation(rule, &wanted) {
                    Some(change) => Box::new(change),
                    None => continue,
                },
            };
            plan.note_refusal(&change.object, &change.next);
            plan.changes.push(*change);
        }
        plan
    }

    /// Git's own, and those that keep each role apart.
    pub fn wanted_rules(&self, plan: &mut Plan) -> Vec<Rule> {
        let declared = self.rules.iter().cloned();
        declared.chain(self.role_rules(plan)).collect()
    }

    fn proxmox_state(&self) -> &'a ProxmoxState {
        self.provisioner.proxmox_state
    }

    fn names<'b>(&self, members: impl IntoIterator<Item = &'b VmId>) -> String {
        let name = |vmid| {
            self.vms
                .get(vmid)
                .map_or_else(|| service(vmid), |ha_vm| ha_vm.guest.name.clone())
        };
        members.into_iter().map(name).collect::<Vec<_>>().join(", ")
    }

    /// Gives the VMs whose resources will come without anyone's help.
    fn plan_resources(&self, vm_changes: &[Change], plan: &mut Plan) -> BTreeSet<VmId> {
        let is_stuck = |change: &&Change| {
            !matches!(
                change.blocker(),
                None | Some(Blocker::Progress | Blocker::Dependency)
            )
        };
        let stuck: BTreeSet<_> = vm_changes
            .iter()
            .filter(is_stuck)
            .map(|change| &change.object)
            .collect();
        let mut coming = BTreeSet::new();
        for (
            vmid,
            HaVm {
                guest,
                status,
                is_established,
            },
        ) in &self.vms
        {
            let object = Object::HaResource {
                node: guest.name.clone(),
                vmid: *vmid,
            };
            plan.targets.insert(object.clone(), guest.ha.to_string());
            match (status, self.proxmox_state().ha_resources.get(vmid)) {
                (VmStatus::Unreadable | VmStatus::Foreign(_), _) => {
                    plan.unread.insert(object);
                }
                (VmStatus::Ours(vm), Some(live))
                    if !guest.ha && live.notes.mark().as_ref() == Some(&self.owner) =>
                {
                    let fields = vec![Field::removed("state", &live.state)];
                    plan.changes.push(Change::safe(
                        object,
                        Action::Remove,
                        fields,
                        self.remove_resource(guest, vm),
                    ));
                }
                (_, None) if guest.ha => {
                    self.warn_of_local_storage(guest, &object, plan);
                    let fields = vec![Field::added("state", HaState::Started)];
                    let change = Change::safe(
                        object,
                        Action::Create,
                        fields,
                        self.add_resource(guest, status),
                    );
                    if change.blocker() != Some(Blocker::Operator)
                        && !stuck.contains(&guest.object())
                    {
                        coming.insert(*vmid);
                    }
                    plan.changes.push(if *is_established {
                        change
                    } else {
                        change.caused_by(Cause::Commit)
                    });
                }
                _ => {}
            }
        }
        coming
    }

    /// Adding the resource would boot a stopped VM, which may not be ready for that.
    fn add_resource(&self, guest: &VmSpec, status: &VmStatus<&LiveVm>) -> Next {
        let vm = *status
            .ours()
            .filter(|vm| vm.running)
            .ok_or(Queued::VmStart)?;
        guest::check_vm_not_held(&guest.name, vm, self.proxmox_state())?;
        Ok(ProxmoxStep::AddHaResource {
            vm: vm.into(),
            notes: Notes::default().with_mark(&self.owner),
        }
        .into())
    }

    fn remove_resource(&self, guest: &VmSpec, vm: &LiveVm) -> Next {
        guest::check_vm_not_held(&guest.name, vm, self.proxmox_state())?;
        if owned_rules(self.proxmox_state(), &self.owner)
            .any(|rule| rule.resources.contains(&service(&vm.vmid)))
        {
            return Err(Queued::HaRules.into());
        }
        Ok(ProxmoxStep::RemoveHaResource(vm.vmid).into())
    }

    /// Said only as the resource is added, since the storage may well be replicated.
    fn warn_of_local_storage(&self, guest: &VmSpec, object: &Object, plan: &mut Plan) {
        let proxmox_state = self.proxmox_state();
        let local = guest
            .storages()
            .find(|storage| proxmox_state.is_local(storage));
        if let Some(storage) = local.filter(|_| proxmox_state.hosts.len() > 1) {
            let problem = Problem::new(format!(
                "{storage} is not shared, so HA cannot start it on another host"
            ));
            plan.find(
                FindingKind::Notice,
                object.clone(),
                problem.hint("share or replicate the storage, or set `ha: false`"),
            );
        }
    }

    /// Where HA cannot do what it seems to promise.
    fn warn(&self, wanted: &[Rule], plan: &mut Plan) {
        let hosts = self.proxmox_state().hosts.len();
        let has_rules = self.proxmox_state().has_ha_rules();
        let mut notice =
            |object, message: String| plan.find(FindingKind::Notice, object, Problem::new(message));
        if let Some(ha_vm) = self.vms.values().find(|ha_vm| ha_vm.guest.ha && hosts == 1) {
            let object = self
                .owner
                .cluster
                .clone()
                .map_or_else(|| ha_vm.guest.object(), Object::Cluster);
            return notice(
                object,
                "with a single host, HA has nowhere to fail over to".into(),
            );
        }
        let capacity = |rule: &Rule| {
            let only = |vmid| {
                wanted
                    .iter()
                    .filter(|pin| pin.members.contains(vmid))
                    .find_map(|pin| pin.affinity.only_hosts())
            };
            let confined = rule.members.iter().map(only).collect::<Option<Vec<_>>>();
            confined.map_or(hosts, |lists| {
                lists.into_iter().flatten().collect::<BTreeSet<_>>().len()
            })
        };
        // A role's further rules would only say the same again.
        for rule in wanted
            .iter()
            .filter(|rule| self.roles.contains_key(&rule.name) || self.rules.contains(rule))
        {
            let message = match &rule.affinity {
                Affinity::Apart if !has_rules => continue,
                _ if !has_rules => {
                    "Proxmox VE 8 has no such rule, so it holds only when a VM is made".into()
                }
                Affinity::Apart if rule.members.len() == capacity(rule) => format!(
                    "it leaves no host to fail over to: whichever of {} loses its host stays down",
                    self.names(&rule.members)
                ),
                Affinity::Hosts {
                    ranks,
                    is_strict: true,
                } if ranks.len() == 1 => {
                    format!(
                        "it leaves {} no host to fail over to",
                        self.names(&rule.members)
                    )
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

fn owned_rules<'a>(
    proxmox_state: &'a ProxmoxState,
    owner: &Owner,
) -> impl Iterator<Item = &'a HaRule> {
    proxmox_state
        .ha_rules
        .iter()
        .flatten()
        .filter(move |rule| rule.notes.mark().as_ref() == Some(owner))
}

fn service(vmid: &VmId) -> String {
    format!("vm:{vmid}")
}

/// The next step in taking a VM out of its owner's rules and out of HA, stopping it, and destroying
/// it.
pub fn teardown(proxmox_state: &ProxmoxState, owner: &Owner, vm: &LiveVm) -> ProxmoxStep {
    let sid = service(&vm.vmid);
    match owned_rules(proxmox_state, owner).find(|rule| rule.resources.contains(&sid)) {
        Some(rule)
            if rule.resources.len() <= rule.affinity.fewest_members() || rule.errors.is_some() =>
        {
            ProxmoxStep::DeleteHaRule(rule.name.clone())
        }
        Some(rule) => ProxmoxStep::UpdateHaRule(HaRule {
            resources: &rule.resources - &Services::from([sid]),
            ..rule.clone()
        }),
        None if proxmox_state.ha_resources.contains_key(&vm.vmid) => {
            ProxmoxStep::RemoveHaResource(vm.vmid)
        }
        None if vm.running => ProxmoxStep::StopVm(vm.into()),
        None => ProxmoxStep::DestroyVm(vm.into()),
    }
}
