//! The journal in the state directory. Its values are also in memory, so kedge goes on when the
//! disk is full.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::store::{Failure, Store, Values};
use super::{Bounds, Journal, OPERATOR_STATE, OperatorState, files};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{AlertState, Event, EventKind, FindingKind};

const FOLDER: &str = "journal";
const SET_ASIDE: &str = "journal.damaged";
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);
/// With less, a journal that was opened again would soon fail again.
const LEAST_FREE_BYTES: u64 = 4 << 20;

pub struct DiskJournal {
    inner: Mutex<Inner>,
    /// Keeps a second kedge out of the state directory, also while the store is closed.
    _lock: File,
}

struct Inner {
    path: PathBuf,
    bounds: Bounds,
    values: Values,
    /// None while it cannot be written.
    store: Option<Store>,
    alert: AlertState,
    pending_events: Vec<EventKind>,
    next_maintenance: Instant,
    /// The damaged journal that was found at the start has been set aside.
    was_damaged: bool,
    operator_state_error: Option<String>,
    /// Operator state that is not yet in its own file.
    unsaved: Option<OperatorState>,
}

impl DiskJournal {
    pub fn is_in(state_dir: &Path) -> bool {
        state_dir.join(FOLDER).exists()
    }

    /// A damaged journal is set aside, and one on a full disk is only read.
    pub fn open(state_dir: &Path, bounds: Bounds) -> Result<Self, Problem> {
        let made = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(state_dir);
        made.map_err(|error| {
            Problem::new(format!("cannot be made: {error}")).in_file(state_dir.display())
        })?;
        Self::locked(state_dir, bounds, |inner| {
            match inner.open_store() {
                Err(Failure::Unwritable(error)) if is_full(&error) => {
                    inner.values = read_from_copy(&inner.path)?;
                    inner.fail(&Failure::Unwritable(error));
                }
                outcome => outcome?,
            }
            inner.operator_state_error = inner.load_operator_state().err();
            Ok(())
        })
    }

    /// For a command that only reads. sled writes even then, so it takes the journal's owner.
    pub fn open_for_reading(state_dir: &Path) -> Result<Self, Problem> {
        if fs::metadata(state_dir.join(FOLDER))
            .is_ok_and(|it| it.uid() != rustix::process::geteuid().as_raw())
        {
            let problem = Problem::new("no daemon runs, and its journal belongs to another user");
            return Err(problem
                .in_file(state_dir.display())
                .hint("run this as that user, as with `sudo -u kedge`"));
        }
        Self::locked(state_dir, Bounds::default(), |inner| {
            let (store, values) = Store::open(&inner.path)?;
            inner.store = Some(store);
            inner.values = values;
            Ok(())
        })
    }

    fn locked(
        state_dir: &Path,
        bounds: Bounds,
        fill: impl FnOnce(&mut Inner) -> Result<(), Failure>,
    ) -> Result<Self, Problem> {
        let path = state_dir.join(FOLDER);
        let open = || {
            let lock = File::open(state_dir).map_err(Failure::Unwritable)?;
            lock.try_lock().map_err(|_| Failure::InUse)?;

            let mut inner = Inner {
                path: path.clone(),
                bounds,
                values: Values::new(),
                store: None,
                alert: AlertState::default(),
                pending_events: Vec::new(),
                next_maintenance: Instant::now(),
                was_damaged: false,
                operator_state_error: None,
                unsaved: None,
            };
            fill(&mut inner).map(|()| Self {
                inner: Mutex::new(inner),
                _lock: lock,
            })
        };
        open().map_err(|failure| {
            let problem = Problem::new(failure.to_string()).in_file(path.display());
            match failure {
                Failure::Newer => problem.hint("upgrade kedge"),
                Failure::InUse => problem.hint("try again once it has ended"),
                _ => problem,
            }
        })
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("no holder panics")
    }
}

impl Inner {
    fn state_dir(&self) -> &Path {
        self.path.parent().expect("it is in the state directory")
    }

    /// Takes the operator state from its own file, since sled drops what it cannot read, and says
    /// nothing.
    fn load_operator_state(&mut self) -> Result<(), String> {
        let journaled = self
            .values
            .get(OPERATOR_STATE)
            .map(|json| serde_json::from_slice::<OperatorState>(json));
        let Some(operator_state) = files::read_operator_state(self.state_dir())? else {
            let is_lost = self.was_damaged || journaled.is_some_and(|parsed| parsed.is_err());
            return if is_lost {
                Err("the journal that held the pause and approvals is damaged".into())
            } else {
                Ok(())
            };
        };
        self.values.insert(
            OPERATOR_STATE.into(),
            serde_json::to_vec(&operator_state).expect("the operator state has a JSON form"),
        );
        match journaled {
            Some(Ok(journaled))
                if (journaled.paused && !operator_state.paused)
                    || (journaled.has_pause() && !operator_state.has_pause()) =>
            {
                Err("the journal holds a pause".into())
            }
            _ => Ok(()),
        }
    }

    fn save_operator_state(&mut self) {
        if let Some(operator_state) = &self.unsaved
            && files::write_operator_state(self.state_dir(), operator_state).is_ok()
        {
            self.unsaved = None;
        }
    }

    /// What is in memory wins over what is stored, since it is newer.
    fn open_store(&mut self) -> Result<(), Failure> {
        let (store, mut values) = match Store::open(&self.path) {
            Err(damage @ Failure::Damaged(_)) => self
                .set_aside(&damage)
                .and_then(|()| Store::open(&self.path)),
            opened => opened,
        }?;
        store.put(&self.values)?;
        values.append(&mut self.values);
        self.store = Some(store);
        self.values = values;
        self.pending_events
            .extend(self.alert.set(FindingKind::Failed, None));
        Ok(())
    }

    /// Only the last damaged one is kept.
    fn set_aside(&mut self, damage: &Failure) -> Result<(), Failure> {
        let aside = self.path.with_file_name(SET_ASIDE);
        let _ = fs::remove_dir_all(&aside);
        fs::rename(&self.path, &aside).map_err(Failure::Unwritable)?;
        let problem = Problem::new(format!(
            "{damage}; it was moved to {}, and a new one begun",
            aside.display()
        ))
        .hint("the history is lost; check the disk");
        self.was_damaged = true;
        self.pending_events.push(EventKind::Alert {
            kind: FindingKind::Failed,
            problem,
        });
        Ok(())
    }

    fn write(&mut self, write: impl FnOnce(&mut Store) -> Result<(), Failure>) {
        if let Some(Err(failure)) = self.store.as_mut().map(write) {
            self.fail(&failure);
        }
    }

    /// After one failure sled takes no more writes, so it is closed.
    fn fail(&mut self, failure: &Failure) {
        self.store = None;
        let hint = "free some space; until then kedge goes on reconciling, and keeps no history";
        self.pending_events.extend(self.alert.set(
            FindingKind::Failed,
            Some(Problem::new(failure.to_string()).hint(hint)),
        ));
    }

    fn has_free_space(&self) -> bool {
        let disk = rustix::fs::statvfs(self.state_dir());
        disk.is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >= LEAST_FREE_BYTES)
    }
}

fn is_full(error: &std::io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
    )
}

/// sled writes as it opens, so a journal on a full disk is read from a copy in memory. It may hold
/// a pause.
fn read_from_copy(path: &Path) -> Result<Values, Failure> {
    if fs::metadata(path.join("db")).map_or(true, |db| db.len() == 0) {
        return Ok(Values::new());
    }
    let copy = || {
        let scratch = tempfile::tempdir_in("/dev/shm")?;
        for folder in ["", "blobs"] {
            fs::create_dir_all(scratch.path().join(folder))?;
            for file in fs::read_dir(path.join(folder))?
                .flatten()
                .filter(|entry| entry.path().is_file())
            {
                fs::copy(
                    file.path(),
                    scratch.path().join(folder).join(file.file_name()),
                )?;
            }
        }
        Ok(scratch)
    };
    Store::open(copy().map_err(Failure::Unwritable)?.path()).map(|(_, values)| values)
}

impl Journal for DiskJournal {
    fn append(&self, event: &Event) {
        self.inner().write(|store| store.append(event));
    }

    fn events(&self) -> Box<dyn Iterator<Item = Event> + '_> {
        Box::new(
            self.inner()
                .store
                .as_ref()
                .map(Store::events)
                .into_iter()
                .flatten(),
        )
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.inner().values.get(key).cloned()
    }

    fn put(&self, key: &str, value: Vec<u8>) {
        let mut inner = self.inner();
        let key = key.to_owned();
        inner.write(|store| store.put([(&key, &value)]));
        if key == OPERATOR_STATE {
            inner.unsaved = serde_json::from_slice(&value).ok();
            inner.save_operator_state();
        }
        inner.values.insert(key, value);
    }

    fn flush(&self) {
        self.inner().write(|store| store.flush());
    }

    fn maintain(&self, now: Time) -> Vec<EventKind> {
        let mut inner = self.inner();
        if Instant::now() >= inner.next_maintenance {
            if inner.store.is_none()
                && inner.has_free_space()
                && let Err(failure) = inner.open_store()
            {
                inner.fail(&failure);
            }
            inner.save_operator_state();
            let bounds = inner.bounds;
            inner.write(|store| store.trim(bounds, now).and_then(|()| store.flush()));
            inner.next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
        }
        std::mem::take(&mut inner.pending_events)
    }

    fn write_error(&self) -> Option<Problem> {
        self.inner().alert.problem().cloned()
    }

    fn operator_state_error(&self) -> Option<String> {
        self.inner().operator_state_error.clone()
    }

    fn note_bootstrap(&self, fingerprint: &str) {
        // The next pass tries again.
        let _ = files::note_bootstrap(self.inner().state_dir(), fingerprint);
    }

    fn has_bootstrap(&self, fingerprint: &str) -> bool {
        files::has_bootstrap(self.inner().state_dir(), fingerprint)
    }

    fn set_bounds(&self, bounds: Bounds) {
        let mut inner = self.inner();
        inner.bounds = bounds;
        inner.next_maintenance = Instant::now();
    }
}
