//! Seeded schedules of commits, hand edits, orders, faults and restarts. Then the faults stop, and
//! kedge must converge, or halt for a true reason. `KEDGE_SEEDS=0..2000,4711` chooses other
//! schedules.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use kedge::demo::Shape;
use kedge::report::Report;
use kedge_model::{Blocker, FindingKind, Role};
use kedge_sim::{Fault, GuestFault, Settings, TaskKind};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::Lab;
use super::hosts::SITE;
use super::lab::{CLUSTER, Frozen, HOUR, MINUTE, on_talos};
use super::moves::{Author, Move};

fn seeds() -> Vec<u64> {
    let text = std::env::var("KEDGE_SEEDS").unwrap_or("0..200,1067,1968".into());
    let part = |part: &str| match part.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => part.parse().unwrap()..part.parse::<u64>().unwrap() + 1,
    };
    text.split(',').flat_map(part).collect()
}

/// Stands in for a person who agrees to everything.
fn approve_all(lab: &mut Lab) {
    let changes = lab.status().changes.into_iter();
    let waiting = changes.filter(|change| {
        change
            .waits
            .as_ref()
            .is_some_and(|wait| wait.on == Blocker::Approval)
    });
    waiting
        .filter_map(|change| change.id)
        .for_each(|id| lab.approve(&id));
}

/// Whether one of the schedule's faults can be the cause of this halt.
fn explains(moves: &[Move], reason: &str) -> bool {
    // An outage that outlasts a timeout, or during which its node is taken away.
    let is_outage = reason.contains("after 3m") || reason.contains("taken away");
    moves.iter().any(|made| match made {
        Move::BadPatch(_) | Move::Fail(Fault::Guest(GuestFault::NodeUnreachable { .. })) => {
            is_outage
        }
        Move::Fail(Fault::HostDown { .. } | Fault::QuorumLost) => {
            is_outage || reason.contains("came back on")
        }
        Move::Fail(Fault::FailTasks {
            kind: TaskKind::Start,
            ..
        }) => reason.contains("does not start"),
        // A restart forgets why the attempts failed.
        Move::Fail(Fault::RevokePrivilege { privilege }) => {
            reason.contains(privilege)
                || (privilege == "VM.PowerMgmt" && reason.contains("no reboot happened"))
        }
        Move::Fail(Fault::Guest(GuestFault::UpgradeReverts { node })) | Move::Reboot(node) => {
            reason.contains(&format!("{node} came back on"))
        }
        Move::Stop(node) => is_outage || reason.contains(&format!("{node} came back on")),
        Move::RemoveNode(node) | Move::Restore(node) => {
            reason.contains(node) && reason.contains("taken away")
        }
        _ => false,
    })
}

/// Only root can clear away a clone that died with its host.
fn is_left_with_a_stub(lab: &Lab, moves: &[Move], report: &Report) -> bool {
    let is_named = |vmid: &u32| {
        let mut hints = report
            .findings
            .iter()
            .filter_map(|finding| finding.problem.hint.as_ref());
        hints.any(|hint| hint.contains(&format!("qm unlock {vmid}")))
    };
    moves
        .iter()
        .any(|made| matches!(made, Move::Fail(Fault::HostDown { .. } | Fault::QuorumLost)))
        && lab
            .world()
            .vms
            .iter()
            .any(|(vmid, vm)| vm.config.contains_key("lock") && is_named(vmid))
}

/// Gives the number of halts.
async fn run(start: &Frozen, seed: u64) -> usize {
    let (mut lab, mut random) = (start.thaw(), Xoshiro256PlusPlus::seed_from_u64(seed));
    let (mut author, mut moves) = (Author::new(&lab), Vec::new());
    lab.remark(format!("seed {seed}"));
    lab.policy("snapshots: {schedule: '*/5 * * * *', keep: 2}");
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
        moves.push(Move::pick(&mut random, &nodes));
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
        let misnamed = report
            .findings
            .iter()
            .find(|finding| finding.problem.message.contains("under the host name"));
        if let Some(finding) = misnamed.filter(|_| report.in_sync) {
            lab.root_on(
                finding.object.trim_start_matches("node "),
                "POST",
                "/status/reboot",
                &[],
            );
            sleep(MINUTE * 3).await;
        } else if report.in_sync {
            break;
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
    lab.kill();
    sleep(MINUTE * 2).await;
    assert_equals_git(&lab, &moves);
    halts
}

/// Judges by the simulator's own state, not by what kedge reports.
fn assert_equals_git(lab: &Lab, moves: &[Move]) {
    let (desired, world) = (lab.load().unwrap(), lab.world());
    let (wanted, found) = (&desired.clusters["demo"], &world.guests.clusters["demo"]);
    let mut failures = Vec::new();
    let mut expect = |holds: bool, what: String| failures.extend((!holds).then_some(what));
    let names = |role: Option<Role>| {
        let nodes = wanted
            .nodes
            .iter()
            .filter(|node| role.is_none_or(|role| node.role == role));
        std::collections::BTreeSet::from_iter(nodes.map(|node| node.name.clone()))
    };
    expect(
        names(None) == found.nodes.iter().cloned().collect(),
        format!("Nodes {:?}", found.nodes),
    );
    expect(
        names(Some(Role::ControlPlane)) == lab.members().into_iter().collect(),
        format!("{:?}", found.members),
    );
    expect(found.bootstraps == 1 && found.quorum, format!("{found:?}"));
    // A clone that died with its host has no mark, so nothing ties it to a node that has left Git.
    let whole = world
        .vms
        .values()
        .filter(|vm| !vm.config.contains_key("lock"));
    let whole = whole.filter(|vm| !vm.config.contains_key("template"));
    let plain_vms = usize::from(lab.files[SITE].contains("dns:"));
    expect(
        whole.count() == wanted.nodes.len() + plain_vms,
        format!("VMs {:?}", world.vms.keys()),
    );
    if let Some(vm) = world.vms.get(&301) {
        let is_declared = lab.files[SITE].contains(&format!("memory: {}", vm.config["memory"]));
        expect(
            vm.running && vm.pending.is_empty() && is_declared,
            format!("dns: {vm:?}"),
        );
    }
    let control_planes: Vec<_> = wanted
        .control_planes()
        .filter_map(|node| Some(format!("vm:{}", node.vm.as_ref()?.vmid)))
        .collect();
    let rule = world.ha_rules.get("kedge-home-demo-controlplane");
    let is_kept_apart = rule.is_some_and(|rule| {
        control_planes
            .iter()
            .all(|id| rule["resources"].contains(id))
    });
    expect(
        is_kept_apart || control_planes.len() < 2,
        format!("{rule:?}"),
    );
    let (store, shop) = (
        lab.object("Deployment", "store"),
        lab.object("ConfigMap", "shop"),
    );
    let image = store["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
    let store_file = lab.files.get("k8s/store/store.yaml");
    expect(
        store_file.is_none_or(|file| image.is_some_and(|image| file.contains(image))),
        format!("store: {store}"),
    );
    expect(
        shop.is_object() == lab.files[CLUSTER].contains("[shop, store]"),
        format!("shop: {shop}"),
    );
    expect(
        world.ha_resources.len() == wanted.nodes.len(),
        format!("{:?}", world.ha_resources),
    );
    for (node, guest) in wanted.nodes.iter().zip(wanted.guests()) {
        let vm = &world.vms[&guest.vmid];
        let live = world
            .guests
            .nodes
            .values()
            .find(|live| live.hardware.vmid == guest.vmid)
            .unwrap();
        let was_cordoned = moves
            .iter()
            .any(|made| matches!(made, Move::Cordon(name) if *name == node.name));
        let runs_git = live.version == wanted.talos
            && live
                .kubernetes
                .values()
                .all(|own| *own == wanted.kubernetes);
        let is_well =
            live.healthy && live.ready && !live.needs_reboot && (was_cordoned || !live.cordoned);
        expect(
            runs_git && is_well && Some(live.hardware.memory_mib) == guest.memory_mib(),
            format!("{}: {live:?}", node.name),
        );
        let (config, patch) = (
            live.active_config.as_ref().unwrap().to_string(),
            lab.files.get("talos/own.yaml"),
        );
        for text in ["vm.swappiness", "vm.poison", "some-flag", "motd"] {
            let is_wanted = patch.is_some_and(|patch| patch.contains(text));
            expect(
                config.contains(text) == is_wanted,
                format!("{}: {text} should be {is_wanted}", node.name),
            );
        }
        expect(
            vm.pending.is_empty() && vm.config["name"] == node.name,
            format!("{}: {vm:?}", node.name),
        );
    }
    assert_eq!(failures, [""; 0], "{}", lab.transcript());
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
    let (mut schedules, mut halted, mut failed) = (0, 0, Vec::new());
    for seed in seeds().into_iter().filter(|seed| seed % parts == part) {
        match AssertUnwindSafe(run(&starts[(seed / parts) as usize % starts.len()], seed))
            .catch_unwind()
            .await
        {
            Ok(halts) => (schedules, halted) = (schedules + 1, halted + usize::from(halts > 0)),
            Err(_) => failed.push(seed),
        }
    }
    println!("{schedules} schedules passed, {halted} of them with a halt for a true reason");
    assert_eq!(failed, [0u64; 0], "these seeds failed");
}

#[tokio::test(start_paused = true)]
async fn schedules_with_even_seeds_converge() {
    run_share(0, 2).await;
}

#[tokio::test(start_paused = true)]
async fn schedules_with_odd_seeds_converge() {
    run_share(1, 2).await;
}
