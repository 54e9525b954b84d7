//! Bootstrap manifests against a real API server, whose defaults and field managers decide what
//! differs.

use kedge_sim::{Kube, Settings};
use serde_json::{Value, json};

use crate::process::{CLUSTER, Site};
use crate::support::programs::Run;

fn declare(site: &Site, names: &[&str], image: &str) {
    let document = |name: &&str| {
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "main", "image": image}]}});
        let spec = json!({"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template});
        let metadata = json!({"name": name, "namespace": "default"});
        let object = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec});
        let document = json!({"apiVersion": "v1alpha1", "kind": "KubeInlineManifestConfig", "name": name, "manifest": object.to_string()});
        format!("---\n{document}\n")
    };
    site.write(
        "talos/inline.yaml",
        &names.iter().map(document).collect::<String>(),
    );
}

#[test]
#[ignore = "interop"]
fn changes_are_applied_and_a_persons_edit_and_a_deletion_need_consent() {
    let site = Site::with(
        Settings {
            kube: Kube::Real,
            ..Settings::default()
        },
        1,
    );
    site.change(CLUSTER, "components: [hello]\n", "");
    site.change(
        CLUSTER,
        "    all: [",
        "    controlplane: [talos/inline.yaml]\n    all: [",
    );
    declare(
        &site,
        &["plain", "scaled", "dropped"],
        "registry.example/main:1",
    );
    site.save_credentials();
    let site = site.built();
    let images = || {
        site.real(
            "kubectl get deployments dropped plain scaled --ignore-not-found -o jsonpath={..image}",
        )
        .succeed()
    };

    site.real("kubectl scale deployment scaled --replicas 3")
        .succeed();
    let ran = site.kedge("plan").run();
    assert!(
        ran.code == Some(0) && ran.stderr.contains("Deployment default/scaled differs"),
        "{ran:?}"
    );

    declare(&site, &["plain", "scaled"], "registry.example/main:2");
    let ran = site.kedge("apply --yes --json").run();
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let changes = report["changes"].as_array().unwrap();
    let listed: Vec<_> = changes
        .iter()
        .map(|it| json!([it["action"], it["fields"][0]["name"], it["waits"]["on"]]))
        .collect();
    let expected = [
        ["replace", "Deployment default/scaled", "approval"],
        ["remove", "Deployment default/dropped", "approval"],
    ];
    assert_eq!((ran.code, json!(listed)), (Some(2), json!(expected)));
    assert_eq!(
        images(),
        "registry.example/main:1 registry.example/main:2 registry.example/main:1"
    );

    site.kedge(&format!(
        "apply --yes --allow-destroy --approve {}",
        changes[0]["id"].as_str().unwrap()
    ))
    .succeed();
    assert_eq!(images(), "registry.example/main:2 registry.example/main:2");
}
