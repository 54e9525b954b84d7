//! Defragmenting etcd, and erasing one that has lost its quorum.

use kedge_model::{EtcdSize, LocalEtcd, Seen};

use super::Guard::{Permits, Refuses};
use super::{Row, run};
use crate::world::World;

#[test]
fn rows() {
    run(ROWS);
}

fn half_empty(world: &mut World) {
    if let Seen::Known(LocalEtcd::Healthy { size, .. }) = &mut world.talos("cp1").etcd {
        *size = EtcdSize {
            file: 900 << 20,
            in_use: 100 << 20,
        };
    }
}

fn restoring_without_quorum(world: &mut World) {
    for node in ["cp1", "cp2", "cp3"] {
        world.break_etcd(node);
    }
    world.observed.etcd = Seen::Absent;
    world.options.restore = true;
    let changes = world.plans().remove(0).1.changes.into_iter();
    world.options.discards = Some(changes.filter_map(|it| it.covered_by).collect());
}

pub(super) const ROWS: &[Row] = &[
    Row {
        checks: "defragment::may_defragment",
        given: half_empty,
        change: "defragment etcd",
        trouble: |world| world.break_etcd("cp2"),
        says: "cp2",
        guard: Refuses("would lose its quorum"),
    },
    Row {
        checks: "lost_quorum::quorum_is_lost",
        given: restoring_without_quorum,
        change: "replace node cp1",
        trouble: |world| {
            world.silence("cp2");
            world.silence("cp3");
        },
        says: "a quorum that this machine cannot see",
        guard: Permits(
            "a person has agreed to erase this very VM, and no member is seen to have a leader",
        ),
    },
];
