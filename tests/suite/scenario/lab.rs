//! A site, a simulator and a kedge between them. Dropping a lab asserts that the referee saw no
//! broken promise.

mod once;
mod running;
mod talosctl;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use kedge::demo::{Sample, Shape, node_line};
use kedge::reconcile::{Context, Input};
use kedge::report::{Report, text};
use kedge_base::Time;
use kedge_base::problem::Problems;
use kedge_io::clients::Connector;
use kedge_io::journal::{Journal, MemoryJournal};
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::{Action, Desired, Event, EventKind, FindingKind, Mode, Role, RunOptions, Tree};
use kedge_sim::guests::NodeSummary;
use kedge_sim::{Fault, Guests, Inspection, Pace, Settings, Simulator, VmState};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;
use secrecy::ExposeSecret;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::daemon::Daemon;
use super::wires::{Tap, Wires};
use super::witness::{self, Witness};

pub const CLUSTER: &str = "clusters/demo.yaml";
pub const NODES: [&str; 5] = ["demo-cp1", "demo-cp2", "demo-cp3", "demo-w1", "demo-w2"];
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
/// A Friday noon.
const START: &str = "2026-12-25T12:00:00Z";

pub struct Lab {
    pub sim: Simulator,
    pub clock: Clock,
    pub files: BTreeMap<String, String>,
    pub keys: Arc<Keys>,
    pub journal: Arc<MemoryJournal>,
    /// Holds the snapshots.
    pub state_dir: Arc<TempDir>,
    /// As in the daemon's config.
    pub mode: Mode,
    /// By how many seconds kedge's clock is wrong. `clock` is the true one.
    skew: &'static AtomicI64,
    pub interval: Duration,
    pub tap: Option<Tap>,
    /// What the test did, for the transcript.
    remarks: Vec<(Time, String)>,
    daemon: Option<Daemon>,
    loaded: Option<(BTreeMap<String, String>, Arc<Desired>)>,
}

/// Something that a person or a fault does to a lab.
pub type Intervention<'a> = &'a dyn Fn(&Lab);

/// A lab at one instant, with no kedge running.
#[derive(Clone)]
pub struct Frozen {
    sim: Simulator,
    time: Time,
    files: BTreeMap<String, String>,
    keys: Arc<Keys>,
    journal: MemoryJournal,
    /// By their paths in the state directory.
    snapshots: BTreeMap<std::path::PathBuf, Vec<u8>>,
    loaded: Option<(BTreeMap<String, String>, Arc<Desired>)>,
}

pub fn vmid(node: &str) -> u32 {
    let (base, index) = node.strip_prefix("demo-cp").map_or_else(
        || (5_001_020, &node["demo-w".len()..]),
        |index| (5_001_010, index),
    );
    base + index.parse::<u32>().unwrap()
}

pub fn on_talos(version: &str) -> Settings {
    Settings {
        talos: version.parse().unwrap(),
        ..Settings::default()
    }
}

pub fn interactive() -> RunOptions {
    RunOptions {
        interactive: true,
        allow_disruptive: true,
        ..RunOptions::default()
    }
}

pub fn destructive() -> RunOptions {
    RunOptions {
        allow_destructive: true,
        ..interactive()
    }
}

impl Frozen {
    pub fn thaw(&self) -> Lab {
        let (
            Self {
                sim,
                time,
                files,
                keys,
                journal,
                snapshots,
                loaded,
            },
            interval,
        ) = (self.clone(), MINUTE);
        let state_dir = Arc::new(tempfile::tempdir().unwrap());
        for (path, bytes) in snapshots {
            let path = state_dir.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, bytes))
                .unwrap();
        }
        let clock = Clock::starting_at(time);
        Lab {
            sim: sim.fork(clock),
            clock,
            files,
            keys,
            journal: Arc::new(journal),
            state_dir,
            mode: Mode::Enforce,
            skew: Box::leak(Box::default()),
            interval,
            tap: None,
            remarks: Vec::new(),
            daemon: None,
            loaded,
        }
    }
}

impl Lab {
    pub fn empty() -> Self {
        Self::empty_with(Settings::default(), Shape::default())
    }

    pub fn empty_with(settings: Settings, shape: Shape) -> Self {
        let time = START.parse().unwrap();
        let sim = Simulator::new(
            Settings {
                pace: Pace::Real,
                ..settings
            },
            Clock::starting_at(time),
        );
        let Sample { files, key } = Sample::new(&sim, shape, time).unwrap();
        let (keys, journal, snapshots) = (
            Arc::new(Keys::parse(key.expose_secret()).unwrap()),
            Default::default(),
            Default::default(),
        );
        let mut lab = Frozen {
            sim,
            time,
            files,
            keys,
            journal,
            snapshots,
            loaded: None,
        }
        .thaw();
        let token = lab.sim.token();
        lab.witness().declare(|declared| {
            declared
                .secrets
                .push(token.rsplit('=').next().unwrap().into())
        });
        lab.change(CLUSTER, "  settle: 1s\n", "");
        lab
    }

    pub async fn built() -> Self {
        Self::empty().build().await
    }

    pub async fn built_on(talos: &str) -> Self {
        Self::empty_with(on_talos(talos), Shape::default())
            .build()
            .await
    }

    /// Applies, and lets everything come to rest.
    pub async fn build(mut self) -> Self {
        self.converge().await;
        sleep(MINUTE * 2).await;
        self
    }

    /// Gives a function that copies this lab as it then is.
    pub fn freezer(&mut self) -> impl Fn() -> Frozen + Send + Sync + use<> {
        self.input(RunOptions::default());
        let (sim, clock, journal) = (self.sim.clone(), self.clock, self.journal.clone());
        let (files, keys, state_dir, loaded) = (
            self.files.clone(),
            self.keys.clone(),
            self.state_dir.clone(),
            self.loaded.clone(),
        );
        move || Frozen {
            sim: sim.fork(Clock::starting_at(Time::UNIX_EPOCH)),
            time: clock.now(),
            files: files.clone(),
            keys: keys.clone(),
            journal: (*journal).clone(),
            snapshots: witness::snapshot_files(state_dir.path())
                .map(|path| {
                    (
                        path.strip_prefix(state_dir.path()).unwrap().to_owned(),
                        std::fs::read(&path).unwrap(),
                    )
                })
                .collect(),
            loaded: loaded.clone(),
        }
    }

    #[track_caller]
    pub fn change(&mut self, path: &str, old: &str, new: &str) {
        assert!(self.files[path].contains(old), "{path} lacks {old:?}");
        self.write(path, &self.files[path].replace(old, new));
    }

    /// Also pushes, if the daemon runs.
    pub fn write(&mut self, path: &str, text: &str) {
        self.files.insert(path.to_owned(), text.to_owned());
        self.witness().declare(|declared| declared.halted_at = None);
        self.push();
    }

    /// Writes a file as sops would encrypt it. The referee looks out for its words that start with
    /// `marker-`.
    pub fn seal(&mut self, path: &str, text: &str) {
        let markers = text
            .split(|letter: char| !letter.is_alphanumeric() && letter != '-')
            .filter(|word| word.starts_with("marker-"));
        self.witness()
            .declare(|declared| declared.secrets.extend(markers.map(String::from)));
        self.write(path, &crate::support::secrets::sealed(text, &self.keys));
    }

    pub fn policy(&mut self, line: &str) {
        self.change(CLUSTER, "policy:\n", &format!("policy:\n  {line}\n"));
    }

    /// Adds a patch for every node, or replaces the one that an earlier call added.
    pub fn patch_all(&mut self, text: &str) {
        self.files.insert("talos/own.yaml".into(), text.into());
        self.write(
            CLUSTER,
            &self.files[CLUSTER].replace(
                "[talos/resolver.yaml]",
                "[talos/resolver.yaml, talos/own.yaml]",
            ),
        );
    }

    /// kedge chooses its host.
    pub fn add_node(&mut self, role: Role, index: u8) {
        let line = node_line(self.sim.settings(), 1, role, index);
        let line = line
            .split(' ')
            .filter(|word| *word != "host:" && !word.starts_with("pve"))
            .collect::<Vec<_>>()
            .join(" ");
        self.write(CLUSTER, &(self.files[CLUSTER].clone() + &line));
    }

    pub fn remove_node(&mut self, node: &str) {
        let line = self.files[CLUSTER]
            .lines()
            .find(|line| line.starts_with(&format!("  {node}:")))
            .unwrap();
        self.change(CLUSTER, &format!("{line}\n"), "");
    }

    pub fn tree(&self) -> Tree {
        Tree {
            files: self
                .files
                .iter()
                .map(|(path, text)| (path.clone(), Ok(text.clone().into())))
                .collect(),
        }
    }

    pub fn load(&self) -> Result<Desired, Problems> {
        kedge_spec::load(&self.tree(), &self.keys)
    }

    pub fn input(&mut self, options: RunOptions) -> Input {
        let kept = self.loaded.take().filter(|(files, _)| *files == self.files);
        let (_, desired) = self
            .loaded
            .insert(kept.unwrap_or_else(|| (self.files.clone(), Arc::new(self.load().unwrap()))));
        let commit = Some(kedge_model::digest(self.files.values()));
        Input {
            desired: desired.clone(),
            commit,
            ..Input::new(Desired::default(), options)
        }
    }

    pub fn connector(&self) -> Arc<dyn Connector> {
        Arc::new(Wires {
            simulator: self.sim.clone(),
            tap: self.tap.clone(),
        })
    }

    pub fn context(&self, journal: &Arc<MemoryJournal>) -> Arc<Context> {
        Context::new(
            self.connector(),
            self.own_clock(),
            journal.clone(),
            self.snapshots(),
            Arc::new(()),
        )
    }

    pub fn snapshots(&self) -> SnapshotFolder {
        SnapshotFolder::new(self.state_dir.path())
    }

    /// The newest, as it is stored.
    pub fn sealed_snapshot(&self) -> Option<Vec<u8>> {
        let newest = self.snapshots().list("demo").into_iter().next()?;
        std::fs::read(self.snapshots().path("demo", &newest)?).ok()
    }

    fn own_clock(&self) -> Clock {
        Clock::Skewed {
            time: self.clock.now(),
            at: Instant::now(),
            seconds: self.skew,
        }
    }

    /// Sets kedge's clock wrong, or with 0 right again.
    pub fn skew_clock(&mut self, seconds: i64) {
        self.skew.store(seconds, Ordering::Relaxed);
        self.push();
    }

    pub fn witness(&self) -> Witness {
        Witness {
            sim: self.sim.clone(),
            state_dir: self.state_dir.clone(),
            skew: self.skew,
        }
    }

    /// The oldest first.
    pub fn events(&self) -> Vec<Event> {
        self.journal
            .events()
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .collect()
    }

    pub fn remark(&mut self, text: String) {
        self.remarks.push((self.clock.now(), format!("## {text}")));
    }

    pub fn transcript(&self) -> String {
        let mut lines = self.remarks.clone();
        lines.extend(
            self.events()
                .iter()
                .map(|event| (event.time, text::event(event))),
        );
        lines.sort_by_key(|(time, _)| *time);
        lines
            .iter()
            .map(|(time, line)| format!("{} {line}\n", time.format("%a %H:%M:%S")))
            .collect()
    }

    /// The guard never refuses what the planner has decided, unless one of the two has a bug.
    fn judge_history(&self) {
        let events = self.events();
        self.witness().read_history(&events);
        let is_refusal = |event: &Event| matches!(&event.what, EventKind::Failed { error, .. } if error.contains("the guard refused"));
        assert!(
            !events.iter().any(is_refusal),
            "the guard refused a step\n{}",
            self.transcript()
        );
    }

    /// With `KEDGE_TRANSCRIPTS=DIR`, so that what two commits do can be compared.
    fn save_transcript(&self) {
        let Some(dir) = std::env::var_os("KEDGE_TRANSCRIPTS") else {
            return;
        };
        let path = std::path::Path::new(&dir).join(std::thread::current().name().unwrap());
        let mut file = std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .unwrap();
        std::io::Write::write_all(&mut file, format!("{}----\n", self.transcript()).as_bytes())
            .unwrap();
    }

    /// The alerts of one kind that were raised so far.
    pub fn alerts(&self, wanted: FindingKind) -> Vec<String> {
        let is_wanted =
            |event: &Event| matches!(event.what, EventKind::Alert { kind, .. } if kind == wanted);
        self.events()
            .into_iter()
            .filter(is_wanted)
            .map(|event| text::event(&event))
            .collect()
    }

    /// The objects for which the first step of this action was taken, in order.
    pub fn order_of(&self, wanted: Action) -> Vec<String> {
        let is_wanted = |event: &Event| matches!(event.what, EventKind::Step { action, .. } if action == wanted);
        let mut objects: Vec<_> = self
            .events()
            .into_iter()
            .filter(is_wanted)
            .filter_map(|event| event.object)
            .collect();
        objects.dedup();
        objects
    }

    pub fn world(&self) -> Inspection {
        self.sim.inspect()
    }

    pub fn node(&self, node: &str) -> NodeSummary {
        self.world().guests.nodes.remove(node).unwrap()
    }

    pub fn vm(&self, node: &str) -> VmState {
        self.world().vms.remove(&vmid(node)).unwrap()
    }

    pub fn members(&self) -> Vec<String> {
        self.world().guests.clusters["demo"]
            .members
            .iter()
            .map(|member| member.name.clone())
            .collect()
    }

    pub fn writes(&self) -> u64 {
        self.sim.stats().writes()
    }

    /// In the order of the nodes' names.
    pub fn reboots(&self) -> Vec<u64> {
        self.sim.stats().reboots.into_values().collect()
    }

    pub fn inject(&self, fault: impl Into<Fault>) {
        self.sim.inject(fault).unwrap();
    }

    #[track_caller]
    pub fn root(&self, method: &str, path: &str, parameters: &[(&str, &str)]) {
        self.sim.as_root(method, path, parameters).unwrap();
    }

    /// A person's call below a node's VM, wherever that is.
    #[track_caller]
    pub fn root_on(&self, node: &str, method: &str, path: &str, parameters: &[(&str, &str)]) {
        self.root(
            method,
            &format!("/nodes/{}/qemu/{}{path}", self.vm(node).host, vmid(node)),
            parameters,
        );
    }

    #[track_caller]
    pub fn person(&self, act: impl FnOnce(&mut Guests, Time) -> Result<(), String>) {
        self.sim.with_guests(act).unwrap();
    }

    /// The object of a kind with this name, or null.
    pub fn object(&self, kind: &str, name: &str) -> serde_json::Value {
        let objects = self
            .sim
            .with_guests(|guests, _| guests.objects("demo", kind));
        objects
            .into_iter()
            .find(|object| object["metadata"]["name"] == name)
            .unwrap_or_default()
    }

    pub async fn delete_vm(&self, node: &str) {
        self.root(
            "DELETE",
            &format!("/cluster/ha/resources/vm:{}", vmid(node)),
            &[],
        );
        self.root_on(node, "POST", "/status/stop", &[]);
        assert!(self.within(MINUTE, |lab| !lab.vm(node).running).await);
        sleep(Duration::from_secs(2)).await;
        self.root_on(node, "DELETE", "", &[("purge", "1")]);
        assert!(
            self.within(MINUTE, |lab| !lab.world().vms.contains_key(&vmid(node)))
                .await
        );
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.judge_history();
            assert_eq!(self.sim.stats().violations, [], "{}", self.transcript());
            crate::interop::pve_schema::audit(&self.sim);
            self.save_transcript();
        }
    }
}

/// Asserts that a report has a finding of this kind that says each of these things.
#[track_caller]
pub fn assert_finds(report: &Report, kind: FindingKind, words: &[&str]) {
    let mut said = report
        .findings
        .iter()
        .filter(|finding| finding.kind == kind)
        .map(|finding| text::finding(finding).to_string());
    assert!(
        said.any(|said| words.iter().all(|word| said.contains(word))),
        "no {kind} finding says {words:?}: {report:#?}"
    );
}

/// Asserts that a change waits, for a reason that says this.
#[track_caller]
pub fn assert_waits(report: &Report, words: &str) {
    let mut waits = report
        .changes
        .iter()
        .filter_map(|change| change.waits.as_ref());
    assert!(
        waits.any(|wait| wait.reason.contains(words)),
        "nothing waits for {words:?}: {report:#?}"
    );
}

/// The id of the first change that can be approved.
#[track_caller]
pub fn id_in(report: &Report) -> String {
    report
        .changes
        .iter()
        .find_map(|change| change.id.clone())
        .unwrap()
}
