//! etcd's snapshots: their format, the two places where they are kept, and for how long. Each is
//! streamed, and no plain byte of one touches a disk.

mod bucket;
mod contents;
mod folder;
mod name;
mod retention;
mod sealed;

pub use bucket::SnapshotBucket;
pub use contents::Contents;
pub use folder::SnapshotFolder;
pub use name::Snapshot;
pub use retention::expired;
pub use sealed::{OpenError, Recovery, Verified};

use std::net::Ipv4Addr;

use crate::clients::talos::TalosClient;
use kedge_base::problem::Problem;
use kedge_model::{Cluster, StepError};
use zeroize::Zeroizing;

/// How much is held in memory, and handed to another thread at a time.
const BATCH: usize = 1 << 20;

/// Hears how many more bytes have been moved.
pub type OnProgress<'a> = &'a (dyn Fn(u64) + Sync);

/// Streams a snapshot from a control plane into the folder, and then deletes those that have
/// expired.
pub async fn take(
    (talos, from): (&TalosClient, Ipv4Addr),
    (folder, cluster): (&SnapshotFolder, &Cluster),
    snapshot: &Snapshot,
    on_progress: OnProgress<'_>,
) -> Result<(), StepError> {
    let policy = &cluster.policy.snapshots;
    let mut download = talos.node(from).snapshot().await?;
    let partial = folder.begin(&cluster.name)?;
    let in_folder = |error| folder.cannot_save(&cluster.name, error);
    let mut sealer = sealed::Sealer::new(&policy.recipients, &cluster.bundle_fingerprint, partial)?;
    loop {
        let mut batch = Zeroizing::new(Vec::with_capacity(2 * BATCH));
        while batch.len() < BATCH
            && let Some(chunk) = download.next().await?
        {
            batch.extend_from_slice(&chunk);
        }
        if batch.is_empty() {
            break;
        }
        on_progress(batch.len() as u64);
        sealer = blocking(move || sealer.write(&batch).map(|()| sealer))
            .await
            .map_err(in_folder)?;
    }
    let (target, name, snapshot) = (folder.clone(), cluster.name.clone(), snapshot.clone());
    let retention = policy.retention;
    let finish = move || target.keep(&name, &snapshot, sealer.finish()?, &retention);
    Ok(blocking(finish).await.map_err(in_folder)?)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let done = tokio::task::spawn_blocking(work).await;
    done.expect("reading and writing a snapshot does not panic")
}

fn cannot_read(error: impl std::fmt::Display) -> Problem {
    Problem::new(format!("cannot read the snapshot: {error}"))
}
