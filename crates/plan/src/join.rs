//! A node's way from maintenance mode to membership.

use std::net::Ipv4Addr;

use super::bootstrap::{self, Life};
use super::facts::{Facts, Member, Standing};
use super::{versions, vm};
use kedge_base::problem::Problem;
use kedge_machineconfig::{KubeComponent, compatibility};
use kedge_model::*;

pub fn plan(facts: &Facts, plan: &mut Plan) {
    let recorded = facts.life == Life::Alive && bootstrap::unrecorded(facts).is_empty();
    for (node, standing) in &facts.slots {
        let object = Object::Node(node.name.clone());
        let (next, cause) = match standing {
            Standing::Unknown(_) | Standing::Foreign(_) => continue,
            Standing::Missing if vm::was_lost(facts, node) => {
                (Blocker::Turn.because("its VM is made first"), Cause::Drift)
            }
            Standing::Missing | Standing::Cloning => (Blocker::Turn.because("its VM is made first"), Cause::Commit),
            Standing::Leaving => (Blocker::Turn.because("its removal ends first"), Cause::Commit),
            Standing::Ours(member)
                if member.mark.joined && !matches!(member.machine, Some(Machine::Maintenance { .. })) =>
            {
                upkeep(facts, member, plan);
                continue;
            }
            Standing::Ours(member) => {
                let next = match member.machine {
                    _ if let Some(lease) = lease(facts, member) => Ok(follow(member, lease)),
                    Some(Machine::Maintenance { uuid, version }) => {
                        first_config(facts, node, member, uuid, version.as_ref(), recorded)
                    }
                    _ => await_membership(facts, node, member, recorded),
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
        let change = Change::safe(object, Action::Configure, fields, next).caused_by(cause);
        plan.changes.push(match stranger(node, standing) {
            Some(uuid) => {
                let because =
                    format!("this erases the install disk of the machine {uuid}, and hands it the cluster's secrets");
                let gate = Gate::new([&facts.cluster.name, "configure", &node.name, uuid]);
                Change {
                    queued,
                    ..change.risky(Impact::Destructive, Some(Gate { because: Some(because), urgent: true, ..gate }))
                }
            }
            None => Change { queued, ..change },
        });
    }
}

/// The UUID of bare metal in maintenance mode that nothing but its address says is this node.
fn stranger<'a>(node: &Node, standing: &Standing<'a>) -> Option<&'a str> {
    match standing {
        Standing::Ours(Member { vm: None, machine: Some(Machine::Maintenance { uuid, .. }), .. })
            if node.uuid.is_none() =>
        {
            Some(uuid)
        }
        _ => None,
    }
}

fn lease(facts: &Facts, member: &Member) -> Option<Ipv4Addr> {
    facts.observed.leases.get(&member.mark.vmid?).copied()
}

fn follow(member: &Member, lease: Ipv4Addr) -> Next {
    member.remark("record its address", |mark| mark.ip = Some(lease))
}

/// Keeps a member's mark true: a worker's lease, and bare metal's copy on its Node.
fn upkeep(facts: &Facts, member: &Member, plan: &mut Plan) {
    let is_uncopied = member.vm.is_none() && member.kube.is_some_and(|node| node.mark.as_deref() != Some(member.mark));
    let (field, next) = match lease(facts, member) {
        Some(lease) if member.is_control_plane() => {
            let (known, mac) = (member.address(), member.vm.and_then(LiveVm::mac).unwrap_or_default());
            let problem = Problem::new(format!("DHCP has given it {lease}, but etcd and its peers know it as {known}"));
            let hint = format!("reserve {known} for {mac} on the DHCP server, and restart the VM");
            return plan.find(FindingKind::Refused, member.node_object(), problem.hint(hint));
        }
        Some(lease) => (Field::new("address", member.mark.ip, lease), follow(member, lease)),
        None if is_uncopied => {
            (Field::added("mark on its Node", "current"), member.remark("copy its mark to its Node", |_| ()))
        }
        None => return,
    };
    let next = member.held().map_or(next, Next::Waits);
    plan.changes.push(Change::safe(member.node_object(), Action::Configure, vec![field], next).caused_by(Cause::Drift));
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
    let (own, whose) = match member.vm {
        Some(vm) => (Some(vm.uuid().unwrap_or_default()), format!("VM {}", vm.vmid)),
        None => (node.uuid.as_deref(), format!("the one that `uuid` names, but {uuid}")),
    };
    if own.is_some_and(|own| !own.eq_ignore_ascii_case(uuid)) {
        let problem = Problem::new(format!("the machine in maintenance mode at {} is not {whose}", member.address()));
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
    let doubt = || config_in_doubt(facts, member);
    if let Some(wait) = facts.course.frozen().or_else(contract).or_else(turn).or_else(doubt).or_else(grace) {
        return Ok(wait);
    }
    if facts.controls.stepped_within(&key, facts.cluster.policy.settle) {
        return Ok(Blocker::Progress.because("it is taking its config"));
    }
    let config = KubeComponent::ALL.into_iter().fold(node.config.clone(), |config, component| {
        match kubernetes == facts.cluster.kubernetes {
            true => config,
            false => config.with_component_version(component, &kubernetes),
        }
    });
    let schematic = node.schematic.clone().filter(|_| installs_itself(node));
    Ok(Step::FirstConfig { node: member.address(), uuid: uuid.to_owned(), config, schematic }.into())
}

/// A new node is not given what may have broken a running one.
fn config_in_doubt(facts: &Facts, member: &Member) -> Option<Next> {
    if facts.life != Life::Alive {
        return None;
    }
    if facts.casualty.is_some_and(|casualty| casualty.node != member.name()) {
        return facts.halted();
    }
    for peer in facts.members().filter(|peer| !peer.is(member)) {
        if facts.halt_of(&peer).is_some() && facts.known_ailment(&peer, facts.has_network).is_some() {
            return facts.halted();
        }
        if peer.mark.unverified.as_ref().is_some_and(|unverified| !unverified.was_unhealthy) {
            return facts.unverified_peer(member);
        }
    }
    None
}

fn installs_itself(node: &Node) -> bool {
    node.vm.as_ref().is_none_or(|guest| guest.base.is_iso())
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
    let (base, hint) = match node.vm.as_ref().map(|guest| (&guest.base, guest.vmid)) {
        Some((Base::Template(_), vmid)) => (
            "was cloned from a template",
            format!(
                "point `vm.template` at a template of Talos {wanted}, then delete VM {vmid}, which holds nothing yet"
            ),
        ),
        Some((_, vmid)) => (
            "has booted an image",
            format!("delete VM {vmid}, which holds nothing yet, and have it made from Talos {wanted}"),
        ),
        None => ("has booted an image", format!("boot it from an image of Talos {wanted}")),
    };
    Err(Problem::new(format!("it {base} of Talos {runs}, which {why}")).hint(hint))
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
fn await_membership(facts: &Facts, node: &Node, member: &Member, recorded: bool) -> Result<Next, Problem> {
    let key = (member.node_object(), Action::Configure);
    let is_untouched = facts.controls.recent.get(&key).is_none_or(|recent| recent.stepped.is_none());
    let reason = match (member.machine, member.talos()) {
        (None, _) => return Ok(Blocker::Turn.because("its VM starts first")),
        (Some(Machine::Foreign), _) => return Ok(Blocker::Person.because("another cluster's node has its address")),
        (_, None) if member.vm.is_none() && is_untouched => {
            return Ok(
                Blocker::Health.because(format!("nothing answers at {}; boot it from a Talos image", member.address()))
            );
        }
        (Some(Machine::Silent(why)), _) if member.mark.ip.is_none() => {
            format!("its address is not known yet: {}", why.message)
        }
        (_, None) => "it is booting".to_owned(),
        (_, Some(talos)) if matches!(talos.etcd, Seen::Unknown(_)) => "it is booting".to_owned(),
        _ if !recorded => return Ok(Blocker::Turn.because("etcd is bootstrapped first")),
        _ if member.is_control_plane() && member.vote().is_none() => "it is joining etcd".to_owned(),
        (_, Some(talos)) if talos.stage != "running" => format!("it is {}", talos.stage),
        (_, Some(talos)) if member.kube.is_none_or(|node| node.boot_id != talos.boot_id) => {
            "it is registering with Kubernetes".to_owned()
        }
        _ => {
            // An ISO on a host's own storage would block every migration.
            let eject = ("ide0".to_owned(), Properties::plain("none").with("media", "cdrom"));
            let set = Settings::from_iter((member.vm.is_some() && installs_itself(node)).then_some(eject));
            return Ok(Edit { set, ..member.edit(|mark| mark.joined = true) }.step("record that it has joined").into());
        }
    };
    let timeout = facts.cluster.policy.health_timeout;
    if facts.controls.is_overdue(&key, timeout) {
        let mut message = format!("it has not joined in {}: {reason}", humantime::format_duration(timeout));
        let mut hint = "look at its console; the template must be a nocloud image, and the bastion needs a route to it";
        if let Some(talos) = member.talos() {
            for condition in talos.unmet.iter().filter(|condition| !condition.is_node_ready()) {
                message += &format!("; {}: {}", condition.name, condition.reason);
            }
            hint = "it has its config: read its services' logs with `talosctl logs`, and check its patches";
        }
        return Err(Problem::new(message).hint(hint));
    }
    Ok(Blocker::Progress.because(reason))
}
