//! Two real daemons, each with its own clone of the site and its own endpoints, as on two machines.

use rustix::process::Signal;
use serde_json::Value;

use super::site::{Daemon, Site, eventually};
use crate::support::programs::Run;
use crate::support::web::Receiver;

/// A copy of the site's repository, in a folder beside it.
pub fn clone(site: &Site, folder: &str) -> git2::Repository {
    let origin = site.path("");
    git2::Repository::clone(origin.to_str().unwrap(), site.home().join(folder)).unwrap()
}

fn second(site: &Site, line: &str) -> std::process::Command {
    site.kedge(&format!("{line} --config second.yaml"))
}

fn second_status(site: &Site) -> Value {
    serde_json::from_str(&second(site, "status --json").run().stdout).unwrap_or_default()
}

fn start_second(site: &Site, receiver: &Receiver) -> Daemon {
    clone(site, "second");
    let urls = site.sim().proxmox_urls();
    site.change("../second/kedge.yaml", &urls[..3].join(", "), &urls[3]);
    kedge::source::commit_all(&site.home().join("second"), "Use the last host").unwrap();
    site.write(
        "../second.yaml",
        &format!(
            "source: {{url: second}}\nstateDir: second-state\ninterval: 500ms\nlisten: 'off'\nalerts: [{{type: webhook, url: '{}/second'}}]\n",
            receiver.url
        ),
    );
    let daemon = site.start(&mut second(site, "run --json"));
    eventually("a standby", || second_status(site)["standby"] == true);
    daemon
}

#[test]
fn a_standby_is_quiet_until_it_takes_over_from_a_frozen_leader() {
    let (site, receiver) = (Site::of(2), Receiver::start());
    let urls = site.sim().proxmox_urls();
    site.configure(&format!(
        "takeoverAfter: 9s\nalerts: [{{type: webhook, url: '{}/first'}}]",
        receiver.url
    ));
    site.change("kedge.yaml", &urls.join(", "), &urls[..3].join(", "));
    site.commit();
    let leader = site.daemon_in_sync();
    let _standby = start_second(&site, &receiver);
    let pid = leader.pid().as_raw_nonzero().to_string();
    assert!(
        second(&site, "status")
            .succeed()
            .contains(&format!("(pid {pid}) leads"))
    );

    let heard = |path, event: &str| {
        let posts = receiver.posts(path, 200);
        posts
            .iter()
            .filter(|post| post.json()["event"] == event)
            .count()
    };
    second(&site, "pause --reason cabling").succeed();
    assert_eq!(site.status()["pauses"][0]["reason"], "cabling");
    site.rename_worker("scratch");
    eventually("both to see it", || {
        heard("/first", "drift") == 1 && second_status(&site)["changes"][0].is_object()
    });
    assert_eq!(heard("/second", "drift"), 0);
    assert_eq!(second(&site, "status --check").run().code, Some(2));

    leader.signal(Signal::STOP);
    eventually("a takeover", || heard("/second", "drift") == 1);
    assert_eq!(site.worker_name(), "scratch");
    second(&site, "resume").succeed();
    eventually("the repair", || {
        second(&site, "status --check").run().code == Some(0)
    });
    leader.signal(Signal::CONT);
    eventually("the old leader to stand by", || {
        let status = site.status();
        status["standby"] == true && status["paused"] == false
    });
}

#[test]
fn a_second_daemon_on_the_same_machine_stands_by_and_follows_a_clean_stop() {
    let site = Site::of(2);
    let leader = site.daemon_in_sync();
    site.write(
        "../second.yaml",
        "source: {url: site}\nstateDir: second-state\nlisten: 'off'\n",
    );
    let _standby = site.start(&mut second(&site, "run --json"));
    eventually("a standby", || second_status(&site)["standby"] == true);
    assert_eq!(second(&site, "status --check").run().code, Some(0));
    assert!(
        second(&site, "approve 1234")
            .run()
            .stderr
            .contains("run the command there")
    );

    site.control("pause").succeed();
    site.rename_worker("scratch");
    site.kedge("apply --yes").succeed();
    site.control("resume").succeed();
    assert_eq!(leader.stop(), Some(0));
    site.rename_worker("scratch");
    eventually("the repair", || site.worker_name() == "demo-w1");
}
