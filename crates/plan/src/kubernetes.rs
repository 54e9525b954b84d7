//! Kubernetes upgrades, in talosctl's order: each component on each node in turn, and then the bootstrap manifests.

use super::bootstrap::EtcdState;
use super::manifests;
use super::versions::{self, UpgradeOrder};
use super::view::{ClusterView, ManagedNode};
use kedge_machineconfig::KubeComponent;
use kedge_model::*;

type Part<'a> = (KubeComponent, ManagedNode<'a>, Version);

pub fn plan(view: &ClusterView, plan: &mut Plan) {
    let (cluster, wanted) = (view.cluster, &view.cluster.kubernetes);
    plan.targets.insert(Object::Kubernetes, wanted.to_string());
    if cluster.policy.external_upgrades {
        return;
    }
    let mut parts = versions::components(view);
    parts.retain(|(.., version)| version != wanted);
    // Going back, the kubelets must never be left ahead of an API server.
    if parts.iter().any(|(.., version)| version > wanted) {
        parts.reverse();
    }
    let unsettled: Vec<_> = view
        .members()
        .filter(|member| member.mark.kubernetes != *wanted || member.mark.upgrading_to.is_some())
        .collect();
    if parts.is_empty() && unsettled.is_empty() {
        return;
    }
    let mut fields: Vec<Field> = Vec::new();
    for (component, _, version) in &parts {
        let field = Field::new(component.to_string(), Some(version), wanted);
        fields.extend((!fields.contains(&field)).then_some(field));
    }
    fields.push(Field::new("bootstrap manifests", Some(versions::settled(view)), wanted));
    let talos_first = plan
        .changes
        .iter()
        .find(|change| change.action == Action::Roll && view.upgrade_order == UpgradeOrder::TalosFirst);
    let talos_first = talos_first
        .filter(|_| !is_under_way(view))
        .map(|change| Blocker::Queued.because(format!("{} goes first", change.object)));
    let (next, skips_window) = match view.upgrade_order.frozen().or_else(|| view.queue_closed()).or(talos_first) {
        Some(wait) => (wait, false),
        None => advance(view, &parts, &unsettled),
    };
    let approval = Approval { skips_window, ..Approval::new([&cluster.name, "kubernetes", &wanted.to_string()]) };
    let change = Change::disruptive(
        Object::Kubernetes,
        Action::Upgrade,
        fields,
        next,
        Some(approval).filter(|_| !parts.is_empty() || !is_under_way(view)),
    );
    plan.changes.push(change);
}

fn is_under_way(view: &ClusterView) -> bool {
    view.members().any(|member| member.mark.upgrading_to.is_some())
}

/// Also tells whether the step fixes something that the upgrade broke.
fn advance(view: &ClusterView, parts: &[Part], unsettled: &[ManagedNode]) -> (Next, bool) {
    let (wanted, settled) = (&view.cluster.kubernetes, versions::settled(view));
    // A node that is down for a moment must not be given a version that has broken another.
    let has_failed_on = |(component, member, version): &Part| version == wanted && !view.runs(member, *component);
    let is_safe = *wanted == settled || !versions::components(view).iter().any(has_failed_on);
    let is_broken = |(component, member, version): &&Part| {
        is_safe && *version != settled && wanted.minor() <= version.minor() && !view.runs(member, *component)
    };
    let key = (Object::Kubernetes, Action::Upgrade);
    if let Some(part) = parts
        .iter()
        .find(is_broken)
        .filter(|_| is_under_way(view) && !view.context.stepped_within(&key, view.ack_timeout()))
    {
        return (switch(part, wanted), true);
    }
    let wait = obstacle(view, &key).or_else(|| settling(view, parts, &key));
    (wait.unwrap_or_else(|| step(view, parts, unsettled)), false)
}

/// A control-plane pod without a readiness probe is Ready as soon as it starts, so it must also stay up.
fn settling(view: &ClusterView, parts: &[Part], key: &ChangeKey) -> Option<Next> {
    let (next, ..) = parts.first()?;
    let has_switched = versions::components(view).iter().any(|(.., version)| *version == view.cluster.kubernetes);
    let is_early = view.context.counted(key, Countdown::Settle) < view.cluster.policy.settle;
    (has_switched && *next != KubeComponent::Kubelet && is_early)
        .then(|| Countdown::Settle.because("the last node is settling".into()))
}

fn obstacle(view: &ClusterView, key: &ChangeKey) -> Option<Next> {
    if view.etcd_state == EtcdState::NotBootstrapped
        || view.declared().any(|(_, member)| !member.mark.joined && member.talos().is_some())
    {
        return Some(Blocker::Queued.because("new nodes join first"));
    }
    if let Some(operator_hold) = view.members().find_map(|member| member.operator_hold()) {
        return Some(Next::Waits(operator_hold));
    }
    let Some((node, first)) = view.declared().next() else {
        return Some(Blocker::Health.because("no VM can be read"));
    };
    let members = || view.declared().filter(|(_, member)| member.has_joined());
    let is_upgraded = |member: &ManagedNode| {
        let versions = KubeComponent::ALL.map(|component| member.talos()?.config.parsed.component_version(component));
        versions.iter().flatten().any(|version| *version != member.mark.kubernetes)
    };
    match members().find_map(|(node, member)| Some((node, member, view.unhealthy_reason(&member)?))) {
        Some((node, member, unhealthy_reason)) if is_under_way(view) && is_upgraded(&member) => {
            return Some(view.wait_or_halt(&member, key, &view.target(node), unhealthy_reason));
        }
        Some((.., unhealthy_reason)) => return Some(Blocker::Health.because(unhealthy_reason)),
        None => {}
    }
    if let Some(StepError { kind: StepErrorKind::Rejected, reason }) = view.context.step_error(key) {
        return Some(view.halt(&first, &view.target(node), reason.clone()));
    }
    let objection = view.objection_to_losing(&first).map(|why| Blocker::Health.because(why));
    objection.or_else(|| view.failing_check(&first, key, &view.target(node)))
}

fn step(view: &ClusterView, parts: &[Part], unsettled: &[ManagedNode]) -> Next {
    let wanted = &view.cluster.kubernetes;
    let Some(from) = view.any_voter() else { return Blocker::Health.because("etcd does not answer") };
    let Some(part) = parts.first() else {
        let settle =
            |member: &ManagedNode| member.edit(|mark| (mark.kubernetes, mark.upgrading_to) = (wanted.clone(), None));
        return match (&view.observed.manifests, view.kubernetes()) {
            (Seen::Known(manifests), Some(kubernetes)) => {
                let edits = unsettled.iter().map(settle).collect();
                let record = Step::Record { edits, purpose: "record the upgrade as done", snapshot_from: None };
                manifests::apply_own(manifests, kubernetes.server).unwrap_or(record).into()
            }
            _ => Blocker::Health.because("the bootstrap manifests cannot be read"),
        };
    };
    // A revert keeps the record of the upgrade that it undoes.
    let is_recorded = |member: &ManagedNode| member.mark.upgrading_to.as_ref().is_some_and(|version| version >= wanted);
    let unrecorded = view.control_planes().filter(|member| !is_recorded(member));
    let edits: Vec<_> = unrecorded.map(|member| member.edit(|mark| mark.upgrading_to = Some(wanted.clone()))).collect();
    if edits.is_empty() {
        return switch(part, wanted);
    }
    Step::Record { edits, purpose: "snapshot etcd and record the upgrade", snapshot_from: Some(from) }.into()
}

/// Changes the live config rather than Git's, so that nothing else rides along.
fn switch((component, member, _): &Part, wanted: &Version) -> Next {
    let live = &member.talos().expect("a part is read from a live config").config;
    let config = live.parsed.with_component_version(*component, wanted);
    let pull = config.component_image(*component).map(|reference| Pull {
        component: *component,
        version: wanted.clone(),
        reference,
    });
    let (node, replaces) = (member.address(), live.digest.clone());
    Step::Reconfigure { record: None, node, replaces, config, on_trial: false, pull }.into()
}
