//! What is said of a cluster besides its changes: each node's state, what could not be read, and warnings.

use std::time::Duration;

use super::bootstrap::EtcdState;
use super::guest::{self, settings};
use super::view::{ClusterView, ManagedNode, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

const EXPIRY_WARNING: Duration = Duration::from_secs(90 * 86_400);

pub fn report(view: &ClusterView, plan: &mut Plan) {
    let cluster = view.cluster;
    for (node, standing) in &view.nodes {
        let talos = Object::Node(node.name.clone());
        let vm = node.vm.as_ref().map_or_else(|| talos.clone(), VmSpec::object);
        plan.targets.extend(node.vm.iter().map(|guest| (vm.clone(), settings::immediate_digest(guest))));
        plan.targets.insert(talos.clone(), view.target(node));
        let member = match standing {
            Standing::Ours(member) => Some(member),
            _ => view.unmarked.iter().find(|(own, _)| own.name == node.name).map(|(_, member)| member),
        };
        let state = match standing {
            Standing::Foreign(_) if member.is_some() => "not adopted",
            Standing::Unknown(why) => {
                plan.find(FindingKind::Unreadable, vm.clone(), (*why).clone());
                plan.unread.insert(vm);
                "unknown"
            }
            Standing::Foreign(live) => {
                plan.find(FindingKind::Refused, vm.clone(), guest::conflict(live));
                plan.unread.insert(vm);
                "in conflict"
            }
            Standing::Missing => "missing",
            Standing::Cloning => "cloning",
            Standing::Leaving => continue,
            Standing::Ours(member) => state(view, member),
        };
        if member.is_none_or(|member| member.talos().is_none()) {
            plan.unread.extend([talos, Object::Kubernetes]);
        }
        plan.nodes.push(summary(&node.name, node.role, node.vm.as_ref().map(|guest| guest.vmid), member, state));
    }
    for removed in &view.removed_nodes {
        plan.nodes.push(summary(removed.name(), removed.mark.role, removed.mark.vmid, Some(removed), "not in Git"));
    }
    view.members().for_each(|member| report_member(view, &member, plan));
    report_services(view, plan);
    for (name, expiry) in cluster.expiries.iter().filter(|(_, expiry)| *expiry < view.context.now + EXPIRY_WARNING) {
        let problem = Problem::new(format!("the {name} CA expires on {}", expiry.format("%Y-%m-%d")));
        let hint = "kedge does not rotate CAs: build a new cluster before that day";
        plan.find(FindingKind::Notice, Object::Cluster(cluster.name.clone()), problem.hint(hint));
    }
}

fn state(view: &ClusterView, member: &ManagedNode) -> &'static str {
    match member.machine {
        _ if view.halt_of(member).is_some() => "halted",
        _ if member.mark.claim.is_some() => "rolling",
        Some(Machine::Configured(_)) if member.mark.unverified.is_some() => "rolling",
        None => "stopped",
        Some(Machine::Maintenance { .. }) => "in maintenance mode",
        Some(Machine::Foreign) => "in conflict",
        Some(_) if !member.mark.joined => "joining",
        Some(Machine::Unreachable(_)) => "unreachable",
        Some(Machine::Configured(_)) if view.unhealthy_reason(member).is_some() => "not ready",
        Some(Machine::Configured(_)) => "ready",
    }
}

fn summary(name: &str, role: Role, vmid: Option<VmId>, member: Option<&ManagedNode>, state: &str) -> NodeSummary {
    NodeSummary {
        name: name.to_owned(),
        role,
        vmid,
        host: member.and_then(|member| member.vm).map(|vm| vm.host.clone()),
        address: member.and_then(|member| member.mark.ip),
        state: state.to_owned(),
        talos: member.and_then(|member| Some(member.talos()?.image.version.clone())),
        kubelet: member.and_then(|member| member.kube?.kubelet.clone()),
    }
}

fn report_member<'a>(view: &ClusterView<'a>, member: &ManagedNode<'a>, plan: &mut Plan) {
    if let Some(vmid) = member.mark.vmid {
        let object = Object::Vm { node: member.name().to_owned(), vmid };
        match member.vm.filter(|vm| vm.is_half_made() && !vm.cloning) {
            Some(stub) => plan.find(FindingKind::Notice, object, guest::conflict(stub)),
            None => guest::report_held(member.operator_hold(), object, plan),
        }
    }
    if let Some(halt) = view.halt_of(member) {
        let hint = "revert the commit; or fix the cause, then run `kedge resume` or `kedge apply --resume`";
        plan.halt(
            member.node_object(),
            halt.at,
            Problem::new(format!("the rollout halted: {}", halt.reason)).hint(hint),
        );
    }
    let is_unnamed = member.talos().is_some_and(|talos| talos.config.parsed.static_hostname().is_none());
    let stranger = member.kube.filter(|node| node.name.split('.').next() != Some(member.name()));
    if let Some(node) = stranger.filter(|_| is_unnamed && !member.is_misnamed) {
        let problem = Problem::new(format!("it runs under the host name `{}`", node.name));
        let hint = "if its VM had that name when it started, drain it and reboot it through Proxmox";
        plan.find(FindingKind::Notice, member.node_object(), problem.hint(hint));
    }
    let is_expected_up =
        member.mark.joined && member.mark.claim.is_none() && member.mark.unverified.is_none() && !member.mark.leaving;
    match member.machine {
        Some(Machine::Unreachable(why)) if is_expected_up => {
            let problem = Problem::new(format!("{} does not answer", member.address())).hint(&why.message);
            plan.find(FindingKind::Unreadable, member.node_object(), problem);
        }
        Some(Machine::Foreign) => {
            let problem =
                Problem::new(format!("the node at {} is not of this cluster, and is left alone", member.address()));
            plan.find(
                FindingKind::Refused,
                member.node_object(),
                problem.hint("look for another machine with this address"),
            );
        }
        _ => {}
    }
}

fn report_services(view: &ClusterView, plan: &mut Plan) {
    let is_rolling = |member: ManagedNode| member.mark.claim.is_some() || member.mark.unverified.is_some();
    let at_rest = !view.members().any(is_rolling) && view.control_planes().any(|member| member.mark.joined);
    // A member that says what ails it has been read.
    let is_unreachable = view.control_planes().all(|member| member.local_etcd().is_none());
    match (&view.observed.etcd, &view.observed.kubernetes) {
        (Seen::Unknown(why), _) if at_rest && is_unreachable && view.etcd_state == EtcdState::Unavailable => {
            plan.find(FindingKind::Unreadable, Object::Etcd, Problem::new("it does not answer").hint(&why.message));
        }
        (Seen::Known(_), Seen::Unknown(why)) if at_rest => {
            plan.find(
                FindingKind::Unreadable,
                Object::Kubernetes,
                Problem::new("its API does not answer").hint(&why.message),
            );
        }
        _ => {}
    }
}
