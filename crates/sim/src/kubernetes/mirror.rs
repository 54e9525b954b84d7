//! A store that mirrors a real API server: its own changes become requests, and the real objects
//! then replace its own.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};

use super::object::Object;
use super::store::Store;
use super::types::ResourceType;

/// What the kubelets, the referee and the summary look at.
pub const LISTS: [&str; 6] = [
    "/api/v1/nodes",
    "/api/v1/pods",
    "/api/v1/configmaps",
    "/apis/apps/v1/daemonsets",
    "/apis/apps/v1/deployments",
    "/apis/policy/v1/poddisruptionbudgets",
];

const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";

#[derive(Clone)]
pub enum Edit {
    Created(Arc<Object>),
    Changed(Arc<Object>, Arc<Object>),
    Removed(Arc<Object>),
}

pub struct Write {
    pub method: Method,
    pub path: String,
    pub content_type: &'static str,
    pub body: Value,
}

/// From now on the store is a mirror. What it holds already is yet to be sent, namespaces first.
pub fn begin(store: &mut Store) {
    let mut objects: Vec<_> = store.everything().cloned().collect();
    objects.sort_by_key(|object| !object.namespace.is_empty());
    store.journal = Some(objects.into_iter().map(Edit::Created).collect());
}

pub fn take_writes(store: &mut Store) -> Vec<Write> {
    let edits = store
        .journal
        .as_mut()
        .map(std::mem::take)
        .unwrap_or_default();
    let writes = edits.iter().filter_map(|edit| {
        let (Edit::Created(object) | Edit::Changed(_, object) | Edit::Removed(object)) = edit;
        Some(writes(edit, store.type_of(&object.json)?, object))
    });
    writes.flatten().collect()
}

/// Takes in the answers to `LISTS`, unless the store has changed since its writes were taken.
pub fn fill(store: &mut Store, lists: Vec<Value>) -> bool {
    if store
        .journal
        .as_ref()
        .is_some_and(|journal| !journal.is_empty())
    {
        return false;
    }
    for mut list in lists {
        let kind = list["kind"]
            .as_str()
            .and_then(|kind| kind.strip_suffix("List"));
        let identity = json!({"apiVersion": list["apiVersion"], "kind": kind, "metadata": {"managedFields": null}});
        if let (Some(kind), Value::Array(mut objects)) =
            (store.type_of(&identity), list["items"].take())
        {
            for object in objects.iter_mut() {
                json_patch::merge(object, &identity);
            }
            store.replace_all(kind.resource(), objects);
        }
    }
    true
}

fn writes(edit: &Edit, kind: &ResourceType, object: &Object) -> Vec<Write> {
    let root = if kind.group.is_empty() { "api" } else { "apis" };
    let namespace = if kind.namespaced {
        format!("/namespaces/{}", object.namespace)
    } else {
        String::new()
    };
    let collection = format!("/{root}/{}{namespace}/{}", kind.api_version, kind.plural);
    let path = format!("{collection}/{}", object.name);
    let write = |method, path, content_type, body| Write {
        method,
        path,
        content_type,
        body,
    };
    let (new, status) = split(object);
    let (main, old_status) = match edit {
        Edit::Removed(_) => {
            return vec![write(
                Method::DELETE,
                path,
                JSON,
                json!({"gracePeriodSeconds": 0}),
            )];
        }
        Edit::Created(_) => match object.owners.keys().next() {
            Some(manager) if manager.applies => {
                let path = format!("{path}?fieldManager={}", manager.name);
                (
                    Some(write(
                        Method::PATCH,
                        path,
                        "application/apply-patch+yaml",
                        new,
                    )),
                    Value::Null,
                )
            }
            manager => {
                let name = manager.map_or("", |manager| &manager.name);
                let path = format!("{collection}?fieldManager={name}");
                (Some(write(Method::POST, path, JSON, new)), Value::Null)
            }
        },
        Edit::Changed(old, _) if object.parsed.terminating && !old.parsed.terminating => {
            return vec![write(Method::DELETE, path, JSON, json!({}))];
        }
        Edit::Changed(old, _) if object.parsed.node != old.parsed.node => {
            let binding =
                json!({"metadata": {"name": object.name}, "target": {"name": object.parsed.node}});
            return vec![write(
                Method::POST,
                format!("{path}/binding"),
                JSON,
                binding,
            )];
        }
        Edit::Changed(old, _) => {
            let (old, old_status) = split(old);
            (
                difference(&old, &new)
                    .map(|patch| write(Method::PATCH, path.clone(), MERGE, patch)),
                old_status,
            )
        }
    };
    let status = difference(&old_status, &status);
    let status = status.map(|status| {
        write(
            Method::PATCH,
            format!("{path}/status"),
            MERGE,
            json!({"status": status}),
        )
    });
    main.into_iter().chain(status).collect()
}

/// What a client may write of an object, and its status.
fn split(object: &Object) -> (Value, Value) {
    let mut written = object.json.clone();
    let metadata = json!({"uid": null, "resourceVersion": null, "creationTimestamp": null, "generation": null});
    json_patch::merge(&mut written, &json!({"metadata": metadata, "status": null}));
    (written, object.json["status"].clone())
}

/// As a merge patch.
fn difference(old: &Value, new: &Value) -> Option<Value> {
    match (old, new) {
        _ if old == new => None,
        (Value::Object(before), Value::Object(after)) => {
            let keys = before.keys().chain(after.keys());
            Some(
                keys.filter_map(|key| Some((key, difference(&old[key], &new[key])?)))
                    .collect(),
            )
        }
        _ => Some(new.clone()),
    }
}
