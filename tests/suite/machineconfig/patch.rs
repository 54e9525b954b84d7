//! `kedge patch`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use kedge_base::yaml::{self, Node};
use kedge_machineconfig::{Bundle, Patch, merge_like_talosctl};
use kedge_model::{Minor, Role};
use proptest::prelude::{ProptestConfig, Strategy, prop, prop_assert, prop_assert_eq, prop_oneof};
use proptest::sample::select;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use serde_json::{Value, json};

use crate::support::configs::{config, inputs, parsed, shown, text};
use crate::support::programs::{Ran, Run, kedge};

#[test]
fn every_recorded_case_comes_out_as_with_talosctl() {
    let reasons = [
        ("merge type mismatch", "type mismatch"),
        ("lookup failed", "it is not there"),
        ("cannot delete an inner key", "inside a list item"),
        ("unknown keys", "unknown key"),
        ("duplicate document", "duplicate document"),
        ("doc is missing path", "its parent is missing"),
        ("not supported for multi-document", "several documents"),
    ];
    let cases =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/patch-cases")).unwrap();
    let cases: Vec<_> = cases
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
        .collect();
    assert_eq!(cases.len(), 24);
    for case in cases {
        let ran = kedge(&case)
            .args(["patch", "base.yaml", "patch.yaml"])
            .run();
        if let Ok(expected) = fs::read_to_string(case.join("expected.yaml")) {
            assert_eq!(
                shown(&ran.stdout),
                shown(&expected),
                "{case:?}: {}",
                ran.stderr
            );
            continue;
        }
        let theirs = fs::read_to_string(case.join("error.txt")).unwrap();
        let (_, ours) = reasons
            .iter()
            .find(|(words, _)| theirs.contains(words))
            .expect(&theirs);
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(1), ""), "{case:?}");
        assert!(
            ran.stderr.contains(ours) && ran.stderr.contains("patch.yaml:"),
            "{case:?}: {}",
            ran.stderr
        );
    }
}

fn patch(base: &str, patch: &str, flags: &[&str]) -> Ran {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("base.yaml"), base).unwrap();
    fs::write(home.path().join("patch.yaml"), patch).unwrap();
    kedge(home.path())
        .args(["patch", "base.yaml", "patch.yaml"])
        .args(flags)
        .run()
}

#[test]
fn json_is_the_same_documents_and_line_endings_do_not_matter() {
    let base = text(&config(12, Role::Worker, &[]));
    let clean = patch(
        &base,
        "machine:\n  files:\n    - content: |\n        a\n        b\n      path: /var/a\n",
        &[],
    );
    let saved = "\u{feff}machine:\r\n  files:\r\n    - content: |\r\n        a\r\n        b\r\n      path: /var/a";
    let json: Value = serde_json::from_str(&patch(&base, saved, &["--json"]).stdout).unwrap();
    assert_eq!(json, shown(&clean.stdout));
    assert_eq!(json[0]["machine"]["files"][0]["content"], "a\nb\n");
}

#[test]
fn the_base_decides_whose_rules_apply_unless_told() {
    let repeated = "machine: {certSANs: [a]}\n---\nmachine: {certSANs: [b]}";
    let [old, new] = [12, 14].map(|contract| text(&config(contract, Role::Worker, &[])));
    assert_eq!(patch(&old, repeated, &[]).code, Some(1));
    for ran in [
        patch(&new, repeated, &[]),
        patch(&old, repeated, &["--talos", "1.14"]),
    ] {
        assert_eq!(
            shown(&ran.stdout)[0]["machine"]["certSANs"],
            json!(["a", "b"])
        );
    }
}

#[test]
fn an_empty_base_is_refused() {
    let ran = patch("# nothing\n", "machine: {certSANs: [a]}", &[]);
    assert_eq!(
        (ran.code, ran.stderr.as_str()),
        (Some(1), "error: base.yaml: is empty\n")
    );
}

#[test]
fn the_kinds_of_1_14_merge_by_their_own_rules() {
    let cases = [
        (
            "KubeNetworkConfig",
            "podSubnets: [10.1.0.0/16]",
            "podSubnets: [10.2.0.0/16]",
            "podSubnets: [10.2.0.0/16]",
        ),
        (
            "KubeAuditPolicyConfig",
            "configuration: {a: 1}",
            "configuration: {b: 2}",
            "configuration: {b: 2}",
        ),
        (
            "KubeletConfig",
            "config: {a: [1]}",
            "config: {a: [2]}",
            "config: {a: [1, 2]}",
        ),
        (
            "KubeAPIServerConfig",
            "extraArgs: {a: [x], b: y}",
            "extraArgs: {a: [z], b: ''}",
            "extraArgs: {a: [z], b: ''}",
        ),
        (
            "ImageVerificationConfig",
            "rules: [{image: a, skip: true}, {image: b, skip: true}]",
            "rules: [{image: a, deny: true}]",
            "rules: [{image: a, deny: true}, {image: b, skip: true}]",
        ),
    ];
    for (kind, old, new, expected) in cases {
        let document = |body| parsed(&format!("apiVersion: v1alpha1\nkind: {kind}\n{body}"));
        let patch = Patch::verbatim("patch.yaml", document(new)).unwrap();
        let (merged, _) =
            merge_like_talosctl("base.yaml", document(old), &[patch], Some(Minor::v1(14))).unwrap();
        let key = old.split(':').next().unwrap();
        assert_eq!(
            merged[0].expose_json()[key],
            shown(expected)[0][key],
            "{kind}"
        );
    }
}

fn any_value() -> impl Strategy<Value = Value> {
    let words = |words: &'static str| select(words.split(' ').collect::<Vec<_>>());
    let key = words(
        "machine cluster network interfaces interface vlans vlanId deviceSelector kubelet extraConfig extraArgs install \
         ca crt name kind provisioning maxSize diskSelector match interval endpoint $patch ${kedge:node.name} 0 é",
    );
    let leaf = prop_oneof![
        words("delete eth0 10GB 99999999999h 50% 1.2.3.4/33 ${kedge: ${kedge:secret:a} ${kedge:node.role} é  -")
            .prop_map(Value::from),
        select(vec![json!(null), json!(true), json!(0), json!(-1), json!(1.5), json!(u64::MAX), json!([]), json!({})]),
    ];
    leaf.prop_recursive(5, 24, 3, move |inner| {
        let map =
            prop::collection::vec((key.clone(), inner.clone()), 1..4).prop_map(Value::from_iter);
        prop_oneof![3 => map, 1 => prop::collection::vec(inner, 1..3).prop_map(Value::from)]
    })
}

fn any_document() -> impl Strategy<Value = Value> {
    let kinds = select(vec![
        "VolumeConfig",
        "UnattendedInstallConfig",
        "KubeClusterConfig",
        "KubeletConfig",
        "Novel",
    ]);
    let verbs = select(vec!["add", "remove", "replace", "move", "copy", "test"]);
    let paths = || {
        select(vec![
            "/",
            "/machine",
            "/machine/certSANs/-",
            "/machine/certSANs/-9",
            "/machine/ca",
            "/kind",
            "é",
        ])
    };
    prop_oneof![
        any_value(),
        any_value().prop_map(|value| json!({"machine": value})),
        any_value().prop_map(|value| json!({"machine": {"kubelet": {"extraConfig": {"a": value}}}})),
        (kinds, any_value()).prop_map(|(kind, value)| {
            let fields = value.as_object().cloned().unwrap_or_default();
            Value::from_iter(
                fields.into_iter().chain([("apiVersion".into(), json!("v1alpha1")), ("kind".into(), json!(kind))]),
            )
        }),
        (verbs, paths(), paths(), any_value())
            .prop_map(|(op, path, from, value)| json!([{"op": op, "path": path, "from": from, "value": value}])),
    ]
}

#[test]
fn no_patch_panics_and_whatever_renders_reads_back_the_same() {
    let settings = ProptestConfig {
        cases: 1500,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let mut runner =
        TestRunner::new_with_rng(settings, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let cases = (
        select(vec![(11, 11), (12, 12), (14, 14), (14, 15)]),
        prop::collection::vec(any_document(), 1..3),
    );
    let rendered = std::cell::Cell::new(0);
    let outcome = runner.run(&cases, |((contract, talos), documents)| {
        let inputs = kedge_machineconfig::Inputs {
            talos: inputs(talos, Role::Worker).talos,
            ..inputs(contract, Role::Worker)
        };
        let patches = documents
            .into_iter()
            .filter_map(|document| Patch::new("p", vec![Node::from(document)]).ok());
        let patches: Vec<_> = patches.collect();
        let secrets = BTreeMap::from([("a".to_owned(), "hidden".into())]);
        let patches = Vec::from_iter(&patches);
        if let Ok(done) =
            kedge_machineconfig::render(&inputs, &Bundle::placeholder(), None, &patches, &secrets)
        {
            rendered.set(rendered.get() + usize::from(!patches.is_empty()));
            let read_back = kedge_machineconfig::Config::from_documents(
                yaml::documents(&text(&done.config)).unwrap(),
            );
            prop_assert_eq!(done.config.diff(&read_back, inputs.contract), []);
            prop_assert!(!done.config.redacted().contains("hidden"));
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(
        rendered.get() > 100,
        "only {} patches rendered",
        rendered.get()
    );
}
