//! Pods without a controller, which nothing would make again.

use kedge::report::text;
use kedge_model::FindingKind;
use serde_json::json;

use super::Lab;
use super::lab::{HOUR, MINUTE, assert_finds, assert_waits, id_in};

pub fn bare_pod(name: &str, node: &str) -> serde_json::Value {
    let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "registry.example/main:1"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "default"}, "spec": spec})
}

fn run_bare(lab: &Lab, name: &str) {
    lab.person(|guests, now| guests.person_puts("demo", bare_pod(name, "demo-w2"), now));
}

#[tokio::test(start_paused = true)]
async fn a_reboot_names_one_and_leaves_it_in_place() {
    for talos in ["1.12.6", "1.14.3"] {
        let mut lab = Lab::built_on(talos).await;
        run_bare(&lab, "only-copy");
        lab.write(
            "talos/version",
            &lab.sim.settings().talos.next_patch().to_string(),
        );
        assert_finds(
            &lab.plan().await,
            FindingKind::Notice,
            &["demo-w2", "default/only-copy"],
        );
        lab.converge().await;
        assert_eq!(
            (
                lab.reboots(),
                &lab.object("Pod", "only-copy")["spec"]["nodeName"]
            ),
            (vec![1; 5], &json!("demo-w2"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_removal_names_one_and_asks_again_for_one_that_came_later() {
    let mut lab = Lab::built().await;
    run_bare(&lab, "first");
    lab.remove_node("demo-w2");
    assert!(
        text::plan(&lab.plan().await).contains("pod default/first: without a controller → (none)")
    );

    lab.start();
    let report = lab.wait(MINUTE).await;
    run_bare(&lab, "second");
    lab.approve(&id_in(&report));
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "kedge approve");
    assert!(
        text::plan(&report).contains("pod default/second")
            && lab.object("Pod", "second").is_object()
    );
    lab.approve(&id_in(&report));
    lab.settle().await;
    assert_eq!(lab.object("Pod", "second"), json!(null));
}
