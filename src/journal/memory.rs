//! A journal and snapshots that last as long as the process: for `plan`, which writes nothing, and for tests.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use super::{Journal, Snapshots};
use crate::clock::Time;
use crate::model::Event;
use crate::problem::Problem;

#[derive(Default)]
pub struct MemoryJournal(Mutex<Contents>);

#[derive(Default, Clone)]
struct Contents {
    events: Vec<Event>,
    values: BTreeMap<String, Vec<u8>>,
    /// Only each cluster's newest.
    snapshots: BTreeMap<String, (Time, Vec<u8>)>,
}

impl MemoryJournal {
    pub fn sealed_snapshot(&self, cluster: &str) -> Option<Vec<u8>> {
        self.contents().snapshots.get(cluster).map(|(_, sealed)| sealed.clone())
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("no holder panics")
    }
}

impl Clone for MemoryJournal {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.contents().clone()))
    }
}

impl Journal for MemoryJournal {
    fn append(&self, event: &Event) {
        self.contents().events.push(event.clone());
    }

    fn events(&self) -> Box<dyn Iterator<Item = Event> + '_> {
        Box::new(self.contents().events.clone().into_iter().rev())
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.contents().values.get(key).cloned()
    }

    fn put(&self, key: &str, value: Vec<u8>) {
        self.contents().values.insert(key.to_owned(), value);
    }
}

impl Snapshots for MemoryJournal {
    fn save(&self, cluster: &str, taken: Time, sealed: &[u8], _keep: usize) -> Result<(), Problem> {
        self.contents().snapshots.insert(cluster.to_owned(), (taken, sealed.to_vec()));
        Ok(())
    }

    fn newest(&self, cluster: &str) -> Option<Time> {
        self.contents().snapshots.get(cluster).map(|(taken, _)| *taken)
    }
}
