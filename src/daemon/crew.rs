//! A worker for each cluster and each Proxmox, so that a slow one holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::model::Scope;
use crate::reconcile::{Context, Input, Reconciler};
use crate::report::Report;

/// Dropping it abandons whatever is under way, as a kill would.
pub struct Crew {
    context: Arc<Context>,
    interval: Duration,
    brief: watch::Sender<Brief>,
    passes: watch::Sender<BTreeMap<Scope, Pass>>,
    hired: Mutex<(BTreeSet<Scope>, JoinSet<()>)>,
}

#[derive(Clone, Default)]
struct Brief {
    serial: u64,
    input: Option<Input>,
    dismissed: bool,
}

struct Pass {
    serial: u64,
    report: Report,
}

impl Crew {
    pub fn new(context: Arc<Context>, interval: Duration) -> Self {
        Self {
            context,
            interval,
            brief: watch::Sender::default(),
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
            workers.spawn(Worker { scope, context, interval: self.interval, briefs, passes }.work());
        }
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
    interval: Duration,
    briefs: watch::Receiver<Brief>,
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
            while let Some((serial, input)) = self.current() {
                self.pass(&mut reconciler, serial, input).await;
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
    async fn pass(&mut self, reconciler: &mut Reconciler, serial: u64, input: Input) {
        let pass = async {
            let plan = reconciler.look(&input).await;
            reconciler.act(&plan, &input);
            drop(input);
            let report = Report::of(&self.scope, &plan);
            self.passes.send_modify(|passes| drop(passes.insert(self.scope.clone(), Pass { serial, report })));
            reconciler.rest(&plan, self.interval).await;
        };
        tokio::select! {
            biased;
            _ = self.briefs.changed() => {}
            () = pass => {}
        }
    }
}
