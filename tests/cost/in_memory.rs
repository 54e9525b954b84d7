//! The sample site on a simulator that needs no socket, for the cost tests and the benchmarks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kedge::demo::{Sample, Shape};
use kedge::reconcile::{Context, Input, Reconciler};
use kedge_base::Time;
use kedge_io::journal::MemoryJournal;
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::{Desired, RunOptions, Tree};
use kedge_sim::{Settings, Simulator};
use kedge_sops::Keys;
use kedge_sys::clock::Clock;
use secrecy::{ExposeSecret, SecretString};

use crate::wires::Wires;

pub struct InMemory {
    pub sim: Simulator,
    pub clock: Clock,
    pub files: BTreeMap<String, String>,
    pub key: SecretString,
}

/// Its clock jumps over every wait.
pub fn on_paused_clock<T>(work: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}

impl InMemory {
    pub fn new(shape: Shape, settings: Settings) -> Self {
        // Early enough for a build to end in the past.
        let start: Time = Clock::System.now() - Duration::from_secs(86_400);
        let clock = Clock::starting_at(start);
        let sim = Simulator::new(settings, clock);
        let Sample { files, key } = Sample::new(&sim, shape, start).unwrap();
        Self {
            sim,
            clock,
            files,
            key,
        }
    }

    pub fn keys(&self) -> Keys {
        Keys::parse(self.key.expose_secret()).unwrap()
    }

    /// In every file that has it.
    pub fn replace(&mut self, old: &str, new: &str) {
        assert!(
            self.files.values().any(|text| text.contains(old)),
            "no file has {old:?}"
        );
        for text in self.files.values_mut() {
            *text = text.replace(old, new);
        }
    }

    pub fn tree(&self) -> Tree {
        let mut tree = Tree::default();
        for (path, text) in &self.files {
            tree.insert(path, text.clone());
        }
        tree
    }

    pub fn input(&self) -> Input {
        let options = RunOptions {
            interactive: true,
            allow_disruptive: true,
            ..RunOptions::default()
        };
        Input::new(
            kedge_spec::load(&self.tree(), &self.keys()).unwrap(),
            options,
        )
    }

    pub fn context(&self, snapshots: SnapshotFolder) -> Arc<Context> {
        let wires = Arc::new(Wires {
            simulator: self.sim.clone(),
            tap: None,
        });
        let journal = Arc::new(MemoryJournal::default());
        Context::new(wires, self.clock, journal, snapshots, Arc::new(()))
    }

    /// With the real reconciler, which is given a long interval, so that each pass finds many steps
    /// done.
    pub async fn build(&self) -> Arc<Desired> {
        let (input, context) = (self.input(), self.context(SnapshotFolder::default()));
        let build = async |scope| {
            let mut reconciler = Reconciler::new(scope, context.clone());
            for _ in 0..400 {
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
        input.desired
    }
}
