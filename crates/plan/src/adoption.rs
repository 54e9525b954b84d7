//! A running cluster that someone else built. Until all of it is marked, marking it is the only change.

use super::facts::{Facts, Member, Standing};
use super::guest::settings;
use kedge_base::problem::Problem;
use kedge_machineconfig::KubeComponent;
use kedge_model::*;

/// Tells whether there is anything to adopt.
pub fn plan(facts: &Facts, plan: &mut Plan) -> bool {
    let cluster = facts.cluster;
    // kedge builds nothing while it observes, so bare metal that then runs without a mark is someone else's work.
    let is_found_running = |(_, member): &(&Node, Member)| {
        cluster.policy.observed_layers.contains(&Layer::Talos)
            && member.vm.is_none()
            && member.mark.serial.is_none()
            && member.talos().is_some()
    };
    let nodes: Vec<_> = facts.unmarked.iter().copied().chain(facts.declared().filter(is_found_running)).collect();
    if nodes.is_empty() {
        return false;
    }
    let (object, entries) = (Object::Cluster(cluster.name.clone()), entries(facts));
    let next = match nodes.iter().find_map(|(node, member)| mismatch(cluster, node, member)) {
        Some(problem) => plan.refuse(object.clone(), problem),
        None => obstacle(facts, &nodes).unwrap_or_else(|| step(facts, &nodes, entries.clone())),
    };
    let bearers = nodes.iter().map(|(node, member)| node.vm.as_ref().map_or(member.node_object(), Guest::object));
    let marked = bearers.map(|object| object.to_string()).chain(entries.names());
    let change = Change::safe(object, Action::Adopt, marked.map(|name| Field::added("mark", name)).collect(), next);
    plan.changes.push(Change { gate: Some(gate(facts)), ..change.caused_by(Cause::Commit) });
    true
}

/// Over all that Git declares, so that an approval outlasts a kill half-way.
fn gate(facts: &Facts) -> Gate {
    let cluster = facts.cluster;
    let uuid = |guest: &Guest| facts.observed.vms[&guest.vmid].known().and_then(LiveVm::uuid).unwrap_or_default();
    let nodes =
        cluster.nodes.iter().map(|node| format!("{} {:?} {:?}", node.name, node.seat(), node.vm.as_ref().map(uuid)));
    let agreed = [cluster.name.clone(), Action::Adopt.to_string(), cluster.bundle_fingerprint.clone()].into_iter();
    let agreed = agreed.chain(nodes).chain(cluster.rules.iter().map(|rule| rule.name.clone()));
    Gate { because: Some("it runs without kedge's marks".into()), urgent: true, ..Gate::new(agreed) }
}

/// A mark would record it for good.
fn mismatch(cluster: &Cluster, node: &Node, member: &Member) -> Option<Problem> {
    let (live, wanted) = (member.talos()?.config.parsed.identity(), node.config.identity());
    let is_unknown = |what: &str| what == "endpoint" && cluster.awaits_lease();
    let (what, _) = live.iter().find(|(what, value)| wanted.get(*what) != Some(value) && !is_unknown(what))?;
    let problem = Problem::new(format!("the {what} of {} is not as Git has it, and cannot change", node.name));
    Some(problem.hint("make Git say what runs; `kedge adopt` drafts that"))
}

fn obstacle(facts: &Facts, nodes: &[(&Node, Member)]) -> Option<Next> {
    let is_in_doubt = |(node, standing): &&(&Node, Standing)| {
        matches!(standing, Standing::Unknown(_) | Standing::Foreign(_))
            && nodes.iter().all(|(own, _)| own.name != node.name)
    };
    let doubt =
        facts.slots.iter().find(is_in_doubt).map(|(node, _)| format!("{} is not seen to run in its VM", node.name));
    let silence = facts.kubernetes().is_none().then(|| "Kubernetes does not answer".to_owned());
    let held = || nodes.iter().find_map(|(_, member)| member.held()).map(Next::Waits);
    doubt.or(silence).map(|why| Blocker::Health.because(why)).or_else(held)
}

fn step(facts: &Facts, nodes: &[(&Node, Member)], entries: Comments) -> Next {
    let everyone = || nodes.iter().map(|(_, member)| *member).chain(facts.members());
    let Some(voter) = everyone().find(|member| member.vote().is_some()) else {
        return Blocker::Health.because("etcd does not answer");
    };
    let versions = everyone().filter_map(|member| member.talos()).flat_map(|talos| {
        KubeComponent::ALL.into_iter().filter_map(|component| talos.config.parsed.component_version(component))
    });
    let kubernetes = versions.min().unwrap_or_else(|| facts.cluster.kubernetes.clone());
    let (mut metal, mut vms) = (Vec::new(), Vec::new());
    for (node, member) in nodes {
        let talos = member.talos().expect("it has answered");
        let installer = talos.config.parsed.installer_image();
        let mark = Mark {
            kubernetes: kubernetes.clone(),
            bootstrap: Some(Bootstrap::Bootstrapped),
            joined: member.counts(),
            adopted: installer.map(|installer| Adopted { image: talos.image.clone(), installer }),
            ..member.mark.clone()
        };
        match facts.fit(node, member) {
            None => metal.push(member.edit(|own| *own = mark)),
            Some(fit) => {
                let mark = Mark { disks: fit.slots(), cloud_init: settings::booted_text(fit.guest, fit.vm), ..mark };
                vms.push((fit.vm.into(), fit.vm.notes.with_mark(&mark)));
            }
        }
    }
    Step::Adopt { snapshot_from: voter.address(), entries, metal, vms }.into()
}

/// The HA entries that Git declares, and that nobody has marked.
fn entries(facts: &Facts) -> Comments {
    let (cluster, estate) = (facts.cluster, &facts.observed.estate);
    let owner = Owner::new(&cluster.site, Some(&cluster.name));
    let marked = |notes: &Notes| (!notes.has_any_mark()).then(|| [notes.clone(), notes.inside(&owner)]);
    let is_of_a_role = |name: &str| {
        let roles = [Role::ControlPlane, Role::Worker].map(|role| super::ha::role_rule(cluster, role));
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('-');
        cluster.keeps_roles_apart && roles.iter().any(|role| role == stem)
    };
    let is_declared =
        |live: &&HaRule| cluster.rules.iter().any(|rule| rule.name == live.name) || is_of_a_role(&live.name);
    let rules = estate.ha_rules.iter().flatten().filter(is_declared);
    let resource = |guest: &Guest| Some((guest.vmid, marked(&estate.ha_resources.get(&guest.vmid)?.notes)?));
    Comments {
        rules: rules.filter_map(|live| Some((live.name.clone(), marked(&live.notes)?))).collect(),
        resources: cluster.guests().filter(|guest| guest.ha).filter_map(resource).collect(),
    }
}
