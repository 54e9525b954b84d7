//! Taking etcd's snapshots.

use std::net::Ipv4Addr;

use chrono::TimeDelta;

use super::{OnCluster, StepResult, retry};
use crate::snapshots::{self, Snapshot};
use kedge_model::digest;

/// A step that is tried again within this time makes do with the snapshot of its last try.
const FRESH: TimeDelta = TimeDelta::minutes(10);

impl OnCluster<'_> {
    pub(super) async fn scheduled_snapshot(&self, control_planes: &[Ipv4Addr]) -> StepResult {
        let mut outcome = Err(retry("no control plane is known"));
        for address in control_planes {
            outcome = self.recheck_voters(&[*address]).await;
            if outcome.is_ok() {
                return self.snapshot(*address, None).await;
            }
        }
        outcome
    }

    /// `change` is the same for every try of one step.
    pub(super) async fn snapshot_before(
        &self,
        from: Option<Ipv4Addr>,
        change: &[&str],
    ) -> StepResult {
        let Some(from) = from else { return Ok(()) };
        let change = Some(digest(change));
        let now = self.clock.now();
        let newest = self.snapshots.of(self.cluster, now).into_iter().next();
        if newest.is_some_and(|newest| newest.before == change && now - newest.taken < FRESH) {
            return Ok(());
        }
        self.snapshot(from, change).await
    }

    async fn snapshot(&self, from: Ipv4Addr, before: Option<String>) -> StepResult {
        let snapshot = Snapshot::new(self.cluster, self.clock.now(), before);
        let source = (&self.clients.talos, from);
        snapshots::take(source, (self.snapshots, self.cluster), &snapshot, &drop).await
    }
}
