//! What must hold before a component's change begins.

use super::Holds;
use super::effort::Course;
use crate::model::*;

impl Course<'_> {
    /// Puts the change behind the components that it needs, the cluster's queue and people's consent.
    pub fn begin(&self, mut change: Change, holds: &Holds, plan: &Plan) -> Change {
        let (facts, takeover) = (self.subject.facts, self.takeover());
        let needed = self.component.after.iter().find_map(|name| holds.get(name.as_str()));
        // It replaces a change that is half done.
        let urgent = self.last.is_some_and(|last| last.back_to.is_some());
        let is_risky = self.impact > Impact::Safe || takeover.is_some();
        let turn = || (is_risky && !urgent).then(|| self.turn(plan)).flatten();
        if let Some(wait) = needed.cloned().map(Next::Waits).or_else(turn) {
            change.next = wait;
        }
        if !is_risky {
            return change;
        }
        let agreed = [&facts.cluster.name, "component", self.subject.name, &self.component.target];
        change.risky(Impact::Disruptive, Some(Gate { because: takeover, urgent, ..Gate::new(agreed) }))
    }

    /// Why going on would take something from someone else.
    fn takeover(&self) -> Option<String> {
        let subject = self.subject;
        let marks = || subject.kubernetes.marks.values().flatten().filter(|mark| !mark.let_go);
        let is_listed = |id: &ObjectId| marks().flat_map(|mark| &mark.objects).any(|kept| kept.id.is(id, true));
        let foreign = subject.plain().filter(|object| object.is_foreign).map(|object| &object.wanted.id);
        let what = match subject.release().filter(|_| self.component.release.is_some()) {
            _ if subject.mark.is_some_and(|mark| mark.let_go) => return Some("kedge had let go of it".into()),
            Some(release) if !subject.is_marked(release) => "the release".to_owned(),
            _ => foreign.filter(|id| !id.is_namespace()).find(|id| !is_listed(id))?.to_string(),
        };
        Some(format!("{what} exists and is not kedge's, so this takes it over"))
    }

    /// A node that is NotReady may be waiting for this very component, so that holds back only one that is well.
    fn turn(&self, plan: &Plan) -> Option<Next> {
        let (subject, facts) = (self.subject, self.subject.facts);
        let is_well =
            subject.ailment(subject.awaited()).is_none() && subject.plain().all(|object| object.ailment.is_none());
        let is_moving =
            |change: &&Change| change.queued && change.wait().is_some_and(|wait| wait.on == Blocker::Progress);
        let nodes = plan.changes.iter().filter(is_moving).filter(|change| change.object.layer() != Layer::Components);
        let claimant =
            facts.claimant().filter(|member| facts.halt_of(member).is_none()).map(|member| member.node_object());
        let mut ahead = claimant.into_iter().chain(nodes.map(|change| change.object.clone())).chain(facts.upgrading());
        if let Some(first) = ahead.find(|object| *object != subject.object()) {
            return Some(Blocker::Turn.because(format!("{first} goes first")));
        }
        let mut joined = facts.members().filter(|member| member.counts());
        let ailment = joined.find_map(|member| facts.ailment(&member).filter(|_| is_well || member.talos().is_none()));
        ailment.map(|ailment| Blocker::Health.because(ailment))
    }
}
