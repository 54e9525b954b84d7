//! What the API server says about itself.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::kubernetes::store::Store;
use crate::talos::machine::Machine;

pub fn version(machine: &Machine) -> Value {
    let server = machine
        .boot
        .as_ref()
        .and_then(|boot| boot.static_pods[0].running.as_ref());
    let version = server.and_then(|server| server.component.version.as_ref());
    json!({
        "major": "1",
        "minor": version.map(|version| version.minor().minor.to_string()).unwrap_or_default(),
        "gitVersion": version.map(ToString::to_string).unwrap_or_default(),
        "gitCommit": "",
        "gitTreeState": "clean",
        "buildDate": "1970-01-01T00:00:00Z",
        "goVersion": "go1.25",
        "compiler": "gc",
        "platform": "linux/amd64",
    })
}

/// The answer to a discovery path, in the form that is not aggregated.
pub fn describe(store: &Store, path: &[String]) -> Option<Value> {
    match path {
        [root] if root == "api" => Some(
            json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}),
        ),
        [root] if root == "apis" => {
            Some(json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": groups(store)}))
        }
        [root, group] if root == "apis" => groups(store)
            .into_iter()
            .find(|known| known["name"] == *group),
        [root, version] if root == "api" => resources(store, version),
        [root, group, version] if root == "apis" => resources(store, &format!("{group}/{version}")),
        _ => None,
    }
}

fn groups(store: &Store) -> Vec<Value> {
    let mut groups: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (group, version) in store
        .types()
        .filter_map(|kind| kind.api_version.split_once('/'))
    {
        groups.entry(group).or_default().insert(version);
    }
    let describe = |(group, versions): (&str, BTreeSet<&str>)| {
        let entry =
            |version| json!({"groupVersion": format!("{group}/{version}"), "version": version});
        let versions: Vec<_> = versions.into_iter().map(entry).collect();
        json!({"name": group, "preferredVersion": versions[0], "versions": versions})
    };
    groups.into_iter().map(describe).collect()
}

fn resources(store: &Store, api_version: &str) -> Option<Value> {
    let kinds = store.types().filter(|kind| kind.api_version == api_version);
    let mut resources: Vec<_> = kinds
        .map(|kind| {
            json!({
                "name": kind.plural,
                "singularName": kind.kind.to_lowercase(),
                "namespaced": kind.namespaced,
                "kind": kind.kind,
                "verbs": ["create", "delete", "get", "list", "patch", "update"],
            })
        })
        .collect();
    if api_version == "v1" {
        resources.push({
            json!({
                "name": "pods/eviction",
                "singularName": "",
                "namespaced": true,
                "group": "policy",
                "version": "v1",
                "kind": "Eviction",
                "verbs": ["create"],
            })
        });
    }
    (!resources.is_empty()).then(
        || json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version, "resources": resources}),
    )
}
