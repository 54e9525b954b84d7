//! The loop that `apply` and the daemon share: observe, plan, start the steps that are ready, and
//! observe again.

mod context;
mod fleet;
mod follow_up;
mod once;
mod planning;
mod pulls;
mod steps;
mod tracker;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use context::{Context, Listener};
pub use once::{apply, plan, resume};
use steps::{Ended, Job, Steps};
use tokio::time::Instant;
use tracker::ChangeTracker;

use crate::lease::{Fence, Leases};
use kedge_base::{Backoff, Time};
use kedge_guard::{GuardInput, Observation, Permit};
use kedge_io::clients::ClusterClients;
use kedge_io::journal::Resumes;
pub use kedge_io::observe::ReadCache;
use kedge_io::observe::{self, Bystanders, Observer};
use kedge_io::snapshots::Recovery;
use kedge_model::{
    AuditLog, Blocker, Change, Desired, Object, Plan, PlanContext, RunOptions, Scope, Step,
    StepError, StepErrorKind,
};

/// Between passes while nothing is done. It slows down, because a cluster can be unhealthy for
/// days.
const POLL: Backoff = Backoff::doubling(Duration::from_millis(200), Duration::from_secs(30));
/// The longest between passes while something is under way.
const SLOWEST_WHILE_BUSY: Duration = Duration::from_secs(5);

/// What a pass works from.
#[derive(Clone)]
pub struct Input {
    pub desired: Arc<Desired>,
    pub commit: Option<String>,
    pub options: RunOptions,
    /// The snapshot that a person chose to restore from.
    pub recovery: Option<Arc<Recovery>>,
    /// Each step holds on to this, so the right to write is given up only once the last has ended.
    pub site_lock: Option<Arc<dyn Send + Sync>>,
    /// None for a plan, which shows what the holder of the lease would do.
    pub leases: Option<Arc<Leases>>,
    pub paused_clusters: BTreeSet<String>,
    /// Those that named a cluster.
    pub resumes: BTreeMap<String, Resumes>,
}

impl Input {
    pub fn new(desired: Desired, options: RunOptions) -> Self {
        Self {
            desired: Arc::new(desired),
            commit: None,
            options,
            recovery: None,
            site_lock: None,
            leases: None,
            paused_clusters: BTreeSet::new(),
            resumes: BTreeMap::new(),
        }
    }

    /// The options of one scope's pass.
    fn options_for(&self, scope: &Scope) -> RunOptions {
        let mut options = self.options.clone();
        if let Scope::Cluster(name) = scope {
            options.paused_cluster = self.paused_clusters.get(name).cloned();
            if let Some(resumes) = self.resumes.get(name) {
                options.resumed = resumes.resumed.or(options.resumed);
                options.lifted.extend(&resumes.lifted);
            }
        }
        options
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
    /// Of the board, as the last plan knew it.
    known_revision: u64,
    premise: fleet::Premise,
    /// Kept from a plan until its steps have been started.
    basis: Option<PlanBasis>,
    pulls: pulls::Pulls,
    /// For the next pass, if that may be a follow-up.
    bystanders: Option<Bystanders>,
    /// The last wait ran to its end, so no commit or command is behind the next pass.
    has_waited: bool,
    /// When the last pass began that read every node.
    last_full_pass: Instant,
}

/// What a plan was made from, for the guard to judge its steps by.
struct PlanBasis {
    observation: Observation,
    now: Time,
    was_bootstrapped: bool,
    options: RunOptions,
    /// Under which it was observed.
    fence: Option<Fence>,
}

impl PlanBasis {
    fn new(observation: Observation, context: &PlanContext) -> Self {
        Self {
            observation,
            now: context.now,
            was_bootstrapped: context.was_bootstrapped,
            options: context.options.clone(),
            fence: None,
        }
    }
}

impl Reconciler {
    pub fn new(scope: Scope, context: Arc<Context>) -> Self {
        context.board.forget(&scope);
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
            known_revision: 0,
            premise: fleet::Premise::default(),
            basis: None,
            pulls: Default::default(),
            bystanders: None,
            has_waited: false,
            last_full_pass: Instant::now(),
        }
    }

    /// Lets the next pass share its reads of Proxmox's lists. The cache must have been made after
    /// the last pass ended. That pass reads every node.
    pub fn share_reads(&mut self, read_cache: Arc<ReadCache>) {
        self.read_cache = Some(read_cache);
        self.bystanders = None;
    }

    /// Observes and plans, and reports what is new.
    pub async fn observe_and_plan(&mut self, input: &Input) -> Plan {
        self.premise = fleet::Premise::of(input);
        let mut input = Input {
            options: input.options_for(&self.scope),
            ..input.clone()
        };
        let fence = match &input.leases {
            Some(leases) => leases.fence(&self.scope).await,
            None => Ok(Fence::open()),
        };
        input.options.no_lease = fence.as_ref().err().cloned();
        let input = &input;
        // Before observing, so that the next step of a change is always planned from what the last
        // one did.
        while let Some(ended) = self.steps.reap() {
            self.tracker.step_ended(ended);
            self.idle_passes = 0;
            // Its reads may be older than what the step did.
            self.read_cache = None;
        }
        self.tracker.on_input(input);
        let (plan, mut basis) = match self.follow_up(input).await {
            Some(planned) => planned,
            None => {
                self.last_full_pass = Instant::now();
                self.plan(input, &mut Bystanders::default()).await
            }
        };
        basis.fence = fence.ok();
        let is_rolling = matches!(&basis.observation, Observation::Cluster(observed) if follow_up::has_node_at_work(observed));
        let has_step = plan.changes.iter().any(|change| change.next.is_ok());
        self.basis = (has_step || is_rolling).then_some(basis);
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

    /// Its next, unless a running step is in the way or it is backing off.
    fn step_to_start<'a>(&self, change: &'a Change) -> Option<&'a Step> {
        let step = change.next.as_ref().ok()?;
        (self.steps.is_free(change) && !self.tracker.is_backing_off(&change.key())).then_some(step)
    }

    /// Starts each step of the last plan that can start, and that the guard permits.
    pub fn start_ready_steps(&mut self, plan: &Plan, input: &Input) {
        self.pulls.keep_only(&plan.pulls);
        let Some(basis) = self.basis.take() else {
            return;
        };
        for change in &plan.changes {
            let Some(step) = self.step_to_start(change) else {
                continue;
            };
            match self.ask_guard(&basis, input, change, step) {
                Ok(permit) => {
                    let fence = match &basis.fence {
                        _ if !permit.writes() => Fence::open(),
                        Some(fence) if fence.holds() => fence.clone(),
                        _ => continue,
                    };
                    self.tracker.step_started(change, step);
                    self.steps.start(change, self.job(permit, fence, input));
                }
                Err(error) => self.tracker.step_ended(Ended {
                    key: change.key(),
                    step: step.clone(),
                    outcome: Err(error),
                }),
            }
        }
        for change in &plan.pulls {
            if let Ok(step) = &change.next
                && !self.pulls.has(change)
                && let Some(fence) = basis.fence.clone().filter(Fence::holds)
                && let Ok(permit) = self.ask_guard(&basis, input, change, step)
            {
                self.pulls.start(change, self.job(permit, fence, input));
            }
        }
        if let Observation::Cluster(observed) = basis.observation {
            self.bystanders = follow_up::bystanders(*observed, self.steps.objects());
        }
    }

    fn job(&self, permit: Permit, fence: Fence, input: &Input) -> Job {
        Job {
            permit,
            fence,
            scope: self.scope.clone(),
            context: self.context.clone(),
            clients: self.clients.as_ref().map(|(_, clients)| clients.clone()),
            input: input.clone(),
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
            options: &basis.options,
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
        } else if plan.is_unhealthy
            || [Blocker::Health, Blocker::Dependency, Blocker::Lease]
                .into_iter()
                .any(|blocker| has(Some(blocker)))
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
        let news = self.context.board.news_since(self.known_revision);
        let is_waiting = plan.waits_on_clusters().next().is_some();
        tokio::select! {
            biased;
            _ = tokio::time::timeout(delay, self.steps.one_ends()) => {}
            () = news, if is_waiting => {}
        }
        self.has_waited = true;
    }

    fn poll_delay(&self) -> Duration {
        POLL.delay(self.idle_passes, &self.scope)
    }

    pub fn is_idle(&self) -> bool {
        self.steps.is_idle()
    }

    /// Lets the steps under way end.
    pub async fn finish(mut self) {
        while let Some(ended) = self.steps.next().await {
            self.tracker.step_ended(ended);
        }
    }
}
