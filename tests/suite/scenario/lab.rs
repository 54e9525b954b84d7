//! A site, a simulator and a kedge between them. Dropping a lab asserts that the referee saw no
//! broken promise.

mod frozen;
mod history;
mod once;
mod running;
mod site;
mod talosctl;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use kedge::demo::{Sample, Shape};
use kedge::reconcile::Context;
use kedge::report::{Report, text};
use kedge_base::Time;
use kedge_io::clients::Connector;
use kedge_io::journal::MemoryJournal;
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::{Desired, FindingKind, Mode, RunOptions};
use kedge_sim::guests::NodeSummary;
use kedge_sim::{Fault, Guests, Inspection, Pace, Settings, Simulator, VmState};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;
use secrecy::ExposeSecret;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::daemon::Daemon;
use super::wires::{Tap, Wires};
use super::witness::Witness;
pub use frozen::Frozen;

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
