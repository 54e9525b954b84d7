//! Bootstrapping etcd exactly once. A node guards only its own data directory, so the record is kept in the marks.

use super::facts::{Facts, Member, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Life {
    /// Nothing says that etcd has ever run.
    Unborn,
    /// etcd answers.
    Alive,
    /// It has run, does not answer, and its data may still be there.
    Unwell,
    /// It has run, and no control plane has its data.
    Lost,
}

pub fn life(facts: &Facts) -> Life {
    if facts.observed.etcd.known().is_some() {
        return Life::Alive;
    }
    let proves = |member: Member| {
        let recorded = matches!(member.mark.bootstrap, Some(Bootstrap::Bootstrapped | Bootstrap::Restoring { .. }));
        recorded || member.counts() || (!member.is_control_plane() && member.talos().is_some())
    };
    // With every VM gone, only a state directory knows, or the person who holds a snapshot.
    let is_remembered = facts.controls.orders.restore || facts.controls.was_bootstrapped;
    if !facts.members().any(proves) && !is_remembered {
        return Life::Unborn;
    }
    // One that was made for a restore has had no data unless it was the one asked.
    let is_fresh = |member: &Member| {
        matches!(member.mark.bootstrap, Some(Bootstrap::Restoring { asked: None, .. })) && !member.counts()
    };
    let is_bare = |member: Member| {
        is_empty(&member) || is_fresh(&member) || matches!(member.machine, Some(Machine::Maintenance { .. }))
    };
    let is_hidden = |(node, standing): &(&Node, Standing)| {
        node.role == Role::ControlPlane && matches!(standing, Standing::Unknown(_) | Standing::Foreign(_))
    };
    if facts.control_planes().all(is_bare) && !facts.slots.iter().any(is_hidden) { Life::Lost } else { Life::Unwell }
}

fn is_empty(member: &Member) -> bool {
    member.talos().is_some_and(|talos| matches!(talos.etcd, Seen::Absent))
}

/// The node that the marks say is to found etcd, or else the first.
fn founder<'a>(facts: &Facts<'a>) -> &'a str {
    let recorded = facts.control_planes().filter_map(|member| match &member.mark.bootstrap {
        Some(Bootstrap::Bootstrapping { node, .. } | Bootstrap::Restoring { node, .. }) => Some(node.as_str()),
        _ => None,
    });
    let exists = |name: &&str| {
        facts.cluster.control_planes().any(|node| node.name == *name)
            || facts.leavers.iter().any(|leaver| leaver.name() == *name)
    };
    let first = facts.cluster.control_planes().map(|node| node.name.as_str());
    recorded.filter(exists).chain(first).next().expect("a cluster has a control plane")
}

pub fn record_for_new(facts: &Facts, node: &Node) -> Option<Bootstrap> {
    match (facts.life, node.role) {
        (Life::Unborn, _) => None,
        (Life::Lost, Role::ControlPlane) => Some(Bootstrap::Restoring { node: founder(facts).to_owned(), asked: None }),
        (Life::Alive, _) => Some(Bootstrap::Bootstrapped),
        _ => facts
            .members()
            .find_map(|member| member.mark.bootstrap.clone().filter(|record| *record == Bootstrap::Bootstrapped)),
    }
}

/// Why a control plane may not be made or configured yet.
pub fn room_for_control_plane(facts: &Facts, node: &Node) -> Option<Next> {
    match facts.life {
        Life::Alive => {
            facts.etcd_member_of(node).map(|_| Blocker::Turn.because("its stale etcd member is removed first"))
        }
        Life::Unwell => Some(Blocker::Health.because("etcd does not answer")),
        Life::Lost => (!facts.controls.orders.restore).then(|| Blocker::Person.because("etcd's data is lost")),
        Life::Unborn => {
            facts.unknown().map(|node| Blocker::Health.because(format!("the VM of {} cannot be read", node.name)))
        }
    }
}

/// The writes that put `bootstrapped` on each VM that lacks it.
pub fn unrecorded(facts: &Facts) -> Vec<Edit> {
    let members = facts
        .members()
        .filter(|member| member.mark.bootstrap != Some(Bootstrap::Bootstrapped) && member.held().is_none());
    members.map(|member| member.edit(|mark| mark.bootstrap = Some(Bootstrap::Bootstrapped))).collect()
}

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let restore = facts.controls.orders.restore;
    let restoring =
        facts.control_planes().any(|member| matches!(member.mark.bootstrap, Some(Bootstrap::Restoring { .. })));
    let founding =
        facts.control_planes().any(|member| matches!(member.mark.bootstrap, Some(Bootstrap::Bootstrapping { .. })));
    let next = match facts.life {
        Life::Alive => match unrecorded(facts) {
            edits if edits.is_empty() => return,
            edits => Step::Record { edits, purpose: "record the bootstrap on every VM", snapshot_from: None }.into(),
        },
        Life::Unborn => found(facts, false),
        Life::Lost if restore => found(facts, true),
        Life::Lost => {
            let problem =
                Problem::new("this cluster was bootstrapped before, and no control plane has its data any more");
            let hint = format!(
                "pause any daemon and run `kedge restore {}`, or give a new cluster a new secrets bundle",
                facts.cluster.name
            );
            return plan.find(FindingKind::Halted, Object::Etcd, problem.hint(hint));
        }
        Life::Unwell if restoring || founding => Blocker::Progress.because("etcd is starting"),
        Life::Unwell => return,
    };
    let action = if restoring || facts.life == Life::Lost { Action::Restore } else { Action::Bootstrap };
    let change = Change::safe(Object::Etcd, action, vec![Field::added("on", founder(facts))], next);
    let change = if action == Action::Restore { change.risky(Impact::Destructive, None) } else { change };
    // Bare metal has nothing that would remember a bootstrap through the loss of both etcd and the journal.
    let is_unproven = facts.life == Life::Unborn && facts.cluster.guests().next().is_none();
    let because = Some("no VM's mark can tell that this cluster has never been bootstrapped".into());
    let gate = Gate {
        because,
        urgent: true,
        ..Gate::new([&facts.cluster.name, "bootstrap", &facts.cluster.bundle_fingerprint])
    };
    let change = Change { gate: is_unproven.then_some(gate), ..change };
    plan.changes.push(change.queued().caused_by(Cause::Commit));
}

fn found(facts: &Facts, recover: bool) -> Next {
    if let Some(wait) = obstacle(facts) {
        return wait;
    }
    let name = founder(facts);
    let Some((_, chosen)) = facts.declared().find(|(node, _)| node.name == name) else {
        return Blocker::Turn.because(format!("{name}, which was chosen to found etcd, is removed first"));
    };
    let record = |asked| match recover {
        true => Some(Bootstrap::Restoring { node: name.to_owned(), asked }),
        false => Some(Bootstrap::Bootstrapping { node: name.to_owned(), asked }),
    };
    let asked = match &chosen.mark.bootstrap {
        Some(Bootstrap::Bootstrapping { asked, .. } | Bootstrap::Restoring { asked, .. }) => *asked,
        _ => None,
    };
    let uninformed =
        facts.control_planes().filter(|member| ![record(None), record(asked)].contains(&member.mark.bootstrap));
    let edits: Vec<_> = uninformed.map(|member| member.edit(|mark| mark.bootstrap = record(None))).collect();
    if !edits.is_empty() {
        return Step::Record { edits, purpose: "record which node founds etcd", snapshot_from: None }.into();
    }
    // The call is answered before etcd writes anything.
    let key = (Object::Etcd, if recover { Action::Restore } else { Action::Bootstrap });
    if asked.is_some_and(|time| {
        facts.controls.elapsed(time) < facts.patience() || facts.controls.stepped_within(&key, facts.patience())
    }) {
        return Blocker::Progress.because(format!("{name} has been asked"));
    }
    let edit = Box::new(chosen.edit(|mark| mark.bootstrap = record(Some(facts.controls.now))));
    let others = facts.control_planes().filter(|member| !member.is(&chosen)).map(|member| member.address()).collect();
    Step::Bootstrap { edit, node: chosen.address(), others, recover }.into()
}

/// Every control plane must answer, be past early boot and have an empty data directory.
fn obstacle(facts: &Facts) -> Option<Next> {
    if let Some(node) = facts.unknown() {
        return Some(Blocker::Health.because(format!("the VM of {} cannot be read", node.name)));
    }
    let is_ours = |standing: &Standing| matches!(standing, Standing::Ours(_));
    let unbuilt = facts.slots.iter().find(|(node, standing)| node.role == Role::ControlPlane && !is_ours(standing));
    let unready = facts.control_planes().find(|member| !is_empty(member)).map(|member| member.name());
    let first = unbuilt.map(|(node, _)| node.name.as_str()).or(unready);
    let held = || facts.control_planes().find_map(|member| member.held()).map(Next::Waits);
    first.map(|name| Blocker::Turn.because(format!("{name} is configured first"))).or_else(held)
}
