//! A simulator on sockets, and a Git repository with the sample site for it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use kedge::demo::{Sample, Shape};
use kedge::reconcile::{Context, Input, Reconciler};
use kedge_base::Time;
use kedge_io::journal::{MemoryJournal, SnapshotFolder};
use kedge_model::{Desired, RunOptions, Tree};
use kedge_sim::{Arrival, NetworkClaim, Serving, Settings, Simulator};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;
use secrecy::ExposeSecret;
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::wires::Wires;

/// For anything that should take seconds.
pub const TIMEOUT: Duration = Duration::from_secs(180);
/// A cluster's subnet holds no thousand nodes, so larger sites have several.
const LARGEST_CLUSTER: usize = 100;

pub struct Site {
    pub sim: Simulator,
    pub desired: Arc<Desired>,
    _serving: Serving,
    runtime: Runtime,
    dir: TempDir,
    _claim: NetworkClaim,
}

/// The requests that reach the simulator.
pub struct Arrivals<'a>(UnboundedReceiver<Arrival>, &'a Runtime);

pub fn shape(nodes: usize) -> Shape {
    Shape {
        clusters: nodes.div_ceil(LARGEST_CLUSTER) as u8,
        nodes: nodes.min(LARGEST_CLUSTER) as u8,
    }
}

impl Site {
    pub fn unbuilt(shape: Shape, settings: Settings) -> Self {
        Self::start(shape, settings, false)
    }

    pub fn built(shape: Shape) -> Self {
        Self::start(
            shape,
            Settings {
                host_memory_gib: 2048,
                ..Settings::default()
            },
            true,
        )
    }

    fn start(shape: Shape, settings: Settings, is_built: bool) -> Self {
        let claim = kedge_sim::claim_network().unwrap();
        let settings = Settings {
            network: claim.number(),
            ..settings
        };
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // A paused clock makes short work of a thousand clones. It starts early enough to end in
        // the past.
        let start: Time = Clock::System.now() - Duration::from_secs(86_400);
        let paused = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let (sim, desired) = paused.block_on(async {
            let clock = Clock::starting_at(start);
            let sim = Simulator::new(settings, clock);
            let Sample { mut files, key } = Sample::new(&sim, shape, start).unwrap();
            // Something that can drift, and be put right without a reboot.
            for text in files.values_mut() {
                *text = text.replace("  disk: 20\n", "  disk: 20\n  onboot: true\n");
            }
            let desired = Arc::new(load(&files, key.expose_secret()));
            for (path, text) in &files {
                write(dir.path().join("site").join(path), text);
            }
            write(dir.path().join("age.key"), key.expose_secret());
            if is_built {
                build(&sim, clock, &desired).await;
            }
            (sim.fork(Clock::System), desired)
        });
        let runtime = Runtime::new().unwrap();
        let serving = runtime.block_on(kedge_sim::serve(sim.clone())).unwrap();
        let site = Self {
            sim,
            desired,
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

    pub fn kedge(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_kedge"));
        command.args(["-C", "site"]).args(arguments);
        command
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

fn load(files: &BTreeMap<String, String>, key: &str) -> Desired {
    let mut tree = Tree::default();
    for (path, text) in files.iter() {
        tree.insert(path, text.clone());
    }
    kedge_spec::load(&tree, &Keys::parse(key).unwrap()).unwrap()
}

/// With the real reconciler, which is given a long interval, so that each pass finds many steps
/// done.
async fn build(sim: &Simulator, clock: Clock, desired: &Arc<Desired>) {
    let wires = Arc::new(Wires {
        simulator: sim.clone(),
        tap: None,
    });
    let journal = Arc::new(MemoryJournal::default());
    let context = Context::new(
        wires,
        clock,
        journal,
        SnapshotFolder::default(),
        Arc::new(()),
    );
    let options = RunOptions {
        interactive: true,
        allow_disruptive: true,
        ..RunOptions::default()
    };
    let input = Input {
        desired: desired.clone(),
        ..Input::new(Desired::default(), options)
    };
    let build = async |scope| {
        let mut reconciler = Reconciler::new(scope, context.clone());
        for _ in 0..200 {
            let plan = reconciler.observe_and_plan(&input).await;
            if plan.changes.is_empty() && !plan.has_errors() {
                return;
            }
            reconciler.start_ready_steps(&plan, &input);
            tokio::time::sleep(Duration::from_secs(40)).await;
        }
        panic!("the site does not get built");
    };
    futures::future::join_all(input.scopes().into_iter().map(build)).await;
}
