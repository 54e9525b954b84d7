//! What is said of a cluster besides its changes: each node's state, what could not be read, and warnings.

use std::time::Duration;

use super::bootstrap::Life;
use super::facts::{Facts, Member, Standing};
use super::guest::{self, settings};
use kedge_base::problem::Problem;
use kedge_model::*;

const EXPIRY_WARNING: Duration = Duration::from_secs(90 * 86_400);

pub fn report(facts: &Facts, plan: &mut Plan) {
    let cluster = facts.cluster;
    for (node, standing) in &facts.slots {
        let talos = Object::Node(node.name.clone());
        let vm = node.vm.as_ref().map_or_else(|| talos.clone(), Guest::object);
        plan.targets.extend(node.vm.iter().map(|guest| (vm.clone(), settings::immediate_digest(guest))));
        plan.targets.insert(talos.clone(), facts.target(node));
        let member = match standing {
            Standing::Ours(member) => Some(member),
            _ => facts.unmarked.iter().find(|(own, _)| own.name == node.name).map(|(_, member)| member),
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
            Standing::Ours(member) => state(facts, member),
        };
        if member.is_none_or(|member| member.talos().is_none()) {
            plan.unread.extend([talos, Object::Kubernetes]);
        }
        plan.nodes.push(summary(&node.name, node.role, node.vm.as_ref().map(|guest| guest.vmid), member, state));
    }
    for leaver in &facts.leavers {
        plan.nodes.push(summary(leaver.name(), leaver.mark.role, leaver.mark.vmid, Some(leaver), "not in Git"));
    }
    facts.members().for_each(|member| report_member(facts, &member, plan));
    report_services(facts, plan);
    for (name, expiry) in cluster.expiries.iter().filter(|(_, expiry)| *expiry < facts.controls.now + EXPIRY_WARNING) {
        let problem = Problem::new(format!("the {name} CA expires on {}", expiry.format("%Y-%m-%d")));
        let hint = "kedge does not rotate CAs: build a new cluster before that day";
        plan.find(FindingKind::Notice, Object::Cluster(cluster.name.clone()), problem.hint(hint));
    }
}

fn state(facts: &Facts, member: &Member) -> &'static str {
    match member.machine {
        _ if facts.halt_of(member).is_some() => "halted",
        _ if member.mark.claim.is_some() => "rolling",
        Some(Machine::Configured(_)) if member.mark.unverified.is_some() => "rolling",
        None => "stopped",
        Some(Machine::Maintenance { .. }) => "in maintenance mode",
        Some(Machine::Foreign) => "in conflict",
        Some(_) if !member.mark.joined => "joining",
        Some(Machine::Silent(_)) => "unreachable",
        Some(Machine::Configured(_)) if facts.ailment(member).is_some() => "not ready",
        Some(Machine::Configured(_)) => "ready",
    }
}

fn summary(name: &str, role: Role, vmid: Option<VmId>, member: Option<&Member>, state: &str) -> NodeSummary {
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

fn report_member<'a>(facts: &Facts<'a>, member: &Member<'a>, plan: &mut Plan) {
    if let Some(vmid) = member.mark.vmid {
        let object = Object::Vm { node: member.name().to_owned(), vmid };
        match member.vm.filter(|vm| vm.is_stub() && !vm.cloning) {
            Some(stub) => plan.find(FindingKind::Notice, object, guest::conflict(stub)),
            None => guest::report_held(member.held(), object, plan),
        }
    }
    if let Some(halt) = facts.halt_of(member) {
        let hint = "revert the commit; or mend the cause, then run `kedge resume` or `kedge apply --resume`";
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
        Some(Machine::Silent(why)) if is_expected_up => {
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

fn report_services(facts: &Facts, plan: &mut Plan) {
    let is_rolling = |member: Member| member.mark.claim.is_some() || member.mark.unverified.is_some();
    let at_rest = !facts.members().any(is_rolling) && facts.control_planes().any(|member| member.mark.joined);
    // A member that says what ails it has been read.
    let is_silent = facts.control_planes().all(|member| member.local_etcd().is_none());
    match (&facts.observed.etcd, &facts.observed.kubernetes) {
        (Seen::Unknown(why), _) if at_rest && is_silent && facts.life == Life::Unwell => {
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
