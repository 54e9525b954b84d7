//! When a component's change has failed, and how it is rolled back.

use super::effort::Course;
use kedge_base::problem::Problem;
use kedge_model::*;

const LONGEST_REASON: usize = 2000;

impl<'a> Course<'a> {
    /// The last failure, unless there has been a commit since, or a person has resumed.
    pub fn standing_failure(&self) -> Option<&'a Failure> {
        let (controls, last) = (&self.subject.facts.controls, self.last?);
        let failure = last.failure.as_ref().filter(|_| last.target == self.component.target)?;
        let is_new_commit = failure.commit.as_deref().zip(controls.commit).is_some_and(|(then, now)| then != now);
        (!is_new_commit && !controls.orders.lifted.contains(&failure.at)).then_some(failure)
    }

    pub fn problem(&self, failure: &Failure) -> Problem {
        let mend = "mend the cause; then push a commit, or run `kedge resume` or `kedge apply --resume`";
        let hint = self.subject.whole_error().map_or(mend.into(), |how| format!("{mend}; {how}"));
        Problem::new(self.reason(failure)).hint(hint)
    }

    /// An earlier release of kedge stored errors as they came.
    fn reason(&self, failure: &Failure) -> String {
        if failure.redacted { failure.reason.clone() } else { self.subject.live.redactor.error(&failure.reason) }
    }

    pub fn is_rolling_back(&self) -> bool {
        self.last.is_some_and(|last| last.failure.is_some() && last.back_to.is_some())
    }

    /// Fails the present effort if helm or Kubernetes has refused it.
    pub fn verdict(&self) -> Option<Next> {
        let effort = self.present()?;
        let failed =
            self.subject.release().filter(|release| Some(release.revision) == effort.revision && release.has_failed());
        self.refusal(failed).map(|why| self.fail(&why))
    }

    /// Why a revision has failed, or else why the last step was refused, which the executor has redacted.
    fn refusal(&self, failed: Option<&LiveRelease>) -> Option<String> {
        if let Some(release) = failed {
            return Some(self.subject.live.redactor.error(&release.description));
        }
        let setback = self.subject.facts.controls.setback(&self.key())?;
        (setback.kind == SetbackKind::Rejected).then(|| setback.reason.clone())
    }

    pub fn wait_or_fail(&self, ailment: String) -> Next {
        let timeout = self.component.timeout;
        if self.subject.facts.controls.waited(&self.key(), Blocker::Progress) <= timeout {
            return Blocker::Progress.because(ailment);
        }
        self.fail(&format!("after {}, {ailment}", humantime::format_duration(timeout)))
    }

    pub fn fail(&self, why: &str) -> Next {
        let (controls, effort) = (&self.subject.facts.controls, self.effort());
        let can_return_to = |number: &u32| {
            let release = self.subject.release().filter(|release| release.revision != *number);
            release.is_some_and(|release| release.history.iter().any(|(kept, _)| kept == number))
        };
        let back_to = effort.back_to.filter(can_return_to);
        let what = if self.action == Action::Create { "installation".into() } else { self.action.to_string() };
        let undoing = back_to.map(|number| format!(", and is rolled back to revision {number}")).unwrap_or_default();
        let reason = format!("the {what} failed{undoing}: {why:.LONGEST_REASON$}");
        let failure = Failure { reason, at: controls.now, commit: controls.commit.map(String::from), redacted: true };
        let mark = self.marked(Effort { back_to, runs: 0, failure: Some(failure), ..effort });
        self.subject.step(Some(mark), Task::Record("record the failure"))
    }

    /// A rollback deletes what the failed upgrade has added, and by now that may hold data.
    pub fn guard_rollback(&self, mut change: Change) -> Change {
        let (subject, effects) = (self.subject, &self.subject.live.rollback);
        if effects.is_empty() {
            return change;
        }
        let to = self.last.and_then(|last| last.back_to).unwrap_or_default();
        change.fields = vec![Field::new("revision", subject.revision(), to)];
        subject.show(effects, &mut change);
        let what = format!("roll back from {} to {to}", subject.revision().unwrap_or_default());
        subject.guard(change, effects, Gate { urgent: true, ..subject.gate(&what, &subject.digests(effects)) })
    }

    /// A rollback is seen through whatever Git says by now, unless it needs consent: then a new try may replace it.
    pub fn roll_back(&self) -> Option<Next> {
        let (subject, last) = (self.subject, self.last?);
        let (mut failure, to) = (last.failure.clone()?, last.back_to?);
        failure.reason = self.reason(&failure);
        failure.redacted = true;
        let with = |effort| subject.mark.map(|mark| ComponentMark { effort: Some(effort), ..mark.clone() });
        let is_ours = |release: &&LiveRelease| release.own_mark().is_some() || Some(release.revision) <= last.revision;
        if let Some(release) = subject.release().filter(is_ours) {
            let is_rollback = release.description.starts_with("Rollback");
            if let Some(why) = self.refusal(Some(release).filter(|_| is_rollback && release.has_failed())) {
                failure.reason += &format!("; the rollback failed too: {why:.LONGEST_REASON$}");
            } else if !(is_rollback && release.is_deployed()) {
                if !subject.live.rollback.is_empty() && self.standing_failure().is_none() {
                    return None;
                }
                let until = subject.facts.controls.now + self.component.timeout;
                let effort = Effort { revision: Some(release.revision + 1), until, ..last.clone() };
                return Some(subject.step(with(effort), Task::RollBack(to)));
            }
        }
        let effort = Effort { back_to: None, failure: Some(failure), ..last.clone() };
        Some(subject.step(with(effort), Task::Record("record the rollback")))
    }
}
