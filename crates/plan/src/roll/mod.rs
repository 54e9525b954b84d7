//! The queue for whatever reboots a node. All that is due on a node shares one drain and, where it can, one reboot.

mod claimed;

use std::time::Duration;

use super::config;
use super::diff::NodeDiff;
use super::guest::Stop;
use super::versions::UpgradeOrder;
use super::view::{ClusterView, ManagedNode};
use kedge_base::problem::Problem;
use kedge_machineconfig::{Schematic, compatibility};
use kedge_model::*;

/// How long an unclaimed node must have been down before it is rebooted without a drain.
const DOWN_FOR_GOOD: Duration = Duration::from_secs(300);

pub fn plan(view: &ClusterView, diffs: &[NodeDiff], plan: &mut Plan) {
    let is_touched = |diff: &NodeDiff| {
        diff.member.mark.claim.is_some()
            || (diff.member.mark.halt.is_some() && diff.member.mark.unverified.is_none())
            || diff.member.kube.is_some_and(|node| node.cordon_annotation.is_some())
    };
    let mut queue: Vec<_> = diffs.iter().filter(|diff| diff.needs_reboot() || is_touched(diff)).collect();
    if queue.is_empty() {
        return;
    }
    // A node that is down closes the gates to all the others, so it goes first. One that has yet to join goes last.
    queue.sort_by_key(|diff| (!is_touched(diff), !diff.member.mark.joined, !view.is_down(&diff.member)));
    let (approval, closed, first) = (approval(view), view.queue_closed(), queue[0].member);
    for diff in queue {
        let member = &diff.member;
        if diff.needs_reboot() {
            name_bare_pods(member, plan);
        }
        let (next, to_pass) = if let Some(operator_hold) = member.operator_hold() {
            (Next::Waits(operator_hold), None)
        } else if view.halt_of(member).is_some() {
            (view.while_halted(member), None)
        } else if let Some(claim) = &member.mark.claim {
            claimed::advance(view, diff, claim, &approval)
        } else if is_touched(diff) {
            (tidy(view, diff), None)
        } else {
            let turn = || (!member.is(&first)).then(|| Blocker::Queued.because(format!("{} goes first", first.name())));
            // A node that its new config has broken may need a reboot to be fixed.
            let is_broken = member.mark.unverified.is_some() && view.is_down(member);
            let closed = || if is_broken { view.queue_closed_to(member) } else { closed.clone() };
            let next = view.upgrade_order.frozen().or_else(closed).or_else(turn).map_or_else(|| begin(view, diff), Ok);
            (next.unwrap_or_else(|problem| plan.refuse(member.node_object(), problem)), Some(approval.clone()))
        };
        let change = Change::disruptive(member.node_object(), Action::Roll, diff.roll_fields(), next, to_pass);
        plan.changes.push(change.covered_by(&approval));
    }
}

/// A drain leaves them where they are, since nothing would make them again.
fn name_bare_pods(member: &ManagedNode, plan: &mut Plan) {
    let Some(node) = member.kube else { return };
    match crate::drain::bare_pods(node) {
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
pub fn approval(view: &ClusterView) -> Approval {
    let cluster = view.cluster;
    let is_new =
        |talos: &TalosState| cluster.talos.minor() > talos.image.version.minor().max(compatibility::NEWEST_KNOWN);
    let is_new = !cluster.policy.external_upgrades && view.members().any(|member| member.talos().is_some_and(is_new));
    let required_because = is_new.then(|| format!("Talos {} is newer than this kedge knows", cluster.talos.minor()));
    let targets = cluster.nodes.iter().map(|node| view.target(node));
    Approval { required_because, ..Approval::new([cluster.name.clone(), "roll".into()].into_iter().chain(targets)) }
}

/// Clears a lifted halt, or a cordon whose claim went with a lost VM.
fn tidy(view: &ClusterView, diff: &NodeDiff) -> Next {
    let member = &diff.member;
    match view.unhealthy_reason(member) {
        _ if member.mark.halt.is_some() => member.update_mark("lift the halt", |mark| mark.halt = None),
        Some(unhealthy_reason) => Blocker::Health.because(unhealthy_reason),
        None => view.uncordon(member).unwrap_or_else(|| Blocker::Health.because("Kubernetes does not answer")),
    }
}

fn begin(view: &ClusterView, diff: &NodeDiff) -> Result<Next, Problem> {
    let member = &diff.member;
    let (key, target) = ((member.node_object(), Action::Roll), view.target(diff.node));
    let rejected = view.context.step_error(&key).filter(|step_error| step_error.kind == StepErrorKind::Rejected);
    if let Some(step_error) = rejected.filter(|_| diff.image.is_none()) {
        return Err(Problem::new(&step_error.reason).hint("fix the patches"));
    }
    if let Some(wait) = obstacle(view, diff, &key, &target) {
        return Ok(wait);
    }
    let from = member.talos().map(|talos| talos.image.version.clone());
    let claim = Claim { from, repairing: view.is_down(member), ..member.new_claim(target) };
    Ok(Step::Claim {
        edit: Box::new(member.edit(|mark| mark.claim = Some(claim))),
        node: member.address(),
        installer: diff.image.as_ref().map(|image| installer(view, diff, image)),
        config: diff.config_for_reboot().filter(|_| rejected.is_none()).cloned(),
        snapshot_from: view.snapshot_before(member),
    }
    .into())
}

fn obstacle(view: &ClusterView, diff: &NodeDiff, key: &ChangeKey, target: &str) -> Option<Next> {
    let member = &diff.member;
    if diff.image.is_some() && view.upgrade_order == UpgradeOrder::KubernetesFirst {
        return Some(
            Blocker::Queued.because("Kubernetes is upgraded first, since the new Talos does not support its version"),
        );
    }
    let networks =
        diff.vm_diff.map(|vm_diff| vm_diff.provisioner.await_vnets(vm_diff.guest, Some(vm_diff.vm), &vm_diff.vm.host));
    if let Some(Err(Stop::Waits(wait))) = networks.filter(|_| diff.needs_power_cycle()) {
        return Some(Next::Waits(wait));
    }
    if diff.before_reboot.is_some() && config::pending(view, diff).is_some() {
        return Some(Blocker::Queued.because("its network settings are tried first"));
    }
    if let Some(wait) = downtime(view, member) {
        return Some(wait);
    }
    let objection = view.objection_to_losing(member).filter(|_| member.has_joined());
    let health = match objection {
        Some(objection) => Some(Blocker::Health.because(view.unhealthy_reason(member).unwrap_or(objection))),
        None => await_recovery(view, diff, key),
    };
    let check = || view.failing_check(member, key, target).filter(|_| !view.is_down(member));
    health.or_else(check).or_else(|| view.settling())
}

fn downtime(view: &ClusterView, member: &ManagedNode) -> Option<Next> {
    let voters = view.control_planes().filter(|peer| peer.has_joined()).count();
    let reason =
        "with under three control planes, this reboot takes the API down; set `policy.allowDowntime: true` to consent";
    (member.etcd_voter_id().is_some() && voters < 3 && !view.cluster.policy.allow_downtime)
        .then(|| Blocker::Operator.because(reason))
}

/// The wait for a node that is all that ails in its cluster. It ends, since what is due may be what would fix it.
fn await_recovery(view: &ClusterView, diff: &NodeDiff, key: &ChangeKey) -> Option<Next> {
    let member = &diff.member;
    let unhealthy_reason = view.unhealthy_reason(member)?;
    // One that is silent may only be out of the bastion's reach.
    let is_surely_down =
        view.is_down(member) && (member.talos().is_some() || member.kube.is_some_and(|node| !node.ready));
    if !is_surely_down {
        return Some(Blocker::Health.because(unhealthy_reason));
    }
    let wait = if view.context.options.interactive && member.mark.joined { view.ack_timeout() } else { DOWN_FOR_GOOD };
    (view.context.counted(key, Countdown::Repair) < wait).then(|| Countdown::Repair.because(unhealthy_reason))
}

fn installer(view: &ClusterView, diff: &NodeDiff, image: &Image) -> Installer {
    let (cluster, member) = (view.cluster, &diff.member);
    let schematic = diff.node.schematic.clone().or_else(|| {
        let plain = Schematic::default();
        image.schematic.is_none().then(|| SchematicChoice { id: plain.id(), text: Some(plain.canonical()) })
    });
    let id = image.schematic.as_ref().or(schematic.as_ref().map(|schematic| &schematic.id));
    Installer {
        reference: cluster.factory.installer(
            diff.node.build,
            id.expect("the plain schematic stands in for none"),
            &image.version,
        ),
        schematic,
        lifecycle: member.talos().is_some_and(|talos| talos.image.version.minor() >= Minor::v1(13)),
        force: member.is_control_plane()
            && (member.etcd_voter_id().is_none() || view.other_voters(member.address()).len() == 1),
        may_have_installed: None,
    }
}
