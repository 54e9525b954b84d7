//! Nodes for which Git gives no host, id or address.

use std::collections::BTreeMap;

use kedge_model::FindingKind;
use kedge_sim::{Fault, Pve, Settings};

use super::Lab;
use super::hosts::{SITE, bare};
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, destructive, interactive};

const CONTROL_PLANE: &str = "nodes: {demo-cp1: {role: controlplane, ip: 127.1.1.11}}";
const AGENT: &str =
    "customization: {systemExtensions: {officialExtensions: [siderolabs/qemu-guest-agent]}}";

fn with_workers(settings: Settings, pool: &str) -> Lab {
    let mut lab = Lab::with_nodes(settings, 1);
    lab.set_nodes(&format!(
        "{CONTROL_PLANE}\npools: {{w: {{role: worker, {pool}}}}}"
    ));
    lab
}

/// Each worker's id, address and host.
fn workers(lab: &Lab) -> BTreeMap<String, (u32, String, String)> {
    let world = lab.world();
    let nodes = world
        .guests
        .nodes
        .into_iter()
        .filter(|(name, _)| name.starts_with("demo-w-"));
    let place = |vmid| world.vms[&vmid].host.clone();
    nodes
        .map(|(name, node)| {
            (
                name,
                (
                    node.hardware.vmid,
                    node.hardware.address.unwrap().to_string(),
                    place(node.hardware.vmid),
                ),
            )
        })
        .collect()
}

#[tokio::test(start_paused = true)]
async fn scaling_a_pool_renumbers_and_moves_no_node() {
    let mut lab = with_workers(
        Settings::default(),
        "replicas: 3, addresses: 127.1.1.21 - 127.1.1.39",
    )
    .build()
    .await;
    let three = workers(&lab);
    let (first, address, _) = &three["demo-w-1"];
    assert_eq!(
        (address.as_str(), three["demo-w-3"].0, &*three["demo-w-3"].1),
        ("127.1.1.21", first + 2, "127.1.1.23")
    );
    lab.change(CLUSTER, "replicas: 3", "replicas: 10");
    lab.converge().await;
    let (ten, rules) = (workers(&lab), lab.world().ha_rules);
    assert!(three.iter().all(|(name, place)| ten[name] == *place));
    let per_host = ["pve1", "pve2", "pve3", "pve4"]
        .map(|host| ten.values().filter(|place| place.2 == host).count());
    assert!(
        per_host.iter().all(|count| (2..=3).contains(count)) && rules.len() == 3,
        "{per_host:?} {rules:?}"
    );
    lab.change(CLUSTER, "replicas: 10", "replicas: 3");
    lab.converge_with(destructive()).await;
    assert_eq!(workers(&lab), three);
    lab.change(CLUSTER, "127.1.1.21 -", "127.1.1.31 -");
    assert_finds(
        &lab.plan().await,
        FindingKind::Refused,
        &["address (127.1.1.21)", "cannot change"],
    );
}

#[tokio::test(start_paused = true)]
async fn the_ids_that_kedge_derives_never_change() {
    let desired = with_workers(
        Settings::default(),
        "replicas: 2, addresses: 127.1.1.21-127.1.1.22",
    )
    .load()
    .unwrap();
    let ids: Vec<_> = desired.clusters["demo"]
        .guests()
        .map(|guest| (guest.vmid, guest.disk_holder))
        .collect();
    assert_eq!(
        ids,
        [
            (334582686, 221434699),
            (548396001, 404133894),
            (548396002, 686228782)
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn hosts_are_chosen_by_free_memory_within_the_overcommit() {
    let settings = Settings {
        hosts: 2,
        host_memory_gib: 16,
        ..Settings::default()
    };
    let mut lab = with_workers(
        settings,
        "replicas: 2, addresses: 127.1.1.21-127.1.1.22, vm: {memory: 8GiB}",
    );
    lab.change(CLUSTER, "ha: true", "ha: false");
    lab.root(
        "POST",
        "/nodes/pve1/qemu",
        &[("vmid", "500"), ("memory", "10240"), ("start", "1")],
    );
    tokio::time::sleep(MINUTE).await;
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["demo-w-2", "8192 MiB free", "overcommit"],
    );
    assert_eq!(
        [lab.named("demo-cp1").1.host, lab.named("demo-w-1").1.host],
        ["pve2", "pve2"]
    );
    lab.change(SITE, "    ca:", "    overcommit: 1.25\n    ca:");
    lab.converge().await;
    assert_eq!(lab.named("demo-w-2").1.host, "pve1");
}

#[tokio::test(start_paused = true)]
async fn a_pool_stays_on_its_hosts_and_none_that_is_away_gets_a_vm() {
    let lab = with_workers(
        Settings::default(),
        "replicas: 3, addresses: 127.1.1.21-127.1.1.29, hosts: [pve3, pve4]",
    );
    lab.inject(Fault::HostDown {
        host: "pve2".into(),
    });
    let mut lab = lab.build().await;
    assert!(
        workers(&lab)
            .values()
            .all(|place| ["pve3", "pve4"].contains(&&*place.2))
    );
    assert_eq!(
        lab.world().ha_rules["kedge-home-demo-w-hosts"]["nodes"],
        "pve3,pve4"
    );
    lab.inject(Fault::HostMaintenance {
        host: "pve3".into(),
    });
    lab.change(
        CLUSTER,
        "nodes: {",
        "nodes: {x: {role: worker, host: pve3, ip: 127.1.1.40}, ",
    );
    assert_waits(&lab.plan().await, "pve3 is in maintenance");
}

#[tokio::test(start_paused = true)]
async fn dhcp_nodes_are_found_by_mac_and_a_worker_is_followed_to_a_new_lease() {
    let mut lab = Lab::with_nodes(bare(Pve::V8), 1);
    lab.write("talos/schematic.yaml", AGENT);
    lab.change(CLUSTER, ", vip: 127.1.1.10", "");
    lab.set_nodes(
        "nodes: {demo-cp1: {role: controlplane}}\npools: {w: {role: worker, replicas: 2}}",
    );
    let mut lab = lab.build().await;
    let before = workers(&lab);
    lab.inject(Fault::LeasesLost);
    lab.root_on_vm("demo-w-1", "POST", "/status/reboot", &[]);
    tokio::time::sleep(MINUTE * 3).await;
    lab.converge().await;
    let (moved, shown) = (
        workers(&lab)["demo-w-1"].1.clone(),
        lab.plan().await.clusters.remove(0).nodes,
    );
    assert!(
        moved != before["demo-w-1"].1
            && shown[1].address.unwrap().to_string() == moved
            && shown[1].state == "ready"
    );

    lab.root_on_vm("demo-cp1", "POST", "/status/reboot", &[]);
    tokio::time::sleep(MINUTE * 3).await;
    let writes = lab.writes();
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &["DHCP has given it", "reserve 127.1.0.", "BC:24:11"],
    );
    assert_eq!(lab.writes(), writes);
}

#[tokio::test(start_paused = true)]
async fn a_dhcp_node_whose_agent_is_silent_says_so() {
    let mut lab = Lab::with_nodes(Settings::default(), 1);
    lab.change(CLUSTER, "  schematic: talos/schematic.yaml\n", "");
    lab.set_nodes("nodes: {demo-cp1: {role: controlplane, ip: dhcp}}");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Refused,
        &["address is not known", "agent is not running"],
    );
}
