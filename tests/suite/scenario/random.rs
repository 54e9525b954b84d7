//! Seeded schedules of commits, hand edits, orders, faults and restarts. Then the faults stop, and
//! kedge must converge, or halt for a true reason. `KEDGE_SEEDS=0..2000,4711` chooses other
//! schedules.

use std::time::Duration;

use kedge::demo::Shape;
use kedge::report::Report;
use kedge_model::{Blocker, Chore, FindingKind, Role, Version};
use kedge_sim::{Fault, GuestFault, Pve, Settings, TaskKind};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::author::{APP_VMID, Author};
use super::hosts::SITE;
use super::lab::{CLUSTER, Frozen, HOUR, MINUTE, on_talos, vmid};
use super::maintenance::KINDS;
use super::moves::Move;
use super::{Lab, seeds};

/// From this seed on, a schedule also has chores, and runs on each kind of Proxmox. Those below
/// draw nothing for that, so they stay what they were.
const WITH_CHORES: u64 = 100_000;
/// From this one on, it also has S3, defragmentation, user data and workers side by side.
const WITH_EVERYTHING: u64 = 200_000;
const FOUND_A_FAULT: &str = "546,1067,1968,\
    100045,100062,100195,100210,100221,100232,100245,100265,100329,100344,100352,100431,100633,100813,\
    100903,101383,101593,101607,101703,101743,101831,101900,102890,\
    200123,200128,200181,200232,200248,200258,200261,200315,200321,200409,200901,201160,201241,201339,\
    201446,201454,201482,201536,201539,202109,202446";
const SNAPSHOTS: &str = "schedule: '*/5 * * * *', keep: 2";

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
        Move::BadPatch(_)
        | Move::Hang(_)
        | Move::Skew(7200 | -7200)
        | Move::Fail(Fault::Guest(GuestFault::NodeUnreachable { .. })) => is_outage,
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
        Move::Budget(0) => reason.contains("was not drained"),
        Move::Stop(node) => is_outage || reason.contains(&format!("{node} came back on")),
        Move::Restore(node) if reason.contains(&format!("etcd on {node} is unhealthy")) => {
            has_old_member(moves, node)
        }
        Move::RemoveNode(node) | Move::Restore(node) | Move::Order(_, node) => {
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

/// Stands in for a person who does what kedge asks after a restore or a dead host.
fn follow_advice(lab: &mut Lab, author: &mut Author, moves: &[Move], report: &Report) {
    let asks = |words: String| {
        let mut problems = report.findings.iter().map(|finding| &finding.problem);
        problems.any(|it| {
            it.message.contains(&words) || it.hint.as_ref().is_some_and(|it| it.contains(&words))
        })
    };
    let set_ha_state = |lab: &Lab, vmid: u32, advice: &str, state: &str| {
        if asks(format!(
            "{advice}, run `ha-manager set vm:{vmid} --state {state}`"
        )) {
            let path = format!("/cluster/ha/resources/vm:{vmid}");
            // As in life, that fails if it has gone meanwhile.
            let _ = lab.sim.as_root("PUT", &path, &[("state", state)]);
        }
    };
    for made in moves {
        match made {
            Move::Restore(node) => {
                set_ha_state(lab, vmid(node), "any more", "started");
                if has_old_member(moves, node)
                    && asks(format!("in etcd, run `kedge replace {node}`"))
                    && lab.full_status().orders.get(node) != Some(&Chore::Replace)
                {
                    author.make(lab, &Move::Order(Chore::Replace, node.clone()));
                }
            }
            Move::Fail(Fault::HostDown { .. } | Fault::QuorumLost) => {
                for (vmid, vm) in lab.world().vms {
                    let unlock = format!("`qm unlock {vmid}` on");
                    if vm.config.get("lock").is_some_and(|lock| lock == "migrate") {
                        if asks(unlock) {
                            let path = format!("/nodes/{}/qemu/{vmid}/config", vm.host);
                            lab.root("PUT", &path, &[("delete", "lock"), ("skiplock", "1")]);
                        }
                    } else if lab.transcript().contains(&unlock) {
                        // HA has failed to start it while it was locked.
                        set_ha_state(lab, vmid, "fix that", "disabled");
                        set_ha_state(lab, vmid, "any more", "started");
                    }
                }
            }
            _ => {}
        }
    }
}

/// It was restored after it may have left etcd.
fn has_old_member(moves: &[Move], node: &str) -> bool {
    let mut later = moves.iter().skip_while(|made| {
        !matches!(made, Move::Order(Chore::Replace, it) | Move::RemoveNode(it) if it == node)
    });
    later.any(|made| matches!(made, Move::Restore(it) if it == node))
}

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
    let plain_vms = usize::from(lab.files[SITE].contains("vms:"));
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
    if let Some(vm) = world
        .vms
        .get(&APP_VMID)
        .filter(|vm| !vm.config.contains_key("lock"))
    {
        let address = vm.config["ipconfig0"].trim_start_matches("ip=");
        expect(
            vm.running && lab.files[SITE].contains(address),
            format!("app: {vm:?}"),
        );
    }
    expect(
        lab.seeds().is_empty(),
        format!("secrets in {:?}", lab.seeds()),
    );
    expect(
        lab.tainted().is_empty(),
        format!("taints on {:?}", lab.tainted()),
    );
    let control_planes: Vec<_> = wanted
        .control_planes()
        .filter_map(|node| Some(format!("vm:{}", node.vm.as_ref()?.vmid)))
        .collect();
    let has_ha = wanted.keeps_roles_apart;
    let rule = world.ha_rules.get("kedge-home-demo-controlplane");
    let is_kept_apart = rule.is_some_and(|rule| {
        control_planes
            .iter()
            .all(|id| rule["resources"].contains(id))
    });
    expect(
        is_kept_apart || control_planes.len() < 2 || !has_ha || lab.sim.settings().pve == Pve::V8,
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
        world.ha_resources.len() == if has_ha { wanted.nodes.len() } else { 0 },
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
        let is_as_before_maintenance = !vm.config["description"].contains("evacuation")
            && vm.config.get("onboot").is_none_or(|it| it == "1");
        let has_moved = vm.config["scsi0"].starts_with(&guest.storage)
            && vm.config["ide2"].starts_with(&guest.storage);
        // A backup from the middle of a move has the new disk and the old record, as after a
        // person's move.
        let was_restored = |made: &Move| matches!(made, Move::Restore(it) if *it == node.name);
        let notice = format!("({}): someone has put its boot disk", guest.vmid);
        let is_left = moves.iter().any(was_restored) && lab.transcript().contains(&notice);
        expect(
            is_as_before_maintenance && (has_moved || is_left),
            format!("{}: {vm:?}", node.name),
        );
    }
    for name in lab.template_names() {
        let version = name
            .split('-')
            .nth(1)
            .and_then(|it| it.parse::<Version>().ok());
        let is_old = version.is_some_and(|it| it.next_patch() < wanted.talos)
            && name.matches('-').count() == 2;
        expect(!is_old, format!("the template {name}"));
    }
    assert_eq!(failures, [""; 0], "{}", lab.transcript());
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
