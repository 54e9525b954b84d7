//! etcd snapshots, verified and encrypted with age before they touch the disk, and how long they
//! are kept.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use chrono::{NaiveDateTime, TimeDelta};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::Cluster;
use kedge_sops::Keys;

const TIME: &str = "%Y%m%dT%H%M%S%.3fZ";
const ENDING: &str = ".db.age";
/// No number of rollouts pushes out a snapshot that is younger.
const KEPT_BEFORE_CHANGES: TimeDelta = TimeDelta::days(14);

/// What a snapshot's file name says: `TIME[-BUNDLE[-before-CHANGE]].db.age`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Snapshot {
    pub taken: Time,
    /// The fingerprint of the cluster's secrets bundle. A snapshot without one is never deleted.
    pub bundle: Option<String>,
    /// A digest of the change that it was taken for. None if it was scheduled.
    pub before: Option<String>,
}

impl Snapshot {
    fn parse(name: &str) -> Option<Self> {
        let (time, bundle, before) =
            match name.strip_suffix(ENDING)?.split('-').collect::<Vec<_>>()[..] {
                [time] => (time, None, None),
                [time, bundle] => (time, Some(bundle), None),
                [time, bundle, "before", change] => (time, Some(bundle), Some(change)),
                _ => return None,
            };
        let taken = NaiveDateTime::parse_from_str(time, TIME).ok()?.and_utc();
        Some(Self {
            taken,
            bundle: bundle.map(String::from),
            before: before.map(String::from),
        })
    }

    fn file_name(&self) -> String {
        let bundle = self
            .bundle
            .as_ref()
            .map(|bundle| format!("-{bundle}"))
            .unwrap_or_default();
        let before = self
            .before
            .as_ref()
            .map(|change| format!("-before-{change}"))
            .unwrap_or_default();
        format!("{}{bundle}{before}{ENDING}", self.taken.format(TIME))
    }
}

pub fn seal(plain: &[u8], recipients: &[String]) -> Result<Vec<u8>, Problem> {
    verify(plain)?;
    let mut sealed = Vec::new();
    kedge_sops::encrypt_stream(recipients, plain, &mut sealed)?;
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
    if !whole {
        return Err(Problem::new(
            "the snapshot is cut short or damaged: its checksum is wrong",
        ));
    }
    Ok(())
}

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
        let is_own = |it: &Snapshot| {
            it.bundle
                .as_ref()
                .is_none_or(|bundle| *bundle == cluster.bundle_fingerprint)
        };
        self.list(&cluster.name)
            .into_iter()
            .filter(|snapshot| is_own(snapshot) && snapshot.taken <= now)
            .collect()
    }

    pub fn newest(&self, cluster: &str) -> Option<Time> {
        self.list(cluster).first().map(|snapshot| snapshot.taken)
    }

    pub fn path(&self, cluster: &str, snapshot: &Snapshot) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(cluster).join(snapshot.file_name()))
    }

    /// Then deletes those that have expired.
    pub fn save(
        &self,
        cluster: &str,
        snapshot: &Snapshot,
        sealed: &[u8],
        keep: usize,
    ) -> Result<(), Problem> {
        let folder = self
            .0
            .as_ref()
            .ok_or_else(|| Problem::new("there is no state directory"))?
            .join(cluster);
        let save = || {
            let earlier = self.list(cluster);
            std::fs::create_dir_all(&folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(sealed)?;
            file.as_file().sync_all()?;
            file.persist(folder.join(snapshot.file_name()))?;
            // The new one must outlast a power cut before an old one goes.
            super::files::sync(&folder)?;
            super::files::sync_with_parent(&folder.join(".."))?;
            for old in expired(earlier, snapshot, keep) {
                std::fs::remove_file(folder.join(old.file_name()))?;
            }
            Ok::<_, std::io::Error>(())
        };
        save().map_err(|error| {
            Problem::new(format!("cannot save the etcd snapshot: {error}"))
                .in_file(folder.display())
        })
    }
}

/// A new snapshot displaces only earlier ones of its own cluster and kind. `earlier` has the newest
/// first.
fn expired(mut earlier: Vec<Snapshot>, new: &Snapshot, keep: usize) -> Vec<Snapshot> {
    earlier.retain(|old| {
        let is_alike = old.bundle == new.bundle && old.before.is_some() == new.before.is_some();
        is_alike && old.taken.timestamp_millis() < new.taken.timestamp_millis()
    });
    if new.before.is_none() {
        return earlier.into_iter().skip(keep.saturating_sub(1)).collect();
    }
    // Of the tries of one change, the first and the last are kept.
    if let [last, before_last, ..] = &earlier[..]
        && last.before == new.before
        && before_last.before == new.before
    {
        return vec![last.clone()];
    }
    let beyond = earlier.into_iter().skip(keep.saturating_sub(1));
    beyond
        .filter(|old| new.taken - old.taken > KEPT_BEFORE_CHANGES)
        .collect()
}
