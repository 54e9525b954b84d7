//! How the cluster differs from the bootstrap manifests that its control planes render.

use kedge_model::Stage;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use chrono::TimeDelta;

use futures::StreamExt;

use crate::clients::ClusterClients;
use crate::clients::kubernetes::Listed;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_machineconfig::Feature;
use kedge_model::{
    Cluster, InventoryKey, Machine, MachineId, Manifests, Mark, Role, Seen, TalosState, digest,
};

/// The manifests follow from the configs, but for those that Talos downloads.
const BETWEEN_COMPARISONS: TimeDelta = TimeDelta::hours(1);
const OBJECTS_AT_ONCE: usize = 8;

/// The last comparison, so that an object that was equal is not compared on every pass.
pub struct Cache {
    /// A digest of the control planes' configs and versions.
    inputs: String,
    at: Time,
    manifests: Manifests,
    is_whole: bool,
}

/// The control planes that have joined, unless one of them is down or is being changed.
pub fn sources<'a>(
    marks: impl Iterator<Item = &'a Mark>,
    machines: &'a BTreeMap<MachineId, Machine>,
) -> Option<Vec<(Ipv4Addr, &'a TalosState)>> {
    let source = |mark: &Mark| match machines.get(&mark.machine_id())? {
        Machine::Configured(talos)
            if talos.stage == Stage::Running
                && mark.claim.is_none()
                && mark.unverified.is_none() =>
        {
            Some((mark.ip?, &**talos))
        }
        _ => None,
    };
    let sources: Vec<_> = marks
        .filter(|mark| mark.role == Role::ControlPlane && mark.joined)
        .map(source)
        .collect::<Option<_>>()?;
    (!sources.is_empty()).then_some(sources)
}

pub async fn read(
    clients: &ClusterClients,
    cluster: &Cluster,
    server: Ipv4Addr,
    sources: &[(Ipv4Addr, &TalosState)],
    cache: &mut Option<Cache>,
    now: Time,
) -> Seen<Manifests> {
    let inputs = digest(
        sources
            .iter()
            .map(|(_, talos)| format!("{} {}", talos.config.digest, talos.image.version)),
    );
    cache.take_if(|last| last.inputs != inputs || (now - last.at).abs() >= BETWEEN_COMPARISONS);
    let last = cache.as_ref();
    let is_settled = |last: &Cache| {
        last.is_whole
            && last.manifests.differences.is_empty()
            && last.manifests.taken_over.is_empty()
            && last
                .manifests
                .unrendered
                .iter()
                .all(InventoryKey::holds_data)
    };
    let at = last.map_or(now, |last| last.at);
    let known = last.map(|last| last.manifests.clone()).unwrap_or_default();
    if last.is_some_and(is_settled) {
        return Seen::Known(known);
    }
    match compare(clients, cluster, server, sources, known).await {
        Ok((manifests, is_whole)) => {
            *cache = Some(Cache {
                inputs,
                at,
                manifests: manifests.clone(),
                is_whole,
            });
            Seen::Known(manifests)
        }
        Err(problem) => {
            *cache = None;
            Seen::Unknown(problem)
        }
    }
}

/// Also tells whether every manifest has been rendered. If not, nothing counts as unrendered.
async fn compare(
    clients: &ClusterClients,
    cluster: &Cluster,
    server: Ipv4Addr,
    sources: &[(Ipv4Addr, &TalosState)],
    last: Manifests,
) -> Result<(Manifests, bool), Problem> {
    let server = clients.kubernetes.at(server);
    let mut objects = BTreeMap::new();
    let mut is_whole = true;
    for (address, _) in sources {
        let node = clients.talos.node(*address);
        is_whole &= node.has_all_manifests().await?;
        let bodies = node.manifests().await?;
        if bodies.is_empty() {
            return Err(Problem::new(format!(
                "{address} has not rendered its manifests"
            )));
        }
        for body in bodies {
            let object = server.bootstrap_object(body).await?;
            objects.entry(object.key.text()).or_insert(object);
        }
    }
    let keeps_inventory = sources
        .iter()
        .all(|(_, talos)| Feature::ManifestInventory.is_in(talos.image.version.minor()));
    let inventory = if keeps_inventory {
        server.inventory().await?
    } else {
        None
    };
    let mut manifests = Manifests {
        has_inventory: inventory.is_some(),
        ..Manifests::default()
    };
    let inventory = inventory.unwrap_or_default();
    let mut comparisons = Vec::new();
    for (key, object) in objects {
        let digest = cluster
            .bundle
            .salted_digest([object.body.to_string().as_str()]);
        let was_equal = last.digests.get(&key) == Some(&digest)
            && last.differences.iter().all(|(it, _)| it.key != object.key);
        if !was_equal {
            let (server, is_listed) = (&server, inventory.contains(&key));
            comparisons.push(async move {
                let difference = server.manifest_difference(&object, is_listed).await;
                difference.map(|found| found.map(|difference| (object, difference)))
            });
        }
        manifests.digests.insert(key, digest);
    }
    let mut comparisons = futures::stream::iter(comparisons).buffered(OBJECTS_AT_ONCE);
    while let Some(difference) = comparisons.next().await {
        manifests.differences.extend(difference?);
    }
    if !is_whole {
        return Ok((manifests, false));
    }
    let unrendered = inventory
        .iter()
        .filter(|key| !manifests.digests.contains_key(*key));
    for key in unrendered
        .filter_map(|key| InventoryKey::parse(key))
        .collect::<Vec<_>>()
    {
        match server.listed(&key).await? {
            Listed::FromManifest(_) => manifests.unrendered.push(key),
            Listed::TakenOver => manifests.taken_over.push(key),
            Listed::Neither => {}
        }
    }
    Ok((manifests, is_whole))
}
