//! The snapshots on this machine.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Snapshot, expired};
use crate::journal::files;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Cluster, Retention};

/// Of a file that is still being written. Its writer holds a lock on it.
const PARTIAL: &str = ".tmp";

/// `snapshots/CLUSTER/` in the state directory.
#[derive(Clone, Default)]
pub struct SnapshotFolder(Option<PathBuf>);

impl SnapshotFolder {
    /// The default has no state directory, and so holds nothing.
    pub fn new(state_dir: &Path) -> Self {
        Self(Some(state_dir.join("snapshots")))
    }

    /// All under a cluster's name, the newest first.
    pub fn list(&self, cluster: &str) -> Vec<Snapshot> {
        let entries = self
            .0
            .iter()
            .flat_map(|root| std::fs::read_dir(root.join(cluster)))
            .flatten()
            .flatten();
        let mut snapshots: Vec<_> = entries
            .filter_map(|entry| Snapshot::parse(entry.file_name().to_str()?))
            .collect();
        snapshots.sort_by(|a, b| b.cmp(a));
        snapshots
    }

    /// Those that may be of this very cluster, the newest first. One that a fast clock has dated
    /// ahead is left out.
    pub fn of(&self, cluster: &Cluster, now: Time) -> Vec<Snapshot> {
        let mut snapshots = self.list(&cluster.name);
        snapshots.retain(|snapshot| snapshot.may_be_of(cluster) && snapshot.taken <= now);
        snapshots
    }

    pub fn path(&self, cluster: &str, snapshot: &Snapshot) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(cluster).join(snapshot.file_name()))
    }

    /// A file that counts as a snapshot only once it is given to `keep`.
    pub fn begin(&self, cluster: &str) -> Result<NamedTempFile, Problem> {
        let root = self.0.as_ref();
        let folder = root
            .ok_or_else(|| Problem::new("there is no state directory"))?
            .join(cluster);
        let begin = || {
            fs::create_dir_all(&folder)?;
            remove_abandoned(&folder)?;
            let file = tempfile::Builder::new()
                .prefix(PARTIAL)
                .tempfile_in(&folder)?;
            file.as_file().lock()?;
            Ok(file)
        };
        begin().map_err(|error| self.cannot_save(cluster, error))
    }

    /// Then deletes those that have expired.
    pub fn keep(
        &self,
        cluster: &str,
        snapshot: &Snapshot,
        file: NamedTempFile,
        retention: &Retention,
    ) -> io::Result<()> {
        let folder = file.path().parent().expect("it is in a folder").to_owned();
        file.as_file().sync_all()?;
        file.persist(folder.join(snapshot.file_name()))?;
        // The new one must outlast a power cut before an old one goes.
        files::sync(&folder)?;
        files::sync_with_parent(&folder.join(".."))?;
        for old in expired(&self.list(cluster), snapshot, retention) {
            fs::remove_file(folder.join(old.file_name()))?;
        }
        Ok(())
    }

    /// Under its new name it no longer counts, and is never deleted.
    pub fn set_aside(&self, cluster: &str, snapshot: &Snapshot) -> io::Result<()> {
        let path = self
            .path(cluster, snapshot)
            .ok_or(io::ErrorKind::NotFound)?;
        fs::rename(&path, path.with_added_extension("damaged"))
    }

    pub(super) fn cannot_save(&self, cluster: &str, error: io::Error) -> Problem {
        let folder = self.0.iter().map(|root| root.join(cluster));
        let problem = Problem::new(format!("cannot save the etcd snapshot: {error}"));
        folder.fold(problem, |problem, folder| problem.in_file(folder.display()))
    }
}

/// What a killed process was writing.
fn remove_abandoned(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        let is_partial = entry.file_name().to_string_lossy().starts_with(PARTIAL);
        if is_partial && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
