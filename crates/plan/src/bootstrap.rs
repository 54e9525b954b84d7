//! Bootstrapping etcd exactly once. A node guards only its own data directory, so the record is
//! kept in the marks.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Bootstrap, Cause, Change, EtcdStep, Field, FindingKind, Health, MarkStep,
    Next, NodeSpec, Object, Observed, Operator, Plan, PlanContext, Progress, Queued, Role, Seen,
    ServiceState, Wait,
};

use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::view::{ClusterView, NodeStatus};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EtcdState {
    /// Nothing says that etcd has ever run.
    NotBootstrapped,
    Available,
    /// It has run, does not answer, and its data may still be there.
    Unavailable,
    /// It has run, and no control plane has its data.
    DataLost,
}

impl EtcdState {
    pub fn of<'a>(
        declared: &[(&NodeSpec, NodeStatus<'a>)],
        removed: &[ManagedNode<'a>],
        observed: &Observed,
        context: &PlanContext,
    ) -> Self {
        if observed.etcd.known().is_some() {
            return Self::Available;
        }
        let nodes: Vec<_> = declared
            .iter()
            .filter_map(|(_, status)| status.ours())
            .chain(removed)
            .collect();
        // With every VM gone, only a state directory or S3 knows, or the person who holds a snapshot.
        let is_remembered = context.options.restore
            || context.was_bootstrapped
            || observed.snapshot_in_s3.known().is_some();
        if !is_remembered && !nodes.iter().any(|node| proves_bootstrap(node)) {
            return Self::NotBootstrapped;
        }
        let is_one_unseen = declared.iter().any(|(spec, status)| {
            spec.role == Role::ControlPlane
                && matches!(status, VmStatus::Unreadable | VmStatus::Foreign(_))
        });
        if is_one_unseen
            || nodes
                .iter()
                .any(|node| node.is_control_plane() && may_have_data(node))
        {
            return Self::Unavailable;
        }
        Self::DataLost
    }
}

/// A worker is configured only after the bootstrap.
fn proves_bootstrap(node: &ManagedNode) -> bool {
    let is_recorded = matches!(
        node.mark.bootstrap,
        Some(Bootstrap::Bootstrapped | Bootstrap::Restoring { .. })
    );
    is_recorded || node.has_joined() || (!node.is_control_plane() && node.talos().is_some())
}

/// Other than what a restore under way has given it.
pub fn has_old_data(node: &ManagedNode) -> bool {
    let is_restored = matches!(node.mark.bootstrap, Some(Bootstrap::Restoring { .. }));
    may_have_data(node) && !is_restored
}

fn may_have_data(node: &ManagedNode) -> bool {
    // One that was made for a restore has had no data unless it was the one asked.
    let is_fresh = matches!(
        node.mark.bootstrap,
        Some(Bootstrap::Restoring { asked: None, .. })
    ) && !node.has_joined();
    !(is_fresh || has_empty_data_directory(node) || node.is_in_maintenance_mode())
}

fn has_empty_data_directory(node: &ManagedNode) -> bool {
    node.talos()
        .is_some_and(|talos| matches!(talos.etcd, Seen::Absent))
}

/// The node that the marks say is to bootstrap etcd, or else the first.
fn bootstrap_node<'a>(view: &ClusterView<'a>) -> &'a str {
    let recorded = view
        .control_planes()
        .filter_map(|node| match &node.mark.bootstrap {
            Some(Bootstrap::Bootstrapping { node, .. } | Bootstrap::Restoring { node, .. }) => {
                Some(node.as_str())
            }
            _ => None,
        });
    let exists = |name: &&str| {
        view.cluster.control_planes().any(|spec| spec.name == *name)
            || view.removed_nodes.iter().any(|node| node.name() == *name)
    };
    let declared = view.cluster.control_planes().map(|spec| spec.name.as_str());
    recorded
        .filter(exists)
        .chain(declared)
        .next()
        .expect("a cluster has a control plane")
}

/// What the mark of a new VM says of the bootstrap.
pub fn record_for_new(view: &ClusterView, spec: &NodeSpec) -> Option<Bootstrap> {
    match (view.etcd_state, spec.role) {
        (EtcdState::NotBootstrapped, _) => None,
        (EtcdState::Available, _) => Some(Bootstrap::Bootstrapped),
        (EtcdState::DataLost, Role::ControlPlane) => Some(Bootstrap::Restoring {
            node: bootstrap_node(view).to_owned(),
            asked: None,
            boot_id: None,
        }),
        (EtcdState::DataLost | EtcdState::Unavailable, _) => {
            let is_recorded = view
                .managed_nodes()
                .any(|node| node.mark.bootstrap == Some(Bootstrap::Bootstrapped));
            is_recorded.then_some(Bootstrap::Bootstrapped)
        }
    }
}

/// Before a control plane is made or configured.
pub fn check_control_plane_may_join(view: &ClusterView, spec: &NodeSpec) -> Result<(), Wait> {
    match view.etcd_state {
        EtcdState::NotBootstrapped => view.check_vms_are_readable(),
        EtcdState::Available if view.etcd_member_of(spec).is_some() => {
            Err(Queued::StaleMemberRemoval.into())
        }
        EtcdState::Available => Ok(()),
        EtcdState::Unavailable => Err(Health::EtcdUnavailable.into()),
        EtcdState::DataLost if view.context.options.restore => Ok(()),
        EtcdState::DataLost => Err(Operator::EtcdDataLost.into()),
    }
}

/// The nodes whose marks are yet to say `bootstrapped`.
pub fn unrecorded<'a>(view: &ClusterView<'a>) -> impl Iterator<Item = ManagedNode<'a>> {
    view.managed_nodes()
        .filter(|node| node.mark.bootstrap != Some(Bootstrap::Bootstrapped) && !node.is_held())
}

pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    let cluster = view.cluster;
    let records = || {
        view.control_planes()
            .filter_map(|node| node.mark.bootstrap.as_ref())
    };
    let is_restoring = records().any(|record| matches!(record, Bootstrap::Restoring { .. }));
    let is_bootstrapping =
        records().any(|record| matches!(record, Bootstrap::Bootstrapping { .. }));
    let next = match view.etcd_state {
        EtcdState::NotBootstrapped => bootstrap(view, false),
        EtcdState::Available => {
            let record = |node: ManagedNode| {
                node.edit(|mark| mark.bootstrap = Some(Bootstrap::Bootstrapped))
            };
            let edits: Vec<_> = unrecorded(view).map(record).collect();
            if edits.is_empty() {
                return plan;
            }
            Ok(MarkStep::Record {
                edits,
                purpose: "record the bootstrap on every VM",
                pulls: Vec::new(),
                snapshot_from: None,
            }
            .into())
        }
        EtcdState::Unavailable if is_restoring || is_bootstrapping => {
            Err(Progress::EtcdStarting.into())
        }
        EtcdState::Unavailable => return plan,
        EtcdState::DataLost if view.context.options.restore => bootstrap(view, true),
        EtcdState::DataLost => {
            let problem = Problem::new(match view.observed.snapshot_in_s3 {
                Seen::Known(()) => {
                    "S3 has snapshots of this cluster, and no control plane has its data any more"
                }
                _ => {
                    "this cluster was bootstrapped before, and no control plane has its data any more"
                }
            });
            let hint = format!(
                "pause any daemon and run `kedge restore {}`, or give a new cluster a new secrets bundle",
                cluster.name
            );
            plan.find(FindingKind::Halted, Object::Etcd, problem.hint(hint));
            return plan;
        }
    };
    let fields = vec![Field::added("on", bootstrap_node(view))];
    let change = if is_restoring || view.etcd_state == EtcdState::DataLost {
        // `kedge restore` has asked for consent itself.
        Change::destructive(Object::Etcd, Action::Restore, fields, next, None)
    } else {
        Change::safe(Object::Etcd, Action::Bootstrap, fields, next)
            .with_approval(approval(view))
            .queued()
    };
    plan.changes.push(change.caused_by(Cause::Commit));
    plan
}

/// A bootstrap needs a person wherever the record of an earlier one could be missed.
fn approval(view: &ClusterView) -> Option<Approval> {
    let cluster = view.cluster;
    if view.etcd_state != EtcdState::NotBootstrapped {
        return None;
    }
    let why = match &view.observed.snapshot_in_s3 {
        Seen::Unknown(why) => format!(
            "this cluster may have run before, since its snapshots cannot be listed ({})",
            why.message
        ),
        _ if cluster.guests().next().is_none() => {
            "no VM's mark can tell that this cluster has never been bootstrapped".into()
        }
        _ => return None,
    };
    let approval = Approval::new([&cluster.name, "bootstrap", &cluster.bundle_fingerprint]);
    Some(approval.required_because(why).skipping_window())
}

/// With `recover`, from a snapshot.
fn bootstrap(view: &ClusterView, recover: bool) -> Next {
    check_control_planes_are_empty(view)?;
    let name = bootstrap_node(view);
    let Some((_, chosen)) = view.declared().find(|(spec, _)| spec.name == name) else {
        return Err(Queued::BootstrapNodeRemoval(name.to_owned()).into());
    };
    let record = |asked, boot_id| {
        let node = name.to_owned();
        Some(if recover {
            Bootstrap::Restoring {
                node,
                asked,
                boot_id,
            }
        } else {
            Bootstrap::Bootstrapping {
                node,
                asked,
                boot_id,
            }
        })
    };
    let (asked, asked_in) = match &chosen.mark.bootstrap {
        Some(
            Bootstrap::Bootstrapping { asked, boot_id, .. }
            | Bootstrap::Restoring { asked, boot_id, .. },
        ) => (*asked, boot_id.clone()),
        _ => (None, None),
    };
    let uninformed = view.control_planes().filter(|node| {
        ![record(None, None), record(asked, asked_in.clone())].contains(&node.mark.bootstrap)
    });
    let edits: Vec<_> = uninformed
        .map(|node| node.edit(|mark| mark.bootstrap = record(None, None)))
        .collect();
    if !edits.is_empty() {
        return Ok(MarkStep::Record {
            edits,
            purpose: "record which node bootstraps etcd",
            pulls: Vec::new(),
            snapshot_from: None,
        }
        .into());
    }
    // The call is answered before etcd writes anything.
    let key = (
        Object::Etcd,
        if recover {
            Action::Restore
        } else {
            Action::Bootstrap
        },
    );
    let boot_id = chosen.talos().map(|talos| talos.boot_id.clone());
    // A second call would stop the etcd that the first is starting, which may be pulling its image.
    let is_at_work =
        view.context.step_error(&key).is_none() && asked_in == boot_id && !has_etcd_failed(&chosen);
    let patience = if is_at_work {
        view.cluster.policy.health_timeout
    } else {
        view.ack_timeout()
    };
    if let Some(time) = asked
        && (view.context.elapsed(time) < view.ack_timeout()
            || view.context.stepped_within(&key, patience))
    {
        return Err(Progress::BootstrapRequested(name.to_owned()).into());
    }
    let edit =
        Box::new(chosen.edit(|mark| mark.bootstrap = record(Some(view.context.now), boot_id)));
    let others = view
        .control_planes()
        .filter(|node| !node.is(&chosen))
        .map(|node| node.address())
        .collect();
    Ok(EtcdStep::Bootstrap {
        edit,
        node: chosen.address(),
        others,
        recover,
    }
    .into())
}

fn has_etcd_failed(node: &ManagedNode) -> bool {
    let mut services = node
        .talos()
        .into_iter()
        .flat_map(|talos| &talos.pending_services);
    services.any(|service| {
        service.name == "etcd"
            && matches!(
                service.state,
                ServiceState::Failed(_) | ServiceState::JoinTimedOut
            )
    })
}

/// Every control plane must answer, be past early boot and have an empty data directory.
fn check_control_planes_are_empty(view: &ClusterView) -> Result<(), Wait> {
    view.check_vms_are_readable()?;
    for (spec, status) in &view.nodes {
        if spec.role == Role::ControlPlane && status.ours().is_none() {
            return Err(Queued::FirstConfigOf(spec.name.clone()).into());
        }
    }
    if let Some(node) = view
        .control_planes()
        .find(|node| !has_empty_data_directory(node))
    {
        return Err(Queued::FirstConfigOf(node.name().to_owned()).into());
    }
    view.control_planes()
        .try_for_each(|node| node.check_not_held())
}
