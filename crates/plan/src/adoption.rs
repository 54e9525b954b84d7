//! A running cluster that someone else built. Until all of it is marked, marking it is the only
//! change.

use kedge_base::problem::Problem;
use kedge_machineconfig::KubeComponent;
use kedge_model::{
    Action, Adopted, Approval, Bootstrap, Cause, Change, Cluster, Field, HaComments, Health, Layer,
    LiveVm, Mark, MarkStep, Next, NodeSpec, Object, Owner, Plan, Role, VmSpec, Wait,
};

use crate::guest::{VmStatus, settings};
use crate::ha;
use crate::node::ManagedNode;
use crate::view::ClusterView;

type Found<'a> = (&'a NodeSpec, ManagedNode<'a>);

/// None if there is nothing to adopt.
pub fn plan(view: &ClusterView) -> Option<Plan> {
    let cluster = view.cluster;
    // kedge builds nothing while it observes, so bare metal that then runs without a mark is
    // someone else's work.
    let is_unmarked_metal = |(_, node): &Found| {
        cluster.policy.observe_only_layers.contains(&Layer::Talos)
            && node.vm.is_none()
            && node.mark.serial.is_none()
            && node.talos().is_some()
    };
    let nodes: Vec<_> = view
        .unmarked
        .iter()
        .copied()
        .chain(view.declared().filter(is_unmarked_metal))
        .collect();
    if nodes.is_empty() {
        return None;
    }
    let entries = ha_entries(view);
    let objects = nodes
        .iter()
        .map(|(spec, node)| spec.vm.as_ref().map_or(node.object(), VmSpec::object));
    let names = objects
        .map(|object| object.to_string())
        .chain(entries.names());
    let fields = names.map(|name| Field::added("mark", name)).collect();
    let next = check_may_adopt(view, &nodes).and_then(|()| step(view, &nodes, entries));
    let change = Change::safe(
        Object::Cluster(cluster.name.clone()),
        Action::Adopt,
        fields,
        next,
    );
    let mut plan = Plan::default();
    plan.note_refusal(&change.object, &change.next);
    plan.changes.push(
        change
            .with_approval(Some(approval(view)))
            .caused_by(Cause::Commit),
    );
    Some(plan)
}

/// Over all that Git declares, so that an approval outlasts a kill half-way.
fn approval(view: &ClusterView) -> Approval {
    let cluster = view.cluster;
    let uuid = |guest: &VmSpec| {
        view.observed.vms[&guest.vmid]
            .known()
            .and_then(LiveVm::uuid)
            .unwrap_or_default()
    };
    // Approvals are stored under their ids, so this spelling stays.
    let nodes = cluster.nodes.iter().map(|spec| match &spec.vm {
        Some(guest) => format!("{} Vm({}) Some({:?})", spec.name, guest.vmid, uuid(guest)),
        None => format!("{0} Metal({0:?}) None", spec.name),
    });
    let agreed = [
        cluster.name.clone(),
        Action::Adopt.to_string(),
        cluster.bundle_fingerprint.clone(),
    ]
    .into_iter();
    let agreed = agreed
        .chain(nodes)
        .chain(cluster.rules.iter().map(|rule| rule.name.clone()));
    Approval::new(agreed)
        .required_because("it runs without kedge's marks")
        .skipping_window()
}

fn check_may_adopt(view: &ClusterView, nodes: &[Found]) -> Result<(), Wait> {
    for (spec, node) in nodes {
        check_identity_is_as_in_git(view.cluster, spec, node)?;
    }
    for (spec, status) in &view.nodes {
        let is_found = nodes.iter().any(|(found, _)| found.name == spec.name);
        if !is_found && matches!(status, VmStatus::Unreadable | VmStatus::Foreign(_)) {
            return Err(Health::NotSeenInItsVm(spec.name.clone()).into());
        }
    }
    view.check_kubernetes_answers()?;
    nodes.iter().try_for_each(|(_, node)| node.check_not_held())
}

/// A mark would record a difference for good.
fn check_identity_is_as_in_git(
    cluster: &Cluster,
    spec: &NodeSpec,
    node: &ManagedNode,
) -> Result<(), Problem> {
    let Some(talos) = node.talos() else {
        return Ok(());
    };
    let wanted = spec.config.identity();
    for (&what, value) in talos.config.parsed.identity() {
        let is_not_in_git_yet = what == "endpoint" && cluster.awaits_lease();
        if wanted.get(what) != Some(value) && !is_not_in_git_yet {
            let problem = Problem::new(format!(
                "the {what} of {} is not as Git has it, and cannot change",
                spec.name
            ));
            return Err(problem.hint("make Git say what runs; `kedge adopt` drafts that"));
        }
    }
    Ok(())
}

fn step(view: &ClusterView, nodes: &[Found], entries: HaComments) -> Next {
    let everyone = || {
        nodes
            .iter()
            .map(|(_, node)| *node)
            .chain(view.managed_nodes())
    };
    let voter = everyone()
        .find(ManagedNode::is_etcd_voter)
        .ok_or(Health::EtcdUnavailable)?;
    let versions = everyone()
        .filter_map(|node| node.talos())
        .flat_map(|talos| {
            KubeComponent::ALL
                .into_iter()
                .filter_map(|component| talos.config.parsed.component_version(component))
        });
    let kubernetes = versions
        .min()
        .unwrap_or_else(|| view.cluster.kubernetes.clone());
    let mut metal = Vec::new();
    let mut vms = Vec::new();
    for (spec, node) in nodes {
        let talos = node.talos().expect("it has answered");
        let installer = talos.config.parsed.installer_image();
        let mark = Mark {
            kubernetes: kubernetes.clone(),
            bootstrap: Some(Bootstrap::Bootstrapped),
            joined: node.has_joined(),
            adopted: installer.map(|installer| Adopted {
                image: talos.image.clone(),
                installer,
            }),
            ..node.mark.clone()
        };
        match view.vm_diff(spec, node) {
            None => metal.push(node.edit(|own| *own = mark)),
            Some(vm_diff) => {
                let cloud_init = settings::booted_text(vm_diff.guest, vm_diff.vm);
                let mark = Mark {
                    disks: vm_diff.slots(),
                    declared: vm_diff.declared(),
                    cloud_init,
                    ..mark
                };
                vms.push((vm_diff.vm.into(), vm_diff.vm.notes.with_mark(&mark)));
            }
        }
    }
    Ok(MarkStep::Adopt {
        snapshot_from: voter.address(),
        entries,
        metal,
        vms,
    }
    .into())
}

/// Those that Git declares, and that nobody has marked.
fn ha_entries(view: &ClusterView) -> HaComments {
    let cluster = view.cluster;
    let proxmox_state = &view.observed.proxmox_state;
    let owner = Owner::new(&cluster.site, Some(&cluster.name));
    let role_rules = [Role::ControlPlane, Role::Worker].map(|role| ha::role_rule(cluster, role));
    let mut entries = HaComments::default();
    for live in proxmox_state.ha_rules.iter().flatten() {
        let stem = live
            .name
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .trim_end_matches('-');
        let is_of_a_role = cluster.keeps_roles_apart && role_rules.iter().any(|name| name == stem);
        let is_declared = is_of_a_role || cluster.rules.iter().any(|rule| rule.name == live.name);
        if is_declared && !live.notes.has_any_mark() {
            entries.rules.push((
                live.name.clone(),
                [live.notes.clone(), live.notes.inside(&owner)],
            ));
        }
    }
    for guest in cluster.guests().filter(|guest| guest.ha) {
        if let Some(live) = proxmox_state.ha_resources.get(&guest.vmid)
            && !live.notes.has_any_mark()
        {
            entries
                .resources
                .push((guest.vmid, [live.notes.clone(), live.notes.inside(&owner)]));
        }
    }
    entries
}
