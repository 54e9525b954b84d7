//! Taking a cluster's marks off, on a person's order. Everything keeps running.

use super::guest;
use super::view::ClusterView;
use kedge_base::problem::Problem;
use kedge_model::*;

pub fn of_cluster(view: &ClusterView, plan: &mut Plan) {
    let cluster = view.cluster;
    let object = Object::Cluster(cluster.name.clone());
    let metal: Vec<_> = view.members().filter(|member| member.mark.serial.is_some()).collect();
    let is_own = |mark: &Result<ComponentMark, Problem>| mark.as_ref().is_ok_and(|mark| mark.site == cluster.site);
    let marks = view.kubernetes().into_iter().flat_map(|kubernetes| &kubernetes.marks);
    let components: Vec<_> = marks.filter(|(_, mark)| is_own(mark)).map(|(name, _)| name.clone()).collect();
    let unread = view.unknown().map(|node| Problem::new(format!("the VM of {} cannot be read", node.name)));
    let is_out_of_reach = view.kubernetes().is_none() && !(metal.is_empty() && cluster.components.is_empty());
    let unread =
        unread.or(is_out_of_reach.then(|| Problem::new("Kubernetes holds some of its marks, and does not answer")));
    if let Some(problem) = unread.or_else(|| metal.iter().find_map(|member| unfinished(member.mark))) {
        return plan.find(FindingKind::Refused, object, problem);
    }
    let vms: Vec<_> = view.members().filter_map(|member| Some((member.vm?, member.mark))).collect();
    let mut change =
        on_proxmox(&view.observed.proxmox_state, &Owner::new(&cluster.site, Some(&cluster.name)), &vms, plan);
    if let Some(kubernetes) = view.kubernetes().filter(|_| !(components.is_empty() && metal.is_empty())) {
        let objects = components.iter().cloned().map(Object::Component).chain(metal.iter().map(|it| it.node_object()));
        change.fields.extend(objects.map(|object| Field::removed("mark", object)));
        let metal = metal.iter().map(|it| (it.name().to_owned(), it.kube.map(|node| node.name.clone()))).collect();
        if change.wait().is_none() {
            change.next = Step::UnmarkInKubernetes { server: kubernetes.server, components, metal }.into();
        }
    }
    plan.changes.extend((!change.fields.is_empty()).then_some(change));
}

/// One whose file has been deleted, so that only its marks on Proxmox are in reach.
pub fn of_orphan(site: &str, cluster: &str, proxmox_state: &ProxmoxState, plan: &mut Plan) {
    let marked = proxmox_state.undeclared_vms.iter().filter_map(|vm| Some((vm, vm.mark.as_ref()?)));
    let vms: Vec<_> = marked.filter(|(_, mark)| mark.cluster == cluster).collect();
    let change = on_proxmox(proxmox_state, &Owner::new(site, Some(cluster)), &vms, plan);
    plan.changes.extend((!change.fields.is_empty()).then_some(change));
}

fn on_proxmox(proxmox_state: &ProxmoxState, owner: &Owner, vms: &[(&LiveVm, &Mark)], plan: &mut Plan) -> Change {
    let unmarked =
        |notes: &Notes| (notes.mark().as_ref() == Some(owner)).then(|| [notes.clone(), notes.words_inside()]);
    let rules =
        proxmox_state.ha_rules.iter().flatten().filter_map(|rule| Some((rule.name.clone(), unmarked(&rule.notes)?)));
    let resources = proxmox_state.ha_resources.iter().filter_map(|(vmid, live)| Some((*vmid, unmarked(&live.notes)?)));
    let entries = HaComments { rules: rules.collect(), resources: resources.collect() };
    let marked_objects = vms.iter().map(|(vm, mark)| Object::Vm { node: mark.node.clone(), vmid: vm.vmid }.to_string());
    let fields = marked_objects.chain(entries.names()).map(|name| Field::removed("mark", name)).collect();
    let object = Object::Cluster(owner.cluster.clone().unwrap_or_default());
    let operator_hold = vms
        .iter()
        .find_map(|(vm, mark)| guest::operator_hold(&mark.node, vm, proxmox_state).filter(|_| vm.lock().is_some()));
    let next = match (vms.iter().find_map(|(_, mark)| unfinished(mark)), operator_hold) {
        (Some(problem), _) => plan.refuse(object.clone(), problem),
        (_, Some(operator_hold)) => Next::Waits(operator_hold),
        _ => Step::Unmark { vms: vms.iter().map(|(vm, _)| ((*vm).into(), vm.notes.without_mark())).collect(), entries }
            .into(),
    };
    Change::safe(object, Action::Release, fields, next).caused_by(Cause::Commit)
}

/// Only the mark says that a cordon is kedge's to lift, or that a node is half removed.
fn unfinished(mark: &Mark) -> Option<Problem> {
    let is_busy = ((mark.claim.is_some() || mark.unverified.is_some()) && mark.halt.is_none()) || mark.leaving;
    is_busy.then(|| Problem::new(format!("kedge is at work on {}", mark.node)).hint("let `kedge apply` finish first"))
}
