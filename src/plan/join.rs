//! A node's way from maintenance mode to membership.

use super::bootstrap::{self, Life};
use super::facts::{Facts, Member, Standing};
use super::{versions, vm};
use crate::machineconfig::{KubeComponent, compatibility};
use crate::model::*;
use crate::problem::Problem;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let recorded = facts.life == Life::Alive && bootstrap::unrecorded(facts).is_empty();
    for (node, standing) in &facts.slots {
        let object = Object::Node(node.name.clone());
        let (next, cause) = match standing {
            Standing::Unknown(_) | Standing::Foreign(_) => continue,
            Standing::Missing if vm::was_lost(facts, node) => {
                (Blocker::Turn.because("its VM is made first"), Cause::Drift)
            }
            Standing::Missing | Standing::Cloning | Standing::Leaving => {
                (Blocker::Turn.because("its VM is made first"), Cause::Commit)
            }
            Standing::Ours(member) => {
                let next = match member.machine {
                    Some(Machine::Maintenance { uuid, version }) => {
                        first_config(facts, node, member, uuid, version.as_ref(), recorded)
                    }
                    _ if member.mark.joined => continue,
                    _ => await_membership(facts, member, recorded),
                };
                let next = next.unwrap_or_else(|problem| plan.refuse(object.clone(), problem));
                (member.held().map_or(next, Next::Waits), if member.mark.joined { Cause::Drift } else { Cause::Commit })
            }
        };
        let fields = vec![Field::added("role", node.role), Field::added("talos", &facts.cluster.talos)];
        // A new member moves etcd's quorum, so it joins through the queue.
        let queued = node.role == Role::ControlPlane
            && facts.life == Life::Alive
            && matches!(&next, Next::Ready(step) if matches!(**step, Step::FirstConfig { .. }));
        plan.changes.push(Change { queued, ..Change::safe(object, Action::Configure, fields, next).caused_by(cause) });
    }
}

fn first_config(
    facts: &Facts,
    node: &Node,
    member: &Member,
    uuid: &str,
    version: Option<&Version>,
    recorded: bool,
) -> Result<Next, Problem> {
    let key = (member.node_object(), Action::Configure);
    if member.vm.uuid().is_none_or(|own| !own.eq_ignore_ascii_case(uuid)) {
        let problem = Problem::new(format!("the machine in maintenance mode at {} is not VM {}", node.ip, node.vmid));
        return Err(problem.hint("look for another machine with this address"));
    }
    let kubernetes = versions::for_new_node(facts);
    check_template(facts.cluster, node, version, &kubernetes)?;
    if let Some(setback) = facts.controls.setback(&key).filter(|setback| setback.kind == SetbackKind::Rejected) {
        return Err(Problem::new(&setback.reason).hint("mend the patches"));
    }
    let turn = || match node.role {
        Role::Worker => (!recorded).then(|| Blocker::Turn.because("etcd is bootstrapped first")),
        Role::ControlPlane => {
            bootstrap::room_for_control_plane(facts, node).or_else(|| another_is_joining(facts, member))
        }
    };
    let contract = || {
        (member.mark.contract != facts.cluster.contract).then(|| Blocker::Turn.because("the contract changes first"))
    };
    let grace = || facts.grace(&key).filter(|_| member.mark.joined);
    if let Some(wait) = facts.course.frozen().or_else(contract).or_else(turn).or_else(grace) {
        return Ok(wait);
    }
    if facts.stepped_within(&key, facts.cluster.policy.settle) {
        return Ok(Blocker::Progress.because("it is taking its config"));
    }
    let config = KubeComponent::ALL.into_iter().fold(node.config.clone(), |config, component| {
        match kubernetes == facts.cluster.kubernetes {
            true => config,
            false => config.with_component_version(component, &kubernetes),
        }
    });
    Ok(Step::FirstConfig { node: node.ip, uuid: uuid.to_owned(), config }.into())
}

/// A clone runs its template's Talos. One that does not tell its version is 1.9 or older.
fn check_template(
    cluster: &Cluster,
    node: &Node,
    version: Option<&Version>,
    kubernetes: &Version,
) -> Result<(), Problem> {
    let (runs, wanted) = (version.map_or(Minor::v1(9), Version::minor), cluster.talos.minor());
    let why = if runs < cluster.contract {
        format!("is older than the contract {}", cluster.contract)
    } else if !cluster.policy.external_upgrades && (runs > wanted || runs.next() < wanted) {
        format!("cannot be brought to {} in one upgrade", cluster.talos)
    } else if compatibility::supports(runs, kubernetes.minor()) == Some(false) {
        format!("does not support Kubernetes {kubernetes}")
    } else {
        return Ok(());
    };
    let problem = Problem::new(format!("it was cloned from a template of Talos {runs}, which {why}"));
    Err(problem.hint(format!(
        "point `vm.template` at a template of Talos {wanted}, then delete VM {}, which holds nothing yet",
        node.vmid
    )))
}

fn another_is_joining(facts: &Facts, member: &Member) -> Option<Next> {
    if facts.life != Life::Alive {
        return None;
    }
    let unjoined =
        || facts.declared().map(|(_, peer)| peer).filter(|peer| peer.is_control_plane() && !peer.mark.joined);
    let earlier = unjoined().take_while(|peer| !peer.is(member)).find(|peer| peer.held().is_none());
    let first = earlier.or_else(|| unjoined().find(|peer| peer.talos().is_some()));
    let first =
        first.or_else(|| facts.claimant().filter(|claimant| claimant.mark.halt.is_none() && !facts.is_down(claimant)));
    first.map(|peer| Blocker::Turn.because(format!("{} goes first", peer.name())))
}

/// Readiness is not awaited, since without a CNI it never comes.
fn await_membership(facts: &Facts, member: &Member, recorded: bool) -> Result<Next, Problem> {
    let reason = match (member.machine, member.talos()) {
        (None, _) => return Ok(Blocker::Turn.because("its VM starts first")),
        (Some(Machine::Foreign), _) => return Ok(Blocker::Person.because("another cluster's node has its address")),
        (_, None) => "it is booting".to_owned(),
        (_, Some(talos)) if matches!(talos.etcd, Seen::Unknown(_)) => "it is booting".to_owned(),
        _ if !recorded => return Ok(Blocker::Turn.because("etcd is bootstrapped first")),
        _ if member.is_control_plane() && member.vote().is_none() => "it is joining etcd".to_owned(),
        (_, Some(talos)) if talos.stage != "running" => format!("it is {}", talos.stage),
        (_, Some(talos)) if member.kube.is_none_or(|node| node.boot_id != talos.boot_id) => {
            "it is registering with Kubernetes".to_owned()
        }
        _ => return Ok(member.remark("record that it has joined", |mark| mark.joined = true)),
    };
    let timeout = facts.cluster.policy.health_timeout;
    let key = (member.node_object(), Action::Configure);
    if facts.controls.waited(&key, Blocker::Progress) > timeout
        || !facts.controls.waited(&key, Blocker::Person).is_zero()
    {
        let problem = Problem::new(format!("it has not joined in {}: {reason}", humantime::format_duration(timeout)));
        return Err(problem
            .hint("look at its console; the template must be a nocloud image, and the bastion needs a route to it"));
    }
    Ok(Blocker::Progress.because(reason))
}
