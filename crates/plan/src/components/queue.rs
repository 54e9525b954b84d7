//! What must hold before a component's change begins.

use super::BlockedDependencies;
use super::effects::takes_over;
use super::operation::ComponentRollout;
use kedge_model::{
    Approval, Blocker, Change, DiffResult, Effects, Impact, LiveObject, ObjectId, Queued, Wait,
};

impl ComponentRollout<'_> {
    /// Puts the change behind the components that it needs, the cluster's queue and people's
    /// consent.
    pub fn begin(
        &self,
        mut change: Change,
        effects: &Effects,
        blocked: &BlockedDependencies,
        earlier: &[Change],
    ) -> Change {
        let takeover = self.takeover();
        let is_risky = self.impact > Impact::Safe || takeover.is_some() || !effects.is_empty();
        let replaces_half_done = self.last.is_some_and(|last| last.back_to.is_some());
        if let Some(wait) = self
            .component
            .after
            .iter()
            .find_map(|name| blocked.get(name.as_str()))
        {
            change.next = Err(wait.clone());
        } else if is_risky && !replaces_half_done {
            change.next = self.check_cluster_is_at_rest(earlier).and(change.next);
        }
        if !is_risky {
            return change;
        }
        let approval = Approval {
            required_because: takeover,
            skips_window: replaces_half_done,
            ..self.approval()
        };
        self.view.require_approval(change, effects, approval)
    }

    /// Why going on would take the whole component from someone else.
    fn takeover(&self) -> Option<String> {
        let view = self.view;
        if view.mark.is_some_and(|mark| mark.let_go) {
            return Some("kedge had let go of it".into());
        }
        self.component.release.as_ref()?;
        (!view.is_marked(view.release()?)).then(|| takes_over("the release"))
    }

    /// The plain objects that are someone else's. A namespace is shared, so only replacing a value
    /// of theirs counts.
    pub fn taken_over(&self) -> Vec<&ObjectId> {
        let view = self.view;
        let marks = || {
            view.kubernetes
                .marks
                .values()
                .flatten()
                .filter(|mark| !mark.let_go)
        };
        let is_listed = |id: &ObjectId| {
            marks()
                .flat_map(|mark| &mark.objects)
                .any(|kept| kept.id.is(id, true))
        };
        let is_taken = |object: &&LiveObject| match &object.diff {
            _ if !object.wanted.id.is_namespace() => !is_listed(&object.wanted.id),
            DiffResult::Differs(mismatches) => {
                view.is_changed(object) && mismatches.iter().any(|it| it.live.is_some())
            }
            _ => false,
        };
        view.plain()
            .filter(|object| object.is_foreign)
            .filter(is_taken)
            .map(|object| &object.wanted.id)
            .collect()
    }

    fn check_cluster_is_at_rest(&self, earlier: &[Change]) -> Result<(), Wait> {
        let view = self.view;
        let cluster_view = view.cluster_view;
        let claimed = cluster_view
            .claimed_node()
            .filter(|node| cluster_view.standing_halt(node).is_none());
        let moving = earlier
            .iter()
            .filter(|change| change.uses_queue && change.blocker() == Some(Blocker::Progress));
        let ahead = claimed
            .iter()
            .map(|node| node.object())
            .chain(moving.map(|change| change.object.clone()));
        if let Some(first) = ahead
            .chain(cluster_view.upgrading_components())
            .find(|object| *object != view.object())
        {
            return Err(Queued::Behind(first.to_string()).into());
        }
        let is_healthy = view.unhealthy_reason(view.awaited()).is_none()
            && view.plain().all(|object| object.unhealthy_reason.is_none());
        for node in cluster_view
            .managed_nodes()
            .filter(|node| node.has_joined())
        {
            // A node that answers may be unhealthy for want of this very component.
            if is_healthy || node.talos().is_none() {
                cluster_view.confirmed_health(&node)?;
            }
        }
        Ok(())
    }
}
