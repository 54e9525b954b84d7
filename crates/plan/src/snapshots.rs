//! When etcd is snapshotted. Scheduled snapshots need only Talos, so they are planned whatever else
//! cannot be.

use std::net::Ipv4Addr;
use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, CarriedState, Cause, Change, Cluster, EtcdStep, FindingKind, Health, Next, Object,
    Plan, PlanContext, Wait,
};

use crate::node::ManagedNode;
use crate::view::ClusterView;

/// A worker's claim reuses a snapshot that is younger than this.
const FRESH: Duration = Duration::from_secs(3600);

/// Where to take the snapshot that comes before a node is claimed. None if none is needed, or can
/// be had.
pub fn source_before_claim(view: &ClusterView, node: &ManagedNode) -> Option<Ipv4Addr> {
    let has_fresh_one = view
        .context
        .snapshots
        .newest
        .is_some_and(|time| view.context.elapsed(time) < FRESH);
    if has_fresh_one && !node.is_control_plane() {
        None
    } else {
        view.any_voter()
    }
}

pub fn plan(view: &ClusterView, carried: &mut CarriedState) -> Plan {
    let joined = view.control_planes().filter(|node| node.mark.joined);
    let addresses: Vec<_> = joined.filter_map(|node| node.mark.ip).collect();
    let knows_control_planes = !addresses.is_empty() && view.unreadable_vm().is_none();
    if knows_control_planes {
        carried.control_planes = addresses;
    }
    match view.any_voter() {
        Some(voter) => scheduled(
            view.cluster,
            &view.context,
            Ok(EtcdStep::Snapshot { from: vec![voter] }.into()),
        ),
        None if knows_control_planes && view.context.was_bootstrapped => scheduled(
            view.cluster,
            &view.context,
            Err(Health::EtcdUnavailable.into()),
        ),
        None => plan_unobserved(view.cluster, &view.context),
    }
}

/// While nothing is known of the cluster's VMs. Only this cluster's nodes have its certificates, so
/// an address that is out of date does no harm.
pub fn plan_unobserved(cluster: &Cluster, context: &PlanContext) -> Plan {
    if !context.was_bootstrapped {
        return Plan::default();
    }
    let last_known = &context.record.carried.control_planes;
    let declared = cluster
        .control_planes()
        .filter_map(|spec| spec.ip)
        .filter(|address| !last_known.contains(address));
    let from = last_known.iter().copied().chain(declared).collect();
    scheduled(cluster, context, Ok(EtcdStep::Snapshot { from }.into()))
}

fn scheduled(cluster: &Cluster, context: &PlanContext, next: Next) -> Plan {
    let mut plan = Plan::default();
    let Some(schedule) = &cluster.policy.snapshots.schedule else {
        return plan;
    };
    let last = context.snapshots.newest_scheduled;
    let is_due = last.is_none_or(|last| {
        schedule
            .next_after(last)
            .is_some_and(|due| due <= context.now)
    });
    if !is_due || context.options.interactive {
        return plan;
    }
    let change =
        Change::safe(Object::Etcd, Action::Snapshot, Vec::new(), next).caused_by(Cause::Commit);
    if context.age(&change.key()) > cluster.policy.health_timeout {
        let last = match last {
            Some(last) => format!("the last is of {}", last.format("%Y-%m-%d %H:%MZ")),
            None => "none has been taken".into(),
        };
        let error = context
            .step_error(&change.key())
            .map(|error| error.reason.clone());
        let why = change.wait().map(Wait::to_string).or(error);
        let problem = Problem {
            hint: why,
            ..Problem::new(format!("a scheduled snapshot is overdue; {last}"))
        };
        plan.find(FindingKind::Overdue, Object::Etcd, problem);
    }
    plan.changes.push(change);
    plan
}
