//! `plan` and `apply`: the loop run once, for a person who is waiting.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;

use super::{Context, Input, ReadCache, Reconciler, SLOWEST};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::*;

/// One more than a rollout's own attempts, so that it gets to record its halt.
const MAX_FAILURES: u32 = 4;

pub async fn plan(context: &Arc<Context>, input: &Input, scopes: Vec<Scope>) -> Vec<(Scope, Plan)> {
    let plan = |mut reconciler: Reconciler| async move {
        (reconciler.scope.clone(), reconciler.observe_and_plan(input).await)
    };
    join_all(reconcilers(context, scopes).map(plan)).await
}

/// Lifts the halts that stand now, and none that comes later.
pub async fn resume(context: &Arc<Context>, input: &mut Input) {
    let plans = plan(context, input, input.scopes()).await;
    input.options.lifted.extend(plans.into_iter().flat_map(|(_, plan)| plan.halts));
}

/// Goes on while anything can move by itself, and gives what remains.
pub async fn apply(context: &Arc<Context>, input: &Input, scopes: Vec<Scope>) -> Vec<(Scope, Plan)> {
    let suppliers = AtomicUsize::new(scopes.iter().filter(|scope| matches!(scope, Scope::Proxmox(_))).count());
    let apply = |reconciler: Reconciler| async {
        let scope = reconciler.scope.clone();
        let is_supplier = matches!(scope, Scope::Proxmox(_));
        let awaits_supplies = || !is_supplier && suppliers.load(Relaxed) > 0;
        let plan = converge(reconciler, input, awaits_supplies).await;
        suppliers.fetch_sub(is_supplier.into(), Relaxed);
        (scope, plan)
    };
    join_all(reconcilers(context, scopes).map(apply)).await
}

/// Their first looks make one round.
fn reconcilers(context: &Arc<Context>, scopes: Vec<Scope>) -> impl Iterator<Item = Reconciler> {
    let read_cache = Arc::<ReadCache>::default();
    scopes.into_iter().map(move |scope| {
        let mut reconciler = Reconciler::new(scope, context.clone());
        reconciler.share_reads(read_cache.clone());
        reconciler
    })
}

/// A cluster may be waiting for a template or a network, for as long as `awaits_supplies`.
async fn converge(mut reconciler: Reconciler, input: &Input, awaits_supplies: impl Fn() -> bool) -> Plan {
    let mut moved = reconciler.tracker.steady();
    loop {
        let may_be_supplied = awaits_supplies();
        let mut plan = reconciler.observe_and_plan(input).await;
        give_up(&reconciler, &mut plan);
        reconciler.start_ready_steps(&plan, input);
        let is_ready =
            |change: &Change| change.wait().is_none_or(|wait| may_be_supplied && wait.on == Blocker::Dependency);
        if !reconciler.steps.is_idle() || plan.changes.iter().any(is_ready) {
            moved = reconciler.tracker.steady();
        } else if reconciler.tracker.steady() >= deadline(&reconciler, &plan, input, moved) {
            return plan;
        }
        let interval = if plan.has_errors() { reconciler.pause.min(SLOWEST) } else { SLOWEST };
        reconciler.wait_for_requeue(&plan, interval).await;
    }
}

fn give_up(reconciler: &Reconciler, plan: &mut Plan) {
    for change in plan.changes.iter_mut().filter(|change| change.wait().is_none()) {
        if let Some(error) = reconciler.tracker.failure(&change.key(), MAX_FAILURES) {
            plan.findings.push(Finding {
                object: change.object.clone(),
                kind: FindingKind::Failed,
                problem: Problem::new(error),
            });
            change.next = Blocker::Operator.because("it keeps failing");
        }
    }
}

/// Until when it is worth waiting, when there is nothing to do.
fn deadline(reconciler: &Reconciler, plan: &Plan, input: &Input, moved: Time) -> Time {
    let cluster = reconciler.scope.cluster(&input.desired);
    let policy = reconciler.scope.policy(&input.desired);
    let short = policy.map_or(Duration::ZERO, Policy::blip);
    let has_acted = reconciler.tracker.progressed.is_some();
    // Past every timeout, so that a rollout gets to record its halt.
    let components = cluster.iter().flat_map(|cluster| &cluster.components).map(|component| component.timeout);
    let timeouts = policy.iter().flat_map(|policy| [policy.health_timeout, policy.drain_timeout]).chain(components);
    let long = timeouts.max().map_or(Duration::ZERO, |longest| longest + short + SLOWEST * 2);
    let waits_for = |blocker| plan.changes.iter().any(|change| change.wait().is_some_and(|wait| wait.on == blocker));
    let may_mend = waits_for(Blocker::Health) || plan.has(FindingKind::Unreadable) || plan.is_unhealthy;
    moved
        + match () {
            _ if plan.proxmox_unreachable => short * u32::from(has_acted),
            _ if waits_for(Blocker::Progress) => long,
            _ if plan.has(FindingKind::Halted) || !may_mend => Duration::ZERO,
            _ if has_acted => long,
            _ => short,
        }
}
