//! Seeded schedules for two daemons, a laptop and two clusters. Then the faults stop, and one daemon
//! must bring the site to the last commit. `KEDGE_SEEDS` chooses other schedules.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kedge::demo::Shape;
use kedge_model::FindingKind;
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault, Settings};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::Pair;
use super::bastion::Link;
use crate::scenario::Lab;
use crate::scenario::brakes::SECOND;
use crate::scenario::lab::{CLUSTER, Frozen, HOUR, MINUTE, interactive};
use crate::scenario::seeds;

/// Its kubelet does not work.
const BAD: &str = "v1.14.9";

#[derive(Debug, Clone)]
enum Move {
    Talos(&'static str),
    Patch(u8),
    Memory(&'static str, u32),
    Fetch,
    Kill,
    Stop,
    Start,
    Reboot,
    LoseState,
    Link(Link),
    Skew(i64),
    Pause(Option<&'static str>),
    Resume(Option<&'static str>),
    /// On the laptop, from a commit that is this far from the newest.
    Apply(usize),
    Fail(Fault),
}

fn pick(random: &mut Xoshiro256PlusPlus) -> Move {
    let cluster = *[None, None, Some("demo"), Some("demo2")]
        .choose(random)
        .unwrap();
    let count = random.random_range(1..4);
    let moves = [
        Move::Talos(["v1.14.4", "v1.14.5", BAD].choose(random).unwrap()),
        Move::Talos("v1.14.4"),
        Move::Patch(random.random_range(1..60)),
        Move::Memory(
            [CLUSTER, SECOND].choose(random).unwrap(),
            4096 + 512 * count,
        ),
        Move::Fetch,
        Move::Kill,
        Move::Stop,
        Move::Start,
        Move::Start,
        Move::Reboot,
        Move::LoseState,
        Move::Link(Link::Up),
        Move::Link(Link::Up),
        Move::Link(Link::Frozen),
        Move::Link(*[Link::WithoutProxmox, Link::Down].choose(random).unwrap()),
        Move::Skew(random.random_range(-200..200)),
        Move::Pause(cluster),
        Move::Resume(cluster),
        Move::Apply(random.random_range(0..2)),
        Move::Fail(Fault::LoseReplies { count }),
        Move::Fail(Fault::StaleReads { count }),
        Move::Fail(Fault::QuorumLost),
        Move::Fail(Fault::QuorumBack),
    ];
    moves.choose(random).unwrap().clone()
}

impl Pair {
    /// A commit reaches the other bastion only `with_both`.
    async fn make(&mut self, made: Move, on: usize, with_both: bool) {
        let remark = format!("## {made:?} on {}", self.bastions[on].name);
        self.remarks.push((self.lab.clock.now(), remark));
        let before = self.lab.files.clone();
        let bastion = &mut self.bastions[on];
        match made {
            Move::Talos(version) => self.lab.write("talos/version", version),
            Move::Patch(value) => {
                let patch = format!("machine: {{sysctls: {{vm.swappiness: '{value}'}}}}");
                self.lab.write("talos/own.yaml", &patch);
            }
            Move::Memory(path, mib) => {
                let (head, rest) = before[path].split_once("  memory: ").unwrap();
                self.lab
                    .write(path, &format!("{head}  memory: {mib}{}", &rest[4..]));
            }
            Move::Fetch => bastion.fetch(self.history.last().unwrap()),
            Move::Kill => bastion.daemon = None,
            Move::Stop => bastion.stop().await,
            Move::Start | Move::Reboot | Move::LoseState => {
                bastion.boots += u32::from(matches!(made, Move::Reboot));
                if matches!(made, Move::LoseState) {
                    self.remarks.extend(bastion.log());
                    bastion.journal = Default::default();
                }
                bastion.start();
            }
            Move::Link(link) => drop(bastion.link.send_replace(link)),
            Move::Skew(seconds) => bastion.skew.store(seconds, Relaxed),
            Move::Pause(cluster) => {
                if let Some(daemon) = &bastion.daemon {
                    daemon.state().pause(cluster, None).unwrap();
                }
            }
            Move::Resume(cluster) => {
                let is_paused = |status: kedge::report::Status| {
                    status
                        .pauses
                        .iter()
                        .any(|it| it.cluster.as_deref() == cluster)
                };
                if let Some(daemon) = bastion.daemon.as_ref().filter(|it| is_paused(it.status())) {
                    daemon.state().resume(cluster).unwrap();
                }
            }
            Move::Apply(back) => {
                let laptop = self.laptop((self.history.len() - 1).saturating_sub(back));
                // It may be refused, or cut short by a person.
                let _ = tokio::time::timeout(MINUTE * 6, laptop.apply(interactive())).await;
                self.remarks.extend(laptop.log());
            }
            Move::Fail(fault) => self.lab.inject(fault),
        }
        if self.lab.files != before {
            let pushed = self.commit();
            self.bastions[on].fetch(&pushed);
            if with_both {
                self.bastions[1 - on].fetch(&pushed);
            }
        }
    }
}

/// Gives the number of halts that a person lifted.
async fn run(start: &Frozen, seed: u64) -> usize {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut pair = Pair::running(start.thaw()).await;
    pair.remarks
        .push((pair.lab.clock.now(), format!("## seed {seed}")));
    pair.lab.inject(GuestFault::UnhealthyOnVersion {
        service: Service::Kubelet,
        version: BAD.parse().unwrap(),
        node: None,
    });
    let first = Move::Talos(["v1.14.4", "v1.14.4", BAD].choose(&mut random).unwrap());
    pair.make(first, 0, random.random_bool(0.7)).await;
    let mut quorum_losses = 0;
    for _ in 0..random.random_range(5..14) {
        let longest = *[3_000, 40_000, 150_000].choose(&mut random).unwrap();
        sleep(Duration::from_millis(random.random_range(0..longest))).await;
        let leader = usize::from(pair.bastions[1].leads());
        let on = if random.random_bool(0.7) {
            leader
        } else {
            1 - leader
        };
        let made = pick(&mut random);
        quorum_losses += u64::from(matches!(made, Move::Fail(Fault::QuorumLost)));
        pair.make(made, on, random.random_bool(0.7)).await;
    }
    sleep(MINUTE * 2).await;

    pair.lab.inject(Fault::QuorumBack);
    for on in 0..2 {
        pair.make(Move::Link(Link::Up), on, false).await;
        pair.make(Move::Fetch, on, false).await;
        if pair.bastions[on].daemon.is_none() {
            pair.make(Move::Start, on, false).await;
        }
    }
    if pair.lab.files["talos/version"] == BAD {
        pair.make(Move::Talos("v1.14.5"), 0, true).await;
    }
    let began = pair.lab.clock.now();
    let mut halts = 0;
    loop {
        sleep(Duration::from_secs(30)).await;
        for cluster in [None, Some("demo"), Some("demo2")] {
            if !pair.bastions[0].status().pauses.is_empty() {
                pair.make(Move::Resume(cluster), 0, false).await;
            }
        }
        let leaders: Vec<_> = pair.bastions.iter().filter(|it| it.leads()).collect();
        let report = leaders
            .first()
            .map(|it| it.status().report)
            .unwrap_or_default();
        if report.in_sync && leaders.len() == 1 {
            break;
        }
        assert!(
            pair.lab.clock.now() < began + HOUR,
            "no end\n{report:#?}\n{}",
            pair.transcript()
        );
        // An outage may have outlasted a timeout.
        if report
            .findings
            .iter()
            .any(|it| it.kind == FindingKind::Halted)
        {
            halts += 1;
            let _ = leaders[0].process().state().resume(None);
        }
    }
    let desired = &pair.history.last().unwrap().desired;
    for node in pair.lab.world().guests.nodes.values() {
        assert!(
            node.version == desired.clusters["demo"].talos && node.healthy && !node.cordoned,
            "{node:?}\n{}",
            pair.transcript()
        );
    }
    // A commit may be undone by the next, and HA's watchdog resets a host without quorum. But no
    // takeover adds a reboot.
    let most = pair.lab.reboots().into_iter().max().unwrap();
    assert!(
        most < pair.history.len() as u64 + quorum_losses,
        "{most} reboots\n{}",
        pair.transcript()
    );
    halts
}

#[tokio::test(start_paused = true)]
async fn schedules_converge_under_one_writer() {
    let shape = Shape {
        clusters: 2,
        nodes: 3,
    };
    let mut lab = Lab::empty_with(Settings::default(), shape);
    lab.write("talos/own.yaml", "machine: {sysctls: {vm.swappiness: '0'}}");
    for path in [CLUSTER, SECOND] {
        lab.change(
            path,
            "[talos/resolver.yaml]",
            "[talos/resolver.yaml, talos/own.yaml]",
        );
        lab.change(path, "policy:\n", "policy:\n  healthTimeout: 3m\n");
    }
    lab.change(SECOND, "  settle: 1s\n", "");
    let start = lab.build().await.freezer()();
    seeds::run_each(seeds::chosen("0..12"), async |seed| run(&start, seed).await).await;
}
