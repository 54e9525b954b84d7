//! What the daemon says of itself. Scripts read these fields, so they only get added to.

use serde::{Deserialize, Serialize};

use super::{Report, counted, escape_control};
use kedge_base::Time;
use kedge_base::problem::{Problem, Problems};
use kedge_model::Mode;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub site: Option<String>,
    /// The applied commit, and its subject.
    pub commit: Option<String>,
    pub summary: Option<String>,
    pub mode: Mode,
    pub paused: bool,
    /// A step that began before the pause has yet to end.
    pub finishing: bool,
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
        parts.extend(self.report.unsettled());
        match self.report.clusters.len() {
            _ if !parts.is_empty() => parts.join("; "),
            _ if !self.report.in_sync => "checking".into(),
            clusters => format!("in sync ({})", counted(clusters, "cluster")),
        }
    }

    /// What holds the daemon back, and how to go on.
    pub fn notes(&self) -> impl Iterator<Item = &'static str> + use<> {
        let observes = self.mode == Mode::Observe;
        let notes = [
            (
                self.paused,
                "Paused: drift is reported, and not corrected. `kedge resume` ends the pause, and lifts no halt.",
            ),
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
        notes
            .into_iter()
            .filter_map(|(holds, note)| holds.then_some(note))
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
