//! How many requests a converged pass makes. They are the cost that a Proxmox feels.

use std::time::Duration;

use futures::future::join_all;
use kedge::demo::Shape;
use kedge_io::clients::proxmox::ProxmoxClient;
use kedge_sim::{Pve, Settings};

use super::Lab;
use super::hosts::bare;
use super::lab::{HOUR, MINUTE, vmid};

/// The Proxmox reads and the Talos reads of one pass of a daemon that has come to rest.
async fn reads_in_a_pass(lab: &mut Lab) -> (u64, u64) {
    lab.start();
    lab.wait(MINUTE * 5 / 2).await;
    let before = lab.sim.stats();
    assert!(lab.wait(MINUTE).await.in_sync);
    let after = lab.sim.stats();
    assert_eq!(after.writes(), before.writes());
    (
        after.proxmox.reads - before.proxmox.reads,
        after.talos.reads - before.talos.reads,
    )
}

#[tokio::test(start_paused = true)]
async fn a_pass_that_is_cut_short_makes_the_next_one_no_dearer() {
    let mut lab = Lab::empty();
    super::components::declare(&mut lab);
    lab.interval = HOUR * 24;
    let mut lab = lab.build().await.watched().await;
    lab.sim.set_latency(Duration::from_millis(10));
    let mut reads_of_two_passes = async |apart: Duration| {
        let before = lab.sim.stats();
        lab.push();
        lab.wait(apart).await;
        lab.settle().await;
        let after = lab.sim.stats();
        [
            after.talos.reads - before.talos.reads,
            after.kubernetes.reads - before.kubernetes.reads,
        ]
    };
    let whole = reads_of_two_passes(MINUTE).await;
    for millis in (5..300).step_by(10) {
        let cut = reads_of_two_passes(Duration::from_millis(millis)).await;
        assert!(
            cut[0] <= whole[0] && cut[1] <= whole[1],
            "{cut:?} against {whole:?}, after {millis} ms"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn clusters_share_their_reads_of_proxmox_and_ask_each_node_at_most_three_things() {
    let mut lab = Lab::empty_with(
        Settings::default(),
        Shape {
            clusters: 4,
            nodes: 5,
        },
    )
    .build()
    .await;
    (9101..9110).for_each(|vmid| {
        lab.sim
            .add_template(vmid, Settings::default().talos)
            .unwrap()
    });
    let (nodes, vms) = (20, lab.world().vms.len() as u64);

    let before = lab.sim.stats().proxmox.reads;
    assert!(lab.plan().await.in_sync);
    let reads = lab.sim.stats().proxmox.reads - before;
    assert!(reads <= vms + 15, "plan made {reads} reads");

    let (proxmox, talos) = reads_in_a_pass(&mut lab).await;
    assert!(
        (nodes..=nodes + 15).contains(&proxmox),
        "{proxmox} Proxmox reads"
    );
    assert!((nodes..=nodes * 3).contains(&talos), "{talos} Talos reads");
}

#[tokio::test(start_paused = true)]
async fn plain_vms_are_read_once_each() {
    let mut lab = Lab::without_cluster(bare(Pve::V9));
    let vm = |number| format!("  vm{number}: {{image: IMAGE, storage: ceph, memory: 1024}}\n");
    lab.share(&format!("vms:\n{}", (0..16).map(vm).collect::<String>()));
    let (proxmox, _) = reads_in_a_pass(&mut lab.build().await).await;
    assert!((16..=16 + 15).contains(&proxmox), "{proxmox} Proxmox reads");
}

#[tokio::test(start_paused = true)]
async fn reads_of_many_vms_hold_up_no_other_request() {
    let lab = Lab::built().await;
    let (access, host) = (
        &lab.load().unwrap().proxmox["lab"].access,
        lab.vm("demo-cp1").host,
    );
    let (client, mut arrivals) = (
        ProxmoxClient::new(&*lab.connector(), access),
        lab.sim.watch(),
    );
    lab.sim.set_latency(Duration::from_millis(10));

    let configs = join_all((0..20).map(|_| client.vm(&host, vmid("demo-cp1"))));
    let states = join_all((0..20).map(|_| client.is_running_queued(&host, vmid("demo-cp1"))));
    futures::join!(configs, states, client.ha_resources())
        .2
        .unwrap();

    let mut arrivals = std::iter::from_fn(|| arrivals.try_recv().ok());
    let ahead = arrivals
        .position(|arrival| arrival.request.uri().path().ends_with("/ha/resources"))
        .unwrap();
    assert_eq!(
        ahead / access.requests,
        1,
        "it did not take one of the first slots to come free"
    );
}
