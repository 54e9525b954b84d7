//! Removing the nodes that have left Git, or are to be replaced.

use kedge_model::{
    Action, Approval, Cause, Change, ChangeKey, Chore, Claim, Countdown, EtcdMember, EtcdStep,
    Field, Health, KubeNode, KubernetesStep, LiveVm, Machine, MarkStep, Next, NodeSpec, NodeStep,
    Plan, Progress, ProxmoxStep, Queued, REMOVAL_TARGET, RestartKind, Wait,
};

use crate::bootstrap::EtcdState;
use crate::chores::replace;
use crate::node::ManagedNode;
use crate::rollout::drain::{self, Drain};
use crate::view::ClusterView;
use crate::{guest, ha, rollout, snapshots, stale_members};

enum Phase {
    Queued,
    /// It is claimed for its removal, and is drained.
    Draining,
    /// Past the point of return: it leaves etcd, HA and Kubernetes, and its VM goes last.
    Leaving,

    Held(Wait),
    Halted,
    /// It is healthy, and has a claim that does not cover this removal. It goes back into service,
    /// and queues afresh.
    Superseded,
}

impl Phase {
    /// As `status` shows it.
    fn name(&self) -> &'static str {
        match self {
            Self::Queued => rollout::QUEUED,
            Self::Draining => "draining",
            Self::Leaving => "leaving",
            Self::Held(_) => "held",
            Self::Halted => "halted",
            Self::Superseded => "superseded",
        }
    }
}

struct Removal<'a> {
    view: &'a ClusterView<'a>,
    node: ManagedNode<'a>,
    key: ChangeKey,
    /// The pods without a controller that go with it. None until they have been read.
    pods: Option<Vec<String>>,
    /// For a node that is made again afterwards.
    replacement: Option<(&'a NodeSpec, Chore)>,
}

pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = stale_members::of_lost_control_planes(view);
    let begun = view.removed_nodes.iter().map(|node| {
        let claim = node.mark.claim.as_ref().filter(|it| it.is_for_removal());
        let chore = claim.and_then(|claim| claim.chore);
        let spec = |_| {
            view.cluster
                .nodes
                .iter()
                .find(|spec| spec.name == node.name())
        };
        (*node, chore.and_then(spec).zip(chore))
    });
    let due = view.due_replacements().into_iter();
    let due = due.map(|(spec, node, chore)| (node, Some((spec, chore))));
    for (node, replacement) in begun.chain(due) {
        let action = replacement.map_or(Action::Remove, |_| Action::Replace);
        let removal = Removal {
            view,
            node,
            key: (node.object(), action),
            pods: bare_pods(node.kube, &mut plan),
            replacement,
        };
        let mut change = removal.change();
        if let Some((spec, _)) = replacement {
            change
                .fields
                .extend(replace::describe(spec, &node, &mut plan));
        }
        plan.note_refusal(&change.object, &change.next);
        plan.changes.push(change);
    }
    plan
}

/// The pods that go for good with a Node. None until they have been read, which the plan then asks
/// for.
pub fn bare_pods(kube: Option<&KubeNode>, plan: &mut Plan) -> Option<Vec<String>> {
    let Some(kube) = kube else {
        return Some(Vec::new());
    };
    if kube.pods.is_none() {
        plan.unread_pods.insert(kube.name.clone());
    }
    drain::bare_pods(kube)
}

pub fn pod_fields(pods: &[String]) -> impl Iterator<Item = Field> {
    pods.iter()
        .map(|pod| Field::removed(format!("pod {pod}"), "without a controller"))
}

impl Removal<'_> {
    fn next_step(&self, phase: Phase) -> Next {
        let Self { view, node, .. } = self;
        let drain = Drain {
            view,
            node: *node,
            key: &self.key,
            target: REMOVAL_TARGET,
        };
        if matches!(phase, Phase::Queued | Phase::Draining) {
            if let Some((spec, _)) = self.replacement {
                view.check_can_be_replaced(spec, node)?;
            }
            self.check_destroyable(true)?;
            if let Some(member) = view.etcd_member(node) {
                stale_members::check_quorum_holds_without(view, member)?;
            }
        }
        match phase {
            Phase::Queued | Phase::Draining if node.mark.halt.is_some() && !self.ends_a_halt() => {
                Ok(node.update_mark("lift the halt", |mark| mark.halt = None))
            }
            Phase::Queued if self.is_repair() => {
                view.check_may_repair(node, &self.key)?;
                self.claim()
            }
            Phase::Queued => {
                self.check_may_start()?;
                self.claim()
            }
            Phase::Draining => {
                self.check_kubernetes_answers()?;
                drain.check_peers_allow_it()?;
                if !drain.is_done() {
                    return drain.cordon_or_evict();
                }
                Ok(node.update_mark("record that it is leaving", |mark| mark.leaving = true))
            }
            // It may have been down when its removal began, and have come up since.
            Phase::Leaving if node.talos().is_some() && !drain.is_done() => drain.cordon_or_evict(),
            Phase::Leaving => self.teardown(),

            Phase::Held(wait) => Err(wait),
            Phase::Halted => view.while_halted(node),
            Phase::Superseded if self.follows_other_work() => Err(Queued::OwnRollout.into()),
            Phase::Superseded if self.was_just_told_to_reboot() => {
                Err(Progress::LastCallTakingEffect.into())
            }
            Phase::Superseded => Ok(drain::uncordon(node).unwrap_or_else(|| {
                node.update_mark("remove the claim", |mark| {
                    mark.claim = None;
                    mark.halt = None;
                })
            })),
        }
    }

    fn phase(&self) -> Phase {
        let Self { view, node, .. } = self;
        if let Err(hold) = node.check_not_held() {
            Phase::Held(hold)
        } else if view
            .standing_halt(node)
            .is_some_and(|halt| halt.target == REMOVAL_TARGET)
        {
            Phase::Halted
        } else if node.mark.leaving {
            Phase::Leaving
        } else if self.is_claimed() {
            Phase::Draining
        } else if node.mark.claim.is_some()
            && view.confirmed_health(node).is_ok()
            && !self.ends_a_halt()
        {
            Phase::Superseded
        } else {
            Phase::Queued
        }
    }

    /// It may look healthy for some seconds more.
    fn was_just_told_to_reboot(&self) -> bool {
        let Self { view, node, .. } = self;
        node.is_going_down() && node.attempt().is_some_and(|it| view.is_pending(it))
    }

    /// That loses nothing, and its claim would close the queue until a person approves. A halt is
    /// meant to.
    fn only_returns_to_service(&self, phase: &Phase) -> bool {
        let node = &self.node;
        matches!(phase, Phase::Superseded)
            && !self.follows_other_work()
            && node.mark.halt.is_none()
            && node.mark.unverified.is_none()
            && !node.is_going_down()
    }

    fn is_repair(&self) -> bool {
        matches!(self.replacement, Some((_, Chore::Repair)))
    }

    /// A rollout or maintenance goes on with a node that Git declares.
    fn follows_other_work(&self) -> bool {
        let claim = self.node.mark.claim.as_ref();
        self.replacement.is_some() && claim.is_some_and(|claim| !claim.is_for_removal())
    }

    /// The halt stands until the replacement takes the node's claim over.
    fn ends_a_halt(&self) -> bool {
        self.follows_other_work() && self.view.standing_halt(&self.node).is_some()
    }

    /// Its claim is for a removal, and names every pod that would be lost.
    fn is_claimed(&self) -> bool {
        let Some(claim) = &self.node.mark.claim else {
            return false;
        };
        // A replacement does not take up the claim of a removal that Git has taken back.
        claim.is_for_removal()
            && self
                .replacement
                .is_none_or(|(_, chore)| claim.chore == Some(chore))
            && self
                .pods
                .iter()
                .flatten()
                .all(|pod| claim.pods.contains(pod))
    }

    fn change(&self) -> Change {
        let Self {
            view, node, key, ..
        } = self;
        let phase = self.phase();
        let phase_name = phase.name();
        let is_harmless = self.only_returns_to_service(&phase);
        let next = self
            .next_step(phase)
            .or_else(|wait| view.halt_if_overdue(node, key, REMOVAL_TARGET, wait));
        let pods = self.pods.as_deref().unwrap_or_default();
        let agreed = [
            &view.cluster.name,
            REMOVAL_TARGET,
            node.name(),
            node.vm.and_then(LiveVm::uuid).unwrap_or_default(),
        ];
        let approval = match self.replacement {
            Some((_, chore)) => chore.approval(node.name(), &node.vm_fingerprint(), pods),
            None => Approval::new(agreed.into_iter().chain(pods.iter().map(String::as_str))),
        };
        let is_by_policy = self.is_repair() && node.mark.claim.is_none();
        let has_consent = is_by_policy || (self.is_claimed() && node.is_claim_current());
        let needs_approval = (!has_consent && !is_harmless).then(|| approval.clone());
        let change = Change::destructive(
            node.object(),
            key.1,
            self.fields(pods),
            next,
            needs_approval,
        );
        change
            .covered_by(&approval)
            .caused_by(if self.is_repair() {
                Cause::Drift
            } else {
                Cause::Commit
            })
            .in_phase(phase_name)
    }

    fn fields(&self, pods: &[String]) -> Vec<Field> {
        let node = &self.node;
        let mut fields = match node.vm {
            Some(vm) => guest::removal_fields(vm),
            None => vec![Field::removed(
                "config and data",
                format!("on {}", node.address()),
            )],
        };
        if let Some(member) = self.view.etcd_member(node) {
            fields.push(Field::removed("etcd member", format!("{:x}", member.id)));
        }
        if let Some(kube) = node.kube {
            fields.push(Field::removed("Node object", &kube.name));
        }
        if let (Some(_), Some(vm)) = (node.ha, node.vm) {
            fields.push(Field::removed("HA entries", format!("vm:{}", vm.vmid)));
        }
        fields.extend(pod_fields(pods));
        fields
    }

    /// No listed member is known to be its own. A control plane that runs may have one all the
    /// same, so the others must make a quorum by themselves.
    fn check_holds_no_vote(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        if !node.is_control_plane() || !node.is_powered() {
            return Ok(());
        }
        if node.is_etcd_voter() {
            return Err(Health::StillVotes.into());
        }
        let voters = || view.etcd_members().iter().filter(|member| !member.learner);
        let is_healthy = |member: &&EtcdMember| {
            view.control_planes()
                .any(|peer| peer.etcd_voter_id() == Some(member.id))
        };
        match voters().find(|member| !is_healthy(member)) {
            Some(other) if voters().filter(is_healthy).count() * 2 <= voters().count() => {
                Err(Health::EtcdMemberUnhealthy(other.name.clone()).into())
            }
            _ => Ok(()),
        }
    }

    /// Pods' volumes are no obstacle while they may yet be detached.
    fn check_destroyable(&self, may_detach: bool) -> Result<(), Wait> {
        let Some(vm) = self.node.vm else {
            return Ok(());
        };
        let mut slots = self.node.mark.disks.clone();
        if may_detach {
            slots.extend(vm.pod_volumes().map(|(slot, _)| slot.to_owned()));
        }
        Ok(guest::check_vm_is_destroyable(vm, &slots)?)
    }

    fn check_kubernetes_answers(&self) -> Result<(), Wait> {
        if self.view.etcd_state == EtcdState::NotBootstrapped {
            return Ok(());
        }
        self.view.check_kubernetes_answers()
    }

    fn check_may_start(&self) -> Result<(), Wait> {
        let Self { view, node, .. } = self;
        if view.etcd_state == EtcdState::NotBootstrapped {
            return view.check_vms_are_readable();
        }
        view.check_kubernetes_answers()?;
        // Removing a node that is down takes nothing from the cluster, and may be what lets the
        // others go on.
        let would_be_missed = node.is_ready() && view.check_can_spare(node).is_err();
        if view.is_down(node) && !node.is_etcd_voter() && !would_be_missed {
            return self.check_may_start_on_down_node();
        }
        if node.mark.claim.is_none() {
            // The node that a rollout broke may go past the halt that it caused.
            if view
                .broken_node
                .as_ref()
                .is_some_and(|broken| broken.node == node.name())
            {
                view.check_nothing_is_under_way()?;
            } else if self.holds_up_other_work() {
                view.check_not_halted()?;
                self.check_may_start_on_down_node()?;
            } else {
                view.check_queue_is_open(Some(node))?;
            }
        }
        for (spec, status) in &view.nodes {
            if spec.name != node.name() && status.ours().is_none_or(|new| !new.mark.joined) {
                return Err(Queued::JoinOf(spec.name.clone()).into());
            }
        }
        view.check_can_spare(node)?;
        view.check_policy_checks_pass()
    }

    /// Work that has claimed another node waits for this one's health, and so cannot go first.
    fn holds_up_other_work(&self) -> bool {
        let is_going_down = |node: &ManagedNode, claim: &Claim| {
            claim.is_for_removal()
                || (claim.attempt.as_ref()).is_some_and(|it| it.kind != RestartKind::Install)
                || node.vm.is_some_and(LiveVm::is_stopped_for_maintenance)
        };
        let nodes = self.view.managed_nodes();
        let claimed = nodes.filter_map(|node| Some((node, node.mark.claim.as_ref()?)));
        let claimed = Vec::from_iter(claimed);
        self.view.is_down(&self.node)
            && !claimed.is_empty()
            && !claimed
                .iter()
                .any(|(node, claim)| is_going_down(node, claim))
    }

    fn check_may_start_on_down_node(&self) -> Result<(), Wait> {
        let Self {
            view, node, key, ..
        } = self;
        if let Some(other) = view
            .claimed_node()
            .filter(|other| !other.is(node) && other.mark.leaving)
        {
            return Err(Queued::Behind(other.name().to_owned()).into());
        }
        // One that is only booting will soon have pods again, and is then drained.
        if node.is_powered()
            && node.has_joined()
            && view.context.countdown_elapsed(key, Countdown::Repair) < view.repair_delay()
        {
            return Err(Health::MayComeUp(node.name().to_owned()).into());
        }
        Ok(())
    }

    fn claim(&self) -> Next {
        let Self { view, node, .. } = self;
        let pods = self.pods.clone().ok_or(Health::PodsUnreadable)?;
        let claim = Claim {
            pods,
            chore: self.replacement.map(|(_, chore)| chore),
            ..node.new_claim(REMOVAL_TARGET.into())
        };
        let edit = Box::new(node.edit(|mark| {
            mark.claim = Some(claim);
            mark.halt = None;
        }));
        let snapshot_from = snapshots::source_before_claim(view, node);
        Ok(NodeStep::Claim {
            edit,
            node: node.address(),
            installer: None,
            config: None,
            snapshot_from,
        }
        .into())
    }

    fn teardown(&self) -> Next {
        let Self { view, node, .. } = self;
        self.check_kubernetes_answers()?;
        if matches!(
            view.etcd_state,
            EtcdState::Unavailable | EtcdState::DataLost
        ) {
            return Err(Health::EtcdUnavailable.into());
        }
        // Asked at every step, since a node that reboots with its config joins again.
        if let Some(member) = view.etcd_member(node) {
            if !node.is_etcd_voter() {
                return stale_members::remove_member(view, member);
            }
            stale_members::check_quorum_holds_without(view, member)?;
            view.check_other_control_planes_are_voters(node)?;
            return Ok(EtcdStep::LeaveEtcd(view.preconditions(node)).into());
        }
        self.check_holds_no_vote()?;
        let Some(vm) = node.vm else {
            return self.erase_metal();
        };
        let step = ha::teardown(&view.observed.proxmox_state, &node.mark.owner(), vm);
        // The VM goes last, because its mark is the record of the removal.
        if matches!(step, ProxmoxStep::DestroyVm(_)) {
            if let Some(kube) = node.node_at() {
                return Ok(KubernetesStep::DeleteNode(kube).into());
            }
            // Kubernetes detaches what no drain could move some minutes after the Node has gone.
            let timeout = view.cluster.policy.drain_timeout;
            self.check_destroyable(view.context.stepped_within(&self.key, timeout))?;
            if let Some((_, disk)) = vm.pod_volumes().next() {
                return Err(Progress::Detaching(disk.get("").unwrap_or_default().into()).into());
            }
        }
        Ok(step.into())
    }

    /// Bare metal that keeps its config would register again.
    fn erase_metal(&self) -> Next {
        let node = &self.node;
        match node.machine {
            Some(Machine::Configured(talos)) => node.reset(talos),
            Some(Machine::Unreachable(_)) if node.is_ready() => {
                Err(Progress::UnreachableButReady.into())
            }
            _ => Ok(MarkStep::Forget {
                name: node.name().to_owned(),
                node: node.node_at(),
            }
            .into()),
        }
    }
}
