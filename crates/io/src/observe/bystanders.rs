//! The healthy nodes that stand by while another is at work. Reading each of them at every look at
//! that one would cost steps times nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kedge_model::{
    LiveVm, LocalEtcd, Machine, MachineId, Mark, Observed, ProxmoxState, Seen, Stage, VmId,
    VmSummary,
};

/// As an earlier pass saw them.
#[derive(Default)]
pub struct Bystanders {
    listed: Arc<BTreeMap<VmId, VmSummary>>,
    nodes: BTreeMap<MachineId, (Option<Seen<LiveVm>>, Machine)>,
    boot_ids: Vec<String>,
}

impl Bystanders {
    /// `at_work` are the nodes on which a step has run since.
    pub fn of(mut observed: Observed, at_work: &BTreeSet<&str>) -> Self {
        let ready = ready_boots(&observed);
        let in_vms = observed
            .vms
            .values()
            .filter_map(|vm| vm.known()?.mark.as_ref());
        let mut found = Vec::new();
        for mark in in_vms.chain(observed.metal.values()) {
            let id = mark.machine_id();
            if let Some(Machine::Configured(talos)) = observed.machines.get(&id)
                && is_at_rest(mark)
                && !at_work.contains(mark.node.as_str())
                && talos.stage == Stage::Running
                && talos.unmet.is_empty()
                && talos.staged.is_none()
                && matches!(
                    talos.etcd,
                    Seen::Absent | Seen::Known(LocalEtcd::Healthy { learner: false, .. })
                )
                && ready.contains(talos.boot_id.as_str())
            {
                found.push((id, talos.boot_id.clone()));
            }
        }
        let mut bystanders = Self {
            listed: observed.proxmox_state.listed.clone(),
            ..Self::default()
        };
        for (id, boot_id) in found {
            let vm = match &id {
                MachineId::Vm(vmid) => observed.vms.remove(vmid),
                MachineId::Metal(_) => None,
            };
            if let Some(machine) = observed.machines.remove(&id) {
                bystanders.nodes.insert(id, (vm, machine));
                bystanders.boot_ids.push(boot_id);
            }
        }
        bystanders
    }

    pub fn is_empty(&self) -> bool {
        self.boot_ids.is_empty()
    }

    /// None unless it is one, and Proxmox lists its VM as before.
    pub(super) fn take(
        &mut self,
        id: &MachineId,
        now: &ProxmoxState,
    ) -> Option<(Option<Seen<LiveVm>>, Machine)> {
        if let MachineId::Vm(vmid) = id {
            let listed = now.listed.get(vmid)?;
            if self.listed.get(vmid) != Some(listed) || now.hosts.get(&listed.host) != Some(&true) {
                return None;
            }
        }
        self.nodes.remove(id)
    }

    /// Whether Kubernetes still has each of them Ready, on the same boot.
    pub fn are_as_before(&self, observed: &Observed) -> bool {
        let ready = ready_boots(observed);
        self.boot_ids.iter().all(|id| ready.contains(id.as_str()))
    }
}

fn is_at_rest(mark: &Mark) -> bool {
    mark.joined
        && !mark.leaving
        && mark.claim.is_none()
        && mark.unverified.is_none()
        && mark.halt.is_none()
}

fn ready_boots(observed: &Observed) -> BTreeSet<&str> {
    let nodes = observed
        .kubernetes
        .known()
        .into_iter()
        .flat_map(|it| &it.nodes);
    nodes
        .filter(|node| node.ready)
        .map(|node| node.boot_id.as_str())
        .collect()
}
