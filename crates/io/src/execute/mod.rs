//! Does one step that the guard has permitted: rechecks its precondition, then acts. It chooses
//! nothing.

mod component;
mod etcd;
mod handover;
mod images;
mod kubernetes;
mod marks;
mod moves;
mod node;
mod proxmox;
mod sdn;
mod seeds;
mod snapshots;
mod step_error;

use kedge_guard::Permit;
use kedge_model::{Cluster, MarkStep, ProxmoxSpec, Step, StepError};
use kedge_sys::clock::Clock;
use step_error::{misplanned, retry};

use crate::clients::proxmox::ProxmoxClient;
use crate::clients::{ClusterClients, Connector};
use crate::journal::Journal;
use crate::snapshots::{Recovery, SnapshotFolder};

type StepResult = Result<(), StepError>;

/// What a step can write to.
pub enum Executor<'a> {
    /// For what a Proxmox's clusters share.
    Shared(OnProxmox<'a>),
    Cluster(OnCluster<'a>),
}

/// Writes to Proxmox alone, which needs no cluster in Git.
pub struct OnProxmox<'a> {
    pub client: &'a ProxmoxClient,
    pub settings: &'a ProxmoxSpec,
    pub connector: &'a dyn Connector,
    pub journal: &'a (dyn Journal + 'static),
}

pub struct OnCluster<'a> {
    /// None for a cluster of bare metal alone.
    pub proxmox: Option<OnProxmox<'a>>,
    pub journal: &'a (dyn Journal + 'static),
    pub cluster: &'a Cluster,
    pub clients: &'a ClusterClients,
    pub connector: &'a dyn Connector,
    pub snapshots: &'a SnapshotFolder,
    /// What a person chose to restore from.
    pub recovery: Option<&'a Recovery>,
    pub clock: Clock,
}

impl Executor<'_> {
    /// The only way to a write: the clients' methods that write are private to this crate.
    pub async fn run(&self, permit: &Permit) -> StepResult {
        match (permit.step(), self) {
            (Step::Proxmox(step), _) => self.proxmox()?.run(step).await,
            // A plain VM belongs to no cluster.
            (Step::Mark(MarkStep::Edit { edit, .. }), Self::Shared(proxmox)) => {
                proxmox.edit(edit).await
            }
            (Step::Mark(step), _) => self.cluster()?.run_on_marks(step).await,
            (Step::Node(step), _) => self.cluster()?.run_on_node(step).await,
            (Step::Etcd(step), _) => self.cluster()?.run_on_etcd(step).await,
            (Step::Kubernetes(step), _) => self.cluster()?.run_on_kubernetes(step).await,
            (Step::Component(step), _) => self.cluster()?.run_on_component(step).await,
        }
    }

    fn proxmox(&self) -> Result<&OnProxmox<'_>, StepError> {
        match self {
            Self::Shared(proxmox) => Ok(proxmox),
            Self::Cluster(cluster) => cluster.proxmox(),
        }
    }

    fn cluster(&self) -> Result<&OnCluster<'_>, StepError> {
        match self {
            Self::Shared(_) => Err(misplanned("cluster")),
            Self::Cluster(cluster) => Ok(cluster),
        }
    }
}

impl OnCluster<'_> {
    fn proxmox(&self) -> Result<&OnProxmox<'_>, StepError> {
        self.proxmox.as_ref().ok_or_else(|| misplanned("Proxmox"))
    }
}
