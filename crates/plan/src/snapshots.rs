//! Scheduled etcd snapshots. They need only Talos, so they are planned whatever else cannot be.

use super::view::ClusterView;
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(view: &ClusterView, plan: &mut Plan) {
    let joined = view.control_planes().filter(|member| member.mark.joined);
    let addresses: Vec<_> = joined.filter_map(|member| member.mark.ip).collect();
    if !addresses.is_empty() && view.unknown().is_none() {
        plan.carried.control_planes = addresses.clone();
    }
    let next = match view.any_voter() {
        Some(voter) => Step::Snapshot { from: vec![voter] }.into(),
        None if !view.context.was_bootstrapped => return,
        None if addresses.is_empty() || view.unknown().is_some() => by_address(view.cluster, plan),
        None => Blocker::Health.because("etcd does not answer"),
    };
    schedule(view.cluster, &view.context, next, plan);
}

/// While nothing is known of the cluster's VMs.
pub fn plan_unobserved(cluster: &Cluster, context: &PlanContext, plan: &mut Plan) {
    if context.was_bootstrapped {
        schedule(cluster, context, by_address(cluster, plan), plan);
    }
}

/// Only this cluster's nodes have its certificates, so an address that is out of date does no harm.
fn by_address(cluster: &Cluster, plan: &Plan) -> Next {
    let mut from = plan.carried.control_planes.clone();
    let declared = cluster.control_planes().filter_map(|node| node.ip);
    from.extend(declared.filter(|address| !plan.carried.control_planes.contains(address)));
    Step::Snapshot { from }.into()
}

fn schedule(cluster: &Cluster, context: &PlanContext, next: Next, plan: &mut Plan) {
    let Some(schedule) = cluster.policy.snapshots.schedule.as_ref().filter(|_| !context.options.interactive) else {
        return;
    };
    let last = context.snapshots.newest_scheduled;
    if last.is_some_and(|last| schedule.next_after(last).is_none_or(|next| context.now < next)) {
        return;
    }
    let change = Change::safe(Object::Etcd, Action::Snapshot, Vec::new(), next).caused_by(Cause::Commit);
    if context.age(&change.key()) > cluster.policy.health_timeout {
        let last = last
            .map_or("none has been taken".into(), |last| format!("the last is of {}", last.format("%Y-%m-%d %H:%MZ")));
        let step_error = context.step_error(&change.key()).map(|step_error| step_error.reason.clone());
        let why = change.wait().map(|wait| wait.reason.clone()).or(step_error);
        let problem = Problem { hint: why, ..Problem::new(format!("a scheduled snapshot is overdue; {last}")) };
        plan.find(FindingKind::Overdue, Object::Etcd, problem);
    }
    plan.changes.push(change);
}
