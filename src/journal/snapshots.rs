//! etcd snapshots, verified and encrypted with age before they touch the disk.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use chrono::NaiveDateTime;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::clock::Time;
use crate::problem::Problem;
use crate::sops::{self, Keys};

const FILE_NAME: &str = "%Y%m%dT%H%M%S%.3fZ.db.age";

pub trait Snapshots: Send + Sync {
    /// Then deletes all but the cluster's `keep` newest.
    fn save(&self, cluster: &str, taken: Time, sealed: &[u8], keep: usize) -> Result<(), Problem>;
    fn newest(&self, cluster: &str) -> Option<Time>;
}

pub fn seal(plain: &[u8], recipients: &[String]) -> Result<Vec<u8>, Problem> {
    verify(plain)?;
    let mut sealed = Vec::new();
    sops::encrypt_stream(recipients, plain, &mut sealed)?;
    Ok(sealed)
}

/// Also takes a plain snapshot, as talosctl saves it.
pub fn open(file: &[u8], keys: &Keys) -> Result<Zeroizing<Vec<u8>>, Problem> {
    let mut plain = Zeroizing::new(Vec::with_capacity(file.len()));
    if file.starts_with(b"age-encryption.org/") {
        let read = keys.decrypt_stream(file)?.read_to_end(&mut plain);
        read.map_err(|error| Problem::new(format!("the snapshot is damaged: {error}")))?;
    } else {
        plain.extend(file);
    }
    verify(&plain).map(|()| plain)
}

/// etcd ends a snapshot with the SHA-256 of what came before.
fn verify(plain: &[u8]) -> Result<(), Problem> {
    let whole = plain
        .split_last_chunk::<32>()
        .is_some_and(|(data, hash)| !data.is_empty() && Sha256::digest(data)[..] == hash[..]);
    whole.then_some(()).ok_or_else(|| Problem::new("the snapshot is cut short or damaged: its checksum is wrong"))
}

/// `snapshots/CLUSTER/TIME.db.age` in the state directory.
pub struct SnapshotFolder(PathBuf);

impl SnapshotFolder {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("snapshots"))
    }

    pub fn newest_file(&self, cluster: &str) -> Option<(Time, PathBuf)> {
        self.newest(cluster).map(|taken| (taken, self.path(cluster, taken)))
    }

    fn path(&self, cluster: &str, taken: Time) -> PathBuf {
        self.0.join(cluster).join(taken.format(FILE_NAME).to_string())
    }

    /// The newest first.
    fn times(&self, cluster: &str) -> Vec<Time> {
        let entries = std::fs::read_dir(self.0.join(cluster)).into_iter().flatten().flatten();
        let times =
            entries.filter_map(|entry| NaiveDateTime::parse_from_str(entry.file_name().to_str()?, FILE_NAME).ok());
        let mut times: Vec<_> = times.map(|time| time.and_utc()).collect();
        times.sort_by(|a, b| b.cmp(a));
        times
    }
}

impl Snapshots for SnapshotFolder {
    fn save(&self, cluster: &str, taken: Time, sealed: &[u8], keep: usize) -> Result<(), Problem> {
        let (folder, path) = (self.0.join(cluster), self.path(cluster, taken));
        let save = || {
            std::fs::create_dir_all(&folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(sealed)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            self.times(cluster).into_iter().skip(keep).try_for_each(|old| std::fs::remove_file(self.path(cluster, old)))
        };
        save()
            .map_err(|error| Problem::new(format!("cannot save the etcd snapshot: {error}")).in_file(folder.display()))
    }

    fn newest(&self, cluster: &str) -> Option<Time> {
        self.times(cluster).first().copied()
    }
}
