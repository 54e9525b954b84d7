//! Work on a node that no commit asks for. A reboot goes through `rollout`, and a replacement
//! through `removal`, with all their checks. Here it is decided which is due.

pub mod repair;
pub mod replace;

use kedge_model::{Action, Chore, Object, Operator, OrderNews, Plan, RunOptions};

use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::view::{ClusterView, NodeStatus};

/// The instance of a VM that is missing, or of a node that has never told its boot.
pub const NONE: &str = "none";

/// The boot that it is on, or was last known to be.
pub fn last_boot<'a>(node: &ManagedNode<'a>) -> &'a str {
    let own = node.talos().map(|talos| talos.boot_id.as_str());
    let registered = node.kube.map(|kube| kube.boot_id.as_str());
    own.or(registered).unwrap_or(NONE)
}

/// Whether an order for this chore stands, and the node is still the one that it was given for.
pub fn is_ordered(options: &RunOptions, node: &ManagedNode, chore: Chore) -> bool {
    let Some(instance) = options.orders.instance(node.name(), chore) else {
        return false;
    };
    match chore {
        Chore::Reboot => node.talos().is_none_or(|talos| talos.boot_id == instance),
        Chore::Replace | Chore::Repair => node.vm_fingerprint() == instance,
    }
}

/// Tells each new order which boot or VM it is for, and each old one when that is gone.
pub fn report_orders(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    let options = view.context.options;
    for (spec, status) in &view.nodes {
        let Some(order) = options.orders.0.get(&spec.name) else {
            continue;
        };
        let news = match (&order.instance, status) {
            (None, _) => instance(order.chore, view, &spec.name, status).map(OrderNews::IsFor),
            (Some(_), VmStatus::Ours(node)) if !is_ordered(options, node, order.chore) => {
                Some(OrderNews::Done)
            }
            (Some(_), _) => None,
        };
        plan.orders
            .extend(news.map(|news| (spec.name.clone(), news)));
    }
    plan
}

fn instance(chore: Chore, view: &ClusterView, name: &str, status: &NodeStatus) -> Option<String> {
    let node = view.managed_nodes().find(|node| node.name() == name);
    match (status, node) {
        (VmStatus::Unreadable | VmStatus::Foreign(_), _) => None,
        (_, Some(node)) if chore == Chore::Reboot => Some(last_boot(&node).to_owned()),
        (_, Some(node)) => Some(node.vm_fingerprint()),
        (_, None) => Some(NONE.to_owned()),
    }
}

/// For a command that runs from a working tree, whose edits nobody has asked for.
pub fn hold_what_is_not_ordered(view: &ClusterView, plan: &mut Plan) {
    let options = view.context.options;
    if !options.orders_only {
        return;
    }
    // From the old VM's removal on, all that makes a new node is part of the order.
    let is_being_made = |name: &str| {
        let mut old = view.declared().filter(|(spec, _)| spec.name == name);
        options.orders.instance(name, Chore::Replace).is_some()
            && !old.any(|(_, node)| is_ordered(options, &node, Chore::Replace))
    };
    let makes_a_node = options.orders.0.keys().any(|name| is_being_made(name));
    for change in &mut plan.changes {
        let is_part = match (change.object.node(), change.action) {
            (_, Action::Reboot) => true,
            (Some(name), Action::Replace) => options.orders.0.contains_key(name),
            (Some(name), _) => is_being_made(name),
            (None, _) => makes_a_node && matches!(change.object, Object::HaRule(_) | Object::Etcd),
        };
        if !is_part {
            change.next = Err(Operator::NotOrdered.into());
            change.approval = None;
        }
    }
}
