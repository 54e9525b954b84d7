//! Nodes without a VM, which kedge manages through Talos alone.

use kedge::report::Report;
use kedge_model::{FindingKind, RunOptions};
use kedge_sim::guests::Mode;
use kedge_sim::{GuestFault, Settings};

use super::Lab;
use super::hosts::SITE;
use super::lab::{CLUSTER, MINUTE, assert_finds, assert_waits, destructive, interactive};

const UUID: &str = "4c4c4544-0000-4000-8000-000000000001";

fn with_metal(metal: u8) -> Lab {
    let mut lab = Lab::with_nodes(
        Settings {
            metal,
            ..Settings::default()
        },
        1,
    );
    lab.policy("allowDowntime: true");
    lab
}

/// A control plane in a VM, and a worker on metal.
pub fn mixed() -> Lab {
    let mut lab = with_metal(1);
    let line = format!(
        "  box: {{role: worker, ip: 127.1.0.201, vm: false, uuid: {}}}\n",
        UUID.to_uppercase()
    );
    lab.write(CLUSTER, &(lab.files[CLUSTER].clone() + &line));
    lab
}

fn approving(report: &Report) -> RunOptions {
    RunOptions {
        approved: report
            .changes
            .iter()
            .filter_map(|change| change.id.clone())
            .collect(),
        ..interactive()
    }
}

#[tokio::test(start_paused = true)]
async fn metal_joins_under_its_name_upgrades_and_is_erased_when_it_leaves() {
    let mut lab = mixed().build().await;
    assert_eq!(
        lab.world().guests.clusters["demo"].nodes,
        ["box", "demo-cp1"]
    );
    assert!(
        lab.node("metal1")
            .active_config
            .unwrap()
            .to_string()
            .contains("/metal-installer/")
    );
    lab.write("talos/version", "v1.14.4");
    lab.converge().await;
    assert_eq!(lab.reboots(), [1, 1]);
    // Its Node alone now tells that it is kedge's.
    lab.lose_state();
    lab.remove_node("box");
    assert_waits(&lab.apply(interactive()).await, "it is destructive");
    lab.converge_with(destructive()).await;
    tokio::time::sleep(MINUTE * 2).await;
    assert_eq!(
        (
            lab.node("metal1").mode,
            lab.world().guests.clusters["demo"].nodes.len()
        ),
        (Mode::Maintenance, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_machine_gets_the_secrets_only_by_its_uuid_or_by_approval() {
    let mut lab = mixed();
    lab.change(CLUSTER, "000000000001", "000000000002");
    assert_finds(
        &lab.apply(destructive()).await,
        FindingKind::Refused,
        &["not the one that `uuid` names", UUID],
    );
    lab.change(
        CLUSTER,
        &format!(", uuid: {}", UUID.to_uppercase().replace("001", "002")),
        "",
    );
    let report = lab.apply(destructive()).await;
    assert_waits(
        &report,
        &format!("erases the install disk of the machine {UUID}"),
    );
    assert_eq!(lab.node("metal1").mode, Mode::Maintenance);
    lab.converge_with(approving(&report)).await;
}

#[tokio::test(start_paused = true)]
async fn a_halt_on_metal_outlives_the_state_directory() {
    let mut lab = mixed().build().await;
    lab.inject(GuestFault::UpgradeReverts {
        node: "metal1".into(),
    });
    lab.write("talos/version", "v1.14.4");
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Halted,
        &["box came back on"],
    );
    lab.lose_state();
    assert_finds(
        &lab.apply(interactive()).await,
        FindingKind::Halted,
        &["box came back on"],
    );
    assert_eq!(lab.reboots(), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_without_vms_needs_no_proxmox_but_approval_to_bootstrap() {
    let mut lab = with_metal(3);
    lab.write(
        SITE,
        lab.files[SITE].clone().split("proxmox:").next().unwrap(),
    );
    let talos = lab.files[CLUSTER]
        .split_once("talos:")
        .unwrap()
        .1
        .split("network:")
        .next()
        .unwrap()
        .to_owned();
    let node = |number| {
        let (address, uuid) = lab.sim.settings().metal_machine(number);
        format!("  cp{number}: {{role: controlplane, ip: {address}, uuid: {uuid}}}\n")
    };
    lab.write(
        CLUSTER,
        &format!(
            "talos:{talos}network: {{vip: 127.1.0.199}}\nnodes:\n{}",
            [1, 2, 3].map(node).concat()
        ),
    );
    assert!(
        lab.load()
            .unwrap_err()
            .to_string()
            .contains("which link of bare metal")
    );
    lab.patch_all(
        "apiVersion: v1alpha1\nkind: Layer2VIPConfig\nname: ${kedge:cluster.vip}\nlink: enp1s0\n",
    );
    let report = lab.apply(destructive()).await;
    assert_waits(&report, "has never been bootstrapped");
    lab.converge_with(approving(&report)).await;
    lab.lose_state();
    lab.write("talos/version", "v1.14.4");
    lab.converge().await;
    let cluster = lab.world().guests.clusters.remove("demo").unwrap();
    assert_eq!(
        (cluster.bootstraps, cluster.members.len(), lab.reboots()),
        (1, 3, vec![1; 3])
    );
    assert_eq!(lab.sim.stats().proxmox.reads, 0);
}

#[tokio::test(start_paused = true)]
async fn metal_that_is_not_there_yet_holds_nothing_else_up() {
    let mut lab = mixed();
    lab.change(CLUSTER, "127.1.0.201", "127.1.0.209");
    assert_waits(
        &lab.apply(interactive()).await,
        "nothing answers at 127.1.0.209",
    );
    assert!(lab.node("demo-cp1").ready);
}
