//! How a change names what it would delete or take from someone else, and asks consent for exactly
//! that.

use std::collections::BTreeSet;

use super::crds;
use super::view::ComponentView;
use kedge_model::{
    Approval, Change, ComponentAction, Effects, Field, Forecast, Impact, LiveObject, ManagedBy,
    ObjectId,
};

impl ComponentView<'_> {
    /// Salted, since a chart can make a name from a secret.
    pub fn digests(&self, effects: &Effects) -> BTreeSet<String> {
        let digest = |effect, id: &ObjectId| {
            self.cluster_view.cluster.bundle.salted_digest([
                effect,
                id.group(),
                &id.kind,
                &id.namespace,
                &id.name,
            ])
        };
        let lost = effects.lost.iter().map(|id| digest("lost", id));
        lost.chain(effects.foreign.iter().map(|id| digest("foreign", id)))
            .collect()
    }

    /// `named` has the digests of the effects, and of any that an earlier step of the same change
    /// has had.
    pub fn approval(&self, what: &str, named: &BTreeSet<String>) -> Approval {
        let target = self.component.map_or("", |component| &component.target);
        let agreed = [&self.cluster_view.cluster.name, what, self.name, target];
        Approval::new(agreed.into_iter().chain(named.iter().map(String::as_str)))
    }

    /// Names the effects in the change, and raises its impact to theirs.
    pub fn show(&self, effects: &Effects, change: &mut Change) {
        for id in &effects.lost {
            change
                .fields
                .push(Field::removed(self.place(id), "present"));
            change.raise_impact(Impact::Destructive);
        }
        for id in &effects.foreign {
            let mut objects = self.live.compared();
            let object = objects.find(|it| it.wanted.id.is(id, !id.namespace.is_empty()));
            let outcome = match object.map(|object| &object.managed_by) {
                None | Some(ManagedBy::Unknown) => "taken over".into(),
                Some(manager) => format!("taken over from {manager}"),
            };
            change
                .fields
                .push(Field::new(self.place(id), Some("someone else's"), outcome));
            change.raise_impact(Impact::Disruptive);
        }
    }

    /// Makes a change that shows these effects wait for the queue and for this approval.
    pub fn require_approval(
        &self,
        mut change: Change,
        effects: &Effects,
        mut approval: Approval,
    ) -> Change {
        if let (None, Some(first)) = (&approval.required_because, effects.foreign.first()) {
            let mut why = takes_over(&self.place(first));
            if crds::effects(&self.live.crds.objects)
                .foreign
                .is_superset(&effects.foreign)
            {
                why += " (`crds: install` would leave it alone)";
            }
            approval.required_because = Some(why);
        }
        change.raise_impact(Impact::Disruptive);
        change.with_approval(Some(approval)).queued()
    }

    pub fn place(&self, id: &ObjectId) -> String {
        let redactor = &self.live.redactor;
        if id.namespace.is_empty() || id.namespace == self.namespace() {
            return redactor.object(id);
        }
        format!(
            "{} in {}",
            redactor.object(id),
            redactor.name(&id.namespace)
        )
    }

    /// What the plan names for this action. The executor does no more.
    pub fn effects_of(&self, action: &ComponentAction) -> Effects {
        match (action, &self.live.forecast) {
            (ComponentAction::Install(..), Forecast::Known(effects)) => effects.clone(),
            (ComponentAction::RollBack(_), _) => self.live.rollback.clone(),
            (ComponentAction::Uninstall | ComponentAction::Delete(_), _) => {
                self.live.removal.clone()
            }
            (ComponentAction::Apply(manifests) | ComponentAction::Restore(manifests), _) => {
                let is_applied =
                    |object: &&LiveObject| manifests.iter().any(|it| it.id == object.wanted.id);
                Effects::sum(
                    self.plain()
                        .chain(&self.live.released)
                        .filter(is_applied)
                        .map(|it| &it.effects),
                )
            }
            (ComponentAction::ApplyCrds(manifests), _) => {
                let crds = self.live.crds.objects.iter();
                crds::effects(crds.filter(|crd| manifests.iter().any(|it| it.id == crd.wanted.id)))
            }
            _ => Effects::default(),
        }
    }
}

pub fn takes_over(what: &str) -> String {
    format!("{what} exists and is not kedge's, so this takes it over")
}
