//! Files that kedge 0.1.0 read otherwise than Talos or helm does. Each test first gives the nodes
//! what that release made of a file, by spelling it out.

use kedge_model::{FindingKind, Role};
use kedge_sim::guests::Service;
use serde_json::{Value, json};

use super::Lab;
use super::bad_configs::poison;
use super::configs::{SWAPPINESS, holders};
use super::lab::{CLUSTER, MINUTE, assert_finds};
use crate::support::configs::shown;

const FILE: &str =
    "machine:\n  files:\n    - op: create\n      path: /var/a\n      content: |\n        level = 1";

fn machine(lab: &Lab, node: &str) -> Value {
    shown(&lab.node(node).active_config.unwrap())[0]["machine"].clone()
}

fn content(lab: &Lab, node: &str) -> Value {
    machine(lab, node)["files"][0]["content"].clone()
}

#[tokio::test(start_paused = true)]
async fn a_corrected_reading_reboots_no_node_and_comes_with_the_next_change_that_does() {
    let mut lab = Lab::empty();
    lab.patch_all(&format!("{FILE}\n"));
    let mut lab = lab.build().await;
    lab.patch_all(FILE);
    assert!(lab.plan().await.changes.is_empty());

    // What needs no reboot is read as Talos reads it, even in the same file.
    let sysctl = "machine:\n  sysctls: {vm.swappiness: !!binary Nw==}\n";
    lab.patch_all(&FILE.replace("machine:\n", sysctl));
    lab.add_node(Role::Worker, 3);
    lab.converge().await;
    assert_eq!(lab.reboots(), [0; 6]);
    assert_eq!(machine(&lab, "demo-cp1")["sysctls"]["vm.swappiness"], "7");
    assert_eq!(content(&lab, "demo-cp1"), "level = 1\n");
    assert_eq!(content(&lab, "demo-w3"), "level = 1");

    lab.patch_all(&FILE.replace("/var/a", "/var/b"));
    lab.converge().await;
    assert_eq!(lab.reboots(), [1; 6]);
    assert_eq!(content(&lab, "demo-cp1"), "level = 1");
}

#[tokio::test(start_paused = true)]
async fn a_corrected_reading_lifts_no_halt() {
    let mut lab = Lab::built().await.watched().await;
    poison(&lab, Service::Kubelet, "vm.swappiness");
    let patch = format!(
        "{SWAPPINESS}\n---\napiVersion: v1alpha1\nkind: KubeNodeConfig\nannotations:\n  a: |\n    b"
    );
    lab.patch_all(&format!("{patch}\n"));
    lab.until_halted().await;
    let writes = lab.writes();
    lab.patch_all(&patch);
    assert_finds(
        &lab.wait(MINUTE * 2).await,
        FindingKind::Halted,
        &["demo-cp1"],
    );
    assert_eq!(lab.writes(), writes);
    assert_eq!(holders(&lab, "vm.swappiness"), ["demo-cp1"]);
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_own_config_was_misread_is_not_rebooted() {
    let mut lab = Lab::empty();
    let environment = "apiVersion: v1alpha1\nkind: EnvironmentConfig\nvariables: {A: aGk=}";
    lab.patch_all(environment);
    let mut lab = lab.build().await;
    let tagged = lab.node("demo-w1").active_config.unwrap().to_string();
    let tagged = tagged.replace("aGk=", "!!binary aGk=");
    let mode = kedge_sys::wire::machine::apply_configuration_request::Mode::NoReboot;
    lab.person(|guests, now| guests.person_applies("demo-w1", tagged.as_bytes(), mode, now));
    assert!(lab.plan().await.changes.is_empty());
}

#[tokio::test]
async fn a_patch_in_a_block_of_text_is_read_as_talos_reads_it() {
    let mut lab = Lab::empty();
    let entry = format!("[talos/resolver.yaml, {}]", json!(FILE));
    lab.change(CLUSTER, "[talos/resolver.yaml]", &entry);
    let desired = lab.load().unwrap();
    let legacy = desired.clusters["demo"].nodes[0].config.documents()[0].expose_json();
    assert_eq!(legacy["machine"]["files"][0]["content"], "level = 1");
}

#[tokio::test]
async fn values_that_helm_3_and_4_read_differently_follow_4_and_are_named() {
    let mut lab = Lab::empty();
    let chart = "chart: app\nrepository: https://charts.example\n";
    lab.write("k8s/app/component.yaml", chart);
    lab.write("k8s/app/version", "1.2.3\n");
    lab.change(CLUSTER, "ha: true\n", "ha: true\ncomponents: [app]\n");
    for (text, values, warnings) in [
        ("a: |\n  x", json!({"a": "x\n"}), 1),
        ("a: 1\n---\nb: 2\n", json!({"a": 1, "b": 2}), 1),
        ("---\na: x", json!({"a": "x"}), 0),
    ] {
        lab.write("k8s/app/values.yaml", text);
        let desired = lab.load().unwrap();
        let app = desired.clusters["demo"].component("app").unwrap();
        assert_eq!(*app.release.as_ref().unwrap().values, values);
        let named = desired
            .warnings
            .iter()
            .filter(|it| it.message.contains("helm 3"));
        assert_eq!(named.count(), warnings, "{text}");
    }
}
