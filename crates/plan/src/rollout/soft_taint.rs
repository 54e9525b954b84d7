//! Steers evicted pods away from the nodes that are yet to reboot, so that each pod moves once.
//!
//! A cordon brings the taint to them, and takes it off its own node. No record is kept: a taint that
//! the plan no longer calls for is taken off, whoever left it.

use std::collections::BTreeSet;

use kedge_model::{
    Action, Blocker, Cause, Change, Field, KubernetesStep, Object, Plan, SOFT_TAINT, Step,
};

use super::{QUEUED, progress};
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// For a plan to which consent has been applied. Gives the change that takes stale taints off.
pub fn steer(view: &ClusterView, plan: &mut Plan) -> Option<Change> {
    let is_stuck = progress::is_stuck(plan);
    let queued = plan.changes.iter().filter(|change| {
        !is_stuck
            && change.phase == Some(QUEUED)
            && progress::is_reboot(change)
            // Nothing is written under a pause, and afterwards the rollout goes on.
            && (progress::is_moving(change) || change.blocker() == Some(Blocker::Paused))
    });
    let queued = BTreeSet::from_iter(queued.filter_map(|change| change.object.node()));
    let mut pending = Vec::new();
    let mut with_pods = BTreeSet::new();
    for (spec, node) in view.declared() {
        if let Some(kube) = node.kube
            && (queued.contains(node.name()) || node.mark.claim.is_some())
            && (!node.is_control_plane() || spec.config.admits_workloads())
        {
            with_pods.insert(&kube.name);
            if node.mark.claim.is_none() {
                pending.push(kube);
            }
        }
    }
    for change in &mut plan.changes {
        if let Ok(Step::Kubernetes(KubernetesStep::Cordon { node, to_taint, .. })) =
            &mut change.next
            && with_pods.contains(&node.name)
        {
            let untainted = pending.iter().filter(|kube| !kube.has_soft_taint);
            *to_taint = untainted.map(|kube| kube.name.clone()).collect();
        }
    }
    let is_about_to_drain = |node: &ManagedNode| {
        node.mark.claim.is_some() && node.mark.halt.is_none() && node.is_ready()
    };
    let mut kept = BTreeSet::from_iter(pending.iter().map(|kube| &kube.name));
    kept.extend(
        view.managed_nodes()
            .filter(is_about_to_drain)
            .filter_map(|node| Some(&node.kube?.name)),
    );
    untaint(view, &kept)
}

/// Of every Node but those that are `kept`.
pub fn untaint(view: &ClusterView, kept: &BTreeSet<&String>) -> Option<Change> {
    let kubernetes = view.kubernetes()?;
    let stale = kubernetes
        .nodes
        .iter()
        .filter(|it| it.has_soft_taint && !kept.contains(&it.name));
    let nodes = Vec::from_iter(stale.map(|it| it.name.clone()));
    if nodes.is_empty() {
        return None;
    }
    let fields = vec![Field::removed(
        format!("taint {SOFT_TAINT}"),
        nodes.join(", "),
    )];
    let step = KubernetesStep::Untaint {
        server: kubernetes.server,
        nodes,
    };
    let object = Object::Cluster(view.cluster.name.clone());
    Some(Change::safe(object, Action::Label, fields, Ok(step.into())).caused_by(Cause::Commit))
}
