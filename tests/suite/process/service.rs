//! The daemon as systemd runs it, and on a disk that fails.

use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, geteuid, prlimit};

use super::site::{Site, eventually};
use crate::support::programs::{Run, program};

const NOBODY: u32 = 65534;

struct Manager(UnixDatagram);

impl Manager {
    /// Gives `kedge run` as the unit starts it, and never as root.
    fn of(site: &Site) -> (Self, Command) {
        let (home, socket) = (
            site.home(),
            UnixDatagram::bind(site.home().join("notify")).unwrap(),
        );
        socket
            .set_read_timeout(Some(Duration::from_secs(120)))
            .unwrap();
        fs::create_dir(home.join("credentials")).unwrap();
        // Another user may be unable to reach the build directory.
        program("cp", home)
            .args([env!("CARGO_BIN_EXE_kedge"), "kedge"])
            .succeed();
        fs::copy(home.join("age.key"), home.join("credentials/age-key")).unwrap();
        let mut run = program(&home.join("kedge").to_string_lossy(), home);
        run.args(["run", "--json", "--config", "config.yaml"])
            .env("CREDENTIALS_DIRECTORY", home.join("credentials"));
        run.env("NOTIFY_SOCKET", home.join("notify"))
            .env("WATCHDOG_USEC", "300000");
        if geteuid().is_root() {
            program("chown", home)
                .args(["-R", &NOBODY.to_string(), "."])
                .succeed();
            run.uid(NOBODY).gid(NOBODY);
        }
        (Self(socket), run)
    }

    /// The messages up to the first that holds these words.
    fn until(&self, words: &str) -> Vec<String> {
        let (mut heard, mut buffer) = (Vec::<String>::new(), [0; 4096]);
        while !heard.last().is_some_and(|message| message.contains(words)) {
            assert!(heard.len() < 2000, "never heard {words}");
            let length = self.0.recv(&mut buffer).expect(words);
            heard.push(String::from_utf8_lossy(&buffer[..length]).trim().to_owned());
        }
        heard
    }
}

#[test]
fn systemd_hears_of_the_start_each_reload_and_the_stop() {
    let site = Site::of(2);
    let (manager, mut run) = Manager::of(&site);
    let daemon = site.start(&mut run);
    let identity =
        fs::read_to_string(format!("/proc/{}/status", daemon.pid().as_raw_nonzero())).unwrap();
    assert!(!identity.contains("Uid:\t0\t"));
    assert_eq!(manager.until("WATCHDOG=1"), ["READY=1", "WATCHDOG=1"]);
    assert!(
        manager
            .until("in sync (1 cluster)")
            .pop()
            .unwrap()
            .starts_with("STATUS=")
    );

    let reload = || {
        daemon.signal(Signal::HUP);
        assert!(
            manager
                .until("RELOADING=1")
                .pop()
                .unwrap()
                .contains("MONOTONIC_USEC=")
        );
        assert_eq!(manager.until("READY=1"), ["READY=1"]);
    };
    site.configure("mode: observe");
    site.reconfigure("listen: 127.0.0.1:0", "listen: off");
    reload();
    let status = site.status();
    assert!(
        status["mode"] == "enforce"
            && status["warnings"][0]["message"]
                .as_str()
                .unwrap()
                .contains("restart")
    );
    site.reconfigure("listen: off", "listen: 0");
    reload();
    assert!(site.status()["mode"] == "observe" && site.status()["warnings"][0].is_null());
    site.rename_worker("scratch");
    manager.until("demo waiting");

    daemon.signal(Signal::TERM);
    manager.until("STOPPING=1");
    assert_eq!((daemon.stop(), &*site.worker_name()), (Some(0), "scratch"));
}

#[test]
fn the_units_empty_credential_is_an_error_only_if_no_key_is_named() {
    let site = Site::of(1);
    site.write("../credentials/age-key", "\n");
    let mut validate = site.kedge("validate");
    validate
        .env("CREDENTIALS_DIRECTORY", site.home().join("credentials"))
        .succeed();
    let ran = validate.env_remove("SOPS_AGE_KEY_FILE").run();
    assert!(ran.stderr.contains("/etc/kedge/age.key"), "{ran:?}");
}

#[test]
fn the_watchdog_goes_hungry_while_the_daemon_is_stuck() {
    let site = Site::of(1);
    site.reconfigure("  branch: main", "  timeout: 2s");
    let (manager, mut run) = Manager::of(&site);
    // Reading a pipe that nobody writes to hangs, as a dead network mount does.
    let key = site.home().join("credentials/age-key");
    fs::remove_file(&key).unwrap();
    program("mkfifo", site.home())
        .args(["-m", "666"])
        .arg(&key)
        .succeed();
    let daemon = site.start(&mut run);
    manager.until("stuck in reading Git");
    assert_eq!(
        daemon.get("/healthz"),
        (503, "stuck in reading Git\n".into())
    );
    manager
        .0
        .set_read_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    assert!(manager.0.recv(&mut [0; 64]).is_err(), "it was fed");

    fs::write(&key, site.read("../age.key")).unwrap();
    manager
        .0
        .set_read_timeout(Some(Duration::from_secs(120)))
        .unwrap();
    manager.until("WATCHDOG=1");
}

#[test]
fn a_damaged_journal_is_set_aside_with_one_alert() {
    let site = Site::of(2);
    assert_eq!(site.daemon_in_sync().stop(), Some(0));
    for (round, file) in (1..).zip(["db", "conf"]) {
        fs::write(
            site.home().join("state/journal").join(file),
            "not sled ".repeat(5000),
        )
        .unwrap();
        site.rename_worker("scratch");
        let daemon = site.daemon();
        eventually("the correction", || site.worker_name() == "demo-w1");
        assert_eq!(daemon.lines("object", "journal").len(), round, "{file}");
        assert!(
            site.control("history --object journal")
                .succeed()
                .contains("the journal is damaged")
        );
        assert!(
            site.home()
                .join("state/journal.damaged")
                .join(file)
                .exists()
        );
        assert_eq!(daemon.stop(), Some(0));
    }
}

#[test]
fn a_disk_that_takes_no_more_stops_the_history_and_nothing_else() {
    let site = Site::of(2);
    drop(site.daemon_in_sync());
    // The limit on a file's size fails writes as a full disk does. The log goes through a pipe to
    // escape it.
    let mut cat = Command::new("cat");
    let mut cat = cat
        .stdin(Stdio::piped())
        .stdout(File::create(site.home().join("piped.log")).unwrap())
        .spawn()
        .unwrap();
    let script = format!(
        "trap '' XFSZ; exec \"$0\" run --config config.yaml >/proc/{}/fd/0 2>&1",
        cat.id()
    );
    let mut run = program("sh", site.home());
    let daemon = site.start(
        run.args(["-c", &script, env!("CARGO_BIN_EXE_kedge")])
            .env("SOPS_AGE_KEY_FILE", "age.key"),
    );
    let limit = |current| {
        prlimit(
            Some(daemon.pid()),
            Resource::Fsize,
            Rlimit {
                current,
                maximum: None,
            },
        )
        .unwrap()
    };
    eventually("a pass", || site.status()["inSync"] == true);

    limit(Some(0));
    for name in ["one", "two"] {
        site.rename_worker(name);
        eventually("the correction", || site.worker_name() == "demo-w1");
        eventually("the warning", || {
            site.status()["warnings"][0]["message"].is_string()
        });
    }
    assert!(
        site.control("history")
            .run()
            .stderr
            .contains("cannot be written")
    );
    site.control("pause").succeed();
    limit(None);
    eventually("the recovery", || {
        site.read("../piped.log").contains("journal: resolved")
    });
    assert_eq!(
        site.read("../piped.log").matches("ERROR journal").count(),
        1
    );
    drop(daemon);
    cat.wait().unwrap();

    let _daemon = site.daemon();
    assert_eq!(
        site.status()["paused"],
        true,
        "what was said meanwhile was lost"
    );
}
