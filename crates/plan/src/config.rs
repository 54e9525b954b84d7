//! Machine config changes that need no reboot. They are a rollout like any other: a node's mark records that it has
//! the new config, and no other node gets anything until that one has been seen healthy on it.

use std::time::Duration;

use super::due::{Due, DueConfig};
use super::facts::{Facts, Member};
use super::roll;
use kedge_base::problem::Problem;
use kedge_machineconfig::Effect;
use kedge_model::*;

/// Talos takes a moment to act on a config, whatever `policy.settle` says.
const SHORTEST_SETTLE: Duration = Duration::from_secs(1);

pub fn plan(facts: &Facts, dues: &[Due], plan: &mut Plan) {
    contract(facts, plan);
    let mut queue: Vec<_> = dues.iter().filter(|due| due.member.mark.claim.is_none()).collect();
    queue.retain(|due| pending(facts, due).is_some() || due.member.mark.unverified.is_some());
    // The config may be what ails a node, and then only this mends it.
    queue.sort_by_key(|due| (due.member.mark.unverified.is_none(), !is_unhealthy(facts, &due.member)));
    let gate = queue.first().map(|_| roll::gate(facts));
    let mut first: Option<&str> = None;
    for due in queue {
        let (member, config) = (&due.member, pending(facts, due));
        let next = match (member.held(), first) {
            (Some(held), _) => Next::Waits(held),
            (_, Some(first)) if member.mark.unverified.is_none() && !is_repair(facts, due) => {
                Blocker::Turn.because(format!("{first} goes first"))
            }
            _ => {
                first.get_or_insert(member.name());
                advance(facts, due, config).unwrap_or_else(|problem| plan.refuse(member.node_object(), problem))
            }
        };
        let applies = !matches!(&next, Next::Ready(step) if matches!(**step, Step::Edit { .. }));
        let fields = config.map(|config| config.fields.clone()).unwrap_or_default();
        let change = Change::safe(member.node_object(), Action::Update, fields, next).queued();
        plan.changes.push(match config.filter(|config| config.is_disruptive && member.counts()) {
            Some(_) => {
                let urgent = is_repair(facts, due) || (member.mark.unverified.is_some() && is_unhealthy(facts, member));
                let gate = gate.clone().filter(|_| applies).map(|gate| Gate { urgent, because: None, ..gate });
                change.risky(Impact::Disruptive, gate)
            }
            None => change,
        });
    }
    for leaver in facts.leavers.iter().filter(|leaver| leaver.mark.claim.is_none()) {
        if leaver.mark.unverified.is_some() && leaver.held().is_none() && is_healthy_on_new_config(facts, leaver) {
            let next = settle(facts, leaver, &(leaver.node_object(), Action::Update));
            plan.changes.push(Change::safe(leaver.node_object(), Action::Update, Vec::new(), next).queued());
        }
    }
    for due in dues.iter().filter(|due| awaits_upgrade(facts, due) && due.member.mark.unverified.is_none()) {
        let fields = due.config.iter().flat_map(|config| config.fields.clone()).collect();
        plan.changes.push(Change::safe(
            due.member.node_object(),
            Action::Update,
            fields,
            Blocker::Turn.because("Talos is upgraded first"),
        ));
    }
}

/// What the node is to be given now.
pub fn pending<'d>(facts: &Facts, due: &'d Due) -> Option<&'d DueConfig> {
    due.config_without_reboot().filter(|_| !awaits_upgrade(facts, due))
}

/// The running Talos refused a config that may be meant for the next one.
fn awaits_upgrade(facts: &Facts, due: &Due) -> bool {
    let setback = facts.controls.setback(&(due.member.node_object(), Action::Update));
    due.image.is_some() && setback.is_some_and(|setback| setback.kind == SetbackKind::Rejected)
}

fn is_unhealthy(facts: &Facts, member: &Member) -> bool {
    facts.known_ailment(member, facts.has_network).is_some()
}

fn is_healthy_on_new_config(facts: &Facts, member: &Member) -> bool {
    let needs_ready = member.mark.unverified.as_ref().is_some_and(|unverified| unverified.needs_ready);
    facts.ailment_on_new_config(member, needs_ready).is_none()
}

/// It takes an unhealthy node back to what Git wanted of it when it was last in sync, which can spread no bad commit.
fn is_repair(facts: &Facts, due: &Due) -> bool {
    let settled = facts.controls.record.settled.get(&due.member.node_object().to_string());
    is_unhealthy(facts, &due.member) && settled == Some(&facts.target(due.node))
}

fn advance(facts: &Facts, due: &Due, config: Option<&DueConfig>) -> Result<Next, Problem> {
    let (member, target) = (&due.member, facts.target(due.node));
    let key = (member.node_object(), Action::Update);
    match &member.mark.halt {
        // Without a record, the halt is the reboot queue's to lift.
        Some(_) if facts.halt_of(member).is_some() || member.mark.unverified.is_none() => {
            return Ok(Blocker::Person.because("the rollout is halted here"));
        }
        Some(halt) => {
            let is_resumed = halt.target == target;
            let lift = |mark: &mut Mark| {
                mark.halt = None;
                // A node that the config has not broken need not be mended before the others get it.
                mark.unverified.take_if(|unverified| is_resumed && unverified.was_unhealthy);
            };
            return Ok(edit(facts, member, lift).step("lift the halt").into());
        }
        None => {}
    }
    match facts.controls.setback(&key) {
        Some(Setback { kind: SetbackKind::Rejected, reason }) if config.is_some() => {
            return Err(Problem::new(reason).hint("mend the patches"));
        }
        Some(Setback { kind: SetbackKind::CutOff, reason }) => return Ok(halt(facts, member, &target, reason.clone())),
        _ => {}
    }
    let Some(config) = config else { return Ok(verify(facts, member, &key, &target)) };
    Ok(facts
        .course
        .frozen()
        .or_else(|| obstacle(facts, due, &key))
        .unwrap_or_else(|| reconfigure(facts, member, config)))
}

fn obstacle(facts: &Facts, due: &Due, key: &ChangeKey) -> Option<Next> {
    let member = &due.member;
    if !member.counts() {
        return None;
    }
    let unread = facts.unknown().map(|node| Blocker::Health.because(format!("the VM of {} cannot be read", node.name)));
    let Some(ailment) = facts.known_ailment(member, facts.has_network) else {
        let objection = || peers_objection(facts, member).map(|why| Blocker::Health.because(why));
        return facts.queue_closed_to(member).or(unread).or_else(objection).or_else(|| facts.settling());
    };
    let is_repair = is_repair(facts, due);
    // It has been given a config already, and may be waiting for this one to mend it.
    if member.mark.unverified.is_some() {
        return facts.halted().filter(|_| !is_repair);
    }
    // The VM that cannot be read may be the one that this config has broken.
    let closed = facts.halted().or_else(|| facts.unverified_peer(member)).or(unread).filter(|_| !is_repair);
    // A node also seems unhealthy while it boots, or while its peers are down for a moment.
    let has_lasted = facts.controls.counted(key, Countdown::Repair) >= facts.patience();
    closed.or_else(|| (!has_lasted || facts.settling().is_some()).then(|| Countdown::Repair.because(ailment)))
}

/// Why the cluster could not spare this node, should its new config break it.
fn peers_objection(facts: &Facts, member: &Member) -> Option<String> {
    let mut peers = facts.members().filter(|peer| !peer.is(member) && peer.counts());
    let is_etcd_at_stake = member.is_control_plane() && facts.observed.etcd.known().is_some();
    let ailment = peers.find_map(|peer| facts.known_ailment(&peer, facts.has_network));
    ailment.or_else(|| facts.etcd_objection(member).filter(|_| is_etcd_at_stake))
}

pub fn reconfigure(facts: &Facts, member: &Member, config: &DueConfig) -> Next {
    let commit = facts.controls.commit.map(String::from);
    let unverified = match &member.mark.unverified {
        Some(earlier) => Unverified { commit, ..earlier.clone() },
        None => Unverified {
            commit,
            needs_ready: facts.has_network,
            was_unhealthy: is_unhealthy(facts, member),
            generation: member.vm.and_then(LiveVm::generation).map(String::from),
        },
    };
    // A node that has yet to join has nothing that a config could break.
    let needs_record = member.counts() && !config.is_inert && member.mark.unverified.as_ref() != Some(&unverified);
    Step::Reconfigure {
        record: needs_record.then(|| Box::new(edit(facts, member, |mark| mark.unverified = Some(unverified)))),
        node: member.address(),
        replaces: member.talos().map(|talos| talos.config.digest.clone()).unwrap_or_default(),
        config: config.wanted.clone(),
        on_trial: config.effect == Effect::Network,
        pull: None,
    }
    .into()
}

/// The next move for a node that has its new config.
pub fn verify(facts: &Facts, member: &Member, key: &ChangeKey, target: &str) -> Next {
    let unverified = member.mark.unverified.as_ref();
    let Some(ailment) = facts.ailment_on_new_config(member, unverified.is_some_and(|it| it.needs_ready)) else {
        return settle(facts, member, key);
    };
    let timeout = facts.cluster.policy.health_timeout;
    if facts.controls.waited(key, Blocker::Progress) <= timeout {
        return Blocker::Progress.because(ailment);
    }
    let commit = unverified.and_then(|it| it.commit.as_ref());
    let config = commit.map_or("the new config".into(), |commit| format!("the config of commit {commit:.8}"));
    halt(facts, member, target, format!("after {} on {config}, {ailment}", humantime::format_duration(timeout)))
}

fn settle(facts: &Facts, member: &Member, key: &ChangeKey) -> Next {
    if facts.controls.counted(key, Countdown::Settle) < facts.cluster.policy.settle.max(SHORTEST_SETTLE) {
        return Countdown::Settle.because(format!("{} is settling", member.name()));
    }
    edit(facts, member, |mark| mark.unverified = None).step("record that it is healthy on the new config").into()
}

fn halt(facts: &Facts, member: &Member, target: &str, reason: String) -> Next {
    edit(facts, member, |mark| mark.halt = Some(facts.halting(target, reason))).step("halt the rollout").into()
}

/// Writes to the journal in place of a VM that kedge may only observe.
fn edit(facts: &Facts, member: &Member, change: impl FnOnce(&mut Mark)) -> Edit {
    let is_observed = member.vm.is_some() && facts.cluster.policy.observed_layers.contains(&Layer::Proxmox);
    let begins = member.mark.unverified.is_none() && member.mark.halt.is_none();
    let edit = member.edit(change);
    if facts.observed.journaled.contains(member.name()) || (is_observed && begins) {
        return Edit { bearer: Bearer::Journal, ..edit };
    }
    edit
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
    let change = Change::disruptive(
        Object::Cluster(cluster.name.clone()),
        Action::Update,
        vec![Field::new("contract", Some(old), wanted)],
        next,
        Some(gate),
    );
    plan.changes.push(change.caused_by(Cause::Commit));
}
