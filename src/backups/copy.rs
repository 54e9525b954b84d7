//! Making S3 hold what this machine does, and no more than the retention keeps.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;

use super::Backups;
use kedge_base::problem::Problem;
use kedge_io::snapshots::{Snapshot, expired};

/// What S3 holds afterwards.
#[derive(Default)]
pub struct Copied {
    pub snapshots: BTreeSet<Snapshot>,
    /// Some have expired, and the key may not delete them.
    pub cannot_prune: bool,
}

impl Backups<'_> {
    /// Those that belong in S3, the newest first. One that names no bundle may be another cluster's.
    pub fn worth_copying(&self) -> Vec<Snapshot> {
        let mut here = self
            .context
            .snapshots
            .of(self.cluster, self.context.clock.now());
        here.retain(|snapshot| snapshot.bundle.is_some());
        here
    }

    pub async fn look_at_s3(&self) -> Result<Copied, Problem> {
        let mut copied = Copied::default();
        if let Some(bucket) = self.bucket()? {
            copied
                .snapshots
                .extend(self.good_in(&bucket).await?.into_keys());
        }
        Ok(copied)
    }

    /// The newest goes first. `gone` have been in S3, and are left to whatever has removed them.
    pub async fn copy_to_s3(&self, gone: &BTreeSet<Snapshot>) -> Result<Copied, Problem> {
        let Some(bucket) = self.bucket()? else {
            return Ok(Copied::default());
        };
        let name = &self.cluster.name;
        let mut there = self.good_in(&bucket).await?;
        let here = self.worth_copying();
        let outdated = self.expired_among(&there.keys().chain(&here).cloned().collect());
        for (place, snapshot) in here.iter().enumerate() {
            let path = self
                .context
                .snapshots
                .path(name, snapshot)
                .expect("it was listed there");
            let opened = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
            let (bytes, file) = match opened {
                // It has just expired.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.map_err(|error| {
                    Problem::new(format!("cannot be read: {error}")).in_file(path.display())
                })?,
            };
            let is_needless = place > 0 && (gone.contains(snapshot) || outdated.contains(snapshot));
            // A copy that is there is never overwritten, since this one may be the damaged one.
            if there.contains_key(snapshot) || is_needless {
                continue;
            }
            bucket.upload(snapshot, file, self.on_progress).await?;
            there.insert(snapshot.clone(), bytes);
            let mut checks = self.context.journal.snapshot_checks(name);
            if checks.damaged_in_s3.remove(&snapshot.file_name()) {
                checks.in_s3 = None;
                self.context.journal.set_snapshot_checks(name, &checks);
            }
        }
        let mut snapshots = BTreeSet::from_iter(there.into_keys());
        for old in self.expired_among(&snapshots) {
            if !bucket.delete(&old).await? {
                return Ok(Copied {
                    snapshots,
                    cannot_prune: true,
                });
            }
            snapshots.remove(&old);
        }
        Ok(Copied {
            snapshots,
            cannot_prune: false,
        })
    }

    /// By the newest of each kind that is not dated ahead.
    fn expired_among(&self, all: &BTreeSet<Snapshot>) -> BTreeSet<Snapshot> {
        let now = self.context.clock.now();
        let newest_of = |is_scheduled: bool| {
            all.iter()
                .rev()
                .find(|it| it.taken <= now && it.before.is_none() == is_scheduled)
        };
        let retention = &self.cluster.policy.snapshots.retention;
        let newest = [true, false].into_iter().filter_map(newest_of);
        newest
            .flat_map(|new| expired(all, new, retention))
            .collect()
    }
}
