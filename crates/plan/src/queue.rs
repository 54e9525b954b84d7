//! What is decided over the whole list of changes: why each differs, which goes first, and when to
//! plan again.

use std::time::Duration;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    Cause, ChangeKey, Finding, FindingKind, KubernetesStep, Operator, Plan, PlanContext, Policy,
    Queued, Step, StepErrorKind, Wait,
};

pub fn finalize(plan: &mut Plan, context: &PlanContext) {
    assign_causes(plan, context);
    delay_flapping(plan, context);
    admit_first_ready(plan);
    note_budgets(plan, context);
}

fn note_budgets(plan: &mut Plan, context: &PlanContext) {
    for change in &mut plan.changes {
        if let Ok(Step::Kubernetes(KubernetesStep::Evict { .. })) = change.next {
            let error = context.step_error(&change.key());
            let refusal = error.filter(|error| error.kind == StepErrorKind::Budget);
            change.held_by_budget = refusal.map(|error| error.reason.clone());
        }
    }
}

/// A difference is drift if the object once equalled what Git still wants of it. An open change
/// keeps its cause.
fn assign_causes(plan: &mut Plan, context: &PlanContext) {
    let last_synced = &context.record.last_synced;
    for change in &mut plan.changes {
        if let Some(progress) = context.progress.get(&change.key()) {
            change.cause = progress.cause;
        } else if change.cause == Cause::Unknown && !last_synced.is_empty() {
            let synced = last_synced.get(&change.object.to_string());
            let is_same_target = synced.is_some() && synced == plan.targets.get(&change.object);
            change.cause = if is_same_target {
                Cause::Drift
            } else {
                Cause::Commit
            };
        }
    }
}

fn delay_flapping(plan: &mut Plan, context: &PlanContext) {
    for change in &mut plan.changes {
        if change.next.is_ok()
            && let Some(flapping) = context.flapping.get(&change.key())
            && flapping.recurs_in(change)
            && context.now < flapping.next_try()
        {
            change.next = Err(Wait::Flapping(flapping.next_try()));
        }
    }
}

/// Each change in the queue has passed its checks on the assumption that it goes alone.
fn admit_first_ready(plan: &mut Plan) {
    let mut ready = plan
        .changes
        .iter_mut()
        .filter(|change| change.uses_queue && change.next.is_ok());
    let Some(first) = ready.next() else { return };
    for change in ready {
        change.next = Err(Queued::Behind(first.object.to_string()).into());
    }
}

/// The first moment at which the clock alone changes this plan.
pub fn requeue_at(plan: &Plan, policy: &Policy, context: &PlanContext) -> Option<Time> {
    let ends = plan
        .changes
        .iter()
        .filter_map(|change| match change.wait()? {
            Wait::Grace(grace) => {
                Some(context.now + grace.saturating_sub(context.age(&change.key())))
            }
            Wait::Flapping(next_try) => Some(*next_try),
            // The earlier stage looks at that moment too, and may be slower.
            Wait::Cluster(wait) => Some(wait.until()?.max(context.now + Duration::from_secs(1))),
            Wait::Window(_) => policy.window.as_ref()?.start.next_after(context.now),
            _ => None,
        });
    let snapshot = policy
        .snapshots
        .schedule
        .as_ref()
        .and_then(|schedule| schedule.next_after(context.now));
    ends.chain(snapshot).min()
}

/// The daemon retries for ever, whereas `apply` stops at a change whose step keeps failing with the
/// error given.
pub fn give_up<'a>(plan: &mut Plan, lasting_error: impl Fn(&ChangeKey) -> Option<&'a str>) {
    for change in &mut plan.changes {
        if change.next.is_ok()
            && let Some(error) = lasting_error(&change.key())
        {
            let problem = Problem::new(error);
            plan.findings.push(Finding {
                object: change.object.clone(),
                kind: FindingKind::Failed,
                problem,
            });
            change.next = Err(Operator::KeepsFailing.into());
        }
    }
}
