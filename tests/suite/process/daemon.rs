//! `kedge run`, and the commands that control it.

use serde_json::{Value, json};

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

#[test]
fn drift_is_logged_once_corrected_and_remembered() {
    let site = Site::of(2);
    site.write("README.md", "The lab\n");
    let (commit, daemon) = (site.commit(), site.daemon());
    site.await_sync(&commit);
    assert_eq!(
        daemon.lines("event", "drift"),
        [Value::Null; 0],
        "a first build is no drift"
    );
    assert!(site.control("run").run().stderr.contains("another kedge"));

    site.rename_worker("scratch");
    eventually("the correction", || {
        !daemon.lines("event", "corrected").is_empty()
    });
    let [drift] = &daemon.lines("event", "drift")[..] else {
        panic!("not one line")
    };
    let fields = [
        "level", "cluster", "field", "wanted", "found", "by", "commit",
    ]
    .map(|field| drift[field].clone());
    assert_eq!(
        json!(fields),
        json!([
            "WARN", "demo", "name", "demo-w1", "scratch", "root@pam", commit
        ])
    );
    assert_eq!(site.worker_name(), "demo-w1");

    let history = site.control("history demo").succeed();
    assert!(history.contains("scratch"), "{history}");
    let count = |filters: &str| {
        site.control(&format!("history {filters}"))
            .succeed()
            .matches("scratch")
            .count()
    };
    let day = |offset| {
        (chrono::Utc::now() + chrono::TimeDelta::days(offset))
            .format("%Y-%m-%d")
            .to_string()
    };
    let (earlier, later) = (day(-1), day(2));
    for filters in [
        "--cluster demo",
        "--object demo-w1",
        "--object vm:5001021",
        "--since 1h",
        &format!("--until {later}"),
    ] {
        assert_eq!(count(filters), 1, "{filters}");
    }
    for filters in [
        "other",
        "--object demo-w",
        "--object ha-rule",
        "--until 1h",
        &format!("--since {later}T00:30:00+02:00"),
        &format!("--until {earlier}T12:00"),
    ] {
        assert_eq!(count(filters), 0, "{filters}");
    }
    assert!(
        site.control("history --since lately")
            .run()
            .stderr
            .contains("an age such as 2h")
    );
    assert_eq!(daemon.stop(), Some(0));
    assert!(site.control("history demo").succeed().starts_with(&history));
    assert_eq!(site.control("status").run().code, Some(1));
}

#[test]
fn a_pause_outlasts_a_restart_and_lets_a_person_apply() {
    let site = Site::of(2);
    let daemon = site.daemon();
    eventually("a build", || site.status()["inSync"] == true);
    assert!(
        site.kedge("apply --yes")
            .run()
            .stderr
            .contains("kedge pause")
    );
    site.control("pause").succeed();
    site.rename_worker("scratch");
    assert_eq!(daemon.stop(), Some(0));

    let (writes, _daemon) = (site.writes(), site.daemon());
    let status = site.control("sync").succeed();
    assert!(
        status.contains("Paused") && status.contains("scratch") && site.writes() == writes,
        "{status}"
    );
    site.kedge("apply --yes").succeed();
    assert_eq!(site.worker_name(), "demo-w1");

    site.rename_worker("scratch");
    site.control("resume").succeed();
    eventually("the correction", || site.worker_name() == "demo-w1");
}

#[test]
fn observe_in_the_daemons_config_overrules_git() {
    let site = Site::of(1);
    site.configure("mode: observe");
    let _daemon = site.daemon();
    let status = site.control("sync").succeed();
    assert!(
        status.contains("mode: observe") && status.contains("demo-cp1"),
        "{status}"
    );
    assert_eq!(site.writes(), 0);
}

#[test]
fn the_last_good_commit_stays_applied_across_a_restart() {
    let site = Site::of(2);
    site.write("README.md", "The lab\n");
    let (good, daemon) = (site.commit(), site.daemon());
    site.await_sync(&good);
    site.change(CLUSTER, "cores:", "croes:");
    let bad = site.commit();
    assert!(site.control("sync").run().stderr.contains("croes"));
    drop(daemon);

    site.rename_worker("scratch");
    let _daemon = site.daemon();
    eventually("the correction", || site.worker_name() == "demo-w1");
    let status = site.status();
    assert_eq!(
        (&status["commit"], &status["rejected"]["commit"]),
        (&json!(good), &json!(bad))
    );
}

#[test]
fn a_removal_waits_for_its_own_approval() {
    let site = Site::of(4).built();
    let _daemon = site.daemon();
    let line = site.read(CLUSTER).lines().last().unwrap().to_owned();
    site.change(CLUSTER, &line, "");
    let (writes, commit) = (site.writes(), site.commit());
    let shown = site.control("sync").succeed();
    let id = site.status()["changes"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(shown.contains(&format!("kedge approve {id}")), "{shown}");
    assert_eq!(
        (site.control("approve 00000000").run().code, site.writes()),
        (Some(1), writes)
    );
    site.control(&format!("approve {id}")).succeed();
    site.await_sync(&commit);
    assert!(!site.sim().inspect().vms.contains_key(&5_001_021));
}

#[test]
fn sigkill_again_and_again_costs_an_upgrade_no_extra_reboot() {
    let site = Site::of(4).built();
    site.write("talos/version", "v1.14.4\n");
    let (commit, mut kills) = (site.commit(), 0);
    let is_done = || {
        site.sim()
            .inspect()
            .guests
            .nodes
            .values()
            .all(|node| node.version.to_string() == "v1.14.4")
    };
    while !is_done() {
        let (writes, daemon) = (site.writes(), site.daemon());
        eventually("a few writes", || site.writes() >= writes + 4 || is_done());
        drop(daemon);
        kills += 1;
        assert!(kills < 40, "it gets nowhere");
        if kills % 2 == 0 {
            std::fs::remove_dir_all(site.home().join("state")).unwrap();
        }
    }
    let _daemon = site.daemon();
    site.await_sync(&commit);
    assert!(kills >= 4, "only {kills} kills");
    assert_eq!(site.reboots(), [1; 4]);
    assert!(
        site.sim()
            .inspect()
            .guests
            .nodes
            .values()
            .all(|node| node.ready && !node.cordoned)
    );
}
