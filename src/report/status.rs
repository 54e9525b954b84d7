//! What the daemon says of itself. Scripts read these fields, so they only get added to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Report, counted, escape_control};
use kedge_base::Time;
use kedge_base::problem::{Problem, Problems};
use kedge_model::{Chore, Mode, Pause};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub site: Option<String>,
    /// The applied commit, and its subject.
    pub commit: Option<String>,
    pub summary: Option<String>,
    pub mode: Mode,
    /// The whole site is.
    pub paused: bool,
    #[serde(default)]
    pub pauses: Vec<PauseReport>,
    /// The reboots and replacements that people have asked for, by node.
    #[serde(default)]
    pub orders: BTreeMap<String, Chore>,
    /// A step that began before a pause has yet to end.
    pub finishing: bool,
    /// Another daemon leads.
    #[serde(default)]
    pub standby: bool,
    pub leader: Option<String>,
    /// Some cluster has had no pass since the last commit or command.
    pub checking: bool,
    pub rejected: Option<Rejected>,
    /// Why Git cannot be read, or the daemon may not write.
    pub errors: Vec<Problem>,
    /// What is wrong with the daemon, and does not stop its work.
    #[serde(default)]
    pub warnings: Vec<Problem>,
    #[serde(default)]
    pub passes: Vec<PassReport>,
    #[serde(default)]
    pub snapshots: Vec<super::BackupReport>,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rejected {
    pub commit: String,
    pub errors: Problems,
    /// What `approve` takes, if all that is wrong is rewritten history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PauseReport {
    /// None for the whole site.
    pub cluster: Option<String>,
    #[serde(flatten)]
    pub pause: Pause,
}

impl PauseReport {
    fn note(&self) -> String {
        let Pause { since, reason } = &self.pause;
        let since = since.format("%Y-%m-%d %H:%MZ");
        let reason = reason
            .as_ref()
            .map(|text| format!(" ({})", escape_control(text)));
        let reason = reason.unwrap_or_default();
        match &self.cluster {
            None => format!(
                "Paused since {since}{reason}: drift is reported, and not corrected. `kedge resume` ends the pause, and lifts no halt."
            ),
            Some(name) => format!(
                "{name} is paused since {since}{reason}. `kedge resume {name}` ends that, and lifts no halt."
            ),
        }
    }
}

/// A worker's last pass.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PassReport {
    pub scope: String,
    pub ended: Time,
    pub seconds: f64,
}

impl Status {
    /// The site, and the commit that is applied.
    pub fn title(&self) -> String {
        match (&self.site, &self.commit, &self.summary) {
            (Some(site), Some(commit), Some(summary)) => {
                format!("site {site} at {commit:.8}: {}", escape_control(summary))
            }
            _ => "No commit is applied, so nothing is written.".into(),
        }
    }

    /// Everything in a few words, the worst first.
    pub fn verdict(&self) -> String {
        let mut parts = Vec::new();
        parts.extend(
            self.rejected
                .as_ref()
                .map(|rejected| format!("commit {:.8} rejected", rejected.commit)),
        );
        parts.extend(
            self.errors
                .iter()
                .map(|problem| escape_control(&problem.message)),
        );
        if self.paused {
            parts.push("paused".into());
        }
        let clusters = self.pauses.iter().flat_map(|pause| &pause.cluster);
        parts.extend(clusters.map(|name| format!("{name} paused")));
        parts.extend(self.report.unsettled());
        match self.report.clusters.len() {
            _ if !parts.is_empty() => parts.join("; "),
            _ if !self.report.in_sync => "checking".into(),
            clusters => format!("in sync ({})", counted(clusters, "cluster")),
        }
    }

    /// What holds the daemon back, and how to go on.
    pub fn notes(&self) -> Vec<String> {
        let leader = self.leader.as_ref().filter(|_| self.standby);
        let standby = leader.map(|name| format!("Standing by: {} leads.", escape_control(name)));
        let observes = self.mode == Mode::Observe;
        let notes = [
            (
                self.finishing,
                "A step that began before the pause has yet to end.",
            ),
            (
                observes,
                "The daemon's config says `mode: observe`: drift is reported, and not corrected.",
            ),
            (self.checking, "Checking: what follows may be out of date."),
        ];
        let notes = notes.into_iter().filter(|(holds, _)| *holds);
        standby
            .into_iter()
            .chain(self.pauses.iter().map(PauseReport::note))
            .chain(
                [Chore::Reboot, Chore::Replace]
                    .into_iter()
                    .filter_map(|it| self.note_on(it)),
            )
            .chain(notes.map(|(_, note)| note.to_owned()))
            .collect()
    }

    fn note_on(&self, chore: Chore) -> Option<String> {
        let ordered = self.orders.iter().filter(|(_, own)| **own == chore);
        let nodes = Vec::from_iter(ordered.map(|(node, _)| node.as_str())).join(", ");
        (!nodes.is_empty()).then(|| {
            format!("Asked to {chore} {nodes}. `kedge {chore} --cancel NODE` takes that back.")
        })
    }

    /// As `plan` would exit. What keeps the daemon from its work is an error.
    pub fn exit_code(&self) -> u8 {
        if self.commit.is_none() || self.rejected.is_some() || !self.errors.is_empty() {
            return 1;
        }
        self.report.exit_code()
    }

    /// The rejected commit's problems, and then the daemon's own.
    pub fn problems(&self) -> Problems {
        let rejections = self
            .rejected
            .iter()
            .flat_map(|Rejected { commit, errors, .. }| {
                errors.0.iter().map(move |problem| Problem {
                    hint: problem.hint.clone(),
                    ..Problem::new(format!(
                        "commit {commit:.8} was rejected: {}",
                        problem.headline()
                    ))
                })
            });
        Problems(rejections.chain(self.errors.iter().cloned()).collect())
    }
}
