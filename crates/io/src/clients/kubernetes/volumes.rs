//! The volumes that are attached to nodes.

use k8s_openapi::api::core::v1 as core;
use kube::api::{GetParams, ListParams};
use kube::core::Request;

use super::objects::text;
use super::{Error, Server, ignore_not_found};
use kedge_model::AttachedVolume;

impl Server {
    /// An attachment goes only once its driver has detached the volume.
    pub async fn volumes_on(&self, node: &str) -> Result<Vec<AttachedVolume>, Error> {
        let request = Request::new("/apis/storage.k8s.io/v1/volumeattachments");
        let mut volumes = Vec::new();
        for attachment in self.list(request, ListParams::default()).await? {
            let spec = &attachment["spec"];
            let name = spec["source"]["persistentVolumeName"].as_str();
            let Some(name) = name.filter(|_| spec["nodeName"] == node) else {
                continue;
            };
            let request =
                Request::new("/api/v1/persistentvolumes").get(name, &GetParams::default())?;
            let volume = ignore_not_found(self.send(request).await)?.unwrap_or_default();
            let claim = &volume["spec"]["claimRef"];
            volumes.push(AttachedVolume {
                name: name.to_owned(),
                claim: claim["name"]
                    .as_str()
                    .map(|name| format!("{}/{name}", text(&claim["namespace"]))),
            });
        }
        Ok(volumes)
    }
}

/// As `namespace/name`. Kubernetes names the claim of an ephemeral volume after its pod.
pub(super) fn claims_of(pod: &core::Pod) -> Vec<String> {
    let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    let claim = |volume: &core::Volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(claim), _) => Some(format!("{namespace}/{}", claim.claim_name)),
        (None, Some(_)) => Some(format!("{namespace}/{name}-{}", volume.name)),
        (None, None) => None,
    };
    let volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(claim).collect()
}
