//! Adopting clusters whose configs real talosctl made.

use std::fs;

use kedge_sim::Settings;
use regex::Regex;
use serde_json::json;

use crate::process::{Site, eventually};
use crate::scenario::adoption::Foreign;
use crate::support::foreign::{CSI_VOLUME, NODES, address, make_vms};
use crate::support::programs::{Run, program, shared};

#[test]
#[ignore = "interop"]
fn a_cluster_that_talosctl_built_is_adopted_without_a_write_and_then_rolls() {
    let site = Site::with(Settings { talos: "1.12.6".parse().unwrap(), ..Settings::default() }, 1);
    fs::remove_file(site.path("clusters/demo.yaml")).unwrap();
    site.runtime.block_on(make_vms(site.sim()));
    let [vip, first] = [10, 11].map(|last| address(site.sim(), last));
    let all = json!({"machine": {"registries": {"config": {"r.example": {"auth": {"username": "u", "password": "hunter2-2"}}}}}});
    let floating = json!({"machine": {"network": {"interfaces": [{"interface": "eth0", "vip": {"ip": vip}}]}}});
    site.real(&format!(
        "talosctl gen config mine https://{vip}:6443 --config-patch {all} --config-patch-control-plane {floating}"
    ))
    .succeed();
    site.real(&format!("talosctl config endpoint {first}")).succeed();
    for (index, node) in NODES.into_iter().enumerate() {
        let (ip, role) = (address(site.sim(), 11 + index), if index < 3 { "controlplane" } else { "worker" });
        let name = json!({"apiVersion": "v1alpha1", "kind": "HostnameConfig", "auto": "off", "hostname": node});
        let apply =
            format!("talosctl apply-config --insecure -n {ip} -e {ip} --file {role}.yaml --config-patch {name}");
        eventually("an applied config", || site.real(&apply).run().code == Some(0));
    }
    eventually("a bootstrap", || site.real(&format!("talosctl bootstrap -n {first}")).run().code == Some(0));
    eventually("ready nodes", || NODES.iter().all(|node| site.node(node).ready && site.node(node).healthy));
    let edit = json!({"machine": {"sysctls": {"vm.swappiness": "10"}}});
    site.real(&format!("talosctl patch machineconfig -n {} --patch {edit}", address(site.sim(), 14))).succeed();

    let writes = site.writes();
    site.kedge("adopt kube --talosconfig talosconfig").succeed();
    let plan: serde_json::Value = serde_json::from_str(&site.kedge("plan --json").run().stdout).unwrap();
    assert_eq!(Vec::from_iter(plan["changes"].as_array().unwrap().iter().map(|it| &it["action"])), ["adopt"]);
    assert_eq!((site.kedge("apply --yes").run().code, site.writes()), (Some(2), writes));
    let files = crate::process::files_under(&site.path(""));
    assert!(files.iter().all(|(_, text)| !text.contains("hunter2")));
    assert!(
        site.real("sops decrypt site/secrets/kube.all.sops.yaml")
            .env("SOPS_AGE_KEY_FILE", "age.key")
            .succeed()
            .contains("hunter2-2")
    );

    site.kedge("apply --yes --adopt").succeed();
    site.change("clusters/kube.yaml", "mode: observe", "settle: 1s");
    site.kedge("plan").succeed();
    assert_eq!(site.reboots(), [0; 4]);
    site.change("clusters/kube.yaml", "v1.12.6", "v1.12.7");
    site.kedge("apply --yes").succeed();
    assert_eq!((site.reboots(), site.node("kube-w1").version.to_string()), (vec![1; 4], "v1.12.7".into()));

    site.kedge("release kube --yes").succeed();
    let world = site.sim().inspect();
    assert!(world.vms[&204].config["scsi2"].contains(CSI_VOLUME) && world.vms[&204].config["description"] == "Mine");
    assert_eq!(Vec::from_iter(world.ha_rules.keys()), ["Keep_Apart", "big-hosts"]);
}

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
    replaced.iter().fold(patch.into(), |patch, (old, new)| Regex::new(old).unwrap().replace_all(&patch, new).into())
}

#[tokio::test(start_paused = true)]
#[ignore = "interop"]
async fn so_are_configs_with_each_accepted_public_patch() {
    let (home, mut adopted) = (tempfile::tempdir().unwrap(), 0);
    let talosctl = |line: &str| program("talosctl", home.path()).args(line.split_whitespace()).run();
    for row in fs::read_to_string(shared("data/talos/public-patches/index.tsv")).unwrap().lines().skip(1) {
        let [file, _, _, on_1_12, on_1_11, _] = row.split('\t').collect::<Vec<_>>().try_into().unwrap();
        let Some((contract, _)) = [(12, on_1_12), (11, on_1_11)].into_iter().find(|(_, it)| *it == "yes") else {
            continue;
        };
        println!("{file}");
        let patch = fs::read_to_string(shared(&format!("data/talos/public-patches/{file}"))).unwrap();
        let mut foreign = Foreign::unconfigured("1.12.6").await;
        fs::write(home.path().join("secrets.yaml"), kedge_base::yaml::to_text(&[foreign.bundle.to_node()])).unwrap();
        let config = |node: usize| {
            fs::write(home.path().join("patch.yaml"), localised(&patch, &foreign, node)).unwrap();
            let inputs = foreign.inputs(contract, node);
            let generate = |patch: &str| {
                let (endpoint, role) = (&inputs.endpoint, inputs.role);
                talosctl(&format!(
                    "gen config kube {endpoint} --with-secrets secrets.yaml --talos-version v1.{contract} \
                     --kubernetes-version 1.34.3 --output-types {role} --output - {patch}"
                ))
            };
            let patched =
                generate(&format!("--config-patch-{} @patch.yaml", if node < 3 { "control-plane" } else { "worker" }));
            fs::write(home.path().join("config.yaml"), &patched.stdout).unwrap();
            // Some of the patches are for control planes alone.
            let is_valid =
                patched.code == Some(0) && talosctl("validate --mode cloud --config config.yaml").code == Some(0);
            assert!(is_valid || node == 3, "{patched:?}");
            if is_valid { patched.stdout } else { generate("").stdout }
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
            foreign.lab.person(|guests, now| guests.person_puts("kube", cni, now));
            tokio::time::sleep(std::time::Duration::from_secs(120)).await;
        }
        let (files, notes) = foreign.draft().await;
        assert!(files.len() > 2 && !notes.contains("whole config"), "{notes}");
        foreign.assert_is_taken_over().await;
        adopted += 1;
    }
    assert_eq!(adopted, 13);
}
