//! A journal that lasts as long as the process: for `plan`, which writes nothing, and for tests.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use super::Journal;
use kedge_model::Event;

#[derive(Default)]
pub struct MemoryJournal(Mutex<Contents>);

#[derive(Default, Clone)]
struct Contents {
    events: Vec<Event>,
    values: BTreeMap<String, Vec<u8>>,
}

impl MemoryJournal {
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
