//! What a node leaves in etcd and Kubernetes when its VM was gone before it left Git, or under a former name.

use super::gates::REMOVAL;
use super::removal;
use super::view::ClusterView;
use kedge_model::*;

/// A node that Git does not declare may have been joined by hand, so it is only offered for removal while it is down.
pub fn plan(view: &ClusterView, plan: &mut Plan) {
    let (Some(kubernetes), Some(etcd)) = (view.kubernetes(), view.observed.etcd.known()) else { return };
    let declared = view.cluster.nodes.iter().map(|node| (node.name.as_str(), node.ip));
    let known: Vec<_> = declared.chain(view.members().map(|member| (member.name(), member.mark.ip))).collect();
    let is_known = |name: &str, addresses: &[_]| {
        known.iter().any(|(own, ip)| *own == name || ip.is_some_and(|ip| addresses.contains(&ip)))
    };
    let node_named = |name: &str| kubernetes.nodes.iter().find(|node| node.name == name);

    let is_left_over =
        |node: &KubeNode| !is_known(&node.name, if view.is_former_name(node) { &[] } else { &node.addresses });
    let down = kubernetes.nodes.iter().filter(|node| !node.ready && is_left_over(node));
    let mut members: Vec<_> = etcd.members.iter().filter(|member| !is_known(&member.name, &member.addresses)).collect();
    members.retain(|member| !member.learner);
    let has_node = |member: &EtcdMember| {
        let mut addresses = kubernetes.nodes.iter().flat_map(|node| &node.addresses);
        node_named(&member.name).is_some() || addresses.any(|address| member.addresses.contains(address))
    };
    let nameless = members.iter().filter(|member| !has_node(member)).map(|member| &member.name);
    for name in down.map(|node| &node.name).chain(nameless) {
        let (object, node) = (Object::Node(name.clone()), node_named(name));
        let member = members.iter().find(|member| member.name == *name);
        let pods = removal::bare_pods(node, plan);
        let next = match (member.and_then(|member| Some((member, *member.addresses.first()?))), node) {
            (Some((member, address)), _) => removal::remove_stale_member(view, member, address)
                .unwrap_or_else(|problem| plan.refuse(object.clone(), problem)),
            (None, Some(_)) if pods.is_none() => Blocker::Health.because("its pods cannot be read"),
            (None, Some(node)) => Step::DeleteNode(NodeAt::of(kubernetes, node)).into(),
            (None, None) => continue,
        };
        let mut fields = Vec::from_iter(member.map(|member| Field::removed("etcd member", format!("{:x}", member.id))));
        fields.extend(node.map(|node| Field::removed("Node object", &node.name)));
        let pods = pods.unwrap_or_default();
        fields.extend(removal::pod_fields(&pods));
        let last_boot = node.map_or("", |node| &node.boot_id);
        let required_because = Some("Git does not declare it, and someone may have joined it by hand".into());
        let agreed = [&view.cluster.name, REMOVAL, name, last_boot].into_iter().chain(pods.iter().map(String::as_str));
        let approval = Approval { skips_window: true, required_because, ..Approval::new(agreed) };
        let change = Change::destructive(object, Action::Remove, fields, next, Some(approval));
        plan.changes.push(change.caused_by(Cause::Commit));
    }
}
