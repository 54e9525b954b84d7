//! Which files a difference comes from, and which files a cluster runs.

use std::collections::{BTreeMap, BTreeSet};

use kedge_model::{Feed, Field, InputFile, Leaf, Seen};

use super::subject;
use crate::bootstrap::EtcdState;
use crate::components::staging::ComponentState;
use crate::diff::NodeDiff;
use crate::node::ManagedNode;
use crate::versions;
use crate::view::ClusterView;

pub type Paths = BTreeSet<String>;

fn feeding<'a>(
    view: &ClusterView<'a>,
    feed: &Feed,
) -> impl Iterator<Item = (&'a String, &'a InputFile)> {
    let files = view.cluster.files.iter();
    files.filter(move |(_, file)| file.feeds.contains(feed))
}

pub fn behind(view: &ClusterView, feed: &Feed) -> Paths {
    feeding(view, feed).map(|(path, _)| path.clone()).collect()
}

/// A value that no file accounts for may have been taken out of any of them.
pub fn behind_fields(view: &ClusterView, feed: &Feed, fields: &[Field]) -> Paths {
    if fields.is_empty() {
        return Paths::new();
    }
    let is_accounted_for = |field: &Field| {
        let gives = |leaf: &Leaf| {
            leaf.is_at(&field.name)
                && (!leaf.is_merged || field.new.as_ref().is_some_and(|new| leaf.has(new)))
        };
        field.new.is_some() && feeding(view, feed).any(|(_, file)| file.leaves.iter().any(gives))
    };
    let is_any_suspect = !fields.iter().all(is_accounted_for);
    let taken = &view.context.record.carried.fleet.taken;
    let is_suspect = |(path, file): &(&String, &InputFile)| {
        is_any_suspect
            || fields.iter().any(|field| file.sets(&field.name))
            || taken.get(*path).is_some_and(|old| *old != file.revision)
    };
    let suspects = feeding(view, feed).filter(is_suspect);
    suspects.map(|(path, _)| path.clone()).collect()
}

/// By what runs, so also where kedge leaves the upgrade to another tool.
pub fn behind_image(view: &ClusterView, diff: &NodeDiff) -> Paths {
    let mut paths = Paths::new();
    let Some(talos) = diff.node.talos() else {
        return paths;
    };
    if talos.image.version != view.cluster.talos {
        paths.extend(behind(view, &Feed::Talos));
    }
    if let Some((running, wanted)) =
        (talos.image.schematic.as_ref()).zip(diff.spec.schematic.as_ref())
        && *running != wanted.id
    {
        paths.extend(behind(view, &Feed::Schematic(diff.spec.name.clone())));
    }
    if diff.pending_image.is_some() && paths.is_empty() {
        paths.extend(behind(view, &Feed::Schematic(diff.spec.name.clone())));
    }
    paths
}

pub fn behind_component(view: &ClusterView, name: &str, state: &ComponentState) -> Paths {
    let mut paths = behind_fields(view, &Feed::Values(name.to_owned()), &state.due_values);
    if state.is_version_due {
        paths.extend(behind(view, &Feed::ChartVersion(name.to_owned())));
    }
    if state.are_objects_due {
        paths.extend(behind(view, &Feed::Objects(name.to_owned())));
    }
    paths
}

/// A rollout is at work on it, or has halted there.
pub fn is_in_rollout(node: &ManagedNode) -> bool {
    node.mark.claim.is_some() || node.mark.unverified.is_some() || node.mark.halt.is_some()
}

/// How far a cluster has got with its files.
#[derive(Default)]
pub struct Uptake {
    /// All that they go into has them, and is at rest.
    pub running: Paths,
    /// Something is known to run another version than these give.
    pub outdated: Paths,
}

impl Uptake {
    pub fn of(
        view: &ClusterView,
        diffs: &[NodeDiff],
        components: &BTreeMap<&str, ComponentState>,
    ) -> Self {
        let cluster = view.cluster;
        let mut outdated = Paths::new();
        let mut doubtful = Paths::new();
        let mut settled = BTreeSet::new();
        // What a patch puts into the bootstrap manifests comes last.
        let has_manifests = match &view.observed.manifests {
            Seen::Known(manifests) => crate::manifests::own(view, manifests).next().is_none(),
            Seen::Absent => true,
            Seen::Unknown(_) => false,
        };
        let mut settled_nodes = 0;
        for diff @ NodeDiff { spec, node, .. } in diffs {
            outdated.extend(behind_image(view, diff));
            let config = Feed::Config(spec.name.clone());
            let fields = subject::config_fields(diff.config.as_ref());
            doubtful.extend(behind_fields(view, &config, &fields));
            let has_contract = node.mark.contract == cluster.contract;
            if !has_contract {
                outdated.extend(behind(view, &Feed::Contract));
            }
            if node.mark.joined && node.talos().is_some() && !is_in_rollout(node) {
                settled_nodes += 1;
                settled.insert(Feed::Schematic(spec.name.clone()));
                settled.extend((has_contract && has_manifests).then_some(config));
            }
        }
        let programs = versions::programs(view);
        if programs.iter().any(|it| it.version != cluster.kubernetes) {
            outdated.extend(behind(view, &Feed::Kubernetes));
        }
        if settled_nodes == cluster.nodes.len() {
            settled.insert(Feed::Talos);
            let has_configs = diffs.iter().all(|diff| diff.config.is_none());
            settled.extend(has_configs.then_some(Feed::Contract));
            settled.extend((!versions::is_upgrade_under_way(view)).then_some(Feed::Kubernetes));
        }
        for (name, state) in components {
            doubtful.extend(behind_component(view, name, state));
            if state.is_version_due {
                outdated.extend(behind(view, &Feed::ChartVersion((*name).to_owned())));
            }
            if !state.is_unsettled {
                let feeds = [Feed::ChartVersion, Feed::Values, Feed::Objects];
                settled.extend(feeds.map(|feed| feed((*name).to_owned())));
            }
        }
        let runs = |(path, file): &(&String, &InputFile)| {
            !outdated.contains(*path) && !doubtful.contains(*path) && file.feeds.is_subset(&settled)
        };
        let running = cluster.files.iter().filter(runs);
        Self {
            running: running.map(|(path, _)| path.clone()).collect(),
            outdated,
        }
    }

    /// The revision of each file that the cluster last ran. A new cluster is built as Git has it.
    pub fn taken(&self, view: &ClusterView) -> BTreeMap<String, String> {
        let is_new =
            view.etcd_state == EtcdState::NotBootstrapped && view.unreadable_vm().is_none();
        let before = &view.context.record.carried.fleet.taken;
        let mut taken = BTreeMap::new();
        for (path, file) in &view.cluster.files {
            if is_new || self.running.contains(path) {
                taken.insert(path.clone(), file.revision.clone());
            } else if let Some(revision) = before.get(path) {
                taken.insert(path.clone(), revision.clone());
            }
        }
        taken
    }
}

/// The cluster has run the file as it is now, so it is no change.
pub fn is_taken(view: &ClusterView, path: &str) -> bool {
    let taken = view.context.record.carried.fleet.taken.get(path);
    taken.is_some_and(|revision| *revision == view.cluster.files[path].revision)
}
