//! A site that real talosctl and sops made, built by kedge, and then used with real clients.

use kedge_sim::{Kube, Settings};
use serde_json::{Value, json};

use super::{proxmoxer, pve_schema};
use crate::process::{Site, eventually};
use crate::support::programs::Run;

fn site_of_real_tools() -> Site {
    let site = Site::with(
        Settings {
            talos: "1.12.6".parse().unwrap(),
            ..Settings::default()
        },
        5,
    );
    site.real("talosctl gen secrets --force --output-file site/secrets/demo.sops.yaml")
        .succeed();
    site.write(
        "secrets/secrets.sops.yaml",
        &format!("proxmox:\n  token: {}\n", site.sim().token()),
    );
    for file in ["demo", "secrets"] {
        site.real(&format!(
            "sops --config site/.sops.yaml encrypt -i site/secrets/{file}.sops.yaml"
        ))
        .succeed();
    }
    site.commit();
    site.save_credentials();
    site
}

#[test]
#[ignore = "interop"]
fn a_site_of_real_tools_converges_and_real_clients_read_it() {
    let site = site_of_real_tools().built();
    let writes = site.writes();
    site.kedge("apply --yes").succeed();
    site.kedge("plan").succeed();
    assert_eq!(site.writes(), writes);

    for node in ["demo-cp1", "demo-w2"] {
        let config = site
            .kedge(&format!("render {node} --show-secrets"))
            .succeed();
        std::fs::write(site.home().join("node.yaml"), config).unwrap();
        site.real("talosctl validate --strict --mode cloud --config node.yaml")
            .succeed();
    }
    assert_eq!(
        site.real("talosctl version")
            .succeed()
            .matches("v1.12.6")
            .count(),
        2
    );
    assert_eq!(
        site.real("talosctl etcd members")
            .succeed()
            .matches("demo-cp")
            .count(),
        3
    );
    assert!(
        site.real("talosctl get machineconfig -o yaml")
            .succeed()
            .contains("type: controlplane")
    );
    assert_eq!(
        site.real("kubectl get nodes -o name")
            .succeed()
            .lines()
            .count(),
        5
    );
    site.runtime
        .block_on(proxmoxer::assert_proxmoxer_reads(site.sim()));
    pve_schema::assert_valid(site.sim());
}

#[test]
#[ignore = "interop"]
fn an_edit_by_real_talosctl_is_alerted_on_and_reverted_without_a_reboot() {
    let site = site_of_real_tools();
    let daemon = site.daemon();
    eventually("a cluster", || site.status()["inSync"] == true);
    let before = site.node("demo-cp1");
    let patch = json!({"machine": {"sysctls": {"vm.swappiness": "10"}}});
    site.real(&format!("talosctl patch machineconfig --patch {patch}"))
        .succeed();
    eventually("the correction", || {
        !daemon.lines("event", "corrected").is_empty()
    });
    let [drift] = &daemon.lines("event", "drift")[..] else {
        panic!("not one alert")
    };
    assert!(
        drift["level"] == "WARN" && drift["field"].as_str().unwrap().contains("machine.sysctls"),
        "{drift}"
    );
    let after = site.node("demo-cp1");
    assert_eq!(
        (after.active_config, after.boot_id),
        (before.active_config, before.boot_id)
    );
    assert_eq!(site.reboots(), [0; 5]);
}

#[test]
#[ignore = "interop"]
fn a_real_disruption_budget_blocks_kedges_drain_and_then_allows_it() {
    let site = Site::with(
        Settings {
            kube: Kube::Real,
            ..Settings::default()
        },
        4,
    )
    .built();
    site.save_credentials();
    let allow = |pods: u32| {
        let budget = json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "keep-web"},
            "spec": {"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": pods},
        });
        std::fs::write(site.home().join("budget.json"), budget.to_string()).unwrap();
        site.real("kubectl apply --server-side -f budget.json")
            .succeed();
        eventually("the disruption controller's verdict", || {
            let budget: Value =
                serde_json::from_str(&site.real("kubectl get pdb keep-web -o json").succeed())
                    .unwrap();
            budget["status"]["currentHealthy"] == 8
                && budget["status"]["disruptionsAllowed"] == pods
        });
    };
    let drain_timeout = |old: &str, new: &str| site.change("clusters/demo.yaml", old, new);
    allow(0);
    site.change("clusters/demo.yaml", "memory: 8192", "memory: 6144");
    drain_timeout("policy:\n", "policy:\n  drainTimeout: 3s\n");
    let blocked = site.kedge("apply --yes").run();
    assert!(
        ["pod default/web-", "keep-web"]
            .iter()
            .all(|word| blocked.stderr.contains(word)),
        "{blocked:?}"
    );
    assert_eq!(
        (blocked.code, site.reboots(), site.node("demo-w1").cordoned),
        (Some(1), vec![0; 4], false)
    );

    allow(1);
    drain_timeout("drainTimeout: 3s", "drainTimeout: 3m");
    site.kedge("apply --yes --resume").succeed();
    let worker = site.node("demo-w1");
    assert_eq!(
        (site.reboots(), worker.hardware.memory_mib, worker.cordoned),
        (vec![0, 0, 0, 1], 6144, false)
    );
}

#[test]
#[ignore = "interop"]
fn a_drain_waits_for_a_pod_whose_namespace_is_being_deleted() {
    let site = Site::with(
        Settings {
            kube: Kube::Real,
            ..Settings::default()
        },
        4,
    )
    .built();
    site.save_credentials();
    // The policy keeps the namespace's controller from ending the pod before kedge comes to it.
    let objects = "
        {apiVersion: v1, kind: Namespace, metadata: {name: leaving}}
        {apiVersion: v1, kind: Pod, metadata: {name: last, namespace: leaving, ownerReferences: [\
            {apiVersion: example.com/v1, kind: Owner, name: owner, uid: owner, controller: true}]}, \
            spec: {nodeName: demo-w1, containers: [{name: last, image: last}]}}
        {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: keep}, \
            spec: {validations: [{expression: 'false'}], matchConstraints: {resourceRules: [\
            {apiGroups: [''], apiVersions: [v1], operations: [DELETE], resources: [pods], resourceNames: [last]}]}}}
        {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: keep}, \
            spec: {policyName: keep, validationActions: [Deny]}}";
    let documents: String = objects
        .trim()
        .lines()
        .map(|object| format!("---\n{}\n", object.trim()))
        .collect();
    std::fs::write(site.home().join("leaving.yaml"), documents).unwrap();
    site.real("kubectl create -f leaving.yaml").succeed();
    let is_kept = || {
        site.real("kubectl delete pod last -n leaving --dry-run=server")
            .run()
            .stderr
            .contains("'keep'")
    };
    eventually("the policy to hold", is_kept);
    site.real("kubectl delete namespace leaving --wait=false")
        .succeed();

    site.change("clusters/demo.yaml", "memory: 8192", "memory: 6144");
    site.change(
        "clusters/demo.yaml",
        "policy:\n",
        "policy:\n  drainTimeout: 10s\n",
    );
    let waited = site.kedge("apply --yes").run();
    assert!(
        waited.stderr.contains("pod leaving/last does not end"),
        "{waited:?}"
    );
    assert!(!waited.stderr.contains("forbidden"), "{waited:?}");
    assert_eq!(
        (waited.code, site.reboots(), site.node("demo-w1").cordoned),
        (Some(1), vec![0; 4], false)
    );

    site.real("kubectl delete validatingadmissionpolicybinding keep")
        .succeed();
    let end_pod = "kubectl delete pod last -n leaving --force --ignore-not-found";
    eventually("the pod's end", || site.real(end_pod).run().code == Some(0));
    site.change(
        "clusters/demo.yaml",
        "drainTimeout: 10s",
        "drainTimeout: 3m",
    );
    site.kedge("apply --yes --resume").succeed();
    assert_eq!(
        (site.reboots(), site.node("demo-w1").cordoned),
        (vec![0, 0, 0, 1], false)
    );
}
