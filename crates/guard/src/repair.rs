//! Does `policy.repair` stand in for a person's consent, and for the window?

use kedge_model::{Action, PodOwner, Role};

use crate::StepCheck;
use crate::write::Effect;

impl StepCheck<'_> {
    /// It claims a worker that is down, for no more than the policy allows.
    pub(crate) fn is_allowed_repair(&self) -> bool {
        let (Effect::Claims { for_removal, .. }, Some(node), Some(policy)) =
            (self.write.effect, self.node(), self.policy.repair)
        else {
            return false;
        };
        let is_sick = node.kube_nodes().next().is_some() && node.kube_nodes().all(|it| !it.ready);
        if node.mark.role != Role::Worker || !is_sick {
            return false;
        }
        let record = node.mark.repair.as_ref();
        let has_attempts_left = record.is_none_or(|it| it.power_cycles < policy.power_cycles);
        if !for_removal {
            return self.change.action == Action::Repair && has_attempts_left;
        }
        let mut declared = self.nodes.cluster.iter().flat_map(|it| it.guests());
        let guest = declared.find(|guest| Some(guest.vmid) == node.mark.vmid);
        let keeps_every_disk = guest.is_some_and(|guest| {
            let is_kept = |slot: &String| guest.disks.get(slot).is_some_and(|disk| disk.retain);
            node.mark.disks.iter().all(is_kept)
        });
        let mut pods = node
            .kube_nodes()
            .flat_map(|kube| kube.pods.iter().flatten());
        let loses_a_pod =
            pods.any(|pod| pod.owner == PodOwner::Nothing && !pod.is_finished && !pod.terminating);
        policy.rebuilds
            && !has_attempts_left
            && record.is_some_and(|it| !it.rebuilt)
            && keeps_every_disk
            && !loses_a_pod
    }
}
