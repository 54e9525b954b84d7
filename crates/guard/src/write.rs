//! What a step writes to, and what it can do there. The match is exhaustive, so a new step must be
//! described here.

use std::net::Ipv4Addr;

use kedge_machineconfig::KubeComponent;
use kedge_model::{
    BootstrapObject, ComponentStep, Edit, EtcdStep, HaRule, HaState, InventoryKey, KubernetesStep,
    Layer, MarkStep, Migration, NodeStep, Notes, Pod, ProxmoxStep, REMOVAL_TARGET, SdnUpdate, Step,
    VmAt, VmId,
};

pub struct Write<'a> {
    /// The layer that it writes to. It also writes to Proxmox if `vms` is not empty.
    pub layer: Layer,
    /// The VMs whose configs or marks it writes, or that it starts, stops or moves.
    pub vms: Vec<VmId>,
    pub effect: Effect<'a>,
}

/// How a step names a node.
#[derive(Clone, Copy)]
pub enum NodeRef<'a> {
    Address(Ipv4Addr),
    KubeNode(&'a str),
    HostOf(&'a Pod),
    Name(&'a str),
}

/// Each of the guard's checks matches on it exhaustively, so a new one must be judged by each.
#[derive(Clone, Copy)]
pub enum Effect<'a> {
    /// It interrupts nothing and loses nothing.
    Harmless,
    /// Giving up the SDN's lock, which is done while the change itself waits.
    UnlocksSdn,
    AppliesSdn(&'a SdnUpdate),
    CreatesVm(VmId),
    StartsVm,
    /// Any state but `started` stops it if it runs.
    SetsHaState(VmId, &'a HaState),
    PowerCyclesPlainVm,
    /// Live, to this host.
    Migrates(VmId, &'a str),
    /// The disk in this slot. Its source is deleted.
    MovesDisk(VmId, &'a str),
    /// Destroys it, or deletes this image of it.
    RemovesTemplate(VmId, Option<&'a str>),
    DeletesSeed(&'a str),
    /// Stops or destroys it.
    RemovesVm(VmId),
    ChangesHaRule(&'a str),
    Adopts(&'a [(VmAt, Notes)]),
    Unmarks,

    GivesFirstConfig {
        node: Ipv4Addr,
        uuid: &'a str,
    },
    /// `upgrades` is the program whose version it switches.
    Reconfigures {
        node: Ipv4Addr,
        upgrades: Option<KubeComponent>,
    },
    Claims {
        node: Ipv4Addr,
        for_removal: bool,
    },
    /// A cordon, or the eviction of these pods.
    Drains(NodeRef<'a>, &'a [Pod]),
    Restarts(Ipv4Addr),
    /// Reboots a control plane that holds nothing yet, without a claim.
    RetriesJoin(Ipv4Addr),
    Uncordons(&'a str),
    /// Bare metal's config and data, or its mark.
    Erases(NodeRef<'a>),

    Bootstraps {
        recovers: bool,
    },
    /// The member there answers nothing meanwhile.
    Defragments(Ipv4Addr),
    LeavesEtcd(Ipv4Addr),
    RemovesEtcdMember(u64),
    DeletesKubeNode(&'a str),
    LabelsKubeNode(&'a str),
    PullsImage(Ipv4Addr),

    AppliesManifests(&'a [BootstrapObject]),
    PrunesManifests(&'a [InventoryKey]),
    ChangesComponent(&'a ComponentStep),
}

impl<'a> Write<'a> {
    /// None for a step that only reads.
    pub fn of(step: &'a Step) -> Option<Self> {
        Some(match step {
            Step::Proxmox(step) => Self::on_proxmox(step),
            Step::Mark(step) => Self::on_marks(step),
            Step::Node(step) => Self::on_node(step),
            Step::Etcd(step) => Self::on_etcd(step)?,
            Step::Kubernetes(step) => Self::on_kubernetes(step),
            Step::Component(step) => Self {
                layer: Layer::Components,
                vms: Vec::new(),
                effect: Effect::ChangesComponent(step),
            },
        })
    }

    fn on_proxmox(step: &'a ProxmoxStep) -> Self {
        let (vms, effect) = match step {
            ProxmoxStep::CloneVm { vm, .. } | ProxmoxStep::CreateVm { vm, .. } => {
                (vec![], Effect::CreatesVm(vm.vmid))
            }
            ProxmoxStep::Download { .. }
            | ProxmoxStep::CreatePool(_)
            | ProxmoxStep::CreateCephPool { .. }
            | ProxmoxStep::CreateHaRule(_) => (vec![], Effect::Harmless),
            ProxmoxStep::ApplySdn(update) => (vec![], Effect::AppliesSdn(update)),
            ProxmoxStep::UnlockSdn => (vec![], Effect::UnlocksSdn),
            ProxmoxStep::MakeTemplate(vm)
            | ProxmoxStep::JoinPool { vm, .. }
            | ProxmoxStep::LeavePool { vm, .. }
            | ProxmoxStep::Migrate { vm, .. }
            | ProxmoxStep::ResizeDisk { vm, .. }
            | ProxmoxStep::SetHaFailback { vm, .. }
            | ProxmoxStep::AddHaResource { vm, .. } => (vec![vm.vmid], Effect::Harmless),
            ProxmoxStep::RemoveHaResource(vmid) => (vec![*vmid], Effect::Harmless),
            ProxmoxStep::SetHaState { vm, state } => {
                (vec![vm.vmid], Effect::SetsHaState(vm.vmid, state))
            }
            ProxmoxStep::StartVm(vm) => (vec![vm.vmid], Effect::StartsVm),
            ProxmoxStep::Relocate(Migration { vm, target, .. }) => {
                (vec![vm.vmid], Effect::Migrates(vm.vmid, target))
            }
            ProxmoxStep::MoveDisk { vm, slot, .. } => {
                (vec![vm.vmid], Effect::MovesDisk(vm.vmid, slot))
            }
            ProxmoxStep::DeleteImage {
                template: vm,
                volume,
            } => (
                vec![vm.vmid],
                Effect::RemovesTemplate(vm.vmid, Some(volume)),
            ),
            ProxmoxStep::DeleteSeed { volume, .. } => (vec![], Effect::DeletesSeed(volume)),
            ProxmoxStep::DestroyTemplate(vm) => {
                (vec![vm.vmid], Effect::RemovesTemplate(vm.vmid, None))
            }
            ProxmoxStep::PowerCyclePlainVm(edit) | ProxmoxStep::ShutDownPlainVm(edit) => {
                (edited([&**edit]), Effect::PowerCyclesPlainVm)
            }
            ProxmoxStep::StopVm(vm) | ProxmoxStep::DestroyVm(vm) => {
                (vec![vm.vmid], Effect::RemovesVm(vm.vmid))
            }
            ProxmoxStep::UpdateHaRule(HaRule { name, .. })
            | ProxmoxStep::ReplaceHaRule(HaRule { name, .. })
            | ProxmoxStep::DeleteHaRule(name) => (vec![], Effect::ChangesHaRule(name)),
            ProxmoxStep::Unmark { vms, .. } => {
                (vms.iter().map(|(vm, _)| vm.vmid).collect(), Effect::Unmarks)
            }
        };
        Self {
            layer: Layer::Proxmox,
            vms,
            effect,
        }
    }

    fn on_marks(step: &'a MarkStep) -> Self {
        let (vms, effect) = match step {
            MarkStep::Edit { edit, .. } => (edited([&**edit]), Effect::Harmless),
            MarkStep::Record { edits, .. } => (edited(edits), Effect::Harmless),
            MarkStep::Forget { name, .. } => (vec![], Effect::Erases(NodeRef::Name(name))),
            MarkStep::Adopt { vms, .. } => (vec![], Effect::Adopts(vms)),
            MarkStep::UnmarkInKubernetes { .. } => (vec![], Effect::Unmarks),
        };
        Self {
            layer: if vms.is_empty() {
                Layer::Talos
            } else {
                Layer::Proxmox
            },
            vms,
            effect,
        }
    }

    fn on_node(step: &'a NodeStep) -> Self {
        let (vms, effect) = match step {
            NodeStep::FirstConfig { node, uuid, .. } => {
                (vec![], Effect::GivesFirstConfig { node: *node, uuid })
            }
            NodeStep::Reconfigure {
                record, node, pull, ..
            } => {
                let upgrades = pull.as_ref().map(|pull| pull.component);
                (
                    edited(record.as_deref()),
                    Effect::Reconfigures {
                        node: *node,
                        upgrades,
                    },
                )
            }
            NodeStep::Claim { edit, node, .. } => (
                edited([&**edit]),
                Effect::Claims {
                    node: *node,
                    for_removal: edit.claim_target() == REMOVAL_TARGET,
                },
            ),
            NodeStep::Restart {
                edit,
                preconditions,
                ..
            }
            | NodeStep::ShutDown {
                edit,
                preconditions,
                ..
            } => (edited([&**edit]), Effect::Restarts(preconditions.node)),
            NodeStep::PullInstaller { node, .. } => (vec![], Effect::PullsImage(*node)),
            NodeStep::RetryJoin { node, .. } => (vec![], Effect::RetriesJoin(*node)),
            NodeStep::Reset { node, .. } => (vec![], Effect::Erases(NodeRef::Address(*node))),
        };
        Self {
            layer: Layer::Talos,
            vms,
            effect,
        }
    }

    fn on_etcd(step: &'a EtcdStep) -> Option<Self> {
        let (vms, effect) = match step {
            EtcdStep::Snapshot { .. } => return None,
            EtcdStep::Bootstrap { edit, recover, .. } => {
                (edited([&**edit]), Effect::Bootstraps { recovers: *recover })
            }
            EtcdStep::Defragment(preconditions) => {
                (vec![], Effect::Defragments(preconditions.node))
            }
            EtcdStep::DisarmAlarm { .. } => (vec![], Effect::Harmless),
            EtcdStep::LeaveEtcd(preconditions) => (vec![], Effect::LeavesEtcd(preconditions.node)),
            EtcdStep::RemoveEtcdMember { id, .. } => (vec![], Effect::RemovesEtcdMember(*id)),
        };
        Some(Self {
            layer: Layer::Talos,
            vms,
            effect,
        })
    }

    fn on_kubernetes(step: &'a KubernetesStep) -> Self {
        let effect = match step {
            KubernetesStep::Cordon { node, .. } => {
                Effect::Drains(NodeRef::KubeNode(&node.name), &[])
            }
            KubernetesStep::Evict { pods, .. } => match pods.first() {
                Some(pod) => Effect::Drains(NodeRef::HostOf(pod), pods),
                None => Effect::Harmless,
            },
            KubernetesStep::Uncordon { node, .. } => Effect::Uncordons(&node.name),
            KubernetesStep::DeleteNode(node) => Effect::DeletesKubeNode(&node.name),
            KubernetesStep::LabelNode(node, _) => Effect::LabelsKubeNode(&node.name),
            KubernetesStep::ApplyManifests { objects, .. } => Effect::AppliesManifests(objects),
            KubernetesStep::PruneManifests { keys, .. } => Effect::PrunesManifests(keys),
            KubernetesStep::UnlistManifests { .. } | KubernetesStep::Untaint { .. } => {
                Effect::Harmless
            }
        };
        Self {
            layer: Layer::Talos,
            vms: Vec::new(),
            effect,
        }
    }

    /// The node that it acts on, which must be this cluster's.
    pub fn node_ref(&self) -> Option<NodeRef<'a>> {
        match self.effect {
            Effect::GivesFirstConfig { node, .. }
            | Effect::Reconfigures { node, .. }
            | Effect::Claims { node, .. }
            | Effect::Restarts(node)
            | Effect::RetriesJoin(node)
            | Effect::PullsImage(node)
            | Effect::Defragments(node)
            | Effect::LeavesEtcd(node) => Some(NodeRef::Address(node)),
            Effect::LabelsKubeNode(name) => Some(NodeRef::KubeNode(name)),
            Effect::Drains(target, _) | Effect::Erases(target) => Some(target),
            Effect::Harmless
            | Effect::UnlocksSdn
            | Effect::AppliesSdn(_)
            | Effect::CreatesVm(_)
            | Effect::StartsVm
            | Effect::SetsHaState(..)
            | Effect::Migrates(..)
            | Effect::MovesDisk(..)
            | Effect::RemovesTemplate(..)
            | Effect::DeletesSeed(_)
            | Effect::PowerCyclesPlainVm
            | Effect::RemovesVm(_)
            | Effect::ChangesHaRule(_)
            | Effect::Adopts(_)
            | Effect::Unmarks
            | Effect::Uncordons(_)
            | Effect::Bootstraps { .. }
            | Effect::RemovesEtcdMember(_)
            | Effect::DeletesKubeNode(_)
            | Effect::AppliesManifests(_)
            | Effect::PrunesManifests(_)
            | Effect::ChangesComponent(_) => None,
        }
    }
}

fn edited<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Vec<VmId> {
    edits
        .into_iter()
        .filter_map(|edit| Some(edit.vm()?.vmid))
        .collect()
}
