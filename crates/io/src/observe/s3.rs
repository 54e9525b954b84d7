//! Whether S3 has a snapshot of a cluster. With the VMs and the bastion lost, nothing else tells
//! that the cluster has run.

use std::time::Duration;

use tokio::time::Instant;

use super::Observer;
use crate::clients::Connector;
use crate::snapshots::SnapshotBucket;
use kedge_model::{Bootstrap, Cluster, Mark, Observed, Seen};

const BETWEEN_READS: Duration = Duration::from_secs(60);

pub struct Answer {
    /// The bundle and the bucket that it is for.
    subject: String,
    at: Instant,
    found: Seen<()>,
}

impl Observer {
    /// Asks only while nothing that was observed tells of a bootstrap.
    pub async fn ask_s3(
        &mut self,
        connector: &dyn Connector,
        cluster: &Cluster,
        observed: &mut Observed,
    ) {
        let marks = observed
            .vms
            .values()
            .filter_map(|vm| vm.known()?.mark.as_ref());
        let mut marks = marks
            .chain(observed.metal.values())
            .filter(|mark| mark.is_of(cluster));
        let tells = |mark: &Mark| mark.joined || mark.bootstrap == Some(Bootstrap::Bootstrapped);
        if observed.etcd.known().is_some() || marks.any(tells) {
            return;
        }
        let subject = format!(
            "{} {:?}",
            cluster.bundle_fingerprint, cluster.policy.snapshots.s3
        );
        self.s3
            .take_if(|known| known.subject != subject || known.at.elapsed() > BETWEEN_READS);
        if self.s3.is_none()
            && let Some(bucket) = SnapshotBucket::of(connector, cluster)
        {
            let found = match async { bucket?.list().await }.await {
                Ok(snapshots) if snapshots.is_empty() => Seen::Absent,
                Ok(_) => Seen::Known(()),
                Err(problem) => Seen::Unknown(problem),
            };
            let at = Instant::now();
            self.s3 = Some(Answer { subject, at, found });
        }
        observed.snapshot_in_s3 = self.s3.as_ref().map_or(Seen::Absent, |it| it.found.clone());
    }
}
