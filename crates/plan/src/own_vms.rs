//! The VMs of one owner, a cluster or a Proxmox's plain ones, for the planners that move them.

use kedge_model::{
    Action, ChangeKey, Edit, LiveVm, Mark, Object, PlainMark, PlanContext, Policy, Progress,
    Queued, SharedState, Unhealthy, VmSpec, Wait,
};

use crate::guest::{self, Provisioner};
use crate::ha::HaPlanner;
use crate::maintenance;
use crate::node::ManagedNode;
use crate::view::ClusterView;

pub struct OwnVms<'a> {
    pub provisioner: &'a Provisioner<'a>,
    pub context: PlanContext<'a>,
    pub policy: &'a Policy,
    /// None for plain VMs.
    pub view: Option<&'a ClusterView<'a>>,
    pub all: Vec<OwnVm<'a>>,
    /// Those that kedge has stopped on a host in maintenance, which is down by now.
    pub down_with_host: Vec<&'a VmSpec>,
    /// The one that is in the middle of a rollout, a removal or a power cycle.
    pub under_way: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub struct OwnVm<'a> {
    pub name: &'a str,
    pub vm: &'a LiveVm,
    /// None for a node that has left Git.
    pub guest: Option<&'a VmSpec>,
    /// None for a plain VM.
    pub node: Option<ManagedNode<'a>>,
}

impl<'a> OwnVms<'a> {
    pub fn of_cluster(view: &'a ClusterView<'a>, provisioner: &'a Provisioner<'a>) -> Self {
        let declared = view.declared().map(|(spec, node)| (spec.vm.as_ref(), node));
        let removed = view.removed_nodes.iter().map(|node| (None, *node));
        let all = declared.chain(removed).filter_map(|(guest, node)| {
            Some(OwnVm {
                name: node.name(),
                vm: node.vm?,
                guest,
                node: Some(node),
            })
        });
        // A halt may last for days, and is no reason to keep a host from being emptied.
        let under_way = view.managed_nodes().find(|node| {
            let is_claimed = node.mark.claim.is_some() && !maintenance::has_claimed(node);
            (is_claimed || node.mark.unverified.is_some()) && view.standing_halt(node).is_none()
        });
        let down = view
            .cluster
            .nodes
            .iter()
            .filter(|spec| view.is_down_with_its_host(spec));
        Self {
            provisioner,
            context: view.context,
            policy: &view.cluster.policy,
            view: Some(view),
            all: all.collect(),
            down_with_host: down.filter_map(|spec| spec.vm.as_ref()).collect(),
            under_way: under_way.map(|node| node.name()),
        }
    }

    pub fn plain(ha: &HaPlanner<'a>, shared: &SharedState, restarting: Option<&'a str>) -> Self {
        let provisioner = ha.provisioner;
        let all = ha.vms.values().filter_map(|own| {
            Some(OwnVm {
                name: &own.guest.name,
                vm: own.status.ours()?,
                guest: Some(own.guest),
                node: None,
            })
        });
        let is_down = |guest: &&VmSpec| {
            let seen = &shared.vms[&guest.vmid];
            maintenance::is_down_with_its_host(provisioner, &ha.context, guest, seen)
        };
        Self {
            provisioner,
            context: ha.context,
            policy: &provisioner.settings.policy,
            view: None,
            all: all.collect(),
            down_with_host: provisioner.settings.vms.iter().filter(is_down).collect(),
            under_way: restarting,
        }
    }

    /// A plain VM can only be seen to run. One that is not in service yet has nothing to lose.
    pub fn health(&self, own: &OwnVm) -> Result<(), Unhealthy> {
        match self.view.zip(own.node) {
            Some((view, node)) if node.mark.joined => view.known_health(&node, view.has_cni),
            None if !own.vm.running => Err(Unhealthy::VmStopped(own.name.to_owned())),
            _ => Ok(()),
        }
    }

    /// Neither a person nor a task of Proxmox's has it.
    pub fn check_is_free(&self, own: &OwnVm) -> Result<(), Wait> {
        let proxmox_state = self.provisioner.proxmox_state;
        guest::check_vm_not_held(own.name, own.vm, proxmox_state)?;
        if proxmox_state.inventory.in_task.contains(&own.vm.vmid) {
            return Err(Progress::TaskRunning.into());
        }
        Ok(())
    }

    pub fn check_no_vm_is_under_way(&self) -> Result<(), Wait> {
        match self.under_way {
            Some(first) => Err(Queued::Behind(first.to_owned()).into()),
            None => Ok(()),
        }
    }

    /// Harm from a step that has only just gone through may not show yet.
    pub fn check_has_settled(&self, own: &OwnVm, action: Action) -> Result<(), Wait> {
        let key = own.key(action);
        if self.context.stepped_within(&key, self.policy.settle)
            && self.context.step_error(&key).is_none()
        {
            return Err(Progress::Settling(own.name.to_owned()).into());
        }
        Ok(())
    }
}

impl OwnVm<'_> {
    pub fn is(&self, other: &OwnVm) -> bool {
        self.vm.vmid == other.vm.vmid
    }

    pub fn is_control_plane(&self) -> bool {
        self.node.is_some_and(|node| node.is_control_plane())
    }

    pub fn object(&self) -> Object {
        Object::Vm {
            node: self.name.to_owned(),
            vmid: self.vm.vmid,
        }
    }

    pub fn key(&self, action: Action) -> ChangeKey {
        (self.object(), action)
    }

    /// Changes whichever kind of mark it has.
    pub fn edit(
        &self,
        of_node: impl FnOnce(&mut Mark),
        of_plain: impl FnOnce(&mut PlainMark),
    ) -> Edit {
        if let Some(node) = self.node {
            return node.edit(of_node);
        }
        let mut mark = self.vm.plain_mark.clone().expect("an own VM has a mark");
        of_plain(&mut mark);
        Edit::mark(self.vm, mark)
    }
}
