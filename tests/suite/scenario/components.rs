//! Components without a chart. Those with one need real helm, and are under `interop`.

mod consent;
mod output;
mod secrets;
mod variables;

use kedge_model::{Action, Blocker, EventKind, FindingKind, Impact};
use serde_json::{Value, json};

use super::Lab;
use super::lab::{CLUSTER, HOUR, MINUTE, NODES, assert_finds, assert_waits, id_in};

const STORE: &str = "
namespaceLabels: {pod-security.kubernetes.io/enforce: privileged}
timeout: 3m
secrets:
  login:
    data: {user: admin, password: {secret: password, file: k8s/store/login.sops.yaml}}
manifests:
  before: [k8s/store/store.yaml]
";
const PASSWORD: &str = "marker-Zt41QpLx";

pub fn workload(kind: &str, name: &str) -> String {
    let replicas = if kind == "Deployment" {
        "  replicas: 2\n"
    } else {
        ""
    };
    format!(
        "apiVersion: apps/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n{replicas}  \
         selector: {{matchLabels: {{app: {name}}}}}\n  template:\n    metadata: {{labels: {{app: {name}}}}}\n    \
         spec: {{containers: [{{name: main, image: 'registry.example/{name}:1'}}]}}\n"
    )
}

/// `shop` comes after `store`.
pub fn declare(lab: &mut Lab) {
    lab.seal(
        "k8s/store/login.sops.yaml",
        &format!("password: {PASSWORD}\n"),
    );
    lab.write("k8s/store/store.yaml", &workload("Deployment", "store"));
    lab.write("k8s/store/component.yaml", STORE);
    lab.write(
        "k8s/shop/shop.yaml",
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: shop}\ndata: {open: 'yes'}\n",
    );
    lab.write(
        "k8s/shop/component.yaml",
        "after: [store]\nmanifests: {after: [k8s/shop/shop.yaml]}\n",
    );
    lab.change(
        CLUSTER,
        "\npolicy:\n",
        "\ncomponents: [shop, store]\npolicy:\n",
    );
}

async fn built() -> Lab {
    let mut lab = Lab::empty();
    declare(&mut lab);
    lab.build().await
}

/// Null if there is none.
fn object(lab: &Lab, kind: &str, name: &str) -> Value {
    let objects = lab
        .sim
        .with_guests(|guests, _| guests.objects("demo", kind));
    objects
        .into_iter()
        .find(|object| object["metadata"]["name"] == name)
        .unwrap_or_default()
}

fn edit(lab: &Lab, kind: &str, name: &str, patch: Value) {
    let mut edited = object(lab, kind, name);
    json_patch::merge(&mut edited, &patch);
    lab.person(|guests, now| guests.person_puts("demo", edited, now));
}

#[tokio::test(start_paused = true)]
async fn a_first_build_makes_them_in_order() {
    let lab = built().await;
    let created = lab.order_of(Action::Create);
    assert!(
        created.ends_with(&["component store".into(), "component shop".into()]),
        "{}",
        lab.transcript()
    );
    let labels = object(&lab, "Namespace", "store")["metadata"]["labels"].take();
    assert_eq!(labels["pod-security.kubernetes.io/enforce"], "privileged");
    assert_eq!(
        object(&lab, "Secret", "login")["data"],
        json!({"user": "YWRtaW4=", "password": "bWFya2VyLVp0NDFRcEx4"})
    );
    assert_eq!(
        object(&lab, "Deployment", "store")["status"]["readyReplicas"],
        2
    );
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "yes");
}

#[tokio::test(start_paused = true)]
async fn a_cluster_without_flannel_is_ready_once_its_cni_is_in() {
    let mut lab = Lab::empty();
    let flannel_off = "apiVersion: v1alpha1\nkind: KubeFlannelCNIConfig\n$patch: delete\n";
    lab.write("talos/cni.yaml", flannel_off);
    lab.change(
        CLUSTER,
        "    all:",
        "    controlplane: [talos/cni.yaml]\n    all:",
    );
    declare(&mut lab);
    lab.write("k8s/cilium/cilium.yaml", &workload("DaemonSet", "cilium"));
    lab.write(
        "k8s/cilium/component.yaml",
        "namespace: kube-system\nmanifests: {before: [k8s/cilium/cilium.yaml]}\n",
    );
    lab.change(
        "k8s/store/component.yaml",
        "timeout:",
        "after: [cilium]\ntimeout:",
    );
    lab.change(CLUSTER, "[shop, store]", "[shop, store, cilium]");
    let lab = lab.build().await;
    assert!(
        NODES.iter().all(|node| lab.node(node).ready),
        "{}",
        lab.transcript()
    );
    assert!(object(&lab, "DaemonSet", "kube-flannel").is_null());
}

#[tokio::test(start_paused = true)]
async fn hand_edits_are_alerted_on_and_put_right_and_no_secret_shows() {
    let mut lab = built().await;
    lab.start();
    lab.settle().await;
    let before = object(&lab, "Secret", "login")["data"].take();
    edit(
        &lab,
        "Secret",
        "login",
        json!({"data": {"password": "b3RoZXI="}}),
    );
    edit(
        &lab,
        "Deployment",
        "store",
        json!({"spec": {"replicas": 5}}),
    );
    lab.person(|guests, now| guests.person_deletes("demo", "ConfigMap", "shop", "shop", now));
    assert!(lab.wait(MINUTE * 3).await.in_sync, "{}", lab.transcript());
    assert_eq!(object(&lab, "Secret", "login")["data"], before);
    assert_eq!(object(&lab, "Deployment", "store")["spec"]["replicas"], 2);
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "yes");
    let drifts = lab
        .events()
        .into_iter()
        .filter(|event| matches!(event.what, EventKind::Drift { .. }));
    insta::assert_snapshot!(
        drifts
            .map(|event| kedge::report::text::event(&event) + "\n")
            .collect::<String>()
    );
}

#[tokio::test(start_paused = true)]
async fn an_ignored_field_is_no_drift_and_outlasts_an_update() {
    let mut lab = built().await;
    lab.change(
        "k8s/store/component.yaml",
        "timeout:",
        "ignore: [{kind: Deployment, fields: [spec.replicas]}]\ntimeout:",
    );
    edit(
        &lab,
        "Deployment",
        "store",
        json!({"spec": {"replicas": 5}}),
    );
    assert!(lab.plan().await.in_sync);
    lab.change("k8s/store/store.yaml", "store:1", "store:2");
    lab.converge().await;
    let spec = object(&lab, "Deployment", "store")["spec"].take();
    let image = &spec["template"]["spec"]["containers"][0]["image"];
    assert_eq!(
        (&spec["replicas"], image),
        (&json!(5), &json!("registry.example/store:2"))
    );
}

#[tokio::test(start_paused = true)]
async fn one_that_never_becomes_ready_alerts_once_and_holds_its_dependants() {
    let mut lab = built().await;
    lab.start();
    lab.change(
        "k8s/store/store.yaml",
        "store:1'}]",
        "store:2'}], nodeSelector: {gpu: 'yes'}",
    );
    lab.change("k8s/shop/shop.yaml", "'yes'", "'no'");
    let report = lab.wait(HOUR).await;
    assert_finds(
        &report,
        FindingKind::Halted,
        &["store", "after 3m", "Deployment/store"],
    );
    assert_waits(&report, "store is held up");
    assert_eq!(
        (
            lab.alerts(FindingKind::Halted).len(),
            &object(&lab, "ConfigMap", "shop")["data"]["open"]
        ),
        (1, &json!("yes"))
    );

    lab.change(
        "k8s/store/store.yaml",
        "store:2'}], nodeSelector: {gpu: 'yes'}",
        "store:3'}]",
    );
    lab.settle().await;
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "no");
}

#[tokio::test(start_paused = true)]
async fn a_removal_waits_for_approval_and_leaves_the_namespace() {
    let mut lab = built().await;
    lab.start();
    lab.change(CLUSTER, "[shop, store]", "[store]");
    let report = lab.wait(HOUR).await;
    let [change] = &report.changes[..] else {
        panic!("{report:#?}")
    };
    assert_eq!(
        (change.impact, change.waits.as_ref().unwrap().on),
        (Impact::Destructive, Blocker::Approval)
    );
    assert!(object(&lab, "ConfigMap", "shop").is_object());
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert!(
        object(&lab, "ConfigMap", "shop").is_null()
            && object(&lab, "ConfigMap", "kedge-component-shop").is_null()
    );
    assert!(object(&lab, "Namespace", "shop").is_object());
}

#[tokio::test(start_paused = true)]
async fn what_is_managed_once_is_let_go_and_never_removed() {
    let mut lab = Lab::empty();
    declare(&mut lab);
    lab.change("k8s/shop/component.yaml", "after: [store]", "manage: once");
    let mut lab = lab.build().await;
    edit(&lab, "ConfigMap", "shop", json!({"data": {"open": "soon"}}));
    lab.change("k8s/shop/shop.yaml", "'yes'", "'no'");
    assert!(lab.plan().await.in_sync);
    lab.change(CLUSTER, "[shop, store]", "[store]");
    lab.converge().await;
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "soon");
}

#[tokio::test(start_paused = true)]
async fn somebody_elses_object_is_taken_over_only_with_consent() {
    let mut lab = Lab::built().await;
    let metadata = json!({"name": "shop", "namespace": "shop"});
    for theirs in [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}),
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"open": "soon"}}),
    ] {
        lab.person(|guests, now| guests.person_puts("demo", theirs, now));
    }
    declare(&mut lab);
    lab.start();
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "ConfigMap/shop exists and is not kedge's");
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "soon");
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "yes");
}

#[tokio::test(start_paused = true)]
async fn observing_components_reports_their_drift_and_writes_nothing() {
    let mut lab = built().await;
    lab.change(CLUSTER, "mode: enforce", "mode: {components: observe}");
    edit(
        &lab,
        "Deployment",
        "store",
        json!({"spec": {"replicas": 5}}),
    );
    let writes = lab.writes();
    lab.start();
    let report = lab.wait(HOUR).await;
    assert_eq!(
        (report.changes[0].waits.as_ref().unwrap().on, lab.writes()),
        (Blocker::Observing, writes)
    );
}

#[tokio::test(start_paused = true)]
async fn a_workload_is_not_restarted_while_a_node_rolls() {
    let mut lab = built().await;
    lab.write("talos/version", "v1.14.4");
    lab.change("k8s/store/store.yaml", "store:1", "store:2");
    lab.start();
    lab.until(|lab| {
        let store = object(lab, "Deployment", "store");
        let is_updating = store["status"]["updatedReplicas"] != 2
            && store["status"]["replicas"].as_u64() > Some(2);
        assert!(
            !is_updating || NODES.iter().all(|node| !lab.node(node).cordoned),
            "{}",
            lab.transcript()
        );
        lab.status().in_sync
    })
    .await;
    assert_eq!(lab.reboots(), [1; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_secret_comes_back_while_an_update_waits_for_its_window() {
    let mut lab = built().await;
    lab.policy("window: {start: '0 2 * * 3', duration: 1h}");
    lab.change("k8s/store/store.yaml", "store:1", "store:2");
    lab.start();
    lab.person(|guests, now| guests.person_deletes("demo", "Secret", "store", "login", now));
    assert_waits(&lab.wait(HOUR).await, "the window opens");
    assert!(
        object(&lab, "Secret", "login").is_object(),
        "{}",
        lab.transcript()
    );
    assert!(
        object(&lab, "Deployment", "store")
            .to_string()
            .contains("store:1")
    );
}

#[tokio::test(start_paused = true)]
async fn a_job_that_deletes_itself_runs_once_for_each_version_of_it() {
    let mut lab = built().await;
    lab.start();
    lab.write(
        "k8s/shop/job.yaml",
        "apiVersion: batch/v1\nkind: Job\nmetadata: {name: fill}\nspec: {ttlSecondsAfterFinished: 0}\n",
    );
    lab.change(
        "k8s/shop/component.yaml",
        "shop.yaml]",
        "shop.yaml, k8s/shop/job.yaml]",
    );
    for _ in 0..2 {
        lab.until(|lab| object(lab, "Job", "fill").is_object())
            .await;
        lab.person(|guests, now| guests.person_deletes("demo", "Job", "shop", "fill", now));
        assert!(
            lab.wait(HOUR).await.in_sync && object(&lab, "Job", "fill").is_null(),
            "{}",
            lab.transcript()
        );
        lab.change("k8s/shop/job.yaml", "Finished: ", "Finished: 1");
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_controller_fills_in_or_a_rule_names_is_no_drift() {
    let mut lab = Lab::empty();
    declare(&mut lab);
    let objects =
        "{apiVersion: v1, kind: Secret, metadata: {name: hook}, data: {tls.crt: ''}, stringData: {a.b: x, c: z}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hook, annotations: {shop.example/note: first}}
webhooks: [{name: hook.example, clientConfig: {caBundle: Cg==}}]
";
    lab.write("k8s/shop/shop.yaml", objects);
    let ignore = r#"ignore: [{fields: [data.a.b, stringData.c, 'metadata.annotations["shop.example/note"]']}]"#;
    lab.change("k8s/shop/component.yaml", "after: [store]", ignore);
    let mut lab = lab.build().await;
    edit(
        &lab,
        "Secret",
        "hook",
        json!({"data": {"tls.crt": "cGVt", "a.b": "cGVt", "c": "cGVt"}}),
    );
    let webhooks = json!([{"name": "hook.example", "clientConfig": {"caBundle": "cGVt"}}]);
    let metadata = json!({"annotations": {"shop.example/note": "second"}});
    edit(
        &lab,
        "ValidatingWebhookConfiguration",
        "hook",
        json!({"webhooks": webhooks, "metadata": metadata}),
    );
    let report = lab.plan().await;
    assert!(report.in_sync, "{report:#?}");
}
