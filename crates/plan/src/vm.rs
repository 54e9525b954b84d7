//! Creating and starting the nodes' VMs, and the settings that change without a reboot.

use std::collections::BTreeMap;

use super::bootstrap::{self, EtcdState};
use super::guest::{Provisioner, Stop, VmDiff, decide, duplicates, settings};
use super::versions;
use super::view::{ClusterView, ManagedNode, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

/// `misplaced` are the VMs that may not be made on the host that Git gives them.
pub fn plan(view: &ClusterView, provisioner: &Provisioner, misplaced: &BTreeMap<VmId, Problem>, plan: &mut Plan) {
    for (node, guest, standing) in view.guests() {
        let create = |next| {
            let is_lost = matches!(standing, Standing::Missing) && was_lost(view, node);
            let change = Change::safe(guest.object(), Action::Create, provisioner.create_diff(guest), next);
            change.caused_by(if is_lost { Cause::Drift } else { Cause::Commit })
        };
        let change = match standing {
            Standing::Missing => {
                let made = misplaced
                    .get(&guest.vmid)
                    .map_or_else(|| make(view, provisioner, node, guest), |why| Err(why.clone().into()));
                let obstacle = obstacle(view, node, guest).filter(|_| !matches!(made, Err(Stop::Refused(_))));
                create(obstacle.unwrap_or_else(|| decide(plan, guest.object(), made)))
            }
            Standing::Cloning => create(Blocker::Progress.because("its task is running")),
            Standing::Leaving => create(Blocker::Queued.because("its removal ends first")),
            Standing::Ours(member) => {
                let Some(vm_diff) = view.vm_diff(node, member) else { continue };
                vm_diff.report_refusals(plan);
                let change = match vm_diff.vm.running {
                    true => update(vm_diff, member, plan),
                    false => start(view, vm_diff, member, plan)
                        .map(|change| if member.mark.joined { change } else { create(change.next) }),
                };
                let Some(change) = change else { continue };
                Change { next: member.operator_hold().map_or(change.next, Next::Waits), ..change }
            }
            Standing::Unknown(_) | Standing::Foreign(_) => continue,
        };
        plan.changes.push(change);
    }
}

/// Whether a missing VM was there once, as far as can be told.
pub fn was_lost(view: &ClusterView, node: &NodeSpec) -> bool {
    let is_its = |known: &KubeNode| node.ip.map_or(known.name == node.name, |ip| known.addresses.contains(&ip));
    let is_registered = |kubernetes: &KubernetesState| kubernetes.nodes.iter().any(is_its);
    let is_remembered = |guest: &VmSpec| view.context.record.last_synced.contains_key(&guest.object().to_string());
    view.etcd_state != EtcdState::NotBootstrapped
        && (node.vm.as_ref().is_some_and(is_remembered)
            || view.etcd_member_of(node).is_some()
            || view.kubernetes().map_or(view.members().any(|member| member.mark.joined), is_registered))
}

fn make(view: &ClusterView, provisioner: &Provisioner, node: &NodeSpec, guest: &VmSpec) -> Result<Step, Stop> {
    duplicates::check_node(&provisioner.proxmox_state.marked_vms, view.cluster, node, guest)?;
    let mark = Mark {
        contract: view.members().map(|member| member.mark.contract).next().unwrap_or(view.cluster.contract),
        kubernetes: versions::settled(view),
        upgrading_to: view.members().find_map(|member| member.mark.upgrading_to.clone()),
        cloud_init: settings::cloud_init_text(guest),
        bootstrap: bootstrap::record_for_new(view, node),
        ..Mark::new(view.cluster, node)
    };
    let step = provisioner.make(guest, Notes::default().with_mark(&mark))?;
    duplicates::await_unread(provisioner.proxmox_state, view.cluster.guests())?;
    Ok(step)
}

fn obstacle(view: &ClusterView, node: &NodeSpec, guest: &VmSpec) -> Option<Next> {
    let waits = || match node.role {
        Role::ControlPlane => bootstrap::room_for_control_plane(view, node),
        Role::Worker => view.grace(&(guest.object(), Action::Create)).filter(|_| was_lost(view, node)),
    };
    view.upgrade_order.frozen().or_else(waits)
}

fn if_changed(member: &ManagedNode, mark: Mark) -> Option<AnyMark> {
    (mark != *member.mark).then(|| mark.into())
}

fn start(view: &ClusterView, vm_diff: VmDiff, member: &ManagedNode, plan: &mut Plan) -> Option<Change> {
    let cycling = member
        .mark
        .claim
        .iter()
        .flat_map(|claim| &claim.attempt)
        .any(|attempt| attempt.kind == RestartKind::PowerCycle);
    if cycling && member.mark.halt.is_none() {
        return None;
    }
    let object = vm_diff.guest.object();
    let mark =
        Mark { cloud_init: settings::cloud_init_text(vm_diff.guest), disks: vm_diff.slots(), ..member.mark.clone() };
    let is_left_to_ha = member.ha.is_some_and(|ha| ha.state == HaState::Started);
    let grace = view.grace(&(object.clone(), Action::Start)).filter(|_| member.mark.joined && !is_left_to_ha);
    let next = grace.unwrap_or_else(|| decide(plan, object.clone(), vm_diff.start(if_changed(member, mark))));
    let fields = [vec![Field::new("status", Some("stopped"), "running")], vm_diff.everything().fields].concat();
    Some(Change::safe(object, Action::Start, fields, next).caused_by(Cause::Drift))
}

fn update(vm_diff: VmDiff, member: &ManagedNode, plan: &mut Plan) -> Option<Change> {
    let disks = vm_diff.slots();
    let (fields, step) =
        vm_diff.update((disks != member.mark.disks).then(|| Mark { disks, ..member.mark.clone() }.into()))?;
    Some(Change::safe(vm_diff.guest.object(), Action::Update, fields, decide(plan, vm_diff.guest.object(), step)))
}
