//! Talos's bootstrap manifests: comparing their objects with the cluster, applying them, and their
//! inventory.

use std::collections::BTreeSet;
use std::sync::Arc;

use kube::api::{DeleteParams, GetParams, Patch, PatchParams};
use kube::core::Request;
use kube::error::DiscoveryError;
use serde_json::{Map, Value, json};

use super::objects::{Collection, items, text};
use super::{Error, Server, ignore_not_found, ownership};
use kedge_model::{BootstrapObject, InventoryKey, ManagedBy, ManifestDifference};

/// The names that Talos and talosctl use, so that either can carry on from kedge.
const MANAGER: &str = "talos";
pub(super) const INVENTORY: &str = "talos-bootstrap-manifests-inventory";
pub(super) const OWNER: &str = "config.k8s.io/owning-inventory";
/// Before 1.13, nodes and talosctl wrote under their own names.
pub(super) const OWN_MANAGERS: [&str; 3] = [MANAGER, "machined", "talosctl"];

/// What has become of an object that the inventory lists.
pub enum Listed {
    /// It is still Talos's, and is served here.
    FromManifest(Request),
    /// A component or a Helm release has taken it over.
    TakenOver,
    /// It is gone, or is another tool's.
    Neither,
}

fn config_maps() -> Request {
    Request::new("/api/v1/namespaces/kube-system/configmaps")
}

impl Server {
    /// None before Talos 1.13.
    pub async fn inventory(&self) -> Result<Option<BTreeSet<String>>, Error> {
        let map = ignore_not_found(
            self.send(config_maps().get(INVENTORY, &GetParams::default())?)
                .await,
        )?;
        Ok(map.map(|map| {
            map["data"]
                .as_object()
                .into_iter()
                .flat_map(Map::keys)
                .cloned()
                .collect()
        }))
    }

    async fn served(&self, api_version: &str, kind: &str) -> Result<Option<Collection>, Error> {
        match ignore_not_found(self.collection(api_version, kind).await) {
            Err(Error::Client(kube::Error::Discovery(DiscoveryError::MissingKind(_)))) => Ok(None),
            served => served,
        }
    }

    /// In the version that its group prefers.
    pub(super) async fn served_in_group(
        &self,
        group: &str,
        kind: &str,
    ) -> Result<Option<Collection>, Error> {
        if group.is_empty() {
            return self.served("v1", kind).await;
        }
        let groups = self.client.list_api_groups().await?.groups;
        let served = groups.into_iter().find(|served| served.name == group);
        match served.and_then(|served| served.preferred_version) {
            Some(version) => self.served(&version.group_version, kind).await,
            None => Ok(None),
        }
    }

    async fn collection_of(&self, body: &Value) -> Result<Option<Collection>, Error> {
        self.served(&text(&body["apiVersion"]), &text(&body["kind"]))
            .await
    }

    pub async fn bootstrap_object(&self, body: Value) -> Result<BootstrapObject, Error> {
        let own = body["metadata"]["namespace"].as_str();
        let namespace = match self.collection_of(&body).await? {
            Some(collection) if collection.namespaced => own.unwrap_or("default"),
            Some(_) => "",
            None => own.unwrap_or_default(),
        };
        let key = InventoryKey {
            namespace: namespace.to_owned(),
            name: text(&body["metadata"]["name"]),
            group: text(&body["apiVersion"])
                .split_once('/')
                .map(|(group, _)| group.to_owned())
                .unwrap_or_default(),
            kind: text(&body["kind"]),
        };
        Ok(BootstrapObject {
            key,
            body: Arc::new(body),
        })
    }

    /// What applying the object would do, by a dry run. `is_listed` says whether the inventory has
    /// it.
    pub async fn manifest_difference(
        &self,
        object: &BootstrapObject,
        is_listed: bool,
    ) -> Result<Option<ManifestDifference>, Error> {
        let Some(collection) = self.collection_of(&object.body).await? else {
            return Ok(Some(ManifestDifference::Unserved));
        };
        let api = collection.request(Some(&object.key.namespace));
        let name = &object.key.name;
        let live = ignore_not_found(self.send(api.get(name, &GetParams::default())?).await)?;
        if live.as_ref().is_some_and(ownership::was_taken_over) {
            return Ok(None);
        }
        let dry_run = PatchParams::apply(MANAGER).force().dry_run();
        // "Not found" means that its namespace is yet to be made.
        let applied = match ignore_not_found(
            self.send(api.patch(name, &dry_run, &Patch::Apply(&*object.body))?)
                .await,
        ) {
            Err(error) if error.is_refusal() => return Ok(Some(ManifestDifference::Refused)),
            applied => applied.map_err(|error| without_message(error, &object.key))?,
        };
        let (Some(live), Some(applied)) = (live, applied) else {
            return Ok(Some(if is_listed {
                ManifestDifference::Deleted
            } else {
                ManifestDifference::Missing
            }));
        };
        if comparable(&live) == comparable(&applied) {
            return Ok(None);
        }
        let other_manager = other_owner(&live).or_else(|| displaced_manager(&live, &applied));
        Ok(Some(other_manager.map_or(
            ManifestDifference::Changed,
            ManifestDifference::Contested,
        )))
    }

    pub(crate) async fn apply_manifests(
        &self,
        objects: &[BootstrapObject],
        has_inventory: bool,
    ) -> Result<(), Error> {
        let stages = [
            "CustomResourceDefinition",
            "Namespace",
            "ConfigMap",
            "Secret",
        ];
        let mut ordered: Vec<_> = objects.iter().collect();
        ordered.sort_by_key(|object| {
            stages
                .iter()
                .position(|kind| object.key.kind == *kind)
                .unwrap_or(stages.len())
        });
        for BootstrapObject { key, body } in ordered {
            let mut body = Value::clone(body);
            if has_inventory {
                json_patch::merge(
                    &mut body,
                    &json!({"metadata": {"annotations": {OWNER: INVENTORY}}}),
                );
                // First, since nothing would list an object that is already as its manifest has it.
                self.amend_inventory(key, json!("")).await?;
            }
            let api = self
                .collection(&text(&body["apiVersion"]), &key.kind)
                .await?
                .request(Some(&key.namespace));
            let request = api.patch(
                &key.name,
                &PatchParams::apply(MANAGER).force(),
                &Patch::Apply(&body),
            )?;
            self.send(request)
                .await
                .map_err(|error| without_message(error, key))?;
        }
        Ok(())
    }

    pub async fn listed(&self, key: &InventoryKey) -> Result<Listed, Error> {
        let Some(collection) = self.served_in_group(&key.group, &key.kind).await? else {
            return Ok(Listed::Neither);
        };
        let api = collection.request(Some(&key.namespace));
        let live = ignore_not_found(self.send(api.get(&key.name, &GetParams::default())?).await)?
            .unwrap_or_default();
        let metadata = &live["metadata"];
        let is_own = metadata["annotations"][OWNER] == INVENTORY && other_owner(&live).is_none();
        // One that a repair has made again lacks the mark of the takeover.
        let is_taken_over = ownership::was_taken_over(&live)
            || matches!(
                ownership::managed_by(&live),
                ManagedBy::Component(_) | ManagedBy::Release { .. }
            );
        Ok(if is_own && metadata["deletionTimestamp"].is_null() {
            Listed::FromManifest(api)
        } else if is_taken_over {
            Listed::TakenOver
        } else {
            Listed::Neither
        })
    }

    pub(crate) async fn prune_manifests(&self, keys: &[InventoryKey]) -> Result<(), Error> {
        for key in keys {
            if let Listed::FromManifest(api) = self.listed(key).await? {
                ignore_not_found(
                    self.send(api.delete(&key.name, &DeleteParams::background())?)
                        .await,
                )?;
            }
            self.amend_inventory(key, Value::Null).await?;
        }
        Ok(())
    }

    pub(crate) async fn unlist_manifests(&self, keys: &[InventoryKey]) -> Result<(), Error> {
        for key in keys {
            self.amend_inventory(key, Value::Null).await?;
        }
        Ok(())
    }

    async fn amend_inventory(&self, key: &InventoryKey, entry: Value) -> Result<(), Error> {
        let patch = Patch::Merge(json!({"data": {key.text(): entry}}));
        self.send(config_maps().patch(INVENTORY, &PatchParams::default(), &patch)?)
            .await
            .map(drop)
    }
}

/// The server's message may quote the manifest, which may come from an encrypted patch.
fn without_message(error: Error, key: &InventoryKey) -> Error {
    match error.status() {
        Some(status) => Error::Unexpected(format!(
            "{key} is answered with {} (HTTP {})",
            status.reason, status.code
        )),
        None => error,
    }
}

/// Without what the server, a controller or the inventory adds.
fn comparable(object: &Value) -> Value {
    let mut annotations = object["metadata"]["annotations"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    for key in [
        OWNER,
        "deprecated.daemonset.template.generation",
        "deployment.kubernetes.io/revision",
    ] {
        annotations.shift_remove(key);
    }
    let mut comparable = object.clone();
    comparable["metadata"] =
        json!({"labels": object["metadata"]["labels"], "annotations": annotations});
    comparable["status"] = Value::Null;
    comparable
}

/// The tool that has taken the whole object over, or made it.
fn other_owner(live: &Value) -> Option<String> {
    let annotations = &live["metadata"]["annotations"];
    if let Some(name) = annotations["meta.helm.sh/release-name"].as_str() {
        return Some(format!("the Helm release {name}"));
    }
    if let Some(name) = annotations["kedge/component"].as_str() {
        return Some(format!("the component {name}"));
    }
    let managers: Vec<_> = items(&live["metadata"]["managedFields"])
        .map(|entry| text(&entry["manager"]))
        .collect();
    let has_own = managers
        .iter()
        .any(|manager| OWN_MANAGERS.contains(&manager.as_str()));
    if has_own || annotations[OWNER] == INVENTORY {
        return None;
    }
    managers.first().cloned()
}

/// Someone else whose fields the apply has taken. Controllers write only the status, and
/// annotations of their own.
fn displaced_manager(live: &Value, applied: &Value) -> Option<String> {
    let is_kept = |before: &Value| {
        let mut after = items(&applied["metadata"]["managedFields"]);
        after.any(|after| {
            after["manager"] == before["manager"] && after["fieldsV1"] == before["fieldsV1"]
        })
    };
    let others =
        items(&live["metadata"]["managedFields"]).filter(|entry| entry["subresource"] != "status");
    let mut displaced = others
        .filter(|entry| !is_kept(entry))
        .map(|entry| text(&entry["manager"]));
    displaced.find(|manager| {
        !OWN_MANAGERS.contains(&manager.as_str()) && manager != "kube-controller-manager"
    })
}
