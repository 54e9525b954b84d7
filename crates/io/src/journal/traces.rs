//! Whether a state directory has seen a cluster run. With all its VMs lost, only that stops a
//! second bootstrap.

use std::path::Path;

use super::files;
use crate::snapshots::{Snapshot, SnapshotFolder};
use kedge_model::{Cluster, SyncRecord};

/// `record` is the journal's, of a cluster of that name.
pub fn has_run(cluster: &Cluster, record: &SyncRecord, snapshots: &[Snapshot]) -> bool {
    let fingerprint = &cluster.bundle_fingerprint;
    // One that does not name its bundle is this cluster's, unless the journal knows of another that
    // it may be of.
    let is_own = |bundle: &Option<String>| {
        bundle
            .as_ref()
            .map_or(record.bootstrapped.is_empty(), |it| it == fingerprint)
    };
    record.bootstrapped.contains(fingerprint)
        || snapshots.iter().any(|snapshot| is_own(&snapshot.bundle))
}

pub fn is_noted_in(state_dir: &Path, cluster: &Cluster) -> bool {
    files::has_bootstrap(state_dir, &cluster.bundle_fingerprint)
}

/// For the state directory of another kedge, whose journal is not opened: that kedge may be about
/// to.
pub fn has_run_in(state_dir: &Path, cluster: &Cluster) -> bool {
    let is_own =
        |snapshot: &Snapshot| snapshot.bundle.as_ref() == Some(&cluster.bundle_fingerprint);
    is_noted_in(state_dir, cluster)
        || SnapshotFolder::new(state_dir)
            .list(&cluster.name)
            .iter()
            .any(is_own)
}
