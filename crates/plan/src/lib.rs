//! The only code that decides. From Git, live state and the context it lists every change, and for
//! each either the next step or what it waits for. It has no I/O and no clock.
//!
//! Start at [`cluster`]. A node's rollout is the `match` in `rollout/mod.rs`, and the safety checks
//! are in `checks.rs`.

mod adoption;
mod bootstrap;
mod checks;
mod components;
mod consent;
mod contract;
mod degraded;
mod diff;
mod disk_growth;
mod guest;
mod ha;
mod health;
mod identity;
mod join;
mod kubernetes;
mod manifests;
mod members;
mod node;
mod node_vms;
mod preview;
mod queue;
mod release;
mod removal;
mod rollout;
mod shared;
mod snapshots;
mod stale_members;
mod status;
mod versions;
mod view;

use bootstrap::EtcdState;
use diff::NodeDiff;
use guest::Provisioner;
use ha::HaPlanner;
use kedge_base::problem::Problem;
use kedge_model::{CarriedState, Cluster, Desired, Machine, Observed, Plan, PlanContext, Role};
pub use preview::preview;
pub use queue::give_up;
pub use shared::plan as shared;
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
        identity::refuse(&view).or_else(|| adoption::plan(&view))
    };
    let is_blocked = blocker.is_some();
    match blocker {
        Some(part) => {
            plan.append(part);
            plan.unread.extend(plan.targets.keys().cloned());
        }
        None => plan.append(changes(&mut view, &mut carried)),
    }
    plan.append(snapshots::plan(&view, &mut carried));

    consent::enforce(&mut plan, &cluster.policy, &context);
    plan.append(degraded::report(&view, &plan.changes, &mut carried));
    if !is_blocked {
        queue::finalize(&mut plan, &context);
    }
    status::set_phases(&mut plan);
    plan.requeue_at = queue::requeue_at(&plan, &cluster.policy, &context);
    Plan { carried, ..plan }
}

/// Of the changes that go through the queue and are ready, the first in this order goes first.
fn changes(view: &mut ClusterView, carried: &mut CarriedState) -> Plan {
    let mut plan = Plan::default();
    match versions::upgrade_order(view) {
        Ok(order) => view.upgrade_order = Some(order),
        Err(refusal) => plan.findings.push(*refusal),
    }
    let diffs: Vec<_> = view
        .declared()
        .map(|(spec, node)| NodeDiff::of(view, spec, node))
        .collect();
    let (remembered, halts) = rollout::broken_node::track(view, &diffs);
    if let Some(broken) = remembered.as_ref().filter(|_| halts) {
        view.broken_node = Some(broken.clone());
        plan.append(rollout::broken_node::report(broken));
    }
    carried.broken_node = remembered;
    let view = &*view;

    if let Some(provisioner) = view.provisioner {
        let ha = HaPlanner::of_cluster(view, provisioner);
        plan.append(node_vms::plan(view, provisioner, &ha.misplaced()));
        plan.append(ha.plan(&plan.changes));
    }
    plan.append(join::plan(view));
    plan.append(bootstrap::plan(view));
    plan.append(removal::plan(view));
    plan.append(stale_members::plan(view));
    plan.append(contract::plan(view));
    plan.append(rollout::config::plan(view, &diffs));
    plan.append(rollout::plan(view, &diffs));
    plan.append(kubernetes::plan(view, &plan.changes));
    plan.append(manifests::plan(view, &diffs, carried));
    plan.append(components::plan(view, &plan.changes));
    plan
}

/// For a cluster whose Proxmox cannot be read.
pub fn without_proxmox(cluster: &Cluster, problem: Problem, context: PlanContext) -> Plan {
    let proxmox = cluster.proxmox.as_ref().map_or("", |proxmox| &proxmox.name);
    let mut plan = Plan {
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
