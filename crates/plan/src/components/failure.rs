//! When a component's change has failed, and how it is rolled back.

use super::operation::ComponentRollout;
use kedge_base::problem::Problem;
use kedge_model::{
    Action, Blocker, Change, ComponentAction, ComponentMark, Failure, Field, LiveRelease, Next,
    Operation, Progress, Step,
};

impl<'a> ComponentRollout<'a> {
    /// The last failure, unless Git has changed something that bears on it, or a person has
    /// resumed.
    pub fn standing_failure(&self) -> Option<&'a Failure> {
        let context = &self.view.cluster_view.context;
        let failure = self
            .last
            .filter(|last| last.target == self.component.target)?
            .failure
            .as_ref()?;
        let has_changed = (failure.surroundings.iter()).any(|then| *then != self.surroundings());
        (!has_changed && !context.options.lifted.contains(&failure.at)).then_some(failure)
    }

    /// What bears on the component besides its target: its rules, and the components that it needs.
    fn surroundings(&self) -> String {
        let cluster = self.view.cluster_view.cluster;
        let mut parts = Vec::new();
        for name in &self.component.after {
            parts.extend(cluster.component(name).map(|needed| needed.target.clone()));
        }
        for rule in &self.component.ignore {
            parts.extend(rule.kind.iter().chain(&rule.name).cloned());
            parts.extend(rule.fields.iter().map(ToString::to_string));
        }
        cluster
            .bundle
            .salted_digest(parts.iter().map(String::as_str))
    }

    pub fn problem(&self, failure: &Failure) -> Problem {
        let fix = "fix the component in Git; or fix the cause, and run `kedge resume` or `kedge apply --resume`";
        let hint = self
            .view
            .whole_error()
            .map_or(fix.into(), |how| format!("{fix}; {how}"));
        Problem::new(self.reason(failure)).hint(hint)
    }

    /// An earlier release of kedge stored errors as they came.
    fn reason(&self, failure: &Failure) -> String {
        if failure.redacted {
            failure.reason.clone()
        } else {
            self.view.live.redactor.error(&failure.reason)
        }
    }

    pub fn is_rolling_back(&self) -> bool {
        self.last
            .is_some_and(|last| last.failure.is_some() && last.back_to.is_some())
    }

    /// Why helm or Kubernetes has refused the present operation, if it has.
    pub fn refusal_of_present(&self) -> Option<String> {
        let operation = self.present()?;
        let failed = self
            .view
            .release()
            .filter(|release| Some(release.revision) == operation.revision && release.has_failed());
        self.refusal(failed)
    }

    /// Why a revision has failed, or else why the last step was refused, which the executor has
    /// redacted.
    fn refusal(&self, failed: Option<&LiveRelease>) -> Option<String> {
        if let Some(release) = failed {
            return Some(self.view.live.redactor.error(&release.description));
        }
        self.view
            .cluster_view
            .context
            .rejection(&self.key())
            .map(String::from)
    }

    pub fn wait_or_fail(&self, unhealthy_reason: String) -> Next {
        let timeout = self.component.timeout;
        if self
            .view
            .cluster_view
            .context
            .waited(&self.key(), Blocker::Progress)
            <= timeout
        {
            return Err(Progress::ObjectNotReady(unhealthy_reason).into());
        }
        Ok(self.fail(&format!(
            "after {}, {unhealthy_reason}",
            humantime::format_duration(timeout)
        )))
    }

    pub fn fail(&self, why: &str) -> Step {
        let context = &self.view.cluster_view.context;
        let operation = self.operation();
        let can_return_to = |number: &u32| {
            let release = self
                .view
                .release()
                .filter(|release| release.revision != *number);
            release.is_some_and(|release| release.history.iter().any(|(kept, _)| kept == number))
        };
        let back_to = operation.back_to.filter(can_return_to);
        let what = if self.action == Action::Create {
            "installation".into()
        } else {
            self.action.to_string()
        };
        let undoing = back_to
            .map(|number| format!(", and is rolled back to revision {number}"))
            .unwrap_or_default();
        let reason = format!("the {what} failed{undoing}: {why}");
        let failure = Failure {
            reason,
            at: context.now,
            commit: context.commit.map(String::from),
            redacted: true,
            surroundings: Some(self.surroundings()),
        };
        let mark = self.marked(Operation {
            back_to,
            runs: 0,
            failure: Some(failure),
            ..operation
        });
        self.view
            .step(Some(mark), ComponentAction::Record("record the failure"))
    }

    /// A rollback deletes what the failed upgrade has added, and by now that may hold data.
    pub fn require_rollback_approval(&self, mut change: Change) -> Change {
        let view = self.view;
        let effects = &view.live.rollback;
        if effects.is_empty() {
            return change;
        }
        let to = self.last.and_then(|last| last.back_to).unwrap_or_default();
        change.fields = vec![Field::new("revision", view.revision(), to)];
        view.show(effects, &mut change);
        let what = format!(
            "roll back from {} to {to}",
            view.revision().unwrap_or_default()
        );
        view.require_approval(
            change,
            effects,
            view.approval(&what, &view.digests(effects))
                .skipping_window(),
        )
    }

    /// A rollback is seen through whatever Git says by now, unless it needs consent: then a new try
    /// may replace it.
    pub fn roll_back(&self) -> Option<Step> {
        let view = self.view;
        let last = self.last?;
        let to = last.back_to?;
        let mut failure = last.failure.clone()?;
        failure.reason = self.reason(&failure);
        failure.redacted = true;
        let with = |operation| {
            view.mark.map(|mark| ComponentMark {
                operation: Some(operation),
                ..mark.clone()
            })
        };
        let is_ours = |release: &&LiveRelease| {
            release.own_mark().is_some() || Some(release.revision) <= last.revision
        };
        if let Some(release) = view.release().filter(is_ours) {
            let is_rollback = release.is_rollback();
            if let Some(why) =
                self.refusal((is_rollback && release.has_failed()).then_some(release))
            {
                failure.reason += &format!("; the rollback failed too: {why}");
            } else if !(is_rollback && release.is_deployed()) {
                if !view.live.rollback.is_empty() && self.standing_failure().is_none() {
                    return None;
                }
                let until = view.cluster_view.context.now + self.component.timeout;
                let operation = Operation {
                    revision: Some(release.revision + 1),
                    until,
                    ..last.clone()
                };
                return Some(view.step(with(operation), ComponentAction::RollBack(to)));
            }
        }
        let operation = Operation {
            back_to: None,
            failure: Some(failure),
            ..last.clone()
        };
        Some(view.step(
            with(operation),
            ComponentAction::Record("record the rollback"),
        ))
    }
}
