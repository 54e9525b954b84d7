//! What a component's change waits for.

use super::Guard::Permits;
use super::{Row, run};
use crate::world::World;
use kedge_model::{Forecast, InventoryKey, Manifests, Seen};

#[test]
fn rows() {
    run(ROWS);
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "queue::cluster_is_at_rest",
        given: World::change_deployment,
        change: "update component web",
        trouble: |world| world.crash("w2"),
        says: "w2 does not answer",
        guard: Permits("a component takes no node down"),
    },
    Row {
        checks: "removal::prerequisites",
        given: |world| {
            world.leave_component("database", &[]);
            world.options.allow_destructive = true;
        },
        change: "remove component database",
        trouble: |world| world.leave_component("shop", &["database"]),
        says: "shop is removed first",
        guard: Permits("both removals have consent, and only their order is at stake"),
    },
    Row {
        checks: "rivals::charts_are_known",
        given: |world| {
            let key = InventoryKey::parse("kube-system_net_apps_DaemonSet");
            world.observed.manifests = Seen::Known(Manifests {
                unrendered: Vec::from_iter(key),
                ..Manifests::default()
            });
            world.options.allow_destructive = true;
        },
        change: "remove bootstrap manifests",
        trouble: |world| {
            world.upgrade_chart();
            world.component("web").forecast = Forecast::Pending;
        },
        says: "web may take these objects over",
        guard: Permits("the deletion has consent, and names each object"),
    },
];
