//! Heads that the daemon does not take, and a remote that is gone.

use serde_json::json;

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

#[test]
fn rewritten_history_waits_for_its_own_approval() {
    let site = Site::of(1);
    let rewind = |commit: &str| site.write(".git/refs/heads/main", &format!("{commit}\n"));
    let commit = |text| {
        site.write("README.md", text);
        site.commit()
    };
    let (old, good, daemon) = (commit("old"), commit("good"), site.daemon());
    site.await_sync(&good);
    rewind(&old);
    assert!(
        site.control("sync")
            .run()
            .stderr
            .contains("history was rewritten")
    );
    let stale = site.status()["rejected"]["id"].as_str().unwrap().to_owned();
    let rewritten = commit("rewritten");
    drop(daemon);

    let daemon = site.daemon();
    let shown = site.control("sync").run();
    let status = site.status();
    assert_eq!(
        json!([
            status["commit"],
            status["rejected"]["commit"],
            status["inSync"]
        ]),
        json!([good, rewritten, false])
    );
    let approve = format!("approve {}", status["rejected"]["id"].as_str().unwrap());
    assert!(
        shown.stderr.contains(&format!("kedge {approve}")),
        "{shown:?}"
    );
    assert_eq!(
        site.control(&format!("approve {stale}")).run().code,
        Some(1)
    );
    site.control(&approve).succeed();
    assert_eq!(site.status()["commit"], rewritten);

    // Replacing a commit that was never applied rewrites nothing that counts.
    site.change(CLUSTER, "cores:", "croes:");
    site.commit();
    assert!(site.control("sync").run().stderr.contains("croes"));
    rewind(&rewritten);
    site.change(CLUSTER, "croes:", "cores:");
    site.await_sync(&commit("amended"));
    rewind(&rewritten);
    assert!(
        site.control("sync")
            .run()
            .stderr
            .contains("history was rewritten"),
        "the approval was used twice"
    );
    drop(daemon);
}

#[test]
fn an_unsigned_head_is_rejected_and_nothing_is_written() {
    let site = Site::of(1);
    site.reconfigure("  branch: main", "  allowedSigners: {ssh: signers}");
    let _daemon = site.daemon();
    assert!(
        site.control("sync")
            .run()
            .stderr
            .contains("it is not signed")
    );
    let status = site.status();
    assert!(
        status["commit"].is_null()
            && status["rejected"]["commit"].is_string()
            && status["rejected"]["id"].is_null()
    );
    assert_eq!(site.writes(), 0);
}

#[test]
fn a_remote_that_is_down_is_one_alert_and_the_last_commit_stays_applied() {
    let site = Site::of(2);
    drop(site.daemon_in_sync());
    std::fs::rename(site.path(".git"), site.home().join("away")).unwrap();
    site.rename_worker("scratch");
    let daemon = site.daemon();
    eventually("the correction", || site.worker_name() == "demo-w1");
    (0..2).for_each(|_| assert_eq!(site.control("sync").run().code, Some(1)));
    assert!(
        daemon
            .get("/metrics")
            .1
            .contains("\nkedge_git_reachable 0\n")
    );
    std::fs::rename(site.home().join("away"), site.path(".git")).unwrap();
    eventually("the recovery", || site.status()["inSync"] == true);
    assert_eq!(
        Vec::from_iter(
            daemon
                .lines("object", "git")
                .iter()
                .map(|line| line["event"].clone())
        ),
        ["alert", "resolved"]
    );
}
