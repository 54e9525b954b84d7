//! What is on trial in a cluster: by its marks and, where those are unreadable or gone, by the
//! journal.

use std::collections::{BTreeMap, BTreeSet};

use kedge_base::Time;
use kedge_model::{
    Cluster, Desired, Mark, Object, ProxmoxState, Trial, TrialMark, TrialState, digest,
};

use super::candidate::{self, all_due, is_no_change};
use super::files::is_in_rollout;
use super::subject::{self, Subject};
use crate::components::staging::ComponentState;
use crate::diff::NodeDiff;
use crate::guest::VmStatus;
use crate::node::ManagedNode;
use crate::versions;
use crate::view::ClusterView;

pub struct Trials<'a> {
    pub view: &'a ClusterView<'a>,
    pub diffs: &'a [NodeDiff<'a>],
    pub components: &'a BTreeMap<&'a str, ComponentState>,
}

impl Trials<'_> {
    pub fn list(&self) -> Vec<Trial> {
        let view = self.view;
        let mut trials = Vec::new();
        trials.extend(view.managed_nodes().filter_map(|node| self.of_node(&node)));
        trials.extend(self.of_kubernetes());
        trials.extend(self.of_components());
        for remembered in &view.context.record.carried.fleet.trials {
            let present = trials.iter_mut().find(|it| it.object == remembered.object);
            match (present, self.lasting_halt(remembered)) {
                // Any commit lifts a node's halt, and only some mend the node.
                (Some(present), Some(at)) if !matches!(present.state, TrialState::Halted(_)) => {
                    present.state = TrialState::Halted(at);
                }
                (Some(_), _) => {}
                (None, _) if self.is_unread(remembered) => trials.push(remembered.clone()),
                (None, Some(at))
                    if view.context.record.carried.fleet.wanted == wanted(view.cluster) =>
                {
                    trials.push(Trial {
                        state: TrialState::Halted(at),
                        ..remembered.clone()
                    });
                }
                (None, _) => {}
            }
        }
        trials
    }

    fn trial(
        &self,
        object: Object,
        subjects: Option<BTreeSet<String>>,
        state: TrialState,
    ) -> Trial {
        Trial {
            cluster: self.view.cluster.name.clone(),
            object: object.to_string(),
            subjects,
            state,
        }
    }

    fn of_node(&self, node: &ManagedNode) -> Option<Trial> {
        let view = self.view;
        if !is_in_rollout(node) || !node.has_joined() {
            return None;
        }
        let diff = self.diffs.iter().find(|diff| diff.node.is(node));
        let halt = view.standing_halt(node).map(|halt| halt.at);
        let mut recorded = match candidate::recorded(node) {
            Some(recorded) => recorded,
            // One of `policy.checks` has halted the rollout before this node's turn.
            None => TrialMark {
                subjects: Some(subject::keys(&all_due(diff.filter(|_| halt.is_some())?))),
                ..TrialMark::default()
            },
        };
        if diff.is_some_and(|diff| is_no_change(view, &node.object(), &view.target(diff.spec))) {
            return None;
        }
        // It is also the first to get another value for a field that it is on trial for.
        if let Some((diff, keys)) = diff.zip(recorded.subjects.as_mut()) {
            let mut due = all_due(diff);
            due.retain(|subject| keys.contains(&subject.field_key()));
            keys.extend(subject::keys(&due));
        }
        let state = match halt {
            Some(at) => TrialState::Halted(at),
            None if recorded.proven && node.mark.halt.is_none() => TrialState::Later,
            None => TrialState::First,
        };
        Some(self.trial(node.object(), recorded.subjects, state))
    }

    /// It is on trial until a whole node runs it, and again while any node is unhealthy.
    fn of_kubernetes(&self) -> Option<Trial> {
        let view = self.view;
        let wanted = &view.cluster.kubernetes;
        if !versions::is_upgrade_under_way(view) || *wanted == versions::last_reached(view) {
            return None;
        }
        let is_upgraded = |node: ManagedNode| {
            node.kube
                .is_some_and(|it| it.kubelet.as_ref() == Some(wanted))
        };
        let is_well =
            |node: ManagedNode| !node.has_joined() || view.confirmed_health(&node).is_ok();
        let state = match view
            .managed_nodes()
            .find_map(|node| view.standing_halt(&node))
        {
            Some(halt) => TrialState::Halted(halt.at),
            None if view.managed_nodes().any(is_upgraded) && view.managed_nodes().all(is_well) => {
                TrialState::Later
            }
            None => TrialState::First,
        };
        let begun = view
            .managed_nodes()
            .filter_map(|node| node.mark.upgrading_to.clone());
        let subjects = begun.map(|version| Subject::Kubernetes(version).key());
        Some(self.trial(Object::Kubernetes, Some(subjects.collect()), state))
    }

    fn of_components(&self) -> Vec<Trial> {
        let mut trials = Vec::new();
        for component in &self.view.cluster.components {
            let object = Object::Component(component.name.clone());
            if let Some(state) = self.components.get(component.name.as_str())
                && state.is_unsettled
                && !is_no_change(self.view, &object, &component.target)
            {
                let mut subjects = vec![Subject::Component(component.name.clone())];
                subjects.extend(Subject::of_chart(component));
                let state = match state.halted {
                    Some(at) => TrialState::Halted(at),
                    None if state.is_under_way => TrialState::First,
                    None => TrialState::Retry,
                };
                trials.push(self.trial(object, Some(subject::keys(&subjects)), state));
            }
        }
        trials
    }

    fn is_unread(&self, trial: &Trial) -> bool {
        let view = self.view;
        let is_its = |object: Object| object.to_string() == trial.object;
        let has_unread_vm = view.nodes.iter().any(|(spec, status)| {
            matches!(status, VmStatus::Unreadable)
                && (is_its(Object::Node(spec.name.clone())) || is_its(Object::Kubernetes))
        });
        let is_unread_component = view.cluster.components.iter().any(|component| {
            !self.components.contains_key(component.name.as_str())
                && is_its(Object::Component(component.name.clone()))
        });
        has_unread_vm || is_unread_component
    }

    /// A node's halt outlasts its mark, until a person resumes or the node is healthy as Git has
    /// it.
    fn lasting_halt(&self, trial: &Trial) -> Option<Time> {
        let view = self.view;
        let name = trial.object.strip_prefix("node ")?;
        let broken = view.broken_node.as_ref().filter(|it| it.node == name);
        let at = match trial.state {
            TrialState::Halted(at) => at,
            _ => broken?.at,
        };
        let is_over = |diff: &NodeDiff| {
            let node = &diff.node;
            let is_well = node.mark.joined && !view.is_known_unhealthy(node);
            is_well && (is_in_rollout(node) || all_due(diff).is_empty())
        };
        let diff = self.diffs.iter().find(|diff| diff.spec.name == name);
        (!diff.is_some_and(is_over) && !view.context.options.lifted.contains(&at)).then_some(at)
    }
}

/// Changes with any version or file that goes into the nodes.
pub fn wanted(cluster: &Cluster) -> String {
    let files = cluster
        .files
        .iter()
        .filter(|(path, _)| !path.starts_with("k8s/"));
    digest(files.map(|(_, file)| &file.revision))
}

/// Nobody will see these nodes healthy, so each counts as halted.
pub fn abandoned(desired: &Desired, proxmox_state: &ProxmoxState) -> Vec<Trial> {
    let trial = |mark: &Mark| {
        let claim = mark.claim.as_ref().filter(|it| !it.is_for_removal());
        let recorded =
            (claim.map(|claim| &claim.trial)).or(mark.unverified.as_ref().map(|it| &it.trial));
        let subjects = match (recorded, &mark.upgrading_to) {
            (Some(recorded), _) => recorded.subjects.clone(),
            (None, Some(version)) => Some([Subject::Kubernetes(version.clone()).key()].into()),
            (None, None) => return None,
        };
        // Without a halt, anything that stays the same will do for a resume to name it by.
        let by_vmid = Time::from_timestamp(mark.vmid?.into(), 0)?;
        Some(Trial {
            cluster: mark.cluster.clone(),
            object: Object::Node(mark.node.clone()).to_string(),
            subjects,
            state: TrialState::Halted(mark.halt.as_ref().map_or(by_vmid, |halt| halt.at)),
        })
    };
    let marks = (proxmox_state.undeclared_vms.iter()).filter_map(|vm| vm.mark.as_ref());
    marks
        .filter(|mark| !desired.clusters.contains_key(&mark.cluster))
        .filter_map(trial)
        .collect()
}
