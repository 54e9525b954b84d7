//! Which errors mean "plan again", and which mean that the step failed.

use tonic::Code;

use crate::clients::{helm, kubernetes, proxmox, talos};
use kedge_base::problem::Problem;
use kedge_model::{StepError, StepErrorKind};

pub fn retry(reason: impl Into<String>) -> StepError {
    StepError {
        kind: StepErrorKind::Retry,
        reason: reason.into(),
    }
}

pub fn misplanned(needs: &str) -> StepError {
    Problem::new(format!(
        "this step needs a {needs} and was given none, which is a bug in kedge"
    ))
    .into()
}

fn step_error(is_passing: bool, error: impl Into<Problem>) -> StepError {
    StepError {
        kind: if is_passing {
            StepErrorKind::Retry
        } else {
            StepErrorKind::Failed
        },
        reason: error.into().to_string(),
    }
}

impl From<proxmox::Error> for StepError {
    fn from(error: proxmox::Error) -> Self {
        let raced = [
            "checksum mismatch",
            "modified configuration",
            "got lock request timeout",
            "got timeout",
            "VM is locked",
            "already running",
            "hotplug problem",
        ];
        let is_invalid = error.is_invalid();
        match step_error(
            error.is_uncertain() || raced.iter().any(|fragment| error.says(fragment)),
            error,
        ) {
            StepError {
                kind: StepErrorKind::Failed,
                reason,
            } if is_invalid => StepError {
                kind: StepErrorKind::Invalid,
                reason,
            },
            step_error => step_error,
        }
    }
}

impl From<talos::Error> for StepError {
    fn from(error: talos::Error) -> Self {
        let early = matches!(
            error.code(),
            Some(Code::FailedPrecondition | Code::Unavailable)
        );
        step_error(early || matches!(error, talos::Error::Transport(_)), error)
    }
}

impl From<kubernetes::Error> for StepError {
    fn from(error: kubernetes::Error) -> Self {
        step_error(error.is_uncertain(), error)
    }
}

impl From<helm::Error> for StepError {
    fn from(error: helm::Error) -> Self {
        match error {
            helm::Error::Refused(reason) => StepError {
                kind: StepErrorKind::Rejected,
                reason,
            },
            helm::Error::Interrupted(reason) => StepError {
                kind: StepErrorKind::Failed,
                reason,
            },
        }
    }
}

/// A config that a node finds invalid will not be any better next time.
pub fn of_apply(error: talos::Error) -> StepError {
    let is_rejected = match &error {
        // So maintenance mode answers, up to Talos 1.12.
        talos::Error::Refused {
            code: Code::Unknown,
            message,
        } => message.starts_with("failed to parse config"),
        other => other.code() == Some(Code::InvalidArgument),
    };
    if is_rejected {
        StepError {
            kind: StepErrorKind::Rejected,
            reason: format!("the node refuses the config: {error}"),
        }
    } else {
        error.into()
    }
}

/// Here the words are about the file, and fetching it again would bring the same bytes.
pub fn of_download(error: proxmox::Error) -> StepError {
    if error.says("checksum mismatch") || error.says("failed to verify file") {
        StepError {
            kind: StepErrorKind::Rejected,
            reason: Problem::from(error).to_string(),
        }
    } else {
        error.into()
    }
}

pub fn of_start(error: StepError) -> StepError {
    match error.kind {
        StepErrorKind::Failed => StepError {
            kind: StepErrorKind::NotStarted,
            ..error
        },
        _ => error,
    }
}
