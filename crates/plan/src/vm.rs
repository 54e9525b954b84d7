//! Creating and starting the nodes' VMs, and the settings that change without a reboot.

use std::collections::BTreeMap;

use super::bootstrap::{self, Life};
use super::facts::{Facts, Member, Standing};
use super::guest::{Fit, Stop, Yard, decide, settings, twins};
use super::versions;
use kedge_base::problem::Problem;
use kedge_model::*;

/// `misplaced` are the VMs that may not be made on the host that Git gives them.
pub fn plan(facts: &Facts, yard: &Yard, misplaced: &BTreeMap<VmId, Problem>, plan: &mut Plan) {
    for (node, guest, standing) in facts.guests() {
        let create = |next| {
            let is_lost = matches!(standing, Standing::Missing) && was_lost(facts, node);
            let change = Change::safe(guest.object(), Action::Create, yard.outline(guest), next);
            change.caused_by(if is_lost { Cause::Drift } else { Cause::Commit })
        };
        let change = match standing {
            Standing::Missing => {
                let made = misplaced
                    .get(&guest.vmid)
                    .map_or_else(|| make(facts, yard, node, guest), |why| Err(why.clone().into()));
                let obstacle = obstacle(facts, node, guest).filter(|_| !matches!(made, Err(Stop::Refused(_))));
                create(obstacle.unwrap_or_else(|| decide(plan, guest.object(), made)))
            }
            Standing::Cloning => create(Blocker::Progress.because("its task is running")),
            Standing::Leaving => create(Blocker::Turn.because("its removal ends first")),
            Standing::Ours(member) => {
                let Some(fit) = facts.fit(node, member) else { continue };
                fit.report_refusals(plan);
                let change = match fit.vm.running {
                    true => update(fit, member, plan),
                    false => start(facts, fit, member, plan)
                        .map(|change| if member.mark.joined { change } else { create(change.next) }),
                };
                let Some(change) = change else { continue };
                Change { next: member.held().map_or(change.next, Next::Waits), ..change }
            }
            Standing::Unknown(_) | Standing::Foreign(_) => continue,
        };
        plan.changes.push(change);
    }
}

/// Whether a missing VM was there once, as far as can be told.
pub fn was_lost(facts: &Facts, node: &Node) -> bool {
    let is_its = |known: &KubeNode| node.ip.map_or(known.name == node.name, |ip| known.addresses.contains(&ip));
    let is_registered = |kubernetes: &Kubernetes| kubernetes.nodes.iter().any(is_its);
    let is_remembered = |guest: &Guest| facts.controls.record.settled.contains_key(&guest.object().to_string());
    facts.life != Life::Unborn
        && (node.vm.as_ref().is_some_and(is_remembered)
            || facts.etcd_member_of(node).is_some()
            || facts.kubernetes().map_or(facts.members().any(|member| member.mark.joined), is_registered))
}

fn make(facts: &Facts, yard: &Yard, node: &Node, guest: &Guest) -> Result<Step, Stop> {
    twins::check_node(&yard.estate.holders, facts.cluster, node, guest)?;
    let mark = Mark {
        contract: facts.members().map(|member| member.mark.contract).next().unwrap_or(facts.cluster.contract),
        kubernetes: versions::settled(facts),
        upgrading_to: facts.members().find_map(|member| member.mark.upgrading_to.clone()),
        cloud_init: settings::cloud_init_text(guest),
        bootstrap: bootstrap::record_for_new(facts, node),
        ..Mark::new(facts.cluster, node)
    };
    let step = yard.make(guest, Notes::default().with_mark(&mark))?;
    twins::await_unread(yard.estate, facts.cluster.guests())?;
    Ok(step)
}

fn obstacle(facts: &Facts, node: &Node, guest: &Guest) -> Option<Next> {
    let waits = || match node.role {
        Role::ControlPlane => bootstrap::room_for_control_plane(facts, node),
        Role::Worker => facts.grace(&(guest.object(), Action::Create)).filter(|_| was_lost(facts, node)),
    };
    facts.course.frozen().or_else(waits)
}

fn if_changed(member: &Member, mark: Mark) -> Option<AnyMark> {
    (mark != *member.mark).then(|| mark.into())
}

fn start(facts: &Facts, fit: Fit, member: &Member, plan: &mut Plan) -> Option<Change> {
    let cycling =
        member.mark.claim.iter().flat_map(|claim| &claim.attempt).any(|attempt| attempt.act == Act::PowerCycle);
    if cycling && member.mark.halt.is_none() {
        return None;
    }
    let object = fit.guest.object();
    let mark = Mark { cloud_init: settings::cloud_init_text(fit.guest), disks: fit.slots(), ..member.mark.clone() };
    let is_left_to_ha = member.ha.is_some_and(|ha| ha.state == "started");
    let grace = facts.grace(&(object.clone(), Action::Start)).filter(|_| member.mark.joined && !is_left_to_ha);
    let next = grace.unwrap_or_else(|| decide(plan, object.clone(), fit.start(if_changed(member, mark))));
    let fields = [vec![Field::new("status", Some("stopped"), "running")], fit.everything().fields].concat();
    Some(Change::safe(object, Action::Start, fields, next).caused_by(Cause::Drift))
}

fn update(fit: Fit, member: &Member, plan: &mut Plan) -> Option<Change> {
    let disks = fit.slots();
    let (fields, step) =
        fit.update((disks != member.mark.disks).then(|| Mark { disks, ..member.mark.clone() }.into()))?;
    Some(Change::safe(fit.guest.object(), Action::Update, fields, decide(plan, fit.guest.object(), step)))
}
