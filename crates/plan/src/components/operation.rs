//! A component's way to its target: early objects, the release, late objects, each ready before the next.

use std::collections::BTreeSet;

use super::view::{ComponentView, has_expired};
use super::{BlockedDependencies, fields};
use kedge_base::problem::Problem;
use kedge_model::*;

/// Helm is started again after an interruption, but not without end.
const MAX_RUNS: u32 = 5;

pub struct ComponentRollout<'a> {
    pub view: &'a ComponentView<'a>,
    pub component: &'a Component,
    /// The last effort, whatever it aimed at and however it went.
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
            !view.release().is_some_and(|live| wanted.is_met_by(live, &view.cluster_view.cluster.site))
        });
        let last = view.mark.and_then(|mark| mark.operation.as_ref());
        let is_settled = view.mark.is_some_and(|mark| mark.settled.as_ref() == Some(&component.target) && !mark.let_go);
        if due.is_none() && last.is_none() && is_settled {
            return None;
        }
        let exists =
            |object: &LiveObject| !object.wanted.id.is_namespace() && !matches!(object.diff, DiffResult::Missing);
        let is_new = match component.release {
            Some(_) => view.release().is_none(),
            None => view.mark.is_none() && !view.plain().any(exists),
        };
        let restarts_pods =
            |object: &LiveObject| object.wanted.id.is_workload() && exists(object) && view.is_changed(object);
        let (action, impact) = match last {
            _ if is_new => (Action::Create, Impact::Safe),
            Some(last) if last.action != Action::Update => (last.action, last.impact),
            _ if due.is_some() => (Action::Upgrade, Impact::Disruptive),
            _ if view.plain().any(restarts_pods) => (Action::Update, Impact::Disruptive),
            _ => (Action::Update, last.map_or(Impact::Safe, |last| last.impact)),
        };
        Some(Self { view, component, last, due, action, impact })
    }

    pub fn key(&self) -> ChangeKey {
        (self.view.object(), self.action)
    }

    /// The effort at the present target, unless it has failed.
    pub fn present(&self) -> Option<&'a Operation> {
        self.last.filter(|operation| operation.target == self.component.target && operation.failure.is_none())
    }

    pub fn plan(&self, blocked: &BlockedDependencies, plan: &mut Plan) -> Change {
        let change = |next| {
            let fields = fields::due(self.view, self.component, self.due);
            Change { impact: self.impact, ..Change::safe(self.view.object(), self.action, fields, next) }
        };
        let halt = self.standing_failure().filter(|_| !self.is_ready() || self.is_rolling_back());
        if let Some(failure) = halt {
            plan.halt(self.view.object(), failure.at, self.problem(failure));
        }
        let (view, effects) = (self.view, self.effects());
        let halted = || halt.map(|_| Blocker::Operator.because("it has failed"));
        if let Some(next) =
            self.pending(plan).or_else(|| self.roll_back()).or_else(halted).or_else(|| self.fail_if_refused())
        {
            let mut change = change(next);
            if matches!(&change.next, Next::Ready(step) if is_rollback(step)) {
                return self.require_rollback_approval(change);
            }
            view.show(&effects, &mut change);
            // An approval lasts while its id is listed.
            if view.is_busy() && self.present().is_some() && !effects.is_empty() {
                return view.require_approval(change, &effects, Approval { skips_window: true, ..self.approval() });
            }
            return change;
        }
        // Once helm has made a revision, stopping halfway would be the greater risk.
        let is_under_way = self.present().is_some_and(|operation| {
            let has_run = operation.runs > 1 || (operation.runs > 0 && operation.revision == view.revision());
            (self.due.is_none() || has_run) && operation.named.is_superset(&view.digests(&effects))
        });
        let mut change = change(self.advance());
        view.show(&effects, &mut change);
        if !is_under_way {
            change = self.begin(change, &effects, blocked, plan);
        } else if !effects.is_empty() {
            // A mark can come back with a restored etcd, so being under way is no consent.
            change = view.require_approval(change, &effects, Approval { skips_window: true, ..self.approval() });
        }
        self.await_render(&mut change, blocked, plan);
        change
    }

    pub fn approval(&self) -> Approval {
        self.view.approval("component", &self.operation().named)
    }

    fn pending(&self, plan: &mut Plan) -> Option<Next> {
        if self.view.is_busy() {
            return Some(Blocker::Progress.because("its step is running"));
        }
        let release = self.view.release().filter(|release| release.is_pending() && self.component.release.is_some())?;
        let is_ours = match release.status {
            ReleaseStatus::PendingRollback => self.is_rolling_back() && self.last?.revision == Some(release.revision),
            ReleaseStatus::Uninstalling => false,
            _ => release.own_mark().is_some() && self.view.is_marked(release),
        };
        if is_ours {
            return Some(self.view.step(None, ComponentAction::Unlock));
        }
        let (name, namespace, LiveRelease { status, revision, .. }) =
            (self.view.name, &self.component.namespace, release);
        let problem = Problem::new(format!(
            "revision {revision} is {status} through a helm that kedge did not start, and is left alone"
        ));
        let verb = if *revision == 1 || *status == ReleaseStatus::Uninstalling { "uninstall" } else { "rollback" };
        let hint = format!("if nobody is at work on it, run `helm -n {namespace} {verb} {name}`");
        plan.find(FindingKind::Notice, self.view.object(), problem.hint(hint));
        Some(Blocker::Operator.because("someone else's helm operation is pending"))
    }

    fn is_ready(&self) -> bool {
        let view = self.view;
        self.due.is_none()
            && !view.plain().any(|object| view.is_due(object))
            && view.unhealthy_reason(view.objects()).is_none()
    }

    fn advance(&self) -> Next {
        let view = self.view;
        let apply = |stage: &[LiveObject]| {
            let due: Vec<_> = stage.iter().filter(|object| view.is_changed(object)).collect();
            (!due.is_empty()).then(|| self.apply(&due))
        };
        let wait = |unhealthy_reason: Option<String>| {
            unhealthy_reason.map(|unhealthy_reason| self.wait_or_fail(unhealthy_reason))
        };
        apply(&view.live.early)
            .or_else(|| wait(view.unhealthy_reason(view.live.early.iter())))
            .or_else(|| self.due.map(|release| self.install(release)))
            .or_else(|| wait(view.unhealthy_reason(view.awaited())))
            .or_else(|| apply(&view.live.late))
            .or_else(|| wait(view.unhealthy_reason(view.live.late.iter())))
            .unwrap_or_else(|| view.step(Some(self.settled()), ComponentAction::Record("record that it is ready")))
    }

    fn apply(&self, due: &[&LiveObject]) -> Next {
        let (view, mark) = (self.view, self.marked(self.operation()));
        // A Job that deletes itself may be gone before it is seen.
        let mark_after = due.iter().any(|object| has_expired(object)).then(|| {
            let mut mark_after = mark.clone();
            mark_after.applied.extend(due.iter().map(|object| view.digest(object)));
            mark_after
        });
        let action = ComponentAction::Apply(due.iter().map(|object| object.wanted.clone()).collect());
        view.step_with_mark_after(Some(mark), action, mark_after)
    }

    fn install(&self, release: &Release) -> Next {
        let (view, operation) = (self.view, self.operation());
        if !matches!(view.live.forecast, Forecast::Known(_)) {
            return Blocker::Queued.because("its chart is rendered first");
        }
        if operation.runs >= MAX_RUNS {
            let last = view
                .cluster_view
                .context
                .step_error(&self.key())
                .map(|step_error| format!(", last with: {}", step_error.reason));
            return self.fail(&format!("helm was interrupted {MAX_RUNS} times{}", last.unwrap_or_default()));
        }
        let revision = view.revision().unwrap_or(0) + 1;
        let deployed = view.release().and_then(LiveRelease::last_deployed);
        let back_to = operation.back_to.or(deployed).filter(|_| self.action != Action::Create);
        let if_stale = Some(self.marked(Operation { stale_renders: operation.stale_renders + 1, ..operation.clone() }));
        let mut mark =
            self.marked(Operation { revision: Some(revision), runs: operation.runs + 1, back_to, ..operation });
        mark.hidden.extend(release.hidden.iter().cloned());
        let (site, content) = (mark.site.clone(), release.chart.content().map(String::from));
        let labels = ReleaseMark { site, revision, inputs: release.inputs.clone(), content };
        let component_step =
            view.component_step(Some(mark), ComponentAction::Install(Box::new(release.clone()), labels));
        Step::Component(Box::new(ComponentStep { if_stale, ..component_step })).into()
    }

    /// The present effort, or a new one that can still undo what an unfinished one did.
    pub fn operation(&self) -> Operation {
        let fresh = || Operation {
            target: self.component.target.clone(),
            action: self.action,
            impact: self.impact,
            until: self.view.cluster_view.context.now,
            revision: None,
            runs: 0,
            back_to: self.last.and_then(|last| last.back_to),
            failure: None,
            named: BTreeSet::new(),
            stale_renders: self.last.map_or(0, |last| last.stale_renders),
        };
        let until = self.view.cluster_view.context.now + self.component.timeout * 2;
        let mut operation = Operation { until, ..self.present().cloned().unwrap_or_else(fresh) };
        operation.named.extend(self.view.digests(&self.effects()));
        operation
    }

    /// The mark with this effort, listing everything that the effort may make.
    pub fn marked(&self, operation: Operation) -> ComponentMark {
        let (old, component) = (self.view.mark, self.component);
        let mut objects = self.kept();
        let earlier =
            old.iter().flat_map(|old| &old.objects).filter(|kept| !component.manifests().any(|it| it.id == kept.id));
        objects.extend(earlier.cloned());
        let is_applied =
            |object: &&LiveObject| matches!(object.diff, DiffResult::Equal) || self.view.was_applied(object);
        ComponentMark {
            format: MARK_FORMAT,
            site: self.view.cluster_view.cluster.site.clone(),
            namespace: component.namespace.clone(),
            has_release: component.release.is_some() || old.is_some_and(|old| old.has_release),
            objects,
            applied: self.view.plain().filter(is_applied).map(|object| self.view.digest(object)).collect(),
            after: component.after.clone(),
            hidden: old.map_or_else(|| self.unaccounted(), |old| old.hidden.clone()),
            settled: old.and_then(|old| old.settled.clone()),
            let_go: false,
            operation: Some(operation),
            had_secrets: self.view.live.redactor.has_secrets(),
            removing: old.map(|old| old.removing.clone()).unwrap_or_default(),
        }
    }

    /// Without a mark, any live value that Git does not have may have come from an encrypted file.
    fn unaccounted(&self) -> BTreeSet<FieldPath> {
        let live = self.view.release().filter(|_| self.view.live.redactor.has_secrets());
        let Some((live, wanted)) = live.zip(self.component.release.as_ref()) else { return BTreeSet::new() };
        Mismatch::between(&live.values, &wanted.values).into_iter().map(|mismatch| mismatch.path).collect()
    }

    /// A namespace holds more than kedge knows of, so it is never listed for deletion.
    fn kept(&self) -> Vec<InventoryEntry> {
        let view = self.view;
        let kept = |object: &LiveObject, late| {
            let secret = match view.kept(&object.wanted.id) {
                _ if object.wanted.is_secret => Some(true),
                Some(earlier) => earlier.secret,
                None => matches!(object.diff, DiffResult::Missing).then_some(false),
            };
            InventoryEntry { id: object.wanted.id.clone(), late, secret }
        };
        let early = view.live.early.iter().map(|object| kept(object, false));
        let late = view.live.late.iter().map(|object| kept(object, true));
        early.chain(late).filter(|kept| !kept.id.is_namespace()).collect()
    }

    fn settled(&self) -> ComponentMark {
        let prunables = self.view.live.prunables.iter().map(|prunable| prunable.entry.clone());
        // Whatever an object held before, it now has Git's values.
        let kept = self.kept().into_iter().map(|kept| InventoryEntry { secret: kept.secret.or(Some(false)), ..kept });
        let mut mark = self.marked(self.operation());
        mark.hidden.extend(self.component.release.iter().flat_map(|release| release.hidden.iter().cloned()));
        ComponentMark {
            objects: kept.chain(prunables).collect(),
            settled: Some(self.component.target.clone()),
            let_go: self.component.manage == Manage::Once,
            operation: None,
            ..mark
        }
    }
}

fn is_rollback(step: &Step) -> bool {
    matches!(step, Step::Component(component_step) if matches!(component_step.action, ComponentAction::RollBack(_)))
}
