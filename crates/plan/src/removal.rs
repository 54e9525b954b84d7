//! Taking members away: nodes that have left Git, and the stale etcd members of lost control planes.

use std::net::Ipv4Addr;

use super::bootstrap::EtcdState;
use super::gates::REMOVAL;
use super::view::{ClusterView, ManagedNode, Standing};
use super::{guest, ha};
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn plan(view: &ClusterView, plan: &mut Plan) {
    replace_lost(view, plan);
    for removed in &view.removed_nodes {
        let pods = bare_pods(removed.kube, plan);
        let covers =
            |claim: &Claim| claim.target == REMOVAL && pods.iter().flatten().all(|pod| claim.pods.contains(pod));
        let is_covered = removed.mark.claim.as_ref().is_some_and(covers);
        let is_begun = removed.mark.leaving || is_covered;
        let next = advance(view, removed, is_begun, pods.as_deref());
        let next = next.unwrap_or_else(|problem| plan.refuse(removed.node_object(), problem));
        let pods = pods.unwrap_or_default();
        let mut fields = vec![match removed.vm {
            Some(vm) => Field::removed("vm", format!("{} on {}", vm.vmid, vm.host)),
            None => Field::removed("config and data", format!("on {}", removed.address())),
        }];
        fields.extend(removed.vm.into_iter().flat_map(guest::lost_disks));
        fields.extend(
            view.etcd_member(removed.address()).map(|member| Field::removed("etcd member", format!("{:x}", member.id))),
        );
        fields.extend(removed.kube.map(|node| Field::removed("Node object", &node.name)));
        fields.extend(removed.ha.and(removed.vm).map(|vm| Field::removed("HA entries", format!("vm:{}", vm.vmid))));
        fields.extend(pod_fields(&pods));
        let agreed =
            [&view.cluster.name, REMOVAL, removed.name(), removed.vm.and_then(LiveVm::uuid).unwrap_or_default()];
        let approval = Approval::new(agreed.into_iter().chain(pods.iter().map(String::as_str)));
        let has_consent = is_covered && removed.is_claim_current();
        let change = Change::destructive(
            removed.node_object(),
            Action::Remove,
            fields,
            next,
            (!has_consent).then(|| approval.clone()),
        );
        plan.changes.push(change.covered_by(&approval).caused_by(Cause::Commit));
    }
}

/// The pods that go for good with a Node. None until they have been read.
pub fn bare_pods(node: Option<&KubeNode>, plan: &mut Plan) -> Option<Vec<String>> {
    let Some(node) = node else { return Some(Vec::new()) };
    plan.unread_pods.extend(node.pods.is_none().then(|| node.name.clone()));
    crate::drain::bare_pods(node)
}

pub fn pod_fields(pods: &[String]) -> impl Iterator<Item = Field> {
    pods.iter().map(|pod| Field::removed(format!("pod {pod}"), "without a controller"))
}

fn check_destroyable(removed: &ManagedNode) -> Result<(), Problem> {
    removed.vm.map_or(Ok(()), |vm| guest::check_destroyable(vm, &removed.mark.disks))
}

fn advance(
    view: &ClusterView,
    removed: &ManagedNode,
    is_begun: bool,
    pods: Option<&[String]>,
) -> Result<Next, Problem> {
    let key = (removed.node_object(), Action::Remove);
    if let Some(operator_hold) = removed.operator_hold() {
        return Ok(Next::Waits(operator_hold));
    }
    if view.halt_of(removed).is_some() {
        return Ok(view.while_halted(removed));
    }
    if removed.mark.leaving {
        // It may have been down when its removal began, and have come up since.
        let drain = view.drain(removed, &key, REMOVAL).filter(|_| removed.talos().is_some());
        return drain.map_or_else(|| teardown(view, removed), Ok);
    }
    if !is_begun && removed.mark.claim.is_some() && view.unhealthy_reason(removed).is_none() {
        let release = || removed.update_mark("remove the claim", |mark| (mark.claim, mark.halt) = (None, None));
        return Ok(view.uncordon(removed).unwrap_or_else(release));
    }
    check_destroyable(removed)?;
    check_quorum(view, removed.address())?;
    if removed.mark.halt.is_some() {
        return Ok(removed.update_mark("lift the halt", |mark| mark.halt = None));
    }
    if is_begun && view.etcd_state != EtcdState::NotBootstrapped && view.kubernetes().is_none() {
        return Ok(Blocker::Health.because("Kubernetes does not answer"));
    }
    if is_begun {
        let leave = || removed.update_mark("record that it is leaving", |mark| mark.leaving = true);
        return Ok(view.vacate(removed, &key, REMOVAL).unwrap_or_else(leave));
    }
    if let Some(wait) = obstacle(view, removed, &key) {
        return Ok(wait);
    }
    let Some(pods) = pods else { return Ok(Blocker::Health.because("its pods cannot be read")) };
    let claim = Claim { pods: pods.to_vec(), ..removed.new_claim(REMOVAL.into()) };
    let edit = Box::new(removed.edit(|mark| mark.claim = Some(claim)));
    Ok(Step::Claim {
        edit,
        node: removed.address(),
        installer: None,
        config: None,
        snapshot_from: view.snapshot_before(removed),
    }
    .into())
}

fn obstacle(view: &ClusterView, removed: &ManagedNode, key: &ChangeKey) -> Option<Next> {
    if view.etcd_state == EtcdState::NotBootstrapped {
        return view.unknown().map(|node| Blocker::Health.because(format!("the VM of {} cannot be read", node.name)));
    }
    if view.kubernetes().is_none() {
        return Some(Blocker::Health.because("Kubernetes does not answer"));
    }
    // Removing a node that is down takes nothing from the cluster, and may be what lets the others go on.
    let is_missed = removed.kube.is_some_and(|node| node.ready) && view.objection_to_losing(removed).is_some();
    if view.is_down(removed) && removed.etcd_voter_id().is_none() && !is_missed {
        let busy = view.claimant().filter(|claimant| !claimant.is(removed) && claimant.mark.leaving);
        let busy = busy.map(|claimant| Blocker::Queued.because(format!("{} goes first", claimant.name())));
        // One that is only booting will soon have pods again, and is then drained.
        let may_recover = removed.is_powered()
            && removed.has_joined()
            && view.context.counted(key, Countdown::Repair) < view.ack_timeout();
        return busy
            .or_else(|| may_recover.then(|| Countdown::Repair.because(format!("{} may yet come up", removed.name()))));
    }
    let is_new = |standing: &Standing| !matches!(standing, Standing::Ours(member) if member.mark.joined);
    let newcomer = view.nodes.iter().find(|(_, standing)| is_new(standing));
    let newcomer = || newcomer.map(|(node, _)| Blocker::Queued.because(format!("{} joins first", node.name)));
    let objection = || view.objection_to_losing(removed).map(|why| Blocker::Health.because(why));
    let closed = match view.broken_node {
        _ if removed.mark.claim.is_some() => None,
        Some(broken_node) if broken_node.node == removed.name() => view.busy(),
        _ => view.queue_closed_to(removed),
    };
    closed.or_else(newcomer).or_else(objection).or_else(|| view.failing_check(removed, key, REMOVAL))
}

fn teardown(view: &ClusterView, removed: &ManagedNode) -> Result<Next, Problem> {
    if view.etcd_state != EtcdState::NotBootstrapped && view.kubernetes().is_none() {
        return Ok(Blocker::Health.because("Kubernetes does not answer"));
    }
    if view.etcd_state != EtcdState::NotBootstrapped && view.etcd_state != EtcdState::Available {
        return Ok(Blocker::Health.because("etcd does not answer"));
    }
    // Asked at every move, since a node that reboots with its config joins again.
    if let Some(member) = view.etcd_member(removed.address()) {
        check_quorum(view, removed.address())?;
        return Ok(match removed.etcd_voter_id() {
            Some(_) => (view.voters_objection(removed)).map_or_else(
                || Step::LeaveEtcd(view.preconditions(removed)).into(),
                |why| Blocker::Health.because(why),
            ),
            None => remove_member(view, member, removed.address()),
        });
    }
    let Some(vm) = removed.vm else { return Ok(erase(removed)) };
    Ok(match (ha::teardown(&view.observed.proxmox_state, &removed.mark.owner(), vm), removed.node_at()) {
        // The VM goes last, because its mark is the record of the removal.
        (Step::DestroyVm(_), Some(node)) => Step::DeleteNode(node),
        (last @ Step::DestroyVm(_), None) => check_destroyable(removed).map(|()| last)?,
        (step, _) => step,
    }
    .into())
}

/// Bare metal that keeps its config would register again.
fn erase(removed: &ManagedNode) -> Next {
    match removed.talos() {
        Some(talos) if talos.stage.is_running_or_booting() => {
            Step::Reset { node: removed.address(), boot_id: talos.boot_id.clone() }.into()
        }
        Some(talos) => Blocker::Progress.because(format!("it is {}", talos.stage)),
        None if matches!(removed.machine, Some(Machine::Unreachable(_)))
            && removed.kube.is_some_and(|node| node.ready) =>
        {
            Blocker::Progress.because("it does not answer, though its Node is Ready")
        }
        None => Step::Forget { name: removed.name().to_owned(), node: removed.node_at() }.into(),
    }
}

fn check_quorum(view: &ClusterView, address: Ipv4Addr) -> Result<(), Problem> {
    let Some((etcd, removed)) = view.observed.etcd.known().zip(view.etcd_member(address)) else { return Ok(()) };
    let staying = etcd.members.iter().filter(|member| !member.learner && member.id != removed.id).count();
    let healthy = view.other_voters(address).len();
    if healthy > staying / 2 {
        return Ok(());
    }
    let problem =
        Problem::new(format!("without it, etcd would have {healthy} healthy of {staying} members, and no quorum"));
    Err(problem.hint("fix or add the other control planes first"))
}

pub fn remove_stale_member(view: &ClusterView, member: &EtcdMember, address: Ipv4Addr) -> Result<Next, Problem> {
    check_quorum(view, address).map(|()| remove_member(view, member, address))
}

fn remove_member(view: &ClusterView, member: &EtcdMember, address: Ipv4Addr) -> Next {
    let voters = view.other_voters(address);
    match voters.first() {
        Some(through) => Step::RemoveEtcdMember { through: *through, id: member.id, voters }.into(),
        None => Blocker::Health.because("etcd does not answer"),
    }
}

/// A control plane that has lost its VM or its data cannot join while its old member is listed.
fn replace_lost(view: &ClusterView, plan: &mut Plan) {
    for (node, standing) in view.nodes.iter().filter(|(node, _)| node.role == Role::ControlPlane) {
        let Some(member) = view.etcd_member_of(node) else { continue };
        let has_no_data = |own: &ManagedNode| match own.machine {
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
            view,
            member,
            node.ip.or(member.addresses.first().copied()).unwrap_or(Ipv4Addr::UNSPECIFIED),
        );
        let next = next.unwrap_or_else(|problem| plan.refuse(object.clone(), problem));
        let approval =
            Approval { skips_window: true, ..Approval::new([&view.cluster.name, "replace", &node.name, &id]) };
        let change = Change::destructive(
            object,
            Action::Replace,
            vec![Field::removed("stale etcd member", id)],
            next,
            Some(approval),
        );
        plan.changes.push(change.caused_by(Cause::Drift));
    }
}
