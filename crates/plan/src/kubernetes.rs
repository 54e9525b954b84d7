//! Kubernetes upgrades, in talosctl's order: each component on each node in turn, and then the bootstrap manifests.

use super::bootstrap::Life;
use super::facts::{Facts, Member};
use super::manifests;
use super::versions::{self, Course};
use kedge_machineconfig::KubeComponent;
use kedge_model::*;

type Part<'a> = (KubeComponent, Member<'a>, Version);

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let (cluster, wanted) = (facts.cluster, &facts.cluster.kubernetes);
    plan.targets.insert(Object::Kubernetes, wanted.to_string());
    if cluster.policy.external_upgrades {
        return;
    }
    let mut parts = versions::components(facts);
    parts.retain(|(.., version)| version != wanted);
    // Going back, the kubelets must never be left ahead of an API server.
    if parts.iter().any(|(.., version)| version > wanted) {
        parts.reverse();
    }
    let unsettled: Vec<_> = facts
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
    fields.push(Field::new("bootstrap manifests", Some(versions::settled(facts)), wanted));
    let talos_first =
        plan.changes.iter().find(|change| change.action == Action::Roll && facts.course == Course::TalosFirst);
    let talos_first = talos_first
        .filter(|_| !is_under_way(facts))
        .map(|change| Blocker::Turn.because(format!("{} goes first", change.object)));
    let (next, urgent) = match facts.course.frozen().or_else(|| facts.queue_closed()).or(talos_first) {
        Some(wait) => (wait, false),
        None => advance(facts, &parts, &unsettled),
    };
    let gate = Gate { urgent, ..Gate::new([&cluster.name, "kubernetes", &wanted.to_string()]) };
    let change = Change::disruptive(
        Object::Kubernetes,
        Action::Upgrade,
        fields,
        next,
        Some(gate).filter(|_| !parts.is_empty() || !is_under_way(facts)),
    );
    plan.changes.push(change);
}

fn is_under_way(facts: &Facts) -> bool {
    facts.members().any(|member| member.mark.upgrading_to.is_some())
}

/// Also tells whether the step mends something that the upgrade broke.
fn advance(facts: &Facts, parts: &[Part], unsettled: &[Member]) -> (Next, bool) {
    let (wanted, settled) = (&facts.cluster.kubernetes, versions::settled(facts));
    // A node that is down for a moment must not be given a version that has broken another.
    let has_failed_on = |(component, member, version): &Part| version == wanted && !facts.runs(member, *component);
    let is_safe = *wanted == settled || !versions::components(facts).iter().any(has_failed_on);
    let is_broken = |(component, member, version): &&Part| {
        is_safe && *version != settled && wanted.minor() <= version.minor() && !facts.runs(member, *component)
    };
    let key = (Object::Kubernetes, Action::Upgrade);
    if let Some(part) = parts
        .iter()
        .find(is_broken)
        .filter(|_| is_under_way(facts) && !facts.controls.stepped_within(&key, facts.patience()))
    {
        return (switch(part, wanted), true);
    }
    let wait = obstacle(facts, &key).or_else(|| settling(facts, parts, &key));
    (wait.unwrap_or_else(|| step(facts, parts, unsettled)), false)
}

/// A control-plane pod without a readiness probe is Ready as soon as it starts, so it must also stay up.
fn settling(facts: &Facts, parts: &[Part], key: &ChangeKey) -> Option<Next> {
    let (next, ..) = parts.first()?;
    let has_switched = versions::components(facts).iter().any(|(.., version)| *version == facts.cluster.kubernetes);
    let is_early = facts.controls.counted(key, Countdown::Settle) < facts.cluster.policy.settle;
    (has_switched && *next != KubeComponent::Kubelet && is_early)
        .then(|| Countdown::Settle.because("the last node is settling".into()))
}

fn obstacle(facts: &Facts, key: &ChangeKey) -> Option<Next> {
    if facts.life == Life::Unborn || facts.declared().any(|(_, member)| !member.mark.joined && member.talos().is_some())
    {
        return Some(Blocker::Turn.because("new nodes join first"));
    }
    if let Some(held) = facts.members().find_map(|member| member.held()) {
        return Some(Next::Waits(held));
    }
    let Some((node, first)) = facts.declared().next() else {
        return Some(Blocker::Health.because("no VM can be read"));
    };
    let members = || facts.declared().filter(|(_, member)| member.counts());
    let is_upgraded = |member: &Member| {
        let versions = KubeComponent::ALL.map(|component| member.talos()?.config.parsed.component_version(component));
        versions.iter().flatten().any(|version| *version != member.mark.kubernetes)
    };
    match members().find_map(|(node, member)| Some((node, member, facts.ailment(&member)?))) {
        Some((node, member, ailment)) if is_under_way(facts) && is_upgraded(&member) => {
            return Some(facts.wait_or_halt(&member, key, &facts.target(node), ailment));
        }
        Some((.., ailment)) => return Some(Blocker::Health.because(ailment)),
        None => {}
    }
    if let Some(Setback { kind: SetbackKind::Rejected, reason }) = facts.controls.setback(key) {
        return Some(facts.halt(&first, &facts.target(node), reason.clone()));
    }
    let objection = facts.objection_to_losing(&first).map(|why| Blocker::Health.because(why));
    objection.or_else(|| facts.failing_check(&first, key, &facts.target(node)))
}

fn step(facts: &Facts, parts: &[Part], unsettled: &[Member]) -> Next {
    let wanted = &facts.cluster.kubernetes;
    let Some(from) = facts.any_voter() else { return Blocker::Health.because("etcd does not answer") };
    let Some(part) = parts.first() else {
        let settle =
            |member: &Member| member.edit(|mark| (mark.kubernetes, mark.upgrading_to) = (wanted.clone(), None));
        return match (&facts.observed.manifests, facts.kubernetes()) {
            (Seen::Known(manifests), Some(kubernetes)) => {
                let edits = unsettled.iter().map(settle).collect();
                let record = Step::Record { edits, purpose: "record the upgrade as done", snapshot_from: None };
                manifests::apply_own(manifests, kubernetes.server).unwrap_or(record).into()
            }
            _ => Blocker::Health.because("the bootstrap manifests cannot be read"),
        };
    };
    // A revert keeps the record of the upgrade that it undoes.
    let is_recorded = |member: &Member| member.mark.upgrading_to.as_ref().is_some_and(|version| version >= wanted);
    let unrecorded = facts.control_planes().filter(|member| !is_recorded(member));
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
