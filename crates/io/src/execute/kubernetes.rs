//! Cordons, evictions and bootstrap manifests.

use std::net::Ipv4Addr;

use futures::future::try_join_all;
use kedge_model::{
    CordonAnnotation, KubernetesStep, NodeAt, Pod, PodOwner, StepError, StepErrorKind,
};

use super::{OnCluster, StepResult};
use crate::clients::kubernetes::Eviction;

impl OnCluster<'_> {
    pub(super) async fn run_on_kubernetes(&self, step: &KubernetesStep) -> StepResult {
        let kubernetes = &self.clients.kubernetes;
        match step {
            KubernetesStep::Cordon {
                node:
                    NodeAt {
                        server,
                        name,
                        resource_version,
                    },
                annotation,
                to_taint,
            } => {
                let server = kubernetes.at(*server);
                // The taint only spares pods a second move, so no drain waits for one that fails.
                let _ = server.set_soft_taints(to_taint, true).await;
                let pods = server.pods_on(name).await?.into_iter();
                let annotation = CordonAnnotation {
                    pods: pods
                        .filter(|pod| pod.ignores_cordon && pod.owner == PodOwner::Controller)
                        .map(|pod| pod.uid)
                        .collect(),
                    ..annotation.clone()
                };
                Ok(server
                    .set_cordon(name, resource_version, Some(&annotation), true)
                    .await?)
            }
            KubernetesStep::Uncordon {
                node:
                    NodeAt {
                        server,
                        name,
                        resource_version,
                    },
                keep_cordon,
            } => Ok(kubernetes
                .at(*server)
                .set_cordon(name, resource_version, None, *keep_cordon)
                .await?),
            KubernetesStep::Untaint { server, nodes } => {
                Ok(kubernetes.at(*server).set_soft_taints(nodes, false).await?)
            }
            KubernetesStep::Evict { server, pods } => self.evict(*server, pods).await,
            KubernetesStep::DeleteNode(node) => {
                Ok(kubernetes.at(node.server).delete_node(&node.name).await?)
            }
            KubernetesStep::LabelNode(node, topology) => Ok(kubernetes
                .at(node.server)
                .label_node(&node.name, topology)
                .await?),
            KubernetesStep::ApplyManifests {
                server,
                objects,
                has_inventory,
            } => Ok(kubernetes
                .at(*server)
                .apply_manifests(objects, *has_inventory)
                .await?),
            KubernetesStep::UnlistManifests { server, keys } => {
                Ok(kubernetes.at(*server).unlist_manifests(keys).await?)
            }
            KubernetesStep::PruneManifests { server, keys } => {
                Ok(kubernetes.at(*server).prune_manifests(keys).await?)
            }
        }
    }

    async fn evict(&self, server: Ipv4Addr, pods: &[Pod]) -> StepResult {
        let server = self.clients.kubernetes.at(server);
        let evictions = try_join_all(pods.iter().map(|pod| server.evict(pod))).await?;
        for (pod, eviction) in pods.iter().zip(evictions) {
            if let Eviction::Refused(why) = eviction {
                let reason = format!(
                    "pod {}/{} cannot be evicted: {why}",
                    pod.namespace, pod.name
                );
                return Err(StepError {
                    kind: StepErrorKind::Budget,
                    reason,
                });
            }
        }
        Ok(())
    }
}
