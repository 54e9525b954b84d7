//! The pods of the nodes that a plan would reboot or remove, so that it can name those without a
//! controller.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::Instant;

use super::NODES_AT_ONCE;
use crate::clients::kubernetes;
use kedge_model::{KubernetesState, Pod};

/// A node may wait days for its turn. Once it is cordoned, its pods are read on every pass.
const BETWEEN_READS: Duration = Duration::from_secs(300);

/// By the Node's name.
#[derive(Default)]
pub struct Cache(BTreeMap<String, (Instant, Vec<Pod>)>);

impl Cache {
    /// Gives each Node the pods that were read of it not long ago, unless it has fresher ones.
    pub fn fill(&mut self, kubernetes: &mut KubernetesState) {
        self.0.retain(|_, (read, _)| read.elapsed() < BETWEEN_READS);
        for node in &mut kubernetes.nodes {
            if node.pods.is_some() {
                self.0.remove(&node.name);
            } else {
                node.pods = self.0.get(&node.name).map(|(_, pods)| pods.clone());
            }
        }
    }

    /// Those that cannot be read stay unknown.
    pub async fn read(
        &mut self,
        client: &kubernetes::KubernetesClient,
        kubernetes: &mut KubernetesState,
        nodes: &BTreeSet<String>,
    ) {
        let server = &client.at(kubernetes.server);
        let reads: Vec<_> = nodes
            .iter()
            .map(|name| async move { (name, server.pods_on(name).await) })
            .collect();
        let mut reads = futures::stream::iter(reads).buffer_unordered(NODES_AT_ONCE);
        while let Some((name, pods)) = reads.next().await {
            if let Ok(pods) = pods {
                self.0.insert(name.clone(), (Instant::now(), pods));
            }
        }
        for node in kubernetes
            .nodes
            .iter_mut()
            .filter(|node| nodes.contains(&node.name))
        {
            node.pods = self.0.get(&node.name).map(|(_, pods)| pods.clone());
        }
    }
}
