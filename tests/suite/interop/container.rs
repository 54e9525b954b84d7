//! A throwaway Debian under its own systemd, in systemd-nspawn. It needs root, or sudo.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::process::eventually;
use crate::support::programs::{Run, program};

const BOOT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/suite/interop/boot-container"
);

pub struct Container {
    boot: Child,
    /// Its systemd, as this machine sees it.
    init: String,
    tools: PathBuf,
    shared: TempDir,
}

pub fn as_root(home: &Path) -> Command {
    if rustix::process::geteuid().is_root() {
        return program("env", home);
    }
    let mut sudo = program("sudo", home);
    sudo.args(["--non-interactive", "env"]);
    sudo
}

pub fn tools() -> PathBuf {
    let etcd = which::which("etcd").expect("the tools are on PATH");
    etcd.ancestors().nth(2).unwrap().to_owned()
}

impl Container {
    pub fn boot() -> Self {
        let shared = TempDir::new().unwrap();
        let tools = tools();
        let log = shared.path().join("boot.log");
        let mut boot = as_root(shared.path())
            .args(["unshare", "--mount", BOOT])
            .arg(&tools)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let Some(init) = BufReader::new(boot.stdout.take().unwrap()).lines().next() else {
            boot.wait().unwrap();
            panic!("no container: {}", std::fs::read_to_string(log).unwrap());
        };
        let container = Self {
            boot,
            init: init.unwrap(),
            tools,
            shared,
        };
        container.wait_for("systemctl is-active multi-user.target");
        container
    }

    /// The container sees it as `/mnt`.
    pub fn shared(&self) -> &Path {
        self.shared.path()
    }

    /// A root shell inside, which stops at the first error. `$TOOLS` holds the real programs.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = as_root(self.shared());
        command
            .args(["nsenter", "--all", "--target", &self.init, "env", "-i"])
            .args(["HOME=/root", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"])
            .arg(format!("TOOLS={}/bin", self.tools.display()))
            .args(["bash", "-ec", script]);
        command
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.shell(script).succeed().trim().to_owned()
    }

    #[track_caller]
    pub fn wait_for(&self, script: &str) {
        eventually(script, || self.shell(script).run().code == Some(0));
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.shell("journalctl --lines 80").run().stdout);
        }
        // That closes its standard input.
        let _ = self.boot.wait();
    }
}
