//! Keeping etcd's database below its quota. etcd reuses the space that it frees, but gives none
//! back, and refuses all writes once its file is too large.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, EtcdSize, EtcdStep, Field, FindingKind, LocalEtcd, Object,
    Plan, Progress, Wait,
};

use crate::node::ManagedNode;
use crate::view::ClusterView;

const MIB: u64 = 1 << 20;
const DEFAULT_QUOTA: u64 = 2048 * MIB;
/// A smaller file is not worth a member's pause.
const LARGE: u64 = 100 * MIB;
const NO_SPACE: &str = "NOSPACE";

#[derive(Clone, Copy)]
struct Member<'a> {
    node: ManagedNode<'a>,
    size: EtcdSize,
    quota: u64,
    is_leader: bool,
}

impl<'a> Member<'a> {
    fn of(node: ManagedNode<'a>) -> Option<Self> {
        let LocalEtcd::Healthy {
            size,
            leader,
            learner: false,
            ..
        } = node.local_etcd()?
        else {
            return None;
        };
        Some(Self {
            node,
            size: *size,
            quota: node
                .talos()?
                .config
                .parsed
                .etcd_quota()
                .unwrap_or(DEFAULT_QUOTA),
            is_leader: *leader,
        })
    }

    fn is_above(&self, bytes: u64, percent: u64) -> bool {
        bytes > self.quota / 100 * percent
    }

    /// An alarm that is cleared would not come straight back.
    fn has_room(&self) -> bool {
        !self.is_above(self.size.file, 95)
    }

    fn is_due(&self) -> bool {
        let EtcdSize { file, in_use } = self.size;
        let is_half_empty = file > LARGE.min(self.quota / 4) && in_use < file / 2;
        let would_make_room = self.is_above(file, 90) && !self.is_above(in_use, 85);
        is_half_empty || would_make_room || (!self.has_room() && !self.is_above(in_use, 94))
    }
}

impl ClusterView<'_> {
    /// A corrupt member is a person's to look at, and clearing one alarm clears them all.
    pub fn is_etcd_only_full(&self) -> bool {
        self.observed
            .etcd
            .known()
            .is_some_and(|etcd| etcd.alarms == [NO_SPACE])
    }

    /// Whether defragmenting would let etcd take writes again.
    pub fn can_make_room_in_etcd(&self) -> bool {
        self.control_planes()
            .filter_map(Member::of)
            .all(|it| it.has_room() || it.is_due())
    }
}

pub fn plan(view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    let policy = &view.cluster.policy;
    let mut members: Vec<_> = view.control_planes().filter_map(Member::of).collect();
    members.sort_by_key(|member| member.is_leader);
    let is_full = view.is_etcd_only_full();
    if let Some(member) = members
        .iter()
        .find(|it| it.is_above(it.size.file, 80))
        .filter(|_| !is_full)
    {
        plan.find(FindingKind::Notice, Object::Etcd, nears_quota(view, member));
    }
    let due: Vec<_> = members.iter().filter(|it| it.is_due()).collect();
    let approval = Approval::new([&view.cluster.name, "defragment"]);
    let Some(first) = due.first() else {
        let has_room =
            members.len() == view.etcd_members().len() && members.iter().all(Member::has_room);
        if is_full && has_room {
            let step = EtcdStep::DisarmAlarm {
                through: members[0].node.address(),
            };
            let fields = vec![Field::removed("alarm", NO_SPACE)];
            let change = Change::safe(Object::Etcd, Action::Defragment, fields, Ok(step.into()));
            plan.changes.push(change.caused_by(Cause::Drift));
        }
        return plan;
    };
    // Housekeeping that has to wait is no difference from Git, and keeps no cluster out of sync.
    let is_window_open = view.context.options.ignore_window
        || policy
            .window
            .as_ref()
            .is_none_or(|window| window.is_open(view.context.now));
    let may_pause_a_member = view.etcd_members().len() >= 3 || policy.allow_downtime;
    if !(is_full || is_window_open && may_pause_a_member) {
        return plan;
    }
    let field = |member: &&Member| {
        let mib = |bytes| format!("{} MiB", bytes / MIB);
        Field::new(
            member.node.name(),
            Some(mib(member.size.file)),
            mib(member.size.in_use),
        )
    };
    let step = EtcdStep::Defragment(view.preconditions(&first.node));
    let next = check_may_defragment(view, &first.node).and(Ok(step.into()));
    // A full etcd takes no writes, so the cluster is down already.
    let approval = if is_full {
        approval.skipping_window()
    } else {
        approval
    };
    let fields = due.iter().map(field).collect();
    let change = Change::disruptive(
        Object::Etcd,
        Action::Defragment,
        fields,
        next,
        Some(approval),
    );
    plan.changes.push(change.caused_by(Cause::Commit));
    plan
}

/// A full etcd holds up every rollout, and lets no Node report, so then only its members count.
fn check_may_defragment(view: &ClusterView, node: &ManagedNode) -> Result<(), Wait> {
    node.check_not_held()?;
    if view.is_etcd_only_full() {
        view.check_other_etcd_members_are_voters(node)?;
    } else {
        view.check_queue_is_open(None)?;
        view.confirmed_health(node)?;
        view.check_can_spare(node)?;
    }
    if view.context.stepped_within(
        &(Object::Etcd, Action::Defragment),
        view.cluster.policy.settle,
    ) {
        return Err(Progress::LastCallTakingEffect.into());
    }
    Ok(())
}

fn nears_quota(view: &ClusterView, member: &Member) -> Problem {
    let problem = Problem::new(format!(
        "its database is over 80% of its quota of {} MiB, at which it refuses writes",
        member.quota / MIB
    ));
    problem.hint(if member.is_due() && view.etcd_members().len() < 3 {
        "set `policy.allowDowntime: true`, and kedge defragments it in the window"
    } else if member.is_due() {
        "kedge defragments it in the window; `kedge apply --now` does not wait for that"
    } else {
        "delete what Kubernetes no longer needs, or raise `cluster.etcd.extraArgs.quota-backend-bytes` in a patch"
    })
}
