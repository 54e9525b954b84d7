//! A component's way to its target: early objects, the chart's CRDs, the release, late objects, each ready before the
//! next.

use super::view::{ComponentView, has_expired};
use super::{BlockedDependencies, fields};
use kedge_base::problem::Problem;
use kedge_model::{
    Action, Approval, Cause, Change, ChangeKey, Component, ComponentAction, ComponentStep,
    CrdRecord, DiffResult, FindingKind, Forecast, Impact, LiveComponent, LiveObject, LiveRelease,
    Next, Operation, Operator, Plan, Progress, Queued, Release, ReleaseMark, ReleaseStatus, Step,
};

/// Helm is started again after an interruption, but not without end.
const MAX_RUNS: u32 = 5;

enum Phase<'a> {
    /// It takes its next stage.
    Advancing,
    /// A step of this process is running, so whatever was seen may be half done.
    StepRunning,
    /// A helm has begun this revision, and not ended it.
    HelmPending(&'a LiveRelease),
    /// Helm or Kubernetes has refused the last step, for this reason.
    Refused(String),
    /// The rollback, or the record of its end.
    RollingBack(Box<Step>),
    Halted,
}

pub struct ComponentRollout<'a> {
    pub view: &'a ComponentView<'a>,
    pub component: &'a Component,
    /// The last operation, whatever it aimed at and however it went.
    pub last: Option<&'a Operation>,
    /// Git's release, if the live one is not that.
    pub due: Option<&'a Release>,
    pub action: Action,
    pub impact: Impact,
}

impl<'a> ComponentRollout<'a> {
    /// None if the component has reached its target. Only its objects can have drifted since.
    pub fn of(view: &'a ComponentView<'a>, component: &'a Component) -> Option<Self> {
        let due = component.release.as_ref().filter(|wanted| {
            !view
                .release()
                .is_some_and(|live| wanted.is_met_by(live, &view.cluster_view.cluster.site))
        });
        let last = view.mark.and_then(|mark| mark.operation.as_ref());
        let is_settled = view
            .mark
            .is_some_and(|mark| mark.settled.as_ref() == Some(&component.target) && !mark.let_go);
        let crds = view.changed_crds();
        let has_crd_work = !crds.is_empty() || view.crd_record_is_outdated();
        if due.is_none() && last.is_none() && is_settled && !has_crd_work {
            return None;
        }
        let exists = |object: &LiveObject| {
            !object.wanted.id.is_namespace() && !matches!(object.diff, DiffResult::Missing)
        };
        let is_new = match component.release {
            Some(_) => view.release().is_none(),
            None => view.mark.is_none() && !view.plain().any(exists),
        };
        let restarts_pods = |object: &LiveObject| {
            object.wanted.id.is_workload() && exists(object) && view.is_changed(object)
        };
        let changes_crds = crds.iter().any(|crd| crd.differs());
        let changes_adopted =
            (view.live.takeover.objects.iter()).any(|object| exists(object) && object.differs());
        let (action, impact) = match last {
            _ if is_new && (changes_crds || changes_adopted) => {
                (Action::Create, Impact::Disruptive)
            }
            _ if is_new => (Action::Create, Impact::Safe),
            Some(last) if last.action != Action::Update => (last.action, last.impact),
            _ if due.is_some() => (Action::Upgrade, Impact::Disruptive),
            _ if changes_crds || view.plain().any(restarts_pods) => {
                (Action::Update, Impact::Disruptive)
            }
            _ => (
                Action::Update,
                last.map_or(Impact::Safe, |last| last.impact),
            ),
        };
        Some(Self {
            view,
            component,
            last,
            due,
            action,
            impact,
        })
    }

    pub fn key(&self) -> ChangeKey {
        (self.view.object(), self.action)
    }

    /// The mark tells, so a daemon needs no history for it.
    pub fn cause(&self) -> Cause {
        let target = &self.component.target;
        let Some(mark) = self.view.mark else {
            // Only a deleted mark leaves a release of kedge's without one.
            let is_marked = self
                .view
                .release()
                .is_some_and(|it| self.view.is_marked(it));
            return if is_marked {
                Cause::Unknown
            } else {
                Cause::Commit
            };
        };
        let was_reached = mark.settled.as_ref() == Some(target)
            && !mark.let_go
            && self.last.is_none_or(|last| last.target == *target);
        match self.action {
            Action::Create | Action::Upgrade if was_reached => Cause::Drift,
            _ => Cause::Commit,
        }
    }

    /// The operation at the present target, unless it has failed.
    pub fn present(&self) -> Option<&'a Operation> {
        self.last.filter(|operation| {
            operation.target == self.component.target && operation.failure.is_none()
        })
    }

    pub fn plan(
        &self,
        blocked: &BlockedDependencies,
        earlier: &[Change],
        plan: &mut Plan,
    ) -> Change {
        let view = self.view;
        // A failure is over once the component has become ready all the same.
        let halt = match self.standing_failure() {
            Some(failure) if self.is_rolling_back() || !self.is_ready() => Some(failure),
            _ => None,
        };
        if let Some(failure) = halt {
            plan.halt(view.object(), failure.at, self.problem(failure));
        }
        let next = match self.phase(halt.is_some()) {
            Phase::Advancing => return self.advancing(blocked, earlier, plan),
            Phase::StepRunning => Err(Progress::StepRunning.into()),
            Phase::HelmPending(release) => self.unlock_if_ours(release, plan),
            Phase::Refused(why) => Ok(self.fail(&why)),
            Phase::RollingBack(step) if is_rollback(&step) => {
                return self.require_rollback_approval(self.change(Ok(*step)));
            }
            Phase::RollingBack(record) => Ok(*record),
            Phase::Halted => Err(Operator::ComponentFailed.into()),
        };
        let effects = self.effects();
        let mut change = self.change(next);
        view.show(&effects, &mut change);
        // An approval lasts while its id is listed.
        if view.is_busy() && self.present().is_some() && !effects.is_empty() {
            return view.require_approval(change, &effects, self.approval().skipping_window());
        }
        change
    }

    fn phase(&self, is_halted: bool) -> Phase<'a> {
        if self.view.is_busy() {
            return Phase::StepRunning;
        }
        if let Some(release) = self.view.release()
            && release.is_pending()
            && self.component.release.is_some()
        {
            return Phase::HelmPending(release);
        }
        if let Some(step) = self.roll_back() {
            return Phase::RollingBack(Box::new(step));
        }
        if is_halted {
            return Phase::Halted;
        }
        self.refusal_of_present()
            .map_or(Phase::Advancing, Phase::Refused)
    }

    fn change(&self, next: Next) -> Change {
        Change::new(
            self.view.object(),
            self.action,
            self.impact,
            fields::due(self.view, self.component, self.due),
            next,
        )
    }

    fn advancing(
        &self,
        blocked: &BlockedDependencies,
        earlier: &[Change],
        plan: &mut Plan,
    ) -> Change {
        let view = self.view;
        let effects = self.effects();
        // Once helm has made a revision, stopping halfway would be the greater risk.
        let is_under_way = self.present().is_some_and(|operation| {
            let has_run =
                operation.runs > 1 || (operation.runs > 0 && operation.revision == view.revision());
            ((self.due.is_none() && view.changed_crds().is_empty()) || has_run)
                && operation.named.is_superset(&view.digests(&effects))
        });
        let mut change = self.change(self.next_stage());
        view.show(&effects, &mut change);
        if !is_under_way {
            change = self.begin(change, &effects, blocked, earlier);
        } else if !effects.is_empty() {
            // A mark can come back with a restored etcd, so being under way is no consent.
            change = view.require_approval(change, &effects, self.approval().skipping_window());
        }
        self.await_render(&mut change, blocked, plan);
        if let Some(problem) = self.refused_in_advance() {
            change.next = Err(problem.into());
            plan.note_refusal(&change.object, &change.next);
        }
        change
    }

    pub fn approval(&self) -> Approval {
        self.view.approval("component", &self.operation().named)
    }

    fn unlock_if_ours(&self, release: &LiveRelease, plan: &mut Plan) -> Next {
        let is_ours = match (&release.status, self.last) {
            (ReleaseStatus::PendingRollback, Some(last)) => {
                self.is_rolling_back() && last.revision == Some(release.revision)
            }
            (ReleaseStatus::PendingRollback | ReleaseStatus::Uninstalling, _) => false,
            _ => release.own_mark().is_some() && self.view.is_marked(release),
        };
        if is_ours {
            return Ok(self.view.step(None, ComponentAction::Unlock));
        }
        let Component {
            name, namespace, ..
        } = self.component;
        let LiveRelease {
            status, revision, ..
        } = release;
        let problem = Problem::new(format!(
            "revision {revision} is {status} through a helm that kedge did not start, and is left alone"
        ));
        let verb = if *revision == 1 || *status == ReleaseStatus::Uninstalling {
            "uninstall"
        } else {
            "rollback"
        };
        let hint = format!("if nobody is at work on it, run `helm -n {namespace} {verb} {name}`");
        plan.find(FindingKind::Notice, self.view.object(), problem.hint(hint));
        Err(Operator::ForeignHelmOperation.into())
    }

    fn is_ready(&self) -> bool {
        let view = self.view;
        self.due.is_none()
            && view.changed_crds().is_empty()
            && !view.plain().any(|object| view.is_due(object))
            && view.unhealthy_reason(view.objects()).is_none()
    }

    fn next_stage(&self) -> Next {
        let view = self.view;
        let LiveComponent { early, late, .. } = view.live;
        if early.iter().any(|object| view.is_changed(object)) {
            return Ok(self.apply(early));
        }
        if let Some(why) = view.unhealthy_reason(early.iter()) {
            return self.wait_or_fail(why);
        }
        let crds = view.changed_crds();
        if !crds.is_empty() {
            return Ok(self.apply_crds(&crds));
        }
        if let Some(why) = view.unhealthy_reason(view.live.crds.objects.iter()) {
            return self.wait_or_fail(why);
        }
        if let Some(release) = self.due {
            return self.install(release);
        }
        if let Some(why) = view.unhealthy_reason(view.awaited()) {
            return self.wait_or_fail(why);
        }
        if late.iter().any(|object| view.is_changed(object)) {
            return Ok(self.apply(late));
        }
        if let Some(why) = view.unhealthy_reason(late.iter()) {
            return self.wait_or_fail(why);
        }
        Ok(view.step(
            Some(self.settled()),
            ComponentAction::Record("record that it is ready"),
        ))
    }

    /// Those of one stage's objects that Git has changed.
    fn apply(&self, stage: &[LiveObject]) -> Step {
        let view = self.view;
        let due: Vec<_> = stage
            .iter()
            .filter(|object| view.is_changed(object))
            .collect();
        let mark = self.marked(self.operation());
        // A Job that deletes itself may be gone before it is seen.
        let mark_after = due.iter().any(|object| has_expired(object)).then(|| {
            let mut mark_after = mark.clone();
            mark_after
                .applied
                .extend(due.iter().map(|object| view.digest(object)));
            mark_after
        });
        let action =
            ComponentAction::Apply(due.iter().map(|object| object.wanted.clone()).collect());
        ComponentStep {
            mark_after,
            ..view.component_step(Some(mark), action)
        }
        .into()
    }

    /// From here on, a CRD that differs from the chart of the old record is no drift.
    fn apply_crds(&self, crds: &[&LiveObject]) -> Step {
        let mut mark = self.marked(self.operation());
        mark.crds = Some(CrdRecord::default());
        let manifests = crds.iter().map(|crd| crd.wanted.clone()).collect();
        self.view
            .step(Some(mark), ComponentAction::ApplyCrds(manifests))
    }

    fn install(&self, release: &Release) -> Next {
        let view = self.view;
        let operation = self.operation();
        if !matches!(view.live.forecast, Forecast::Known(_)) {
            return Err(Queued::Render.into());
        }
        if operation.runs >= MAX_RUNS {
            let last = view
                .cluster_view
                .context
                .step_error(&self.key())
                .map(|step_error| format!(", last with: {}", step_error.reason));
            return Ok(self.fail(&format!(
                "helm was interrupted {MAX_RUNS} times{}",
                last.unwrap_or_default()
            )));
        }
        let revision = view.revision().unwrap_or(0) + 1;
        let deployed = view.release().and_then(LiveRelease::last_deployed);
        let back_to = if self.action == Action::Create {
            None
        } else {
            operation.back_to.or(deployed)
        };
        let if_stale = Some(self.marked(Operation {
            stale_renders: operation.stale_renders + 1,
            ..operation.clone()
        }));
        let mut mark = self.marked(Operation {
            revision: Some(revision),
            runs: operation.runs + 1,
            back_to,
            ..operation
        });
        mark.hidden.extend(release.hidden.iter().cloned());
        let content = release.chart.content().map(String::from);
        let labels = ReleaseMark {
            site: mark.site.clone(),
            revision,
            inputs: release.inputs.clone(),
            content,
        };
        let component_step = view.component_step(
            Some(mark),
            ComponentAction::Install(Box::new(release.clone()), labels),
        );
        Ok(ComponentStep {
            if_stale,
            ..component_step
        }
        .into())
    }
}

fn is_rollback(step: &Step) -> bool {
    matches!(step, Step::Component(component_step) if matches!(component_step.action, ComponentAction::RollBack(_)))
}
