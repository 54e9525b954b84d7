//! A converged site at each size and latency, measured once for all the rows that ask.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::daemon::Daemon;
use crate::passes::{self, Passes};
use crate::process::{children_cpu, output, timed};
use crate::site::{Site, is_lease, shape};
use crate::table::{Row, added, median, ratio, time};
use crate::{LATENCIES, replay};

const SIZES: [usize; 3] = [10, 100, 1000];
/// Long enough at every size for idle HTTP connections to close between passes, as they do at the
/// default.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Sizes(BTreeMap<usize, [Figures; 2]>);

struct Figures {
    latency: Duration,
    passes: Passes,
    replay: Duration,
    plan: Duration,
    plan_cpu: Duration,
    plan_mib: f64,
    release_plan_cpu: Duration,
}

impl Figures {
    fn of(site: &Site, nodes: usize, latency: Duration) -> Self {
        site.sim.set_latency(latency);
        // Fewer of the long runs, and more of those whose CPU time is near the clock's tick.
        let runs = if nodes > 100 { 3 } else { 15 };
        let cpu = children_cpu();
        let plan = median((0..runs).map(|_| timed(|| output(&mut site.kedge(&["plan"])))));
        let plan_cpu = (children_cpu() - cpu) / runs;
        let (_, plan_mib) = site.usage(&["plan"], 0);
        let release_plan_cpu =
            site.as_release(|| median((0..3).map(|_| site.usage(&["plan"], 0).0)));
        let daemon = Daemon::start(site, INTERVAL.max(plan * 3 / 2));
        let mut passes = passes::sample(site, &daemon, if nodes > 100 { 5 } else { 9 });
        drop(daemon);
        // A renewal of the lease cannot be sent twice.
        passes
            .requests
            .retain(|it| !is_lease(it) || it.request.method() == http::Method::GET);
        Self {
            latency,
            replay: replay::time(site, &passes.requests),
            passes,
            plan,
            plan_cpu,
            plan_mib,
            release_plan_cpu,
        }
    }
}

impl Sizes {
    fn at(&mut self, nodes: usize) -> &[Figures; 2] {
        self.0.entry(nodes).or_insert_with(|| {
            let site = Site::built(shape(nodes));
            LATENCIES.map(|latency| Figures::of(&site, nodes, latency))
        })
    }

    /// The greatest count at each size.
    fn counts(&mut self, count: fn(&Passes) -> usize) -> [usize; 3] {
        SIZES.map(|nodes| {
            self.at(nodes)
                .iter()
                .map(|figures| count(&figures.passes))
                .max()
                .unwrap()
        })
    }

    pub fn proxmox_reads(&mut self) -> Vec<Row> {
        let reads = self.counts(|passes| passes.proxmox_reads);
        let writes: usize = self.counts(|passes| passes.writes as usize).iter().sum();
        vec![Row::new(
            "Proxmox reads in a converged pass, at 10, 100 and 1,000 nodes",
            format!(
                "{}; {writes} writes",
                reads.map(|count| count.to_string()).join(", ")
            ),
            "at most 1 per VM + 15; no writes",
            writes == 0
                && reads
                    .iter()
                    .zip(SIZES)
                    .all(|(reads, nodes)| *reads <= nodes + 15),
        )]
    }

    pub fn talos_reads(&mut self) -> Vec<Row> {
        let reads = self.counts(|passes| passes.talos_reads);
        let fresh: usize = self
            .counts(|passes| passes.new_talos_connections)
            .iter()
            .sum();
        vec![Row::new(
            "Talos reads in a converged daemon pass, at 10, 100 and 1,000 nodes",
            format!(
                "{}; {fresh} over new connections",
                reads.map(|count| count.to_string()).join(", ")
            ),
            "at most 3 per node, over kept connections",
            fresh == 0
                && reads
                    .iter()
                    .zip(SIZES)
                    .all(|(reads, nodes)| *reads <= nodes * 3),
        )]
    }

    pub fn replay(&mut self) -> Vec<Row> {
        let [_, Figures { passes, replay, .. }] = self.at(100);
        let (ratio, figure) = ratio(passes.time, *replay);
        vec![Row::new(
            "Converged pass against a bare replay, 100 nodes, 10 ms",
            figure,
            "at most 1.15 ×",
            ratio <= 1.15,
        )]
    }

    pub fn scale(&mut self) -> Vec<Row> {
        let costs = |it: &Figures| {
            [
                ("Converged pass", it.passes.time, it.passes.cpu),
                ("`plan`", it.plan, it.plan_cpu),
            ]
        };
        let [large, small] = [1000, 100].map(|nodes| self.at(nodes).each_ref().map(costs));
        let mut rows = Vec::new();
        for ((latency, large), small) in LATENCIES.into_iter().zip(large).zip(small) {
            for ((what, time, cpu), (_, small_time, small_cpu)) in large.into_iter().zip(small) {
                let time = time.div_duration_f64(small_time);
                let cpu = cpu.div_duration_f64(small_cpu);
                rows.push(Row::new(
                    format!("{what}, 1,000 nodes against 100, {}", added(latency)),
                    format!("{time:.1} × the time, {cpu:.1} × the CPU"),
                    "at most 12 ×",
                    time.max(cpu) <= 12.0,
                ));
            }
        }
        let [large, small] = [1000, 100].map(|nodes| self.at(nodes)[0].plan_mib);
        rows.push(Row::new(
            "Peak memory of `plan`, 1,000 nodes against 100",
            format!("{:.1} × ({large:.0} MiB against {small:.0})", large / small),
            "at most 12 ×",
            large <= small * 12.0,
        ));
        rows
    }

    pub fn plan(&mut self) -> Vec<Row> {
        let row = |nodes| {
            let [figures, _] = self.at(nodes);
            let (ratio, figure) = ratio(figures.plan_cpu, figures.release_plan_cpu);
            let what = format!("CPU of `plan` against the release's, {nodes} nodes");
            Row::new(what, figure, "at most a third", ratio <= 1.0 / 3.0)
        };
        [300, 1000].map(row).into()
    }

    pub fn table(&self) -> String {
        let head = "\n| Nodes | Added | Pass | Its CPU | Bare replay | `plan` | Its CPU |\n|--:|--:|--:|--:|--:|--:|--:|\n";
        let mut table = if self.0.is_empty() {
            String::new()
        } else {
            head.to_owned()
        };
        for (nodes, all) in &self.0 {
            for Figures {
                latency,
                passes,
                replay,
                plan,
                plan_cpu,
                ..
            } in all
            {
                let times = [passes.time, passes.cpu, *replay, *plan, *plan_cpu]
                    .map(time)
                    .join(" | ");
                table += &format!("| {nodes} | {} | {times} |\n", added(*latency));
            }
        }
        table
    }
}
