//! `policy.after`: the clusters that a cluster comes after.

use std::collections::{BTreeMap, BTreeSet};

use super::{Diagnostics, Files, Source};
use kedge_model::Cluster;

const KEY: [&str; 2] = ["policy", "after"];

/// Gives the names, if each is another cluster's.
pub fn read(after: &[String], source: &Source, diagnostics: &mut Diagnostics) -> Vec<String> {
    let known: Vec<_> = source.files.cluster_files().map(|(name, _)| name).collect();
    for name in after.iter().filter(|name| !known.contains(name)) {
        let problem = source.problem(&KEY, format!("the site has no cluster `{name}`"));
        diagnostics.add(problem.suggest(name, known.iter().map(String::as_str)));
    }
    if after.is_empty() && source.at(&["policy", "soak"]).is_some() {
        let problem = source.problem(&["policy", "soak"], "there is no cluster to soak in");
        diagnostics.add(problem.hint("name the earlier stages, as in `after: [staging]`"));
    }
    after.to_vec()
}

/// `paths` has each cluster's file. A cycle is reported at the first of its names.
pub fn refuse_cycles(
    clusters: &BTreeMap<String, Cluster>,
    paths: &BTreeMap<String, String>,
    files: &Files,
    diagnostics: &mut Diagnostics,
) {
    for name in clusters.keys() {
        let mut cycle = vec![name.as_str()];
        if leads_back(clusters, &mut cycle, &mut BTreeSet::new())
            && let Ok(source) = Source::open(files, &paths[name])
        {
            let message = format!("there is a cycle: {} → {name}", cycle.join(" → "));
            let problem = source.problem(&KEY, message);
            diagnostics.add(problem.hint("remove one of these from an `after`"));
        }
    }
}

/// Extends `walk` through later names until its start would be next, if it can.
fn leads_back<'a>(
    clusters: &'a BTreeMap<String, Cluster>,
    walk: &mut Vec<&'a str>,
    seen: &mut BTreeSet<&'a str>,
) -> bool {
    let start = walk[0];
    let last = walk.last().and_then(|name| clusters.get(*name));
    for next in last.iter().flat_map(|cluster| &cluster.policy.after) {
        if next == start {
            return true;
        }
        if next.as_str() > start && seen.insert(next) {
            walk.push(next);
            if leads_back(clusters, walk, seen) {
                return true;
            }
            walk.pop();
        }
    }
    false
}
