//! What Git no longer declares: a whole component, its release, or some of its plain objects.

use kedge_model::{
    Action, Blocker, Change, ComponentAction, ComponentMark, Field, Impact, LiveRelease, Next,
    Operator, Progress, Prunable, Queued, Step, Wait,
};

use super::view::ComponentView;

struct Removal<'a> {
    view: &'a ComponentView<'a>,
    /// To be written with each step.
    mark: ComponentMark,
    /// If that is to go.
    release: Option<&'a LiveRelease>,
}

/// `all` are the cluster's components, and `changes` what else is planned for them.
pub fn change(view: &ComponentView, all: &[ComponentView], changes: &[Change]) -> Option<Change> {
    let mark = view.mark?;
    let drops_release = mark.has_release
        && view
            .component
            .is_none_or(|component| component.release.is_none());
    let release = view
        .release()
        .filter(|release| drops_release && view.is_marked(release));
    let update = changes
        .iter()
        .find(|change| change.object == view.object() && change.action != Action::Repair);
    if release.is_none() && view.live.prunables.is_empty() {
        return record_removal(view, mark, drops_release, update.is_some());
    }

    let effects = &view.live.removal;
    // What has been deleted so far must not change the id, or one removal would need several
    // approvals.
    let removing = &mark.removing | &view.digests(effects);
    let approval = view.approval("remove component", &removing);
    let removal = Removal {
        view,
        mark: ComponentMark {
            removing,
            ..mark.clone()
        },
        release,
    };
    let next = removal
        .check_prerequisites(all, update)
        .and_then(|()| removal.next_step());
    let mut change = Change::new(
        view.object(),
        action(view),
        Impact::Destructive,
        removal.fields(),
        next,
    );
    view.show(effects, &mut change);
    Some(view.require_approval(change, effects, approval))
}

fn action(view: &ComponentView) -> Action {
    match view.component {
        Some(_) => Action::Prune,
        None => Action::Remove,
    }
}

/// Once everything is gone, the mark is deleted too, or stops listing what has gone.
fn record_removal(
    view: &ComponentView,
    mark: &ComponentMark,
    drops_release: bool,
    is_updating: bool,
) -> Option<Change> {
    let step = match view.component {
        None => view.step(None, ComponentAction::Forget),
        Some(component) => {
            let mut left = ComponentMark {
                has_release: mark.has_release && !drops_release,
                ..mark.clone()
            };
            left.objects.retain(|entry| {
                component
                    .manifests()
                    .any(|manifest| manifest.id == entry.id)
            });
            left.removing.clear();
            if left == *mark || is_updating || mark.is_let_go(view.component) {
                return None;
            }
            view.step(Some(left), ComponentAction::Record("record the removal"))
        }
    };
    Some(Change::safe(
        view.object(),
        action(view),
        vec![Field::removed("mark", "present")],
        Ok(step),
    ))
}

impl Removal<'_> {
    fn fields(&self) -> Vec<Field> {
        let live = self.view.live;
        let mut fields = Vec::new();
        if let Some(release) = self.release {
            fields.push(Field::removed(
                "release",
                format!("{} {}", release.chart, release.version),
            ));
        }
        // Those that hold data are named with the effects.
        for id in live.prunables.iter().map(|prunable| &prunable.entry.id) {
            if !live
                .removal
                .lost
                .iter()
                .any(|lost| lost.is(id, !lost.namespace.is_empty()))
            {
                fields.push(Field::removed(id.to_string(), "present"));
            }
        }
        fields
    }

    fn check_prerequisites(
        &self,
        all: &[ComponentView],
        update: Option<&Change>,
    ) -> Result<(), Wait> {
        let view = self.view;
        let needs =
            |mark: &ComponentMark, name: &str| mark.after.iter().any(|needed| needed == name);
        for other in all
            .iter()
            .filter(|other| view.component.is_none() && other.component.is_none())
        {
            if other.mark.is_some_and(|mark| needs(mark, view.name))
                && !needs(&self.mark, other.name)
            {
                return Err(Queued::RemovalOf(other.name.to_owned()).into());
            }
        }
        // An update may have failed because of what is to be removed, as when the chart now has
        // that object.
        if update.is_some_and(|update| update.blocker() != Some(Blocker::Operator)) {
            return Err(Queued::Replacement.into());
        }
        Ok(())
    }

    /// The reverse of the order in which they are made: late objects, the release, early objects.
    fn next_step(&self) -> Next {
        let prunables = self.view.live.prunables.iter().rev();
        let (late, early): (Vec<_>, Vec<_>) = prunables.partition(|prunable| prunable.entry.late);
        match self.release {
            _ if !late.is_empty() => self.delete(&late),
            Some(release) if release.status.is_pending() && release.own_mark().is_none() => {
                Err(Operator::ForeignHelmOperation.into())
            }
            Some(_) => Ok(self.step(ComponentAction::Uninstall)),
            None => self.delete(&early),
        }
    }

    /// `stage` is not empty.
    fn delete(&self, stage: &[&Prunable]) -> Next {
        let ids: Vec<_> = stage
            .iter()
            .filter(|prunable| !prunable.terminating)
            .map(|prunable| prunable.entry.id.clone())
            .collect();
        if ids.is_empty() {
            return Err(Progress::Deleting(stage[0].entry.id.to_string()).into());
        }
        Ok(self.step(ComponentAction::Delete(ids)))
    }

    fn step(&self, action: ComponentAction) -> Step {
        self.view.step(Some(self.mark.clone()), action)
    }
}
