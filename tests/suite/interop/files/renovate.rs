//! Renovate's configs: presets, path filters and rules.

use kedge_model::{Pin, Tree, Upstream};
use kedge_spec::renovate::{self, Existing, Versions};
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_agreement, seeded};
use crate::support::programs::{Run, program};

const CASES: usize = 60;
const FOLDERS: [&str; 4] = ["", "", "envs/test/", ".infra/"];
/// The file that the user's own manager reads.
const TOOLS: &str = "tools.txt";
#[rustfmt::skip]
const PATHS: [&str; 16] = [
    "talos", "talos/**", "**/talos/**", "**/version", "k8s/*", "**/k8s/*/version", "**", "!**/k8s/**",
    "./talos/**", "**/{talos,kube}/*", "**/@(talos|k8s)/**", "**/!(talos)/version", "**/TALOS/**",
    "envs/**", "talos/version", "**/k[0-9]s/**",
];
#[rustfmt::skip]
const PRESETS: [&str; 9] = [
    "config:recommended", "config:base", ":ignoreModulesAndTests", ":includeNodeModules",
    "default:ignoreModulesAndTests", ":disableRenovate", ":enableRenovate", "docker:disable",
    "security:only-security-updates",
];
#[rustfmt::skip]
const MATCHERS: [(&str, &[&str]); 11] = [
    ("matchDepNames", &["app", "siderolabs/*", "!app", "/^KUBERNETES/i", "*"]),
    ("matchPackageNames", &["siderolabs/kubelet", "siderolabs/**", "!/talos$/", "APP"]),
    ("matchPackagePatterns", &["^sidero", "*"]),
    ("matchPackagePrefixes", &["siderolabs", "ap"]),
    ("excludePackageNames", &["app"]),
    ("matchDatasources", &["docker", "helm"]),
    ("matchManagers", &["custom.regex", "regex", "helmv3"]),
    ("matchFileNames", &PATHS),
    ("matchCurrentValue", &["/^v/"]),
    ("matchUpdateTypes", &["major"]),
    ("matchDepTypes", &["dev"]),
];

fn pins() -> [Pin; 3] {
    let chart = Upstream::Repository {
        url: "https://charts.example".into(),
        chart: "app".into(),
    };
    [
        ("k8s/app/version", "1.2.3", chart),
        ("kube/version", "1.36.5", Upstream::Kubernetes),
        ("talos/version", "v1.14.3", Upstream::Talos),
    ]
    .map(|(path, version, upstream)| Pin {
        path: path.into(),
        key: None,
        version: version.into(),
        upstream,
        only_for: None,
    })
}

fn some(random: &mut Xoshiro256PlusPlus, choices: &[&str]) -> Value {
    let count = random.random_range(1..3);
    (0..count)
        .map(|_| *choices.choose(random).unwrap())
        .collect()
}

fn rule(random: &mut Xoshiro256PlusPlus) -> Value {
    let mut rule = json!({"enabled": random.random_bool(0.25)});
    for _ in 0..random.random_range(1..3) {
        let (key, choices) = MATCHERS.choose(random).unwrap();
        rule[key] = match *key {
            "matchCurrentValue" => json!(choices[0]),
            _ => some(random, choices),
        };
    }
    rule
}

fn config(random: &mut Xoshiro256PlusPlus) -> Value {
    let mut config = json!({});
    for _ in 0..random.random_range(1..4) {
        match random.random_range(0..11) {
            0 | 1 => config["extends"] = some(random, &PRESETS),
            2 => config["ignorePresets"] = some(random, &PRESETS),
            3 => config["ignorePaths"] = some(random, &PATHS),
            4 => config["includePaths"] = some(random, &PATHS),
            5 => config["regex"] = json!({"ignorePaths": some(random, &PATHS)}),
            6 => config["regex"] = json!({"includePaths": some(random, &PATHS)}),
            7 => {
                config["ignoreDeps"] =
                    some(random, &["app", "siderolabs/kubelet", "siderolabs/talos"])
            }
            _ => config["packageRules"] = json!([rule(random), rule(random)]),
        }
    }
    let key = ["regexManagers", "customManagers"].choose(random).unwrap();
    config[key] = json!([{
        "fileMatch": [TOOLS],
        "matchStrings": ["(?<currentValue>.+)"],
        "depNameTemplate": "tool",
        "datasourceTemplate": "github-releases",
    }]);
    config
}

/// For each config, the files in which Renovate would look a version up.
fn seen_by_renovate(cases: &[Value]) -> Vec<Vec<String>> {
    let home = TempDir::new().unwrap();
    let renovate = which::which("renovate").unwrap().canonicalize().unwrap();
    std::fs::write(home.path().join("seen.mjs"), include_str!("renovate.mjs")).unwrap();
    std::fs::write(home.path().join("cases.json"), json!(cases).to_string()).unwrap();
    let printed = program("node", home.path())
        .arg("seen.mjs")
        .arg(renovate.parent().unwrap())
        .arg("cases.json")
        .succeed();
    serde_json::from_str(printed.lines().last().unwrap()).unwrap()
}

#[test]
#[ignore = "interop"]
fn kedge_says_what_renovate_sees_and_the_users_manager_sees_what_it_did() {
    let (mut random, pins) = (seeded(), pins());
    let mut tree = Tree::default();
    for pin in &pins {
        tree.insert(&pin.path, pin.version.clone());
    }
    let (mut cases, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..CASES {
        let folder = *FOLDERS.choose(&mut random).unwrap();
        let versions = Versions {
            pins: &pins,
            folder,
        };
        let before = config(&mut random);
        let after = renovate::updated(Some(before.clone()), versions);
        let existing = Existing {
            path: "renovate.json",
            content: after.to_string().into(),
        };
        let missed = renovate::missed_versions(Some(&existing), versions, &tree);
        let mut files = json!({TOOLS: "1.0.0"});
        let mut seen = Vec::new();
        for pin in &pins {
            let path = format!("{folder}{}", pin.path);
            files[&path] = json!(pin.version);
            if missed.iter().all(|it| it.file.as_ref() != Some(&pin.path)) {
                seen.push(path);
            }
        }
        cases.extend([before, after].map(|config| json!({"config": config, "files": files})));
        expected.push(seen);
    }
    let seen = seen_by_renovate(&cases);
    let mut disagreements = Vec::new();
    for (case, mut ours) in expected.iter().cloned().enumerate() {
        let (before, after) = (&seen[2 * case], &seen[2 * case + 1]);
        ours.extend(before.iter().cloned());
        ours.sort();
        if ours != *after {
            disagreements.push(format!(
                "{}\nkedge: {ours:?}\nRenovate: {after:?}",
                cases[2 * case]
            ));
        }
    }
    let with_a_hidden_version = expected.iter().filter(|seen| seen.len() < pins.len());
    assert_agreement(&disagreements, with_a_hidden_version.count(), CASES);
}
