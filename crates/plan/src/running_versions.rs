//! The versions that a cluster runs, beside those that Git wants.

use std::collections::BTreeSet;

use kedge_model::{Version, VersionSummary};

use crate::versions;
use crate::view::ClusterView;

pub fn of(view: &ClusterView) -> Vec<VersionSummary> {
    let summary = |name: &str, wanted: &Version, running: BTreeSet<Version>| VersionSummary {
        name: name.to_owned(),
        wanted: wanted.to_string(),
        running: running.iter().map(Version::to_string).collect(),
    };
    let images = view.managed_nodes().filter_map(|node| node.talos());
    let talos = images.map(|talos| talos.image.version.clone()).collect();
    let programs = versions::programs(view).into_iter();
    let kubernetes = programs.map(|program| program.version).collect();
    let mut summaries = vec![
        summary("Talos", &view.cluster.talos, talos),
        summary("Kubernetes", &view.cluster.kubernetes, kubernetes),
    ];
    for component in &view.cluster.components {
        let Some(release) = &component.release else {
            continue;
        };
        let live = (view.observed.components.get(&component.name))
            .and_then(|live| live.as_ref().ok()?.release.as_ref())
            .filter(|live| live.is_installed());
        let wanted = release.version.to_string();
        let running = live.map(|live| {
            if release.version.is(&live.version) {
                wanted.clone()
            } else {
                live.version.clone()
            }
        });
        summaries.push(VersionSummary {
            name: component.name.clone(),
            wanted,
            running: Vec::from_iter(running),
        });
    }
    summaries
}
