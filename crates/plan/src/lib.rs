//! The only code that decides. From Git, live state and the context it lists every change, and for
//! each either the next step or what it waits for. It has no I/O and no clock.
//!
//! Start at [`cluster`]. A node's rollout is the `match` in `rollout/mod.rs`, and the safety checks
//! are in `checks.rs`.

mod adoption;
mod bootstrap;
mod checks;
mod chores;
mod components;
mod consent;
mod contract;
mod defragment;
mod degraded;
mod diff;
mod disk_growth;
mod disk_moves;
mod guest;
mod ha;
mod health;
mod identity;
mod join;
mod kubernetes;
mod lost_quorum;
mod maintenance;
mod manifests;
mod members;
mod node;
mod node_vms;
mod own_vms;
mod preview;
mod queue;
mod release;
mod removal;
mod rollout;
mod running_versions;
mod shared;
mod snapshots;
mod staging;
mod stale_members;
mod status;
mod topology;
mod versions;
mod view;

use bootstrap::EtcdState;
pub use consent::hold_without_lease;
use diff::NodeDiff;
use guest::Provisioner;
use ha::HaPlanner;
use kedge_base::problem::Problem;
use kedge_model::{
    CarriedState, Change, Cluster, Desired, Machine, Observed, Plan, PlanContext, Role,
};
use own_vms::OwnVms;
pub use preview::preview;
pub use queue::give_up;
pub use shared::plan as shared;
use staging::Staging;
use view::ClusterView;

/// Plans one cluster.
pub fn cluster(
    desired: &Desired,
    cluster: &Cluster,
    observed: &Observed,
    context: PlanContext,
) -> Plan {
    let leased = with_leased_endpoint(cluster, observed);
    let cluster = leased.as_ref().unwrap_or(cluster);
    let provisioner = cluster
        .proxmox
        .as_ref()
        .map(|proxmox| Provisioner::new(desired, proxmox, &observed.proxmox_state));
    let mut view = ClusterView::new(cluster, observed, provisioner.as_ref(), context);
    let mut carried = context.record.carried.clone();
    if context.options.release.is_some() {
        return Plan {
            carried,
            ..release::of_cluster(&view)
        };
    }

    let mut plan = status::report(&view);
    plan.bootstrapped = view.etcd_state == EtcdState::Available
        && view.managed_nodes().any(|node| node.has_joined());
    let is_endpoint_unknown = leased.is_none() && is_endpoint_unknown(&view);
    let blocker = if is_endpoint_unknown {
        Some(Plan::default())
    } else {
        identity::refuse(&view)
            .or_else(|| adoption::plan(&view))
            .or_else(|| lost_quorum::plan(&view))
    };
    let is_blocked = blocker.is_some();
    match blocker {
        Some(part) => {
            plan.append(part);
            plan.unread.extend(plan.targets.keys().cloned());
            view.staging = Staging::of(desired, &view, None);
        }
        None => plan.append(changes(desired, &mut view, &mut carried)),
    }
    plan.append(snapshots::plan(&view, &mut carried));
    plan.append(chores::report_orders(&view));

    consent::enforce(&mut plan, &cluster.policy, &context);
    view.staging.enforce(&mut plan);
    chores::hold_what_is_not_ordered(&view, &mut plan);
    plan.append(degraded::report(&view, &plan.changes, &mut carried));
    if !is_blocked {
        plan.rollout = rollout::progress::follow(&view, &plan, &mut carried);
        let mut stale_taints = Plan::default();
        stale_taints
            .changes
            .extend(rollout::soft_taint::steer(&view, &mut plan));
        consent::enforce(&mut stale_taints, &cluster.policy, &context);
        plan.append(stale_taints);
        queue::finalize(&mut plan, &context);
    }
    status::set_phases(&mut plan);
    plan.requeue_at = queue::requeue_at(&plan, &cluster.policy, &context);
    staging::standing::publish(desired, &view, &mut plan, &mut carried);
    plan.versions = running_versions::of(&view);
    plan.stage = desired.stage_order(cluster).0;
    Plan { carried, ..plan }
}

/// Of the changes that go through the queue and are ready, the first in this order goes first.
fn changes(desired: &Desired, view: &mut ClusterView, carried: &mut CarriedState) -> Plan {
    let mut plan = Plan::default();
    match versions::upgrade_order(view) {
        Ok(order) => view.upgrade_order = Some(order),
        Err(refusal) => plan.findings.push(*refusal),
    }
    let mut diffs: Vec<_> = view
        .declared()
        .map(|(spec, node)| NodeDiff::of(view, spec, node))
        .collect();
    let (remembered, halts) = rollout::broken_node::track(view, &diffs);
    if let Some(broken) = remembered.as_ref().filter(|_| halts) {
        view.broken_node = Some(broken.clone());
        plan.append(rollout::broken_node::report(broken));
    }
    carried.broken_node = remembered;
    view.staging = Staging::of(desired, view, Some(&mut diffs));
    let view = &*view;
    let mut last = Plan::default();

    if let Some(provisioner) = view.provisioner {
        let ha = HaPlanner::of_cluster(view, provisioner);
        plan.append(node_vms::plan(view, provisioner, &ha.misplaced()));
        plan.append(ha.plan(&plan.changes));
        let vms = OwnVms::of_cluster(view, provisioner);
        let mut moves = maintenance::plan(&vms, &ha, carried);
        last = disk_moves::plan(&vms);
        // A migration that keeps failing must not keep the queue from everything else.
        let has_failed = |change: &mut Change| view.context.step_error(&change.key()).is_some();
        last.changes
            .extend(moves.changes.extract_if(.., has_failed));
        plan.append(moves);
    }
    plan.append(join::plan(view));
    plan.append(bootstrap::plan(view));
    plan.append(topology::plan(view));
    plan.append(view.report_empty_checks());
    plan.append(removal::plan(view));
    plan.append(stale_members::plan(view));
    plan.append(contract::plan(view));
    plan.append(rollout::config::plan(view, &diffs));
    plan.append(rollout::plan(view, &diffs, carried));
    plan.append(rollout::chores::plan(view, &diffs));
    plan.append(chores::repair::plan(view));
    plan.append(kubernetes::plan(view, &plan.changes));
    plan.append(manifests::plan(view, &diffs, carried));
    plan.append(components::plan(view, &plan.changes));
    plan.append(last);
    let mut etcd = defragment::plan(view);
    // Whatever is ahead in the queue may need a write to Kubernetes, which a full etcd refuses.
    if view.is_etcd_only_full() {
        plan.changes.splice(..0, etcd.changes.drain(..));
    }
    plan.append(etcd);
    chores::replace::follow(view, &mut plan, carried);
    plan
}

/// For a cluster whose Proxmox cannot be read.
pub fn without_proxmox(cluster: &Cluster, problem: Problem, context: PlanContext) -> Plan {
    let proxmox = cluster.proxmox.as_ref().map_or("", |proxmox| &proxmox.name);
    let mut plan = Plan {
        standing: staging::standing::unread(cluster, &context),
        carried: context.record.carried.clone(),
        ..Plan::without_proxmox(proxmox, problem)
    };
    plan.append(snapshots::plan_unobserved(cluster, &context));
    plan.requeue_at = queue::requeue_at(&plan, &cluster.policy, &context);
    plan
}

/// A lone control plane on DHCP is the cluster's endpoint, so its lease goes into every config.
fn with_leased_endpoint(cluster: &Cluster, observed: &Observed) -> Option<Cluster> {
    if !cluster.awaits_lease() {
        return None;
    }
    let marks = observed
        .vms
        .values()
        .filter_map(|vm| vm.known()?.mark.as_ref());
    let mut control_planes =
        marks.filter(|mark| mark.is_of(cluster) && mark.role == Role::ControlPlane);
    Some(cluster.leased(control_planes.find_map(|mark| mark.ip)?))
}

/// The VM whose mark has that lease cannot be read, so no running node's config can be compared.
fn is_endpoint_unknown(view: &ClusterView) -> bool {
    view.cluster.awaits_lease()
        && view.unreadable_vm().is_some()
        && view
            .observed
            .machines
            .values()
            .any(|machine| matches!(machine, Machine::Configured(_)))
}
