//! Real Renovate on the example site, without a network.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::scenario::examples::FOLDER as EXAMPLES;
use crate::support::programs::{Run, kedge, program};
use crate::support::web::Receiver;

const VERSIONS: [&str; 7] = [
    "clusters/prod.yaml: kubernetes/kubernetes 1.36.5 docker https://ghcr.io",
    "clusters/staging.yaml: kubernetes/kubernetes 1.36.5 docker https://ghcr.io",
    "k8s/argocd/version: argo-cd 9.1.4 helm https://argoproj.github.io/argo-helm",
    "k8s/cert-manager/version: quay.io/jetstack/charts/cert-manager v1.19.1 docker",
    "k8s/cilium/version-staging: cilium 1.19.0 helm https://helm.cilium.io",
    "k8s/cilium/version: cilium 1.18.4 helm https://helm.cilium.io",
    "talos/version: siderolabs/talos v1.14.3 docker https://ghcr.io",
];

/// A repository `site`, with that example in `folder`.
pub fn repository(example: &str, folder: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    let target = home.path().join("site").join(folder);
    std::fs::create_dir_all(&target).unwrap();
    program("cp", home.path())
        .arg("-rT")
        .arg(Path::new(EXAMPLES).join(example))
        .arg(target)
        .succeed();
    std::fs::write(home.path().join("config.json"), "{}").unwrap();
    home
}

/// What the regex managers found, by the end of that stage.
pub fn package_files(home: &Path, stage: &str) -> Value {
    let log = program("renovate", home)
        .current_dir(home.join("site"))
        .args(["--platform=local", &format!("--dry-run={stage}")])
        .env("LOG_FORMAT", "json")
        .env("LOG_LEVEL", "debug")
        .env("RENOVATE_BASE_DIR", home.join("work"))
        .env("RENOVATE_CONFIG_FILE", home.join("config.json"))
        .succeed();
    let mut lines = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let files = lines.find_map(|line| match line["msg"].as_str()? {
        "Extracted dependencies" => Some(line["packageFiles"]["regex"].clone()),
        "packageFiles with updates" => Some(line["config"]["regex"].clone()),
        _ => None,
    });
    files.expect(&log)
}

fn extracted(home: &Path) -> BTreeSet<String> {
    let files = package_files(home, "extract");
    let mut found = BTreeSet::new();
    for file in files.as_array().into_iter().flatten() {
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
    let dir = repository("site", "");
    let (home, site) = (dir.path(), dir.path().join("site"));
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

#[test]
#[ignore = "interop"]
fn a_site_in_a_folder_that_the_recommended_preset_ignores_is_seen() {
    let dir = repository("site", "envs/test");
    let (home, root) = (dir.path(), dir.path().join("site"));
    let kedge = |command| kedge(home).args(["-C", "site/envs/test", command]).run();
    std::fs::remove_file(root.join("envs/test/renovate.json")).unwrap();
    program("git", &root).arg("init").succeed();
    program("git", &root).args(["add", "."]).succeed();
    assert!(kedge("renovate").stdout.ends_with("sees 7 versions.\n"));
    program("git", &root).args(["add", "."]).succeed();
    program("renovate-config-validator", &root)
        .arg("--strict")
        .succeed();
    let versions = VERSIONS.map(|version| format!("envs/test/{version}"));
    assert_eq!(extracted(home), versions.into());

    let file = root.join("renovate.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    config.as_object_mut().unwrap().remove("regex").unwrap();
    std::fs::write(file, config.to_string()).unwrap();
    assert_eq!(extracted(home), BTreeSet::new());
    assert_eq!(kedge("validate").stderr.matches("would not see").count(), 7);
}

#[test]
#[ignore = "interop"]
fn without_a_token_it_offers_only_what_has_an_image_and_a_minor_at_a_time() {
    let registry = Receiver::replying(|request| {
        let tags = match request.path.split('?').next().unwrap() {
            "/v2/siderolabs/kubelet/tags/list" => {
                "v1.36.5 v1.36.6 v1.36.6-fat v1.36.7-slim v1.37.0 v1.37.1-rc.0 v1.38.0"
            }
            "/v2/siderolabs/talos/tags/list" => {
                "v1.14.3 v1.14.4 v1.14.4-2-gabcdef0 v1.15.0-beta.1 v1.15.0 v1.16.0 latest"
            }
            "/v2/" => return None,
            _ => return Some((404, json!({}))),
        };
        Some((200, json!({"tags": Vec::from_iter(tags.split(' '))})))
    });
    let dir = repository("site", "");
    let (home, file) = (dir.path(), dir.path().join("site/renovate.json"));
    // The charts are not looked up, and the images are on loopback.
    let text = std::fs::read_to_string(&file).unwrap();
    let mut config: Value =
        serde_json::from_str(&text.replace("https://ghcr.io", &registry.url)).unwrap();
    let managers = config["customManagers"].as_array_mut().unwrap();
    managers.retain(|manager| manager["registryUrlTemplate"] == *registry.url);
    std::fs::write(file, config.to_string()).unwrap();

    let mut offers = BTreeSet::new();
    for file in package_files(home, "lookup").as_array().unwrap() {
        for update in file["deps"][0]["updates"].as_array().unwrap() {
            let words = [&file["packageFile"], &update["newValue"]];
            offers.insert(words.map(|word| word.as_str().unwrap()).join(" "));
        }
    }
    assert_eq!(
        Vec::from_iter(offers),
        [
            "clusters/prod.yaml 1.36.6",
            "clusters/prod.yaml 1.37.0",
            "clusters/staging.yaml 1.36.6",
            "clusters/staging.yaml 1.37.0",
            "talos/version v1.14.4",
            "talos/version v1.15.0",
        ]
    );
}
