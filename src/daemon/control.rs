//! What the commands and the daemon say to each other, over a socket in the state directory.

use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Config;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_io::journal::Journal;
use kedge_model::{Event, Scope};
use kedge_sys::socket;

pub(super) const SOCKET: &str = "control.sock";
/// How long the daemon lets a command wait for a pass, or for steps to end.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_TRANSFER: Duration = Duration::from_secs(6 * 3600);

/// `History` and `Snapshot` have answers of their own. The others are answered with the status after them.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Status,
    /// The status, once the last commit and command have been looked at.
    Check,
    History(Selection),
    Sync,
    Reload,
    Pause {
        cluster: Option<String>,
        reason: Option<String>,
    },
    Resume {
        cluster: Option<String>,
    },
    Approve {
        id: String,
        now: bool,
    },
    Order(crate::orders::Request),
    Snapshot(crate::backups::Request),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selection {
    pub limit: usize,
    pub cluster: Option<String>,
    /// Whole words of an object's name.
    pub object: Option<String>,
    pub since: Option<Time>,
    pub until: Option<Time>,
}

impl Selection {
    /// The newest events, oldest first.
    pub fn from(&self, journal: &dyn Journal) -> Vec<Event> {
        let mut events: Vec<_> = journal
            .events()
            .filter(|event| self.admits(event))
            .take(self.limit)
            .collect();
        events.reverse();
        events
    }

    fn admits(
        &self,
        Event {
            time,
            scope,
            object,
            ..
        }: &Event,
    ) -> bool {
        let is_named = |word: &str| {
            words(object.as_deref().unwrap_or_default()).any(|own| own.eq_ignore_ascii_case(word))
        };
        self.cluster
            .as_ref()
            .is_none_or(|name| matches!(scope, Some(Scope::Cluster(own)) if own == name))
            && self
                .object
                .iter()
                .flat_map(|object| words(object))
                .all(is_named)
            && self.since.is_none_or(|since| since <= *time)
            && self.until.is_none_or(|until| *time < until)
    }
}

fn words(object: &str) -> impl Iterator<Item = &str> {
    object
        .split([' ', '(', ')', ':', '/'])
        .filter(|word| !word.is_empty())
}

/// The outer error says that no daemon answered.
pub async fn ask<A: DeserializeOwned>(
    config: &Config,
    request: &Request,
) -> Result<Result<A, Problem>, Problem> {
    let limit = match request {
        Request::Snapshot(_) => LONGEST_TRANSFER,
        _ => config.source.timeout * 2 + LONGEST_WAIT * 2,
    };
    let answer = socket::ask(&config.state_dir, SOCKET, request, limit).await;
    answer.map_err(|error| unanswered(&config.state_dir, &error))
}

/// As `ask`, but a mistake in the config keeps nobody from the daemon that still runs without it.
pub async fn ask_by_file<A: DeserializeOwned>(
    config_file: &Path,
    request: &Request,
) -> Result<Result<A, Problem>, Problem> {
    let problem = match Config::read(config_file) {
        Ok(config) => return ask(&config, request).await,
        Err(problem) => problem,
    };
    let Some(state_dir) = Config::guess_state_dir(config_file) else {
        return Err(problem);
    };
    let answer = socket::ask(&state_dir, SOCKET, request, LONGEST_WAIT * 2).await;
    answer.map_err(|_| problem)
}

fn unanswered(state_dir: &Path, error: &std::io::Error) -> Problem {
    let hint = match error.kind() {
        std::io::ErrorKind::PermissionDenied => "run this as the daemon's user, or as root",
        _ => "start it with `systemctl start kedge`, or with `kedge run` and the same --config",
    };
    Problem::new(format!(
        "no daemon answers in {}: {error}",
        state_dir.display()
    ))
    .hint(hint)
}
