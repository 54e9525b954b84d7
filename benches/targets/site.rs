//! A simulator on sockets, and a Git repository with the sample site for it.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use kedge::demo::Shape;
use kedge_model::Desired;
use kedge_sim::{Arrival, NetworkClaim, Serving, Settings, Simulator};
use kedge_sys::clock::Clock;
use secrecy::ExposeSecret;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::in_memory::{InMemory, on_paused_clock};

/// For anything that should take seconds.
pub const TIMEOUT: Duration = Duration::from_secs(180);
/// A cluster's subnet holds no thousand nodes, so larger sites have several.
const LARGEST_CLUSTER: usize = 100;

pub struct Site {
    pub sim: Simulator,
    pub desired: Arc<Desired>,
    /// The last release runs, in place of this build.
    is_release: Cell<bool>,
    _serving: Serving,
    runtime: Runtime,
    dir: TempDir,
    _claim: NetworkClaim,
}

/// The requests that reach the simulator.
pub struct Arrivals<'a>(UnboundedReceiver<Arrival>, &'a Runtime);

pub fn is_lease(arrival: &Arrival) -> bool {
    arrival.request.uri().path().contains("/mapping/usb")
}

pub fn shape(nodes: usize) -> Shape {
    Shape {
        clusters: nodes.div_ceil(LARGEST_CLUSTER) as u8,
        nodes: nodes.min(LARGEST_CLUSTER) as u8,
    }
}

impl Site {
    pub fn unbuilt(shape: Shape, settings: Settings) -> Self {
        Self::start(shape, settings, false, |_| ())
    }

    pub fn built(shape: Shape) -> Self {
        Self::built_with(shape, |_| ())
    }

    pub fn built_with(shape: Shape, edit: impl FnOnce(&mut InMemory)) -> Self {
        let settings = Settings {
            host_memory_gib: 2048,
            ..Settings::default()
        };
        Self::start(shape, settings, true, edit)
    }

    pub fn start(
        shape: Shape,
        settings: Settings,
        is_built: bool,
        edit: impl FnOnce(&mut InMemory),
    ) -> Self {
        let claim = kedge_sim::claim_network().unwrap();
        let settings = Settings {
            network: claim.number(),
            ..settings
        };
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // A paused clock makes short work of a thousand clones.
        let (sim, desired) = on_paused_clock(async {
            let mut site = InMemory::new(shape, settings);
            // Something that can drift, and be put right without a reboot.
            site.replace("  disk: 20\n", "  disk: 20\n  onboot: true\n");
            edit(&mut site);
            for (path, text) in &site.files {
                write(dir.path().join("site").join(path), text);
            }
            write(dir.path().join("age.key"), site.key.expose_secret());
            let desired = if is_built {
                site.build().await
            } else {
                site.input().desired
            };
            (site.sim.fork(Clock::System), desired)
        });
        let runtime = Runtime::new().unwrap();
        let serving = runtime.block_on(kedge_sim::serve(sim.clone())).unwrap();
        let site = Self {
            sim,
            desired,
            is_release: Cell::new(false),
            _serving: serving,
            runtime,
            dir,
            _claim: claim,
        };
        site.commit();
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        write(self.path(name), text);
    }

    pub fn edit(&self, cluster: &str, old: &str, new: &str) {
        let path = self.path(&format!("site/clusters/{cluster}.yaml"));
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(text.contains(old), "{cluster} lacks {old:?}");
        write(path, &text.replace(old, new));
    }

    pub fn commit(&self) {
        kedge::source::commit_all(&self.path("site"), "Change the site").unwrap();
    }

    /// Cut off from the user's own keys, configs and proxies.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("LC_ALL", "C.UTF-8");
        command
            .current_dir(self.dir.path())
            .env("HOME", self.dir.path());
        command
            .env("SOPS_AGE_KEY_FILE", self.path("age.key"))
            .env("SOPS_DISABLE_VERSION_CHECK", "1");
        command.env("TALOSCONFIG", self.path("talosconfig"));
        command
    }

    fn binary(&self) -> String {
        if self.is_release.get() {
            std::env::var("KEDGE_RELEASE").expect("benches/run sets this")
        } else {
            env!("CARGO_BIN_EXE_kedge").into()
        }
    }

    pub fn kedge(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.binary());
        command.args(["-C", "site"]).args(arguments);
        command
    }

    /// The CPU time and the peak MiB of one run, with helm's. `code` is what it must exit with.
    pub fn usage(&self, arguments: &[&str], code: i32) -> (Duration, f64) {
        let mut time = self.program("time");
        time.args([
            "--quiet",
            "--output",
            "usage",
            "--format",
            "%M",
            &self.binary(),
            "-C",
            "site",
        ]);
        let before = crate::process::children_cpu();
        let ran = time.args(arguments).output().unwrap();
        let cpu = crate::process::children_cpu() - before;
        assert_eq!(
            ran.status.code(),
            Some(code),
            "{}",
            String::from_utf8_lossy(&ran.stderr)
        );
        let kib = std::fs::read_to_string(self.path("usage")).unwrap();
        (cpu, kib.trim().parse::<f64>().unwrap() / 1024.0)
    }

    pub fn as_release<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_release.set(true);
        let result = work();
        self.is_release.set(false);
        result
    }

    pub fn watch(&self) -> Arrivals<'_> {
        Arrivals(self.sim.watch(), &self.runtime)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(
                self.sim.stats().violations,
                [],
                "a figure is worth nothing if a promise was broken for it"
            );
        }
    }
}

impl Arrivals<'_> {
    fn within(&mut self, limit: Duration) -> Option<Arrival> {
        self.1.block_on(async {
            tokio::time::timeout(limit, self.0.recv())
                .await
                .ok()
                .flatten()
        })
    }

    pub fn first(&mut self, is_wanted: impl Fn(&Arrival) -> bool) -> Arrival {
        let start = std::time::Instant::now();
        let all = std::iter::from_fn(|| self.within(TIMEOUT.checked_sub(start.elapsed())?));
        { all }
            .find(is_wanted)
            .expect("an awaited request never came")
    }

    /// Up to the next silence of this length.
    pub fn burst(&mut self, silence: Duration) -> Vec<Arrival> {
        let mut burst = vec![self.first(|_| true)];
        // In batches, since waking for each request would take time from what is being measured.
        loop {
            std::thread::sleep(silence);
            let before = burst.len();
            burst.extend(std::iter::from_fn(|| self.0.try_recv().ok()));
            if burst.len() == before {
                return burst;
            }
            assert!(burst[0].at.elapsed() < TIMEOUT, "the requests never pause");
        }
    }
}

fn write(path: PathBuf, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}
