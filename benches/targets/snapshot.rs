//! What a large snapshot adds to the daemon's memory, on its way to the disk and S3, and back.

use std::time::{Duration, Instant};

use kedge_sim::GuestFault;

use crate::daemon::Daemon;
use crate::site::{Site, shape};
use crate::table::{Row, time};

const SNAPSHOT_MIB: usize = 2048;
const TARGET_MIB: f64 = 32.0;

pub fn rows() -> Vec<Row> {
    let site = Site::built(shape(5));
    let file = "site/clusters/demo.yaml";
    // The simulator's bucket checks no signature.
    let policy = format!(
        "policy:\n  snapshots: {{schedule: off, s3: {{endpoint: '{}', bucket: backups, accessKey: &key {{secret: proxmox.token}}, secretKey: *key}}}}\n",
        site.sim.factory_url()
    );
    let text = std::fs::read_to_string(site.path(file)).unwrap();
    site.write(file, &text.replace("policy:\n", &policy));
    site.commit();
    let daemon = Daemon::start(&site, Duration::from_secs(30));
    let before = daemon.mib("VmRSS");
    let mib = SNAPSHOT_MIB;
    site.sim.inject(GuestFault::SnapshotsGrow { mib }).unwrap();
    let [take, verify] = ["take", "verify"].map(|verb| {
        let began = Instant::now();
        let output = daemon.ask(&["snapshot", verb, "demo"]);
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && said.contains("s3://") && said.contains("2.00 GiB"),
            "{output:?}"
        );
        time(began.elapsed())
    });
    let added = daemon.mib("VmHWM") - before;
    vec![Row::new(
        "Daemon memory added by taking, uploading and verifying a snapshot of 2 GiB",
        format!("{added:.0} MiB; {take} to take and upload, {verify} to verify both copies"),
        format!("at most {TARGET_MIB} MiB"),
        added <= TARGET_MIB,
    )]
}
