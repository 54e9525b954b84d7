//! The journal's format in sled. Events are JSON under increasing ids; everything else is JSON
//! under a name.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;

use super::{Bounds, files};
use kedge_base::Time;
use kedge_model::Event;

const FORMAT: (&str, &[u8]) = ("format", b"1");

pub type Values = BTreeMap<String, Vec<u8>>;

pub struct Store {
    path: PathBuf,
    db: sled::Db,
    events: sled::Tree,
    last_id: u64,
    bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("another kedge is using this journal")]
    InUse,
    #[error("a later kedge wrote this journal")]
    Newer,
    #[error("the journal is damaged: {0}")]
    Damaged(String),
    #[error("the journal cannot be written: {0}")]
    Unwritable(io::Error),
}

impl From<sled::Error> for Failure {
    fn from(error: sled::Error) -> Self {
        let is_damage = |kind| {
            matches!(
                kind,
                ErrorKind::InvalidData | ErrorKind::UnexpectedEof | ErrorKind::NotFound
            )
        };
        match error {
            _ if error.to_string().contains("could not acquire lock") => Self::InUse,
            sled::Error::Io(error) if !is_damage(error.kind()) => Self::Unwritable(error),
            error => Self::Damaged(error.to_string()),
        }
    }
}

impl Store {
    /// Reads all of it, so that damage shows now. sled panics on some.
    pub fn open(path: &Path) -> Result<(Self, Values), Failure> {
        std::panic::catch_unwind(|| Self::read(path))
            .unwrap_or_else(|_| Err(Failure::Damaged("it is unreadable".into())))
    }

    fn read(path: &Path) -> Result<(Self, Values), Failure> {
        let is_new = !path.join("db").exists();
        let config = sled::Config::new()
            .path(path)
            .cache_capacity(1 << 20)
            .flush_every_ms(Some(2000));
        let db = config.open()?;
        match db.get(FORMAT.0)? {
            Some(format) if format == FORMAT.1 => {}
            Some(_) => return Err(Failure::Newer),
            None if is_new => {
                db.insert(FORMAT.0, FORMAT.1)?;
                db.flush()?;
                sync_contents(path)
                    .and_then(|()| files::sync_with_parent(path))
                    .map_err(Failure::Unwritable)?;
            }
            // sled drops what it cannot read, and says nothing.
            None => return Err(Failure::Damaged("its contents are gone".into())),
        }
        let mut values = Values::new();
        for entry in db.iter() {
            let (key, value) = entry?;
            serde_json::from_slice::<IgnoredAny>(&value)
                .map_err(|error| Failure::Damaged(error.to_string()))?;
            values.insert(String::from_utf8_lossy(&key).into_owned(), value.to_vec());
        }
        let mut store = Self {
            path: path.to_owned(),
            events: db.open_tree("events")?,
            db,
            last_id: 0,
            bytes: 0,
        };
        for entry in &store.events {
            let (id, json) = entry?;
            store.last_id = id
                .as_ref()
                .try_into()
                .map_or(store.last_id, u64::from_be_bytes);
            store.bytes += json.len() as u64;
        }
        Ok((store, values))
    }

    pub fn append(&mut self, event: &Event) -> Result<(), Failure> {
        let json = serde_json::to_vec(event).expect("an event has a JSON form");
        self.last_id += 1;
        self.bytes += json.len() as u64;
        Ok(self
            .events
            .insert(self.last_id.to_be_bytes(), json)
            .map(drop)?)
    }

    /// Drops the oldest events until the rest are within bounds.
    pub fn trim(&mut self, bounds: Bounds, now: Time) -> Result<(), Failure> {
        while let Some((id, json)) = self.events.first()? {
            let is_old = || {
                serde_json::from_slice::<Event>(&json)
                    .map_or(true, |event| event.time + bounds.age < now)
            };
            if self.bytes <= bounds.bytes && !is_old() {
                break;
            }
            self.events.remove(id)?;
            self.bytes -= json.len() as u64;
        }
        Ok(())
    }

    /// The newest first.
    pub fn events(&self) -> impl Iterator<Item = Event> + use<> {
        let stored = self.events.iter().values().rev().map_while(Result::ok);
        stored.filter_map(|json| serde_json::from_slice(&json).ok())
    }

    pub fn put<'a>(
        &self,
        values: impl IntoIterator<Item = (&'a String, &'a Vec<u8>)>,
    ) -> Result<(), Failure> {
        for (key, value) in values {
            self.db.insert(key, &value[..])?;
        }
        self.flush()
    }

    /// sled's own flush does not outlast a power cut: it calls `sync_file_range` on its log, and
    /// nothing on the blobs that hold its large pages.
    pub fn flush(&self) -> Result<(), Failure> {
        self.db.flush()?;
        sync_contents(&self.path.join("blobs"))
            .and_then(|()| files::sync(&self.path.join("db")))
            .map_err(Failure::Unwritable)
    }
}

fn sync_contents(folder: &Path) -> io::Result<()> {
    let mut is_empty = true;
    for entry in fs::read_dir(folder)? {
        is_empty = false;
        match files::sync(&entry?.path()) {
            // sled has removed it meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => outcome?,
        }
    }
    if is_empty {
        Ok(())
    } else {
        files::sync(folder)
    }
}
