//! `kedge run`

use std::process::ExitCode;
use std::sync::Arc;

use sd_notify::NotifyState;

use super::{ConfigFile, Outcome, stop_signal};
use crate::daemon::Daemon;
use crate::report::log::Log;
use crate::source::find_keys;

pub async fn run(config: ConfigFile) -> Outcome {
    let stop = stop_signal()?;
    let daemon = Daemon::open(config.read()?, Arc::new(find_keys), Arc::new(Log))?;
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    tracing::info!(event = "started", "kedge {} has started", env!("CARGO_PKG_VERSION"));
    daemon.run(stop).await?;
    tracing::info!(event = "stopped", "kedge has stopped");
    Ok(ExitCode::SUCCESS)
}
