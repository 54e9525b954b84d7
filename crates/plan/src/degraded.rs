//! A cluster's health, which is a fact apart from whether it equals Git.

use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Blocker, CarriedState, Change, FindingKind, Health, LocalEtcd, Object, Plan,
};

use crate::bootstrap::EtcdState;
use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::node_vms;
use crate::rollout::LONGEST_BOOT;
use crate::view::ClusterView;

/// How long a new Node may take to pull and start its CNI.
const TIME_TO_START: Duration = Duration::from_secs(300);
/// How many reasons an alert gives.
const NAMED: usize = 5;

/// `changes` tell which nodes kedge is at work on.
pub fn report(view: &ClusterView, changes: &[Change], carried: &mut CarriedState) -> Plan {
    let ClusterView {
        cluster, context, ..
    } = view;
    if view.kubernetes().is_some_and(|kubernetes| {
        kubernetes
            .nodes
            .iter()
            .any(|kube| kube.ready || kube.has_had_cni)
    }) {
        carried.had_cni = Some(cluster.bundle_fingerprint.clone());
    }
    let had_cni = carried.had_cni.as_ref() == Some(&cluster.bundle_fingerprint);
    let has_lasted = context
        .unhealthy_since
        .is_some_and(|since| context.since(since) >= cluster.policy.alert_delay());
    // A rollout starts no alert. One that is repairing a node does not end the alert before it has
    // succeeded.
    let reasons = unhealthy_reasons(view, had_cni, |node| {
        view.is_stopped_for_maintenance(node) || (!has_lasted && is_in_rollout(view, node, changes))
    });
    let mut plan = Plan {
        is_unhealthy: !reasons.is_empty(),
        ..Plan::default()
    };
    // A person who asks is told what is seen now.
    if plan.is_unhealthy && (has_lasted || context.options.interactive) {
        let mut named = reasons[..reasons.len().min(NAMED)].join("; ");
        if reasons.len() > NAMED {
            named += &format!("; and {} more", reasons.len() - NAMED);
        }
        let is_full = view
            .observed
            .etcd
            .known()
            .is_some_and(|etcd| etcd.alarms.iter().any(|alarm| alarm == "NOSPACE"));
        let hint = if view.is_etcd_only_full() && view.can_make_room_in_etcd() {
            "etcd is out of space, and takes no writes until kedge has defragmented it and cleared the alarm".to_owned()
        } else if is_full {
            format!(
                "etcd is out of space, and no defrag would make room: raise `cluster.etcd.extraArgs.quota-backend-bytes` in Git; then, with `kedge talosconfig {}`, apply that with `talosctl patch machineconfig` and reboot, one control plane after another; kedge then clears the alarm",
                cluster.name
            )
        } else {
            let is_left_out = |node: &ManagedNode| {
                matches!(node.local_etcd(), Some(LocalEtcd::Unhealthy(_)))
                    && view.etcd_state == EtcdState::Available
            };
            let replace = view.control_planes().find(is_left_out).map(|node| {
                format!(
                    "; if {0} came back from a backup made before it last joined etcd, run `kedge replace {0}`",
                    node.name()
                )
            });
            format!(
                "`kedge talosconfig {0}` and `kedge kubeconfig {0}` let you look closer{1}",
                cluster.name,
                replace.unwrap_or_default()
            )
        };
        let problem = Problem::new(format!("it is degraded: {named}")).hint(hint);
        plan.find(
            FindingKind::Degraded,
            Object::Cluster(cluster.name.clone()),
            problem,
        );
    }
    plan
}

/// kedge is at work on the node, or has alerted on its halt. Work that waits for a person excuses
/// nothing.
fn is_in_rollout<'a>(view: &ClusterView<'a>, node: &ManagedNode<'a>, changes: &[Change]) -> bool {
    if view.standing_halt(node).is_some() {
        return true;
    }
    if node.mark.claim.is_none() && node.mark.unverified.is_none() && node.mark.halt.is_none() {
        return false;
    }
    let own: Vec<_> = changes
        .iter()
        .filter(|change| change.object == node.object())
        .collect();
    // A pause does not stop a reboot that is under way.
    let attempt = node.attempt();
    if own
        .iter()
        .any(|change| change.blocker() == Some(Blocker::Paused))
        && attempt.is_some_and(|attempt| view.context.elapsed(attempt.at) < LONGEST_BOOT)
    {
        return true;
    }
    let stalled = [
        Blocker::Approval,
        Blocker::Window,
        Blocker::Operator,
        Blocker::Paused,
        Blocker::Observing,
        Blocker::Cluster,
    ];
    !own.is_empty()
        && own.iter().all(|change| {
            change
                .blocker()
                .is_none_or(|blocker| !stalled.contains(&blocker))
        })
}

fn unhealthy_reasons<'a>(
    view: &ClusterView<'a>,
    had_cni: bool,
    is_excused: impl Fn(&ManagedNode<'a>) -> bool,
) -> Vec<String> {
    let mut reasons = Vec::new();
    let joined: Vec<_> = view
        .managed_nodes()
        .filter(|node| node.mark.joined && !node.mark.leaving)
        .collect();
    if view.etcd_state == EtcdState::NotBootstrapped
        || (joined.is_empty() && view.etcd_state != EtcdState::DataLost)
    {
        return reasons;
    }
    // With under three control planes, the one in a rollout takes etcd and the API along.
    let control_planes: Vec<_> = view
        .control_planes()
        .filter(ManagedNode::has_joined)
        .collect();
    let unread = view
        .cluster
        .control_planes()
        .filter(|spec| view.is_down_with_its_host(spec))
        .count();
    if control_planes.len() + unread < 3 && (unread > 0 || control_planes.iter().any(&is_excused)) {
        return reasons;
    }
    // A Kubernetes upgrade restarts something on every node, and has its own timeout.
    let is_upgrading = view.context.stepped_within(
        &(Object::Kubernetes, Action::Upgrade),
        view.cluster.policy.health_timeout,
    );
    for node in &joined {
        if is_excused(node) || (is_upgrading && node.talos().is_some()) {
            continue;
        }
        let registered = node.kube.and_then(|kube| kube.registered);
        let is_new = registered.is_some_and(|time| view.context.elapsed(time) < TIME_TO_START);
        if let Err(unhealthy) = view.known_health(node, had_cni && !is_new) {
            reasons.push(unhealthy.to_string());
        }
    }
    for (spec, status) in &view.nodes {
        if matches!(status, VmStatus::Missing) && node_vms::was_lost(view, spec) {
            reasons.push(format!("the VM of {} is gone", spec.name));
        }
    }
    if let Some(kube) = view.unread_node_outside_git() {
        reasons.push(Health::VmUnreadable(kube.name.clone()).to_string());
    }
    match view.observed.etcd.known() {
        Some(etcd) => {
            reasons.extend(
                etcd.alarms
                    .iter()
                    .map(|alarm| Health::EtcdAlarm(alarm.clone()).to_string()),
            );
            if view.kubernetes().is_none() && !is_upgrading {
                reasons.push("the Kubernetes API does not answer".into());
            }
        }
        // Without the control planes' VMs, nobody has been asked.
        None if view.unreadable_vm().is_some() => {}
        None => reasons.push("etcd has no healthy member".into()),
    }
    reasons
}
