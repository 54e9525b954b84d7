//! Plain objects whose change would lose data, or take something from someone else.

use kedge::report::Report;
use kedge_model::Impact;
use serde_json::{Value, json};

use super::{built, declare, edit, object};
use crate::scenario::Lab;
use crate::scenario::lab::{CLUSTER, HOUR, assert_waits, destructive, id_in};

const SHOP: &str = "k8s/shop/shop.yaml";
const DATABASE: &str = "apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: Delete}
  volumeClaimTemplates: [{metadata: {name: data}}]
";

fn put(lab: &Lab, kind: &str, metadata: Value) {
    let object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata});
    lab.person(|guests, now| guests.person_puts("demo", object, now));
}

fn put_claim(lab: &Lab, name: &str) {
    put(
        lab,
        "PersistentVolumeClaim",
        json!({"name": name, "namespace": "shop"}),
    );
}

/// No controller runs StatefulSets here, so the test makes the claims and keeps the status.
async fn with_database() -> Lab {
    let mut lab = built().await;
    lab.change(
        SHOP,
        "apiVersion: v1",
        &format!("{DATABASE}---\napiVersion: v1"),
    );
    lab.start();
    lab.until(|lab| object(lab, "StatefulSet", "db").is_object())
        .await;
    let status = json!({"observedGeneration": 99, "updatedReplicas": 9, "readyReplicas": 9});
    edit(&lab, "StatefulSet", "db", json!({"status": status}));
    for name in ["data-db-0", "data-db-1", "data-db-old"] {
        put_claim(&lab, name);
    }
    lab.settle().await;
    lab
}

/// The claims that the one change, which waits for approval, would delete.
fn lost_claims(report: &Report) -> Vec<&str> {
    let [change] = &report.changes[..] else {
        panic!("{report:#?}")
    };
    assert_eq!(change.impact, Impact::Destructive);
    assert_waits(report, "it is destructive");
    change
        .fields
        .iter()
        .filter_map(|field| field.name.strip_prefix("PersistentVolumeClaim/"))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_scale_down_that_deletes_claims_waits_for_approval() {
    let mut lab = with_database().await;
    lab.change(SHOP, "replicas: 2", "replicas: 1");
    let report = lab.wait(HOUR).await;
    assert_eq!(lost_claims(&report), ["data-db-1"]);
    assert_eq!(object(&lab, "StatefulSet", "db")["spec"]["replicas"], 2);
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(object(&lab, "StatefulSet", "db")["spec"]["replicas"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_repair_that_deletes_claims_waits_and_holds_up_no_other() {
    let mut lab = with_database().await;
    put_claim(&lab, "data-db-2");
    edit(&lab, "StatefulSet", "db", json!({"spec": {"replicas": 3}}));
    edit(&lab, "ConfigMap", "shop", json!({"data": {"open": "soon"}}));
    let report = lab.wait(HOUR).await;
    assert_eq!(lost_claims(&report), ["data-db-2"]);
    assert_eq!(object(&lab, "ConfigMap", "shop")["data"]["open"], "yes");
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(object(&lab, "StatefulSet", "db")["spec"]["replicas"], 2);
}

#[tokio::test(start_paused = true)]
async fn a_removal_names_its_claims_and_a_longer_list_has_another_id() {
    let mut lab = with_database().await;
    lab.change(CLUSTER, "[shop, store]", "[store]");
    let first = lab.wait(HOUR).await;
    assert_eq!(lost_claims(&first), ["data-db-0", "data-db-1"]);
    put_claim(&lab, "data-db-2");
    lab.approve(&id_in(&first));
    let second = lab.wait(HOUR).await;
    assert_eq!(
        lost_claims(&second),
        ["data-db-0", "data-db-1", "data-db-2"]
    );
    assert!(id_in(&second) != id_in(&first) && object(&lab, "StatefulSet", "db").is_object());
}

#[tokio::test(start_paused = true)]
async fn one_approval_covers_every_stage_of_a_removal() {
    let mut lab = built().await;
    for name in ["early", "late"] {
        let claim = format!(
            "{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: {name}}}}}\n"
        );
        lab.write(&format!("k8s/shop/{name}.yaml"), &claim);
    }
    lab.write(
        "k8s/shop/component.yaml",
        "manifests: {before: [k8s/shop/early.yaml], after: [k8s/shop/late.yaml]}\n",
    );
    lab.converge_with(destructive()).await;
    lab.start();
    lab.change(CLUSTER, "[shop, store]", "[store]");
    let report = lab.wait(HOUR).await;
    assert_eq!(lost_claims(&report), ["early", "late"]);
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert!(object(&lab, "PersistentVolumeClaim", "early").is_null());
}

#[tokio::test(start_paused = true)]
async fn a_takeover_names_each_object_and_a_namespaces_replaced_label() {
    let mut lab = Lab::built().await;
    put(
        &lab,
        "Namespace",
        json!({"name": "store", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}),
    );
    put(
        &lab,
        "Secret",
        json!({"name": "login", "namespace": "store"}),
    );
    declare(&mut lab);
    lab.start();
    let report = lab.wait(HOUR).await;
    let theirs = report.changes[0]
        .fields
        .iter()
        .filter(|field| field.old.as_deref() == Some("someone else's"));
    assert_eq!(
        Vec::from_iter(theirs.map(|field| &*field.name)),
        ["Namespace/store", "Secret/login"]
    );
    assert!(
        object(&lab, "Namespace", "store")
            .to_string()
            .contains("restricted")
    );
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert!(
        object(&lab, "Namespace", "store")
            .to_string()
            .contains("privileged")
    );
}
