//! The loop that `apply` and the daemon share: observe, plan, start the steps that are ready, and
//! observe again.

mod context;
mod once;
mod steps;
mod tracker;

use std::sync::Arc;
use std::time::Duration;

pub use context::{Context, Listener};
use futures::future::BoxFuture;
pub use once::{apply, plan, resume};
use steps::{Ended, Steps};
use tracker::ChangeTracker;
use zeroize::Zeroizing;

use kedge_base::{Backoff, Time};
use kedge_guard::{GuardInput, Observation, Permit};
use kedge_io::clients::ClusterClients;
pub use kedge_io::observe::ReadCache;
use kedge_io::observe::{self, CachedProxmox, Observer, Stored};
use kedge_model::{
    AuditLog, Blocker, Change, Cluster, Desired, Object, Plan, PlanContext, ProxmoxSpec,
    RunOptions, Scope, Step, StepError, StepErrorKind,
};

/// Between passes while nothing is done. It slows down, because a cluster can be unhealthy for
/// days.
const POLL: Backoff = Backoff {
    first: Duration::from_millis(200),
    factor: 1.5,
    longest: Duration::from_secs(30),
};
/// The longest between passes while something is under way.
const SLOWEST_WHILE_BUSY: Duration = Duration::from_secs(5);

/// What a pass works from.
#[derive(Clone)]
pub struct Input {
    pub desired: Arc<Desired>,
    pub commit: Option<String>,
    pub options: RunOptions,
    /// The snapshot that a person chose to restore from.
    pub recovery: Option<Arc<Zeroizing<Vec<u8>>>>,
    /// Each step holds on to this, so the right to write is given up only once the last has ended.
    pub site_lock: Option<Arc<dyn Send + Sync>>,
}

impl Input {
    pub fn new(desired: Desired, options: RunOptions) -> Self {
        Self {
            desired: Arc::new(desired),
            commit: None,
            options,
            recovery: None,
            site_lock: None,
        }
    }

    pub fn has(&self, scope: &Scope) -> bool {
        match scope {
            Scope::Proxmox(name) => self.desired.proxmox.contains_key(name),
            Scope::Cluster(name) => self.desired.clusters.contains_key(name),
        }
    }

    pub fn scopes(&self) -> Vec<Scope> {
        self.desired.scopes()
    }
}

/// Looks after one cluster, or what one Proxmox's clusters share.
pub struct Reconciler {
    scope: Scope,
    context: Arc<Context>,
    observer: Observer,
    read_cache: Option<Arc<ReadCache>>,
    /// By the bundle's fingerprint.
    clients: Option<(String, Arc<ClusterClients>)>,
    tracker: ChangeTracker,
    steps: Steps,
    /// How many passes there have been since a step last ended.
    idle_passes: u32,
    /// Kept from a plan until its steps have been started.
    basis: Option<PlanBasis>,
}

/// What a plan was made from, for the guard to judge its steps by.
struct PlanBasis {
    observation: Observation,
    now: Time,
    was_bootstrapped: bool,
}

impl PlanBasis {
    fn new(observation: Observation, context: &PlanContext) -> Self {
        Self {
            observation,
            now: context.now,
            was_bootstrapped: context.was_bootstrapped,
        }
    }
}

impl Reconciler {
    pub fn new(scope: Scope, context: Arc<Context>) -> Self {
        let tracker = ChangeTracker::new(scope.clone(), context.clone());
        Self {
            scope,
            context,
            observer: Observer::default(),
            read_cache: None,
            clients: None,
            tracker,
            steps: Steps::default(),
            idle_passes: 0,
            basis: None,
        }
    }

    /// Lets the next pass share its reads of Proxmox's lists. The cache must have been made after
    /// the last pass ended.
    pub fn share_reads(&mut self, read_cache: Arc<ReadCache>) {
        self.read_cache = Some(read_cache);
    }

    /// Observes and plans, and reports what is new.
    pub async fn observe_and_plan(&mut self, input: &Input) -> Plan {
        // Before observing, so that the next step of a change is always planned from what the last
        // one did.
        while let Some(ended) = self.steps.reap() {
            self.tracker.step_ended(ended);
            self.idle_passes = 0;
            // Its reads may be older than what the step did.
            self.read_cache = None;
        }
        self.tracker.on_input(input);
        let (plan, basis) = self.plan(input).await;
        self.basis = plan
            .changes
            .iter()
            .any(|change| change.next.is_ok())
            .then_some(basis);
        let vmid = |change: &Change| match &change.object {
            Object::Vm { vmid, .. } => Some(*vmid),
            Object::Node(name) => Some(
                input
                    .desired
                    .nodes()
                    .find(|node| node.name == *name)?
                    .vm
                    .as_ref()?
                    .vmid,
            ),
            _ => None,
        };
        let has_news = plan
            .changes
            .iter()
            .any(|change| self.tracker.has_unreported_drift(change) && vmid(change).is_some());
        let audit_log = match self.scope.proxmox(&input.desired) {
            Some(settings) if has_news && !input.options.interactive => {
                observe::audit_log(&self.context.proxmox(settings)).await
            }
            _ => AuditLog::default(),
        };
        self.tracker.record_plan(&plan, input, |change, field| {
            audit_log.author(vmid(change)?, change.action, field)
        });
        self.context.listener.planned(&self.scope, &plan);
        plan
    }

    /// Boxed, since an unboxed future is compiled again in each crate that awaits it.
    fn plan<'a>(&'a mut self, input: &'a Input) -> BoxFuture<'a, (Plan, PlanBasis)> {
        Box::pin(async {
            let read_cache = self.read_cache.take().unwrap_or_default();
            let settings = self.scope.proxmox(&input.desired);
            let proxmox =
                settings.map(|settings| self.context.cached_proxmox(settings, &read_cache));
            match (
                self.scope.cluster(&input.desired),
                settings.zip(proxmox.as_ref()),
            ) {
                (Some(cluster), _) => self.plan_cluster(input, cluster, proxmox.as_ref()).await,
                (None, Some((settings, proxmox))) => {
                    self.plan_shared(input, settings, proxmox).await
                }
                (None, None) => (
                    Plan::default(),
                    PlanBasis::new(Observation::Nothing, &self.tracker.plan_context(input)),
                ),
            }
        })
    }

    async fn plan_cluster(
        &mut self,
        input: &Input,
        cluster: &Cluster,
        proxmox: Option<&CachedProxmox>,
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
        let observed = self
            .observer
            .cluster(proxmox, clients, (desired, cluster), stored, clock.now())
            .await;
        let mut context = self.tracker.plan_context(input);
        let mut observed = match observed {
            Ok(observed) => observed,
            Err(problem) => {
                return (
                    kedge_plan::without_proxmox(cluster, problem, context),
                    PlanBasis::new(Observation::Nothing, &context),
                );
            }
        };
        let mut plan = kedge_plan::cluster(desired, cluster, &observed, context);
        // Pods are read only for the nodes that a plan would reboot or remove.
        if !plan.unread_pods.is_empty() {
            self.observer
                .pods(clients, &mut observed, &plan.unread_pods)
                .await;
            context = self.tracker.plan_context(input);
            plan = kedge_plan::cluster(desired, cluster, &observed, context);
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
        let observed = observe::shared(
            proxmox,
            &input.desired,
            settings,
            has_token,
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

    /// Starts each ready step of the last plan that no running step is in the way of, that is not
    /// backing off, and that the guard permits.
    pub fn start_ready_steps(&mut self, plan: &Plan, input: &Input) {
        let Some(basis) = self.basis.take() else {
            return;
        };
        for change in &plan.changes {
            let Ok(step) = &change.next else { continue };
            if !self.steps.is_free(change) || self.tracker.is_backing_off(&change.key()) {
                continue;
            }
            match self.ask_guard(&basis, input, change, step) {
                Ok(permit) => {
                    self.tracker.step_started(change, step);
                    let clients = self.clients.as_ref().map(|(_, clients)| clients.clone());
                    self.steps
                        .start(change, permit, &self.scope, &self.context, clients, input);
                }
                Err(error) => self.tracker.step_ended(Ended {
                    key: change.key(),
                    step: step.clone(),
                    outcome: Err(error),
                }),
            }
        }
    }

    fn ask_guard(
        &self,
        basis: &PlanBasis,
        input: &Input,
        change: &Change,
        step: &Step,
    ) -> Result<Permit, StepError> {
        let situation = GuardInput {
            desired: &input.desired,
            scope: &self.scope,
            observation: &basis.observation,
            options: &input.options,
            now: basis.now,
            was_bootstrapped: basis.was_bootstrapped,
        };
        kedge_guard::check(situation, change, step).map_err(|refusal| StepError {
            kind: StepErrorKind::Failed,
            reason: format!("the guard refused this step, which is a bug in kedge: {refusal}"),
        })
    }

    /// Waits until another pass is worthwhile: when a step ends, soon while something moves, else
    /// after `interval`.
    pub async fn wait_for_requeue(&mut self, plan: &Plan, interval: Duration) {
        let has = |blocker| {
            plan.changes
                .iter()
                .any(|change| change.blocker() == blocker)
        };
        let mut delay = interval;
        if has(None) || has(Some(Blocker::Progress)) || self.tracker.has_pending_alert() {
            delay = delay.min(self.poll_delay()).min(SLOWEST_WHILE_BUSY);
        } else if plan.is_unhealthy || has(Some(Blocker::Health)) || has(Some(Blocker::Dependency))
        {
            delay = delay.min(self.poll_delay());
        }
        if let Some(time) = plan.requeue_at {
            delay = delay.min(
                (time - self.context.clock.now())
                    .to_std()
                    .unwrap_or_default()
                    .max(POLL.first),
            );
        }
        self.idle_passes = self.idle_passes.saturating_add(1);
        let _ = tokio::time::timeout(delay, self.steps.one_ends()).await;
    }

    fn poll_delay(&self) -> Duration {
        POLL.delay(self.idle_passes, &self.scope)
    }

    /// Lets the steps under way end.
    pub async fn finish(mut self) {
        while let Some(ended) = self.steps.next().await {
            self.tracker.step_ended(ended);
        }
    }
}
