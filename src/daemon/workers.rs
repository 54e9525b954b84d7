//! A worker for each cluster and each Proxmox, so that a slow one holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::FindKeys;
use super::backups::BackupWorker;
use super::ticker::Ticker;
use crate::reconcile::{Context, Input, Reconciler};
use crate::report::{BackupReport, PassReport, Report};
use kedge_model::Scope;

const LONGEST_OBSERVATION: Duration = Duration::from_secs(600);

/// Dropping it abandons whatever is under way, as a kill would.
pub struct Workers {
    context: Arc<Context>,
    inputs: watch::Sender<WorkerInput>,
    ticker: Arc<Ticker>,
    observing_since: Observing,
    passes: watch::Sender<BTreeMap<Scope, Pass>>,
    spawned: Mutex<(BTreeSet<Scope>, JoinSet<()>)>,
    backups: watch::Sender<BTreeMap<String, BackupReport>>,
    /// Abandoned at shutdown, since it writes to no cluster.
    backup_worker: Mutex<JoinSet<()>>,
}

/// Since when each worker has been reading live state, while it does.
type Observing = Arc<Mutex<BTreeMap<Scope, Instant>>>;

#[derive(Clone, Default)]
struct WorkerInput {
    serial: u64,
    interval: Duration,
    input: Option<Input>,
    is_shut_down: bool,
}

struct Pass {
    serial: u64,
    report: Report,
    timing: PassReport,
    /// No step was under way.
    is_idle: bool,
}

impl Workers {
    pub fn new(context: Arc<Context>, interval: Duration, find_keys: FindKeys) -> Self {
        let inputs = watch::Sender::new(WorkerInput {
            interval,
            ..WorkerInput::default()
        });
        let backups = watch::Sender::default();
        let worker = BackupWorker::new(context.clone(), find_keys, backups.clone());
        let mut backup_worker = JoinSet::new();
        backup_worker.spawn(keep_backups(worker, inputs.subscribe()));
        Self {
            context,
            inputs,
            ticker: Arc::new(Ticker::start()),
            observing_since: Observing::default(),
            passes: watch::Sender::default(),
            spawned: Mutex::default(),
            backups,
            backup_worker: Mutex::new(backup_worker),
        }
    }

    pub fn backups(&self) -> Vec<BackupReport> {
        self.backups.borrow().values().cloned().collect()
    }

    /// Makes every worker start a new pass at once. Steps under way run to their end.
    pub fn set_input(&self, input: Input) {
        let scopes = input.scopes();
        self.inputs.send_modify(|latest| {
            latest.serial += 1;
            latest.input = Some(input);
        });
        let (spawned, tasks) = &mut *self.spawned.lock().expect("no holder panics");
        for scope in scopes
            .into_iter()
            .filter(|scope| spawned.insert(scope.clone()))
        {
            let context = self.context.clone();
            let inputs = self.inputs.subscribe();
            let passes = self.passes.clone();
            let ticker = self.ticker.clone();
            let observing_since = self.observing_since.clone();
            tasks.spawn(
                Worker {
                    scope,
                    context,
                    inputs,
                    ticker,
                    passes,
                    observing_since,
                }
                .work(),
            );
        }
    }

    pub fn interval(&self) -> Duration {
        self.inputs.borrow().interval
    }

    pub fn set_interval(&self, interval: Duration) {
        self.inputs.send_modify(|latest| latest.interval = interval);
    }

    pub fn timings(&self) -> Vec<PassReport> {
        self.passes
            .borrow()
            .values()
            .map(|pass| pass.timing.clone())
            .collect()
    }

    /// Whether a step was under way at the scope's last pass.
    pub fn is_at_work(&self, scope: &Scope) -> bool {
        let passes = self.passes.borrow();
        passes.get(scope).is_some_and(|pass| !pass.is_idle)
    }

    /// Whether every worker has read live state at least once.
    pub fn has_observed(&self) -> bool {
        let scopes = self.inputs.borrow().input.as_ref().map(Input::scopes);
        scopes.is_some_and(|scopes| {
            scopes
                .iter()
                .all(|scope| self.passes.borrow().contains_key(scope))
        })
    }

    /// A worker that has been reading live state for longer than all its timeouts allow.
    pub fn stuck(&self) -> Option<Scope> {
        let observing_since = self.observing_since.lock().expect("no holder panics");
        observing_since
            .iter()
            .find(|(_, since)| since.elapsed() > LONGEST_OBSERVATION)
            .map(|(scope, _)| scope.clone())
    }

    /// The last report of each scope, and whether it was made since the last input.
    pub fn reports(&self) -> Vec<(Scope, Option<Report>, bool)> {
        let (serial, scopes) = {
            let latest = self.inputs.borrow();
            (
                latest.serial,
                latest
                    .input
                    .iter()
                    .flat_map(Input::scopes)
                    .collect::<Vec<_>>(),
            )
        };
        let passes = self.passes.borrow();
        let last = |scope| {
            let pass = passes.get(&scope);
            (
                scope,
                pass.map(|pass| pass.report.clone()),
                pass.is_some_and(|pass| pass.serial == serial),
            )
        };
        scopes.into_iter().map(last).collect()
    }

    /// Ends when a worker next posts a report.
    pub fn next_pass(&self) -> impl Future<Output = ()> + use<> {
        let mut passes = self.passes.subscribe();
        async move { drop(passes.changed().await) }
    }

    /// A worker that has panicked takes the process with it, since a cluster must not go unwatched.
    pub fn propagate_panic(&self) {
        let ended = self
            .spawned
            .lock()
            .expect("no holder panics")
            .1
            .try_join_next();
        let of_backups = || {
            self.backup_worker
                .lock()
                .expect("no holder panics")
                .try_join_next()
        };
        if let Some(ended) = ended.or_else(of_backups) {
            ended.expect("a worker does not panic");
        }
    }

    /// Starts nothing more, and lets the steps under way end.
    pub async fn shutdown(&self) {
        self.inputs.send_modify(|latest| {
            latest.input = None;
            latest.is_shut_down = true;
        });
        let tasks = std::mem::take(&mut self.spawned.lock().expect("no holder panics").1);
        tasks.join_all().await;
    }
}

async fn keep_backups(mut worker: BackupWorker, mut inputs: watch::Receiver<WorkerInput>) {
    loop {
        let WorkerInput {
            input, interval, ..
        } = inputs.borrow_and_update().clone();
        if let Some(mut input) = input {
            // A pause must not wait for an upload to give up the right to write.
            input.site_lock = None;
            worker.round(&input).await;
        }
        if let Ok(Err(_)) = tokio::time::timeout(interval, inputs.changed()).await {
            return;
        }
    }
}

struct Worker {
    scope: Scope,
    context: Arc<Context>,
    inputs: watch::Receiver<WorkerInput>,
    ticker: Arc<Ticker>,
    observing_since: Observing,
    passes: watch::Sender<BTreeMap<Scope, Pass>>,
}

impl Worker {
    /// Idles while Git does not have its scope.
    async fn work(mut self) {
        let scope = self.scope.clone();
        while self.wait_for_work().await {
            let mut reconciler = Reconciler::new(scope.clone(), self.context.clone());
            let mut woken_at = None;
            while let Some((serial, input)) = self.current() {
                if let Some(at) = woken_at {
                    reconciler.share_reads(self.ticker.read_cache(at, serial));
                }
                woken_at = self.pass(&mut reconciler, serial, input).await;
            }
            reconciler.finish().await;
            self.passes.send_modify(|passes| {
                passes.remove(&scope);
            });
        }
    }

    /// False at shutdown.
    async fn wait_for_work(&mut self) -> bool {
        let has_work = |latest: &WorkerInput| {
            latest
                .input
                .as_ref()
                .is_some_and(|input| input.has(&self.scope))
        };
        let latest = self
            .inputs
            .wait_for(|latest| latest.is_shut_down || has_work(latest))
            .await;
        latest.is_ok_and(|latest| !latest.is_shut_down)
    }

    fn current(&mut self) -> Option<(u64, Input)> {
        let WorkerInput { serial, input, .. } = self.inputs.borrow_and_update().clone();
        Some((serial, input.filter(|input| input.has(&self.scope))?))
    }

    /// A new input cuts a pass short, so no step starts from a plan that a commit or a pause has
    /// overtaken. Gives the tick, if that is what ended the wait.
    async fn pass(
        &mut self,
        reconciler: &mut Reconciler,
        serial: u64,
        input: Input,
    ) -> Option<Instant> {
        let interval = self.inputs.borrow().interval;
        let started = Instant::now();
        let observing_since = || self.observing_since.lock().expect("no holder panics");
        let pass = async {
            observing_since().insert(self.scope.clone(), started);
            let plan = reconciler.observe_and_plan(&input).await;
            observing_since().remove(&self.scope);
            reconciler.start_ready_steps(&plan, &input);
            drop(input);
            let ended = self.context.clock.now();
            let seconds = started.elapsed().as_secs_f64();
            let timing = PassReport {
                scope: self.scope.to_string(),
                ended,
                seconds,
            };
            let pass = Pass {
                serial,
                report: Report::of(&self.scope, &plan),
                timing,
                is_idle: reconciler.is_idle(),
            };
            self.passes.send_modify(|passes| {
                passes.insert(self.scope.clone(), pass);
            });
            let tick = self.ticker.next(interval);
            reconciler
                .wait_for_requeue(&plan, tick - Instant::now())
                .await;
            (Instant::now() >= tick).then_some(tick)
        };
        let woken_at = tokio::select! {
            biased;
            _ = self.inputs.changed() => None,
            woken_at = pass => woken_at,
        };
        observing_since().remove(&self.scope);
        woken_at
    }
}
