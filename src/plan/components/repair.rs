//! Objects that were edited or deleted by hand. Putting them back needs neither helm nor the chart.

use super::fields;
use super::subject::Subject;
use crate::model::*;
use crate::problem::Problem;

/// Until a component is settled, the plain objects that Git has changed are its effort's to apply.
pub fn plan(subject: &Subject, component: &Component, is_settled: bool, plan: &mut Plan) {
    let object = subject.object();
    let is_ours =
        subject.mark.is_some_and(|mark| !mark.let_go) && subject.release().is_some_and(|it| subject.is_marked(it));
    let released = || subject.watched().filter(|_| is_ours);
    for live in subject.plain().chain(released()) {
        if let Likeness::Unknown(why) = &live.likeness {
            let problem = Problem::new(format!("{} cannot be read", live.wanted.id)).hint(subject.scrub(why));
            plan.find(FindingKind::Unreadable, object.clone(), problem);
            plan.unread.insert(object.clone());
        }
    }
    for live in released() {
        if let Likeness::Refused(why) = &live.likeness {
            let problem =
                Problem::new(format!("{} cannot be checked for drift: {}", live.wanted.id, subject.scrub(why)));
            plan.find(
                FindingKind::Notice,
                object.clone(),
                problem.hint("delete it to have it made again, or list it under `ignore`"),
            );
        }
    }
    let key = (object.clone(), Action::Repair);
    if subject.is_busy() && !subject.facts.controls.recent.contains_key(&key) {
        return;
    }
    let has_drifted = |live: &&LiveObject| subject.is_due(live) && (is_settled || subject.was_applied(live));
    let plain: Vec<_> = subject.plain().filter(has_drifted).collect();
    let released: Vec<_> =
        released().filter(|live| matches!(live.likeness, Likeness::Missing | Likeness::Differs(_))).collect();
    let wanted = |objects: &[&LiveObject]| objects.iter().map(|live| live.wanted.clone()).collect();
    let task = match (&plain[..], &released[..]) {
        ([], []) => return,
        ([], _) => Task::Restore(wanted(&released)),
        _ => Task::Apply(wanted(&plain)),
    };
    let next = match subject.facts.controls.setback(&key) {
        Some(Setback { kind: SetbackKind::Rejected, reason }) => {
            let hint = "mend or delete the object, then run `kedge resume`";
            plan.refuse(object.clone(), Problem::new(format!("the repair is refused: {reason}")).hint(hint))
        }
        _ => subject.step(None, task),
    };
    let has_secrets = component.release.iter().any(|it| !it.hidden.is_empty())
        || subject.mark.is_some_and(|it| !it.hidden.is_empty());
    let shown = plain.iter().map(|live| (live, false)).chain(released.iter().map(|live| (live, has_secrets)));
    let fields = shown.flat_map(|(live, is_tainted)| fields::object(live, is_tainted)).collect();
    plan.changes.push(Change::safe(object, Action::Repair, fields, next).caused_by(Cause::Drift));
}
