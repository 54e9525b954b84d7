//! The files that a cluster is made from, which tell what it shares with an earlier stage.

use std::collections::BTreeSet;

use crate::Private;

/// One file, as one cluster uses it.
#[derive(Debug, Clone)]
pub struct InputFile {
    /// A digest of what it means, salted with the cluster's bundle.
    pub revision: String,
    pub feeds: BTreeSet<Feed>,
    /// For a patch, or a chart's values.
    pub leaves: Private<Vec<Leaf>>,
}

/// What a file goes into, with the node's or the component's name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feed {
    Talos,
    Kubernetes,
    Contract,
    Schematic(String),
    Config(String),
    ChartVersion(String),
    Values(String),
    /// A component's plain objects, and which chart it has.
    Objects(String),
}

/// A value that a file sets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Leaf {
    /// Of its document. None for v1alpha1, and for a chart's values.
    pub kind: Option<String>,
    /// Joined by dots, without list positions.
    pub keys: String,
    /// Of the value as a diff would show it. Each cluster would otherwise hold a copy of the file.
    pub digest: String,
    /// It is a list that other files can add to.
    pub is_merged: bool,
}

impl Leaf {
    pub fn has(&self, value: &str) -> bool {
        self.digest == crate::digest([value])
    }

    /// `path` is as a diff has it, without list positions.
    pub fn is_at(&self, path: &str) -> bool {
        let Some(kind) = &self.kind else {
            return path == self.keys;
        };
        // A document's name, which may hold dots, is between the two.
        path.strip_prefix(kind.as_str())
            .and_then(|rest| rest.strip_suffix(self.keys.as_str()))
            .is_some_and(|name| name == "." || (name.starts_with('/') && name.ends_with('.')))
    }
}

impl InputFile {
    pub fn sets(&self, path: &str) -> bool {
        self.leaves.iter().any(|leaf| leaf.is_at(path))
    }
}
