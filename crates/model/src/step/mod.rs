//! One short piece of work, with everything that was decided about it. Executing it chooses
//! nothing.

mod etcd;
mod kubernetes;
mod mark;
mod node;
mod proxmox;

use std::fmt;

pub use etcd::EtcdStep;
pub use kubernetes::{KubernetesStep, NodeAt, SOFT_TAINT};
pub use mark::{Edit, MarkLocation, MarkStep};
pub use node::{Installer, NodeStep, Preconditions, Pull};
pub use proxmox::{HaComments, Migration, NewVm, ProxmoxStep, SdnUpdate, VmAt};

use crate::ComponentStep;

/// One variant for each executor.
#[derive(Debug, Clone)]
pub enum Step {
    Proxmox(ProxmoxStep),
    Mark(MarkStep),
    Node(NodeStep),
    Etcd(EtcdStep),
    Kubernetes(KubernetesStep),
    Component(Box<ComponentStep>),
}

impl Step {
    /// Whether it writes to Proxmox, if only a mark.
    pub fn writes_proxmox(&self) -> bool {
        match self {
            Self::Proxmox(_) | Self::Mark(MarkStep::Adopt { .. }) => true,
            Self::Mark(MarkStep::Record { edits, .. }) => {
                edits.iter().any(|edit| edit.vm().is_some())
            }
            Self::Mark(MarkStep::Edit { edit, .. })
            | Self::Node(
                NodeStep::Claim { edit, .. }
                | NodeStep::Restart { edit, .. }
                | NodeStep::ShutDown { edit, .. },
            )
            | Self::Etcd(EtcdStep::Bootstrap { edit, .. }) => edit.vm().is_some(),
            Self::Node(NodeStep::Reconfigure { record, .. }) => {
                record.as_ref().is_some_and(|edit| edit.vm().is_some())
            }
            Self::Mark(MarkStep::Forget { .. } | MarkStep::UnmarkInKubernetes { .. })
            | Self::Node(
                NodeStep::FirstConfig { .. }
                | NodeStep::PullInstaller { .. }
                | NodeStep::RetryJoin { .. }
                | NodeStep::Reset { .. },
            )
            | Self::Etcd(
                EtcdStep::Snapshot { .. }
                | EtcdStep::LeaveEtcd(_)
                | EtcdStep::Defragment(_)
                | EtcdStep::DisarmAlarm { .. }
                | EtcdStep::RemoveEtcdMember { .. },
            )
            | Self::Kubernetes(_)
            | Self::Component(_) => false,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxmox(step) => step.fmt(f),
            Self::Mark(step) => step.fmt(f),
            Self::Node(step) => step.fmt(f),
            Self::Etcd(step) => step.fmt(f),
            Self::Kubernetes(step) => step.fmt(f),
            Self::Component(step) => step.action.fmt(f),
        }
    }
}

impl From<ProxmoxStep> for Step {
    fn from(step: ProxmoxStep) -> Self {
        Self::Proxmox(step)
    }
}

impl From<MarkStep> for Step {
    fn from(step: MarkStep) -> Self {
        Self::Mark(step)
    }
}

impl From<NodeStep> for Step {
    fn from(step: NodeStep) -> Self {
        Self::Node(step)
    }
}

impl From<EtcdStep> for Step {
    fn from(step: EtcdStep) -> Self {
        Self::Etcd(step)
    }
}

impl From<KubernetesStep> for Step {
    fn from(step: KubernetesStep) -> Self {
        Self::Kubernetes(step)
    }
}

impl From<ComponentStep> for Step {
    fn from(step: ComponentStep) -> Self {
        Self::Component(Box::new(step))
    }
}
