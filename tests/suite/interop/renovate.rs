//! Real Renovate on the example site, without a network.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::programs::{Run, kedge, program};

const VERSIONS: [&str; 7] = [
    "clusters/prod.yaml: kubernetes/kubernetes 1.36.5 github-releases",
    "clusters/staging.yaml: kubernetes/kubernetes 1.36.5 github-releases",
    "k8s/argocd/version: argo-cd 9.1.4 helm https://argoproj.github.io/argo-helm",
    "k8s/cert-manager/version: quay.io/jetstack/charts/cert-manager v1.19.1 docker",
    "k8s/cilium/version-staging: cilium 1.19.0 helm https://helm.cilium.io",
    "k8s/cilium/version: cilium 1.18.4 helm https://helm.cilium.io",
    "talos/version: siderolabs/talos v1.14.3 github-releases",
];

fn extracted(home: &Path) -> BTreeSet<String> {
    let mut renovate = program("renovate", home);
    renovate
        .current_dir(home.join("site"))
        .args(["--platform=local", "--dry-run=extract"]);
    renovate
        .env("LOG_FORMAT", "json")
        .env("RENOVATE_BASE_DIR", home.join("work"));
    let log = renovate
        .env("RENOVATE_CONFIG_FILE", home.join("config.json"))
        .succeed();
    let mut lines = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let files = lines
        .find(|line| line["packageFiles"].is_object())
        .expect(&log)["packageFiles"]["regex"]
        .take();
    let mut found = BTreeSet::new();
    for file in files.as_array().unwrap() {
        for it in file["deps"].as_array().unwrap() {
            let words = [
                &it["depName"],
                &it["currentValue"],
                &it["datasource"],
                &it["registryUrls"][0],
            ];
            let words = Vec::from_iter(words.into_iter().filter_map(Value::as_str)).join(" ");
            found.insert(format!(
                "{}: {}",
                file["packageFile"].as_str().unwrap(),
                words.trim_end_matches('/')
            ));
        }
    }
    found
}

#[test]
#[ignore = "interop"]
fn renovate_accepts_the_config_and_extracts_every_version_of_the_example() {
    let dir = TempDir::new().unwrap();
    let (home, site) = (dir.path(), dir.path().join("site"));
    program("cp", home)
        .arg("-r")
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/site"))
        .arg(".")
        .succeed();
    std::fs::write(home.join("config.json"), "{}").unwrap();
    assert!(
        kedge(home)
            .args(["-C", "site", "renovate"])
            .succeed()
            .ends_with("up to date: Renovate sees 7 versions.\n")
    );
    program("renovate-config-validator", home)
        .current_dir(&site)
        .arg("--strict")
        .succeed();

    // As editors and people leave them.
    std::fs::write(
        site.join("talos/version"),
        "\u{feff}# Was v1.13.2\r\nv1.14.3\r\n",
    )
    .unwrap();
    std::fs::write(site.join("k8s/argocd/version"), "9.1.4").unwrap();
    assert_eq!(
        kedge(home).args(["-C", "site", "validate"]).run().stderr,
        ""
    );
    assert_eq!(extracted(home), VERSIONS.map(String::from).into());
}
