//! The safety checks that the planners share. Each passes with `Ok(())`, and one that cannot tell
//! fails.
//!
//! Two of them keep a second node from going down: `check_queue_is_open` lets no rollout begin
//! while another node is claimed, and `check_can_spare` is asked again before each step that takes
//! a healthy node down. The guard asks the same in its own way.

use kedge_base::problem::Problem;
use kedge_model::{
    FindingKind, HaState, Health, KubeNode, LocalEtcd, Object, Operator, Plan, Preconditions,
    Progress, Queued, Role, Unhealthy, VmSummary, Wait,
};

use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::view::ClusterView;

impl<'a> ClusterView<'a> {
    /// No new disruption begins while another is under way or halted, whatever the cluster's
    /// health. The unverified config of the node `except` does not stand in its own way.
    pub fn check_queue_is_open(&self, except: Option<&ManagedNode>) -> Result<(), Wait> {
        self.check_not_halted()?;
        self.check_nothing_is_under_way()?;
        self.check_no_config_is_unverified(except)
    }

    pub fn check_not_halted(&self) -> Result<(), Wait> {
        if let Some(halted) = self
            .managed_nodes()
            .find(|node| self.standing_halt(node).is_some())
        {
            return Err(Operator::HaltedAt(halted.name().to_owned()).into());
        }
        if let Some(broken) = &self.broken_node {
            return Err(Operator::HaltedAt(broken.node.clone()).into());
        }
        Ok(())
    }

    /// A halt that has been lifted counts until it has been taken out of its mark.
    pub fn check_nothing_is_under_way(&self) -> Result<(), Wait> {
        if let Some(node) = self
            .managed_nodes()
            .find(|node| node.mark.claim.is_some() || node.mark.halt.is_some())
        {
            return Err(Queued::Behind(node.name().to_owned()).into());
        }
        if let Some(component) = self.upgrading_components().next() {
            return Err(Queued::Behind(component.to_string()).into());
        }
        Ok(())
    }

    pub fn check_no_config_is_unverified(&self, except: Option<&ManagedNode>) -> Result<(), Wait> {
        match self.unverified_node(except) {
            // Nothing moves by itself while that node is held.
            Some(peer) if matches!(peer.check_not_held(), Err(Wait::Operator(_))) => {
                Err(Operator::HeldPeerUnverified(peer.name().to_owned()).into())
            }
            Some(peer) => Err(Queued::PeerUnverified(peer.name().to_owned()).into()),
            None => Ok(()),
        }
    }

    fn unverified_node(&self, except: Option<&ManagedNode>) -> Option<ManagedNode<'a>> {
        self.managed_nodes()
            .find(|peer| peer.mark.unverified.is_some() && except.is_none_or(|own| !own.is(peer)))
    }

    /// The cluster can do without this node now. Asked again at each step of a drain, since a peer
    /// can fail meanwhile.
    pub fn check_can_spare(&self, node: &ManagedNode) -> Result<(), Wait> {
        if self.is_rolled_beside_others(node) {
            return self.check_room_for_worker(Some(node));
        }
        self.check_vms_are_readable()?;
        if let Some(peer) = self.unverified_node(Some(node)) {
            return Err(Health::PeerUnverified(peer.name().to_owned()).into());
        }
        self.check_other_control_planes_are_voters(node)?;
        self.check_etcd_is_healthy(node)?;
        self.check_peers_are_healthy(node)?;
        self.check_no_peer_is_being_replaced(node)?;
        self.check_other_kube_nodes_are_ready(node)?;
        self.check_ha_is_stopping_no_node()
    }

    pub fn check_vms_are_readable(&self) -> Result<(), Wait> {
        if let Some(spec) = self.unreadable_vm() {
            return Err(Health::VmUnreadable(spec.name.clone()).into());
        }
        if let Some(kube) = self.unread_node_outside_git() {
            return Err(Health::VmUnreadable(kube.name.clone()).into());
        }
        // A VM keeps its mark while a backup is restored over it, and is no managed node meanwhile.
        for (spec, guest, _) in self.guests() {
            if let Some(vm) = self.observed.vms[&guest.vmid].known()
                && let Some(mark) = &vm.mark
                && vm.is_half_made()
                && mark.joined
                && mark.is_of(self.cluster)
            {
                return Err(Unhealthy::VmStopped(spec.name.clone()).into());
            }
        }
        Ok(())
    }

    /// A node that has left Git is known by its VM's mark, which cannot be read while its host is
    /// down. Its Node stays Ready for a while then, and the list keeps the VM's name for longer.
    pub fn unread_node_outside_git(&self) -> Option<&'a KubeNode> {
        let listed = self.observed.proxmox_state.listed.values();
        let unread = Vec::from_iter(listed.filter(|vm| vm.unread));
        if unread.is_empty() {
            return None;
        }
        self.kubernetes()?.nodes.iter().find(|kube| {
            let may_be_its = |vm: &&VmSummary| vm.name.as_ref() == Some(&kube.name);
            let is_its = |node: ManagedNode| node.kube.is_some_and(|own| own.name == kube.name);
            unread.iter().any(may_be_its)
                && !self.nodes.iter().any(|(spec, _)| spec.name == kube.name)
                && !self.managed_nodes().any(is_its)
        })
    }

    /// Every other control plane must be a healthy voter. One that is about to join would move the
    /// quorum.
    pub fn check_other_control_planes_are_voters(&self, node: &ManagedNode) -> Result<(), Wait> {
        for (spec, status) in &self.nodes {
            if spec.role == Role::ControlPlane && matches!(status, VmStatus::Unreadable) {
                return Err(Health::VmUnreadable(spec.name.clone()).into());
            }
        }
        for peer in self.control_planes() {
            let is_expected_to_vote =
                (peer.has_joined() || peer.talos().is_some()) && !peer.mark.leaving;
            if !peer.is(node) && is_expected_to_vote && !peer.is_etcd_voter() {
                return Ok(self.talos_health(&peer)?);
            }
        }
        Ok(())
    }

    pub fn check_etcd_is_healthy(&self, node: &ManagedNode) -> Result<(), Wait> {
        self.observed.etcd.known().ok_or(Health::EtcdUnavailable)?;
        self.check_etcd_has_no_alarm()?;
        self.check_other_etcd_members_are_voters(node)
    }

    pub fn check_etcd_has_no_alarm(&self) -> Result<(), Wait> {
        match self
            .observed
            .etcd
            .known()
            .and_then(|etcd| etcd.alarms.first())
        {
            Some(alarm) => Err(Health::EtcdAlarm(alarm.clone()).into()),
            None => Ok(()),
        }
    }

    /// By etcd's own list, which also has the members whose VMs are gone.
    pub fn check_other_etcd_members_are_voters(&self, node: &ManagedNode) -> Result<(), Wait> {
        let own = self.etcd_member(node).map(|member| member.id);
        for member in self.etcd_members() {
            if Some(member.id) != own
                && !self
                    .control_planes()
                    .any(|peer| peer.etcd_voter_id() == Some(member.id))
            {
                return Err(Health::EtcdMemberUnhealthy(member.name.clone()).into());
            }
        }
        Ok(())
    }

    fn check_peers_are_healthy(&self, node: &ManagedNode) -> Result<(), Wait> {
        for peer in self.peers_of(node) {
            self.confirmed_health(&peer)?;
        }
        Ok(())
    }

    /// Also those that Git does not declare, and those whose VMs are gone.
    pub fn check_other_kube_nodes_are_ready(&self, node: &ManagedNode) -> Result<(), Wait> {
        for kube in self
            .kubernetes()
            .into_iter()
            .flat_map(|kubernetes| &kubernetes.nodes)
        {
            let is_own = node.kube.is_some_and(|own| own.name == kube.name);
            if !kube.ready && !is_own && !self.is_former_name(kube) {
                return Err(Unhealthy::NotReady(kube.name.clone()).into());
            }
        }
        Ok(())
    }

    /// HA takes some rounds to carry out a person's stop.
    pub fn check_ha_is_stopping_no_node(&self) -> Result<(), Wait> {
        for node in self.managed_nodes() {
            if node.is_powered()
                && node.has_joined()
                && node.ha.is_some_and(|ha| ha.state == HaState::Stopped)
            {
                return Err(Health::HaIsStopping(node.name().to_owned()).into());
            }
        }
        Ok(())
    }

    /// With one or two control planes, rebooting either takes etcd down.
    pub fn check_downtime_is_allowed(&self, node: &ManagedNode) -> Result<(), Wait> {
        let control_planes = self
            .control_planes()
            .filter(ManagedNode::has_joined)
            .count();
        if node.is_etcd_voter() && control_planes < 3 && !self.cluster.policy.allow_downtime {
            return Err(Operator::Downtime.into());
        }
        Ok(())
    }

    /// Proxmox and Kubernetes may not show yet that another node took a config a moment ago.
    pub fn check_last_config_has_settled(&self) -> Result<(), Wait> {
        if self
            .context
            .reconfigured
            .is_some_and(|time| self.context.since(time) < self.cluster.policy.settle)
        {
            return Err(Progress::LastNodeSettling.into());
        }
        Ok(())
    }

    /// The user's own, in `policy.checks`.
    pub fn check_policy_checks_pass(&self) -> Result<(), Wait> {
        let Some((position, found)) = self
            .kubernetes()
            .and_then(|kubernetes| kubernetes.failing_checks.first())
        else {
            return Ok(());
        };
        let check = self.cluster.policy.checks[*position].to_string();
        Err(Health::CheckFails {
            position: *position,
            check,
            found: found.clone(),
        }
        .into())
    }

    pub fn report_empty_checks(&self) -> Plan {
        let mut plan = Plan::default();
        for position in self.kubernetes().iter().flat_map(|it| &it.empty_checks) {
            let check = &self.cluster.policy.checks[*position];
            let message = format!(
                "the check of {check} in {} matches no object, and so passes",
                check.api_version
            );
            plan.find(
                FindingKind::Notice,
                Object::Kubernetes,
                Problem::new(message),
            );
        }
        plan
    }

    pub fn check_versions_are_supported(&self) -> Result<(), Wait> {
        if self.upgrade_order.is_none() {
            return Err(Operator::VersionsRefused.into());
        }
        Ok(())
    }

    pub fn check_kubernetes_answers(&self) -> Result<(), Wait> {
        if self.kubernetes().is_none() {
            return Err(Health::KubernetesUnavailable.into());
        }
        Ok(())
    }

    /// What the executor checks once more. A node that is down already asks nothing of its peers
    /// but etcd's quorum.
    pub fn preconditions(&self, node: &ManagedNode) -> Preconditions {
        let mut peers = Vec::new();
        if !self.is_down(node) {
            let is_alone = !self.is_rolled_beside_others(node);
            peers.extend(
                self.peers_of(node)
                    .filter(|peer| is_alone || peer.is_control_plane())
                    .filter_map(|peer| Some((peer.address(), peer.talos()?.boot_id.clone()))),
            );
        }
        let voters = self.other_voters(node.address());
        let is_leader = matches!(
            node.local_etcd(),
            Some(LocalEtcd::Healthy { leader: true, .. })
        );
        Preconditions {
            node: node.address(),
            boot_id: node.talos().map(|talos| talos.boot_id.clone()),
            peers,
            undrained: node.node_at().filter(|_| !node.is_ready()),
            forfeit_leadership: is_leader && !voters.is_empty(),
            voters,
        }
    }
}
