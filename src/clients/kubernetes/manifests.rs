//! Talos's bootstrap manifests. Nodes only create the missing ones, so an upgrade has to apply them.

use std::collections::BTreeSet;

use kube::api::{DeleteParams, GetParams, Patch, PatchParams};
use kube::core::Request;
use serde_json::{Map, Value, json};

use super::objects::{Collection, text};
use super::{Error, Server, unless_gone};

/// The names that Talos and talosctl use, so that either can carry on from kedge.
const MANAGER: &str = "talos";
const INVENTORY: &str = "talos-bootstrap-manifests-inventory";
const OWNER: &str = "config.k8s.io/owning-inventory";

impl Server {
    /// From Talos 1.13 there is an `inventory`. What `objects` lacks of it is deleted, if they are known to be whole.
    pub async fn sync_manifests(&self, mut objects: Vec<Value>, inventory: bool, is_whole: bool) -> Result<(), Error> {
        let stages = ["CustomResourceDefinition", "Namespace", "ConfigMap", "Secret"];
        objects.sort_by_key(|object| stages.iter().position(|kind| object["kind"] == *kind).unwrap_or(stages.len()));
        let mut applied = BTreeSet::new();
        for mut object in objects {
            let collection = self.collection(&text(&object["apiVersion"]), &text(&object["kind"])).await?;
            let (name, own) = (text(&object["metadata"]["name"]), object["metadata"]["namespace"].as_str());
            let namespace = if collection.namespaced { own.unwrap_or("default") } else { "" }.to_owned();
            if inventory {
                json_patch::merge(&mut object, &json!({"metadata": {"annotations": {OWNER: INVENTORY}}}));
            }
            let request = collection.request(Some(&namespace));
            self.send(request.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(&object))?).await?;
            let Collection { resource, .. } = collection;
            applied.insert(format!("{namespace}_{}_{}_{}", name.replace(':', "__"), resource.group, resource.kind));
        }
        if inventory { self.take_inventory(applied, is_whole).await } else { Ok(()) }
    }

    async fn take_inventory(&self, applied: BTreeSet<String>, prunes: bool) -> Result<(), Error> {
        let maps = Request::new("/api/v1/namespaces/kube-system/configmaps");
        let listed = unless_gone(self.send(maps.get(INVENTORY, &GetParams::default())?).await)?.unwrap_or_default();
        let mut data = Map::from_iter(applied.iter().map(|key| (key.clone(), json!(""))));
        for key in
            listed["data"].as_object().into_iter().flat_map(Map::keys).filter(|key| prunes && !applied.contains(*key))
        {
            self.delete_listed(key).await?;
            data.insert(key.clone(), Value::Null);
        }
        let request = if listed.is_null() {
            let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": INVENTORY}, "data": data});
            maps.patch(INVENTORY, &PatchParams::apply(MANAGER).force(), &Patch::Apply(map))
        } else {
            maps.patch(INVENTORY, &PatchParams::default(), &Patch::Merge(json!({"data": data})))
        };
        self.send(request?).await.map(drop)
    }

    /// Deletes the object of an inventory key, unless something else has taken it over or its loss would take data along.
    async fn delete_listed(&self, key: &str) -> Result<(), Error> {
        let parts = key.split_once('_').map(|(namespace, rest)| (namespace, rest.rsplitn(3, '_').collect::<Vec<_>>()));
        let Some((namespace, &[kind, group, name])) = parts.as_ref().map(|(namespace, rest)| (*namespace, &rest[..]))
        else {
            return Ok(());
        };
        if ["Namespace", "CustomResourceDefinition", "PersistentVolume", "PersistentVolumeClaim"].contains(&kind) {
            return Ok(());
        }
        let api_version = match group {
            "" => Some("v1".to_owned()),
            _ => (self.client.list_api_groups().await?.groups.into_iter().find(|served| served.name == group))
                .and_then(|served| Some(served.preferred_version?.group_version)),
        };
        let Some(api_version) = api_version else { return Ok(()) };
        let (request, name) =
            (self.collection(&api_version, kind).await?.request(Some(namespace)), name.replace("__", ":"));
        let object = unless_gone(self.send(request.get(&name, &GetParams::default())?).await)?.unwrap_or_default();
        if object["metadata"]["annotations"][OWNER] == INVENTORY {
            unless_gone(self.send(request.delete(&name, &DeleteParams::background())?).await)?;
        }
        Ok(())
    }
}
