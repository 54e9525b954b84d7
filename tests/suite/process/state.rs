//! What the state directory must not forget, however it is damaged: a pause, and that a cluster has
//! run.

use std::fs;

use rustix::process::{Resource, Rlimit, prlimit};

use super::site::{Site, eventually};
use crate::support::programs::{Run, program};

fn ruin(site: &Site, file: &str) {
    fs::write(
        site.home().join("state").join(file),
        "not what was written ".repeat(500),
    )
    .unwrap();
}

fn says_why(site: &Site) -> bool {
    site.control("history --object journal -n 1")
        .succeed()
        .contains("has started paused")
}

#[test]
fn a_pause_outlives_damage_and_in_doubt_kedge_starts_paused() {
    let site = Site::of(2);
    let daemon = site.daemon_in_sync();
    site.control("pause").succeed();
    assert_eq!(daemon.stop(), Some(0));
    site.rename_worker("by-hand");
    let without_file = || {
        fs::remove_file(site.home().join("state/steering.json")).unwrap();
        ruin(&site, "journal/db");
    };
    let damages: [(&dyn Fn(), bool); 3] = [
        (&|| ruin(&site, "journal/db"), false),
        (&|| ruin(&site, "steering.json"), true),
        (&without_file, true),
    ];
    for (damage, is_in_doubt) in damages {
        damage();
        let daemon = site.daemon();
        site.control("sync").succeed();
        let found = (
            site.status()["paused"] == true,
            says_why(&site),
            site.worker_name(),
        );
        assert_eq!(found, (true, is_in_doubt, "by-hand".into()));
        assert_eq!(daemon.stop(), Some(0));
    }
    let _daemon = site.daemon();
    site.control("resume").succeed();
    eventually("the correction", || site.worker_name() == "demo-w1");
}

#[test]
fn a_pause_that_a_full_disk_could_not_take_outlives_a_restart() {
    let site = Site::of(1);
    drop(site.daemon_in_sync());
    // The limit on a file's size fails writes as a full disk does.
    let script = "trap '' XFSZ; exec \"$0\" run --config config.yaml >/dev/null 2>&1";
    let mut run = program("sh", site.home());
    let daemon = site.start(
        run.args(["-c", script, env!("CARGO_BIN_EXE_kedge")])
            .env("SOPS_AGE_KEY_FILE", "age.key"),
    );
    eventually("a pass", || site.status()["inSync"] == true);
    prlimit(
        Some(daemon.pid()),
        Resource::Fsize,
        Rlimit {
            current: Some(0),
            maximum: None,
        },
    )
    .unwrap();
    site.control("pause").succeed();
    drop(daemon);

    let _daemon = site.daemon();
    assert_eq!(
        (site.status()["paused"] == true, says_why(&site)),
        (true, true)
    );
}

fn lose_every_vm(site: &Site) {
    let root = |method, path: &str| drop(site.sim().as_root(method, path, &[]));
    eventually("empty hosts", || {
        let vms = site.sim().inspect().vms;
        for (vmid, vm) in vms
            .iter()
            .filter(|(_, vm)| !vm.config.contains_key("template"))
        {
            let path = format!("/nodes/{}/qemu/{vmid}", vm.host);
            root("DELETE", &format!("/cluster/ha/resources/vm:{vmid}"));
            if vm.running {
                root("POST", &format!("{path}/status/stop"))
            } else {
                root("DELETE", &path)
            }
        }
        vms.len() == 1
    });
}

#[track_caller]
fn assert_builds_nothing(site: &Site, line: &str) {
    let (writes, ran) = (site.writes(), site.kedge(line).run());
    assert!(ran.stderr.contains("kedge restore demo"), "{ran:?}");
    assert_eq!((ran.code, site.writes()), (Some(1), writes));
}

#[test]
fn apply_builds_no_empty_cluster_over_one_that_the_daemon_has_seen() {
    let site = Site::of(1);
    let daemon = site.daemon_in_sync();
    site.control("pause").succeed();
    lose_every_vm(&site);
    assert_builds_nothing(&site, "apply --yes");

    assert_eq!(daemon.stop(), Some(0));
    ruin(&site, "journal/db");
    let _daemon = site.daemon();
    site.control("sync").succeed();
    assert_builds_nothing(&site, "apply --yes");
}

#[test]
fn nor_over_one_that_an_apply_with_another_state_directory_has() {
    let site = Site::of(1).built();
    lose_every_vm(&site);
    assert_builds_nothing(&site, "apply --yes --state-dir elsewhere");
}
