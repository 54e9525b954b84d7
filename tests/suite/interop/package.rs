//! The Debian package under real dpkg, its unit under systemd-analyze, and its logs in real
//! journald.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::process::{Site, eventually};
use crate::support::programs::{Run, program};

/// As root of a user namespace, unless this is root already.
fn as_root(home: &Path, arguments: &[&str]) -> std::process::Command {
    let mut command = program("unshare", home);
    command
        .args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"))
        .arg("--mount")
        .args(arguments);
    command
}

/// Packs the test build into `folder`, and gives the package's path.
pub fn build(folder: &Path, revision: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/build-deb");
    let path = program(script, folder)
        .env("KEDGE_BINARY", env!("CARGO_BIN_EXE_kedge"))
        .env("DEB_FOLDER", folder)
        .env("DEB_COMPRESSION", "1")
        .env("DEB_REVISION", revision)
        .succeed();
    path.trim().to_owned()
}

#[test]
#[ignore = "interop"]
fn the_package_installs_runs_the_demo_and_keeps_config_and_state_through_an_upgrade() {
    let scratch = tempfile::tempdir().unwrap();
    let (home, root) = (scratch.path(), scratch.path().join("root"));
    for folder in ["etc", "var/lib/dpkg", "var/lib/kedge"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    // The user is there already, under an id that a user namespace can give files to.
    fs::write(root.join("etc/group"), "kedge:x:0:\n").unwrap();
    let dpkg = |arguments: &[&str]| {
        let root = format!("--root={}", root.display());
        as_root(
            home,
            &[
                "dpkg",
                &root,
                "--log=dpkg.log",
                "--force-script-chrootless,depends",
            ],
        )
        .args(arguments)
        .succeed()
    };
    let install = |revision: &str| dpkg(&["--install", &build(home, revision)]);
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap();

    install("1");
    assert!(
        read("etc/passwd").starts_with("kedge:x:")
            && read("usr/share/bash-completion/completions/kedge").contains("approve")
    );
    assert!(
        program("zcat", &root)
            .arg("usr/share/man/man1/kedge-apply.1.gz")
            .succeed()
            .contains("allow\\-destroy")
    );
    assert!(kedge::daemon::Config::read(&root.join("etc/kedge/config.yaml")).is_ok());
    let analyze = |line: &str| {
        let ran = program("systemd-analyze", home)
            .arg(format!("--root={}", root.display()))
            .args(line.split(' '))
            .run();
        assert!(ran.code == Some(0) && ran.stderr.is_empty(), "{ran:?}");
    };
    fs::create_dir(root.join("bin"))
        .and_then(|()| fs::copy("/bin/sh", root.join("bin/sh")))
        .unwrap();
    analyze("verify --recursive-errors=no kedge.service");
    analyze("security --offline=true --threshold=15 kedge.service");
    let mut demo = program(&root.join("usr/bin/kedge").to_string_lossy(), home);
    assert!(
        demo.arg("demo")
            .env("PATH", "/usr/bin:/bin")
            .succeed()
            .contains("never two nodes down")
    );

    let own = [
        ("etc/kedge/config.yaml", "source: {url: mine}\n"),
        ("etc/kedge/age.key", "key"),
        ("var/lib/kedge/state", "kept"),
    ];
    for (path, text) in own.iter() {
        fs::write(root.join(path), text).unwrap();
    }
    install("2");
    assert!(dpkg(&["--status", "kedge"]).contains("-2\n"));
    for (path, text) in own.iter() {
        assert_eq!(read(path), *text);
    }
    dpkg(&["--purge", "kedge"]);
    assert!(!root.join("usr/bin/kedge").exists() && !root.join(own[0].0).exists());
    own[1..]
        .iter()
        .for_each(|(path, text)| assert_eq!(read(path), *text));
}

#[test]
#[ignore = "interop"]
fn under_journald_each_line_has_fields() {
    let site = Site::of(2);
    drop(site.daemon_in_sync());
    site.rename_worker("scratch");
    fs::create_dir(site.home().join("run")).unwrap();
    fs::write(
        site.home().join("machine-id"),
        "0123456789abcdef0123456789abcdef\n",
    )
    .unwrap();
    site.write(
        "../journald.conf",
        "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nForwardToWall=no\n",
    );
    let script = "set -e; mount --bind run /run; mount --bind machine-id /etc/machine-id
        mount --bind journald.conf /etc/systemd/journald.conf; mkdir -p /run/systemd/journal
        /lib/systemd/systemd-journald & until [ -S /run/systemd/journal/socket ] && [ -S /run/systemd/journal/stdout ]; do sleep 0.1; done
        exec systemd-cat sh -c 'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/self/fd/2) exec \"$0\" run --config config.yaml' \"$0\"";
    let mut run = as_root(
        site.home(),
        &[
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            script,
            env!("CARGO_BIN_EXE_kedge"),
        ],
    );
    let _daemon = site.start(run.env("SOPS_AGE_KEY_FILE", "age.key"));

    let drift = || {
        site.real("journalctl --directory run/log/journal --output json KEDGE_EVENT=drift")
            .run()
            .stdout
    };
    eventually("the line", || !drift().is_empty());
    let line: Value = serde_json::from_str(&drift()).unwrap();
    let fields = [
        "PRIORITY",
        "SYSLOG_IDENTIFIER",
        "KEDGE_CLUSTER",
        "KEDGE_FIELD",
        "KEDGE_FOUND",
        "KEDGE_BY",
    ]
    .map(|key| &line[key]);
    assert_eq!(
        json!(fields),
        json!(["4", "kedge", "demo", "name", "scratch", "root@pam"])
    );
}
