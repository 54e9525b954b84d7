//! The queue for whatever reboots a node. All that is due on a node shares one drain and, where it can, one reboot.

mod claimed;

use std::time::Duration;

use super::config;
use super::due::Due;
use super::facts::{Facts, Member};
use super::guest::Stop;
use super::versions::Course;
use kedge_base::problem::Problem;
use kedge_machineconfig::{Schematic, compatibility};
use kedge_model::*;

/// How long an unclaimed node must have been down before it is rebooted without a drain.
const DOWN_FOR_GOOD: Duration = Duration::from_secs(300);

pub fn plan(facts: &Facts, dues: &[Due], plan: &mut Plan) {
    let is_touched = |due: &Due| {
        due.member.mark.claim.is_some()
            || (due.member.mark.halt.is_some() && due.member.mark.unverified.is_none())
            || due.member.kube.is_some_and(|node| node.hold.is_some())
    };
    let mut queue: Vec<_> = dues.iter().filter(|due| due.needs_reboot() || is_touched(due)).collect();
    if queue.is_empty() {
        return;
    }
    // A node that is down closes the gates to all the others, so it goes first. One that has yet to join goes last.
    queue.sort_by_key(|due| (!is_touched(due), !due.member.mark.joined, !facts.is_down(&due.member)));
    let (gate, closed, first) = (gate(facts), facts.queue_closed(), queue[0].member);
    for due in queue {
        let member = &due.member;
        if due.needs_reboot() {
            name_bare_pods(member, plan);
        }
        let (next, to_pass) = if let Some(held) = member.held() {
            (Next::Waits(held), None)
        } else if facts.halt_of(member).is_some() {
            (facts.while_halted(member), None)
        } else if let Some(claim) = &member.mark.claim {
            claimed::advance(facts, due, claim, &gate)
        } else if is_touched(due) {
            (tidy(facts, due), None)
        } else {
            let turn = || (!member.is(&first)).then(|| Blocker::Turn.because(format!("{} goes first", first.name())));
            // A node that its new config has broken may need a reboot to be mended.
            let is_broken = member.mark.unverified.is_some() && facts.is_down(member);
            let closed = || if is_broken { facts.queue_closed_to(member) } else { closed.clone() };
            let next = facts.course.frozen().or_else(closed).or_else(turn).map_or_else(|| begin(facts, due), Ok);
            (next.unwrap_or_else(|problem| plan.refuse(member.node_object(), problem)), Some(gate.clone()))
        };
        let change = Change::disruptive(member.node_object(), Action::Roll, due.roll_fields(), next, to_pass);
        plan.changes.push(change.covered_by(&gate));
    }
}

/// A drain leaves them where they are, since nothing would make them again.
fn name_bare_pods(member: &Member, plan: &mut Plan) {
    let Some(node) = member.kube else { return };
    match node.bare_pods() {
        None => drop(plan.unread_pods.insert(node.name.clone())),
        Some(pods) if pods.is_empty() => {}
        Some(pods) => {
            let problem = Problem::new(format!(
                "these pods have no controller, and go down with its reboot: {}",
                pods.join(", ")
            ));
            plan.find(
                FindingKind::Notice,
                member.node_object(),
                problem.hint("they are not evicted, and stay on the node"),
            );
        }
    }
}

/// One approval covers the whole rollout, and no other.
pub fn gate(facts: &Facts) -> Gate {
    let cluster = facts.cluster;
    let is_new = |talos: &Talos| cluster.talos.minor() > talos.image.version.minor().max(compatibility::NEWEST_KNOWN);
    let is_new = !cluster.policy.external_upgrades && facts.members().any(|member| member.talos().is_some_and(is_new));
    let because = is_new.then(|| format!("Talos {} is newer than this kedge knows", cluster.talos.minor()));
    let targets = cluster.nodes.iter().map(|node| facts.target(node));
    Gate { because, ..Gate::new([cluster.name.clone(), "roll".into()].into_iter().chain(targets)) }
}

/// Clears a lifted halt, or a cordon whose claim went with a lost VM.
fn tidy(facts: &Facts, due: &Due) -> Next {
    let member = &due.member;
    match facts.ailment(member) {
        _ if member.mark.halt.is_some() => member.remark("lift the halt", |mark| mark.halt = None),
        Some(ailment) => Blocker::Health.because(ailment),
        None => facts.uncordon(member).unwrap_or_else(|| Blocker::Health.because("Kubernetes does not answer")),
    }
}

fn begin(facts: &Facts, due: &Due) -> Result<Next, Problem> {
    let member = &due.member;
    let (key, target) = ((member.node_object(), Action::Roll), facts.target(due.node));
    let rejected = facts.controls.setback(&key).filter(|setback| setback.kind == SetbackKind::Rejected);
    if let Some(setback) = rejected.filter(|_| due.image.is_none()) {
        return Err(Problem::new(&setback.reason).hint("mend the patches"));
    }
    if let Some(wait) = obstacle(facts, due, &key, &target) {
        return Ok(wait);
    }
    let from = member.talos().map(|talos| talos.image.version.clone());
    let claim = Claim { from, mending: facts.is_down(member), ..member.new_claim(target) };
    Ok(Step::Claim {
        edit: Box::new(member.edit(|mark| mark.claim = Some(claim))),
        node: member.address(),
        installer: due.image.as_ref().map(|image| installer(facts, due, image)),
        config: due.config_for_reboot().filter(|_| rejected.is_none()).cloned(),
        snapshot_from: facts.snapshot_before(member),
    }
    .into())
}

fn obstacle(facts: &Facts, due: &Due, key: &ChangeKey, target: &str) -> Option<Next> {
    let member = &due.member;
    if due.image.is_some() && facts.course == Course::KubernetesFirst {
        return Some(
            Blocker::Turn.because("Kubernetes is upgraded first, since the new Talos does not support its version"),
        );
    }
    let networks = due.fit.map(|fit| fit.yard.await_vnets(fit.guest, Some(fit.vm), &fit.vm.host));
    if let Some(Err(Stop::Waits(wait))) = networks.filter(|_| due.needs_power_cycle()) {
        return Some(Next::Waits(wait));
    }
    if due.before_reboot.is_some() && config::pending(facts, due).is_some() {
        return Some(Blocker::Turn.because("its network settings are tried first"));
    }
    if let Some(wait) = downtime(facts, member) {
        return Some(wait);
    }
    let objection = facts.objection_to_losing(member).filter(|_| member.counts());
    let health = match objection {
        Some(objection) => Some(Blocker::Health.because(facts.ailment(member).unwrap_or(objection))),
        None => await_recovery(facts, due, key),
    };
    let check = || facts.failing_check(member, key, target).filter(|_| !facts.is_down(member));
    health.or_else(check).or_else(|| facts.settling())
}

fn downtime(facts: &Facts, member: &Member) -> Option<Next> {
    let voters = facts.control_planes().filter(|peer| peer.counts()).count();
    let reason =
        "with under three control planes, this reboot takes the API down; set `policy.allowDowntime: true` to consent";
    (member.vote().is_some() && voters < 3 && !facts.cluster.policy.allow_downtime)
        .then(|| Blocker::Person.because(reason))
}

/// The wait for a node that is all that ails in its cluster. It ends, since what is due may be what would mend it.
fn await_recovery(facts: &Facts, due: &Due, key: &ChangeKey) -> Option<Next> {
    let member = &due.member;
    let ailment = facts.ailment(member)?;
    // One that is silent may only be out of the bastion's reach.
    let is_surely_down =
        facts.is_down(member) && (member.talos().is_some() || member.kube.is_some_and(|node| !node.ready));
    if !is_surely_down {
        return Some(Blocker::Health.because(ailment));
    }
    let wait = if facts.controls.orders.attended && member.mark.joined { facts.patience() } else { DOWN_FOR_GOOD };
    (facts.controls.counted(key, Countdown::Repair) < wait).then(|| Countdown::Repair.because(ailment))
}

fn installer(facts: &Facts, due: &Due, image: &Image) -> Installer {
    let (cluster, member) = (facts.cluster, &due.member);
    let schematic = due.node.schematic.clone().or_else(|| {
        let plain = Schematic::default();
        image.schematic.is_none().then(|| SchematicChoice { id: plain.id(), text: Some(plain.canonical()) })
    });
    let id = image.schematic.as_ref().or(schematic.as_ref().map(|schematic| &schematic.id));
    Installer {
        reference: cluster.factory.installer(
            due.node.build,
            id.expect("the plain schematic stands in for none"),
            &image.version,
        ),
        schematic,
        lifecycle: member.talos().is_some_and(|talos| talos.image.version.minor() >= Minor::v1(13)),
        force: member.is_control_plane()
            && (member.vote().is_none() || facts.other_voters(member.address()).len() == 1),
        may_have_installed: None,
    }
}
