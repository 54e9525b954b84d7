//! The commands that run once.

use kedge_sim::Simulator;
use serde_json::{Value, json};

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

#[test]
fn apply_builds_the_sample_site_and_a_second_apply_writes_nothing() {
    let site = Site::of(5);
    let (plan, unconfirmed) = (site.kedge("plan").run(), site.kedge("apply").run());
    assert_eq!(
        (plan.code, unconfirmed.code, site.writes()),
        (Some(2), Some(2), 0)
    );
    assert!(
        unconfirmed.stderr.contains("--yes") && unconfirmed.stdout == plan.stdout,
        "{unconfirmed:?}"
    );

    let site = site.built();
    let (writes, cluster) = (
        site.writes(),
        site.sim().inspect().guests.clusters.remove("demo").unwrap(),
    );
    assert_eq!(
        (
            cluster.bootstraps,
            cluster.members.len(),
            cluster.nodes.len()
        ),
        (1, 3, 5)
    );
    site.kedge("apply --yes").succeed();
    let plan: Value = serde_json::from_str(&site.kedge("plan --json").succeed()).unwrap();
    assert_eq!(
        (&plan["inSync"], &plan["changes"], site.writes()),
        (&json!(true), &json!([]), writes)
    );
}

#[test]
fn validate_needs_no_key_and_no_network() {
    let site = Site::of(5);
    assert_eq!(
        site.kedge("validate").succeed(),
        "Valid: 1 cluster, 5 nodes.\n"
    );
    let keyless = site
        .kedge("validate")
        .env_remove("SOPS_AGE_KEY_FILE")
        .succeed();
    assert!(
        keyless.contains("skipped: secrets/demo.sops.yaml, secrets/secrets.sops.yaml"),
        "{keyless}"
    );
    site.change(CLUSTER, "cores: 2", "cores: two");
    assert_eq!(
        site.kedge("validate")
            .env_remove("SOPS_AGE_KEY_FILE")
            .run()
            .code,
        Some(1)
    );
    assert!(site.sim().proxmox_requests().is_empty());
}

#[test]
fn render_shows_secrets_only_when_asked() {
    let site = Site::of(1);
    let bundle: Value = serde_json::from_str(
        &site
            .kedge("secret show --json secrets/demo.sops.yaml")
            .succeed(),
    )
    .unwrap();
    let token = bundle["trustdinfo"]["token"].as_str().unwrap();
    let shown = site.kedge("render demo-cp1").succeed();
    assert!(
        shown.contains("type: controlplane") && !shown.contains(token),
        "{shown}"
    );
    assert!(
        site.kedge("render demo-cp1 --show-secrets")
            .succeed()
            .contains(token)
    );
    assert!(
        site.kedge("render demo-cp7")
            .run()
            .stderr
            .contains("demo-cp1")
    );
}

#[test]
fn a_deleted_cluster_file_deletes_nothing_until_destroy() {
    let mut site = Site::of(2).built();
    site.is_judged = false;
    assert!(
        site.kedge("destroy demo --yes")
            .run()
            .stderr
            .contains("still declares")
    );
    std::fs::remove_file(site.path(CLUSTER)).unwrap();
    let (writes, applied) = (
        site.writes(),
        site.kedge("apply --yes --allow-destroy").run(),
    );
    assert!(applied.stderr.contains("kedge destroy demo"), "{applied:?}");
    assert_eq!(
        (site.kedge("destroy demo").run().code, site.writes()),
        (Some(2), writes)
    );
    site.kedge("destroy demo --yes").succeed();
    let world = site.sim().inspect();
    assert_eq!(
        (
            world.vms.into_keys().collect::<Vec<_>>(),
            world.ha_resources.len()
        ),
        (vec![9100], 0)
    );
}

fn delete_vm(sim: &Simulator, vmid: u32) {
    let path = format!("/nodes/{}/qemu/{vmid}", sim.inspect().vms[&vmid].host);
    sim.as_root("DELETE", &format!("/cluster/ha/resources/vm:{vmid}"), &[])
        .unwrap();
    sim.as_root("POST", &format!("{path}/status/stop"), &[])
        .unwrap();
    eventually("the VM's end", || {
        let _ = sim.as_root("DELETE", &path, &[("purge", "1")]);
        !sim.inspect().vms.contains_key(&vmid)
    });
}

#[test]
fn restore_rebuilds_from_the_snapshot_that_a_rollout_took() {
    let site = Site::of(2).built();
    assert!(
        site.kedge("restore demo --yes")
            .run()
            .stderr
            .contains("no snapshot")
    );
    site.change(CLUSTER, "policy:\n", "policy:\n  allowDowntime: true\n");
    site.write("talos/version", "v1.14.4\n");
    site.kedge("apply --yes --state-dir state").succeed();
    assert!(
        site.control("restore demo --yes")
            .run()
            .stderr
            .contains("nothing was restored")
    );

    let before = site.sim().inspect().guests.clusters.remove("demo").unwrap();
    delete_vm(site.sim(), 5_001_011);
    let (writes, refused) = (
        site.writes(),
        site.kedge("apply --yes --allow-destroy").run(),
    );
    assert!(
        refused.stderr.contains("kedge restore demo") && site.writes() == writes,
        "{refused:?}"
    );

    // Now nothing but the snapshot shows that there was a cluster.
    delete_vm(site.sim(), 5_001_021);
    std::fs::remove_dir_all(site.home().join(".local/state")).unwrap();
    site.control("restore demo --yes").succeed();
    let after = site.sim().inspect().guests.clusters.remove("demo").unwrap();
    assert_eq!(
        (after.quorum, after.nodes, after.data_marker),
        (true, before.nodes, before.data_marker)
    );
    site.kedge("plan").succeed();
}

#[test]
fn a_faulty_patch_keeps_nobody_from_logging_in() {
    let site = Site::of(1);
    site.write(
        "talos/resolver.yaml",
        "machine: {kubelet: {imgae: mirror.example/kubelet}}",
    );
    assert!(!site.kedge("validate").output().unwrap().status.success());
    for command in ["talosconfig demo", "kubeconfig demo"] {
        let output = site.kedge(command).output().unwrap();
        assert!(output.status.success() && !output.stdout.is_empty());
        assert!(String::from_utf8_lossy(&output.stderr).contains("imgae"));
    }
}

#[test]
fn the_simulator_s_referee_allows_as_many_workers_down_as_the_site_does() {
    let lengths = kedge_sim::Lengths {
        boot: Some(std::time::Duration::from_secs(1)),
        ..Default::default()
    };
    let site = Site::with(
        kedge_sim::Settings {
            lengths,
            ..Default::default()
        },
        7,
    );
    site.change(
        "clusters/demo.yaml",
        "policy:\n",
        "policy:\n  maxUnavailable: 50%\n",
    );
    let site = site.built();
    site.change("talos/version", "v1.14.3", "v1.14.4");
    let steps = site.kedge("apply --yes").run().stderr;
    let place = |step: &str| steps.find(step).expect(&steps);
    assert!(
        place("demo-w3: claim the node") < place("demo-w2: uncordon"),
        "{steps}"
    );
    assert_eq!(site.sim().stats().violations, []);
}
