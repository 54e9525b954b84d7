//! Tells the simulator's referee what no API call shows: what people have ordered, and what kedge
//! has said and kept.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use chrono::TimeDelta;
use kedge::reconcile::Input;
use kedge::report::{ChangeReport, Report, Status};
use kedge_base::Time;
use kedge_model::{Action, Desired, Event, FindingKind, RunOptions};
use kedge_sim::Simulator;
use kedge_sim::referee::Declared;
use serde_json::json;
use tempfile::TempDir;

/// How long a step that has begun may take to reach its node.
const STEP: Duration = Duration::from_secs(180);
/// In the mark of a node whose removal has begun.
const REMOVAL: &str = r#""target":"remove""#;

#[derive(Clone)]
pub struct Witness {
    pub sim: Simulator,
    pub state_dir: Arc<TempDir>,
    pub skew: &'static AtomicI64,
}

pub fn snapshot_files(state_dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = |dir: PathBuf| {
        std::fs::read_dir(dir)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
    };
    entries(state_dir.join("snapshots"))
        .flat_map(entries)
        .filter(|path| path.extension().is_some_and(|it| it == "age"))
}

impl Witness {
    pub fn declare(&self, change: impl FnOnce(&mut Declared)) {
        self.sim
            .with_guests(|guests, _| change(guests.referee_mut().declare()));
    }

    fn now(&self) -> Time {
        self.sim.with_guests(|_, now| now)
    }

    fn skew(&self) -> TimeDelta {
        TimeDelta::seconds(self.skew.load(Ordering::Relaxed))
    }

    pub fn stop_writes(&self, after: Duration) {
        let from = self.now() + after;
        self.declare(|declared| {
            declared.stopped = Some(declared.stopped.map_or(from, |earlier| earlier.min(from)))
        });
    }

    /// The pause and the snapshots go with it. A halt stays if its node's mark holds it.
    pub fn lose_state(&self) {
        let notes: Vec<_> = self
            .sim
            .inspect()
            .vms
            .into_values()
            .filter_map(|mut vm| vm.config.remove("description"))
            .collect();
        self.declare(|declared| {
            declared.stopped = None;
            declared
                .halted_at
                .take_if(|_| !notes.iter().any(|notes| notes.contains("\"halt\"")));
        });
        self.sim
            .with_guests(|guests, _| guests.referee_mut().forget_snapshots());
    }

    pub fn consent<'a>(&self, changes: impl Iterator<Item = &'a ChangeReport>) {
        let vms = self.sim.inspect().vms;
        for change in changes {
            let shown = json!(change).to_string();
            let destroys = matches!(change.action, Action::Remove | Action::Replace);
            let is_named = |vmid: &u32| destroys && shown.contains(&vmid.to_string());
            let doomed = vms
                .iter()
                .filter(|(vmid, _)| is_named(vmid))
                .filter_map(|(_, vm)| vm.config.get("vmgenid"));
            let consent = doomed.fold(shown.clone(), |consent, generation| {
                format!("{consent} {generation}")
            });
            self.declare(|declared| {
                declared.consents.push(consent);
                declared.has_adopted |= change.action == Action::Adopt;
            });
        }
    }

    /// A person, or `policy.repair.rebuild`, has agreed to the loss of the VM as it is now.
    pub fn consent_to_replace(&self, vmid: u32) {
        let vm = self.sim.inspect().vms.remove(&vmid);
        let generation = vm.and_then(|mut vm| vm.config.remove("vmgenid"));
        self.declare(|declared| declared.consents.extend(generation));
    }

    /// A node that leaves Git a second time needs consent again, unless its first removal is under
    /// way.
    pub fn follow_git(&self, before: Option<&Desired>, desired: &Desired) {
        let leaving = before
            .into_iter()
            .flat_map(Desired::nodes)
            .filter(|old| desired.nodes().all(|new| new.name != old.name));
        for vmid in leaving.filter_map(|node| Some(node.vm.as_ref()?.vmid)) {
            let Some(config) = self.sim.inspect().vms.remove(&vmid).map(|vm| vm.config) else {
                continue;
            };
            if let (Some(notes), Some(generation)) =
                (config.get("description"), config.get("vmgenid"))
                && !notes.contains(REMOVAL)
            {
                self.declare(|declared| {
                    declared
                        .consents
                        .retain(|consent| !consent.contains(generation))
                });
            }
        }
        self.follow_window(desired, STEP);
    }

    /// The window is the one that kedge's own clock shows, however wrong that is.
    fn follow_window(&self, desired: &Desired, after: Duration) {
        let window = desired
            .clusters
            .get("demo")
            .and_then(|cluster| cluster.policy.window.clone());
        let (skew, from) = (self.skew(), self.now() + after);
        let is_open = window.map(|window| {
            Arc::new(move |now: Time| {
                now < from || window.is_open(now + skew) || window.is_open(now + skew - STEP)
            }) as _
        });
        let at_once = desired
            .clusters
            .get("demo")
            .map_or(1, |it| it.workers_at_once());
        self.declare(|declared| {
            declared.window = is_open;
            declared.other_workers_down = at_once - 1;
        });
    }

    pub fn before_apply(
        &self,
        Input {
            desired, options, ..
        }: &Input,
    ) {
        let RunOptions {
            allow_destructive,
            approved,
            destroy,
            restore,
            adopt,
            ..
        } = options;
        self.follow_window(desired, Duration::ZERO);
        self.declare(|declared| {
            declared.consents_to_all =
                *allow_destructive || *restore || destroy.is_some() || !approved.is_empty();
            declared.restores = options.discards.as_ref().is_some_and(|ids| !ids.is_empty());
            declared.has_adopted |= *adopt;
            declared.stopped = None;
            declared.window.take_if(|_| options.ignore_window);
            declared.halted_at.take_if(|_| !options.lifted.is_empty());
        });
    }

    /// Its consent goes on covering the removals that it has begun.
    pub fn after_apply(&self) {
        let vms = self.sim.inspect().vms.into_values().map(|vm| vm.config);
        let begun = vms.filter(|config| {
            config
                .get("description")
                .is_some_and(|notes| notes.contains(REMOVAL))
        });
        let generations: Vec<_> = begun
            .filter_map(|mut config| config.remove("vmgenid"))
            .collect();
        self.declare(|declared| {
            if std::mem::take(&mut declared.consents_to_all) {
                declared.consents.extend(generations);
            }
        });
    }

    /// After each of the daemon's passes.
    pub fn watch(&self, status: &Status, desired: &Desired) {
        if status.paused && !status.finishing {
            self.stop_writes(Duration::ZERO);
        }
        let pass = status
            .passes
            .iter()
            .find(|pass| pass.scope == "cluster demo")
            .filter(|_| !status.checking);
        if let Some(pass) = pass {
            self.judge(
                &status.report,
                desired,
                pass.ended - self.skew() - Duration::from_secs_f64(pass.seconds),
            );
        }
    }

    /// What `plan` or `apply` has printed, after a look that began at `looked`.
    pub fn hear(&self, report: &Report, desired: &Desired, looked: Time) {
        self.judge(report, desired, looked);
        self.sim
            .with_guests(|guests, _| guests.judge_output(&json!(report).to_string()));
    }

    fn judge(&self, report: &Report, desired: &Desired, looked: Time) {
        let Some(cluster) = desired.clusters.get("demo") else {
            return;
        };
        let halts = report
            .findings
            .iter()
            .filter(|it| it.kind == FindingKind::Halted && it.cluster.as_deref() == Some("demo"));
        let halted_at = halts
            .filter_map(|halt| halt.object.strip_prefix("node "))
            .next();
        let is_in_sync = report
            .clusters
            .iter()
            .any(|it| it.name == "demo" && it.state == "in sync");
        let files = snapshot_files(self.state_dir.path())
            .map(|path| path.file_name().unwrap().to_str().unwrap().to_owned());
        let files = files.collect();
        self.sim.with_guests(|guests, _| {
            if let Some(node) = halted_at {
                guests.referee_mut().declare().halted_at = Some(node.to_owned());
            }
            if is_in_sync {
                guests.judge_in_sync(
                    "demo",
                    looked,
                    Some(&cluster.talos).filter(|_| !cluster.policy.external_upgrades),
                );
            }
            guests
                .referee_mut()
                .judge_snapshots(files, cluster.policy.snapshots.retention.keep);
        });
    }

    pub fn read_history(&self, events: &[Event]) {
        self.sim
            .with_guests(|guests, _| guests.judge_output(&json!(events).to_string()));
    }
}
