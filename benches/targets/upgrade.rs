//! The release builds a site and is killed at each point of a rollout, and this build takes over its
//! state directory.

use std::time::Duration;

use kedge_sim::{Lengths, Settings};
use serde_json::Value;

use crate::daemon::Daemon;
use crate::process::until;
use crate::site::{Site, TIMEOUT, shape};
use crate::table::Row;

/// The release's log lines, after which it is killed. None: the site is at rest.
const KILLS: [Option<(&str, &str)>; 5] = [
    None,
    Some(("demo-cp2", "cordon")),
    Some(("demo-cp2", "install the new Talos image")),
    Some(("demo-cp3", "reboot")),
    Some(("demo-w1", "uncordon")),
];

pub fn rows() -> Vec<Row> {
    let outcomes = KILLS.map(upgrade);
    let extra: u64 = outcomes.iter().map(|(extra, _)| extra).sum();
    let lost: usize = outcomes.iter().map(|(_, lost)| lost).sum();
    vec![Row::new(
        "Upgrading from the release, at rest and at four points of a rollout",
        format!("{extra} extra reboots; {lost} events or snapshots lost"),
        "none",
        extra == 0 && lost == 0,
    )]
}

/// Gives the reboots that no commit asked for, and how many events and snapshots are gone.
fn upgrade(kill: Option<(&str, &str)>) -> (u64, usize) {
    let lengths = Lengths {
        boot: Some(Duration::from_secs(1)),
        ..Lengths::default()
    };
    let site = Site::unbuilt(
        shape(5),
        Settings {
            lengths,
            ..Settings::default()
        },
    );
    let history = |daemon: &Daemon| {
        let output = daemon.ask(&["history", "--json", "--limit", "100000"]);
        let events = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        let events = events.flat_map(|it| match it.unwrap() {
            Value::Array(events) => events,
            event => vec![event],
        });
        Vec::from_iter(events)
    };
    let events = site.as_release(|| {
        let daemon = Daemon::start(&site, Duration::from_secs(1));
        let events = history(&daemon);
        site.write("site/talos/version", "v1.14.4\n");
        site.commit();
        if let Some((node, step)) = kill {
            let mut lines = std::iter::from_fn(|| daemon.log.recv_timeout(TIMEOUT).ok());
            let wanted = format!("demo: node {node}: {step}");
            let is_it = |line: &Value| line["message"] == *wanted;
            lines
                .find(|(_, line)| is_it(line))
                .expect("the step is logged");
            daemon.kill();
        } else {
            until("the release's rollout ends", || {
                reboots(&site) == 5 && daemon.is_in_sync()
            });
        }
        events
    });
    let snapshots = Vec::from_iter(
        std::fs::read_dir(site.path("state/snapshots/demo"))
            .unwrap()
            .map(|it| it.unwrap().path()),
    );
    assert!(!events.is_empty() && !snapshots.is_empty());

    let daemon = Daemon::start(&site, Duration::from_secs(1));
    let nodes = site.sim.inspect().guests.nodes;
    assert!(
        nodes
            .values()
            .all(|node| node.version.to_string() == "v1.14.4" && !node.cordoned)
    );
    let kept = history(&daemon);
    let verifies = |path: &&std::path::PathBuf| {
        let name = path.file_name().unwrap().to_str().unwrap();
        daemon
            .ask(&["snapshot", "verify", "demo", "--snapshot", name])
            .status
            .success()
    };
    let lost_events = events.iter().filter(|event| !kept.contains(event)).count();
    let lost_snapshots = snapshots.len() - snapshots.iter().filter(verifies).count();
    (reboots(&site) - 5, lost_events + lost_snapshots)
}

fn reboots(site: &Site) -> u64 {
    site.sim.stats().reboots.values().sum()
}
