//! What writing and deleting objects would cost: the data that goes with them, and whose they are.

use std::collections::BTreeSet;

use kube::api::{GetParams, ListParams};
use serde_json::Value;

use super::OWN_PREFIX;
use crate::clients::kubernetes::objects::{items, text};
use crate::clients::kubernetes::{Error, Server, unless_gone};
use kedge_model::{Effects, Manifest, ObjectId, ReleaseName};

const CLAIM: &str = "PersistentVolumeClaim";
/// Owners can form a cycle.
const MOST_OWNERS: usize = 16;

/// A live object.
pub struct Found {
    id: ObjectId,
    body: Value,
}

/// Collects the effects of one step.
pub struct Survey<'a> {
    server: &'a Server,
    pub release: ReleaseName<'a>,
    deleted: Vec<Found>,
    effects: Effects,
}

impl Server {
    pub async fn effects_of_apply(&self, name: ReleaseName<'_>, manifests: &[Manifest]) -> Result<Effects, Error> {
        let mut survey = Survey::new(self, name);
        for manifest in manifests {
            if let Some(live) = survey.find(&manifest.id).await? {
                survey.write(&live, manifest, &Value::Null).await?;
            }
        }
        survey.finish().await
    }

    pub async fn effects_of_delete(&self, name: ReleaseName<'_>, objects: &[ObjectId]) -> Result<Effects, Error> {
        let mut survey = Survey::new(self, name);
        for id in objects {
            if let Some(live) = survey.find(id).await? {
                survey.delete(live).await?;
            }
        }
        survey.finish().await
    }
}

impl Found {
    pub fn is_namespaced(&self) -> bool {
        !self.id.namespace.is_empty()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.body["metadata"]["annotations"][key].as_str()
    }

    pub fn release(&self) -> Option<ReleaseName<'_>> {
        let name = self.annotation("meta.helm.sh/release-name")?;
        Some(ReleaseName { name, namespace: self.annotation("meta.helm.sh/release-namespace")? })
    }

    /// The ordinal of a claim that this StatefulSet made.
    fn ordinal_of(&self, claim: &Found) -> Option<u64> {
        let prefix = |template: &Value| format!("{}-{}-", text(&template["metadata"]["name"]), self.id.name);
        let mut templates = items(&self.body["spec"]["volumeClaimTemplates"]);
        templates.find_map(|template| claim.id.name.strip_prefix(&prefix(template))?.parse().ok())
    }
}

impl<'a> Survey<'a> {
    pub fn new(server: &'a Server, release: ReleaseName<'a>) -> Self {
        Self { server, release, deleted: Vec::new(), effects: Effects::default() }
    }

    pub async fn find(&self, id: &ObjectId) -> Result<Option<Found>, Error> {
        let Some((home, is_namespaced)) = self.server.home(id).await? else { return Ok(None) };
        let request = match &*id.kind {
            "StatefulSet" | "PersistentVolume" | CLAIM => home.get(&id.name, &GetParams::default())?,
            _ => home.get_metadata(&id.name, &GetParams::default())?,
        };
        let namespace = if is_namespaced { id.namespace.clone() } else { String::new() };
        let body = unless_gone(self.server.send(request).await)?;
        Ok(body.map(|body| Found { id: ObjectId { namespace, ..id.clone() }, body }))
    }

    /// Notes that the step changes this object, which is someone else's.
    pub fn take(&mut self, live: &Found) {
        self.effects.foreign.insert(live.id.clone());
    }

    /// `earlier` is what helm last applied, if it did.
    pub async fn write(&mut self, live: &Found, wanted: &Manifest, earlier: &Value) -> Result<(), Error> {
        self.check_release(live).await?;
        let spec = &live.body["spec"];
        let new = &wanted.body["spec"];
        if is_stateful_set(&live.id) {
            let policy = |spec: &Value| spec["persistentVolumeClaimRetentionPolicy"]["whenScaled"].clone();
            let when_scaled = if policy(new).is_null() { policy(spec) } else { policy(new) };
            let deletes_claims = when_scaled == "Delete";
            let was_set = !earlier["spec"]["replicas"].is_null() || sets_replicas(&live.body);
            let default_replicas = if was_set { None } else { spec["replicas"].as_u64() };
            let replicas = new["replicas"].as_u64().or(default_replicas);
            let now = ordinals(spec, spec["replicas"].as_u64());
            let then = ordinals(new, replicas);
            if deletes_claims && (now.start < then.start || now.end > then.end) {
                for claim in self.claims(&live.id.namespace).await? {
                    if live.ordinal_of(&claim).is_some_and(|it| now.contains(&it) && !then.contains(&it)) {
                        self.lose(&claim).await?;
                    }
                }
            }
        }
        // A volume that has lost its claim is there only because of its policy.
        let is_released = live.id.kind == "PersistentVolume" && live.body["status"]["phase"] == "Released";
        if is_released && new["persistentVolumeReclaimPolicy"] == "Delete" {
            self.lose(live).await?;
        }
        Ok(())
    }

    pub async fn delete(&mut self, live: Found) -> Result<(), Error> {
        self.check_release(&live).await?;
        if live.id.holds_data() {
            self.lose(&live).await?;
        }
        self.deleted.push(live);
        Ok(())
    }

    /// Adds the claims that Kubernetes deletes along with the objects.
    pub async fn finish(mut self) -> Result<Effects, Error> {
        let mut namespaces = BTreeSet::new();
        for deleted in &self.deleted {
            let namespace = if deleted.id.is_namespace() {
                &deleted.id.name
            } else if deleted.is_namespaced() {
                &deleted.id.namespace
            } else {
                self.release.namespace
            };
            namespaces.insert(namespace.to_owned());
        }
        for namespace in namespaces {
            for claim in self.claims(&namespace).await? {
                if self.deleted.iter().any(|found| takes_along(found, &claim)) || self.loses_owner(&claim).await? {
                    self.lose(&claim).await?;
                }
            }
        }
        Ok(self.effects)
    }

    /// An annotation outlives its release, so the release is looked for too.
    async fn check_release(&mut self, live: &Found) -> Result<(), Error> {
        if let Some(other) = live.release().filter(|release| *release != self.release)
            && self.server.revisions(other.namespace, other.name).await?.pop().is_some_and(|it| it.is_installed())
        {
            self.take(live);
        }
        Ok(())
    }

    async fn lose(&mut self, live: &Found) -> Result<(), Error> {
        if live.body["metadata"]["deletionTimestamp"].is_string() {
            return Ok(());
        }
        self.effects.lost.insert(live.id.clone());
        if let Some(name) = live.body["spec"]["volumeName"].as_str().filter(|name| !name.is_empty())
            && let Some(volume) = self.find(&core("PersistentVolume", "", name)).await?
            && volume.body["spec"]["persistentVolumeReclaimPolicy"] != "Retain"
        {
            self.effects.lost.insert(volume.id);
        }
        Ok(())
    }

    async fn claims(&self, namespace: &str) -> Result<Vec<Found>, Error> {
        let home = self.server.collection("v1", CLAIM).await?.request(Some(namespace));
        let found = |body: Value| Found { id: core(CLAIM, namespace, &text(&body["metadata"]["name"])), body };
        Ok(self.server.list(home, ListParams::default()).await?.into_iter().map(found).collect())
    }

    /// Whether the garbage collector would get to a claim, as from an operator's object through its StatefulSet.
    async fn loses_owner(&self, claim: &Found) -> Result<bool, Error> {
        let mut owners: Vec<_> = items(&claim.body["metadata"]["ownerReferences"]).cloned().collect();
        for _ in 0..MOST_OWNERS {
            let Some(owner) = owners.pop() else { return Ok(false) };
            let [api_version, kind, name] = ["apiVersion", "kind", "name"].map(|key| text(&owner[key]));
            let id = ObjectId { api_version, kind, name, namespace: claim.id.namespace.clone() };
            if self.deleted.iter().any(|found| found.id.is(&id, found.is_namespaced())) {
                return Ok(true);
            }
            // A pod's own claim is ephemeral: any restart deletes it.
            if id.kind != "Pod"
                && let Some(live) = self.find(&id).await?
            {
                owners.extend(items(&live.body["metadata"]["ownerReferences"]).cloned());
            }
        }
        Ok(true)
    }
}

fn takes_along(deleted: &Found, claim: &Found) -> bool {
    if deleted.id.is_namespace() {
        return deleted.id.name == claim.id.namespace;
    }
    is_stateful_set(&deleted.id)
        && deleted.id.namespace == claim.id.namespace
        && deleted.body["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
        && deleted.ordinal_of(claim).is_some()
}

fn is_stateful_set(id: &ObjectId) -> bool {
    id.is_workload() && id.kind == "StatefulSet"
}

fn ordinals(spec: &Value, replicas: Option<u64>) -> std::ops::Range<u64> {
    let start = spec["ordinals"]["start"].as_u64().unwrap_or(0);
    start..start.saturating_add(replicas.unwrap_or(1))
}

/// Whether kedge has set the replicas, so that an apply without them goes back to one.
fn sets_replicas(object: &Value) -> bool {
    items(&object["metadata"]["managedFields"]).any(|entry| {
        text(&entry["manager"]).starts_with(OWN_PREFIX) && entry["fieldsV1"]["f:spec"]["f:replicas"].is_object()
    })
}

fn core(kind: &str, namespace: &str, name: &str) -> ObjectId {
    ObjectId { api_version: "v1".into(), kind: kind.into(), namespace: namespace.into(), name: name.into() }
}
