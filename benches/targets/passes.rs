//! Converged passes of a running daemon: their requests, time and CPU.

use std::time::Duration;

use kedge::report::Status;
use kedge_sim::Arrival;
use kedge_sim::endpoint::{KUBERNETES_PORT, TALOS_PORT};

use crate::daemon::Daemon;
use crate::site::Site;
use crate::table::median;

/// Times are medians, and counts the greatest of any pass.
pub struct Passes {
    pub time: Duration,
    pub cpu: Duration,
    pub proxmox_reads: usize,
    pub talos_reads: usize,
    pub new_talos_connections: usize,
    pub writes: u64,
    /// Those of the last pass.
    pub requests: Vec<Arrival>,
}

pub fn is_talos(arrival: &Arrival) -> bool {
    arrival.server.port() == TALOS_PORT
}

pub fn is_proxmox(arrival: &Arrival) -> bool {
    ![TALOS_PORT, KUBERNETES_PORT].contains(&arrival.server.port())
}

/// A cluster's worker sends this once in a pass.
pub fn is_node_list(arrival: &Arrival) -> bool {
    arrival.request.uri().path() == "/api/v1/nodes"
}

/// The daemon's interval must leave a silence between two passes.
pub fn sample(site: &Site, daemon: &Daemon, count: usize) -> Passes {
    let mut arrivals = site.watch();
    let writes = site.sim.stats().writes();
    let silence = Duration::from_millis(if site.desired.nodes().count() > 100 {
        600
    } else {
        200
    });
    // Under way already, perhaps, and the last that learns anything new.
    let mut newest = arrivals
        .burst(silence)
        .iter()
        .map(|arrival| arrival.connection)
        .max();
    let mut samples = Vec::new();
    let mut new_talos_connections = 0;
    for _ in 0..count * 2 {
        let before = daemon.cpu();
        let requests = arrivals.burst(silence);
        let cpu = daemon.cpu().since(&before);
        let status = daemon.status().unwrap();
        assert!(status.report.in_sync, "{status:#?}");
        let time = span(&status);
        let heard = requests[requests.len() - 1].at - requests[0].at;
        let is_whole = requests.iter().filter(|it| is_node_list(it)).count()
            == site.desired.clusters.len()
            && time.abs_diff(heard) < silence;
        new_talos_connections += requests
            .iter()
            .filter(|it| is_talos(it) && Some(it.connection) > newest)
            .count();
        newest = newest.max(requests.iter().map(|arrival| arrival.connection).max());
        // On a busy machine a silence may fall within a pass, or none between two.
        if !is_whole {
            eprintln!(
                "left out: {} requests in {heard:.2?}, against a pass of {time:.2?}",
                requests.len()
            );
        }
        if is_whole {
            samples.push((time, cpu, requests));
        }
        if samples.len() == count {
            let most = |is_its: fn(&Arrival) -> bool| {
                samples
                    .iter()
                    .map(|(.., requests)| requests.iter().filter(|it| is_its(it)).count())
                    .max()
                    .unwrap()
            };
            return Passes {
                time: median(samples.iter().map(|(time, ..)| *time)),
                cpu: median(samples.iter().map(|(_, cpu, _)| *cpu)),
                proxmox_reads: most(is_proxmox),
                talos_reads: most(is_talos),
                new_talos_connections,
                writes: site.sim.stats().writes() - writes,
                requests: samples.pop().unwrap().2,
            };
        }
    }
    panic!("the passes cannot be told apart; is the machine busy?");
}

/// From the first worker's start to the last one's end.
fn span(status: &Status) -> Duration {
    let start = status
        .passes
        .iter()
        .map(|pass| pass.ended - Duration::from_secs_f64(pass.seconds))
        .min();
    let end = status.passes.iter().map(|pass| pass.ended).max();
    (end.unwrap() - start.unwrap()).to_std().unwrap()
}
