//! A cluster's base components: a Helm release each, and plain objects before and after it.

mod crds;
mod effects;
mod live;
mod mark;
mod reason;
mod secrets;
mod step;
mod takeover;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
pub use crds::{CrdPolicy, CrdRecord, LiveCrds, RecordedCrd, crd_covers, crd_versions};
pub use effects::{Effects, Forecast};
pub use live::{
    Contents, DiffResult, LiveComponent, LiveObject, LiveRelease, Mismatch, Prunable,
    is_passing_error,
};
pub use mark::{ComponentMark, Failure, INTERRUPTED, InventoryEntry, Operation, ReleaseMark};
pub use reason::{NEXT_CAUSE, list_causes};
use secrecy::SecretString;
pub use secrets::{Private, Redactor, Vocabulary};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
pub use step::{ComponentAction, ComponentStep};
pub use takeover::{FluxKind, ManagedBy, Takeover};
use url::Url;

#[derive(Debug, Clone)]
pub struct Component {
    /// Also the release's name.
    pub name: String,
    pub namespace: String,
    /// False if Git does not ask for the namespace, which is then made only for an object in it.
    pub needs_namespace: bool,
    pub release: Option<Release>,
    pub crds: CrdPolicy,
    /// Its namespace, its Secrets, and the manifests that the chart needs.
    pub early: Vec<Manifest>,
    /// The manifests that need the chart.
    pub late: Vec<Manifest>,
    pub after: Vec<String>,
    pub manage: Manage,
    pub timeout: Duration,
    pub ignore: Vec<Ignore>,
    /// Some value comes from an encrypted file. A chart can look up its Secrets, so those count too.
    pub has_secrets: bool,
    /// A salted digest of the release, the objects and the timeout.
    pub target: String,
}

impl Component {
    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.early.iter().chain(&self.late)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Manage {
    #[default]
    Always,
    Once,
}

impl fmt::Display for Manage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Once {
            "once"
        } else {
            "always"
        })
    }
}

#[derive(Debug, Clone)]
pub struct Release {
    pub chart: Chart,
    pub version: ChartVersion,
    pub values: Private<Value>,
    /// The values that came from encrypted files.
    pub hidden: BTreeSet<FieldPath>,
    /// A salted digest of the chart, its version and the values.
    pub inputs: String,
}

impl Release {
    /// A revision that kedge made from these very inputs is right however helm has stored them, so no difference in
    /// spelling can make upgrades repeat.
    pub fn is_met_by(&self, live: &LiveRelease, site: &str) -> bool {
        let is_own = live
            .own_mark()
            .is_some_and(|mark| mark.inputs == self.inputs);
        let is_equal = || {
            live.chart == self.chart.name
                && self.version.is(&live.version)
                && live.mark.as_ref().and_then(|mark| mark.content.as_deref())
                    == self.chart.content()
                && Mismatch::between(&live.values, &self.values).is_empty()
        };
        live.is_deployed() && live.is_of(site) && (is_own || is_equal())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReleaseName<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
}

#[derive(Debug, Clone)]
pub struct Chart {
    pub name: String,
    pub origin: Origin,
}

#[derive(Debug, Clone)]
pub enum Origin {
    Repository {
        url: Url,
        access: Access,
    },
    /// `reference` is a host and a path, which ends in the chart's name.
    Registry {
        reference: String,
        plain_http: bool,
        access: Access,
    },
    /// The chart's files by their paths within it.
    Git {
        files: Private<BTreeMap<String, Bytes>>,
        digest: String,
    },
}

impl Origin {
    pub fn address(&self) -> Option<&str> {
        match self {
            Self::Repository { url, .. } => Some(url.as_str()),
            Self::Registry { reference, .. } => Some(reference),
            Self::Git { .. } => None,
        }
    }

    pub fn access(&self) -> Option<&Access> {
        match self {
            Self::Repository { access, .. } | Self::Registry { access, .. } => Some(access),
            Self::Git { .. } => None,
        }
    }
}

impl Chart {
    /// A chart in Git can change while its version stays.
    pub fn content(&self) -> Option<&str> {
        match &self.origin {
            Origin::Git { digest, .. } => Some(digest),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Access {
    pub login: Option<(SecretString, SecretString)>,
    /// Certificates in PEM, to trust in place of the system's.
    pub ca: Option<String>,
}

/// Shown as it was written, and equal with or without `v`.
#[derive(Debug, Clone)]
pub struct ChartVersion(String);

impl ChartVersion {
    pub fn is(&self, other: &str) -> bool {
        self.0.trim_start_matches('v') == other.trim_start_matches('v')
    }

    /// As written, then the other way: a registry's tag has only one of the two.
    pub fn spellings(&self) -> [String; 2] {
        [
            self.0.clone(),
            self.0
                .strip_prefix('v')
                .map_or_else(|| format!("v{}", self.0), String::from),
        ]
    }
}

impl FromStr for ChartVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (prefix, number) = text
            .strip_prefix(['v', 'V'])
            .map_or(("", text), |number| ("v", number));
        let exact = semver::Version::parse(number).map(|_| Self(format!("{prefix}{number}")));
        exact.map_err(|_| "expected a chart's exact version, such as 1.18.4")
    }
}

impl fmt::Display for ChartVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One Kubernetes object as it is to be applied.
#[derive(Debug, Clone, PartialEq)]
pub struct Manifest {
    pub id: ObjectId,
    pub body: Private<Value>,
    /// None of its values may be shown.
    pub is_secret: bool,
}

impl Manifest {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.body["metadata"]["annotations"][key].as_str()
    }

    /// The objects of a document, which may be a list. Those without a namespace are given this one.
    pub fn all_in(mut document: Value, namespace: &str) -> Result<Vec<Self>, &'static str> {
        if document["kind"]
            .as_str()
            .is_some_and(|kind| kind.ends_with("List"))
            && let Some(Value::Array(items)) = document.get_mut("items").map(Value::take)
        {
            let lists = items.into_iter().map(|item| Self::all_in(item, namespace));
            return Ok(lists.collect::<Result<Vec<_>, _>>()?.concat());
        }
        let text = |pointer| {
            document
                .pointer(pointer)?
                .as_str()
                .filter(|text| !text.is_empty())
                .map(String::from)
        };
        let id = ObjectId {
            api_version: text("/apiVersion").ok_or("an object needs an `apiVersion`")?,
            kind: text("/kind").ok_or("an object needs a `kind`")?,
            namespace: text("/metadata/namespace").unwrap_or_else(|| namespace.to_owned()),
            name: text("/metadata/name").ok_or("an object needs a `metadata.name`")?,
        };
        let is_segment =
            |text: &str| !text.contains(['/', '%', '?', '#', ' ']) && ![".", ".."].contains(&text);
        if !is_segment(&id.name) || !is_segment(&id.namespace) {
            return Err(
                "an object's name or namespace has a character that Kubernetes does not allow",
            );
        }
        let is_secret = id.kind == "Secret";
        if is_secret {
            encode_string_data(&mut document);
        }
        Ok(vec![Self {
            is_secret,
            id,
            body: document.into(),
        }])
    }
}

/// As the API server does, so that a Secret's keys have one spelling.
fn encode_string_data(secret: &mut Value) {
    let encoded = |(key, text): (&String, &Value)| {
        Some((key.clone(), BASE64_STANDARD.encode(text.as_str()?).into()))
    };
    let data = secret["stringData"]
        .as_object()
        .and_then(|map| map.iter().map(encoded).collect::<Option<Map<_, _>>>());
    if let Some(data) = data {
        json_patch::merge(secret, &json!({"data": data, "stringData": null}));
    }
}

/// Only the API knows which kinds have a namespace, so every id has one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectId {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl ObjectId {
    pub fn group(&self) -> &str {
        self.api_version
            .split_once('/')
            .map_or("", |(group, _)| group)
    }

    /// The same object, through whichever version of its API.
    pub fn is(&self, other: &Self, is_namespaced: bool) -> bool {
        (self.group(), &self.kind, &self.name) == (other.group(), &other.kind, &other.name)
            && (!is_namespaced || self.namespace == other.namespace)
    }

    pub fn is_namespace(&self) -> bool {
        self.group().is_empty() && self.kind == "Namespace"
    }

    pub fn is_crd(&self) -> bool {
        self.group() == "apiextensions.k8s.io" && self.kind == "CustomResourceDefinition"
    }

    /// Deleting it loses what Git cannot bring back.
    pub fn holds_data(&self) -> bool {
        let is_volume = self.group().is_empty()
            && ["PersistentVolumeClaim", "PersistentVolume"].contains(&&*self.kind);
        is_volume || self.is_namespace() || self.is_crd()
    }

    pub fn is_workload(&self) -> bool {
        self.group() == "apps" && ["Deployment", "DaemonSet", "StatefulSet"].contains(&&*self.kind)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// What is not drift. Without fields, that is the whole object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ignore {
    pub kind: Option<String>,
    pub name: Option<String>,
    pub fields: Vec<FieldPath>,
}

impl Ignore {
    pub fn covers(&self, id: &ObjectId) -> bool {
        self.kind
            .as_ref()
            .is_none_or(|kind| kind.eq_ignore_ascii_case(&id.kind))
            && self.name.as_ref().is_none_or(|name| *name == id.name)
    }
}

/// Keys and list positions, from the top of an object or of a release's values.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FieldPath(pub Vec<String>);

impl FieldPath {
    pub fn join(&self, key: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([key.to_string()]).collect())
    }

    /// What is left of a rule's path below a key, if it leads there. A key that holds dots, such as
    /// `tls.crt`, may have been split at them.
    pub fn below<'a>(path: &'a [String], key: &str) -> Option<&'a [String]> {
        let length =
            (1..=path.len()).find(|length| path[0] == "*" || path[..*length].join(".") == key)?;
        Some(&path[length..])
    }

    /// One of the two holds the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(a, b)| a == b)
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}
