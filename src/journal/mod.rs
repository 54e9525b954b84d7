//! What the state directory keeps: history, approvals, pauses and snapshots. None of it is needed to stay safe.

mod disk;
mod memory;
pub mod snapshots;

use std::collections::{BTreeMap, BTreeSet};

pub use disk::DiskJournal;
pub use memory::MemoryJournal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use snapshots::{SnapshotFolder, Snapshots};

use crate::clock::Time;
use crate::model::{Event, Record};

/// A write that fails is logged by the journal, and stops nothing else.
pub trait Journal: Send + Sync {
    fn append(&self, event: &Event);
    /// The newest first.
    fn events(&self) -> Box<dyn Iterator<Item = Event> + '_>;
    fn get(&self, key: &str) -> Option<Vec<u8>>;
    fn put(&self, key: &str, value: Vec<u8>);
    /// Events otherwise reach the disk within seconds, and values at once.
    fn flush(&self) {}
}

/// What people have told the daemon.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Steering {
    pub paused: bool,
    pub resumed: Option<Time>,
    /// By cluster.
    pub approved: BTreeMap<String, BTreeSet<String>>,
    pub last_good_commit: Option<String>,
}

impl dyn Journal {
    pub fn record(&self, cluster: &str) -> Record {
        self.load(&format!("cluster/{cluster}"))
    }

    pub fn set_record(&self, cluster: &str, record: &Record) {
        self.store(&format!("cluster/{cluster}"), record);
    }

    pub fn steering(&self) -> Steering {
        self.load("steering")
    }

    pub fn set_steering(&self, steering: &Steering) {
        self.store("steering", steering);
    }

    fn load<T: DeserializeOwned + Default>(&self, key: &str) -> T {
        self.get(key).and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    fn store(&self, key: &str, value: &impl Serialize) {
        self.put(key, serde_json::to_vec(value).expect("the journal's values have a JSON form"));
    }
}
