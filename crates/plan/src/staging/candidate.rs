//! Each change that would give a node or a component something new, as the gates see it.

use kedge_model::{Component, Feed, NodeSpec, Object, TrialMark};

use super::files::{self, Paths};
use super::subject::{self, Subject, Subjects};
use crate::components::staging::ComponentState;
use crate::diff::{ConfigDiff, NodeDiff};
use crate::node::ManagedNode;
use crate::versions;
use crate::view::ClusterView;

/// A VM's description holds 8 KiB.
const MOST_SUBJECTS_IN_A_MARK: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct Candidate {
    pub subjects: Subjects,
    /// Those that it may come from, and that an earlier stage must have run.
    pub files: Paths,
    /// Something like it in its own cluster is healthy with the change already.
    pub is_proven: bool,
    /// It mends what is broken, and so waits only for what is known to be on trial.
    pub is_repair: bool,
    /// It is on trial itself, as `TrialState::Retry`.
    pub is_retry: bool,
}

/// Git wants what it wanted when the object was last in sync, so this is drift or a revert.
pub fn is_no_change(view: &ClusterView, object: &Object, target: &str) -> bool {
    let last_synced = view.context.record.last_synced.get(&object.to_string());
    last_synced.is_some_and(|synced| synced == target)
}

/// What a node's mark says that it is being given.
pub fn recorded(node: &ManagedNode) -> Option<TrialMark> {
    let claim = node.mark.claim.as_ref().filter(|it| !it.is_for_removal());
    let of_claim = claim.map(|claim| &claim.trial);
    let of_config = node.mark.unverified.as_ref().map(|it| &it.trial);
    let trials = of_claim.into_iter().chain(of_config).cloned();
    trials.reduce(|one, other| TrialMark {
        subjects: (one.subjects.zip(other.subjects)).map(|(one, other)| &one | &other),
        proven: one.proven && other.proven,
        ..one
    })
}

impl Candidate {
    /// What the node's mark is to say, on top of what it has not been seen healthy with yet.
    pub fn mark(&self, node: &ManagedNode, keeps_image: bool) -> TrialMark {
        let earlier = recorded(node);
        let mut subjects = Some(subject::keys(&self.subjects));
        if let Some(earlier) = &earlier {
            subjects = (subjects.zip(earlier.subjects.as_ref())).map(|(new, old)| &new | old);
        }
        TrialMark {
            subjects: subjects.filter(|subjects| subjects.len() <= MOST_SUBJECTS_IN_A_MARK),
            proven: self.is_proven && earlier.is_none_or(|earlier| earlier.proven),
            keeps_image,
        }
    }

    pub fn of_kubernetes(view: &ClusterView) -> Option<Self> {
        let wanted = &view.cluster.kubernetes;
        let programs = versions::programs(view);
        if *wanted == versions::last_reached(view)
            || programs.iter().all(|program| program.version == *wanted)
        {
            return None;
        }
        Some(Self {
            subjects: [Subject::Kubernetes(wanted.clone())].into(),
            files: files::behind(view, &Feed::Kubernetes),
            // Once it has begun, it has had its turn.
            is_proven: programs.iter().any(|program| program.version == *wanted),
            ..Self::default()
        })
    }

    pub fn of_contract(view: &ClusterView) -> Option<Self> {
        let is_due = view
            .declared()
            .any(|(_, node)| node.mark.contract != view.cluster.contract);
        is_due.then(|| Self {
            files: files::behind(view, &Feed::Contract),
            ..Self::default()
        })
    }

    pub fn of_component(
        view: &ClusterView,
        component: &Component,
        state: &ComponentState,
    ) -> Option<Self> {
        let name = &component.name;
        let object = Object::Component(name.clone());
        if state.is_under_way || is_no_change(view, &object, &component.target) {
            return None;
        }
        let files = files::behind_component(view, name, state);
        let mut subjects = Subjects::new();
        subjects.extend(Subject::of_chart(component).filter(|_| state.is_version_due));
        let own = format!("values-{}.", view.cluster.name);
        let is_common = |path: &String| {
            let feeds = &view.cluster.files[path].feeds;
            feeds.contains(&Feed::Values(name.clone()))
                && !path.contains(&own)
                && !files::is_taken(view, path)
        };
        if state.are_objects_due || files.iter().any(is_common) {
            subjects.insert(Subject::Component(name.clone()));
        }
        let is_part_of_a_build =
            state.is_new && (!view.has_cni || files.iter().all(|it| files::is_taken(view, it)));
        let is_broken = state.has_failed && state.unhealthy.is_some();
        Some(Self {
            subjects,
            files,
            is_proven: is_part_of_a_build,
            is_repair: is_part_of_a_build || is_broken,
            is_retry: state.is_unsettled,
        })
    }
}

/// The nodes of a cluster, with what is due on each.
pub struct Nodes<'a> {
    view: &'a ClusterView<'a>,
    /// Those that are healthy and at rest.
    witnesses: Vec<(&'a NodeSpec, Subjects)>,
}

impl<'a> Nodes<'a> {
    pub fn of(view: &'a ClusterView<'a>, diffs: &[NodeDiff<'a>]) -> Self {
        let mut witnesses = Vec::new();
        // A site of one cluster lists no files, and needs no proof.
        for diff in diffs.iter().filter(|_| !view.cluster.files.is_empty()) {
            let node = &diff.node;
            if node.mark.joined
                && node.mark.contract == view.cluster.contract
                && !files::is_in_rollout(node)
                && view.confirmed_health(node).is_ok()
            {
                witnesses.push((diff.spec, all_due(diff)));
            }
        }
        Self { view, witnesses }
    }

    /// Another image is a repair only for a node that an image may have broken.
    pub fn image(&self, diff: &NodeDiff) -> Candidate {
        let files = match diff.pending_image {
            Some(_) => files::behind_image(self.view, diff),
            None => Paths::new(),
        };
        let mut image = self.candidate(diff, subject::of_image(diff), files);
        image.is_repair &= diff.pending_image.is_none() || has_new_image(&diff.node);
        image
    }

    /// A node's turn brings all that is due on it.
    pub fn roll(&self, diff: &NodeDiff, keeps_image: bool) -> Candidate {
        let mut rest = self.config(diff, diff.config.as_ref());
        rest.subjects.extend(subject::of_hardware(diff));
        if keeps_image {
            return self.candidate(diff, rest.subjects, rest.files);
        }
        let image = self.image(diff);
        Candidate {
            is_repair: image.is_repair,
            ..self.candidate(
                diff,
                &rest.subjects | &image.subjects,
                &rest.files | &image.files,
            )
        }
    }

    pub fn config(&self, diff: &NodeDiff, config: Option<&ConfigDiff>) -> Candidate {
        let fields = subject::config_fields(config);
        let feed = Feed::Config(diff.spec.name.clone());
        let files = files::behind_fields(self.view, &feed, &fields);
        self.candidate(diff, subject::of_config(&fields), files)
    }

    fn candidate(&self, diff: &NodeDiff, subjects: Subjects, files: Paths) -> Candidate {
        let view = self.view;
        let node = &diff.node;
        if !node.has_joined() || is_no_change(view, &node.object(), &view.target(diff.spec)) {
            return Candidate::default();
        }
        let is_repair = files::is_in_rollout(node) && view.is_known_unhealthy(node);
        let proves = |(peer, due): &(&NodeSpec, Subjects)| {
            peer.role == diff.spec.role
                && due.is_disjoint(&subjects)
                && (subjects.iter()).all(|subject| self.has_too(peer, diff.spec, subject))
        };
        Candidate {
            is_proven: !is_repair && self.witnesses.iter().any(proves),
            subjects,
            files,
            is_repair,
            is_retry: false,
        }
    }

    /// Whether Git gives `peer` what it gives `node`.
    fn has_too(&self, peer: &NodeSpec, node: &NodeSpec, subject: &Subject) -> bool {
        match subject {
            Subject::Schematic(_) => peer.schematic == node.schematic,
            Subject::Config(_) | Subject::Value { .. } => {
                let patches =
                    |spec: &NodeSpec| files::behind(self.view, &Feed::Config(spec.name.clone()));
                patches(node).is_subset(&patches(peer))
            }
            Subject::Vm { field, .. } => {
                let (key, part) = field.split_once('.').unwrap_or((field, ""));
                let value = |spec: &NodeSpec| {
                    let setting = spec.vm.as_ref()?.settings.get(key);
                    Some(setting.and_then(|it| it.get(part)).map(String::from))
                };
                value(peer) == value(node)
            }
            _ => true,
        }
    }
}

pub fn all_due(diff: &NodeDiff) -> Subjects {
    let mut subjects = subject::of_image(diff);
    subjects.extend(subject::of_hardware(diff));
    subjects.extend(subject::of_config(&subject::config_fields(
        diff.config.as_ref(),
    )));
    subjects
}

/// Its claim has written an image to it, or may have.
pub fn has_new_image(node: &ManagedNode) -> bool {
    let running = node.talos().map(|talos| &talos.image.version);
    node.mark.claim.as_ref().is_some_and(|claim| {
        claim.installed.is_some()
            || claim.attempt.as_ref().is_some_and(|it| it.image.is_some())
            || claim.from.as_ref() != running
    })
}
