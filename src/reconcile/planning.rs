//! Observing one scope, and planning from that.

use std::sync::Arc;

use futures::future::BoxFuture;
use kedge_guard::Observation;
use kedge_io::clients::ClusterClients;
use kedge_io::observe::{self, Bystanders, CachedProxmox, Stored};
use kedge_model::{Cluster, Plan, PlanContext, ProxmoxSpec};

use super::{Context, Input, PlanBasis, Reconciler, follow_up};

impl Reconciler {
    /// None if every node has to be read.
    pub(super) async fn follow_up(&mut self, input: &Input) -> Option<(Plan, PlanBasis)> {
        let has_waited = std::mem::take(&mut self.has_waited);
        let mut bystanders = self
            .bystanders
            .take()
            .filter(|it| has_waited && !it.is_empty())?;
        if !follow_up::is_recent_enough(self.last_full_pass.elapsed()) {
            return None;
        }
        let (plan, basis) = self.plan(input, &mut bystanders).await;
        let Observation::Cluster(observed) = &basis.observation else {
            return None;
        };
        let age = self.last_full_pass.elapsed();
        let mut starting = plan
            .changes
            .iter()
            .filter_map(|change| self.step_to_start(change));
        let is_enough = bystanders.are_as_before(observed)
            && (!self.steps.is_idle() || follow_up::has_node_at_work(observed))
            && starting.all(|step| follow_up::permits(step, age));
        is_enough.then_some((plan, basis))
    }

    /// Boxed, since an unboxed future is compiled again in each crate that awaits it.
    pub(super) fn plan<'a>(
        &'a mut self,
        input: &'a Input,
        bystanders: &'a mut Bystanders,
    ) -> BoxFuture<'a, (Plan, PlanBasis)> {
        Box::pin(async {
            let read_cache = self.read_cache.take().unwrap_or_default();
            let settings = self.scope.proxmox(&input.desired);
            let proxmox =
                settings.map(|settings| self.context.cached_proxmox(settings, &read_cache));
            let (mut plan, basis) = match (
                self.scope.cluster(&input.desired),
                settings.zip(proxmox.as_ref()),
            ) {
                (Some(cluster), _) => {
                    self.plan_cluster(input, cluster, proxmox.as_ref(), bystanders)
                        .await
                }
                (None, Some((settings, proxmox))) => {
                    let (plan, basis) = self.plan_shared(input, settings, proxmox).await;
                    (
                        self.context
                            .board
                            .plan(&self.scope, &self.premise, |_| plan)
                            .0,
                        basis,
                    )
                }
                (None, None) => (
                    Plan::default(),
                    PlanBasis::new(Observation::Nothing, &self.tracker.plan_context(input)),
                ),
            };
            kedge_plan::hold_without_lease(&mut plan, &input.options);
            (plan, basis)
        })
    }

    async fn plan_cluster(
        &mut self,
        input: &Input,
        cluster: &Cluster,
        proxmox: Option<&CachedProxmox>,
        bystanders: &mut Bystanders,
    ) -> (Plan, PlanBasis) {
        let Context {
            clock,
            journal,
            connector,
            ..
        } = &*self.context;
        let desired = &*input.desired;
        self.clients
            .take_if(|(fingerprint, _)| *fingerprint != cluster.bundle_fingerprint);
        let (_, clients) = self.clients.get_or_insert_with(|| {
            (
                cluster.bundle_fingerprint.clone(),
                Arc::new(ClusterClients::new(connector, *clock, &cluster.bundle)),
            )
        });
        let stored = Stored {
            metal: journal.metal(cluster),
            rollouts: journal.config_rollouts(cluster),
        };
        let mut observed = self
            .observer
            .cluster(
                proxmox,
                clients,
                (desired, cluster),
                stored,
                bystanders,
                clock.now(),
            )
            .await;
        if let (Ok(observed), Some(proxmox)) = (&mut observed, proxmox)
            && input.options.interactive
            && desired.longest_soak_in(cluster).is_some()
        {
            observe::add_uptimes(proxmox, observed).await;
        }
        if let Ok(observed) = &mut observed
            && cluster.policy.snapshots.s3.is_some()
            && !self.tracker.plan_context(input).was_bootstrapped
            && !input.options.restore
        {
            self.observer.ask_s3(&**connector, cluster, observed).await;
        }
        let mut post = |context: PlanContext, plan: &(dyn Fn(PlanContext) -> Plan + Sync)| {
            let board = &self.context.board;
            let (plan, revision) = board.plan(&self.scope, &self.premise, |fleet| {
                plan(PlanContext { fleet, ..context })
            });
            self.known_revision = revision;
            plan
        };
        let mut context = self.tracker.plan_context(input);
        let mut observed = match observed {
            Ok(observed) => observed,
            Err(problem) => {
                return (
                    post(context, &|context| {
                        kedge_plan::without_proxmox(cluster, problem.clone(), context)
                    }),
                    PlanBasis::new(Observation::Nothing, &context),
                );
            }
        };
        let mut plan = post(context, &|context| {
            kedge_plan::cluster(desired, cluster, &observed, context)
        });
        // Pods are read only for the nodes that a plan would reboot or remove.
        if !plan.unread_pods.is_empty() {
            self.observer
                .pods(clients, &mut observed, &plan.unread_pods)
                .await;
            context = self.tracker.plan_context(input);
            plan = post(context, &|context| {
                kedge_plan::cluster(desired, cluster, &observed, context)
            });
        }
        (
            plan,
            PlanBasis::new(Observation::Cluster(Box::new(observed)), &context),
        )
    }

    async fn plan_shared(
        &self,
        input: &Input,
        settings: &ProxmoxSpec,
        proxmox: &CachedProxmox,
    ) -> (Plan, PlanBasis) {
        let has_token = self.context.journal.sdn_token(&settings.name).is_some();
        let has_seeds = self.tracker.plan_context(input).record.carried.has_seeds;
        let observed = observe::shared(
            proxmox,
            &input.desired,
            settings,
            (has_token, has_seeds),
            self.context.clock.now(),
        )
        .await;
        let context = self.tracker.plan_context(input);
        match observed {
            Ok(shared) => {
                let plan = kedge_plan::shared(&input.desired, settings, &shared, context);
                (
                    plan,
                    PlanBasis::new(Observation::Shared(Box::new(shared)), &context),
                )
            }
            Err(problem) => (
                Plan::without_proxmox(&settings.name, problem),
                PlanBasis::new(Observation::Nothing, &context),
            ),
        }
    }
}
