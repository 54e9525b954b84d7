//! What the daemon holds after many passes.

use std::time::Duration;

use crate::daemon::Daemon;
use crate::passes::is_node_list;
use crate::site::{Site, shape};
use crate::table::Row;

const PASSES: usize = 5000;
/// The passes that are compared are the second and the last tenth.
const SAMPLE_PASSES: usize = PASSES / 10;
/// What the allocator's noise may come to. A leak of 1 KiB a pass is twice that.
const FLAT_MIB: f64 = 2.0;

pub fn rows() -> Vec<Row> {
    let site = Site::built(shape(100));
    let release = peak_of_release(&site, Duration::from_millis(10), SAMPLE_PASSES / 5);
    let daemon = Daemon::start(&site, Duration::from_millis(10));
    let samples: Vec<_> = (0..PASSES / SAMPLE_PASSES)
        .map(|_| usage_over(&site, &daemon, SAMPLE_PASSES))
        .collect();
    let (early_mib, early_files) = samples[1];
    let (late_mib, late_files) = samples[samples.len() - 1];
    let small = peak(&daemon, "100 nodes, over 5,000 passes", release);
    let flat = Row::new(
        "Daemon memory and open files, from pass 1,000 to pass 5,000",
        format!("{early_mib:.1} to {late_mib:.1} MiB; {early_files} to {late_files} files"),
        "flat",
        late_mib <= early_mib + FLAT_MIB && late_files <= early_files,
    );
    drop(daemon);

    let site = Site::built(shape(1000));
    let release = peak_of_release(&site, Duration::from_millis(500), 15);
    let daemon = Daemon::start(&site, Duration::from_millis(500));
    usage_over(&site, &daemon, 50);
    vec![
        small,
        peak(&daemon, "1,000 nodes, over 50 passes", release),
        flat,
    ]
}

/// Lets so many passes go by. Gives the most memory, and the median of the open files, since
/// connections come and go.
fn usage_over(site: &Site, daemon: &Daemon, passes: usize) -> (f64, usize) {
    let mut arrivals = site.watch();
    let mut most = 0f64;
    let mut files = Vec::new();
    for _ in 0..passes * site.desired.clusters.len() {
        arrivals.first(is_node_list);
        most = most.max(daemon.mib("VmRSS"));
        files.push(daemon.open_files());
    }
    files.sort();
    (most, files[files.len() / 2])
}

/// Over fewer passes than this build gets, which can only favour the release.
fn peak_of_release(site: &Site, interval: Duration, passes: usize) -> f64 {
    let config = format!(
        "source: {{url: site}}\nlisten: 'off'\ninterval: {}ms\n",
        interval.as_millis()
    );
    site.as_release(|| {
        let daemon = Daemon::named(site, "release", &config);
        usage_over(site, &daemon, passes);
        daemon.mib("VmHWM")
    })
}

fn peak(daemon: &Daemon, what: &str, release: f64) -> Row {
    let mib = daemon.mib("VmHWM");
    Row::new(
        format!("Peak daemon memory, {what}"),
        format!("{:.2} × ({mib:.0} MiB against {release:.0})", mib / release),
        "at most half the release's",
        mib <= release / 2.0,
    )
}
