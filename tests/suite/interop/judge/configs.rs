//! The configs that kedge generates and renders.

use std::path::PathBuf;

use chrono::Utc;
use kedge_machineconfig::{Bundle, Inputs, ServiceAccountKey, generate};
use kedge_model::{Role, Version};
use kedge_sim::{Settings, Simulator};
use kedge_sys::clock::Clock;

use super::{Judge, MINORS, NEWEST, assert_none, patch_cases};
use crate::interop::machineconfig::differential::disagreements;
use crate::scenario::examples::{FOLDER, on_loopback};
use crate::support::configs::{CONTRACTS, ROLES, inputs, render_with, shown, text};
use crate::support::secrets::Vault;

/// Each role in each contract that a release reads.
fn nodes_on(talos: u64) -> impl Iterator<Item = Inputs> {
    let contracts = CONTRACTS.filter(move |contract| *contract <= talos);
    contracts.flat_map(move |contract| {
        ROLES.map(|role| Inputs {
            talos: Version::new(1, talos, 0),
            ..inputs(contract, role)
        })
    })
}

fn differences(judge: &mut Judge, inputs: &Inputs, ours: &str) -> Vec<String> {
    let name = format!("{} {} on {}: ", inputs.contract, inputs.role, inputs.talos);
    disagreements(&name, &shown(ours), &shown(&judge.generate(inputs)))
}

#[test]
#[ignore = "interop"]
fn every_contract_is_generated_as_talos_generates_it() {
    let mut found = Vec::new();
    for talos in MINORS {
        let mut judge = Judge::of(talos);
        for inputs in nodes_on(talos) {
            for host in ["198.51.100.10", "[2001:db8::10]", "api.example"] {
                let inputs = Inputs {
                    endpoint: format!("https://{host}:6443"),
                    ..inputs.clone()
                };
                let ours = text(&generate(&inputs, &judge.bundle).unwrap());
                found.extend(differences(&mut judge, &inputs, &ours));
            }
        }
    }
    assert_none(&found);
}

#[test]
#[ignore = "interop"]
fn every_release_takes_every_contract_with_each_of_kedges_own_settings() {
    let variants: [fn(Inputs) -> Inputs; 4] = [
        |plain| plain,
        |plain| Inputs {
            workloads_on_control_planes: true,
            ..plain
        },
        |plain| Inputs {
            has_boot_address: false,
            ..plain
        },
        |plain| Inputs {
            vip: None,
            is_metal: true,
            is_nocloud: false,
            has_boot_address: false,
            ..plain
        },
    ];
    let bundle = Bundle::generate(Utc::now(), ServiceAccountKey::Rsa4096);
    let mut found = Vec::new();
    for talos in MINORS {
        let mut judge = Judge::with_bundle(talos, bundle.clone());
        for inputs in nodes_on(talos).flat_map(|plain| variants.map(|vary| vary(plain.clone()))) {
            let config = render_with(&inputs, &bundle, &[]).unwrap().config;
            let verdict = judge.validate(&text(&config));
            if verdict != Ok(Vec::new()) {
                found.push(format!("{inputs:?}: {verdict:?}"));
            }
        }
    }
    assert_none(&found);
}

#[test]
#[ignore = "interop"]
fn every_node_of_the_examples_has_a_valid_config() {
    let vault = Vault::new();
    let simulator = Simulator::new(Settings::default(), Clock::System);
    let mut judge = Judge::of(NEWEST);
    let mut nodes = 0;
    for folder in std::fs::read_dir(FOLDER).unwrap() {
        let folder = folder.unwrap().path();
        if !folder.is_dir() {
            continue;
        }
        let example = folder.file_name().unwrap().to_str().unwrap();
        let site = tempfile::tempdir().unwrap();
        let files = on_loopback(example, &simulator, &vault.keys);
        kedge::source::create_files(site.path(), &files).unwrap();
        let tree = kedge::source::working_tree(site.path()).unwrap();
        let desired = kedge_spec::load(&tree, &vault.keys).unwrap();
        for cluster in desired.clusters.values() {
            assert_eq!(cluster.talos.minor().minor, NEWEST, "{example}");
            for node in &cluster.nodes {
                let verdict = judge.validate(&text(&node.config));
                assert_eq!(verdict, Ok(Vec::new()), "{example}: {}", node.name);
                nodes += 1;
            }
        }
    }
    assert!(nodes > 20, "only {nodes} nodes");
}

/// Lays each named patch over every contract, on every release. Whatever kedge renders must be valid.
pub fn assert_renders_are_valid(patches: &[(String, String)]) {
    let mut found = Vec::new();
    let mut rendered = 0;
    for talos in MINORS {
        let mut judge = Judge::of(talos);
        for inputs in nodes_on(talos) {
            for (name, patch) in patches {
                let Ok(ours) = render_with(&inputs, &judge.bundle, &[patch]) else {
                    continue;
                };
                rendered += 1;
                if let Err(refusal) = judge.validate(&text(&ours.config)) {
                    let Inputs { contract, role, .. } = inputs;
                    found.push(format!(
                        "{name}, {contract} {role} on 1.{talos}: {refusal:?}"
                    ));
                }
            }
        }
    }
    assert_none(&found);
    assert!(rendered > 10 * patches.len(), "only {rendered} configs");
}

#[test]
#[ignore = "interop"]
fn what_kedge_renders_from_the_recorded_patches_is_valid() {
    let patch = |case: PathBuf| {
        let text = std::fs::read_to_string(case.join("patch.yaml")).unwrap();
        (case.file_name().unwrap().display().to_string(), text)
    };
    assert_renders_are_valid(&Vec::from_iter(patch_cases().into_iter().map(patch)));
}

/// Each is what a slip in a template would give.
#[test]
#[ignore = "interop"]
fn a_planted_fault_is_caught() {
    let mut judge = Judge::of(NEWEST);
    let inputs = inputs(NEWEST, Role::ControlPlane);
    let sound = text(&generate(&inputs, &judge.bundle).unwrap());
    assert_eq!(judge.validate(&sound), Ok(Vec::new()));
    let planted = |right: &str, wrong: &str| {
        assert!(sound.contains(right), "{right}");
        sound.replace(right, wrong)
    };
    for (right, wrong, reason) in [
        ("backendPort:", "backendPorts:", "unknown keys"),
        ("KubePrismConfig", "KubePrism", "not registered"),
        ("type: RBAC", "type: Rbac", "KubeAuthorizerConfig"),
        ("10.96.0.0/12", "10.96.0.0", "10.96.0.0"),
        ("kubelet:v1.32.5", "kubelet:v1.31.5", "too old"),
    ] {
        let refusal = judge.validate(&planted(right, wrong)).unwrap_err();
        assert!(refusal.contains(reason), "{wrong}: {refusal}");
    }

    let valid_but_wrong = planted("workloadIsolation: true", "workloadIsolation: false");
    assert_eq!(judge.validate(&valid_but_wrong), Ok(Vec::new()));
    let found = differences(&mut judge, &inputs, &valid_but_wrong);
    assert!(
        found.len() == 1 && found[0].contains("workloadIsolation"),
        "{found:?}"
    );
}
