//! Taking members away: nodes that have left Git, and the stale etcd members of lost control planes.

use std::net::Ipv4Addr;

use super::bootstrap::Life;
use super::facts::{Facts, Member, Standing};
use super::gates::REMOVAL;
use super::{guest, ha};
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    replace_lost(facts, plan);
    for leaver in &facts.leavers {
        let pods = bare_pods(leaver.kube, plan);
        let covers =
            |claim: &Claim| claim.target == REMOVAL && pods.iter().flatten().all(|pod| claim.pods.contains(pod));
        let is_covered = leaver.mark.claim.as_ref().is_some_and(covers);
        let is_begun = leaver.mark.leaving || is_covered;
        let next = advance(facts, leaver, is_begun, pods.as_deref());
        let next = next.unwrap_or_else(|problem| plan.refuse(leaver.node_object(), problem));
        let pods = pods.unwrap_or_default();
        let mut fields = vec![match leaver.vm {
            Some(vm) => Field::removed("vm", format!("{} on {}", vm.vmid, vm.host)),
            None => Field::removed("config and data", format!("on {}", leaver.address())),
        }];
        fields.extend(leaver.vm.into_iter().flat_map(guest::lost_disks));
        fields.extend(
            facts.etcd_member(leaver.address()).map(|member| Field::removed("etcd member", format!("{:x}", member.id))),
        );
        fields.extend(leaver.kube.map(|node| Field::removed("Node object", &node.name)));
        fields.extend(leaver.ha.and(leaver.vm).map(|vm| Field::removed("HA entries", format!("vm:{}", vm.vmid))));
        fields.extend(pod_fields(&pods));
        let agreed =
            [&facts.cluster.name, REMOVAL, leaver.name(), leaver.vm.and_then(LiveVm::uuid).unwrap_or_default()];
        let gate = Gate::new(agreed.into_iter().chain(pods.iter().map(String::as_str)));
        let has_consent = is_covered && leaver.is_claim_current();
        let change = Change::destructive(
            leaver.node_object(),
            Action::Remove,
            fields,
            next,
            (!has_consent).then(|| gate.clone()),
        );
        plan.changes.push(change.covered_by(&gate).caused_by(Cause::Commit));
    }
}

/// The pods that go for good with a Node. None until they have been read.
pub fn bare_pods(node: Option<&KubeNode>, plan: &mut Plan) -> Option<Vec<String>> {
    let Some(node) = node else { return Some(Vec::new()) };
    plan.unread_pods.extend(node.pods.is_none().then(|| node.name.clone()));
    node.bare_pods()
}

pub fn pod_fields(pods: &[String]) -> impl Iterator<Item = Field> {
    pods.iter().map(|pod| Field::removed(format!("pod {pod}"), "without a controller"))
}

fn check_destroyable(leaver: &Member) -> Result<(), Problem> {
    leaver.vm.map_or(Ok(()), |vm| guest::check_destroyable(vm, &leaver.mark.disks))
}

fn advance(facts: &Facts, leaver: &Member, is_begun: bool, pods: Option<&[String]>) -> Result<Next, Problem> {
    let key = (leaver.node_object(), Action::Remove);
    if let Some(held) = leaver.held() {
        return Ok(Next::Waits(held));
    }
    if facts.halt_of(leaver).is_some() {
        return Ok(facts.while_halted(leaver));
    }
    if leaver.mark.leaving {
        // It may have been down when its removal began, and have come up since.
        let drain = facts.drain(leaver, &key, REMOVAL).filter(|_| leaver.talos().is_some());
        return drain.map_or_else(|| dismantle(facts, leaver), Ok);
    }
    if !is_begun && leaver.mark.claim.is_some() && facts.ailment(leaver).is_none() {
        let release = || leaver.remark("release the node", |mark| (mark.claim, mark.halt) = (None, None));
        return Ok(facts.uncordon(leaver).unwrap_or_else(release));
    }
    check_destroyable(leaver)?;
    check_quorum(facts, leaver.address())?;
    if leaver.mark.halt.is_some() {
        return Ok(leaver.remark("lift the halt", |mark| mark.halt = None));
    }
    if is_begun && facts.life != Life::Unborn && facts.kubernetes().is_none() {
        return Ok(Blocker::Health.because("Kubernetes does not answer"));
    }
    if is_begun {
        let leave = || leaver.remark("record that it is leaving", |mark| mark.leaving = true);
        return Ok(facts.vacate(leaver, &key, REMOVAL).unwrap_or_else(leave));
    }
    if let Some(wait) = obstacle(facts, leaver, &key) {
        return Ok(wait);
    }
    let Some(pods) = pods else { return Ok(Blocker::Health.because("its pods cannot be read")) };
    let claim = Claim { pods: pods.to_vec(), ..leaver.new_claim(REMOVAL.into()) };
    let edit = Box::new(leaver.edit(|mark| mark.claim = Some(claim)));
    Ok(Step::Claim {
        edit,
        node: leaver.address(),
        installer: None,
        config: None,
        snapshot_from: facts.snapshot_before(leaver),
    }
    .into())
}

fn obstacle(facts: &Facts, leaver: &Member, key: &ChangeKey) -> Option<Next> {
    if facts.life == Life::Unborn {
        return facts.unknown().map(|node| Blocker::Health.because(format!("the VM of {} cannot be read", node.name)));
    }
    if facts.kubernetes().is_none() {
        return Some(Blocker::Health.because("Kubernetes does not answer"));
    }
    // Removing a node that is down takes nothing from the cluster, and may be what lets the others go on.
    let is_missed = leaver.kube.is_some_and(|node| node.ready) && facts.objection_to_losing(leaver).is_some();
    if facts.is_down(leaver) && leaver.vote().is_none() && !is_missed {
        let busy = facts.claimant().filter(|claimant| !claimant.is(leaver) && claimant.mark.leaving);
        let busy = busy.map(|claimant| Blocker::Turn.because(format!("{} goes first", claimant.name())));
        // One that is only booting will soon have pods again, and is then drained.
        let may_recover =
            leaver.is_powered() && leaver.counts() && facts.controls.counted(key, Countdown::Repair) < facts.patience();
        return busy
            .or_else(|| may_recover.then(|| Countdown::Repair.because(format!("{} may yet come up", leaver.name()))));
    }
    let is_new = |standing: &Standing| !matches!(standing, Standing::Ours(member) if member.mark.joined);
    let newcomer = facts.slots.iter().find(|(_, standing)| is_new(standing));
    let newcomer = || newcomer.map(|(node, _)| Blocker::Turn.because(format!("{} joins first", node.name)));
    let objection = || facts.objection_to_losing(leaver).map(|why| Blocker::Health.because(why));
    let closed = match facts.casualty {
        _ if leaver.mark.claim.is_some() => None,
        Some(casualty) if casualty.node == leaver.name() => facts.busy(),
        _ => facts.queue_closed_to(leaver),
    };
    closed.or_else(newcomer).or_else(objection).or_else(|| facts.failing_check(leaver, key, REMOVAL))
}

fn dismantle(facts: &Facts, leaver: &Member) -> Result<Next, Problem> {
    if facts.life != Life::Unborn && facts.kubernetes().is_none() {
        return Ok(Blocker::Health.because("Kubernetes does not answer"));
    }
    if facts.life != Life::Unborn && facts.life != Life::Alive {
        return Ok(Blocker::Health.because("etcd does not answer"));
    }
    // Asked at every move, since a node that reboots with its config joins again.
    if let Some(member) = facts.etcd_member(leaver.address()) {
        check_quorum(facts, leaver.address())?;
        return Ok(match leaver.vote() {
            Some(_) => (facts.voters_objection(leaver))
                .map_or_else(|| Step::LeaveEtcd(facts.clearance(leaver)).into(), |why| Blocker::Health.because(why)),
            None => remove_member(facts, member, leaver.address()),
        });
    }
    let Some(vm) = leaver.vm else { return Ok(erase(leaver)) };
    Ok(match (ha::dismantle(&facts.observed.estate, &leaver.mark.owner(), vm), leaver.node_at()) {
        // The VM goes last, because its mark is the record of the removal.
        (Step::DestroyVm(_), Some(node)) => Step::DeleteNode(node),
        (last @ Step::DestroyVm(_), None) => check_destroyable(leaver).map(|()| last)?,
        (step, _) => step,
    }
    .into())
}

/// Bare metal that keeps its config would register again.
fn erase(leaver: &Member) -> Next {
    match leaver.talos() {
        Some(talos) if ["running", "booting"].contains(&&*talos.stage) => {
            Step::Reset { node: leaver.address(), boot_id: talos.boot_id.clone() }.into()
        }
        Some(talos) => Blocker::Progress.because(format!("it is {}", talos.stage)),
        None if matches!(leaver.machine, Some(Machine::Silent(_))) && leaver.kube.is_some_and(|node| node.ready) => {
            Blocker::Progress.because("it does not answer, though its Node is Ready")
        }
        None => Step::Forget { name: leaver.name().to_owned(), node: leaver.node_at() }.into(),
    }
}

fn check_quorum(facts: &Facts, address: Ipv4Addr) -> Result<(), Problem> {
    let Some((etcd, leaver)) = facts.observed.etcd.known().zip(facts.etcd_member(address)) else { return Ok(()) };
    let staying = etcd.members.iter().filter(|member| !member.learner && member.id != leaver.id).count();
    let healthy = facts.other_voters(address).len();
    if healthy > staying / 2 {
        return Ok(());
    }
    let problem =
        Problem::new(format!("without it, etcd would have {healthy} healthy of {staying} members, and no quorum"));
    Err(problem.hint("mend or add the other control planes first"))
}

pub fn remove_stale_member(facts: &Facts, member: &EtcdMember, address: Ipv4Addr) -> Result<Next, Problem> {
    check_quorum(facts, address).map(|()| remove_member(facts, member, address))
}

fn remove_member(facts: &Facts, member: &EtcdMember, address: Ipv4Addr) -> Next {
    let voters = facts.other_voters(address);
    match voters.first() {
        Some(through) => Step::RemoveEtcdMember { through: *through, id: member.id, voters }.into(),
        None => Blocker::Health.because("etcd does not answer"),
    }
}

/// A control plane that has lost its VM or its data cannot join while its old member is listed.
fn replace_lost(facts: &Facts, plan: &mut Plan) {
    for (node, standing) in facts.slots.iter().filter(|(node, _)| node.role == Role::ControlPlane) {
        let Some(member) = facts.etcd_member_of(node) else { continue };
        let has_no_data = |own: &Member| match own.machine {
            Some(Machine::Maintenance { .. }) => true,
            Some(Machine::Configured(talos)) => {
                own.mark.joined && !member.learner && matches!(talos.etcd, Seen::Absent)
            }
            _ => false,
        };
        if !matches!(standing, Standing::Missing) && !matches!(standing, Standing::Ours(own) if has_no_data(own)) {
            continue;
        }
        let (object, id) = (Object::Node(node.name.clone()), format!("{:x}", member.id));
        let next = remove_stale_member(
            facts,
            member,
            node.ip.or(member.addresses.first().copied()).unwrap_or(Ipv4Addr::UNSPECIFIED),
        );
        let next = next.unwrap_or_else(|problem| plan.refuse(object.clone(), problem));
        let gate = Gate { urgent: true, ..Gate::new([&facts.cluster.name, "replace", &node.name, &id]) };
        let change = Change::destructive(
            object,
            Action::Replace,
            vec![Field::removed("stale etcd member", id)],
            next,
            Some(gate),
        );
        plan.changes.push(change.caused_by(Cause::Drift));
    }
}
