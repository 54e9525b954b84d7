//! The labels from which the Proxmox CSI driver learns where a node runs.

use kedge_model::{Action, Cause, Change, Field, KubernetesStep, Plan, Topology};

use crate::node::ManagedNode;
use crate::view::ClusterView;

pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    if let Some(region) = &view.cluster.topology_region {
        let changes = view
            .declared()
            .filter_map(|(_, node)| change(&node, region));
        plan.changes.extend(changes);
    }
    plan
}

fn change(node: &ManagedNode, region: &String) -> Option<Change> {
    let (host, live) = (&node.vm?.host, &node.kube?.topology);
    let mut fields = Vec::new();
    for (label, old, new) in [
        (Topology::REGION, &live.region, region),
        (Topology::ZONE, &live.zone, host),
    ] {
        if old.as_ref() != Some(new) {
            fields.push(Field::new(label, old.as_ref(), new));
        }
    }
    if fields.is_empty() {
        return None;
    }
    let has_moved = live.region.as_ref() == Some(region);
    let wanted = Topology {
        region: Some(region.clone()),
        zone: Some(host.clone()),
    };
    let step = KubernetesStep::LabelNode(node.node_at()?, wanted);
    let change = Change::safe(node.object(), Action::Label, fields, Ok(step.into()));
    Some(change.caused_by(if has_moved {
        Cause::Drift
    } else {
        Cause::Commit
    }))
}
