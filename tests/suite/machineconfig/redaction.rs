//! What a difference or an error may show of a config.

use std::collections::BTreeMap;

use kedge_base::yaml::{Node, Value};
use kedge_machineconfig::{Bundle, Config, Origin, Patch, ServiceAccountKey};
use kedge_model::Minor;
use kedge_model::Role::{ControlPlane, Worker};

use super::diff::{lines, live, plain_patch, with_patches};
use crate::support::configs::{config, inputs, parsed, render_with, text};

fn encrypted_patch(text: &str) -> Patch {
    Patch::from_origin("p.yaml", parsed(text), Origin::Encrypted).unwrap()
}

fn scalars(node: &Node) -> Vec<String> {
    match &node.value {
        Value::Scalar(scalar) => vec![scalar.text().to_owned()],
        Value::List(items) => items.iter().flat_map(scalars).collect(),
        Value::Map(map) => map.values().flat_map(scalars).collect(),
    }
}

#[test]
fn r23_nothing_of_a_bundle_is_shown_on_either_side() {
    let bundles = [(); 2].map(|()| Bundle::generate(chrono::Utc::now(), ServiceAccountKey::P256));
    for contract in [12, 14] {
        let [one, other] = bundles.each_ref().map(|bundle| {
            render_with(&inputs(contract, ControlPlane), bundle, &[])
                .unwrap()
                .config
        });
        let differences = one.diff(&live(&text(&other)), Minor::v1(contract));
        assert!(differences.len() >= 14);
        assert!(
            differences
                .iter()
                .flat_map(|found| [&found.live, &found.wanted])
                .all(|side| side.as_deref() == Some("(redacted)"))
        );
        let shown = format!(
            "{} {one:?} {bundles:?} {:?}",
            one.redacted(),
            one.identity()
        );
        assert!(!shown.contains("BEGIN") && shown.contains("kube-apiserver:v1.32.5"));
        assert!(
            scalars(&bundles[0].to_node())
                .iter()
                .all(|secret| !shown.contains(secret))
        );
    }
}

#[test]
fn r23_secrets_in_patches_are_hidden_before_and_after_they_change() {
    let rendered = |marker: &str, port: u32| {
        let plain = "machine: {nodeLabels: {open: visible, a: 'x-${kedge:secret:s}'}, certSANs: ['${kedge:secret:s}']}";
        let encrypted = format!(
            "machine: {{nodeAnnotations: {{b: {marker}-2}}, features: {{kubePrism: {{port: {port}}}}}}}\n---\n\
             {{apiVersion: v1alpha1, kind: RegistryMirrorConfig, name: {marker}-3, endpoints: [{{url: 'https://{marker}-4'}}]}}"
        );
        let operations = format!("[{{op: add, path: /machine/sysctls, value: {{c: {marker}-5}}}}]");
        let patches = [
            encrypted_patch(&operations),
            plain_patch(plain),
            encrypted_patch(&encrypted),
        ];
        let secrets = BTreeMap::from([("s".to_owned(), format!("{marker}-1").into())]);
        let inputs = kedge_machineconfig::Inputs {
            talos: inputs(12, Worker).talos,
            ..inputs(11, Worker)
        };
        kedge_machineconfig::render(
            &inputs,
            &Bundle::placeholder(),
            None,
            &patches.each_ref(),
            &secrets,
        )
        .unwrap()
        .config
    };
    let old = rendered("MARKER-old", 41111);
    let new = rendered("MARKER-new", 42222);
    let differences = new.diff(&live(&text(&old)), Minor::v1(12));
    let shown = format!(
        "{differences:#?} {}",
        new.with_installer_image("other").redacted()
    );
    assert!(
        differences.len() >= 6 && shown.contains("visible"),
        "{shown}"
    );
    assert!(
        ["MARKER", "41111", "42222"]
            .iter()
            .all(|secret| !shown.contains(secret)),
        "{shown}"
    );
}

#[test]
fn r23_what_only_the_live_config_has_is_hidden_if_it_could_be_secret() {
    let found = live(
        "
machine:
  env: {A: MARKER}
  files: [{content: MARKER}]
  novel: MARKER
  kubelet: {extraArgs: {api-token: MARKER}}
  install: {extraKernelArgs: ['siderolink.api=https://a.example?jointoken=MARKER']}
  registries: {config: {a.example: {auth: {password: MARKER}}}, mirrors: {b: {endpoints: ['https://u:MARKER@b.example']}}}
cluster: {inlineManifests: [{name: a, contents: MARKER}]}
---
{apiVersion: v1alpha1, kind: Novel, anything: [MARKER]}
---
{apiVersion: v1alpha1, kind: ExtensionServiceConfig, name: a, environment: [A=MARKER]}",
    );
    let shown = format!(
        "{:#?} {}",
        config(12, Worker, &[]).diff(&found, Minor::v1(12)),
        found.redacted()
    );
    assert!(
        !shown.contains("MARKER") && shown.contains("Novel.anything"),
        "{shown}"
    );
}

#[test]
fn r23_errors_never_quote_a_value() {
    let patches = [
        "machine: {features: {kubePrism: {port: MARKER}}, ca: {crt: MARKER!}, type: MARKER}",
        "machine: {files: [{path: MARKER, $patch: delete}]}",
        "machine: {env: {A: '${kedge:MARKER}'}}",
        "{apiVersion: v1alpha1, kind: UserVolumeConfig, name: MARKER}",
        "[{op: MARKER, path: /a}]",
    ];
    for patch in patches {
        let problems =
            render_with(&inputs(12, Worker), &Bundle::placeholder(), &[patch]).unwrap_err();
        assert!(!problems.to_string().contains("MARKER"), "{problems}");
    }
}

#[test]
fn r23_a_refusal_keeps_its_reasons_and_loses_its_values() {
    let refusal = "2 errors occurred:\n\t* invalid token \"abc.\\\"def\"\n\t* no disk\ndiff:\n-  key: c2VjcmV0\n";
    assert_eq!(
        kedge_io::clients::talos::without_values(refusal),
        "2 errors occurred: * invalid token \"…\" * no disk"
    );
}

#[test]
fn a_secret_is_hidden_when_it_comes_and_when_git_has_forgotten_it() {
    let cases = [
        (
            14,
            plain_patch(
                "{apiVersion: v1alpha1, kind: KmsgLogConfig, name: a, url: 'tcp://${kedge:secret:s}.example:1'}",
            ),
        ),
        (
            14,
            plain_patch(
                "{apiVersion: v1alpha1, kind: RegistryMirrorConfig, name: '${kedge:secret:s}'}",
            ),
        ),
        (
            14,
            plain_patch("machine: {certSANs: [open, '${kedge:secret:s}']}"),
        ),
        (
            14,
            encrypted_patch(
                "{apiVersion: v1alpha1, kind: KubeNodeConfig, labels: {MARKER: a, MARKER2: ''}}",
            ),
        ),
        (
            14,
            encrypted_patch(
                "{apiVersion: v1alpha1, kind: KubeletConfig, config: {MARKER: {a: [{MARKER: 41111}]}}}",
            ),
        ),
        (
            14,
            encrypted_patch(
                "{apiVersion: v1alpha1, kind: KubeletConfig, config: {a: [[{MARKER: true}]]}}",
            ),
        ),
        (
            14,
            encrypted_patch("{apiVersion: v1alpha1, kind: KubePrismConfig, port: 41111}"),
        ),
        (
            11,
            encrypted_patch(
                "machine: {registries: {mirrors: {MARKER.example: {endpoints: [x]}}}, env: {MARKER: a}}",
            ),
        ),
        (
            11,
            encrypted_patch(
                "machine: {kubelet: {image: 'MARKER.example/kubelet:v1.32.5'}, sysctls: {41111: a}}",
            ),
        ),
        (
            11,
            encrypted_patch(
                "[{op: add, path: /machine/sysctls, value: {}}, {op: add, path: /machine/sysctls/MARKER, value: a}]",
            ),
        ),
        (
            11,
            plain_patch(
                "[{op: add, path: /machine/env, value: {A: MARKER}}, {op: move, from: /machine/env/A, path: /machine/certSANs/-}]",
            ),
        ),
    ];
    for (number, (contract, patch)) in cases.into_iter().enumerate() {
        let with = with_patches(contract, &[patch]);
        let without = with_patches(contract, &[]);
        let is_revealing =
            |text: &str| text.to_uppercase().contains("MARKER") || text.contains("41111");
        assert!(is_revealing(&text(&with)), "{number}");
        let added = lines(&with, &live(&text(&without)));
        let reverted = lines(&without, &live(&text(&with)));
        let reverted_in_a_pull_request = lines(&without, &with);
        for shown in [
            added,
            reverted,
            reverted_in_a_pull_request,
            vec![with.redacted()],
        ] {
            assert!(
                !shown.is_empty() && !is_revealing(&shown.concat()),
                "{number}: {shown:#?}"
            );
        }
    }
}

#[test]
fn a_live_value_is_shown_where_it_is_public_anyway() {
    let old = config(
        12,
        Worker,
        &["machine: {certSANs: [a, b], time: {disabled: true}, sysctls: {kept: '1', gone: '2'}}"],
    );
    let new = "machine: {certSANs: [a], features: {kubePrism: {port: 7446}}, sysctls: {kept: '3'}}";
    let new = config(12, Worker, &[new])
        .with_installer_image("factory.example/nocloud-installer/0123:v1.0.1");
    let mut shown = lines(&new, &live(&text(&old)));
    shown.sort();
    let expected = [
        r#"machine.certSANs: ["a","(redacted)"] → ["a"]"#,
        "machine.features.kubePrism.port: 7445 → 7446",
        "machine.install.image: factory.example/nocloud-installer/0123:v1.0.0 → factory.example/nocloud-installer/0123:v1.0.1",
        "machine.sysctls.(redacted): (redacted) → -",
        "machine.sysctls.kept: (redacted) → 3",
        "machine.time.disabled: true → -",
    ];
    assert_eq!(shown, expected);
    assert!(
        lines(&new, &old).contains(&"machine.sysctls.gone: 2 → -".to_owned()),
        "Git tells where its values are from"
    );
}

#[test]
fn an_encrypted_ready_made_config_shows_only_its_fields() {
    let whole = config(
        12,
        Worker,
        &["machine: {nodeLabels: {MARKER: MARKER}, certSANs: [MARKER]}"],
    );
    let base = Config::ready_made(whole.documents().to_vec(), Origin::Encrypted);
    let rendered = kedge_machineconfig::render(
        &inputs(12, Worker),
        &Bundle::placeholder(),
        Some(&base),
        &[],
        &BTreeMap::new(),
    );
    let shown = lines(
        &rendered.unwrap().config,
        &live(&text(&config(12, Worker, &[]))),
    )
    .concat();
    assert!(
        shown.contains("machine.certSANs") && !shown.contains("MARKER"),
        "{shown}"
    );
}

#[test]
fn errors_never_quote_a_key_of_an_encrypted_patch() {
    let patches = [
        "machine: {MARKER: 1}",
        "machine: {sysctls: {MARKER: [a]}}",
        "{apiVersion: v1alpha1, kind: MARKER}",
        "{apiVersion: v1alpha1, kind: MARKER, $patch: delete}",
        "{apiVersion: v1alpha1, kind: MARKER}\n---\n{apiVersion: v1alpha1, kind: MARKER}",
        "machine: {nodeLabels: {MARKER: {$patch: delete}}}",
        "machine: {pods: [{MARKER: {$patch: delete}}]}",
        "machine: {kubelet: {extraConfig: {MARKER: [a]}}}",
        "[{op: remove, path: /machine/MARKER}]",
        "[{op: add, path: /MARKER/a, value: 1}]",
        "[{op: test, path: /machine/MARKER, value: 1}]",
    ];
    let earlier = encrypted_patch("machine: {kubelet: {extraConfig: {MARKER: a}}}");
    for text in patches {
        let said =
            Patch::from_origin("p.yaml", parsed(text), Origin::Encrypted).and_then(|patch| {
                let inputs = inputs(11, Worker);
                let patches = [&earlier, &patch];
                kedge_machineconfig::render(
                    &inputs,
                    &Bundle::placeholder(),
                    None,
                    &patches,
                    &BTreeMap::new(),
                )
            });
        let said = said.map_or_else(|problems| problems.0, |rendered| rendered.warnings);
        let said = Vec::from_iter(said.iter().map(ToString::to_string)).concat();
        assert!(
            said.starts_with("p.yaml:") && said.contains("(redacted)") && !said.contains("MARKER"),
            "{text}: {said}"
        );
    }
}
