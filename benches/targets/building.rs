//! `kedge apply` from empty hosts to a cluster that is in sync.

use std::time::Duration;

use kedge_sim::{Lengths, Settings};

use crate::LATENCIES;
use crate::process::{output, timed};
use crate::site::{Site, shape};
use crate::table::{Row, added, ratio};

const BOOT: Duration = Duration::from_secs(5);

pub fn rows() -> Vec<Row> {
    let row = |latency| {
        let [many, few] = [20, 5].map(|nodes| {
            let site = Site::unbuilt(
                shape(nodes),
                Settings {
                    lengths: Lengths {
                        boot: Some(BOOT),
                        ..Lengths::default()
                    },
                    ..Settings::default()
                },
            );
            site.sim.set_latency(latency);
            timed(|| output(&mut site.kedge(&["apply", "--yes"])))
        });
        let (ratio, figure) = ratio(many, few);
        let what = format!(
            "Building 20 nodes against 5, with 5 s boots, {}",
            added(latency)
        );
        Row::new(what, figure, "at most 1.5 ×", ratio <= 1.5)
    };
    LATENCIES.map(row).into()
}
