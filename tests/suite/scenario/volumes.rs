//! Pods' volumes, and the storage systems that a drain has to mind. The tests play the CSI driver.

use kedge_model::{FindingKind, RunOptions};
use kedge_sim::Settings;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Lab;
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, id_in, interactive, vmid};

const VOLUME: &str = "ceph:vm-7777-pvc-1";

fn put(lab: &Lab, object: Value) {
    lab.person(|guests, now| guests.person_puts("demo", object, now));
}

async fn two_nodes() -> Lab {
    Lab::with_nodes(Settings::default(), 2).build().await
}

/// A workload of this kind has a volume on the worker.
async fn with_volume(kind: &str) -> Lab {
    let lab = two_nodes().await;
    let spec = json!({
        "nodeSelector": {"kubernetes.io/hostname": "demo-w1"},
        "containers": [{"name": "main", "image": "registry.example/db:1"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    });
    let labels = json!({"app": "db"});
    put(
        &lab,
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "db", "namespace": "default"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}}),
    );
    put(
        &lab,
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "pvc-1"},
        "spec": {"claimRef": {"namespace": "default", "name": "data"}}}),
    );
    put(
        &lab,
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "csi-1"},
        "spec": {"nodeName": "demo-w1", "source": {"persistentVolumeName": "pvc-1"}}}),
    );
    let form = [
        ("vmid", "7777"),
        ("filename", "vm-7777-pvc-1"),
        ("size", "4G"),
    ];
    lab.root("POST", "/nodes/pve1/storage/ceph/content", &form);
    lab.root_on("demo-w1", "PUT", "/config", &[("scsi1", VOLUME)]);
    sleep(MINUTE).await;
    lab.watched().await
}

fn forget_attachment(lab: &Lab) {
    lab.person(|guests, now| guests.person_deletes("demo", "VolumeAttachment", "", "csi-1", now));
}

fn detach(lab: &Lab) {
    lab.root_on("demo-w1", "PUT", "/config", &[("delete", "scsi1")]);
    forget_attachment(lab);
}

async fn until_detaching(lab: &Lab) {
    let is_detaching = |lab: &Lab| {
        let mut waits = lab.status().changes.into_iter().filter_map(|it| it.waits);
        waits.any(|wait| wait.reason.contains("pvc-1") && wait.reason.contains("being detached"))
    };
    lab.until(is_detaching).await;
}

async fn approve_removal(lab: &mut Lab) {
    lab.remove_node("demo-w1");
    let id = id_in(&lab.wait(MINUTE).await);
    lab.approve(&id);
}

#[tokio::test(start_paused = true)]
async fn a_reboot_waits_for_the_evicted_pods_volumes_but_not_for_ever() {
    for is_detached in [true, false] {
        let mut lab = with_volume("Deployment").await;
        lab.change(CLUSTER, "memory: 8192", "memory: 6144");
        until_detaching(&lab).await;
        lab.wait(MINUTE).await;
        assert_eq!(lab.power_cycles(), 0);
        if is_detached {
            detach(&lab);
            assert!(lab.within(MINUTE / 2, |lab| lab.power_cycles() == 1).await);
        }
        lab.settle().await;
        assert_eq!(lab.reboots(), [0, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_volume_of_a_pod_that_stays_holds_no_reboot_up() {
    let mut lab = with_volume("DaemonSet").await;
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    assert!(lab.within(MINUTE, |lab| lab.power_cycles() == 1).await);
}

#[tokio::test(start_paused = true)]
async fn a_node_with_a_volume_is_removed_once_that_is_detached() {
    // A DaemonSet's volume is detached only once its Node has gone.
    for (kind, runs) in [("Deployment", true), ("DaemonSet", false)] {
        let mut lab = with_volume(kind).await;
        approve_removal(&mut lab).await;
        until_detaching(&lab).await;
        lab.wait(MINUTE * 6).await;
        assert_eq!(lab.vm("demo-w1").running, runs);
        lab.start();
        detach(&lab);
        lab.settle().await;
        let world = lab.world();
        assert!(!world.vms.contains_key(&vmid("demo-w1")) && world.volumes.contains_key(VOLUME));
    }
}

#[tokio::test(start_paused = true)]
async fn a_removal_halts_in_time_while_the_vm_holds_a_volume() {
    let mut lab = with_volume("Deployment").await;
    forget_attachment(&lab);
    approve_removal(&mut lab).await;
    let words = [VOLUME, "stays attached"];
    assert_finds(&lab.until_halted().await, FindingKind::Halted, &words);
    lab.until(|lab| !lab.node("demo-w1").cordoned).await;
    assert!(!lab.vm("demo-w1").config["description"].contains("leaving"));
}

#[tokio::test(start_paused = true)]
async fn git_takes_neither_a_volumes_slot_nor_its_owners_id() {
    let mut lab = with_volume("Deployment").await;
    lab.kill();
    lab.change(CLUSTER, "memory: 8192", "memory: 8192, disks: {scsi1: 10}");
    let vm = |id| format!("vm{id}: {{vmid: {id}, template: 9100, storage: ceph}}");
    lab.share(&format!("vms: {{{}, {}}}", vm(7777), vm(9999)));
    let writes = lab.writes();
    let report = lab.apply(interactive()).await;
    for words in ["scsi1 holds", "under the id 7777", "under the id 9999"] {
        assert_finds(&report, FindingKind::Refused, &[words]);
    }
    assert_eq!(lab.writes(), writes);
}

fn custom(lab: &Lab, (api_version, kind): (&str, &str), name: &str, status: Value) {
    let metadata = json!({"name": name, "namespace": "default", "labels": {"name": name}});
    put(
        lab,
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "status": status}),
    );
}

const LONGHORN: (&str, &str) = ("longhorn.io/v1beta2", "Volume");
const ROOK: (&str, &str) = ("ceph.rook.io/v1", "CephCluster");
const POSTGRES: (&str, &str) = ("postgresql.cnpg.io/v1", "Cluster");

#[tokio::test(start_paused = true)]
async fn each_named_check_holds_a_rollout_up_until_its_system_is_well() {
    let mut lab = two_nodes().await;
    let volume = |robustness| json!({"state": "attached", "robustness": robustness});
    let ceph = |health| json!({"ceph": {"health": health}});
    let systems = [
        (
            LONGHORN,
            volume("degraded"),
            volume("healthy"),
            "`degraded`",
        ),
        (
            ROOK,
            ceph("HEALTH_WARN"),
            ceph("HEALTH_OK"),
            "`HEALTH_WARN`",
        ),
        (
            POSTGRES,
            json!({"phase": "Failing over"}),
            json!({"phase": "Cluster in healthy state"}),
            "`Failing over`",
        ),
    ];
    custom(
        &lab,
        LONGHORN,
        "idle",
        json!({"state": "detached", "robustness": "unknown"}),
    );
    for (kind, sick, ..) in &systems {
        custom(&lab, *kind, "one", sick.clone());
    }
    lab.policy("checks: [longhorn, rook, cloudnative-pg]");
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    for (kind, _, well, words) in systems {
        assert_waits(&lab.plan().await, words);
        custom(&lab, kind, "one", well);
    }
    lab.converge().await;
    assert_eq!(lab.reboots(), [0, 1]);

    lab.change(CLUSTER, "longhorn", "longhron");
    assert!(
        lab.load()
            .unwrap_err()
            .to_string()
            .contains("no check `longhron`")
    );
}

#[tokio::test(start_paused = true)]
async fn a_check_that_matches_nothing_says_so() {
    let mut lab = two_nodes().await;
    custom(&lab, LONGHORN, "idle", json!({"state": "detached"}));
    custom(&lab, LONGHORN, "other", json!({"state": "detached"}));
    let own = "{apiVersion: longhorn.io/v1beta2, kind: Volume, labels: {name: idle}, where: {status.state: atached}, condition: Ready}";
    lab.policy(&format!("checks: [longhorn, {own}]"));
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    let report = lab.plan().await;
    assert_finds(
        &report,
        FindingKind::Notice,
        &["Volume", "matches no object"],
    );
    assert_waits(&report, "`where` matches none of 1 objects");
}

#[tokio::test(start_paused = true)]
async fn topology_labels_are_set_if_asked_for_and_follow_a_move() {
    let mut lab = two_nodes().await;
    let labels = |lab: &Lab| {
        let labels = &lab.object("Node", "demo-w1")["metadata"]["labels"];
        json!([
            labels["topology.kubernetes.io/region"],
            labels["topology.kubernetes.io/zone"]
        ])
    };
    assert_eq!(labels(&lab), json!([null, null]));
    lab.change(
        CLUSTER,
        "\nkubernetes:\n",
        "\nkubernetes:\n  topologyRegion: home\n",
    );
    lab.converge_with(RunOptions::default()).await;
    assert_eq!(labels(&lab), json!(["home", lab.vm("demo-w1").host]));

    let lab = lab.watched().await;
    lab.root_on(
        "demo-w1",
        "POST",
        "/migrate",
        &[("target", "pve3"), ("online", "1")],
    );
    lab.until(|lab| labels(lab) == json!(["home", "pve3"]))
        .await;
    assert_eq!(lab.reboots(), [0, 0]);
}
