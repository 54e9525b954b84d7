//! The steps under way: one for each object, and one in the cluster's queue. Dropping this abandons
//! them.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::{Context, Input};
use crate::lease::Fence;
use kedge_guard::Permit;
use kedge_io::clients::ClusterClients;
use kedge_io::execute::{Executor, OnCluster, OnProxmox};
use kedge_model::{Change, ChangeKey, Object, Scope, Step, StepError, StepErrorKind};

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

/// A step, with all that it runs on.
pub struct Job {
    pub permit: Permit,
    pub fence: Fence,
    pub scope: Scope,
    pub context: Arc<Context>,
    pub clients: Option<Arc<ClusterClients>>,
    pub input: Input,
}

impl Job {
    pub async fn run(self) -> Result<(), StepError> {
        let Self {
            permit,
            fence,
            scope,
            context,
            clients,
            input,
        } = self;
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
                recovery: input.recovery.as_deref(),
                clock: context.clock,
            }),
            None => Executor::Shared(proxmox.expect("a scope is a cluster or a Proxmox")),
        };
        let outcome = fence.run(executor.run(&permit)).await;
        outcome.unwrap_or_else(|| {
            Err(StepError {
                kind: StepErrorKind::Retry,
                reason: "kedge has stopped this step, since it is no longer sure of the lease"
                    .into(),
            })
        })
    }
}

impl Steps {
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn is_free(&self, change: &Change) -> bool {
        !self.in_flight.iter().any(|((object, _), queued)| {
            // A step in the queue also has its node's VM and HA resource to itself.
            let is_same_node = object.node().is_some() && object.node() == change.object.node();
            *object == change.object || (*queued && (change.uses_queue || is_same_node))
        })
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.in_flight.iter().map(|((object, _), _)| object)
    }

    pub fn start(&mut self, change: &Change, job: Job) {
        let key = change.key();
        self.in_flight.push((key.clone(), change.uses_queue));
        self.running.spawn(async move {
            let step = job.permit.step().clone();
            let outcome = job.run().await;
            Ended { key, step, outcome }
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
