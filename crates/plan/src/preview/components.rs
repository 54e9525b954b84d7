//! What a merge would do to one component. No chart is rendered, so only Git's side of it is
//! compared.

use kedge_base::problem::Problem;
use kedge_model::{
    Action, Component, Field, FindingKind, Impact, Manage, Manifest, Mismatch, Object,
};

use super::{Preview, changed};
use crate::components::{cannot_move, fields};

impl Preview {
    pub(super) fn component(&mut self, old: Option<&Component>, new: &Component) {
        let object = Object::Component(new.name.clone());
        let Some(old) = old else {
            return self.change(object, Action::Create, Impact::Safe, fields::first(new));
        };
        let mut notice = |words: String| {
            self.0
                .find(FindingKind::Notice, object.clone(), Problem::new(words))
        };
        if new.manage == Manage::Once {
            if old.target != new.target {
                notice("with `manage: once`, this change reaches only a cluster that has yet to install it".into());
            }
            let fields = changed("manage", old.manage, new.manage);
            return self.change(object, Action::Update, Impact::Safe, fields);
        }
        let address = |component: &Component| {
            component
                .release
                .as_ref()?
                .chart
                .origin
                .address()
                .map(String::from)
        };
        if let Some((before, after)) = address(old)
            .zip(address(new))
            .filter(|(before, after)| before != after)
        {
            notice(format!(
                "from its next upgrade on, its chart comes from {after} and not {before}"
            ));
        }
        let fields = changed("manage", old.manage, new.manage);
        self.change(object.clone(), Action::Update, Impact::Disruptive, fields);
        if old.release.is_some() && old.namespace != new.namespace {
            return self
                .0
                .find(FindingKind::Refused, object, cannot_move(&old.namespace));
        }
        self.component_update(&object, old, new);
        self.change(
            object,
            Action::Prune,
            Impact::Destructive,
            removed(old, new),
        );
    }

    fn component_update(&mut self, object: &Object, old: &Component, new: &Component) {
        let mut action = Action::Update;
        let mut impact = Impact::Safe;
        let mut shown = Vec::new();
        match (&old.release, &new.release) {
            (Some(before), Some(release)) if before.inputs != release.inputs => {
                action = Action::Upgrade;
                impact = Impact::Disruptive;
                shown = fields::chart(
                    (
                        &before.chart.name,
                        &before.version.to_string(),
                        before.chart.content(),
                    ),
                    release,
                );
                shown.extend(fields::values(&before.values, release, |path, _| {
                    !before.hidden.iter().any(|it| it.overlaps(path))
                }));
            }
            (None, Some(release)) => shown.push(Field::added(
                "chart",
                format!("{} {}", release.chart.name, release.version),
            )),
            _ => {}
        }
        shown.extend(changed("crds", old.crds, new.crds));
        for manifest in new.manifests() {
            let Some(before) = old
                .manifests()
                .find(|before| before.id.is(&manifest.id, true))
            else {
                shown.push(Field::added(manifest.id.to_string(), "present"));
                continue;
            };
            let mismatches = Mismatch::between(&before.body, &manifest.body);
            if manifest.id.is_workload() && !mismatches.is_empty() {
                impact = Impact::Disruptive;
            }
            shown.extend(fields::differences(
                &manifest.id,
                &mismatches,
                before.is_secret || manifest.is_secret,
            ));
        }
        self.change(object.clone(), action, impact, shown);
    }
}

/// A namespace stays.
fn removed(old: &Component, new: &Component) -> Vec<Field> {
    let mut fields = Vec::new();
    if let (Some(release), None) = (&old.release, &new.release) {
        fields.push(Field::removed("release", &release.chart.name));
    }
    for Manifest { id, .. } in old.manifests() {
        if !id.is_namespace() && !new.manifests().any(|manifest| manifest.id.is(id, true)) {
            fields.push(Field::removed(id.to_string(), "present"));
        }
    }
    fields
}
