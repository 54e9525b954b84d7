//! Has this cluster ever been bootstrapped, and may what is left of its etcd be erased?

use kedge_model::{Bootstrap, Role, Seen};

use crate::nodes::Node;
use crate::write::Effect;
use crate::{Refusal, StepCheck};

impl StepCheck<'_> {
    pub(crate) fn is_s3_unread(&self) -> bool {
        (self.nodes.observed).is_some_and(|it| matches!(it.snapshot_in_s3, Seen::Unknown(_)))
    }

    /// It erases a control plane for a restore that a person has agreed to, while no etcd works.
    pub(crate) fn is_agreed_discard(&self) -> bool {
        let options = self.input.options;
        let node = match self.write.effect {
            Effect::RemovesVm(vmid) => self.nodes.in_vm(vmid),
            Effect::Erases(_) => self.node(),
            _ => None,
        };
        options.restore
            && options
                .discards
                .as_ref()
                .is_some_and(|ids| self.is_among(ids))
            && node.is_some_and(|node| node.mark.role == Role::ControlPlane)
            && self.nodes.etcd().is_none()
            && self
                .nodes
                .all
                .iter()
                .all(|node| node.healthy_voter_id().is_none())
    }

    pub(crate) fn check_is_first_bootstrap(&self) -> Result<(), Refusal> {
        let Effect::Bootstraps { recovers } = self.write.effect else {
            return Ok(());
        };
        let nodes = &self.nodes.all;
        let is_empty = |node: &Node| {
            node.talos()
                .is_some_and(|talos| matches!(talos.etcd, Seen::Absent))
        };
        let declared = self
            .nodes
            .cluster
            .iter()
            .flat_map(|cluster| &cluster.nodes)
            .filter(|spec| spec.role == Role::ControlPlane);
        let may_have_data = self.nodes.etcd().is_some()
            || nodes
                .iter()
                .any(|node| node.mark.role == Role::ControlPlane && !is_empty(node))
            || declared
                .into_iter()
                .any(|spec| !nodes.iter().any(|node| node.mark.node == spec.name));
        let is_recorded = |node: &Node| {
            node.mark.joined
                || matches!(
                    node.mark.bootstrap,
                    Some(Bootstrap::Bootstrapped | Bootstrap::Restoring { .. })
                )
        };
        let is_in_s3 = self
            .nodes
            .observed
            .is_some_and(|it| it.snapshot_in_s3.known().is_some());
        let has_run = self.input.was_bootstrapped || is_in_s3 || nodes.iter().any(is_recorded);
        // A restore is for a cluster that has run, and has no data left.
        if may_have_data || (has_run && !recovers) {
            return Err(Refusal::SecondBootstrap);
        }
        Ok(())
    }
}
