//! Pods that a cordon does not keep away.

use serde_json::{Value, json};

use super::Lab;
use super::lab::{CLUSTER, MINUTE, destructive};

fn pods_of_operator(lab: &Lab) -> Vec<Value> {
    let mut pods = lab
        .sim
        .with_guests(|guests, _| guests.objects("demo", "Pod"));
    pods.retain(|pod| pod["metadata"]["labels"]["app"] == "operator");
    pods
}

/// `spec` is its pod's.
async fn with_operator(talos: &str, mut spec: Value) -> Lab {
    let lab = Lab::built_on(talos).await;
    spec["containers"] = json!([{"name": "main", "image": "registry.example/operator:1"}]);
    let template = json!({"metadata": {"labels": {"app": "operator"}}, "spec": spec});
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "operator", "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": "operator"}}, "template": template},
    });
    lab.person(|guests, now| guests.person_puts("demo", deployment, now));
    tokio::time::sleep(MINUTE).await;
    lab
}

fn tolerating(toleration: Value) -> Value {
    json!({"nodeSelector": {"kubernetes.io/hostname": "demo-w1"}, "tolerations": [toleration]})
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_comes_back_to_the_cordoned_node_is_evicted_once() {
    let by_key = json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"});
    for (talos, spec) in [
        ("1.14.3", tolerating(json!({"operator": "Exists"}))),
        ("1.12.6", tolerating(by_key)),
        ("1.14.3", json!({"nodeName": "demo-w1"})),
    ] {
        let mut lab = with_operator(talos, spec).await;
        let before = pods_of_operator(&lab).remove(0);
        lab.change(CLUSTER, "memory: 8192", "memory: 6144");
        lab.converge().await;
        let after = pods_of_operator(&lab).remove(0);
        assert_eq!(lab.reboots(), [0, 0, 0, 1, 0]);
        assert_eq!(after["spec"]["nodeName"], "demo-w1");
        assert_ne!(after["metadata"]["uid"], before["metadata"]["uid"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_removal_ends_although_a_pod_keeps_coming_back() {
    let mut lab = with_operator("1.14.3", tolerating(json!({"operator": "Exists"}))).await;
    lab.remove_node("demo-w1");
    lab.converge_with(destructive()).await;
    assert!(lab.object("Node", "demo-w1").is_null());
}

#[tokio::test(start_paused = true)]
async fn a_job_completes_and_its_pod_outlasts_a_drain() {
    let mut lab = Lab::built().await;
    let spec = json!({
        "restartPolicy": "Never",
        "nodeName": "demo-w1",
        "containers": [{"name": "main", "image": "registry.example/migrate:1"}],
    });
    let job = json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "migrate", "namespace": "default"},
        "spec": {"template": {"metadata": {"labels": {"app": "operator"}}, "spec": spec}},
    });
    lab.person(|guests, now| guests.person_puts("demo", job, now));
    tokio::time::sleep(MINUTE).await;
    assert_eq!(
        lab.object("Job", "migrate")["status"]["conditions"][0]["type"],
        "Complete"
    );
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    lab.converge().await;
    assert_eq!(pods_of_operator(&lab)[0]["status"]["phase"], "Succeeded");
}
