//! The Python client proxmoxer reads the simulated Proxmox over real TLS.

use kedge_sim::{Pve, Simulator};
use serde_json::{Value, json};

use crate::sim_proxmox::sockets::served;
use crate::support::programs::{Run, program};

const SCRIPT: &str = r#"
import json, os
from proxmoxer import ProxmoxAPI, ResourceException

user, rest = os.environ["TOKEN"].split("!")
name, value = rest.split("=")
api = ProxmoxAPI(os.environ["HOST"], user=user, token_name=name, token_value=value, verify_ssl="ca.pem", timeout=30)
vms = {
    vm["vmid"]: {"host": vm["node"], "config": api.nodes(vm["node"]).qemu(vm["vmid"]).config.get(current=1)}
    for vm in api.cluster.resources.get(type="vm")
}
try:
    rules = {rule["rule"]: rule for rule in api.cluster.ha.rules.get()}
except ResourceException as error:
    rules = error.status_code
print(json.dumps({"vms": vms, "rules": rules}))
"#;

/// Panics unless proxmoxer finds each VM, config and HA rule as it truly is. The simulator must be
/// served and at rest.
pub async fn assert_proxmoxer_reads(simulator: &Simulator) {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("ca.pem"), simulator.proxmox_ca()).unwrap();
    let mut python = program("python3", home.path());
    python.args(["-c", SCRIPT]).env("TOKEN", simulator.token());
    python.env(
        "HOST",
        simulator.proxmox_urls()[0].trim_start_matches("https://"),
    );
    let seen: Value = serde_json::from_str(
        &tokio::task::spawn_blocking(move || python.succeed())
            .await
            .unwrap(),
    )
    .unwrap();

    let truth = simulator.inspect();
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    assert_eq!(seen["vms"].as_object().unwrap().len(), truth.vms.len());
    for (vmid, vm) in &truth.vms {
        let seen = &seen["vms"][vmid.to_string()];
        assert_eq!(seen["host"], vm.host);
        for (key, value) in vm.config.iter().filter(|(key, _)| *key != "cipassword") {
            assert_eq!(text(&seen["config"][key]), *value, "{key} of {vmid}");
        }
    }
    if simulator.settings().pve == Pve::V8 {
        return assert_eq!(seen["rules"], json!(501));
    }
    assert_eq!(
        seen["rules"].as_object().unwrap().len(),
        truth.ha_rules.len()
    );
    for (name, rule) in &truth.ha_rules {
        for (key, value) in rule.iter() {
            assert_eq!(text(&seen["rules"][name][key]), *value, "{key} of {name}");
        }
    }
}

#[tokio::test]
#[ignore = "interop"]
async fn proxmoxer_lists_the_vms_and_reads_their_configs_and_the_rules() {
    let (rig, _serving, _claim) = served().await;
    for (vmid, host) in [("101", "pve2"), ("102", "pve3")] {
        let clone = [
            ("newid", vmid),
            ("target", host),
            ("description", "naïve = 1; a+b"),
        ];
        rig.until_root_may("POST", "/nodes/pve1/qemu/9100/clone", &clone)
            .await;
        rig.until_root_may(
            "PUT",
            &format!("/nodes/{host}/qemu/{vmid}/config"),
            &[("cores", "2")],
        )
        .await;
        rig.until_root_may("POST", "/cluster/ha/resources", &[("sid", vmid)])
            .await;
    }
    let rule = [
        ("rule", "apart"),
        ("type", "resource-affinity"),
        ("affinity", "negative"),
        ("resources", "vm:101,vm:102"),
    ];
    rig.until_root_may("POST", "/cluster/ha/rules", &rule).await;
    assert_proxmoxer_reads(&rig.sim).await;
    super::pve_schema::assert_valid(&rig.sim);
}
