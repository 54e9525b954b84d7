//! etcd's members, versions and first start, where Talos differs from the plain case.

use kedge_model::{FindingKind, Role};
use kedge_sim::Settings;
use kedge_sim::guests::{GuestFault, Service};

use super::Lab;
use super::lab::{CLUSTER, MINUTE, assert_finds, destructive, interactive, on_talos, vmid};

/// Each control plane has a storage NIC, whose address etcd advertises since it sorts first. With
/// `host_names`, their members do not go by their names in Git either.
async fn with_storage_nics(host_names: bool) -> Lab {
    let mut lab = Lab::empty();
    for index in 1..=3 {
        let id = format!("vmid: 500101{index}");
        let mut keys =
            format!("{id}, vm: {{nics: {{net1: {{bridge: vmbr0, ip: 10.0.0.{index}/24}}}}}}");
        if host_names {
            keys += &format!(
                ", patches: [{{apiVersion: v1alpha1, kind: HostnameConfig, auto: 'off', hostname: Host{index}.lab.example}}]"
            );
        }
        lab.change(CLUSTER, &id, &keys);
    }
    lab.build().await
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_leaves_etcd_whatever_its_member_advertises() {
    for host_names in [false, true] {
        let mut lab = with_storage_nics(host_names).await;
        let name = if host_names { "host1" } else { "demo-cp1" };
        assert_eq!(
            lab.object("Node", name)["status"]["addresses"][0]["address"],
            "10.0.0.1"
        );
        for (node, left) in [("demo-cp3", 2), ("demo-cp2", 1)] {
            lab.remove_node(node);
            lab.converge_with(destructive()).await;
            assert_eq!(lab.members().len(), left);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_member_of_a_silent_or_lost_control_plane_is_found_by_its_host_name() {
    for host_names in [false, true] {
        let start = with_storage_nics(host_names).await.freezer()();

        let mut lab = start.thaw();
        lab.inject(GuestFault::NodeUnreachable {
            node: "demo-cp3".into(),
        });
        lab.remove_node("demo-cp3");
        tokio::time::sleep(MINUTE * 2).await;
        lab.converge_with(destructive()).await;
        assert_eq!(lab.members().len(), 2);

        let mut lab = start.thaw();
        lab.delete_vm("demo-cp3").await;
        tokio::time::sleep(MINUTE * 2).await;
        lab.converge_with(destructive()).await;
        assert_eq!(lab.members().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_with_a_second_nic_does_not_block_its_own_repair() {
    let mut lab = with_storage_nics(false).await.watched().await;
    lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Etcd,
        version: "1.14.4".parse().unwrap(),
        node: None,
    });
    lab.write("talos/version", "v1.14.4");
    lab.until_halted().await;
    lab.write("talos/version", "v1.14.3");
    lab.settle().await;
    assert_eq!(lab.reboots(), [2, 0, 0, 0, 0]);
}

/// Its upgrade to a Talos with a newer etcd has halted, because this service is unhealthy.
async fn halted_on_next_minor(nodes: usize, service: Service, node: Option<&str>) -> Lab {
    let mut lab = Lab::with_nodes(on_talos("1.13.5"), nodes.try_into().unwrap());
    lab.policy("allowDowntime: true");
    let mut lab = lab.build().await.watched().await;
    lab.inject(GuestFault::UnhealthyOnVersion {
        service,
        version: "1.14.3".parse().unwrap(),
        node: node.map(String::from),
    });
    lab.write("talos/version", "v1.14.3");
    lab.until_halted().await;
    lab
}

#[tokio::test(start_paused = true)]
async fn talos_does_not_go_back_to_an_etcd_that_cannot_read_the_data() {
    for (nodes, last) in [(1, "demo-cp1"), (3, "demo-cp3")] {
        let mut lab = halted_on_next_minor(nodes, Service::Kubelet, Some(last)).await;
        assert_finds(
            &lab.status(),
            FindingKind::Halted,
            &["a revert would be refused"],
        );

        lab.write("talos/version", "v1.13.5");
        let report = lab.wait(MINUTE * 10).await;
        assert_finds(
            &report,
            FindingKind::Refused,
            &["etcd", "v3.7", "set `talos.version` to v1.14.3"],
        );
        assert_eq!(lab.reboots(), vec![1; nodes]);

        lab.inject(GuestFault::ClearGuests);
        lab.write("talos/version", "v1.14.3");
        lab.settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_minor_is_reverted_while_etcd_has_not_moved_on() {
    for (nodes, service) in [(1, Service::Etcd), (3, Service::Kubelet)] {
        let mut lab = halted_on_next_minor(nodes, service, None).await;
        assert_finds(&lab.status(), FindingKind::Halted, &["revert the commit"]);
        lab.write("talos/version", "v1.13.5");
        lab.settle().await;
        assert_eq!(lab.reboots()[0], 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_halt_half_way_through_a_minor_advises_no_revert() {
    let mut lab = halted_on_next_minor(3, Service::Kubelet, Some("demo-cp2")).await;
    assert_finds(
        &lab.status(),
        FindingKind::Halted,
        &["fix the cause", "a revert would be refused"],
    );
    lab.inject(GuestFault::ClearGuests);
    lab.resume();
    lab.settle().await;
    assert_eq!(lab.reboots(), [1, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_bootstrap_is_left_the_time_to_pull_etcd() {
    let mut lab = Lab::with_nodes(Settings::default(), 1);
    lab.inject(GuestFault::SlowEtcdPull {
        node: "demo-cp1".into(),
    });
    lab.start();
    assert!(lab.within(MINUTE * 15, |lab| lab.status().in_sync).await);
    assert_eq!(
        lab.transcript().matches(": bootstrap etcd").count(),
        1,
        "{}",
        lab.transcript()
    );
}

#[tokio::test(start_paused = true)]
async fn a_bootstrap_that_a_reboot_has_cut_short_is_asked_for_again() {
    let mut lab = Lab::with_nodes(Settings::default(), 1);
    lab.inject(GuestFault::SlowEtcdPull {
        node: "demo-cp1".into(),
    });
    lab.start();
    lab.until(|lab| lab.transcript().contains(": bootstrap etcd"))
        .await;
    lab.wait(MINUTE).await;
    lab.person(|guests, now| guests.person_reboots("demo-cp1", now));
    assert!(lab.within(MINUTE * 10, |lab| lab.status().in_sync).await);
}

#[tokio::test(start_paused = true)]
async fn control_planes_that_gave_up_waiting_join_soon_after_a_late_bootstrap() {
    let mut lab = Lab::with_nodes(Settings::default(), 3);
    lab.start();
    lab.until(|lab| lab.transcript().matches("apply the first config").count() == 3)
        .await;
    lab.kill();
    tokio::time::sleep(MINUTE * 35).await;
    lab.start();
    assert!(
        lab.within(MINUTE * 10, |lab| lab.status().in_sync).await,
        "{}",
        lab.transcript()
    );
    assert_eq!((lab.members().len(), lab.reboots()), (3, vec![0, 1, 1]));
}

#[tokio::test(start_paused = true)]
async fn a_join_that_a_dead_member_blocks_names_it_and_ends_once_it_is_removed() {
    let mut lab = Lab::built().await;
    lab.inject(GuestFault::NodeUnreachable {
        node: "demo-cp3".into(),
    });
    lab.add_node(Role::ControlPlane, 4);
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Refused,
        &["demo-cp4", "while its member demo-cp3", "out of Git"],
    );

    tokio::time::sleep(MINUTE * 20).await;
    lab.remove_node("demo-cp3");
    lab.converge_with(destructive()).await;
    assert_eq!(lab.members(), ["demo-cp1", "demo-cp2", "demo-cp4"]);
    assert!(!lab.world().vms.contains_key(&vmid("demo-cp3")));
}
