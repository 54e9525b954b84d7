//! What Git no longer declares: a whole component, its release, or some of its plain objects.

use super::view::ComponentView;
use kedge_model::*;

pub fn plan(view: &ComponentView, all: &[ComponentView], plan: &mut Plan) {
    let Some(mark) = view.mark else { return };
    let (object, prunables) = (view.object(), &view.live.prunables);
    let drops_release = mark.has_release && view.component.is_none_or(|component| component.release.is_none());
    let release = view.release().filter(|release| drops_release && view.is_marked(release));
    let is_kept = |kept: &&InventoryEntry| {
        view.component.is_some_and(|component| component.manifests().any(|manifest| manifest.id == kept.id))
            || prunables.iter().any(|prunable| prunable.entry == **kept)
    };
    let mut fields = Vec::from_iter(
        release.map(|release| Field::removed("release", format!("{} {}", release.chart, release.version))),
    );
    let effects = &view.live.removal;
    let is_lost = |id: &ObjectId| effects.lost.iter().any(|lost| lost.is(id, !lost.namespace.is_empty()));
    let others = prunables.iter().map(|prunable| &prunable.entry.id).filter(|id| !is_lost(id));
    fields.extend(others.map(|id| Field::removed(id.to_string(), "present")));
    let change = plan.changes.iter().find(|change| change.object == object && change.action != Action::Repair);
    // A change may have failed because of what is to be removed, as when the chart now has that object.
    let is_held_up = change.and_then(Change::wait).is_some_and(|wait| wait.on == Blocker::Operator);
    let is_changing = change.is_some();
    if release.is_none() && prunables.is_empty() {
        let objects = mark.objects.iter().filter(is_kept).cloned().collect();
        let has_release = mark.has_release && !drops_release;
        let tidied = ComponentMark { objects, has_release, removing: Default::default(), ..mark.clone() };
        let next = match view.component {
            None => view.step(None, ComponentAction::Forget),
            Some(_) if tidied == *mark || is_changing || mark.is_let_go(view.component) => return,
            Some(_) => view.step(Some(tidied), ComponentAction::Record("record the removal")),
        };
        let fields = vec![Field::removed("mark", "present")];
        return plan.changes.push(Change::safe(object, Action::Remove, fields, next).caused_by(Cause::Commit));
    }

    // What has been deleted so far must not change the id, or one removal would need several approvals.
    let removing = &mark.removing | &view.digests(effects);
    let approval = view.approval("remove component", &removing);
    let step = |action| view.step(Some(ComponentMark { removing: removing.clone(), ..mark.clone() }), action);
    let delete = |late: bool| {
        let stage = || prunables.iter().rev().filter(|prunable| prunable.entry.late == late);
        let standing: Vec<_> =
            stage().filter(|prunable| !prunable.terminating).map(|prunable| prunable.entry.id.clone()).collect();
        let going = || {
            stage().next().map(|prunable| Blocker::Progress.because(format!("{} is being deleted", prunable.entry.id)))
        };
        (!standing.is_empty()).then(|| step(ComponentAction::Delete(standing))).or_else(going)
    };
    let needs_it = |other: &&ComponentView| {
        view.component.is_none()
            && other.component.is_none()
            && other.mark.is_some_and(|mark| mark.after.iter().any(|name| name == view.name))
            && !mark.after.iter().any(|name| name == other.name)
    };
    let first = all.iter().find(needs_it).map(|other| format!("{} is removed first", other.name));
    let first = first.or_else(|| (is_changing && !is_held_up).then(|| "what replaces it comes first".into()));
    let uninstall = |release: &LiveRelease| match release.status.is_pending() && release.own_mark().is_none() {
        true => Blocker::Operator.because("someone else's helm operation is pending"),
        false => step(ComponentAction::Uninstall),
    };
    let next = (first.map(|why| Blocker::Queued.because(why)).or_else(|| delete(true)))
        .or_else(|| release.map(uninstall))
        .or_else(|| delete(false))
        .expect("something is left");
    let mut change = Change::safe(object, Action::Remove, fields, next).caused_by(Cause::Commit);
    change.impact = Impact::Destructive;
    view.show(effects, &mut change);
    plan.changes.push(view.require_approval(change, effects, approval));
}
