//! What is refused offline, and in which words.

use kedge_machineconfig::Inputs;
use kedge_model::Role::{ControlPlane, Worker};
use kedge_model::Version;

use crate::support::configs::{config, document, inputs, render};

#[test]
fn each_mistake_names_its_file_its_line_and_the_fix() {
    let kind =
        |kind: &str, body: &str| format!("# a comment\napiVersion: v1alpha1\nkind: {kind}\n{body}");
    let cases = [
        (12, Worker, "machine:\n  kubelet:\n    extraArg: {}\n  netwrok: {}".to_owned()),
        (12, Worker, "machine:\n  network:\n    interfaces:\n      - interface: eth0\n        mtu: '9000'".into()),
        (12, Worker, "machine:\n  network:\n    hostname: one".into()),
        (14, Worker, "machine:\n  install:\n    disk: /dev/vda".into()),
        (14, ControlPlane, "cluster:\n  network:\n    cni: {name: none}".into()),
        (11, Worker, "machine:\n  nodeLabels:\n    a:\n      $$patch: delete".into()),
        (12, Worker, "machine:\n  network:\n    interfaces: [{interface: eth0, vip: {ip: 192.0.2.1}}]".into()),
        (12, Worker, "cluster:\n  etcd: {advertisedSubnets: [192.0.2.0/24]}".into()),
        (12, Worker, "machine:\n  type: controlplane".into()),
        (12, Worker, "machine:\n  nodeLabels: {zone: two words}".into()),
        (12, ControlPlane, "machine:\n  type: init".into()),
        (12, Worker, "machine:\n  install:\n    extraKernelArgs: [quiet]".into()),
        (12, Worker, "machine:\n  env:\n    A: ${kedge:node.nmae}\n    B: ${kedge:node.name".into()),
        (12, Worker, "machine:\n  env:\n    A: ${kedge:secret:no.such}".into()),
        (12, Worker, "machine:\n  env:\n    ${kedge:secret:a}: b".into()),
        (
            12,
            ControlPlane,
            "cluster:\n  inlineManifests:\n    - name: a\n      contents: 'metadata: {name: x-${kedge:secret:a}}'"
                .into(),
        ),
        (12, Worker, "customization:\n  extraKernelArgs: [quiet]".into()),
        (11, Worker, "- {op: test, path: /debug, value: false}\n- {op: add, path: /machine/tiem, value: {}}".into()),
        (11, Worker, "- {op: test, path: /debug, value: false}\n- {op: add, path: /persist, value: false}".into()),
        (14, Worker, kind("KubeProxyConfig", "enabled: false")),
        (12, Worker, kind("KubeletConfig", "image: x")),
        (12, Worker, kind("HostNameConfig", "")),
        (12, Worker, kind("HostnameConfig", "hostname: one")),
        (12, Worker, kind("UserVolumeConfig", "name: data\nprovisioning: {maxSize: 1GB}")),
        (12, Worker, kind("LinkConfig", "name: a\n---\n") + &kind("DummyLinkConfig", "name: a")),
        (11, Worker, kind("VolumeConfig", "name: EPHEMERAL\nprovisioning: {maxSize: lots}")),
    ];
    let report = cases.map(|(contract, role, patch)| {
        let problems = render(
            &inputs(contract, role),
            &["machine: {certSANs: [fine]}", &patch],
        )
        .unwrap_err();
        problems
            .0
            .iter()
            .map(|problem| format!("1.{contract} {role}: {problem}\n"))
            .collect::<String>()
    });
    insta::assert_snapshot!(report.concat());
}

#[test]
fn r24_json6902_works_on_one_document_and_is_refused_on_several() {
    let patch = "- {op: add, path: /machine/certSANs/-, value: a.example}";
    assert_eq!(
        document(&config(11, ControlPlane, &[patch]), "")["machine"]["certSANs"][0],
        "a.example"
    );
    for contract in 12..=14 {
        let problem = render(&inputs(contract, ControlPlane), &[patch])
            .unwrap_err()
            .0
            .remove(0);
        assert_eq!(
            (problem.file.as_deref(), problem.line),
            (Some("1.yaml"), Some(1))
        );
        assert!(problem.hint.unwrap().contains("strategic-merge"));
    }
}

#[test]
fn versions_that_do_not_go_together_are_refused() {
    let refusal = |inputs: Inputs| render(&inputs, &[]).unwrap_err().0.remove(0).message;
    let old_kubernetes = Inputs {
        kubernetes: Version::new(1, 31, 0),
        ..inputs(14, Worker)
    };
    assert_eq!(
        refusal(old_kubernetes),
        "Talos v1.14 does not support Kubernetes v1.31"
    );
    let old_talos = Inputs {
        talos: Version::new(1, 13, 0),
        ..inputs(14, Worker)
    };
    assert_eq!(
        refusal(old_talos),
        "Talos v1.13 cannot read configs of contract v1.14"
    );
    assert_eq!(
        refusal(Inputs {
            kubernetes: Version::new(1, 37, 0),
            ..inputs(15, Worker)
        }),
        "kedge cannot generate configs of contract v1.15"
    );
    assert_eq!(refusal(inputs(8, Worker)), "Talos v1.8 is too old");
}

#[test]
fn what_kedge_does_not_know_only_warns_on_a_newer_talos() {
    let novel = |body| {
        format!(
            "machine: {{novel: {body}}}\n---\n{{apiVersion: v1alpha1, kind: Novel, of: {body}}}"
        )
    };
    let patches = [&*novel("{a: 1}"), &*novel("{b: 2}")];
    assert_eq!(
        render(&inputs(14, Worker), &patches).unwrap_err().0.len(),
        4
    );
    let rendered = render(
        &Inputs {
            talos: Version::new(1, 15, 0),
            kubernetes: Version::new(1, 37, 0),
            ..inputs(14, Worker)
        },
        &patches,
    )
    .unwrap();
    let warnings: Vec<_> = rendered
        .warnings
        .iter()
        .map(|warning| warning.headline())
        .collect();
    assert_eq!(
        warnings[..2],
        [
            "1.yaml:1: unknown key `machine.novel`",
            "1.yaml:3: unknown kind `Novel`"
        ]
    );
    let both = serde_json::json!({"a": 1, "b": 2});
    assert_eq!(document(&rendered.config, "")["machine"]["novel"], both);
    assert_eq!(document(&rendered.config, "Novel")["of"], both);
}

#[test]
fn deleting_an_absent_document_only_warns() {
    let patch = "{apiVersion: v1alpha1, kind: KubeFlannelCNIConfig, $patch: delete}";
    let rendered = render(&inputs(14, Worker), &[patch]).unwrap();
    assert_eq!(rendered.config, config(14, Worker, &[]));
    assert_eq!(
        rendered.warnings[0].headline(),
        "1.yaml:1: there is no such `KubeFlannelCNIConfig` document to delete"
    );
}

#[test]
fn forwarding_to_a_host_dns_that_is_off_is_refused_from_talos_1_13_on() {
    let patch = "machine: {features: {hostDNS: {enabled: false}}}";
    assert_eq!(
        [12, 13].map(|minor| render(&inputs(minor, Worker), &[patch]).is_ok()),
        [true, false]
    );
}
