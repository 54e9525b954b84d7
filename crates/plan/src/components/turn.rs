//! What must hold before a component's change begins.

use super::Holds;
use super::effects::takes_over;
use super::effort::Course;
use kedge_model::*;

impl Course<'_> {
    /// Puts the change behind the components that it needs, the cluster's queue and people's consent.
    pub fn begin(&self, mut change: Change, effects: &Effects, holds: &Holds, plan: &Plan) -> Change {
        let takeover = self.takeover();
        let needed = self.component.after.iter().find_map(|name| holds.get(name.as_str()));
        // It replaces a change that is half done.
        let urgent = self.last.is_some_and(|last| last.back_to.is_some());
        let is_risky = self.impact > Impact::Safe || takeover.is_some() || !effects.is_empty();
        let turn = || (is_risky && !urgent).then(|| self.turn(plan)).flatten();
        if let Some(wait) = needed.cloned().map(Next::Waits).or_else(turn) {
            change.next = wait;
        }
        if !is_risky {
            return change;
        }
        self.subject.guard(change, effects, Gate { because: takeover, urgent, ..self.gate() })
    }

    /// Why going on would take the whole component from someone else.
    fn takeover(&self) -> Option<String> {
        let subject = self.subject;
        if subject.mark.is_some_and(|mark| mark.let_go) {
            return Some("kedge had let go of it".into());
        }
        let release = subject.release().filter(|_| self.component.release.is_some())?;
        (!subject.is_marked(release)).then(|| takes_over("the release"))
    }

    /// The plain objects that are someone else's. A namespace is shared, so only replacing a value of theirs counts.
    pub fn taken_over(&self) -> Vec<&ObjectId> {
        let subject = self.subject;
        let marks = || subject.kubernetes.marks.values().flatten().filter(|mark| !mark.let_go);
        let is_listed = |id: &ObjectId| marks().flat_map(|mark| &mark.objects).any(|kept| kept.id.is(id, true));
        let is_taken = |object: &&LiveObject| match &object.likeness {
            _ if !object.wanted.id.is_namespace() => !is_listed(&object.wanted.id),
            Likeness::Differs(mismatches) => {
                subject.is_changed(object) && mismatches.iter().any(|it| it.live.is_some())
            }
            _ => false,
        };
        subject.plain().filter(|object| object.is_foreign).filter(is_taken).map(|object| &object.wanted.id).collect()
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
