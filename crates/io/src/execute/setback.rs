//! Which errors mean "look again", and which mean that the step failed.

use tonic::Code;

use crate::clients::{helm, kubernetes, proxmox, talos};
use kedge_base::problem::Problem;
use kedge_model::{Setback, SetbackKind};

pub fn not_yet(reason: impl Into<String>) -> Setback {
    Setback { kind: SetbackKind::NotYet, reason: reason.into() }
}

fn setback(look_again: bool, error: impl Into<Problem>) -> Setback {
    Setback {
        kind: if look_again { SetbackKind::NotYet } else { SetbackKind::Failed },
        reason: error.into().to_string(),
    }
}

impl From<proxmox::Error> for Setback {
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
        match setback(error.is_uncertain() || raced.iter().any(|fragment| error.says(fragment)), error) {
            Setback { kind: SetbackKind::Failed, reason } if is_invalid => {
                Setback { kind: SetbackKind::Invalid, reason }
            }
            setback => setback,
        }
    }
}

impl From<talos::Error> for Setback {
    fn from(error: talos::Error) -> Self {
        let early = matches!(error.code(), Some(Code::FailedPrecondition | Code::Unavailable));
        setback(early || matches!(error, talos::Error::Transport(_)), error)
    }
}

impl From<kubernetes::Error> for Setback {
    fn from(error: kubernetes::Error) -> Self {
        setback(error.is_uncertain(), error)
    }
}

impl From<helm::Error> for Setback {
    fn from(error: helm::Error) -> Self {
        match error {
            helm::Error::Refused(reason) => Setback { kind: SetbackKind::Rejected, reason },
            helm::Error::Interrupted(reason) => Setback { kind: SetbackKind::Failed, reason },
        }
    }
}

/// A config that a node finds invalid will not be any better next time.
pub fn of_apply(error: talos::Error) -> Setback {
    let is_rejected = match &error {
        // So maintenance mode answers, up to Talos 1.12.
        talos::Error::Refused { code: Code::Unknown, message } => message.starts_with("failed to parse config"),
        other => other.code() == Some(Code::InvalidArgument),
    };
    match is_rejected {
        true => Setback { kind: SetbackKind::Rejected, reason: format!("the node refuses the config: {error}") },
        false => error.into(),
    }
}

/// Here the words are about the file, and fetching it again would bring the same bytes.
pub fn of_download(error: proxmox::Error) -> Setback {
    match error.says("checksum mismatch") {
        true => Setback { kind: SetbackKind::Rejected, reason: Problem::from(error).to_string() },
        false => error.into(),
    }
}
