//! A cluster's health, which is a fact apart from whether it equals Git.

use std::time::Duration;

use super::bootstrap::Life;
use super::facts::{Facts, Member, Standing};
use super::vm;
use kedge_base::problem::Problem;
use kedge_model::*;

/// How long a new Node may take to pull and start its CNI.
const TIME_TO_START: Duration = Duration::from_secs(300);
const NAMED: usize = 5;

pub fn report(facts: &Facts, plan: &mut Plan) {
    let (cluster, controls) = (facts.cluster, &facts.controls);
    let has_had_cni = |kubernetes: &Kubernetes| kubernetes.nodes.iter().any(|node| node.ready || node.has_had_cni);
    if facts.kubernetes().is_some_and(has_had_cni) {
        plan.memory.had_cni = Some(cluster.bundle_fingerprint.clone());
    }
    let has_cni = plan.memory.had_cni.as_ref() == Some(&cluster.bundle_fingerprint);
    let has_lasted = controls.unhealthy_since.is_some_and(|since| controls.since(since) >= cluster.policy.blip());
    // A rollout starts no alert. One that is repairing a node does not end the alert before it has succeeded.
    let ailments = ailments(facts, has_cni, |member| !has_lasted && is_in_rollout(facts, member, &plan.changes));
    plan.is_unhealthy = !ailments.is_empty();
    // A person who asks is told what is seen now.
    if plan.is_unhealthy && (has_lasted || controls.orders.attended) {
        let mut named = ailments[..ailments.len().min(NAMED)].join("; ");
        if ailments.len() > NAMED {
            named += &format!("; and {} more", ailments.len() - NAMED);
        }
        let hint = format!("`kedge talosconfig {0}` and `kedge kubeconfig {0}` let you look closer", cluster.name);
        let problem = Problem::new(format!("it is degraded: {named}")).hint(hint);
        plan.find(FindingKind::Degraded, Object::Cluster(cluster.name.clone()), problem);
    }
}

/// kedge is at work on the node, or has alerted on its halt. Work that waits for a person excuses nothing.
fn is_in_rollout<'a>(facts: &Facts<'a>, member: &Member<'a>, changes: &[Change]) -> bool {
    let mark = member.mark;
    if facts.halt_of(member).is_some() {
        return true;
    }
    if mark.claim.is_none() && mark.unverified.is_none() && mark.halt.is_none() {
        return false;
    }
    let own: Vec<_> = changes.iter().filter(|change| change.object == member.node_object()).collect();
    let stalled = [Blocker::Approval, Blocker::Window, Blocker::Person, Blocker::Paused, Blocker::Observing];
    !own.is_empty() && own.iter().all(|change| change.wait().is_none_or(|wait| !stalled.contains(&wait.on)))
}

/// A Kubernetes upgrade restarts something on every node, and has its own timeout.
fn is_upgrading(facts: &Facts) -> bool {
    let key = (Object::Kubernetes, Action::Upgrade);
    facts.controls.stepped_within(&key, facts.cluster.policy.health_timeout)
}

fn ailments<'a>(facts: &Facts<'a>, has_cni: bool, is_excused: impl Fn(&Member<'a>) -> bool) -> Vec<String> {
    let joined = || facts.members().filter(|member| member.mark.joined && !member.mark.leaving);
    if facts.life == Life::Unborn || (joined().next().is_none() && facts.life != Life::Lost) {
        return Vec::new();
    }
    // With under three control planes, the one in a rollout takes etcd and the API along.
    let control_planes: Vec<_> = facts.control_planes().filter(Member::counts).collect();
    if control_planes.len() < 3 && control_planes.iter().any(&is_excused) {
        return Vec::new();
    }
    let is_starting =
        |node: &KubeNode| node.registered.is_some_and(|time| facts.controls.elapsed(time) < TIME_TO_START);
    let is_restarting = |member: &Member| is_upgrading(facts) && member.talos().is_some();
    let mut found: Vec<_> = joined()
        .filter(|member| !is_excused(member) && !is_restarting(member))
        .filter_map(|member| facts.known_ailment(&member, has_cni && !member.kube.is_some_and(is_starting)))
        .collect();
    let lost = facts.slots.iter().filter(|(node, it)| matches!(it, Standing::Missing) && vm::was_lost(facts, node));
    found.extend(lost.map(|(node, _)| format!("the VM of {} is gone", node.name)));
    match (&facts.observed.etcd, &facts.observed.kubernetes) {
        (Seen::Known(etcd), kubernetes) => {
            found.extend(etcd.alarms.iter().map(|alarm| format!("etcd has the alarm {alarm}")));
            if kubernetes.known().is_none() && !is_upgrading(facts) {
                found.push("the Kubernetes API does not answer".into());
            }
        }
        // Without the control planes' VMs, nobody has been asked.
        _ if facts.unknown().is_some() => {}
        _ => found.push("etcd has no healthy member".into()),
    }
    found
}
