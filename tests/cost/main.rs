//! Counts what kedge allocates, which tells its work and its memory on any machine, however busy.

mod in_memory;
mod inputs;
#[path = "../suite/scenario/wires.rs"]
mod wires;

use std::alloc::System;
use std::sync::{Arc, Mutex, PoisonError};

use in_memory::{InMemory, on_paused_clock};
use kedge::backups::Backups;
use kedge::demo::Shape;
use kedge_io::snapshots::SnapshotFolder;
use kedge_sim::{GuestFault, Settings};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MIB: usize = 1 << 20;

/// The counts are the whole process's.
fn alone(test: impl Future<Output = ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    on_paused_clock(test);
}

fn held() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

struct Cost {
    allocations: usize,
    bytes: usize,
    /// What the result still holds.
    held: usize,
}

fn cost_of<T>(work: impl FnOnce() -> T) -> (T, Cost) {
    let (before, held_before) = (ALLOCATOR.stats(), held());
    let result = work();
    let spent = ALLOCATOR.stats() - before;
    let cost = Cost {
        allocations: spent.allocations,
        bytes: spent.bytes_allocated,
        held: held().saturating_sub(held_before),
    };
    (result, cost)
}

fn site(clusters: u8, nodes: u8) -> InMemory {
    let site = InMemory::new(Shape { clusters, nodes }, Settings::default());
    // What is made once in a process is then no test's.
    site.input();
    site
}

#[test]
fn ten_times_the_input_takes_at_most_twelve_times_the_work() {
    alone(async {
        for (what, grow) in inputs::KINDS {
            let [small, large] = [300, 3000].map(|count| {
                let mut site = site(1, 2);
                let (_, base) = cost_of(|| site.input());
                grow(&mut site, count);
                let (_, cost) = cost_of(|| site.input());
                [cost.allocations - base.allocations, cost.bytes - base.bytes]
            });
            assert!(
                large[0] <= small[0] * 12 && large[1] <= small[1] * 12,
                "{what}: {small:?}, {large:?}"
            );
        }
    });
}

#[test]
fn nodes_with_the_same_config_share_it() {
    alone(async {
        let [few, many] = [10, 110].map(|nodes| {
            let site = site(1, nodes);
            cost_of(|| site.input()).1.held
        });
        assert!(
            many - few < 100 * 8192,
            "100 more nodes hold {} bytes",
            many - few
        );
    });
}

#[test]
fn a_patch_that_clusters_share_is_held_once() {
    alone(async {
        let [small, large] = [100, MIB].map(|bytes| {
            let mut site = site(3, 10);
            inputs::shared_patch(&mut site, bytes);
            cost_of(|| site.input()).1.held
        });
        assert!(
            (MIB * 9 / 10..MIB * 11 / 10).contains(&(large - small)),
            "{small}, {large}"
        );
    });
}

#[test]
fn nor_is_it_held_again_for_the_nodes_that_run_it() {
    alone(async {
        let mut site = site(1, 6);
        inputs::shared_patch(&mut site, MIB / 4);
        site.build().await;
        // No node then has the config that Git has.
        site.replace("NODE=", "NAME=");
        let (input, context) = (site.input(), site.context(SnapshotFolder::default()));
        let scope = input.scopes().pop().unwrap();
        let mut reconciler = kedge::reconcile::Reconciler::new(scope, context);
        let plan = reconciler.observe_and_plan(&input).await;
        assert!(plan.changes.len() >= 6, "{plan:#?}");
        let before = held();
        drop((plan, reconciler));
        assert!(before - held() < MIB, "{}", before - held());
    });
}

#[test]
fn a_file_with_too_many_values_is_refused_before_it_is_read_whole() {
    alone(async {
        let mut site = site(1, 1);
        let (_, values) = inputs::KINDS[2];
        values(&mut site, 1);
        let text = "names:\n".to_owned() + &"- a\n".repeat(14_000_000 / 4);
        site.files.insert("k8s/big/values.yaml".into(), text);
        let tree = site.tree();
        let (outcome, cost) = cost_of(|| kedge_spec::load(&tree, &site.keys()));
        let problem = outcome.unwrap_err().0.remove(0);
        assert_eq!(
            (problem.file.as_deref(), &*problem.message),
            (
                Some("k8s/big/values.yaml"),
                "has more than a million keys and values"
            )
        );
        assert!(cost.bytes < 200 * MIB, "{}", cost.bytes);
    });
}

#[test]
fn a_snapshot_passes_through_memory_a_batch_at_a_time() {
    const SNAPSHOT_MIB: usize = 24;
    alone(async {
        let site = site(1, 1);
        let cluster = &site.build().await.clusters["demo"];
        let dir = tempfile::tempdir().unwrap();
        let context = site.context(SnapshotFolder::new(dir.path()));
        site.sim
            .inject(GuestFault::SnapshotsGrow { mib: SNAPSHOT_MIB })
            .unwrap();
        let samples = Mutex::new(Vec::new());
        let sample = |_| samples.lock().unwrap().push(held());
        let backups = Backups {
            on_progress: &sample,
            ..Backups::of(&context, cluster)
        };
        let most = || {
            let samples = std::mem::take(&mut *samples.lock().unwrap());
            assert!(samples.len() >= SNAPSHOT_MIB / 2, "{samples:?}");
            (samples[0], samples.into_iter().max().unwrap())
        };

        backups.take(&[cluster.nodes[0].ip.unwrap()]).await.unwrap();
        // The simulator has its own copy by the first batch.
        let (first, taking) = most();
        assert!(taking - first < 4 * MIB, "{first}, {taking}");

        let before = held();
        backups.verify(None, &Arc::new(site.keys())).await.unwrap();
        let (_, verifying) = most();
        assert!(verifying - before < 4 * MIB, "{before}, {verifying}");
    });
}
