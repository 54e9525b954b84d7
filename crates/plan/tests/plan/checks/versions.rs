//! Versions that cannot be reached from those that run.

use kedge_model::{LiveConfig, Version};
use serde_json::json;

use super::Guard::Permits;
use super::{Row, run};
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

const ONE_NODE: &str = "it is a rollout like any other, so it breaks one node at most and halts";

fn version(text: &str) -> Version {
    text.parse().unwrap()
}

/// The cluster has been built on these versions.
fn built_on(world: &mut World, talos: &str, kubernetes: &str) {
    let talos = json!({"version": talos, "contract": "v1.11"});
    world.commit(json!({"talos": talos, "kubernetes": {"version": kubernetes}}));
    world.converge();
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "checks::versions_are_supported versions::talos_upgrade versions::can_run versions::talos_step versions::step",
        given: World::upgrade_talos,
        change: "roll node cp1",
        trouble: |world| world.talos("w2").image.version = version("v1.10.0"),
        says: "Git's versions are refused",
        guard: Permits(ONE_NODE),
    },
    Row {
        checks: "versions::kubernetes_upgrade versions::kubernetes_step",
        given: World::upgrade_kubernetes,
        change: "upgrade kubernetes",
        trouble: |world| {
            let config = &mut world.talos("w2").config;
            let parsed = config.parsed.with_component_version(
                kedge_machineconfig::KubeComponent::Kubelet,
                &version("1.33.0"),
            );
            *config = LiveConfig {
                digest: parsed.digest(),
                parsed,
            };
        },
        says: "Git's versions are refused",
        guard: Permits(ONE_NODE),
    },
    Row {
        checks: "versions::one_can_go_first",
        given: World::upgrade_kubernetes,
        change: "upgrade kubernetes",
        trouble: |world| {
            world.talos("w2").image.version = version("v1.11.0");
            world.mark("w2").kubernetes = version("1.29.0");
            world.mark("w2").upgrading_to = Some(version("1.34.1"));
        },
        says: "Git's versions are refused",
        guard: Permits(ONE_NODE),
    },
    Row {
        checks: "versions::no_removed_setting",
        given: World::upgrade_kubernetes,
        change: "upgrade kubernetes",
        trouble: |world| {
            let patch = json!({"machine": {"kubelet": {"extraArgs": {"pod-infra-container-image": "pause"}}}});
            world.commit(json!({"talos": {"patches": {"all": [patch]}}}));
        },
        says: "Git's versions are refused",
        guard: Permits(ONE_NODE),
    },
    Row {
        checks: "start::prerequisites",
        given: |world| {
            built_on(world, "v1.11.0", "1.30.0");
            world.commit(json!({"talos": {"version": "v1.12.5"}}));
        },
        change: "roll node cp1",
        trouble: |world| {
            built_on(world, "v1.11.0", "1.29.0");
            world.commit(
                json!({"talos": {"version": "v1.12.5"}, "kubernetes": {"version": "1.30.0"}}),
            );
        },
        says: "Kubernetes is upgraded first",
        guard: Permits(ONE_NODE),
    },
];
