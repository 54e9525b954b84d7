//! What an operator is told of a component.

use kedge_model::{Action, EventKind, FindingKind, NEXT_CAUSE, Redactor};
use serde_json::{Map, json};

use super::{built, declare, edit, object};
use crate::scenario::Lab;
use crate::scenario::lab::{CLUSTER, MINUTE, assert_finds};

fn count(lab: &Lab, is_it: fn(&EventKind) -> bool) -> usize {
    lab.events()
        .iter()
        .filter(|event| is_it(&event.what))
        .count()
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_retried_only_for_a_reason_and_is_resolved_only_when_it_is() {
    let mut lab = built().await;
    lab.start();
    let stuck = "store:2'}], nodeSelector: {gpu: 'yes'}";
    lab.change("k8s/store/store.yaml", "store:1'}]", stuck);
    lab.wait(MINUTE * 5).await;
    let told = |lab: &Lab| {
        let resolved = count(
            lab,
            |it| matches!(it, EventKind::Resolved { what } if what.contains("failed")),
        );
        (lab.alerts(FindingKind::Halted).len(), resolved)
    };
    let writes = lab.writes();
    lab.write("README.md", "Something else\n");
    lab.wait(MINUTE * 5).await;
    assert_eq!(
        (told(&lab), lab.writes()),
        ((1, 0), writes),
        "{}",
        lab.transcript()
    );

    lab.resume();
    lab.wait(MINUTE * 5).await;
    assert_eq!(told(&lab), (2, 0), "{}", lab.transcript());

    lab.change("k8s/store/store.yaml", stuck, "store:3'}]");
    lab.settle().await;
    assert_eq!(told(&lab), (2, 1), "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn a_daemon_without_history_calls_no_install_drift() {
    let mut lab = Lab::built().await;
    lab.lose_state();
    declare(&mut lab);
    lab.start();
    lab.settle().await;
    let drifts = count(&lab, |it| {
        matches!(it, EventKind::Drift { .. } | EventKind::Corrected { .. })
    });
    assert_eq!(drifts, 0, "{}", lab.transcript());
}

#[tokio::test(start_paused = true)]
async fn dropping_an_object_is_not_called_removing_the_component() {
    let mut lab = built().await;
    lab.write("k8s/shop/shop.yaml", "");
    let report = lab.plan().await;
    let actions = Vec::from_iter(report.changes.iter().map(|change| change.action));
    assert!(
        actions.contains(&Action::Prune) && !actions.contains(&Action::Remove),
        "{report:#?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_namespace_is_made_only_for_something_that_is_in_it() {
    let mut lab = Lab::empty();
    let objects = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a, namespace: default}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: a}}\n";
    lab.write("k8s/loose/all.yaml", objects);
    lab.write(
        "k8s/loose/component.yaml",
        "manifests: {before: [k8s/loose/all.yaml]}\n",
    );
    lab.change(CLUSTER, "ha: true\n", "ha: true\ncomponents: [loose]\n");
    let mut lab = lab.build().await;
    assert!(object(&lab, "Namespace", "loose").is_null());
    lab.write(
        "k8s/loose/all.yaml",
        &format!("{objects}---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: b}}}}\n"),
    );
    lab.converge().await;
    assert_eq!(
        object(&lab, "ConfigMap", "b")["metadata"]["namespace"],
        "loose"
    );
}

#[tokio::test(start_paused = true)]
async fn an_ignore_rule_that_matches_nothing_is_pointed_out() {
    let mut lab = built().await;
    let rules = "ignore: [{kind: Deployment, fields: [spec.replicas, 'spec.template.spec.containers.*.image']}, \
        {kind: Deploymnet}, {name: store, fields: [spec.replica]}]\ntimeout:";
    lab.change("k8s/store/component.yaml", "timeout:", rules);
    let report = lab.plan().await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["Deploymnet matches no object"],
    );
    assert_finds(&report, FindingKind::Notice, &["no field spec.replica"]);
    assert!(report.in_sync && report.findings.len() == 2, "{report:#?}");
}

#[tokio::test(start_paused = true)]
async fn the_drift_of_one_object_takes_a_few_lines() {
    let mut lab = built().await;
    let data =
        |value: &str| Map::from_iter((0..100).map(|key| (format!("key{key}"), json!(value))));
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shop"}, "data": data("a")});
    lab.write("k8s/shop/shop.yaml", &map.to_string());
    lab.converge().await;
    edit(&lab, "ConfigMap", "shop", json!({"data": data("b")}));
    let fields = &lab.plan().await.changes[0].fields;
    assert_eq!(
        (fields.len(), fields[10].new.as_deref()),
        (11, Some("90 more"))
    );
}

#[test]
fn helms_error_is_cut_down_to_its_first_causes() {
    let dump = format!(
        "core.PodTemplateSpec{{{}}}",
        "ObjectMeta:v1.ObjectMeta{Name:\"\"}, ".repeat(60)
    );
    let client_side = |name: &u32| {
        format!(
            "cannot patch \"j{name}\" with kind Job: Job.batch \"j{name}\" is invalid: spec.template: Invalid value: {dump}: field is immutable"
        )
    };
    let server_side = |name: &u32| {
        format!(
            "server-side apply failed for object a/j{name} batch/v1, Kind=Job: Job.batch \"j{name}\" is invalid: spec.template: Invalid value: {dump}: field is immutable"
        )
    };
    let names = Vec::from_iter(1..=9);
    let errors = [
        Vec::from_iter(names.iter().map(client_side)).join(" && "),
        Vec::from_iter(names.iter().map(server_side)).join(" && "),
        Vec::from_iter(names.iter().map(server_side)).join("\n"),
    ];
    for error in errors {
        let told = Redactor::default().error(&format!("Upgrade \"a\" failed: {error}"));
        let causes: Vec<_> = told.split(NEXT_CAUSE).collect();
        let first = "Job.batch \"j1\" is invalid: spec.template: Invalid value: field is immutable";
        assert_eq!(
            (causes[0], &causes[3..]),
            (first, &["6 more"][..]),
            "{told}"
        );
    }
    let long = format!(
        "template: a/templates/b.yaml:3: {} nil pointer",
        "error calling include: ".repeat(99)
    );
    let told = Redactor::default().error(&long);
    assert!(
        told.len() < 300 && told.contains("b.yaml:3") && told.ends_with("nil pointer"),
        "{told}"
    );
}
