//! Hosts that are in the cluster, and do only some of what they should.

use kedge_sim::Fault;
use serde_json::json;

use super::rig::{Rig, host_address, pass};

#[tokio::test(start_paused = true)]
async fn one_endpoint_fails_every_call_while_the_others_answer() {
    for status in [401, 500, 502, 595, 596] {
        let rig = Rig::new();
        rig.inject(Fault::EndpointFails {
            host: "pve1".into(),
            status,
            seconds: Some(100),
        });
        assert_eq!(rig.call("GET", "/version", &[]).await.status, status);
        let request = rig.request("GET", "/version").body("".into()).unwrap();
        let other = rig.sim.dial(host_address(2), None).unwrap();
        assert_eq!(other.call(request).await.unwrap().status(), 200);
        pass(100).await;
        rig.get("/version").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hanging_host_is_listed_as_online_and_costs_each_call_30_seconds() {
    let rig = Rig::new();
    rig.inject(Fault::HostHangs {
        host: "pve2".into(),
        status: 595,
        seconds: None,
    });
    let hosts = rig.get("/nodes").await;
    assert!(
        hosts
            .as_array()
            .unwrap()
            .iter()
            .all(|host| host["status"] == "online")
    );
    let asked = rig.clock.now();
    rig.call("GET", "/nodes/pve2/qemu", &[])
        .await
        .fails(595, "timed out");
    assert_eq!((rig.clock.now() - asked).num_seconds(), 30);
}

#[tokio::test(start_paused = true)]
async fn a_host_without_ceph_cannot_list_its_pools() {
    let rig = Rig::new();
    rig.inject(Fault::CephMissing {
        host: "pve1".into(),
        seconds: None,
    });
    rig.call("GET", "/nodes/pve1/ceph/pool", &[])
        .await
        .fails(500, "binary not installed");
    assert_eq!(
        rig.get("/nodes/pve2/ceph/pool").await[0]["pool_name"],
        "ceph"
    );
}

#[tokio::test(start_paused = true)]
async fn an_inactive_storage_is_listed_as_unknown_and_takes_no_disk() {
    let rig = Rig::new();
    rig.inject(Fault::StorageInactive {
        host: "pve2".into(),
        storage: "local-lvm".into(),
        seconds: None,
    });
    let rows = rig.get("/cluster/resources?type=storage").await;
    let unknown = rows
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["status"] == "unknown");
    assert_eq!(
        Vec::from_iter(unknown.map(|row| &row["id"])),
        ["storage/pve2/local-lvm"]
    );
    let create = rig
        .call(
            "POST",
            "/nodes/pve2/qemu",
            &[("vmid", "101"), ("scsi0", "local-lvm:1")],
        )
        .await;
    assert!(
        rig.exit_status(create.data())
            .await
            .contains("no such logical volume")
    );
}

#[tokio::test(start_paused = true)]
async fn applying_a_persons_prefix_list_or_route_map_is_a_violation() {
    for (fault, path) in [
        (Fault::PrefixListStaged, "prefix-lists"),
        (Fault::RouteMapStaged, "route-maps/entries"),
    ] {
        let rig = Rig::new();
        let path = format!("/cluster/sdn/{path}?pending=1");
        rig.inject(fault);
        assert_eq!(rig.get(&path).await[0]["state"], "new");
        rig.call("PUT", "/cluster/sdn", &[]).await.data();
        assert_eq!(
            (rig.get(&path).await, rig.sim.stats().violations.len()),
            (json!([]), 1)
        );
    }
}
