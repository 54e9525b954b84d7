//! Patches that people have published.

use kedge_machineconfig::{Inputs, Schematic};
use kedge_model::Role;
use serde_json::json;

use super::{read, talos_data, talosctl_with_golden_secrets};
use crate::interop::judge::assert_renders_are_valid;
use crate::support::configs::{config, document, inputs, parsed, render, render_with, shown, text};
use crate::support::programs::Run;

#[test]
#[ignore = "interop"]
fn each_gets_its_verdict_and_the_same_result_as_with_talosctl() {
    let talosctl = talosctl_with_golden_secrets();
    let (bundle, index) = (talosctl.bundle(), talos_data("public-patches/index.tsv"));
    assert_eq!(index.lines().count(), 17);
    for row in index.lines().skip(1) {
        let [file, kind, for_all, for_control_planes, for_1_11, _] =
            row.split('\t').collect::<Vec<_>>().try_into().unwrap();
        let patch = talos_data(&format!("public-patches/{file}"));
        talosctl.write("patch.yaml", &patch);
        let inputs = |contract, role| Inputs {
            vip: None,
            talos: inputs(12, role).talos,
            ..inputs(contract, role)
        };
        let ours = |inputs: &Inputs| render_with(inputs, &bundle, &[&patch]);
        // Not `gen config --config-patch`, which merges a patch's repeated interface into itself
        // twice.
        let theirs = |inputs: &Inputs| {
            talosctl.write("base.yaml", &talosctl.generate(inputs).succeed());
            talosctl
                .command("machineconfig patch base.yaml --patch @patch.yaml")
                .run()
        };
        for (contract, verdict) in [(12, for_control_planes), (11, for_1_11)] {
            let inputs = inputs(contract, Role::ControlPlane);
            assert_eq!(
                ours(&inputs).is_ok(),
                verdict == "yes",
                "{file} on 1.{contract}: {:?}",
                ours(&inputs)
            );
            if let Ok(rendered) = ours(&inputs) {
                let theirs = theirs(&inputs).stdout;
                assert_eq!(
                    shown(&text(&rendered.config)),
                    shown(&theirs),
                    "{file} on 1.{contract}"
                );
            }
        }
        // The index never validated the worker's config, and kedge does.
        let worker = inputs(12, Role::Worker);
        let theirs = theirs(&worker);
        assert_eq!(theirs.code == Some(0), for_all == "yes", "{file}");
        let is_valid = for_all == "yes" && talosctl.validate(&theirs.stdout).code == Some(0);
        let rendered = ours(&worker).map(|rendered| shown(&text(&rendered.config)));
        assert_eq!(
            rendered.ok(),
            is_valid.then(|| shown(&theirs.stdout)),
            "{file} on a worker"
        );
        assert_eq!(
            Schematic::parse(&parsed(&patch)[0]).is_ok(),
            kind == "schematic",
            "{file}"
        );
    }
}

#[test]
#[ignore = "interop"]
fn what_kedge_renders_from_them_is_valid_on_every_release() {
    let index = talos_data("public-patches/index.tsv");
    let files = index
        .lines()
        .skip(1)
        .filter_map(|row| row.split('\t').next());
    let patch = |file: &str| {
        (
            file.to_owned(),
            talos_data(&format!("public-patches/{file}")),
        )
    };
    assert_renders_are_valid(&Vec::from_iter(files.map(patch)));
}

#[test]
#[ignore = "interop"]
fn a_published_patch_for_1_14_renders_once_scoped_by_role() {
    let page = read("background/004_f490caa65bd9a46d.txt");
    let patch = &page[page
        .find("apiVersion: v1alpha1\nkind: UnattendedInstallConfig")
        .unwrap()..];
    let patch = patch
        .split_once("\n\n")
        .unwrap()
        .0
        .replace("10.20.1.10", "198.51.100.10");
    let installer = "factory.talos.dev/nocloud-installer/<schematic>:v1.14.4";
    let patch = patch.replace(installer, &inputs(14, Role::Worker).installer_image);
    let documents: Vec<_> = patch.split("---\n").collect();
    let (for_all, for_control_planes) =
        (documents[..2].join("---\n"), documents[2..].join("---\n"));

    let control_plane = config(14, Role::ControlPlane, &[&for_all, &for_control_planes]);
    let link =
        json!({"deviceSelector": {"physical": true}, "mtu": 8950, "vip": {"ip": "198.51.100.10"}});
    assert_eq!(
        document(&control_plane, "")["machine"]["network"]["interfaces"],
        json!([link])
    );
    assert!(
        ["Layer2VIPConfig", "KubeFlannelCNIConfig"]
            .iter()
            .all(|kind| document(&control_plane, kind).is_null())
    );
    for config in [control_plane, config(14, Role::Worker, &[&for_all])] {
        let install = document(&config, "UnattendedInstallConfig");
        assert_eq!(
            install["provisioning"]["diskSelector"]["match"],
            r#"disk.dev_path == "/dev/sda""#
        );
        assert_eq!(
            install["installer"]["image"],
            inputs(14, Role::Worker).installer_image
        );
    }
    assert_eq!(
        render(&inputs(14, Role::Worker), &[&patch])
            .unwrap_err()
            .0
            .len(),
        2
    );
}
