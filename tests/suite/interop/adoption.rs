//! Adopting clusters whose configs real talosctl made.

use std::collections::BTreeSet;
use std::fs;

use kedge_sim::{Kube, Settings};
use serde_json::{Value, json};

use crate::process::{Site, eventually};
use crate::support::foreign::{CSI_VOLUME, NODES, address, make_vms};
use crate::support::programs::Run;

fn without_a_cluster(kube: Kube) -> Site {
    let site = Site::with(
        Settings {
            talos: "1.12.6".parse().unwrap(),
            kube,
            ..Settings::default()
        },
        1,
    );
    fs::remove_file(site.path("clusters/demo.yaml")).unwrap();
    site
}

fn build_with_talosctl(site: &Site, patch: &Value) {
    site.runtime.block_on(make_vms(site.sim()));
    let [vip, first] = [10, 11].map(|last| address(site.sim(), last));
    site.write("../patch.json", &patch.to_string());
    let floating = json!({"machine": {"network": {"interfaces": [{"interface": "eth0", "vip": {"ip": vip}}]}}});
    site.real(&format!(
        "talosctl gen config mine https://{vip}:6443 --config-patch @patch.json --config-patch-control-plane {floating}"
    ))
    .succeed();
    site.real(&format!("talosctl config endpoint {first}"))
        .succeed();
    for (index, node) in NODES.into_iter().enumerate() {
        let (ip, role) = (
            address(site.sim(), 11 + index),
            if index < 3 { "controlplane" } else { "worker" },
        );
        let name = json!({"apiVersion": "v1alpha1", "kind": "HostnameConfig", "auto": "off", "hostname": node});
        let apply = format!(
            "talosctl apply-config --insecure -n {ip} -e {ip} --file {role}.yaml --config-patch {name}"
        );
        eventually("an applied config", || {
            site.real(&apply).run().code == Some(0)
        });
    }
    eventually("a bootstrap", || {
        site.real(&format!("talosctl bootstrap -n {first}"))
            .run()
            .code
            == Some(0)
    });
    eventually("ready nodes", || {
        NODES
            .iter()
            .all(|node| site.node(node).ready && site.node(node).healthy)
    });
}

fn planned_changes(site: &Site) -> Vec<Value> {
    let mut plan: Value = serde_json::from_str(&site.kedge("plan --json").run().stdout).unwrap();
    serde_json::from_value(plan["changes"].take()).unwrap()
}

fn assert_only_adoption_is_planned(site: &Site) {
    let changes = planned_changes(site);
    assert_eq!(
        Vec::from_iter(changes.iter().map(|it| &it["action"])),
        ["adopt"]
    );
}

#[test]
#[ignore = "interop"]
fn a_cluster_that_talosctl_built_is_adopted_without_a_write_and_then_rolls() {
    let site = without_a_cluster(Kube::Embedded);
    let registry = json!({"machine": {"registries": {"config": {"r.example": {"auth": {"username": "u", "password": "hunter2-2"}}}}}});
    build_with_talosctl(&site, &registry);
    let edit = json!({"machine": {"sysctls": {"vm.swappiness": "10"}}});
    site.real(&format!(
        "talosctl patch machineconfig -n {} --patch {edit}",
        address(site.sim(), 14)
    ))
    .succeed();

    let writes = site.writes();
    site.kedge("adopt kube --talosconfig talosconfig").succeed();
    assert_only_adoption_is_planned(&site);
    assert_eq!(
        (site.kedge("apply --yes").run().code, site.writes()),
        (Some(2), writes)
    );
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
    assert_eq!(
        (site.reboots(), site.node("kube-w1").version.to_string()),
        (vec![1; 4], "v1.12.7".into())
    );

    site.kedge("release kube --yes").succeed();
    let world = site.sim().inspect();
    assert!(
        world.vms[&204].config["scsi2"].contains(CSI_VOLUME)
            && world.vms[&204].config["description"] == "Mine"
    );
    assert_eq!(
        Vec::from_iter(world.ha_rules.keys()),
        ["Keep_Apart", "big-hosts"]
    );
}

#[test]
#[ignore = "interop"]
fn the_adoption_page_brings_a_cluster_and_its_cni_under_enforcement() {
    let site = without_a_cluster(Kube::Real);
    let charts = site.sim().charts_url();
    let cilium = site
        .real(&format!(
            "helm template cilium cilium --repo {charts} --namespace kube-system"
        ))
        .succeed()
        .replace("{name: cilium}", "{name: cilium, namespace: kube-system}");
    let inline = json!({"name": "cilium", "contents": cilium});
    build_with_talosctl(
        &site,
        &json!({"cluster": {"network": {"cni": {"name": "none"}}, "inlineManifests": [inline]}}),
    );
    let first = address(site.sim(), 11);
    site.real(&format!("talosctl kubeconfig -n {first} kubeconfig"))
        .succeed();
    let objects = || {
        let columns = "custom-columns=:kind,:metadata.name,:metadata.uid";
        let listed = site
            .real(&format!(
                "kubectl get nodes,daemonsets,pods -A -o {columns}"
            ))
            .succeed();
        let unpadded = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        BTreeSet::from_iter(listed.lines().map(unpadded))
    };
    let before = objects();
    fs::remove_dir_all(site.path("")).unwrap();

    let (endpoint, factory) = (&site.sim().proxmox_urls()[0], site.sim().factory_url());
    site.kedge(&format!(
        "init --no-cluster --endpoint {endpoint} --ca proxmox-ca.pem --token-file token --image-factory {factory}"
    ))
    .succeed();
    site.kedge("adopt prod --talosconfig talosconfig").succeed();
    site.kedge("renovate").succeed();
    site.commit();
    assert_only_adoption_is_planned(&site);
    site.kedge("apply --yes --adopt").succeed();
    site.kedge("plan").succeed();
    site.change("clusters/prod.yaml", "mode: observe", "mode: enforce");
    site.commit();

    site.change(
        "clusters/prod.yaml",
        "\nnodes:",
        "\ncomponents: [cilium]\nnodes:",
    );
    site.write(
        "k8s/cilium/component.yaml",
        &format!("chart: cilium\nrepository: {charts}\nnamespace: kube-system\n"),
    );
    site.write("k8s/cilium/version", "1.19.0\n");
    let mut patch = kedge_base::yaml::documents(&site.read("talos/prod/all.yaml")).unwrap()[0]
        .expose_json()
        .clone();
    let cluster = patch["cluster"].as_object_mut().unwrap();
    assert!(cluster.remove("inlineManifests").is_some(), "{cluster:?}");
    site.write("talos/prod/all.yaml", &patch.to_string());
    site.kedge("renovate").succeed();
    site.commit();
    let changes = planned_changes(&site);
    let takeover = changes.iter().find(|it| it["waits"]["on"] == "approval");
    let id = takeover.unwrap()["id"].as_str().unwrap();
    site.kedge(&format!("apply --yes --approve {id}")).succeed();

    site.kedge("plan").succeed();
    assert_eq!(
        super::components::releases(&site),
        ["cilium-1.19.0 1 deployed"]
    );
    // The simulator's own workload may have gained pods since.
    let after = objects();
    let lost = Vec::from_iter(before.difference(&after));
    assert!(lost.is_empty(), "{lost:?}");
    assert_eq!(site.reboots(), [0; 4]);
}
