//! What kedge keeps of a component in its cluster. These are stored formats, so fields only get
//! added.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Component, CrdRecord, FieldPath, Manage, ObjectId};
use crate::{Action, Impact};
use kedge_base::Time;

/// The description of a revision whose helm was killed.
pub const INTERRUPTED: &str = "Interrupted, and unlocked by kedge";

/// In a ConfigMap of its own, since a component need not have a release, and a release can be
/// uninstalled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ComponentMark {
    pub format: u32,
    pub site: String,
    pub namespace: String,
    pub has_release: bool,
    /// Plain objects, each listed before it is made.
    pub objects: Vec<InventoryEntry>,
    /// Salted digests of the manifests that have been applied as Git now has them.
    pub applied: BTreeSet<String>,
    pub after: Vec<String>,
    /// The values that come, or once came, from encrypted files.
    pub hidden: BTreeSet<FieldPath>,
    /// The last target that was in place and ready.
    pub settled: Option<String>,
    pub let_go: bool,
    #[serde(rename = "effort")]
    pub operation: Option<Operation>,
    /// It has had a value from an encrypted file. Old revisions and ReplicaSets keep that, so this
    /// is never unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub had_secrets: bool,
    /// As an operation's `named`, for the removal under way.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removing: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub crds: Option<CrdRecord>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InventoryEntry {
    #[serde(flatten)]
    pub id: ObjectId,
    pub late: bool,
    /// Whether it has ever held a secret. None if that is not known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret: Option<bool>,
}

/// A change from its first write until the component is ready.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    pub target: String,
    pub action: Action,
    pub impact: Impact,
    /// A disruptive one closes the cluster's queue, but never for longer than this.
    pub until: Time,
    /// The revision that helm's latest run was to make.
    pub revision: Option<u32>,
    pub runs: u32,
    /// The revision to roll back to, until that has been done.
    pub back_to: Option<u32>,
    pub failure: Option<Failure>,
    /// Salted digests of the effects that the plan has named. They keep the change's id while its
    /// steps shorten the list, and are no consent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub named: BTreeSet<String>,
    /// How often helm was not run because the plan's render was out of date.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stale_renders: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    pub at: Time,
    pub commit: Option<String>,
    /// The reason has passed a `Redactor`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub redacted: bool,
    /// A salted digest of what else in Git may have been the cause. A change of it earns a new try.
    #[serde(default, skip_serializing_if = "is_default")]
    pub surroundings: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ComponentMark {
    /// A mark without `had_secrets` may still show that there were some.
    pub fn tells_of_secrets(&self) -> bool {
        let is_in_doubt = |kept: &InventoryEntry| kept.id.kind == "Secret" && kept.secret.is_none();
        self.had_secrets || !self.hidden.is_empty() || self.objects.iter().any(is_in_doubt)
    }

    /// Whether the component is another tool's by now, given what Git says of it.
    pub fn is_let_go(&self, component: Option<&Component>) -> bool {
        let is_done = self.settled.is_some() && self.operation.is_none();
        component.map_or(self.let_go, |component| {
            component.manage == Manage::Once && is_done
        })
    }

    pub fn closes_queue(&self, now: Time) -> bool {
        self.operation.as_ref().is_some_and(|operation| {
            operation.impact > Impact::Safe
                && now < operation.until
                && (operation.failure.is_none() || operation.back_to.is_some())
        })
    }
}

/// Labels on a revision. Helm copies them to later revisions, whoever makes those.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReleaseMark {
    pub site: String,
    /// The revision that they were written for.
    pub revision: u32,
    pub inputs: String,
    /// The digest of a chart from Git.
    pub content: Option<String>,
}

const LABELS: [&str; 4] = [
    "kedge/site",
    "kedge/revision",
    "kedge/inputs",
    "kedge/content",
];
const NO_CONTENT: &str = "none";

impl ReleaseMark {
    pub fn labels(&self) -> impl Iterator<Item = (&'static str, String)> {
        let content = self.content.as_deref().unwrap_or(NO_CONTENT).to_owned();
        LABELS.into_iter().zip([
            self.site.clone(),
            self.revision.to_string(),
            self.inputs.clone(),
            content,
        ])
    }

    pub fn from_labels(labels: &BTreeMap<String, String>) -> Option<Self> {
        let [site, revision, inputs, content] = LABELS.map(|key| labels.get(key).cloned());
        let content = content.filter(|content| content != NO_CONTENT);
        Some(Self {
            site: site?,
            revision: revision?.parse().ok()?,
            inputs: inputs?,
            content,
        })
    }
}
