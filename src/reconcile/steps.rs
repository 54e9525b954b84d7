//! The steps under way: one for each object, and one in the cluster's queue. Dropping this abandons
//! them.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::{Context, Input};
use kedge_guard::Permit;
use kedge_io::clients::ClusterClients;
use kedge_io::execute::{Executor, OnCluster, OnProxmox};
use kedge_model::{Change, ChangeKey, Scope, Step, StepError};

#[derive(Default)]
pub struct Steps {
    running: JoinSet<Ended>,
    unreaped: VecDeque<Ended>,
    /// The change that each step is for, and whether it is in the queue.
    in_flight: Vec<(ChangeKey, bool)>,
}

pub struct Ended {
    pub key: ChangeKey,
    pub step: Step,
    pub outcome: Result<(), StepError>,
}

impl Steps {
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn is_free(&self, change: &Change) -> bool {
        !self
            .in_flight
            .iter()
            .any(|((object, _), queued)| *object == change.object || (*queued && change.uses_queue))
    }

    pub fn start(
        &mut self,
        change: &Change,
        permit: Permit,
        scope: &Scope,
        context: &Arc<Context>,
        clients: Option<Arc<ClusterClients>>,
        input: &Input,
    ) {
        self.in_flight.push((change.key(), change.uses_queue));
        let key = change.key();
        let scope = scope.clone();
        let context = context.clone();
        let input = input.clone();
        self.running.spawn(async move {
            let connector = &*context.connector;
            let journal = &*context.journal;
            let client = scope
                .proxmox(&input.desired)
                .map(|settings| (context.proxmox(settings), settings));
            let proxmox = client.as_ref().map(|(client, settings)| OnProxmox {
                client,
                settings,
                connector,
                journal,
            });
            let executor = match scope.cluster(&input.desired).zip(clients.as_deref()) {
                Some((cluster, clients)) => Executor::Cluster(OnCluster {
                    proxmox,
                    journal,
                    cluster,
                    clients,
                    connector,
                    snapshots: &context.snapshots,
                    recovery: input.recovery.as_ref().map(|snapshot| &snapshot[..]),
                    clock: context.clock,
                }),
                None => Executor::Shared(proxmox.expect("a scope is a cluster or a Proxmox")),
            };
            let outcome = executor.run(&permit).await;
            drop(input);
            Ended {
                key,
                step: permit.step().clone(),
                outcome,
            }
        });
    }

    /// Never returns while nothing is under way.
    pub async fn one_ends(&mut self) {
        match self.running.join_next().await {
            Some(ended) => self
                .unreaped
                .push_back(ended.expect("a step does not panic")),
            None => std::future::pending().await,
        }
    }

    /// Takes out a step that has ended, if there is one.
    pub fn reap(&mut self) -> Option<Ended> {
        let ended = self.unreaped.pop_front().or_else(|| {
            Some(
                self.running
                    .try_join_next()?
                    .expect("a step does not panic"),
            )
        })?;
        self.in_flight.retain(|(key, _)| *key != ended.key);
        Some(ended)
    }

    pub async fn next(&mut self) -> Option<Ended> {
        if self.unreaped.is_empty() && !self.running.is_empty() {
            self.one_ends().await;
        }
        self.reap()
    }
}
