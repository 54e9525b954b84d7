//! Bootstrapping etcd exactly once. A node guards only its own data directory, so the record is kept in the marks.

use super::view::{ClusterView, ManagedNode, Standing};
use kedge_base::problem::Problem;
use kedge_model::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EtcdState {
    /// Nothing says that etcd has ever run.
    NotBootstrapped,
    /// etcd answers.
    Available,
    /// It has run, does not answer, and its data may still be there.
    Unavailable,
    /// It has run, and no control plane has its data.
    DataLost,
}

pub fn etcd_state(view: &ClusterView) -> EtcdState {
    if view.observed.etcd.known().is_some() {
        return EtcdState::Available;
    }
    let proves = |member: ManagedNode| {
        let recorded = matches!(member.mark.bootstrap, Some(Bootstrap::Bootstrapped | Bootstrap::Restoring { .. }));
        recorded || member.has_joined() || (!member.is_control_plane() && member.talos().is_some())
    };
    // With every VM gone, only a state directory knows, or the person who holds a snapshot.
    let is_remembered = view.context.options.restore || view.context.was_bootstrapped;
    if !view.members().any(proves) && !is_remembered {
        return EtcdState::NotBootstrapped;
    }
    // One that was made for a restore has had no data unless it was the one asked.
    let is_fresh = |member: &ManagedNode| {
        matches!(member.mark.bootstrap, Some(Bootstrap::Restoring { asked: None, .. })) && !member.has_joined()
    };
    let is_bare = |member: ManagedNode| {
        is_empty(&member) || is_fresh(&member) || matches!(member.machine, Some(Machine::Maintenance { .. }))
    };
    let is_hidden = |(node, standing): &(&NodeSpec, Standing)| {
        node.role == Role::ControlPlane && matches!(standing, Standing::Unknown(_) | Standing::Foreign(_))
    };
    if view.control_planes().all(is_bare) && !view.nodes.iter().any(is_hidden) {
        EtcdState::DataLost
    } else {
        EtcdState::Unavailable
    }
}

fn is_empty(member: &ManagedNode) -> bool {
    member.talos().is_some_and(|talos| matches!(talos.etcd, Seen::Absent))
}

/// The node that the marks say is to bootstrap etcd, or else the first.
fn bootstrap_node<'a>(view: &ClusterView<'a>) -> &'a str {
    let recorded = view.control_planes().filter_map(|member| match &member.mark.bootstrap {
        Some(Bootstrap::Bootstrapping { node, .. } | Bootstrap::Restoring { node, .. }) => Some(node.as_str()),
        _ => None,
    });
    let exists = |name: &&str| {
        view.cluster.control_planes().any(|node| node.name == *name)
            || view.removed_nodes.iter().any(|removed| removed.name() == *name)
    };
    let first = view.cluster.control_planes().map(|node| node.name.as_str());
    recorded.filter(exists).chain(first).next().expect("a cluster has a control plane")
}

pub fn record_for_new(view: &ClusterView, node: &NodeSpec) -> Option<Bootstrap> {
    match (view.etcd_state, node.role) {
        (EtcdState::NotBootstrapped, _) => None,
        (EtcdState::DataLost, Role::ControlPlane) => {
            Some(Bootstrap::Restoring { node: bootstrap_node(view).to_owned(), asked: None })
        }
        (EtcdState::Available, _) => Some(Bootstrap::Bootstrapped),
        _ => view
            .members()
            .find_map(|member| member.mark.bootstrap.clone().filter(|record| *record == Bootstrap::Bootstrapped)),
    }
}

/// Why a control plane may not be made or configured yet.
pub fn room_for_control_plane(view: &ClusterView, node: &NodeSpec) -> Option<Next> {
    match view.etcd_state {
        EtcdState::Available => {
            view.etcd_member_of(node).map(|_| Blocker::Queued.because("its stale etcd member is removed first"))
        }
        EtcdState::Unavailable => Some(Blocker::Health.because("etcd does not answer")),
        EtcdState::DataLost => {
            (!view.context.options.restore).then(|| Blocker::Operator.because("etcd's data is lost"))
        }
        EtcdState::NotBootstrapped => {
            view.unknown().map(|node| Blocker::Health.because(format!("the VM of {} cannot be read", node.name)))
        }
    }
}

/// The writes that put `bootstrapped` on each VM that lacks it.
pub fn unrecorded(view: &ClusterView) -> Vec<Edit> {
    let members = view
        .members()
        .filter(|member| member.mark.bootstrap != Some(Bootstrap::Bootstrapped) && member.operator_hold().is_none());
    members.map(|member| member.edit(|mark| mark.bootstrap = Some(Bootstrap::Bootstrapped))).collect()
}

pub fn plan(view: &ClusterView, plan: &mut Plan) {
    let restore = view.context.options.restore;
    let restoring =
        view.control_planes().any(|member| matches!(member.mark.bootstrap, Some(Bootstrap::Restoring { .. })));
    let bootstrapping =
        view.control_planes().any(|member| matches!(member.mark.bootstrap, Some(Bootstrap::Bootstrapping { .. })));
    let next = match view.etcd_state {
        EtcdState::Available => match unrecorded(view) {
            edits if edits.is_empty() => return,
            edits => Step::Record { edits, purpose: "record the bootstrap on every VM", snapshot_from: None }.into(),
        },
        EtcdState::NotBootstrapped => found(view, false),
        EtcdState::DataLost if restore => found(view, true),
        EtcdState::DataLost => {
            let problem =
                Problem::new("this cluster was bootstrapped before, and no control plane has its data any more");
            let hint = format!(
                "pause any daemon and run `kedge restore {}`, or give a new cluster a new secrets bundle",
                view.cluster.name
            );
            return plan.find(FindingKind::Halted, Object::Etcd, problem.hint(hint));
        }
        EtcdState::Unavailable if restoring || bootstrapping => Blocker::Progress.because("etcd is starting"),
        EtcdState::Unavailable => return,
    };
    let action = if restoring || view.etcd_state == EtcdState::DataLost { Action::Restore } else { Action::Bootstrap };
    let change = Change::safe(Object::Etcd, action, vec![Field::added("on", bootstrap_node(view))], next);
    let change = if action == Action::Restore { change.risky(Impact::Destructive, None) } else { change };
    // Bare metal has nothing that would remember a bootstrap through the loss of both etcd and the journal.
    let is_unproven = view.etcd_state == EtcdState::NotBootstrapped && view.cluster.guests().next().is_none();
    let required_because = Some("no VM's mark can tell that this cluster has never been bootstrapped".into());
    let approval = Approval {
        required_because,
        skips_window: true,
        ..Approval::new([&view.cluster.name, "bootstrap", &view.cluster.bundle_fingerprint])
    };
    let change = Change { approval: is_unproven.then_some(approval), ..change };
    plan.changes.push(change.queued().caused_by(Cause::Commit));
}

fn found(view: &ClusterView, recover: bool) -> Next {
    if let Some(wait) = obstacle(view) {
        return wait;
    }
    let name = bootstrap_node(view);
    let Some((_, chosen)) = view.declared().find(|(node, _)| node.name == name) else {
        return Blocker::Queued.because(format!("{name}, which was chosen to bootstrap etcd, is removed first"));
    };
    let record = |asked| match recover {
        true => Some(Bootstrap::Restoring { node: name.to_owned(), asked }),
        false => Some(Bootstrap::Bootstrapping { node: name.to_owned(), asked }),
    };
    let asked = match &chosen.mark.bootstrap {
        Some(Bootstrap::Bootstrapping { asked, .. } | Bootstrap::Restoring { asked, .. }) => *asked,
        _ => None,
    };
    let uninformed =
        view.control_planes().filter(|member| ![record(None), record(asked)].contains(&member.mark.bootstrap));
    let edits: Vec<_> = uninformed.map(|member| member.edit(|mark| mark.bootstrap = record(None))).collect();
    if !edits.is_empty() {
        return Step::Record { edits, purpose: "record which node bootstraps etcd", snapshot_from: None }.into();
    }
    // The call is answered before etcd writes anything.
    let key = (Object::Etcd, if recover { Action::Restore } else { Action::Bootstrap });
    if asked.is_some_and(|time| {
        view.context.elapsed(time) < view.ack_timeout() || view.context.stepped_within(&key, view.ack_timeout())
    }) {
        return Blocker::Progress.because(format!("{name} has been asked"));
    }
    let edit = Box::new(chosen.edit(|mark| mark.bootstrap = record(Some(view.context.now))));
    let others = view.control_planes().filter(|member| !member.is(&chosen)).map(|member| member.address()).collect();
    Step::Bootstrap { edit, node: chosen.address(), others, recover }.into()
}

/// Every control plane must answer, be past early boot and have an empty data directory.
fn obstacle(view: &ClusterView) -> Option<Next> {
    if let Some(node) = view.unknown() {
        return Some(Blocker::Health.because(format!("the VM of {} cannot be read", node.name)));
    }
    let is_ours = |standing: &Standing| matches!(standing, Standing::Ours(_));
    let unbuilt = view.nodes.iter().find(|(node, standing)| node.role == Role::ControlPlane && !is_ours(standing));
    let unready = view.control_planes().find(|member| !is_empty(member)).map(|member| member.name());
    let first = unbuilt.map(|(node, _)| node.name.as_str()).or(unready);
    let operator_hold = || view.control_planes().find_map(|member| member.operator_hold()).map(Next::Waits);
    first.map(|name| Blocker::Queued.because(format!("{name} is configured first"))).or_else(operator_hold)
}
