//! A worker for each cluster and each Proxmox, so that a slow one holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::beat::Beat;
use crate::reconcile::{Context, Input, Reconciler};
use crate::report::{PassReport, Report};
use kedge_model::Scope;

const LONGEST_LOOK: Duration = Duration::from_secs(600);

/// Dropping it abandons whatever is under way, as a kill would.
pub struct Crew {
    context: Arc<Context>,
    brief: watch::Sender<Brief>,
    beat: Arc<Beat>,
    looking: Looking,
    passes: watch::Sender<BTreeMap<Scope, Pass>>,
    hired: Mutex<(BTreeSet<Scope>, JoinSet<()>)>,
}

/// Since when each worker has been reading live state, while it does.
type Looking = Arc<Mutex<BTreeMap<Scope, Instant>>>;

#[derive(Clone, Default)]
struct Brief {
    serial: u64,
    interval: Duration,
    input: Option<Input>,
    dismissed: bool,
}

struct Pass {
    serial: u64,
    report: Report,
    timing: PassReport,
}

impl Crew {
    pub fn new(context: Arc<Context>, interval: Duration) -> Self {
        Self {
            context,
            brief: watch::Sender::new(Brief { interval, ..Brief::default() }),
            beat: Arc::new(Beat::start()),
            looking: Looking::default(),
            passes: watch::Sender::default(),
            hired: Mutex::default(),
        }
    }

    /// Makes every worker look again at once. Steps under way end first in their own lanes.
    pub fn brief(&self, input: Input) {
        let scopes = input.scopes();
        self.brief.send_modify(|brief| (brief.serial, brief.input) = (brief.serial + 1, Some(input)));
        let (hired, workers) = &mut *self.hired.lock().expect("no holder panics");
        for scope in scopes.into_iter().filter(|scope| hired.insert(scope.clone())) {
            let (context, briefs, passes) = (self.context.clone(), self.brief.subscribe(), self.passes.clone());
            let (beat, looking) = (self.beat.clone(), self.looking.clone());
            workers.spawn(Worker { scope, context, briefs, beat, passes, looking }.work());
        }
    }

    pub fn interval(&self) -> Duration {
        self.brief.borrow().interval
    }

    pub fn set_interval(&self, interval: Duration) {
        self.brief.send_modify(|brief| brief.interval = interval);
    }

    pub fn timings(&self) -> Vec<PassReport> {
        self.passes.borrow().values().map(|pass| pass.timing.clone()).collect()
    }

    /// Whether every worker has looked at least once.
    pub fn has_looked(&self) -> bool {
        let scopes = self.brief.borrow().input.as_ref().map(Input::scopes);
        scopes.is_some_and(|scopes| scopes.iter().all(|scope| self.passes.borrow().contains_key(scope)))
    }

    /// A worker whose look has outlasted every timeout in it.
    pub fn stuck(&self) -> Option<Scope> {
        let looking = self.looking.lock().expect("no holder panics");
        looking.iter().find(|(_, since)| since.elapsed() > LONGEST_LOOK).map(|(scope, _)| scope.clone())
    }

    /// The last report of each scope, and whether it was made since the last brief.
    pub fn reports(&self) -> Vec<(Scope, Option<Report>, bool)> {
        let (serial, scopes) = {
            let brief = self.brief.borrow();
            (brief.serial, brief.input.iter().flat_map(Input::scopes).collect::<Vec<_>>())
        };
        let passes = self.passes.borrow();
        let last = |scope| {
            let pass = passes.get(&scope);
            (scope, pass.map(|pass| pass.report.clone()), pass.is_some_and(|pass| pass.serial == serial))
        };
        scopes.into_iter().map(last).collect()
    }

    /// Ends when a worker next posts a report.
    pub fn next_pass(&self) -> impl Future<Output = ()> + use<> {
        let mut passes = self.passes.subscribe();
        async move { drop(passes.changed().await) }
    }

    /// A worker that has panicked takes the process with it, since a cluster must not go unwatched.
    pub fn check(&self) {
        let ended = self.hired.lock().expect("no holder panics").1.try_join_next();
        ended.into_iter().for_each(|ended| ended.expect("a worker does not panic"));
    }

    /// Starts nothing more, and lets the steps under way end.
    pub async fn dismiss(&self) {
        self.brief.send_modify(|brief| (brief.input, brief.dismissed) = (None, true));
        let workers = std::mem::take(&mut self.hired.lock().expect("no holder panics").1);
        workers.join_all().await;
    }
}

struct Worker {
    scope: Scope,
    context: Arc<Context>,
    briefs: watch::Receiver<Brief>,
    beat: Arc<Beat>,
    looking: Looking,
    passes: watch::Sender<BTreeMap<Scope, Pass>>,
}

impl Worker {
    /// Idles while Git does not have its scope.
    async fn work(mut self) {
        let scope = self.scope.clone();
        let has_work = |brief: &Brief| brief.input.as_ref().is_some_and(|input| input.has(&scope));
        while self.briefs.wait_for(|brief| brief.dismissed || has_work(brief)).await.is_ok_and(|brief| !brief.dismissed)
        {
            let mut reconciler = Reconciler::new(scope.clone(), self.context.clone());
            let mut woken = None;
            while let Some((serial, input)) = self.current() {
                woken.into_iter().for_each(|at| reconciler.share_reads(self.beat.round(at, serial)));
                woken = self.pass(&mut reconciler, serial, input).await;
            }
            reconciler.finish().await;
            self.passes.send_modify(|passes| drop(passes.remove(&scope)));
        }
    }

    fn current(&mut self) -> Option<(u64, Input)> {
        let Brief { serial, input, .. } = self.briefs.borrow_and_update().clone();
        Some((serial, input.filter(|input| input.has(&self.scope))?))
    }

    /// A new brief cuts a pass short, so no step starts from a plan that a commit or a pause has overtaken.
    /// Gives the beat, if that is what ended the rest.
    async fn pass(&mut self, reconciler: &mut Reconciler, serial: u64, input: Input) -> Option<Instant> {
        let (interval, started) = (self.briefs.borrow().interval, Instant::now());
        let looking = || self.looking.lock().expect("no holder panics");
        let pass = async {
            looking().insert(self.scope.clone(), started);
            let plan = reconciler.observe_and_plan(&input).await;
            looking().remove(&self.scope);
            reconciler.start_ready_steps(&plan, &input);
            drop(input);
            let (ended, seconds) = (self.context.clock.now(), started.elapsed().as_secs_f64());
            let timing = PassReport { scope: self.scope.to_string(), ended, seconds };
            let pass = Pass { serial, report: Report::of(&self.scope, &plan), timing };
            self.passes.send_modify(|passes| drop(passes.insert(self.scope.clone(), pass)));
            let beat = self.beat.next(interval);
            reconciler.wait_for_requeue(&plan, beat - Instant::now()).await;
            (Instant::now() >= beat).then_some(beat)
        };
        let woken = tokio::select! {
            biased;
            _ = self.briefs.changed() => None,
            woken = pass => woken,
        };
        looking().remove(&self.scope);
        woken
    }
}
