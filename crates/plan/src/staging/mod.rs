//! Takes a change through the site one cluster after another.
//!
//! Two rules hold a change back (`gates.rs`). Whatever clusters share goes to the first node of one
//! of them at a time, and to no node while one has halted on it. And what comes from a file that an
//! earlier stage uses too waits until that stage has run it for the soak.
//!
//! Clusters know of each other only through the `Standing` that each plan ends with.

mod candidate;
mod files;
mod gates;
mod soak;
pub mod standing;
mod subject;
pub mod trials;

use std::collections::{BTreeMap, BTreeSet};

use candidate::{Candidate, Nodes};
use files::Uptake;
use gates::Gates;
use kedge_model::{
    Action, Blocker, Change, ChangeKey, ComponentAction, Desired, MarkStep, Object, OtherCluster,
    Plan, Progress, Step, Trial, TrialMark, TrialState, Wait,
};
use trials::Trials;

use crate::components::staging as components;
use crate::diff::NodeDiff;
use crate::node::ManagedNode;
use crate::view::ClusterView;

/// Worked out before the changes are planned, so that one which waits lets the others by.
#[derive(Default)]
pub struct Staging {
    candidates: BTreeMap<ChangeKey, Candidate>,
    holds: BTreeMap<ChangeKey, OtherCluster>,
    /// The nodes that are rolled without their new image.
    keep_images: BTreeSet<String>,
    /// The changes that would begin, had the other clusters been read.
    next_in_line: BTreeSet<ChangeKey>,
    trials: Vec<Trial>,
    uptake: Uptake,
    is_compared: bool,
    unread_component: Option<String>,
    unhealthy_component: Option<String>,
}

impl Staging {
    /// Without `diffs`, only the marks are looked at. An image that has to wait is taken out of the
    /// diff of a node that has other reasons to reboot.
    pub fn of<'a>(
        desired: &Desired,
        view: &ClusterView<'a>,
        diffs: Option<&mut [NodeDiff<'a>]>,
    ) -> Self {
        let mut staging = Self {
            is_compared: diffs.is_some(),
            ..Self::default()
        };
        let diffs = diffs.unwrap_or_default();
        let gates = Gates::new(desired, view);
        let mut states = BTreeMap::new();
        for component in &view.cluster.components {
            let name = &component.name;
            let Some(state) = components::state(view, component) else {
                staging.unread_component.get_or_insert_with(|| name.clone());
                continue;
            };
            if let Some(why) = &state.unhealthy
                && !state.is_new
                && !state.is_under_way
                && !state.are_objects_due
            {
                staging.unhealthy_component = Some(format!("in its component {name}, {why}"));
            }
            let key = (Object::Component(name.clone()), Action::Upgrade);
            staging.ask(
                &gates,
                key,
                Candidate::of_component(view, component, &state),
            );
            states.insert(name.as_str(), state);
        }
        let key = (Object::Kubernetes, Action::Upgrade);
        staging.ask(&gates, key, Candidate::of_kubernetes(view));
        let key = (Object::Cluster(view.cluster.name.clone()), Action::Update);
        staging.ask(&gates, key, Candidate::of_contract(view));
        staging.ask_for_nodes(view, &gates, diffs);

        if desired.clusters.len() > 1 {
            staging.uptake = Uptake::of(view, diffs, &states);
            let trials = Trials {
                view,
                diffs,
                components: &states,
            };
            staging.trials = trials.list();
            staging.end_trials_that_wait(view);
        }
        for diff in diffs {
            if staging.keep_images.contains(&diff.spec.name) {
                diff.pending_image = None;
                diff.wanted_image = diff.node.talos().map(|talos| talos.image.clone());
            }
        }
        staging
    }

    fn ask(&mut self, gates: &Gates, key: ChangeKey, candidate: Option<Candidate>) {
        let Some(candidate) = candidate else { return };
        if let Err(wait) = gates.check_may_begin(&candidate, None) {
            self.holds.insert(key.clone(), wait);
        }
        self.candidates.insert(key, candidate);
    }

    fn ask_for_nodes(&mut self, view: &ClusterView, gates: &Gates, diffs: &[NodeDiff]) {
        let nodes = Nodes::of(view, diffs);
        // A short wait holds the later nodes with the same change too, which keeps their order.
        let mut short_waits = BTreeMap::new();
        for diff in diffs {
            let node = &diff.node;
            let claim = node.mark.claim.as_ref();
            let mut candidates = Vec::new();
            let mut keeps_image = false;
            if let Some(claim) = claim.filter(|claim| claim.target == view.target(diff.spec)) {
                keeps_image = claim.trial.keeps_image;
            } else if claim.is_some() || diff.needs_reboot() {
                keeps_image = goes_without_its_image(gates, &nodes, diff);
                candidates.push((Action::Roll, nodes.roll(diff, keeps_image)));
            }
            if keeps_image {
                self.keep_images.insert(diff.spec.name.clone());
            }
            if claim.is_none() && diff.config_without_reboot().is_some() {
                let config = nodes.config(diff, diff.config_without_reboot());
                candidates.push((Action::Update, config));
            }
            for (action, candidate) in candidates {
                let key = (node.object(), action);
                let mut subjects = candidate.subjects.iter().map(|it| (action, it.clone()));
                let mut wait = gates.check_may_begin(&candidate, Some(node)).err();
                if let Some(wait) = wait.as_ref().filter(|wait| !wait.is_lasting()) {
                    short_waits.extend(subjects.map(|subject| (subject, wait.clone())));
                } else if wait.is_none() && !files::is_in_rollout(node) {
                    wait = subjects.find_map(|subject| short_waits.get(&subject).cloned());
                }
                self.holds.extend(wait.map(|wait| (key.clone(), wait)));
                self.candidates.insert(key, candidate);
            }
        }
    }

    /// What waits for another cluster must not keep that one waiting, unless it is a broken node.
    fn end_trials_that_wait(&mut self, view: &ClusterView) {
        let nodes = view
            .managed_nodes()
            .filter(|node| node.mark.claim.is_some() && view.confirmed_health(node).is_ok());
        let components = view.cluster.components.iter();
        let waiting: BTreeSet<_> = (nodes.map(|node| (node.object(), Action::Roll)))
            .chain(components.map(|it| (Object::Component(it.name.clone()), Action::Upgrade)))
            .filter(|(object, action)| self.holds_for_long(object, *action))
            .map(|(object, _)| object.to_string())
            .collect();
        self.trials.retain(|trial| {
            !waiting.contains(&trial.object) || matches!(trial.state, TrialState::Halted(_))
        });
    }

    pub fn holds(&self, node: &ManagedNode, action: Action) -> bool {
        self.holds.contains_key(&(node.object(), action))
    }

    pub fn holds_for_long(&self, object: &Object, action: Action) -> bool {
        let wait = self.holds.get(&(object.clone(), action));
        wait.is_some_and(OtherCluster::is_lasting)
    }

    /// What goes into the claim, or beside the unverified config.
    pub fn mark(&self, node: &ManagedNode, action: Action) -> TrialMark {
        let keeps_image = action == Action::Roll && self.keep_images.contains(node.name());
        match self.candidates.get(&(node.object(), action)) {
            Some(candidate) => candidate.mark(node, keeps_image),
            // It goes on with what its claim was for.
            None => Candidate {
                is_proven: true,
                ..Candidate::default()
            }
            .mark(node, keeps_image),
        }
    }

    /// Comes after consent: what only a person can end is the more useful thing to say.
    pub fn enforce(&mut self, plan: &mut Plan) {
        let comes_first = [
            Blocker::Operator,
            Blocker::Approval,
            Blocker::Paused,
            Blocker::Observing,
        ];
        for change in &mut plan.changes {
            let key = key_of(change);
            let Some(wait) = self.holds.get(&key).filter(|_| gives_something_new(change)) else {
                continue;
            };
            if change.blocker().is_some_and(|it| comes_first.contains(&it)) {
                continue;
            }
            if let OtherCluster::Abandoned { at, .. } = wait {
                plan.halts.insert(*at);
            }
            if change.next.is_ok() && wait.is_for_a_read() {
                self.next_in_line.insert(key);
            }
            change.next = Err(wait.clone().into());
            change.phase = change.phase.map(|_| crate::rollout::QUEUED);
        }
    }
}

/// Its new image has to wait, and something else that takes it down does not.
fn goes_without_its_image(gates: &Gates, nodes: &Nodes, diff: &NodeDiff) -> bool {
    let node = &diff.node;
    let has_other_work = node.mark.claim.is_some()
        || diff.needs_power_cycle()
        || diff.disk_growth.is_some()
        || diff.config_for_reboot().is_some();
    if diff.pending_image.is_none() || !has_other_work || candidate::has_new_image(node) {
        return false;
    }
    let waits_long = |candidate| {
        let outcome = gates.check_may_begin(&candidate, Some(node));
        outcome.is_err_and(|wait| wait.is_lasting())
    };
    waits_long(nodes.image(diff)) && !waits_long(nodes.roll(diff, true))
}

/// A component has one candidate, whatever its change is called.
fn key_of(change: &Change) -> ChangeKey {
    match (&change.object, change.action) {
        (Object::Component(_), Action::Create | Action::Update) => {
            (change.object.clone(), Action::Upgrade)
        }
        _ => change.key(),
    }
}

/// Whether a change's next step, now or after its wait, gives its object something new. What is
/// under way is watched, halted, mended and rolled back whatever the other clusters do.
fn gives_something_new(change: &Change) -> bool {
    match (&change.object, &change.next) {
        (Object::Node(_), _) => {
            matches!(change.phase, Some("queued" | "configuring" | "superseded"))
        }
        (_, Err(Wait::Progress(progress))) => *progress == Progress::LastPodSettling,
        (Object::Kubernetes, Ok(Step::Mark(step))) => matches!(step, MarkStep::Record { .. }),
        (Object::Kubernetes, _) => !change.approval.as_ref().is_some_and(|it| it.skips_window),
        (_, Ok(Step::Component(step))) => matches!(
            step.action,
            ComponentAction::Apply(_) | ComponentAction::Install(..)
        ),
        _ => true,
    }
}
