//! A cluster's snapshots: what the daemon says of them, and what `kedge snapshot` prints.

use std::fmt::Write;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::escape_control;
use crate::backups::{Listing, Verdict};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_io::snapshots::Contents;

/// How many kinds of object a summary names.
const NAMED: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupReport {
    pub cluster: String,
    /// When the newest good snapshot here was taken, and when a copy here was last read back.
    pub newest: Option<Time>,
    pub verified: Option<Time>,
    pub has_s3: bool,
    pub newest_in_s3: Option<Time>,
    pub verified_in_s3: Option<Time>,
    pub cannot_prune: bool,
    pub errors: Vec<Problem>,
}

impl BackupReport {
    pub fn summary(&self, now: Time) -> String {
        let age = |taken: Option<Time>| match taken.map(|taken| now - taken) {
            None => "none".to_owned(),
            Some(age) if age.num_hours() < 2 => format!("{} min old", age.num_minutes().max(0)),
            Some(age) if age.num_days() < 2 => format!("{} h old", age.num_hours()),
            Some(age) => format!("{} days old", age.num_days()),
        };
        let in_s3 = match (self.has_s3, self.cannot_prune) {
            (false, _) => "S3 is not set up".to_owned(),
            (true, false) => format!("{} in S3", age(self.newest_in_s3)),
            (true, true) => format!(
                "{} in S3, where the key may not prune",
                age(self.newest_in_s3)
            ),
        };
        format!(
            "Newest snapshot of {}: {} on this machine; {in_s3}.",
            self.cluster,
            age(self.newest)
        )
    }
}

pub fn listing(listing: &Listing) -> String {
    let mut out = String::new();
    for entry in &listing.snapshots {
        let _ = writeln!(
            out,
            "{}  {}, {}",
            time(entry.taken),
            entry.reason,
            HumanBytes(entry.bytes)
        );
        let files = entry.files.iter().map(|path| path.display().to_string());
        for copy in files.chain(entry.s3.clone()) {
            let _ = writeln!(out, "  {}", escape_control(&copy));
        }
    }
    if out.is_empty() && listing.errors.is_empty() {
        out.push_str("There is no snapshot.\n");
    }
    out
}

pub fn verdict(verdict: &Verdict) -> String {
    let size = HumanBytes(verdict.plain_bytes);
    let holds = holds(verdict.taken, verdict.contents.as_ref());
    format!(
        "{} is whole: {size}{holds}\n",
        escape_control(&verdict.copy)
    )
}

/// What follows a snapshot's name, as far as it is known.
pub fn holds(taken: Option<Time>, contents: Option<&Contents>) -> String {
    let mut out = taken
        .map(|it| format!(", taken {}", time(it)))
        .unwrap_or_default();
    if let Some(Contents {
        revision,
        keys,
        objects,
        ..
    }) = contents
    {
        let mut kinds = Vec::from_iter(objects);
        let is_telling = |kind: &str| {
            [
                "nodes",
                "namespaces",
                "pods",
                "secrets",
                "persistentvolumes",
            ]
            .contains(&kind)
        };
        kinds.sort_by_key(|(kind, count)| (!is_telling(kind), std::cmp::Reverse(**count)));
        let named = kinds
            .iter()
            .take(NAMED)
            .map(|(kind, count)| format!("{count} {}", escape_control(kind)));
        let _ = write!(
            out,
            "\n  revision {revision}, {keys} keys: {}",
            Vec::from_iter(named).join(", ")
        );
    }
    out
}

fn time(time: Time) -> impl std::fmt::Display {
    time.format("%Y-%m-%d %H:%M:%SZ")
}
