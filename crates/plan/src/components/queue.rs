//! What must hold before a component's change begins.

use super::BlockedDependencies;
use super::effects::takes_over;
use super::operation::ComponentRollout;
use kedge_model::*;

impl ComponentRollout<'_> {
    /// Puts the change behind the components that it needs, the cluster's queue and people's consent.
    pub fn begin(&self, mut change: Change, effects: &Effects, blocked: &BlockedDependencies, plan: &Plan) -> Change {
        let takeover = self.takeover();
        let needed = self.component.after.iter().find_map(|name| blocked.get(name.as_str()));
        // It replaces a change that is half done.
        let skips_window = self.last.is_some_and(|last| last.back_to.is_some());
        let is_risky = self.impact > Impact::Safe || takeover.is_some() || !effects.is_empty();
        let queue = || (is_risky && !skips_window).then(|| self.queue(plan)).flatten();
        if let Some(wait) = needed.cloned().map(Next::Waits).or_else(queue) {
            change.next = wait;
        }
        if !is_risky {
            return change;
        }
        self.view.require_approval(
            change,
            effects,
            Approval { required_because: takeover, skips_window, ..self.approval() },
        )
    }

    /// Why going on would take the whole component from someone else.
    fn takeover(&self) -> Option<String> {
        let view = self.view;
        if view.mark.is_some_and(|mark| mark.let_go) {
            return Some("kedge had let go of it".into());
        }
        let release = view.release().filter(|_| self.component.release.is_some())?;
        (!view.is_marked(release)).then(|| takes_over("the release"))
    }

    /// The plain objects that are someone else's. A namespace is shared, so only replacing a value of theirs counts.
    pub fn taken_over(&self) -> Vec<&ObjectId> {
        let view = self.view;
        let marks = || view.kubernetes.marks.values().flatten().filter(|mark| !mark.let_go);
        let is_listed = |id: &ObjectId| marks().flat_map(|mark| &mark.objects).any(|kept| kept.id.is(id, true));
        let is_taken = |object: &&LiveObject| match &object.diff {
            _ if !object.wanted.id.is_namespace() => !is_listed(&object.wanted.id),
            DiffResult::Differs(mismatches) => view.is_changed(object) && mismatches.iter().any(|it| it.live.is_some()),
            _ => false,
        };
        view.plain().filter(|object| object.is_foreign).filter(is_taken).map(|object| &object.wanted.id).collect()
    }

    /// A node that is NotReady may be waiting for this very component, so that holds back only one that is well.
    fn queue(&self, plan: &Plan) -> Option<Next> {
        let (view, cluster_view) = (self.view, self.view.cluster_view);
        let is_well = view.unhealthy_reason(view.awaited()).is_none()
            && view.plain().all(|object| object.unhealthy_reason.is_none());
        let is_moving =
            |change: &&Change| change.queued && change.wait().is_some_and(|wait| wait.on == Blocker::Progress);
        let nodes = plan.changes.iter().filter(is_moving).filter(|change| change.object.layer() != Layer::Components);
        let claimant = cluster_view
            .claimant()
            .filter(|member| cluster_view.halt_of(member).is_none())
            .map(|member| member.node_object());
        let mut ahead =
            claimant.into_iter().chain(nodes.map(|change| change.object.clone())).chain(cluster_view.upgrading());
        if let Some(first) = ahead.find(|object| *object != view.object()) {
            return Some(Blocker::Queued.because(format!("{first} goes first")));
        }
        let mut joined = cluster_view.members().filter(|member| member.has_joined());
        let unhealthy_reason = joined
            .find_map(|member| cluster_view.unhealthy_reason(&member).filter(|_| is_well || member.talos().is_none()));
        unhealthy_reason.map(|unhealthy_reason| Blocker::Health.because(unhealthy_reason))
    }
}
