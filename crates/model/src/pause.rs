//! The pauses that people have asked for, which all the daemons of a site share.

use std::collections::{BTreeMap, BTreeSet};

use kedge_base::Time;
use serde::{Deserialize, Serialize};

use crate::Scope;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    /// Also tells it from an earlier pause of the same thing.
    pub since: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pauses {
    pub site: Option<Pause>,
    pub clusters: BTreeMap<String, Pause>,
}

impl Pauses {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn covers(&self, scope: &Scope) -> bool {
        self.site.is_some()
            || matches!(scope, Scope::Cluster(name) if self.clusters.contains_key(name))
    }

    /// Sets or ends the pause of one cluster, or of the site.
    pub fn set(&mut self, cluster: Option<&str>, pause: Option<Pause>) {
        match (cluster, pause) {
            (None, pause) => self.site = pause,
            (Some(name), Some(pause)) => drop(self.clusters.insert(name.to_owned(), pause)),
            (Some(name), None) => drop(self.clusters.remove(name)),
        }
    }

    pub fn get(&self, cluster: Option<&str>) -> Option<&Pause> {
        match cluster {
            None => self.site.as_ref(),
            Some(name) => self.clusters.get(name),
        }
    }

    /// Each with its cluster, and the site's first.
    pub fn iter(&self) -> impl Iterator<Item = (Option<&str>, &Pause)> {
        let site = self.site.iter().map(|pause| (None, pause));
        let clusters = self.clusters.iter();
        site.chain(clusters.map(|(name, pause)| (Some(name.as_str()), pause)))
    }

    /// Takes in what was changed elsewhere since both sides had `base`. Where both have changed
    /// the same thing a pause wins, so a resume ends only the pause that its author saw.
    pub fn merge(&mut self, base: &Self, theirs: &Self) {
        let changed = base.iter().chain(theirs.iter()).map(|(cluster, _)| cluster);
        for cluster in BTreeSet::from_iter(changed) {
            let (base, theirs) = (base.get(cluster), theirs.get(cluster));
            if theirs != base && (theirs.is_some() || self.get(cluster) == base) {
                self.set(cluster, theirs.cloned());
            }
        }
    }
}

/// The pauses as a lease holds them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedPauses {
    /// Rises with each change, which tells a restored copy from a resume.
    pub revision: u64,
    pub pauses: Pauses,
}

/// A daemon's own pauses, and what it last saw in each Proxmox's lease.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedPauses {
    pub own: Pauses,
    pub seen: BTreeMap<String, RecordedPauses>,
}

impl SharedPauses {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
