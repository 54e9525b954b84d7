//! All that is known of a snapshot without opening it.

use chrono::NaiveDateTime;

use kedge_base::Time;
use kedge_model::Cluster;

const TIME: &str = "%Y%m%dT%H%M%S%.3fZ";
const ENDING: &str = ".db.age";

/// What a snapshot's file name says: `TIME[-BUNDLE[-before-CHANGE]].db.age`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Snapshot {
    pub taken: Time,
    /// The fingerprint of the cluster's secrets bundle. A snapshot without one is never deleted.
    pub bundle: Option<String>,
    /// A digest of the change that it was taken for, or one of the words below. None if it was scheduled.
    pub before: Option<String>,
}

impl Snapshot {
    /// A person has asked for it.
    pub const MANUAL: &str = "manual";
    /// It was taken from what was left of a cluster that had lost its quorum.
    pub const SALVAGED: &str = "restore";

    pub fn new(cluster: &Cluster, now: Time, before: Option<String>) -> Self {
        Self {
            // As its name has it.
            taken: chrono::SubsecRound::trunc_subsecs(now, 3),
            bundle: Some(cluster.bundle_fingerprint.clone()),
            before,
        }
    }

    /// One that names no bundle may be.
    pub fn may_be_of(&self, cluster: &Cluster) -> bool {
        (self.bundle.as_ref()).is_none_or(|bundle| *bundle == cluster.bundle_fingerprint)
    }

    pub fn reason(&self) -> &'static str {
        match self.before.as_deref() {
            None => "scheduled",
            Some(Self::MANUAL) => "manual",
            Some(Self::SALVAGED) => "before a restore",
            Some(_) => "before a change",
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (time, bundle, before) =
            match name.strip_suffix(ENDING)?.split('-').collect::<Vec<_>>()[..] {
                [time] => (time, None, None),
                [time, bundle] => (time, Some(bundle), None),
                [time, bundle, "before", change] => (time, Some(bundle), Some(change)),
                _ => return None,
            };
        let taken = NaiveDateTime::parse_from_str(time, TIME).ok()?.and_utc();
        Some(Self {
            taken,
            bundle: bundle.map(String::from),
            before: before.map(String::from),
        })
    }

    pub fn file_name(&self) -> String {
        let bundle = self
            .bundle
            .as_ref()
            .map(|bundle| format!("-{bundle}"))
            .unwrap_or_default();
        let before = self
            .before
            .as_ref()
            .map(|change| format!("-before-{change}"))
            .unwrap_or_default();
        format!("{}{bundle}{before}{ENDING}", self.taken.format(TIME))
    }
}
