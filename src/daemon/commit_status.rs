//! Each commit's result, reported to the forge as a commit status.

use super::config::CommitStatus;
use super::delivery::{self, DeliveryQueue};
use crate::report::{ScopeReport, Status, escape_control};
use crate::source::SourceConfig;
use kedge_base::problem::Problem;
use kedge_io::clients::hooks::CommitState;

pub struct CommitStatusReporter {
    pub queue: DeliveryQueue<StatusUpdate>,
    /// The API, the repository and the check's name.
    check: [String; 3],
    applied: Option<(String, CommitState)>,
    rejected: Option<String>,
}

pub struct StatusUpdate {
    commit: String,
    state: CommitState,
    description: String,
}

impl CommitStatusReporter {
    pub fn new(config: &CommitStatus, source: &SourceConfig) -> Result<Self, Problem> {
        let forge = config.forge;
        let (api, path) = source
            .on_forge()
            .map(|(origin, path)| forge.locate(&origin, &path))
            .unzip();
        let api = config.api.clone().or(api);
        let (api, repository) = (api.zip(config.repository.clone().or(path))).ok_or_else(|| {
            Problem::new("with a local repository, `api` and `repository` are needed")
        })?;
        let ca_file = config.ca_file.as_deref().or(source.ca_file.as_deref());
        let hook = delivery::hook(
            &api.trim_end_matches('/').into(),
            Some(&config.token_file),
            ca_file,
        )?;
        let name = config.name.clone().unwrap_or("kedge".into());
        let check = [api, repository.clone(), name.clone()];
        let compose = move |queue: &[StatusUpdate]| {
            let StatusUpdate {
                commit,
                state,
                description,
            } = &queue[0];
            (
                forge.status(&repository, commit, &name, *state, description),
                1,
            )
        };
        Ok(Self {
            queue: DeliveryQueue::spawn("forge".into(), hook, compose),
            check,
            applied: None,
            rejected: None,
        })
    }

    /// A reload repeats nothing that the forge has accepted.
    pub fn take_over(&mut self, old: Self) {
        if old.check == self.check && old.queue.is_all_delivered() {
            self.applied = old.applied;
            self.rejected = old.rejected;
        }
    }

    /// A commit that has once succeeded is not blamed for later drift.
    pub fn report(&mut self, status: &Status) {
        let reported = std::mem::replace(
            &mut self.rejected,
            status.rejected.as_ref().map(|it| it.commit.clone()),
        );
        if let Some(rejected) = status.rejected.as_ref()
            && reported != self.rejected
        {
            let why = rejected
                .errors
                .0
                .first()
                .map(Problem::headline)
                .unwrap_or_default();
            let commit = rejected.commit.clone();
            let description = format!("rejected: {}", escape_control(&why));
            self.queue.send(StatusUpdate {
                commit,
                state: CommitState::Failure,
                description,
            });
        }
        let Some(commit) = status.commit.clone() else {
            return;
        };
        if let Some((older, CommitState::Pending)) = self.applied.take_if(|it| it.0 != commit) {
            self.queue.send(StatusUpdate {
                commit: older,
                state: CommitState::Overtaken,
                description: format!("overtaken by {commit:.7} before it was in sync"),
            });
        }
        if status.checking {
            return;
        }
        let (state, description) = match status.report.unsettled() {
            rest if rest.is_empty() => (CommitState::Success, "in sync".into()),
            rest if status.report.clusters.iter().any(ScopeReport::is_stuck) => {
                (CommitState::Failure, rest.join("; "))
            }
            rest => (CommitState::Pending, rest.join("; ")),
        };
        let reported = self
            .applied
            .as_ref()
            .filter(|(known, _)| *known == commit)
            .map(|(_, state)| *state);
        if reported.is_none_or(|reported| reported != state && reported != CommitState::Success) {
            self.applied = Some((commit.clone(), state));
            self.queue.send(StatusUpdate {
                commit,
                state,
                description,
            });
        }
    }
}
