//! From killing the leader in mid-rollout to the standby's next step, with the default lease.

use std::time::{Duration, Instant};

use kedge::source::commit_all;

use crate::daemon::Daemon;
use crate::process::until;
use crate::site::{Site, TIMEOUT, shape};
use crate::table::{Row, time};

const TARGET: Duration = Duration::from_secs(120);

pub fn rows() -> Vec<Row> {
    let site = Site::built(shape(5));
    // On one machine a standby would see at once that its leader is gone. With other endpoints it
    // has another site lock, and so counts as being on another machine.
    git2::Repository::clone(site.path("site").to_str().unwrap(), site.path("copy")).unwrap();
    let urls = site.sim.proxmox_urls();
    let file = std::fs::read_to_string(site.path("copy/kedge.yaml")).unwrap();
    site.write("site/kedge.yaml", &file.replace(&urls.join(", "), &urls[0]));
    site.commit();
    let leader = Daemon::named(&site, "leader", "source: {url: site}\nlisten: 'off'\n");
    site.write("copy/kedge.yaml", &file.replace(&urls.join(", "), &urls[3]));
    commit_all(&site.path("copy"), "Use the last host").unwrap();
    let standby = Daemon::named(&site, "standby", "source: {url: copy}\nlisten: 'off'\n");

    site.write("site/talos/version", "v1.14.4\n");
    site.commit();
    // The standby's commit must follow from the leader's.
    let copy = git2::Repository::open(site.path("copy")).unwrap();
    copy.find_remote("origin")
        .unwrap()
        .fetch(&["main"], None, None)
        .unwrap();
    site.write("copy/talos/version", "v1.14.4\n");
    let leaders = copy.refname_to_id("refs/remotes/origin/main").unwrap();
    merge(&copy, leaders);
    until("the first reboot", || {
        site.sim.stats().reboots.values().any(|count| *count > 0)
    });
    leader.kill();
    let killed = Instant::now();
    let lines = std::iter::from_fn(|| standby.log.recv_timeout(TIMEOUT).ok());
    // A standby takes snapshots all along.
    let mut steps = lines.filter(|(_, line)| line["event"] == "step" && line["action"] == "roll");
    let (stepped, _) = steps.next().unwrap();
    until("the rollout's end", || standby.is_in_sync());
    let reboots: u64 = site.sim.stats().reboots.values().sum();
    let took = stepped - killed;
    vec![Row::new(
        "From killing the leader in mid-rollout to the standby's next step",
        format!("{}, and {reboots} reboots of 5 nodes", time(took)),
        "under 2 min, and no extra reboot",
        took < TARGET && reboots == 5,
    )]
}

/// Commits the working tree, with `other` as a second parent.
fn merge(repository: &git2::Repository, other: git2::Oid) {
    let mut index = repository.index().unwrap();
    index.update_all(["*"], None).unwrap();
    let tree = repository.find_tree(index.write_tree().unwrap()).unwrap();
    let own = repository.head().unwrap().peel_to_commit().unwrap();
    let parents = [&own, &repository.find_commit(other).unwrap()];
    let author = own.author();
    let commit = repository.commit(Some("HEAD"), &author, &author, "Merge", &tree, &parents);
    commit.unwrap();
}
