//! Copying a lab, so that many tests go on from one state.

use std::collections::BTreeMap;
use std::sync::Arc;

use kedge_base::Time;
use kedge_io::journal::MemoryJournal;
use kedge_model::{Desired, Mode, RunOptions};
use kedge_sim::Simulator;
use kedge_sops::Keys;
use kedge_sys::clock::Clock;

use super::{Lab, MINUTE};
use crate::scenario::witness;

/// A lab at one instant, with no kedge running.
#[derive(Clone)]
pub struct Frozen {
    pub(super) sim: Simulator,
    pub(super) time: Time,
    pub(super) files: BTreeMap<String, String>,
    pub(super) keys: Arc<Keys>,
    pub(super) journal: MemoryJournal,
    /// By their paths in the state directory.
    pub(super) snapshots: BTreeMap<std::path::PathBuf, Vec<u8>>,
    pub(super) loaded: Option<(BTreeMap<String, String>, Arc<Desired>)>,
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
}
