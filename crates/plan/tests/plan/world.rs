//! Everything that a plan is made from, and the planner and the guard run on it.

use std::collections::BTreeMap;
use std::time::Duration;

use kedge_base::Time;
use kedge_guard::{GuardInput, Observation, Refusal};
use kedge_model::{
    Cause, Change, ChangeKey, ChangeProgress, Desired, Fleet, LiveSdn, Observed, Plan, PlanContext,
    RunOptions, Scope, SharedState, SnapshotHistory, Step, StepError, StepErrorKind, SyncRecord,
    Tree, Waiting,
};
use kedge_sops::Keys;
use serde_json::{Value, json};

use crate::live;

pub const CLUSTER: &str = "demo";
pub const PROXMOX: &str = "lab";

pub struct World {
    /// The site's files, by path.
    git: Value,
    pub desired: Desired,
    /// Its `vms` also has the plain ones.
    pub observed: Observed,
    pub sdn: LiveSdn,
    pub options: RunOptions,
    pub record: SyncRecord,
    pub fleet: Fleet,
    progress: BTreeMap<ChangeKey, ChangeProgress>,
    pub reconfigured: Option<Time>,
    pub unhealthy_since: Option<Time>,
    pub now: Time,
}

/// A change, and the scope whose plan lists it.
pub struct Planned {
    scope: Scope,
    pub change: Change,
}

impl World {
    /// Three control planes, two workers and two plain VMs, all healthy and equal to Git.
    pub fn healthy() -> Self {
        let node = |role, number: u32, host| json!({"role": role, "ip": format!("192.0.2.{number}"), "vmid": 100 + number, "host": host});
        let plain = |vmid| json!({"vmid": vmid, "template": 9000, "storage": "ceph", "host": "pve1", "memory": 1024});
        Self::running(json!({
            "kedge.yaml": {"format": 1, "site": "home", "proxmox": {PROXMOX: {
                "endpoints": ["pve1.lab.example"],
                "token": {"secret": "proxmox.token"},
                "vms": {"dns1": plain(201), "dns2": plain(202)},
            }}},
            "clusters/demo.yaml": {
                "talos": {"version": "v1.12.5", "contract": "v1.12"},
                "kubernetes": {"version": "1.34.1"},
                "network": {"bridge": "vmbr0", "subnet": "192.0.2.0/24", "gateway": "192.0.2.1", "vip": "192.0.2.10"},
                "vm": {"template": 9000, "storage": "ceph", "memory": 4096},
                "nodes": {
                    "cp1": node("controlplane", 11, "pve1"),
                    "cp2": node("controlplane", 12, "pve2"),
                    "cp3": node("controlplane", 13, "pve3"),
                    "w1": node("worker", 21, "pve1"),
                    "w2": node("worker", 22, "pve2"),
                },
            },
        }))
    }

    fn running(git: Value) -> Self {
        let desired = load(&git);
        Self {
            observed: live::equal_to(&desired),
            git,
            desired,
            sdn: LiveSdn::default(),
            options: RunOptions::default(),
            record: SyncRecord::default(),
            fleet: Fleet::default(),
            progress: BTreeMap::new(),
            reconfigured: None,
            unhealthy_since: None,
            // A Wednesday.
            now: "2026-01-07T12:00:00Z".parse().unwrap(),
        }
    }

    /// Makes the live state equal to Git again.
    pub fn converge(&mut self) {
        self.observed = live::equal_to(&self.desired);
    }

    /// A JSON merge patch of the files, by path.
    pub fn commit_files(&mut self, patch: Value) {
        json_patch::merge(&mut self.git, &patch);
        self.desired = load(&self.git);
        live::match_with(&mut self.observed, &self.desired);
    }

    pub fn commit(&mut self, cluster: Value) {
        self.commit_files(json!({"clusters/demo.yaml": cluster}));
    }

    pub fn commit_proxmox(&mut self, proxmox: Value) {
        self.commit_files(json!({"kedge.yaml": {"proxmox": {PROXMOX: proxmox}}}));
    }

    /// Plans once, and lets time pass with each change waiting for what it waits for now.
    pub fn wait(&mut self, span: Duration) {
        for change in self.plans().into_iter().flat_map(|(_, plan)| plan.changes) {
            let now = self.now;
            let progress = self.progress_of(&change);
            progress.waiting = change
                .wait()
                .map(|wait| Waiting::after(progress.waiting, wait, now));
        }
        self.now += span;
    }

    /// The last step of a change has failed.
    pub fn fail(&mut self, change: &str, kind: StepErrorKind, reason: &str) {
        let change = self.planned(change).unwrap().change;
        self.progress_of(&change).step_error = Some(StepError {
            kind,
            reason: reason.into(),
        });
    }

    /// A step of a change has just ended.
    pub fn end_step(&mut self, change: &str) {
        let change = self.planned(change).unwrap().change;
        self.progress_of(&change).stepped = Some(self.now);
    }

    /// Whether a step of a change is running.
    pub fn set_under_way(&mut self, change: &str, under_way: bool) {
        let change = self.planned(change).unwrap().change;
        self.progress_of(&change).under_way = under_way;
    }

    fn progress_of(&mut self, change: &Change) -> &mut ChangeProgress {
        self.progress
            .entry(change.key())
            .or_insert(ChangeProgress::new(self.now, Cause::Commit))
    }

    pub fn plans(&self) -> Vec<(Scope, Plan)> {
        let flapping = BTreeMap::new();
        let context = PlanContext {
            now: self.now,
            steady: self.now,
            commit: None,
            options: &self.options,
            record: &self.record,
            progress: &self.progress,
            flapping: &flapping,
            fleet: &self.fleet,
            reconfigured: self.reconfigured,
            unhealthy_since: self.unhealthy_since,
            busy_since: &BTreeMap::new(),
            snapshots: SnapshotHistory {
                newest: None,
                newest_scheduled: Some(self.now),
            },
            was_bootstrapped: false,
        };
        let shared = kedge_plan::shared(
            &self.desired,
            &self.desired.proxmox[PROXMOX],
            &self.shared_state(),
            context,
        );
        let mut plans = Vec::new();
        if let Some((name, cluster)) = self.desired.clusters.get_key_value(CLUSTER) {
            let plan = kedge_plan::cluster(&self.desired, cluster, &self.observed, context);
            plans.push((Scope::Cluster(name.clone()), plan));
        }
        plans.push((Scope::Proxmox(PROXMOX.into()), shared));
        plans
    }

    fn shared_state(&self) -> SharedState {
        let proxmox = &self.desired.proxmox[PROXMOX];
        SharedState {
            proxmox_state: self.observed.proxmox_state.clone(),
            vms: proxmox
                .vms
                .iter()
                .map(|guest| (guest.vmid, self.observed.vms[&guest.vmid].clone()))
                .collect(),
            sdn: (!proxmox.sdn.0.is_empty()).then(|| Ok(self.sdn.clone())),
            ceph_pools: None,
            hidden_pools: BTreeMap::new(),
            slow_tasks: Vec::new(),
        }
    }

    /// `name` is its action and its object, as in "roll node cp1".
    pub fn planned(&self, name: &str) -> Option<Planned> {
        self.plans().into_iter().find_map(|(scope, plan)| {
            let change = plan
                .changes
                .into_iter()
                .find(|change| name_of(change) == name)?;
            Some(Planned { scope, change })
        })
    }

    /// Every change and finding, one to a line.
    pub fn describe(&self) -> String {
        let mut lines = Vec::new();
        for (_, plan) in self.plans() {
            lines.extend(
                plan.changes
                    .iter()
                    .map(|change| format!("{}: {}", name_of(change), next_of(change))),
            );
            lines.extend(
                plan.findings
                    .iter()
                    .map(|finding| format!("{}: {}", finding.object, finding.problem)),
            );
        }
        lines.join("\n")
    }

    pub fn step_of(&self, name: &str) -> Step {
        let step = self
            .planned(name)
            .and_then(|planned| planned.change.next.ok());
        step.unwrap_or_else(|| panic!("`{name}` has no step in:\n{}", self.describe()))
    }

    /// What the guard says of a step, which may have been planned in another world.
    pub fn ask_guard(&self, planned: &Planned) -> Result<(), Refusal> {
        let observation = match planned.scope {
            Scope::Cluster(_) => Observation::Cluster(Box::new(self.observed.clone())),
            Scope::Proxmox(_) => Observation::Shared(Box::new(self.shared_state())),
        };
        let situation = GuardInput {
            desired: &self.desired,
            scope: &planned.scope,
            observation: &observation,
            options: &self.options,
            now: self.now,
            was_bootstrapped: false,
        };
        let step = planned.change.next.as_ref().expect("only a step is judged");
        kedge_guard::check(situation, &planned.change, step).map(drop)
    }
}

fn name_of(change: &Change) -> String {
    format!("{} {}", change.action, change.object)
}

/// Its step, or what it waits for.
pub fn next_of(change: &Change) -> String {
    match &change.next {
        Ok(step) => step.to_string(),
        Err(wait) => format!("waits: {wait}"),
    }
}

/// Without a key, so a placeholder stands for the secrets bundle.
fn load(git: &Value) -> Desired {
    let mut tree = Tree::default();
    tree.insert(
        "secrets/demo.sops.yaml",
        include_str!("../../../../examples/pair/secrets/pair.sops.yaml"),
    );
    tree.insert(
        "secrets/secrets.sops.yaml",
        include_str!("../../../../examples/pair/secrets/secrets.sops.yaml"),
    );
    for (path, content) in git.as_object().unwrap() {
        tree.insert(
            path,
            content
                .as_str()
                .map_or_else(|| content.to_string(), String::from),
        );
    }
    match kedge_spec::validate(&tree, &Keys::default()) {
        Ok(validated) => validated.outline.unwrap(),
        Err(problems) => panic!("{problems}"),
    }
}

#[test]
fn a_healthy_site_has_an_empty_plan() {
    assert_eq!(World::healthy().describe(), "");
}
