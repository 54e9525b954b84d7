//! Helm runs only once a render has shown what it would do.

use super::operation::ComponentRollout;
use super::{BlockedDependencies, crds};
use kedge_base::problem::Problem;
use kedge_model::{
    Change, Effects, Field, FindingKind, Forecast, Health, Impact, Operator, Plan, Progress,
};

/// After that, `apply` stops waiting for a chart.
const MAX_FAILURES: u32 = 4;

impl ComponentRollout<'_> {
    /// Everything that the rest of this change would do that needs consent, as far as it is known.
    pub fn effects(&self) -> Effects {
        let view = self.view;
        let mut effects = Effects::sum(
            view.plain()
                .filter(|it| view.is_changed(it))
                .map(|it| &it.effects),
        );
        if let (Some(_), Forecast::Known(install)) = (self.due, &view.live.forecast) {
            effects.add(install);
        }
        effects.add(&crds::effects(view.changed_crds()));
        for id in self.taken_over() {
            if !effects
                .foreign
                .iter()
                .any(|named| named.is(id, !named.namespace.is_empty()))
            {
                effects.foreign.insert(id.clone());
            }
        }
        effects
    }

    /// Holds back a change whose chart has not been rendered. It may do anything, so it is not
    /// called safe.
    pub fn await_render(
        &self,
        change: &mut Change,
        blocked: &BlockedDependencies,
        plan: &mut Plan,
    ) {
        let view = self.view;
        if self.due.is_none() {
            return;
        }
        match &view.live.forecast {
            Forecast::Known(_) => return,
            _ if !view.cluster_view.observed.has_helm => {
                change.next = Err(Operator::NoHelm.into());
                return;
            }
            Forecast::Pending => change.next = Err(Progress::Rendering.into()),
            Forecast::Unavailable { why, failures } if *failures < MAX_FAILURES => {
                plan.find(FindingKind::Unreadable, view.object(), Problem::new(why));
                change.next = Err(Health::ChartUnavailable.into());
            }
            Forecast::Unavailable { why, .. } => {
                change.next = Err(Problem::new(why).hint("kedge keeps trying").into());
            }
            Forecast::Refused(why) if self.has_earlier_stage(blocked) => {
                change.fields.push(Field::added(
                    "chart's objects",
                    format!("not known yet: {why}"),
                ));
            }
            Forecast::Refused(why) => {
                let mut problem = Problem::new(format!("helm refuses the chart: {why}"));
                problem.hint = view.whole_error();
                change.next = Err(problem.into());
            }
        }
        plan.note_refusal(&change.object, &change.next);
        change.raise_impact(Impact::Disruptive);
    }

    /// Whether something comes before helm that may bring what the chart lacks, such as a Secret to
    /// look up.
    fn has_earlier_stage(&self, blocked: &BlockedDependencies) -> bool {
        let view = self.view;
        let early = &view.live.early;
        let is_under_way = self.present().is_some();
        (!is_under_way
            && self
                .component
                .after
                .iter()
                .any(|name| blocked.contains_key(name.as_str())))
            || early.iter().any(|object| view.is_changed(object))
            || view.unhealthy_reason(early.iter()).is_some()
    }
}
