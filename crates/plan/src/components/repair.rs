//! Objects that were edited or deleted by hand. Putting them back needs neither helm nor the chart.

use super::fields;
use super::view::ComponentView;
use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, ComponentAction, DiffResult, Effects, FindingKind, LiveObject, Plan,
};

/// Until a component is settled, the plain objects that Git has changed are its operation's to
/// apply.
pub fn plan(view: &ComponentView, is_settled: bool) -> Plan {
    let mut plan = Plan::default();
    let object = view.object();
    let redactor = &view.live.redactor;
    let is_ours = view.mark.is_some_and(|mark| !mark.let_go)
        && view.release().is_some_and(|it| view.is_marked(it));
    let released: Vec<_> = if is_ours {
        view.watched().collect()
    } else {
        Vec::new()
    };
    let released = || released.iter().copied();
    if let Some(why) = &view.live.crds.unread {
        let problem = Problem::new(format!("its CRDs cannot be checked: {why}"));
        plan.find(FindingKind::Unreadable, object.clone(), problem);
        plan.unread.insert(object.clone());
    }
    for live in view
        .plain()
        .chain(&view.live.crds.objects)
        .chain(released())
    {
        if let DiffResult::Unknown(why) = &live.diff {
            let problem = Problem::new(format!(
                "{} cannot be read",
                redactor.object(&live.wanted.id)
            ))
            .hint(redactor.error(why));
            plan.find(FindingKind::Unreadable, object.clone(), problem);
            plan.unread.insert(object.clone());
        }
    }
    for live in released() {
        if let DiffResult::Refused(why) = &live.diff {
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
    if view.is_busy() && !view.cluster_view.context.progress.contains_key(&key) {
        return plan;
    }
    let has_drifted =
        |live: &&LiveObject| view.is_due(live) && (is_settled || view.was_applied(live));
    let plain: Vec<_> = view.plain().filter(has_drifted).collect();
    let released: Vec<_> = released()
        .filter(|live| matches!(live.diff, DiffResult::Missing | DiffResult::Differs(_)))
        .collect();
    let crds = view.drifted_crds();
    let drifted = || plain.iter().chain(&crds).chain(&released);
    let effects = Effects::sum(drifted().map(|live| &live.effects));
    // A repair that needs consent does not hold up the others.
    let needs_consent = drifted().all(|live| !live.effects.is_empty());
    let wanted = |objects: &[&LiveObject]| -> Vec<_> {
        objects
            .iter()
            .filter(|live| needs_consent || live.effects.is_empty())
            .map(|live| live.wanted.clone())
            .collect()
    };
    let action = match (wanted(&crds), wanted(&plain), wanted(&released)) {
        (crds, ..) if !crds.is_empty() => ComponentAction::ApplyCrds(crds),
        (_, plain, _) if !plain.is_empty() => ComponentAction::Apply(plain),
        (.., released) if !released.is_empty() => ComponentAction::Restore(released),
        _ => return plan,
    };
    let next = match view.cluster_view.context.rejection(&key) {
        Some(reason) => {
            let hint = "fix or delete the object, then run `kedge resume`";
            Err(Problem::new(format!("the repair is refused: {reason}"))
                .hint(hint)
                .into())
        }
        None => Ok(view.step(None, action)),
    };
    plan.note_refusal(&object, &next);
    let mut fields: Vec<_> = plain
        .iter()
        .flat_map(|live| fields::plain(view, live))
        .collect();
    fields.extend(crds.iter().flat_map(|live| fields::crd(live)));
    fields.extend(
        released
            .iter()
            .flat_map(|live| fields::released(view, live)),
    );
    let mut change = Change::safe(object, Action::Repair, fields, next).caused_by(Cause::Drift);
    view.show(&effects, &mut change);
    if needs_consent {
        change = view.require_approval(
            change,
            &effects,
            view.approval("repair component", &view.digests(&effects)),
        );
    }
    plan.changes.push(change);
    plan
}
