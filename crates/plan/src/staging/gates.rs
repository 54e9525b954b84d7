//! What must hold in the other clusters before a change begins in this one.

use kedge_model::{Cluster, Desired, Layer, OtherCluster, Scope, Standing, Trial, TrialState};

use super::candidate::{self, Candidate};
use super::subject::Subject;
use super::{files, trials};
use crate::node::ManagedNode;
use crate::view::ClusterView;

pub struct Gates<'a> {
    desired: &'a Desired,
    view: &'a ClusterView<'a>,
    /// Of the clusters that have left Git.
    abandoned: Vec<Trial>,
}

impl<'a> Gates<'a> {
    pub fn new(desired: &'a Desired, view: &'a ClusterView<'a>) -> Self {
        let mut gates = Self {
            desired,
            view,
            abandoned: Vec::new(),
        };
        let elsewhere = gates.other_proxmoxes().filter_map(|(_, standing)| standing);
        let mut abandoned: Vec<_> = elsewhere.flat_map(|it| it.trials.clone()).collect();
        abandoned.extend(trials::abandoned(desired, &view.observed.proxmox_state));
        gates.abandoned = abandoned;
        gates
    }

    /// The reason that lasts longest comes first.
    pub fn check_may_begin(
        &self,
        candidate: &Candidate,
        node: Option<&ManagedNode>,
    ) -> Result<(), OtherCluster> {
        // A restore rebuilds one cluster, and looks at no other.
        if self.view.context.options.restore {
            return Ok(());
        }
        let mut subjects: Vec<_> = candidate.subjects.iter().map(|it| (it.key(), it)).collect();
        subjects.retain(|(_, subject)| !self.is_own_field(subject));
        // What a node is on trial for has reached it already.
        match node.and_then(candidate::recorded).map(|it| it.subjects) {
            Some(Some(keys)) => subjects.retain(|(_, it)| !keys.contains(&it.field_key())),
            Some(None) if candidate.is_repair => subjects.clear(),
            _ => {}
        }
        self.check_none_has_halted(&subjects)?;
        if !candidate.is_repair {
            self.check_stages_have_run(candidate)?;
        }
        if !candidate.is_proven {
            self.check_none_goes_first(candidate, &subjects)?;
        }
        self.check_others_are_read(candidate, &subjects)
    }

    fn check_none_has_halted(&self, subjects: &[(String, &Subject)]) -> Result<(), OtherCluster> {
        for (other, _, trial) in self.trials() {
            if matches!(trial.state, TrialState::Halted(_))
                && let Some(subject) = self.shared(subjects, trial, Some(other))
            {
                return Err(OtherCluster::Halted {
                    cluster: trial.cluster.clone(),
                    object: trial.object.clone(),
                    subject,
                });
            }
        }
        for trial in &self.abandoned {
            if let TrialState::Halted(at) = trial.state
                && !self.view.context.options.lifted.contains(&at)
                && let Some(subject) = self.shared(subjects, trial, None)
            {
                return Err(OtherCluster::Abandoned {
                    cluster: trial.cluster.clone(),
                    object: trial.object.clone(),
                    subject,
                    at,
                });
            }
        }
        Ok(())
    }

    /// A stage that lacks a file passes the question on to those before it.
    fn check_stages_have_run(&self, candidate: &Candidate) -> Result<(), OtherCluster> {
        let mut waits = Vec::new();
        for path in &candidate.files {
            if files::is_taken(self.view, path) {
                continue;
            }
            let uses = |stage: &Cluster| stage.files.contains_key(path);
            for stage in self.desired.stages_before(self.view.cluster, uses) {
                if uses(stage) {
                    waits.extend(self.check_has_soaked(stage, path).err());
                }
            }
        }
        let longest = waits
            .into_iter()
            .max_by_key(|wait| (wait.until().is_none(), wait.until()));
        longest.map_or(Ok(()), Err)
    }

    fn check_has_soaked(&self, stage: &Cluster, path: &str) -> Result<(), OtherCluster> {
        let cluster = stage.name.clone();
        let standing = self.standing(stage).filter(|standing| standing.is_current);
        let Some((standing, seen)) = standing.and_then(|it| Some((it, it.stage.as_ref()?))) else {
            return Err(OtherCluster::NotRead(cluster));
        };
        let file = path.to_owned();
        let soak = self.view.cluster.policy.soak;
        if let Some(why) = seen.trouble.clone() {
            return Err(OtherCluster::Troubled {
                cluster,
                file,
                soak,
                why,
            });
        }
        match seen.soaked.get(path) {
            Some(soaked) if *soaked >= soak => Ok(()),
            Some(soaked) => Err(OtherCluster::Soaking {
                cluster,
                file,
                soak,
                until: super::soak::end(seen.at, soak - *soaked),
            }),
            None => Err(OtherCluster::NotRun {
                cluster,
                file,
                soak,
                stalled: standing.stalled.clone(),
            }),
        }
    }

    /// Of two that would begin together, the earlier stage does, or else the first by name.
    fn check_none_goes_first(
        &self,
        candidate: &Candidate,
        subjects: &[(String, &Subject)],
    ) -> Result<(), OtherCluster> {
        let order = |cluster| self.desired.stage_order(cluster);
        for (other, standing, trial) in self.trials() {
            let is_ahead = match trial.state {
                TrialState::First => true,
                TrialState::Next => order(other) < order(self.view.cluster),
                TrialState::Retry => !candidate.is_retry || order(other) < order(self.view.cluster),
                TrialState::Later | TrialState::Halted(_) => false,
            };
            if is_ahead && let Some(subject) = self.shared(subjects, trial, Some(other)) {
                return Err(OtherCluster::GoesFirst {
                    cluster: trial.cluster.clone(),
                    object: trial.object.clone(),
                    subject,
                    stalled: standing.stalled.clone(),
                });
            }
        }
        Ok(())
    }

    /// A cluster that cannot be read may have halted. That matters unless kedge only observes it,
    /// or the change has shown here that it is good.
    fn check_others_are_read(
        &self,
        candidate: &Candidate,
        subjects: &[(String, &Subject)],
    ) -> Result<(), OtherCluster> {
        let mut outcome = Ok(());
        for other in self.others() {
            let mut shared = (subjects.iter().map(|(_, subject)| *subject))
                .filter(|subject| subject.may_reach(self.view.cluster, other));
            let Some(subject) = shared.next() else {
                continue;
            };
            let Some(standing) = self.standing(other).filter(|it| it.is_current) else {
                outcome = outcome.and(Err(OtherCluster::NotRead(other.name.clone())));
                continue;
            };
            let (unread, layer) = if subject.is_of_a_component() {
                (&standing.unread_components, Layer::Components)
            } else {
                (&standing.unread_nodes, Layer::Talos)
            };
            if let Some(why) = unread
                && !candidate.is_proven
                && !candidate.is_repair
                && !other.policy.observe_only_layers.contains(&layer)
            {
                return Err(OtherCluster::Unreadable {
                    cluster: other.name.clone(),
                    subject: subject.to_string(),
                    why: why.clone(),
                });
            }
        }
        match self.unread_proxmox() {
            Some(name) if !subjects.is_empty() => {
                outcome.and(Err(OtherCluster::ProxmoxNotRead(name.clone())))
            }
            _ => outcome,
        }
    }

    /// Only files that no other cluster uses set it, so it is shared only if its value is.
    fn is_own_field(&self, subject: &Subject) -> bool {
        let Subject::Config(field) = subject else {
            return false;
        };
        let files = self.view.cluster.files.iter();
        let mut setters = files.filter(|(_, file)| file.sets(field)).peekable();
        setters.peek().is_some()
            && setters.all(|(path, _)| self.others().all(|other| !other.files.contains_key(path)))
    }

    /// One that may hold the VMs of a cluster that has left Git, and has yet to tell.
    fn unread_proxmox(&self) -> Option<&'a String> {
        let has_left = |scope: &Scope| matches!(scope, Scope::Cluster(name) if !self.desired.clusters.contains_key(name));
        let has_one_left = self.view.context.fleet.0.keys().any(has_left);
        self.other_proxmoxes()
            .find(|(_, standing)| standing.is_none_or(|it| has_one_left && !it.is_current))
            .map(|(name, _)| name)
    }

    /// The first of these subjects that a trial is about.
    fn shared(
        &self,
        subjects: &[(String, &Subject)],
        trial: &Trial,
        other: Option<&Cluster>,
    ) -> Option<String> {
        let is_on_trial = |(key, subject): &&(String, &Subject)| match &trial.subjects {
            Some(keys) => keys.contains(key),
            None => {
                !subject.is_of_a_component()
                    && other.is_none_or(|other| subject.may_reach(self.view.cluster, other))
            }
        };
        let (_, subject) = subjects.iter().find(is_on_trial)?;
        Some(subject.to_string())
    }

    fn others(&self) -> impl Iterator<Item = &'a Cluster> {
        let clusters = self.desired.clusters.values();
        clusters.filter(|other| other.name != self.view.cluster.name)
    }

    fn other_proxmoxes(&self) -> impl Iterator<Item = (&'a String, Option<&'a Standing>)> {
        let own = self.view.cluster.proxmox.as_ref().map(|it| &it.name);
        let fleet = self.view.context.fleet;
        let names = self.desired.proxmox.keys();
        names
            .filter(move |name| Some(*name) != own)
            .map(|name| (name, fleet.0.get(&Scope::Proxmox(name.clone()))))
    }

    fn standing(&self, cluster: &Cluster) -> Option<&'a Standing> {
        let scope = Scope::Cluster(cluster.name.clone());
        self.view.context.fleet.0.get(&scope)
    }

    fn trials(&self) -> impl Iterator<Item = (&'a Cluster, &'a Standing, &'a Trial)> {
        self.others()
            .filter_map(|other| Some((other, self.standing(other)?)))
            .flat_map(|(other, standing)| {
                let trials = standing.trials.iter();
                trials.map(move |trial| (other, standing, trial))
            })
    }
}
