//! A cluster's health, which is a fact apart from whether it equals Git.

use std::time::Duration;

use super::bootstrap::EtcdState;
use super::view::{ClusterView, ManagedNode, Standing};
use super::vm;
use kedge_base::problem::Problem;
use kedge_model::*;

/// How long a new Node may take to pull and start its CNI.
const TIME_TO_START: Duration = Duration::from_secs(300);
const NAMED: usize = 5;

pub fn report(view: &ClusterView, plan: &mut Plan) {
    let (cluster, context) = (view.cluster, &view.context);
    let has_had_cni = |kubernetes: &KubernetesState| kubernetes.nodes.iter().any(|node| node.ready || node.has_had_cni);
    if view.kubernetes().is_some_and(has_had_cni) {
        plan.carried.had_cni = Some(cluster.bundle_fingerprint.clone());
    }
    let has_cni = plan.carried.had_cni.as_ref() == Some(&cluster.bundle_fingerprint);
    let has_lasted = context.unhealthy_since.is_some_and(|since| context.since(since) >= cluster.policy.blip());
    // A rollout starts no alert. One that is repairing a node does not end the alert before it has succeeded.
    let unhealthy_reasons =
        unhealthy_reasons(view, has_cni, |member| !has_lasted && is_in_rollout(view, member, &plan.changes));
    plan.is_unhealthy = !unhealthy_reasons.is_empty();
    // A person who asks is told what is seen now.
    if plan.is_unhealthy && (has_lasted || context.options.interactive) {
        let mut named = unhealthy_reasons[..unhealthy_reasons.len().min(NAMED)].join("; ");
        if unhealthy_reasons.len() > NAMED {
            named += &format!("; and {} more", unhealthy_reasons.len() - NAMED);
        }
        let hint = format!("`kedge talosconfig {0}` and `kedge kubeconfig {0}` let you look closer", cluster.name);
        let problem = Problem::new(format!("it is degraded: {named}")).hint(hint);
        plan.find(FindingKind::Degraded, Object::Cluster(cluster.name.clone()), problem);
    }
}

/// kedge is at work on the node, or has alerted on its halt. Work that waits for a person excuses nothing.
fn is_in_rollout<'a>(view: &ClusterView<'a>, member: &ManagedNode<'a>, changes: &[Change]) -> bool {
    let mark = member.mark;
    if view.halt_of(member).is_some() {
        return true;
    }
    if mark.claim.is_none() && mark.unverified.is_none() && mark.halt.is_none() {
        return false;
    }
    let own: Vec<_> = changes.iter().filter(|change| change.object == member.node_object()).collect();
    let stalled = [Blocker::Approval, Blocker::Window, Blocker::Operator, Blocker::Paused, Blocker::Observing];
    !own.is_empty() && own.iter().all(|change| change.wait().is_none_or(|wait| !stalled.contains(&wait.on)))
}

/// A Kubernetes upgrade restarts something on every node, and has its own timeout.
fn is_upgrading(view: &ClusterView) -> bool {
    let key = (Object::Kubernetes, Action::Upgrade);
    view.context.stepped_within(&key, view.cluster.policy.health_timeout)
}

fn unhealthy_reasons<'a>(
    view: &ClusterView<'a>,
    has_cni: bool,
    is_excused: impl Fn(&ManagedNode<'a>) -> bool,
) -> Vec<String> {
    let joined = || view.members().filter(|member| member.mark.joined && !member.mark.leaving);
    if view.etcd_state == EtcdState::NotBootstrapped
        || (joined().next().is_none() && view.etcd_state != EtcdState::DataLost)
    {
        return Vec::new();
    }
    // With under three control planes, the one in a rollout takes etcd and the API along.
    let control_planes: Vec<_> = view.control_planes().filter(ManagedNode::has_joined).collect();
    if control_planes.len() < 3 && control_planes.iter().any(&is_excused) {
        return Vec::new();
    }
    let is_starting = |node: &KubeNode| node.registered.is_some_and(|time| view.context.elapsed(time) < TIME_TO_START);
    let is_restarting = |member: &ManagedNode| is_upgrading(view) && member.talos().is_some();
    let mut found: Vec<_> = joined()
        .filter(|member| !is_excused(member) && !is_restarting(member))
        .filter_map(|member| view.known_ailment(&member, has_cni && !member.kube.is_some_and(is_starting)))
        .collect();
    let lost = view.nodes.iter().filter(|(node, it)| matches!(it, Standing::Missing) && vm::was_lost(view, node));
    found.extend(lost.map(|(node, _)| format!("the VM of {} is gone", node.name)));
    match (&view.observed.etcd, &view.observed.kubernetes) {
        (Seen::Known(etcd), kubernetes) => {
            found.extend(etcd.alarms.iter().map(|alarm| format!("etcd has the alarm {alarm}")));
            if kubernetes.known().is_none() && !is_upgrading(view) {
                found.push("the Kubernetes API does not answer".into());
            }
        }
        // Without the control planes' VMs, nobody has been asked.
        _ if view.unknown().is_some() => {}
        _ => found.push("etcd has no healthy member".into()),
    }
    found
}
