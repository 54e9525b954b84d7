//! What the other clusters, and the gates between them, need to know of a component.

use kedge_base::Time;
use kedge_model::{Action, Component, Field, Mismatch};

use super::operation::ComponentRollout;
use super::view::ComponentView;
use crate::view::ClusterView;

#[derive(Default)]
pub struct ComponentState {
    pub is_new: bool,
    pub is_version_due: bool,
    /// Its plain objects, or the chart itself.
    pub are_objects_due: bool,
    /// Only their paths, and whether Git has a value there.
    pub due_values: Vec<Field>,
    /// An operation has begun, at whatever target, and has not ended well.
    pub is_unsettled: bool,
    /// That operation is at Git's target, and has not failed.
    pub is_under_way: bool,
    pub has_failed: bool,
    pub halted: Option<Time>,
    pub unhealthy: Option<String>,
}

/// None if it cannot be read.
pub fn state(cluster_view: &ClusterView, component: &Component) -> Option<ComponentState> {
    let name = &component.name;
    let live = cluster_view.observed.components.get(name)?.as_ref().ok()?;
    let view = ComponentView::new(cluster_view, cluster_view.kubernetes()?, name, live);
    if view
        .mark
        .is_some_and(|mark| mark.is_let_go(Some(component)))
    {
        return Some(ComponentState::default());
    }
    let mut state = ComponentState {
        unhealthy: view.unhealthy_reason(view.objects()),
        ..ComponentState::default()
    };
    let Some(rollout) = ComponentRollout::of(&view, component) else {
        return Some(state);
    };
    state.is_new = rollout.action == Action::Create;
    state.is_unsettled = rollout.last.is_some();
    state.is_under_way = rollout.present().is_some();
    state.has_failed = rollout.last.is_some_and(|last| last.failure.is_some());
    state.halted = rollout.standing_failure().map(|failure| failure.at);
    state.are_objects_due = view.plain().any(|object| view.is_changed(object));

    let Some(wanted) = rollout.due else {
        return Some(state);
    };
    let release = view.release();
    state.is_version_due = release.is_none_or(|live| !wanted.version.is(&live.version));
    state.are_objects_due |= release.is_none_or(|live| {
        let content = live.mark.as_ref().and_then(|mark| mark.content.as_deref());
        live.chart != wanted.chart.name || content != wanted.chart.content()
    });
    let no_values = serde_json::json!({});
    let values = release.map_or(&no_values, |live| &live.values);
    for Mismatch { path, wanted, .. } in Mismatch::between(values, &wanted.values) {
        let keys = path.0.iter().filter(|key| key.parse::<usize>().is_err());
        state.due_values.push(Field {
            name: keys.cloned().collect::<Vec<_>>().join("."),
            old: None,
            new: wanted.map(|_| String::new()),
        });
    }
    Some(state)
}
