//! `validate --base` gives a commit the impact that `plan` gives it after the merge.

use kedge_model::{Impact, Plan, Scope};
use serde_json::json;

use crate::world::World;

fn greatest_impact(plans: Vec<(Scope, Plan)>) -> Option<Impact> {
    plans
        .into_iter()
        .flat_map(|(_, plan)| plan.changes)
        .map(|change| change.impact())
        .max()
}

#[test]
fn a_config_has_the_same_impact_before_and_after_the_merge() {
    for (machine, impact) in [
        (json!({"sysctls": {"vm.swappiness": "1"}}), Impact::Safe),
        (
            json!({"kubelet": {"extraArgs": {"max-pods": "200"}}}),
            Impact::Disruptive,
        ),
        (
            json!({"env": {"no_proxy": "example.com"}}),
            Impact::Disruptive,
        ),
    ] {
        let mut world = World::healthy();
        let base = world.desired.clone();
        world.commit(json!({"talos": {"patches": {"all": [{"machine": machine}]}}}));
        assert_eq!(
            greatest_impact(kedge_plan::preview(&base, &world.desired)),
            Some(impact),
            "{machine}"
        );
        assert_eq!(greatest_impact(world.plans()), Some(impact), "{machine}");
    }
}
