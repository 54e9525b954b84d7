//! As much of Kubernetes as a rollout needs.

use std::net::Ipv4Addr;

use crate::clients::kubernetes::{self, CheckResult, Error};
use kedge_base::problem::Problem;
use kedge_machineconfig::compatibility;
use kedge_model::{Cluster, KubernetesState, Seen};

pub async fn read(
    client: &kubernetes::KubernetesClient,
    servers: &[Ipv4Addr],
    cluster: &Cluster,
) -> Seen<KubernetesState> {
    let mut seen = Seen::Unknown(Problem::new("no control plane has a healthy etcd member"));
    for server in servers {
        seen = read_from(client, *server, cluster).await.into();
        if seen.known().is_some() {
            break;
        }
    }
    seen
}

async fn read_from(
    client: &kubernetes::KubernetesClient,
    address: Ipv4Addr,
    cluster: &Cluster,
) -> Result<KubernetesState, Error> {
    let server = client.at(address);
    let (mut nodes, static_pods, marks) =
        futures::try_join!(server.nodes(), server.static_pods(), server.marks())?;
    for node in nodes
        .iter_mut()
        .filter(|node| node.cordon_annotation.is_some())
    {
        node.pods = Some(server.pods_on(&node.name).await?);
        node.volumes = server.volumes_on(&node.name).await?;
    }
    let mut failing_checks = Vec::new();
    let mut empty_checks = Vec::new();
    for (position, check) in cluster.policy.checks.iter().enumerate() {
        match server.run_check(check).await {
            CheckResult::Passes => {}
            CheckResult::MatchesNothing => empty_checks.push(position),
            CheckResult::Fails(reason) => failing_checks.push((position, reason)),
        }
    }
    let wanted = cluster.kubernetes.minor();
    let mut removed_apis_in_use = Vec::new();
    if nodes
        .iter()
        .filter_map(|node| node.kubelet.as_ref())
        .any(|version| version.minor() < wanted)
    {
        for api in compatibility::removed_apis(wanted) {
            if server.has_objects_of(api).await? {
                removed_apis_in_use.push(*api);
            }
        }
    }
    Ok(KubernetesState {
        server: address,
        nodes,
        static_pods,
        failing_checks,
        empty_checks,
        removed_apis_in_use,
        marks,
    })
}
