//! One node that carries this cluster's mark, with all that was seen of it.

use std::net::Ipv4Addr;

use kedge_model::{
    Attempt, Claim, CordonAnnotation, Edit, HaResource, KubeNode, LiveVm, LocalEtcd, Machine, Mark,
    MarkLocation, Next, NodeAt, NodeStep, Object, Observed, Progress, RestartKind, Role, Step,
    TalosState, TrialMark, Wait,
};

use crate::guest;

/// A VM or bare metal with this cluster's mark.
#[derive(Clone, Copy)]
pub struct ManagedNode<'a> {
    /// None for bare metal.
    pub vm: Option<&'a LiveVm>,
    pub mark: &'a Mark,
    /// What answers at its address. None while the VM is stopped.
    pub machine: Option<&'a Machine>,
    /// Its Node object in Kubernetes.
    pub kube: Option<&'a KubeNode>,
    /// It has booted while its VM had another name, and so has registered a second Node.
    pub is_misnamed: bool,
    pub ha: Option<&'a HaResource>,
    pub observed: &'a Observed,
}

impl<'a> ManagedNode<'a> {
    pub fn name(&self) -> &'a str {
        &self.mark.node
    }

    pub fn is(&self, other: &ManagedNode) -> bool {
        std::ptr::eq(self.mark, other.mark)
    }

    /// Unspecified, and so equal to no other, until a DHCP node has been found.
    pub fn address(&self) -> Ipv4Addr {
        self.mark.ip.unwrap_or(Ipv4Addr::UNSPECIFIED)
    }

    pub fn is_powered(&self) -> bool {
        self.vm.is_none_or(|vm| vm.running)
    }

    pub fn is_control_plane(&self) -> bool {
        self.mark.role == Role::ControlPlane
    }

    /// None unless it answers as a node of this cluster.
    pub fn talos(&self) -> Option<&'a TalosState> {
        match self.machine? {
            Machine::Configured(talos) => Some(talos),
            _ => None,
        }
    }

    pub fn is_in_maintenance_mode(&self) -> bool {
        matches!(self.machine, Some(Machine::Maintenance { .. }))
    }

    pub fn local_etcd(&self) -> Option<&'a LocalEtcd> {
        self.talos()?.etcd.known()
    }

    /// Its etcd member's id, if that is a healthy voter.
    pub fn etcd_voter_id(&self) -> Option<u64> {
        match self.local_etcd()? {
            LocalEtcd::Healthy {
                id, learner: false, ..
            } => Some(*id),
            _ => None,
        }
    }

    pub fn is_etcd_voter(&self) -> bool {
        self.etcd_voter_id().is_some()
    }

    /// Whether the cluster would miss it.
    pub fn has_joined(&self) -> bool {
        self.mark.joined || self.kube.is_some() || self.local_etcd().is_some()
    }

    pub fn is_ready(&self) -> bool {
        self.kube.is_some_and(|kube| kube.ready)
    }

    /// The last call that was made under its claim to restart it.
    pub fn attempt(&self) -> Option<&'a Attempt> {
        self.mark.claim.as_ref()?.attempt.as_ref()
    }

    /// It has been told to reboot, which may not show yet.
    pub fn is_going_down(&self) -> bool {
        self.attempt().is_some_and(|attempt| {
            let is_same_boot = |boot| attempt.boot_id.as_ref() == Some(boot);
            attempt.kind != RestartKind::Install
                && self.talos().is_none_or(|it| is_same_boot(&it.boot_id))
        })
    }

    pub fn object(&self) -> Object {
        Object::Node(self.name().to_owned())
    }

    /// Erases its disk through Talos. That waits unless it is booting or running.
    pub fn reset(&self, talos: &TalosState) -> Next {
        if !talos.stage.is_running_or_booting() {
            return Err(Progress::InStage(talos.stage.clone()).into());
        }
        let (node, boot_id) = (self.address(), talos.boot_id.clone());
        Ok(NodeStep::Reset { node, boot_id }.into())
    }

    /// A person who works on its VM is left to it.
    pub fn check_not_held(&self) -> Result<(), Wait> {
        match self.vm {
            Some(vm) => guest::check_vm_not_held(self.name(), vm, &self.observed.proxmox_state),
            None => Ok(()),
        }
    }

    pub fn is_held(&self) -> bool {
        self.check_not_held().is_err()
    }

    pub fn node_at(&self) -> Option<NodeAt> {
        Some(NodeAt::of(self.observed.kubernetes.known()?, self.kube?))
    }

    /// What kedge wrote on its Node together with a cordon.
    pub fn cordon_annotation(&self) -> Option<&'a CordonAnnotation> {
        self.kube?.cordon_annotation.as_ref()
    }

    /// The VM's `vmgenid`, which a restore from a backup renews.
    pub fn generation(&self) -> Option<&'a str> {
        self.vm?.generation()
    }

    /// Tells its VM from a fresh one, and from one that a backup has brought back.
    pub fn vm_fingerprint(&self) -> String {
        let of_metal = || kedge_model::digest([""; 0]);
        self.vm.map_or_else(of_metal, LiveVm::fingerprint)
    }

    /// A claim on it as it is now.
    pub fn new_claim(&self, target: String) -> Claim {
        let generation = self.generation().map(String::from);
        Claim {
            target,
            from: None,
            repairing: false,
            installed: None,
            attempt: None,
            generation,
            pods: Vec::new(),
            trial: TrialMark::default(),
            chore: None,
        }
    }

    /// Whether something besides the mark shows that its claim did not come back with a backup: the
    /// VM has not been restored since, or its Node has kedge's cordon. Only then does the consent
    /// that began the work still hold.
    pub fn is_claim_current(&self) -> bool {
        let Some(claim) = &self.mark.claim else {
            return false;
        };
        let is_same_vm =
            claim.generation.is_some() && claim.generation.as_deref() == self.generation();
        is_same_vm
            || self
                .cordon_annotation()
                .is_some_and(|cordon| cordon.target == claim.target)
    }

    /// The step that writes a changed copy of the mark.
    pub fn update_mark(&self, purpose: &'static str, change: impl FnOnce(&mut Mark)) -> Step {
        self.edit(change).step(purpose)
    }

    pub fn edit(&self, change: impl FnOnce(&mut Mark)) -> Edit {
        let mut mark = self.mark.clone();
        change(&mut mark);
        let location = match self.vm {
            Some(vm) => MarkLocation::Vm(vm.into()),
            None => MarkLocation::Metal(self.node_at()),
        };
        Edit::of(location, Some(mark.into()))
    }
}
