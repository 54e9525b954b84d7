//! The real binary, through the system's ssh and a real sshd, against the simulator's sockets.

use kedge_sim::Settings;

use super::pve_schema::assert_valid;
use super::sshd::Sshd;
use crate::process::{Site, eventually};
use crate::scenario::examples::{self, assert_is_the_platform};
use crate::support::programs::{Run, program};

/// The sshd lets nothing through but the hosts' APIs, and runs no command. Gives it and its
/// `USER@HOST:PORT`.
fn jump_host(site: &Site) -> (Sshd, String) {
    let home = site.home();
    let [host, user, _] = ["host", "user", "stranger"].map(|name| {
        program("ssh-keygen", home)
            .args(["-q", "-t", "ed25519", "-N", "", "-f", name])
            .succeed();
        std::fs::read_to_string(home.join(format!("{name}.pub"))).unwrap()
    });
    let apis = site.sim().proxmox_urls().join(" ").replace("https://", "");
    let sshd = Sshd::start(home, &format!("PermitOpen {apis}\nMaxSessions 0\n"));
    let config = format!(
        "IdentityFile {0}/user\nIdentitiesOnly yes\nUserKnownHostsFile {0}/known\nGlobalKnownHostsFile none\n\
         StrictHostKeyChecking no\n",
        home.display()
    );
    for (name, text) in [
        ("authorized", user),
        ("known", format!("[127.0.0.1]:{} {host}", sshd.port)),
        ("ssh_config", config),
    ] {
        std::fs::write(home.join(name), text).unwrap();
    }
    let destination = format!(
        "{}@127.0.0.1:{}",
        program("id", home).arg("-un").succeed().trim(),
        sshd.port
    );
    (sshd, destination)
}

#[test]
#[ignore = "interop"]
fn one_apply_builds_the_platform_on_bare_hosts() {
    let site = Site::with(
        Settings {
            bare: true,
            ..Settings::default()
        },
        1,
    );
    let (sshd, destination) = jump_host(&site);
    std::fs::remove_dir_all(site.path("clusters")).unwrap();
    for (path, text) in examples::on_loopback("platform", site.sim(), &site.keys()).iter() {
        site.write(path, text);
    }
    site.change("kedge.yaml", "kedge@pve1.lab.example", &destination);
    examples::grant_only_the_role(site.sim());
    assert!(site.sim().inspect().vms.is_empty() && site.sim().inspect().sdn.applied.is_empty());

    site.kedge("apply --yes").succeed();
    assert_is_the_platform(&site.sim().inspect());
    assert_eq!(sshd.logins(), 2, "one for the plan, and one for the work");
    let writes = site.writes();
    site.kedge("apply --yes").succeed();
    assert_eq!(site.writes(), writes);
    assert_valid(site.sim());
}

#[test]
#[ignore = "interop"]
fn a_tunnel_needs_a_known_host_and_is_opened_again_when_it_breaks() {
    let site = Site::of(1);
    let (sshd, destination) = jump_host(&site);
    // Nothing listens on port 1, so the second host is used.
    site.change(
        "kedge.yaml",
        "    ca:",
        &format!("    tunnel: [127.0.0.1:1, {destination}]\n    ca:"),
    );
    let (file, stranger) = (
        site.home().join("known"),
        std::fs::read_to_string(site.home().join("stranger.pub")).unwrap(),
    );
    let known = std::fs::read_to_string(&file).unwrap();
    for wrong in [
        String::new(),
        format!("[127.0.0.1]:{} {stranger}", sshd.port),
    ] {
        std::fs::write(&file, wrong).unwrap();
        let ran = site.kedge("plan").run();
        assert!(
            ran.code == Some(1) && ran.stderr.contains("Host key verification failed"),
            "{ran:?}"
        );
    }
    assert_eq!(
        site.sim().stats().proxmox.reads,
        0,
        "a request went around the tunnel"
    );

    std::fs::write(&file, known).unwrap();
    let (commit, daemon) = (site.commit(), site.daemon());
    site.await_sync(&commit);
    site.change(
        "clusters/demo.yaml",
        "disk: 20",
        "disk: 20\n  tags: [tunnelled]",
    );
    let (logins, stalled) = (sshd.logins(), sshd.stall());
    sshd.cut();
    eventually("a new login", || sshd.logins() > logins);
    let commit = site.commit();
    eventually("the commit", || site.status()["commit"] == commit);
    drop(stalled);
    site.await_sync(&commit);
    assert_eq!(
        sshd.logins(),
        logins + 1,
        "the login outlasts the pass that the commit cut short"
    );

    let config = site.home().join("ssh_config").display().to_string();
    let is_ssh = |process: std::fs::DirEntry| {
        std::fs::read_to_string(process.path().join("cmdline"))
            .is_ok_and(|line| line.contains(&config))
    };
    let ssh_runs = || std::fs::read_dir("/proc").unwrap().flatten().any(is_ssh);
    assert!(ssh_runs());
    drop(daemon);
    eventually("the end of ssh, after kedge was killed", || !ssh_runs());
}
