//! A node's way from maintenance mode to membership.

use std::net::Ipv4Addr;

use super::bootstrap::{self, EtcdState};
use super::view::{ClusterView, ManagedNode, Standing};
use super::{versions, vm};
use kedge_base::problem::Problem;
use kedge_machineconfig::{KubeComponent, compatibility};
use kedge_model::*;

pub fn plan(view: &ClusterView, plan: &mut Plan) {
    let recorded = view.etcd_state == EtcdState::Available && bootstrap::unrecorded(view).is_empty();
    for (node, standing) in &view.nodes {
        let object = Object::Node(node.name.clone());
        let (next, cause) = match standing {
            Standing::Unknown(_) | Standing::Foreign(_) => continue,
            Standing::Missing if vm::was_lost(view, node) => {
                (Blocker::Queued.because("its VM is made first"), Cause::Drift)
            }
            Standing::Missing | Standing::Cloning => (Blocker::Queued.because("its VM is made first"), Cause::Commit),
            Standing::Leaving => (Blocker::Queued.because("its removal ends first"), Cause::Commit),
            Standing::Ours(member)
                if member.mark.joined && !matches!(member.machine, Some(Machine::Maintenance { .. })) =>
            {
                upkeep(view, member, plan);
                continue;
            }
            Standing::Ours(member) => {
                let next = match member.machine {
                    _ if let Some(lease) = lease(view, member) => Ok(follow(member, lease)),
                    Some(Machine::Maintenance { uuid, version }) => {
                        first_config(view, node, member, uuid, version.as_ref(), recorded)
                    }
                    _ => await_membership(view, node, member, recorded),
                };
                let next = next.unwrap_or_else(|problem| plan.refuse(object.clone(), problem));
                (
                    member.operator_hold().map_or(next, Next::Waits),
                    if member.mark.joined { Cause::Drift } else { Cause::Commit },
                )
            }
        };
        let fields = vec![Field::added("role", node.role), Field::added("talos", &view.cluster.talos)];
        // A new member moves etcd's quorum, so it joins through the queue.
        let queued = node.role == Role::ControlPlane
            && view.etcd_state == EtcdState::Available
            && matches!(&next, Next::Ready(step) if matches!(**step, Step::FirstConfig { .. }));
        let change = Change::safe(object, Action::Configure, fields, next).caused_by(cause);
        plan.changes.push(match stranger(node, standing) {
            Some(uuid) => {
                let required_because =
                    format!("this erases the install disk of the machine {uuid}, and hands it the cluster's secrets");
                let approval = Approval::new([&view.cluster.name, "configure", &node.name, uuid]);
                Change {
                    queued,
                    ..change.risky(
                        Impact::Destructive,
                        Some(Approval { required_because: Some(required_because), skips_window: true, ..approval }),
                    )
                }
            }
            None => Change { queued, ..change },
        });
    }
}

/// The UUID of bare metal in maintenance mode that nothing but its address says is this node.
fn stranger<'a>(node: &NodeSpec, standing: &Standing<'a>) -> Option<&'a str> {
    match standing {
        Standing::Ours(ManagedNode { vm: None, machine: Some(Machine::Maintenance { uuid, .. }), .. })
            if node.uuid.is_none() =>
        {
            Some(uuid)
        }
        _ => None,
    }
}

fn lease(view: &ClusterView, member: &ManagedNode) -> Option<Ipv4Addr> {
    view.observed.leases.get(&member.mark.vmid?).copied()
}

fn follow(member: &ManagedNode, lease: Ipv4Addr) -> Next {
    member.update_mark("record its address", |mark| mark.ip = Some(lease))
}

/// Keeps a member's mark true: a worker's lease, and bare metal's copy on its Node.
fn upkeep(view: &ClusterView, member: &ManagedNode, plan: &mut Plan) {
    let is_uncopied = member.vm.is_none() && member.kube.is_some_and(|node| node.mark.as_deref() != Some(member.mark));
    let (field, next) = match lease(view, member) {
        Some(lease) if member.is_control_plane() => {
            let (known, mac) = (member.address(), member.vm.and_then(LiveVm::mac).unwrap_or_default());
            let problem = Problem::new(format!("DHCP has given it {lease}, but etcd and its peers know it as {known}"));
            let hint = format!("reserve {known} for {mac} on the DHCP server, and restart the VM");
            return plan.find(FindingKind::Refused, member.node_object(), problem.hint(hint));
        }
        Some(lease) => (Field::new("address", member.mark.ip, lease), follow(member, lease)),
        None if is_uncopied => {
            (Field::added("mark on its Node", "current"), member.update_mark("copy its mark to its Node", |_| ()))
        }
        None => return,
    };
    let next = member.operator_hold().map_or(next, Next::Waits);
    plan.changes.push(Change::safe(member.node_object(), Action::Configure, vec![field], next).caused_by(Cause::Drift));
}

fn first_config(
    view: &ClusterView,
    node: &NodeSpec,
    member: &ManagedNode,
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
    let kubernetes = versions::for_new_node(view);
    check_template(view.cluster, node, version, &kubernetes)?;
    if let Some(step_error) =
        view.context.step_error(&key).filter(|step_error| step_error.kind == StepErrorKind::Rejected)
    {
        return Err(Problem::new(&step_error.reason).hint("fix the patches"));
    }
    let turn = || match node.role {
        Role::Worker => (!recorded).then(|| Blocker::Queued.because("etcd is bootstrapped first")),
        Role::ControlPlane => {
            bootstrap::room_for_control_plane(view, node).or_else(|| another_is_joining(view, member))
        }
    };
    let contract = || {
        (member.mark.contract != view.cluster.contract).then(|| Blocker::Queued.because("the contract changes first"))
    };
    let grace = || view.grace(&key).filter(|_| member.mark.joined);
    let doubt = || config_in_doubt(view, member);
    if let Some(wait) = view.upgrade_order.frozen().or_else(contract).or_else(turn).or_else(doubt).or_else(grace) {
        return Ok(wait);
    }
    if view.context.stepped_within(&key, view.cluster.policy.settle) {
        return Ok(Blocker::Progress.because("it is taking its config"));
    }
    let config = KubeComponent::ALL.into_iter().fold(node.config.clone(), |config, component| {
        match kubernetes == view.cluster.kubernetes {
            true => config,
            false => config.with_component_version(component, &kubernetes),
        }
    });
    let schematic = node.schematic.clone().filter(|_| installs_itself(node));
    Ok(Step::FirstConfig { node: member.address(), uuid: uuid.to_owned(), config, schematic }.into())
}

/// A new node is not given what may have broken a running one.
fn config_in_doubt(view: &ClusterView, member: &ManagedNode) -> Option<Next> {
    if view.etcd_state != EtcdState::Available {
        return None;
    }
    if view.broken_node.is_some_and(|broken_node| broken_node.node != member.name()) {
        return view.halted();
    }
    for peer in view.members().filter(|peer| !peer.is(member)) {
        if view.halt_of(&peer).is_some() && view.known_ailment(&peer, view.has_network).is_some() {
            return view.halted();
        }
        if peer.mark.unverified.as_ref().is_some_and(|unverified| !unverified.was_unhealthy) {
            return view.unverified_peer(member);
        }
    }
    None
}

fn installs_itself(node: &NodeSpec) -> bool {
    node.vm.as_ref().is_none_or(|guest| guest.source.is_iso())
}

/// A clone runs its template's Talos. One that does not tell its version is 1.9 or older.
fn check_template(
    cluster: &Cluster,
    node: &NodeSpec,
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
    let (base, hint) = match node.vm.as_ref().map(|guest| (&guest.source, guest.vmid)) {
        Some((VmSource::Template(_), vmid)) => (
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

fn another_is_joining(view: &ClusterView, member: &ManagedNode) -> Option<Next> {
    if view.etcd_state != EtcdState::Available {
        return None;
    }
    let unjoined = || view.declared().map(|(_, peer)| peer).filter(|peer| peer.is_control_plane() && !peer.mark.joined);
    let earlier = unjoined().take_while(|peer| !peer.is(member)).find(|peer| peer.operator_hold().is_none());
    let first = earlier.or_else(|| unjoined().find(|peer| peer.talos().is_some()));
    let first =
        first.or_else(|| view.claimant().filter(|claimant| claimant.mark.halt.is_none() && !view.is_down(claimant)));
    first.map(|peer| Blocker::Queued.because(format!("{} goes first", peer.name())))
}

/// Readiness is not awaited, since without a CNI it never comes.
fn await_membership(
    view: &ClusterView,
    node: &NodeSpec,
    member: &ManagedNode,
    recorded: bool,
) -> Result<Next, Problem> {
    let key = (member.node_object(), Action::Configure);
    let is_untouched = view.context.progress.get(&key).is_none_or(|progress| progress.stepped.is_none());
    let reason = match (member.machine, member.talos()) {
        (None, _) => return Ok(Blocker::Queued.because("its VM starts first")),
        (Some(Machine::Foreign), _) => return Ok(Blocker::Operator.because("another cluster's node has its address")),
        (_, None) if member.vm.is_none() && is_untouched => {
            return Ok(
                Blocker::Health.because(format!("nothing answers at {}; boot it from a Talos image", member.address()))
            );
        }
        (Some(Machine::Unreachable(why)), _) if member.mark.ip.is_none() => {
            format!("its address is not known yet: {}", why.message)
        }
        (_, None) => "it is booting".to_owned(),
        (_, Some(talos)) if matches!(talos.etcd, Seen::Unknown(_)) => "it is booting".to_owned(),
        _ if !recorded => return Ok(Blocker::Queued.because("etcd is bootstrapped first")),
        _ if member.is_control_plane() && member.etcd_voter_id().is_none() => "it is joining etcd".to_owned(),
        (_, Some(talos)) if talos.stage != Stage::Running => format!("it is {}", talos.stage),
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
    let timeout = view.cluster.policy.health_timeout;
    if view.context.is_overdue(&key, timeout) {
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
