//! Objects that were edited or deleted by hand. Putting them back needs neither helm nor the chart.

use super::fields;
use super::subject::Subject;
use kedge_base::problem::Problem;
use kedge_model::*;

/// Until a component is settled, the plain objects that Git has changed are its effort's to apply.
pub fn plan(subject: &Subject, is_settled: bool, plan: &mut Plan) {
    let (object, redactor) = (subject.object(), &subject.live.redactor);
    let is_ours =
        subject.mark.is_some_and(|mark| !mark.let_go) && subject.release().is_some_and(|it| subject.is_marked(it));
    let released = || subject.watched().filter(|_| is_ours);
    for live in subject.plain().chain(released()) {
        if let Likeness::Unknown(why) = &live.likeness {
            let problem =
                Problem::new(format!("{} cannot be read", redactor.object(&live.wanted.id))).hint(redactor.error(why));
            plan.find(FindingKind::Unreadable, object.clone(), problem);
            plan.unread.insert(object.clone());
        }
    }
    for live in released() {
        if let Likeness::Refused(why) = &live.likeness {
            let problem = Problem::new(format!(
                "{} cannot be checked for drift: {}",
                redactor.object(&live.wanted.id),
                redactor.error(why)
            ));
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
    let drifted = || plain.iter().chain(&released);
    let effects = Effects::sum(drifted().map(|live| &live.effects));
    // A repair that needs consent does not hold up the others.
    let needs_consent = drifted().all(|live| !live.effects.is_empty());
    let wanted = |objects: &[&LiveObject]| -> Vec<_> {
        objects.iter().filter(|live| needs_consent || live.effects.is_empty()).map(|live| live.wanted.clone()).collect()
    };
    let task = match (wanted(&plain), wanted(&released)) {
        (plain, _) if !plain.is_empty() => Task::Apply(plain),
        (_, released) if !released.is_empty() => Task::Restore(released),
        _ => return,
    };
    let next = match subject.facts.controls.setback(&key) {
        Some(Setback { kind: SetbackKind::Rejected, reason }) => {
            let hint = "mend or delete the object, then run `kedge resume`";
            plan.refuse(object.clone(), Problem::new(format!("the repair is refused: {reason}")).hint(hint))
        }
        _ => subject.step(None, task),
    };
    let mut fields: Vec<_> = plain.iter().flat_map(|live| fields::plain(subject, live)).collect();
    fields.extend(released.iter().flat_map(|live| fields::released(subject, live)));
    let mut change = Change::safe(object, Action::Repair, fields, next).caused_by(Cause::Drift);
    subject.show(&effects, &mut change);
    if needs_consent {
        change = subject.guard(change, &effects, subject.gate("repair component", &subject.digests(&effects)));
    }
    plan.changes.push(change);
}
