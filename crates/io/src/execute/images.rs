//! Having nodes pull Kubernetes's images before a config names them.

use std::net::Ipv4Addr;

use futures::{StreamExt, TryStreamExt};
use kedge_machineconfig::KubeComponent;
use kedge_model::{Pull, StepError};

use super::{OnCluster, StepResult};

/// Few enough for a registry's rate limit, and for the site's uplink.
const NODES_AT_ONCE: usize = 8;

impl OnCluster<'_> {
    pub(super) async fn pull_all(&self, pulls: &[(Ipv4Addr, Vec<Pull>)]) -> StepResult {
        let mut nodes = Vec::new();
        for (address, pulls) in pulls {
            nodes.push(async move {
                for pull in pulls {
                    self.pull(*address, pull).await?;
                }
                Ok(())
            });
        }
        futures::stream::iter(nodes)
            .buffered(NODES_AT_ONCE)
            .try_collect()
            .await
    }

    pub(super) async fn pull(&self, address: Ipv4Addr, pull: &Pull) -> StepResult {
        let Pull {
            component,
            version,
            reference,
        } = pull;
        let node = self.clients.talos.node(address);
        let pulled = node
            .pull(reference, *component == KubeComponent::Kubelet)
            .await;
        pulled.map_err(|error| {
            let StepError { kind, reason } = error.into();
            let reason = format!("{address} cannot pull {component} {version}: {reason}");
            StepError { kind, reason }
        })
    }
}
