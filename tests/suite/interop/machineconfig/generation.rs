use std::io::{Read, Write};
use std::time::Duration;

use chrono::Utc;
use kedge_base::yaml;
use kedge_machineconfig::{Bundle, Inputs, Schematic, ServiceAccountKey, generate};
use kedge_model::Role;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::Talosctl;
use crate::support::configs::{ROLES, config, document, inputs, render_with, shown, text};
use crate::support::programs::{Run, program};

#[test]
#[ignore = "interop"]
fn generation_equals_talosctl_with_either_tools_secrets() {
    let theirs = Talosctl::with_secrets("");
    theirs
        .command("gen secrets --force --output-file secrets.yaml")
        .succeed();
    let [rsa, p256] = [ServiceAccountKey::Rsa4096, ServiceAccountKey::P256].map(|key| {
        Talosctl::with_secrets(&yaml::to_text(&[
            Bundle::generate(Utc::now(), key).to_node()
        ]))
    });
    let endpoints = ["198.51.100.10", "[2001:db8::10]", "api.example"];
    for (talosctl, endpoint) in [theirs, rsa, p256].iter().zip(endpoints) {
        for (contract, role) in (9..=12).flat_map(|contract| ROLES.map(|role| (contract, role))) {
            let inputs = Inputs {
                endpoint: format!("https://{endpoint}:6443"),
                ..inputs(contract, role)
            };
            let ours = text(&generate(&inputs, &talosctl.bundle()).unwrap());
            assert_eq!(
                shown(&ours),
                shown(&talosctl.generate(&inputs).succeed()),
                "1.{contract} {role} {endpoint}"
            );
        }
        // This signs a certificate with the bundle's key.
        talosctl
            .command("gen config a https://a:6443 --with-secrets secrets.yaml -t talosconfig -o -")
            .succeed();
    }
}

/// talosctl leaves this key out, and the cluster's stored secrets cannot be read without it.
#[test]
#[ignore = "interop"]
fn a_bundle_from_before_talos_1_3_keeps_its_encryption_key() {
    let talosctl = Talosctl::with_secrets("");
    talosctl
        .command("gen secrets --force --talos-version v1.2 --output-file secrets.yaml")
        .succeed();
    let bundle = talosctl.bundle();
    let key = bundle.to_node().expose_json()["secrets"]["aescbcencryptionsecret"]
        .as_str()
        .unwrap()
        .to_owned();
    let [old, new] = [12, 14].map(|contract| {
        render_with(&inputs(contract, Role::ControlPlane), &bundle, &[])
            .unwrap()
            .config
    });
    assert_eq!(document(&old, "")["cluster"]["aescbcEncryptionSecret"], key);
    assert_eq!(talosctl.validate(&text(&old)).code, Some(0));
    let providers = json!([{"aescbc": {"keys": [{"name": "key1", "secret": key}]}}]);
    assert_eq!(
        document(&new, "KubeEtcdEncryptionConfig")["config"]["resources"][0]["providers"],
        providers
    );
}

#[test]
#[ignore = "interop"]
fn talosctl_validates_rendered_configs() {
    let talosctl = Talosctl::with_new_secrets();
    let bundle = Bundle::generate(Utc::now(), ServiceAccountKey::P256);
    for (contract, role) in (9..=12).flat_map(|contract| ROLES.map(|role| (contract, role))) {
        let ran = talosctl.validate(&text(
            &render_with(&inputs(contract, role), &bundle, &[])
                .unwrap()
                .config,
        ));
        assert_eq!(
            (ran.code, ran.stderr.as_str()),
            (Some(0), ""),
            "1.{contract} {role}"
        );
    }
}

#[test]
#[ignore = "interop"]
fn talosctl_and_kubectl_read_the_credentials() {
    let talosctl = Talosctl::with_new_secrets();
    let (bundle, hour) = (
        Bundle::generate(Utc::now(), ServiceAccountKey::P256),
        Duration::from_secs(3600),
    );
    let nodes = ["127.0.0.1".to_owned()];
    let talosconfig = bundle
        .talos_admin(Utc::now(), hour)
        .unwrap()
        .talosconfig("demo", &nodes, &nodes);
    talosctl.write("talosconfig", talosconfig.expose_secret());
    let info: Value = serde_json::from_str(
        &talosctl
            .command("--talosconfig talosconfig config info -o json")
            .succeed(),
    )
    .unwrap();
    assert_eq!(
        (&info["context"], &info["roles"]),
        (&json!("demo"), &json!(["os:admin"]))
    );

    // Both load the key before they dial, and then find that this listener speaks no TLS.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let kubeconfig = bundle
        .kubernetes_admin(Utc::now(), hour)
        .unwrap()
        .kubeconfig("demo", &format!("https://{address}"));
    talosctl.write("kubeconfig", kubeconfig.expose_secret());
    let mut kubectl = program("kubectl", talosctl.home.path());
    kubectl.args(["--kubeconfig", "kubeconfig", "get", "--raw", "/version"]);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream
                .write_all(b"not TLS\n")
                .and_then(|()| stream.read_to_end(&mut Vec::new()));
        }
    });
    for mut client in [
        talosctl.command(&format!("--talosconfig talosconfig -e {address} version")),
        kubectl,
    ] {
        let ran = client.run();
        assert!(
            ran.stderr.contains("does not look like a TLS handshake"),
            "{}",
            ran.stderr
        );
    }
}

/// talosctl and the factory write YAML with the same library, and both have a free-form map to
/// write.
#[test]
#[ignore = "interop"]
fn schematics_quote_text_as_go_does() {
    let long = "word ".repeat(40) + "end";
    let texts = [
        "a=b",
        "-x",
        "- x",
        "1",
        "1.5",
        "true",
        "no",
        "1:30",
        "",
        " a",
        "a ",
        "a: b",
        "a:b",
        "a #b",
        "#a",
        "*a",
        "it's",
        "'a'",
        "\"a\"",
        "{a}",
        "a,b",
        "~",
        "é",
        "a\tb",
        "a\nb",
        "a\n\nb\n",
        "a\n\n",
        " a\nb",
        "a \nb",
        "---",
        "2001-02-03",
        "?",
        &long,
    ];
    let options = json!({"list": texts.as_slice(), "maps": [{"a": {"b": [1, true]}, "c": "x\ny"}, [[]]], "text": "a\nb\n"});
    let talosctl = Talosctl::with_new_secrets();
    talosctl.write("base.yaml", &text(&config(12, Role::Worker, &[])));
    talosctl.write(
        "patch.yaml",
        &json!({"machine": {"baseRuntimeSpecOverrides": options}}).to_string(),
    );
    let theirs = talosctl
        .command("machineconfig patch base.yaml -p @patch.yaml")
        .succeed();
    let ours = Schematic::parse(&json!({"overlay": {"options": options}}).into())
        .unwrap()
        .canonical();
    let ours = ours
        .split_once("options:\n")
        .unwrap()
        .1
        .strip_suffix("customization: {}\n")
        .unwrap();
    let theirs = theirs
        .split_once("baseRuntimeSpecOverrides:\n")
        .unwrap()
        .1
        .split_once("cluster:\n")
        .unwrap()
        .0;
    assert_eq!(ours, theirs);
}
