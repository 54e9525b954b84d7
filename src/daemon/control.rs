//! What the commands and the daemon say to each other, over a socket in the state directory.

use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Config, Rejected};
use crate::journal::Journal;
use crate::model::{Event, Mode, Scope};
use crate::problem::Problem;
use crate::report::Report;
use crate::socket;

pub(super) const SOCKET: &str = "control.sock";
/// How long the daemon lets a command wait for a pass, or for steps to end.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// `History` is answered with events, and the others with the status after them.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Status,
    History(Selection),
    Sync,
    Pause,
    Resume,
    Approve { id: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selection {
    pub limit: usize,
    pub cluster: Option<String>,
}

/// `kedge status --json`. Scripts read these fields, so they only get added to.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub site: Option<String>,
    /// The commit in force, and its subject.
    pub commit: Option<String>,
    pub summary: Option<String>,
    pub mode: Mode,
    pub paused: bool,
    /// A step that began before the pause has yet to end.
    pub finishing: bool,
    /// Some cluster has not been looked at since the last commit or command.
    pub checking: bool,
    pub rejected: Option<Rejected>,
    /// Why Git cannot be read, or the daemon may not write.
    pub errors: Vec<Problem>,
    #[serde(flatten)]
    pub report: Report,
}

impl Selection {
    /// The newest events, oldest first.
    pub fn from(&self, journal: &dyn Journal) -> Vec<Event> {
        let scope = self.cluster.clone().map(Scope::Cluster);
        let mut events: Vec<_> =
            journal.events().filter(|event| scope.is_none() || event.scope == scope).take(self.limit).collect();
        events.reverse();
        events
    }
}

pub async fn ask<A: DeserializeOwned>(config: &Config, request: &Request) -> Result<A, Problem> {
    let limit = config.source.timeout * 2 + LONGEST_WAIT * 2;
    let answer = socket::ask(&config.state_dir, SOCKET, request, limit).await;
    answer.map_err(|error| unanswered(&config.state_dir, &error))?
}

fn unanswered(state_dir: &Path, error: &std::io::Error) -> Problem {
    let hint = match error.kind() {
        std::io::ErrorKind::PermissionDenied => "run this as the daemon's user, or as root",
        _ => "start it with `kedge run`, using the same --config",
    };
    Problem::new(format!("no daemon answers in {}: {error}", state_dir.display())).hint(hint)
}
