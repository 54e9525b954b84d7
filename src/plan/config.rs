//! Machine config changes that need no reboot: one node at a time, and no further once a node is unhealthy.

use super::due::{Due, DueConfig};
use super::facts::{Facts, Member};
use crate::machineconfig::Effect;
use crate::model::*;
use crate::problem::Problem;

pub fn plan(facts: &Facts, dues: &[Due], plan: &mut Plan) {
    contract(facts, plan);
    let unclaimed = dues.iter().filter(|due| due.member.mark.claim.is_none());
    let mut pending: Vec<_> = unclaimed.filter_map(|due| Some((due, due.config.as_ref()?))).collect();
    pending.retain(|(due, config)| config.effect != Effect::Reboot && !awaits_upgrade(facts, due));
    // The config may be what ails a node, and then only this mends it.
    pending.sort_by_key(|(due, _)| facts.talos_ailment(&due.member).is_none());
    let mut first: Option<&str> = None;
    for (due, config) in pending {
        let member = &due.member;
        let next = match (member.held(), first) {
            (Some(held), _) => Next::Waits(held),
            (_, Some(first)) => Blocker::Turn.because(format!("{first} goes first")),
            _ => {
                first = Some(member.name());
                advance(facts, due, config).unwrap_or_else(|problem| plan.refuse(member.node_object(), problem))
            }
        };
        plan.changes.push(Change::safe(member.node_object(), Action::Update, config.fields.clone(), next).queued());
    }
    for due in dues.iter().filter(|due| awaits_upgrade(facts, due)) {
        let fields = due.config.iter().flat_map(|config| config.fields.clone()).collect();
        plan.changes.push(Change::safe(
            due.member.node_object(),
            Action::Update,
            fields,
            Blocker::Turn.because("Talos is upgraded first"),
        ));
    }
}

/// The running Talos refused a config that may be meant for the next one.
fn awaits_upgrade(facts: &Facts, due: &Due) -> bool {
    let setback = facts.controls.setback(&(due.member.node_object(), Action::Update));
    due.image.is_some() && setback.is_some_and(|setback| setback.kind == SetbackKind::Rejected)
}

fn advance(facts: &Facts, due: &Due, config: &DueConfig) -> Result<Next, Problem> {
    let member = &due.member;
    if member.mark.halt.is_some() {
        return Ok(Blocker::Person.because("the rollout is halted here"));
    }
    match facts.controls.setback(&(member.node_object(), Action::Update)) {
        Some(Setback { kind: SetbackKind::Rejected, reason }) => {
            return Err(Problem::new(reason).hint("mend the patches"));
        }
        Some(Setback { kind: SetbackKind::CutOff, reason }) => {
            return Ok(facts.halt(member, &facts.target(due.node), reason.clone()));
        }
        _ => {}
    }
    let gate = || {
        let busy = facts.claimant().filter(|claimant| claimant.mark.halt.is_none());
        let busy = busy.map(|claimant| Blocker::Turn.because(format!("{} goes first", claimant.name())));
        let unknown = facts.unknown().map(|node| format!("the VM of {} cannot be read", node.name));
        let mut peers = facts.declared().map(|(_, peer)| peer).filter(|peer| peer.counts() && peer.held().is_none());
        busy.or_else(|| {
            unknown
                .or_else(|| peers.find_map(|peer| facts.talos_ailment(&peer)))
                .map(|why| Blocker::Health.because(why))
        })
    };
    let gate = || gate().filter(|_| facts.talos_ailment(member).is_none());
    Ok(facts
        .course
        .frozen()
        .or_else(|| facts.settling(member))
        .or_else(gate)
        .unwrap_or_else(|| reconfigure(member, config)))
}

pub fn reconfigure(member: &Member, config: &DueConfig) -> Next {
    let replaces = member.talos().map(|talos| talos.config.digest.clone()).unwrap_or_default();
    let on_trial = config.effect == Effect::Network;
    Step::Reconfigure { node: member.address(), replaces, config: config.wanted.clone(), on_trial, pull: None }.into()
}

/// A new contract rewrites every config. The marks keep the approval, and until then configs stay as they are.
fn contract(facts: &Facts, plan: &mut Plan) {
    let (cluster, wanted) = (facts.cluster, facts.cluster.contract);
    let behind: Vec<_> =
        facts.declared().map(|(_, member)| member).filter(|member| member.mark.contract != wanted).collect();
    let Some(old) = behind.first().map(|member| member.mark.contract) else { return };
    let mut members = facts.declared().map(|(_, member)| member);
    let too_old =
        members.find(|member| member.talos().map_or(member.counts(), |talos| talos.image.version.minor() < wanted));
    let next = match (behind.iter().find_map(Member::held), too_old) {
        (Some(held), _) => Next::Waits(held),
        (_, Some(member)) => {
            Blocker::Turn.because(format!("{} must first be seen to run Talos {wanted}", member.name()))
        }
        _ => {
            let edits = behind.iter().map(|member| member.edit(|mark| mark.contract = wanted)).collect();
            Step::Record { edits, purpose: "record the new contract", snapshot_from: facts.any_voter() }.into()
        }
    };
    let because = Some("a new contract changes every node's config; compare with `kedge render`".into());
    let gate = Gate { because, ..Gate::new([&cluster.name, "contract", &wanted.to_string()]) };
    let change = Change::safe(
        Object::Cluster(cluster.name.clone()),
        Action::Update,
        vec![Field::new("contract", Some(old), wanted)],
        next,
    );
    plan.changes.push(change.risky(Impact::Disruptive, Some(gate)).caused_by(Cause::Commit));
}
