//! What is said of a cluster besides its changes: each node's state, what could not be read, and
//! warnings.

use std::collections::BTreeMap;
use std::time::Duration;

use kedge_base::problem::Problem;
use kedge_model::{FindingKind, Machine, NodeSpec, NodeSummary, Object, Plan, Role, Seen, VmId};

use crate::bootstrap::EtcdState;
use crate::guest::{self, VmStatus, settings};
use crate::node::ManagedNode;
use crate::versions;
use crate::view::{ClusterView, NodeStatus};

const EXPIRY_WARNING: Duration = Duration::from_secs(90 * 86_400);

pub fn report(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    for (spec, status) in &view.nodes {
        report_declared(view, spec, status, &mut plan);
    }
    for node in &view.removed_nodes {
        let is_replaced = node
            .mark
            .claim
            .as_ref()
            .is_some_and(|it| it.chore.is_some() && it.is_for_removal());
        plan.nodes.push(summary(
            node.name(),
            node.mark.role,
            node.mark.vmid,
            Some(node),
            if is_replaced { "rolling" } else { "not in Git" },
        ));
    }
    for node in view.managed_nodes() {
        report_node(view, &node, &mut plan);
    }
    report_shared_host_name(view, &mut plan);
    report_services(view, &mut plan);
    for (name, expiry) in &view.cluster.expiries {
        if *expiry < view.context.now + EXPIRY_WARNING {
            let problem = Problem::new(format!(
                "the {name} CA expires on {}",
                expiry.format("%Y-%m-%d")
            ));
            let hint = "kedge does not rotate CAs: build a new cluster before that day";
            plan.find(
                FindingKind::Notice,
                Object::Cluster(view.cluster.name.clone()),
                problem.hint(hint),
            );
        }
    }
    plan
}

/// Nodes with one host name take turns at one Node object, so that all but one look silent. Each
/// then keeps the others from being rolled.
fn report_shared_host_name(view: &ClusterView, plan: &mut Plan) {
    let has_no_node_of_this_boot = |node: &ManagedNode| {
        let both = node.talos().zip(node.kube);
        node.mark.claim.is_none()
            && both
                .is_some_and(|(talos, kube)| kube.is_unreachable && kube.boot_id != talos.boot_id)
    };
    let misnamed = view.managed_nodes().find(|node| node.is_misnamed);
    let Some(kube) = misnamed.and_then(|node| node.kube) else {
        return;
    };
    if !view
        .managed_nodes()
        .any(|node| has_no_node_of_this_boot(&node))
    {
        return;
    }
    let names: Vec<_> = view
        .managed_nodes()
        .filter(|node| {
            has_no_node_of_this_boot(node) || node.kube.is_some_and(|own| own.name == kube.name)
        })
        .map(|node| node.name())
        .collect();
    let problem = Problem::new(format!(
        "{} may share the host name `{}`",
        names.join(" and "),
        kube.name
    ));
    let hint = "if their VMs had that name when they started, reboot all but one through Proxmox, \
        one at a time; kedge rolls the last";
    plan.find(
        FindingKind::Notice,
        Object::Cluster(view.cluster.name.clone()),
        problem.hint(hint),
    );
}

/// Of a node that is due both a config and a reboot, the one that is under way gives the phase.
pub fn set_phases(plan: &mut Plan) {
    let mut phases = BTreeMap::new();
    for change in &plan.changes {
        if let (Some(node), Some(phase)) = (change.object.node(), change.phase) {
            let shown = phases.entry(node).or_insert(phase);
            if phase != crate::rollout::QUEUED {
                *shown = phase;
            }
        }
    }
    for node in &mut plan.nodes {
        node.phase = phases
            .get(node.name.as_str())
            .map(|phase| (*phase).to_owned());
    }
}

fn report_declared<'a>(
    view: &ClusterView<'a>,
    spec: &NodeSpec,
    status: &NodeStatus<'a>,
    plan: &mut Plan,
) {
    let object = Object::Node(spec.name.clone());
    plan.targets.insert(object.clone(), view.target(spec));
    let unmarked = view
        .unmarked
        .iter()
        .find(|(own, _)| own.name == spec.name)
        .map(|(_, node)| node);
    let node = status.ours().or(unmarked);
    if let Some(guest) = &spec.vm {
        plan.targets
            .insert(guest.object(), settings::immediate_digest(guest));
        guest::report_busy(guest, &view.observed.vms[&guest.vmid], &view.context, plan);
        if unmarked.is_none() && !view.is_down_with_its_host(spec) {
            guest::report_unusable(guest, &view.observed.vms[&guest.vmid], status, plan);
        }
    }
    let state = match status {
        VmStatus::Unreadable if view.is_down_with_its_host(spec) => "stopped",
        VmStatus::Unreadable => "unknown",
        VmStatus::Foreign(_) if unmarked.is_some() => "not adopted",
        VmStatus::Foreign(_) => "in conflict",
        VmStatus::Missing => "missing",
        VmStatus::Cloning => "cloning",
        VmStatus::BeingRemoved => return,
        VmStatus::Ours(node) => state(view, node),
    };
    if node.is_none_or(|node| node.talos().is_none()) {
        plan.unread.extend([object, Object::Kubernetes]);
    }
    plan.nodes.push(summary(
        &spec.name,
        spec.role,
        spec.vm.as_ref().map(|guest| guest.vmid),
        node,
        state,
    ));
}

fn state<'a>(view: &ClusterView<'a>, node: &ManagedNode<'a>) -> &'static str {
    match node.machine {
        _ if view.standing_halt(node).is_some() => "halted",
        None if view.is_stopped_for_maintenance(node) => "stopped",
        _ if node.mark.claim.is_some() => "rolling",
        Some(Machine::Configured(_)) if node.mark.unverified.is_some() => "rolling",
        None => "stopped",
        Some(Machine::Maintenance { .. }) => "in maintenance mode",
        Some(Machine::Foreign) if !view.is_changing_certificate(node) => "in conflict",
        Some(_) if !node.mark.joined => "joining",
        Some(Machine::Unreachable(_) | Machine::Foreign) => "unreachable",
        Some(Machine::Configured(_)) if view.confirmed_health(node).is_err() => "not ready",
        Some(Machine::Configured(_)) => "ready",
    }
}

fn summary(
    name: &str,
    role: Role,
    vmid: Option<VmId>,
    node: Option<&ManagedNode>,
    state: &str,
) -> NodeSummary {
    NodeSummary {
        name: name.to_owned(),
        role,
        vmid,
        host: node.and_then(|node| node.vm).map(|vm| vm.host.clone()),
        address: node.and_then(|node| node.mark.ip),
        state: state.to_owned(),
        phase: None,
        talos: node.and_then(|node| Some(node.talos()?.image.version.clone())),
        kubelet: node.and_then(|node| node.kube?.kubelet.clone()),
    }
}

fn report_node<'a>(view: &ClusterView<'a>, node: &ManagedNode<'a>, plan: &mut Plan) {
    let mark = node.mark;
    if let Some(vm) = node.vm {
        let object = Object::Vm {
            node: node.name().to_owned(),
            vmid: vm.vmid,
        };
        if vm.is_half_made() && vm.task.is_none() {
            plan.find(FindingKind::Notice, object, guest::conflict(vm));
        } else {
            guest::report_hold(&node.check_not_held(), vm, object, plan);
        }
    }
    if let Some(halt) = view.standing_halt(node) {
        let resume = "fix the cause, then run `kedge resume` or `kedge apply --resume`";
        let hint = match versions::release_left_for_good(view, node) {
            Some(earlier) => format!(
                "{resume}; a revert would be refused, since the cluster cannot go back to Talos {earlier}"
            ),
            None => format!("revert the commit; or {resume}"),
        };
        plan.halt(
            node.object(),
            halt.at,
            Problem::new(format!("the rollout halted: {}", halt.reason)).hint(hint),
        );
    }
    if let Some(kube) = node.kube
        && kube.name.split('.').next() != Some(node.name())
        && node
            .talos()
            .is_some_and(|talos| talos.config.parsed.static_hostname().is_none())
        && !node.is_misnamed
    {
        let problem = Problem::new(format!("it runs under the host name `{}`", kube.name));
        let hint =
            "if its VM had that name when it started, drain it and reboot it through Proxmox";
        plan.find(FindingKind::Notice, node.object(), problem.hint(hint));
    }
    report_agent_port(node, plan);
    let is_expected_up =
        mark.joined && mark.claim.is_none() && mark.unverified.is_none() && !mark.leaving;
    match node.machine {
        Some(Machine::Unreachable(why)) if is_expected_up => {
            let problem =
                Problem::new(format!("{} does not answer", node.address())).hint(&why.message);
            plan.find(FindingKind::Unreadable, node.object(), problem);
        }
        Some(Machine::Foreign) if !view.is_changing_certificate(node) => {
            let problem = Problem::new(format!(
                "the node at {} is not of this cluster, and is left alone",
                node.address()
            ));
            plan.find(
                FindingKind::Refused,
                node.object(),
                problem.hint("look for another machine with this address"),
            );
        }
        _ => {}
    }
}

fn report_agent_port(node: &ManagedNode, plan: &mut Plan) {
    let Some(talos) = node.talos() else { return };
    let hint = if talos.lacks_agent_port {
        "its next power cycle turns `agent` on"
    } else if !matches!(&talos.pending_services[..], [only] if only.waits_for_agent_port()) {
        return;
    } else if node.vm.is_some() {
        "take `agent: false` out of Git, or the extension out of its schematic"
    } else {
        "take the extension out of its schematic"
    };
    let problem = Problem::new(
        "its image has the QEMU guest agent, without whose port its boot never ends, and Talos reboots it every 70 minutes",
    );
    plan.find(FindingKind::Notice, node.object(), problem.hint(hint));
}

fn report_services(view: &ClusterView, plan: &mut Plan) {
    let is_rolling = view
        .managed_nodes()
        .any(|node| node.mark.claim.is_some() || node.mark.unverified.is_some());
    if is_rolling || !view.control_planes().any(|node| node.mark.joined) {
        return;
    }
    // A member that says why it is unhealthy has been read.
    let is_no_member_read = view
        .control_planes()
        .all(|node| node.local_etcd().is_none());
    match (&view.observed.etcd, &view.observed.kubernetes) {
        (Seen::Unknown(why), _)
            if is_no_member_read && view.etcd_state == EtcdState::Unavailable =>
        {
            plan.find(
                FindingKind::Unreadable,
                Object::Etcd,
                Problem::new("it does not answer").hint(&why.message),
            );
        }
        (Seen::Known(_), Seen::Unknown(why)) => {
            let problem = Problem::new("its API does not answer").hint(&why.message);
            plan.find(FindingKind::Unreadable, Object::Kubernetes, problem);
        }
        _ => {}
    }
}
