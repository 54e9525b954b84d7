//! `apply` from checkouts that are behind, ahead or of no repository at all.

use kedge::source::commit_all;
use serde_json::Value;

use super::site::{CLUSTER, Site};
use super::standby::clone;
use crate::support::programs::{Ran, Run, kedge};

fn run_in(site: &Site, folder: &str, line: &str) -> Ran {
    let mut command = kedge(site.home());
    command.args(["-C", folder]).args(line.split(' '));
    command
        .env("SOPS_AGE_KEY_FILE", site.home().join("age.key"))
        .run()
}

fn recorded(site: &Site) -> Value {
    let mapping = site
        .sim()
        .as_root("GET", "/cluster/mapping/usb/kedge-lease-home", &[]);
    let record: Value =
        serde_json::from_str(mapping.unwrap()["description"].as_str().unwrap()).unwrap();
    record["commit"].clone()
}

fn tag(site: &Site, folder: &str, name: &str) {
    let file = format!("../{folder}/{CLUSTER}");
    let text = site.read(&file);
    let kept = text.lines().filter(|line| !line.starts_with("  tags:"));
    let kept: String = kept.map(|line| format!("{line}\n")).collect();
    site.write(
        &file,
        &kept.replace("  disk: 20\n", &format!("  disk: 20\n  tags: [{name}]\n")),
    );
}

#[test]
fn a_checkout_that_is_behind_is_refused_until_a_person_insists() {
    let site = Site::of(1).built();
    clone(&site, "old");
    tag(&site, "site", "newer");
    let newer = site.commit();
    site.kedge("apply --yes").succeed();
    assert_eq!(recorded(&site), newer);

    tag(&site, "old", "older");
    let writes = site.writes();
    let planned = run_in(&site, "old", "plan");
    assert!(
        planned.code == Some(2) && planned.stderr.contains("is behind it"),
        "{planned:?}"
    );
    let refused = run_in(&site, "old", "apply --yes");
    assert!(
        refused.code == Some(1) && refused.stderr.contains(&newer[..8]),
        "{refused:?}"
    );
    std::fs::rename(site.home().join("old/.git"), site.home().join("aside")).unwrap();
    let unknown = run_in(&site, "old", "apply --yes");
    assert!(
        unknown.stderr.contains("no commit to compare"),
        "{unknown:?}"
    );
    assert_eq!(site.writes(), writes);

    std::fs::rename(site.home().join("aside"), site.home().join("old/.git")).unwrap();
    let id = refused
        .stderr
        .split("--approve ")
        .nth(1)
        .unwrap()
        .split('`')
        .next()
        .unwrap();
    assert_eq!(
        run_in(&site, "old", &format!("apply --yes --approve {id}")).code,
        Some(0)
    );
    assert!(site.writes() > writes && recorded(&site) != newer);
}

#[test]
fn edits_and_commits_that_are_not_pushed_apply_and_never_strand_the_daemon() {
    let site = Site::of(1);
    let _daemon = site.daemon_in_sync();
    let pushed = recorded(&site);
    let repository = clone(&site, "work");
    site.control("pause").succeed();

    // A branch of its own may be squashed, even once it is pushed.
    let head = repository.head().unwrap().peel_to_commit().unwrap();
    let mut branch = repository.branch("feature", &head, false).unwrap();
    repository.set_head("refs/heads/feature").unwrap();
    tag(&site, "work", "local");
    let local = commit_all(&site.home().join("work"), "Tag the nodes").unwrap();
    let remote = "refs/remotes/origin/feature";
    repository
        .reference(remote, local.parse().unwrap(), true, "")
        .unwrap();
    branch.set_upstream(Some("origin/feature")).unwrap();
    tag(&site, "work", "edited");
    let applied = run_in(&site, "work", "apply --yes");
    assert_eq!(applied.code, Some(0), "{applied:?}");
    assert_eq!(recorded(&site), pushed);

    site.control("resume").succeed();
    tag(&site, "site", "merged");
    site.await_sync(&site.commit());

    // A cluster's own pause holds for a command too.
    site.control("pause demo").succeed();
    site.control("pause").succeed();
    tag(&site, "site", "held");
    let held = site.kedge("apply --yes").run();
    assert!(
        held.code == Some(2) && held.stdout.contains("demo is paused"),
        "{held:?}"
    );
}

#[test]
fn doctor_and_apply_name_the_privilege_that_the_lease_needs() {
    let site = Site::of(1);
    let privilege = "Mapping.Modify".into();
    site.sim()
        .inject(kedge_sim::Fault::RevokePrivilege { privilege })
        .unwrap();
    let applied = site.kedge("apply --yes").run();
    assert!(
        applied.code == Some(0) && applied.stderr.contains("Mapping.Modify"),
        "{applied:?}"
    );
    assert!(site.kedge("doctor").succeed().contains("Mapping.Modify"));
}
