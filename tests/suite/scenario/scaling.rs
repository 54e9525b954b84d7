//! Nodes that come and go.

use kedge_model::{Action, FindingKind, Impact, Role, RunOptions};
use kedge_sim::referee::ViolationKind;
use kedge_sim::{Fault, GuestFault, Settings, TaskKind};

use super::Lab;
use super::lab::{
    CLUSTER, HOUR, MINUTE, assert_finds, assert_waits, destructive, id_in, interactive, vmid,
};

fn assert_gone(lab: &Lab, node: &str) {
    let (world, service) = (lab.world(), format!("vm:{}", vmid(node)));
    assert!(!world.vms.contains_key(&vmid(node)) && !world.ha_resources.contains_key(&vmid(node)));
    assert!(
        !world
            .ha_rules
            .values()
            .any(|rule| rule["resources"].contains(&service))
    );
    assert!(
        !world
            .volumes
            .values()
            .any(|volume| volume.owner == vmid(node))
    );
    assert!(
        !lab.members()
            .iter()
            .chain(&world.guests.clusters["demo"].nodes)
            .any(|name| name == node)
    );
}

#[tokio::test(start_paused = true)]
async fn control_planes_join_one_at_a_time() {
    let mut lab = Lab::empty_with(
        Settings {
            hosts: 5,
            ..Settings::default()
        },
        Default::default(),
    )
    .build()
    .await;
    lab.add_node(Role::ControlPlane, 4);
    lab.add_node(Role::ControlPlane, 5);
    lab.start();
    let watch = |lab: &Lab| {
        let guests = lab.world().guests;
        let votes = |name: &str| {
            guests.clusters["demo"]
                .members
                .iter()
                .any(|member| member.name == name && !member.learner)
        };
        assert!(
            guests
                .nodes
                .iter()
                .filter(|(name, node)| node.role == Some(Role::ControlPlane) && !votes(name))
                .count()
                <= 1
        );
        lab.status().in_sync
    };
    lab.until(watch).await;
    assert_eq!(lab.members().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_removed_node_loses_everything_after_approval() {
    for node in ["demo-cp1", "demo-cp3", "demo-w1"] {
        let mut lab = Lab::built().await;
        lab.remove_node(node);
        let (writes, report) = (lab.writes(), lab.apply(interactive()).await);
        assert!(
            report
                .changes
                .iter()
                .map(|change| (change.action, change.impact))
                .eq([(Action::Remove, Impact::Destructive)])
        );
        lab.start();
        assert_waits(&lab.wait(HOUR).await, "kedge approve");
        assert_eq!(lab.writes(), writes);
        lab.approve(&id_in(&report));
        lab.settle().await;
        assert_gone(&lab, node);
        assert!(lab.world().guests.clusters["demo"].quorum);
    }
}

#[tokio::test(start_paused = true)]
async fn a_removal_that_would_lose_quorum_is_refused() {
    let mut lab = Lab::built().await;
    lab.inject(GuestFault::NodeUnreachable {
        node: "demo-cp2".into(),
    });
    lab.remove_node("demo-cp3");
    let writes = lab.writes();
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &["demo-cp3", "no quorum"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_new_node_joins_before_the_one_it_replaces_leaves() {
    let mut lab = Lab::built().await;
    lab.remove_node("demo-cp1");
    lab.add_node(Role::ControlPlane, 4);
    lab.converge_with(destructive()).await;
    assert_gone(&lab, "demo-cp1");
    assert_eq!(lab.members(), ["demo-cp2", "demo-cp3", "demo-cp4"]);
    let transcript = lab.transcript();
    assert!(transcript.rfind("record that it has joined") < transcript.find("leave etcd"));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_dead_can_be_removed() {
    for node in ["demo-cp2", "demo-w1"] {
        let mut lab = Lab::built().await;
        lab.inject(GuestFault::NodeUnreachable { node: node.into() });
        tokio::time::sleep(MINUTE * 5).await;
        lab.remove_node(node);
        lab.converge_with(destructive()).await;
        assert_gone(&lab, node);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_vm_was_deleted_first_still_leaves_etcd_and_kubernetes() {
    for node in ["demo-cp2", "demo-w1"] {
        let mut lab = Lab::built().await;
        lab.delete_vm(node).await;
        tokio::time::sleep(MINUTE * 5).await;
        lab.remove_node(node);
        let report = lab.apply(destructive()).await;
        assert_waits(&report, "joined it by hand");
        lab.converge_with(RunOptions {
            approved: [id_in(&report)].into(),
            ..interactive()
        })
        .await;
        assert_gone(&lab, node);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_an_undeclared_disk_is_not_destroyed() {
    let mut lab = Lab::built().await;
    lab.root_on("demo-w1", "PUT", "/config", &[("scsi1", "ceph:8")]);
    let (volume, writes) = (
        lab.vm("demo-w1").config["scsi1"]
            .split(',')
            .next()
            .unwrap()
            .to_owned(),
        lab.writes(),
    );
    lab.remove_node("demo-w1");
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &[&volume],
    );
    assert!(lab.world().volumes.contains_key(&volume) && lab.writes() == writes);
}

#[tokio::test(start_paused = true)]
async fn a_failed_destroy_is_reported_and_carried_on_with() {
    let mut lab = Lab::built().await;
    lab.inject(Fault::FailTasks {
        kind: TaskKind::Destroy,
        count: 100,
    });
    lab.remove_node("demo-w1");
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Failed,
        &["qmdestroy"],
    );
    lab.inject(Fault::Clear);
    lab.converge().await;
    assert_gone(&lab, "demo-w1");
}

#[tokio::test(start_paused = true)]
async fn a_lost_control_plane_is_replaced_after_approval() {
    for loses_vm in [true, false] {
        let mut lab = Lab::built().await;
        if loses_vm {
            lab.delete_vm("demo-cp1").await
        } else {
            lab.inject(GuestFault::EtcdDataLost {
                node: "demo-cp1".into(),
            })
        }
        let talos_writes = lab.sim.stats().talos.writes;
        lab.start();
        let report = lab.wait(HOUR).await;
        assert_waits(&report, "kedge approve");
        assert_eq!(
            (
                lab.sim.stats().talos.writes,
                lab.world().vms.contains_key(&vmid("demo-cp1"))
            ),
            (talos_writes, !loses_vm)
        );
        lab.approve(&id_in(&report));
        lab.settle().await;
        lab.until(|lab| lab.node("demo-cp1").healthy && lab.members().len() == 3)
            .await;
        assert_eq!(lab.world().guests.clusters["demo"].bootstraps, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_cluster_file_leaves_orphans_until_they_are_destroyed() {
    let mut lab = Lab::built().await;
    let writes = lab.writes();
    lab.files.remove(CLUSTER);
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Notice,
        &["demo-cp1 (5001011)", "kedge destroy demo"],
    );
    assert_eq!(lab.writes(), writes);

    let consented = [
        ViolationKind::NotDrained,
        ViolationKind::TwoNodesDown,
        ViolationKind::QuorumLost,
        ViolationKind::MemberErased,
    ];
    lab.sim.with_guests(|guests, _| {
        for kind in consented {
            guests.referee_mut().allow(kind);
        }
    });
    lab.converge_with(RunOptions {
        destroy: Some("demo".into()),
        ..destructive()
    })
    .await;
    let world = lab.world();
    assert_eq!(
        (
            Vec::from_iter(world.vms.into_keys()),
            world.ha_resources.len(),
            world.ha_rules.len()
        ),
        (vec![9100], 0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_left_git_counts_as_down_with_its_host() {
    let mut lab = Lab::empty();
    lab.change(CLUSTER, "ha: true", "ha: false");
    let mut lab = lab.build().await.watched().await;
    let host = lab.vm("demo-w1").host;
    let configs = lab.world().guests.nodes["demo-cp1"].active_config.clone();
    lab.inject(Fault::HostDown { host });
    lab.remove_node("demo-w1");
    lab.patch_all(super::bad_configs::KUBELET_FLAG);
    assert_waits(&lab.wait(MINUTE * 5).await, "demo-w1");
    assert_eq!(lab.world().guests.nodes["demo-cp1"].active_config, configs);
}
