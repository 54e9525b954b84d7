//! Machine config changes that need no reboot. They are a rollout like any other: a node's mark records that it has
//! the new config, and no other node gets anything until that one has been seen healthy on it.

use std::time::Duration;

use super::diff::{ConfigDiff, NodeDiff};
use super::roll;
use super::view::{ClusterView, ManagedNode};
use kedge_base::problem::Problem;
use kedge_machineconfig::Effect;
use kedge_model::*;

/// Talos takes a moment to act on a config, whatever `policy.settle` says.
const SHORTEST_SETTLE: Duration = Duration::from_secs(1);

pub fn plan(view: &ClusterView, diffs: &[NodeDiff], plan: &mut Plan) {
    contract(view, plan);
    let mut queue: Vec<_> = diffs.iter().filter(|diff| diff.member.mark.claim.is_none()).collect();
    queue.retain(|diff| pending(view, diff).is_some() || diff.member.mark.unverified.is_some());
    // The config may be what ails a node, and then only this fixes it.
    queue.sort_by_key(|diff| (diff.member.mark.unverified.is_none(), !is_unhealthy(view, &diff.member)));
    let approval = queue.first().map(|_| roll::approval(view));
    let mut first: Option<&str> = None;
    for diff in queue {
        let (member, config) = (&diff.member, pending(view, diff));
        let next = match (member.operator_hold(), first) {
            (Some(operator_hold), _) => Next::Waits(operator_hold),
            (_, Some(first)) if member.mark.unverified.is_none() && !is_repair(view, diff) => {
                Blocker::Queued.because(format!("{first} goes first"))
            }
            _ => {
                first.get_or_insert(member.name());
                advance(view, diff, config).unwrap_or_else(|problem| plan.refuse(member.node_object(), problem))
            }
        };
        let applies = !matches!(&next, Next::Ready(step) if matches!(**step, Step::Edit { .. }));
        let fields = config.map(|config| config.fields.clone()).unwrap_or_default();
        let change = Change::safe(member.node_object(), Action::Update, fields, next).queued();
        plan.changes.push(match config.filter(|config| config.is_disruptive && member.has_joined()) {
            Some(_) => {
                let skips_window =
                    is_repair(view, diff) || (member.mark.unverified.is_some() && is_unhealthy(view, member));
                let approval = approval.clone().filter(|_| applies).map(|approval| Approval {
                    skips_window,
                    required_because: None,
                    ..approval
                });
                change.risky(Impact::Disruptive, approval)
            }
            None => change,
        });
    }
    for removed in view.removed_nodes.iter().filter(|removed| removed.mark.claim.is_none()) {
        if removed.mark.unverified.is_some()
            && removed.operator_hold().is_none()
            && is_healthy_on_new_config(view, removed)
        {
            let next = settle(view, removed, &(removed.node_object(), Action::Update));
            plan.changes.push(Change::safe(removed.node_object(), Action::Update, Vec::new(), next).queued());
        }
    }
    for diff in diffs.iter().filter(|diff| awaits_upgrade(view, diff) && diff.member.mark.unverified.is_none()) {
        let fields = diff.config.iter().flat_map(|config| config.fields.clone()).collect();
        plan.changes.push(Change::safe(
            diff.member.node_object(),
            Action::Update,
            fields,
            Blocker::Queued.because("Talos is upgraded first"),
        ));
    }
}

/// What the node is to be given now.
pub fn pending<'d>(view: &ClusterView, diff: &'d NodeDiff) -> Option<&'d ConfigDiff> {
    diff.config_without_reboot().filter(|_| !awaits_upgrade(view, diff))
}

/// The running Talos refused a config that may be meant for the next one.
fn awaits_upgrade(view: &ClusterView, diff: &NodeDiff) -> bool {
    let step_error = view.context.step_error(&(diff.member.node_object(), Action::Update));
    diff.image.is_some() && step_error.is_some_and(|step_error| step_error.kind == StepErrorKind::Rejected)
}

fn is_unhealthy(view: &ClusterView, member: &ManagedNode) -> bool {
    view.known_ailment(member, view.has_network).is_some()
}

fn is_healthy_on_new_config(view: &ClusterView, member: &ManagedNode) -> bool {
    let needs_ready = member.mark.unverified.as_ref().is_some_and(|unverified| unverified.needs_ready);
    view.ailment_on_new_config(member, needs_ready).is_none()
}

/// It takes an unhealthy node back to what Git wanted of it when it was last in sync, which can spread no bad commit.
fn is_repair(view: &ClusterView, diff: &NodeDiff) -> bool {
    let settled = view.context.record.last_synced.get(&diff.member.node_object().to_string());
    is_unhealthy(view, &diff.member) && settled == Some(&view.target(diff.node))
}

fn advance(view: &ClusterView, diff: &NodeDiff, config: Option<&ConfigDiff>) -> Result<Next, Problem> {
    let (member, target) = (&diff.member, view.target(diff.node));
    let key = (member.node_object(), Action::Update);
    match &member.mark.halt {
        // Without a record, the halt is the reboot queue's to lift.
        Some(_) if view.halt_of(member).is_some() || member.mark.unverified.is_none() => {
            return Ok(Blocker::Operator.because("the rollout is halted here"));
        }
        Some(halt) => {
            let is_resumed = halt.target == target;
            let lift = |mark: &mut Mark| {
                mark.halt = None;
                // A node that the config has not broken need not be fixed before the others get it.
                mark.unverified.take_if(|unverified| is_resumed && unverified.was_unhealthy);
            };
            return Ok(edit(view, member, lift).step("lift the halt").into());
        }
        None => {}
    }
    match view.context.step_error(&key) {
        Some(StepError { kind: StepErrorKind::Rejected, reason }) if config.is_some() => {
            return Err(Problem::new(reason).hint("fix the patches"));
        }
        Some(StepError { kind: StepErrorKind::LostContact, reason }) => {
            return Ok(halt(view, member, &target, reason.clone()));
        }
        _ => {}
    }
    let Some(config) = config else { return Ok(verify(view, member, &key, &target)) };
    Ok(view
        .upgrade_order
        .frozen()
        .or_else(|| obstacle(view, diff, &key))
        .unwrap_or_else(|| reconfigure(view, member, config)))
}

fn obstacle(view: &ClusterView, diff: &NodeDiff, key: &ChangeKey) -> Option<Next> {
    let member = &diff.member;
    if !member.has_joined() {
        return None;
    }
    let unread = view.unknown().map(|node| Blocker::Health.because(format!("the VM of {} cannot be read", node.name)));
    let Some(unhealthy_reason) = view.known_ailment(member, view.has_network) else {
        let objection = || peers_objection(view, member).map(|why| Blocker::Health.because(why));
        return view.queue_closed_to(member).or(unread).or_else(objection).or_else(|| view.settling());
    };
    let is_repair = is_repair(view, diff);
    // It has been given a config already, and may be waiting for this one to fix it.
    if member.mark.unverified.is_some() {
        return view.halted().filter(|_| !is_repair);
    }
    // The VM that cannot be read may be the one that this config has broken.
    let closed = view.halted().or_else(|| view.unverified_peer(member)).or(unread).filter(|_| !is_repair);
    // A node also seems unhealthy while it boots, or while its peers are down for a moment.
    let has_lasted = view.context.counted(key, Countdown::Repair) >= view.ack_timeout();
    closed.or_else(|| (!has_lasted || view.settling().is_some()).then(|| Countdown::Repair.because(unhealthy_reason)))
}

/// Why the cluster could not spare this node, should its new config break it.
fn peers_objection(view: &ClusterView, member: &ManagedNode) -> Option<String> {
    let mut peers = view.members().filter(|peer| !peer.is(member) && peer.has_joined());
    let is_etcd_at_stake = member.is_control_plane() && view.observed.etcd.known().is_some();
    let unhealthy_reason = peers.find_map(|peer| view.known_ailment(&peer, view.has_network));
    unhealthy_reason.or_else(|| view.etcd_objection(member).filter(|_| is_etcd_at_stake))
}

pub fn reconfigure(view: &ClusterView, member: &ManagedNode, config: &ConfigDiff) -> Next {
    let commit = view.context.commit.map(String::from);
    let unverified = match &member.mark.unverified {
        Some(earlier) => Unverified { commit, ..earlier.clone() },
        None => Unverified {
            commit,
            needs_ready: view.has_network,
            was_unhealthy: is_unhealthy(view, member),
            generation: member.vm.and_then(LiveVm::generation).map(String::from),
        },
    };
    // A node that has yet to join has nothing that a config could break.
    let needs_record = member.has_joined() && !config.is_inert && member.mark.unverified.as_ref() != Some(&unverified);
    Step::Reconfigure {
        record: needs_record.then(|| Box::new(edit(view, member, |mark| mark.unverified = Some(unverified)))),
        node: member.address(),
        replaces: member.talos().map(|talos| talos.config.digest.clone()).unwrap_or_default(),
        config: config.wanted.clone(),
        on_trial: config.effect == Effect::Network,
        pull: None,
    }
    .into()
}

/// The next move for a node that has its new config.
pub fn verify(view: &ClusterView, member: &ManagedNode, key: &ChangeKey, target: &str) -> Next {
    let unverified = member.mark.unverified.as_ref();
    let Some(unhealthy_reason) = view.ailment_on_new_config(member, unverified.is_some_and(|it| it.needs_ready)) else {
        return settle(view, member, key);
    };
    let timeout = view.cluster.policy.health_timeout;
    if view.context.waited(key, Blocker::Progress) <= timeout {
        return Blocker::Progress.because(unhealthy_reason);
    }
    let commit = unverified.and_then(|it| it.commit.as_ref());
    let config = commit.map_or("the new config".into(), |commit| format!("the config of commit {commit:.8}"));
    halt(view, member, target, format!("after {} on {config}, {unhealthy_reason}", humantime::format_duration(timeout)))
}

fn settle(view: &ClusterView, member: &ManagedNode, key: &ChangeKey) -> Next {
    if view.context.counted(key, Countdown::Settle) < view.cluster.policy.settle.max(SHORTEST_SETTLE) {
        return Countdown::Settle.because(format!("{} is settling", member.name()));
    }
    edit(view, member, |mark| mark.unverified = None).step("record that it is healthy on the new config").into()
}

fn halt(view: &ClusterView, member: &ManagedNode, target: &str, reason: String) -> Next {
    edit(view, member, |mark| mark.halt = Some(view.halting(target, reason))).step("halt the rollout").into()
}

/// Writes to the journal in place of a VM that kedge may only observe.
fn edit(view: &ClusterView, member: &ManagedNode, change: impl FnOnce(&mut Mark)) -> Edit {
    let is_observed = member.vm.is_some() && view.cluster.policy.observed_layers.contains(&Layer::Proxmox);
    let begins = member.mark.unverified.is_none() && member.mark.halt.is_none();
    let edit = member.edit(change);
    if view.observed.journaled.contains(member.name()) || (is_observed && begins) {
        return Edit { location: MarkLocation::Journal, ..edit };
    }
    edit
}

/// A new contract rewrites every config. The marks keep the approval, and until then configs stay as they are.
fn contract(view: &ClusterView, plan: &mut Plan) {
    let (cluster, wanted) = (view.cluster, view.cluster.contract);
    let behind: Vec<_> =
        view.declared().map(|(_, member)| member).filter(|member| member.mark.contract != wanted).collect();
    let Some(old) = behind.first().map(|member| member.mark.contract) else { return };
    let mut members = view.declared().map(|(_, member)| member);
    let too_old =
        members.find(|member| member.talos().map_or(member.has_joined(), |talos| talos.image.version.minor() < wanted));
    let next = match (behind.iter().find_map(ManagedNode::operator_hold), too_old) {
        (Some(operator_hold), _) => Next::Waits(operator_hold),
        (_, Some(member)) => {
            Blocker::Queued.because(format!("{} must first be seen to run Talos {wanted}", member.name()))
        }
        _ => {
            let edits = behind.iter().map(|member| member.edit(|mark| mark.contract = wanted)).collect();
            Step::Record { edits, purpose: "record the new contract", snapshot_from: view.any_voter() }.into()
        }
    };
    let required_because = Some("a new contract changes every node's config; compare with `kedge render`".into());
    let approval = Approval { required_because, ..Approval::new([&cluster.name, "contract", &wanted.to_string()]) };
    let change = Change::disruptive(
        Object::Cluster(cluster.name.clone()),
        Action::Update,
        vec![Field::new("contract", Some(old), wanted)],
        next,
        Some(approval),
    );
    plan.changes.push(change.caused_by(Cause::Commit));
}
