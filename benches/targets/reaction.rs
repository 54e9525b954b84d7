//! How soon the daemon answers a commit with a write, and drift with an alert.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use http::Method;
use kedge::demo::Shape;
use kedge_sim::GuestFault;

use crate::LATENCIES;
use crate::daemon::Daemon;
use crate::passes::{self, is_proxmox};
use crate::process::{Running, until};
use crate::site::{Site, TIMEOUT, is_lease, shape};
use crate::table::{Row, added, percentile, time};

const COMMITS: usize = 20;
const DRIFTS: usize = 3;
const INTERVAL: Duration = Duration::from_secs(2);
const SECRET: &str = "not much of a secret";

pub fn commit() -> Vec<Row> {
    let site = Site::built(shape(100));
    site.edit("demo", "memory: 8192", "memory: 8192, tags: []");
    site.commit();
    // A local repository is watched, so only a remote one shows what a webhook does.
    let host = format!("127.{}.0.254", site.sim.settings().network);
    let mut git = site.program("git");
    git.args([
        "daemon",
        "--export-all",
        "--reuseaddr",
        "--log-destination=none",
        &format!("--listen={host}"),
    ]);
    let _git = Running(
        git.arg(format!("--base-path={}", site.path("").display()))
            .spawn()
            .unwrap(),
    );
    until("Git listens", || TcpStream::connect((&*host, 9418)).is_ok());
    site.write("webhook", SECRET);
    let remote = format!(
        "source: {{url: 'git://{host}/site'}}\nlisten: {host}:9753\nwebhook: {{secretFile: webhook}}\n"
    );

    let mut rows = Vec::new();
    let mut tags = 0..;
    for (what, config, webhook) in [
        ("Local commit", "source: {url: site}\nlisten: 'off'\n", None),
        ("Webhook", &remote, Some(&host)),
    ] {
        let daemon = Daemon::with_config(&site, config);
        for latency in LATENCIES {
            site.sim.set_latency(latency);
            let times = tags.by_ref().take(COMMITS).map(|tag| {
                site.edit("demo", "tags: [", &format!("tags: [t{tag}, "));
                let mut arrivals = site.watch();
                let mut start = Instant::now();
                site.commit();
                if let Some(host) = webhook {
                    start = Instant::now();
                    announce(host);
                }
                let write = arrivals.first(|it| {
                    is_proxmox(it) && it.request.method() != Method::GET && !is_lease(it)
                });
                // Long enough that the next push is not made to share this one's fetch.
                arrivals.burst(Duration::from_millis(250));
                until("the commit is applied", || daemon.is_in_sync());
                write.at - start
            });
            let slow = percentile(times, 95);
            let what = format!("{what} to first write, 100 nodes, {}", added(latency));
            rows.push(Row::new(
                what,
                time(slow),
                "under 1 s at the 95th percentile",
                slow.as_secs() < 1,
            ));
        }
    }
    rows
}

fn announce(host: &str) {
    let mut stream = TcpStream::connect((host, 9753)).unwrap();
    let mut reply = String::new();
    let request =
        format!("POST /webhook HTTP/1.1\r\nHost: {host}\r\nX-Gitlab-Token: {SECRET}\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 202"), "{reply}");
}

pub fn drift() -> Vec<Row> {
    LATENCIES.into_iter().flat_map(drift_at).collect()
}

fn drift_at(latency: Duration) -> [Row; 3] {
    let site = Site::built(Shape {
        clusters: 2,
        nodes: 50,
    });
    site.sim.set_latency(latency);
    let daemon = Daemon::start(&site, INTERVAL);
    let pass = passes::sample(&site, &daemon, 3).time;
    // Another VM each time, or kedge would take it for flapping.
    let mut vmids = site.desired.clusters["demo"]
        .guests()
        .map(|guest| guest.vmid);
    let mut row = |state: &str| {
        let slowest = vmids
            .by_ref()
            .take(DRIFTS)
            .map(|vmid| time_to_alert(&site, &daemon, vmid))
            .max()
            .unwrap();
        let what = format!(
            "Drift to alert, with the other cluster {state}, {}",
            added(latency)
        );
        let target = format!(
            "`interval` ({} s) + one pass ({})",
            INTERVAL.as_secs(),
            time(pass)
        );
        Row::new(
            what,
            format!("{:.3} s", slowest.as_secs_f64()),
            target,
            slowest <= INTERVAL + pass,
        )
    };
    let idle = row("at rest");

    let others = &site.desired.clusters["demo2"].nodes;
    for node in others.iter() {
        site.sim
            .inject(GuestFault::NodeUnreachable {
                node: node.name.clone(),
            })
            .unwrap();
    }
    let cut_off = row("unreachable");
    site.sim.inject(GuestFault::ClearGuests).unwrap();
    until("the other cluster is back", || daemon.is_in_sync());

    let reboots = || site.sim.stats().reboots.values().sum::<u64>();
    site.edit("demo2", "cores: 2", "cores: 4");
    site.commit();
    until("the rollout is under way", || reboots() > 0);
    let before = reboots();
    let rolling = row("mid-rollout");
    assert!(
        (before + 1..others.len() as u64).contains(&reboots()),
        "the rollout did not last throughout"
    );
    [idle, cut_off, rolling]
}

/// At the worst moment: just after a pass at rest has read the VM.
fn time_to_alert(site: &Site, daemon: &Daemon, vmid: u32) -> Duration {
    let path = format!("/nodes/{}/qemu/{vmid}", site.sim.inspect().vms[&vmid].host);
    std::thread::sleep(INTERVAL / 2);
    site.watch()
        .first(|arrival| arrival.request.uri().path().contains(&path));
    // The request is noted just before it is served.
    std::thread::sleep(Duration::from_millis(1));
    site.sim
        .as_root("PUT", &format!("{path}/config"), &[("onboot", "0")])
        .unwrap();
    let start = Instant::now();
    let next = |event: &str| loop {
        let (at, line) = daemon
            .log
            .recv_timeout(TIMEOUT)
            .expect("the daemon has not noticed");
        if line["event"] == event
            && line["object"]
                .as_str()
                .is_some_and(|it| it.contains(&vmid.to_string()))
        {
            return at;
        }
    };
    let alerted = next("drift");
    next("corrected");
    alerted - start
}
