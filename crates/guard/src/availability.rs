//! Do etcd's quorum and the limit on nodes down hold afterwards?

use kedge_model::{HaState, KubeNode, LiveVm, Pod, PodOwner, Role, Seen};

use crate::nodes::Node;
use crate::write::Effect;
use crate::{Case, Refusal};

impl Case<'_> {
    pub(crate) fn does_the_cluster_stay_up(&self) -> Result<(), Refusal> {
        match (self.write.effect, self.node()) {
            (Effect::Claims { for_removal, .. }, Some(node)) => {
                self.is_the_only_one_changed(&node)?;
                self.is_the_only_one_down(&node)?;
                self.own_checks_pass(&node)?;
                if for_removal
                    || node.vote().is_none()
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
                is_claimed(&node)?;
                self.is_the_only_one_down(&node)
            }
            (Effect::Restarts(_), Some(node)) => {
                is_claimed(&node)?;
                is_drained(&node)?;
                self.is_the_only_one_down(&node)?;
                self.quorum_survives_restart(&node)
            }
            (Effect::Reconfigures { .. }, Some(node)) if self.begins_on_another_node() => {
                self.is_the_only_one_changed(&node)?;
                self.peers_are_up(&node)
            }
            (Effect::LeavesEtcd(_), Some(node)) => self.quorum_survives_without(node.vote()),
            (Effect::RemovesEtcdMember(id), _) => self.quorum_survives_without(Some(id)),
            (Effect::Erases(_), Some(node)) => self.has_left_etcd(&node),
            (Effect::RemovesVm(vmid), _) => self
                .nodes
                .in_vm(vmid)
                .map_or(Ok(()), |node| self.has_left_etcd(&node)),
            (Effect::PowerCyclesPlainVm, _) => self.no_other_plain_vm_is_off(),
            _ => Ok(()),
        }
    }

    fn is_the_only_one_changed(&self, node: &Node) -> Result<(), Refusal> {
        let changed = self
            .nodes
            .others(node)
            .find(|other| other.mark.claim.is_some() || other.mark.unverified.is_some());
        match changed {
            Some(other) if self.begins_on_another_node() => {
                Err(Refusal::SecondNodeDown(other.name()))
            }
            _ => Ok(()),
        }
    }

    /// For a step that takes the node out of service.
    fn is_the_only_one_down(&self, node: &Node) -> Result<(), Refusal> {
        if !node.is_in_service() {
            return Ok(());
        }
        self.peers_are_up(node)?;
        let is_stopped_in_ha = |vm: &LiveVm| {
            self.proxmox_state
                .ha_resources
                .get(&vm.vmid)
                .is_some_and(|ha| ha.state == HaState::Stopped)
        };
        if let Some(other) = self
            .nodes
            .others(node)
            .find(|other| other.mark.joined && other.vm.is_some_and(is_stopped_in_ha))
        {
            return Err(Refusal::SecondNodeDown(other.name()));
        }
        // Such as a Node whose VM is gone.
        let is_marked = |kube: &KubeNode| {
            self.nodes
                .all
                .iter()
                .any(|node| node.kube_nodes().any(|own| own.name == kube.name))
        };
        match self
            .nodes
            .kube_nodes()
            .iter()
            .find(|kube| !kube.ready && !is_marked(kube))
        {
            Some(kube) => Err(Refusal::SecondNodeDown(kube.name.clone())),
            None => Ok(()),
        }
    }

    /// One whose VM cannot be read, or that has yet to be seen healthy on a new config, may be down.
    fn peers_are_up(&self, node: &Node) -> Result<(), Refusal> {
        if let Some(spec) = self.unreadable_node() {
            return Err(Refusal::SecondNodeDown(spec.name.clone()));
        }
        for other in self.nodes.others(node).filter(|other| other.mark.joined) {
            if !other.is_up() || other.mark.unverified.is_some() {
                return Err(Refusal::SecondNodeDown(other.name()));
            }
        }
        // etcd also lists the members whose VMs are gone.
        let members = self.nodes.etcd().into_iter().flat_map(|etcd| &etcd.members);
        for member in members.filter(|member| !member.learner) {
            if node.vote().is_some()
                && !self
                    .nodes
                    .all
                    .iter()
                    .any(|any| any.vote() == Some(member.id))
            {
                return Err(Refusal::SecondNodeDown(member.name.clone()));
            }
        }
        Ok(())
    }

    /// The user's own idea of what can be spared.
    fn own_checks_pass(&self, node: &Node) -> Result<(), Refusal> {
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
            .filter(|node| node.vote().is_some() && node.vote() != id)
            .count()
    }

    /// One or two members cannot keep a quorum through a reboot, which the claim has had to allow for.
    fn quorum_survives_restart(&self, node: &Node) -> Result<(), Refusal> {
        let voters = self.voters();
        let needed = (voters / 2 + 1).min(voters.saturating_sub(1));
        if node.vote().is_some() && self.healthy_voters_but(node.vote()) < needed {
            return Err(Refusal::QuorumLost);
        }
        Ok(())
    }

    fn quorum_survives_without(&self, id: Option<u64>) -> Result<(), Refusal> {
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

    fn has_left_etcd(&self, node: &Node) -> Result<(), Refusal> {
        let mut members = self.nodes.etcd().into_iter().flat_map(|etcd| &etcd.members);
        if members.any(|member| {
            node.mark
                .ip
                .is_some_and(|ip| member.addresses.contains(&ip))
        }) {
            return Err(Refusal::QuorumLost);
        }
        Ok(())
    }

    fn no_other_plain_vm_is_off(&self) -> Result<(), Refusal> {
        for vm in self
            .vms
            .values()
            .filter_map(Seen::known)
            .filter(|vm| !vm.running)
        {
            if let Some(mark) = &vm.plain_mark
                && mark.site == self.situation.desired.site
                && mark.restart.is_some()
            {
                return Err(Refusal::SecondNodeDown(mark.name.clone()));
            }
        }
        Ok(())
    }
}

fn is_claimed(node: &Node) -> Result<(), Refusal> {
    if node.mark.claim.is_some() {
        Ok(())
    } else {
        Err(Refusal::NotDrained(node.name()))
    }
}

/// A node that is not Ready cannot be drained.
fn is_drained(node: &Node) -> Result<(), Refusal> {
    let Some(kube) = node.ready_on_this_boot() else {
        return Ok(());
    };
    let is_movable = |pod: &Pod| pod.owner == PodOwner::Controller && !pod.is_finished;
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
