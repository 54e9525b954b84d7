//! What was seen of a component.

use std::collections::BTreeSet;

use crate::ReleaseStatus;
use serde_json::Value;

use super::{
    Effects, FieldPath, Forecast, INTERRUPTED, InventoryEntry, LiveCrds, ManagedBy, Manifest,
    Private, Redactor, ReleaseMark, Takeover, Vocabulary,
};

#[derive(Debug, Clone, Default)]
pub struct LiveComponent {
    pub release: Option<LiveRelease>,
    /// The objects of the release's latest revision, if that is deployed.
    pub released: Vec<LiveObject>,
    pub early: Vec<LiveObject>,
    pub late: Vec<LiveObject>,
    /// Objects that kedge made, that still exist, and that Git no longer declares.
    pub prunables: Vec<Prunable>,
    pub crds: LiveCrds,
    pub forecast: Forecast,
    /// Of the install that the forecast is about.
    pub takeover: Takeover,
    /// The other tools that manage some of its objects, unless they are seen to have stopped.
    pub rivals: BTreeSet<ManagedBy>,
    /// Of the rollback that the mark asks for.
    pub rollback: Effects,
    /// Of deleting the prunables, and a release that Git no longer declares.
    pub removal: Effects,
    pub redactor: Redactor,
}

impl LiveComponent {
    /// Every object that has been compared, whether it is the component's yet or not.
    pub fn compared(&self) -> impl Iterator<Item = &LiveObject> {
        [
            &self.early,
            &self.crds.objects,
            &self.takeover.objects,
            &self.released,
            &self.late,
        ]
        .into_iter()
        .flatten()
    }
}

/// A release's latest revision.
#[derive(Debug, Clone)]
pub struct LiveRelease {
    pub revision: u32,
    pub status: ReleaseStatus,
    pub description: String,
    pub mark: Option<ReleaseMark>,
    pub chart: String,
    pub version: String,
    pub values: Private<Value>,
    pub contents: Contents,
    /// Its chart has a `crds/` folder, or subcharts, whose files helm does not keep.
    pub may_have_crds: bool,
    /// Every revision that helm still keeps, with its status.
    pub history: Vec<(u32, ReleaseStatus)>,
}

/// What a chart was rendered to.
#[derive(Debug, Clone)]
pub struct Contents {
    pub manifests: Vec<Manifest>,
    /// None if they cannot be read, which matters only once they are to run.
    pub hooks: Option<Vec<Manifest>>,
    pub vocabulary: Private<Vocabulary>,
}

/// Whether one of helm's errors is about the API server or etcd being away for a moment, as when a
/// control plane joins, and so says nothing against the chart.
pub fn is_passing_error(error: &str) -> bool {
    let of_server = [
        "context canceled",
        "ubernetes cluster unreachable",
        "etcdserver: leader changed",
        "etcdserver: no leader",
        "etcdserver: request timed out",
        "etcdserver: too many requests",
        "etcdserver: rpc not supported for learner",
        "apiserver is shutting down",
        "the server is currently unable to handle the request",
        "the server was unable to return a response in the time allotted",
    ];
    let of_connection = [
        "connection refused",
        "connection reset by peer",
        "no route to host",
        "i/o timeout",
        "TLS handshake timeout",
        "http2: client connection lost",
        "http2: server sent GOAWAY",
        "EOF",
    ];
    let says_any = |phrases: &[&str]| phrases.iter().any(|phrase| error.contains(phrase));
    // A chart's repository or a webhook may be unreachable for good.
    says_any(&of_server) || (error.contains(":6443/") && says_any(&of_connection))
}

impl LiveRelease {
    pub fn is_of(&self, site: &str) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.site == site)
    }

    pub fn last_deployed(&self) -> Option<u32> {
        self.history
            .iter()
            .rfind(|(_, status)| *status == ReleaseStatus::Deployed)
            .map(|(number, _)| *number)
    }

    pub fn is_deployed(&self) -> bool {
        self.status == ReleaseStatus::Deployed
    }

    /// `helm uninstall --keep-history` leaves the revisions behind.
    pub fn is_installed(&self) -> bool {
        self.status != ReleaseStatus::Uninstalled
    }

    pub fn is_pending(&self) -> bool {
        self.status.is_pending() || self.status == ReleaseStatus::Uninstalling
    }

    /// A helm that is sent SIGTERM records a failure that is not the chart's.
    pub fn has_failed(&self) -> bool {
        self.status == ReleaseStatus::Failed
            && self.description != INTERRUPTED
            && !is_passing_error(&self.description)
    }

    pub fn is_rollback(&self) -> bool {
        self.description.starts_with("Rollback")
    }

    /// The mark, if it was written for this very revision rather than copied to it.
    pub fn own_mark(&self) -> Option<&ReleaseMark> {
        self.mark
            .as_ref()
            .filter(|mark| mark.revision == self.revision)
    }
}

#[derive(Debug, Clone)]
pub struct LiveObject {
    /// With the ignored fields as they are live.
    pub wanted: Manifest,
    pub diff: DiffResult,
    /// Why it is not ready, as words to follow its name.
    pub unhealthy_reason: Option<String>,
    /// It exists, and kedge has not applied it.
    pub is_foreign: bool,
    pub managed_by: ManagedBy,
    /// True unless it is seen to have no namespace.
    pub is_namespaced: bool,
    /// What someone else has set and Git does not, which an apply leaves as it is.
    pub leftovers: Vec<FieldPath>,
    /// Of applying it.
    pub effects: Effects,
}

impl LiveObject {
    /// With nothing known of it but how it differs.
    pub fn new(wanted: &Manifest, diff: DiffResult) -> Self {
        Self {
            wanted: wanted.clone(),
            diff,
            unhealthy_reason: None,
            is_foreign: false,
            managed_by: ManagedBy::Unknown,
            is_namespaced: true,
            leftovers: Vec::new(),
            effects: Effects::default(),
        }
    }

    /// It exists, and is not as it is wanted.
    pub fn differs(&self) -> bool {
        matches!(self.diff, DiffResult::Differs(_) | DiffResult::Refused(_))
    }
}

#[derive(Debug, Clone)]
pub enum DiffResult {
    Equal,
    Missing,
    Differs(Vec<Mismatch>),
    /// The API server would not take the wanted object.
    Refused(Private<String>),
    Unknown(Private<String>),
}

#[derive(Debug, Clone)]
pub struct Prunable {
    pub entry: InventoryEntry,
    pub terminating: bool,
}

#[derive(Debug, Clone)]
pub struct Mismatch {
    pub path: FieldPath,
    pub live: Option<Private<Value>>,
    pub wanted: Option<Private<Value>>,
}

impl Mismatch {
    /// Leaf by leaf, where both sides have the same shape. Helm keeps every number as a float.
    pub fn between(live: &Value, wanted: &Value) -> Vec<Self> {
        let mut found = Vec::new();
        Self::walk(FieldPath::default(), Some(live), Some(wanted), &mut found);
        found
    }

    fn walk(path: FieldPath, live: Option<&Value>, wanted: Option<&Value>, found: &mut Vec<Self>) {
        let has_keys = |side: &Value| side.as_object().is_some_and(|map| !map.is_empty());
        match (live, wanted) {
            _ if live == wanted => {}
            (Some(Value::Number(a)), Some(Value::Number(b))) if a.as_f64() == b.as_f64() => {}
            (Some(Value::Array(a)), Some(Value::Array(b))) if a.len() == b.len() => {
                for index in 0..a.len() {
                    Self::walk(path.join(index), a.get(index), b.get(index), found);
                }
            }
            _ if live.iter().chain(&wanted).all(|side| side.is_object())
                && live.into_iter().chain(wanted).any(has_keys) =>
            {
                let keys = wanted
                    .iter()
                    .chain(&live)
                    .filter_map(|side| side.as_object())
                    .flat_map(|map| map.keys());
                for key in indexmap::IndexSet::<_>::from_iter(keys) {
                    let [live, wanted] = [live, wanted].map(|side| side?.get(key));
                    Self::walk(path.join(key), live, wanted, found);
                }
            }
            _ => found.push(Self {
                path,
                live: live.cloned().map(Into::into),
                wanted: wanted.cloned().map(Into::into),
            }),
        }
    }
}
