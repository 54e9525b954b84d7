//! A Talos upgrade against its floor. It takes hours, so it runs in this process on a paused clock.

use std::time::Duration;

use kedge::reconcile;
use kedge::report::Report;
use kedge_io::snapshots::SnapshotFolder;
use kedge_sim::{Lengths, Pace, Settings};
use tokio::time::{Instant, sleep};

use crate::in_memory::{InMemory, on_paused_clock};
use crate::site::shape;
use crate::table::{Row, ratio};

const BOOT: Duration = Duration::from_secs(60);
const DRAIN: Duration = Duration::from_secs(30);
const INSTALL: Duration = Duration::from_secs(30);
const PULL: Duration = Duration::from_secs(20);
const LATENCY: Duration = Duration::from_millis(10);
const CONTROL_PLANES: u32 = 3;

/// Three reads in each of five whole passes: before the claim, before the reboot, and one for each
/// minute of the turn. The rest is the last check before the reboot, its pods and its taint.
const MOST_FOR_A_PEER: f64 = 20.0;

struct Upgrade {
    took: Duration,
    floor: Duration,
    requests_per_node: u64,
}

pub fn rows() -> Vec<Row> {
    let [few, alone, side_by_side] =
        [(5, 1), (20, 1), (100, 10)].map(|(nodes, limit)| on_paused_clock(upgrade(nodes, limit)));
    let row = |what: &str, upgrade: &Upgrade, target: f64| {
        let (ratio, figure) = ratio(upgrade.took, upgrade.floor);
        Row::new(what, figure, format!("at most {target} ×"), ratio <= target)
    };
    let per_peer = (alone.requests_per_node - few.requests_per_node) as f64 / 15.0;
    vec![
        row(
            "Talos upgrade of 20 nodes against its drains, installs and boots",
            &alone,
            1.1,
        ),
        row(
            "The same for 100 nodes at `maxUnavailable: 10`, against its critical path",
            &side_by_side,
            1.15,
        ),
        Row::new(
            "Requests while one node rolls, in clusters of 5 and 20",
            format!(
                "{} and {}: {per_peer:.1} for each further node",
                few.requests_per_node, alone.requests_per_node
            ),
            format!("at most {MOST_FOR_A_PEER} for each, whatever the steps"),
            per_peer <= MOST_FOR_A_PEER,
        ),
    ]
}

async fn upgrade(nodes: u32, limit: u32) -> Upgrade {
    let settings = Settings {
        host_memory_gib: 2048,
        pace: Pace::Real,
        lengths: Lengths {
            boot: Some(BOOT),
            pull: Some(PULL),
            install: Some(INSTALL),
            pod_stop: Some(DRAIN),
        },
        ..Settings::default()
    };
    let mut site = InMemory::new(shape(nodes as usize), settings);
    site.replace("  settle: 1s\n", &format!("  maxUnavailable: {limit}\n"));
    site.build().await;
    let others_down = limit as usize - 1;
    site.sim
        .with_guests(|guests, _| guests.referee_mut().declare().other_workers_down = others_down);
    sleep(Duration::from_secs(120)).await;
    // The first worker goes alone.
    let worker_turns = 1 + (nodes - CONTROL_PLANES - 1).div_ceil(limit);
    let floor = (DRAIN + INSTALL) * (CONTROL_PLANES + worker_turns)
        + reboot(&site, "demo-cp2").await * CONTROL_PLANES
        + reboot(&site, "demo-w1").await * worker_turns;

    site.files
        .insert("talos/version".into(), "v1.14.4\n".into());
    site.sim.set_latency(LATENCY);
    let dir = tempfile::tempdir().unwrap();
    let (input, context) = (site.input(), site.context(SnapshotFolder::new(dir.path())));
    let requests = || {
        let stats = site.sim.stats();
        stats.proxmox.reads + stats.talos.reads + stats.kubernetes.reads + stats.writes()
    };
    let (before, began) = (requests(), Instant::now());
    let report = Report::of_all(&reconcile::apply(&context, &input, input.scopes()).await);
    let stats = site.sim.stats();
    assert!(
        report.in_sync && stats.violations.is_empty(),
        "{report:#?}\n{stats:#?}"
    );
    assert!(stats.reboots.values().all(|count| *count == 1));
    Upgrade {
        took: began.elapsed(),
        floor,
        requests_per_node: (requests() - before) / u64::from(nodes),
    }
}

/// From the call until the node is healthy and Ready on its new boot, in a copy of the simulator.
async fn reboot(site: &InMemory, name: &str) -> Duration {
    let sim = site.sim.fork(site.clock);
    let boot_id = || {
        let nodes = sim.with_guests(|guests, _| guests.objects("demo", "Node"));
        let node = nodes.iter().find(|node| node["metadata"]["name"] == name);
        node.unwrap()["status"]["nodeInfo"]["bootID"].clone()
    };
    let (before, began) = (boot_id(), Instant::now());
    sim.with_guests(|guests, now| guests.person_reboots(name, now))
        .unwrap();
    sleep(BOOT).await;
    loop {
        let node = &sim.inspect().guests.nodes[name];
        if node.healthy && node.ready && boot_id() != before {
            return began.elapsed();
        }
        sleep(Duration::from_millis(250)).await;
    }
}
