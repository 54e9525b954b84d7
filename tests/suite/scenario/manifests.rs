//! Talos's bootstrap manifests, which nodes create once and never change.

use bytes::Bytes;
use kedge::report::{Report, text};
use kedge_io::clients::{Protocol, Tls};
use kedge_model::{Action, FindingKind, Impact, RunOptions, Trust};
use serde_json::{Value, json};

use super::Lab;
use super::lab::{
    CLUSTER, HOUR, assert_finds, assert_waits, destructive, id_in, interactive, on_talos,
};

fn inline(lab: &mut Lab, objects: &[(&str, &str, &str)]) {
    let entry = |(kind, name, rest): &(&str, &str, &str)| {
        format!(
            "{{name: {name}, contents: '{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}, namespace: default}}{rest}}}'}}"
        )
    };
    lab.patch_all(&format!(
        "cluster: {{inlineManifests: [{}]}}",
        objects.iter().map(entry).collect::<Vec<_>>().join(", ")
    ));
}

async fn built(talos: &str) -> Lab {
    let mut lab = Lab::with_nodes(on_talos(talos), 1);
    inline(
        &mut lab,
        &[
            ("ConfigMap", "own", ", data: {size: small}"),
            ("PersistentVolumeClaim", "data", ""),
        ],
    );
    lab.build().await
}

fn size(lab: &Lab) -> Value {
    lab.object("ConfigMap", "own")["data"]["size"].clone()
}

fn listed(report: &Report) -> Vec<(Action, Impact)> {
    report
        .changes
        .iter()
        .map(|change| (change.action, change.impact))
        .collect()
}

/// A call to Kubernetes with the administrator's certificate, as kubectl would make it.
pub async fn kubectl(lab: &Lab, method: &str, path: &str, body: Value) {
    let desired = lab.load().unwrap();
    let cluster = &desired.clusters["demo"];
    let identity = cluster
        .bundle
        .kubernetes_admin(lab.clock.now(), HOUR)
        .unwrap();
    let tls = Tls {
        trust: Trust::Authority(identity.ca.clone()),
        identity: Some(identity),
    };
    let kind = if method == "PATCH" {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let request = http::Request::builder()
        .method(method)
        .header("content-type", kind);
    let request = request.uri(format!(
        "https://{}:6443{path}",
        cluster.nodes[0].ip.unwrap()
    ));
    let transport = lab.connector().open(Protocol::Http, &tls).unwrap();
    let response = transport
        .send(request.body(Bytes::from(body.to_string())).unwrap())
        .await
        .unwrap();
    assert!(
        response.status().is_success(),
        "{method} {path}: {}",
        response.status()
    );
}

#[tokio::test(start_paused = true)]
async fn a_changed_one_is_listed_and_applied_in_the_window() {
    for talos in ["1.12.6", "1.13.9"] {
        let mut lab = built(talos).await;
        lab.policy("window: {start: '0 2 * * 6', duration: 1h}");
        lab.change("talos/own.yaml", "small", "large");
        let report = lab.apply(interactive()).await;
        assert_eq!(
            (listed(&report), size(&lab)),
            (vec![(Action::Update, Impact::Disruptive)], json!("small"))
        );
        assert!(text::plan(&report).contains("ConfigMap default/own"));
        lab.converge_with(RunOptions {
            ignore_window: true,
            ..interactive()
        })
        .await;
        assert_eq!(size(&lab), "large");
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_left_the_config_goes_only_with_consent_and_never_with_its_data() {
    let mut lab = built("1.13.9").await;
    // While a manifest fails to download, nobody knows what it holds.
    lab.patch_all("cluster: {extraManifests: ['https://dead.example/a.yaml']}");
    lab.converge_with(destructive()).await;
    assert_eq!(size(&lab), "small");

    lab.patch_all("");
    lab.change(CLUSTER, "1.36.5", "1.36.6");
    let report = lab.apply(interactive()).await;
    assert_eq!(
        (listed(&report), size(&lab)),
        (vec![(Action::Remove, Impact::Destructive)], json!("small"))
    );
    assert!(text::plan(&report).contains("ConfigMap default/own: in no manifest"));
    lab.converge_with(destructive()).await;
    assert_eq!(
        (
            size(&lab),
            lab.object("PersistentVolumeClaim", "data").is_object()
        ),
        (json!(null), true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_persons_edit_stays_until_they_agree_to_a_new_manifest() {
    let mut lab = built("1.13.9").await;
    let path = "/api/v1/namespaces/default/configmaps/own?fieldManager=kubectl-edit";
    kubectl(&lab, "PATCH", path, json!({"data": {"size": "mine"}})).await;
    lab.change(CLUSTER, "1.36.5", "1.36.6");
    let report = lab.apply(destructive()).await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["ConfigMap default/own", "kubectl-edit"],
    );
    assert_eq!((report.in_sync, size(&lab)), (true, json!("mine")));

    lab.change("talos/own.yaml", "small", "large");
    let report = lab.apply(destructive()).await;
    assert_waits(&report, "undoes what someone else has done");
    assert_eq!(size(&lab), "mine");
    lab.converge_with(RunOptions {
        approved: [id_in(&report)].into(),
        ..interactive()
    })
    .await;
    assert_eq!(size(&lab), "large");
}

#[tokio::test(start_paused = true)]
async fn one_that_helm_has_taken_over_is_not_pruned() {
    let mut lab = built("1.13.9").await;
    let taken = json!({"metadata": {"annotations": {"meta.helm.sh/release-name": "shop"}}});
    kubectl(
        &lab,
        "PATCH",
        "/api/v1/namespaces/default/configmaps/own?fieldManager=helm",
        taken,
    )
    .await;
    lab.patch_all("");
    lab.converge_with(destructive()).await;
    assert_eq!(size(&lab), "small");
}

#[tokio::test(start_paused = true)]
async fn a_deleted_one_is_named_and_comes_back_by_its_hint() {
    let mut lab = built("1.13.9").await;
    lab.person(|guests, now| guests.person_deletes("demo", "ConfigMap", "default", "own", now));
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["ConfigMap default/own", "`default_own__ConfigMap`"],
    );
    assert_eq!(size(&lab), json!(null));

    let inventory = "/api/v1/namespaces/kube-system/configmaps/talos-bootstrap-manifests-inventory";
    kubectl(
        &lab,
        "PATCH",
        inventory,
        json!({"data": {"default_own__ConfigMap": null}}),
    )
    .await;
    lab.converge().await;
    assert_eq!(size(&lab), "small");
}
