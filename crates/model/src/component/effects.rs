//! What a step would do that needs consent.

use std::collections::BTreeSet;

use super::ObjectId;

/// An object of a kind that has no namespace has an empty one here.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    /// The volume claims, volumes, namespaces and CRDs that would be deleted, and whatever a
    /// rollback would delete of what was taken over.
    pub lost: BTreeSet<ObjectId>,
    /// Someone else's objects that would be changed or deleted.
    pub foreign: BTreeSet<ObjectId>,
}

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.lost.is_empty() && self.foreign.is_empty()
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.lost.is_superset(&other.lost) && self.foreign.is_superset(&other.foreign)
    }

    pub fn add(&mut self, other: &Self) {
        self.lost.extend(other.lost.iter().cloned());
        self.foreign.extend(other.foreign.iter().cloned());
    }

    pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.add(part);
        }
        sum
    }
}

/// What installing Git's release would do.
#[derive(Debug, Clone, Default)]
pub enum Forecast {
    /// No install is due, or helm has yet to answer.
    #[default]
    Pending,
    Known(Effects),
    /// Helm refuses the chart with these values, in this cluster.
    Refused(String),
    /// The chart, helm or Kubernetes was out of reach, this often in a row.
    Unavailable {
        why: String,
        failures: u32,
    },
}
