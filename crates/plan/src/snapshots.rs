//! Scheduled etcd snapshots. They need only Talos, so they are planned whatever else cannot be.

use super::facts::Facts;
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let joined = facts.control_planes().filter(|member| member.mark.joined);
    let addresses: Vec<_> = joined.filter_map(|member| member.mark.ip).collect();
    if !addresses.is_empty() && facts.unknown().is_none() {
        plan.memory.control_planes = addresses.clone();
    }
    let next = match facts.any_voter() {
        Some(voter) => Step::Snapshot { from: vec![voter] }.into(),
        None if !facts.controls.was_bootstrapped => return,
        None if addresses.is_empty() || facts.unknown().is_some() => by_address(facts.cluster, plan),
        None => Blocker::Health.because("etcd does not answer"),
    };
    schedule(facts.cluster, &facts.controls, next, plan);
}

/// While nothing is known of the cluster's VMs.
pub fn plan_unobserved(cluster: &Cluster, controls: &Controls, plan: &mut Plan) {
    if controls.was_bootstrapped {
        schedule(cluster, controls, by_address(cluster, plan), plan);
    }
}

/// Only this cluster's nodes have its certificates, so an address that is out of date does no harm.
fn by_address(cluster: &Cluster, plan: &Plan) -> Next {
    let mut from = plan.memory.control_planes.clone();
    let declared = cluster.control_planes().filter_map(|node| node.ip);
    from.extend(declared.filter(|address| !plan.memory.control_planes.contains(address)));
    Step::Snapshot { from }.into()
}

fn schedule(cluster: &Cluster, controls: &Controls, next: Next, plan: &mut Plan) {
    let Some(schedule) = cluster.policy.snapshots.schedule.as_ref().filter(|_| !controls.orders.attended) else {
        return;
    };
    let last = controls.snapshots.newest_scheduled;
    if last.is_some_and(|last| schedule.next_after(last).is_none_or(|next| controls.now < next)) {
        return;
    }
    let change = Change::safe(Object::Etcd, Action::Snapshot, Vec::new(), next).caused_by(Cause::Commit);
    if controls.age(&change.key()) > cluster.policy.health_timeout {
        let last = last
            .map_or("none has been taken".into(), |last| format!("the last is of {}", last.format("%Y-%m-%d %H:%MZ")));
        let setback = controls.setback(&change.key()).map(|setback| setback.reason.clone());
        let why = change.wait().map(|wait| wait.reason.clone()).or(setback);
        let problem = Problem { hint: why, ..Problem::new(format!("a scheduled snapshot is overdue; {last}")) };
        plan.find(FindingKind::Overdue, Object::Etcd, problem);
    }
    plan.changes.push(change);
}
