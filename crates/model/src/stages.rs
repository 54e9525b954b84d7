//! The order that `policy.after` puts clusters in.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{Cluster, Desired};

impl Desired {
    /// The clusters that this one comes after, directly or not. What is behind one that `stops`
    /// the search is left out.
    pub fn stages_before<'a>(
        &'a self,
        cluster: &'a Cluster,
        stops: impl Fn(&Cluster) -> bool,
    ) -> Vec<&'a Cluster> {
        let mut stages = Vec::new();
        let mut seen = BTreeSet::new();
        let mut names: Vec<_> = cluster.policy.after.iter().rev().collect();
        while let Some(name) = names.pop() {
            if let Some(stage) = self.clusters.get(name)
                && seen.insert(name)
            {
                stages.push(stage);
                if !stops(stage) {
                    names.extend(stage.policy.after.iter().rev());
                }
            }
        }
        stages
    }

    /// Sorts earlier stages first, and otherwise by name.
    pub fn stage_order<'a>(&'a self, cluster: &'a Cluster) -> (usize, &'a str) {
        (self.stages_before(cluster, |_| false).len(), &cluster.name)
    }

    /// The longest soak that is asked of a cluster. None unless another comes after it.
    pub fn longest_soak_in(&self, stage: &Cluster) -> Option<Duration> {
        let comes_after = |later: &&Cluster| {
            let stages = self.stages_before(later, |_| false);
            stages.iter().any(|earlier| earlier.name == stage.name)
        };
        let later = self.clusters.values().filter(comes_after);
        later.map(|later| later.policy.soak).max()
    }
}
