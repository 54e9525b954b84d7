//! What Git no longer declares: a whole component, its release, or some of its plain objects.

use super::subject::Subject;
use kedge_model::*;

pub fn plan(subject: &Subject, all: &[Subject], plan: &mut Plan) {
    let Some(mark) = subject.mark else { return };
    let (object, leftovers) = (subject.object(), &subject.live.leftovers);
    let drops_release = mark.has_release && subject.component.is_none_or(|component| component.release.is_none());
    let release = subject.release().filter(|release| drops_release && subject.is_marked(release));
    let is_kept = |kept: &&Kept| {
        subject.component.is_some_and(|component| component.manifests().any(|manifest| manifest.id == kept.id))
            || leftovers.iter().any(|leftover| leftover.kept == **kept)
    };
    let mut fields = Vec::from_iter(
        release.map(|release| Field::removed("release", format!("{} {}", release.chart, release.version))),
    );
    let effects = &subject.live.removal;
    let is_lost = |id: &ObjectId| effects.lost.iter().any(|lost| lost.is(id, !lost.namespace.is_empty()));
    let others = leftovers.iter().map(|leftover| &leftover.kept.id).filter(|id| !is_lost(id));
    fields.extend(others.map(|id| Field::removed(id.to_string(), "present")));
    let change = plan.changes.iter().find(|change| change.object == object && change.action != Action::Repair);
    // A change may have failed because of what is to be removed, as when the chart now has that object.
    let is_held_up = change.and_then(Change::wait).is_some_and(|wait| wait.on == Blocker::Person);
    let is_changing = change.is_some();
    if release.is_none() && leftovers.is_empty() {
        let objects = mark.objects.iter().filter(is_kept).cloned().collect();
        let has_release = mark.has_release && !drops_release;
        let tidied = ComponentMark { objects, has_release, removing: Default::default(), ..mark.clone() };
        let next = match subject.component {
            None => subject.step(None, Task::Forget),
            Some(_) if tidied == *mark || is_changing || mark.is_let_go(subject.component) => return,
            Some(_) => subject.step(Some(tidied), Task::Record("record the removal")),
        };
        let fields = vec![Field::removed("mark", "present")];
        return plan.changes.push(Change::safe(object, Action::Remove, fields, next).caused_by(Cause::Commit));
    }

    // What has been deleted so far must not change the id, or one removal would need several approvals.
    let removing = &mark.removing | &subject.digests(effects);
    let gate = subject.gate("remove component", &removing);
    let step = |task| subject.step(Some(ComponentMark { removing: removing.clone(), ..mark.clone() }), task);
    let delete = |late: bool| {
        let stage = || leftovers.iter().rev().filter(|leftover| leftover.kept.late == late);
        let standing: Vec<_> =
            stage().filter(|leftover| !leftover.terminating).map(|leftover| leftover.kept.id.clone()).collect();
        let going = || {
            stage().next().map(|leftover| Blocker::Progress.because(format!("{} is being deleted", leftover.kept.id)))
        };
        (!standing.is_empty()).then(|| step(Task::Delete(standing))).or_else(going)
    };
    let needs_it = |other: &&Subject| {
        subject.component.is_none()
            && other.component.is_none()
            && other.mark.is_some_and(|mark| mark.after.iter().any(|name| name == subject.name))
            && !mark.after.iter().any(|name| name == other.name)
    };
    let first = all.iter().find(needs_it).map(|other| format!("{} is removed first", other.name));
    let first = first.or_else(|| (is_changing && !is_held_up).then(|| "what replaces it comes first".into()));
    let uninstall = |release: &LiveRelease| match release.status.starts_with("pending-") && release.own_mark().is_none()
    {
        true => Blocker::Person.because("someone else's helm operation is pending"),
        false => step(Task::Uninstall),
    };
    let next = (first.map(|why| Blocker::Turn.because(why)).or_else(|| delete(true)))
        .or_else(|| release.map(uninstall))
        .or_else(|| delete(false))
        .expect("something is left");
    let mut change = Change::safe(object, Action::Remove, fields, next).caused_by(Cause::Commit);
    change.impact = Impact::Destructive;
    subject.show(effects, &mut change);
    plan.changes.push(subject.guard(change, effects, gate));
}
