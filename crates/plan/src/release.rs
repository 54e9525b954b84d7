//! `kedge release`: taking a cluster's marks off, on a person's order. Everything keeps running.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, ComponentMark, Field, FindingKind, HaComments, LiveVm, Mark, MarkStep,
    Next, Notes, Object, Owner, Plan, ProxmoxState, ProxmoxStep,
};

use crate::guest;
use crate::node::ManagedNode;
use crate::rollout::soft_taint;
use crate::view::ClusterView;

pub fn of_cluster(view: &ClusterView) -> Plan {
    let cluster = view.cluster;
    let metal: Vec<_> = view
        .managed_nodes()
        .filter(|node| node.mark.serial.is_some())
        .collect();
    if let Err(problem) = check_every_mark_can_come_off(view, &metal) {
        let mut plan = Plan::default();
        plan.find(
            FindingKind::Refused,
            Object::Cluster(cluster.name.clone()),
            problem,
        );
        return plan;
    }
    let vms: Vec<_> = view
        .managed_nodes()
        .filter_map(|node| Some((node.vm?, node.mark)))
        .collect();
    let mut change = on_proxmox(
        &view.observed.proxmox_state,
        &Owner::new(&cluster.site, Some(&cluster.name)),
        &vms,
    );
    let Some(kubernetes) = view.kubernetes() else {
        return plan_of(change);
    };
    let is_own = |mark: &Result<ComponentMark, Problem>| {
        mark.as_ref().is_ok_and(|mark| mark.site == cluster.site)
    };
    let components: Vec<_> = kubernetes
        .marks
        .iter()
        .filter(|(_, mark)| is_own(mark))
        .map(|(name, _)| name.clone())
        .collect();
    if !components.is_empty() || !metal.is_empty() {
        let objects = components
            .iter()
            .cloned()
            .map(Object::Component)
            .chain(metal.iter().map(ManagedNode::object));
        change
            .fields
            .extend(objects.map(|object| Field::removed("mark", object)));
        let metal = metal
            .iter()
            .map(|node| {
                (
                    node.name().to_owned(),
                    node.kube.map(|kube| kube.name.clone()),
                )
            })
            .collect();
        let first = MarkStep::UnmarkInKubernetes {
            server: kubernetes.server,
            components,
            metal,
        };
        change.next = change.next.and(Ok(first.into()));
    }
    if let Some(untaint) = soft_taint::untaint(view, &Default::default()) {
        change.fields.extend(untaint.fields);
        change.next = change.next.and(untaint.next);
    }
    plan_of(change)
}

/// One whose file has been deleted, so that only its marks on Proxmox are in reach.
pub fn of_orphan(site: &str, cluster: &str, proxmox_state: &ProxmoxState) -> Plan {
    let marked = proxmox_state
        .undeclared_vms
        .iter()
        .filter_map(|vm| Some((vm, vm.mark.as_ref()?)));
    let vms: Vec<_> = marked.filter(|(_, mark)| mark.cluster == cluster).collect();
    plan_of(on_proxmox(
        proxmox_state,
        &Owner::new(site, Some(cluster)),
        &vms,
    ))
}

fn plan_of(change: Change) -> Plan {
    let mut plan = Plan::default();
    if !change.fields.is_empty() {
        plan.note_refusal(&change.object, &change.next);
        plan.changes.push(change);
    }
    plan
}

fn check_every_mark_can_come_off(view: &ClusterView, metal: &[ManagedNode]) -> Result<(), Problem> {
    view.check_vms_are_readable()
        .map_err(|wait| Problem::new(wait.to_string()))?;
    if view.kubernetes().is_none() && !(metal.is_empty() && view.cluster.components.is_empty()) {
        return Err(Problem::new(
            "Kubernetes holds some of its marks, and does not answer",
        ));
    }
    metal
        .iter()
        .try_for_each(|node| check_no_work_is_unfinished(node.mark))
}

fn on_proxmox(proxmox_state: &ProxmoxState, owner: &Owner, vms: &[(&LiveVm, &Mark)]) -> Change {
    let unmarked = |notes: &Notes| {
        (notes.mark().as_ref() == Some(owner)).then(|| [notes.clone(), notes.words_inside()])
    };
    let rules = proxmox_state
        .ha_rules
        .iter()
        .flatten()
        .filter_map(|rule| Some((rule.name.clone(), unmarked(&rule.notes)?)));
    let resources = proxmox_state
        .ha_resources
        .iter()
        .filter_map(|(vmid, live)| Some((*vmid, unmarked(&live.notes)?)));
    let entries = HaComments {
        rules: rules.collect(),
        resources: resources.collect(),
    };
    let names = vms.iter().map(|(vm, mark)| {
        Object::Vm {
            node: mark.node.clone(),
            vmid: vm.vmid,
        }
        .to_string()
    });
    let fields = names
        .chain(entries.names())
        .map(|name| Field::removed("mark", name))
        .collect();
    let object = Object::Cluster(owner.cluster.clone().unwrap_or_default());
    Change::safe(
        object,
        Action::Release,
        fields,
        unmark(proxmox_state, vms, entries),
    )
    .caused_by(Cause::Commit)
}

fn unmark(proxmox_state: &ProxmoxState, vms: &[(&LiveVm, &Mark)], entries: HaComments) -> Next {
    for (_, mark) in vms {
        check_no_work_is_unfinished(mark)?;
    }
    // The order is a person's own, so only a lock, which Proxmox enforces, holds it up.
    for (vm, mark) in vms.iter().filter(|(vm, _)| vm.lock().is_some()) {
        guest::check_vm_not_held(&mark.node, vm, proxmox_state)?;
    }
    let vms = vms
        .iter()
        .map(|(vm, _)| ((*vm).into(), vm.notes.without_mark()))
        .collect();
    Ok(ProxmoxStep::Unmark { vms, entries }.into())
}

/// Only the mark says that a cordon is kedge's to lift, or that a node is half removed.
fn check_no_work_is_unfinished(mark: &Mark) -> Result<(), Problem> {
    let is_rolling = (mark.claim.is_some() || mark.unverified.is_some()) && mark.halt.is_none();
    if let Some(record) = mark
        .evacuation
        .as_ref()
        .filter(|it| it.stopped || it.failback)
    {
        let problem = Problem::new(format!(
            "{} is set up for the maintenance of {}",
            mark.node, record.from
        ));
        return Err(
            problem.hint("take that host off `maintenance`, and let `kedge apply` finish first")
        );
    }
    if is_rolling || mark.leaving {
        return Err(Problem::new(format!("kedge is at work on {}", mark.node))
            .hint("let `kedge apply` finish first"));
    }
    Ok(())
}
