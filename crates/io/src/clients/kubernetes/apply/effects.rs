//! What writing and deleting objects would cost: the data that goes with them, and whose they are.

use std::collections::BTreeSet;

use kube::api::{GetParams, ListParams};
use serde_json::Value;

use super::OWN_PREFIX;
use crate::clients::kubernetes::objects::{items, text};
use crate::clients::kubernetes::{Error, Server, ignore_not_found, ownership};
use kedge_model::{Effects, ManagedBy, Manifest, ObjectId, ReleaseName};

const CLAIM: &str = "PersistentVolumeClaim";
/// Owners can form a cycle.
const MOST_OWNERS: usize = 16;

/// A live object.
pub struct ExistingObject {
    id: ObjectId,
    body: Value,
}

/// Collects the effects of one step.
pub struct EffectsCollector<'a> {
    server: &'a Server,
    pub release: ReleaseName<'a>,
    deleted: Vec<ExistingObject>,
    effects: Effects,
}

impl Server {
    pub async fn effects_of_apply(
        &self,
        name: ReleaseName<'_>,
        manifests: &[Manifest],
    ) -> Result<Effects, Error> {
        let mut collector = EffectsCollector::new(self, name);
        for manifest in manifests {
            if let Some(live) = collector.find(&manifest.id).await? {
                collector.write(&live, manifest, &Value::Null).await?;
            }
        }
        collector.finish().await
    }

    pub async fn effects_of_delete(
        &self,
        name: ReleaseName<'_>,
        objects: &[ObjectId],
    ) -> Result<Effects, Error> {
        let mut collector = EffectsCollector::new(self, name);
        for id in objects {
            if let Some(live) = collector.find(id).await? {
                collector.delete(live).await?;
            }
        }
        collector.finish().await
    }
}

impl ExistingObject {
    pub fn is_namespaced(&self) -> bool {
        !self.id.namespace.is_empty()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.body["metadata"]["annotations"][key].as_str()
    }

    pub fn release(&self) -> Option<ReleaseName<'_>> {
        let name = self.annotation("meta.helm.sh/release-name")?;
        Some(ReleaseName {
            name,
            namespace: self.annotation("meta.helm.sh/release-namespace")?,
        })
    }

    pub fn was_taken_over(&self) -> bool {
        ownership::was_taken_over(&self.body)
    }

    /// Whether a release may have it unasked: it is the release's or its component's already, or is
    /// the bare namespace that kedge has made for it.
    pub fn is_free_for(&self, release: ReleaseName) -> bool {
        let managed_by = ownership::managed_by(&self.body);
        let is_own_namespace = self.id.is_namespace() && self.id.name == release.namespace;
        self.release() == Some(release)
            || managed_by.is_component(release.name)
            || (is_own_namespace && managed_by == ManagedBy::Unknown)
    }

    /// The ordinal of a claim that this StatefulSet made.
    fn ordinal_of(&self, claim: &ExistingObject) -> Option<u64> {
        let prefix =
            |template: &Value| format!("{}-{}-", text(&template["metadata"]["name"]), self.id.name);
        let mut templates = items(&self.body["spec"]["volumeClaimTemplates"]);
        templates.find_map(|template| claim.id.name.strip_prefix(&prefix(template))?.parse().ok())
    }
}

impl<'a> EffectsCollector<'a> {
    pub fn new(server: &'a Server, release: ReleaseName<'a>) -> Self {
        Self {
            server,
            release,
            deleted: Vec::new(),
            effects: Effects::default(),
        }
    }

    pub async fn find(&self, id: &ObjectId) -> Result<Option<ExistingObject>, Error> {
        let Some((api, is_namespaced)) = self.server.api_for(id).await? else {
            return Ok(None);
        };
        let request = match &*id.kind {
            "StatefulSet" | "PersistentVolume" | CLAIM => {
                api.get(&id.name, &GetParams::default())?
            }
            _ => api.get_metadata(&id.name, &GetParams::default())?,
        };
        let namespace = if is_namespaced {
            id.namespace.clone()
        } else {
            String::new()
        };
        let body = ignore_not_found(self.server.send(request).await)?;
        Ok(body.map(|body| ExistingObject {
            id: ObjectId {
                namespace,
                ..id.clone()
            },
            body,
        }))
    }

    /// Notes that the step changes this object, which is someone else's.
    pub fn note_foreign(&mut self, live: &ExistingObject) {
        self.effects.foreign.insert(live.id.clone());
    }

    /// `earlier` is what helm last applied, if it did.
    pub async fn write(
        &mut self,
        live: &ExistingObject,
        wanted: &Manifest,
        earlier: &Value,
    ) -> Result<(), Error> {
        self.check_release(live).await?;
        let spec = &live.body["spec"];
        let new = &wanted.body["spec"];
        if is_stateful_set(&live.id) {
            let policy =
                |spec: &Value| spec["persistentVolumeClaimRetentionPolicy"]["whenScaled"].clone();
            let when_scaled = if policy(new).is_null() {
                policy(spec)
            } else {
                policy(new)
            };
            let deletes_claims = when_scaled == "Delete";
            let was_set = !earlier["spec"]["replicas"].is_null() || sets_replicas(&live.body);
            let default_replicas = if was_set {
                None
            } else {
                spec["replicas"].as_u64()
            };
            let replicas = new["replicas"].as_u64().or(default_replicas);
            let now = ordinals(spec, spec["replicas"].as_u64());
            let then = ordinals(new, replicas);
            if deletes_claims && (now.start < then.start || now.end > then.end) {
                for claim in self.claims(&live.id.namespace).await? {
                    if live
                        .ordinal_of(&claim)
                        .is_some_and(|it| now.contains(&it) && !then.contains(&it))
                    {
                        self.note_lost(&claim).await?;
                    }
                }
            }
        }
        // A volume that has lost its claim is there only because of its policy.
        let is_released =
            live.id.kind == "PersistentVolume" && live.body["status"]["phase"] == "Released";
        if is_released && new["persistentVolumeReclaimPolicy"] == "Delete" {
            self.note_lost(live).await?;
        }
        Ok(())
    }

    pub(crate) async fn delete(&mut self, live: ExistingObject) -> Result<(), Error> {
        self.check_release(&live).await?;
        if live.id.holds_data() {
            self.note_lost(&live).await?;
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
                if self
                    .deleted
                    .iter()
                    .any(|object| cascades_to(object, &claim))
                    || self.loses_owner(&claim).await?
                {
                    self.note_lost(&claim).await?;
                }
            }
        }
        Ok(self.effects)
    }

    /// An annotation outlives its release, so the release is looked for too.
    async fn check_release(&mut self, live: &ExistingObject) -> Result<(), Error> {
        if let Some(other) = live.release().filter(|release| *release != self.release)
            && self
                .server
                .revisions(other.namespace, other.name)
                .await?
                .pop()
                .is_some_and(|it| it.is_installed())
        {
            self.note_foreign(live);
        }
        Ok(())
    }

    pub async fn note_lost(&mut self, live: &ExistingObject) -> Result<(), Error> {
        if live.body["metadata"]["deletionTimestamp"].is_string() {
            return Ok(());
        }
        self.effects.lost.insert(live.id.clone());
        if let Some(name) = live.body["spec"]["volumeName"]
            .as_str()
            .filter(|name| !name.is_empty())
            && let Some(volume) = self.find(&core("PersistentVolume", "", name)).await?
            && volume.body["spec"]["persistentVolumeReclaimPolicy"] != "Retain"
        {
            self.effects.lost.insert(volume.id);
        }
        Ok(())
    }

    async fn claims(&self, namespace: &str) -> Result<Vec<ExistingObject>, Error> {
        let api = self
            .server
            .collection("v1", CLAIM)
            .await?
            .request(Some(namespace));
        let object = |body: Value| ExistingObject {
            id: core(CLAIM, namespace, &text(&body["metadata"]["name"])),
            body,
        };
        Ok(self
            .server
            .list(api, ListParams::default())
            .await?
            .into_iter()
            .map(object)
            .collect())
    }

    /// Whether the garbage collector would get to a claim, as from an operator's object through its
    /// StatefulSet.
    async fn loses_owner(&self, claim: &ExistingObject) -> Result<bool, Error> {
        let mut owners: Vec<_> = items(&claim.body["metadata"]["ownerReferences"])
            .cloned()
            .collect();
        for _ in 0..MOST_OWNERS {
            let Some(owner) = owners.pop() else {
                return Ok(false);
            };
            let [api_version, kind, name] =
                ["apiVersion", "kind", "name"].map(|key| text(&owner[key]));
            let id = ObjectId {
                api_version,
                kind,
                name,
                namespace: claim.id.namespace.clone(),
            };
            if self
                .deleted
                .iter()
                .any(|object| object.id.is(&id, object.is_namespaced()))
            {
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

fn cascades_to(deleted: &ExistingObject, claim: &ExistingObject) -> bool {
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
        text(&entry["manager"]).starts_with(OWN_PREFIX)
            && entry["fieldsV1"]["f:spec"]["f:replicas"].is_object()
    })
}

fn core(kind: &str, namespace: &str, name: &str) -> ObjectId {
    ObjectId {
        api_version: "v1".into(),
        kind: kind.into(),
        namespace: namespace.into(),
        name: name.into(),
    }
}
