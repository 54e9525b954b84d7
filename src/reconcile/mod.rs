//! The loop that `apply` and the daemon share: observe, plan, start the steps that are ready, and observe again.

mod context;
mod flapping;
mod once;
mod steps;
mod tracker;

use std::sync::Arc;
use std::time::Duration;

pub use context::{Context, Listener};
use futures::future::BoxFuture;
pub use once::{apply, plan, resume};
use steps::Steps;
use tracker::ChangeTracker;
use zeroize::Zeroizing;

use kedge_io::clients::ClusterClients;
pub use kedge_io::observe::ReadCache;
use kedge_io::observe::{self, Observer, Stored};
use kedge_model::*;

const QUICKEST: Duration = Duration::from_millis(200);
const SLOWEST: Duration = Duration::from_secs(5);
/// A cluster can be unwell for days, and is not helped by being asked.
const SLOWEST_WHILE_UNWELL: Duration = Duration::from_secs(30);

/// What a pass works from.
#[derive(Clone)]
pub struct Input {
    pub desired: Arc<Desired>,
    pub commit: Option<String>,
    pub options: RunOptions,
    /// The snapshot that a person chose to restore from.
    pub recovery: Option<Arc<Zeroizing<Vec<u8>>>>,
    /// Each step holds on to this, so the right to write is given up only once the last has ended.
    pub permit: Option<Arc<dyn Send + Sync>>,
}

impl Input {
    pub fn new(desired: Desired, options: RunOptions) -> Self {
        Self { desired: Arc::new(desired), commit: None, options, recovery: None, permit: None }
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
    pause: Duration,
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
            pause: QUICKEST,
        }
    }

    /// Lets the next look share its reads of Proxmox's lists. The round must have begun after the last look ended.
    pub fn share_reads(&mut self, read_cache: Arc<ReadCache>) {
        self.read_cache = Some(read_cache);
    }

    /// Observes and plans, and reports what is new.
    pub async fn observe_and_plan(&mut self, input: &Input) -> Plan {
        // Only here: a step that ends during the observation keeps its lane until it has been observed.
        while let Some(ended) = self.steps.reap() {
            self.tracker.step_ended(ended);
            self.pause = QUICKEST;
            // Its reads may be older than what the step did.
            self.read_cache = None;
        }
        self.tracker.follow(input);
        let plan = self.plan(input).await;
        let vmid = |change: &Change| match &change.object {
            Object::Vm { vmid, .. } => Some(*vmid),
            Object::Node(name) => Some(input.desired.nodes().find(|node| node.name == *name)?.vm.as_ref()?.vmid),
            _ => None,
        };
        let has_news = plan.changes.iter().any(|change| self.tracker.is_news(change) && vmid(change).is_some());
        let audit_log = match self.scope.proxmox(&input.desired).filter(|_| has_news && !input.options.interactive) {
            Some(settings) => observe::audit_log(&self.context.proxmox(settings)).await,
            None => AuditLog::default(),
        };
        self.tracker.note(&plan, input, |change, field| audit_log.author(vmid(change)?, change.action, field));
        self.context.listener.planned(&self.scope, &plan);
        plan
    }

    /// Boxed, since an unboxed future is compiled again in each crate that awaits it.
    fn plan<'a>(&'a mut self, input: &'a Input) -> BoxFuture<'a, Plan> {
        Box::pin(self.plan_unboxed(input))
    }

    async fn plan_unboxed(&mut self, input: &Input) -> Plan {
        let (desired, Context { clock, journal, connector, .. }) = (&*input.desired, &*self.context);
        let settings = self.scope.proxmox(desired);
        let read_cache = self.read_cache.take().unwrap_or_default();
        let proxmox = settings.map(|settings| self.context.view(settings, &read_cache));
        let planned = match (self.scope.cluster(desired), settings.zip(proxmox.as_ref())) {
            (Some(cluster), _) => {
                let kept = self.clients.take().filter(|(fingerprint, _)| *fingerprint == cluster.bundle_fingerprint);
                let fresh = || Arc::new(ClusterClients::new(connector, *clock, &cluster.bundle));
                let (_, clients) =
                    self.clients.insert(kept.unwrap_or_else(|| (cluster.bundle_fingerprint.clone(), fresh())));
                let stored = Stored { metal: journal.metal(cluster), rollouts: journal.config_rollouts(cluster) };
                let observed =
                    self.observer.cluster(proxmox.as_ref(), clients, (desired, cluster), stored, clock.now());
                let mut observed = match observed.await {
                    Ok(observed) => observed,
                    Err(problem) => {
                        return kedge_plan::without_proxmox(cluster, problem, self.tracker.plan_context(input));
                    }
                };
                let plan = kedge_plan::cluster(desired, cluster, &observed, self.tracker.plan_context(input));
                if plan.unread_pods.is_empty() {
                    return plan;
                }
                self.observer.pods(clients, &mut observed, &plan.unread_pods).await;
                Ok(kedge_plan::cluster(desired, cluster, &observed, self.tracker.plan_context(input)))
            }
            (None, Some((settings, proxmox))) => {
                let has_token = journal.sdn_token(&settings.name).is_some();
                (observe::shared(proxmox, desired, settings, has_token, clock.now()).await)
                    .map(|shared| kedge_plan::shared(desired, settings, &shared, self.tracker.plan_context(input)))
            }
            (None, None) => Ok(Plan::default()),
        };
        planned.unwrap_or_else(|problem| Plan::without_proxmox(settings.map_or("", |settings| &settings.name), problem))
    }

    /// Starts each ready step whose lane is free and that is not backing off.
    pub fn start_ready_steps(&mut self, plan: &Plan, input: &Input) {
        for change in &plan.changes {
            if let Next::Ready(step) = &change.next
                && self.steps.is_free(change)
                && !self.tracker.is_backing_off(&change.key())
            {
                self.tracker.step_started(change, step);
                let clients = self.clients.as_ref().map(|(_, clients)| clients.clone());
                self.steps.start(change, step, &self.scope, &self.context, clients, input);
            }
        }
    }

    /// Waits until another look is worthwhile: when a step ends, soon while something moves, else after `interval`.
    pub async fn wait_for_requeue(&mut self, plan: &Plan, interval: Duration) {
        let waits_on = |blocker| plan.changes.iter().any(|change| change.wait().map(|wait| wait.on) == blocker);
        let pause = if waits_on(None) || waits_on(Some(Blocker::Progress)) || self.tracker.is_in_doubt() {
            self.pause.min(SLOWEST).min(interval)
        } else if plan.is_unhealthy || waits_on(Some(Blocker::Health)) || waits_on(Some(Blocker::Dependency)) {
            self.pause.min(interval)
        } else {
            interval
        };
        let wake =
            plan.requeue_at.map(|time| (time - self.context.clock.now()).to_std().unwrap_or_default().max(QUICKEST));
        let pause = wake.map_or(pause, |wake| wake.min(pause));
        self.pause = (self.pause * 3 / 2).min(SLOWEST_WHILE_UNWELL);
        let _ = tokio::time::timeout(pause, self.steps.one_ends()).await;
    }

    /// Lets the steps under way end.
    pub async fn finish(mut self) {
        while let Some(ended) = self.steps.next().await {
            self.tracker.step_ended(ended);
        }
    }
}
