//! What must outlive a damaged journal is also kept in plain files: the operator state, and which
//! clusters have run.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use super::OperatorState;

const OPERATOR_STATE: &str = "steering.json";
/// What that file is renamed to when it cannot be brought up to date. Renaming takes no room on a
/// full disk.
const OUTDATED: &str = "steering.outdated";
const BOOTSTRAPPED: &str = "bootstrapped";

/// None if there is no such file yet. An error says why it is not to be trusted.
pub fn read_operator_state(state_dir: &Path) -> Result<Option<OperatorState>, String> {
    if state_dir.join(OUTDATED).exists() {
        return Err("the last pause or approval could not be stored".into());
    }
    match fs::read(state_dir.join(OPERATOR_STATE)) {
        Ok(json) => {
            // Every field has a default, so one whose name is damaged would read as "not paused".
            let has_paused = serde_json::from_slice::<serde_json::Value>(&json)
                .is_ok_and(|it| it["paused"].is_boolean());
            match serde_json::from_slice(&json) {
                Ok(operator_state) if has_paused => Ok(Some(operator_state)),
                _ => Err(format!("{OPERATOR_STATE} is damaged")),
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("{OPERATOR_STATE} cannot be read: {error}")),
    }
}

/// If it fails, and the old file would let kedge do more than it may, the next start will not trust
/// that file.
pub fn write_operator_state(state_dir: &Path, operator_state: &OperatorState) -> io::Result<()> {
    let path = state_dir.join(OPERATOR_STATE);
    let outdated = state_dir.join(OUTDATED);
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(state_dir)?;
        file.write_all(&serde_json::to_vec(operator_state)?)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        if outdated.exists() {
            fs::remove_file(&outdated)?;
        }
        sync(state_dir)
    };
    write().inspect_err(|_| {
        let had_approvals = read_operator_state(state_dir)
            .ok()
            .flatten()
            .is_some_and(|old| !old.approved.is_empty() || !old.orders.is_empty());
        if operator_state.has_pause() || had_approvals {
            let _ = fs::rename(&path, &outdated).or_else(|_| File::create(&outdated).map(drop));
            let _ = sync(state_dir);
        }
    })
}

pub fn has_bootstrap(state_dir: &Path, fingerprint: &str) -> bool {
    state_dir.join(BOOTSTRAPPED).join(fingerprint).exists()
}

pub fn note_bootstrap(state_dir: &Path, fingerprint: &str) -> io::Result<()> {
    let folder = state_dir.join(BOOTSTRAPPED);
    fs::create_dir_all(&folder)?;
    File::create(folder.join(fingerprint))?.sync_all()?;
    sync_with_parent(&folder)
}

/// Makes a file's contents, or a folder's entries, outlast a power cut.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// For a folder that may be new.
pub fn sync_with_parent(folder: &Path) -> io::Result<()> {
    sync(folder)?;
    sync(&folder.join(".."))
}
