//! A component's way to its target: early objects, the release, late objects, each ready before the next.

use std::collections::BTreeSet;

use super::subject::{Subject, has_expired};
use super::{Holds, fields};
use kedge_base::problem::Problem;
use kedge_model::*;

/// Helm is started again after an interruption, but not without end.
const MAX_RUNS: u32 = 5;

pub struct Course<'a> {
    pub subject: &'a Subject<'a>,
    pub component: &'a Component,
    /// The last effort, whatever it aimed at and however it went.
    pub last: Option<&'a Effort>,
    /// Git's release, if the live one is not that.
    pub due: Option<&'a Release>,
    pub action: Action,
    pub impact: Impact,
}

impl<'a> Course<'a> {
    /// None if the component has reached its target. Only its objects can have drifted since.
    pub fn of(subject: &'a Subject<'a>, component: &'a Component) -> Option<Self> {
        let due = component.release.as_ref().filter(|wanted| {
            !subject.release().is_some_and(|live| wanted.is_met_by(live, &subject.facts.cluster.site))
        });
        let last = subject.mark.and_then(|mark| mark.effort.as_ref());
        let is_settled =
            subject.mark.is_some_and(|mark| mark.settled.as_ref() == Some(&component.target) && !mark.let_go);
        if due.is_none() && last.is_none() && is_settled {
            return None;
        }
        let exists =
            |object: &LiveObject| !object.wanted.id.is_namespace() && !matches!(object.likeness, Likeness::Missing);
        let is_new = match component.release {
            Some(_) => subject.release().is_none(),
            None => subject.mark.is_none() && !subject.plain().any(exists),
        };
        let restarts_pods =
            |object: &LiveObject| object.wanted.id.is_workload() && exists(object) && subject.is_changed(object);
        let (action, impact) = match last {
            _ if is_new => (Action::Create, Impact::Safe),
            Some(last) if last.action != Action::Update => (last.action, last.impact),
            _ if due.is_some() => (Action::Upgrade, Impact::Disruptive),
            _ if subject.plain().any(restarts_pods) => (Action::Update, Impact::Disruptive),
            _ => (Action::Update, last.map_or(Impact::Safe, |last| last.impact)),
        };
        Some(Self { subject, component, last, due, action, impact })
    }

    pub fn key(&self) -> ChangeKey {
        (self.subject.object(), self.action)
    }

    /// The effort at the present target, unless it has failed.
    pub fn present(&self) -> Option<&'a Effort> {
        self.last.filter(|effort| effort.target == self.component.target && effort.failure.is_none())
    }

    pub fn plan(&self, holds: &Holds, plan: &mut Plan) -> Change {
        let change = |next| {
            let fields = fields::due(self.subject, self.component, self.due);
            Change { impact: self.impact, ..Change::safe(self.subject.object(), self.action, fields, next) }
        };
        let halt = self.standing_failure().filter(|_| !self.is_ready() || self.is_rolling_back());
        if let Some(failure) = halt {
            plan.halt(self.subject.object(), failure.at, self.problem(failure));
        }
        let (subject, effects) = (self.subject, self.effects());
        let halted = || halt.map(|_| Blocker::Person.because("it has failed"));
        if let Some(next) = self.pending(plan).or_else(|| self.roll_back()).or_else(halted).or_else(|| self.verdict()) {
            let mut change = change(next);
            if matches!(&change.next, Next::Ready(step) if is_rollback(step)) {
                return self.guard_rollback(change);
            }
            subject.show(&effects, &mut change);
            // An approval lasts while its id is listed.
            if subject.is_busy() && self.present().is_some() && !effects.is_empty() {
                return subject.guard(change, &effects, Gate { urgent: true, ..self.gate() });
            }
            return change;
        }
        // Once helm has made a revision, stopping halfway would be the greater risk.
        let is_under_way = self.present().is_some_and(|effort| {
            let has_run = effort.runs > 1 || (effort.runs > 0 && effort.revision == subject.revision());
            (self.due.is_none() || has_run) && effort.named.is_superset(&subject.digests(&effects))
        });
        let mut change = change(self.advance());
        subject.show(&effects, &mut change);
        if !is_under_way {
            change = self.begin(change, &effects, holds, plan);
        } else if !effects.is_empty() {
            // A mark can come back with a restored etcd, so being under way is no consent.
            change = subject.guard(change, &effects, Gate { urgent: true, ..self.gate() });
        }
        self.await_render(&mut change, holds, plan);
        change
    }

    pub fn gate(&self) -> Gate {
        self.subject.gate("component", &self.effort().named)
    }

    fn pending(&self, plan: &mut Plan) -> Option<Next> {
        if self.subject.is_busy() {
            return Some(Blocker::Progress.because("its step is running"));
        }
        let release =
            self.subject.release().filter(|release| release.is_pending() && self.component.release.is_some())?;
        let is_ours = match &*release.status {
            "pending-rollback" => self.is_rolling_back() && self.last?.revision == Some(release.revision),
            "uninstalling" => false,
            _ => release.own_mark().is_some() && self.subject.is_marked(release),
        };
        if is_ours {
            return Some(self.subject.step(None, Task::Unlock));
        }
        let (name, namespace, LiveRelease { status, revision, .. }) =
            (self.subject.name, &self.component.namespace, release);
        let problem = Problem::new(format!(
            "revision {revision} is {status} through a helm that kedge did not start, and is left alone"
        ));
        let verb = if *revision == 1 || status == "uninstalling" { "uninstall" } else { "rollback" };
        let hint = format!("if nobody is at work on it, run `helm -n {namespace} {verb} {name}`");
        plan.find(FindingKind::Notice, self.subject.object(), problem.hint(hint));
        Some(Blocker::Person.because("someone else's helm operation is pending"))
    }

    fn is_ready(&self) -> bool {
        let subject = self.subject;
        self.due.is_none()
            && !subject.plain().any(|object| subject.is_due(object))
            && subject.ailment(subject.objects()).is_none()
    }

    fn advance(&self) -> Next {
        let subject = self.subject;
        let apply = |stage: &[LiveObject]| {
            let due: Vec<_> = stage.iter().filter(|object| subject.is_changed(object)).collect();
            (!due.is_empty()).then(|| self.apply(&due))
        };
        let wait = |ailment: Option<String>| ailment.map(|ailment| self.wait_or_fail(ailment));
        apply(&subject.live.early)
            .or_else(|| wait(subject.ailment(subject.live.early.iter())))
            .or_else(|| self.due.map(|release| self.install(release)))
            .or_else(|| wait(subject.ailment(subject.awaited())))
            .or_else(|| apply(&subject.live.late))
            .or_else(|| wait(subject.ailment(subject.live.late.iter())))
            .unwrap_or_else(|| subject.step(Some(self.settled()), Task::Record("record that it is ready")))
    }

    fn apply(&self, due: &[&LiveObject]) -> Next {
        let (subject, mark) = (self.subject, self.marked(self.effort()));
        // A Job that deletes itself may be gone before it is seen.
        let receipt = due.iter().any(|object| has_expired(object)).then(|| {
            let mut receipt = mark.clone();
            receipt.applied.extend(due.iter().map(|object| subject.digest(object)));
            receipt
        });
        let task = Task::Apply(due.iter().map(|object| object.wanted.clone()).collect());
        subject.step_with_receipt(Some(mark), task, receipt)
    }

    fn install(&self, release: &Release) -> Next {
        let (subject, effort) = (self.subject, self.effort());
        if !matches!(subject.live.forecast, Forecast::Known(_)) {
            return Blocker::Turn.because("its chart is rendered first");
        }
        if effort.runs >= MAX_RUNS {
            let last =
                subject.facts.controls.setback(&self.key()).map(|setback| format!(", last with: {}", setback.reason));
            return self.fail(&format!("helm was interrupted {MAX_RUNS} times{}", last.unwrap_or_default()));
        }
        let revision = subject.revision().unwrap_or(0) + 1;
        let deployed = subject.release().and_then(LiveRelease::last_deployed);
        let back_to = effort.back_to.or(deployed).filter(|_| self.action != Action::Create);
        let if_stale = Some(self.marked(Effort { stale_renders: effort.stale_renders + 1, ..effort.clone() }));
        let mut mark = self.marked(Effort { revision: Some(revision), runs: effort.runs + 1, back_to, ..effort });
        mark.hidden.extend(release.hidden.iter().cloned());
        let (site, content) = (mark.site.clone(), release.chart.content().map(String::from));
        let labels = ReleaseMark { site, revision, inputs: release.inputs.clone(), content };
        let work = subject.work(Some(mark), Task::Install(Box::new(release.clone()), labels));
        Step::Component(Box::new(Work { if_stale, ..work })).into()
    }

    /// The present effort, or a new one that can still undo what an unfinished one did.
    pub fn effort(&self) -> Effort {
        let fresh = || Effort {
            target: self.component.target.clone(),
            action: self.action,
            impact: self.impact,
            until: self.subject.facts.controls.now,
            revision: None,
            runs: 0,
            back_to: self.last.and_then(|last| last.back_to),
            failure: None,
            named: BTreeSet::new(),
            stale_renders: self.last.map_or(0, |last| last.stale_renders),
        };
        let until = self.subject.facts.controls.now + self.component.timeout * 2;
        let mut effort = Effort { until, ..self.present().cloned().unwrap_or_else(fresh) };
        effort.named.extend(self.subject.digests(&self.effects()));
        effort
    }

    /// The mark with this effort, listing everything that the effort may make.
    pub fn marked(&self, effort: Effort) -> ComponentMark {
        let (old, component) = (self.subject.mark, self.component);
        let mut objects = self.kept();
        let earlier =
            old.iter().flat_map(|old| &old.objects).filter(|kept| !component.manifests().any(|it| it.id == kept.id));
        objects.extend(earlier.cloned());
        let is_applied =
            |object: &&LiveObject| matches!(object.likeness, Likeness::Equal) || self.subject.was_applied(object);
        ComponentMark {
            format: MARK_FORMAT,
            site: self.subject.facts.cluster.site.clone(),
            namespace: component.namespace.clone(),
            has_release: component.release.is_some() || old.is_some_and(|old| old.has_release),
            objects,
            applied: self.subject.plain().filter(is_applied).map(|object| self.subject.digest(object)).collect(),
            after: component.after.clone(),
            hidden: old.map_or_else(|| self.unaccounted(), |old| old.hidden.clone()),
            settled: old.and_then(|old| old.settled.clone()),
            let_go: false,
            effort: Some(effort),
            had_secrets: self.subject.live.redactor.has_secrets(),
            removing: old.map(|old| old.removing.clone()).unwrap_or_default(),
        }
    }

    /// Without a mark, any live value that Git does not have may have come from an encrypted file.
    fn unaccounted(&self) -> BTreeSet<FieldPath> {
        let live = self.subject.release().filter(|_| self.subject.live.redactor.has_secrets());
        let Some((live, wanted)) = live.zip(self.component.release.as_ref()) else { return BTreeSet::new() };
        Mismatch::between(&live.values, &wanted.values).into_iter().map(|mismatch| mismatch.path).collect()
    }

    /// A namespace holds more than kedge knows of, so it is never listed for deletion.
    fn kept(&self) -> Vec<Kept> {
        let subject = self.subject;
        let kept = |object: &LiveObject, late| {
            let secret = match subject.kept(&object.wanted.id) {
                _ if object.wanted.is_secret => Some(true),
                Some(earlier) => earlier.secret,
                None => matches!(object.likeness, Likeness::Missing).then_some(false),
            };
            Kept { id: object.wanted.id.clone(), late, secret }
        };
        let early = subject.live.early.iter().map(|object| kept(object, false));
        let late = subject.live.late.iter().map(|object| kept(object, true));
        early.chain(late).filter(|kept| !kept.id.is_namespace()).collect()
    }

    fn settled(&self) -> ComponentMark {
        let leftovers = self.subject.live.leftovers.iter().map(|leftover| leftover.kept.clone());
        // Whatever an object held before, it now has Git's values.
        let kept = self.kept().into_iter().map(|kept| Kept { secret: kept.secret.or(Some(false)), ..kept });
        let mut mark = self.marked(self.effort());
        mark.hidden.extend(self.component.release.iter().flat_map(|release| release.hidden.iter().cloned()));
        ComponentMark {
            objects: kept.chain(leftovers).collect(),
            settled: Some(self.component.target.clone()),
            let_go: self.component.manage == Manage::Once,
            effort: None,
            ..mark
        }
    }
}

fn is_rollback(step: &Step) -> bool {
    matches!(step, Step::Component(work) if matches!(work.task, Task::RollBack(_)))
}
