//! `kedge snapshot`, with the daemon and without.

use serde_json::Value;

use super::site::{Site, eventually};
use crate::support::programs::Run;

#[test]
fn a_snapshot_is_taken_listed_and_verified_whether_or_not_the_daemon_runs() {
    let site = Site::of(1);
    let daemon = site.daemon_in_sync();
    let take = || {
        let taken = site.control("snapshot take demo --json").succeed();
        let taken: Value = serde_json::from_str(&taken).unwrap();
        taken["snapshots"][0]["files"][0]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let first = take();
    assert!(first.contains("state/snapshots/demo/"), "{first}");
    eventually("its age", || {
        daemon.get("/").1.contains("min old")
            && (daemon.get("/metrics").1).contains("kedge_last_snapshot_timestamp_seconds{")
    });
    drop(daemon);

    let second = take();
    let listed = site.control("snapshot list demo").succeed();
    assert!(
        listed.find(&second) < listed.find(&first) && listed.contains(&second),
        "{listed}"
    );
    let verdict = site.control("snapshot verify demo").succeed();
    assert!(
        verdict.starts_with(&second) && verdict.contains("1 nodes"),
        "{verdict}"
    );

    let whole = std::fs::read(&second).unwrap();
    std::fs::write(&second, &whole[..whole.len() - 1]).unwrap();
    let writes = site.writes();
    for line in ["snapshot verify demo", "restore demo --yes"] {
        let ran = site.control(line).run();
        assert!(
            ran.code == Some(1) && ran.stderr.contains("is damaged"),
            "{ran:?}"
        );
    }
    assert_eq!(site.writes(), writes);
}
