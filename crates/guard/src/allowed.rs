//! Is writing allowed? That is up to the mode, pauses, the lease, halts and the window.

use kedge_model::{Impact, Layer};

use crate::nodes::Node;
use crate::write::Effect;
use crate::{Refusal, StepCheck};

impl StepCheck<'_> {
    pub(crate) fn check_writing_is_allowed(&self) -> Result<(), Refusal> {
        let options = self.input.options;
        let observed = &self.policy.observe_only_layers;
        let is_observe_only = observed.contains(&self.write.layer)
            || (!self.write.vms.is_empty() && observed.contains(&Layer::Proxmox));
        // A person asks for these by name, so they go through while Git says to observe.
        let is_handover = matches!(self.write.effect, Effect::Adopts(_) | Effect::Unmarks);
        if options.observe_only || (is_observe_only && !is_handover) {
            return Err(Refusal::Observing);
        }
        if options.paused || options.paused_cluster.is_some() {
            return Err(Refusal::Paused);
        }
        if options.no_lease.is_some() {
            return Err(Refusal::NoLease);
        }
        if let Some(halted) = self.halt_in_the_way() {
            return Err(Refusal::Halted(halted.name()));
        }
        let is_closed = self
            .policy
            .window
            .as_ref()
            .is_some_and(|window| !window.is_open(self.input.now));
        let is_urgent = options.ignore_window || self.is_among(&options.urgent);
        if is_closed && !is_urgent && self.needs_the_window() {
            return Err(Refusal::WindowClosed);
        }
        Ok(())
    }

    /// Even a halt that has been lifted is taken out of its mark before anything goes on.
    fn halt_in_the_way(&self) -> Option<Node<'_>> {
        let is_halted = |node: &Node| node.mark.halt.is_some();
        let is_manifests = matches!(
            self.write.effect,
            Effect::AppliesManifests(_) | Effect::PrunesManifests(_)
        );
        let moves_disk = matches!(self.write.effect, Effect::MovesDisk(..));
        if is_manifests || moves_disk || self.spreads_to_new_node() {
            return self.nodes.all.iter().copied().find(is_halted);
        }
        match self.write.effect {
            // The same write ends the node's own halt, so that no other node can go in between.
            Effect::Claims {
                for_removal: true, ..
            } if self.node().is_some_and(|node| node.mark.claim.is_some()) => None,
            Effect::Claims { .. }
            | Effect::Drains(..)
            | Effect::Restarts(_)
            | Effect::Reconfigures { .. } => self
                .node()
                .filter(|node| is_halted(node) && !node.mark.leaving),
            _ => None,
        }
    }

    /// It spreads a change to a node that has had no part in it yet. Fixing or removing one that is
    /// down does not.
    pub(crate) fn spreads_to_new_node(&self) -> bool {
        let Some(node) = self.node().filter(|node| node.mark.claim.is_none()) else {
            return false;
        };
        match self.write.effect {
            Effect::Claims { for_removal, .. } => !for_removal || node.is_in_service(),
            Effect::Reconfigures { upgrades, .. } => {
                node.is_in_service()
                    && upgrades.is_none_or(|component| node.is_seen_to_run(component))
            }
            _ => false,
        }
    }

    /// It begins a disruption, rather than finishing one or fixing what is broken.
    pub(crate) fn begins_a_disruption(&self) -> bool {
        match self.write.effect {
            Effect::Claims { .. } => !self.is_allowed_repair(),
            Effect::Defragments(_) => self.nodes.etcd().is_none_or(|etcd| etcd.alarms.is_empty()),
            Effect::PowerCyclesPlainVm | Effect::MovesDisk(..) | Effect::PrunesManifests(_) => true,
            Effect::Drains(..) | Effect::Restarts(_) => self
                .node()
                .is_some_and(|node| node.current_claim().is_none()),
            Effect::Reconfigures { upgrades, .. } => {
                self.spreads_to_new_node()
                    && (upgrades.is_some() || self.change.impact() > Impact::Safe)
            }
            Effect::Harmless
            | Effect::UnlocksSdn
            | Effect::AppliesSdn(_)
            | Effect::CreatesVm(_)
            | Effect::StartsVm
            | Effect::SetsHaState(..)
            | Effect::Migrates(..)
            | Effect::RemovesTemplate(..)
            | Effect::DeletesSeed(_)
            | Effect::RemovesVm(_)
            | Effect::ChangesHaRule(_)
            | Effect::Adopts(_)
            | Effect::Unmarks
            | Effect::GivesFirstConfig { .. }
            | Effect::RetriesJoin(_)
            | Effect::Uncordons(_)
            | Effect::Erases(_)
            | Effect::Bootstraps { .. }
            | Effect::LeavesEtcd(_)
            | Effect::RemovesEtcdMember(_)
            | Effect::DeletesKubeNode(_)
            | Effect::LabelsKubeNode(_)
            | Effect::PullsImage(_)
            | Effect::AppliesManifests(_)
            | Effect::ChangesComponent(_) => false,
        }
    }

    fn needs_the_window(&self) -> bool {
        let is_asked_for = self
            .change
            .approval
            .as_ref()
            .is_some_and(|approval| !approval.skips_window);
        self.begins_a_disruption()
            || (is_asked_for && !matches!(self.write.effect, Effect::UnlocksSdn))
    }
}
