//! Seeded schedules of commits, hand edits, orders, faults and restarts. Then the faults stop, and
//! kedge must converge, or halt for a true reason. `KEDGE_SEEDS=0..2000,4711` chooses other
//! schedules.

mod end_state;
mod operator;

use std::time::Duration;

use kedge::demo::Shape;
use kedge_model::{Chore, FindingKind, Role};
use kedge_sim::{Fault, Settings};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::author::Author;
use super::lab::{CLUSTER, Frozen, HOUR, MINUTE, on_talos};
use super::maintenance::KINDS;
use super::moves::Move;
use super::{Lab, seeds};
use end_state::assert_equals_git;
use operator::{approve_all, explains, follow_advice, is_left_with_a_stub, misnamed_node};

/// From this seed on, a schedule also has chores, and runs on each kind of Proxmox. Those below
/// draw nothing for that, so they stay what they were.
const WITH_CHORES: u64 = 100_000;
/// From this one on, it also has S3, defragmentation, user data and workers side by side.
const WITH_EVERYTHING: u64 = 200_000;
const FOUND_A_FAULT: &str = "546,1067,1177,1968,2263,\
    100045,100062,100195,100210,100221,100232,100245,100265,100329,100344,100352,100431,100633,100813,\
    100903,101383,101593,101607,101703,101743,101831,101900,102369,102890,\
    200123,200128,200181,200232,200248,200258,200261,200315,200321,200409,200901,201160,201241,201339,\
    201446,201454,201482,201536,201539,202109,202446";
const SNAPSHOTS: &str = "schedule: '*/5 * * * *', keep: 2";

fn pick(seed: u64, random: &mut Xoshiro256PlusPlus, nodes: &[String]) -> Move {
    if seed >= WITH_EVERYTHING && random.random_bool(0.4) {
        return Move::pick_for_larger_site(random);
    }
    if seed >= WITH_CHORES && random.random_bool(0.4) {
        return Move::pick_chore(random, nodes);
    }
    match Move::pick(random, nodes) {
        // Both write the Proxmox's `vms`.
        Move::PlainVm if seed >= WITH_EVERYTHING => Move::App,
        other => other,
    }
}

/// Gives the number of halts.
async fn run(start: &Frozen, seed: u64) -> usize {
    let (mut lab, mut random) = (start.thaw(), Xoshiro256PlusPlus::seed_from_u64(seed));
    let (mut author, mut moves) = (Author::new(&lab), Vec::new());
    lab.remark(format!("seed {seed}"));
    if seed >= WITH_EVERYTHING {
        lab.back_up_to_s3(SNAPSHOTS);
    } else {
        lab.policy(&format!("snapshots: {{{SNAPSHOTS}}}"));
    }
    // So that a bad patch gets as far as its halt.
    lab.policy("healthTimeout: 3m");
    lab.start();
    for _ in 0..random.random_range(4..12) {
        let input = lab.input(Default::default());
        let nodes: Vec<_> = input.desired.clusters["demo"]
            .nodes
            .iter()
            .map(|node| node.name.clone())
            .collect();
        moves.push(pick(seed, &mut random, &nodes));
        author.make(&mut lab, moves.last().unwrap());
        let longest = match moves.last() {
            _ if random.random_bool(0.5) => 5_000,
            Some(Move::BadPatch(_)) => 400_000,
            _ => 150_000,
        };
        sleep(Duration::from_millis(random.random_range(0..longest))).await;
        // The backups that matter are those taken in mid-rollout.
        author.back_up(&lab, |notes| {
            notes.contains("\"claim\"") || notes.contains("\"unverified\"")
        });
        if random.random_bool(0.8) {
            approve_all(&mut lab);
        }
    }
    lab.inject(Fault::Clear);
    author.let_go(&mut lab);
    lab.remark("the faults end".into());
    sleep(MINUTE * 3).await;

    let (mut halts, began) = (0, lab.clock.now());
    loop {
        let report = lab.wait(Duration::from_secs(20)).await;
        let has_waited = lab.clock.now() > began + MINUTE * 10;
        if let Some(node) = misnamed_node(&report, has_waited) {
            lab.root_on(node, "POST", "/status/reboot", &[]);
            sleep(MINUTE * 3).await;
        } else if report.in_sync {
            break;
        }
        // Nothing else ends a replacement that would lose etcd's data.
        for finding in report
            .findings
            .iter()
            .filter(|it| it.problem.message.contains("only copy"))
        {
            let node = finding.object.trim_start_matches("node ").to_owned();
            author.make(&mut lab, &Move::Cancel(Chore::Replace, node));
        }
        // The lease brings a pause back to a kedge that has lost its state.
        if lab.is_paused() {
            lab.resume();
        }
        follow_advice(&mut lab, &mut author, &moves, &report);
        let mut waits = report.changes.iter().filter_map(|it| it.waits.as_ref());
        if waits.any(|wait| wait.reason.contains("run `kedge replace app`")) {
            author.make(&mut lab, &Move::ReplaceApp);
        }
        if lab.clock.now() > began + MINUTE * 15 && is_left_with_a_stub(&lab, &moves, &report) {
            return halts + 1;
        }
        assert!(
            lab.clock.now() < began + HOUR,
            "no end\n{report:#?}\n{}",
            lab.transcript()
        );
        approve_all(&mut lab);
        if let Some(halt) = report
            .findings
            .iter()
            .find(|finding| finding.kind == FindingKind::Halted)
        {
            assert!(
                explains(&moves, &halt.problem.message),
                "no cause for {halt:#?}\n{}",
                lab.transcript()
            );
            halts += 1;
            lab.resume();
        }
    }
    if seed >= WITH_EVERYTHING {
        // One from a clock that was fast is not the newest.
        let has_newest = |lab: &Lab| {
            let mut here = lab.snapshots().list("demo").into_iter();
            here.find(|it| it.taken <= lab.clock.now())
                .is_some_and(|it| lab.in_s3().contains(&it))
        };
        assert!(
            lab.within(MINUTE * 20, has_newest).await,
            "S3 is behind\n{}",
            lab.transcript()
        );
    }
    lab.kill();
    sleep(MINUTE * 2).await;
    assert_equals_git(&lab, &moves);
    halts
}

/// kedge builds the template. On three hosts a control plane has to stop, and on four it moves.
async fn starts_for_chores() -> Vec<Frozen> {
    let mut starts = Vec::new();
    for (kind, hosts) in KINDS.into_iter().flat_map(|kind| [(kind, 3), (kind, 4)]) {
        let mut lab = Lab::on_hosts(hosts, 5, kind);
        lab.change(CLUSTER, "  template: 9100\n", "");
        lab.policy("allowDowntime: true");
        lab.add_storage();
        starts.push(lab.build().await.freezer()());
    }
    starts
}

/// Three workers, under three control planes or one.
async fn starts_for_everything() -> Vec<Frozen> {
    let mut starts = Vec::new();
    for (nodes, limit, talos) in [(4, 2, "1.14.3"), (2, 3, "1.14.3"), (2, 2, "1.12.6")] {
        let mut lab = Lab::with_nodes(on_talos(talos), nodes);
        (2..=3).for_each(|index| lab.add_node(Role::Worker, index));
        lab.policy(&format!("maxUnavailable: {limit}"));
        lab.policy("allowDowntime: true");
        lab.add_storage();
        starts.push(lab.build().await.freezer()());
    }
    starts
}

/// One of `parts` equal shares of the seeds, so that they run side by side.
async fn run_share(part: u64, parts: u64) {
    let mut starts = Vec::new();
    for talos in ["1.12.6", "1.14.3"] {
        let empty = || {
            let mut lab = Lab::empty_with(
                Settings {
                    hosts: 4,
                    ..on_talos(talos)
                },
                Shape::default(),
            );
            lab.policy("allowDowntime: true");
            lab
        };
        let built = empty().build().await.freezer()();
        starts.extend([empty().freezer()(), built.clone(), built.clone(), built]);
    }
    let for_chores = starts_for_chores().await;
    let for_everything = starts_for_everything().await;
    let default = format!("0..16,100000..100008,200000..200008,{FOUND_A_FAULT}");
    let seeds = seeds::chosen(&default).into_iter();
    let start = |seed| {
        let starts = match seed {
            WITH_EVERYTHING.. => &for_everything,
            WITH_CHORES.. => &for_chores,
            _ => &starts,
        };
        &starts[(seed / parts) as usize % starts.len()]
    };
    seeds::run_each(seeds.filter(|seed| seed % parts == part), async |seed| {
        run(start(seed), seed).await
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn schedules_with_even_seeds_converge() {
    run_share(0, 2).await;
}

#[tokio::test(start_paused = true)]
async fn schedules_with_odd_seeds_converge() {
    run_share(1, 2).await;
}
