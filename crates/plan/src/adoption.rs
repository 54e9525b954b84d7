//! A running cluster that someone else built. Until all of it is marked, marking it is the only change.

use super::guest::settings;
use super::view::{ClusterView, ManagedNode, Standing};
use kedge_base::problem::Problem;
use kedge_machineconfig::KubeComponent;
use kedge_model::*;

/// Tells whether there is anything to adopt.
pub fn plan(view: &ClusterView, plan: &mut Plan) -> bool {
    let cluster = view.cluster;
    // kedge builds nothing while it observes, so bare metal that then runs without a mark is someone else's work.
    let is_found_running = |(_, member): &(&NodeSpec, ManagedNode)| {
        cluster.policy.observed_layers.contains(&Layer::Talos)
            && member.vm.is_none()
            && member.mark.serial.is_none()
            && member.talos().is_some()
    };
    let nodes: Vec<_> = view.unmarked.iter().copied().chain(view.declared().filter(is_found_running)).collect();
    if nodes.is_empty() {
        return false;
    }
    let (object, entries) = (Object::Cluster(cluster.name.clone()), entries(view));
    let next = match nodes.iter().find_map(|(node, member)| mismatch(cluster, node, member)) {
        Some(problem) => plan.refuse(object.clone(), problem),
        None => obstacle(view, &nodes).unwrap_or_else(|| step(view, &nodes, entries.clone())),
    };
    let marked_objects =
        nodes.iter().map(|(node, member)| node.vm.as_ref().map_or(member.node_object(), VmSpec::object));
    let marked = marked_objects.map(|object| object.to_string()).chain(entries.names());
    let change = Change::safe(object, Action::Adopt, marked.map(|name| Field::added("mark", name)).collect(), next);
    plan.changes.push(Change { approval: Some(approval(view)), ..change.caused_by(Cause::Commit) });
    true
}

/// Over all that Git declares, so that an approval outlasts a kill half-way.
fn approval(view: &ClusterView) -> Approval {
    let cluster = view.cluster;
    let uuid = |guest: &VmSpec| view.observed.vms[&guest.vmid].known().and_then(LiveVm::uuid).unwrap_or_default();
    // Approvals are stored under their ids, so this spelling stays.
    let nodes = cluster.nodes.iter().map(|node| match &node.vm {
        Some(guest) => format!("{} Vm({}) Some({:?})", node.name, guest.vmid, uuid(guest)),
        None => format!("{0} Metal({0:?}) None", node.name),
    });
    let agreed = [cluster.name.clone(), Action::Adopt.to_string(), cluster.bundle_fingerprint.clone()].into_iter();
    let agreed = agreed.chain(nodes).chain(cluster.rules.iter().map(|rule| rule.name.clone()));
    Approval {
        required_because: Some("it runs without kedge's marks".into()),
        skips_window: true,
        ..Approval::new(agreed)
    }
}

/// A mark would record it for good.
fn mismatch(cluster: &Cluster, node: &NodeSpec, member: &ManagedNode) -> Option<Problem> {
    let (live, wanted) = (member.talos()?.config.parsed.identity(), node.config.identity());
    let is_unknown = |what: &str| what == "endpoint" && cluster.awaits_lease();
    let (what, _) = live.iter().find(|(what, value)| wanted.get(*what) != Some(value) && !is_unknown(what))?;
    let problem = Problem::new(format!("the {what} of {} is not as Git has it, and cannot change", node.name));
    Some(problem.hint("make Git say what runs; `kedge adopt` drafts that"))
}

fn obstacle(view: &ClusterView, nodes: &[(&NodeSpec, ManagedNode)]) -> Option<Next> {
    let is_in_doubt = |(node, standing): &&(&NodeSpec, Standing)| {
        matches!(standing, Standing::Unknown(_) | Standing::Foreign(_))
            && nodes.iter().all(|(own, _)| own.name != node.name)
    };
    let doubt =
        view.nodes.iter().find(is_in_doubt).map(|(node, _)| format!("{} is not seen to run in its VM", node.name));
    let silence = view.kubernetes().is_none().then(|| "Kubernetes does not answer".to_owned());
    let operator_hold = || nodes.iter().find_map(|(_, member)| member.operator_hold()).map(Next::Waits);
    doubt.or(silence).map(|why| Blocker::Health.because(why)).or_else(operator_hold)
}

fn step(view: &ClusterView, nodes: &[(&NodeSpec, ManagedNode)], entries: HaComments) -> Next {
    let everyone = || nodes.iter().map(|(_, member)| *member).chain(view.members());
    let Some(voter) = everyone().find(|member| member.etcd_voter_id().is_some()) else {
        return Blocker::Health.because("etcd does not answer");
    };
    let versions = everyone().filter_map(|member| member.talos()).flat_map(|talos| {
        KubeComponent::ALL.into_iter().filter_map(|component| talos.config.parsed.component_version(component))
    });
    let kubernetes = versions.min().unwrap_or_else(|| view.cluster.kubernetes.clone());
    let (mut metal, mut vms) = (Vec::new(), Vec::new());
    for (node, member) in nodes {
        let talos = member.talos().expect("it has answered");
        let installer = talos.config.parsed.installer_image();
        let mark = Mark {
            kubernetes: kubernetes.clone(),
            bootstrap: Some(Bootstrap::Bootstrapped),
            joined: member.has_joined(),
            adopted: installer.map(|installer| Adopted { image: talos.image.clone(), installer }),
            ..member.mark.clone()
        };
        match view.vm_diff(node, member) {
            None => metal.push(member.edit(|own| *own = mark)),
            Some(vm_diff) => {
                let mark = Mark {
                    disks: vm_diff.slots(),
                    cloud_init: settings::booted_text(vm_diff.guest, vm_diff.vm),
                    ..mark
                };
                vms.push((vm_diff.vm.into(), vm_diff.vm.notes.with_mark(&mark)));
            }
        }
    }
    Step::Adopt { snapshot_from: voter.address(), entries, metal, vms }.into()
}

/// The HA entries that Git declares, and that nobody has marked.
fn entries(view: &ClusterView) -> HaComments {
    let (cluster, proxmox_state) = (view.cluster, &view.observed.proxmox_state);
    let owner = Owner::new(&cluster.site, Some(&cluster.name));
    let marked = |notes: &Notes| (!notes.has_any_mark()).then(|| [notes.clone(), notes.inside(&owner)]);
    let is_of_a_role = |name: &str| {
        let roles = [Role::ControlPlane, Role::Worker].map(|role| super::ha::role_rule(cluster, role));
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('-');
        cluster.keeps_roles_apart && roles.iter().any(|role| role == stem)
    };
    let is_declared =
        |live: &&HaRule| cluster.rules.iter().any(|rule| rule.name == live.name) || is_of_a_role(&live.name);
    let rules = proxmox_state.ha_rules.iter().flatten().filter(is_declared);
    let resource = |guest: &VmSpec| Some((guest.vmid, marked(&proxmox_state.ha_resources.get(&guest.vmid)?.notes)?));
    HaComments {
        rules: rules.filter_map(|live| Some((live.name.clone(), marked(&live.notes)?))).collect(),
        resources: cluster.guests().filter(|guest| guest.ha).filter_map(resource).collect(),
    }
}
