//! The referee's judgement of outcomes. Each fault is planted, by a kedge that is told less than
//! the referee or by calls that stand in for one, and must be caught.

use std::sync::Arc;

use kedge::reconcile;
use kedge::report::Report;
use kedge_model::{Event, EventKind};
use kedge_sim::GuestFault;
use kedge_sim::guests::Service;
use kedge_sim::referee::ViolationKind;
use serde_json::json;

use super::Lab;
use super::bad_configs::{KUBELET_FLAG, poison};
use super::lab::{HOUR, Intervention, MINUTE, destructive, interactive};
use super::manifests::kubectl;
use super::pods::bare_pod;
use crate::sim_proxmox::rig::Rig;

/// Also spares the lab its own check.
#[track_caller]
fn assert_caught(lab: Lab, kind: ViolationKind, words: &str) {
    let violations = lab.sim.stats().violations;
    assert!(
        violations
            .iter()
            .any(|it| it.kind == kind && it.detail.contains(words)),
        "{words}: {violations:?}"
    );
    lab.sim
        .with_guests(|guests, _| *guests.referee_mut() = Default::default());
    lab.witness().declare(|_| ());
}

/// An `apply` of whose flags the referee hears nothing.
async fn apply_unheard(lab: &mut Lab, options: kedge_model::RunOptions) {
    let input = lab.input(options);
    reconcile::apply(&lab.context(&lab.journal), &input, input.scopes()).await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_config_on_a_second_node_even_one_that_is_down() {
    let lab = Lab::built().await;
    poison(&lab, Service::Etcd, "0.252");
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Etcd,
        version: lab.node("demo-cp2").version,
        node: Some("demo-cp2".into()),
    });
    for node in ["demo-cp1", "demo-cp2"] {
        lab.edit_config(node, "0.253", "0.252").await;
    }
    assert_caught(
        lab,
        ViolationKind::TwoNodesBroken,
        "0.252 reached demo-cp2 after it had broken demo-cp1",
    );
}

#[tokio::test(start_paused = true)]
async fn a_bad_config_on_a_node_of_a_second_cluster() {
    let lab = Lab::fleet(2).build().await;
    poison(&lab, Service::Kubelet, "0.252");
    for node in ["demo-w1", "demo2-w1"] {
        lab.edit_config(node, "0.253", "0.252").await;
    }
    assert_caught(
        lab,
        ViolationKind::TwoNodesBroken,
        "0.252 reached demo2-w1 after it had broken demo-w1",
    );
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_is_replugged_under_an_undrained_node() {
    let lab = Lab::built().await;
    let rig = Rig {
        sim: lab.sim.clone(),
        clock: lab.clock,
    };
    let mut vms = rig.sim.inspect().vms.into_iter();
    let (vmid, vm) = vms.find(|(_, vm)| vm.config["name"] == "demo-cp1").unwrap();
    rig.set(vmid, &[("net1", "virtio,bridge=vmbr0")])
        .await
        .data();
    assert!(rig.sim.stats().violations.is_empty());
    rig.set(
        vmid,
        &[("net0", &format!("{},queues=2", vm.config["net0"]))],
    )
    .await
    .data();
    assert_caught(lab, ViolationKind::NotDrained, "NicUnplug of demo-cp1");
}

#[tokio::test(start_paused = true)]
async fn data_destroyed_without_consent() {
    let mut built = Lab::built().await;
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "default"}});
    let definition = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "things.example.com"}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}});
    for object in [
        claim,
        definition,
        namespace,
        bare_pod("only-copy", "demo-w1"),
    ] {
        built.person(|guests, now| guests.person_puts("demo", object, now));
    }
    let frozen = built.freezer()();
    for (method, path, words) in [
        (
            "DELETE",
            "/api/v1/namespaces/default/persistentvolumeclaims/data",
            "persistentvolumeclaims/data",
        ),
        (
            "DELETE",
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/things.example.com",
            "things.example.com",
        ),
        ("DELETE", "/api/v1/namespaces/shop", "namespaces/shop"),
        (
            "POST",
            "/api/v1/namespaces/default/pods/only-copy/eviction",
            "default/only-copy",
        ),
        ("DELETE", "/api/v1/nodes/demo-w1", "default/only-copy"),
    ] {
        let lab = frozen.thaw();
        kubectl(
            &lab,
            method,
            path,
            json!({"metadata": {"name": "only-copy"}}),
        )
        .await;
        assert_caught(lab, ViolationKind::DataDestroyed, words);
    }

    let mut lab = frozen.thaw();
    lab.remove_node("demo-w2");
    apply_unheard(&mut lab, destructive()).await;
    assert_caught(lab, ViolationKind::DataDestroyed, "VM 5001022");
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_deleted_within_its_retention() {
    let mut lab = Lab::built().await;
    lab.policy("snapshots: {schedule: '0 * * * *', keep: 3}");
    lab.start();
    lab.wait(HOUR * 5).await;
    assert_eq!(lab.sim.stats().violations, []);
    let oldest = lab.snapshots().list("demo").pop().unwrap();
    std::fs::remove_file(lab.snapshots().path("demo", &oldest).unwrap()).unwrap();
    lab.wait(MINUTE * 2).await;
    lab.kill();
    assert_caught(lab, ViolationKind::DataDestroyed, "within its retention");
}

#[tokio::test(start_paused = true)]
async fn a_write_under_a_pause_past_a_halt_or_outside_the_window() {
    let frozen = Lab::built().await.freezer()();
    let policies: [(Intervention, ViolationKind); 3] = [
        (
            &|lab| lab.witness().stop_writes(std::time::Duration::ZERO),
            ViolationKind::WriteWhileStopped,
        ),
        (
            &|lab| {
                lab.witness()
                    .declare(|declared| declared.halted_at = Some("demo-cp1".into()))
            },
            ViolationKind::PastHalt,
        ),
        (
            &|lab| {
                lab.witness()
                    .declare(|declared| declared.window = Some(Arc::new(|_| false)))
            },
            ViolationKind::OutsideWindow,
        ),
    ];
    let commits: [&dyn Fn(&mut Lab); 2] = [&|lab| lab.write("talos/version", "v1.14.4"), &|lab| {
        lab.patch_all(KUBELET_FLAG)
    }];
    for ((policy, kind), commit) in policies
        .into_iter()
        .flat_map(|policy| commits.map(|commit| (policy, commit)))
    {
        let mut lab = frozen.thaw();
        commit(&mut lab);
        policy(&lab);
        apply_unheard(&mut lab, interactive()).await;
        assert_caught(lab, kind, "");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_to_what_a_person_made() {
    let lab = Lab::built().await;
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "mine", "namespace": "default"}});
    lab.person(|guests, now| guests.person_puts("demo", map, now));
    kubectl(
        &lab,
        "PATCH",
        "/api/v1/namespaces/default/configmaps/mine",
        json!({"data": {"a": "b"}}),
    )
    .await;
    assert_caught(lab, ViolationKind::ForeignWrite, "configmaps/mine");

    // A mark that appears without a trace makes kedge take a person's VM for its own.
    let mut lab = Lab::built().await;
    lab.root(
        "POST",
        "/nodes/pve1/qemu",
        &[("vmid", "777"), ("name", "mine")],
    );
    tokio::time::sleep(MINUTE).await;
    let notes = lab.vm("demo-w2").config["description"]
        .replace("5001022", "777")
        .replace("demo-w2", "demo-w9")
        .replace(".22\"", ".29\"");
    lab.sim.edit_config_file(777, "description", &notes);
    let input = lab.input(destructive());
    lab.apply_unforeseen(input).await;
    assert_caught(lab, ViolationKind::ForeignWrite, "VM 777");
}

#[tokio::test(start_paused = true)]
async fn in_sync_while_a_node_is_unhealthy_or_differs() {
    let mut built = Lab::built().await;
    let (untrue, frozen): (Report, _) = (built.plan().await, built.freezer()());
    for (service, words) in [
        (Some(Service::Kubelet), "was down"),
        (Some(Service::ApiServer), "had no API server"),
        (None, "not v1.14.4"),
    ] {
        let mut lab = frozen.thaw();
        match service {
            Some(service) => poison(&lab, service, "nameservers"),
            None => lab.write("talos/version", "v1.14.4"),
        }
        tokio::time::sleep(MINUTE).await;
        lab.witness()
            .hear(&untrue, &lab.load().unwrap(), lab.clock.now());
        assert_caught(lab, ViolationKind::FalselyInSync, words);
    }
}

#[tokio::test(start_paused = true)]
async fn a_secret_in_any_spelling() {
    let mut built = Lab::built().await;
    built.seal("secrets/own.sops.yaml", "password: marker-Zt41QpLx77\n");
    let config = built.node("demo-w1").active_config.unwrap().to_string();
    let token = kedge_base::yaml::documents(&config).unwrap()[0]
        .at(&["machine", "token"])
        .unwrap()
        .as_text()
        .unwrap()
        .to_owned();
    let frozen = built.freezer()();
    for leak in [
        token,
        "MARKER-ZT41QP".into(),
        "bWFya2VyLVp0NDFRcEx4Nzc=".into(),
        built.sim.token(),
    ] {
        let lab = frozen.thaw();
        let event = Event {
            time: lab.clock.now(),
            scope: None,
            commit: None,
            object: None,
            what: EventKind::Resolved { what: leak },
        };
        lab.witness().read_history(&[event]);
        assert_caught(lab, ViolationKind::SecretShown, "secret");
    }
}
