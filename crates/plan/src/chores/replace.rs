//! Replacing a node: it is removed while Git still declares it, and is then made like any new one.

use kedge_base::problem::Problem;
use kedge_model::{
    CarriedState, Cause, Chore, Cluster, Field, FindingKind, NodeSpec, Object, Plan, PlanContext,
    Queued, VmSource, Wait,
};

use super::{is_ordered, repair};
use crate::bootstrap::EtcdState;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// It is claimed for a replacement that is still wanted. Otherwise the claim is taken back, as long
/// as the node is not yet leaving.
pub fn is_under_way(cluster: &Cluster, context: &PlanContext, node: &ManagedNode) -> bool {
    let claim = node.mark.claim.as_ref().filter(|it| it.is_for_removal());
    match claim.and_then(|claim| claim.chore) {
        Some(Chore::Replace) => is_ordered(context.options, node, Chore::Replace),
        Some(Chore::Repair) => {
            cluster.policy.repair.is_some_and(|repair| repair.rebuilds) && repair::is_sick(node)
        }
        Some(Chore::Reboot) | None => false,
    }
}

impl<'a> ClusterView<'a> {
    /// The nodes whose replacement is due, and has not begun.
    pub fn due_replacements(&self) -> Vec<(&'a NodeSpec, ManagedNode<'a>, Chore)> {
        let due = |(spec, node): (&'a NodeSpec, ManagedNode<'a>)| {
            if is_ordered(self.context.options, &node, Chore::Replace) {
                return Some((spec, node, Chore::Replace));
            }
            let is_due = self.repair_due(spec, &node) == Some(repair::Remedy::Rebuild);
            is_due.then_some((spec, node, Chore::Repair))
        };
        self.declared().filter_map(due).collect()
    }

    /// If its VM is missing, that is kedge's own doing, or a person has asked for a new one.
    pub fn is_being_replaced(&self, spec: &NodeSpec) -> bool {
        let orders = &self.context.options.orders;
        orders.instance(&spec.name, Chore::Replace).is_some()
            || (self.context.record.carried.replacing).contains_key(&spec.name)
    }

    /// Between its old VM and its new one, a node has no health to look at.
    pub fn check_no_peer_is_being_replaced(&self, node: &ManagedNode) -> Result<(), Wait> {
        for (spec, status) in &self.nodes {
            let is_there = status.ours().is_some_and(|peer| peer.mark.joined);
            if spec.name != node.name() && !is_there && self.is_being_replaced(spec) {
                return Err(Queued::JoinOf(spec.name.clone()).into());
            }
        }
        Ok(())
    }

    /// Nothing is destroyed that could not be made again, or that etcd cannot do without.
    pub fn check_can_be_replaced(
        &self,
        spec: &NodeSpec,
        node: &ManagedNode<'a>,
    ) -> Result<(), Wait> {
        let (Some(guest), Some(provisioner)) = (&spec.vm, self.provisioner) else {
            let problem = Problem::new("it is bare metal, which kedge cannot make again");
            return Err(problem
                .hint("take it out of Git, approve its removal, and add it again")
                .into());
        };
        if node.is_control_plane() {
            self.check_etcd_can_do_without(node)?;
            let has_mac = guest
                .settings
                .get("net0")
                .is_some_and(|nic| nic.get("macaddr").is_some());
            if spec.ip.is_none() && !has_mac {
                let mac = node.vm.and_then(|vm| vm.mac()).unwrap_or_default();
                let problem =
                    Problem::new("a fresh VM would get another MAC, and with it another address");
                return Err(problem.hint(format!("give the node `mac: {mac}`")).into());
            }
        }
        self.check_versions_are_supported()?;
        provisioner.check_could_be_made(guest)?;
        // A rollout either ends or halts, and then the replacement has its turn.
        let is_in_rollout = node
            .mark
            .claim
            .as_ref()
            .is_some_and(|it| !it.is_for_removal());
        if is_in_rollout && !self.is_down(node) && self.standing_halt(node).is_none() {
            return Err(Queued::OwnRollout.into());
        }
        Ok(())
    }

    fn check_etcd_can_do_without(&self, node: &ManagedNode) -> Result<(), Problem> {
        let is_alone = self.etcd_member(node).is_some()
            && self.etcd_members().iter().filter(|it| !it.learner).count() == 1;
        match self.etcd_state {
            EtcdState::Available if is_alone => {
                Err(Problem::new("it holds the only copy of etcd's data")
                    .hint("add two control planes first"))
            }
            EtcdState::Available | EtcdState::NotBootstrapped => Ok(()),
            EtcdState::Unavailable | EtcdState::DataLost => Err(Problem::new(
                "etcd has no quorum, and this node may hold the only copy of its data",
            )
            .hint(format!(
                "bring the other control planes back, or run `kedge restore {}`",
                self.cluster.name
            ))),
        }
    }
}

/// Remembers a replacement from its claim until the fresh node has joined. What it undoes meanwhile,
/// such as the node's place in HA, is no drift.
pub fn follow(view: &ClusterView, plan: &mut Plan, carried: &mut CarriedState) {
    carried.replacing.retain(|name, _| {
        let mut declared = view.nodes.iter().filter(|(spec, _)| spec.name == *name);
        declared.any(|(_, status)| status.ours().is_none_or(|node| !node.mark.joined))
    });
    for node in &view.removed_nodes {
        let claim = node.mark.claim.as_ref().filter(|it| it.is_for_removal());
        let chore = claim.and_then(|claim| claim.chore);
        (carried.replacing).extend(chore.map(|chore| (node.name().to_owned(), chore)));
    }
    for change in &mut plan.changes {
        let is_part = match &change.object {
            Object::HaRule(_) => !carried.replacing.is_empty(),
            object => (object.node()).is_some_and(|name| carried.replacing.contains_key(name)),
        };
        if is_part && change.cause == Cause::Unknown {
            change.cause = Cause::Commit;
        }
    }
}

/// What a plan shows of the fresh VM.
pub fn describe(spec: &NodeSpec, node: &ManagedNode, plan: &mut Plan) -> Vec<Field> {
    let Some(guest) = &spec.vm else {
        return Vec::new();
    };
    if let (VmSource::Template(template), Some(talos)) = (&guest.source, node.talos())
        && node.is_control_plane()
    {
        let minor = talos.image.version.minor();
        let problem = Problem::new(format!(
            "its fresh VM starts on whichever Talos the template {template} holds"
        ));
        let hint = format!("if that is not {minor}, point `vm.template` at a newer one first");
        plan.find(FindingKind::Notice, node.object(), problem.hint(hint));
    }
    let address = spec.ip.map_or("DHCP".into(), |ip| ip.to_string());
    let mut fields = vec![Field::added(
        "fresh vm",
        format!("{} at {address}", guest.vmid),
    )];
    let kept = guest.disks.iter().filter(|(_, disk)| disk.retain);
    fields.extend(kept.map(|(slot, _)| Field::added(slot, "kept")));
    fields
}
