//! Real Renovate on stages that have versions of their own.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::renovate::{package_files, repository};
use crate::support::programs::{Run, kedge, program};
use crate::support::web::Receiver;

#[test]
#[ignore = "interop"]
fn each_stage_gets_a_pull_request_of_its_own() {
    let registry = Receiver::replying(|request| match request.path.split('?').next().unwrap() {
        "/v2/siderolabs/kubelet/tags/list" => Some((200, json!({"tags": ["v1.36.5", "v1.36.6"]}))),
        "/v2/siderolabs/talos/tags/list" => Some((200, json!({"tags": ["v1.14.3", "v1.14.4"]}))),
        "/v2/" => None,
        _ => Some((404, json!({}))),
    });
    let dir = repository("site", "");
    let (home, site) = (dir.path(), dir.path().join("site"));
    let read = |path: &str| std::fs::read_to_string(site.join(path)).unwrap();
    let write = |path: &str, text: &str| std::fs::write(site.join(path), text).unwrap();
    write("talos/version-staging", "v1.14.3\n");
    let staging = read("clusters/staging.yaml").replace("talos/version", "talos/version-staging");
    write("clusters/staging.yaml", &staging);
    kedge(home).args(["-C", "site", "renovate"]).succeed();
    program("renovate-config-validator", home)
        .current_dir(&site)
        .arg("--strict")
        .succeed();

    // The charts are not looked up, and the images are on loopback.
    let text = read("renovate.json").replace("https://ghcr.io", &registry.url);
    let mut config: Value = serde_json::from_str(&text).unwrap();
    let managers = config["customManagers"].as_array_mut().unwrap();
    managers.retain(|manager| manager["registryUrlTemplate"] == *registry.url);
    write("renovate.json", &config.to_string());

    let mut branches = BTreeMap::<_, BTreeSet<_>>::new();
    for file in package_files(home, "lookup").as_array().unwrap() {
        for update in file["deps"][0]["updates"].as_array().unwrap() {
            let text = |value: &Value| value.as_str().unwrap().to_owned();
            let files = branches.entry(text(&update["branchName"])).or_default();
            files.insert(text(&file["packageFile"]));
        }
    }
    assert_eq!(
        json!(branches),
        json!({
            "renovate/prod-kubernetes-kubernetes-1.36.x": ["clusters/prod.yaml"],
            "renovate/prod-siderolabs-talos-1.14.x": ["talos/version"],
            "renovate/staging-kubernetes-kubernetes-1.36.x": ["clusters/staging.yaml"],
            "renovate/staging-siderolabs-talos-1.14.x": ["talos/version-staging"],
        })
    );
}
