//! The loop that `apply` and the daemon share: observe, plan, start the steps that are ready, and observe again.

mod context;
mod fights;
mod ledger;
mod once;
mod steps;

use std::sync::Arc;
use std::time::Duration;

pub use context::{Context, Listener};
use futures::future::BoxFuture;
use ledger::Ledger;
pub use once::{apply, plan, resume};
use steps::Steps;
use zeroize::Zeroizing;

use kedge_io::clients::ClusterClients;
pub use kedge_io::observe::Round;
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
    pub orders: Orders,
    /// The snapshot that a person chose to restore from.
    pub recovery: Option<Arc<Zeroizing<Vec<u8>>>>,
    /// Each step holds on to this, so the right to write is given up only once the last has ended.
    pub permit: Option<Arc<dyn Send + Sync>>,
}

impl Input {
    pub fn new(desired: Desired, orders: Orders) -> Self {
        Self { desired: Arc::new(desired), commit: None, orders, recovery: None, permit: None }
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
    round: Option<Arc<Round>>,
    /// By the bundle's fingerprint.
    clients: Option<(String, Arc<ClusterClients>)>,
    ledger: Ledger,
    steps: Steps,
    pause: Duration,
}

impl Reconciler {
    pub fn new(scope: Scope, context: Arc<Context>) -> Self {
        let ledger = Ledger::new(scope.clone(), context.clone());
        Self {
            scope,
            context,
            observer: Observer::default(),
            round: None,
            clients: None,
            ledger,
            steps: Steps::default(),
            pause: QUICKEST,
        }
    }

    /// Lets the next look share its reads of Proxmox's lists. The round must have begun after the last look ended.
    pub fn join(&mut self, round: Arc<Round>) {
        self.round = Some(round);
    }

    /// Observes and plans, and reports what is new.
    pub async fn look(&mut self, input: &Input) -> Plan {
        // Only here: a step that ends during the observation keeps its lane until it has been observed.
        while let Some(ended) = self.steps.reap() {
            self.ledger.step_ended(ended);
            self.pause = QUICKEST;
            // Its reads may be older than what the step did.
            self.round = None;
        }
        self.ledger.follow(input);
        let plan = self.plan(input).await;
        let vmid = |change: &Change| match &change.object {
            Object::Vm { vmid, .. } => Some(*vmid),
            Object::Node(name) => Some(input.desired.nodes().find(|node| node.name == *name)?.vm.as_ref()?.vmid),
            _ => None,
        };
        let has_news = plan.changes.iter().any(|change| self.ledger.is_news(change) && vmid(change).is_some());
        let deeds = match self.scope.proxmox(&input.desired).filter(|_| has_news && !input.orders.attended) {
            Some(settings) => observe::deeds(&self.context.proxmox(settings)).await,
            None => Deeds::default(),
        };
        self.ledger.note(&plan, input, |change, field| deeds.author(vmid(change)?, change.action, field));
        self.context.listener.planned(&self.scope, &plan);
        plan
    }

    /// Boxed, since an unboxed future is compiled again in each crate that awaits it.
    fn plan<'a>(&'a mut self, input: &'a Input) -> BoxFuture<'a, Plan> {
        Box::pin(self.observe_and_plan(input))
    }

    async fn observe_and_plan(&mut self, input: &Input) -> Plan {
        let (desired, Context { clock, journal, connector, .. }) = (&*input.desired, &*self.context);
        let settings = self.scope.proxmox(desired);
        let round = self.round.take().unwrap_or_default();
        let proxmox = settings.map(|settings| self.context.view(settings, &round));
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
                    Err(problem) => return kedge_plan::blind(cluster, problem, self.ledger.controls(input)),
                };
                let plan = kedge_plan::cluster(desired, cluster, &observed, self.ledger.controls(input));
                if plan.unread_pods.is_empty() {
                    return plan;
                }
                self.observer.pods(clients, &mut observed, &plan.unread_pods).await;
                Ok(kedge_plan::cluster(desired, cluster, &observed, self.ledger.controls(input)))
            }
            (None, Some((settings, proxmox))) => {
                let has_token = journal.sdn_token(&settings.name).is_some();
                (observe::commons(proxmox, desired, settings, has_token, clock.now()).await)
                    .map(|commons| kedge_plan::commons(desired, settings, &commons, self.ledger.controls(input)))
            }
            (None, None) => Ok(Plan::default()),
        };
        planned.unwrap_or_else(|problem| Plan::blind(settings.map_or("", |settings| &settings.name), problem))
    }

    /// Starts each ready step whose lane is free and that is not backing off.
    pub fn act(&mut self, plan: &Plan, input: &Input) {
        for change in &plan.changes {
            if let Next::Ready(step) = &change.next
                && self.steps.is_free(change)
                && !self.ledger.is_backing_off(&change.key())
            {
                self.ledger.step_started(change, step);
                let clients = self.clients.as_ref().map(|(_, clients)| clients.clone());
                self.steps.start(change, step, &self.scope, &self.context, clients, input);
            }
        }
    }

    /// Waits until another look is worthwhile: when a step ends, soon while something moves, else after `interval`.
    pub async fn rest(&mut self, plan: &Plan, interval: Duration) {
        let waits_on = |blocker| plan.changes.iter().any(|change| change.wait().map(|wait| wait.on) == blocker);
        let pause = if waits_on(None) || waits_on(Some(Blocker::Progress)) || self.ledger.is_in_doubt() {
            self.pause.min(SLOWEST).min(interval)
        } else if plan.is_unhealthy || waits_on(Some(Blocker::Health)) || waits_on(Some(Blocker::Supply)) {
            self.pause.min(interval)
        } else {
            interval
        };
        let wake = plan.wake.map(|time| (time - self.context.clock.now()).to_std().unwrap_or_default().max(QUICKEST));
        let pause = wake.map_or(pause, |wake| wake.min(pause));
        self.pause = (self.pause * 3 / 2).min(SLOWEST_WHILE_UNWELL);
        let _ = tokio::time::timeout(pause, self.steps.one_ends()).await;
    }

    /// Lets the steps under way end.
    pub async fn finish(mut self) {
        while let Some(ended) = self.steps.next().await {
            self.ledger.step_ended(ended);
        }
    }
}
