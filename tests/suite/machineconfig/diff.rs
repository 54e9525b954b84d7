//! Comparing configs by meaning.

use std::collections::BTreeMap;

use kedge_base::yaml::{Node, Value};
use kedge_machineconfig::Effect::{Immediate, Network, Reboot};
use kedge_machineconfig::{Bundle, Config, Patch};
use kedge_model::Minor;
use kedge_model::Role::{ControlPlane, Worker};

use crate::support::configs::{CONTRACTS, config, inputs, parsed, text};

pub fn live(text: &str) -> Config {
    Config::parse(text.as_bytes()).unwrap()
}

pub fn plain_patch(text: &str) -> Patch {
    Patch::new("p.yaml", parsed(text)).unwrap()
}

pub fn with_patches(contract: u64, patches: &[Patch]) -> Config {
    let secrets = BTreeMap::from([("s".to_owned(), "MARKER".into())]);
    let inputs = inputs(contract, Worker);
    let patches = Vec::from_iter(patches);
    kedge_machineconfig::render(&inputs, &Bundle::placeholder(), None, &patches, &secrets)
        .unwrap()
        .config
}

pub fn lines(wanted: &Config, old: &Config) -> Vec<String> {
    let side = |side: Option<String>| side.unwrap_or("-".into());
    let differences = wanted.diff(old, Minor::v1(14)).into_iter();
    differences
        .map(|found| {
            format!(
                "{}: {} → {}",
                found.path,
                side(found.live),
                side(found.wanted)
            )
        })
        .collect()
}

fn reverse_keys(node: &mut Node) {
    if let Value::Map(map) = &mut node.value {
        map.reverse();
        for node in map.values_mut() {
            reverse_keys(node);
        }
    }
}

#[test]
fn r22_comments_layout_and_order_are_no_difference() {
    for contract in CONTRACTS {
        let wanted = config(contract, ControlPlane, &[]);
        let mut documents = parsed(&text(&wanted));
        for document in &mut documents {
            reverse_keys(document);
        }
        let rewritten: String = documents
            .iter()
            .rev()
            .map(|node| format!("---\n# a comment\n{}\n", node.expose_json()))
            .collect();
        assert_eq!(wanted.diff(&live(&rewritten), Minor::v1(contract)), []);
        assert_eq!(wanted.digest(), live(&rewritten).digest());
    }
}

#[test]
fn r22_spellings_of_one_value_are_equal_but_absent_is_not_false() {
    let same = |a: &str, b: &str| {
        let a = live(&format!("machine: {a}"));
        let b = live(&format!("machine: {b}"));
        assert_eq!(
            a.diff(&b, Minor::v1(12)).is_empty(),
            a.digest() == b.digest()
        );
        a == b
    };
    assert!(same(
        "{time: {bootTimeout: 90s, servers: []}}",
        "{time: {bootTimeout: 1m30s}, certSANs: []}"
    ));
    assert!(same(
        "{sysctls: {a: 1}, files: [{permissions: 0o644}]}",
        "{sysctls: {a: '1'}, files: [{permissions: 420}]}"
    ));
    assert!(!same("{time: {disabled: false}}", "{time: {}}"));
    assert!(!same("{time: {}}", "{}"));
    assert!(!same("{certSANs: [a, b]}", "{certSANs: [b, a]}"));
    assert!(!same(
        "{kubelet: {extraConfig: {a: 1}}}",
        "{kubelet: {extraConfig: {a: '1'}}}"
    ));
    assert!(!same("{novel: 1}", "{novel: 2}"));
}

#[test]
fn differences_are_listed_by_field() {
    let before = config(
        12,
        Worker,
        &[
            "machine: {nodeLabels: {zone: a}, certSANs: [x], network: {interfaces: [{interface: eth0, mtu: 1500}]}}",
            "{apiVersion: v1alpha1, kind: DummyLinkConfig, name: old}",
        ],
    );
    let after = config(
        12,
        Worker,
        &[
            "machine: {nodeLabels: {zone: b, rack: ''}, certSANs: [x, y], network: {interfaces: [{interface: eth0}]}}",
            "machine: {files: [{path: /var/a, content: hello, op: create, permissions: 0o644}]}",
            "{apiVersion: v1alpha1, kind: LinkConfig, name: eth1, mtu: 9000}",
        ],
    );
    let lines = after.diff(&before, Minor::v1(12)).into_iter().map(|found| {
        let side = |side: Option<String>| side.unwrap_or("-".into());
        format!(
            "{}: {} → {} ({:?})\n",
            found.path,
            side(found.live),
            side(found.wanted),
            found.effect
        )
    });
    insta::assert_snapshot!(lines.collect::<String>());
}

#[test]
fn the_effect_depends_on_the_running_release() {
    let modules = |list| format!("machine: {{kernel: {{modules: {list}}}}}");
    let cases = [
        (
            "machine: {}".into(),
            "machine: {nodeLabels: {a: b}}".into(),
            [Immediate, Immediate],
        ),
        (
            "machine: {}".into(),
            "machine: {features: {kubePrism: {port: 1}}}".into(),
            [Immediate, Immediate],
        ),
        (
            "machine: {}".into(),
            "machine: {sysctls: {net.ipv4.ip_forward: 0}}".into(),
            [Network, Network],
        ),
        (
            "machine: {}".into(),
            "machine: {env: {A: b}}".into(),
            [Reboot, Reboot],
        ),
        (
            "machine: {}".into(),
            "machine: {udev: {rules: [a]}}".into(),
            [Reboot, Immediate],
        ),
        (
            "cluster: {}".into(),
            "cluster: {etcd: {extraArgs: {a: b}}}".into(),
            [Reboot, Reboot],
        ),
        (
            modules("[{name: a}]"),
            modules("[{name: a}, {name: b}]"),
            [Immediate, Immediate],
        ),
        (
            modules("[{name: a}, {name: b}]"),
            modules("[{name: a}]"),
            [Immediate, Reboot],
        ),
        (
            modules("[{name: a}]"),
            modules("[{name: a, parameters: [x]}]"),
            [Immediate, Reboot],
        ),
    ];
    for (before, after, expected) in cases {
        let effect = |running| {
            live(&after)
                .diff(&live(&before), Minor::v1(running))
                .iter()
                .map(|found| found.effect)
                .max()
        };
        assert_eq!([effect(13), effect(14)], expected.map(Some), "{after}");
    }
}
