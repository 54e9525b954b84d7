//! `plan` and `apply`: the loop run once, for a person who is waiting.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;

use super::fleet::Idlers;
use super::{Context, Input, ReadCache, Reconciler, SLOWEST_WHILE_BUSY};
use kedge_base::Time;
use kedge_model::{Blocker, Change, Countdown, FindingKind, Plan, Policy, Scope, Wait};

/// One more than a rollout's own attempts, so that it gets to record its halt.
const MAX_FAILURES: u32 = 4;

pub async fn plan(context: &Arc<Context>, input: &Input, scopes: Vec<Scope>) -> Vec<(Scope, Plan)> {
    let first = |mut reconciler: Reconciler| async move {
        let plan = reconciler.observe_and_plan(input).await;
        (reconciler, plan)
    };
    // By then every cluster has been read.
    let second = |(mut reconciler, mut plan): (Reconciler, Plan)| async move {
        if plan.waits_on_clusters().next().is_some() {
            plan = reconciler.observe_and_plan(input).await;
        }
        (reconciler.scope, plan)
    };
    let plans = join_all(reconcilers(context, scopes).map(first)).await;
    join_all(plans.into_iter().map(second)).await
}

/// Lifts the halts that stand now, and none that comes later.
pub async fn resume(context: &Arc<Context>, input: &mut Input) {
    let plans = plan(context, input, input.scopes()).await;
    input
        .options
        .lifted
        .extend(plans.into_iter().flat_map(|(_, plan)| plan.halts));
}

/// Goes on while anything can move by itself, and gives what remains.
pub async fn apply(
    context: &Arc<Context>,
    input: &Input,
    scopes: Vec<Scope>,
) -> Vec<(Scope, Plan)> {
    let shared_workers = AtomicUsize::new(
        scopes
            .iter()
            .filter(|scope| matches!(scope, Scope::Proxmox(_)))
            .count(),
    );
    let idlers = Idlers::of(&scopes);
    let apply = |reconciler: Reconciler| async {
        let scope = reconciler.scope.clone();
        let is_shared = matches!(scope, Scope::Proxmox(_));
        let awaits_shared = || !is_shared && shared_workers.load(Relaxed) > 0;
        let plan = converge(reconciler, input, &idlers, awaits_shared).await;
        idlers.leave(&scope);
        shared_workers.fetch_sub(is_shared.into(), Relaxed);
        (scope, plan)
    };
    join_all(reconcilers(context, scopes).map(apply)).await
}

/// Their first passes share their reads of Proxmox's lists.
fn reconcilers(context: &Arc<Context>, scopes: Vec<Scope>) -> impl Iterator<Item = Reconciler> {
    let read_cache = Arc::<ReadCache>::default();
    scopes.into_iter().map(move |scope| {
        let mut reconciler = Reconciler::new(scope, context.clone());
        reconciler.share_reads(read_cache.clone());
        reconciler
    })
}

/// A cluster may be waiting for a template or a network, for as long as `awaits_shared`.
async fn converge(
    mut reconciler: Reconciler,
    input: &Input,
    idlers: &Idlers,
    awaits_shared: impl Fn() -> bool,
) -> Plan {
    let mut last_progress = reconciler.tracker.monotonic_now();
    let mut was_held = false;
    loop {
        let is_shared_at_work = awaits_shared();
        let mut plan = reconciler.observe_and_plan(input).await;
        kedge_plan::give_up(&mut plan, |key| {
            reconciler.tracker.lasting_error(key, MAX_FAILURES)
        });
        reconciler.start_ready_steps(&plan, input);
        idlers.set_idle_at(&reconciler.scope, None);
        let is_ready = |change: &Change| {
            change
                .blocker()
                .is_none_or(|blocker| is_shared_at_work && blocker == Blocker::Dependency)
        };
        // The time that it has waited for another cluster counts against none of its own timeouts.
        let is_held = plan.waits_on_clusters().next().is_some();
        let is_released = was_held && !is_held;
        was_held = is_held;
        if is_released || !reconciler.steps.is_idle() || plan.changes.iter().any(is_ready) {
            last_progress = reconciler.tracker.monotonic_now();
        } else if reconciler.tracker.monotonic_now()
            >= deadline(&reconciler, &plan, input, last_progress)
        {
            idlers.set_idle_at(&reconciler.scope, Some(reconciler.known_revision));
            if !is_held || idlers.is_idle(&reconciler.context.board) {
                return plan;
            }
        }
        let interval = if plan.has_errors() {
            reconciler.poll_delay().min(SLOWEST_WHILE_BUSY)
        } else {
            SLOWEST_WHILE_BUSY
        };
        reconciler.wait_for_requeue(&plan, interval).await;
    }
}

/// Until when it is worth waiting, when there is nothing to do.
fn deadline(reconciler: &Reconciler, plan: &Plan, input: &Input, last_progress: Time) -> Time {
    let cluster = reconciler.scope.cluster(&input.desired);
    let policy = reconciler.scope.policy(&input.desired);
    let short = policy.map_or(Duration::ZERO, Policy::alert_delay);
    let has_acted = reconciler.tracker.progressed.is_some();
    // Past every timeout, so that a rollout gets to record its halt.
    let components = cluster
        .iter()
        .flat_map(|cluster| &cluster.components)
        .map(|component| component.timeout);
    let timeouts = policy
        .iter()
        .flat_map(|policy| [policy.health_timeout, policy.drain_timeout])
        .chain(components);
    let long = timeouts.max().map_or(Duration::ZERO, |longest| {
        longest + short + SLOWEST_WHILE_BUSY * 2
    });
    let waits_for = |blocker| {
        plan.changes
            .iter()
            .any(|change| change.blocker() == Some(blocker))
    };
    let awaits_lease = waits_for(Blocker::Lease)
        && (input.leases.as_ref()).is_some_and(|leases| leases.wants_to_write());
    let may_recover = awaits_lease
        || waits_for(Blocker::Health)
        || plan.has(FindingKind::Unreadable)
        || plan.is_unhealthy;
    if plan.proxmox_unreachable {
        return if has_acted {
            last_progress + short
        } else {
            last_progress
        };
    }
    // A node that is down is given some time to come up, and then its change begins.
    let is_counting_down =
        |change: &Change| change.wait().and_then(Wait::countdown) == Some(Countdown::Repair);
    if waits_for(Blocker::Progress) || plan.changes.iter().any(is_counting_down) {
        return last_progress + long;
    }
    if plan.has(FindingKind::Halted) || !may_recover {
        return last_progress;
    }
    last_progress + if has_acted { long } else { short }
}
