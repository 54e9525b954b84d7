//! What is under a chart's `crds/`. Helm keeps no account of it, so kedge does.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{LiveObject, ObjectId};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CrdPolicy {
    #[default]
    Upgrade,
    Install,
    Skip,
}

impl fmt::Display for CrdPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Upgrade => "upgrade",
            Self::Install => "install",
            Self::Skip => "skip",
        })
    }
}

#[derive(Debug, Clone, Default)]
pub struct LiveCrds {
    /// Empty while the mark's record holds, since the chart is not fetched then. One that is not
    /// this chart's to update is compared only for being there.
    pub objects: Vec<LiveObject>,
    /// What to record, if they are as they should be.
    pub record: Option<CrdRecord>,
    /// Why the chart's could not be had.
    pub unread: Option<String>,
}

/// The CRDs as they were when they last equalled the chart's, so that drift shows without the
/// chart.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CrdRecord {
    /// A salted digest of the release and the policy. Empty from the first write of an update.
    pub inputs: String,
    pub objects: Vec<RecordedCrd>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedCrd {
    #[serde(flatten)]
    pub id: ObjectId,
    /// None if it only has to exist.
    pub digest: Option<String>,
}

pub fn crd_versions(crd: &Value) -> impl Iterator<Item = &Value> {
    crd["spec"]["versions"].as_array().into_iter().flatten()
}

/// Whether a CRD has every version of another, and in each every field.
pub fn crd_covers(crd: &Value, other: &Value) -> bool {
    crd_versions(other).all(|theirs| {
        crd_versions(crd).any(|own| {
            own["name"] == theirs["name"]
                && schema_covers(
                    &own["schema"]["openAPIV3Schema"],
                    &theirs["schema"]["openAPIV3Schema"],
                )
        })
    })
}

fn schema_covers(own: &Value, theirs: &Value) -> bool {
    if !theirs.is_object() {
        return true;
    }
    let mut properties = theirs["properties"].as_object().into_iter().flatten();
    own.is_object()
        && properties.all(|(name, schema)| schema_covers(&own["properties"][name], schema))
        && ["items", "additionalProperties"]
            .iter()
            .all(|key| schema_covers(&own[key], &theirs[key]))
}
