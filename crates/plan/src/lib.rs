//! The only code that decides. From Git, live state and the controls it lists every change, and for each either the
//! next step or what it waits for. It has no I/O and no clock.

mod adoption;
mod bootstrap;
mod broken_node;
mod components;
mod config;
mod consent;
mod degraded;
mod diff;
mod drain;
mod gates;
mod guest;
mod ha;
mod health;
mod identity;
mod join;
mod kubernetes;
mod manifests;
mod preview;
mod release;
mod removal;
mod roll;
mod shared;
mod snapshots;
mod stale_members;
mod status;
mod versions;
mod view;
mod vm;

pub use preview::preview;
pub use shared::plan as shared;
use view::ClusterView;

use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{
    Blocker, Cause, Cluster, Desired, Flapping, Machine, Next, Observed, Plan, PlanContext, Policy, Role,
};

pub fn cluster(desired: &Desired, cluster: &Cluster, observed: &Observed, context: PlanContext) -> Plan {
    let mut plan = Plan { carried: context.record.carried.clone(), ..Plan::default() };
    let marks = observed.vms.values().filter_map(|vm| vm.known()?.mark.as_ref());
    let mut leases =
        marks.filter(|mark| mark.is_of(cluster) && mark.role == Role::ControlPlane).filter_map(|mark| mark.ip);
    let leased = cluster.awaits_lease().then(|| leases.next()).flatten().map(|address| cluster.leased(address));
    let provisioner =
        cluster.proxmox.as_ref().map(|settings| guest::Provisioner::new(desired, settings, &observed.proxmox_state));
    let mut view = ClusterView::new(leased.as_ref().unwrap_or(cluster), observed, provisioner.as_ref(), context);
    // Without the address that they hold, no config can be compared.
    let endpoint_unknown = cluster.awaits_lease()
        && leased.is_none()
        && view.unknown().is_some()
        && observed.machines.values().any(|machine| matches!(machine, Machine::Configured(_)));
    if context.options.release.is_some() {
        release::of_cluster(&view, &mut plan);
        return plan;
    }
    status::report(&view, &mut plan);
    plan.bootstrapped =
        view.etcd_state == bootstrap::EtcdState::Available && view.members().any(|member| member.has_joined());
    if endpoint_unknown || !identity::holds(&view, &mut plan) || adoption::plan(&view, &mut plan) {
        plan.unread.extend(plan.targets.keys().cloned());
        snapshots::plan(&view, &mut plan);
        consent::enforce(&mut plan, &cluster.policy, &context);
        degraded::report(&view, &mut plan);
        plan.requeue_at = wake(&plan, &cluster.policy, &context);
        return plan;
    }
    view.upgrade_order = versions::upgrade_order(&view, &mut plan);
    let diffs: Vec<_> = view.declared().map(|(node, member)| diff::NodeDiff::of(&view, node, member)).collect();
    view.broken_node = broken_node::follow(&view, &diffs, &mut plan);

    if let Some(provisioner) = &provisioner {
        let ha_planner = ha::HaPlanner::of_cluster(&view, provisioner);
        vm::plan(&view, provisioner, &ha_planner.misplaced(), &mut plan);
        ha_planner.plan(&mut plan);
    }
    join::plan(&view, &mut plan);
    bootstrap::plan(&view, &mut plan);
    removal::plan(&view, &mut plan);
    stale_members::plan(&view, &mut plan);
    config::plan(&view, &diffs, &mut plan);
    roll::plan(&view, &diffs, &mut plan);
    kubernetes::plan(&view, &mut plan);
    manifests::plan(&view, &diffs, &mut plan);
    components::plan(&view, &mut plan);
    snapshots::plan(&view, &mut plan);

    consent::enforce(&mut plan, &cluster.policy, &context);
    degraded::report(&view, &mut plan);
    conclude(&mut plan, &cluster.policy, &context);
    plan
}

/// For a cluster whose Proxmox cannot be read.
pub fn without_proxmox(cluster: &Cluster, problem: Problem, context: PlanContext) -> Plan {
    let proxmox = cluster.proxmox.as_ref().map_or("", |settings| &settings.name);
    let mut plan = Plan { carried: context.record.carried.clone(), ..Plan::without_proxmox(proxmox, problem) };
    snapshots::plan_unobserved(cluster, &context, &mut plan);
    plan.requeue_at = wake(&plan, &cluster.policy, &context);
    plan
}

fn conclude(plan: &mut Plan, policy: &Policy, context: &PlanContext) {
    name_causes(plan, context);
    back_off(plan, context);
    take_turns(plan);
    plan.requeue_at = wake(plan, policy, context);
}

fn back_off(plan: &mut Plan, context: &PlanContext) {
    for change in plan.changes.iter_mut().filter(|change| change.wait().is_none()) {
        let flapping = context.flapping.get(&change.key()).filter(|flapping| flapping.goes_on_in(change));
        if let Some(time) = flapping.map(Flapping::next_try).filter(|time| context.now < *time) {
            let time = time.format("%H:%M:%SZ");
            change.next = Blocker::Flapping
                .because(format!("something keeps undoing it; the next try is at {time}, or after `kedge resume`"));
        }
    }
}

/// Each change in the queue has passed its gates on the assumption that it goes alone.
fn take_turns(plan: &mut Plan) {
    let mut ready = plan.changes.iter_mut().filter(|change| change.queued && matches!(change.next, Next::Ready(_)));
    if let Some(first) = ready.next().map(|change| change.object.clone()) {
        ready.for_each(|change| change.next = Blocker::Queued.because(format!("{first} goes first")));
    }
}

/// The first moment at which the clock alone changes this plan.
fn wake(plan: &Plan, policy: &Policy, context: &PlanContext) -> Option<Time> {
    let ends = plan.changes.iter().filter_map(|change| match change.wait()?.on {
        Blocker::Grace => Some(context.now + policy.grace.saturating_sub(context.age(&change.key()))),
        Blocker::Flapping => context.flapping.get(&change.key()).map(Flapping::next_try),
        Blocker::Window => policy.window.as_ref()?.start.next_after(context.now),
        _ => None,
    });
    ends.chain(policy.snapshots.schedule.as_ref().and_then(|schedule| schedule.next_after(context.now))).min()
}

/// A difference is drift if the object once equalled what Git still wants of it. An open change keeps its cause.
fn name_causes(plan: &mut Plan, context: &PlanContext) {
    let settled = &context.record.last_synced;
    for change in &mut plan.changes {
        change.cause = match (context.progress.get(&change.key()), settled.get(&change.object.to_string())) {
            (Some(progress), _) => progress.cause,
            _ if change.cause != Cause::Unknown => change.cause,
            (_, Some(target)) if plan.targets.get(&change.object) == Some(target) => Cause::Drift,
            _ if settled.is_empty() => Cause::Unknown,
            _ => Cause::Commit,
        };
    }
}
