//! Seeded schedules on three clusters, with good and bad shared changes, sickness, kills and lost
//! state. The referee sees that no bad change reaches a second node, and `Timeline` that no soak is
//! cut short. Then Git is mended, and the site must converge.

use std::collections::BTreeMap;
use std::time::Duration;

use kedge_base::Time;
use kedge_model::{FindingKind, Version};
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::bad_configs::poison;
use super::fleet::{SHARED_PATCH, VERSION, WORKLOAD, file, own_patch, sysctl, workload};
use super::lab::{Frozen, HOUR, MINUTE};
use super::{Lab, seeds};

const CLUSTERS: [&str; 3] = ["demo", "demo2", "demo3"];
/// In every other schedule, the first cluster comes after the last.
const STAGE: &str = "demo3";
const LATER: &str = "demo";
const SOAK: Duration = Duration::from_secs(8 * 60);
const STEPS: u32 = 8;
const LOOK: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
enum Move {
    Talos {
        is_bad: bool,
    },
    Patch {
        is_bad: bool,
    },
    Workload {
        is_bad: bool,
    },
    OwnPatch(&'static str),
    OwnMemory(&'static str),
    /// Takes back whatever is bad.
    Revert,
    /// Its worker drops off the network.
    Sicken(&'static str),
    Heal,
    ProxmoxUnreachable,
    Restart {
        keeps_state: bool,
    },
    Pause,
    Resume,
    Skew(i64),
}

impl Move {
    fn pick(random: &mut Xoshiro256PlusPlus) -> Self {
        let is_bad = random.random_bool(0.5);
        let cluster = *CLUSTERS.choose(random).unwrap();
        let choices = match random.random_range(0..10) {
            0..2 => vec![Self::Talos { is_bad }],
            2..4 => vec![
                Self::Patch { is_bad },
                Self::Patch { is_bad },
                Self::Workload { is_bad },
            ],
            4 => vec![
                Self::OwnPatch(cluster),
                Self::OwnMemory(cluster),
                Self::Revert,
            ],
            5 | 6 => vec![
                Self::Sicken(cluster),
                Self::Heal,
                Self::Heal,
                Self::ProxmoxUnreachable,
            ],
            7 | 8 => vec![Self::Restart {
                keeps_state: random.random_bool(0.5),
            }],
            _ => vec![
                Self::Pause,
                Self::Resume,
                Self::Resume,
                Self::Skew(-7200),
                Self::Skew(7200),
            ],
        };
        *choices.choose(random).unwrap()
    }
}

/// What Git has, and what it last had that was good, by path.
struct Author {
    serial: u32,
    talos: Version,
    good: BTreeMap<&'static str, String>,
}

impl Author {
    fn commit(&mut self, lab: &mut Lab, path: &'static str, text: String, is_bad: bool) {
        lab.write(path, &text);
        if !is_bad {
            self.good.insert(path, text);
        }
    }

    fn make(&mut self, lab: &mut Lab, chosen: Move) {
        lab.remark(format!("{chosen:?}"));
        self.serial += 1;
        let serial = self.serial;
        match chosen {
            Move::Talos { is_bad } => {
                self.talos = self.talos.next_patch();
                if is_bad {
                    lab.spoil(&self.talos.to_string());
                }
                self.commit(lab, VERSION, self.talos.to_string(), is_bad);
            }
            Move::Patch { is_bad } => {
                let name = format!("vm.shared_{serial}_x");
                if is_bad {
                    poison(lab, Service::Kubelet, &name);
                }
                self.commit(lab, SHARED_PATCH, sysctl(&name, 1), is_bad);
            }
            Move::Workload { is_bad } => {
                let tag = format!("{serial}-{}", if is_bad { "bad" } else { "good" });
                self.commit(lab, WORKLOAD, workload(&tag), is_bad);
            }
            Move::OwnPatch(cluster) => lab.write(&own_patch(cluster), &sysctl("vm.own", serial)),
            Move::OwnMemory(cluster) => {
                let text = lab.files[&file(cluster)].replace("memory: 8192", "memory: 6144");
                lab.write(&file(cluster), &text);
            }
            Move::Revert => {
                lab.files.extend(
                    self.good
                        .iter()
                        .map(|(path, text)| ((*path).into(), text.clone())),
                );
                lab.write(VERSION, &self.good[VERSION]);
            }
            Move::Sicken(cluster) => lab.inject(GuestFault::NodeUnreachable {
                node: format!("{cluster}-w1"),
            }),
            Move::ProxmoxUnreachable => lab.inject(Fault::ApiUnreachable { host: None }),
            Move::Heal => {
                lab.inject(Fault::ApiReachable);
                for cluster in CLUSTERS {
                    lab.inject(GuestFault::NodeReachable {
                        node: format!("{cluster}-w1"),
                    });
                }
            }
            Move::Restart { keeps_state } => {
                if !keeps_state {
                    lab.lose_state();
                }
                lab.start();
            }
            Move::Pause => lab.pause(),
            Move::Resume => lab.resume(),
            Move::Skew(seconds) => lab.skew_clock(seconds),
        }
    }
}

/// Watches the simulator's own state.
struct Timeline {
    is_staged: bool,
    /// Since when all of the stage has had each version or setting.
    in_stage: BTreeMap<String, Time>,
    /// Those that the later cluster has had.
    taken: Vec<String>,
}

impl Timeline {
    async fn watch(&mut self, lab: &Lab, time: Duration) {
        let end = lab.clock.now() + time;
        while lab.clock.now() < end {
            sleep(LOOK.min((end - lab.clock.now()).to_std().unwrap())).await;
            self.look(lab);
        }
    }

    fn look(&mut self, lab: &Lab) {
        let nodes = lab.world().guests.nodes;
        let has = |cluster: &str| {
            ["cp1", "w1"].map(|name| {
                let node = &nodes[&format!("{cluster}-{name}")];
                let config = node
                    .active_config
                    .as_ref()
                    .map(|config| config.to_string())
                    .unwrap_or_default();
                let setting = config
                    .split([' ', ':'])
                    .find(|word| word.starts_with("vm.shared"));
                [
                    node.version.to_string(),
                    setting.unwrap_or_default().to_owned(),
                ]
            })
        };
        let now = lab.clock.now();
        let [control_plane, worker] = has(STAGE);
        for thing in control_plane.into_iter().filter(|it| worker.contains(it)) {
            self.in_stage.entry(thing).or_insert(now);
        }
        let is_first_look = self.taken.is_empty();
        for thing in has(LATER).concat() {
            if thing.is_empty() || self.taken.contains(&thing) {
                continue;
            }
            let has_soaked = self
                .in_stage
                .get(&thing)
                .is_some_and(|since| *since + SOAK <= now + LOOK);
            assert!(
                !self.is_staged || is_first_look || has_soaked,
                "{thing} reached {LATER} early\n{}",
                lab.transcript()
            );
            self.taken.push(thing);
        }
        for serial in 0..=STEPS {
            let clusters = lab.clusters_with_image(&format!("store:{serial}-bad"));
            assert!(
                clusters.len() < 2,
                "a bad workload is in {clusters:?}\n{}",
                lab.transcript()
            );
        }
    }
}

/// Gives the number of halts.
async fn run(start: &Frozen, seed: u64) -> usize {
    let mut lab = start.thaw();
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    lab.remark(format!("seed {seed}"));
    let mut timeline = Timeline {
        is_staged: seed % 2 == 1,
        in_stage: BTreeMap::new(),
        taken: Vec::new(),
    };
    if timeline.is_staged {
        lab.put_after(LATER, STAGE, SOAK);
    }
    let mut author = Author {
        serial: 0,
        talos: lab.files[VERSION].trim().parse().unwrap(),
        good: [VERSION, SHARED_PATCH, WORKLOAD]
            .map(|path| (path, lab.files[path].clone()))
            .into(),
    };

    timeline.look(&lab);
    lab.start();
    for _ in 0..random.random_range(3..=STEPS) {
        author.make(&mut lab, Move::pick(&mut random));
        let longest = *[3_000, 90_000, 500_000].choose(&mut random).unwrap();
        timeline
            .watch(&lab, Duration::from_millis(random.random_range(0..longest)))
            .await;
    }
    let halts = lab.transcript().matches("halt the rollout").count();
    for chosen in [Move::Heal, Move::Revert, Move::Skew(0)] {
        author.make(&mut lab, chosen);
    }

    let began = lab.clock.now();
    while !lab.status().in_sync {
        timeline.watch(&lab, MINUTE).await;
        let report = lab.status();
        // Only a node that was cut off in its turn halts on a good change. A wrong clock does that
        // too, through the certificates.
        let was_cut_off = || {
            ["Sicken", "7200)"]
                .iter()
                .any(|it| lab.transcript().contains(it))
        };
        let is_halted = report
            .findings
            .iter()
            .any(|it| it.kind == FindingKind::Halted);
        if lab.is_paused() || (is_halted && was_cut_off()) {
            lab.resume();
        }
        assert!(
            lab.clock.now() < began + HOUR * 2,
            "no end\n{report:#?}\n{}",
            lab.transcript()
        );
    }
    let everywhere = CLUSTERS.len() * 2;
    assert_eq!(lab.nodes_on(author.good[VERSION].trim()).len(), everywhere);
    let setting = author.good[SHARED_PATCH]
        .split(['{', ':'])
        .find(|it| it.starts_with("vm."));
    assert_eq!(lab.nodes_with(setting.unwrap()).len(), everywhere);
    assert!(
        lab.world()
            .guests
            .nodes
            .values()
            .all(|node| node.healthy && node.ready)
    );
    halts
}

#[tokio::test(start_paused = true)]
async fn schedules_on_several_clusters_break_one_node_at_most_and_converge() {
    let start = Lab::fleet(3).build().await.freezer()();
    let seeds = seeds::chosen("0..8,62,105,141,158,193");
    seeds::run_each(seeds, async |seed| run(&start, seed).await).await;
}
