use kedge::orders::{Batch, Request};
use kedge_model::{Chore, FindingKind, RunOptions};
use kedge_sim::{GuestFault, Pve};

use super::{after_every_kill, request};
use crate::scenario::Lab;
use crate::scenario::lab::{
    CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, destructive, id_in, vmid,
};
use crate::scenario::maintenance::KINDS;
use crate::scenario::pods::bare_pod;

#[tokio::test(start_paused = true)]
async fn a_worker_gets_a_fresh_vm_after_approval_and_keeps_its_kept_disk() {
    let mut lab = Lab::empty();
    lab.change(
        CLUSTER,
        "memory: 8192",
        "memory: 8192, disks: {scsi1: {size: 4, keep: true}}",
    );
    let mut lab = lab.build().await.watched().await;
    let (old, kept) = (
        lab.uuid("demo-w1"),
        lab.vm("demo-w1").config["scsi1"].clone(),
    );
    let is_agreed = false;
    lab.ask(&Request {
        is_agreed,
        ..request(Chore::Replace, &["demo-w1"])
    })
    .unwrap();
    let report = lab.wait(HOUR).await;
    assert_waits(&report, "it is destructive");
    assert_eq!(lab.uuid("demo-w1"), old);

    let began = lab.clock.now();
    lab.approve(&id_in(&report));
    lab.finish_orders().await;
    assert!(
        lab.clock.now() < began + MINUTE * 8,
        "it sat out the grace time"
    );
    let fresh = lab.uuid("demo-w1");
    assert_ne!(fresh, old);
    assert_eq!(lab.vm("demo-w1").config["scsi1"], kept);
    assert_eq!(lab.alerts(FindingKind::Degraded), [""; 0]);
    assert!(!lab.transcript().contains("drift"), "{}", lab.transcript());
    assert!(lab.wait(HOUR).await.in_sync && lab.uuid("demo-w1") == fresh);
}

#[tokio::test(start_paused = true)]
async fn a_replacement_survives_every_kill() {
    for (kind, node) in KINDS
        .into_iter()
        .zip(["demo-cp1", "demo-w1", "demo-w1", "demo-cp3"])
    {
        let lab = Lab::on_hosts(3, 4, kind).build().await;
        let old = lab.uuid(node);
        after_every_kill(
            lab,
            |lab| lab.order(Chore::Replace, node),
            |lab, keeps_state| {
                // Without its order, one that is not yet leaving goes back into service.
                assert!(
                    lab.uuid(node) != old || !keeps_state,
                    "{}",
                    lab.transcript()
                );
                let transcript = lab.transcript();
                let (_, ordered) = transcript.split_once("asked to replace").unwrap();
                let fresh = ordered.split_once("start the VM").unwrap_or_default().1;
                assert!(!fresh.contains("destroy the VM"), "{transcript}");
                assert_eq!(lab.members().len(), 3);
                assert_eq!(lab.world().guests.clusters["demo"].bootstraps, 1);
            },
        )
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_control_plane_is_replaced_and_a_healthy_one_waits_for_that() {
    let lab = Lab::built().await.watched().await;
    let old = ["demo-cp1", "demo-cp2"].map(|node| lab.uuid(node));
    lab.inject(GuestFault::NodeHangs {
        node: "demo-cp2".into(),
    });
    lab.wait(MINUTE * 2).await;
    lab.order(Chore::Replace, "demo-cp1");
    assert_finds(
        &lab.wait(HOUR).await,
        FindingKind::Refused,
        &["demo-cp1", "no quorum"],
    );
    assert_eq!(lab.uuid("demo-cp1"), old[0]);
    lab.order(Chore::Replace, "demo-cp2");
    lab.finish_orders().await;
    assert!(lab.uuid("demo-cp1") != old[0] && lab.uuid("demo-cp2") != old[1]);
    assert_eq!(lab.members().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_command_waits_long_enough_to_replace_a_worker_that_has_just_died() {
    let node = || "demo-w1".into();
    for fault in [
        GuestFault::NodeHangs { node: node() },
        GuestFault::NodeUnreachable { node: node() },
    ] {
        let mut lab = Lab::built().await;
        let old = lab.uuid("demo-w1");
        lab.inject(fault);
        let mut input = lab.input(RunOptions {
            orders_only: true,
            ..destructive()
        });
        let request = request(Chore::Replace, &["demo-w1"]);
        let batch = Batch::of(&request, &lab.context(&lab.journal), &input).await;
        input.options = input.options.with_orders(&batch.unwrap().orders);
        lab.apply_unforeseen(input).await;
        assert_ne!(lab.uuid("demo-w1"), old, "{}", lab.transcript());
    }
}

#[tokio::test(start_paused = true)]
async fn a_halt_outlasts_the_replacement_of_its_node_and_a_refused_one() {
    for (nodes, node, is_replaced) in [(5, "demo-w1", true), (2, "demo-cp1", false)] {
        let mut lab = Lab::with_nodes(Default::default(), nodes);
        lab.policy("allowDowntime: true");
        let mut lab = lab.build().await.watched().await;
        let old = lab.uuid(node);
        lab.inject(GuestFault::UpgradeReverts { node: node.into() });
        lab.write("talos/version", "v1.14.4");
        lab.push();
        lab.until_halted().await;
        lab.wait(MINUTE * 5).await;
        lab.order(Chore::Replace, node);
        assert_finds(&lab.wait(MINUTE * 20).await, FindingKind::Halted, &[node]);
        assert_eq!(lab.uuid(node) != old, is_replaced, "{}", lab.transcript());
        assert_eq!(lab.reboots().last(), Some(&0), "{}", lab.transcript());
    }
}

async fn assert_is_refused(lab: Lab, node: &str, why: &str) {
    let (old, writes) = (lab.uuid(node), lab.writes());
    lab.order(Chore::Replace, node);
    assert_finds(&lab.wait(HOUR).await, FindingKind::Refused, &[why]);
    assert_eq!((lab.uuid(node), lab.writes()), (old, writes));
}

#[tokio::test(start_paused = true)]
async fn the_only_copy_of_etcd_is_never_replaced() {
    let lone = Lab::on_hosts(3, 2, (Pve::V9, false))
        .build()
        .await
        .watched()
        .await;
    assert_is_refused(lone, "demo-cp1", "the only copy of etcd's data").await;

    let lab = Lab::built().await.watched().await;
    for node in ["demo-cp1", "demo-cp2"] {
        lab.inject(GuestFault::NodeHangs { node: node.into() });
    }
    lab.wait(MINUTE * 2).await;
    assert_is_refused(lab, "demo-cp1", "may hold the only copy").await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_destroyed_that_could_not_be_made_again() {
    let mut lab = Lab::built().await;
    lab.change(CLUSTER, "template: 9100", "template: 9999");
    lab.start();
    lab.wait(MINUTE).await;
    assert_is_refused(lab, "demo-w1", "there is no template 9999").await;
}

#[tokio::test(start_paused = true)]
async fn consent_given_beforehand_does_not_cover_a_pod_without_a_controller() {
    let mut lab = Lab::built().await.watched().await;
    lab.person(|guests, now| guests.person_puts("demo", bare_pod("only-copy", "demo-w2"), now));
    let old = lab.uuid("demo-w2");
    lab.order(Chore::Replace, "demo-w2");
    let report = lab.wait(HOUR).await;
    assert!(
        report.changes[0]
            .fields
            .iter()
            .any(|it| it.name == "pod default/only-copy")
    );
    assert_eq!(lab.uuid("demo-w2"), old);
    lab.approve(&id_in(&report));
    lab.finish_orders().await;
    assert_ne!(lab.uuid("demo-w2"), old);
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_replacement_is_taken_back_in_mid_drain_returns_to_service() {
    let lab = Lab::built().await.watched().await;
    let old = lab.uuid("demo-w1");
    lab.order(Chore::Replace, "demo-w1");
    while !lab.node("demo-w1").cordoned {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    lab.cancel(Chore::Replace, "demo-w1");
    lab.finish_orders().await;
    assert_eq!(lab.uuid("demo-w1"), old);
    lab.assert_all_in_service();
}

#[tokio::test(start_paused = true)]
async fn an_order_is_not_for_a_vm_that_has_been_restored_since() {
    let mut lab = Lab::built().await.watched().await;
    let backup = lab.sim.back_up(vmid("demo-w1")).unwrap();
    lab.pause();
    lab.order(Chore::Replace, "demo-w1");
    lab.wait(MINUTE).await;
    lab.sim.restore(backup).unwrap();
    lab.wait(MINUTE * 10).await;
    lab.resume();
    lab.finish_orders().await;
    assert!(!lab.transcript().contains("destroy the VM"));
}

#[tokio::test(start_paused = true)]
async fn a_sick_control_plane_goes_ahead_of_the_rollout_that_waits_for_it() {
    let mut lab = Lab::built().await.watched().await;
    lab.change(CLUSTER, "memory: 8192", "memory: 6144");
    lab.until(|lab| lab.vm("demo-w1").config["description"].contains("\"claim\""))
        .await;
    lab.inject(GuestFault::DiskCorrupt {
        node: "demo-cp3".into(),
    });
    lab.order(Chore::Replace, "demo-cp3");
    lab.finish_orders().await;
    assert_eq!(lab.reboots()[3], 1, "{}", lab.transcript());
    lab.assert_all_in_service();
}
