//! Has this cluster ever been bootstrapped?

use kedge_model::{Bootstrap, Role, Seen};

use crate::nodes::Node;
use crate::write::Effect;
use crate::{Refusal, StepCheck};

impl StepCheck<'_> {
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
        let has_run = self.input.was_bootstrapped || nodes.iter().any(is_recorded);
        // A restore is for a cluster that has run, and has no data left.
        if may_have_data || (has_run && !recovers) {
            return Err(Refusal::SecondBootstrap);
        }
        Ok(())
    }
}
