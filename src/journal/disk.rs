//! The journal in sled. Events are JSON under increasing ids; everything else is JSON under a name.

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::Journal;
use crate::model::Event;
use crate::problem::Problem;

const FOLDER: &str = "journal";
const FORMAT: &[u8] = b"1";
const MAX_EVENTS: u64 = 100_000;

pub struct DiskJournal {
    db: sled::Db,
    events: sled::Tree,
}

impl DiskJournal {
    pub fn is_in(state_dir: &Path) -> bool {
        state_dir.join(FOLDER).exists()
    }

    pub fn open(state_dir: &Path) -> Result<Self, Problem> {
        let path = state_dir.join(FOLDER);
        let open = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
            let db = sled::Config::new().path(&path).cache_capacity(1 << 20).flush_every_ms(Some(2000)).open()?;
            let format = db.get("format")?;
            if format.is_none() {
                db.insert("format", FORMAT)?;
            }
            Ok::<_, sled::Error>((format, Self { events: db.open_tree("events")?, db }))
        };
        match open() {
            Ok((Some(format), _)) if format != FORMAT => {
                Err(Problem::new("a later kedge wrote this journal").hint("upgrade kedge"))
            }
            Ok((_, journal)) => Ok(journal),
            Err(error) if error.to_string().contains("could not acquire lock") => {
                Err(Problem::new("another kedge is using this journal"))
            }
            Err(error) => Err(Problem::new(format!("cannot open the journal: {error}"))),
        }
        .map_err(|problem| problem.in_file(path.display()))
    }

    fn write(&self, write: impl FnOnce() -> sled::Result<()>) {
        if let Err(error) = write() {
            tracing::error!(event = "journal", %error, "cannot write the journal");
        }
    }
}

impl Journal for DiskJournal {
    fn append(&self, event: &Event) {
        self.write(|| {
            let last = self.events.last()?.and_then(|(key, _)| Some(u64::from_be_bytes(key.as_ref().try_into().ok()?)));
            let mut id = last.unwrap_or(0) + 1;
            let json = serde_json::to_vec(event).expect("an event has a JSON form");
            while self.events.compare_and_swap(id.to_be_bytes(), None::<&[u8]>, Some(&json[..]))?.is_err() {
                id += 1;
            }
            self.events.remove(id.saturating_sub(MAX_EVENTS).to_be_bytes()).map(drop)
        });
    }

    fn events(&self) -> Box<dyn Iterator<Item = Event> + '_> {
        Box::new(
            self.events
                .iter()
                .values()
                .rev()
                .map_while(Result::ok)
                .filter_map(|json| serde_json::from_slice(&json).ok()),
        )
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.db.get(key).ok()?.map(|value| value.to_vec())
    }

    fn put(&self, key: &str, value: Vec<u8>) {
        self.write(|| self.db.insert(key, value).and_then(|_| self.db.flush()).map(drop));
    }

    fn flush(&self) {
        self.write(|| self.db.flush().map(drop));
    }
}
