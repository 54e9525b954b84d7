//! When a component's change has failed, and how it is rolled back.

use super::effort::Course;
use crate::model::*;

const LONGEST_REASON: usize = 2000;

impl<'a> Course<'a> {
    /// The last failure, unless there has been a commit since, or a person has resumed.
    pub fn standing_failure(&self) -> Option<&'a Failure> {
        let (controls, last) = (&self.subject.facts.controls, self.last?);
        let failure = last.failure.as_ref().filter(|_| last.target == self.component.target)?;
        let is_new_commit = failure.commit.as_deref().zip(controls.commit).is_some_and(|(then, now)| then != now);
        (!is_new_commit && controls.orders.resumed.is_none_or(|resumed| resumed < failure.at)).then_some(failure)
    }

    pub fn is_rolling_back(&self) -> bool {
        self.last.is_some_and(|last| last.failure.is_some() && last.back_to.is_some())
    }

    /// Fails the present effort if helm or Kubernetes has refused it.
    pub fn verdict(&self) -> Option<Next> {
        let effort = self.present()?;
        let failed =
            self.subject.release().filter(|release| Some(release.revision) == effort.revision && release.has_failed());
        let why = failed.map(|release| &release.description).or(self.rejection());
        why.map(|why| self.fail(why))
    }

    fn rejection(&self) -> Option<&'a String> {
        let setback = self.subject.facts.controls.setback(&self.key())?;
        (setback.kind == SetbackKind::Rejected).then_some(&setback.reason)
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
        let reason = format!("the {what} failed{undoing}: {}", self.quoted(why));
        let failure = Failure { reason, at: controls.now, commit: controls.commit.map(String::from) };
        let mark = self.marked(Effort { back_to, runs: 0, failure: Some(failure), ..effort });
        self.subject.step(Some(mark), Task::Record("record the failure"))
    }

    fn quoted(&self, text: &str) -> String {
        format!("{:.LONGEST_REASON$}", self.subject.scrub(text))
    }

    /// A rollback is seen through whatever Git says by now.
    pub fn roll_back(&self) -> Option<Next> {
        let (subject, last) = (self.subject, self.last?);
        let (mut failure, to) = (last.failure.clone()?, last.back_to?);
        let with = |effort| subject.mark.map(|mark| ComponentMark { effort: Some(effort), ..mark.clone() });
        let is_ours = |release: &&LiveRelease| release.own_mark().is_some() || Some(release.revision) <= last.revision;
        if let Some(release) = subject.release().filter(is_ours) {
            let is_rollback = release.description.starts_with("Rollback");
            let refusal = (is_rollback && release.has_failed()).then_some(&release.description).or(self.rejection());
            if let Some(why) = refusal {
                failure.reason += &format!("; the rollback failed too: {}", self.quoted(why));
            } else if !(is_rollback && release.is_deployed()) {
                let until = subject.facts.controls.now + self.component.timeout;
                let effort = Effort { revision: Some(release.revision + 1), until, ..last.clone() };
                return Some(subject.step(with(effort), Task::RollBack(to)));
            }
        }
        let effort = Effort { back_to: None, failure: Some(failure), ..last.clone() };
        Some(subject.step(with(effort), Task::Record("record the rollback")))
    }
}
