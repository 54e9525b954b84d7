//! A new contract rewrites every config. The marks keep the approval, and until then configs stay
//! as they are.

use kedge_model::{Action, Approval, Cause, Change, Field, MarkStep, Next, Object, Plan, Queued};

use crate::node::ManagedNode;
use crate::view::ClusterView;

pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    let cluster = view.cluster;
    let wanted = cluster.contract;
    let behind: Vec<_> = view
        .declared()
        .map(|(_, node)| node)
        .filter(|node| node.mark.contract != wanted)
        .collect();
    let Some(first) = behind.first() else {
        return plan;
    };
    let approval = Approval::new([&cluster.name, "contract", &wanted.to_string()])
        .required_because(
            "a new contract changes every node's config; compare with `kedge render`",
        );
    let object = Object::Cluster(cluster.name.clone());
    let fields = vec![Field::new("contract", Some(first.mark.contract), wanted)];
    let change = Change::disruptive(
        object,
        Action::Update,
        fields,
        record(view, &behind),
        Some(approval),
    );
    plan.changes.push(change.caused_by(Cause::Commit));
    plan
}

fn record(view: &ClusterView, behind: &[ManagedNode]) -> Next {
    let wanted = view.cluster.contract;
    for node in behind {
        node.check_not_held()?;
    }
    for (_, node) in view.declared() {
        let may_be_too_old = match node.talos() {
            Some(talos) => talos.image.version.minor() < wanted,
            None => node.has_joined(),
        };
        if may_be_too_old {
            return Err(Queued::TalosUpgradeOf {
                node: node.name().to_owned(),
                minor: wanted,
            }
            .into());
        }
    }
    let edits = behind
        .iter()
        .map(|node| node.edit(|mark| mark.contract = wanted))
        .collect();
    Ok(MarkStep::Record {
        pulls: Vec::new(),
        edits,
        purpose: "record the new contract",
        snapshot_from: view.any_voter(),
    }
    .into())
}
