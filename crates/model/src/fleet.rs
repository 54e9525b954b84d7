//! What each worker's last plan tells the others, so that a change reaches one cluster after
//! another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Scope;
use kedge_base::Time;

#[derive(Debug, Clone, Default)]
pub struct Fleet(pub BTreeMap<Scope, Standing>);

/// Before any worker has looked.
pub static UNREAD_FLEET: Fleet = Fleet(BTreeMap::new());

#[derive(Debug, Clone, Default)]
pub struct Standing {
    /// It was planned from the present commit and orders.
    pub is_current: bool,
    /// For a Proxmox, those of the clusters that have left Git.
    pub trials: Vec<Trial>,
    /// Why its nodes may have trials that are not listed.
    pub unread_nodes: Option<String>,
    /// The same for its components.
    pub unread_components: Option<String>,
    /// What keeps its own changes from moving.
    pub stalled: Option<String>,
    /// Only for a cluster that another comes after.
    pub stage: Option<StageStanding>,
}

/// A node or a component that has a change, or is about to get it, and has not been seen healthy
/// with it. The journal stores these.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    pub cluster: String,
    /// Such as `node demo-cp1`.
    pub object: String,
    /// None stands for anything that Git wants of the cluster.
    pub subjects: Option<BTreeSet<String>>,
    pub state: TrialState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TrialState {
    /// It begins as soon as the other clusters have been read.
    Next,
    /// Nothing like it in its cluster has shown that the change is good.
    First,
    Later,
    /// A component's last operation did not end well, and its next has yet to begin.
    Retry,
    /// With the time by which a resume knows the halt.
    Halted(Time),
}

/// In a claim, or beside an unverified config: what the node is being given.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrialMark {
    /// A digest of each version and field. None if they are too many, or were not recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subjects: Option<BTreeSet<String>>,
    /// A node like it in its cluster was healthy with the change already.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub proven: bool,
    /// Its new image waits for another cluster, and is no part of this claim.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keeps_image: bool,
}

impl TrialMark {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone)]
pub struct StageStanding {
    pub soak: SoakRecord,
    /// When the record was made, by the wall clock. It only tells when a soak will end.
    pub at: Time,
    /// The same by the steady clock, if the cluster was healthy then.
    pub healthy_at: Option<Time>,
    /// Why it vouches for nothing now.
    pub trouble: Option<String>,
    /// For how long it has run each file that it runs, by path.
    pub soaked: BTreeMap<String, Duration>,
}

/// Lengths of time, and never instants, so that no clock can shorten a soak.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SoakRecord {
    /// By a file's revision.
    pub milliseconds: BTreeMap<String, u64>,
    /// For each node, a digest of its boot id and of when it became Ready. Another one shows
    /// trouble that came and went unseen.
    pub boots: BTreeMap<String, String>,
    /// The nodes' own clocks, in seconds, which measure the time between two runs of `apply`.
    pub uptimes: BTreeMap<String, u64>,
    pub heartbeats: BTreeMap<String, u64>,
}

/// What the journal keeps of a cluster's part in the fleet. Losing it makes no soak shorter.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FleetRecord {
    /// The revision of each file when the whole cluster last ran it, by path.
    pub taken: BTreeMap<String, String>,
    /// For when their marks cannot be read, or are gone.
    pub trials: Vec<Trial>,
    /// A digest of the versions and files that Git wanted at those trials.
    pub wanted: String,
    pub soak: SoakRecord,
}

impl FleetRecord {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Standing {
    /// Whether another cluster might now decide otherwise. It knows itself when a soak ends.
    pub fn differs_from(&self, other: &Self) -> bool {
        let stages_differ = match (&self.stage, &other.stage) {
            (Some(one), Some(other)) => {
                one.trouble != other.trouble || !one.soaked.keys().eq(other.soaked.keys())
            }
            (one, other) => one.is_some() != other.is_some(),
        };
        stages_differ
            || self.is_current != other.is_current
            || self.trials != other.trials
            || self.unread_nodes != other.unread_nodes
            || self.unread_components != other.unread_components
            || self.stalled != other.stalled
    }
}
