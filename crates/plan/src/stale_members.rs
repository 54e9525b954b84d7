//! What a node leaves in etcd and Kubernetes when it loses its VM or its data, or ran under another
//! name.

use std::net::Ipv4Addr;

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, Chore, EtcdMember, EtcdStep, Field, Health, KubeNode,
    KubernetesState, KubernetesStep, Machine, Next, NodeAt, Object, Plan, REMOVAL_TARGET, Role,
    Seen, Wait,
};

use crate::chores::is_ordered;
use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::view::ClusterView;
use crate::{members, removal};

/// A node that Git does not declare may have been joined by hand, so it is only offered for removal
/// while it is down.
pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    let (Some(kubernetes), Some(etcd)) = (view.kubernetes(), view.observed.etcd.known()) else {
        return plan;
    };
    let declared = view
        .cluster
        .nodes
        .iter()
        .map(|spec| (spec.name.as_str(), spec.ip));
    let known: Vec<_> = declared
        .chain(view.managed_nodes().map(|node| (node.name(), node.mark.ip)))
        .collect();
    let is_known = |name: &str, addresses: &[_]| {
        known
            .iter()
            .any(|(own, ip)| *own == name || ip.is_some_and(|ip| addresses.contains(&ip)))
    };
    let matched: Vec<_> = view
        .cluster
        .control_planes()
        .filter_map(|spec| view.etcd_member_of(spec))
        .chain(
            view.control_planes()
                .filter_map(|node| view.etcd_member(&node)),
        )
        .map(|member| member.id)
        .collect();
    let members: Vec<_> = etcd
        .members
        .iter()
        .filter(|member| {
            !member.learner
                && !matched.contains(&member.id)
                && !is_known(&member.name, &member.addresses)
        })
        .collect();

    for kube in kubernetes.nodes.iter().filter(|kube| !kube.ready) {
        let addresses = if view.is_former_name(kube) {
            &[]
        } else {
            &kube.addresses[..]
        };
        if !is_known(&kube.name, addresses) && !is_of_a_declared_node(view, kube) {
            let member = members
                .iter()
                .copied()
                .find(|member| member.name == kube.name);
            plan_undeclared(
                view,
                &kube.name,
                member,
                Some((kubernetes, kube)),
                &mut plan,
            );
        }
    }
    for member in members {
        let is_its = |kube: &KubeNode| {
            kube.name == member.name
                || kube
                    .addresses
                    .iter()
                    .any(|ip| member.addresses.contains(ip))
        };
        if !kubernetes.nodes.iter().any(is_its) {
            plan_undeclared(view, &member.name, Some(member), None, &mut plan);
        }
    }
    plan
}

/// Under a host name of its own, and with a second NIC, a Node shows neither the name nor the
/// address that Git gives it.
fn is_of_a_declared_node(view: &ClusterView, kube: &KubeNode) -> bool {
    view.managed_nodes()
        .any(|node| node.kube.is_some_and(|own| own.name == kube.name))
        || view
            .cluster
            .nodes
            .iter()
            .any(|spec| members::is_host_name_of(spec, &kube.name))
}

/// The etcd member goes first, then the Node object.
fn plan_undeclared(
    view: &ClusterView,
    name: &str,
    member: Option<&EtcdMember>,
    kube: Option<(&KubernetesState, &KubeNode)>,
    plan: &mut Plan,
) {
    let pods = removal::bare_pods(kube.map(|(_, kube)| kube), plan);
    let next = match (member, kube) {
        (Some(member), _) => remove_member(view, member),
        (None, Some(_)) if pods.is_none() => Err(Health::PodsUnreadable.into()),
        (None, Some((kubernetes, kube))) => {
            Ok(KubernetesStep::DeleteNode(NodeAt::of(kubernetes, kube)).into())
        }
        (None, None) => return,
    };
    let pods = pods.unwrap_or_default();
    let mut fields = Vec::new();
    if let Some(member) = member {
        fields.push(Field::removed("etcd member", format!("{:x}", member.id)));
    }
    if kube.is_some() {
        fields.push(Field::removed("Node object", name));
    }
    fields.extend(removal::pod_fields(&pods));
    let last_boot = kube.map_or("", |(_, kube)| &kube.boot_id);
    let agreed = [&view.cluster.name, REMOVAL_TARGET, name, last_boot]
        .into_iter()
        .chain(pods.iter().map(String::as_str));
    let approval = Approval::new(agreed)
        .required_because("Git does not declare it, and someone may have joined it by hand")
        .skipping_window();
    let object = Object::Node(name.to_owned());
    plan.note_refusal(&object, &next);
    plan.changes.push(
        Change::destructive(object, Action::Remove, fields, next, Some(approval))
            .caused_by(Cause::Commit),
    );
}

/// A control plane that has lost its VM or its data cannot join while its old member is listed.
pub fn of_lost_control_planes(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    for (spec, status) in view
        .nodes
        .iter()
        .filter(|(spec, _)| spec.role == Role::ControlPlane)
    {
        let Some(member) = view.etcd_member_of(spec) else {
            continue;
        };
        let is_lost = match status {
            VmStatus::Missing => true,
            // Its replacement takes the member out.
            VmStatus::Ours(node) if is_ordered(view.context.options, node, Chore::Replace) => false,
            VmStatus::Ours(node) => has_lost_its_data(node, member),
            _ => false,
        };
        if !is_lost {
            continue;
        }
        let next = remove_member(view, member);
        let object = Object::Node(spec.name.clone());
        plan.note_refusal(&object, &next);
        let id = format!("{:x}", member.id);
        let approval =
            Approval::new([&view.cluster.name, "replace", &spec.name, &id]).skipping_window();
        let fields = vec![Field::removed("stale etcd member", id)];
        let change = Change::destructive(object, Action::Replace, fields, next, Some(approval));
        plan.changes.push(change.caused_by(Cause::Drift));
    }
    plan
}

fn has_lost_its_data(node: &ManagedNode, member: &EtcdMember) -> bool {
    match node.machine {
        Some(Machine::Maintenance { .. }) => true,
        Some(Machine::Configured(talos)) => {
            node.mark.joined && !member.learner && matches!(talos.etcd, Seen::Absent)
        }
        _ => false,
    }
}

/// For a member that cannot leave by itself.
pub fn remove_member(view: &ClusterView, member: &EtcdMember) -> Next {
    check_quorum_holds_without(view, member)?;
    let voters = voters_besides(view, member);
    let through = *voters.first().ok_or(Health::EtcdUnavailable)?;
    Ok(EtcdStep::RemoveEtcdMember {
        through,
        id: member.id,
        voters,
    }
    .into())
}

fn voters_besides(view: &ClusterView, member: &EtcdMember) -> Vec<Ipv4Addr> {
    view.control_planes()
        .filter(|node| node.etcd_voter_id().is_some_and(|id| id != member.id))
        .map(|node| node.address())
        .collect()
}

pub fn check_quorum_holds_without(view: &ClusterView, leaving: &EtcdMember) -> Result<(), Wait> {
    let staying = view
        .etcd_members()
        .iter()
        .filter(|member| !member.learner && member.id != leaving.id)
        .count();
    let healthy = voters_besides(view, leaving).len();
    if healthy > staying / 2 {
        return Ok(());
    }
    let message = format!(
        "without it, etcd would have {healthy} healthy of {staying} members, and no quorum"
    );
    Err(Problem::new(message)
        .hint("fix or add the other control planes first")
        .into())
}
