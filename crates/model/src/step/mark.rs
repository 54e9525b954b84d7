//! Steps that write marks, wherever those are kept.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::{AnyMark, HaComments, LiveVm, Mark, NodeAt, Notes, Pull, Settings, Step, VmAt, family};

#[derive(Debug, Clone)]
pub enum MarkStep {
    /// Also writes a VM's settings.
    Edit {
        edit: Box<Edit>,
        purpose: &'static str,
    },
    /// Writes marks on several VMs, in order.
    Record {
        edits: Vec<Edit>,
        purpose: &'static str,
        /// What each of these nodes must have pulled before anything is written.
        pulls: Vec<(Ipv4Addr, Vec<Pull>)>,
        snapshot_from: Option<Ipv4Addr>,
    },
    /// Drops both copies of bare metal's mark, and with it the Node.
    Forget { name: String, node: Option<NodeAt> },
    /// The VMs go last, so that a cluster is still to be adopted for as long as anything lacks its
    /// mark.
    Adopt {
        snapshot_from: Ipv4Addr,
        entries: HaComments,
        metal: Vec<Edit>,
        vms: Vec<(VmAt, Notes)>,
    },
    /// Drops the marks that Kubernetes and the journal hold: those of components, and of bare metal
    /// with its Node's name.
    UnmarkInKubernetes {
        server: Ipv4Addr,
        components: Vec<String>,
        metal: Vec<(String, Option<String>)>,
    },
}

/// Where a mark is kept.
#[derive(Debug, Clone)]
pub enum MarkLocation {
    Vm(VmAt),
    /// The journal and, once it has registered, the Node.
    Metal(Option<NodeAt>),
    /// Only the mark's config rollout is written, for a VM that kedge may not write to.
    Journal,
}

/// One write to a VM's config, or to bare metal's mark.
#[derive(Debug, Clone)]
pub struct Edit {
    pub location: MarkLocation,
    pub mark: Option<AnyMark>,
    pub set: Settings,
    /// Keys whose pending values are dropped.
    pub revert: Vec<String>,
    pub delete: Vec<String>,
    /// It is uploaded first.
    pub seed: Option<Arc<crate::Seed>>,
}

impl Edit {
    pub fn of(location: MarkLocation, mark: Option<AnyMark>) -> Self {
        Self {
            location,
            mark,
            set: Settings::new(),
            revert: Vec::new(),
            delete: Vec::new(),
            seed: None,
        }
    }

    pub fn mark(vm: &LiveVm, mark: impl Into<AnyMark>) -> Self {
        Self::of(MarkLocation::Vm(vm.into()), Some(mark.into()))
    }

    /// The edit that writes another mark once this one is made.
    pub fn then(&self, mark: Mark) -> Self {
        let location = match &self.location {
            MarkLocation::Vm(vm) => MarkLocation::Vm(VmAt {
                notes: vm.notes.with_mark(&self.mark),
                ..vm.clone()
            }),
            other => other.clone(),
        };
        Self::of(
            location,
            Some(
                Mark {
                    serial: mark.next_serial(),
                    ..mark
                }
                .into(),
            ),
        )
    }

    pub fn vm(&self) -> Option<&VmAt> {
        match &self.location {
            MarkLocation::Vm(vm) => Some(vm),
            MarkLocation::Metal(_) | MarkLocation::Journal => None,
        }
    }

    pub fn changes_a_nic(&self) -> bool {
        let mut keys = self.set.keys().chain(&self.delete);
        keys.any(|key| family(key) == "net")
    }

    /// Empty unless it writes a claim.
    pub fn claim_target(&self) -> &str {
        match &self.mark {
            Some(AnyMark::Node(mark)) => mark.claim.as_ref().map_or("", |claim| &claim.target),
            _ => "",
        }
    }

    pub fn step(self, purpose: &'static str) -> Step {
        MarkStep::Edit {
            edit: Box::new(self),
            purpose,
        }
        .into()
    }
}

impl fmt::Display for MarkStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Edit { purpose, .. } | Self::Record { purpose, .. } => write!(f, "{purpose}"),
            Self::Forget { .. } => write!(f, "delete the Node object and the mark"),
            Self::Adopt { .. } => write!(f, "snapshot etcd and write the marks"),
            Self::UnmarkInKubernetes { .. } => write!(f, "take the marks out of Kubernetes"),
        }
    }
}
