//! What a plan tells the other clusters.

use std::time::Duration;

use kedge_model::{
    Blocker, CarriedState, Change, Cluster, Desired, FleetRecord, Plan, PlanContext, StageStanding,
    Standing, Trial, TrialState, Wait,
};

use super::files::is_in_rollout;
use super::{gives_something_new, key_of, soak, subject, trials};
use crate::versions;
use crate::view::ClusterView;

/// Sets the plan's standing, and what the journal is to keep of it. It comes last, since it tells
/// which changes are about to begin.
pub fn publish(desired: &Desired, view: &ClusterView, plan: &mut Plan, carried: &mut CarriedState) {
    let ClusterView {
        cluster,
        context,
        staging,
        ..
    } = view;
    if desired.clusters.len() < 2 {
        return;
    }
    let unread_nodes = view
        .unreadable_vm()
        .map(|spec| format!("the VM of {} cannot be read", spec.name));
    let mut standing = Standing {
        is_current: true,
        trials: staging.trials.clone(),
        unread_components: unread_components(view),
        unread_nodes,
        stalled: stalled(plan),
        stage: None,
    };
    for trial in &standing.trials {
        if let TrialState::Halted(at) = trial.state {
            plan.halts.insert(at);
        }
    }
    carried.fleet = FleetRecord {
        taken: staging.uptake.taken(view),
        trials: standing.trials.clone(),
        wanted: trials::wanted(cluster),
        ..FleetRecord::default()
    };
    let beginning = plan.changes.iter().filter_map(|it| beginning(view, it));
    standing.trials.extend(beginning);

    if let Some(longest) = desired.longest_soak_in(cluster) {
        let stage = stage(view, plan, &standing, longest);
        carried.fleet.soak = soak::stored(&stage, context, longest);
        let soaks = desired.clusters.values().map(|later| later.policy.soak);
        let end = soak::next_end(&stage, soaks.filter(|soak| *soak <= longest));
        plan.requeue_at = plan.requeue_at.into_iter().chain(end).min();
        standing.stage = Some(stage);
    }
    plan.standing = standing;
}

/// For a cluster whose Proxmox cannot be read.
pub fn unread(cluster: &Cluster, context: &PlanContext) -> Standing {
    let why = "its Proxmox cannot be read".to_owned();
    Standing {
        is_current: true,
        trials: context.record.carried.fleet.trials.clone(),
        unread_nodes: Some(why.clone()),
        unread_components: Some(why.clone()),
        stalled: None,
        stage: Some(soak::unread(cluster, context, why)),
    }
}

/// A change has its turn from the plan that lets it begin, since its mark shows only later.
fn beginning(view: &ClusterView, change: &Change) -> Option<Trial> {
    let key = key_of(change);
    let candidate = view.staging.candidates.get(&key)?;
    let progress = view.context.progress.get(&change.key());
    let has_begun = (change.next.is_ok() && gives_something_new(change))
        || progress.is_some_and(|progress| progress.under_way);
    let state = if candidate.is_proven || candidate.subjects.is_empty() {
        return None;
    } else if has_begun {
        TrialState::First
    } else if view.staging.next_in_line.contains(&key) {
        TrialState::Next
    } else {
        return None;
    };
    Some(Trial {
        cluster: view.cluster.name.clone(),
        object: change.object.to_string(),
        subjects: Some(subject::keys(&candidate.subjects)),
        state,
    })
}

fn unread_components(view: &ClusterView) -> Option<String> {
    let has_run = view.unreadable_vm().is_some() || view.managed_nodes().any(|it| it.mark.joined);
    let unread = view.staging.unread_component.as_ref().filter(|_| has_run)?;
    Some(format!("its component {unread} cannot be read"))
}

/// The first wait that only time or a person ends.
fn stalled(plan: &Plan) -> Option<String> {
    let stalls = [
        Blocker::Window,
        Blocker::Approval,
        Blocker::Operator,
        Blocker::Paused,
        Blocker::Observing,
    ];
    let mut waits = plan.changes.iter().filter_map(Change::wait);
    let wait = waits.find(|wait| stalls.contains(&wait.blocker()));
    wait.map(Wait::to_string)
}

fn stage(view: &ClusterView, plan: &Plan, standing: &Standing, longest: Duration) -> StageStanding {
    let ClusterView {
        cluster, context, ..
    } = view;
    if let Some(why) = sickness(view, plan) {
        return soak::unhealthy(context, why);
    }
    // A rollout may take the API down, and has its own timeout.
    let unread_components = standing
        .unread_components
        .clone()
        .filter(|_| !is_rolling(view));
    if let Some(why) = standing.unread_nodes.clone().or(unread_components) {
        return soak::unread(cluster, context, why);
    }
    if !view.staging.is_compared {
        return soak::unread(cluster, context, "it cannot be compared with Git".into());
    }
    if !view.managed_nodes().any(|node| node.mark.joined) {
        return soak::unhealthy(context, "it has not been built".into());
    }
    soak::healthy(view, &view.staging.uptake, longest)
}

fn is_rolling(view: &ClusterView) -> bool {
    versions::is_upgrade_under_way(view) || view.managed_nodes().any(|node| is_in_rollout(&node))
}

fn sickness(view: &ClusterView, plan: &Plan) -> Option<String> {
    if let Err(halted) = view.check_not_halted() {
        return Some(halted.to_string());
    }
    if plan.is_unhealthy {
        return Some("it is not healthy".into());
    }
    if is_rolling(view) {
        return None;
    }
    if let Err(failing) = view.check_policy_checks_pass() {
        return Some(failing.to_string());
    }
    view.staging.unhealthy_component.clone()
}
