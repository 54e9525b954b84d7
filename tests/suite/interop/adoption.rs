//! Adopting clusters whose configs real talosctl made.

use std::fs;

use kedge_sim::Settings;
use serde_json::json;

use crate::process::{Site, eventually};
use crate::support::foreign::{CSI_VOLUME, NODES, address, make_vms};
use crate::support::programs::Run;

#[test]
#[ignore = "interop"]
fn a_cluster_that_talosctl_built_is_adopted_without_a_write_and_then_rolls() {
    let site = Site::with(
        Settings {
            talos: "1.12.6".parse().unwrap(),
            ..Settings::default()
        },
        1,
    );
    fs::remove_file(site.path("clusters/demo.yaml")).unwrap();
    site.runtime.block_on(make_vms(site.sim()));
    let [vip, first] = [10, 11].map(|last| address(site.sim(), last));
    let all = json!({"machine": {"registries": {"config": {"r.example": {"auth": {"username": "u", "password": "hunter2-2"}}}}}});
    let floating = json!({"machine": {"network": {"interfaces": [{"interface": "eth0", "vip": {"ip": vip}}]}}});
    site.real(&format!(
        "talosctl gen config mine https://{vip}:6443 --config-patch {all} --config-patch-control-plane {floating}"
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
    let edit = json!({"machine": {"sysctls": {"vm.swappiness": "10"}}});
    site.real(&format!(
        "talosctl patch machineconfig -n {} --patch {edit}",
        address(site.sim(), 14)
    ))
    .succeed();

    let writes = site.writes();
    site.kedge("adopt kube --talosconfig talosconfig").succeed();
    let plan: serde_json::Value =
        serde_json::from_str(&site.kedge("plan --json").run().stdout).unwrap();
    assert_eq!(
        Vec::from_iter(
            plan["changes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| &it["action"])
        ),
        ["adopt"]
    );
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
