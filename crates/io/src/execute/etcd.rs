//! Bootstrapping and defragmenting etcd, and taking members out of it.

use kedge_model::EtcdStep;
use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::try_join_all;

use super::{OnCluster, StepResult, retry};
use kedge_base::problem::Problem;
use kedge_model::{Edit, LocalEtcd, Preconditions, Seen};

impl OnCluster<'_> {
    pub(super) async fn run_on_etcd(&self, step: &EtcdStep) -> StepResult {
        match step {
            EtcdStep::Bootstrap {
                edit,
                node,
                others,
                recover,
            } => self.bootstrap(edit, *node, others, *recover).await,
            EtcdStep::Snapshot { from } => self.scheduled_snapshot(from).await,
            EtcdStep::Defragment(preconditions) => self.defragment(preconditions).await,
            EtcdStep::DisarmAlarm { through } => {
                Ok(self.clients.talos.node(*through).disarm_alarms().await?)
            }
            EtcdStep::LeaveEtcd(preconditions) => self.leave_etcd(preconditions).await,
            EtcdStep::RemoveEtcdMember {
                through,
                id,
                voters,
            } => self.remove_etcd_member(*through, *id, voters).await,
        }
    }

    pub(super) async fn bootstrap(
        &self,
        edit: &Edit,
        address: Ipv4Addr,
        others: &[Ipv4Addr],
        recover: bool,
    ) -> StepResult {
        let is_empty = |address| async move {
            matches!(
                self.clients.talos.node(address).etcd(false).await,
                Seen::Absent
            )
        };
        for address in others.iter().copied().chain([address]) {
            if !is_empty(address).await {
                return Err(retry(format!("{address} may have etcd data")));
            }
        }
        let node = self.clients.talos.node(address);
        if recover {
            let recovery = self
                .recovery
                .ok_or_else(|| Problem::new("no snapshot was chosen"))?;
            node.upload_snapshot(recovery.stream()?).await?;
        }
        self.edit(edit).await?;
        node.bootstrap(recover).await?;
        // The reply comes before etcd writes anything.
        for _ in 0..40 {
            if !is_empty(address).await {
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }

    pub(super) async fn recheck_voters(&self, voters: &[Ipv4Addr]) -> StepResult {
        let votes = |address: Ipv4Addr| async move {
            match self.clients.talos.node(address).etcd(true).await {
                Seen::Known(LocalEtcd::Healthy { learner: false, .. }) => Ok(()),
                _ => Err(retry(format!("etcd on {address} is not a healthy voter"))),
            }
        };
        try_join_all(voters.iter().copied().map(votes))
            .await
            .map(drop)
    }

    async fn defragment(&self, preconditions: &Preconditions) -> StepResult {
        let node = self.clients.talos.node(preconditions.node);
        self.snapshot_before(Some(preconditions.node), &["defragment"])
            .await?;
        if preconditions.forfeit_leadership {
            node.forfeit_leadership().await?;
        }
        self.recheck_voters(&preconditions.voters).await?;
        Ok(node.defragment().await?)
    }

    pub(super) async fn leave_etcd(&self, preconditions: &Preconditions) -> StepResult {
        let node = self.clients.talos.node(preconditions.node);
        if preconditions.forfeit_leadership {
            node.forfeit_leadership().await?;
        }
        self.recheck_voters(&preconditions.voters).await?;
        Ok(node.leave_etcd().await?)
    }

    pub(super) async fn remove_etcd_member(
        &self,
        through: Ipv4Addr,
        id: u64,
        voters: &[Ipv4Addr],
    ) -> StepResult {
        self.snapshot_before(Some(through), &["member", &id.to_string()])
            .await?;
        self.recheck_voters(voters).await?;
        Ok(self.clients.talos.node(through).remove_member(id).await?)
    }
}
