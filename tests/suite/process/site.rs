//! A sample site with its simulator. Dropping it asserts that the referee saw no broken promise.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use kedge::demo::{Sandbox, Shape};
use kedge::source::commit_all;
use kedge_sim::guests::NodeSummary;
use kedge_sim::{Settings, Simulator};
use kedge_sops::Keys;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::programs::{Run, kedge, program};
use crate::support::secrets::sealed;
use crate::support::web::request;

pub const CLUSTER: &str = "clusters/demo.yaml";
pub const SECRETS: &str = "secrets/secrets.sops.yaml";

pub struct Site {
    sandbox: Sandbox,
    pub runtime: Runtime,
    /// Off where a person orders what the referee forbids.
    pub is_judged: bool,
    home: TempDir,
}

/// `kedge run --json`, killed when dropped.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

/// The deadline only keeps a broken test from hanging.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "never saw {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

impl Site {
    pub fn with(settings: Settings, nodes: u8) -> Self {
        let (runtime, home) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        let sandbox = runtime
            .block_on(Sandbox::start(
                home.path(),
                settings,
                Shape { clusters: 1, nodes },
            ))
            .unwrap();
        let site = Self {
            sandbox,
            runtime,
            is_judged: true,
            home,
        };
        site.reconfigure("interval: 2s", "interval: 500ms");
        site.configure("listen: 127.0.0.1:0");
        site
    }

    /// Adds to the daemon's config.
    pub fn configure(&self, lines: &str) {
        let config = self.home().join("config.yaml");
        std::fs::write(
            &config,
            format!("{}{lines}\n", std::fs::read_to_string(&config).unwrap()),
        )
        .unwrap();
    }

    #[track_caller]
    pub fn reconfigure(&self, old: &str, new: &str) {
        self.change("../config.yaml", old, new);
    }

    /// Renames the first worker's VM, as a person would.
    pub fn rename_worker(&self, name: &str) {
        self.sim()
            .as_root("PUT", "/nodes/pve4/qemu/5001021/config", &[("name", name)])
            .unwrap();
    }

    pub fn worker_name(&self) -> String {
        self.sim().inspect().vms[&5_001_021].config["name"].clone()
    }

    /// A daemon that has built the site.
    pub fn daemon_in_sync(&self) -> Daemon {
        let daemon = self.daemon();
        eventually("a build", || self.status()["inSync"] == true);
        daemon
    }

    pub fn of(nodes: u8) -> Self {
        Self::with(Settings::default(), nodes)
    }

    pub fn built(self) -> Self {
        self.kedge("apply --yes").succeed();
        self
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn sim(&self) -> &Simulator {
        &self.sandbox.simulator
    }

    pub fn node(&self, name: &str) -> NodeSummary {
        self.sim().inspect().guests.nodes.remove(name).unwrap()
    }

    pub fn writes(&self) -> u64 {
        self.sim().stats().writes()
    }

    /// In the order of the nodes' names.
    pub fn reboots(&self) -> Vec<u64> {
        self.sim().stats().reboots.into_values().collect()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.sandbox.site().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), text).unwrap();
    }

    /// Writes a file as sops would encrypt it.
    pub fn seal(&self, file: &str, text: &str) {
        self.write(file, &sealed(text, &self.keys()));
    }

    pub fn keys(&self) -> Keys {
        Keys::parse(&std::fs::read_to_string(self.home().join("age.key")).unwrap()).unwrap()
    }

    /// A folder that comes first on kedge's PATH.
    pub fn bin(&self) -> PathBuf {
        self.home().join("bin")
    }

    #[track_caller]
    pub fn change(&self, file: &str, old: &str, new: &str) {
        assert!(self.read(file).contains(old), "{file} lacks {old:?}");
        self.write(file, &self.read(file).replace(old, new));
    }

    pub fn set_secret(&self, key: &str, value: &str) {
        let typed = self.home().join("typed");
        std::fs::write(&typed, value).unwrap();
        self.kedge(&format!("secret set {key}"))
            .stdin(File::open(&typed).unwrap())
            .succeed();
        std::fs::remove_file(typed).unwrap();
    }

    pub fn commit(&self) -> String {
        commit_all(&self.sandbox.site(), "Change the site").unwrap()
    }

    pub fn kedge(&self, line: &str) -> Command {
        let mut command = kedge(self.home());
        command
            .args(["-C", "site"])
            .args(line.split(' '))
            .env("SOPS_AGE_KEY_FILE", self.home().join("age.key"));
        let path = format!(
            "{}:{}",
            self.bin().display(),
            std::env::var("PATH").unwrap()
        );
        command
            .env("KEDGE_LOG", "trace")
            .env("PATH", path)
            .env("KEDGE_SSH_CONFIG", self.home().join("ssh_config"));
        command
    }

    /// A real program and its arguments, with the credentials that `save_credentials` left.
    pub fn real(&self, line: &str) -> Command {
        let (name, arguments) = line.split_once(' ').unwrap();
        let mut command = program(name, self.home());
        command
            .args(arguments.split(' '))
            .env("TALOSCONFIG", "talosconfig")
            .env("KUBECONFIG", "kubeconfig");
        command
    }

    pub fn save_credentials(&self) {
        for kind in ["talosconfig", "kubeconfig"] {
            std::fs::write(
                self.home().join(kind),
                self.kedge(&format!("{kind} demo")).succeed(),
            )
            .unwrap();
        }
    }

    /// Runs a command that speaks to the daemon.
    pub fn control(&self, line: &str) -> Command {
        self.kedge(&format!("{line} --config config.yaml"))
    }

    /// Null while no daemon answers.
    pub fn status(&self) -> Value {
        let ran = self.control("status --json").run();
        if ran.code == Some(0) {
            serde_json::from_str(&ran.stdout).unwrap()
        } else {
            Value::Null
        }
    }

    #[track_caller]
    pub fn await_sync(&self, commit: &str) {
        eventually("the daemon in sync", || {
            let status = self.status();
            status["commit"] == commit && status["inSync"] == true && status["checking"] == false
        });
    }

    /// Each daemon of a site appends to the same log.
    pub fn daemon(&self) -> Daemon {
        self.start(&mut self.control("run --json"))
    }

    pub fn start(&self, run: &mut Command) -> Daemon {
        let log = self.home().join("daemon.log");
        let file = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .unwrap();
        let child = run
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        let daemon = Daemon { child, log };
        eventually("the daemon's answer", || !self.status().is_null());
        daemon
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let violations = self.sim().stats().violations;
            assert!(!self.is_judged || violations.is_empty(), "{violations:?}");
            crate::interop::pve_schema::audit(self.sim());
        }
    }
}

impl Daemon {
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// The log's whole lines that have this value in this field.
    pub fn lines(&self, field: &str, value: &str) -> Vec<Value> {
        let log = self.log();
        let whole = log
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|line| line[field] == value)
            .collect()
    }

    pub fn url(&self) -> String {
        self.lines("event", "started").pop().unwrap()["url"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        request(&self.url(), &format!("GET {path}"), &[], "")
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Sends SIGTERM, and gives the exit code.
    pub fn stop(mut self) -> Option<i32> {
        self.signal(Signal::TERM);
        self.child.wait().unwrap().code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            println!("{}", self.log());
        }
    }
}
