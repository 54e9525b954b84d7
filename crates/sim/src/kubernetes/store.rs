//! A cluster's objects. A copy shares every object that has not changed since.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::SecondsFormat;
use serde_json::{Value, json};

use super::fields::Owners;
use super::kubelet::Report;
use super::mirror::Edit;
use super::object::Object;
use super::real::Upstream;
use super::types::{self, ResourceType};
use super::workloads::deployment_of;
use crate::guests::timeline::mix;
use kedge_base::Time;

pub const NODES: &str = "nodes";
pub const PODS: &str = "pods";
pub const DAEMON_SETS: &str = "daemonsets.apps";
pub const DEPLOYMENTS: &str = "deployments.apps";
pub const JOBS: &str = "jobs.batch";
pub const BUDGETS: &str = "poddisruptionbudgets.policy";

/// By namespace, then by name.
type ObjectMap = BTreeMap<String, BTreeMap<String, Arc<Object>>>;

#[derive(Clone)]
pub struct Store {
    pub revision: u64,
    pub(super) seed: u64,
    types: Arc<Vec<ResourceType>>,
    objects: BTreeMap<Arc<str>, ObjectMap>,
    /// What each node's kubelet last said.
    pub(super) reports: BTreeMap<String, Report>,
    /// For each cordoned node, the serials of the pods that it had when it was cordoned.
    pods_at_cordon: BTreeMap<String, BTreeSet<u64>>,
    /// In a mirror, the changes that the real API server has yet to be told.
    pub(super) journal: Option<Vec<Edit>>,
    /// That server, once it has caught up.
    pub(crate) upstream: Option<Arc<Upstream>>,
}

pub fn timestamp(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

impl Store {
    pub fn new(seed: u64, now: Time) -> Self {
        let mut store = Self::restored(seed, 1, Vec::new());
        for name in ["default", "kube-node-lease", "kube-public", "kube-system"] {
            let namespace =
                json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
            store.put_builtin(namespace, now);
        }
        store
    }

    pub fn restored(seed: u64, revision: u64, objects: Vec<Value>) -> Self {
        let mut store = Self {
            revision,
            seed,
            types: types::built_in(),
            objects: BTreeMap::new(),
            reports: BTreeMap::new(),
            pods_at_cordon: BTreeMap::new(),
            journal: None,
            upstream: None,
        };
        let (definitions, others): (Vec<_>, _) = objects
            .into_iter()
            .partition(|object| object["kind"] == "CustomResourceDefinition");
        for object in definitions.into_iter().chain(others) {
            if let Some(kind) = store.learn_type_of(&object) {
                store.insert_object(kind.resource(), Object::new(object, Owners::new()));
            }
        }
        store
    }

    pub fn is_mirror(&self) -> bool {
        self.journal.is_some()
    }

    pub fn types(&self) -> impl Iterator<Item = &ResourceType> {
        self.types.iter()
    }

    pub fn type_of(&self, object: &Value) -> Option<&ResourceType> {
        let api_version = object["apiVersion"].as_str()?;
        let kind = object["kind"].as_str()?;
        self.types()
            .find(|known| known.kind == kind && known.api_version == api_version)
    }

    pub fn learn_type_of(&mut self, object: &Value) -> Option<ResourceType> {
        object["metadata"]["name"].as_str()?;
        if self.type_of(object).is_none() {
            let namespaced = object["metadata"]["namespace"].is_string();
            let kind = ResourceType::new(
                object["apiVersion"].as_str()?,
                object["kind"].as_str()?,
                None,
                namespaced,
            );
            Arc::make_mut(&mut self.types).push(kind);
        }
        self.type_of(object).cloned()
    }

    pub fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<&Arc<Object>> {
        self.objects.get(resource)?.get(namespace)?.get(name)
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Object>> {
        self.get(NODES, "", name)
    }

    pub fn all<'a>(&'a self, resource: &str) -> impl Iterator<Item = &'a Arc<Object>> + use<'a> {
        self.objects
            .get(resource)
            .into_iter()
            .flat_map(BTreeMap::values)
            .flat_map(BTreeMap::values)
    }

    pub fn everything(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.objects.keys().flat_map(|resource| self.all(resource))
    }

    pub(super) fn pods_by_node(&self) -> BTreeMap<String, Vec<Arc<Object>>> {
        let mut pods: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for pod in self.all(PODS) {
            pods.entry(pod.parsed.node.clone())
                .or_default()
                .push(pod.clone());
        }
        pods
    }

    pub(super) fn note_cordons(&mut self) {
        let mut earlier = std::mem::take(&mut self.pods_at_cordon);
        let mut noted = BTreeMap::new();
        for node in self.all(NODES).filter(|node| node.parsed.unschedulable) {
            let pods = earlier.remove(&node.name).unwrap_or_else(|| {
                let own = self.all(PODS).filter(|pod| pod.parsed.node == node.name);
                own.map(|pod| pod.parsed.serial).collect()
            });
            noted.insert(node.name.clone(), pods);
        }
        self.pods_at_cordon = noted;
    }

    /// What keeps a node from counting as drained, worded to follow "which".
    pub fn undrained(&self, node: &str) -> Option<String> {
        if !self.node(node)?.parsed.unschedulable {
            return Some("was not cordoned".to_owned());
        }
        // No drain can keep these away, so none waits for them.
        let has_come_back = |pod: &Object| {
            let is_pinned = deployment_of(self, pod)
                .is_some_and(|owner| owner.json["spec"]["template"]["spec"]["nodeName"] == node);
            (pod.tolerates_cordon() || is_pinned)
                && self
                    .pods_at_cordon
                    .get(node)
                    .is_some_and(|earlier| !earlier.contains(&pod.parsed.serial))
        };
        let pod = self
            .all(PODS)
            .find(|pod| pod.parsed.node == node && pod.is_drained_away() && !has_come_back(pod))?;
        Some(format!("still ran the pod {}/{}", pod.namespace, pod.name))
    }

    /// Creates or replaces an object, and leaves its fields with the managers they had.
    pub fn put(&mut self, kind: &ResourceType, object: Value, now: Time) -> Arc<Object> {
        let (namespace, name) = kind.place_of(&object);
        let owners = self
            .get(&kind.resource(), namespace, name)
            .map(|old| old.owners.clone());
        self.put_owned(kind, object, owners.unwrap_or_default(), now)
    }

    pub fn put_builtin(&mut self, object: Value, now: Time) {
        let kind = self
            .type_of(&object)
            .expect("the simulator's own objects are of built-in kinds")
            .clone();
        self.put(&kind, object, now);
    }

    /// A write that changes nothing leaves the resource version as it is.
    pub fn put_owned(
        &mut self,
        kind: &ResourceType,
        mut object: Value,
        owners: Owners,
        now: Time,
    ) -> Arc<Object> {
        let (namespace, name) = kind.place_of(&object);
        let old = self.get(&kind.resource(), namespace, name).cloned();
        let mut kept = json!({"namespace": kind.namespaced.then_some(namespace)});
        if let Some(old) = &old {
            let metadata = &old.json["metadata"];
            for key in ["uid", "creationTimestamp", "resourceVersion"] {
                kept[key] = metadata[key].clone();
            }
            let changed = u64::from(old.json["spec"] != object["spec"]);
            kept["generation"] = json!(
                metadata["generation"]
                    .as_u64()
                    .map(|generation| generation + changed)
            );
        } else {
            let id = format!(
                "{:016x}{:016x}",
                mix(self.seed ^ self.revision),
                mix(!self.seed ^ self.revision)
            );
            kept["uid"] =
                json!([&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-"));
            kept["creationTimestamp"] = json!(timestamp(now));
            kept["generation"] =
                json!((!kind.group.is_empty() && object.get("spec").is_some()).then_some(1));
        }
        json_patch::merge(&mut object["metadata"], &kept);
        match old {
            Some(old) if old.json == object && old.owners == owners => old,
            _ => self.commit(kind.resource(), object, owners),
        }
    }

    /// Merges a patch into an object, if it is there.
    pub fn amend(&mut self, resource: &str, namespace: &str, name: &str, patch: &Value) {
        let Some(old) = self.get(resource, namespace, name) else {
            return;
        };
        let mut object = old.json.clone();
        json_patch::merge(&mut object, patch);
        if object != old.json {
            self.commit(resource.into(), object, old.owners.clone());
        }
    }

    pub fn remove(&mut self, resource: &str, namespace: &str, name: &str) -> Option<Arc<Object>> {
        let removed = self
            .objects
            .get_mut(resource)?
            .get_mut(namespace)?
            .remove(name)?;
        if let Some(journal) = &mut self.journal {
            journal.push(Edit::Removed(removed.clone()));
        }
        self.revision += 1;
        if resource == "namespaces" {
            for object_map in self.objects.values_mut() {
                object_map.remove(name);
            }
        }
        Some(removed)
    }

    /// A pod that runs on a node stays until that node's kubelet has stopped it.
    pub(super) fn terminate(&mut self, pod: &Object, now: Time) {
        if pod.parsed.node.is_empty() || pod.parsed.finished {
            self.remove(PODS, &pod.namespace, &pod.name);
        } else if !pod.parsed.terminating {
            let deadline = timestamp(now + chrono::TimeDelta::seconds(30));
            let patch = json!({"metadata": {"deletionTimestamp": deadline, "deletionGracePeriodSeconds": 30}});
            self.amend(PODS, &pod.namespace, &pod.name, &patch);
        }
    }

    /// Five characters that no generated name has had.
    pub(super) fn fresh_suffix(&self) -> String {
        format!(
            "{:05x}",
            (self.seed.wrapping_add(self.revision)).wrapping_mul(0x9e37b) & 0xf_ffff
        )
    }

    fn commit(&mut self, resource: Arc<str>, mut object: Value, owners: Owners) -> Arc<Object> {
        self.revision += 1;
        object["metadata"]["resourceVersion"] = json!(self.revision.to_string());
        let object = Object::new(object, owners);
        let old = self
            .get(&resource, &object.namespace, &object.name)
            .cloned();
        let new = self.insert_object(resource, object);
        if let Some(journal) = &mut self.journal {
            journal.push(old.map_or_else(
                || Edit::Created(new.clone()),
                |old| Edit::Changed(old, new.clone()),
            ));
        }
        new
    }

    pub(super) fn replace_all(&mut self, resource: Arc<str>, objects: Vec<Value>) {
        self.revision += 1;
        self.objects.remove(&resource);
        for object in objects {
            self.insert_object(resource.clone(), Object::new(object, Owners::new()));
        }
    }

    fn insert_object(&mut self, resource: Arc<str>, object: Object) -> Arc<Object> {
        if &*resource == "customresourcedefinitions.apiextensions.k8s.io" {
            for defined in ResourceType::defined_by(&object.json) {
                let types = Arc::make_mut(&mut self.types);
                types.retain(|known| {
                    known.kind != defined.kind || known.api_version != defined.api_version
                });
                types.push(defined);
            }
        }
        let object = Arc::new(object);
        let object_map = self.objects.entry(resource).or_default();
        object_map
            .entry(object.namespace.clone())
            .or_default()
            .insert(object.name.clone(), object.clone());
        object
    }
}
