//! `${kedge:secret:…}` is filled in wherever it can stand, and refused elsewhere.

use serde_json::json;

use super::object;
use crate::scenario::Lab;
use crate::scenario::lab::CLUSTER;

const FILE: &str = "k8s/app/component.yaml";
const OBJECTS: &str = "k8s/app/objects.yaml";
const VALUES: &str = "k8s/app/values.yaml";
const CHART: &str =
    "chart: app\nrepository: https://charts.example\nmanifests: {after: [k8s/app/objects.yaml]}\n";
/// It must not be read as YAML, or as another variable.
const TOKEN: &str = "Qm27: [Heron} ${kedge:x}";

fn lab() -> Lab {
    let mut lab = Lab::empty();
    let proxmox = lab.sim.token();
    let secrets = json!({"proxmox": {"token": proxmox}, "app": {"token": TOKEN}});
    lab.seal("secrets/secrets.sops.yaml", &secrets.to_string());
    lab.write(FILE, CHART);
    lab.write(OBJECTS, "");
    lab.write("k8s/app/version", "1.2.3\n");
    lab.change(CLUSTER, "ha: true\n", "ha: true\ncomponents: [app]\n");
    lab
}

fn with_variable(text: &str) -> String {
    text.replace("VAR", "${kedge:secret:app.token}")
}

#[tokio::test(start_paused = true)]
async fn it_is_filled_into_secrets_and_manifests_and_never_shown() {
    let mut lab = lab();
    let file =
        "secrets: {login: {data: {url: 'a:VAR@b'}}}\nmanifests: {after: [k8s/app/objects.yaml]}\n";
    let objects = "{apiVersion: v1, kind: ConfigMap, metadata: {name: app}, data: {token: 'VAR'}}
---
{apiVersion: v1, kind: Secret, metadata: {name: plain}, stringData: {url: 'a:VAR@b'}}\n";
    lab.write(FILE, &with_variable(file));
    lab.write(OBJECTS, &with_variable(objects));
    let mut lab = lab.build().await;
    assert_eq!(object(&lab, "ConfigMap", "app")["data"]["token"], TOKEN);
    for name in ["login", "plain"] {
        let url = &object(&lab, "Secret", name)["data"]["url"];
        assert_eq!(url, "YTpRbTI3OiBbSGVyb259ICR7a2VkZ2U6eH1AYg==");
    }
    lab.change(OBJECTS, "token: '${kedge:secret:app.token}'", "token: none");
    let shown = format!("{:?}", lab.plan().await.changes);
    assert!(
        shown.contains("data.token") && !shown.contains("Heron"),
        "{shown}"
    );
}

#[tokio::test]
async fn it_is_filled_into_values_which_are_then_hidden() {
    let mut lab = lab();
    lab.write(
        VALUES,
        &with_variable("# VAR\nenv: [{value: 'x-VAR'}]\nhome: ${HOME}\n"),
    );
    let desired = lab.load().unwrap();
    let app = desired.clusters["demo"].component("app").unwrap();
    let release = app.release.as_ref().unwrap();
    let values = json!({"env": [{"value": format!("x-{TOKEN}")}], "home": "${HOME}"});
    let hidden = Vec::from_iter(release.hidden.iter().map(ToString::to_string));
    assert_eq!(*release.values, values);
    assert!(app.has_secrets && hidden == ["env.0.value"], "{hidden:?}");
}

#[tokio::test]
async fn it_is_refused_wherever_it_would_arrive_as_it_is_written() {
    let frozen = lab().freezer()();
    let with = |line: &str| (FILE, format!("{CHART}{line}\n"));
    let values = |text: &str| (VALUES, text.to_owned());
    let object = |rest: &str| (OBJECTS, format!("{{apiVersion: v1, {rest}}}"));
    let cluster =
        frozen.thaw().files[CLUSTER].replace("vm:\n", "vm:\n  options: {smbios1: 'serial=VAR'}\n");
    let schematic = "customization: {extraKernelArgs: ['a=VAR']}".to_owned();
    for ((path, text), says) in [
        (values("'VAR': a"), "not in a key"),
        (
            values("a: ${kedge:secret:app.none}"),
            "no secret `app.none`",
        ),
        (values("a: ${kedge:secret:app}"), "not a single value"),
        (values("a: ${kedge:secrets:app.token}"), "unknown"),
        (values("a: ${kedge:secret:app.token"), "no closing"),
        (
            object("kind: ConfigMap, metadata: {name: 'a-VAR'}"),
            "name or namespace",
        ),
        (
            object("kind: Secret, metadata: {name: a}, data: {a: 'VAR'}"),
            "stringData",
        ),
        (with("namespaceLabels: {a: 'VAR'}"), "not filled in here"),
        (
            with("secrets: {a: {annotations: {a: 'VAR'}, data: {}}}"),
            "not filled in here",
        ),
        (("talos/schematic.yaml", schematic), "not filled in here"),
        ((CLUSTER, cluster), "clusters/demo.yaml"),
    ] {
        let mut lab = frozen.thaw();
        lab.write(path, &with_variable(&text));
        let problems = lab.load().expect_err(&text).to_string();
        assert!(
            problems.contains(says) && problems.contains(path),
            "{text}: {problems}"
        );
        assert!(!problems.contains("Heron"), "{problems}");
    }

    let mut lab = frozen.thaw();
    lab.write(FILE, "chart: charts/app\n");
    lab.write("charts/app/Chart.yaml", "name: app\nversion: 1.2.3\n");
    lab.write("charts/app/values.yaml", &with_variable("token: VAR\n"));
    let problems = lab.load().unwrap_err().to_string();
    assert!(problems.contains("the chart's values.yaml"), "{problems}");
}
