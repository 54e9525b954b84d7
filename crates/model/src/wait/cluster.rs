//! Waits for another cluster.

use std::time::Duration;

use thiserror::Error;

use kedge_base::Time;

/// `subject` is the change that the two share, and `file` where it comes from.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
pub enum OtherCluster {
    #[error("{0} is read first")]
    NotRead(String),
    #[error("the Proxmox {0} is read first")]
    ProxmoxNotRead(String),
    #[error(
        "{cluster} may have halted on {subject}, and {why}; with `policy.mode: observe` there, nothing waits for that"
    )]
    Unreadable {
        cluster: String,
        subject: String,
        why: String,
    },
    #[error("{cluster} goes first with {subject} ({object}){}", there(.stalled))]
    GoesFirst {
        cluster: String,
        object: String,
        subject: String,
        stalled: Option<String>,
    },
    #[error(
        "{cluster} has halted on {subject} ({object}); revert that, or fix the cause and run `kedge resume`"
    )]
    Halted {
        cluster: String,
        object: String,
        subject: String,
    },
    #[error(
        "{cluster} left Git before it was seen healthy with {subject} ({object}); revert that, or run `kedge resume` or `kedge destroy {cluster}`"
    )]
    Abandoned {
        cluster: String,
        object: String,
        subject: String,
        /// What a resume knows it by.
        at: Time,
    },
    #[error("{cluster} must first run {file}{}{}", lasting(*.soak), there(.stalled))]
    NotRun {
        cluster: String,
        file: String,
        soak: Duration,
        stalled: Option<String>,
    },
    #[error("{cluster} must first run {file}{}, and {why}", lasting(*.soak))]
    Troubled {
        cluster: String,
        file: String,
        soak: Duration,
        why: String,
    },
    #[error(
        "{file} soaks in {cluster}{}, until {}",
        lasting(*.soak),
        .until.format("%Y-%m-%d %H:%M:%S UTC")
    )]
    Soaking {
        cluster: String,
        file: String,
        soak: Duration,
        until: Time,
    },
}

fn there(stalled: &Option<String>) -> String {
    stalled
        .as_ref()
        .map(|why| format!("; there, {why}"))
        .unwrap_or_default()
}

fn lasting(soak: Duration) -> String {
    if soak.is_zero() {
        return String::new();
    }
    format!(" for {}", humantime::format_duration(soak))
}

impl OtherCluster {
    pub fn cluster(&self) -> Option<&str> {
        match self {
            Self::ProxmoxNotRead(_) => None,
            Self::NotRead(cluster)
            | Self::Unreadable { cluster, .. }
            | Self::GoesFirst { cluster, .. }
            | Self::Halted { cluster, .. }
            | Self::Abandoned { cluster, .. }
            | Self::NotRun { cluster, .. }
            | Self::Troubled { cluster, .. }
            | Self::Soaking { cluster, .. } => Some(cluster),
        }
    }

    pub fn until(&self) -> Option<Time> {
        match self {
            Self::Soaking { until, .. } => Some(*until),
            _ => None,
        }
    }

    /// It ends with another worker's next pass.
    pub fn is_for_a_read(&self) -> bool {
        matches!(self, Self::NotRead(_) | Self::ProxmoxNotRead(_))
    }

    /// It may take long enough for other work to go ahead.
    pub fn is_lasting(&self) -> bool {
        !self.is_for_a_read() && !matches!(self, Self::GoesFirst { stalled: None, .. })
    }
}
