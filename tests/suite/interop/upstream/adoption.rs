//! Adopting clusters whose configs talosctl made with patches that people have published.

use std::fs;

use regex::Regex;
use serde_json::json;

use super::talos_data;
use crate::scenario::adoption::Foreign;
use crate::support::foreign::{NODES, address};
use crate::support::programs::{Run, program};

/// With its addresses on the simulator's network, and the node's own name.
fn localised(patch: &str, foreign: &Foreign, node: usize) -> String {
    let at = |last| address(&foreign.lab.sim, last).to_string();
    let replaced = [
        (r"10\.0\.10\.10|192\.168\.1\.101|10\.0\.112\.62", at(10)),
        (r"192\.168\.1\.100|10\.0\.112\.63", at(11 + node)),
        (r"(192\.168\.1|10\.0\.112)\.1\b", at(1)),
        (r"(192\.168\.1|10\.0\.12|10\.0\.112)\.0/24", at(0) + "/24"),
        ("talos-controller", NODES[node].into()),
    ];
    replaced.iter().fold(patch.into(), |patch, (old, new)| {
        Regex::new(old).unwrap().replace_all(&patch, new).into()
    })
}

#[tokio::test(start_paused = true)]
#[ignore = "interop"]
async fn a_cluster_with_each_accepted_public_patch_is_adopted() {
    let (home, mut adopted) = (tempfile::tempdir().unwrap(), 0);
    let talosctl = |line: &str| {
        program("talosctl", home.path())
            .args(line.split_whitespace())
            .run()
    };
    for row in talos_data("public-patches/index.tsv").lines().skip(1) {
        let [file, _, _, on_1_12, on_1_11, _] =
            row.split('\t').collect::<Vec<_>>().try_into().unwrap();
        let Some((contract, _)) = [(12, on_1_12), (11, on_1_11)]
            .into_iter()
            .find(|(_, it)| *it == "yes")
        else {
            continue;
        };
        println!("{file}");
        let patch = talos_data(&format!("public-patches/{file}"));
        let mut foreign = Foreign::unconfigured("1.12.6").await;
        fs::write(
            home.path().join("secrets.yaml"),
            kedge_base::yaml::to_text(&[foreign.bundle.to_node()]),
        )
        .unwrap();
        let config = |node: usize| {
            fs::write(
                home.path().join("patch.yaml"),
                localised(&patch, &foreign, node),
            )
            .unwrap();
            let inputs = foreign.inputs(contract, node);
            let generate = |patch: &str| {
                let (endpoint, role) = (&inputs.endpoint, inputs.role);
                talosctl(&format!(
                    "gen config kube {endpoint} --with-secrets secrets.yaml --talos-version v1.{contract} \
                     --kubernetes-version 1.34.3 --output-types {role} --output - {patch}"
                ))
            };
            let patched = generate(&format!(
                "--config-patch-{} @patch.yaml",
                if node < 3 { "control-plane" } else { "worker" }
            ));
            fs::write(home.path().join("config.yaml"), &patched.stdout).unwrap();
            // Some of the patches are for control planes alone.
            let is_valid = patched.code == Some(0)
                && talosctl("validate --mode cloud --config config.yaml").code == Some(0);
            assert!(is_valid || node == 3, "{patched:?}");
            if is_valid {
                patched.stdout
            } else {
                generate("").stdout
            }
        };
        foreign.run(config).await;
        if patch.contains("name: none") {
            let pod = json!({"metadata": {"labels": {"app": "cni"}}, "spec": {
                "hostNetwork": true, "tolerations": [{"operator": "Exists"}], "containers": [{"name": "cni", "image": "cni"}],
            }});
            let cni = json!({
                "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "cilium", "namespace": "kube-system"},
                "spec": {"selector": {"matchLabels": {"app": "cni"}}, "template": pod},
            });
            foreign
                .lab
                .person(|guests, now| guests.person_puts("kube", cni, now));
            tokio::time::sleep(std::time::Duration::from_secs(120)).await;
        }
        let (files, notes) = foreign.draft().await;
        assert!(
            files.len() > 2 && !notes.contains("whole config"),
            "{notes}"
        );
        foreign.assert_is_taken_over().await;
        adopted += 1;
    }
    assert_eq!(adopted, 13);
}
