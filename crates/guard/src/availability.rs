//! Do etcd's quorum and the limit on nodes down hold afterwards?

use kedge_model::{Action, HaState, KubeNode, LiveVm, Pod, PodOwner, Role, Seen};

use crate::nodes::Node;
use crate::write::Effect;
use crate::{Refusal, StepCheck};

impl StepCheck<'_> {
    pub(crate) fn check_cluster_stays_up(&self) -> Result<(), Refusal> {
        match (self.write.effect, self.node()) {
            _ if self.is_agreed_discard() => Ok(()),
            (Effect::Defragments(_), Some(node)) => {
                self.check_quorum_survives_restart(&node)?;
                if self.begins_a_disruption() {
                    self.check_peers_are_up(&node)?;
                }
                Ok(())
            }
            (Effect::Claims { for_removal, .. }, Some(node)) => {
                self.check_no_peer_is_changed(&node)?;
                self.check_no_peer_is_down(&node)?;
                self.check_policy_checks_pass(&node)?;
                if for_removal
                    || node.healthy_voter_id().is_none()
                    || self.voters() >= 3
                    || self.policy.allow_downtime
                {
                    return Ok(());
                }
                Err(Refusal::QuorumLost)
            }
            // One that is leaving is as good as gone.
            (Effect::Drains(..), Some(node)) if node.mark.leaving => Ok(()),
            (Effect::Drains(..), Some(node)) => {
                check_is_claimed(&node)?;
                self.check_no_peer_is_down(&node)
            }
            (Effect::Restarts(_), Some(node)) => {
                check_is_claimed(&node)?;
                check_is_drained(&node)?;
                self.check_no_peer_is_down(&node)?;
                self.check_quorum_survives_restart(&node)
            }
            (Effect::Reconfigures { .. }, Some(node)) if self.spreads_to_new_node() => {
                self.check_no_peer_is_changed(&node)?;
                self.check_peers_are_up(&node)
            }
            (Effect::RetriesJoin(_), Some(node)) => {
                let is_empty = node
                    .talos()
                    .is_some_and(|talos| matches!(talos.etcd, Seen::Absent));
                if node.mark.joined || !is_empty || node.mark.role != Role::ControlPlane {
                    return Err(Refusal::NotDrained(node.name()));
                }
                Ok(())
            }
            (Effect::LeavesEtcd(_), Some(node)) => {
                self.check_quorum_survives_without(node.healthy_voter_id())
            }
            (Effect::RemovesEtcdMember(id), _) => {
                // A healthy member leaves by itself, so this would be a case of mistaken identity.
                if let Some(node) = self
                    .nodes
                    .all
                    .iter()
                    .find(|node| node.healthy_voter_id() == Some(id))
                {
                    return Err(Refusal::NotBeingRemoved(node.name()));
                }
                self.check_quorum_survives_without(Some(id))
            }
            (Effect::Erases(_), Some(node)) => self.check_has_left_etcd(&node),
            (Effect::RemovesVm(vmid), _) => self
                .nodes
                .in_vm(vmid)
                .map_or(Ok(()), |node| self.check_has_left_etcd(&node)),
            (Effect::PowerCyclesPlainVm, _) => self.check_no_other_plain_vm_is_off(),
            (
                Effect::Claims { .. }
                | Effect::Drains(..)
                | Effect::Restarts(_)
                | Effect::RetriesJoin(_)
                | Effect::Defragments(_)
                | Effect::LeavesEtcd(_)
                | Effect::Erases(_),
                None,
            ) => Err(Refusal::NotObserved),
            (
                Effect::Harmless
                | Effect::UnlocksSdn
                | Effect::AppliesSdn(_)
                | Effect::CreatesVm(_)
                | Effect::StartsVm
                | Effect::SetsHaState(..)
                | Effect::Migrates(..)
                | Effect::MovesDisk(..)
                | Effect::RemovesTemplate(..)
                | Effect::DeletesSeed(_)
                | Effect::ChangesHaRule(_)
                | Effect::Adopts(_)
                | Effect::Unmarks
                | Effect::GivesFirstConfig { .. }
                | Effect::Reconfigures { .. }
                | Effect::Uncordons(_)
                | Effect::Bootstraps { .. }
                | Effect::DeletesKubeNode(_)
                | Effect::LabelsKubeNode(_)
                | Effect::PullsImage(_)
                | Effect::AppliesManifests(_)
                | Effect::PrunesManifests(_)
                | Effect::ChangesComponent(_),
                _,
            ) => Ok(()),
        }
    }

    fn check_no_peer_is_changed(&self, node: &Node) -> Result<(), Refusal> {
        let may_be_claimed =
            |other: &Node| self.shares_the_limit(node) && other.mark.role == Role::Worker;
        let changed = self.nodes.others(node).find(|other| {
            (other.mark.claim.is_some() && !may_be_claimed(other))
                || other.mark.unverified.is_some()
        });
        match changed {
            Some(other) if self.spreads_to_new_node() => {
                Err(Refusal::PeerUnavailable(other.name()))
            }
            _ => Ok(()),
        }
    }

    /// For a step that takes the node out of service.
    fn check_no_peer_is_down(&self, node: &Node) -> Result<(), Refusal> {
        if !node.is_in_service() {
            return Ok(());
        }
        let shares_the_limit = self.shares_the_limit(node);
        if !shares_the_limit {
            self.check_peers_are_up(node)?;
        }
        if self
            .nodes
            .etcd()
            .is_some_and(|etcd| !etcd.alarms.is_empty())
        {
            return Err(Refusal::EtcdAlarm);
        }
        let is_stopped_in_ha = |vm: &LiveVm| {
            self.proxmox_state
                .ha_resources
                .get(&vm.vmid)
                .is_some_and(|ha| ha.state == HaState::Stopped)
        };
        // One that has gone down already is counted against the limit.
        let is_stopping = |other: &&Node| {
            other.mark.joined
                && other.vm.is_some_and(is_stopped_in_ha)
                && (!shares_the_limit || other.is_up())
        };
        if let Some(other) = self.nodes.others(node).find(is_stopping) {
            return Err(Refusal::PeerUnavailable(other.name()));
        }
        // Such as a Node whose VM is gone.
        let is_marked = |kube: &KubeNode| {
            self.nodes
                .all
                .iter()
                .any(|node| node.kube_nodes().any(|own| own.name == kube.name))
        };
        let unmarked = self.nodes.kube_nodes().iter();
        let mut down = unmarked.filter(|kube| !kube.ready && !is_marked(kube));
        if shares_the_limit {
            return self.check_limit_holds(node, down.count());
        }
        down.next().map_or(Ok(()), |kube| {
            Err(Refusal::PeerUnavailable(kube.name.clone()))
        })
    }

    fn workers_at_once(&self) -> usize {
        let cluster = self.input.scope.cluster(self.input.desired);
        cluster.map_or(1, |cluster| cluster.workers_at_once())
    }

    /// A worker's rollout, where Git lets several go.
    fn shares_the_limit(&self, node: &Node) -> bool {
        self.change.action == Action::Roll
            && matches!(
                self.write.effect,
                Effect::Claims { .. } | Effect::Drains(..) | Effect::Restarts(_)
            )
            && node.mark.role == Role::Worker
            && self.workers_at_once() > 1
    }

    /// `away` counts the Nodes that are down, and have no mark.
    fn check_limit_holds(&self, node: &Node, mut away: usize) -> Result<(), Refusal> {
        if let Some(spec) = self.unreadable_node() {
            return Err(Refusal::PeerUnavailable(spec.name.clone()));
        }
        for other in self.nodes.others(node).filter(|other| other.mark.joined) {
            let is_away =
                !other.is_up() || (node.mark.claim.is_none() && other.mark.claim.is_some());
            away += usize::from(is_away);
            if is_away && other.mark.role == Role::ControlPlane {
                return Err(Refusal::PeerUnavailable(other.name()));
            }
        }
        if away >= self.workers_at_once() {
            return Err(Refusal::PeerUnavailable(
                "as many workers as are allowed".into(),
            ));
        }
        Ok(())
    }

    /// One whose VM cannot be read, or that has yet to be seen healthy on a new config, may be
    /// down.
    pub(crate) fn check_peers_are_up(&self, node: &Node) -> Result<(), Refusal> {
        if let Some(spec) = self.unreadable_node() {
            return Err(Refusal::PeerUnavailable(spec.name.clone()));
        }
        for other in self.nodes.others(node).filter(|other| other.mark.joined) {
            if !other.is_up() || other.mark.unverified.is_some() {
                return Err(Refusal::PeerUnavailable(other.name()));
            }
        }
        // etcd also lists the members whose VMs are gone.
        let members = self.nodes.etcd().into_iter().flat_map(|etcd| &etcd.members);
        for member in members.filter(|member| !member.learner) {
            if node.healthy_voter_id().is_some()
                && !self
                    .nodes
                    .all
                    .iter()
                    .any(|any| any.healthy_voter_id() == Some(member.id))
            {
                return Err(Refusal::PeerUnavailable(member.name.clone()));
            }
        }
        Ok(())
    }

    /// The user's own idea of what can be spared.
    fn check_policy_checks_pass(&self, node: &Node) -> Result<(), Refusal> {
        let kubernetes = self
            .nodes
            .observed
            .and_then(|observed| observed.kubernetes.known());
        if node.is_in_service()
            && kubernetes.is_some_and(|kubernetes| !kubernetes.failing_checks.is_empty())
        {
            return Err(Refusal::PolicyCheckFails);
        }
        Ok(())
    }

    /// By etcd's own list, or else by the marks.
    fn voters(&self) -> usize {
        match self.nodes.etcd() {
            Some(etcd) => etcd.members.iter().filter(|member| !member.learner).count(),
            None => self
                .nodes
                .all
                .iter()
                .filter(|node| node.mark.joined && node.mark.role == Role::ControlPlane)
                .count(),
        }
    }

    fn healthy_voters_but(&self, id: Option<u64>) -> usize {
        self.nodes
            .all
            .iter()
            .filter(|node| node.healthy_voter_id().is_some() && node.healthy_voter_id() != id)
            .count()
    }

    /// One or two members cannot keep a quorum through a reboot, which the claim has had to allow
    /// for.
    pub(crate) fn check_quorum_survives_restart(&self, node: &Node) -> Result<(), Refusal> {
        let voters = self.voters();
        let needed = (voters / 2 + 1).min(voters.saturating_sub(1));
        if node.healthy_voter_id().is_some()
            && self.healthy_voters_but(node.healthy_voter_id()) < needed
        {
            return Err(Refusal::QuorumLost);
        }
        Ok(())
    }

    fn check_quorum_survives_without(&self, id: Option<u64>) -> Result<(), Refusal> {
        let etcd = self.nodes.etcd().ok_or(Refusal::QuorumLost)?;
        let staying = etcd
            .members
            .iter()
            .filter(|member| !member.learner && Some(member.id) != id)
            .count();
        if self.healthy_voters_but(id) * 2 > staying {
            Ok(())
        } else {
            Err(Refusal::QuorumLost)
        }
    }

    fn check_has_left_etcd(&self, node: &Node) -> Result<(), Refusal> {
        let mut members = self.nodes.etcd().into_iter().flat_map(|etcd| &etcd.members);
        if node.healthy_voter_id().is_some()
            || members.any(|member| self.nodes.is_member_of(member, node))
        {
            return Err(Refusal::QuorumLost);
        }
        // One that does not answer may still vote, under a name and an address that nothing shows.
        let may_vote = node.mark.role == Role::ControlPlane && node.vm.is_none_or(|vm| vm.running);
        if may_vote && self.nodes.etcd().is_some() {
            return self.check_quorum_survives_without(None);
        }
        Ok(())
    }

    fn check_no_other_plain_vm_is_off(&self) -> Result<(), Refusal> {
        for vm in self
            .vms
            .values()
            .filter_map(Seen::known)
            .filter(|vm| !vm.running)
        {
            if let Some(mark) = &vm.plain_mark
                && mark.site == self.input.desired.site
                && mark.restart.is_some()
            {
                return Err(Refusal::PeerUnavailable(mark.name.clone()));
            }
        }
        Ok(())
    }
}

fn check_is_claimed(node: &Node) -> Result<(), Refusal> {
    if node.mark.claim.is_some() {
        Ok(())
    } else {
        Err(Refusal::NotDrained(node.name()))
    }
}

/// A node that is not Ready cannot be drained.
fn check_is_drained(node: &Node) -> Result<(), Refusal> {
    let Some(kube) = node.ready_on_this_boot() else {
        return Ok(());
    };
    let came_despite_cordon = |pod: &Pod| {
        pod.ignores_cordon
            && kube
                .cordon_annotation
                .as_ref()
                .is_some_and(|cordon| !cordon.pods.contains(&pod.uid))
    };
    let is_movable = |pod: &Pod| {
        pod.owner == PodOwner::Controller && !pod.is_finished && !came_despite_cordon(pod)
    };
    if kube.cordoned
        && kube
            .pods
            .as_ref()
            .is_some_and(|pods| !pods.iter().any(is_movable))
    {
        return Ok(());
    }
    Err(Refusal::NotDrained(node.name()))
}
