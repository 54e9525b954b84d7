//! A chart's `crds/`: which of them are due, and whether that is a change or drift.

use super::view::ComponentView;
use kedge_model::{DiffResult, Effects, Forecast, LiveObject, ObjectId};

impl<'a> ComponentView<'a> {
    /// Those that the component's operation has to apply.
    pub fn changed_crds(&self) -> Vec<&'a LiveObject> {
        self.due_crds()
            .filter(|crd| crd.is_foreign || !self.crds_were_applied())
            .collect()
    }

    pub fn drifted_crds(&self) -> Vec<&'a LiveObject> {
        self.due_crds()
            .filter(|crd| !crd.is_foreign && self.crds_were_applied())
            .collect()
    }

    /// Someone else's that equals the chart's is left alone, unless the rest is being taken over.
    fn due_crds(&self) -> impl Iterator<Item = &'a LiveObject> + use<'a> {
        let takes_over = match &self.live.forecast {
            Forecast::Known(effects) => {
                !effects.foreign.is_empty() || self.release().is_some_and(|it| !self.is_marked(it))
            }
            _ => false,
        };
        let crds = self.live.crds.objects.iter();
        crds.filter(move |crd| match crd.diff {
            DiffResult::Missing | DiffResult::Differs(_) | DiffResult::Refused(_) => true,
            DiffResult::Equal => crd.is_foreign && takes_over,
            DiffResult::Unknown(_) => false,
        })
    }

    fn crds_were_applied(&self) -> bool {
        let mark = self.mark.filter(|mark| !mark.let_go);
        mark.is_some_and(|mark| mark.crds.is_some()) && !self.crd_record_is_outdated()
    }

    /// The mark has a record, but of another chart or other rules.
    pub fn crd_record_is_outdated(&self) -> bool {
        let recorded = self.mark.and_then(|mark| mark.crds.as_ref());
        let both = recorded.zip(self.live.crds.record.as_ref());
        both.is_some_and(|(recorded, now)| recorded.inputs != now.inputs)
    }
}

pub fn effects<'a>(crds: impl IntoIterator<Item = &'a LiveObject>) -> Effects {
    let id = |crd: &LiveObject| ObjectId {
        namespace: String::new(),
        ..crd.wanted.id.clone()
    };
    let foreign = crds.into_iter().filter(|crd| crd.is_foreign);
    Effects {
        foreign: foreign.map(id).collect(),
        ..Effects::default()
    }
}
