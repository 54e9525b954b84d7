//! What goes wrong on a first day. Each gives one message and no write, and the daemon recovers
//! once it is fixed.

use kedge_sim::Fault;
use secrecy::ExposeSecret;

use super::site::{CLUSTER, SECRETS, Site, eventually};
use crate::support::programs::Run;

#[track_caller]
fn assert_one_message_then_recovery(site: &Site, words: &[&str], fix: impl FnOnce()) {
    for line in ["plan", "apply --yes"] {
        let ran = site.kedge(line).run();
        assert_eq!(
            (ran.code, ran.stderr.matches("error:").count()),
            (Some(1), 1),
            "{ran:?}"
        );
        assert!(
            words.iter().all(|word| ran.stderr.contains(word)),
            "{ran:?}"
        );
    }
    let daemon = site.daemon();
    eventually("an error", || !daemon.lines("level", "ERROR").is_empty());
    (0..3).for_each(|_| drop(site.control("sync").run()));
    let (errors, status) = (daemon.lines("level", "ERROR"), site.control("status").run());
    assert_eq!((errors.len(), site.writes()), (1, 0));
    for said in [errors[0]["message"].as_str().unwrap(), &status.stderr] {
        assert!(said.contains(words[0]), "{said}");
    }
    fix();
    eventually("a cluster", || {
        site.status()["inSync"] == true && site.node("demo-cp1").ready
    });
    assert_eq!(daemon.stop(), Some(0));
}

/// Commits a mistake in a file, and then the file as it was.
#[track_caller]
fn assert_survives(file: &str, words: &[&str], spoil: impl FnOnce(&Site)) {
    let site = Site::of(1);
    let sound = site.read(file);
    spoil(&site);
    site.commit();
    assert_one_message_then_recovery(&site, words, || {
        site.write(file, &sound);
        site.commit();
    });
}

#[test]
fn a_wrong_key() {
    let site = Site::of(1);
    let file = site.home().join("age.key");
    let right = std::fs::read(&file).unwrap();
    std::fs::write(&file, kedge_sops::generate_key().0.expose_secret()).unwrap();
    assert_one_message_then_recovery(&site, &["key", ".sops.yaml"], || {
        std::fs::write(&file, right).unwrap()
    });
}

#[test]
fn a_bad_mac() {
    assert_survives(SECRETS, &["MAC", SECRETS], |site| {
        site.write(
            SECRETS,
            &format!("note_unencrypted: merged by hand\n{}", site.read(SECRETS)),
        );
    });
}

#[test]
fn a_broken_spec() {
    assert_survives(
        CLUSTER,
        &["croes", "clusters/demo.yaml:16", "`cores`"],
        |site| {
            site.change(CLUSTER, "cores:", "croes:");
        },
    );
}

#[test]
fn a_bad_token() {
    assert_survives(SECRETS, &["token"], |site| {
        site.set_secret(
            "proxmox.token",
            "kedge@pve!kedge=00000000-0000-0000-0000-000000000000",
        );
    });
}

#[test]
fn an_unreachable_api() {
    let site = Site::of(1);
    site.sim()
        .inject(Fault::ApiUnreachable { host: None })
        .unwrap();
    assert_one_message_then_recovery(&site, &["refused", ":8006"], || {
        site.sim().inject(Fault::Clear).unwrap()
    });
}
