//! The controllers that make pods: for DaemonSets, for Deployments, and for a tenant that gives
//! every drain work.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::fields::{Manager, Owners};
use super::object::{Controller, Object};
use super::store::{DAEMON_SETS, DEPLOYMENTS, NODES, PODS, Store};
use crate::guests::timeline::{Timeline, Wait};

/// The tenant's pods are in `default`, with this as their label `app`. They fill any node that
/// takes pods.
const TENANT: &str = "web";
const TENANT_PODS_PER_NODE: usize = 2;

/// Stands for the hash in a ReplicaSet's name.
const REPLICA_SET: &str = "-7c5ddbdf54";

pub fn deployment_of<'a>(store: &'a Store, pod: &Object) -> Option<&'a Arc<Object>> {
    store.get(
        DEPLOYMENTS,
        &pod.namespace,
        pod.parsed.controller_name.rsplit_once('-')?.0,
    )
}

pub fn replicas(deployment: &Object) -> u64 {
    deployment.json["spec"]["replicas"]
        .as_u64()
        .unwrap_or(1)
        .min(1000)
}

pub fn run(store: &mut Store, timeline: &mut Timeline) {
    let all = |store: &Store, resource| store.all(resource).cloned().collect::<Vec<_>>();
    let nodes = all(store, NODES);
    let pods = all(store, PODS);
    let mut owned: BTreeMap<_, Vec<&Object>> = BTreeMap::new();
    for pod in &pods {
        owned
            .entry((pod.namespace.as_str(), pod.parsed.controller_name.as_str()))
            .or_default()
            .push(pod);
    }
    let mut pods_of = |namespace: &str, name: &str| {
        owned
            .extract_if(.., |owner, _| *owner == (namespace, name))
            .next()
            .map(|(_, pods)| pods)
            .unwrap_or_default()
    };
    for set in all(store, DAEMON_SETS) {
        run_daemon_set(
            store,
            &set,
            &pods_of(&set.namespace, &set.name),
            &nodes,
            timeline,
        );
    }
    for deployment in all(store, DEPLOYMENTS) {
        let pods = pods_of(
            &deployment.namespace,
            &format!("{}{REPLICA_SET}", deployment.name),
        );
        run_deployment(store, &deployment, &pods, timeline);
    }
    run_tenant(store, &pods_of("default", TENANT), &nodes, timeline);
    for pod in owned
        .into_values()
        .flatten()
        .filter(|pod| !pod.parsed.terminating)
    {
        let orphaned = pod.parsed.controller == Controller::DaemonSet
            || pod.parsed.controller_name.ends_with(REPLICA_SET);
        if orphaned && timeline.elapsed(pod.parsed.serial, Wait::Controller) {
            store.terminate(pod, timeline.now());
        }
    }
}

fn takes_pods(node: &Object) -> bool {
    node.parsed.ready == Some(true) && !node.parsed.unschedulable
}

/// Gives pods a node, and forgets those whose node is gone.
pub fn schedule(store: &mut Store, timeline: &mut Timeline) {
    for pod in store
        .all(PODS)
        .filter(|pod| store.node(&pod.parsed.node).is_none())
        .cloned()
        .collect::<Vec<_>>()
    {
        if !pod.parsed.node.is_empty() {
            if timeline.elapsed(pod.parsed.serial, Wait::Controller) {
                store.remove(PODS, &pod.namespace, &pod.name);
            }
        } else if let Some(node) = node_for(store, &pod)
            && timeline.elapsed(pod.parsed.serial, Wait::Controller)
        {
            store.amend(
                PODS,
                &pod.namespace,
                &pod.name,
                &json!({"spec": {"nodeName": node}}),
            );
        }
    }
}

/// Spreads each controller's pods, as if they tolerated every taint but a cordon. One that
/// tolerates that too prefers the cordoned node, which is the emptiest. A soft taint outweighs the
/// spreading, as it does in the scheduler's default scores.
fn node_for(store: &Store, pod: &Object) -> Option<String> {
    let required = &pod.json["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    if let Some(pinned) = required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].as_str() {
        let admits = |node: &&Arc<Object>| {
            !node.parsed.unschedulable
                || pod.tolerates_cordon()
                || pod.parsed.controller == Controller::DaemonSet
        };
        return store
            .node(pinned)
            .filter(admits)
            .map(|node| node.name.clone());
    }
    let selector = &pod.json["spec"]["nodeSelector"];
    let admits = |node: &Object| {
        takes_pods(node) || (node.parsed.ready == Some(true) && pod.tolerates_cordon())
    };
    let nodes = store
        .all(NODES)
        .filter(|node| admits(node) && is_selected(node, selector));
    nodes
        .min_by_key(|node| {
            (
                !node.parsed.unschedulable,
                is_softly_tainted(node),
                siblings_on(store, pod, node),
                node.parsed.taints.len(),
            )
        })
        .map(|node| node.name.clone())
}

fn is_softly_tainted(node: &Object) -> bool {
    let mut taints = node.json["spec"]["taints"].as_array().into_iter().flatten();
    taints.any(|taint| taint["effect"] == "PreferNoSchedule")
}

/// Under real controllers the tenant is a Deployment that grows with the cluster, so that budgets
/// know its size.
pub fn grow_tenant(store: &mut Store, timeline: &mut Timeline) {
    let wanted = TENANT_PODS_PER_NODE
        * store
            .all(NODES)
            .filter(|node| node.parsed.ready == Some(true))
            .count();
    let deployment = store.get(DEPLOYMENTS, "default", TENANT);
    if deployment.map_or(0, |deployment| replicas(deployment)) < wanted as u64
        && timeline.elapsed(store.seed, Wait::Controller)
    {
        let spec =
            json!({"selector": {"matchLabels": {"app": TENANT}}, "template": tenant_template()});
        let new = || json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": TENANT}, "spec": spec});
        let mut object = deployment.map_or_else(new, |deployment| deployment.json.clone());
        object["spec"]["replicas"] = json!(wanted);
        store.put_builtin(object, timeline.now());
    }
}

fn tenant_template() -> Value {
    let containers = json!([{"name": TENANT, "image": "registry.example/web:1"}]);
    json!({"metadata": {"labels": {"app": TENANT}}, "spec": {"containers": containers}})
}

fn run_daemon_set(
    store: &mut Store,
    set: &Object,
    pods: &[&Object],
    nodes: &[Arc<Object>],
    timeline: &mut Timeline,
) {
    let bare: Vec<_> = nodes
        .iter()
        .filter(|node| !pods.iter().any(|pod| pod.parsed.node == node.name))
        .collect();
    let outdated: Vec<_> = pods
        .iter()
        .filter(|pod| pod.parsed.image != set.parsed.image && !pod.parsed.terminating)
        .collect();
    if !(bare.is_empty() && outdated.is_empty())
        && timeline.elapsed(set.parsed.serial, Wait::Controller)
    {
        for pod in outdated {
            store.terminate(pod, timeline.now());
        }
        for node in bare {
            let owner =
                json!({"kind": "DaemonSet", "name": set.name, "uid": set.json["metadata"]["uid"]});
            create_pod(
                store,
                &set.namespace,
                owner,
                &set.json["spec"]["template"],
                Some(&node.name),
                timeline,
            );
        }
    }
    let (current, ready) = count(set, pods);
    let status = [
        ("desiredNumberScheduled", nodes.len()),
        ("currentNumberScheduled", pods.len()),
        ("updatedNumberScheduled", current),
        ("numberReady", ready),
        ("numberAvailable", ready),
        ("numberMisscheduled", 0),
    ];
    publish(store, DAEMON_SETS, set, &status);
}

fn run_deployment(
    store: &mut Store,
    deployment: &Object,
    pods: &[&Object],
    timeline: &mut Timeline,
) {
    let wanted = replicas(deployment) as usize;
    let live = pods.iter().filter(|pod| !pod.parsed.terminating);
    let (mut kept, mut surplus): (Vec<&&Object>, Vec<_>) =
        live.partition(|pod| pod.parsed.image == deployment.parsed.image);
    surplus.extend(kept.split_off(wanted.min(kept.len())));
    if (kept.len() < wanted || !surplus.is_empty())
        && timeline.elapsed(deployment.parsed.serial, Wait::Controller)
    {
        for pod in surplus {
            store.terminate(pod, timeline.now());
        }
        let name = format!("{}{REPLICA_SET}", deployment.name);
        for _ in kept.len()..wanted {
            let owner = json!({"kind": "ReplicaSet", "name": name, "uid": deployment.json["metadata"]["uid"]});
            create_pod(
                store,
                &deployment.namespace,
                owner,
                &deployment.json["spec"]["template"],
                None,
                timeline,
            );
        }
    }
    let (current, ready) = count(deployment, pods);
    let status = [
        ("replicas", pods.len()),
        ("updatedReplicas", current),
        ("readyReplicas", ready),
        ("availableReplicas", ready),
    ];
    publish(store, DEPLOYMENTS, deployment, &status);
}

fn run_tenant(store: &mut Store, pods: &[&Object], nodes: &[Arc<Object>], timeline: &mut Timeline) {
    for node in nodes.iter().filter(|node| takes_pods(node)) {
        let present = pods
            .iter()
            .filter(|pod| pod.parsed.node == node.name && !pod.parsed.terminating)
            .count();
        if present < TENANT_PODS_PER_NODE && timeline.elapsed(!node.parsed.serial, Wait::Controller)
        {
            for _ in present..TENANT_PODS_PER_NODE {
                let owner = json!({"kind": "ReplicaSet", "name": TENANT, "uid": "00000000-0000-4000-a000-000000000001"});
                create_pod(
                    store,
                    "default",
                    owner,
                    &tenant_template(),
                    Some(&node.name),
                    timeline,
                );
            }
        }
    }
}

pub(super) fn create_pod(
    store: &mut Store,
    namespace: &str,
    mut owner: Value,
    template: &Value,
    node: Option<&str>,
    timeline: &Timeline,
) {
    let name = format!(
        "{}-{}",
        owner["name"].as_str().unwrap_or_default(),
        store.fresh_suffix()
    );
    let group = if owner["kind"] == "Job" {
        "batch"
    } else {
        "apps"
    };
    json_patch::merge(
        &mut owner,
        &json!({"apiVersion": format!("{group}/v1"), "controller": true}),
    );
    let pinned = template["spec"]["nodeName"].as_str();
    let mut pod = template.clone();
    let metadata = json!({"name": name, "namespace": namespace, "ownerReferences": [owner]});
    let own = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeName": node.or(pinned)}, "status": {"phase": "Pending"}});
    json_patch::merge(&mut pod, &own);
    // A node that the template names is the creator's field. One that the scheduler picks is
    // nobody's.
    let mut owners = Owners::new();
    if pinned.is_some() {
        owners.insert(
            Manager::updating("kube-controller-manager"),
            json!({"spec": {"nodeName": pinned}}),
        );
    }
    let kind = store.type_of(&pod).expect("a pod is built in").clone();
    store.put_owned(&kind, pod, owners, timeline.now());
}

/// How many pods have the workload's image, and how many are ready.
fn count(workload: &Object, pods: &[&Object]) -> (usize, usize) {
    let live = || pods.iter().filter(|pod| !pod.parsed.terminating);
    let current = live()
        .filter(|pod| pod.parsed.image == workload.parsed.image)
        .count();
    (
        current,
        live().filter(|pod| pod.parsed.ready == Some(true)).count(),
    )
}

fn publish(store: &mut Store, resource: &str, workload: &Object, counts: &[(&str, usize)]) {
    let shown = &workload.json["status"];
    let generation = &workload.json["metadata"]["generation"];
    if shown["observedGeneration"] != *generation
        || counts.iter().any(|(key, count)| shown[key] != *count)
    {
        let mut status: Value = counts.iter().copied().collect();
        status["observedGeneration"] = generation.clone();
        store.amend(
            resource,
            &workload.namespace,
            &workload.name,
            &json!({"status": status}),
        );
    }
}

fn is_selected(node: &Object, selector: &Value) -> bool {
    selector
        .as_object()
        .into_iter()
        .flatten()
        .all(|(key, value)| node.json["metadata"]["labels"][key] == *value)
}

/// How many pods of the same controller as `pod` a node has.
fn siblings_on(store: &Store, pod: &Object, node: &Object) -> usize {
    let siblings = store
        .all(PODS)
        .filter(|other| other.parsed.controller_name == pod.parsed.controller_name);
    siblings
        .filter(|other| other.parsed.node == node.name)
        .count()
}
