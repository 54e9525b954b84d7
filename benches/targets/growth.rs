//! How the cost follows the size of what is in Git.

use std::time::Duration;

use kedge::demo::Shape;
use kedge_sim::Settings;

use crate::daemon::Daemon;
use crate::in_memory::InMemory;
use crate::inputs::{self, Grow};
use crate::site::{Site, shape};
use crate::table::{Row, median, time};

const MIB: usize = 1 << 20;

pub fn rows() -> Vec<Row> {
    let [documents, objects, values] = inputs::KINDS;
    let (_, of_chart) = values;
    vec![
        row(documents, 3000, "validate"),
        row(objects, 3000, "validate"),
        row(values, 90_000, "validate"),
        row(("chart objects", of_chart), 1000, "plan"),
    ]
}

/// `plan` also renders the chart, and asks the cluster about each object.
fn row((what, grow): (&str, Grow), count: usize, command: &str) -> Row {
    let [(cpu, mib), (small_cpu, small_mib)] = [count * 10, count].map(|count| {
        let site = Site::built(shape(5));
        let mut edited = crate::in_memory::on_paused_clock(async {
            InMemory::new(Shape::default(), site.sim.settings().clone())
        });
        let cluster = "clusters/demo.yaml";
        let text = std::fs::read_to_string(site.path("site").join(cluster)).unwrap();
        edited.files = [(cluster.into(), text)].into();
        grow(&mut edited, count);
        for (path, text) in &edited.files {
            site.write(&format!("site/{path}"), text);
        }
        let code = if command == "plan" { 2 } else { 0 };
        let runs = Vec::from_iter((0..5).map(|_| site.usage(&[command], code)));
        (median(runs.iter().map(|(cpu, _)| *cpu)), runs[0].1)
    });
    let ratios = [cpu.div_duration_f64(small_cpu), mib / small_mib];
    Row::new(
        format!("`{command}` with {} {what} against {count}", count * 10),
        format!(
            "{:.1} × the CPU ({}), {:.1} × the memory ({mib:.0} MiB)",
            ratios[0],
            time(cpu),
            ratios[1]
        ),
        "at most 12 ×",
        ratios.iter().all(|ratio| *ratio <= 12.0),
    )
}

/// The daemon is measured on fewer nodes, since the simulator holds each node's config.
pub fn shared_patch() -> Vec<Row> {
    let [large, small] = [MIB, 100].map(|bytes| {
        let patch = |site: &mut InMemory| inputs::shared_patch(site, bytes);
        let (_, validate) =
            Site::start(shape(1000), Settings::default(), false, patch).usage(&["validate"], 0);
        let site = Site::built_with(shape(50), patch);
        [
            validate,
            Daemon::start(&site, Duration::from_secs(60)).mib("VmHWM"),
        ]
    });
    let [validate, daemon] = [0, 1].map(|place| large[place] - small[place]);
    vec![Row::new(
        "Peak memory that a shared patch of 1 MiB adds, where each node has a config of its own",
        format!(
            "{validate:.0} MiB to `validate` of 1,000 nodes, {daemon:.0} MiB to a daemon of 50"
        ),
        "held once: no more than a few copies at work",
        validate <= 16.0 && daemon <= 32.0,
    )]
}
